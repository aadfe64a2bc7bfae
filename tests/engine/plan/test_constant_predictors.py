"""Predictors that are constant in a model's training rows."""

import numpy as np
import pandas as pd
import pytest
from support.cases import base, quiet

import fcs

NUMERIC = ["pmm", "norm", "norm.boot", "lrd", "midastouch", "lasso.norm", "lasso.select.norm"]
BINARY = ["logreg", "logreg.boot", "lda", "lasso.logreg", "lasso.select.logreg", "polr"]
DATA = base(600, noise=0.3, missing=0.1)[0]
FLAGS = {
    "rare": 1.0 * (DATA.index == DATA.y.isna().idxmax()),
    "offset": 7 + 1e3 * (DATA.index == DATA.y.isna().idxmax()),
    "rounding error": (DATA.x + 0.5 * DATA.y.notna()) - DATA.x,
    "number": 1 * DATA.y.isna(),
    "truth value": DATA.y.isna(),
}


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("method", NUMERIC + BINARY)
def test_it_changes_nothing(method, flag):
    data = DATA if method in NUMERIC else DATA.assign(y=(DATA.y > 0).mask(DATA.y.isna()))
    run = {"m": 2, "maxit": 1, "method": method}
    imp = quiet(data.assign(flag=FLAGS[flag]), **run)
    pd.testing.assert_frame_equal(imp.imp["y"], quiet(data, **run).imp["y"])
    assert "not predicted from 'flag'" in " ".join(imp.logged_events.out)


@pytest.mark.parametrize("method", ["mnar.norm", "mnar.logreg"])
def test_a_method_that_keeps_it_gives_it_no_effect(method):
    data = DATA.assign(y=(DATA.y > 0).mask(DATA.y.isna())) if "logreg" in method else DATA
    run = {"m": 40, "maxit": 1, "method": method, "ums": 1e-9}
    flagged, plain = (quiet(d, **run).imp["y"] for d in (data.assign(flag=FLAGS["number"]), data))
    assert flagged.astype(float).mean().std() < 1.5 * plain.astype(float).mean().std()


@pytest.mark.parametrize("method", ["norm", "logreg"])
def test_it_may_be_constant_in_one_group_only(method):
    data = DATA if method == "norm" else DATA.assign(y=(DATA.y > 0).mask(DATA.y.isna()))
    arm = DATA.index % 2
    data = data.assign(arm=arm, dose=np.where(arm, DATA.x**2, 3 + 40 * DATA.y.isna()))
    imp = fcs.mice(data, m=40, maxit=1, method=method, by="arm", seed=1)
    assert "within arm=0 is not predicted from 'dose'" in " ".join(imp.logged_events.out)
    assert imp.imp["y"].astype(float).iloc[lambda d: d.index % 2 == 0].mean().std() < 0.1
    new = data[data.y.isna() & (arm == 0)]
    assert imp.impute(new).imp["y"].astype(float).mean().std() < 0.1


def test_an_answer_that_explains_the_gaps_gets_a_warning():
    with pytest.warns(fcs.FcsWarning, match="'y' is not predicted from 'asked'.*only_if"):
        fcs.mice(DATA.assign(asked=np.where(DATA.y.isna(), "no", "yes")), maxit=1, seed=1)


def test_a_predictor_that_varies_in_one_training_row_is_kept():
    data = base(20_000)[0]
    data["rare"] = 1.0 * (data.index == data.y.last_valid_index())
    assert fcs.mice(data, maxit=0).logged_events.empty
