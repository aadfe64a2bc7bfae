"""Polars, Arrow and NumPy data go in, and come back as what they were."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import fcs

N = 60


def gapped(values, start):
    return [None if at % 9 == start else value for at, value in enumerate(values)]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(1)
    x, k = rng.normal(size=N), rng.integers(0, 3, (6, N))
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(int(d)) for d in rng.permutation(N)]
    moments = [datetime.datetime.combine(d, datetime.time(7)) for d in days[::-1]]
    grades = ["low", "mid", "high", "never"]
    columns = [
        pl.Series("x", x),
        pl.Series("y", gapped([np.nan, *(x + rng.normal(size=N))[1:]], 1)),
        pl.Series("single", gapped(rng.normal(size=N), 2), pl.Float32),
        pl.Series("small", gapped(k[0].tolist(), 3), pl.UInt8),
        pl.Series("big", gapped([2**60 + int(v) for v in k[1]], 4)),
        pl.Series("flag", gapped([bool(v) for v in k[2]], 5)),
        pl.Series("grade", gapped([grades[v] for v in k[3]], 6), pl.Enum(grades)),
        pl.Series("group", gapped(["zyx"[v] for v in k[4]], 7), pl.Categorical),
        pl.Series("text", gapped(["abc"[v] for v in k[5]], 8)),
        pl.Series("day", gapped(days, 1)),
        pl.Series("moment", gapped(moments, 2), pl.Datetime("ms", "Europe/Oslo")),
        pl.Series("span", gapped(rng.permutation(N).tolist(), 3), pl.Duration("us")),
        pl.Series(
            "price", gapped([Decimal("0.25") * int(v) for v in k[0][::-1]], 4), pl.Decimal(8, 2)
        ),
        pl.Series("nested", [[int(v)] for v in k[0]]),
    ]
    return pl.DataFrame(columns)


def run(data, **arguments):
    return fcs.mice(data, m=2, maxit=1, seed=1, n_jobs=1, **arguments)


pytestmark = pytest.mark.filterwarnings("ignore::fcs.FcsWarning")


def test_polars_comes_back_with_its_schema(table):
    imp = run(table)
    assert_frame_equal(imp.complete(0), table, check_exact=True)
    for completed in (*imp, imp.complete("stacked"), imp.iterate().complete(1)):
        assert completed.schema == table.schema
        assert sum(completed.null_count().row(0)) == 0
        assert not completed["y"].is_nan().any()
    assert imp.complete("long").drop(".imp", ".id").schema == table.schema
    assert imp.complete("broad").dtypes == table.dtypes * 2
    assert imp.complete(1, columns="grade").schema == table.select("grade").schema
    assert_frame_equal(fcs.as_mids(imp.complete("long", include=True)).complete(2), imp.complete(2))
    assert isinstance(imp.data, pd.DataFrame)
    assert isinstance(imp.to_pandas().complete(1), pd.DataFrame)
    assert list(imp.data["grade"].cat.categories) == ["low", "mid", "high", "never"]
    assert list(imp.data["group"].cat.categories) == ["x", "y", "z"]


@pytest.mark.parametrize("suffix", ["parquet", "rds", "sav"])
def test_polars_exports(table, suffix, tmp_path):
    imp = run(table.drop("big"))
    imp.export(tmp_path / f"long.{suffix}")
    back = fcs.as_mids(tmp_path / f"long.{suffix}")
    assert list(back.nmis) == list(imp.nmis)
    assert list(map(float, back.complete(2)["price"])) == list(map(float, imp.complete(2)["price"]))


def test_polars_is_saved(table, tmp_path):
    imp = run(table)
    imp.save(tmp_path / "run.fcs")
    back = fcs.load(tmp_path / "run.fcs")
    assert_frame_equal(back.complete([0, 2]), imp.complete([0, 2]), check_exact=True)


def test_an_enum_is_ordinal_only_on_request(table):
    data = table.select("x", "grade")
    assert run(data).method["grade"] == "polyreg"
    assert run(data, method={"grade": "polr"}).complete(1).schema == data.schema


def test_null_and_nan_stay_with_their_cells(table):
    data = table.select("x", "y", "single")
    imp = run(data, method={"y": ""})
    assert_frame_equal(imp.complete(1).select("y"), data.select("y"))
    assert_frame_equal(imp.filter("x > 0").complete(0), data.filter(pl.col("x") > 0))


def test_arrow_comes_back_with_its_schema(table):
    levels = pa.DictionaryArray.from_arrays(
        pa.array(gapped([0, 1, 2] * (N // 3), 2), pa.int16()), ["c", "a", "b", "d"], ordered=True
    )
    data = table.drop("y", "grade", "group").to_arrow().append_column("levels", levels)
    data = data.append_column(pa.field("short", pa.string(), False), [["p", "q"] * (N // 2)])
    data = pa.concat_tables([data[:20], data[20:]]).replace_schema_metadata({"study": "one"})
    imp = run(data)
    assert imp.complete(0).equals(data, check_metadata=True)
    assert imp.complete(2).schema.equals(data.schema, check_metadata=True)
    assert not any(column.null_count for column in imp.complete(2).columns)
    assert imp.method["levels"] == "polr"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_arrays_come_back_as_arrays(dtype):
    array = fcs.datasets.load("nhanes").to_numpy(dtype, na_value=np.nan).copy()
    imp, same = run(array), run(pd.DataFrame(array))
    array[:] = 0
    assert imp.complete(2).dtype == dtype
    np.testing.assert_array_equal(imp.complete(2), same.complete(2))
    assert list(imp.complete("long").columns) == [0, 1, 2, 3, ".imp", ".id"]


def test_masked_cells_are_missing():
    array = np.ma.masked_equal(np.random.default_rng(1).integers(0, 9, (40, 3)), 0)
    assert run(array).complete(1).min() > 0


def test_the_workflow_gives_the_numbers_of_pandas():
    frame = fcs.datasets.load("nhanes").astype(float).reset_index(drop=True)
    data, model = pl.from_pandas(frame), fcs.lm("chl ~ bmi")
    imp, expected = run(data), fcs.pool(fcs.with_(run(frame), model)).pooled
    for source in (imp, imp.complete("all")):
        pd.testing.assert_frame_equal(fcs.pool(fcs.with_(source, model)).pooled, expected)
    for function in (fcs.md_pattern, fcs.flux, fcs.quickpred):
        pd.testing.assert_frame_equal(function(data), function(frame))
    where = data.select(pl.all().is_null())[:, ::-1]
    assert_frame_equal(run(data, where=where).complete(1), imp.complete(1))
    assert imp.assign(age="age > 1").complete(1).schema["age"] == pl.Boolean
    assert fcs.rbind(imp, data).complete(1).shape == (50, 4)
    assert fcs.cbind(imp, data.select(z="age")).complete(1).columns[-1] == "z"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pl.LazyFrame({"a": [1]}), "collect it"),
        (np.zeros(3), "2-D array"),
        *(
            (pl.DataFrame({"a": pl.Series([1], dtype=dtype)}), "'a' hold objects or 128-bit")
            for dtype in (pl.Object, getattr(pl, "Int128", None))
            if dtype is not None
        ),
        (pa.table([[1], [2]], names=["a", "a"]), "must be distinct"),
    ],
)
def test_other_things_are_refused(data, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.mice(data)
