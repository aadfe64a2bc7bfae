"""A file's column: from text to numbers, dates or categories, and back to the same spelling.

Each distinct cell is read once.
"""

import csv
import functools
import re
import unicodedata
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.data.column import TimeColumn, time_series
from fcs.data.columns import read_column, why_unusable
from fcs.data.frames import array_of
from fcs.errors import FcsValueError, listed, warn
from fcs.io import ambiguities
from fcs.io.labelled import Codebook
from fcs.io.options import ColumnOptions, ReadOptions, option

_NO_NUMBER = frozenset(("NA", "NaN", "nan"))
_INFINITE = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
_PADDED = re.compile(r"0\d+")
_EXACT_DIGITS = 15


@dataclass(frozen=True, eq=False)
class FileColumn:
    """`cells` spells `values` as the file did, and `style` spells a value that it does not hold.

    `stays_text` marks cells that a number would not preserve, such as 007. `book` holds the
    labels that an SPSS, Stata or SAS file has for the column.
    """

    values: pd.Series
    cells: np.ndarray | None = None
    style: Callable[[Any], str] = str
    stays_text: bool = False
    book: Codebook = field(default_factory=Codebook)

    @property
    def name(self) -> str:
        return str(self.values.name)

    @property
    def kind(self) -> str:
        """The type, in the words of ``--type``."""
        column = read_column(self.name, self.values)
        if not column.usable:
            return "text"
        if column.n_levels:
            kind = "ordered" if column.kind == "ordered" else "category"
            return f"{kind} ({column.n_levels})"
        if isinstance(column, TimeColumn):
            return "date"
        return "integer" if types.is_integer_dtype(self.values) else "number"

    def spell(self, completed: pd.Series) -> np.ndarray:
        """Return the cells of a completed column as text; a donor's value keeps its spelling."""
        cells = self._cells.copy()
        filled = np.flatnonzero(self.values.isna().to_numpy() & completed.notna().to_numpy())
        if len(filled):
            known, spellings = self._donors
            imputed = completed.iloc[filled]
            donors = known.get_indexer(imputed)
            cells[filled] = spellings[donors]
            cells[filled[donors < 0]] = self._format(imputed[donors < 0])
        return cells

    def to_array(self, completed: pd.Series) -> Any:
        """Return a completed column as the array that a file with types should hold."""
        if not self.stays_text:
            return array_of(completed)
        cells = self.spell(completed)
        cells[completed.isna().to_numpy()] = None
        return cells

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        observed = self.values.notna().to_numpy()
        cells = np.full(len(observed), "", dtype=object)
        given = self.cells
        cells[observed] = self._format(self.values[observed]) if given is None else given[observed]
        return cells

    @functools.cached_property
    def _donors(self) -> tuple[pd.Index, np.ndarray]:
        first = (self.values.notna() & ~self.values.duplicated()).to_numpy()
        return pd.Index(self.values[first]), np.append(self._cells[first], "")

    def _format(self, values: pd.Series) -> list[str]:
        # A float32 that became a Python float would print as 22.700000762939453.
        is_float = types.is_float_dtype(values) and not isinstance(values.dtype, pd.ArrowDtype)
        return list(map(self.style, values.array if is_float else values.tolist()))


def number_style(point: str) -> Callable[[Any], str]:
    """Return the style that writes numbers at full precision, with the decimal mark `point`."""
    return lambda number: str(number).replace(".", point)


@dataclass(frozen=True, eq=False)
class _TextColumn:
    """The distinct `labels` of `cells`, trimmed; `codes` index them, and are -1 where missing."""

    name: str
    cells: np.ndarray
    labels: np.ndarray
    codes: np.ndarray
    copies: int

    def without(self, is_missing: np.ndarray) -> "_TextColumn":
        places = np.append(np.where(is_missing, -1, np.cumsum(~is_missing) - 1), -1)
        return replace(self, labels=self.labels[~is_missing], codes=places[self.codes])

    def without_words(self, words: Set[str]) -> "_TextColumn":
        is_clear = words.isdisjoint(self.labels.tolist())
        return self if is_clear else self.without(self.where(words.__contains__))

    def where(self, test: Callable[[str], Any]) -> np.ndarray:
        return np.fromiter(map(test, self.labels.tolist()), bool, len(self.labels))

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:]

    @property
    def originals(self) -> np.ndarray:
        """The codes of the observed cells, of a long file's first table only."""
        codes = self.codes[: len(self.codes) // self.copies]
        return codes[codes >= 0]

    def with_values(self, distinct: Any, **more: Any) -> FileColumn:
        """Build the column in which each label stands for its entry of `distinct`."""
        values = pd.api.extensions.take(distinct, self.codes, allow_fill=True)
        return FileColumn(pd.Series(values, name=self.name, dtype=values.dtype), self.cells, **more)


class _Numerals:
    """Numbers as one file writes them."""

    def __init__(self, options: ReadOptions) -> None:
        self.point, mark = options.point, options.thousands or ""
        marks = " \xa0\u202f" if mark == " " else mark
        grouped = rf"[1-9][0-9]{{0,2}}(?:[{re.escape(marks)}][0-9]{{3}})+|" if marks else ""
        point = re.escape(self.point)
        digits = rf"(?:{grouped}[0-9]++)(?:{point}[0-9]*+)?|{point}[0-9]++"
        number = rf"[+−-]?(?:{digits})(?:[eE][+-]?[0-9]+)?"
        self.match = re.compile(number).fullmatch
        self._other_line = re.compile(rf"\n(?!{number}\n|\Z)").search
        self._plain = str.maketrans({**dict.fromkeys(marks), self.point: ".", "−": "-"})

    def match_all(self, labels: Any) -> bool:
        """One search of all the labels is several times faster than a match of each."""
        text = "\n".join(["", *labels, ""])
        return not self._other_line(text) and text.count("\n") == len(labels) + 1

    def plain(self, numerals: Any) -> list[str]:
        """Respell numerals as Python reads them."""
        given = list(numerals)
        text = "\n".join(given)
        return given if (plain := text.translate(self._plain)) == text else plain.split()


def read_cells(
    name: str, cells: np.ndarray, declared: ColumnOptions, options: ReadOptions, copies: int
) -> FileColumn:
    """Give a column of text its type. A long file holds `copies` of each row."""
    numerals = _Numerals(options)
    column = _factorize(name, cells, copies)
    column = column.without_words({"", *declared.missing})
    column = _without_coded_numbers(column, declared, numerals)
    if declared.type in ("category", "ordered"):
        return _read_categories(column, declared, numerals)
    bare = column.without_words(_NO_NUMBER - declared.real)
    if declared.is_carried and not declared.type:
        return _read_carried(column, bare, numerals)
    if declared.type == "date" or (not declared.type and _holds_iso_dates(bare)):
        return _read_dates(bare, declared.detail)
    if declared.type or numerals.match_all(bare.labels):
        return _read_numbers(bare, declared, options)
    if infinite := list(filter(_INFINITE.fullmatch, column.labels)):
        raise FcsValueError(f"{ambiguities.not_a_number(name, infinite[0])}.")
    ambiguities.refuse_numbers_as_text(name, bare.labels, bare.counts, bare.where(numerals.match))
    ambiguities.refuse_missing_words(name, column.labels.tolist(), declared)
    if not why_unusable(len(column.labels), int(column.counts.sum()) // copies, ordered=False):
        ambiguities.refuse_near_duplicates(name, column.labels.tolist())
    return column.with_values(column.labels)


def _factorize(name: str, cells: np.ndarray, copies: int) -> _TextColumn:
    codes, labels = pd.factorize(cells)
    given = labels.tolist()
    trimmed = list(map(str.strip, given))
    if not all(map(str.isascii, trimmed)):
        trimmed = [unicodedata.normalize("NFC", label) for label in trimmed]
    if trimmed != given:
        merged, labels = pd.factorize(np.array(trimmed, object))
        codes = merged[codes]
    return _TextColumn(name, cells, labels, codes, copies)


def _without_coded_numbers(
    column: _TextColumn, declared: ColumnOptions, numerals: _Numerals
) -> _TextColumn:
    """Let the code -99 also stand for -99.0."""
    codes = set(map(float, numerals.plain(filter(numerals.match, declared.missing))))
    if not codes:
        return column
    is_missing = column.where(numerals.match)
    is_missing[is_missing] = [
        float(plain) in codes for plain in numerals.plain(column.labels[is_missing])
    ]
    return column.without(is_missing)


def _parse_numbers(plain: list[str]) -> Any:
    """Return integers if all numerals are and 64 bits hold them, and otherwise floats."""
    if plain and all(numeral.lstrip("+-").isdigit() for numeral in plain):
        integers = list(map(int, plain))
        if max(map(abs, integers)) < 2**63:
            return pd.array(integers, dtype="Int64")
    return np.array(plain, dtype=float)


def _needs_text(column: _TextColumn, plain: list[str]) -> bool:
    """Whether storing the cells as numbers would lose leading zeros or digits."""
    longest = max(map(len, filter(str.isdigit, plain)), default=0)
    return longest > 18 or (longest > 1 and any(map(_PADDED.fullmatch, column.labels)))


def _read_numbers(column: _TextColumn, declared: ColumnOptions, options: ReadOptions) -> FileColumn:
    name, numerals = column.name, _Numerals(options)
    if declared.type and (others := column.labels[~column.where(numerals.match)]).size:
        raise FcsValueError(f"{ambiguities.not_a_number(name, others[0])}.")
    ambiguities.refuse_ambiguous_points(name, column.labels.tolist(), options)
    plain = numerals.plain(column.labels)
    numbers, is_code = _parse_numbers(plain), _needs_text(column, plain)
    if not declared.type and plain and all(map(str.isdigit, plain)):
        is_long = max(map(len, plain)) > _EXACT_DIGITS
        if (is_code or is_long) and (column.counts == column.copies).all() and len(plain) > 5:
            return column.with_values(column.labels)
        if is_code or options.format not in ("csv", "tsv", "excel"):
            warn(
                f"Column {name!r} is read as numbers, though {min(column.labels)!r} may be a code. "
                f"Give {option('--type', name, 'category')} or {option('--type', name, 'integer')}."
            )
    floats = np.asarray(numbers, dtype=float)
    ambiguities.refuse_missing_codes(name, floats[column.originals], declared)
    if declared.type == "number":
        numbers = floats
    elif declared.type == "integer":
        numbers = as_integers(name, numbers)
    style = number_style(numerals.point)
    if is_code and numbers.dtype != float:
        style = f"{{:0{min(map(len, plain))}d}}".format
    return column.with_values(numbers, style=style, stays_text=is_code)


def as_integers(name: str, numbers: Any) -> Any:
    try:
        return pd.array(numbers, dtype="Int64")
    except (TypeError, ValueError, OverflowError):
        raise FcsValueError(
            f"Column {name!r} holds values that are no 64-bit integers. Give "
            f"{option('--type', name, 'number')}."
        ) from None


def _holds_iso_dates(column: _TextColumn) -> bool:
    return bool(len(column.labels)) and all(map(_ISO_DATE.fullmatch, column.labels))


def _parse_date(label: str, format: str) -> datetime | None:
    try:
        return datetime.strptime(label, format) if format else datetime.fromisoformat(label)
    except ValueError:
        return None


def _read_dates(column: _TextColumn, format: str) -> FileColumn:
    labels, name = column.labels, column.name
    is_zoned = "%z" in format or any(re.search(r":.*[Z+-]", label) for label in labels)
    times = pd.to_datetime(labels, format=format or "ISO8601", errors="coerce", utc=is_zoned)
    if times.hasnans:  # Before version 3, pandas parses only the years 1677 to 2262.
        parsed = [
            _parse_date(label, format) if time is pd.NaT else time.to_pydatetime(warn=False)
            for label, time in zip(labels, times, strict=True)
        ]
        times = pd.DatetimeIndex(time_series(pd.Series(parsed, dtype=object)))
    if times.hasnans:
        raise FcsValueError(
            f"Column {name!r} holds {labels[times.isna()][0]!r}, which is no date of the form "
            f"{format or '%Y-%m-%d'}. Correct it, give it to --na, or give another format, as in "
            f"{option('--type', name, 'date:%d/%m/%Y')}."
        )
    are_days = not is_zoned and (times == times.normalize()).all()
    if not (are_days or times.microsecond.any() or times.nanosecond.any()):
        times = times.as_unit("s")
    style = (lambda time: time.strftime(format)) if format else str
    return column.with_values(times.date if are_days else times.array, style=style)


def _read_categories(
    column: _TextColumn, declared: ColumnOptions, numerals: _Numerals
) -> FileColumn:
    name, labels = column.name, column.labels
    given = [level.strip() for level in next(csv.reader([declared.detail]), [])]
    are_numbers = numerals.match_all([*labels, *given])
    if not given:
        ambiguities.refuse_missing_words(name, labels.tolist(), declared)
        if declared.type == "ordered" and not are_numbers:
            raise FcsValueError(
                f"Give the order of column {name!r}, which holds {listed(labels)}, as in "
                f"{option('--type', name, 'ordered:low,middle,high')}."
            )
    levels = np.array([*labels, *given], dtype=object)
    is_code = are_numbers and _needs_text(column, numerals.plain(labels))
    if are_numbers and not is_code:
        levels = np.asarray(_parse_numbers(numerals.plain(levels)).tolist())
    held, order = levels[: len(labels)], levels[len(labels) :]
    if are_numbers and not (is_code or given):
        ambiguities.refuse_missing_codes(name, held[column.originals], declared)
    categories = pd.Index(order if given else np.sort(held)).unique()
    codes = categories.get_indexer(held)
    if (codes < 0).any():
        raise FcsValueError(
            f"Column {name!r} holds {labels[codes < 0][0]!r}, which is not among the levels of "
            "its --type. Add it there, or give it to --na."
        )
    ordered = declared.type == "ordered"
    return column.with_values(pd.Categorical.from_codes(codes, categories, ordered))


def _read_carried(column: _TextColumn, bare: _TextColumn, numerals: _Numerals) -> FileColumn:
    """Keep numbers as numbers, for a model to use, and ask nothing of any other cell."""
    labels = column.labels
    if numerals.match_all(bare.labels):
        plain = numerals.plain(bare.labels)
        if not _needs_text(bare, plain):
            return bare.with_values(_parse_numbers(plain))
    # An order exempts categories from the check for numbers among text.
    ordered = ambiguities.is_refused_as_text(column.name, labels, declared=True)
    return column.with_values(pd.Categorical(labels, ordered=ordered))
