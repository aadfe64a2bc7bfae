"""The long form in the files of R, Stata and SPSS, and in Parquet and CSV."""

import datetime
import gzip
import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from pyarrow import parquet
from support import paths

import fcs
from fcs.io import writing
from fcs.io.reading import read_long

FIXTURES = paths.FIXTURES / "storage"
R = json.loads((FIXTURES / "r.json").read_text())
TYPED = ["rds", "dta", "sav", "parquet"]


def pooled(imp, formula="chl ~ age + bmi + hyp"):
    return fcs.pool(fcs.with_(imp, fcs.lm(formula))).pooled


@pytest.mark.parametrize("name", ["to_r.rds", "from_r.rds", "from_r.sav", "from_r.dta"])
def test_pooled_results_are_those_of_r(name):
    imp, expected = fcs.as_mids(FIXTURES / name), R[name.split(".")[0]]
    table = pooled(imp)
    assert list(table.index) == expected["term"]
    for column in ("estimate", "t", "df"):
        np.testing.assert_allclose(table[column], expected[column], rtol=1e-10)
    assert list(imp.data["age"].cat.categories) == R["levels"]
    if name != "to_r.rds":
        assert list(imp.data.columns) == ["age", "bmi", "hyp", "chl", "grade"]
        assert list(imp.data["grade"].cat.categories) == ["low", "mid", "high", "none"]
        assert imp.data["grade"].cat.ordered == (name != "from_r.dta")


def test_the_rds_file_is_the_one_that_r_read(tmp_path):
    fcs.as_mids(FIXTURES / "to_r.rds").export(tmp_path / "again.rds")
    ours, read = (path.read_bytes() for path in (tmp_path / "again.rds", FIXTURES / "to_r.rds"))
    assert gzip.decompress(ours) == gzip.decompress(read)


@pytest.fixture(scope="module")
def imp():
    rng, n = np.random.default_rng(2), 60
    days = pd.to_datetime("2020-01-01") + pd.to_timedelta(rng.permutation(n), "D")
    data = pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "Solar.R é": pd.array(rng.integers(0, 99, n), "Int64"),
            "with": pd.Categorical(rng.choice([10, 20, 30], n), [10, 20, 30, 40]),
            "grade": pd.Categorical(rng.choice(["ü", "NA", "a"], n), ["ü", "NA", "a"], True),
            "text": rng.choice(["b", "B", "a"], n),
            "flag": pd.array(rng.random(n) < 0.5, "boolean"),
            "day": days.date,
            "moment": days[::-1].tz_localize("Europe/Oslo"),
            "span": pd.to_timedelta(rng.permutation(n), "h"),
        }
    )
    data = data.mask(rng.random(data.shape) < 0.08).assign(name=[f"n{k}" for k in range(n)])
    return fcs.mice(data.set_axis([f"r{k}" for k in range(n)][::-1]), 3, "sample", maxit=1, seed=1)


@pytest.mark.parametrize("suffix", TYPED)
def test_round_trip(imp, suffix, tmp_path):
    imp.export(tmp_path / f"long.{suffix}")
    back = fcs.as_mids(tmp_path / f"long.{suffix}")
    assert list(back.data.index) == list(imp.data.index)
    pd.testing.assert_series_equal(back.nmis, imp.nmis)
    formula = "y ~ `Solar.R é` + `with` + text"
    pd.testing.assert_frame_equal(pooled(back, formula), pooled(imp, formula), check_exact=True)
    ours, theirs = imp.complete(3), back.complete(3)
    assert list(theirs["grade"].cat.categories) == ["ü", "NA", "a"]
    for name in ("grade", "flag", "day", "name"):
        assert list(theirs[name]) == list(ours[name])
    assert type(theirs["day"].iloc[0]) is datetime.date
    assert list(pd.to_datetime(theirs["moment"], utc=True)) == list(ours["moment"])
    spans = ours["span"].dt.total_seconds() if suffix in ("dta", "sav") else ours["span"]
    assert list(theirs["span"]) == list(spans)


def test_conventions(imp, tmp_path):
    imp.export(tmp_path / "a.dta")
    stata = pd.read_stata(tmp_path / "a.dta")
    assert list(stata.columns[:5]) == ["_mj", "_mi", "y", "Solar_R_é", "with_1"]
    assert list(stata["_mj"]) == list(np.repeat(range(4), 60))
    imp.export(tmp_path / "a.sav")
    spss, details = pyreadstat.read_sav(tmp_path / "a.sav")
    assert spss["Imputation_"].equals(stata["_mj"].rename("Imputation_"))
    assert details.variable_value_labels["grade"] == {1: "ü", 2: "NA", 3: "a"}
    imp.export(tmp_path / "a.csv", convention="spss")
    text = pd.read_csv(tmp_path / "a.csv", converters={"y": lambda text: float(text or "nan")})
    assert list(fcs.as_mids(text.iloc[:, :3]).complete(2)["y"]) == list(imp.complete(2)["y"])


def test_csv_is_what_pandas_writes(imp, tmp_path):
    imp.export(tmp_path / "a.csv")
    expected = imp.complete("long", include=True, order="first").to_csv(index=False)
    assert (tmp_path / "a.csv").read_text("utf-8").splitlines() == expected.splitlines()


@pytest.mark.parametrize("where", ["missing", "all"])
def test_csv_keeps_every_number_and_text(where, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK_CELLS", 1)
    rng, texts = np.random.default_rng(4), ["a,b", 'say "x"', "c\rd", "e\nf", "5%s %", "é"]
    numbers = rng.normal(size=600) * 10.0 ** rng.integers(-30, 30, 600)
    data = pd.DataFrame({'x,"%s': numbers, "f": numbers.astype("f4"), "t\r": texts * 100})
    imp = fcs.mice(data.mask(rng.random(data.shape) < 0.1), 2, "sample", where=where, seed=1)
    imp.export(tmp_path / "a.csv")
    floats = {'x,"%s': "f8", "f": "f4"}
    back = pd.read_csv(tmp_path / "a.csv", dtype=dict.fromkeys(floats, object)).astype(floats)
    expected = imp.complete("long", include=True, order="first")
    pd.testing.assert_frame_equal(back, expected, check_exact=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize("step", ["9h", "7ms"])
def test_csv_spells_all_of_a_column_s_times_alike(step, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK_CELLS", 1)
    spans = pd.to_timedelta(np.arange(600), "D") + pd.Timedelta(step) * (np.arange(600) // 590)
    data = pd.DataFrame({"x": [np.nan, *range(599)], "at": pd.Timestamp(2020, 1, 1) + spans})
    imp = fcs.mice(data.assign(span=spans), 2, "sample", seed=1)
    imp.export(tmp_path / "a.csv")
    expected = imp.complete("long", include=True, order="first").to_csv(index=False)
    assert (tmp_path / "a.csv").read_text("utf-8").splitlines() == expected.splitlines()


def test_parquet_is_written_a_table_at_a_time(imp, tmp_path):
    imp.export(tmp_path / "a.parquet")
    assert parquet.read_metadata(tmp_path / "a.parquet").num_row_groups == imp.m + 1
    pd.testing.assert_frame_equal(fcs.as_mids(tmp_path / "a.parquet").complete(1), imp.complete(1))


def test_rows_without_distinct_names_are_numbered(tmp_path):
    imp = fcs.mice(fcs.datasets.load("nhanes").set_axis([1] * 25), m=2, seed=1)
    with pytest.warns(fcs.FcsWarning, match="numbers them from 1"):
        imp.export(tmp_path / "a.rds")
    assert list(fcs.as_mids(tmp_path / "a.rds").data.index) == list(range(1, 26))


def test_a_failed_export_leaves_the_old_file(imp, tmp_path):
    path = tmp_path / "a.sav"
    path.write_text("old")
    with pytest.raises(fcs.FcsValueError, match="'big' has whole numbers past 2\\^53"):
        fcs.cbind(imp, big=np.arange(60) + 2**60).export(path)
    with pytest.raises(fcs.FcsValueError, match="'odd' holds a NUL"):
        fcs.cbind(imp, odd="a\0b").export(path)
    with pytest.raises(fcs.FcsValueError, match="two columns 'Id_'"):
        fcs.cbind(imp, Id_=1).export(path)
    with pytest.raises(fcs.FcsValueError, match="has the convention 'spss'"):
        imp.export(path, "r")
    with pytest.raises(fcs.FcsValueError, match="must end in one of"):
        imp.export(tmp_path / "a.xlsx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", TYPED)
def test_files_that_are_cut_short(imp, suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    imp.export(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(fcs.FcsValueError, match=f"a.{suffix}"):
        fcs.as_mids(path)


def test_r_code_is_not_read():
    with pytest.raises(fcs.FcsValueError, match=r"holds code.*saveRDS\(complete"):
        fcs.as_mids(FIXTURES / "code.rds")


def test_what_r_holds_in_unusual_ways():
    long = read_long(FIXTURES / "awkward.rds")
    assert list(long.level) == ["a", "<NA>", "b"]
    assert list(long.day.dropna()) == [datetime.date(1500, 1, 1), datetime.date(9999, 12, 31)]
    assert str(long.moment[0]) == "1500-01-01 12:00:00+00:00"
    assert list(long.moment.isna()) == [False, True, False]
    assert list(long.id) == ["1e+05", "123456.7", "1e-04"]
    assert list(long.code.isna()) == [False, True, True]
    assert list(long.scaled) == [-1, 0, 1]


def test_a_damaged_rds_file_is_never_read(tmp_path):
    whole, path = (FIXTURES / "from_r.rds").read_bytes(), tmp_path / "a.rds"
    for at in range(len(whole) - 1, 20, -7):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(fcs.FcsValueError):
                read_long(path)
