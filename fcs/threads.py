"""How many threads a call may use, and BLAS held to one while it runs."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded before the controller looks.
from threadpoolctl import ThreadpoolController

from fcs.errors import FcsValueError


def thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and -1 mean the cores available, -2 all but one, and so on."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise FcsValueError(f"n_jobs must be a positive whole number or None, not {n_jobs!r}.")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) + 1 + (n_jobs or -1))


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


class _BlasLimit:
    """The limit is process-wide, so overlapping calls share it and the last one lifts it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.limiter: Any = None


_limit = _BlasLimit()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread, so that its sums do not depend on the cores in use."""
    with _limit.lock:
        if _limit.holders == 0:
            _limit.limiter = _controller().limit(limits=1, user_api="blas")
        _limit.holders += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.holders -= 1
            if _limit.holders == 0:
                _limit.limiter.restore_original_limits()
