"""Index, labels and dtypes come back as they went in."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.cases import assert_faithful, assert_same_chains, base, punch, quiet

import fcs
from fcs.data.columns import read_column

DATA, TRUTH = base()
WHOLE = (TRUTH * 10 + 60).round().astype("int64")
DAYS = pd.to_timedelta(WHOLE, unit="D")
MOMENTS = pd.Timestamp("2020-03-01 00:00:00.000000001") + DAYS
WORDS = pd.Series(np.array(["low", "mid", "top"], dtype=object)[np.digitize(TRUTH, [-0.5, 0.5])])
NUMBERS = {
    "Int64": WHOLE.astype("Int64"),
    "UInt8": WHOLE.astype("UInt8"),
    "past 2^53": WHOLE.astype("Int64") + 2**60,
    "past 2^63": WHOLE.astype("UInt64") + np.uint64(2**63),
    "wide integers": WHOLE.astype("Int64") * 2**54 + WHOLE,
    "float32": TRUTH.astype("float32"),
    "Float32": TRUTH.astype("Float32"),
    "Float64": TRUTH.astype("Float64"),
    "sparse": TRUTH.astype("Sparse[float]"),
    "arrow int": WHOLE.astype("int32[pyarrow]"),
    "arrow float": TRUTH.astype("double[pyarrow]"),
    "arrow decimal": WHOLE.map(decimal.Decimal).astype(pd.ArrowDtype(pa.decimal128(6, 2))),
    "object floats": TRUTH.astype(object),
    "object ints": WHOLE.astype(object),
    "decimals": WHOLE.map(lambda value: decimal.Decimal(value) / 100),
    "datetime": MOMENTS,
    "datetime in seconds": MOMENTS.dt.floor("s").astype("datetime64[s]"),
    "zoned": MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Europe/Amsterdam"),
    "timedelta": DAYS,
    "period": MOMENTS.dt.to_period("D"),
    "dates": MOMENTS.dt.date,
    "arrow timestamp": MOMENTS.astype("timestamp[ns][pyarrow]"),
    "arrow date": MOMENTS.dt.date.astype("date32[pyarrow]"),
    "arrow duration": DAYS.astype("duration[us][pyarrow]"),
}
CATEGORIES = {
    "boolean": (TRUTH > 0).astype("boolean"),
    "object bools": (TRUTH > 0).astype(object),
    "arrow bool": (TRUTH > 0).astype("bool[pyarrow]"),
    "object text": WORDS.astype(object),
    "string": WORDS.astype("string"),
    "arrow text": WORDS.astype(pd.ArrowDtype(pa.string())),
    "category": WORDS.astype(pd.CategoricalDtype(["top", "never", "low", "mid"])),
    "ordered": WORDS.astype(pd.CategoricalDtype(["low", "mid", "top"], ordered=True)),
    "integer levels": (WHOLE // 30).astype("category"),
    "intervals": pd.qcut(TRUTH, 3),
}
COLUMNS = NUMBERS | CATEGORIES


def with_gaps(name):
    series = COLUMNS[name]
    gaps = DATA.y.isna()
    if name == "sparse":
        return DATA.assign(y=DATA.y.astype(series.dtype))
    holed = series.copy()
    holed[gaps] = None
    return DATA.assign(y=holed)


def rank_accuracy(imp, name):
    gaps = DATA.y.isna()
    order = {value: at for at, value in enumerate(sorted(set(imp.complete("stacked").y)))}
    ranks = [[order[value] for value in table.y[gaps]] for table in imp]
    return np.mean([np.corrcoef(own, TRUTH[gaps])[0, 1] for own in ranks])


@pytest.mark.parametrize("name", COLUMNS)
def test_default_methods_return_observed_values_in_the_same_dtype(name):
    data = with_gaps(name)
    imp = fcs.mice(data, seed=1, maxit=2)
    assert_faithful(imp, data)
    assert set(imp.complete("stacked").y) == set(data.y.dropna())
    assert imp.complete("long", include=True).y.dtype == data.y.dtype == imp.imp["y"][1].dtype
    assert rank_accuracy(imp, name) > (0.7 if name in NUMBERS else 0.55)
    assert_same_chains(fcs.mice(data, seed=1, maxit=1).iterate(), imp)


@pytest.mark.parametrize("name", NUMBERS)
def test_norm_returns_new_values_in_the_same_dtype(name):
    data = with_gaps(name)
    data["x"] = punch(data.x, 0.1, seed=5)
    imp = quiet(data, method="norm", maxit=3)
    assert_faithful(imp, data)
    assert rank_accuracy(imp, name) > 0.65
    assert_same_chains(quiet(data, method="norm", maxit=2).iterate(), imp)


@pytest.mark.parametrize("name", COLUMNS)
def test_any_type_predicts(name):
    data = pd.DataFrame({"x": COLUMNS[name], "y": DATA.y})
    cells = quiet(data).imp["y"]
    assert np.corrcoef(cells[1], TRUTH[cells.index])[0, 1] > 0.5


def test_methods_follow_the_dtype():
    data = pd.DataFrame({name: with_gaps(name).y for name in COLUMNS} | {"x": TRUTH > 0})
    methods = fcs.make_method(data)
    assert (methods[list(NUMBERS)] == "pmm").all()
    chosen = methods[["boolean", "string", "category", "ordered", "x"]].tolist()
    assert chosen == ["logreg", "polyreg", "polyreg", "polr", ""]


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1],
        ["class", "a b + c", "é`"],
        pd.Index([("a", 1), "b", 3], tupleize_cols=False),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["p", "q"]),
        pd.to_datetime(["2020-01-01", "2020-02-01", "2020-03-01"]),
    ],
)
def test_labels_are_never_parsed(labels):
    data = DATA.set_axis(labels, axis=1)
    method, matrix = fcs.make_method(data), fcs.make_predictor_matrix(data)
    imp = fcs.mice(data, seed=1, method=method, predictor_matrix=matrix, visit_sequence=[labels[2]])
    assert_faithful(imp, data)
    np.testing.assert_array_equal(imp.imp[labels[2]], fcs.mice(DATA, seed=1).imp["y"])
    assert "5 imputations" in repr(imp)
    assert imp.chain_mean.shape == (25, 1)


@pytest.mark.parametrize(
    "index",
    [
        np.random.default_rng(0).permutation(200),
        [f"row {i}" for i in range(200)],
        np.arange(200) // 4,
        pd.MultiIndex.from_product([range(50), list("abcd")], names=["unit", "wave"]),
        pd.date_range(datetime.date(2020, 1, 1), periods=200, tz="UTC", name="day"),
    ],
)
def test_the_index_is_kept_and_the_frame_never_changes(index):
    data = DATA.set_axis(index)
    before = data.copy()
    imp = fcs.mice(data, seed=1, post={"y": lambda values, rows: values + 0 * rows.x})
    pd.testing.assert_frame_equal(data, before)
    for copy in (data, imp.data, imp.complete(1), imp.complete(0), imp.imp["y"]):
        copy.iloc[:, :] = 7.0
    assert_faithful(imp, before)
    np.testing.assert_array_equal(imp.imp["y"], fcs.mice(DATA, seed=1).imp["y"])
    back = fcs.as_mids(imp.complete("long", include=True))
    pd.testing.assert_frame_equal(
        back.complete(2), imp.complete(2), check_names=False, check_freq=False
    )


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_identifiers_are_carried_through_unused(dtype):
    data = DATA.assign(name=pd.Series([f"id{i}" for i in range(200)], dtype=dtype))
    imp = fcs.mice(data, seed=1)
    assert_faithful(imp, data)
    assert imp.logged_events.dep.tolist() == ["name"]
    assert not imp.predictor_matrix["name"].any()
    data.loc[3, "name"] = None
    with pytest.warns(fcs.FcsWarning, match="'name' keeps its missing values.*identifier"):
        assert fcs.mice(data).complete(1).isna().sum().tolist() == [0, 0, 0, 1]


def test_lists_and_complex_numbers_are_carried_through():
    data = DATA.assign(tags=[[i] for i in range(200)], wave=np.arange(200) * 1j)
    assert_faithful(fcs.mice(data), data)


@pytest.mark.parametrize("stray", [".", "n/a", "<5", "refused"])
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_numbers_as_text_are_refused(stray, dtype):
    text = WHOLE.astype(str).mask(WHOLE.index == 7, stray).astype(dtype)
    with pytest.raises(
        fcs.FcsValueError, match=f"'w' holds numbers as text.*'{stray}'.*to_numeric"
    ):
        fcs.mice(DATA.assign(w=text))


def test_few_numbers_with_a_stand_in_and_many_numerals_are_refused():
    with pytest.raises(fcs.FcsValueError, match=r"'w' holds numbers as text.*'\.'"):
        fcs.mice(DATA.assign(w=["0", "1", "1", "."] * 50))
    with pytest.raises(fcs.FcsValueError, match="'w' holds numbers as text"):
        fcs.mice(DATA.assign(w=TRUTH.astype(str)))
    assert fcs.mice(DATA.assign(w=["1", "2", "3a", "3b"] * 50)).predictor_matrix.loc["y", "w"] == 1


def test_infinity_is_refused_by_column_and_row():
    data = DATA.set_axis([f"r{i}" for i in range(200)])
    data.loc["r9", "z"] = -np.inf
    with pytest.raises(fcs.FcsValueError, match="'z' is infinite in row 'r9'"):
        fcs.mice(data)


def test_integers_out_of_their_range_are_refused_and_coarse_rounding_is_warned_of():
    small = pd.Series(np.clip(TRUTH.round(), 0, None)).astype("UInt8").mask(DATA.y.isna())
    with pytest.raises(fcs.FcsValueError, match="'y' got values that its type UInt8 cannot hold"):
        fcs.mice(DATA.assign(y=small), method="norm", seed=1)
    with pytest.warns(fcs.FcsWarning, match="'y' holds integers"):
        imp = fcs.mice(DATA.assign(y=small), method="norm", bounds={"y": (0, None)}, seed=1)
    assert imp.imp["y"][1].min() == 0


@pytest.mark.parametrize("dtype", ["Float64", "double[pyarrow]"])
def test_nan_held_as_a_value_is_a_gap_everywhere(dtype):
    data, _ = base()
    if dtype == "Float64":
        y = pd.arrays.FloatingArray(data.y.to_numpy(), np.zeros(200, dtype=bool))
    else:
        y = pd.arrays.ArrowExtensionArray(pytest.importorskip("pyarrow").array(data.y.to_numpy()))
    data = data.assign(y=y)
    imp = fcs.mice(data, where=fcs.make_where(data), seed=1)
    assert imp.nmis.y == len(imp.imp["y"]) == 60
    assert np.isfinite(fcs.as_mids(imp.complete("long", include=True)).complete().y.tolist()).all()
    assert not data.y.isna().any()


def test_a_long_frame_that_lies_row_by_row_gives_the_same_result():
    values = np.random.default_rng(0).normal(size=(70_000, 4))
    values[::7, 1], values[:, 3], values[-1, 3] = np.nan, 2, np.nan
    by_row, by_column = (pd.DataFrame(np.array(values, order=o), copy=False) for o in "CF")
    ours, theirs = (quiet(data, m=1, maxit=1) for data in (by_row, by_column))
    pd.testing.assert_frame_equal(ours.complete(1), theirs.complete(1), check_exact=True)
    pd.testing.assert_frame_equal(ours.logged_events, theirs.logged_events)
    values[65_000, 2] = -np.inf
    with pytest.raises(fcs.FcsValueError, match="Column 2 is infinite in row 65000"):
        fcs.mice(pd.DataFrame(values, copy=False))


@pytest.mark.parametrize("dtype", [object, "string[python]", "str"])
def test_text_that_differs_only_after_a_nul_keeps_its_levels(dtype):
    texts = pd.Series(["a", "a\0b", "a\0c", "a"], dtype=dtype)
    column = read_column("t", texts)
    assert column.values.tolist() == column.codes_of(texts).tolist() == [0, 1, 2, 0]
