import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fcs
from fcs.missingness.predictors import target_correlations

METHODS = ["pearson", "spearman", "kendall"]


def test_options_equal_r(named_table, reference):
    name, data = named_table
    cases = {
        "plain": {},
        "minpuc": {"minpuc": 0.3},
        "by_target": {"mincor": np.linspace(0.5, 0.1, data.shape[1])},
        "named": {"mincor": 0.4, "include": data.columns[:2], "exclude": data.columns[1:3]},
    }
    for case, options in cases.items():
        assert_array_equal(fcs.quickpred(data, **options), reference["quickpred"][name][case])


@pytest.mark.parametrize("method", METHODS)
def test_thresholds_equal_r(named_table, reference, method):
    name, data = named_table
    for step, expected in enumerate(reference["quickpred"][name][method], 1):
        assert_array_equal(fcs.quickpred(data, step / 20, method=method), expected)


@pytest.mark.parametrize("method", METHODS)
def test_correlations_equal_pandas(method):
    rng = np.random.default_rng(1)
    values = rng.integers(0, 6, (60, 5)) * 0.1
    values[rng.random(values.shape) < 0.3] = np.nan
    values[~np.isnan(values[:, 0]), 4] *= 1e-7  # Barely varies where column 0 is seen.
    values[:, 4] += np.isnan(values[:, 0])
    expected = pd.DataFrame(np.hstack([values, ~np.isnan(values)])).corr(method).fillna(0)
    found = np.vstack(target_correlations(values, method))
    assert_allclose(found, expected.iloc[:, :5], atol=1e-9)


@pytest.mark.parametrize(("factor", "offset"), [(1e-8, 0), (-1e12, 0), (1, 1e9)])
def test_units_do_not_matter(gaps, factor, offset):
    assert fcs.quickpred(gaps * factor + offset, 0.3).equals(fcs.quickpred(gaps, 0.3))


def test_constants_and_identifiers_never_predict(gaps):
    data = gaps.sort_values("b").assign(k=0.1, name=[f"n{i:03}" for i in range(len(gaps))])
    chosen = fcs.quickpred(data, mincor=0)
    assert not chosen[["k", "name"]].any(axis=None)
    assert chosen.loc["b", "a"] == 1


def test_thresholds_are_matched_by_label(gaps):
    limits = {"c": 0.9, "d": 0.0, "a": 0.5, "b": 0.2}
    expected = fcs.quickpred(gaps, [0.5, 0.2, 0.9, 0.0])
    assert fcs.quickpred(gaps, limits).equals(expected)
    assert fcs.quickpred(gaps, pd.DataFrame(dict.fromkeys("dbca", limits))).equals(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "e"}, "not a column"),
        ({"mincor": [0.1, 0.2]}, "each of the 4"),
        ({"mincor": {"a": 0.1}}, "every column once"),
        ({"minpuc": 25}, "between 0 and 1"),
        ({"method": "spear"}, "'spearman'"),
        ({"inc": "a"}, "Use 'include'"),
    ],
)
def test_bad_options(gaps, options, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.quickpred(gaps, **options)
