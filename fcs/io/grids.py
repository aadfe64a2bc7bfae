"""Delimited text and worksheets, as named columns of text."""

import csv
import datetime
import io
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fcs.errors import FcsValueError, listed, suggestion, warn
from fcs.io.options import ROW_NAMES, ReadOptions

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.

_SEPARATORS = {",": ",", ";": "';'", "\t": "tab", "|": "'|'"}
_NUMERAL = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|\d{4}-\d\d-\d\d")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_BARE_WORDS = re.compile(r"NaN|Inf|TRUE|FALSE|(?<=\d)e(?=[+-]?\d)")
_MISSING = "\ufdd0"  # Unicode keeps it out of text, for uses such as this.
_LOWER_HEADER = "If the column names are on a later line, give it with --header LINE"


def read_text(options: ReadOptions) -> dict[str, np.ndarray]:
    """Read with the csv module, since pandas pads short rows and renames repeated columns."""
    encoding = options.encoding or "utf-8-sig"
    with options.file.open(encoding=encoding, newline="") as file:
        try:
            text = _apply_r_quoting(file.read(), options)
        except UnicodeError:
            raise FcsValueError(
                f"{options.file} is not {options.encoding or 'UTF-8'} text. Give its --encoding, "
                "such as cp1252 or utf-16."
            ) from None
    has_missing = _MISSING in text
    columns = _columns(_text_rows(io.StringIO(text, newline=""), options), options)
    for cells in columns.values() if has_missing else ():
        cells[cells == _MISSING] = ""
    return columns


def _apply_r_quoting(text: str, options: ReadOptions) -> str:
    """Where all text is quoted, as R does, a bare NA is missing and "" heads the row names."""
    if not text.startswith('"'):
        return text
    parts = text.split('"')
    within = f"[^{re.escape(options.separator)}\r\n]"
    outside = re.sub(f"(?<!{within})NA(?!{within})", _MISSING, '"'.join(parts[::2]))
    if re.search(r"[^\W\d]", _BARE_WORDS.sub("", outside)):
        return text
    parts[::2] = outside.split('"')
    if text.startswith(f'""{options.separator}') and options.header in (None, 1):
        parts[1] = ROW_NAMES
    return '"'.join(parts)


def _text_rows(lines: Iterable[str], options: ReadOptions) -> Iterator[Row]:
    skipped = max((options.header or 1) - 1, 0)
    reader = csv.reader(
        itertools.islice(lines, skipped, None),
        delimiter=options.separator,
        skipinitialspace=True,
        strict=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FcsValueError(
            f"Line {line} cannot be split into cells ({error}). Check --sep, and that its quotes "
            "are closed. R's write.csv2 needs --sep ';' --decimal ,"
        ) from None


def read_workbook(options: ReadOptions) -> dict[str, np.ndarray]:
    import openpyxl

    with options.file.open("rb") as file:
        sheet = _choose_sheet(openpyxl.load_workbook(file), options.sheet)
        formulas = [cell.coordinate for row in sheet for cell in row if cell.data_type == "f"]
        if formulas:
            sheet = openpyxl.load_workbook(file, data_only=True)[sheet.title]
    for place in formulas:
        if sheet[place].value is None and sheet[place].data_type == "n":
            raise FcsValueError(
                f"Cell {place} is a formula without a stored result. Open the workbook in a "
                "spreadsheet program and save it."
            )
    first = options.header or 1
    last = sheet.max_row if options.rows is None else first + options.rows
    for merged in sheet.merged_cells.ranges:
        if merged.max_row >= first and merged.min_row <= last:
            raise FcsValueError(
                f"Cells {merged.coord} are merged, so all but one would count as missing. Unmerge "
                f"and fill them. {_LOWER_HEADER}."
            )
    rows = ([_text_of(cell, options.point) for cell in row] for row in sheet.iter_rows(first))
    return _columns(enumerate(rows, first), options)


def _choose_sheet(workbook: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if name is not None:
        if name not in sheets:
            raise FcsValueError(f"There is no sheet {name!r}. {suggestion(name, sheets)}")
        return sheets[name]
    used = [title for title, sheet in sheets.items() if sheet.max_row > 1]
    if len(used) > 1:
        raise FcsValueError(f"The workbook has the sheets {listed(used)}. Choose with --sheet.")
    return sheets[(used or list(sheets))[0]]


def _text_of(cell: Any, point: str) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, float):
        return str(value).replace(".", point)
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    return str(value)


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def _columns(rows: Iterator[Row], options: ReadOptions) -> dict[str, np.ndarray]:
    rows = (row for row in rows if row[0] not in options.skip)
    first = next((row for row in rows if not _is_blank(row[1])), None)
    if first is None:
        raise FcsValueError(f"{options.file} is empty.")
    line, names = first[0], [name.strip() for name in first[1]]
    _check_first_row(line, names, options)
    if options.header == 0:
        rows, names = itertools.chain([first], rows), [f"V{k + 1}" for k in range(len(names))]
    body: list[str] = []  # A list a row would keep the garbage collector busy.
    for last in itertools.islice(_data_rows(rows, line, len(names), options), options.rows):
        body += last[1]
    if not body:
        raise FcsValueError(f"{options.file} has no rows of data.")
    grid = np.fromiter(body, object, len(body)).reshape(-1, len(names))
    columns = [
        (at + 1, name, grid[:, at])
        for at, name in enumerate(rename_columns(names, options))
        if name or not _is_blank(grid[:, at].tolist())
    ]
    check_names({at: name for at, name, _ in columns}, f" on line {line}. {_LOWER_HEADER}")
    if options.rows is None:
        _refuse_footer(grid, last[0])
    return {name: cells for _, name, cells in columns}


def _check_first_row(line: int, names: list[str], options: ReadOptions) -> None:
    if "\0" in "".join(names):
        raise FcsValueError(f"Line {line} holds NUL. Give the --encoding, such as utf-16-le.")
    if options.sep is None and options.format != "excel":
        for mark, spelled in _SEPARATORS.items():
            if mark != options.separator and "".join(names).count(mark) >= len(names):
                raise FcsValueError(
                    f"Line {line} seems to be separated by {mark!r}. Give --sep {spelled}, or "
                    f"--sep {_SEPARATORS[options.separator]} if it is not. {_LOWER_HEADER}."
                )
        if len(names) == 1 and len(names[0].split()) > 1:
            raise FcsValueError(
                f"Line {line} has one cell, {names[0][:40]!r}. {_LOWER_HEADER}; otherwise give "
                "the separator, such as --sep space or --sep ,."
            )
    if options.header is None and (numerals := list(filter(_NUMERAL.fullmatch, names))):
        raise FcsValueError(
            f"Line {line} should name the columns, but holds {numerals[0]!r}. Give --header 0 if "
            f"there are no names, --header {line} if these are the names, or their later line."
        )


def _data_rows(rows: Iterator[Row], header: int, width: int, options: ReadOptions) -> Iterator[Row]:
    """Pass over blank lines, and over rows of bare separators below the data."""
    empty = 0
    for line, cells in rows:
        if not (cells and cells[0].strip()) and _is_blank(cells):
            if len(cells) >= width or width == 1:
                empty = empty or line
                if options.empty_rows == "keep":
                    yield line, [""] * width
        elif empty == header + 1 and options.empty_rows is None and options.header is None:
            raise FcsValueError(
                f"Line {header}, above an empty row, may be a title. If so, give the line of the "
                f"column names, as in --header {line}; if not, give --empty-rows keep or drop."
            )
        elif empty and options.empty_rows is None:
            raise FcsValueError(
                f"Line {empty} holds no values. Give --empty-rows keep to impute such rows, "
                "--empty-rows drop to leave them out, or --rows N if the data end there."
            )
        elif len(cells) == width:
            yield line, cells
        else:
            raise FcsValueError(
                f"Line {line} has {len(cells)} cells, but line {header} has {width}. "
                f"{_LOWER_HEADER}; if the data end above it, give --rows N; otherwise check --sep "
                f"and the line's quotes, or give --skip {line}."
            )
    if empty and options.empty_rows is None and options.format != "excel":
        warn(f"The empty rows from line {empty} on were left out; --empty-rows keep imputes them.")


def rename_columns(names: Sequence[str], options: ReadOptions) -> list[str]:
    names = list(names)
    for entry in options.rename:
        position, _, name = entry.partition("=")
        if not (position.isdecimal() and 1 <= int(position) <= len(names) and name.strip()):
            raise FcsValueError(
                f"--rename needs a position from 1 to {len(names)} and a name, as in 1=id, not "
                f"{shlex.quote(entry)}."
            )
        names[int(position) - 1] = name.strip()
    return names


def check_names(names: dict[int, str], more: str = "") -> None:
    seen = set()
    for at, name in names.items():
        if not name or name in seen:
            carry = ", and --carry NAME if it only numbers the rows" * (at == 1)
            fault = f"repeats the name {name!r}" if name else "has no name"
            raise FcsValueError(
                f"Column {at} {fault}{more}. To name it, give --rename {at}=NAME{carry}."
            )
        seen.add(name)


def _refuse_footer(grid: np.ndarray, line: int) -> None:
    """Raise if the last row is a total, or a note in the first column."""
    last = [cell.strip() for cell in grid[-1]]
    is_note = len(last) > 2 and len(last[0].split()) > 1 and _is_blank(last[1:])
    for at, cell in enumerate(last):
        is_odd = _SUMMARY.fullmatch(cell) or (is_note and at == 0)
        if is_odd and not (grid[:-1, at] == grid[-1, at]).any():
            raise FcsValueError(
                f"Line {line}, with {cell[:40]!r}, looks like a total or a note. Give --rows "
                f"{len(grid) - 1} to leave it out, or --rows {len(grid)} if it is data."
            )
