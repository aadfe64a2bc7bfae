"""Advancing a record by the engine."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping

import numpy as np

from fcs.data.column import LevelColumn
from fcs.data.frames import unwrapped
from fcs.engine.capacity import check_memory
from fcs.engine.engines import Engine
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.steps import Plan
from fcs.engine.progress import Progress
from fcs.engine.record import Imputed, Record
from fcs.engine.sampler import Position
from fcs.engine.starts import Known
from fcs.errors import FcsValueError
from fcs.io.placeholders import check_present
from fcs.results import stopping
from fcs.results.warning import announce

Save = Callable[[Record], None]

# A checkpoint is written at most this often, and takes at most a twentieth of the time.
_LEAST_SECONDS = 1.0
_WORK_PER_SAVE = 20


def resumed(old: Record, maxit: int | str, engine: Engine, show: bool) -> Record:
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
    return driven(old, plan, known_cells(old, plan), maxit, engine, show)


def known_cells(record: Record, plan: Plan) -> Known:
    """The imputations of `record`, as the engine takes them."""
    known: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for slot, column in enumerate(plan.columns):
        for cells in (record.imputed.get(column.label), record.hidden.get(column.label)):
            if cells is not None and slot in plan.fields:
                # After filter, an imputed level may be observed no more; that cell starts afresh.
                encode = column.codes_of if isinstance(column, LevelColumn) else column.encode
                numbers = np.array([encode(values) for values in cells.values])
                known.setdefault(slot, []).append((cells.rows, numbers))
    return known


def driven(
    old: Record,
    plan: Plan,
    known: Known,
    maxit: int | str,
    engine: Engine,
    show: bool,
    save: Save | None = None,
    reached: Record | None = None,
) -> Record:
    """Advance `old` by `maxit` iterations or until it mixes, pausing now and then to `save`.

    Pauses change nothing, since 2 + 1 iterations equal 3. `reached` is this same run as it was
    last saved.
    """
    is_auto = isinstance(maxit, str)
    if not is_auto:
        traces = 16 * int(maxit) * old.m * len(plan.fields)
        check_memory(traces, f"Tracing {maxit:,} iterations", "Lower maxit, or use maxit='auto'.")
    counts = {plan.columns[slot].label: len(plan.fields[slot].rows) for slot in plan.requested}
    if not is_auto and not save:
        return judged(advanced(old, plan, known, int(maxit), engine, show), counts)
    stops = stopping.looks(old.m) if is_auto else [int(maxit)]
    record, pace, steps = reached or old, _Pace(save, reached), old.m * len(plan.sweep)
    unmixed: Mapping[Hashable, float] = {}
    with Progress(stops[-1] * steps, show and bool(save)) as progress:
        done = record.iteration - old.iteration
        progress.advance(done * steps)
        for stop in (stop for stop in stops if stop >= done):
            while done < stop or record is old:
                count = min(stop - done, pace.sweeps)
                known = known if record is old else known_cells(record, plan)
                record = _swept(record, plan, known, count, engine, show and not save)
                pace.after(record, count)
                done += count
                progress.advance(count * steps)
            if not is_auto or not (unmixed := stopping.unmixed(record, done)):
                break
    pace.save(record)
    announce(record.events[len(old.events) :])
    return judged(record, counts, unmixed)


class _Pace:
    """Saves after the first sweep, and then as often as is cheap; `sweeps` may run till then."""

    def __init__(self, save: Save | None, saved: Record | None) -> None:
        self._save, self._saved = save, saved
        self._started = self._due = time.monotonic()
        self.sweeps = 1 if save else stopping.LIMIT

    def after(self, record: Record, n_sweeps: int) -> None:
        now = time.monotonic()
        each = max(now - self._started, 1e-6) / max(n_sweeps, 1)
        if now >= self._due:
            self.save(record)
        self._started = time.monotonic()
        if self._save:
            self.sweeps = max(1, math.ceil((self._due - self._started) / each))

    def save(self, record: Record) -> None:
        if self._save and record is not self._saved:
            before = time.monotonic()
            self._save(record)
            self._saved, now = record, time.monotonic()
            self._due = now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - before))


def judged(
    record: Record, counts: Mapping[Hashable, int], unmixed: Collection[Hashable] = ()
) -> Record:
    """Warn of chains that have not mixed, in place of any earlier such event."""
    events = [event for event in record.events if event.meth != stopping.MIXING]
    if event := stopping.mixing_event(record, counts, unmixed):
        events.append(event)
        announce([event])
    return dataclasses.replace(record, events=tuple(events))


def advanced(
    old: Record, plan: Plan, known: Known, maxit: int, engine: Engine, show: bool
) -> Record:
    """Run the chains of `old` for `maxit` iterations from the `known` cells."""
    record = _swept(old, plan, known, maxit, engine, show)
    announce(record.events[len(old.events) :])
    return record


def _swept(old: Record, plan: Plan, known: Known, maxit: int, engine: Engine, show: bool) -> Record:
    """The one call of the engine."""
    start = Position(old.seed, old.memory, old.iteration, known, old.is_started)
    # Without steps the engine computes no cross-products, which a dry run would never use.
    needed = plan if maxit else dataclasses.replace(plan, sweep=())
    outcome = engine(needed, start, maxit, show)
    # A column that the plan does not impute keeps what it has.
    imputed, hidden, moments = dict(old.imputed), {}, {}
    for slot, cells in outcome.cells.items():
        column, rows = plan.columns[slot], plan.fields[slot].rows
        if len(rows):
            both = Imputed(rows, [unwrapped(column.decode(numbers)) for numbers in cells])
            shown = plan.requested_cells(slot)
            if shown.any():
                imputed[column.label] = both.within(shown)
            if not shown.all():
                hidden[column.label] = both.within(~shown)
    for at, slot in enumerate(plan.requested):
        column, new = plan.columns[slot], outcome.moments[..., at]
        new[0] += 1 if column.n_levels else float(column.origin)
        before = old.moments_of(column.label, old.iteration)
        moments[column.label] = np.concatenate([before, new], axis=1)
    return dataclasses.replace(
        old,
        memory=outcome.memory,
        imputed=imputed,
        hidden=hidden,
        iteration=old.iteration + maxit,
        is_started=old.is_started or maxit > 0,
        moments=moments,
        events=(*old.events, *outcome.events),
        software=tuple(dict.fromkeys([*old.software, *[""] * (maxit > 0)])),
    )
