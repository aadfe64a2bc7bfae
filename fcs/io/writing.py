"""Writing the long form in every format: the original as imputation 0, then each imputation.

`export` serves `Mids.export`. `write_long` serves the command line, and also keeps the spelling and
the labels of the file that was read.
"""

import datetime
import decimal
import functools
import importlib.util
import io
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fcs.data.arguments import FilePath
from fcs.data.column import LevelColumn, TimeColumn, time_series
from fcs.data.columns import read_column, read_levels
from fcs.data.frames import array_of, frame_of
from fcs.engine.completing import Completer
from fcs.engine.record import Record
from fcs.errors import FcsValueError, listed, suggestion, warn
from fcs.expressions.values import collation
from fcs.io import labelled, rds
from fcs.io.atomic import as_path, replacing
from fcs.io.cells import FileColumn
from fcs.io.options import ReadOptions, format_of

CONVENTIONS = {"r": (".imp", ".id"), "stata": ("_mj", "_mi"), "spss": ("Imputation_", "Id_")}
"""The columns that number the imputations and name the rows."""
STANDARD_OUTPUT = Path("-")
# Parquet itself keeps the levels only of categories that are text.
PARQUET_LEVELS = b"fcs.levels"
_USUAL_CONVENTIONS = {".rds": "r", ".dta": "stata", ".sav": "spss", ".parquet": "r", ".csv": "r"}
_NEEDS = {".dta": "pyreadstat", ".sav": "pyreadstat", ".parquet": "pyarrow"}
_SUFFIXES = (".csv", ".txt", ".tsv", ".tab", ".xlsx", ".parquet", ".sav", ".dta", ".rds")
_KEYS = CONVENTIONS["r"]
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH, _SHEET_DIGITS = 1_048_576, 16_384, 32_767, 15
_BLOCK_CELLS = 1 << 15


class _LongForm:
    """A run's `count` tables behind two key columns, each made when it is asked for.

    `converters`, one for each column, give the array to write for a completed column.
    """

    def __init__(
        self,
        record: Record,
        keys: tuple[str, str] = _KEYS,
        converters: Sequence[Callable[[pd.Series], Any]] = (),
    ) -> None:
        self.names = pd.Index([*keys, *map(str, record.data.columns)])
        if self.names.has_duplicates:
            raise FcsValueError(
                f"The file would have two columns {listed(self.names[self.names.duplicated()])}. "
                "Rename yours before imputing."
            )
        self.count, self.n_rows = record.m + 1, len(record.data)
        self._record, self._ids = record, _ids(record.data.index)
        self.has_times = any(one.kind in "mM" for one in (self._ids.dtype, *record.data.dtypes))
        self._completer = Completer(record.data, record.imputed, record.m)
        self._converters = converters or [array_of] * record.data.shape[1]

    def arrays(self, number: int) -> list[Any]:
        pairs = zip(self._converters, self._completer.stack([number]).items(), strict=True)
        keys = np.full(self.n_rows, number), self._ids
        return [*keys, *(convert(series) for convert, (_, series) in pairs)]

    def table(self, number: int) -> pd.DataFrame:
        return frame_of(self.arrays(number), pd.RangeIndex(self.n_rows), self.names)

    def varying_cells(self) -> np.ndarray:
        """The mask of a table's cells that may differ in another table."""
        mask = np.zeros((self.n_rows, len(self.names)), bool)
        mask[:, 0] = True
        for at, label in enumerate(self._record.data.columns, 2):
            if label in self._record.imputed:
                mask[self._record.imputed[label].rows, at] = True
        return mask


def _ids(index: pd.Index) -> Any:
    if index.dtype.kind not in "iuM":
        index = index.to_flat_index().astype(object).map(str)
    if index.has_duplicates or index.hasnans:
        warn("The index does not tell the rows apart, so the file numbers them from 1 instead.")
        return np.arange(1, len(index) + 1)
    return array_of(index.to_series())


def export(
    record: Record, path: FilePath, convention: str | None, columns: Sequence[FileColumn] = ()
) -> None:
    """See `Mids.export`. `columns` are those of the file that the data was read from, if any."""
    suffix = check_suffix(as_path(path), list(_USUAL_CONVENTIONS))
    usual = _USUAL_CONVENTIONS[suffix]
    convention = usual if convention is None else str(convention).lower()
    if convention not in CONVENTIONS:
        raise FcsValueError(
            f"There is no convention {convention!r}. {suggestion(convention, CONVENTIONS)}"
        )
    if suffix in (".dta", ".sav") and convention != usual:
        raise FcsValueError(f"A {suffix} file has the convention {usual!r}; omit yours.")
    long = _LongForm(record, CONVENTIONS[convention], [column.to_array for column in columns])
    with replacing(path) as draft:
        if suffix == ".csv":
            _write_csv(long, draft)
        elif suffix == ".parquet":
            _write_parquet(long, draft)
        elif suffix == ".rds":
            rds.write(_plain_frame(long, keep_clock_times=False), draft)
        else:
            books = {column.name: column.book for column in columns}
            labelled.write(_plain_frame(long, keep_clock_times=True), draft, suffix, books)


def check_suffix(path: Path, known: list[str]) -> str:
    """Return the suffix of `path`, if it is `known` and its library is installed."""
    suffix = path.suffix.lower()
    if suffix not in known:
        raise FcsValueError(
            f"The name {path.name!r} must end in one of {listed(known)}. For other formats, use "
            "pandas: complete('long', include=True) gives a frame, and as_mids takes one."
        )
    if suffix in _NEEDS and importlib.util.find_spec(_NEEDS[suffix]) is None:
        raise FcsValueError(f"{suffix} files need {_NEEDS[suffix]}: pip install 'fcs-mice[files]'.")
    return suffix


def write_long(
    record: Record, columns: Sequence[FileColumn], path: Path, options: ReadOptions
) -> None:
    """Write the imputations of the file that was read into `columns`, as ``-o`` does."""
    format = format_of(path)
    if format == "excel":
        with replacing(path) as draft:
            _write_workbook(record, columns, draft)
    elif format in ("csv", "tsv") or path == STANDARD_OUTPUT:
        long = _LongForm(record, converters=[column.spell for column in columns])
        encoding = (options.format in ("csv", "tsv") and options.encoding) or "utf-8"
        spare = io.StringIO(newline="")  # The columns hold a table's text in memory anyway.
        if path == STANDARD_OUTPUT:
            sys.stdout.reconfigure(encoding=encoding, newline="")  # type: ignore[union-attr]
            _write_text(long, sys.stdout, options.separator, spare)
            return
        separator = "\t" if format == "tsv" else options.sep or ","
        with replacing(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
            _write_text(long, file, separator, spare)
    else:
        export(record, path, None, columns)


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


def _write_csv(long: _LongForm, path: Path) -> None:
    """Hold no table of text in memory: the blocks are small, and the template is on disk."""
    with (
        path.open("w", encoding="utf-8", newline="") as file,
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as spare,
    ):
        _write_text(long, file, ",", spare)


def _write_text(long: _LongForm, file: IO[str], separator: str, spare: IO[str]) -> None:
    """Write delimited text, in small blocks of rows.

    Spelling cells is most of the work. So those that all tables share are spelled once, into a
    template with %s for every other cell. It waits in `spare`, being larger than a table.
    """
    varying, finest = long.varying_cells(), _finest_times(long)
    step = max(_BLOCK_CELLS // len(long.names), 256)

    def blocks(number: int, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of text, which hold the `wanted` cells and %s elsewhere, and their masks."""
        arrays = long.arrays(number)
        for start in range(0, long.n_rows, step):
            mask = wanted[start : start + step]
            text = np.empty(mask.shape, object)
            text.fill("%s")
            for at in np.flatnonzero(mask.any(axis=0)).tolist():
                rows = np.flatnonzero(mask[:, at])
                text[rows, at] = _spell(arrays[at].take(start + rows), finest.get(at), separator)
            yield text, mask

    file.write(separator.join(_quote(list(long.names), separator)) + "\n")
    sizes, join = [], separator.replace("%", "%%").join
    for text, mask in blocks(0, ~varying):
        if "%" in "".join(shared := text[mask].tolist()):
            text[mask] = [cell.replace("%", "%%") for cell in shared]
        sizes.append(spare.write("\n".join(map(join, text.tolist())) + "\n"))
    for number in range(long.count):
        spare.seek(0)
        for size, (text, mask) in zip(sizes, blocks(number, varying), strict=True):
            file.write(spare.read(size) % tuple(text[mask].tolist()))


def _finest_times(long: _LongForm) -> dict[int, list[Any]]:
    """By position, some of a column's times that need the most digits.

    pandas spells times as briefly as their neighbours allow, and R reads a column whose spellings
    differ as bare dates. So these are every block's neighbours.
    """
    dtypes = enumerate([array.dtype for array in long.arrays(0)] if long.has_times else [])
    finest: dict[int, list[Any]] = {
        at: [] for at, one in dtypes if isinstance(one, np.dtype) and one.kind in "mM"
    }
    for number in range(long.count if finest else 0):
        arrays = long.arrays(number)
        for at, found in finest.items():
            times = arrays[at].dropna().to_numpy()
            for unit in ("D", "s", "ms", "us"):
                found.extend(times[times != times.astype(f"{times.dtype.kind}8[{unit}]")][:1])
    return finest


def _spell(array: Any, finest: list[Any] | None, separator: str) -> np.ndarray:
    """Return cells as quoted text, in which each number has the fewest digits that keep it."""
    observed = ~np.asarray(pd.isna(array))
    values = array[observed]
    if isinstance(values, pd.Categorical):
        values = values.categories.array.take(values.codes)
    if finest is not None:
        times = np.append(values, np.array(finest, values.dtype))
        values = pd.Series(times).astype(str)[: len(values)]
    elif values.dtype.kind == "f" and np.asarray(values).dtype != float:
        values = np.asarray(values).astype(str)
    cells = np.full(len(array), "", object)
    cells[observed] = _quote(list(map(str, np.asarray(values, object).tolist())), separator)
    return cells


def _quote(cells: Sequence[str], separator: str) -> Sequence[str]:
    """Quote as RFC 4180 does. The csv module is far slower, and leaves a lone CR bare."""

    def needs_quotes(text: str) -> bool:
        return separator in text or '"' in text or "\n" in text or "\r" in text

    if not needs_quotes("".join(cells)):
        return cells
    return ['"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells]


def _write_parquet(long: _LongForm, path: Path) -> None:
    """The types come from two tables, since a column of the original may be all missing."""
    import pyarrow as pa
    from pyarrow import parquet

    levels = {
        name: [dtype.categories.tolist(), bool(dtype.ordered)]
        for name, dtype in _for_parquet(long.table(1)).dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype)
    }

    def convert(number: int, schema: pa.Schema | None = None) -> pa.Table:
        return pa.Table.from_pandas(_for_parquet(long.table(number)), schema, preserve_index=False)

    try:
        schemas = [convert(number).schema for number in (1, 0)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        schema = schema.with_metadata({**schema.metadata, PARQUET_LEVELS: json.dumps(levels)})
        with parquet.ParquetWriter(path, schema) as writer:
            for number in range(long.count):
                writer.write_table(convert(number, schema))
    except pa.ArrowException as error:
        raise FcsValueError(f"The data does not fit a Parquet file: {error}") from None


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


def _write_workbook(record: Record, columns: Sequence[FileColumn], path: Path) -> None:
    import openpyxl

    long = _LongForm(record, converters=[functools.partial(_sheet_values, one) for one in columns])
    _check_sheet_text("the header", long.names)
    for column in columns:
        _check_sheet_text(f"column {column.name!r}", column.spell(column.values))
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("imputations")

    def literal(value: Any) -> Any:
        is_cut = isinstance(value, float) and float(f"{value:.16g}") != value  # As openpyxl would.
        if not (is_cut or isinstance(value, str)):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, str(value))
        cell.data_type = "n" if is_cut else "s"  # Else =A1 would be a formula, and #N/A an error.
        return cell

    sheet.append(list(map(literal, long.names)))
    for number in range(long.count):
        for row in zip(*(array.tolist() for array in long.arrays(number)), strict=True):
            sheet.append(list(map(literal, row)))
    workbook.save(path)


def _check_sheet_text(where: str, cells: Any) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    for cell in cells:
        if len(cell) > _CELL_LENGTH or ILLEGAL_CHARACTERS_RE.search(cell):
            raise FcsValueError(
                f"A worksheet cannot hold {cell[:40]!r} of {where}, which is too long or has "
                "control characters. Write .csv or .parquet."
            )


def _sheet_values(column: FileColumn, completed: pd.Series) -> np.ndarray:
    """What a worksheet has no type for, or would round, goes in as text."""

    def fit(value: Any, text: str) -> Any:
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

    values = map(fit, column.to_array(completed).tolist(), column.spell(completed))
    return np.fromiter(values, object, len(completed))


def _plain_frame(long: _LongForm, keep_clock_times: bool) -> pd.DataFrame:
    """Return the whole long form, in the few types that R, Stata and SPSS have."""
    frame = pd.concat(map(long.table, range(long.count)), ignore_index=True)
    for name, series in frame.items():
        if not (keep_clock_times and _holds_clock_times(series)):
            frame[name] = _plain(series, long.n_rows, may_be_category=name != long.names[1])
    return frame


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
