"""One column as numbers, and the way back to its dtype."""

import datetime
import functools
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd

from fcs.data.frames import has_signalling_nan, with_quiet_nans
from fcs.errors import FcsValueError, listed

Kind = Literal["numeric", "binary", "unordered", "ordered"]
KINDS: tuple[Kind, ...] = ("numeric", "binary", "unordered", "ordered")
CATEGORICAL = KINDS[1:]
_EPOCH = pd.Timestamp(0).as_unit("s")
_SPAN_VALUES, _LEAST_SPAN = 1 << 17, 2048


def _rounding_within(limits: np.ndarray) -> np.ndarray:
    return np.array([np.ceil(limits[0]) - 0.4999, np.floor(limits[1]) + 0.4999])


@dataclass(frozen=True, eq=False)
class Column:
    """A floating-point column, and the base of the other types.

    `values` holds float64 numbers, counted from `origin`, and NaN where missing. `unusable` says
    why the column can neither predict nor be imputed, or is empty.
    """

    label: Hashable
    series: pd.Series
    values: np.ndarray
    unusable: str = ""
    origin: int = field(default=0, kw_only=True)

    @property
    def kind(self) -> Kind:
        return "numeric"

    @property
    def n_levels(self) -> int:
        """The number of categories; 0 for numbers."""
        return 0

    @property
    def width(self) -> int:
        """The number of design columns that it gives as a predictor."""
        return max(self.n_levels - 1, 1) if self.usable else 0

    @property
    def usable(self) -> bool:
        return not self.unusable

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """The mask of missing cells."""
        return np.isnan(self.values)

    @functools.cached_property
    def n_missing(self) -> int:
        return int(np.count_nonzero(self.missing))

    @functools.cached_property
    def extent(self) -> tuple[float, float]:
        """The least and the greatest value; NaN if there is none."""
        return np.fmin.reduce(self.values), np.fmax.reduce(self.values)

    @functools.cached_property
    def signals(self) -> bool:
        """Whether a missing value is a signalling NaN."""
        return has_signalling_nan(self.values)

    @property
    def is_constant(self) -> bool:
        """Whether exactly one value is ever observed."""
        return self.n_missing < len(self.values) and bool(self.extent[0] == self.extent[1])

    @functools.cached_property
    def _storage(self) -> np.dtype:
        dtype = self.series.dtype
        storage = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
        return storage if isinstance(storage, np.dtype) else np.dtype(object)

    def conform(self, numbers: np.ndarray, *, exactly: bool = False) -> np.ndarray:
        """Round `numbers` to what the dtype can hold; `exactly` refuses to lose a fraction."""
        if self._storage.kind == "f" and self._storage.itemsize < 8:
            with np.errstate(over="ignore"):
                return numbers.astype(self._storage).astype(float)
        return numbers

    def loses_fractions(self, numbers: np.ndarray) -> bool:
        """Whether `conform` would round `numbers` to whole units of the user's."""
        return False

    def before_rounding(self, limits: np.ndarray) -> np.ndarray:
        """Return the (lower, upper) range that `conform` rounds to within `limits`."""
        if self._storage.kind != "f" or self._storage.itemsize >= 8:
            return limits
        with np.errstate(over="ignore"):
            lower, upper = limits.astype(self._storage)
        lower = np.where(lower < limits[0], np.nextafter(lower, np.inf), lower)
        upper = np.where(upper > limits[1], np.nextafter(upper, -np.inf), upper)
        return np.array([lower, upper], dtype=float)

    def decode(self, numbers: np.ndarray) -> Any:
        """Return `numbers`, none of them NaN, as an array of the column's dtype."""
        dtype = self.series.dtype
        if isinstance(dtype, np.dtype):
            return numbers.astype(dtype, copy=False)
        return pd.array(numbers, dtype=dtype)

    def encode(self, given: Any) -> np.ndarray:
        """Return values that are in the user's terms as numbers, NaN where missing."""
        try:
            return with_quiet_nans(self._encode(given))
        except FcsValueError:
            raise
        except (TypeError, ValueError) as error:
            raise FcsValueError(
                f"Column {self.label!r}, of type {self.series.dtype}, cannot hold the values "
                f"given for it ({error})."
            ) from None

    def encode_known(self, given: Iterable[Any]) -> np.ndarray:
        """Like `encode`, but passing over values that the column cannot hold."""
        numbers = []
        for value in given:
            with suppress(FcsValueError):
                numbers.append(Column.conform(self, self.encode([value]))[0])
        return np.array(numbers)

    def _encode(self, given: Any) -> np.ndarray:
        if isinstance(given, np.ndarray) and given.dtype.kind in "fiub":
            return given.astype(float)
        series = pd.Series(given)
        if series.dtype.kind in "mM" and series.notna().any():
            raise TypeError("they are times; make numbers of them, for example with .dt.days")
        return series.to_numpy(dtype=float, na_value=np.nan)

    def natural(self, numbers: np.ndarray) -> Any:
        """Return `numbers` as an expression should see them."""
        return numbers


@dataclass(frozen=True, eq=False)
class DecimalColumn(Column):
    """Decimal numbers with a fixed number of `places`."""

    places: int = 0

    def conform(self, numbers: np.ndarray, *, exactly: bool = False) -> np.ndarray:
        return numbers.round(self.places)

    def before_rounding(self, limits: np.ndarray) -> np.ndarray:
        unit = 10.0**self.places
        return _rounding_within((limits * unit).round(6)) / unit

    def decode(self, numbers: np.ndarray) -> Any:
        decimals = [round(Decimal(str(number)), self.places) for number in numbers.tolist()]
        return pd.array(decimals, dtype=self.series.dtype)


@dataclass(frozen=True, eq=False)
class WholeColumn(Column):
    """Integers. An `origin` other than 0 is taken off first, where a float could blur them."""

    def conform(self, numbers: np.ndarray, *, exactly: bool = False) -> np.ndarray:
        rounded = np.rint(numbers)
        if exactly and self.loses_fractions(numbers):
            raise FcsValueError(
                f"Column {self.label!r} got fractions, which its type {self.series.dtype} cannot "
                "hold. Convert it to float."
            )
        low, high = (float(limit - self.origin) for limit in self._limits)
        if rounded.size and (rounded.min() < low or rounded.max() > high):
            raise FcsValueError(
                f"Column {self.label!r} got values that its type {self.series.dtype} cannot "
                "hold. Convert it to float, give it bounds, or impute it with 'pmm'."
            )
        return rounded

    @property
    def _limits(self) -> tuple[int, int]:
        limits = np.iinfo(self._storage if self._storage.kind in "iu" else np.int64)
        return limits.min, limits.max

    def loses_fractions(self, numbers: np.ndarray) -> bool:
        return not np.allclose(np.rint(numbers), numbers, rtol=1e-12, atol=1e-9)

    def before_rounding(self, limits: np.ndarray) -> np.ndarray:
        return _rounding_within(limits)

    @functools.cached_property
    def _observed(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(~self.missing)
        numbers, first = np.unique(self.values[rows], return_index=True)
        return numbers, rows[first]

    def decode(self, numbers: np.ndarray) -> Any:
        if not self.origin:
            return self._from_ticks(numbers)
        known, rows = self._observed
        # A float may blur a large integer, so a donor's value is copied from the donor.
        nearest = np.searchsorted(known, numbers).clip(max=len(known) - 1)
        array = self.series.array.take(rows[nearest])
        fresh = known[nearest] != numbers
        if fresh.any():
            array[fresh] = self._from_ticks(numbers[fresh])
        return array

    def _from_ticks(self, numbers: np.ndarray) -> Any:
        if self.origin:
            return pd.array([int(x) + self.origin for x in numbers], dtype=self.series.dtype)
        return pd.array(numbers.astype(np.int64), dtype=self.series.dtype)

    def _encode(self, given: Any) -> np.ndarray:
        if not self.origin:
            return super()._encode(given)
        return np.array([np.nan if pd.isna(x) else float(int(x) - self.origin) for x in given])

    def natural(self, numbers: np.ndarray) -> Any:
        return numbers + float(self.origin) if self.origin else numbers


@dataclass(frozen=True, eq=False)
class TimeColumn(WholeColumn):
    """Moments or durations, counted in ticks of `clock` (a pandas dtype) from `origin`."""

    clock: Any = None

    def loses_fractions(self, numbers: np.ndarray) -> bool:
        return False

    def _from_ticks(self, numbers: np.ndarray) -> Any:
        return self._times(numbers).astype(self.series.dtype)

    def _times(self, numbers: np.ndarray) -> Any:
        ticks = numbers.astype(np.int64) + self.origin
        if isinstance(self.clock, pd.PeriodDtype):
            return pd.PeriodIndex.from_ordinals(ticks, freq=self.clock.freq).array
        if isinstance(self.clock, pd.DatetimeTZDtype):
            utc = pd.DatetimeIndex(ticks.view(f"M8[{self.clock.unit}]"), tz="UTC")
            return utc.tz_convert(self.clock.tz).array
        return pd.array(ticks.view(self.clock))

    def from_days(self, days: np.ndarray) -> Any:
        """Return the times, to a millisecond, that an expression gives as days since 1970."""
        spans = durations(np.rint(days * 864e5), "ms")
        if self._is_duration:
            return spans
        return spans + _EPOCH.tz_localize("UTC" if getattr(self.clock, "tz", None) else None)

    @property
    def _is_duration(self) -> bool:
        return getattr(self.clock, "kind", "") == "m"

    def _as_times(self, given: Any, dtype: Any) -> pd.Series:
        """pandas would read a number as ticks, which nobody means; a duration 0 needs no unit."""
        series = pd.Series(given)
        if series.dtype.kind in "fiub" and (series.dropna().ne(0) | (not self._is_duration)).any():
            raise TypeError("they are numbers without a unit; use pd.Timestamp or pd.Timedelta")
        return (time_series(series) if series.dtype == object else series).astype(dtype)

    def _encode(self, given: Any) -> np.ndarray:
        times = self._as_times(given, self.clock)
        return np.where(times.isna(), np.nan, times.array.asi8 - self.origin)

    def natural(self, numbers: np.ndarray) -> Any:
        missing = np.isnan(numbers)
        times = self._times(np.where(missing, 0.0, numbers)).copy()  # An Index's is read-only.
        times[missing] = pd.NaT
        return times


@dataclass(frozen=True, eq=False)
class DateColumn(TimeColumn):
    """Dates without a time of day, counted in days."""

    @property
    def _limits(self) -> tuple[int, int]:
        epoch = _EPOCH.date()
        return (datetime.date.min - epoch).days, (datetime.date.max - epoch).days

    def _from_ticks(self, numbers: np.ndarray) -> Any:
        return pd.array(self._times(numbers).date, dtype=self.series.dtype)

    def _times(self, numbers: np.ndarray) -> Any:
        return pd.array((numbers.astype(np.int64) + self.origin).view("M8[D]").astype("M8[s]"))

    def _encode(self, given: Any) -> np.ndarray:
        days = self._as_times(given, "M8[s]").to_numpy().astype("M8[D]")
        return np.where(np.isnat(days), np.nan, days.view(np.int64) - self.origin)


@dataclass(frozen=True, eq=False)
class LevelColumn(Column):
    """Categories, held as codes into `levels`, an array of the column's own dtype."""

    levels: Any = None
    ordered: bool = False

    @property
    def kind(self) -> Kind:
        dtype = self.series.dtype
        declared = len(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else 0
        if max(self.n_levels, declared) <= 2:
            return "binary"
        return "ordered" if self.ordered else "unordered"

    @property
    def n_levels(self) -> int:
        return len(self.levels)

    @functools.cached_property
    def _index(self) -> pd.Index:
        return pd.Index(np.asarray(self.levels, dtype=object), dtype=object, tupleize_cols=False)

    @functools.cached_property
    def _categories(self) -> Any:
        if isinstance(self.series.dtype, pd.CategoricalDtype):
            return self.levels
        if pd.api.types.infer_dtype(self._index) == "string":
            return pd.Categorical(self._index, categories=self._index)
        return np.asarray(self._index.tolist())

    def conform(self, numbers: np.ndarray, *, exactly: bool = False) -> np.ndarray:
        legal = (numbers == np.rint(numbers)) & (numbers >= 0) & (numbers < self.n_levels)
        if not legal.all():
            raise FcsValueError(
                f"Column {self.label!r} needs level codes 0 to {self.n_levels - 1}, "
                f"but got {numbers[~legal][0]}."
            )
        return numbers

    def decode(self, numbers: np.ndarray) -> Any:
        return self.levels.take(numbers.astype(np.intp))

    def codes_of(self, given: Any) -> np.ndarray:
        """Like `encode`, but NaN for a value that is no level."""
        codes, distinct = factorize(pd.Series(given))
        # A dict finds True under 1.0, as R's comparisons do.
        lookup = {level: code for code, level in enumerate(self._index)}
        return np.array([*(lookup.get(value, np.nan) for value in distinct), np.nan])[codes]

    def _encode(self, given: Any) -> np.ndarray:
        codes = self.codes_of(given)
        missing = np.isnan(codes)
        if missing.any() and (unknown := pd.Series(given)[missing].dropna().tolist()):
            raise FcsValueError(
                f"Column {self.label!r} has no level {unknown[0]!r}; "
                f"its levels are {listed(self._index)}."
            )
        return codes

    def natural(self, numbers: np.ndarray) -> Any:
        missing = np.isnan(numbers)
        if not missing.any():
            return self._categories.take(numbers.astype(np.intp))
        codes = np.where(missing, -1, numbers).astype(np.intp)
        if isinstance(self._categories, np.ndarray) and self._categories.dtype == bool:
            return np.append(self._categories, np.nan)[codes]
        return pd.api.extensions.take(self._categories, codes, allow_fill=True)


def durations(counts: np.ndarray, unit: Literal["s", "ms"]) -> pd.TimedeltaIndex:
    """Counts that are not finite give NaT. Microseconds reach past pandas' usual 292 years."""
    is_finite = np.isfinite(counts)
    whole, fraction = np.divmod(np.where(is_finite, counts, 0), 1)
    scale = {"s": 10**6, "ms": 10**3}[unit]
    ticks = whole.astype(np.int64) * scale + np.rint(fraction * scale).astype(np.int64)
    return pd.TimedeltaIndex(ticks.view("m8[us]")).where(is_finite)


def time_series(objects: pd.Series) -> pd.Series:
    """Give moments or durations one of pandas' own dtypes, whatever their year or zone."""
    if isinstance(objects.dtype, pd.ArrowDtype):
        objects = objects.array.__arrow_array__().to_pandas().set_axis(objects.index)
    if objects.dtype != object:
        return objects
    values = objects.where(objects.notna(), None).tolist()
    times = pd.Series(values, objects.index)
    known = [value for value in values if value is not None]
    if times.dtype != object or not known:
        return times
    if all(isinstance(value, datetime.timedelta | np.timedelta64) for value in known):
        return pd.Series(np.array(values, "m8[us]"), objects.index)
    if not all(isinstance(value, datetime.date | np.datetime64) for value in known):
        return times
    offsets = [value.utcoffset() if getattr(value, "tzinfo", 0) else None for value in values]
    pairs = zip(values, offsets, strict=True)
    local = [value if offset is None else value.replace(tzinfo=None) for value, offset in pairs]
    shifts = np.array([offset or 0 for offset in offsets], "m8[us]")
    times = pd.Series(np.array(local, "M8[us]") - shifts, objects.index)
    return times if offsets.count(None) == len(offsets) else times.dt.tz_localize("UTC")


def in_units(times: pd.Series, unit: Literal["D", "s", "ms"]) -> np.ndarray:
    """Count durations, or moments from 1970 in UTC, as floats; NaN where missing."""
    times = time_series(times)
    own, wanted = np.timedelta64(1, times.dt.unit), np.timedelta64(1, unit)
    if own > wanted:
        counts = times.array.asi8 * (own / wanted)
    else:
        whole, rest = np.divmod(times.array.asi8, wanted // own)
        counts = whole + rest / (wanted // own)
    return np.where(times.isna(), np.nan, counts)


def factorize(series: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """`pd.factorize`, which on its own compares text only up to a NUL unless a value is missing."""
    if series.dtype != object and not isinstance(series.dtype, pd.StringDtype):
        return pd.factorize(series)
    padded = series.array.take(np.append(np.arange(len(series)), -1), allow_fill=True)
    codes, distinct = pd.factorize(pd.Series(padded, dtype=series.dtype, copy=False))
    return codes[:-1], distinct


def row_spans(n_rows: int, n_columns: int) -> list[slice]:
    """Spans of rows that fit in the cache.

    A frame may lie in memory row by row. Reading it a whole column at a time would then fetch all
    of it for each column.
    """
    step = max(_SPAN_VALUES // max(n_columns, 1), _LEAST_SPAN)
    return [slice(first, first + step) for first in range(0, n_rows, step)]


def scan_columns(columns: Sequence[Column]) -> None:
    """Find `missing` and `extent` in one pass, for the columns that do not lie contiguously."""
    scattered = [column for column in columns if not column.values.flags.c_contiguous]
    if not scattered or len(spans := row_spans(len(scattered[0].values), len(scattered))) < 2:
        return
    masks = [np.empty(len(column.values), bool) for column in scattered]
    extents = np.empty((2, len(scattered), len(spans)))
    for at, span in enumerate(spans):
        block = np.array([column.values[span] for column in scattered])
        if has_signalling_nan(block):
            return
        extents[:, :, at] = np.fmin.reduce(block, axis=1), np.fmax.reduce(block, axis=1)
        for mask, own in zip(masks, np.isnan(block), strict=True):
            mask[span] = own
    for column, mask, lows, highs in zip(scattered, masks, *extents, strict=True):
        extent = np.fmin.reduce(lows), np.fmax.reduce(highs)
        vars(column).update(missing=mask, extent=extent, signals=False)
