"""Completed tables, in each of mice's layouts."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from fcs.data.frames import PANDAS, Flavour, array_of, concatenated, frame_of, put
from fcs.engine.record import Imputed
from fcs.errors import FcsValueError, suggestion

_LAYOUTS = ("all", "long", "stacked", "broad", "repeated")


def _join(arrays: list[Any]) -> Any:
    return arrays[0].copy() if len(arrays) == 1 else concatenated(arrays)


class Completer:
    """Fills the columns of `data` from `imputed`; imputation 0 is the data as it is."""

    def __init__(
        self,
        data: pd.DataFrame,
        imputed: Mapping[Hashable, Imputed],
        m: int,
        flavour: Flavour = PANDAS,
        positions: list[int] | None = None,
    ) -> None:
        """With `positions`, only those columns are completed."""
        self._data, self._imputed, self._m, self._flavour = data, imputed, m, flavour
        if positions is None:
            self._labels, self._columns = data.columns, list(data.items())
        else:
            self._labels = data.columns.take(positions)
            self._columns = [(label, data[label]) for label in self._labels]

    def asked(self, action: Any, include: bool, order: str) -> tuple[str, list[int]]:
        """Check the arguments of `Mids.complete`, and return the layout and the imputations."""
        if order not in ("last", "first"):
            raise FcsValueError(f"order must be 'last' or 'first', not {order!r}.")
        if isinstance(action, str) and action not in _LAYOUTS:
            raise FcsValueError(f"There is no layout {action!r}. {suggestion(action, _LAYOUTS)}")
        layout = action if isinstance(action, str) else "stacked"
        numbers = list(range(1, self._m + 1)) if isinstance(action, str) else self._numbers(action)
        return layout, [0, *numbers] if include and 0 not in numbers else numbers

    def layout(self, action: Any, include: bool, mild: bool, order: str) -> Any:
        """See `Mids.complete`."""
        layout, numbers = self.asked(action, include, order)
        if mild or layout == "all":
            return [self.stack([number]) for number in numbers]
        if layout == "long":
            long = self.long(numbers, order)
            # An array has no labels to tell .imp and .id by.
            return long if self._flavour.kind == "numpy" else self._flavour.restore(long)
        if layout == "stacked":
            return self.stack(numbers)
        return self._side_by_side(numbers, by_column=layout == "repeated")

    def _numbers(self, action: Any) -> list[int]:
        numbers = list(action) if is_list_like(action) else [action]
        for number in numbers or [action]:
            if not isinstance(number, Integral) or not 0 <= int(number) <= self._m:
                raise FcsValueError(
                    f"There is no imputation {number!r}: they run from 1 to {self._m}, and 0 is "
                    "the original data."
                )
        return [int(number) for number in numbers]

    def _column(self, label: Hashable, series: pd.Series, numbers: Sequence[int]) -> Any:
        array = _join([array_of(series)] * len(numbers))
        cells = self._imputed.get(label)
        copies = [(at, number) for at, number in enumerate(numbers) if number]
        if cells is None or not copies:
            return array
        positions = np.concatenate([cells.rows + at * len(series) for at, _ in copies])
        return put(array, positions, _join([cells.values[k - 1] for _, k in copies]))

    def _arrays(self, numbers: Sequence[int]) -> list[Any]:
        return [self._column(label, series, numbers) for label, series in self._columns]

    def stack(self, numbers: Sequence[int]) -> Any:
        """Return the imputations `numbers`, one below another, as the user's kind of table."""
        data = self._data
        index = data.index if len(numbers) == 1 else pd.RangeIndex(len(data) * len(numbers))
        frame = frame_of(self._arrays(numbers), index.copy(), self._labels.copy())
        frame.attrs = data.attrs
        return self._flavour.restore(frame)

    def long(self, numbers: Sequence[int], order: str) -> pd.DataFrame:
        data = self._data
        for label in (".imp", ".id"):
            if label in self._labels:
                raise FcsValueError(
                    f"The long form adds a column {label!r}, which the data already has. Rename "
                    "yours before imputing."
                )
        ids = array_of(data.index.to_flat_index().to_series())
        keys = [np.repeat(numbers, len(data)), concatenated([ids] * len(numbers))]
        arrays, labels = self._arrays(numbers), list(self._labels)
        if order == "first":
            arrays, labels = keys + arrays, [".imp", ".id", *labels]
        else:
            arrays, labels = arrays + keys, [*labels, ".imp", ".id"]
        index = pd.RangeIndex(len(data) * len(numbers))
        return frame_of(arrays, index, pd.Index(labels, tupleize_cols=False))

    def _side_by_side(self, numbers: Sequence[int], by_column: bool) -> Any:
        pairs = [(column, number) for number in numbers for column in self._columns]
        if by_column:
            pairs = [(column, number) for column in self._columns for number in numbers]
        arrays = [self._column(label, series, [number]) for (label, series), number in pairs]
        labels = pd.Index([f"{label}.{number}" for (label, _), number in pairs])
        frame = frame_of(arrays, self._data.index.copy(), labels)
        return self._flavour.restore(frame, [label for (label, _), _ in pairs])
