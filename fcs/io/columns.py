"""pandas' arrays, indexes and tables, as a tag and simpler arguments."""

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas import arrays

from fcs.data.frames import array_of, frame_of, unwrapped
from fcs.errors import FcsValueError
from fcs.io.scalars import zone_name, zone_of

Parts = tuple[Any, ...]
_MASKED = {
    "b": arrays.BooleanArray,
    **dict.fromkeys("iu", arrays.IntegerArray),
    "f": arrays.FloatingArray,
}


def parts_of(value: Any) -> Parts | None:
    """Return the tag and arguments of one of pandas' objects, or None for anything else."""
    if isinstance(value, pd.DataFrame):
        return "frame", [array_of(one) for _, one in value.items()], value.index, value.columns
    if isinstance(value, pd.Series):
        return "series", array_of(value), value.index, value.name
    if isinstance(value, pd.RangeIndex):
        return "range index", range(value.start, value.stop, value.step), value.name
    if isinstance(value, pd.MultiIndex):
        return "multi-index", list(value.levels), list(value.codes), list(value.names)
    if isinstance(value, pd.Index):
        freq = value.freqstr if value.dtype.kind in "mM" and hasattr(value, "freqstr") else None
        return "index", unwrapped(value.array), value.name, freq
    return _array_parts(value) if isinstance(value, pd.api.extensions.ExtensionArray) else None


def _array_parts(array: Any) -> Parts | None:
    dtype = array.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "categories", array.codes, dtype.categories, bool(dtype.ordered)
    if type(array) in _MASKED.values():
        return "nullable", array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna()
    if isinstance(array, arrays.DatetimeArray | arrays.TimedeltaArray):
        ticks = array.asi8.view(f"{dtype.kind}8[{array.unit}]")
        return "times", ticks, zone_name(getattr(dtype, "tz", None))
    if isinstance(dtype, pd.PeriodDtype):
        return "periods", array.asi8, array.freqstr
    if isinstance(dtype, pd.IntervalDtype):
        return "intervals", array.left, array.right, array.closed
    if isinstance(dtype, pd.SparseDtype):
        return "sparse", np.asarray(array, dtype.subtype), dtype.fill_value
    if isinstance(dtype, pd.StringDtype):
        texts = array.to_numpy(object, na_value=None)
        return "strings", texts, dtype.storage.removesuffix("_numpy"), dtype.na_value is pd.NA
    return _arrow_parts(array.__arrow_array__()) if isinstance(dtype, pd.ArrowDtype) else None


def _arrow_parts(chunks: Any) -> Parts:
    import pyarrow as pa

    array = chunks.combine_chunks()
    kind, types = array.type, pa.types
    schema = pa.schema([("", kind)]).serialize().to_pybytes()
    if types.is_dictionary(kind):
        return "arrow", schema, *map(arrays.ArrowExtensionArray, (array.indices, array.dictionary))
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_temporal(kind)
    if is_number and kind.bit_width <= 64:
        bits = array.view(pa.type_for_alias(f"int{kind.bit_width}")).fill_null(0)
        return "arrow", schema, bits.to_numpy(), array.is_null().to_numpy(zero_copy_only=False)
    return "arrow", schema, np.fromiter(array.to_pylist(), object, len(array)), None


def _arrow(schema: bytes, values: Any, more: Any) -> Any:
    if importlib.util.find_spec("pyarrow") is None:
        raise FcsValueError("This file has Arrow columns: pip install 'fcs-mice[arrow]'.")
    import pyarrow as pa

    kind = pa.ipc.read_schema(pa.py_buffer(schema))[0].type
    if pa.types.is_dictionary(kind):
        parts = (part.__arrow_array__().combine_chunks() for part in (values, more))
        array = pa.DictionaryArray.from_arrays(*parts, ordered=kind.ordered)
    elif more is None:
        array = pa.array(values.tolist(), kind)
    else:
        array = pa.array(values, mask=more).view(kind)
    return arrays.ArrowExtensionArray(array)


def _strings(texts: np.ndarray, storage: str, gaps_are_na: bool) -> Any:
    storage = storage if importlib.util.find_spec("pyarrow") else "python"
    if gaps_are_na:
        return pd.array(texts, pd.StringDtype(storage))
    try:
        return pd.array(texts, pd.StringDtype(storage, na_value=np.nan))
    except TypeError:  # pandas 2.2 keeps such text as objects.
        return texts


def _times(ticks: np.ndarray, zone: Any) -> Any:
    times = pd.array(ticks)
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone_of(zone))


def _index(array: Any, name: Any, freq: str | None) -> pd.Index:
    index = pd.Index(array, array.dtype, name=name, tupleize_cols=False)
    if freq:
        with suppress(ValueError):  # A name does not give a calendar's holidays.
            return type(index)(index, freq=freq)
    return index


def _frame(columns: list[Any], index: pd.Index, labels: pd.Index) -> pd.DataFrame:
    if len(labels) != len(columns) or any(one.shape != index.shape for one in columns):
        raise ValueError("a table does not have the size that it claims")
    return frame_of(columns, index, labels)


BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": lambda array, index, name: pd.Series(array, index, array.dtype, name),
    "range index": lambda span, name: pd.RangeIndex.from_range(span, name),
    "multi-index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": _index,
    "categories": lambda codes, levels, ordered: pd.Categorical.from_codes(codes, levels, ordered),
    "nullable": lambda values, gaps: _MASKED[values.dtype.kind](values, gaps),
    "times": _times,
    "periods": lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array,
    "intervals": arrays.IntervalArray.from_arrays,
    "sparse": lambda dense, fill: arrays.SparseArray(
        dense, dtype=pd.SparseDtype(dense.dtype, fill)
    ),
    "strings": _strings,
    "arrow": _arrow,
}
