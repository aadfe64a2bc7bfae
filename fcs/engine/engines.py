"""Choosing where a run's work is done."""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fcs.engine.plan.steps import Plan
from fcs.engine.sampler import Outcome, Position, sample
from fcs.errors import FcsValueError
from fcs.threads import thread_count

if TYPE_CHECKING:
    from fcs.backends.cuda.array_backend import Stock

Engine = Callable[[Plan, Position, int, bool], Outcome]
"""Advances a plan's chains by some sweeps, with or without a progress bar."""


def engine_for(n_jobs: int | None, device: Any = "cpu", executor: Any = None) -> Engine:
    """Check the arguments of `mice` that say where to run, before any work."""
    n_threads = thread_count(n_jobs)
    if executor is not None:
        from fcs.engine.executor_chains import sample_across
        from fcs.engine.executors import Crew

        if device != "cpu":
            raise FcsValueError("The workers of an executor use their CPUs. Leave out device.")
        each = 1 if n_jobs is None else n_threads
        return functools.partial(sample_across, crew=Crew(executor), n_threads=each)
    if device == "cpu":
        return functools.partial(sample, n_threads=n_threads)
    from fcs.backends.cuda.array_backend import Stock
    from fcs.engine.device import sample_on

    backend = device if isinstance(device, Stock) else backend_of(device)
    return functools.partial(sample_on, backend=backend, n_threads=n_threads)


def backend_of(device: Any) -> "Stock":
    from fcs.backends.cuda.cupy_backend import Cuda

    if not isinstance(device, str) or not (found := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise FcsValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', not {device!r}.")
    try:
        import cupy
    except ImportError:
        raise FcsValueError(
            f"device={device!r} needs CuPy. Install the build for your CUDA version, with the "
            "extra cuda12 or cuda13, or use device='cpu'."
        ) from None
    try:
        count, problem = cupy.cuda.runtime.getDeviceCount(), ""
    except RuntimeError as error:
        count, problem = 0, f" ({error})"
    if int(found[1] or 0) >= count:
        raise FcsValueError(
            f"device={device!r}, but CUDA finds {count} GPUs{problem}. Use device='cpu'."
        )
    return Cuda(cupy, cupy.cuda.Device(found[1] and int(found[1])))
