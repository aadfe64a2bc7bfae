"""Refusing columns that could be read in two ways, with the option that decides."""

import itertools
import re
import shlex
import unicodedata
from collections.abc import Sequence

import numpy as np

from fcs.data import columns
from fcs.data.columns import missing_codes
from fcs.errors import FcsValueError
from fcs.io.options import ColumnOptions, ReadOptions, option

_MISSING_WORD = re.compile(
    r"[-.?*_–—]+|\.[a-z]|#?n[/.]?a\.?|<na>|nan|null|missing|#[\w/]+[!?]", re.I
)
_SIGNS = r"[\s$€£¥₹%‰()'\"+−–-]*"
_WITH_SYMBOLS = re.compile(rf"{_SIGNS}[.,]?\d[\d.,'’\s_]*(?:[eE][+-]?\d+)?{_SIGNS}")
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*\s*([^\W\d]\S*|°\w?)|([A-Z]{3}|[A-Z]{1,2}\$)\s[\d.,]+")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?:\d{1,4}([./-])\d{1,2}\1\d{1,4}"
    rf"|\d{{1,2}}[ -]?{_MONTH}[ -]?\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}})(?:[ T,].*)?"
    r"|\d{1,2}:\d\d(?::\d\d)?(?: ?[ap]m)?",
    re.I,
)
_POINT_OR_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_FEW_AMOUNTS = 5


def refuse_missing_words(name: str, labels: Sequence[str], declared: ColumnOptions) -> None:
    """Raise for a label such as "NA" or ".", which may be a category or mean missing."""
    for label in filter(_MISSING_WORD.fullmatch, labels):
        if label not in declared.real:
            raise _maybe_missing(name, label)


def refuse_missing_codes(name: str, numbers: np.ndarray, declared: ColumnOptions) -> None:
    """Raise for a number such as -99 or 999 that lies apart from the others, or piles up."""
    for code in missing_codes(numbers):
        if code.text not in declared.real:
            raise _maybe_missing(name, code.text, f" {code.setting}")


def _maybe_missing(name: str, code: str, where: str = "") -> FcsValueError:
    return FcsValueError(
        f"Column {name!r} holds {code!r}{where}. Give {option('--na', name, code)} if that means "
        f"missing (--na {shlex.quote(code)} for all columns), or {option('--not-na', name, code)} "
        "if it is a real value."
    )


def refuse_ambiguous_points(name: str, numerals: Sequence[str], options: ReadOptions) -> None:
    """Raise if every point may be a thousands mark, as in 980 and 1.250."""
    if options.decimal or options.thousands or options.format not in ("csv", "tsv"):
        return
    pointed = (numeral for numeral in numerals if "." in numeral)
    first = next(pointed, "")
    if not all(map(_POINT_OR_THOUSANDS.fullmatch, itertools.chain([first], pointed))):
        return
    has_hundreds = any(len(numeral) == 3 for numeral in numerals)
    if has_hundreds or options.separator == ";":
        raise FcsValueError(
            f"In column {name!r}, the point of {first!r} may mark decimals or thousands. "
            "Give --decimal . or else --decimal , --thousands ."
        )


def refuse_numbers_as_text(
    name: str, labels: np.ndarray, counts: np.ndarray, is_number: np.ndarray
) -> None:
    """Raise if text, with `counts` cells of each of the `labels`, is mostly numbers or dates."""

    def mostly(marked: np.ndarray) -> bool:
        return bool(2 * counts[marked].sum() >= counts.sum())

    as_category = f"if it holds categories, give {option('--type', name, 'category')}"
    is_date = _matching(_DATE, labels)
    if mostly(is_date):
        raise FcsValueError(
            f"Column {name!r} holds dates or times such as {labels[is_date][0]!r}. Give their "
            f"format, as in {option('--type', name, 'date:%d/%m/%Y')}; {as_category}."
        )
    is_amount = is_number | _matching(_WITH_SYMBOLS, labels)
    units = [match.groups() for match in map(_WITH_UNIT.fullmatch, labels) if match]
    if len(units) > _FEW_AMOUNTS and len(set(units)) == 1:
        is_amount |= _matching(_WITH_UNIT, labels)
    if mostly(is_amount) or is_refused_as_text(name, labels, declared=False):
        others = labels[~is_amount] if not is_amount.all() else labels[~is_number]
        raise FcsValueError(f"{not_a_number(name, others[0])}; {as_category}.")


def not_a_number(name: str, cell: str) -> str:
    """Say that a cell is no number, and which option would make it one."""
    if re.fullmatch(r"[+-]?[\d.,'’\s]*\d", cell):
        cure = "Give its marks, as in --decimal , or --thousands , or --thousands space"
    elif cell == name:
        cure = "Give --skip LINE for the line that repeats the column names"
    else:
        cure = (
            f"Correct it, or give {option('--na', name, cell)} if it means missing, or --skip LINE "
            "if its line is no data, as one of units is"
        )
    return f"Column {name!r} should hold numbers, but has {cell!r}. {cure}"


def refuse_near_duplicates(name: str, labels: Sequence[str]) -> None:
    """Raise for labels that differ only in case, the width of letters or a final full stop."""
    seen: dict[str, str] = {}
    for label in labels:
        bare = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        if (twin := seen.setdefault(bare, label)) != label:
            raise FcsValueError(
                f"Column {name!r} holds both {twin!r} and {label!r}. Spell them alike, or give "
                f"{option('--type', name, 'category')} if they differ."
            )


def _matching(pattern: re.Pattern[str], labels: np.ndarray) -> np.ndarray:
    return np.fromiter(map(bool, map(pattern.fullmatch, labels)), bool, len(labels))


def is_refused_as_text(name: str, labels: np.ndarray, *, declared: bool) -> bool:
    """Ask what `mice` would, whose own message gives a cure in pandas."""
    try:
        columns.refuse_numbers_as_text(name, labels, declared=declared)
    except FcsValueError:
        return True
    return False
