"""The commands give the library's numbers, harm no file, and fail in one line."""

import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fcs
from fcs.io.cells import FileColumn

FORMULA = "log(Ozone) ~ Solar.R + Wind"


@pytest.fixture
def air(command):
    fcs.datasets.load("airquality").to_csv("air.csv", index=False, float_format="%g")
    return pd.read_csv("air.csv").astype({"Ozone": "Int64", "Solar.R": "Int64"})


def test_impute_and_pool_give_the_numbers_of_the_library(command, air):
    imp = fcs.mice(air, m=2, maxit=1, seed=1, n_jobs=1)
    run = command.impute("air.csv", "-o", "long.csv", "--save", "run.fcs", "--model", FORMULA)
    assert "seed 1" in run.err
    assert ["Ozone", "integer", "37", "pmm"] in map(str.split, run.err.splitlines())
    assert pd.read_csv("long.csv").Ozone[153:].tolist() == imp.complete("long").Ozone.tolist()
    expected = imp.with_(fcs.lm(FORMULA)).pool().summary(conf_int=True)
    for source in ("long.csv", "run.fcs"):
        assert command.ok("pool", source, "--model", FORMULA, "-o", "table.csv").out == run.out
        table = pd.read_csv("table.csv", index_col=0)
        assert table[expected.columns].to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-12)


def test_the_options_of_the_model_reach_it(command, air):
    model = ("--model", "I(Ozone > 60) ~ Temp", "--family", "binomial")
    shown = command.impute(
        "air.csv", "--save", "a.fcs", *model, "--exponentiate", "--conf-level", 0.9
    )
    pooled = fcs.load("a.fcs").with_(fcs.glm(model[1], "binomial")).pool()
    expected = pooled.summary(conf_int=True, conf_level=0.9, exponentiate=True).loc["Temp"]
    figures = list(map(float, shown.out.splitlines()[2].split()[1:-1]))
    assert figures == pytest.approx(expected.tolist(), rel=1e-4)


def test_formulas_passive_columns_and_checkpoints(command, air):
    air.assign(half=air.Ozone / 2).to_csv("a.csv", index=False)
    options = ("--formula", "Ozone ~ Wind", "--method", "half=~ Ozone / 2", "--carry", "Day")
    command.impute("a.csv", *options, "--save", "run.fcs")
    imp = fcs.load("run.fcs")
    assert imp.predictor_matrix.loc["Ozone"].to_dict() == {k: int(k == "Wind") for k in imp.data}
    assert not imp.predictor_matrix["Day"].any()
    assert (imp.complete(2).half == imp.complete(2).Ozone / 2).all()
    command.impute("air.csv", "--formula", "Ozone ~ Wind", "--save", "run.fcs")
    assert fcs.load("run.fcs").complete(1).notna().all(axis=None)
    plain = command.impute("air.csv").out
    assert [command.impute("air.csv", "--checkpoint", "c.fcs").out for _ in "12"] == [plain] * 2
    assert fcs.load("c.fcs").iteration == 1
    command.impute("air.csv", "--maxit", "auto", "--save", "run.fcs")
    assert fcs.load("run.fcs").iteration > 1


def test_report_takes_a_long_file(command, air):
    air[["Ozone", "Wind"]].to_csv("a.csv", index=False)
    command.impute("a.csv", "-o", "long.csv")
    command.ok("report", "long.csv", "-o", "page.html", "--model", "Ozone ~ Wind")
    assert "(Intercept)" in Path("page.html").read_text(encoding="utf-8")


def test_pattern_and_methods(command, air):
    lines = list(map(str.split, command.ok("pattern", "air.csv", "--top", 3).out.splitlines()))
    assert lines[-4:-1] == [["111", "(nothing)"], ["35", "Ozone"], ["5", "Solar.R"]]
    listed = [line.split()[0] for line in command.ok("methods").out.splitlines()[1:]]
    assert listed == list(fcs.list_methods().index)


@pytest.mark.parametrize("flag", ["-o", "--save", "--report", "--checkpoint"])
def test_the_input_is_never_overwritten(command, air, flag):
    before = Path("air.csv").read_bytes()
    os.symlink("air.csv", "soft.csv")
    os.link("air.csv", "hard.csv")
    os.mkdir("below")
    for name in ("air.csv", "soft.csv", "hard.csv", "below/../air.csv", Path("air.csv").resolve()):
        assert "same file as the input" in command.error("impute", "air.csv", flag, name)
    assert "same file" in command.error("impute", "soft.csv", flag, "air.csv")
    assert "same file" in command.error("pool", "air.csv", "--model", FORMULA, "-o", "hard.csv")
    assert "same file" in command.error("report", "air.csv", "-o", "soft.csv")
    assert Path("air.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, "--help"),
        ("impute air.csv -m five", 2, "whole number"),
        ("impute air.csv --encoding klingon", 2, "no encoding"),
        ("impute air.csv --family binomial", 2, "--model"),
        ("impute air.csv -m 1 --model Ozone~Wind", 2, "-m 2"),
        ("impute nothing.csv", 1, "nothing.csv: No such file"),
        ("impute air.xls", 1, "--format"),
        ("impute air.csv -o out.json", 1, "must end in"),
        ("impute air.csv -o nowhere/out.csv", 1, "no folder"),
        ("impute air.csv -o a.csv --save a.csv", 1, "same file as -o"),
        ("impute air.csv --type ozone=integer", 1, "Did you mean 'Ozone'"),
        ("impute air.csv --type Wind=integer", 1, "Wind=number"),
        ("impute air.csv --type Month=ordered:5,6", 1, "'7'"),
        ("impute air.csv --method Ozone=pnm", 1, "'pmm'"),
        ("impute air.csv --sheet one", 1, "--sheet does not apply"),
        ("impute air.csv --rename 1=.imp", 1, "'.imp'"),
        ("report air.csv -o -", 1, "needs a file's name"),
        ("pool air.csv --model Ozone~Wind", 1, "holds no imputations"),
    ],
)
def test_errors_are_one_line_and_write_nothing(command, air, arguments, status, words):
    assert words in command.error(*arguments.split(), status=status)
    assert os.listdir() == ["air.csv"]


def test_a_warning_is_one_line(command, air):
    air.assign(rare=[1.5, 2.5, *[None] * 151]).to_csv("a.csv", index=False)
    lines = command.impute("a.csv", "-q").err.splitlines()
    assert any("'rare'" in line for line in lines)
    assert all(line.startswith("fcs: warning: ") for line in lines)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_while_writing_leaves_the_old_file(command, air, monkeypatch, number, status):
    def interrupted(field, completed):
        if field.values.hasnans and not completed.hasnans:
            signal.raise_signal(number)
        return spell(field, completed)

    spell = FileColumn.spell
    monkeypatch.setattr(FileColumn, "spell", interrupted)
    Path("out.csv").write_text("old")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command.error("impute", "air.csv", "-q", "-o", "out.csv", status=status)
    finally:
        signal.signal(signal.SIGINT, before)
    assert sorted(os.listdir()) == ["air.csv", "out.csv"]
    assert Path("out.csv").read_text() == "old"


def test_a_closed_pipe_is_one_line(air):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "fcs", "pattern", "air.csv"]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr.count("\n")) == (141, 1)


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "fcs", "impute", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--seed" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fcs.cli" in imported
    assert not imported & {"numpy", "pandas", "numba", "scipy"}


def test_all_ambiguous_columns_are_in_one_error(command):
    frame = pd.DataFrame({"a": [1, 2, -99], "b": [1, 2, 3], "c": [5, 6, 999]})
    frame.to_csv("a.csv", index=False)
    frame.to_parquet("a.parquet")
    frame.to_stata("a.dta", write_index=False)
    for name in ("a.csv", "a.parquet", "a.dta"):
        error = command.error("impute", name)
        assert "--na a=-99" in error
        assert "--na c=999" in error
    frame.assign(a=None, c=None).to_csv("a.csv", index=False)
    assert "--carry 'a' --carry 'c'" in command.error("impute", "a.csv")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("pattern a.csv", rb"\u03c7"),
        ("pool long.csv --model y~χ", rb"\u03c7"),
        ("pool long.csv --model y~χ -o -", "χ".encode()),
        ("impute a.csv", "χ".encode()),
        ("methods", b"pmm"),
    ],
)
def test_output_on_a_terminal_without_greek(command, arguments, expected, monkeypatch):
    air = fcs.datasets.load("airquality")
    pd.DataFrame({"χ": air.Wind, "y": air.Ozone}).to_csv("a.csv", index=False)
    command.impute("a.csv", "-o", "long.csv")
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        command.ok(*arguments.split())
    assert expected in terminal.buffer.getvalue()


def test_a_code_that_is_called_real_gets_no_warning(command):
    pd.DataFrame({"a": [1, 2, 3, 4, -99, None], "b": [1, 3, 2, 5, 4, 6]}).to_csv(
        "a.csv", index=False
    )
    assert "-99" not in command.impute("a.csv", "--not-na", "a=-99").err
