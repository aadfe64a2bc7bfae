"""The arguments that concern rows: `where`, `ignore`, `weights` and `by`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.engine.plan.labels import Labels, aligned, as_mask, check_distinct
from fcs.errors import FcsValueError, listed, suggestion

_KEYWORDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "missing": lambda missing: missing,
    "observed": np.logical_not,
    "all": np.ones_like,
    "none": np.zeros_like,
}


def requested_cells(data: pd.DataFrame, missing: list[np.ndarray], where: Any) -> list[np.ndarray]:
    """Return for each column the mask of cells to impute, given the masks of `missing` ones."""
    if where is None:
        return missing
    if isinstance(where, str):
        if where not in _KEYWORDS:
            raise FcsValueError(f"where cannot be {where!r}. {suggestion(where, _KEYWORDS)}")
        return [_KEYWORDS[where](mask) for mask in missing]
    return [as_mask(mask, "where") for mask in columns_like(data, where, "where")]


def columns_like(data: pd.DataFrame, given: Any, argument: str) -> list[Any]:
    """Return the columns of a table that has the data's shape, in the data's order."""
    given = aligned(given, data.index, argument)
    if given.ndim != 2 or (isinstance(given, np.ndarray) and given.shape != data.shape):
        raise FcsValueError(f"{argument} must have the data's shape, {data.shape}.")
    if isinstance(given, np.ndarray):
        return list(given.T)
    check_distinct(given.columns, argument)
    by_position = Labels(data).keyed(dict(given.items()), argument)
    if absent := [label for at, label in enumerate(data.columns) if at not in by_position]:
        raise FcsValueError(f"{argument} lacks the columns {listed(absent)}; add them.")
    return [by_position[position] for position in range(data.shape[1])]


def ignored_rows(data: pd.DataFrame, ignore: Any) -> np.ndarray:
    if ignore is None:
        return np.zeros(len(data), dtype=bool)
    mask = as_mask(aligned(ignore, data.index, "ignore"), "ignore")
    if mask.ndim != 1:
        raise FcsValueError("ignore must have one True or False for each row.")
    return mask


def row_weights(data: pd.DataFrame, labels: Labels, weights: Any) -> np.ndarray | None:
    """Read weights from a column, by its label, or from one number a row."""
    if weights is None:
        return None
    if weights in labels or np.ndim(weights) == 0:
        weights = data.iloc[:, labels.position(weights, "weights")]
    weights = aligned(weights, data.index, "weights")
    if weights.ndim != 1:
        raise FcsValueError("weights must be a column's name, or one number for each row.")
    given = pd.to_numeric(pd.Series(weights), errors="coerce")
    numbers = given.to_numpy(dtype=float, na_value=np.nan)
    illegal = ~(np.isfinite(numbers) & (numbers >= 0))
    if illegal.any():
        row = data.index[illegal].tolist()[0]
        raise FcsValueError(f"weights must be finite and not negative, which fails in row {row!r}.")
    if not numbers.any():
        raise FcsValueError("weights are all zero.")
    return numbers


@dataclass(frozen=True, eq=False)
class Group:
    """The sorted `rows` that share their values of the `by` columns."""

    name: str
    rows: np.ndarray


def groups_of(columns: list[Column]) -> tuple[Group, ...]:
    """Split the rows by the values of `columns`, in order of first appearance."""
    if not columns:
        return ()
    codes = np.zeros(len(columns[0].values), dtype=np.int64)
    for column in columns:
        own = complete_codes(column, "by")
        codes = pd.factorize(codes * (own.max() + 1) + own)[0]
    order = np.argsort(codes, kind="stable")
    return tuple(
        Group(", ".join(f"{c.label}={c.series.iloc[rows[0]]}" for c in columns), rows)
        for rows in np.split(order, np.bincount(codes).cumsum()[:-1])
    )


def complete_codes(column: Column, purpose: str) -> np.ndarray:
    """Number the distinct values of a column that divides the rows."""
    if column.n_missing:
        raise FcsValueError(
            f"Column {column.label!r} divides the rows ({purpose}), so it must have no missing "
            f"value, but has {column.n_missing}. Fill them, or drop those rows."
        )
    return pd.factorize(column.series)[0]
