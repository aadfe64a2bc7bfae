"""Excel, Parquet, SPSS, Stata and SAS files, in and out."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

openpyxl = pytest.importorskip("openpyxl")
pyreadstat = pytest.importorskip("pyreadstat")
pytest.importorskip("pyarrow")

MODEL = ("--model", "weight ~ income + smoker + site")
WRITERS = {
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.astype({"income": "Int64"}).to_parquet(path),
    "sav": pyreadstat.write_sav,
    "dta": pyreadstat.write_dta,
    "xpt": pyreadstat.write_xport,
}
LABELS = {"grade": {10: "low", 20: "mid", 40: "high"}}


@pytest.fixture
def typed(table):
    frame = pd.read_csv("clean.csv").astype({"site": object, "smoker": object})
    days = [datetime.date.fromisoformat(day) if day else None for day in table.day]
    return frame.assign(day=days)


@pytest.fixture
def coded(typed):
    return typed[["income", "weight"]].assign(grade=[10, 20, 40, np.nan, 20] * 4)


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_the_result_of_the_csv(command, typed, suffix):
    WRITERS[suffix](typed, f"a.{suffix}")
    assert command.impute(f"a.{suffix}", *MODEL) == command.impute("clean.csv", *MODEL)
    Path(f"a.{suffix}").write_text("a,b\n1,2\n")
    assert "cannot be read as" in command.error("pattern", f"a.{suffix}")


@pytest.mark.parametrize("suffix", ["tsv", "xlsx", "parquet", "sav", "dta", "rds"])
def test_each_long_file_pools_as_the_run_did(command, table, suffix):
    table.assign(id=[f"{k:03d}" for k in range(20)]).to_csv("a.csv", index=False)
    pooled = command.impute("a.csv", *MODEL, "-o", f"out.{suffix}").out
    assert command.ok("pool", f"out.{suffix}", *MODEL).out == pooled


def test_text_stays_text_in_a_workbook(command, table):
    texts = ["=1+1", "@SUM(A1)", "#N/A", "plain"] * 5
    more = {"=id": [f"{k:03d}" for k in range(20)], "big": [10**17 + k % 7 for k in range(20)]}
    table.assign(note=texts, **more).to_csv("a.csv", index=False)
    command.impute("a.csv", "--carry", "note", "-o", "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n", "d"}
    columns = {column[0]: column[1:21] for column in sheet.iter_cols(values_only=True)}
    assert columns["note"] == tuple(texts)
    assert (columns["=id"][7], columns["big"][1]) == ("007", str(10**17 + 1))
    assert (columns["income"][0], columns["day"][0]) == (980, datetime.datetime(2024, 1, 2))


def test_what_a_workbook_would_hide_is_refused(command, typed):
    def book(change):
        typed.to_excel("a.xlsx", index=False)
        workbook = openpyxl.load_workbook("a.xlsx")
        change(workbook.active)
        workbook.save("a.xlsx")
        return command.error("pattern", "a.xlsx")

    assert "B3 is a formula" in book(lambda sheet: sheet.cell(3, 2, "=1+1"))
    assert "A2:A3 are merged" in book(lambda sheet: sheet.merge_cells("A2:A3"))
    assert "'#DIV/0!'" in book(lambda sheet: sheet.cell(3, 2, "#DIV/0!"))
    assert "--sheet" in book(lambda sheet: sheet.parent.copy_worksheet(sheet))
    assert "20 rows" in command.ok("pattern", "a.xlsx", "--sheet", "Sheet1").out
    assert "cannot hold" in command.error("impute", "clean.csv", "-m", 60_000, "-o", "out.xlsx")


def test_parquet_keeps_its_types(command, typed):
    frame = typed.astype({"weight": "float32", "income": "Int32"}).assign(
        big=pd.array([None, *(2**60 + k % 5 for k in range(19))], dtype="Int64"),
        stage=pd.Categorical([1, 2, None, 3, 2] * 4, ordered=True),
        flag=pd.array([True, False, None, True] * 5),
        id=[f"{k:03d}" for k in range(20)],
    )
    frame.to_parquet("a.parquet")
    assert "polr" in command.impute("a.parquet", "-o", "out.parquet").err
    long = pd.read_parquet("out.parquet").drop(columns=[".imp", ".id"])
    pd.testing.assert_frame_equal(long[:20], pd.read_parquet("a.parquet"))
    assert long[20:].notna().all(axis=None)
    assert f",{frame.weight[0]:.1f}," in command.impute("a.parquet").out.splitlines()[1]


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_labelled_columns_keep_their_codes_and_labels(command, coded, suffix):
    WRITERS[suffix](coded, f"a.{suffix}", variable_value_labels=LABELS)
    model = ("--model", "weight ~ grade")
    pooled = command.impute(f"a.{suffix}", *model, "-o", f"out.{suffix}").out
    assert [line.split()[0] for line in pooled.splitlines()[2:]] == ["grademid", "gradehigh"]
    long, meta = getattr(pyreadstat, f"read_{suffix}")(f"out.{suffix}")
    assert meta.variable_value_labels["grade"] == LABELS["grade"]
    np.testing.assert_array_equal(long.grade[:20].astype(float), coded.grade)
    assert set(long.grade[20:]) == {10, 20, 40}
    assert command.ok("pool", f"out.{suffix}", *model).out == pooled
    assert command.impute(f"a.{suffix}").out.splitlines()[1].endswith(",low")


def test_spss_user_missing_values_are_gaps(command, coded):
    ordinal = {"variable_measure": {"grade": "ordinal"}}
    pyreadstat.write_sav(coded, "a.sav", variable_value_labels=LABELS, **ordinal)
    labels = {"grade": {**LABELS["grade"], 9: "refused"}, "income": {-99: "unknown"}}
    filled = coded.fillna({"grade": 9, "income": -99})
    ranges = {"grade": [9], "income": [-99]}
    pyreadstat.write_sav(
        filled, "b.sav", variable_value_labels=labels, missing_ranges=ranges, **ordinal
    )
    pyreadstat.write_sav(filled, "c.sav", variable_value_labels=labels, **ordinal)
    clean = command.impute("a.sav")
    assert "polr" in clean.err
    assert command.impute("b.sav") == clean
    assert "--na income=-99" in command.error("impute", "c.sav")
    assert command.impute("c.sav", "--na", "-99", "--na", "refused") == clean


def test_stata_extended_missing_values_need_a_decision(command, coded):
    pyreadstat.write_dta(coded, "a.dta")
    weight = coded.weight.astype(object).where(coded.weight.notna(), "a")
    pyreadstat.write_dta(
        coded.assign(weight=weight), "b.dta", missing_user_values={"weight": ["a"]}
    )
    assert "--na weight=.a" in command.error("impute", "b.dta")
    assert command.impute("b.dta", "--na", ".a") == command.impute("a.dta")


def test_labelled_text_and_times_survive_beside_codes(command, typed, coded):
    moments = pd.date_range("2024-01-01 08:30", periods=20, freq="7h")
    frame = coded.assign(sex=["m", "f", "", "f"] * 5, day=typed.day, moment=moments)
    labels = {**LABELS, "sex": {"f": "female", "m": "male"}}
    pyreadstat.write_sav(frame, "a.sav", variable_value_labels=labels)
    command.impute("a.sav", "-o", "out.sav")
    long, meta = pyreadstat.read_sav("out.sav")
    assert meta.variable_value_labels == labels
    pd.testing.assert_frame_equal(long.iloc[:20, 2:], pyreadstat.read_sav("a.sav")[0])
    assert set(long.sex[20:]) == {"f", "m"}


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_variable_labels_and_unused_value_labels_are_kept(command, coded, suffix):
    titles = {"income": "Income, €", "weight": "body weight"}
    labels = {"grade": {**LABELS["grade"], 50: "top"}, "income": {980: "the least"}}
    WRITERS[suffix](coded, f"a.{suffix}", column_labels=titles, variable_value_labels=labels)
    model = ("--model", "weight ~ grade + income")
    pooled = command.impute(f"a.{suffix}", *model, "-o", f"out.{suffix}").out
    meta = getattr(pyreadstat, f"read_{suffix}")(f"out.{suffix}")[1]
    assert titles.items() <= meta.column_names_to_labels.items()
    assert meta.variable_value_labels == labels
    assert command.ok("pool", f"out.{suffix}", *model).out == pooled


def test_codes_that_stata_cannot_label_are_renumbered(command, coded):
    labels = {"sex": {"f": "female", "m": "male"}, "dose": {0.5: "half", 1: "whole"}}
    frame = coded.assign(sex=["m", "f", "", "f"] * 5, dose=[0.5, 1, 1, None, 0.5] * 4)
    titles = {"sex": "é" * 120}  # Too long for Stata.
    pyreadstat.write_sav(frame, "a.sav", column_labels=titles, variable_value_labels=labels)
    model = ("--model", "weight ~ sex + dose")
    pooled = command.impute("a.sav", *model, "-o", "out.dta").out
    assert command.ok("pool", "out.dta", *model).out == pooled


def test_a_workbook_keeps_every_digit(command, typed):
    frame = typed[["income", "weight"]] / 7
    frame.to_csv("a.csv", index=False)
    command.impute("a.csv", "-o", "out.xlsx")
    np.testing.assert_array_equal(pd.read_excel("out.xlsx")[list(frame)][:20], frame)


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_times_of_day_stay_times(command, coded, suffix):
    times = [datetime.time(k, 30, 5) for k in range(20)]
    pyreadstat.write_sav(coded.assign(clock=[*times[:-1], None]), "a.sav")
    model = ("--model", "weight ~ income")
    pooled = command.impute("a.sav", *model, "-o", f"out.{suffix}").out
    assert list(getattr(pyreadstat, f"read_{suffix}")(f"out.{suffix}")[0].clock[:19]) == times[:19]
    assert command.ok("pool", f"out.{suffix}", *model).out == pooled


def test_stata_dates_with_a_format_of_their_own(command):
    frame = pd.DataFrame({"day": [20000, 20001, 20002, 20003, None], "x": [1, 2, 4, 3, 5]})
    pyreadstat.write_dta(frame, "a.dta", variable_format={"day": "%tdDD/NN/CCYY"})
    assert "0,1,2014-10-04,1" in command.impute("a.dta").out


@pytest.mark.parametrize("suffix", ["sav", "zsav"])
def test_labels_of_the_imputations_make_no_category(command, coded, suffix):
    model = ("--model", "weight ~ income")
    pyreadstat.write_sav(coded, "a.sav")
    pooled = command.impute("a.sav", *model, "-o", "out.sav").out
    labels = {"Imputation_": {0: "Original data", 1: "First", 2: "Second"}}
    long = pyreadstat.read_sav("out.sav")[0]
    pyreadstat.write_sav(
        long, f"b.{suffix}", variable_value_labels=labels, compress=suffix == "zsav"
    )
    assert command.ok("pool", f"b.{suffix}", *model).out == pooled


def test_a_fully_labelled_column_is_a_category_whatever_its_format(command, coded):
    pyreadstat.write_dta(
        coded, "a.dta", variable_value_labels=LABELS, variable_format={"grade": "%td"}
    )
    assert command.impute("a.dta").out.splitlines()[1].endswith(",low")
