"""`ipw` against a stacked sandwich computed in R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fcs

MODELS = {
    "ipw_linear": fcs.lm("y ~ gappy + g", robust="HC0"),
    "ipw_logistic": fcs.glm("event ~ gappy + g", "binomial", robust="HC0"),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_stacked_sandwich(name, data, reference):
    fit = fcs.ipw(data, MODELS[name], "~ y + g")
    assert_allclose(fit.coefficients, reference[name]["estimate"], atol=1e-8)
    assert_allclose(fit.covariance, reference[name]["covariance"], atol=1e-7)
    origin = pd.DataFrame({"gappy": [0.0], "g": ["a"]})
    assert fit.predict(origin)["se.fit"].item() == pytest.approx(fit.std_errors.iloc[0])


def test_the_default_response_model_has_every_complete_column(data):
    table = data[["y", "gappy", "g"]].assign(name=[f"row {k}" for k in data.index], one=1)
    table[("a", 1)] = data["o"] * 1e12
    fit = fcs.ipw(table.convert_dtypes().set_axis([0] * len(data)), "y ~ gappy")
    assert_allclose(fit.summary(), fcs.ipw(data, "y ~ gappy", "~ y + g + o").summary(), rtol=1e-6)
    assert fit.weights.sum() == pytest.approx(len(data), rel=0.1)


def test_a_saturated_model_gives_the_post_stratified_mean(data):
    fit = fcs.ipw(data, fcs.lm("gappy ~ 1", robust="HC0"), "~ g")
    groups = data.groupby("g")["gappy"]
    means, shares = groups.mean(), groups.size() / len(data)
    mean = means @ shares
    variance = shares**2 @ (groups.var(ddof=0) / groups.count())
    variance += shares @ (means - mean) ** 2 / len(data)
    assert (fit.coefficients.item(), fit.covariance.iloc[0, 0]) == pytest.approx((mean, variance))


def test_without_gaps_it_is_the_robust_fit(data):
    assert_allclose(fcs.ipw(data, "y ~ x").summary(), fcs.lm("y ~ x", robust=True)(data).summary())


def test_a_level_that_is_always_complete_has_weight_one(data):
    data["gappy"] = data["gappy"].mask(data["g"] == "a", data["x"])
    fit = fcs.ipw(data, "gappy ~ 1", "~ g")
    assert_allclose(fit.weights[data["g"] == "a"], 1, atol=1e-6)
    assert 0.05 < fit.std_errors.item() < 0.15


def test_a_level_that_is_never_complete_is_refused(data):
    data["gappy"] = data["gappy"].mask(data["g"] == "c")
    with pytest.raises(fcs.FcsValueError, match="No complete row resembles"):
        fcs.ipw(data, "y ~ gappy", "~ g")


def test_a_dominant_weight_is_named(data):
    data["gappy"] = data["x"].mask((data["g"] == "c") & data["g"].duplicated())
    with pytest.warns(fcs.FcsWarning, match="of all the weight"):
        fcs.ipw(data, "y ~ gappy", "~ g")


@pytest.mark.parametrize(
    ("model", "response", "message"),
    [
        ("y ~ gappy", "~ detected", "known in every row.*'detected'"),
        ("y ~ gappy", "y ~ x", "only an intercept and terms"),
        ("y ~ gappy", ["x"], "formula as text"),
        (fcs.lm("y ~ gappy", weights="o"), "~ y", "without weights"),
        (fcs.lm("y ~ gappy", subset="o > 0.5"), "~ y", "without weights"),
        (fcs.lm("y ~ gappy + cluster(g)"), "~ y", "without weights"),
        (fcs.multinom("g ~ gappy"), "~ y", "not fcs.multinom"),
        (np.mean, "~ y", "a model such as"),
    ],
)
def test_bad_input_is_refused(model, response, message, data):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.ipw(data, model, response)


def test_a_heavy_row_is_named_by_its_plain_label():
    row = np.arange(200)
    table = pd.DataFrame({"late": row > 99, "y": np.where((row < 100) | (row == 130), row, np.nan)})
    with pytest.warns(fcs.FcsWarning, match="Row 130 carries"):
        fcs.ipw(table.set_axis(row), "y ~ 1", "~ late")
