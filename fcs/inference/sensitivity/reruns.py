"""A run repeated with its own random numbers, under a departure of any size."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from fcs.engine.engines import Engine
from fcs.engine.plan.steps import Plan, Step, with_derivations
from fcs.engine.record import Record
from fcs.engine.sampler import Position
from fcs.inference.sensitivity.arguments import Departure
from fcs.inference.sensitivity.moving import Moved, Recalled
from fcs.kit import Method
from fcs.results.mids import Mids, record_of
from fcs.results.running import advanced

_CLOSED = "its imputations were moved by fcs.sensitivity"


class Reruns:
    """Repeats `record`. Without `feedback`, all iterations but the last are run once and shared."""

    def __init__(
        self, record: Record, plan: Plan, departure: Departure, feedback: bool, engine: Engine
    ) -> None:
        self._plan, self._departure = plan, departure
        self._feedback, self._engine = feedback, engine
        self._record, self._shared = record, 0 if feedback else record.iteration - 1
        self._start = Position(record.seed, [{} for _ in range(record.m)])
        if self._shared:
            self._start = self._after(plan, self._start, self._shared)

    def _after(self, plan: Plan, start: Position, n_sweeps: int) -> Position:
        outcome = self._engine(plan, start, n_sweeps, False)
        known = {slot: [(plan.fields[slot].rows, own)] for slot, own in outcome.cells.items()}
        return Position(start.seed, outcome.memory, start.iteration + n_sweeps, known, True)

    def __call__(self, delta: float) -> Mids:
        """The run under a departure of size `delta`."""
        record, shared, start = self._record, self._shared, self._start
        plan, recalls = self._moved_plan(delta)
        if recalls:
            # A sweep of their own, since further steps would change the engine's order of sums.
            start = self._after(plan, start, 1)
            plan = dataclasses.replace(plan, sweep=with_derivations(recalls, plan.derivations))
        before = dataclasses.replace(
            record,
            memory=start.memory,
            iteration=shared,
            is_started=start.is_started,
            moments={label: own[:, :shared] for label, own in record.moments.items()},
            events=tuple(event for event in record.events if recalls or not event.it),
            closed=_CLOSED,
        )
        n_sweeps = record.iteration - shared
        return Mids(advanced(before, plan, start.known or {}, n_sweeps, self._engine, False))

    def _moved_plan(self, delta: float) -> tuple[Plan, list[Step]]:
        """The plan that moves the draws, and the steps that fetch those which it puts by."""
        sweep, recalls = list(self._plan.sweep), list[Step]()
        for at, step in enumerate(sweep):
            if isinstance(step, Step) and step.slots[0] in self._departure.multiples:
                move = self._departure.move(step.slots[0], delta)
                sweep[at] = _using(step, Moved(step.choice.method, move, not self._feedback))
                if not self._feedback:
                    recalls.append(_using(step, Recalled()))
        return dataclasses.replace(self._plan, sweep=tuple(sweep)), recalls

    def cells(self, imp: Mids) -> dict[Hashable, np.ndarray]:
        """By chosen column, its (m, rows) chosen cells: numbers, codes, or 1 for its `level`."""
        cells = {}
        for slot in self._departure.multiples:
            column, level = self._plan.columns[slot], self._departure.levels.get(slot)
            imputed = record_of(imp).imputed[column.label]
            numbers = np.array([column.encode(values) for values in imputed.values])
            numbers = numbers[:, self._departure.rows[imputed.rows]]
            cells[column.label] = numbers if level is None else 1.0 * (numbers == level)
        return cells


def _using(step: Step, method: Method) -> Step:
    return dataclasses.replace(step, choice=dataclasses.replace(step.choice, method=method))
