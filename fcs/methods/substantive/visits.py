"""The table as each chain has completed it: fits to its rows, and the terms that follow a cell."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.interface import Recipients, Training
from fcs.backends.rows import Block, Rows
from fcs.backends.table import Piece, Selection
from fcs.backends.visit import Regression, TableRecipients, TableTraining, Visit
from fcs.data.column import Column
from fcs.kit import Method, Model
from fcs.methods.categorical import Polr


@dataclass(frozen=True, eq=False)
class Sample:
    """Sorted rows of the table. The object itself is the key under which they are kept."""

    rows: np.ndarray

    def selection(self, visit: Visit, slots: np.ndarray) -> Selection:
        return visit.chains.table.select((self, slots.tobytes()), lambda: self.rows, slots)


def visit_of(visited: Training | Recipients) -> Visit:
    return cast(TableTraining | TableRecipients, visited).visit


def side_visit(visit: Visit, regression: Regression, name: str, stream: int) -> Visit:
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


def rows_of(visit: Visit, sample: Sample, slots: np.ndarray) -> Rows:
    """The design of the fields `slots` over a sample."""
    design = visit.chains.table.design(slots)
    return Rows(visit.chains, sample.selection(visit, slots), design, visit.members)


def current(visit: Visit, slot: int, rows: np.ndarray) -> np.ndarray:
    """A field's values in each chain, (chains, rows)."""
    return np.array([visit.chains.current(slot, chain, rows) for chain in visit.members])


class _Completed(TableTraining):
    """Training rows that include those whose target is imputed."""

    def level_counts(self) -> np.ndarray:
        """Those of the observed values, so that all chains order their classes alike."""
        observed = self.y[~np.isnan(self.y)].astype(np.intp)
        return np.bincount(observed, minlength=self.column.n_levels)

    def targets(self) -> np.ndarray:
        return current(self.visit, self._regression.slot, self.positions)


class _OneChain(_Completed):
    def __init__(self, visit: Visit, selection: Selection, chain: int) -> None:
        super().__init__(visit.alone(chain), selection)
        (y,) = self.targets()
        self.standard_y = (
            y.astype(np.intp) if self.column.n_levels else (y - self.centre) / self.scale
        )


class _SignedBlock(Block):
    signs: np.ndarray

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        return super().scores(coefficients) * self.signs

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return super().project(vectors * self.signs)


class _Signed(_Completed):
    """A logistic fit for all chains at once: a 0 is a 1 whose row of the design is negated."""

    def __init__(self, visit: Visit, selection: Selection) -> None:
        super().__init__(visit, selection)
        self._signs = 2 * self.targets()[:, None] - 1
        self.standard_y = np.ones(self.n_rows, dtype=np.intp)

    def each(
        self, function: Callable[[Block], Any], active: np.ndarray | slice = slice(None)
    ) -> Iterator[Any]:
        def signed(piece: Piece) -> Any:
            block = _SignedBlock(self, piece, active)
            block.signs = self._signs[active, :, block.span]
            return function(block)

        return self.chains.spread(signed, self.selection.pieces)


def fit_completed(method: Method, visit: Visit, sample: Sample) -> Model:
    """Draw the parameters of 'norm', 'logreg', 'polyreg' or 'polr' from a completed sample.

    A likelihood takes one target for all the chains that it is given, whereas least squares reads
    each chain's own from the table.
    """
    regression, column = visit.regression, visit.regression.column
    selection = sample.selection(visit, regression.slots)
    if not column.n_missing or not (column.n_levels or regression.limits):
        return method.fit(TableTraining(visit, selection))
    if column.n_levels == 2 and not isinstance(method, Polr):
        return method.fit(_Signed(visit, selection))
    fits = [method.fit(_OneChain(visit, selection, k)) for k in range(len(visit.members))]
    drawn = {
        name: np.concatenate([fit[name] for fit in fits]) for name in fits[0].keys() - {"levels"}
    }
    return fits[0] | drawn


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
