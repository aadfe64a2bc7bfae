"""One partition on a worker: its rows, the state of its chains, and the steps that advance them."""

import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.chains import Chains
from fcs.backends.cpu.backend import Compiled
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.table import Selection, Table
from fcs.backends.visit import TableRecipients, TableTraining
from fcs.data.frames import unwrapped
from fcs.engine.batch import Batch
from fcs.engine.completing import Completer
from fcs.engine.partitions.planning import typical_values
from fcs.engine.partitions.survey import read_slab
from fcs.engine.plan.rebasing import Rebaser
from fcs.engine.plan.steps import Event, Plan, Step
from fcs.engine.record import Imputed
from fcs.engine.sampler import worth_tracking
from fcs.engine.starts import random_values
from fcs.errors import FcsValueError

_STARTS = -2
_UNSTEADY = (
    "A partition came out differently when it was computed again, as it may after a shuffle or a "
    "random sample. Write the data to Parquet, and impute that."
)


class _Uncached(Compiled):
    """Dask could not count, and so not spill, what a table kept for later steps."""

    cache_bytes = 0


@dataclass(frozen=True, eq=False)
class State:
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


class Bench(Batch):
    """The ordinary batch of chains over a partition's rows, which can be set to any `State`."""

    def __init__(self, plan: Plan, keys: np.ndarray, first: Plan) -> None:
        table = Table(plan.fields, len(plan.data), backend=_Uncached())
        chains = Chains(table, len(keys), worth_tracking(plan, table))
        super().__init__(plan, chains, 0, keys, [{} for _ in keys], [])
        self.sample_plan = first
        self.steps = {s.stream: s for s in (*plan.warm_up, *plan.sweep) if isinstance(s, Step)}
        self._held: dict[int, np.ndarray] = {}
        self._latest: tuple[Hashable, Selection] | None = None

    def restore(self, state: State) -> None:
        """Copy in the columns that differ from those at hand: usually none."""
        self.chains.refresh()
        for slot, cells in state.cells.items():
            if self._held.get(slot) is not cells:
                self.chains.write(slot, self._cells((slot,), slot, np.array([slot])), cells)
        self._held = dict(state.cells)
        self.chains._products = None if state.products is None else state.products.copy()
        self._undrawn, self.events = set(state.undrawn), list(state.events)

    def state(self, gaps: int) -> State:
        for slot in self.plan.fields.keys() - self._held.keys():
            self._held[slot] = self.chains.cells[:, self.table.cells_of(slot)].copy()
        products, events = self.chains._products, tuple(dict.fromkeys(self.events))
        return State(dict(self._held), products, frozenset(self._undrawn), events, gaps)

    def _cells(self, key: Hashable, slot: int, slots: np.ndarray, early: bool = False) -> Selection:
        # The tasks of one step follow each other, so its gathered rows are kept for them.
        if self._latest is None or self._latest[0] != (key, slot, len(slots)):
            self._latest = (key, slot, len(slots)), super()._cells(key, slot, slots, early)
        return self._latest[1]

    def start(self) -> None:
        """Start every cell from a random observed value of the sample."""
        self._held = {}
        for slot, field in self.plan.fields.items():
            keys = subkeys(subkeys(self.keys, _STARTS), slot)
            drawn = random_values(typical_values(self.sample_plan, slot), keys, field.rows)
            self.chains.cells[:, self.table.cells_of(slot)] = drawn

    def run(self, step: Any, iteration: int) -> None:
        if len(self.plan.fields[step.slots[0]].rows):
            for slot in step.slots:
                self._held.pop(slot, None)
            super().run(step, iteration)
        elif isinstance(step, Step):
            self._note_drawn(step, iteration)

    def derive(self, slots: tuple[int, ...], iteration: int) -> None:
        for derivation in self.plan.derivations:
            if derivation.slots == slots:
                self.run(derivation, iteration)

    def sides(self, stream: int) -> tuple[TableTraining, TableRecipients]:
        """A step's training rows and recipients here, either of which may be none."""
        step = self.steps[stream]
        part = self._whole(step, self._cells(stream, step.regression.slot, step.regression.slots))
        visit = self._visit(step, part, self.keys, 0)
        return TableTraining(visit, part.training, part.rest), TableRecipients(
            visit, part.recipients
        )

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def moments(self) -> tuple[np.ndarray]:
        """The count, sum and sum of squares of the standardised cells: (3, chains, columns)."""
        sums = np.empty((3, len(self.keys), len(self.plan.requested)))
        for at, (slot, mask) in enumerate(self.plan.requested.items()):
            cells = self.chains.cells[:, self.table.cells_of(slot)]
            cells = cells.compress(mask[self.plan.fields[slot].rows], axis=1)
            cells = (cells - self.table.centres[slot]) / self.table.scales[slot]
            sums[0, :, at] = cells.shape[1]
            sums[1:, :, at] = cells.sum(axis=1), np.square(cells).sum(axis=1)
        return (sums,)


class Partition:
    """A partition's rows, which never change.

    The `Bench` that it keeps between tasks is only a cache. It counts towards the size, but is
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
        self._bench: Bench | None = None
        self._lock = threading.Lock()
        masks = np.array([self._cell_mask(slot) for slot in rebaser.slots], dtype=bool)
        n_cells, self.gaps = int(masks.sum()), zlib.crc32(np.packbits(masks).tobytes())
        self._size = int(self.slab.frame.memory_usage(deep=True).sum())
        self._size += 12 * len(frame) * len(rebaser.slots) + 10 * n_cells * (len(keys) + 1)

    def __sizeof__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bench": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _cell_mask(self, slot: int) -> np.ndarray:
        missing, where = self.slab.frame.iloc[:, slot].isna().to_numpy(), self.slab.where
        is_asked = where is not None and slot in self.rebaser.first.requested
        return missing | where[slot] if where is not None and is_asked else missing

    def _check(self, state: State | None) -> None:
        if state is not None and state.gaps != self.gaps:
            raise FcsValueError(_UNSTEADY)

    def _built(self) -> Bench:
        slab, rebaser = self.slab, self.rebaser
        read = {slot: rebaser.read(slot, slab.frame.iloc[:, slot]) for slot in rebaser.needed}
        trainable = ~slab.ignored if slab.ignored.any() else None
        plan = rebaser.over(slab.frame, read, trainable=trainable, where=slab.where)
        return Bench(plan, self.keys, rebaser.first)

    @contextmanager
    def at(self, state: State | None) -> Iterator[Bench]:
        """Lend the bench, set to `state` or else to the chains' start."""
        self._check(state)
        with self._lock:
            bench, self._bench = self._bench, None
            if bench is None or state is None:
                bench = self._built()
            bench.start() if state is None else bench.restore(state)
            yield bench
            self._bench = bench  # Not after an error, which may have left it half written.

    def completed(self, state: State, k: int, columns: Sequence[int]) -> Completer:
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
"""Changes a bench. One that needs donors also takes them."""


def advanced(
    orders: Sequence[Order],
    question: Callable[[Bench], Any],
    partition: Partition,
    before: tuple[State | None, Any],
    donors: Any = None,
) -> tuple[State, Any]:
    """Carry out `orders`, the first with any `donors`. Return the new state and an answer."""
    with partition.at(before[0]) as bench:
        for at, order in enumerate(orders):
            order(bench) if at or donors is None else order(bench, donors)
        answer = question(bench)
        return bench.state(partition.gaps), answer
