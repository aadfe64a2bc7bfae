"""Bounds whose limits are other columns, or that the observed values do not meet."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from fcs.engine.plan.draft import Draft
from fcs.engine.plan.steps import Step
from fcs.errors import FcsValueError

# Shares of the observed values that lie outside the bounds.
_CENSORED, _DOUBTFUL = 0.9, 0.5


def _share_outside(draft: Draft, slot: int, sides: Sequence[int] = (0, 1)) -> float:
    """Of a column's observed values whose limits are observed too; 0 if there are none."""
    column = draft.columns[slot]
    is_outside, is_known = np.zeros(len(column.values), dtype=bool), ~column.missing
    for side in sides:
        limit: Any = draft.limits[slot][side]
        if type(limit) is int:
            other = draft.columns[limit]
            limit = other.values + (other.origin - column.origin)
            is_known &= ~other.missing
        is_outside |= column.values > limit if side else column.values < limit
    return float(is_outside[is_known].mean()) if is_known.any() else 0.0


def check_censoring(draft: Draft, step: Step) -> None:
    """Bounds that the observed values break say why values are missing; no model uses that."""
    slot, label = step.regression.slot, step.regression.column.label
    if slot not in draft.limits or step.choice.method.not_at_random:
        return
    why = (
        f"has {(share := _share_outside(draft, slot)):.0%} of its observed values outside its "
        "bounds, so the missing ones are censored, and a model of the observed ones is biased. "
        "Use method 'censored' with the option below or above, in place of bounds"
    )
    if share > _CENSORED:
        raise FcsValueError(f"Column {label!r} {why}.")
    if share > _DOUBTFUL:
        draft.log(slot, step.choice.name, why, warn=True)


def with_mutual_limits(draft: Draft, steps: Sequence[Step], slots: Container[int]) -> list[Step]:
    """Let a column bound the columns that bound it, and mark the limits that may give way.

    Where `end` must follow `start`, an imputed `start` must precede an observed `end`, if both are
    among `slots`. A limit gives way if it is only implied, or if it follows a later column, whose
    own bounds then restore it.
    """
    implied = {
        (limit, 1 - side): slot
        for slot, limits in draft.limits.items()
        for side, limit in enumerate(limits)
        if type(limit) is int and slot in slots and limit in slots and slot not in draft.gates
        if not _share_outside(draft, slot, [side])
    }
    marked, later = [], set[int]()
    for step in reversed(steps) if draft.limits else ():
        old = step.regression
        limits: list[Any] = list(old.limits or (-np.inf, np.inf))
        sides = [type(at) is int and bool(later & draft.lineage.closure([at])) for at in limits]
        for side in (0, 1) if "bounds" in step.choice.method.abilities else ():
            if type(limits[side]) is not int and np.isinf(limits[side]):
                limits[side] = implied.get((old.slot, side), limits[side])
                sides[side] = (old.slot, side) in implied
        later.update(step.slots)
        if any(sides):
            new = dataclasses.replace(
                old, limits=(limits[0], limits[1]), provisional=(sides[0], sides[1])
            )
            step = dataclasses.replace(step, regression=new)
        marked.append(step)
    return marked[::-1] or list(steps)
