from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fcs

SUMMARIES = ["md_pattern", "md_pairs", "flux", "fico", "cc", "ic", "cci", "ici", "ncc", "nic"]


def test_summaries_equal_r(named_table, reference):
    name, data = named_table
    expected = reference["summaries"][name]
    pattern = fcs.md_pattern(data)
    assert_array_equal(pattern, expected["pattern"])
    assert list(pattern.columns) == expected["columns"]
    assert [str(count) for count in pattern.index] == expected["counts"]
    for key, counts in fcs.md_pairs(data)._asdict().items():
        assert_array_equal(counts, expected["pairs"][key])
    assert_allclose(fcs.flux(data), expected["flux"], atol=1e-12)
    assert_array_equal(fcs.fico(data), fcs.flux(data)["fico"])
    complete = np.array(expected["cci"])
    assert_array_equal(fcs.cci(data), complete)
    assert_array_equal(fcs.ici(data), ~complete)
    assert (fcs.ncc(data), fcs.nic(data)) == (complete.sum(), (~complete).sum())
    assert fcs.cc(data).equals(data[complete])
    assert fcs.ic(data).equals(data[~complete])


@pytest.mark.parametrize("p", [1, 16, 17, 70])
def test_many_columns_and_rows_match_plain_counting(p):
    missing = np.random.default_rng(p).random((9000, p)) < 0.01
    data = pd.DataFrame(np.where(missing, np.nan, 1.0))
    table = fcs.md_pattern(data)
    counted = Counter(map(tuple, missing[:, list(table.columns[:-1])].tolist()))
    assert_array_equal(table.iloc[:-1, :-1] == 0, sorted(counted))
    assert list(table.index[:-1]) == [counted[key] for key in sorted(counted)]
    assert_array_equal(fcs.md_pairs(data).rm, ~missing.T * 1.0 @ missing)


def test_complete_empty_and_rowless_tables():
    data = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    assert_array_equal(fcs.md_pattern(data), [[1, 1, 0], [0, 0, 0]])
    assert_array_equal(fcs.flux(data).loc["a"], [1, 0, np.nan, 0, 0, 0])
    assert_array_equal(fcs.flux(data.assign(z=np.nan)).loc["z"], [0, 1, 0, 1, 0, np.nan])
    assert fcs.ncc(fcs.ic(data)) == 0
    assert_array_equal(fcs.md_pattern(fcs.ic(data)), [[0, 0, 0]])


def test_local_picks_rows(gaps):
    assert fcs.flux(gaps, local=["c", "a"]).equals(fcs.flux(gaps).loc[["c", "a"]])


@pytest.mark.parametrize("name", [*SUMMARIES, "quickpred"])
def test_a_mids_means_its_data_and_columns_do_not_make_one(name, gaps):
    data = gaps.rename(columns={"a": "data", "b": "m"})
    function = getattr(fcs, name)
    assert str(function(SimpleNamespace(data=data, m=5))) == str(function(data))


def test_any_dtype_label_and_index():
    columns = {
        ("a", 1): pd.array([1, None, 3], "Int64"),
        ("a", 2): pd.arrays.FloatingArray(np.array([1, np.nan, 3]), np.zeros(3, bool)),
        ("b", ""): ["x", None, "y"],
        ("c", "`"): pd.to_datetime(["2020", None, "2021"], utc=True),
        ("d", 0): pd.Categorical(["x", None, "y"]),
    }
    data = pd.DataFrame(columns, index=["r", "r", "s"])
    assert_array_equal(fcs.md_pattern(data).iloc[-1], [1, 1, 1, 1, 1, 5])
    assert list(fcs.md_pattern(data).columns[:-1]) == list(columns)
    assert fcs.cc(data).equals(data.iloc[[0, 2]])
    assert list(fcs.flux(data, local=("a", 2)).index) == [("a", 2)]


def test_series_and_arrays_keep_their_type():
    assert fcs.cc(pd.Series([1, None, 3])).to_dict() == {0: 1, 2: 3}
    assert_array_equal(fcs.cc(np.array([[1, np.nan], [2, 3]])), [[2, 3]])
    with pytest.raises(fcs.FcsTypeError, match="DataFrame"):
        fcs.cc({"a": [1]})


def test_hazard_equals_r_without_ties(reference):
    data = pd.DataFrame(reference["survival"])
    assert_allclose(fcs.nelsonaalen(data, "time", "status"), data["hazard"], atol=1e-12)


@pytest.mark.parametrize("recode", [lambda s: s, lambda s: s + 1, lambda s: s.astype("boolean")])
def test_hazard_with_ties_and_gaps(recode):
    status = pd.Series([1, 1, 1, 0, 1, 1, None])
    data = pd.DataFrame({"t": [0.3, 0.1 + 0.2, 0.3, 2, 3, None, 2.5], "s": recode(status)})
    hazard = fcs.nelsonaalen(data.set_axis(list("gfedcba")), "t", "s")
    assert_allclose(hazard, [0.6, 0.6, 0.6, 0.6, 1.6, np.nan, 0.6])
    assert list(hazard.index) == list("gfedcba")


def test_hazard_refuses_bad_columns():
    data = pd.DataFrame({"time": [1, 2, 3], "status": [0, 1, 2], "text": list("aab")})
    with pytest.raises(fcs.FcsValueError, match="'status' holds 0, 1, 2"):
        fcs.nelsonaalen(data, "time", "status")
    with pytest.raises(fcs.FcsValueError, match="Did you mean 'time'"):
        fcs.nelsonaalen(data, "tim", "status")
    with pytest.raises(fcs.FcsTypeError, match="'text'"):
        fcs.nelsonaalen(data, "text", "status")
