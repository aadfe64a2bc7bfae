import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fcs
from fcs.missingness import mcar_tests
from fcs.models.incomplete import scale_columns
from fcs.models.normal_em import in_data_units, maximise, sample_of


def fit_normal(values, labels):
    scaled = scale_columns(values, labels)
    return in_data_units(maximise(sample_of(scaled), labels, 5000), scaled)


def incomplete(rng, n, p, share):
    values = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + np.arange(p)
    return np.where(rng.random((n, p)) < share, np.nan, values)


def observed_parts(values, fit):
    for row in values[~np.isnan(values).all(axis=1)]:
        seen = ~np.isnan(row)
        yield seen, row[seen] - fit.mean[seen], fit.covariance[np.ix_(seen, seen)]


def test_em_equals_the_closed_form_for_monotone_data(gaps):
    x, y = gaps[["a", "b"]].to_numpy().T
    seen = ~np.isnan(y)
    slope, intercept = np.polyfit(x[seen], y[seen], 1)
    noise = np.var(y[seen] - slope * x[seen])
    fit = fit_normal(np.column_stack([x, y]), "ab")
    assert_allclose(fit.mean, [x.mean(), intercept + slope * x.mean()], atol=1e-8)
    expected = np.outer([1, slope], [1, slope]) * x.var() + np.diag([0, noise])
    assert_allclose(fit.covariance, expected, atol=1e-8)


@pytest.mark.parametrize("p", [3, 8])
def test_em_solves_the_likelihood_equations(p):
    values = incomplete(np.random.default_rng(p), 300, p, 0.3)
    fit = fit_normal(values, range(p))
    by_mean, by_covariance, log_likelihood = np.zeros(p), np.zeros((p, p)), 0
    for seen, residual, covariance in observed_parts(values, fit):
        pull = np.linalg.solve(covariance, residual)
        by_mean[seen] += pull
        by_covariance[np.ix_(seen, seen)] += np.outer(pull, pull) - np.linalg.inv(covariance)
        log_likelihood += stats.multivariate_normal.logpdf(residual, cov=covariance)
    assert_allclose(by_mean, 0, atol=1e-6)
    assert_allclose(by_covariance, 0, atol=1e-6)
    assert fit.log_likelihood == pytest.approx(log_likelihood, rel=1e-10)


def test_em_warns_when_it_stops_early(gaps, monkeypatch):
    monkeypatch.setattr(mcar_tests, "_MOST_ITERATIONS", 2)
    with pytest.warns(fcs.FcsWarning, match="did not converge in 2"):
        fcs.little_test(gaps)


def test_statistic_equals_its_definition():
    data = fcs.datasets.load("airquality")
    values = data.to_numpy(float)
    groups = {}
    for seen, residual, covariance in observed_parts(values, fit_normal(values, data.columns)):
        groups.setdefault(tuple(seen), (covariance, []))[1].append(residual)
    expected = sum(
        np.sum(rows, axis=0) @ np.linalg.solve(covariance, np.mean(rows, axis=0))
        for covariance, rows in groups.values()
    )
    test = fcs.little_test(data)
    assert test == pytest.approx((expected, 14, stats.chi2.sf(expected, 14), 4))
    assert repr(test) == "Little's MCAR test: chi-squared(14) = 35.11, p = 0.00142, 4 patterns"
    rescaled = data * [1e-8, 1e12, -1, 1, 1, 1] + [0, 0, 0, 1e9, 0, 0]
    assert fcs.little_test(rescaled.reindex(range(160))) == pytest.approx(test)


def test_p_values_are_uniform_under_mcar_and_small_under_mar(gaps):
    rng = np.random.default_rng(1)
    p_values = [fcs.little_test(incomplete(rng, 300, 4, 0.15)).p_value for _ in range(200)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert fcs.little_test(gaps).p_value < 1e-10


def test_bad_input(gaps):
    with pytest.raises(fcs.FcsValueError, match="nothing to test"):
        fcs.little_test(fcs.cc(gaps))
    with pytest.raises(fcs.FcsValueError, match="singular in 'a', 'b', 'total'"):
        fcs.little_test(gaps.assign(total=gaps["a"] + gaps["b"]))
    with pytest.raises(fcs.FcsValueError, match="'k', 'none'"):
        fcs.little_test(gaps.assign(k=0.1, none=np.nan))
    with pytest.raises(fcs.FcsTypeError, match="'g'"):
        fcs.little_test(gaps.assign(g=pd.Categorical(list("xyz") * 80)))
