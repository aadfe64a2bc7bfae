"""The design columns that follow a cell: its own, and those of passive columns and terms."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcs.backends.visit import Visit
from fcs.data.column import Column
from fcs.methods.substantive.visits import current


@dataclass(frozen=True, eq=False)
class Follower:
    """The fields `slots`, which `evaluate` makes row by row from the columns `sources`."""

    slots: tuple[int, ...]
    sources: tuple[int, ...]
    evaluate: Callable[[Mapping[Hashable, Any]], Any]


class Following:
    """Evaluates `followers`, in order, for candidate values of the visited column in `rows`."""

    def __init__(
        self,
        visit: Visit,
        rows: np.ndarray,
        followers: Sequence[Follower],
        columns: Sequence[Column],
    ) -> None:
        self._slot, self._table, self._rows = visit.regression.slot, visit.chains.table, rows
        self._followers, self._columns = followers, columns
        changing = {self._slot}.union(*(one.slots for one in followers))
        others = {slot for one in followers for slot in one.sources} - changing
        self._fixed = {slot: current(visit, slot, rows).ravel() for slot in others}

    def __call__(self, cells: np.ndarray, candidates: np.ndarray) -> dict[int, np.ndarray]:
        """Return by slot the (width, cells, candidates) columns, scaled as the table's are."""
        changed = {self._slot: candidates.ravel()}
        each = cells.repeat(candidates.shape[1])
        table = {slot: self._natural(slot, own[each]) for slot, own in self._fixed.items()}
        for one in self._followers:
            for slot in set(one.sources) - set(table):
                table[slot] = self._natural(slot, changed[slot])
            computed = one.evaluate({self._columns[at].label: table[at] for at in one.sources})
            if one.slots[0] < len(self._columns):  # A passive column keeps its observed cells.
                column = self._columns[one.slots[0]]
                observed = column.values[self._rows[each % len(self._rows)]]
                computed = [np.where(np.isnan(observed), column.encode(computed), observed)]
            changed.update(zip(one.slots, computed, strict=True))
        return {at: self._coded(at, x.reshape(candidates.shape)) for at, x in changed.items()}

    def _natural(self, slot: int, numbers: np.ndarray) -> Any:
        return self._columns[slot].natural(numbers)

    def _coded(self, slot: int, values: np.ndarray) -> np.ndarray:
        table = self._table
        if not table.is_categorical[slot]:
            return ((values - table.centres[slot]) / table.scales[slot])[None]
        codes = np.arange(1, table.widths[slot] + 1)[:, None, None]
        return np.where(np.isnan(values), np.nan, values == codes)
