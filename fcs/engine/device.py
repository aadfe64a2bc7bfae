"""Running a plan where the table's rows live in a device's memory."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cuda.array_backend import ArrayBackend
from fcs.backends.cuda.cupy_backend import Cuda
from fcs.backends.protocol import on_host
from fcs.backends.table import Table
from fcs.engine.batch import Batch
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.sampler import TableSampler, ThreadPool, even_batches
from fcs.engine.scheduler import ChainState
from fcs.errors import FcsValueError
from fcs.kit import is_portable
from fcs.threads import single_threaded_blas

_MOST_CHAINS = 1024
_HOST_BYTES = 1 << 30
_PAGE = 512


def backend_of(device: Any) -> ArrayBackend:
    """The back end for the argument `device`."""
    if isinstance(device, ArrayBackend):
        return device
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


@contextmanager
def on_device(plan: Plan, m: int, backend: ArrayBackend, n_threads: int) -> Iterator[TableSampler]:
    """The `Engine` that runs one batch of chains after another on `backend`."""
    check_capacity(plan, m)
    with (
        backend.card,
        single_threaded_blas(),
        ThreadPool(plan, m, 1) as pool,
        ThreadPoolExecutor(n_threads, "fcs") as host,
    ):
        pool.batches = _batches(plan, m, backend)
        yield _DeviceSampler(plan, backend, pool, host)


def _batches(plan: Plan, m: int, backend: ArrayBackend) -> list[slice]:
    """As few batches as fit in the device's free memory; an error if no chain does."""
    n_rows, fields = len(plan.data), plan.fields.values()
    n_cells, block = sum(len(one.rows) for one in fields), min(n_rows, backend.block_rows)
    width = sum(one.width for one in fields) + 1
    n_levels = max((one.n_levels for one in fields), default=0)
    # The table and a step's copy of its rows; then a chain's cells, scores and likelihood terms.
    table = 8 * (2 * (max(plan.fields, default=0) + 2) * n_rows + 2 * n_cells)
    table += min(backend.cache_bytes, 8 * table)
    each = 8 * (n_cells + (5 + 2 * n_levels) * n_rows + 8 * n_levels * block)
    each += (1 + n_levels) * backend.work_bytes(n_rows, width)
    free = backend.free_bytes()
    if table + each > free:
        raise FcsValueError(
            f"This run needs {(table + each) / 2**30:.1f} GiB on the device even for one chain at "
            f"a time, but {free / 2**30:.1f} GiB are free. Use device='cpu', or fewer columns."
        )
    size = int(min(_MOST_CHAINS, (free - table) / each, max(1, _HOST_BYTES / (64 * width**2))))
    return even_batches(m, -(-m // size))


def _why_on_host(step: Step | Derivation) -> str:
    """What keeps a step from the device, or nothing."""
    if step.posts:
        return "it has a post function"
    if isinstance(step, Derivation):
        return "" if step.rule.arithmetic else "it is more than arithmetic on numeric columns"
    if not is_portable(step.choice.method):
        return "its method works on host arrays"
    regression = step.regression
    asked: dict[str, object] = {"by": step.groups or None, "only_if": step.gate}
    asked |= {"weights": regression.weights, "bounds": regression.limits}
    return next((f"it uses {name}" for name, given in asked.items() if given is not None), "")


def _host_events(plan: Plan) -> Iterator[Event]:
    for step in dict.fromkeys(plan.sweep):
        if not (why := _why_on_host(step)):
            continue
        message = f"ran on the host, because {why}"
        if isinstance(step, Step):
            yield Event(0, 0, step.regression.column.label, step.choice.name, message)
        else:
            label = step.column.label if step.column else ""
            yield Event(0, 0, label, "passive", f"{step.title} {message}")


class _DeviceSampler(TableSampler):
    def __init__(
        self, plan: Plan, backend: ArrayBackend, pool: ThreadPool, host: ThreadPoolExecutor
    ) -> None:
        super().__init__(plan, Table(plan.fields, len(plan.data), host.map, backend), pool)
        self._backend, self._host = backend, host
        self._host_table = functools.cache(functools.partial(Table, plan.fields, len(plan.data)))

    def advance(self, state: ChainState, n_sweeps: int, tick: Callable[[int], Any]) -> ChainState:
        events = [] if state.iteration else list(_host_events(self.plan))
        state = super().advance(state, n_sweeps, tick)
        return dataclasses.replace(state, events=[*events, *state.events])

    def _step_runner(self, batch: Batch) -> Callable[[Step | Derivation, int], None]:
        return _HostFallback(batch, self._host_table).run

    def _prepare(self, cells: np.ndarray) -> None:
        """The host maps the result's pages while the device works."""
        self._mapped = self._host.map(lambda own: own[::_PAGE].fill(0), cells)

    def _collect(self, found: np.ndarray, cells: np.ndarray, own: slice) -> np.ndarray:
        list(self._mapped)
        self._backend.fetch(found, cells[own])
        return cells


class _HostFallback:
    """Hands the steps that the device cannot take to a copy of its batch on the host."""

    def __init__(self, batch: Batch, host_table: Callable[[], Table]) -> None:
        self._batch, self._host_table = batch, host_table
        self._stale = set(batch.plan.fields)  # The slots that the host has yet to fetch.

    @functools.cached_property
    def _on_host(self) -> Batch:
        batch = self._batch
        chains = Chains(self._host_table(), len(batch.keys))
        twin = Batch(batch.plan, chains, batch.keys, batch.memory, batch.first)
        twin.undrawn, twin.events = batch.undrawn, batch.events
        return twin

    def run(self, step: Step | Derivation, iteration: int) -> None:
        batch = self._batch
        if not _why_on_host(step):
            batch.run(step, iteration)
            self._stale.update(step.slots)
            return
        for slot in set(self._stale) if step.posts else self._stale & step.reads:
            self._on_host.cells_of(slot)[:] = on_host(batch.cells_of(slot))
            self._stale.remove(slot)
        self._on_host.run(step, iteration)
        for slot in step.slots:
            values = batch.table.backend.put(self._on_host.cells_of(slot))
            batch.chains.write(slot, batch.select_cells(step.slots), values)
            self._stale.discard(slot)
