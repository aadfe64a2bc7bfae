"""Values to JSON and back. What JSON lacks is written as ``{tag: [arguments]}``.

A tag chooses among the functions listed here, so a file can name nothing else to call or import.
The encoder and decoder come first, then single values, then pandas' arrays, indexes and tables.
"""

import base64
import datetime
import importlib.util
import json
import math
import re
import uuid
from collections.abc import Callable, KeysView, Mapping, ValuesView
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas import arrays

import fcs
from fcs.data.frames import array_of, frame_of, unwrapped
from fcs.engine.plan.rules import Passive, Squeeze, squeeze
from fcs.errors import FcsValueError
from fcs.io.placeholders import Placeholder

_Parts = tuple[Any, ...]
_MASKED = {
    "b": arrays.BooleanArray,
    **dict.fromkeys("iu", arrays.IntegerArray),
    "f": arrays.FloatingArray,
}
_MODELS = ("lm", "glm", "coxph")

PLAIN_DTYPE = re.compile(r"[<|][biufcSU][1-9]\d{0,5}|<[mM]8(\[\d*[a-zA-Z]{1,2}\])?")


class ArrayWriter:
    """Takes arrays in turn, hands their bytes to `write`, and keeps only their `shapes`."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self.shapes: list[dict[str, Any]] = []

    def add(self, array: np.ndarray) -> int:
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        if not PLAIN_DTYPE.fullmatch(array.dtype.str):
            raise TypeError(f"arrays of {array.dtype}")
        self._write(array.reshape(-1).view(np.uint8).data)
        self.shapes.append({"dtype": array.dtype.str, "shape": list(array.shape)})
        return len(self.shapes) - 1


def _refuse(value: Any) -> Any:
    raise TypeError(f"objects of the type {type(value).__name__}")


class Encoder:
    """Describes values, and hands arrays to `writer`; `stand_in` replaces an unknown object."""

    def __init__(self, writer: ArrayWriter, stand_in: Callable[[Any], Any] = _refuse) -> None:
        self._writer, self._stand_in = writer, stand_in

    def __call__(self, value: Any) -> Any:
        kind, value = type(value), unwrapped(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, list | KeysView | ValuesView):
            return [self(item) for item in value]
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            tag = "set" if isinstance(value, set) else "frozenset"
            return {tag: sorted(map(self, value), key=json.dumps)}
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
            return {"array": [self._writer.add(value)]}
        if isinstance(value, np.ndarray):
            return self._objects(value.astype(object, copy=False))
        if parts := _parts(value):
            return {parts[0]: [self(part) for part in parts[1:]]}
        other = self._stand_in(value)
        if isinstance(other, Placeholder):
            return {"absent": [other.number, other.name, self(other.options)]}
        return self(other)

    def _objects(self, array: np.ndarray) -> Any:
        """Describe each distinct object once."""
        places: dict[Any, int] = {}
        distinct: list[Any] = []
        codes = np.empty(array.size, np.int64)
        for at, item in enumerate(array.flat):
            is_plain = item is None or type(item) is str
            node = item if is_plain else self(item)
            key = item if is_plain else (repr(node),)
            if key not in places:
                places[key] = len(distinct)
                distinct.append(node)
            codes[at] = places[key]
        small = codes.astype(np.min_scalar_type(len(distinct))).reshape(array.shape)
        return {"objects": [distinct, self(small)]}


class Decoder:
    """Makes values from their descriptions. An array serves once, so a file cannot multiply it."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = dict(enumerate(arrays))

    @property
    def n_unused(self) -> int:
        """The number of arrays that no description has named."""
        return len(self._arrays)

    def __call__(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, described),) = node.items()
        if tag == "array":
            return self._arrays.pop(*map(self, described))
        if tag not in _BUILDERS:
            raise ValueError(f"it has a value of the unknown kind {tag!r:.40}")
        return _BUILDERS[tag](*map(self, described))


def _parts(value: Any) -> _Parts | None:
    if tag := _TAGS.get(type(value)):
        return tag, *_SCALARS[tag][1](value)
    if isinstance(value, tuple):
        return "tuple", *value
    if isinstance(value, Mapping):
        return "dict", *map(list, value.items())
    if isinstance(value, np.generic):
        plain = value.view(np.int64) if value.dtype.kind in "mM" else value
        is_wide = isinstance(plain.item(), np.generic)
        return "number", np.asarray(value) if is_wide else plain.item(), value.dtype.name
    if isinstance(value, Squeeze):
        return "squeeze", value.lower, value.upper
    if isinstance(value, Passive):
        return "passive", value.function, value.uses
    if type(value).__module__.startswith("fcs.models.") and getattr(value, "name", "") in _MODELS:
        options = {**vars(value.arguments), **value.options()}
        given = {name: option for name, option in options.items() if option is not None}
        return "model", value.name, value.formula, given
    return _pandas_parts(value)


def _number(value: Any, dtype: str) -> Any:
    if isinstance(value, str | bytes):
        return np.str_(value) if isinstance(value, str) else np.bytes_(value)
    if np.dtype(dtype).kind not in "biufcmM":
        raise ValueError(f"it has a number of the type {dtype!r:.40}")
    return np.array(value).astype(dtype)[()]


def _model(name: str, formula: str, options: dict[str, Any]) -> Any:
    if name not in _MODELS:
        raise ValueError(f"it has a model of the unknown kind {name!r:.40}")
    return getattr(fcs, name)(formula, **options)


def _objects(distinct: list[Any], codes: np.ndarray) -> np.ndarray:
    return np.fromiter(distinct, object, len(distinct))[codes.ravel()].reshape(codes.shape)


def _zone_name(zone: datetime.tzinfo | None) -> Any:
    """Describe a time zone by its fixed offset in seconds, or by its name in the IANA database.

    The name is in a list where the zone is not zoneinfo's, which pandas 2 tells apart from pytz's.
    """
    if zone is None or isinstance(zone, ZoneInfo):
        return zone and zone.key
    _, found, name = getattr(zone, "_filename", "").rpartition("zoneinfo/")  # dateutil's zones.
    if name := getattr(zone, "zone", None) or (found and name):
        return [name]
    offset = zone.utcoffset(None)
    if offset is None:
        raise TypeError(f"times in the zone {zone}, which has no name")
    return offset.total_seconds()


def _zone_of(described: Any) -> Any:
    if isinstance(described, list):
        return pd.Timestamp(0, tz=ZoneInfo(*described).key).tz
    if isinstance(described, float):
        return datetime.timezone(datetime.timedelta(seconds=described))
    return described and ZoneInfo(described)


def _timestamp(ticks: int, unit: Any, zone: Any) -> pd.Timestamp:
    moment = pd.Timestamp(np.datetime64(ticks, unit))
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(_zone_of(zone))


def _ticks(value: Any) -> tuple[int, str]:
    return int(value.asm8.view(np.int64)), value.unit


def _clock(value: datetime.datetime | datetime.time) -> tuple[Any, ...]:
    zone = _zone_name(value.tzinfo)
    if isinstance(zone, list):  # pytz's zones cannot simply be attached to a time.
        zone = zone[0]
        value = value.astimezone(ZoneInfo(zone)) if isinstance(value, datetime.datetime) else value
    return value.replace(tzinfo=None).isoformat(), zone, value.fold


def _from_clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(
        tzinfo=_zone_of(zone), fold=fold
    )


def _fraction(numerator: int, denominator: int) -> Fraction:
    return Fraction(numerator, denominator)


# By tag: the type, the arguments that describe a value, and what makes it again from them.
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "float": (float, lambda x: [repr(x)], float),
    "complex": (complex, lambda x: [x.real, x.imag], complex),
    "decimal": (Decimal, lambda x: [str(x)], Decimal),
    "fraction": (Fraction, Fraction.as_integer_ratio, _fraction),
    "bytes": (bytes, lambda x: [base64.b64encode(x).decode()], base64.b64decode),
    "uuid": (uuid.UUID, lambda x: [x.hex], uuid.UUID),
    "range": (range, lambda x: [x.start, x.stop, x.step], range),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, _clock, _from_clock(datetime.time)),
    "datetime": (datetime.datetime, _clock, _from_clock(datetime.datetime)),
    "timedelta": (
        datetime.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        datetime.timedelta,
    ),
    "NA": (type(pd.NA), lambda x: [], lambda: pd.NA),
    "NaT": (type(pd.NaT), lambda x: [], lambda: pd.NaT),
    "Timestamp": (pd.Timestamp, lambda x: [*_ticks(x), _zone_name(x.tz)], _timestamp),
    "Timedelta": (pd.Timedelta, _ticks, lambda n, unit: pd.Timedelta(np.timedelta64(n, unit))),
    "Period": (
        pd.Period,
        lambda x: [x.ordinal, x.freqstr],
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "Interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
}


def _pandas_parts(value: Any) -> _Parts | None:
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


def _array_parts(array: Any) -> _Parts | None:
    dtype = array.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "categories", array.codes, dtype.categories, bool(dtype.ordered)
    if type(array) in _MASKED.values():
        return "nullable", array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna()
    if isinstance(array, arrays.DatetimeArray | arrays.TimedeltaArray):
        ticks = array.asi8.view(f"{dtype.kind}8[{array.unit}]")
        return "times", ticks, _zone_name(getattr(dtype, "tz", None))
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


def _arrow_parts(chunks: Any) -> _Parts:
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


def _strings(texts: np.ndarray, storage: str, uses_na: bool) -> Any:
    storage = storage if importlib.util.find_spec("pyarrow") else "python"
    if uses_na:
        return pd.array(texts, pd.StringDtype(storage))
    try:
        return pd.array(texts, pd.StringDtype(storage, na_value=np.nan))
    except TypeError:  # pandas 2.2 keeps such text as objects.
        return texts


def _times(ticks: np.ndarray, zone: Any) -> Any:
    times = pd.array(ticks)
    return times if zone is None else times.tz_localize("UTC").tz_convert(_zone_of(zone))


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


_TAGS = {kind: tag for tag, (kind, *_) in _SCALARS.items()}

_BUILDERS: dict[str, Callable[..., Any]] = {
    **{tag: build for tag, (*_, build) in _SCALARS.items()},
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "frame": _frame,
    "series": lambda array, index, name: pd.Series(array, index, array.dtype, name),
    "range index": lambda span, name: pd.RangeIndex.from_range(span, name),
    "multi-index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": _index,
    "categories": lambda codes, levels, ordered: pd.Categorical.from_codes(codes, levels, ordered),
    "nullable": lambda values, mask: _MASKED[values.dtype.kind](values, mask),
    "times": _times,
    "periods": lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array,
    "intervals": arrays.IntervalArray.from_arrays,
    "sparse": lambda dense, fill: arrays.SparseArray(
        dense, dtype=pd.SparseDtype(dense.dtype, fill)
    ),
    "strings": _strings,
    "arrow": _arrow,
    "dict": lambda *pairs: dict(pairs),
    "objects": _objects,
    "number": _number,
    "squeeze": squeeze,
    "passive": Passive,
    "model": _model,
    "absent": Placeholder,
}
