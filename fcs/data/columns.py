"""Reading a frame's columns as numbers."""

import dataclasses
import datetime
import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.data import text
from fcs.data.column import (
    Column,
    DateColumn,
    DecimalColumn,
    LevelColumn,
    TimeColumn,
    WholeColumn,
    factorised,
    scan,
    time_series,
)
from fcs.data.foreign import to_pandas
from fcs.data.frames import with_quiet_nans
from fcs.errors import FcsValueError, Problems, listed

_EXACT = 2**53
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")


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
    scan(columns)
    for at, column in enumerate(columns):
        with problems:
            columns[at] = _finite(column)
    problems.raise_all()
    return columns


def read_column(label: Hashable, series: pd.Series) -> Column:
    return _finite(_read(label, series))


def _finite(column: Column) -> Column:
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
        return _carried(label, series, "holds complex numbers")
    if types.is_numeric_dtype(dtype):
        return _read_floats(label, series)
    return _read_objects(label, series)


def _read_floats(label: Hashable, series: pd.Series) -> Column:
    if series.dtype == np.float64:
        values = series.to_numpy()
    else:
        values = series.to_numpy(dtype=float, na_value=np.nan)
    if series.dtype.kind == "O" and types.infer_dtype(series.dropna().to_numpy()) == "decimal":
        _finite(Column(label, series, values))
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
        return _carried(label, series, "holds values that cannot be compared")
    levels = np.asarray(column.levels, dtype=object)
    if inferred != "boolean" and len(levels):
        text.refuse_numbers_as_text(label, levels, declared=False)
        text.refuse_many_numerals(label, levels, unusable=not column.usable)
    return column


def _carried(label: Hashable, series: pd.Series, why: str) -> Column:
    return Column(label, series, np.where(series.isna(), np.nan, 0.0), why)


def _read_categories(label: Hashable, series: pd.Series) -> Column:
    column = read_levels(label, series)
    if not column.ordered and types.infer_dtype(series.dtype.categories) in ("string", "mixed"):
        text.refuse_numbers_as_text(label, np.asarray(column.levels, dtype=object), declared=True)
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
        codes, distinct = factorised(series)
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
    unusable = text.why_unusable(len(levels), int(np.count_nonzero(codes >= 0)), ordered)
    return LevelColumn(label, series, values, unusable, levels, ordered)
