"""Starting the chains, and sweeping them through a plan."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu import draw_kernels
from fcs.backends.placement import beside
from fcs.backends.table import Table
from fcs.engine.batch import Batch, Memory
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.progress import Progress
from fcs.engine.starts import Known, chain_keys, random_values
from fcs.engine.workers import Workers
from fcs.threads import single_threaded_blas

_STARTS = -2
# What gathering one value and writing it back costs, in multiplications.
_UPKEEP = 12
_STEP_UPKEEP = 20_000  # And what the calls of one step cost, whatever its size.


@dataclass(frozen=True)
class Position:
    """Where the chains stand.

    Every cell that is not `known` starts from a random observed value. `is_started` says that
    those need no warm-up. Chains are numbered from `first`.
    """

    seed: int
    memory: list[Memory]
    iteration: int = 0
    known: Known | None = None
    is_started: bool = False
    first: int = 0


@dataclass(frozen=True)
class Outcome:
    """The (chains, rows) cells of each column by slot, and what the run recorded.

    `moments` holds means, then variances, of the requested cells: (2, sweeps, chains, columns).
    """

    cells: dict[int, np.ndarray]
    memory: list[Memory]
    moments: np.ndarray
    events: list[Event]


def sample(plan: Plan, start: Position, n_sweeps: int, show: bool, n_threads: int) -> Outcome:
    """Run `n_sweeps` iterations of every chain."""
    m = len(start.memory)
    check_capacity(plan, m)
    with (
        single_threaded_blas(),
        Progress(n_sweeps * m * len(plan.sweep), show) as progress,
        Workers(plan, m, n_threads) as workers,
    ):
        table = Table(plan.fields, len(plan.data), workers.spread)
        run = Run(plan, start, n_sweeps, workers, progress, table)
        sizes = [own.stop - own.start for own in workers.batches]
        workers.drain(list(map(run.sweeps, workers.batches)), sizes, max(n_sweeps, 1))
    return run.outcome()


def take_steps(
    plan: Plan,
    start: Position,
    n_sweeps: int,
    run: Callable[[Step | Derivation, int], None],
    refresh: Callable[[], None],
) -> Iterator[int]:
    """Run each step with its iteration, in order, and yield the number of each finished sweep."""
    # Derived columns are kept where known: post may have edited them.
    for derivation in plan.derivations:
        if not (start.iteration and derivation.slots[0] in (start.known or ())):
            run(derivation, 0)
    for step in plan.warm_up if n_sweeps and not start.is_started else ():
        run(step, 0)
    for sweep in range(n_sweeps):
        refresh()
        for step in plan.sweep:
            run(step, start.iteration + sweep + 1)
        yield sweep


class Run:
    """The table and all chains' cells, which each batch advances in its own slice."""

    def __init__(
        self,
        plan: Plan,
        start: Position,
        n_sweeps: int,
        workers: Workers,
        progress: Progress,
        table: Table,
    ) -> None:
        self.plan, self.start, self.n_sweeps = plan, start, n_sweeps
        self.workers, self.progress = workers, progress
        m = len(start.memory)
        self.keys = chain_keys(start.seed, range(start.first, start.first + m))
        self.memory = copy.deepcopy(start.memory)
        self.table = table
        self.cells = np.zeros((m, table.cell_starts[-1]))
        counted = np.zeros(table.cell_starts[-1], dtype=bool)
        for slot in plan.requested:
            counted[table.cells_of(slot)] = plan.requested_cells(slot)
        self.counted = table.backend.put(counted)
        self.tracked = worth_tracking(plan, table)
        self.moments = np.empty((2, n_sweeps, m, len(table.widths)))
        self.events: list[Event] = []

    def batch(self, own: slice) -> Batch:
        chains = Chains(
            self.table,
            own.stop - own.start,
            self.tracked,
            self.workers.spread,
            self.workers.n_sharing,
        )
        return Batch(self.plan, chains, own.start, self.keys[own], self.memory[own], self.events)

    def keep(self, cells: np.ndarray, own: slice) -> None:
        """Take over a finished batch's cells."""
        if len(cells) == len(self.cells):
            self.cells = cells
        else:
            self.cells[own] = cells

    def sweeps(self, own: slice) -> Iterator[None]:
        """Start the chains `own` and advance them, with a pause between sweeps."""
        plan, start, batch = self.plan, self.start, self.batch(own)
        chains, cells = batch.chains, batch.chains.cells
        list(self.workers.spread(functools.partial(_start, batch, start, own), plan.fields))

        steps = [step for step in plan.sweep if isinstance(step, Step) and chains.n_threads > 1]
        following: dict[Step | Derivation, Step] = dict(pairwise(steps + steps[:1]))

        def run(step: Step | Derivation, iteration: int) -> None:
            self.workers.check()
            if step in following:
                batch.look_ahead(following[step])
            batch.run(step, iteration)
            self.progress.advance(len(cells) * (iteration > 0))

        for sweep in take_steps(plan, start, self.n_sweeps, run, chains.refresh):
            moments = self.table.backend.moments(
                cells, self.table.cell_starts, self.counted, chains.spread
            )
            self.moments[:, sweep, own] = moments
            if sweep + 1 < self.n_sweeps:
                yield
        chains.prefetch_queue.clear()
        self.keep(cells, own)

    def outcome(self) -> Outcome:
        plan = self.plan
        slots = [slot for slot in plan.fields if slot < len(plan.columns)]
        events = [event._replace(im=event.im + self.start.first) for event in self.events]
        return Outcome(
            {slot: self.cells[:, self.table.cells_of(slot)] for slot in slots},
            self.memory,
            self.moments[..., list(plan.requested)],
            sorted(events, key=lambda event: (event.it, event.im)),
        )


def _start(batch: Batch, start: Position, chains: slice, slot: int) -> None:
    table, field = batch.table, batch.plan.fields[slot]
    rows, own = table.cell_rows[slot], batch.chains.cells[:, table.cells_of(slot)]
    if slot >= len(batch.plan.columns) or not len(rows):
        return
    observed = table.panel.values[slot].take(batch.training_rows(slot))
    keys = draw_kernels.subkeys(draw_kernels.subkeys(batch.keys, _STARTS), field.stream + slot)
    step = max(1, table.backend.cache_bytes // (1024 * len(keys)))
    for first in range(0, len(rows), step):
        some = slice(first, first + step)
        own[:, some] = random_values(observed, keys, rows[some], table.backend)
    for known_rows, numbers in (start.known or {}).get(slot, ()):
        _, here, there = np.intersect1d(field.rows, known_rows, True, return_indices=True)
        given = beside((numbers[chains] if len(numbers) > 1 else numbers)[:, there], own)
        here = beside(here, own)
        own[:, here] = np.where(np.isnan(given), own[:, here], given)


def worth_tracking(plan: Plan, table: Table) -> np.ndarray:
    """Return the slots whose cross-products the chains should keep: all in use, or none.

    They pay where the steps share most of their predictors and have few rows to impute.
    """
    steps = [step for step in plan.sweep if isinstance(step, Step)]
    in_use = np.zeros(len(table.widths), dtype=bool)
    for step in (*steps, *(one for one in plan.warm_up if isinstance(one, Step))):
        in_use[step.regression.slots] = True
    n, width = table.n_rows, table.widths[in_use].sum() + 1
    saving = -n * width**2 / 2
    for step in steps:
        slot = step.regression.slot
        n_cells = len(plan.fields[slot].rows)
        own = table.widths[step.regression.predictors].sum() + table.widths[slot] + 1
        is_whole = not (step.groups or step.gate) and step.regression.weights is None
        if is_whole and plan.trainable is None and 2 * n_cells <= n:
            saving += (n - n_cells) * own * (own / 2 + _UPKEEP / 4)
        saving -= n_cells * width * _UPKEEP / 2 + _STEP_UPKEEP
    return np.flatnonzero(in_use & (saving > 0))
