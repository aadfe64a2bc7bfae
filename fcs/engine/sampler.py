"""The sampler for a table in this process's memory, which runs batches of chains in threads."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu.backend import CPU
from fcs.backends.table import Table
from fcs.engine.batch import Batch, chain_keys, worth_tracking
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.scheduler import ChainState, sweeps
from fcs.threads import single_threaded_blas

# Under this many values read a step, the threads would mostly wait for the interpreter.
_THREADED_WORK = 400_000
# Past this many values a table leaves the cache, and all chains should share each pass over it.
_CACHED_VALUES = 4_000_000
_LONG_ROWS = 65_536
# With fewer rows a predictor, each chain's own matrices take most of a step.
_WIDE = 50
_BATCH_BYTES = 2 << 30
_MOST_CHAINS = 32
_WAVE = 8

# glibc returns freed memory to the system, to fault it in again at the next step, until it has
# seen one large block freed (M_MMAP_THRESHOLD in mallopt(3)). This block is never touched.
np.empty(31 << 20, np.uint8)


@contextmanager
def in_threads(plan: Plan, m: int, n_threads: int) -> Iterator["TableSampler"]:
    """The default `Engine`."""
    check_capacity(plan, m)
    with single_threaded_blas(), ThreadPool(plan, m, n_threads) as pool:
        yield TableSampler(plan, Table(plan.fields, len(plan.data), pool.spread), pool)


class TableSampler:
    """Advances each of the pool's batches of chains over the one table."""

    def __init__(self, plan: Plan, table: Table, pool: "ThreadPool") -> None:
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


def even_batches(m: int, count: int) -> list[slice]:
    edges = np.linspace(0, m, count + 1).round().astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


class _Stopped(BaseException):
    """Unwinds a thread after another has failed, or after Ctrl-C."""


class ThreadPool:
    """A pool of threads for one run, and the `batches` of chains that suit it.

    `n_sharing` threads work within each step.
    """

    def __init__(self, plan: Plan, m: int, n_threads: int) -> None:
        n_rows = len(plan.data)
        steps = [step for step in plan.sweep if isinstance(step, Step)]
        widest = max((len(step.regression.predictors) + 1 for step in steps), default=1)
        if n_rows * (widest + 10) * m < _THREADED_WORK:
            n_threads = 1
        is_long = n_rows >= _LONG_ROWS and n_rows * len(plan.fields) > _CACHED_VALUES
        # Equal batches keep the threads busy; a few unequal ones do not.
        busy = m / -(-m // n_threads)
        n_blocks = CPU.block_count(n_rows, widest)
        is_wide = m > 1 and n_rows < _WIDE * widest
        is_uneven = busy < 0.9 * min(n_threads, n_blocks) and not is_wide
        self._by_rows = n_threads > 1 and (is_long or is_uneven)
        self._n_threads, self.n_sharing = n_threads, n_threads if self._by_rows else 1
        width = sum(field.width for field in plan.fields.values()) + 1
        size = min(_MOST_CHAINS, _BATCH_BYTES // (24 * n_rows + 64 * width**2))
        size = max(1, min(size, m if self._by_rows else -(-m // n_threads)))
        self.batches = even_batches(m, -(-m // size))
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(n_threads, "fcs")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)

    def check(self) -> None:
        if self._stop.is_set():
            raise _Stopped

    def spread(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Like `map`, for the blocks or chains within one step."""
        items = list(items)
        if self._by_rows and len(items) > 1:
            # Waves bound the results that wait to be summed.
            wave = _WAVE * self._n_threads
            for first in range(0, len(items), wave):
                yield from self._shared(function, items[first : first + wave])
            return
        for item in items:
            self.check()
            yield function(item)

    def _shared(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        """The caller works too, and is woken once: waking a thread costs as much as a block."""
        results: list[Any] = [None] * len(items)
        turns = iter(range(len(items)))

        def work() -> None:
            for turn in turns:
                self.check()
                results[turn] = function(items[turn])

        helpers = [self._pool.submit(work) for _ in range(min(self._n_threads, len(items)) - 1)]
        work()
        for helper in helpers:
            # One that has not begun is not waited for, so a call from within a call cannot block.
            if not helper.cancel():
                helper.result()
        return results

    def drain(self, jobs: Sequence[Iterator[Any]], costs: Sequence[int], length: int) -> None:
        """Advance each of `jobs` `length` times, always the one with most work left."""
        if self._by_rows or self._n_threads == 1:
            for job in jobs:
                for _ in job:
                    pass
            return
        left, lock = dict.fromkeys(range(len(jobs)), length), threading.Lock()

        def work() -> None:
            job, turns = -1, 0
            while True:
                with lock:
                    if turns:
                        left[job] = turns
                    if not left:
                        return
                    job = max(left, key=lambda one: left[one] * costs[one])
                    turns = left.pop(job) - 1
                next(jobs[job], None)

        with lock:  # No job runs until the pool knows every thread that it must join.
            running = [self._pool.submit(work) for _ in range(self._n_threads)]
        while running:
            # Windows delivers Ctrl-C only between waits.
            done, waiting = wait(running, 0.2, FIRST_EXCEPTION)
            for future in done:
                future.result()
            running = list(waiting)
