"""Running a plan where the table's rows live in a device's memory."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cuda.array_backend import Stock
from fcs.backends.placement import on_host
from fcs.backends.table import Table
from fcs.engine.batch import Batch
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.progress import Progress
from fcs.engine.sampler import Outcome, Position, Run
from fcs.engine.starts import even_batches
from fcs.engine.workers import Workers
from fcs.errors import FcsValueError
from fcs.kit import is_portable
from fcs.threads import single_threaded_blas

_MOST_CHAINS = 1024
_HOST_BYTES = 1 << 30
_PAGE = 512


def sample_on(
    plan: Plan, start: Position, n_sweeps: int, show: bool, backend: Stock, n_threads: int
) -> Outcome:
    """Like `sample`, with one batch of chains after another on `backend`."""
    m = len(start.memory)
    check_capacity(plan, m)
    with (
        backend.card,
        single_threaded_blas(),
        Progress(n_sweeps * m * len(plan.sweep), show) as progress,
        Workers(plan, m, 1) as workers,
        ThreadPoolExecutor(n_threads, "fcs") as pool,
    ):
        batches = _batches(plan, m, backend)
        table = Table(plan.fields, len(plan.data), pool.map, backend)
        run = _DeviceRun(plan, start, n_sweeps, workers, progress, table)
        for own in batches:
            # The host maps the result's pages while the device works.
            run.mapped = pool.map(_touch, run.cells[own])
            for _ in run.sweeps(own):
                pass
    outcome = run.outcome()
    return dataclasses.replace(outcome, events=[*_host_events(plan, start), *outcome.events])


def _touch(cells: np.ndarray) -> None:
    cells[::_PAGE] = 0


def _batches(plan: Plan, m: int, backend: Stock) -> list[slice]:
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


def _host_events(plan: Plan, start: Position) -> Iterator[Event]:
    for step in dict.fromkeys(plan.sweep) if not start.iteration else ():
        if not (why := _why_on_host(step)):
            continue
        message = f"ran on the host, because {why}"
        if isinstance(step, Step):
            yield Event(0, 0, step.regression.column.label, step.choice.name, message)
        else:
            label = step.column.label if step.column else ""
            yield Event(0, 0, label, "passive", f"{step.title} {message}")


class _DeviceRun(Run):
    mapped: Iterator[None]

    @functools.cached_property
    def host_table(self) -> Table:
        return Table(self.plan.fields, len(self.plan.data))

    def batch(self, own: slice) -> Batch:
        return _DeviceBatch(self, own, Chains(self.table, own.stop - own.start, self.tracked))

    def keep(self, cells: np.ndarray, own: slice) -> None:
        list(self.mapped)
        cast(Stock, self.table.backend).fetch(cells, self.cells[own])


class _DeviceBatch(Batch):
    """Hands the steps that the device cannot take to a twin on the host."""

    def __init__(self, run: _DeviceRun, own: slice, chains: Chains) -> None:
        super().__init__(run.plan, chains, own.start, run.keys[own], run.memory[own], run.events)
        self._run = run
        self._newer = set(run.plan.fields)

    @functools.cached_property
    def _twin(self) -> Batch:
        chains = Chains(self._run.host_table, len(self.keys), np.arange(0))
        twin = Batch(self.plan, chains, self.first, self.keys, self.memory, self.events)
        twin._undrawn = self._undrawn
        return twin

    def run(self, step: Step | Derivation, iteration: int) -> None:
        if not _why_on_host(step):
            super().run(step, iteration)
            self._newer.update(step.slots)
            return
        cells, table = self._twin.chains.cells, self.table
        for slot in set(self._newer) if step.posts else self._newer & step.reads:
            cells[:, table.cells_of(slot)] = on_host(self.chains.cells[:, table.cells_of(slot)])
            self._newer.remove(slot)
        self._twin.run(step, iteration)
        for slot in step.slots:
            values = table.backend.put(cells[:, table.cells_of(slot)])
            self.chains.write(slot, self._cells(step.slots, slot, np.array(step.slots)), values)
            self._newer.discard(slot)
