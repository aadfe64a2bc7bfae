"""The long form: the original as imputation 0, then one completed table at a time."""

import dataclasses
import datetime
import decimal
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from fcs.engine.record import Imputed
from fcs.errors import FcsValueError, listed
from fcs.io.atomic import replacing, writable
from fcs.io.cells import FileColumn
from fcs.io.delimited import lines
from fcs.io.exchange import export
from fcs.io.options import ReadOptions, format_of
from fcs.results.files import CONVENTIONS
from fcs.results.mids import Mids, record_of

STANDARD_OUTPUT = Path("-")
_SUFFIXES = (".csv", ".txt", ".tsv", ".tab", ".xlsx", ".parquet", ".sav", ".dta", ".rds")
_KEYS = CONVENTIONS["r"]
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH, _SHEET_DIGITS = 1_048_576, 16_384, 32_767, 15


def check_targets(source: Path, targets: dict[str, Path | None]) -> None:
    """Raise, before any work, unless each option names a file of its own that is not the input."""
    taken = {"the input": source}
    for flag, given in targets.items():
        if given is None or (flag, given) == ("-o", STANDARD_OUTPUT):
            continue
        if given == STANDARD_OUTPUT:
            raise FcsValueError(f"{flag} needs a file's name; it cannot write to standard output.")
        path = writable(given, flag)
        for owner, other in taken.items():
            are_there = path.exists() and other.exists()
            if path == other.resolve() or (are_there and path.samefile(other)):
                raise FcsValueError(f"{flag} {given} is the same file as {owner}. Choose another.")
        if not os.access(path.parent, os.W_OK):
            raise FcsValueError(f"{flag} {given} is in a folder that cannot be written to.")
        taken[flag] = path


def check_long(path: Path, data: pd.DataFrame, m: int) -> None:
    """Raise, before imputing, if the long form cannot go to `path`."""
    if path != STANDARD_OUTPUT and path.suffix.lower() not in _SUFFIXES:
        raise FcsValueError(f"-o must end in one of {', '.join(_SUFFIXES)}; --save takes a run.")
    if clashes := [key for key in _KEYS if key in data]:
        raise FcsValueError(
            f"The long form adds {listed(clashes)}, which the data already has. If the file is "
            "imputed, use fcs pool; otherwise give --rename POSITION=NAME."
        )
    rows, columns = len(data) * (m + 1) + 1, data.shape[1] + len(_KEYS)
    if format_of(path) == "excel" and (rows > _SHEET_ROWS or columns > _SHEET_COLUMNS):
        raise FcsValueError(
            f"A worksheet cannot hold {rows:,} rows of {columns:,} columns. Write .csv or .parquet."
        )


def write_long(imp: Mids, fields: Sequence[FileColumn], path: Path, reading: ReadOptions) -> None:
    format = format_of(path)
    separator = "\t" if format == "tsv" else reading.sep or ","
    if path == STANDARD_OUTPUT:
        sys.stdout.reconfigure(encoding=_encoding(reading), newline="")  # type: ignore[union-attr]
        _write_text(imp, fields, sys.stdout, reading.separator)
    elif format in ("csv", "tsv"):
        encoding = _encoding(reading)
        with replacing(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
            _write_text(imp, fields, file, separator)
    elif format == "excel":
        with replacing(path) as draft:
            _write_workbook(imp, fields, draft)
    else:
        books = {field.values.name: field.book for field in fields}
        export(_restyled(imp, fields), path, books=books)


def _encoding(reading: ReadOptions) -> str:
    return (reading.format in ("csv", "tsv") and reading.encoding) or "utf-8"


def _tables(imp: Mids) -> Iterator[list[pd.Series]]:
    return ([series for _, series in imp.complete(k).items()] for k in range(imp.m + 1))


def _write_text(imp: Mids, fields: Sequence[FileColumn], file: TextIO, separator: str) -> None:
    names = [*_KEYS, *(field.values.name for field in fields)]
    file.writelines(lines(([name] for name in names), separator))
    ids = list(map(str, range(1, len(fields[0].values) + 1)))
    for number, columns in enumerate(_tables(imp)):
        cells = (text.tolist() for text in map(FileColumn.spelled, fields, columns))
        file.writelines(lines([[str(number)] * len(ids), ids, *cells], separator))


def _write_workbook(imp: Mids, fields: Sequence[FileColumn], path: Path) -> None:
    import openpyxl

    names = [*_KEYS, *(field.values.name for field in fields)]
    _check_sheet_text("the header", names)
    for field in fields:
        _check_sheet_text(f"column {field.values.name!r}", field.spelled(field.values))
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("imputations")

    def literal(value: Any) -> Any:
        is_cut = isinstance(value, float) and float(f"{value:.16g}") != value  # As openpyxl would.
        if not (is_cut or isinstance(value, str)):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, str(value))
        cell.data_type = "n" if is_cut else "s"  # Else =A1 would be a formula, and #N/A an error.
        return cell

    sheet.append(list(map(literal, names)))
    for number, columns in enumerate(_tables(imp)):
        for at, row in enumerate(zip(*map(_sheet_values, fields, columns), strict=True), 1):
            sheet.append([number, at, *map(literal, row)])
    workbook.save(path)


def _check_sheet_text(where: str, cells: Any) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    for cell in cells:
        if len(cell) > _CELL_LENGTH or ILLEGAL_CHARACTERS_RE.search(cell):
            raise FcsValueError(
                f"A worksheet cannot hold {cell[:40]!r} of {where}, which is too long or has "
                "control characters. Write .csv or .parquet."
            )


def _sheet_values(field: FileColumn, completed: pd.Series) -> list[Any]:
    """What a worksheet has no type for, or would round, goes in as text."""

    def fitted(value: Any, text: str) -> Any:
        if not text:
            return None
        if text in ("TRUE", "FALSE"):
            return text == "TRUE"
        if isinstance(value, float):
            return float(text) if completed.dtype == np.float32 else value
        if isinstance(value, int | decimal.Decimal):
            return value if sum(map(str.isdigit, str(value))) <= _SHEET_DIGITS else text
        is_date = isinstance(value, datetime.date) and not getattr(value, "tzinfo", None)
        return value if is_date and value.year >= 1900 else text

    return list(map(fitted, field.typed(completed).tolist(), field.spelled(completed)))


def _restyled(imp: Mids, fields: Sequence[FileColumn]) -> Mids:
    """Return the imputations with 007 as text."""
    record = record_of(imp)
    data, imputed = record.data.copy(deep=False), dict(record.imputed)
    for field in (field for field in fields if field.stays_text):
        name = field.values.name
        tables = (imp.complete(number, columns=[name]) for number in range(imp.m + 1))
        texts = (field.typed(table[name]).to_numpy() for table in tables)
        data[name] = pd.Series(next(texts), data.index, object)
        if name in imputed:
            rows = imputed[name].rows
            imputed[name] = Imputed(rows, [own[rows] for own in texts])
    return Mids(dataclasses.replace(record, data=data, imputed=imputed))
