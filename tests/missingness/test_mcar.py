import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fcs
from fcs.missingness.mcar_tests import anderson_darling, anderson_darling_tail


def test_statistics_equal_r(gaps, imputed, reference):
    expected = reference["mcar"]["asymptotic"]
    test = fcs.mcar(gaps, imputed, use_chisq=2, alpha=0.999)
    for key in ["hawk_chisq", "hawk_df", "hawk_p", "ad_value"]:
        assert_allclose(getattr(test, key), expected[key], rtol=1e-10)
    assert_allclose(test.ad_p, expected["ad_p"], rtol=0.03)  # R interpolates in a table.
    assert_array_equal(test.removed_rows, expected["removed_rows"])
    assert "4 patterns, 237 rows used, 3 removed" in repr(test)


def test_simulated_p_values_agree_with_r(gaps, imputed, reference):
    test = fcs.mcar(gaps, imputed, use_chisq=1000, seed=1)
    assert_allclose(test.hawk_p, reference["mcar"]["simulated"]["hawk_p"], atol=0.015)
    assert test.ad_p is None


def test_runs_with_no_pattern_removed_and_in_any_units(gaps, imputed):
    options = {"min_n": 1, "method": "nonparametric"}
    units = np.array([1e-8, 1e12, -1, 1])
    test = fcs.mcar(gaps[3:], [table[3:] for table in imputed], **options)
    reordered = [(table[3:] * units)[list("cabd")] for table in imputed]
    assert not test.removed_rows.any()
    assert test.hawk_p is None
    assert_allclose(fcs.mcar(gaps[3:] * units, reordered, **options).ad_value, test.ad_value)


def test_size_and_power():
    rng = np.random.default_rng(1)

    def p_values(spread):
        full = pd.DataFrame(rng.normal(size=(200, 3)))
        full[:50] *= spread
        data = full.copy()
        data.iloc[:50, 0] = np.nan
        test = fcs.mcar(data, [full], alpha=1)
        return test.hawk_p[0], test.ad_p[0]

    assert_allclose(np.mean([p_values(1) for _ in range(60)], axis=0), 0.55, atol=0.2)
    assert max(p_values(3)) < 1e-6


def test_default_imputations_are_seeded():
    data = fcs.datasets.load("airquality")
    test = fcs.mcar(data, seed=1)
    assert len(set(test.hawk_p)) == 5
    assert_array_equal(test.hawk_p, fcs.mcar(data, seed=1).hawk_p)
    imp = fcs.mice(data, m=2, seed=1, print_flag=False)
    assert_array_equal(fcs.mcar(imp).hawk_p, fcs.mcar(data, imp.complete("all")).hawk_p)


def test_anderson_darling_with_ties_equals_its_definition():
    values, counts = np.random.default_rng(1).integers(0, 9, 30), np.array([7, 10, 13])
    levels, ties = (part[:-1] for part in np.unique(values, return_counts=True))
    below = np.cumsum(ties)
    expected = 0
    for group in np.split(values, [7, 17]):
        excess = 30 * (group[:, None] <= levels).sum(axis=0) - below * len(group)
        expected += (ties * excess**2 / (below * (30 - below))).sum() / 30 / len(group)
    assert anderson_darling(values, counts)[0] == pytest.approx(expected)


def test_limiting_tail():
    assert anderson_darling_tail(2.492, 1) == pytest.approx(0.05, abs=1e-4)
    j = np.arange(1, 60)
    for x in [0.5, 2, 12]:  # With 2 df the terms are exponential, and the tail is a series.
        exact = ((-1) ** (j + 1) * (2 * j + 1) * np.exp(-j * (j + 1) * x / 2)).sum()
        assert anderson_darling_tail(x, 2) == pytest.approx(exact, abs=1e-11)
    assert anderson_darling_tail(5000, 5000) == pytest.approx(0.5, abs=0.01)
    assert anderson_darling_tail(1e6, 3) == 1e-12


def test_bad_input(gaps, imputed):
    with pytest.raises(fcs.FcsTypeError, match="'age', 'hyp'"):
        fcs.mcar(fcs.datasets.load("nhanes2"))
    with pytest.raises(fcs.FcsValueError, match="two patterns"):
        fcs.mcar(gaps, imputed, min_n=100)
    for wrong in [gaps, imputed[0][::-1]]:
        with pytest.raises(fcs.FcsValueError, match="In imputation 2"):
            fcs.mcar(gaps, [imputed[0], wrong])
    with pytest.raises(fcs.FcsValueError, match="singular in 'a', 'e'"):
        fcs.mcar(gaps.assign(e=gaps["a"]), [imputed[0].assign(e=gaps["a"])])
