"""What limits a column's imputations: `only_if`, `bounds` and `post`."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column, LevelColumn
from fcs.data.frames import concatenated
from fcs.engine.plan.labels import Labels
from fcs.engine.plan.rules import Gate, read_rule
from fcs.engine.plan.steps import Post
from fcs.errors import FcsTypeError, FcsValueError

Limits = tuple[float | int, float | int]


def _pair(given: Any, argument: str, column: Column, form: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise FcsTypeError(f"{argument} for column {column.label!r} must be a pair {form}.")
    return given[0], given[1]


def read_gate(
    given: Any, column: Column, data: pd.DataFrame, labels: Labels
) -> tuple[Gate, Column]:
    """Read an entry of `only_if`. The column comes back able to hold the value given."""
    condition, value = _pair(given, "only_if", column, "(condition, value elsewhere)")
    rule = read_rule(condition, data, labels, f"only_if for column {column.label!r}")
    if not pd.api.types.is_scalar(value) or pd.isna(value):
        raise FcsValueError(
            f"only_if for column {column.label!r} needs one value for the skipped rows, such as 0 "
            "or a level 'not applicable', because the column predicts others there."
        )
    if isinstance(column, LevelColumn) and not len(column.encode_known([value])):
        column = _with_level(column, value)
    return Gate(rule, float(column.conform(column.encode([value]), exactly=True)[0])), column


def _with_level(column: LevelColumn, value: Any) -> LevelColumn:
    dtype = column.series.dtype
    if isinstance(dtype, pd.CategoricalDtype) and value not in dtype.categories:
        raise FcsValueError(
            f"Column {column.label!r} has no category {value!r}; add it with cat.add_categories."
        )
    levels = concatenated([column.levels, pd.array([value], dtype=dtype)])
    return dataclasses.replace(column, levels=levels)


def read_limits(given: Any, column: Column, columns: list[Column], labels: Labels) -> Limits:
    """Read an entry of `bounds`: each side a number (as a float) or a column (as its position)."""
    if column.kind != "numeric":
        raise FcsTypeError(f"bounds need a numeric column, but {column.label!r} is categorical.")
    limits: list[float | int] = []
    pair = _pair(given, "bounds", column, "(lower, upper)")
    for limit, unlimited in zip(pair, (-math.inf, math.inf), strict=True):
        if limit is None or (isinstance(limit, Real) and limit == unlimited):
            limits.append(unlimited)
        elif isinstance(limit, str | tuple):
            limits.append(labels.position(limit, f"bounds for column {column.label!r}"))
            _check_comparable(column, columns[int(limits[-1])])
        else:
            limits.append(float(column.encode([limit])[0]))
    lower, upper = limits
    if math.isnan(lower) or math.isnan(upper) or _crossed(lower, upper):
        raise FcsValueError(f"bounds for column {column.label!r} leave no value: {given}.")
    return lower, upper


def _crossed(lower: float | int, upper: float | int) -> bool:
    return isinstance(lower, float) and isinstance(upper, float) and lower > upper


def _check_comparable(column: Column, limit: Column) -> None:
    clocks = getattr(column, "clock", None), getattr(limit, "clock", None)
    if limit.label == column.label or limit.kind != "numeric" or str(clocks[0]) != str(clocks[1]):
        raise FcsTypeError(
            f"Column {limit.label!r} cannot bound {column.label!r}; a limit must be another "
            "column of the same sort of numbers or times."
        )


def read_post(given: Any, column: Column) -> Post | None:
    """Read an entry of `post`: a function of the values, and of their rows if it takes two."""
    if given is None or (isinstance(given, str) and not given):
        return None
    if not callable(given):
        raise FcsTypeError(
            f"post for column {column.label!r} must be a function such as fcs.squeeze(1, 25) or "
            "lambda values, rows: values.where(rows.age > 8, 1); R code is not run."
        )
    if _needs_two(given):
        return lambda values, rows: given(values, rows())
    return lambda values, rows: given(values)


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # A compiled function, such as np.abs, has no signature.
        pass
    return False


@dataclass(frozen=True)
class _Squeeze:
    lower: Any
    upper: Any

    def __call__(self, values: Any) -> Any:
        return np.clip(values, self.lower, self.upper)


def squeeze(lower: Any = None, upper: Any = None) -> Callable[[Any], Any]:
    """Return a function for `post` that clips values to a range.

    Clipping piles values on the limits; the `bounds` argument of `mice` does not.
    """
    if np.ndim(lower) or np.ndim(upper):
        raise FcsTypeError("squeeze takes two limits: post={'x': fcs.squeeze(1, 25)}.")
    if lower is not None and upper is not None and lower > upper:
        raise FcsValueError(f"squeeze needs lower <= upper, but got {lower} and {upper}.")
    return _Squeeze(lower, upper)
