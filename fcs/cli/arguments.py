"""The commands and their options."""

import argparse
import codecs
from pathlib import Path
from typing import Any, NoReturn

from fcs.io.options import FORMATS

ANALYSES = ("lm", "glm", "coxph", "lmer", "polr", "multinom")
_IMPUTED = "a long file, as fcs impute -o writes it, or a run saved with --save"


class UsageError(Exception):
    """The command line cannot be understood."""


class _CommandParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: Any, **more: Any) -> None:
        from importlib.metadata import version

        print("fcs", version("fcs-mice"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _CommandParser(prog="fcs", description="Multiple imputation by chained equations.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def command(name: str, summary: str, file: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=f"fcs {name}: {summary}.")
        if file:
            own.add_argument("file", type=Path, help=file)
        return own

    data = "a CSV, Parquet, Excel, SPSS, Stata or SAS file"
    pattern = command("pattern", "show each column's type, and where values are missing", data)
    pattern.add_argument(
        "--top", type=_count, default=30, metavar="N", help="show the N commonest patterns (30)"
    )
    impute = command("impute", "impute a file's missing values several times", data)
    _add_imputing(impute)
    pool = command("pool", "fit a model to each imputation, and pool the fits", _IMPUTED)
    _add_path(pool, "-o", "--output", help="also write the table, at full precision, as CSV")
    report = command("report", "write an HTML page about the imputations", _IMPUTED)
    _add_path(report, "-o", "--output", required=True, help="the page to write")
    command("methods", "list the imputation methods that are installed")
    for own in (impute, pool, report):
        _add_analysis(own, required=own is pool)
    for own in (pattern, impute, pool, report):
        _add_reading(own)
    return parser


def _add_path(group: Any, *flags: str, **options: Any) -> None:
    group.add_argument(*flags, type=Path, metavar="FILE", **options)


def _add_repeated(group: Any, flag: str, metavar: str, help: str, **more: Any) -> None:
    group.add_argument(flag, action="append", default=[], metavar=metavar, help=help, **more)


def _add_imputing(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("results")
    _add_path(
        group,
        "-o",
        "--output",
        help="the long form, as .csv, .tsv, .parquet, .xlsx, .sav, .dta or .rds; "
        "with - or no other result, CSV on standard output",
    )
    _add_path(group, "--save", help="the whole run (.fcs), for pool, report and fcs.load")
    _add_path(group, "--report", help="an HTML page about the run")
    group = parser.add_argument_group("imputing")
    add = group.add_argument
    add("-m", type=_count, default=5, metavar="N", help="the number of imputations (5)")
    add("--maxit", type=_iterations, default=5, metavar="N", help="iterations (5), or auto")
    add("--seed", type=_count, metavar="N", help="makes the run repeatable")
    _add_repeated(group, "--method", "[COLUMN=]NAME", "a method, for all columns or for one")
    _add_repeated(group, "--formula", "FORMULA", "one column's imputation model: 'y ~ x * z'")
    _add_repeated(group, "--carry", "COLUMN", "copy a column, without imputing or using it")
    _add_path(group, "--checkpoint", help="keep the run here as it goes, and resume from it")
    add("--jobs", type=_count, metavar="N", help="the most threads to use (all cores)")
    add("-q", "--quiet", action="store_true", help="show no table of columns and no progress")


def _add_analysis(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument_group("analysis").add_argument
    add("--model", required=required, metavar="FORMULA", help="such as 'log(y) ~ x + z'")
    add("--fit", choices=ANALYSES, help="the kind of model (lm, or glm with --family)")
    add("--family", metavar="NAME", help="binomial, poisson or another family of glm")
    add("--exponentiate", action="store_true", help="give odds, rate or hazard ratios")
    add("--conf-level", type=_share, default=0.95, metavar="P", help="of the intervals (0.95)")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--format", choices=FORMATS, metavar="NAME", help=f"{', '.join(FORMATS)} (by suffix)")
    add("--sep", type=_character, metavar="CHAR", help="the separator, or tab (a comma)")
    add("--decimal", choices=(".", ","), metavar="CHAR", help="the decimal mark (a point)")
    add("--thousands", type=_character, metavar="CHAR", help="the thousands mark, or space (none)")
    add("--encoding", type=_encoding, metavar="NAME", help="such as cp1252 or utf-16 (UTF-8)")
    _add_repeated(group, "--na", "[COLUMN=]CODE", "a code that means missing, such as -99")
    _add_repeated(group, "--not-na", "[COLUMN=]CODE", "a real value that looks like such a code")
    _add_repeated(
        group,
        "--type",
        "COLUMN=TYPE",
        "number, integer, category[:A,B,...], ordered[:A,B,...] or date[:FORMAT]",
    )
    add("--sheet", metavar="NAME", help="the sheet of a workbook that has several")
    add("--header", type=_count, metavar="LINE", help="the line of the names (1); 0 for none")
    _add_repeated(group, "--skip", "LINE", "leave out a line, such as one of units", type=_count)
    add("--rows", type=_count, metavar="N", help="read the first N rows of data only")
    add("--empty-rows", choices=("keep", "drop"), help="what to do with rows that hold nothing")
    _add_repeated(group, "--rename", "POSITION=NAME", "name a column, counting from 1")


def _count(given: str) -> int:
    if not given.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {given!r}")
    return int(given)


def _iterations(given: str) -> int | str:
    return given if given == "auto" else _count(given)


def _share(given: str) -> float:
    if not (given.replace(".", "", 1).isdecimal() and 0 < float(given) < 1):
        raise argparse.ArgumentTypeError(f"needs a number between 0 and 1, not {given!r}")
    return float(given)


def _character(given: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
    if len(character) != 1 or character.isalnum() or character in '"\r\n':
        raise argparse.ArgumentTypeError(f"needs one mark, tab or space, not {given!r}")
    return character


def _encoding(given: str) -> str:
    try:
        codecs.lookup(given)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no encoding {given!r}") from None
    return given
