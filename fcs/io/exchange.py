"""The long form in files, by the conventions of R, Stata and SPSS."""

import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fcs.data.column import LevelColumn, TimeColumn, time_series
from fcs.data.columns import read_column, read_levels
from fcs.data.frames import array_of, frame_of
from fcs.errors import FcsValueError, listed, suggestion, warn
from fcs.expressions.values import collation
from fcs.io import delimited, labelled, rds
from fcs.io.atomic import as_path, replacing
from fcs.results.files import CONVENTIONS
from fcs.results.mids import Mids, record_of

_USUAL = {".rds": "r", ".dta": "stata", ".sav": "spss", ".parquet": "r", ".csv": "r"}
_NEEDS = {".dta": "pyreadstat", ".sav": "pyreadstat", ".parquet": "pyarrow"}


def export(
    imp: Mids,
    path: Any,
    convention: str | None = None,
    books: Mapping[str, labelled.Codebook] | None = None,
) -> None:
    """See `Mids.export`. `books` holds, by column, labels for a Stata or SPSS file."""
    suffix = _suffix(as_path(path), list(_USUAL))
    convention = _USUAL[suffix] if convention is None else str(convention).lower()
    if convention not in CONVENTIONS:
        raise FcsValueError(
            f"There is no convention {convention!r}. {suggestion(convention, CONVENTIONS)}"
        )
    if suffix in (".dta", ".sav") and convention != _USUAL[suffix]:
        raise FcsValueError(f"A {suffix} file has the convention {_USUAL[suffix]!r}; omit yours.")
    table, count = _table_maker(imp.to_pandas(), *CONVENTIONS[convention]), imp.m + 1
    with replacing(path) as draft:
        if suffix == ".csv":
            varying = {str(label): cells.rows for label, cells in record_of(imp).imputed.items()}
            delimited.write(table, count, varying, draft)
        elif suffix == ".parquet":
            from fcs.io import parquet

            parquet.write(lambda number: _for_parquet(table(number)), count, draft)
        else:
            long = pd.concat(map(table, range(count)), ignore_index=True)
            rows, identifier = len(record_of(imp).data), CONVENTIONS[convention][1]
            for name, series in long.items():
                if suffix == ".rds" or not _holds_clock_times(series):
                    long[name] = _plain(series, rows, may_be_category=name != identifier)
            if suffix == ".rds":
                rds.write(long, draft)
            else:
                labelled.write(long, draft, suffix, books or {})


def read_long(given: Any) -> pd.DataFrame:
    """Read a file of a kind that keeps the columns' types."""
    path = as_path(given)
    suffix = _suffix(path, [suffix for suffix in _USUAL if suffix != ".csv"])
    path.stat()
    if suffix == ".parquet":
        from fcs.io import parquet

        return parquet.read(path)
    return rds.read(path) if suffix == ".rds" else labelled.read(path)


def _suffix(path: Path, known: list[str]) -> str:
    suffix = path.suffix.lower()
    if suffix not in known:
        raise FcsValueError(
            f"The name {path.name!r} must end in one of {listed(known)}. For other formats, use "
            "pandas: complete('long', include=True) gives a frame, and as_mids takes one."
        )
    if suffix in _NEEDS and importlib.util.find_spec(_NEEDS[suffix]) is None:
        raise FcsValueError(f"{suffix} files need {_NEEDS[suffix]}: pip install 'fcs-mice[files]'.")
    return suffix


def _table_maker(imp: Mids, counter: str, identifier: str) -> Callable[[int], pd.DataFrame]:
    """Return the function from an imputation's number to its table, behind the two keys."""
    data = record_of(imp).data
    names = pd.Index([counter, identifier, *map(str, data.columns)])
    if names.has_duplicates:
        raise FcsValueError(
            f"The file would have two columns {listed(names[names.duplicated()])}. Rename yours "
            "before imputing."
        )
    ids, rows = _ids(data.index), pd.RangeIndex(len(data))

    def table(number: int) -> pd.DataFrame:
        arrays = [array_of(series) for _, series in imp.complete(number).items()]
        return frame_of([np.full(len(data), number), ids, *arrays], rows, names)

    return table


def _ids(index: pd.Index) -> Any:
    if index.dtype.kind not in "iuM":
        index = index.to_flat_index().astype(object).map(str)
    if index.has_duplicates or index.hasnans:
        warn("The index does not tell the rows apart, so the file numbers them from 1 instead.")
        return np.arange(1, len(index) + 1)
    return array_of(index.to_series())


def _for_parquet(table: pd.DataFrame) -> pd.DataFrame:
    for name, series in table.items():
        levels = getattr(series.dtype, "categories", [""])
        if isinstance(series.dtype, pd.SparseDtype):
            table[name] = series.sparse.to_dense()
        elif isinstance(series.dtype, pd.ArrowDtype) and {"<", "("} & set(str(series.dtype)):
            # pandas could not read back its own name for a decimal or a nested type.
            table[name] = pd.Series([None if v is pd.NA else v for v in series], dtype=object)
        elif infer_dtype(levels) not in ("string", "integer", "floating"):
            table[name] = series.cat.rename_categories(str)
    return table


def _holds_clock_times(series: pd.Series) -> bool:
    """Stata and SPSS have a type for these, but no zone."""
    is_time = series.dtype == object and infer_dtype(series) == "time"
    return is_time and not any(time.tzinfo for time in series.dropna())


def _plain(series: pd.Series, n_rows: int, may_be_category: bool) -> pd.Series:
    """Return a column as categories, truth values, numbers, times, dates or text."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series
    if isinstance(series.dtype, pd.PeriodDtype):
        return pd.Series(series.array.asfreq("us", "start").asi8.view("M8[us]"))
    inferred = infer_dtype(series.dropna().to_numpy())
    if inferred == "boolean":
        return series.astype("boolean")
    if inferred in ("string", "mixed", "mixed-integer", "empty") and series.dtype.kind in "OU":
        return _text(series, n_rows, may_be_category)
    column = read_column(series.name, series)
    if isinstance(column, TimeColumn):
        times = time_series(series)
        return times.dt.date if isinstance(column.clock, str) else times
    if column.origin:
        raise FcsValueError(
            f"Column {series.name!r} has whole numbers past 2^53, which this format would round. "
            "Export to Parquet, or make the column text."
        )
    if isinstance(column, LevelColumn) or not column.usable:
        return _text(series, n_rows, may_be_category)
    return pd.Series(column.values, dtype="Int64" if inferred == "integer" else float)


def _text(series: pd.Series, n_rows: int, may_be_category: bool) -> pd.Series:
    """Text that fcs takes for categories gets its levels, so that the reference level stays."""
    text = series.astype(object).map(str, na_action="ignore").astype(object)
    if any("\0" in value for value in text.dropna()):
        raise FcsValueError(
            f"Column {series.name!r} holds a NUL character, at which this format would cut the "
            "text. Remove it, or export to Parquet."
        )
    if may_be_category and read_levels(series.name, text[:n_rows]).usable:
        return text.astype(pd.CategoricalDtype(sorted(text.dropna().unique(), key=collation)))
    return text
