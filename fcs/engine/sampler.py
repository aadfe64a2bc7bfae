"""The sampler for a table in this process's memory, which runs batches of chains in threads."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.table import Table
from fcs.engine.batch import Batch, chain_keys, worth_tracking
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.scheduler import ChainState, sweeps
from fcs.engine.thread_pool import ThreadPool
from fcs.threads import single_threaded_blas


@contextmanager
def in_threads(plan: Plan, m: int, n_threads: int) -> Iterator["TableSampler"]:
    """The default `Engine`."""
    check_capacity(plan, m)
    with single_threaded_blas(), ThreadPool(plan, m, n_threads) as pool:
        yield TableSampler(plan, Table(plan.fields, len(plan.data), pool.spread), pool)


class TableSampler:
    """Advances each of the pool's batches of chains over the one table."""

    def __init__(self, plan: Plan, table: Table, pool: ThreadPool) -> None:
        self.plan, self.table, self.pool = plan, table, pool
        self._tracked = worth_tracking(plan, table)
        counted = np.zeros(table.cell_starts[-1], dtype=bool)
        for slot in plan.requested:
            counted[table.cells_of(slot)] = plan.requested_cells(slot)
        self._counted = table.backend.put(counted)
        self._columns = [slot for slot in plan.fields if slot < len(plan.columns)]

    def advance(self, state: ChainState, n_sweeps: int, tick: Callable[[int], Any]) -> ChainState:
        plan, table, pool, m = self.plan, self.table, self.pool, len(state.memory)
        memory, events = copy.deepcopy(state.memory), list[Event]()
        cells = np.zeros((m, table.cell_starts[-1]))
        moments = np.empty((2, n_sweeps, m, len(table.widths)))

        def advance_batch(own: slice) -> Iterator[None]:
            nonlocal cells
            self._prepare(cells[own])
            batch = self._start(state, own, memory)
            chains, run = batch.chains, self._runner(batch, tick)
            for sweep in sweeps(plan, state, n_sweeps, run, chains.refresh):
                moments[:, sweep, own] = table.backend.moments(
                    chains.cells, table.cell_starts, self._counted, chains.spread
                )
                if sweep + 1 < n_sweeps:
                    yield
            chains.prefetch_queue.clear()
            events.extend(batch.events)
            cells = self._collect(chains.cells, cells, own)

        sizes = [own.stop - own.start for own in pool.batches]
        pool.drain(list(map(advance_batch, pool.batches)), sizes, max(n_sweeps, 1))
        by_slot = {
            slot: [(plan.fields[slot].rows, cells[:, table.cells_of(slot)])]
            for slot in self._columns
        }
        return state.after(memory, by_slot, moments[..., list(plan.requested)], events)

    def _start(self, state: ChainState, own: slice, memory: list[Any]) -> Batch:
        pool, numbers = self.pool, range(state.first + own.start, state.first + own.stop)
        chains = Chains(self.table, len(numbers), self._tracked, pool.spread, pool.n_sharing)
        batch = Batch(self.plan, chains, chain_keys(state.seed, numbers), memory[own], numbers[0])
        if state.iteration:
            batch.undrawn.clear()
        known = state.share(own).cells
        list(pool.spread(lambda slot: batch.start(slot, known.get(slot, ())), self._columns))
        return batch

    def _runner(self, batch: Batch, tick: Callable[[int], Any]) -> Callable[[Any, int], None]:
        run_step = self._step_runner(batch)
        is_shared = batch.chains.n_threads > 1
        steps = [step for step in self.plan.sweep if is_shared and isinstance(step, Step)]
        following: dict[Step | Derivation, Step] = dict(pairwise(steps + steps[:1]))

        def run(step: Step | Derivation, iteration: int) -> None:
            self.pool.check()
            if step in following:
                batch.prefetch(following[step])
            run_step(step, iteration)
            tick(len(batch.keys) * (iteration > 0))

        return run

    # A device overrides these three.

    def _step_runner(self, batch: Batch) -> Callable[[Step | Derivation, int], None]:
        return batch.run

    def _prepare(self, cells: np.ndarray) -> None:
        """Get ready to collect into `cells`."""

    def _collect(self, found: np.ndarray, cells: np.ndarray, own: slice) -> np.ndarray:
        """Return all chains' `cells`, with those that the batch `own` has `found`."""
        if len(found) == len(cells):
            return found
        cells[own] = found
        return cells
