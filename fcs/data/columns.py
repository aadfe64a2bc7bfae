"""Reading a frame's columns as numbers, and noticing values that are not what they seem.

Those are identifiers that look like categories, numbers held as text, and codes such as -99.
"""

import dataclasses
import datetime
import math
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.data.column import (
    Column,
    DateColumn,
    DecimalColumn,
    LevelColumn,
    TimeColumn,
    WholeColumn,
    factorize,
    scan_columns,
    time_series,
)
from fcs.data.frames import to_pandas, with_quiet_nans
from fcs.errors import FcsValueError, Problems, listed

_EXACT = 2**53
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")

MOST_LEVELS = 1000
_FEW_LEVELS = 10
_MANY_LEVELS = 20
_NOT_A_VALUE = re.compile(r"\W*|[<>≤≥]=?\s*[\d.,]+|#?n[/.]?a\.?|nan|null|missing", re.IGNORECASE)

_CODE = re.compile(r"-?(9+[6-9]|8{2,}|7{2,}|6{3,})|-[1789]|9|(-9|99)9+\.9+")
_NINES = re.compile(r"-?9{3,}")
_SAMPLE = 1024


def check_frame(data: Any) -> pd.DataFrame:
    """Return any kind of table as a pandas frame with rows, columns and distinct labels."""
    data = to_pandas(data)[0]
    if 0 in data.shape:
        raise FcsValueError(f"The data is empty: {len(data)} rows and {data.shape[1]} columns.")
    if data.columns.has_duplicates:
        twice = listed(data.columns[data.columns.duplicated()].unique())
        raise FcsValueError(f"Column labels must be distinct; rename the repeats of {twice}.")
    return data


def read_columns(data: pd.DataFrame) -> list[Column]:
    """Read every column of a frame, whatever its dtype. One error names all that cannot be."""
    problems, columns = Problems(), []
    for label, series in check_frame(data).items():
        with problems:
            columns.append(_read(label, series))
    scan_columns(columns)
    for at, column in enumerate(columns):
        with problems:
            columns[at] = _check_finite(column)
    problems.raise_all()
    return columns


def read_column(label: Hashable, series: pd.Series) -> Column:
    return _check_finite(_read(label, series))


def _check_finite(column: Column) -> Column:
    if type(column) is Column and column.signals:
        column = dataclasses.replace(column, values=with_quiet_nans(column.values))
    if not column.n_levels and len(column.values) and any(map(math.isinf, column.extent)):
        row = column.series.index[[np.isinf(column.values).argmax()]].tolist()[0]
        raise FcsValueError(
            f"Column {column.label!r} is infinite in row {row!r}. Replace infinite values, with "
            "NaN if they should be imputed."
        )
    return column


def _read(label: Hashable, series: pd.Series) -> Column:
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _read_categories(label, series)
    if types.is_bool_dtype(dtype):
        return read_levels(label, series)
    if types.is_integer_dtype(dtype):
        return _read_integers(label, series)
    if dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype):
        return _read_times(label, series)
    if dtype.kind == "c":
        return _unusable(label, series, "holds complex numbers")
    if types.is_numeric_dtype(dtype):
        return _read_floats(label, series)
    return _read_objects(label, series)


def _read_floats(label: Hashable, series: pd.Series) -> Column:
    if series.dtype == np.float64:
        values = series.to_numpy()
    else:
        values = series.to_numpy(dtype=float, na_value=np.nan)
    if series.dtype.kind == "O" and types.infer_dtype(series.dropna().to_numpy()) == "decimal":
        _check_finite(Column(label, series, values))
        places = max(-number.as_tuple().exponent for number in series.dropna())
        return DecimalColumn(label, series, values, places=places)
    return Column(label, series, values)


def _read_integers(label: Hashable, series: pd.Series) -> Column:
    values = series.to_numpy(dtype=float, na_value=np.nan)
    if not np.fmax.reduce(np.abs(values)) >= _EXACT:
        return WholeColumn(label, series, values)
    observed = ~np.isnan(values)
    integers = np.array(series[observed].tolist(), dtype=object)
    origin = int(integers.min()) or 1
    values[observed] = (integers - origin).astype(float)
    return WholeColumn(label, series, values, origin=origin)


def _read_times(label: Hashable, series: pd.Series) -> Column:
    may_be_dates = series.dtype == object or isinstance(series.dtype, pd.ArrowDtype)
    known = series.dropna() if may_be_dates else ()
    if len(known) and all(type(value) is datetime.date for value in known):
        blank = DateColumn(label, series, np.empty(0), origin=1, clock="date")
        return dataclasses.replace(blank, values=blank.encode(series))
    times = time_series(series)
    observed = times.notna().to_numpy()
    ticks = times.array.asi8
    # The midpoint keeps every difference within 64 bits.
    origin = (int(ticks[observed].min()) + int(ticks[observed].max())) // 2 if observed.any() else 0
    origin = origin or 1
    values = np.where(observed, ticks - origin, np.nan)
    return TimeColumn(label, series, values, origin=origin, clock=times.dtype)


def _read_objects(label: Hashable, series: pd.Series) -> Column:
    inferred = types.infer_dtype(series)
    if inferred in _NUMBERS:
        read = _read_integers if inferred == "integer" else _read_floats
        return read(label, series)
    if inferred in ("date", "datetime", "datetime64", "timedelta", "timedelta64"):
        return _read_times(label, series)
    try:
        column = read_levels(label, series)
    except (TypeError, NotImplementedError):
        return _unusable(label, series, "holds values that cannot be compared")
    levels = np.asarray(column.levels, dtype=object)
    if inferred != "boolean" and len(levels):
        refuse_numbers_as_text(label, levels, declared=False)
        refuse_many_numerals(label, levels, unusable=not column.usable)
    return column


def _unusable(label: Hashable, series: pd.Series, why: str) -> Column:
    return Column(label, series, np.where(series.isna(), np.nan, 0.0), why)


def _read_categories(label: Hashable, series: pd.Series) -> Column:
    column = read_levels(label, series)
    if not column.ordered and types.infer_dtype(series.dtype.categories) in ("string", "mixed"):
        refuse_numbers_as_text(label, np.asarray(column.levels, dtype=object), declared=True)
    return column


def read_levels(label: Hashable, series: pd.Series, *, declared: bool = False) -> LevelColumn:
    """Read any column as categories: the values seen, or with `declared` all that it may hold."""
    dtype = series.dtype
    is_category = isinstance(dtype, pd.CategoricalDtype)
    if is_category:
        codes = series.array.codes
        seen = np.bincount(codes.astype(np.intp) + 1, minlength=len(dtype.categories) + 1)[1:] > 0
        seen |= declared
        levels = pd.Categorical.from_codes(np.flatnonzero(seen), dtype=dtype)
        values = np.append(np.cumsum(seen) - 1.0, np.nan)[codes]
    else:
        codes, distinct = factorize(series)
        order = np.arange(len(distinct))
        with suppress(TypeError):  # Mixed types stay in order of appearance.
            order = distinct.argsort()
        first = np.empty(len(distinct) + 1, dtype=np.intp)
        first[codes] = np.arange(len(codes))
        levels = series.array.take(first[order])
        values = np.append(np.argsort(order), np.nan)[codes]
        if declared and types.is_bool_dtype(dtype):
            levels = pd.array([False, True], dtype=dtype)
            values = series.to_numpy(dtype=float, na_value=np.nan)
    ordered = bool(dtype.ordered) if is_category else types.is_numeric_dtype(dtype)
    unusable = why_unusable(len(levels), int(np.count_nonzero(codes >= 0)), ordered)
    return LevelColumn(label, series, values, unusable, levels, ordered)


def why_unusable(n_levels: int, n_observed: int, ordered: bool) -> str:
    """Say why a column with this many levels is no category, or return an empty string."""
    mostly_distinct = n_levels > _FEW_LEVELS and n_levels > 0.6 * n_observed
    if not ordered and (mostly_distinct or n_levels == n_observed > 5):
        return f"looks like an identifier or free text ({n_levels} values in {n_observed} cells)"
    if n_levels > MOST_LEVELS:
        return f"has {n_levels} levels, past the limit of {MOST_LEVELS}"
    return ""


def refuse_numbers_as_text(label: Hashable, levels: np.ndarray, *, declared: bool) -> None:
    """Raise if the distinct values `levels` are numbers but for a few.

    A `declared` category may hold a few digits beside other labels, such as "1", "2" and ">2".
    """
    if not re.search(r"\d", "".join(map(str, levels))):
        return
    text = pd.Series(levels, dtype=object).map(str).str.strip()
    is_number = np.isfinite(pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy())
    n_numbers, others = int(is_number.sum()), levels[~is_number]
    if not len(others):
        return
    many = n_numbers > _FEW_LEVELS and n_numbers > len(others)
    only_markers = n_numbers > 0 and all(map(_NOT_A_VALUE.fullmatch, text[~is_number]))
    if many or (only_markers and not declared):
        raise FcsValueError(
            f"Column {label!r} holds numbers as text, but for cells such as {others[0]!r}. Mark "
            "those as missing and convert the column, for example with "
            "pd.to_numeric(column, errors='coerce')"
            + ("." if many else ", or declare it with astype('category').")
        )


def refuse_many_numerals(label: Hashable, levels: np.ndarray, *, unusable: bool) -> None:
    """Raise if text is all numbers, and too varied to be codes for a few categories.

    Distinct whole numbers pass: they are an identifier.
    """
    if len(levels) <= _MANY_LEVELS and not unusable:
        return
    text = pd.Series(levels, dtype=object).map(str).str.replace(",", ".")
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(dtype=float)
    if np.isfinite(numbers).all() and not (unusable and (numbers % 1 == 0).all()):
        raise FcsValueError(
            f"Column {label!r} holds numbers as text, such as {levels[0]!r}. Convert it with "
            "pd.to_numeric, or with astype('category') if they are codes."
        )


class MissingCode(NamedTuple):
    """A likely code, as a number and as text, in `n_cells` cells; `others` span the real values."""

    value: float
    text: str
    n_cells: int
    others: tuple[float, float]

    @property
    def setting(self) -> str:
        return f"beside {self.others[0]:g} to {self.others[1]:g}"


def codes_of_column(column: Column) -> list[MissingCode]:
    """The likely codes in a column of numbers, or of categories that are numbers."""
    if not isinstance(column, LevelColumn):
        return [] if column.origin else missing_codes(column.values, column.extent)
    levels = np.asarray(column.levels)
    if levels.dtype.kind not in "iuf" or not any(map(_looks_coded, levels.tolist())):
        return []
    return missing_codes(levels[column.values[~column.missing].astype(np.intp)].astype(float))


def missing_codes(
    values: np.ndarray, extent: tuple[float, float] | None = None
) -> list[MissingCode]:
    """Return the customary codes that lie apart from the other `values`, or pile up among them.

    `extent` is the least and the greatest value, if known. A long column is sorted only where
    that and a sample give cause.
    """
    if not len(values):
        return []
    low, high = extent or (np.fmin.reduce(values), np.fmax.reduce(values))
    if not (_looks_coded(low) or _looks_coded(high) or low < -999 or high > 999):
        return []
    if len(values) > _SAMPLE:
        # Fewer rows only widen a gap. The extremes are repeated, since they may be frequent.
        sample = np.append(values[:: len(values) // _SAMPLE], [low, high] * 3)
        if not any(_codes_among(sample)):
            return []
    return list(_codes_among(values))


def _text(number: float) -> str:
    return f"{number:.0f}" if float(number).is_integer() else f"{number:.7g}"


def _looks_coded(number: float) -> bool:
    text = _text(number)
    return bool(_CODE.fullmatch(text)) and ("." in text) != float(number).is_integer()


def _codes_among(values: np.ndarray) -> Iterator[MissingCode]:
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_code, places = np.zeros(len(distinct), bool), range(len(distinct))
    for at in {*places[:3], *places[-3:], *np.argsort(counts)[-1:]}:
        is_code[at] = _looks_coded(distinct[at])
    if len(rest := distinct[~is_code]) < 2:
        return
    low, high, commonest = float(rest[0]), float(rest[-1]), counts[~is_code].max()
    for code, count in zip(distinct[is_code].tolist(), counts[is_code].tolist(), strict=True):
        gap, span, text = max(low - code, code - high), high - low, _text(code)
        if abs(code) < 10:
            is_apart = count > 1 and gap > 2 and gap >= span and (code < 0 or code > high)
        else:
            is_heap = count > 2 and gap > span / 10
            is_apart = gap > max(2, abs(code) / 20) and (gap >= span or is_heap)
        is_only_negative = code < 0 <= low and gap > 1 and (code < -9 or gap > span / 10 / count)
        is_spike = _NINES.fullmatch(text) and count > 2 * commonest and len(rest) > 10
        if is_apart or is_only_negative or is_spike:
            yield MissingCode(code, text, count, (low, high))
