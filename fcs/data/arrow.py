"""Columns between Arrow and pandas, with nothing lost either way; Polars goes through Arrow.

pandas has one mark for a missing float, and Arrow two. A null becomes NaN and a NaN becomes -NaN,
so that each stays with its cell however rows are filtered or stacked.
"""

from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import types

from fcs.data.frames import Flavour, array_of, frame_of
from fcs.errors import FcsTypeError, FcsValueError, listed


def read(data: Any, library: str) -> tuple[pd.DataFrame, Flavour]:
    """Return a table of the `library` "polars" or "arrow" as a frame, and its flavour."""
    enums: tuple[str, ...] = ()
    if library == "polars":
        data, enums = _from_polars(nw.from_native(data, eager_only=True))
    arrays = [_read_column(column) for column in data.columns]
    if library == "polars":
        pairs = zip(arrays, data.column_names, strict=True)
        arrays = [_polars_levels(array, name in enums) for array, name in pairs]
    frame = frame_of(arrays, pd.RangeIndex(data.num_rows), pd.Index(data.column_names))
    schema = data.schema.serialize().to_pybytes()
    return frame, Flavour(library, schema, tuple(map(_name, frame.dtypes)), enums)


def _from_polars(frame: Any) -> tuple[pa.Table, tuple[str, ...]]:
    schema = frame.schema
    beyond = (nw.Object, nw.Int128, nw.UInt128)
    if refused := [name for name, dtype in schema.items() if dtype in beyond]:
        raise FcsTypeError(
            f"The columns {listed(refused)} hold objects or 128-bit integers. Cast or drop them."
        )
    return frame.to_arrow(), tuple(name for name, dtype in schema.items() if dtype == nw.Enum)


def _polars_levels(array: Any, is_enum: bool) -> Any:
    """An Enum need not be ordinal, and a Categorical's codes depend on what else is in memory."""
    if not isinstance(array, pd.Categorical):
        return array
    array = array.as_unordered()
    if is_enum:
        return array
    array = array.remove_unused_categories()
    return array.reorder_categories(array.categories.sort_values())


def _is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def _read_column(column: pa.ChunkedArray) -> Any:
    kind = column.type
    if types.is_floating(kind):
        values = np.array(column.to_numpy())
        values[np.isnan(values)] = -np.nan
        values[column.is_null().to_numpy()] = np.nan
        return values
    if types.is_integer(kind) or types.is_boolean(kind):
        if not column.null_count:
            return np.array(column.to_numpy())
        values, missing = column.fill_null(pa.scalar(0).cast(kind)), column.is_null()
        build = pd.arrays.BooleanArray if types.is_boolean(kind) else pd.arrays.IntegerArray
        return build(np.array(values.to_numpy()), np.array(missing.to_numpy()))
    if _is_text(kind):
        column = column.cast(pa.large_string())
    elif not (types.is_dictionary(kind) or types.is_timestamp(kind) or types.is_duration(kind)):
        return pd.arrays.ArrowExtensionArray(column)
    elif types.is_dictionary(kind):
        column = column.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    return array_of(column.to_pandas()).copy()


def _name(dtype: Any) -> str:
    """Spell a dtype the same with or without missing values, and in any version of pandas."""
    return "object" if isinstance(dtype, pd.StringDtype) else str(dtype).lower().removesuffix("ean")


def _array_from(series: pd.Series) -> Any:
    """Return a column as an Arrow array, with null where missing, but for Arrow's own NaNs."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f":
        values = series.to_numpy()
        return pa.array(values, mask=np.isnan(values) & ~np.signbit(values))
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise FcsValueError(
            f"Column {series.name!r} has no Arrow type ({error}). Give it one type."
        ) from None


def table_of(frame: pd.DataFrame, sources: list[Hashable], flavour: Flavour) -> pa.Table:
    """Return `frame` with the fields of its `sources`, unless they were given another type."""
    schema = pa.ipc.read_schema(pa.py_buffer(flavour.schema))
    known = {(f.name, dtype): f for f, dtype in zip(schema, flavour.dtypes, strict=True)}
    arrays, fields = [], []
    for (label, series), source in zip(frame.items(), sources, strict=True):
        array, field = _array_from(series), known.get((source, _name(series.dtype)))
        if field is None or not _fits(array.type, field.type):
            field = pa.field("", array.type)
        elif flavour.kind == "polars" and source in flavour.enums:
            field = pa.field("", array.type)  # Its metadata lists levels, which rbind may add to.
        arrays.append(array if array.type == field.type else array.cast(field.type))
        fields.append(field.with_name(str(label)).with_nullable(field.nullable or array.null_count))
    is_same = [field.name for field in fields] == schema.names
    return pa.Table.from_arrays(
        arrays, schema=pa.schema(fields, schema.metadata if is_same else {})
    )


def _fits(kind: pa.DataType, declared: pa.DataType) -> bool:
    """Whether objects or categories are still of the sort that was declared."""
    if types.is_dictionary(kind) and types.is_dictionary(declared):
        kind, declared = kind.value_type, declared.value_type
    return kind == declared or types.is_null(kind) or (_is_text(kind) and _is_text(declared))


def polars_of(frame: pd.DataFrame, sources: list[Hashable], flavour: Flavour) -> Any:
    """Like `table_of`, as a Polars frame."""
    table = nw.from_arrow(table_of(frame, sources, flavour), backend="polars")
    enums = [
        table[str(label)].cast(nw.String).cast(nw.Enum(list(series.dtype.categories)))
        for (label, series), source in zip(frame.items(), sources, strict=True)
        if source in flavour.enums and isinstance(series.dtype, pd.CategoricalDtype)
    ]
    return (table.with_columns(enums) if enums else table).to_native()
