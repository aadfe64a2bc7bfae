"""Dividing a run among threads: by batches of chains, or on long tables by blocks of rows."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fcs.backends.cpu.backend import CPU
from fcs.engine.plan.steps import Plan, Step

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

        running = [self._pool.submit(work) for _ in range(self._n_threads)]
        while running:
            # Windows delivers Ctrl-C only between waits.
            done, waiting = wait(running, 0.2, FIRST_EXCEPTION)
            for future in done:
                future.result()
            running = list(waiting)
