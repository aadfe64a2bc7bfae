"""Dividing a run among threads: by batches of chains, or on long tables by blocks of rows."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fcs.plan.steps import Plan, Step

# Under this many values read a step, the threads would mostly wait for the interpreter.
_THREADED_WORK = 200_000
# Past this many values a table leaves the cache, and all chains should share each pass over it.
_CACHED_VALUES = 4_000_000
_LONG_ROWS = 65_536
_BATCH_BYTES = 1 << 30
_MOST_CHAINS = 32


class _Stopped(BaseException):
    """Unwinds a thread after another has failed, or after Ctrl-C."""


class Workers:
    """A pool of threads for one run, and the `batches` of chains that suit it."""

    def __init__(self, plan: Plan, m: int, n_threads: int) -> None:
        n_rows = len(plan.data)
        steps = [step for step in plan.sweep if isinstance(step, Step)]
        widest = max((len(step.regression.predictors) + 1 for step in steps), default=1)
        if n_rows * (widest + 10) * m < _THREADED_WORK * 2:
            n_threads = 1
        is_long = n_rows >= _LONG_ROWS and n_rows * len(plan.fields) > _CACHED_VALUES
        self._by_rows = n_threads > 1 and (is_long or m < n_threads)
        self._n_threads = n_threads
        width = sum(field.width for field in plan.fields.values()) + 1
        size = min(_MOST_CHAINS, _BATCH_BYTES // (24 * n_rows + 64 * width**2))
        size = max(1, min(size, m if self._by_rows else m // n_threads))
        edges = np.linspace(0, m, -(-m // size) + 1).round().astype(int).tolist()
        self.batches = [slice(start, stop) for start, stop in pairwise(edges)]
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
            yield from self._pool.map(function, items)
            return
        for item in items:
            self.check()
            yield function(item)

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
                next(jobs[job])

        running = [self._pool.submit(work) for _ in range(self._n_threads)]
        while running:
            # Windows delivers Ctrl-C only between waits.
            done, waiting = wait(running, 0.2, FIRST_EXCEPTION)
            for future in done:
                future.result()
            running = list(waiting)
