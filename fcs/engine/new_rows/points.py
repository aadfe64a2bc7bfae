"""One best guess for each cell, in place of draws."""

import dataclasses

import numpy as np

from fcs.engine.plan.build import ReusablePlan
from fcs.engine.plan.steps import Derivation, Step
from fcs.engine.replay import Replay
from fcs.kit import Method
from fcs.methods.normal import NormPredict
from fcs.methods.registry import is_built_in
from fcs.methods.ridge import BestGuess

_MEANS: dict[str, Method] = {
    **dict.fromkeys(["norm", "norm.boot", "norm.nob"], NormPredict()),
    **dict.fromkeys(["pmm", "lrd", "midastouch"], BestGuess()),
}
_DRAWS = 100


def predicting(reusable: ReusablePlan) -> ReusablePlan:
    """Let the regression methods give a conditional mean, which is quicker than many draws."""

    def converted(step: Step | Derivation) -> Step | Derivation:
        if isinstance(step, Derivation) or not is_built_in(step.choice.origin):
            return step
        regression, choice = step.regression, step.choice
        is_edited = step.posts or regression.limits
        is_picky = getattr(choice.method, "exclude", None) is not None
        if is_edited or is_picky or regression.column.n_levels or choice.name not in _MEANS:
            return step
        choice = dataclasses.replace(choice, method=_MEANS[choice.name])
        return dataclasses.replace(step, choice=choice)

    plan = reusable.plan
    warm_up, sweep = (tuple(map(converted, steps)) for steps in (plan.warm_up, plan.sweep))
    return dataclasses.replace(
        reusable, plan=dataclasses.replace(plan, warm_up=warm_up, sweep=sweep)
    )


def settle_on_points(replay: Replay, maxit: int) -> None:
    """Leave in each cell its mean over chains and later sweeps, or its commonest level."""
    plan, m = replay.plan, len(replay.keys)
    steps = [step for step in plan.sweep if isinstance(step, Step)]
    is_exact = all(isinstance(step.choice.method, NormPredict | BestGuess) for step in steps)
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
