"""R's vectors: what an expression computes with, and their making from pandas' columns."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import in_units
from fcs.data.frames import with_quiet_nans
from fcs.errors import FcsTypeError, FcsValueError, listed

_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}


def level_text(level: object) -> str:
    """Print a level as R does. Levels that print alike are the same level."""
    if isinstance(level, bool | np.bool_):
        return "TRUE" if level else "FALSE"
    if isinstance(level, float | np.floating):
        return f"{level + 0.0:.15g}".replace("inf", "Inf")
    return str(level)


def collation(text: str) -> tuple[str, str]:
    """Sort key for dictionary order, which R uses in an English locale: a, B, c."""
    bare = "".join(c for c in unicodedata.normalize("NFD", text) if not unicodedata.combining(c))
    return bare.casefold(), text.swapcase()


@dataclass(frozen=True, eq=False)
class Value:
    """A vector, or a matrix with column `names`; a constant has length 1.

    Of kind "numeric" or "logical", `data` holds floats with NaN for NA. Of kind "text", "factor"
    or "ordered", it holds codes into `levels`, with −1 for NA. `data` may be a view of the
    caller's column, so it is never written to.
    """

    kind: str
    data: np.ndarray
    levels: tuple[Any, ...] = ()
    names: tuple[str, ...] = ()
    # The levels of cut(), whose labels round the breaks.
    intervals: tuple[pd.Interval, ...] = ()

    @property
    def coded(self) -> bool:
        """Whether `data` holds codes."""
        return self.kind not in ("numeric", "logical")

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The levels as text."""
        return tuple(map(level_text, self.levels))

    def missing(self) -> np.ndarray:
        """Return the mask of NA, in the shape of `data`."""
        return self.data < 0 if self.coded else np.isnan(self.data)

    def incomplete(self) -> np.ndarray:
        """Return the mask of rows that hold an NA."""
        missing = self.missing()
        return missing if missing.ndim == 1 else np.asarray(missing.any(axis=1))

    def with_data(self, data: np.ndarray) -> "Value":
        """Return a value like this one with other `data`."""
        return Value(self.kind, data, self.levels, self.names, self.intervals)

    def numbers(self) -> np.ndarray:
        """Return `data`, which must be numeric or logical."""
        if self.coded:
            raise FcsTypeError(
                f"A number is needed, not text or a category ({listed(self.labels, 3)}). "
                "Compare it with '==', or convert it with as.numeric()."
            )
        return self.data

    def number(self, what: str) -> float:
        """Return the one finite number that the argument `what` must be."""
        if self.coded or self.data.size != 1 or not np.isfinite(self.data).all():
            raise FcsValueError(f"{what} must be one finite number.")
        return float(self.data.item())

    def whole(self, what: str, low: int, high: int) -> int:
        """Return the one whole number from `low` to `high` that the argument `what` must be."""
        number = self.number(what)
        if not (low <= number <= high and number.is_integer()):
            raise FcsValueError(f"{what} must be a whole number from {low} to {high}.")
        return int(number)

    def lookup(self, by_level: Sequence[Any] | np.ndarray, missing: Any) -> np.ndarray:
        """Return for each element its level's entry of `by_level`, or `missing`."""
        return np.append(np.asarray(by_level, dtype=type(missing)), missing)[self.data]

    def codes_in(self, labels: Iterable[str]) -> np.ndarray:
        """Return each element's position in `labels`; −1 if it is NA or not among them."""
        position = {label: code for code, label in enumerate(labels)}
        own = categories(self)
        return own.lookup([position.get(label, -1) for label in own.labels], -1)

    def codes_among(self, labels: Sequence[str]) -> np.ndarray:
        """Like `codes_in`, but a level that is not in `labels` is an error."""
        own = categories(self)
        codes = own.codes_in(labels)
        new = np.unique(own.data[(codes < 0) & (own.data >= 0)])
        if new.size:
            raise FcsValueError(
                f"The level {listed(own.labels[code] for code in new)} is new: the model knows "
                f"{listed(labels)}. Recode it or leave its rows out."
            )
        return codes


def numeric(data: Any, names: Sequence[str] = ()) -> Value:
    """Wrap numbers. A matrix of one column becomes a vector."""
    array = np.atleast_1d(np.asarray(data, dtype=float))
    if array.ndim == 2 and array.shape[1] == 1:
        return Value("numeric", array[:, 0])
    return Value("numeric", array, names=tuple(names))


def logical(truth: Any, missing: np.ndarray | None = None) -> Value:
    """Wrap truth values, NA where `missing`."""
    data = np.asarray(truth, float) if missing is None else np.where(missing, np.nan, truth)
    return Value("logical", np.atleast_1d(data))


def coded(kind: str, codes: np.ndarray, levels: Sequence[Any]) -> Value:
    """Wrap codes, merging levels that print alike, and sorting those of text."""
    given = Value(kind, codes, tuple(levels))
    distinct = dict(zip(given.labels, given.levels, strict=True))
    labels = sorted(distinct, key=collation) if kind == "text" else list(distinct)
    kept = labels if kind == "text" else distinct.values()
    return Value(kind, given.codes_in(labels), tuple(kept))


def string(text: str) -> Value:
    """Wrap one string."""
    return Value("text", np.zeros(1, np.intp), (text,))


TRUE, FALSE, NA = logical(True), logical(False), logical(np.nan)


def categories(value: Value) -> Value:
    """Return `value` as codes: numbers become a factor of their sorted distinct values."""
    if value.coded:
        return value
    if value.data.ndim > 1:
        raise FcsTypeError("A matrix cannot be a category. Give one column.")
    if value.kind == "logical":
        return Value("factor", np.nan_to_num(value.data, nan=-1).astype(np.intp), (False, True))
    codes, distinct = pd.factorize(value.data, sort=True)
    levels = [int(x) if x.is_integer() and abs(x) < 2**53 else x for x in distinct.tolist()]
    return coded("factor", codes, levels)


def used_levels(value: Value) -> Value:
    """Return `value` as codes, without the levels that it does not use."""
    value = categories(value)
    used = np.bincount(value.data.astype(np.intp) + 1, minlength=len(value.levels) + 1)[1:] > 0
    levels = tuple(level for level, kept in zip(value.levels, used, strict=True) if kept)
    return Value(value.kind, value.lookup(np.cumsum(used) - 1, -1), levels)


def on_common_levels(values: Sequence[Value]) -> list[Value]:
    """Recode values, at least one of them coded, to the union of their levels."""
    kinds = {value.kind for value in values if value.coded}
    kind = next(kind for kind in ("ordered", "factor", "text") if kind in kinds)
    parts = [value if value.coded else used_levels(value) for value in values]
    # A factor's declared order comes before any strings that are mixed with it.
    levels = [
        level for part in sorted(parts, key=lambda p: p.kind != kind) for level in part.levels
    ]
    union = coded(kind, np.empty(0, np.intp), levels)
    return [union.with_data(part.codes_in(union.labels)) for part in parts]


def plain_kind(values: Iterable[Value]) -> str:
    """Return the kind that results from mixing numeric and logical values."""
    return "logical" if all(value.kind == "logical" for value in values) else "numeric"


def concatenate(values: Sequence[Value]) -> Value:
    """Join values end to end, as R's ``c`` does."""
    if any(value.coded for value in values):
        parts = on_common_levels(values)
        return parts[0].with_data(np.concatenate([part.data for part in parts]))
    parts_data = [value.data.ravel("F") for value in values]
    return Value(plain_kind(values), np.concatenate([np.empty(0), *parts_data]))


def aligned(*arrays: np.ndarray) -> list[np.ndarray]:
    """Make arrays broadcast by rows. Unlike R, only a single value is ever recycled."""
    lengths = {len(array) for array in arrays} - {1}
    widths = {array.shape[1] for array in arrays if array.ndim == 2}
    if len(lengths) > 1 or len(widths) > 1:
        shapes = " and ".join(" × ".join(map(str, array.shape)) for array in arrays)
        raise FcsValueError(f"Sizes {shapes} do not match. To test for several values use %in%.")
    return [array[:, None] if widths and array.ndim == 1 else array for array in arrays]


def from_column(column: Any) -> Value:
    """Convert a Series, array or Categorical. Times and durations become days."""
    if isinstance(column, Value):
        return column
    if np.ndim(column) != 1:
        raise FcsValueError("It is not one column. Give every column a label of its own.")
    if not isinstance(column, np.ndarray | pd.Categorical | pd.Series):
        column = pd.Series(column, copy=False)
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _from_categorical(column.array if isinstance(column, pd.Series) else column)
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        values = column.to_numpy() if isinstance(column, pd.Series) else column
        numbers = with_quiet_nans(np.asarray(values, float))
        return Value("logical" if dtype.kind == "b" else "numeric", numbers)
    return _from_other(pd.Series(column, copy=False))


def _from_categorical(column: pd.Categorical) -> Value:
    levels = column.categories.tolist()
    value = Value("ordered" if column.ordered else "factor", column.codes, tuple(levels))
    if levels and all(isinstance(level, bool) for level in levels) and levels != [True, False]:
        return Value("logical", value.lookup(levels, np.nan))
    return value


def _from_other(column: pd.Series) -> Value:
    kind = column.dtype.kind
    inferred = pd.api.types.infer_dtype(column) if column.dtype == object else None
    if kind == "c":
        raise FcsTypeError("Complex numbers cannot be used. Split them into two columns.")
    if kind in "mM" or inferred in ("date", "datetime", "timedelta"):
        return Value("numeric", in_units(column, "D"))
    if kind in "fiub" or inferred in _NUMBERS or inferred == "boolean":
        data = with_quiet_nans(column.to_numpy(float, na_value=np.nan))
        return Value("logical" if kind == "b" or inferred == "boolean" else "numeric", data)
    try:
        codes, levels = pd.factorize(column)
    except TypeError as error:
        raise FcsTypeError("Its cells must be numbers, text or categories.") from error
    return coded("text", codes, levels.tolist())
