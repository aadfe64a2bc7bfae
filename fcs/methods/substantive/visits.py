"""The table as each chain has completed it: fits to its rows, and the terms that follow a cell."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from fcs.backends.chains import Block, Chains, Rows
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.interface import Recipients, Training
from fcs.backends.table import Piece, Selection
from fcs.backends.visit import ConditionalModel, TableRecipients, TableTraining, Visit
from fcs.data.column import Column
from fcs.kit import Method, Model


@dataclass(frozen=True, eq=False)
class RowSet:
    """Sorted rows of the table. The object itself is the key under which they are kept."""

    rows: np.ndarray

    def selection(self, visit: Visit, slots: np.ndarray) -> Selection:
        return visit.chains.table.select((self, slots.tobytes()), lambda: self.rows, slots)


def visit_of(visited: Training | Recipients) -> Visit:
    return cast(TableTraining | TableRecipients, visited).visit


def side_visit(visit: Visit, regression: ConditionalModel, name: str, stream: int) -> Visit:
    """A visit to another model, with random numbers, memory and a name in the log of its own."""

    def record(chain: int, message: str, warn: bool) -> None:
        visit.record(chain, f"is imputed under {name} ({message})", warn)

    memory = [own.setdefault(name, {}) for own in visit.memory]
    return Visit(
        visit.chains, visit.members, regression, subkeys(visit.keys, stream), memory, record
    )


class WarmStarts:
    """Hands a model's last solution to a visit without a memory, as those of the burn-in are."""

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Chains, dict[int, Any]] = WeakKeyDictionary()

    def prime(self, visit: Visit) -> None:
        latest = self._latest.setdefault(visit.chains, {})
        for chain, memory in zip(visit.members.tolist(), visit.memory, strict=True):
            if "mode" not in memory and "mode" in latest.get(chain, ()):
                memory["mode"] = latest[chain]["mode"]
            latest[chain] = memory


def rows_of(visit: Visit, sample: RowSet, slots: np.ndarray) -> Rows:
    """The design of the fields `slots` over a sample."""
    design = visit.chains.table.design(slots)
    return Rows(visit.chains, sample.selection(visit, slots), design, visit.members)


def current(visit: Visit, slot: int, rows: np.ndarray) -> np.ndarray:
    """A field's values in each chain, (chains, rows)."""
    return np.array([visit.chains.current(slot, chain, rows) for chain in visit.members])


class _CompletedTraining(TableTraining):
    """Training rows that include those whose target is imputed."""

    def level_counts(self) -> np.ndarray:
        """Those of the observed values, so that the order of a chain's classes never changes."""
        y = self.chains.table.panel.values[self.visit.regression.slot].take(self.positions)
        return np.bincount(y[~np.isnan(y)].astype(np.intp), minlength=self.column.n_levels)


class _SignedBlock(Block):
    signs: np.ndarray

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        return super().scores(coefficients) * self.signs

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return super().project(vectors * self.signs)


class _SignedTraining(_CompletedTraining):
    """A logistic fit for all chains at once: a 0 is a 1 whose row of the design is negated."""

    def __init__(self, visit: Visit, selection: Selection) -> None:
        super().__init__(visit, selection)
        self._signs = 2 * current(visit, visit.regression.slot, self.positions)[:, None] - 1
        self.standard_y = np.ones(self.n_rows, dtype=np.intp)

    def each(
        self, function: Callable[[Block], Any], active: np.ndarray | slice = slice(None)
    ) -> Iterator[Any]:
        def signed(piece: Piece) -> Any:
            block = _SignedBlock(self, piece, active)
            block.signs = self._signs[active, :, block.span]
            return function(block)

        return self.chains.spread(signed, self.selection.pieces)


def fit_completed(method: Method, visit: Visit, sample: RowSet) -> list[tuple[slice, Model]]:
    """Fit `method` to a completed sample; return the models, each with the chains that it is for.

    `Training` has one target for all its chains, so they are fitted one at a time. A "batched fit"
    is spared that: least squares reads each chain's target from the table, and a logit can take it
    as signs. Bounds need a truncated likelihood, which can do neither.
    """
    regression, column = visit.regression, visit.regression.column
    selection, n_chains = sample.selection(visit, regression.slots), len(visit.members)
    is_batched = "batched fit" in method.abilities and not regression.limits
    if not column.n_missing or (is_batched and not column.n_levels):
        return [(slice(0, n_chains), method.fit(TableTraining(visit, selection)))]
    if is_batched and column.n_levels == 2:
        return [(slice(0, n_chains), method.fit(_SignedTraining(visit, selection)))]
    each = [slice(chain, chain + 1) for chain in range(n_chains)]
    visit = replace(visit, reads_imputed_target=True)
    return [(own, method.fit(_CompletedTraining(visit.of_chains(own), selection))) for own in each]


@dataclass(frozen=True, eq=False)
class DerivedFields:
    """The fields `slots`, which `evaluate` makes row by row from the columns `sources`."""

    slots: tuple[int, ...]
    sources: tuple[int, ...]
    evaluate: Callable[[Mapping[Hashable, Any]], Any]


class CandidateDesign:
    """Evaluates `followers`, in order, for candidate values of the visited column in `rows`."""

    def __init__(
        self,
        visit: Visit,
        rows: np.ndarray,
        followers: Sequence[DerivedFields],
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
