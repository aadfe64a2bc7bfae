"""The limits of Stata's and SPSS's files, and their dates."""

import datetime as dt
import errno
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fcs
from fcs.io.labelled import as_times
from fcs.io.reading import read_long

BOTH = pytest.mark.parametrize("suffix", ["dta", "sav"])


@pytest.fixture(scope="module")
def imp():
    return fcs.mice(pd.DataFrame({"x": [np.nan, *range(11)]}), 2, seed=1)


def exported(imp, path, columns):
    fcs.cbind(imp, pd.DataFrame(columns, imp.data.index)).export(path)
    return getattr(pyreadstat, f"read_{path.suffix[1:]}")(path)


@BOTH
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_times_of_any_unit(imp, suffix, unit, tmp_path):
    when = pd.date_range("2020-01-01 10:30", periods=12).as_unit(unit)
    frame, _ = exported(imp, tmp_path / f"a.{suffix}", {"when": when})
    assert frame.when[:12].tolist() == when.tolist()


@pytest.mark.parametrize("suffix", ["dta", "sav", "rds"])
def test_far_times_and_fractions_come_back(imp, suffix, tmp_path):
    when = [dt.datetime(9999, 12, 31), dt.datetime(1583, 1, 1), dt.datetime(2020, 1, 1, 1, 2, 3)]
    when.append(when[2].replace(microsecond=123_000))
    columns = {"when": when * 3, "day": [time.date() for time in when] * 3}
    fcs.cbind(imp, pd.DataFrame(columns, dtype=object)).export(tmp_path / f"a.{suffix}")
    back = read_long(tmp_path / f"a.{suffix}")[:12]
    assert back.when.dt.tz_localize(None).tolist() == columns["when"]
    assert back.day.tolist() == columns["day"]


def test_every_stata_opens_the_file(imp, tmp_path):
    imp.export(tmp_path / "a.dta")
    assert b"<release>118</release>" in (tmp_path / "a.dta").read_bytes()[:50]


@BOTH
def test_names_keep_their_letters(imp, suffix, tmp_path):
    names = ["größe", "年龄", "体重", "вес (кг)", "m²", "年" * 40, "年" * 41]
    frame, _ = exported(imp, tmp_path / f"a.{suffix}", dict.fromkeys(names, 1.5))
    long = ["年" * 32, "年" * 30 + "_1"] if suffix == "dta" else ["年" * 21, "年" * 20 + "_1"]
    assert list(frame.columns[3:]) == [*names[:3], "вес__кг_", "m_", *long]
    assert list(fcs.as_mids(tmp_path / f"a.{suffix}").data.columns[1:]) == names


@BOTH
def test_names_too_long_for_a_label_stay_distinct(imp, suffix, tmp_path):
    names = ["ä" * 130 + end for end in "ab"]
    with pytest.warns(fcs.FcsWarning, match="only the start of the names"):
        exported(imp, tmp_path / f"a.{suffix}", dict(zip(names, (1.5, 2.5), strict=True)))
    back = fcs.as_mids(tmp_path / f"a.{suffix}").data.iloc[0, 1:]
    assert back.tolist() == [1.5, 2.5]
    assert all(name.startswith("ä" * 70) for name in back.index)


def test_long_levels_stay_apart_in_spss(imp, tmp_path):
    levels = ["Я" * 70 + end for end in "abc"]
    with pytest.warns(fcs.FcsWarning, match="120 bytes.*'answer'"):
        exported(imp, tmp_path / "a.sav", {"answer": pd.Categorical(levels * 4)})
    back = fcs.as_mids(tmp_path / "a.sav").data.answer
    assert back.tolist() == ["Я" * 56 + f"... ({code})" for code in (1, 2, 3)] * 4


@BOTH
def test_long_text_with_missing_values(imp, suffix, tmp_path):
    notes = [None, *(letter * 3000 for letter in "abcdefghijk")]
    frame, _ = exported(imp, tmp_path / f"a.{suffix}", {"note": notes})
    assert frame.note[:12].tolist() == ["", *notes[1:]]


def test_repeated_value_labels_are_still_categories(tmp_path):
    labels = {"a": {1: "other", 2: "other", 3: "none"}}
    pyreadstat.write_sav(
        pd.DataFrame({"a": [1, 2, 3]}), tmp_path / "a.sav", variable_value_labels=labels
    )
    assert read_long(tmp_path / "a.sav").a.tolist() == ["other (1)", "other (2)", "none"]


DAY, MOMENT = dt.date(2014, 10, 4), dt.datetime(2014, 10, 4, 10, 30)
IN_STATA = (20000 * 86400 + 37800) * 1000
IN_SPSS = (DAY - dt.date(1582, 10, 14)).days * 86400


@pytest.mark.parametrize(
    ("suffix", "format", "number", "expected"),
    [
        *(("dta", one, 20000, DAY) for one in ("%td", "%tdDD/NN/CCYY", "%-td", "%dD_m_Y")),
        ("dta", "%tcDDmonCCYY_HH:MM", IN_STATA, MOMENT),
        ("dta", "%tC", IN_STATA + 25_000, MOMENT),
        ("dta", "%tcHH:MM", IN_STATA, MOMENT),
        ("dta", "%tcHH:MM", 37_800_000, MOMENT.time()),
        ("dta", "%tm", 657, 657),
        ("dta", "%9.0g", 20000, 20000),
        ("sav", "MOYR8", IN_SPSS, DAY),
        ("sav", "EDATE10", IN_SPSS + 37800, MOMENT),
        ("sav", "TIME8", 37800, MOMENT.time()),
        ("sav", "TIME8", 30 * 3600, dt.timedelta(hours=30)),
    ],
)
def test_dates_in_any_display_format(suffix, format, number, expected, tmp_path):
    path, write = tmp_path / f"a.{suffix}", getattr(pyreadstat, f"write_{suffix}")
    write(pd.DataFrame({"a": [number, np.nan]}), path, variable_format={"a": format})
    column = read_long(path).a
    assert column[0] == expected
    assert pd.isna(column[1])


@pytest.mark.parametrize(
    ("format", "number", "expected"),
    [
        *((one, 20000, DAY) for one in ("DATE9", "WORDDATE18", "DDMMYYS10", "E8601DA10")),
        *((one, IN_STATA / 1000, MOMENT) for one in ("DATETIME27.6", "DTDATE9")),
        ("BEST12", 20000, 20000),
    ],
)
def test_dates_of_sas(format, number, expected):
    assert as_times(pd.Series([number]), format, "sas")[0] == expected


NO_ROOM = """
import pathlib, resource, sys
import fcs

imp = fcs.mice(fcs.datasets.load("nhanes2"), 2, "sample", maxit=0)
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for suffix in "dta", "sav", "rds", "csv", "parquet", "fcs":
    path = pathlib.Path(sys.argv[1], f"a.{suffix}")
    write = imp.save if suffix == "fcs" else imp.export
    write(path)
    size = path.stat().st_size
    path.write_text("old")
    for room in 0, 100, size // 2, size - 8:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
        try:
            write(path)
        except OSError as error:
            print(error.errno, path.read_text())
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_without_room_is_the_system_s_error(tmp_path):
    command, root = [sys.executable, "-c", NO_ROOM, tmp_path], Path(fcs.__file__).parents[1]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert child.stdout.splitlines() == [f"{errno.EFBIG} old"] * 24, child.stderr
    assert len(list(tmp_path.iterdir())) == 6
