"""`censored_mle` against R's survreg and closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fcs

CASES = {
    "normal": ("cbind(lo, hi) ~ x + g", {}),
    "normal_offset": ("cbind(lo, hi) ~ x + offset(o)", {"dist": "gaussian"}),
    "tobit": ("detected ~ x + g", {"below": 1}),
    "exponential": ("cbind(from, to) ~ x + g", {"dist": "exponential"}),
    "exponential_offset": ("cbind(from, to) ~ x + offset(o)", {"dist": "exponential"}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_survreg(name, data, reference):
    formula, options = CASES[name]
    fit = fcs.censored_mle(formula, data, **options)
    assert_allclose(fit.coefficients, reference[name]["estimate"], atol=1e-8)
    assert_allclose(fit.covariance, reference[name]["covariance"], atol=1e-7)
    assert fit.loglik == pytest.approx(reference[name]["loglik"], abs=1e-7)
    assert pickle.loads(pickle.dumps(fit)).converged


def test_a_right_censored_exponential_mean_is_time_over_events():
    times = pd.DataFrame({"t": [1.0, 2.0, 0.5, np.nan, np.nan], "end": [9, 9, 9, 4, 6]})
    fit = fcs.censored_mle("t ~ 1", times, "exponential", above="end")
    assert fit.summary(exponentiate=True)["estimate"].item() == pytest.approx(13.5 / 3)
    assert fit.std_errors.item() == pytest.approx(3**-0.5)
    assert fit.n_censored == 2


@pytest.mark.parametrize(("factor", "shift"), [(1e-8, 0), (1e12, 0), (1, 1e9)])
def test_units_do_not_matter(factor, shift, data):
    usual = fcs.censored_mle("cbind(lo, hi) ~ x", data)
    data[["lo", "hi", "x"]] = data[["lo", "hi", "x"]] * factor + shift
    fit = fcs.censored_mle("cbind(lo, hi) ~ x", data)
    assert_allclose(fit.summary().loc["x"][:2], usual.summary().loc["x"][:2], rtol=1e-6)
    assert fit.sigma == pytest.approx(usual.sigma * factor, rel=1e-6)


@pytest.mark.parametrize("dist", ["normal", "exponential"])
@pytest.mark.parametrize("width", [1e-15, 2e-9, 1e-7])
def test_narrow_intervals_are_exact_values(dist, width, data):
    data["y"] = data["y"].abs()
    exact = fcs.censored_mle("cbind(y, y) ~ x", data, dist)
    narrow = fcs.censored_mle(f"cbind(y, y + {width}) ~ x", data, dist)
    assert_allclose(narrow.summary().iloc[:, :2], exact.summary().iloc[:, :2], atol=1e-5)


def test_limits_may_be_given_in_any_way(data):
    data = data.assign(limit=1).set_axis([f"r{k}" for k in range(len(data))]).convert_dtypes()
    usual = fcs.censored_mle("detected ~ x", data, below=1).coefficients
    for below in ("limit", "2 - limit", data["limit"][::-1], [1] * len(data)):
        assert_allclose(fcs.censored_mle("detected ~ x", data, below=below).coefficients, usual)


def test_rows_without_a_limit_or_a_predictor_are_left_out(data):
    limits = np.where(data.index < 30, np.nan, 1)
    fit = fcs.censored_mle("detected ~ gappy", data, below=limits)
    kept = data[data["gappy"].notna() & (data["detected"].notna() | (data.index >= 30))]
    assert fit.nobs == len(kept)
    assert_allclose(
        fit.coefficients, fcs.censored_mle("detected ~ gappy", kept, below=1).coefficients
    )


def test_fits_to_imputed_predictors_pool(data):
    imp = fcs.mice(data[["gappy", "y"]], m=3, seed=1)
    tables = [table.assign(detected=data["detected"]) for table in imp]
    pooled = fcs.pool([fcs.censored_mle("detected ~ gappy", one, below=1) for one in tables])
    assert list(pooled.qbar.index) == ["(Intercept)", "gappy", "Log(scale)"]


def test_aliased_and_unbounded_terms_are_named(data):
    with pytest.warns(fcs.FcsWarning, match="cannot be estimated"):
        fit = fcs.censored_mle("detected ~ x + I(2 * x)", data, below=1)
    assert fit.coefficients.isna().tolist() == [False, False, True, False]
    with pytest.warns(fcs.FcsWarning, match="no maximum.*'low'"):
        fcs.censored_mle("detected ~ x + low", data.assign(low=(data["y"] < -1) * 1), below=1)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("detected ~ x", {}, "in one way"),
        ("cbind(lo, hi) ~ x", {"below": 1}, "in one way"),
        ("cbind(hi, lo) ~ x", {}, "Mend its limits"),
        ("cbind(lo, hi) ~ x", {"dist": "exponential"}, "No exponential value"),
        ("cbind(lo, hi) ~ x", {"dist": "weibull"}, "dist cannot be"),
        ("cbind(y, NA) ~ x", {}, "censored on one side"),
        ("cbind(0 * y, 0 * y) ~ x", {}, "do not vary"),
        ("log(x) ~ 1", {"below": 0}, "undefined"),
        ("g ~ x", {"below": 0}, "must be numbers"),
        ("detected ~ x", {"below": "g"}, "below must be a number"),
        ("detected ~ x", {"below": "limit"}, "limit"),
    ],
)
def test_bad_input_is_refused(formula, options, message, data):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.censored_mle(formula, data, **options)


@pytest.mark.parametrize("dist", ["normal", "exponential"])
@pytest.mark.parametrize("far", [1e6, 1e15])
def test_a_distant_end_is_as_good_as_none(dist, far):
    rng = np.random.default_rng(1)
    x, edges = rng.normal(size=200), np.array([0, 0.5, 1, 2, np.inf])
    bins = np.searchsorted(edges, rng.exponential(np.exp(x / 2)))
    table = pd.DataFrame({"x": x, "lo": edges[bins - 1], "hi": edges[bins]})
    unbounded, bounded = (
        fcs.censored_mle("cbind(lo, hi) ~ x", one, dist) for one in (table, table.clip(upper=far))
    )
    assert_allclose(bounded.summary(), unbounded.summary(), rtol=1e-6)
    assert bounded.loglik == pytest.approx(unbounded.loglik)
