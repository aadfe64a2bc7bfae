"""Reading a file of any format into fields."""

import dataclasses
from argparse import Namespace
from collections.abc import Sequence

import pandas as pd

from fcs.cli.arguments import FORMATS
from fcs.data.frames import array_of, frame_of
from fcs.errors import FcsError, FcsValueError
from fcs.io import grids, typed_files
from fcs.io.cells import COUNTERS, count_copies, read_cells
from fcs.io.exchange import read_long
from fcs.io.faults import read_each
from fcs.io.fields import Field
from fcs.io.options import ROW_NAMES, Reading, format_of


def reading_of(arguments: Namespace) -> Reading:
    format = arguments.format or format_of(arguments.file)
    if format is None:
        raise FcsValueError(
            f"The suffix of {arguments.file} names no format that fcs reads. If it is one of "
            f"{', '.join(FORMATS)}, give --format; save an .xls or .ods file as .xlsx."
        )
    names = {field.name for field in dataclasses.fields(Reading)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return Reading(**{**given, "format": format})


def read_fields(reading: Reading) -> list[Field]:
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


def read_long_fields(reading: Reading) -> list[Field]:
    """Read stacked imputations; the files of `Mids.export` get their names and levels back."""
    if reading.file.suffix.lower() in (".parquet", ".sav", ".dta", ".rds"):
        long = read_long(reading.file).iloc[: reading.rows]
        fields = typed_files.fields_of(long.items(), reading)
    else:
        fields = read_fields(reading)
    if not any(field.values.name in COUNTERS for field in fields):
        raise FcsValueError(
            f"{reading.file} has no column '.imp', so it holds no imputations. Make them with "
            "fcs impute -o."
        )
    return [field for field in fields if field.values.name != ROW_NAMES]  # R numbers every row.


def _read(reading: Reading) -> list[Field]:
    if reading.format == "parquet":
        return typed_files.read_parquet(reading)
    if reading.format not in ("csv", "tsv", "excel"):
        return typed_files.read_statistical(reading)
    columns = (grids.read_workbook if reading.format == "excel" else grids.read_text)(reading)
    declared = reading.by_column(columns)
    copies = count_copies(columns)
    return read_each(
        lambda name, cells: read_cells(name, cells, declared[name], reading, copies),
        columns.items(),
    )


def frame_of_fields(fields: Sequence[Field]) -> pd.DataFrame:
    """Rows are numbered from 1, as R and a spreadsheet's user count them."""
    arrays = [array_of(field.values) for field in fields]
    names = pd.Index([field.values.name for field in fields])
    return frame_of(arrays, pd.RangeIndex(1, len(arrays[0]) + 1), names)
