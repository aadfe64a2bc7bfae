"""One partition on a worker: its rows, the state of its chains, and the steps that advance them."""

import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.chains import Chains
from fcs.backends.cpu.backend import CpuBackend
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.partitioned import Question, impute_partition
from fcs.backends.table import Table
from fcs.backends.visit import TableRecipients, TableTraining
from fcs.data.frames import unwrapped
from fcs.engine.batch import Batch, Fitted, Fitter, Scope, worth_tracking
from fcs.engine.completing import Completer
from fcs.engine.partitions.planning import read_slab, typical_values
from fcs.engine.plan.rebasing import Rebaser
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.record import Imputed
from fcs.errors import FcsValueError
from fcs.kit import Model

_UNSTEADY = (
    "A partition came out differently when it was computed again, as it may after a shuffle or a "
    "random sample. Write the data to Parquet, and impute that."
)


class _Uncached(CpuBackend):
    """Dask could not count, and so not spill, what a table kept for later steps."""

    cache_bytes = 0


@dataclass(frozen=True, eq=False)
class PartitionState:
    """A partition's chains: (chains, rows) `cells` by slot, and their running cross-products.

    It never changes, and shares with its successor the columns that a step leaves alone.
    `undrawn` are the slots that still hold starting values, and `gaps` is a checksum of
    where the cells belong.
    """

    cells: Mapping[int, np.ndarray]
    products: np.ndarray | None
    undrawn: frozenset[int]
    events: tuple[Event, ...]
    gaps: int

    def __sizeof__(self) -> int:
        return sum(cells.nbytes for cells in self.cells.values())


class PartitionChains:
    """The ordinary batch of chains over a partition's rows, which can be set to any state."""

    def __init__(self, plan: Plan, keys: np.ndarray, sample_plan: Plan) -> None:
        table = Table(plan.fields, len(plan.data), backend=_Uncached(), is_partition=True)
        self.batch = Batch(plan, Chains(table, len(keys), worth_tracking(plan, table)), keys)
        self.plan, self._sample_plan = plan, sample_plan
        self._held: dict[int, np.ndarray] = {}  # The cells of the last state, while they last.

    def start(self) -> None:
        """Start every cell from a random observed value of the sample."""
        for slot in self.plan.fields:
            self.batch.start(slot, observed=typical_values(self._sample_plan, slot))

    def restore(self, state: PartitionState) -> None:
        """Copy in the columns that differ from those at hand: usually none."""
        batch = self.batch
        batch.chains.refresh()
        for slot, cells in state.cells.items():
            if self._held.get(slot) is not cells:
                batch.chains.write(slot, batch.select_cells((slot,)), cells)
        self._held = dict(state.cells)
        batch.chains.products = None if state.products is None else state.products.copy()
        batch.undrawn, batch.events = set(state.undrawn), list(state.events)

    def state(self, gaps: int) -> PartitionState:
        batch = self.batch
        for slot in self.plan.fields.keys() - self._held.keys():
            self._held[slot] = batch.cells_of(slot).copy()
        undrawn, events = frozenset(batch.undrawn), tuple(dict.fromkeys(batch.events))
        return PartitionState(dict(self._held), batch.chains.products, undrawn, events, gaps)

    def refresh(self) -> None:
        self.batch.chains.refresh()

    def _run(self, step: Step | Derivation, iteration: int, fit: Fitter | None = None) -> None:
        for slot in step.slots:
            self._held.pop(slot, None)
        self.batch.run(step, iteration, fit)

    def derive(self, slots: tuple[int, ...], iteration: int) -> None:
        for derivation in self.plan.derivations:
            if derivation.slots == slots:
                self._run(derivation, iteration)

    def draw(
        self, stream: int, model: Model | None, iteration: int, donors: list[np.ndarray] | None
    ) -> None:
        """Take a step whose `model` was fitted on the client; without one, the column is constant.

        `donors` are each chain's scores and values, if the model asked for any.
        """
        step = self.plan.steps_by_stream[stream]
        method, observed = step.choice.method, typical_values(self._sample_plan, step.slots[0])

        def draw(recipients: TableRecipients) -> np.ndarray:
            if model is None:
                return np.full((recipients.n_chains, recipients.n_rows), observed[0])
            return impute_partition(method, model, recipients, donors)

        self._run(step, iteration, lambda *visit: Fitted(draw, lambda: observed))

    def sides(self, stream: int) -> tuple[TableTraining, TableRecipients]:
        """A step's training rows and recipients here, either of which may be none."""
        batch, step = self.batch, self.plan.steps_by_stream[stream]
        scope = Scope(batch.chains.everyone, batch.recipients(step))
        visit = batch.visit(step, scope, batch.keys, 0)
        return batch.training(step, scope, visit), TableRecipients(visit, scope.recipients)

    def answer(self, stream: int, question: Question) -> Any:
        return question(self.sides(stream)[0])

    def take_events(self) -> list[Event]:
        events, self.batch.events = self.batch.events, []
        return events

    def moments(self) -> np.ndarray:
        """The count, sum and sum of squares of the standardised cells: (3, chains, columns)."""
        batch, table = self.batch, self.batch.table
        sums = np.empty((3, len(batch.keys), len(self.plan.requested)))
        for at, slot in enumerate(self.plan.requested):
            cells = batch.cells_of(slot).compress(self.plan.requested_cells(slot), axis=1)
            cells = (cells - table.centres[slot]) / table.scales[slot]
            sums[0, :, at] = cells.shape[1]
            sums[1:, :, at] = cells.sum(axis=1), np.square(cells).sum(axis=1)
        return sums


class Partition:
    """A partition's rows, which never change.

    The chains that it keeps between tasks are only a cache. They count towards the size, but are
    left behind when Dask spills or moves the partition.
    """

    def __init__(
        self,
        rebaser: Rebaser,
        keys: np.ndarray,
        n_rows: int,
        number: int,
        frame: pd.DataFrame,
        where: Any,
        ignore: Any,
    ) -> None:
        if len(frame) != n_rows:
            raise FcsValueError(_UNSTEADY)
        dtypes = rebaser.first.data.dtypes
        odd = {label: dtype for label, dtype in dtypes.items() if frame[label].dtype != dtype}
        self.slab = read_slab(frame.astype(odd) if odd else frame, where, ignore)
        self.rebaser, self.keys = rebaser, subkeys(keys, number)
        self._chains: PartitionChains | None = None
        self._lock = threading.Lock()
        masks = np.array([self._cell_mask(slot) for slot in rebaser.slots], dtype=bool)
        n_cells, self.gaps = int(masks.sum()), zlib.crc32(np.packbits(masks).tobytes())
        self._size = int(self.slab.frame.memory_usage(deep=True).sum())
        self._size += 12 * len(frame) * len(rebaser.slots) + 10 * n_cells * (len(keys) + 1)

    def __sizeof__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_chains": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _cell_mask(self, slot: int) -> np.ndarray:
        missing, where = self.slab.frame.iloc[:, slot].isna().to_numpy(), self.slab.where
        is_asked = where is not None and slot in self.rebaser.first.requested
        return missing | where[slot] if where is not None and is_asked else missing

    def _check(self, state: PartitionState | None) -> None:
        if state is not None and state.gaps != self.gaps:
            raise FcsValueError(_UNSTEADY)

    def _built(self) -> PartitionChains:
        slab, rebaser = self.slab, self.rebaser
        read = {slot: rebaser.read(slot, slab.frame.iloc[:, slot]) for slot in rebaser.needed}
        trainable = ~slab.ignored if slab.ignored.any() else None
        plan = rebaser.over(slab.frame, read, trainable=trainable, where=slab.where)
        return PartitionChains(plan, self.keys, rebaser.first)

    @contextmanager
    def at(self, state: PartitionState | None) -> Iterator[PartitionChains]:
        """Lend the chains, set to `state` or else to their start."""
        self._check(state)
        with self._lock:
            chains, self._chains = self._chains, None
            if chains is None or state is None:
                chains = self._built()
            chains.start() if state is None else chains.restore(state)
            yield chains
            self._chains = chains  # Not after an error, which may have left them half written.

    def completed(self, state: PartitionState, k: int, columns: Sequence[int]) -> Completer:
        """What fills the given columns with the requested cells of imputation `k`."""
        self._check(state)
        frame, where, first = self.slab.frame, self.slab.where, self.rebaser.first
        imputed = {}
        for slot in set(columns).intersection(first.requested):
            column, rows = first.columns[slot], np.flatnonzero(self._cell_mask(slot))
            if len(rows) and k:
                values = unwrapped(column.decode(state.cells[slot][k - 1]))
                cells = Imputed(rows, [values] * k)
                imputed[column.label] = cells if where is None else cells.within(where[slot, rows])
        return Completer(frame.iloc[:, list(columns)], imputed, k)


Order = Callable[..., None]
"""Changes a partition's chains. One that needs donors also takes them."""


def carry_out(
    orders: Sequence[Order],
    question: Callable[[PartitionChains], Any],
    partition: Partition,
    before: tuple[PartitionState | None, Any],
    donors: Any = None,
) -> tuple[PartitionState, Any]:
    """Carry out `orders`, the first with any `donors`. Return the new state and an answer."""
    with partition.at(before[0]) as chains:
        for at, order in enumerate(orders):
            order(chains) if at or donors is None else order(chains, donors)
        answer = question(chains)
        return chains.state(partition.gaps), answer
