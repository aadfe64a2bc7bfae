"""Matching arguments to the data's columns and rows."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable, is_list_like

from fcs.errors import FcsTypeError, FcsValueError, listed, suggestion, unknown_column


class Labels:
    """The positions of a frame's columns, by label."""

    def __init__(self, data: pd.DataFrame) -> None:
        self.names: list[Hashable] = list(data.columns)
        self._positions = {label: position for position, label in enumerate(self.names)}

    def __contains__(self, label: Any) -> bool:
        return is_hashable(label) and label in self._positions

    def position(self, label: Any, argument: str) -> int:
        if label not in self:
            raise unknown_column(label, self.names, argument)
        return self._positions[label]

    def positions(self, given: Any, argument: str) -> list[int]:
        """The positions of one label, or of several."""
        several = given not in self and is_list_like(given)
        return [self.position(label, argument) for label in (given if several else [given])]

    def keyed(self, given: Any, argument: str) -> dict[int, Any]:
        """Turn a mapping by label into one by position."""
        return {self.position(key, argument): value for key, value in items(given, argument)}


def items(given: Any, argument: str) -> list[tuple[Hashable, Any]]:
    """The entries of a dict or a Series; none for None."""
    if given is None:
        return []
    if not isinstance(given, Mapping | pd.Series):
        raise FcsTypeError(f"{argument} must be a dict by column, not {type(given).__name__}.")
    if isinstance(given, pd.Series):
        check_distinct(given.index, argument)
    return list(given.items())


def check_distinct(index: pd.Index, argument: str) -> None:
    if index.has_duplicates:
        raise FcsValueError(f"{argument} names {listed(index[index.duplicated()])} twice.")


def unknown_block(name: Any, known: Iterable[Hashable], argument: str) -> FcsValueError:
    return FcsValueError(
        f"{argument} names {name!r}, which is not a column or block that can be imputed. "
        + suggestion(name, known)
    )


def aligned(given: Any, index: pd.Index, argument: str) -> Any:
    """Put a Series or frame in the order of the rows `index`; anything else goes by position."""
    if not isinstance(given, pd.Series | pd.DataFrame):
        given = np.asarray(given)
    if given.ndim == 0 or len(given) != len(index):
        size = len(given) if given.ndim else 1
        raise FcsValueError(f"{argument} has {size} rows, but the data has {len(index)}.")
    if isinstance(given, np.ndarray) or given.index.equals(index):
        return given
    if given.index.is_unique and index.is_unique and index.isin(given.index).all():
        return given.loc[index]
    raise FcsValueError(
        f"The index of {argument} is not that of the data. Give it the same index, or pass "
        f"{argument}.to_numpy() to match rows by position."
    )


def as_mask(given: Any, argument: str) -> np.ndarray:
    """Return booleans, or zeros and ones, as a boolean array."""
    array = np.asarray(given)
    if array.dtype != bool and (pd.isna(array).any() or not ((array == 0) | (array == 1)).all()):
        raise FcsValueError(f"{argument} must hold only True and False.")
    return array.astype(bool, copy=False)
