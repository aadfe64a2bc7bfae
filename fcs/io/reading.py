"""Reading a file of any format: into columns by the options given, or a long file as it is.

Text and worksheets pass through `grids` and `cells`. The other formats store their columns' types.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.data.arguments import FilePath
from fcs.data.frames import array_of, frame_of
from fcs.errors import FcsError, FcsValueError, Problems
from fcs.io import ambiguities, grids, labelled, rds
from fcs.io.atomic import as_path
from fcs.io.cells import FileColumn, as_integers, number_style, read_cells
from fcs.io.labelled import StoredColumn
from fcs.io.options import ROW_NAMES, ColumnOptions, ReadOptions, option
from fcs.io.writing import CONVENTIONS, PARQUET_LEVELS, check_suffix

_COUNTERS = (*(counter for counter, _ in CONVENTIONS.values()), "_mi_m")

T = TypeVar("T")


def read_file(options: ReadOptions) -> list[FileColumn]:
    if options.format in ("run", "rds"):
        raise FcsValueError(f"{options.file} is of a kind that only pool and report take.")
    options.file.stat()  # The libraries each have their own words for a missing file.
    try:
        return _read(options)
    except (FcsError, ImportError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "strerror", None):
            raise
        raise FcsValueError(
            f"{options.file} cannot be read as {options.format} ({error}). Check the file, and "
            "its --format and --encoding."
        ) from error


def read_long_file(options: ReadOptions) -> list[FileColumn]:
    """Read stacked imputations; the files of `Mids.export` get their names and levels back."""
    if options.file.suffix.lower() in (".parquet", ".sav", ".dta", ".rds"):
        long = read_long(options.file).iloc[: options.rows]
        columns = _typed_columns([StoredColumn(series) for _, series in long.items()], options)
    else:
        columns = read_file(options)
    if not any(column.name in _COUNTERS for column in columns):
        raise FcsValueError(
            f"{options.file} has no column '.imp', so it holds no imputations. Make them with "
            "fcs impute -o."
        )
    return [column for column in columns if column.name != ROW_NAMES]  # R numbers every row.


def read_long(given: FilePath) -> pd.DataFrame:
    """Read a long file of a kind that keeps the columns' types, as it is, without options."""
    path = as_path(given)
    suffix = check_suffix(path, [".rds", ".dta", ".sav", ".parquet"])
    path.stat()
    if suffix == ".parquet":
        return _read_long_parquet(path)
    return rds.read(path) if suffix == ".rds" else labelled.read_frame(path)


def frame_of_columns(columns: Sequence[FileColumn]) -> pd.DataFrame:
    """Rows are numbered from 1, as R and a spreadsheet's user count them."""
    arrays = [array_of(column.values) for column in columns]
    names = pd.Index([column.name for column in columns])
    return frame_of(arrays, pd.RangeIndex(1, len(arrays[0]) + 1), names)


def _read(options: ReadOptions) -> list[FileColumn]:
    if options.format == "parquet":
        return _typed_columns(_read_parquet(options), options)
    if options.format not in ("csv", "tsv", "excel"):
        stored, _ = labelled.read(options.file, options.format, options.encoding, options.rows)
        narrow = [dataclasses.replace(one, values=_narrow(one)) for one in stored]
        return _typed_columns(narrow, options)
    columns = (grids.read_workbook if options.format == "excel" else grids.read_text)(options)
    declared = options.by_column(columns)
    copies = _count_copies(columns)
    return _read_each(
        lambda name, cells: read_cells(name, cells, declared[name], options, copies), columns
    )


def _read_each(read: Callable[[str, T], FileColumn], columns: Mapping[str, T]) -> list[FileColumn]:
    """Return ``read(name, column)`` for all `columns`, or raise one error for all that fail."""
    problems, results = Problems(), []
    for name, column in columns.items():
        with problems:
            results.append(read(name, column))
    problems.raise_all()
    return results


def _count_copies(columns: Mapping[str, Any]) -> int:
    """Return how often a file holds each row: once, or in the long form once a table."""
    return max((len(set(columns[name])) for name in _COUNTERS if name in columns), default=1)


def _read_parquet(options: ReadOptions) -> list[StoredColumn]:
    import pyarrow.parquet

    with options.file.open("rb") as file:
        table = pyarrow.parquet.read_table(file).slice(0, options.rows)
    described = (table.schema.pandas_metadata or {}).get("columns", [])
    orders = {
        entry["field_name"]: entry["metadata"]["ordered"]
        for entry in described
        if entry["pandas_type"] == "categorical"
    }
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        series = _series_of(column)
        if name in orders and series.dtype != "category":  # Parquet forgets this of numbers.
            series = series.astype(pd.CategoricalDtype(ordered=orders[name]))
        if not name.startswith("__index_level_"):  # An unnamed index of pandas.
            columns.append(StoredColumn(series.rename(name)))
    return columns


def _series_of(column: Any) -> pd.Series:
    """Keep integers that have missing values from becoming floats."""
    import pyarrow

    if pyarrow.types.is_integer(column.type):
        name = str(column.type).replace("uint", "UInt").replace("int", "Int")
        return column.to_pandas(types_mapper=lambda _: types.pandas_dtype(name))
    if pyarrow.types.is_boolean(column.type):
        return column.to_pandas().astype("boolean")
    return column.to_pandas()


def _read_long_parquet(path: Path) -> pd.DataFrame:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            table = file.read()
    except pa.ArrowException as error:
        raise FcsValueError(f"{str(path)!r} cannot be read: {error}") from None
    levels = json.loads((table.schema.metadata or {}).get(PARQUET_LEVELS, "{}"))
    frame = table.to_pandas(integer_object_nulls=True)
    for name in frame.columns.intersection(list(levels)):
        frame[name] = frame[name].astype(object).astype(pd.CategoricalDtype(*levels[name]))
    return frame


def _narrow(stored: StoredColumn) -> pd.Series:
    """Undo pyreadstat's widening: it gives every number as a double, or an object."""
    series, storage = stored.values, stored.storage
    is_time = series.dtype.kind in "mM" or types.infer_dtype(series) in ("date", "time")
    if storage == "string" or is_time:
        return series
    numbers = series.astype(float)
    observed = numbers.dropna()
    if len(observed) and ((observed % 1 == 0) & (observed.abs() < 2**53)).all():
        return numbers.astype("Int64")
    return numbers.astype(np.float32) if storage == "float" else numbers


def _typed_columns(stored: Sequence[StoredColumn], options: ReadOptions) -> list[FileColumn]:
    """Apply the options to the columns of a file that has types."""
    names = grids.rename_columns([str(one.values.name) for one in stored], options)
    grids.check_names(dict(enumerate(names, 1)))
    by_name = dict(zip(names, stored, strict=True))
    declared = options.by_column(names)
    copies = _count_copies({name: one.values for name, one in by_name.items()})

    def read(name: str, one: StoredColumn) -> FileColumn:
        series, own = one.values.rename(name), declared[name]
        _check_letters(name, one.letters, own)
        if column := _labelled_column(series, one, own):
            return column
        series = series.fillna("") if one.storage == "string" else series  # Text, even if empty.
        return dataclasses.replace(_plain_column(series, own, options, copies), book=one.book)

    return _read_each(read, by_name)


def _check_letters(name: str, letters: Sequence[str], declared: ColumnOptions) -> None:
    """Stata's and SAS's .a to .z are imputed only where ``--na`` says so."""
    for letter in letters:
        if not {f".{letter.lower()}", f".{letter.upper()}"} & declared.missing:
            raise FcsValueError(
                f"Column {name!r} holds the extended missing value .{letter}, which often "
                f"means that no value exists. Give {option('--na', name, f'.{letter}')} to "
                "impute such cells; otherwise recode them first."
            )


def _labelled_column(
    series: pd.Series, stored: StoredColumn, declared: ColumnOptions
) -> FileColumn | None:
    """Return categories if every value has a label. A label that no value has is no level."""
    labels = stored.book.labels
    if not labels or declared.type not in ("", "category", "ordered") or declared.detail:
        return None
    missing = [code for code, label in labels.items() if label in declared.missing]
    series = _without_codes(series.mask(series.isin(missing)), declared)
    codes = sorted(series.dropna().unique().tolist())
    if not codes or not (declared.type or labelled.is_fully_labelled(series, labels)):
        return None
    ordered = declared.type == "ordered" if declared.type else stored.is_ordinal
    used = {code: labels.get(code, str(code)) for code in codes}
    values = labelled.as_categories(series, used, ordered)
    by_level = dict(zip(values.cat.categories, codes, strict=True))
    return FileColumn(values, book=dataclasses.replace(stored.book, codes=by_level))


def _plain_column(
    series: pd.Series, declared: ColumnOptions, options: ReadOptions, copies: int
) -> FileColumn:
    name, is_text = str(series.name), types.infer_dtype(series) == "string"
    series = series if is_text else _without_codes(series, declared)
    is_number = series.dtype.kind in "fiu"
    stored = FileColumn(series, style=number_style(options.point) if is_number else str)
    if is_number and declared.type in ("", "number", "integer"):
        if not declared.is_carried:
            original = series.iloc[: len(series) // copies]
            ambiguities.refuse_missing_codes(
                name, original.dropna().to_numpy(dtype=float), declared
            )
        if declared.type == "integer":
            series = pd.Series(as_integers(name, series.array), name=name)
        elif declared.type == "number" and series.dtype.kind != "f":
            floats = series.astype(float)
            return FileColumn(floats, stored.spell(series), stored.style)
        return dataclasses.replace(stored, values=series)
    if not (is_text or declared.type):
        return stored
    column = read_cells(name, stored.spell(series), declared, options, copies)
    return dataclasses.replace(column, stays_text=is_text and column.values.dtype != "category")


def _without_codes(series: pd.Series, declared: ColumnOptions) -> pd.Series:
    if not declared.missing:
        return series
    codes = pd.Series(list(declared.missing))
    if types.is_numeric_dtype(series):
        numbers = pd.to_numeric(codes, errors="coerce").dropna()
        is_missing = series.isin(
            numbers.astype(np.float32 if series.dtype == np.float32 else float)
        )
    else:
        is_missing = series.astype(str).isin(codes)
    series = series.mask(is_missing)
    is_category = isinstance(series.dtype, pd.CategoricalDtype)
    return series.cat.remove_unused_categories() if is_category and is_missing.any() else series
