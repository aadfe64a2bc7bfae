"""Every place that takes an expression refuses a level that does not exist, and only that."""

import numpy as np
import pandas as pd
import pytest

import fcs


def survey(dtype):
    rng = np.random.default_rng(1)
    smokes, x = rng.random(200) < 0.4, rng.normal(size=200)
    cigs = np.where(rng.random(200) < 0.3, np.nan, smokes * (1.0 + rng.poisson(12, 200)))
    smoker = pd.Series(np.where(smokes, "yes", "no"), dtype=dtype)
    return pd.DataFrame({"x": x, "smoker": smoker, "cigs": cigs})


@pytest.mark.parametrize("dtype", ["category", object])
@pytest.mark.parametrize(
    "use",
    [
        lambda d, test: fcs.mice(d, only_if={"cigs": (test, 0)}),
        lambda d, test: fcs.mice(d.assign(z=np.nan), method={"z": f"~ifelse({test}, cigs, 0)"}),
        lambda d, test: fcs.mice(d, formulas=[f"cigs ~ x * I({test})"]),
        lambda d, test: fcs.mice(d, substantive=fcs.lm(f"x ~ cigs + I({test})")),
        lambda d, test: fcs.filter(fcs.mice(d), test),
        lambda d, test: fcs.mice(d).assign(z=test),
        lambda d, test: fcs.mice(d).with_(fcs.lm("cigs ~ x", subset=test)),
        lambda d, test: fcs.mice(d).with_(fcs.glm(f"I({test}) ~ x", "binomial")),
        lambda d, test: fcs.lm(f"cigs ~ I({test})")(d),
        lambda d, test: fcs.sensitivity(fcs.mice(d), fcs.lm("cigs ~ x"), "cigs", [1], rows=test),
    ],
)
def test_a_misspelt_level_is_refused(use, dtype):
    with pytest.raises(fcs.FcsValueError, match=r"no level 'No'\. Its levels are 'no', 'yes'"):
        use(survey(dtype), "smoker != 'No'")


def test_rows_that_lack_a_level_are_not_refused():
    data = survey(object)
    imp = fcs.mice(data, only_if={"cigs": ("smoker != 'no'", 0)}, seed=1)
    smokers = imp.filter("smoker == 'yes'").iterate()
    assert (smokers.complete(1).cigs > 0).all()
    assert (imp.impute(data[data.smoker == "yes"]).complete(1).cigs > 0).all()
    tables = [data[data.smoker == "yes"], data]
    assert fcs.with_(tables, fcs.lm("cigs ~ x", subset="smoker != 'no'")).m == 2


def test_a_level_that_only_a_rule_gives_exists():
    data = survey(object).assign(load=None, z=np.nan)
    method = {"load": "~ifelse(cigs > 99, 'heavy', 'light')", "z": "~ifelse(load == 'heavy', 1, x)"}
    table = fcs.mice(data, method=method, seed=1).complete(1)
    assert table.z.equals(data.x)


def test_overimpute_may_delete_the_only_row_of_a_level():
    data = survey(object).assign(job=["rare", None, *["a", "b"] * 99])
    imp = fcs.mice(data, formulas=["cigs ~ smoker + I(job == 'rare')", "job ~ x"], seed=1)
    assert "job" in repr(fcs.overimpute(imp, "job", seed=1))
