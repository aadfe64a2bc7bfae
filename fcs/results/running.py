"""Running a record's chains to the end: pauses to judge and save them, and their warnings."""

import dataclasses
import functools
import math
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, Self

from fcs.engine.capacity import check_memory
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.steps import Event, Plan
from fcs.engine.record import Record
from fcs.engine.sampler import in_threads
from fcs.engine.scheduler import Cells, Engine
from fcs.errors import FcsValueError, listed, warn
from fcs.io.placeholders import check_present
from fcs.results import stopping
from fcs.threads import thread_count

# What differs between messages of one cause: the group, lists of quoted names, and numbers.
_GROUP = re.compile(r"^within .*? (?=(?:has|is|holds) )")
_DETAIL = r"""(?:'[^']*'|"[^"]*"|-?\d[\w.:+%-]*|True|False)"""
_DETAILS = re.compile(rf"{_DETAIL}(?:, {_DETAIL})*(?: and \d+ more(?: like it)?)?")
# A checkpoint is written at most this often, and takes at most a twentieth of the time.
_LEAST_SECONDS = 1.0
_WORK_PER_SAVE = 20
_PATIENCE_SECONDS = 2.0


def engine_for(n_jobs: int | None, device: Any = "cpu", executor: Any = None) -> Engine:
    """Check the arguments of `mice` that say where to run, before any work."""
    n_threads = thread_count(n_jobs)
    if executor is not None:
        from fcs.engine.executors import WorkerPool, on_workers

        if device != "cpu":
            raise FcsValueError("The workers of an executor use their CPUs. Leave out device.")
        each = 1 if n_jobs is None else n_threads
        return functools.partial(on_workers, workers=WorkerPool(executor), n_threads=each)
    if device == "cpu":
        return functools.partial(in_threads, n_threads=n_threads)
    from fcs.engine.device import backend_of, on_device

    return functools.partial(on_device, backend=backend_of(device), n_threads=n_threads)


def resume(old: Record, maxit: int | str, engine: Engine, show: bool) -> Record:
    """Continue from the imputations that `old` holds."""
    if old.closed:
        raise FcsValueError(f"This run cannot continue, because {old.closed}. Iterate before that.")
    if maxit == 0:
        return old
    check_present(old.settings)
    plan = build_plan(old.data, old.settings)
    told = set(old.events)
    fresh = [event for event in plan.events if event not in told]
    announce(fresh)
    old = dataclasses.replace(old, outline=plan.outline, events=(*old.events, *fresh))
    return run_until(old, plan, maxit, engine, show)


def run_until(
    old: Record,
    plan: Plan,
    maxit: int | str,
    engine: Engine,
    show: bool,
    *,
    starts: Cells | None = None,
    save: Callable[[Record], None] | None = None,
    saved: Record | None = None,
    counts: Mapping[Hashable, int] | None = None,
) -> Record:
    """Advance `old` by `maxit` iterations or until it mixes, pausing now and then to `save`.

    Pauses change nothing, since 2 + 1 iterations equal 3. `starts` are the user's starting values,
    and `saved` is this same run as it was last saved. `counts` are the numbers of imputed cells,
    if the plan's table has only some of the rows.
    """
    if is_auto := isinstance(maxit, str):
        stops = stopping.looks(old.m)
    else:
        stops = [int(maxit)]
        traces = 16 * stops[0] * old.m * len(plan.fields)
        check_memory(traces, f"Tracing {maxit:,} iterations", "Lower maxit, or use maxit='auto'.")
    record, pace, steps = saved or old, _Pace(save), old.m * len(plan.sweep)
    state, done = record.state(plan), record.iteration - old.iteration
    if starts and not saved:
        state = dataclasses.replace(state, cells=starts)
    unmixed: Mapping[Hashable, float] = {}
    # Without steps the engine computes no cross-products, which a dry run would never use.
    needed = plan if maxit else dataclasses.replace(plan, sweep=())
    with engine(needed, old.m) as sampler, _Progress((stops[-1] - done) * steps, show) as progress:
        for stop in (stop for stop in stops if stop >= done):
            while done < stop or record is old:
                count = min(stop - done, pace.n_sweeps)
                state = sampler.advance(state, count, progress.advance)
                record, done = record.with_history(plan, state), done + count
                if pace.is_due(count):
                    record = saved = pace.save(functools.partial(record.with_cells, plan, state))
            if not is_auto or not (unmixed := stopping.unmixed(record, done)):
                break
    del sampler  # The table makes room for the decoded cells.
    if record is not saved:
        record = pace.save(functools.partial(record.with_cells, plan, state))
    announce(record.events[len(old.events) :])
    own = {plan.columns[slot].label: len(plan.fields[slot].rows) for slot in plan.requested}
    return _with_mixing_event(record, counts or own, unmixed)


def _with_mixing_event(
    record: Record, counts: Mapping[Hashable, int], unmixed: Collection[Hashable]
) -> Record:
    """Warn of chains that have not mixed, in place of any earlier such event."""
    events = [event for event in record.events if event.meth != stopping.MIXING]
    if event := stopping.mixing_event(record, counts, unmixed):
        events.append(event)
        announce([event])
    return dataclasses.replace(record, events=tuple(events))


class _Pace:
    """Saves after the first sweep, and then as often as is cheap; `n_sweeps` may run till then."""

    def __init__(self, save: Callable[[Record], None] | None) -> None:
        self._save, self._seconds_each = save, math.inf
        self._started = self._due = time.monotonic()

    @property
    def n_sweeps(self) -> int:
        if not self._save:
            return sys.maxsize
        return max(1, math.ceil((self._due - self._started) / self._seconds_each))

    def is_due(self, n_sweeps: int) -> bool:
        """Whether to save after these sweeps."""
        now = time.monotonic()
        self._seconds_each = max(now - self._started, 1e-6) / max(n_sweeps, 1)
        self._started = now
        return self._save is not None and now >= self._due

    def save(self, decode: Callable[[], Record]) -> Record:
        before, record = time.monotonic(), decode()
        if self._save:
            self._save(record)
        self._started = now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - before))
        return record


class _Progress:
    """A progress bar that appears only once a run has proved long."""

    def __init__(self, total: int, enabled: bool) -> None:
        self._total, self._done = total, 0
        self._due = time.monotonic() + _PATIENCE_SECONDS if enabled else float("inf")
        self._bar: Any = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            if self._bar is not None:
                self._bar.update(steps)
            elif time.monotonic() > self._due:
                from tqdm import tqdm

                # tqdm's monitor is a thread, whose stack and heap count against a memory cap.
                bar = type("tqdm", (tqdm,), {"monitor_interval": 0})
                self._bar = bar(total=self._total, initial=self._done, desc="mice", unit="step")


def announce(events: Iterable[Event]) -> None:
    """Give the first warning of each cause in full, with the other columns that it concerns."""
    by_cause: dict[str, list[tuple[Hashable, str]]] = {}
    for label, message in dict.fromkeys((event.dep, event.out) for event in events if event.warn):
        cause = _DETAILS.sub("", _GROUP.sub("", message)).replace("values", "value")
        by_cause.setdefault(cause, []).append((label, message))
    for (label, message), *rest in by_cause.values():
        text = f"{message}." if label == "" else f"Column {label!r} {message}."
        if rest:
            others = listed(dict.fromkeys(other for other, _ in rest if other != label), 12)
            text += f" logged_events has {len(rest)} more of this kind"
            text += f", for {others}." if others else "."
        warn(text)
