"""`compare`: each row is its method's own result, or says why there is none."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support.cases import unwarned

import fcs

METHODS = ["listwise", "pairwise", "mean", "regression", "stochastic", "ipw", "ml", "mi"]


def refused(table):
    notes = table.groupby("method")["note"].first()
    assert (table["estimate"].isna() == table["note"].str.startswith("Does not apply")).all()
    return notes[notes.str.startswith("Does not apply")]


def test_rows_are_the_methods_own_results(data):
    data, model = data[["y", "gappy", "g"]], fcs.lm("y ~ gappy + g")
    imp = fcs.mice(data, seed=1)
    before, table = data.copy(), fcs.compare(data, model, imp=imp, seed=1, conf_level=0.9)
    pd.testing.assert_frame_equal(data, before)
    assert list(table.index.unique("method")) == METHODS
    predicted = fcs.lm("gappy ~ y + g")(data).predict(data)["fit"]
    fits = {
        "listwise": model(data),
        "mean": model(data.fillna({"gappy": data["gappy"].mean()})),
        "regression": model(data.fillna({"gappy": predicted})),
        "ipw": fcs.ipw(data, model),
        "ml": fcs.em(data).regression(model.formula),
        "mi": imp.with_(model).pool(),
    }
    for name, fit in fits.items():
        own = fit.summary(conf_int=True, conf_level=0.9)
        assert_allclose(table.loc[name, own.columns], own, atol=1e-9)


def test_pairwise_equals_r_and_without_gaps_lm(data, reference):
    table = fcs.compare(data, "detected ~ gappy + o", "pairwise")
    assert_allclose(table["estimate"][1:], reference["pairwise"])
    both = fcs.compare(data, "y ~ x * g", ["pairwise", "listwise"]).drop(columns="note")
    assert_allclose(both.loc["pairwise"], both.loc["listwise"])


def test_it_shows_which_methods_recover_a_slope():
    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(2, 6000))
    y = x + noise
    sizes = np.where(rng.random(6000) < expit(y), np.nan, np.exp(x / 10))
    data = pd.DataFrame({"size": sizes, "weight": np.exp(y / 10)})
    with unwarned():
        table = fcs.compare(data, "log(weight) ~ log(size)", m=5, seed=1)
    slopes = table.xs("log(size)", level="term")["estimate"]
    assert list(slopes.index[(slopes - 1).abs() < 0.05]) == ["stochastic", "ipw", "ml", "mi"]


@pytest.mark.parametrize(
    ("model", "reasons"),
    [
        (fcs.glm("event ~ gappy", "binomial"), {"pairwise": "fcs.glm", "ml": "fcs.glm"}),
        (fcs.lm("y ~ gappy * event"), {"ml": "nonlinear", "mi": "interactions"}),
        (fcs.lm("y ~ gappy + I(gappy^2)"), {"ml": "nonlinear", "mi": "curves"}),
        (fcs.lm("y ~ I(gappy^2)"), {"mi": "curves"}),
        (fcs.lm("y ~ gappy", weights="o"), dict.fromkeys(["pairwise", "ipw", "ml"], "weights")),
        (fcs.lm("y ~ g"), dict.fromkeys(["mean", "regression", "stochastic", "ml"], "'g'")),
        (fcs.multinom("factor(event) ~ gappy"), dict.fromkeys(["pairwise", "ipw", "ml"], "multi")),
    ],
)
def test_a_method_that_does_not_apply_says_why(model, reasons, data):
    data = data[["y", "gappy", "event", "o"]].assign(g=data["g"].mask(data.index < 9))
    with unwarned():
        notes = refused(fcs.compare(data, model, m=2, seed=1))
    assert set(notes.index) == set(reasons)
    assert all(reason in notes[name] for name, reason in reasons.items())


def test_other_columns_and_types_do_no_harm(data):
    table = data[["y"]].assign(
        count=(data["gappy"] * 2).round().astype("Int64"),
        name=[f"row {k}" for k in data.index],
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(data["o"], "D"),
        empty=np.nan,
        one=1,
    )
    table[("a", 1)] = data["g"]
    with unwarned():
        result = fcs.compare(table, "count ~ 1", m=2, seed=1)
    assert refused(result).empty
    assert result.loc["mean", "estimate"].item() == pytest.approx(table["count"].mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "y ~ gapy"}, "gappy"),
        ({"model": "g ~ x"}, "not one column of numbers"),
        ({"methods": ["locf"]}, "methods cannot be"),
        ({"conf_level": 95}, "conf_level"),
        ({"imp": "pmm"}, "result of fcs.mice"),
        ({"response": "~ why"}, "why"),
    ],
)
def test_bad_input_is_refused(arguments, message, data):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.compare(data[["x", "y", "g", "gappy"]], **{"model": "y ~ gappy", "m": 2, **arguments})


def test_imputations_of_other_data_are_refused(data):
    data = data[["y", "gappy", "g"]]
    imp = fcs.mice(data.astype({"g": "category"}), method="norm", seed=1)
    assert fcs.compare(data, "y ~ gappy + g", "mi", imp=imp)["estimate"].notna().all()
    with pytest.raises(fcs.FcsValueError, match="other values of column 'y'"):
        fcs.compare(data.assign(y=-data["y"]), "y ~ gappy + g", imp=imp)
