"""One data frame in R's RDS format, as "R Internals" describes under Serialization Formats.

Only plain vectors are read, so nothing in a file is ever evaluated.
"""

import datetime
import gzip
import os
import struct
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.data.column import durations, in_units
from fcs.errors import FcsValueError
from fcs.expressions.syntax import number_text

_SYMBOL, _PAIRS, _TEXT, _LOGICAL, _INTEGER, _REAL, _STRINGS, _LIST = 1, 2, 9, 10, 13, 14, 16, 19
_COMPACT, _NULL, _REFERENCE = 238, 254, 255
_IS_OBJECT, _HAS_ATTRIBUTES, _HAS_TAG = 1 << 8, 1 << 9, 1 << 10
_LATIN1, _UTF8 = 1 << 14, 1 << 15
_NA = -(2**31)
_NA_REAL = np.frombuffer(bytes.fromhex("7ff00000000007a2"), ">f8")[0]
_EPOCH = datetime.date(1970, 1, 1)
_SECONDS = {"secs": 1, "mins": 60, "hours": 3600, "days": 86400, "weeks": 604800}


class _RVector(NamedTuple):
    kind: int
    values: Any
    attributes: dict[str, Any]


def write(frame: pd.DataFrame, path: Path) -> None:
    """Write categories, truth values, numbers, times and text; labels must be text."""
    attributes = {
        "names": _strings(*frame.columns),
        "class": _strings("data.frame"),
        "row.names": _RVector(_INTEGER, [_NA, -len(frame)], {}),
    }
    columns = [_as_vector(series) for _, series in frame.items()]
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(b"X\n" + struct.pack(">3i", 2, 0x40000, 0x20300))
        _write(file, _RVector(_LIST, columns, attributes))


def _strings(*values: str) -> _RVector:
    return _RVector(_STRINGS, values, {})


def _as_vector(series: pd.Series) -> _RVector:
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        classes = _strings(*["ordered"] * bool(dtype.ordered), "factor")
        attributes = {"levels": _strings(*map(str, dtype.categories)), "class": classes}
        codes = series.array.codes.astype(np.int32)
        return _RVector(_INTEGER, np.where(codes < 0, _NA, codes + 1), attributes)
    if dtype.kind == "b" or (dtype.kind in "iu" and series.dropna().between(_NA + 1, ~_NA).all()):
        whole = series.astype("Int32").to_numpy(np.int32, na_value=_NA)
        return _RVector(_LOGICAL if dtype.kind == "b" else _INTEGER, whole, {})
    attributes = {}
    if dtype.kind == "M":
        zone = series.dt.tz
        name = getattr(zone, "key", getattr(zone, "zone", None)) or "UTC"
        attributes = {"class": _strings("POSIXct", "POSIXt"), "tzone": _strings(name)}
        series = pd.Series(in_units(series, "s"))
    elif dtype.kind == "m":
        attributes = {"class": _strings("difftime"), "units": _strings("secs")}
        series = pd.Series(in_units(series, "s"))
    elif pd.api.types.infer_dtype(series) == "date":
        attributes = {"class": _strings("Date")}
        series = series.map(lambda day: (day - _EPOCH).days, na_action="ignore")
    elif dtype.kind not in "iuf":
        return _RVector(_STRINGS, series.to_numpy(object, na_value=None), {})
    numbers = series.to_numpy(float, na_value=np.nan)
    return _RVector(_REAL, np.where(np.isnan(numbers), _NA_REAL, numbers), attributes)


def _text(value: str | None) -> bytes:
    if value is None:
        return struct.pack(">2i", _TEXT, -1)
    encoded = value.encode()
    return struct.pack(">2i", _TEXT | _UTF8, len(encoded)) + encoded


def _write(file: Any, vector: _RVector) -> None:
    kind, values, attributes = vector
    flags = kind | _HAS_ATTRIBUTES * bool(attributes) | _IS_OBJECT * ("class" in attributes)
    file.write(struct.pack(">2i", flags, len(values)))
    if kind == _LIST:
        for item in values:
            _write(file, item)
    elif kind == _STRINGS:
        file.write(b"".join(map(_text, values)))
    else:
        file.write(np.asarray(values, ">f8" if kind == _REAL else ">i4").tobytes())
    for name, value in attributes.items():
        file.write(struct.pack(">2i", _PAIRS | _HAS_TAG, _SYMBOL) + _text(name))
        _write(file, value)
    if attributes:
        file.write(struct.pack(">i", _NULL))


def read(path: Path) -> pd.DataFrame:
    """Read what ``saveRDS(frame, path)`` writes by default."""
    try:
        with gzip.open(path) as file:
            file.seek(0, os.SEEK_END)  # Only reaching the end checks the CRC.
            file.rewind()
            frame = _RdsReader(file).item()
        if "data.frame" not in frame.attributes["class"].values:
            raise ValueError("it is another kind of object")
        names = frame.attributes["names"].values
        return pd.concat(map(_as_series, frame.values), axis=1).set_axis(names, axis=1)
    except (
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        OverflowError,
    ) as error:
        raise FcsValueError(
            f"{str(path)!r} holds no plain data frame ({error}). In R, use "
            'saveRDS(complete(imp, "long", include = TRUE), file), with the default compression.'
        ) from None


class _RdsReader:
    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file = file
        self._symbols: list[str] = []
        if self._bytes(2) != b"X\n":
            raise ValueError("it is not in R's binary format")
        if self._numbers(3)[0] == 3:
            self._bytes(self._integer())  # The writer's encoding.

    def _bytes(self, count: int) -> bytes:
        # In pieces, so that a length which the file only claims takes no memory.
        found = bytearray()
        while len(found) < count and (piece := self._file.read(min(count - len(found), 1 << 24))):
            found += piece
        if len(found) != count:
            raise EOFError("it is cut short")
        return bytes(found)

    def _integer(self) -> int:
        return int.from_bytes(self._bytes(4), signed=True)

    def _numbers(self, count: int, dtype: str = "i4") -> np.ndarray:
        return np.frombuffer(self._bytes(count * int(dtype[1])), ">" + dtype).astype(dtype)

    def item(self) -> Any:
        """The next object. A pair list becomes a list of (tag, value), and a symbol its name."""
        flags = self._integer()
        kind = flags & 255
        if kind == _NULL:
            return []
        if kind == _REFERENCE:
            return self._symbols[(flags >> 8) - 1]
        if kind == _SYMBOL:
            self._symbols.append(self.item())
            return self._symbols[-1]
        if kind == _PAIRS and not flags & _HAS_ATTRIBUTES:
            pair = (self.item() if flags & _HAS_TAG else None, self.item())
            rest = self.item()
            return [pair, *rest] if isinstance(rest, list) else [pair, (None, rest)]
        if kind == _COMPACT:
            return _expand(self.item()[0][1], self.item(), dict(self.item()))
        values = self._values(flags)
        if kind == _TEXT:
            return values
        return _RVector(kind, values, dict(self.item()) if flags & _HAS_ATTRIBUTES else {})

    def _values(self, flags: int) -> Any:
        kind = flags & 255
        if kind not in (_TEXT, _STRINGS, _LIST, _LOGICAL, _INTEGER, _REAL):
            raise ValueError("it holds code or other objects, as a mids does")
        size = self._integer()
        if kind == _TEXT:
            encoding = "latin-1" if flags & _LATIN1 else "utf-8"
            return None if size < 0 else self._bytes(size).decode(encoding)
        if kind in (_STRINGS, _LIST):
            return [self.item() for _ in range(size)]
        return self._numbers(size, "f8" if kind == _REAL else "i4")


def _expand(form: str, state: Any, attributes: dict[str, Any]) -> _RVector:
    """Spell out one of R's compact vectors, such as 1:n."""
    if form in ("compact_intseq", "compact_realseq") and state.values[0] < 2**28:
        size, start, step = state.values
        values = start + step * np.arange(size)
        if form == "compact_realseq":
            return _RVector(_REAL, values, attributes)
        return _RVector(_INTEGER, values.astype("i4"), attributes)
    if form.startswith("wrap_"):
        return state[0][1]._replace(attributes=attributes)
    if form == "deferred_string":
        numbers = _as_series(state[0][1]._replace(attributes={}))
        spelled: Any = number_text if numbers.dtype == float else str
        texts = [None if pd.isna(number) else spelled(number) for number in numbers]
        return _RVector(_STRINGS, texts, attributes)
    raise ValueError(f"it holds a vector of the form {form}; save it with version = 2")


def _as_series(vector: _RVector) -> pd.Series:
    kind, values = vector[:2]
    given: dict[str, Any] = {
        name: getattr(held, "values", ()) for name, held in vector.attributes.items()
    }
    classes = given.get("class", ())
    is_matrix = np.prod(given.get("dim", [1])[1:]) != 1  # scale() returns one of one column.
    if kind == _LIST or is_matrix or "integer64" in classes:
        raise ValueError("a column is a list, a matrix or of 64-bit integers")
    if "factor" in classes:
        levels = ["<NA>" if level is None else level for level in given["levels"]]  # By addNA.
        dtype = pd.CategoricalDtype(levels, "ordered" in classes)
        return pd.Series(pd.Categorical.from_codes(np.maximum(values, 0) - 1, dtype=dtype))
    if kind == _STRINGS:
        return pd.Series(values).mask(pd.Series(values).isin(given.get("na_values", ())), None)
    is_missing = np.isnan(values) if kind == _REAL else values == _NA
    # haven keeps SPSS's missing codes as values, which R then counts as NA.
    low, high = given.get("na_range", (np.nan, np.nan))
    is_missing |= np.isin(values, given.get("na_values", ())) | ((low <= values) & (values <= high))
    numbers = pd.Series(np.where(is_missing, np.nan, values))
    if "Date" in classes:
        return numbers.map(lambda days: _EPOCH + datetime.timedelta(days), na_action="ignore")
    if "POSIXct" in classes:
        moments = pd.Series((numbers * 1e6).round().to_numpy().astype("M8[us]"))
        return moments.dt.tz_localize("UTC").dt.tz_convert(given.get("tzone", [""])[0] or "UTC")
    if "difftime" in classes:
        return pd.Series(durations(numbers.to_numpy() * _SECONDS[given["units"][0]], "s"))
    return numbers.astype({_LOGICAL: "boolean", _INTEGER: "Int64", _REAL: float}[kind])
