"""Reading a file of any format into fields."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.cli.arguments import FORMATS
from fcs.data.frames import array_of, frame_of
from fcs.errors import FcsError, FcsValueError, Problems
from fcs.io import ambiguities, grids
from fcs.io.cells import COUNTERS, FileColumn, as_integers, count_copies, read_cells, with_point
from fcs.io.exchange import read_long
from fcs.io.grids import check_names, renamed
from fcs.io.labelled import Codebook, as_times, level_names
from fcs.io.options import ROW_NAMES, ColumnOptions, ReadOptions, format_of, option

_READERS = {"spss": "read_sav", "stata": "read_dta", "sas": "read_sas7bdat", "xport": "read_xport"}

T = TypeVar("T")


def reading_of(arguments: Namespace) -> ReadOptions:
    format = arguments.format or format_of(arguments.file)
    if format is None:
        raise FcsValueError(
            f"The suffix of {arguments.file} names no format that fcs reads. If it is one of "
            f"{', '.join(FORMATS)}, give --format; save an .xls or .ods file as .xlsx."
        )
    names = {field.name for field in dataclasses.fields(ReadOptions)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return ReadOptions(**{**given, "format": format})


def read_fields(reading: ReadOptions) -> list[FileColumn]:
    if reading.format in ("run", "rds"):
        raise FcsValueError(f"{reading.file} is of a kind that only pool and report take.")
    reading.file.stat()  # The libraries each have their own words for a missing file.
    try:
        return _read(reading)
    except (FcsError, ImportError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "strerror", None):
            raise
        raise FcsValueError(
            f"{reading.file} cannot be read as {reading.format} ({error}). Check the file, and "
            "its --format and --encoding."
        ) from error


def read_long_fields(reading: ReadOptions) -> list[FileColumn]:
    """Read stacked imputations; the files of `Mids.export` get their names and levels back."""
    if reading.file.suffix.lower() in (".parquet", ".sav", ".dta", ".rds"):
        long = read_long(reading.file).iloc[: reading.rows]
        fields = fields_of(long.items(), reading)
    else:
        fields = read_fields(reading)
    if not any(field.values.name in COUNTERS for field in fields):
        raise FcsValueError(
            f"{reading.file} has no column '.imp', so it holds no imputations. Make them with "
            "fcs impute -o."
        )
    return [field for field in fields if field.values.name != ROW_NAMES]  # R numbers every row.


def _read(reading: ReadOptions) -> list[FileColumn]:
    if reading.format == "parquet":
        return read_parquet(reading)
    if reading.format not in ("csv", "tsv", "excel"):
        return read_statistical(reading)
    columns = (grids.read_workbook if reading.format == "excel" else grids.read_text)(reading)
    declared = reading.by_column(columns)
    copies = count_copies(columns)
    return read_each(
        lambda name, cells: read_cells(name, cells, declared[name], reading, copies),
        columns.items(),
    )


def frame_of_fields(fields: Sequence[FileColumn]) -> pd.DataFrame:
    """Rows are numbered from 1, as R and a spreadsheet's user count them."""
    arrays = [array_of(field.values) for field in fields]
    names = pd.Index([field.values.name for field in fields])
    return frame_of(arrays, pd.RangeIndex(1, len(arrays[0]) + 1), names)


def read_parquet(reading: ReadOptions) -> list[FileColumn]:
    import pyarrow.parquet

    with reading.file.open("rb") as file:
        table = pyarrow.parquet.read_table(file).slice(0, reading.rows)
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
            columns.append((name, series))
    return fields_of(columns, reading)


def fields_of(stored: Iterable[tuple[Any, pd.Series]], reading: ReadOptions) -> list[FileColumn]:
    given = list(stored)
    names = _names([name for name, _ in given], reading)
    columns = {name: series.rename(name) for name, (_, series) in zip(names, given, strict=True)}
    declared, copies = reading.by_column(names), count_copies(columns)
    return read_each(
        lambda name, one: _field(one, declared[name], reading, copies), columns.items()
    )


def _series_of(column: Any) -> pd.Series:
    """Keep integers that have gaps from becoming floats."""
    import pyarrow

    if pyarrow.types.is_integer(column.type):
        name = str(column.type).replace("uint", "UInt").replace("int", "Int")
        return column.to_pandas(types_mapper=lambda _: types.pandas_dtype(name))
    if pyarrow.types.is_boolean(column.type):
        return column.to_pandas().astype("boolean")
    return column.to_pandas()


def read_statistical(reading: ReadOptions) -> list[FileColumn]:
    """SPSS's user-missing values are gaps. Stata's and SAS's .a to .z are what ``--na`` says."""
    import pyreadstat

    options: dict[str, Any] = {"encoding": reading.encoding, "row_limit": reading.rows or 0}
    options["disable_datetime_conversion"] = True
    if reading.format in ("stata", "sas"):
        options["user_missing"] = True
    frame, meta = getattr(pyreadstat, _READERS[reading.format])(str(reading.file), **options)
    names = _names(list(frame), reading)
    declared = reading.by_column(names)

    def read(name: str, stored: str) -> FileColumn:
        series, said = frame[stored].rename(name), declared[name]
        if letters := meta.missing_user_values.get(stored):
            series = _without_letters(series, letters, said)
        series = as_times(series, meta.original_variable_types[stored], reading.format)
        series = _narrowed(series, meta.readstat_variable_types[stored])
        labels = meta.variable_value_labels.get(stored, {})
        is_ordinal = meta.variable_measure.get(stored) == "ordinal"
        field = _labelled(series, labels, said, is_ordinal) or _field(series, said, reading)
        book = Codebook(meta.column_names_to_labels.get(stored) or "", labels, field.book.codes)
        return dataclasses.replace(field, book=book)

    return read_each(read, zip(names, frame, strict=True))


def _names(stored: list[str], reading: ReadOptions) -> list[str]:
    names = renamed(stored, reading)
    check_names(dict(enumerate(names, 1)))
    return names


def _without_letters(series: pd.Series, letters: list[str], declared: ColumnOptions) -> pd.Series:
    for letter in letters:
        if not {f".{letter.lower()}", f".{letter.upper()}"} & declared.missing:
            raise FcsValueError(
                f"Column {series.name!r} holds the extended missing value .{letter}, which often "
                f"means that no value exists. Give {option('--na', series.name, f'.{letter}')} to "
                "impute such cells; otherwise recode them first."
            )
    return series.mask(series.isin(letters), np.nan).infer_objects()


def _narrowed(series: pd.Series, storage: str) -> pd.Series:
    """Undo the reader's widening: these formats give every number as a double, or an object."""
    is_time = series.dtype.kind in "mM" or types.infer_dtype(series) in ("date", "time")
    if storage == "string" or is_time:
        return series
    numbers = series.astype(float)
    observed = numbers.dropna()
    if len(observed) and ((observed % 1 == 0) & (observed.abs() < 2**53)).all():
        return numbers.astype("Int64")
    return numbers.astype(np.float32) if storage == "float" else numbers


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


def _labelled(
    series: pd.Series, labels: Mapping[Any, str], declared: ColumnOptions, is_ordinal: bool
) -> FileColumn | None:
    """Return categories in the order of their codes, if every value has a label."""
    if not labels or declared.type not in ("", "category", "ordered") or declared.detail:
        return None
    series = _without_codes(series, declared)
    if types.is_string_dtype(series.dropna()):
        series = series.mask(series == "")
    gaps = [code for code, label in labels.items() if label in declared.missing]
    series = series.mask(series.isin(gaps))
    codes = sorted(series.dropna().unique().tolist())
    if not codes or not (declared.type or all(code in labels for code in codes)):
        return None
    names = level_names({code: labels.get(code, str(code)) for code in codes})
    ordered = declared.type == "ordered" if declared.type else is_ordinal
    values = pd.Categorical(series, codes, ordered).rename_categories(names)
    book = Codebook(codes=dict(zip(names, codes, strict=True)))
    return FileColumn(pd.Series(values, name=series.name), book=book)


def _field(
    series: pd.Series, declared: ColumnOptions, reading: ReadOptions, copies: int = 1
) -> FileColumn:
    name, is_text = str(series.name), types.infer_dtype(series) == "string"
    series = series if is_text else _without_codes(series, declared)
    is_number = series.dtype.kind in "fiu"
    stored = FileColumn(series, style=with_point(reading.point) if is_number else str)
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
            return FileColumn(floats, stored.spelled(series), stored.style)
        return dataclasses.replace(stored, values=series)
    if not (is_text or declared.type):
        return stored
    field = read_cells(name, stored.spelled(series), declared, reading, copies)
    return dataclasses.replace(field, stays_text=is_text and field.values.dtype != "category")


def read_each(read: Callable[..., T], columns: Iterable[tuple[Hashable, Any]]) -> list[T]:
    """Return ``read(label, column)`` for all `columns`, or raise one error for all that fail."""
    problems, results = Problems(), []
    for label, column in columns:
        with problems:
            results.append(read(label, column))
    problems.raise_all()
    return results
