"""Advancing a record by the engine."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fcs.data.column import LevelColumn
from fcs.data.frames import unwrapped
from fcs.engine.sampler import Position, sample
from fcs.errors import FcsValueError, warn
from fcs.plan.build import build_plan
from fcs.plan.steps import Event, Plan
from fcs.results.record import Imputed, Record


def resumed(old: Record, maxit: int, n_threads: int, show: bool) -> Record:
    """Continue from the imputations that `old` holds."""
    if old.closed:
        raise FcsValueError(f"This run cannot continue, because {old.closed}. Iterate before that.")
    plan = build_plan(old.data, old.settings)
    known: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for slot, column in enumerate(plan.columns):
        for cells in (old.imputed.get(column.label), old.hidden.get(column.label)):
            if cells is not None and slot in plan.fields:
                # After filter, an imputed level may be observed no more; that cell starts afresh.
                encode = column.codes_of if isinstance(column, LevelColumn) else column.encode
                numbers = np.array([encode(values) for values in cells.values])
                known.setdefault(slot, []).append((cells.rows, numbers))
    told = set(old.events)
    fresh = [event for event in plan.events if event not in told]
    announce(fresh)
    old = dataclasses.replace(old, outline=plan.outline, events=(*old.events, *fresh))
    return advanced(old, plan, known, maxit, n_threads, show)


def advanced(
    old: Record, plan: Plan, known: Mapping[int, Any], maxit: int, n_threads: int, show: bool
) -> Record:
    """Run the chains of `old` for `maxit` iterations from the `known` cells."""
    start = Position(old.seed, old.memory, old.iteration, known, old.is_started)
    outcome = sample(plan, start, maxit, n_threads, show)
    # A column that the plan does not impute keeps what it has.
    imputed, hidden, moments = dict(old.imputed), {}, {}
    for slot, cells in outcome.cells.items():
        column, rows = plan.columns[slot], plan.fields[slot].rows
        if len(rows):
            both = Imputed(rows, [unwrapped(column.decode(numbers)) for numbers in cells])
            shown = plan.requested[slot][rows] if slot in plan.requested else rows < 0
            if shown.any():
                imputed[column.label] = both.within(shown)
            if not shown.all():
                hidden[column.label] = both.within(~shown)
    for at, slot in enumerate(plan.requested):
        column, new = plan.columns[slot], outcome.moments[..., at]
        new[0] += 1 if column.n_levels else float(column.origin)
        before = old.moments_of(column.label, old.iteration)
        moments[column.label] = np.concatenate([before, new], axis=1)
    announce(outcome.events)
    return dataclasses.replace(
        old,
        memory=outcome.memory,
        imputed=imputed,
        hidden=hidden,
        iteration=old.iteration + maxit,
        is_started=old.is_started or maxit > 0,
        moments=moments,
        events=(*old.events, *outcome.events),
    )


def announce(events: Iterable[Event]) -> None:
    """Give one warning for each cause among `events`."""
    for label, message in dict.fromkeys((event.dep, event.out) for event in events if event.warn):
        warn(f"{message}." if label == "" else f"Column {label!r} {message}.")
