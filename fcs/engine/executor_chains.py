"""The engine that gives each worker some of the chains."""

import dataclasses
import functools

import numpy as np

from fcs.engine.executors import Crew
from fcs.engine.plan.steps import Plan
from fcs.engine.progress import Progress
from fcs.engine.sampler import Outcome, Position, sample


def sample_across(
    plan: Plan, start: Position, n_sweeps: int, show: bool, crew: Crew, n_threads: int
) -> Outcome:
    """Like `sample`, and with its very result, since no chain depends on its batch."""
    m, each = len(start.memory), n_sweeps * len(plan.sweep)
    job = functools.partial(sample, n_sweeps=n_sweeps, show=False, n_threads=n_threads)
    jobs = [functools.partial(job, start=_share(start, own)) for own in crew.shares(m)]
    parts: list[Outcome] = []
    with Progress(m * each, show) as progress:
        for part in crew.run(plan, jobs):
            parts.append(part)
            progress.advance(len(part.memory) * each)
    events = [event for part in parts for event in part.events]
    return Outcome(
        {slot: np.concatenate([part.cells[slot] for part in parts]) for slot in parts[0].cells},
        [memory for part in parts for memory in part.memory],
        np.concatenate([part.moments for part in parts], axis=2),
        sorted(events, key=lambda event: (event.it, event.im)),
    )


def _share(start: Position, own: slice) -> Position:
    known = {
        slot: [(rows, numbers[own] if len(numbers) > 1 else numbers) for rows, numbers in pairs]
        for slot, pairs in (start.known or {}).items()
    }
    return dataclasses.replace(
        start, memory=start.memory[own], known=known, first=start.first + own.start
    )
