"""One best guess for each cell, in place of draws."""

import dataclasses

import numpy as np

from fcs.engine.plan.steps import Derivation, Plan, Step
from fcs.engine.replay import Replay
from fcs.kit import Method, Model, Recipients, Training

_DRAWS = 100


@dataclasses.dataclass(frozen=True)
class _PointPredictions(Method):
    """Imputes the point predictions of `method`."""

    method: Method

    def fit(self, training: Training) -> Model:
        return self.method.fit_mean(training)

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        return self.method.predict_mean(model, recipients)

    impute = predict_mean


def _imputes_mean(method: Method) -> bool:
    return type(method).impute is type(method).predict_mean


def predicting(plan: Plan) -> Plan:
    """Let the methods that can give a conditional mean do so, which is quicker than many draws."""

    def converted(step: Step | Derivation) -> Step | Derivation:
        if isinstance(step, Derivation) or "point prediction" not in step.choice.method.abilities:
            return step
        regression = step.regression
        if step.posts or regression.limits or regression.companions or regression.column.n_levels:
            return step
        choice = dataclasses.replace(step.choice, method=_PointPredictions(step.choice.method))
        return dataclasses.replace(step, choice=choice)

    warm_up, sweep = (tuple(map(converted, steps)) for steps in (plan.warm_up, plan.sweep))
    return dataclasses.replace(plan, warm_up=warm_up, sweep=sweep)


def settle_on_points(replay: Replay, maxit: int) -> None:
    """Leave in each cell its mean over chains and later sweeps, or its commonest level."""
    plan, m = replay.plan, len(replay.keys)
    steps = [step for step in plan.sweep if isinstance(step, Step)]
    is_exact = all(_imputes_mean(step.choice.method) for step in steps)
    n_kept = 1 if is_exact else -(-_DRAWS // m)
    slots = {slot for step in steps for slot in step.slots}
    totals = {
        slot: np.zeros((plan.fields[slot].n_levels or 1, len(plan.fields[slot].rows)))
        for slot in slots
    }

    for slot in totals:
        if not plan.fields[slot].n_levels:  # What is left of a random start would be error.
            replay.cells_of(slot)[:] = replay.table.centres[slot]

    def keep() -> None:
        for slot, total in totals.items():
            for numbers in replay.cells_of(slot):
                if plan.fields[slot].n_levels:
                    total[numbers.astype(np.intp), np.arange(len(numbers))] += 1
                else:
                    total += numbers

    replay.sweep(maxit + n_kept - 1, n_kept, keep)
    replay.settle(
        {
            slot: total.argmax(axis=0) if plan.fields[slot].n_levels else total[0] / (m * n_kept)
            for slot, total in totals.items()
        }
    )
