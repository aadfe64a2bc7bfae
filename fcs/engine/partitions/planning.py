"""Planning from a survey, and refusing whatever partitions cannot do."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fcs.engine.partitions.survey import Survey
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.checks import check_rule_levels
from fcs.engine.plan.rebasing import Rebaser, is_rowwise
from fcs.engine.plan.rules import Passive, Post, in_row_order
from fcs.engine.plan.steps import Plan, Step
from fcs.errors import FcsTypeError, FcsValueError, error_context, listed
from fcs.methods.registry import list_methods

_UNCOVERED = ("blocks", "formulas", "only_if", "bounds", "by", "weights", "substantive")
_CURE = "Leave it out, or pass data.compute() if the table fits in memory."


def refuse(what: str, cure: str = _CURE) -> FcsValueError:
    return FcsValueError(f"{what} is not available on a Dask frame. {cure}")


def check_arguments(data: Any, settings: Settings, others: Mapping[str, Any]) -> None:
    """Refuse by name, before any row is read. `others` are further arguments, None if not given."""
    given = {**{name: getattr(settings, name) for name in _UNCOVERED}, **others}
    if names := [name for name, value in given.items() if value is not None]:
        raise refuse(f"The argument {listed(names)}")
    if isinstance(order := settings.visit_sequence, str) and "monotone" in order:
        raise refuse(f"visit_sequence={order!r}", "List the columns in their order.")
    for name, ndim, kind in (("where", 2, "frame"), ("ignore", 1, "Series")):
        mask = getattr(settings, name)
        if mask is None or (name == "where" and isinstance(mask, str)):
            continue
        if getattr(mask, "npartitions", None) != data.npartitions or mask.ndim != ndim:
            raise FcsTypeError(
                f"With a Dask frame, {name} must be a Dask {kind} with the same partitions. "
                "Derive it from the data, as in data.isna() or data['age'] > 90."
            )


def plan_from(found: Survey, settings: Settings) -> tuple[Rebaser, Settings]:
    """Plan on the sample. Return what rebases that plan, and the settings in the sample's terms."""
    sample = found.sample
    where = None if sample.where is None else sample.where.T
    settings = dataclasses.replace(settings, where=where, ignore=sample.ignored)
    plan = build_plan(sample.frame, settings)
    check_rule_levels(plan, settings, is_sample=True)
    if found.n_rows > len(sample.frame):
        scope = f"(in a sample of {len(sample.frame):,} rows)"
        unusable = {column.label for column in plan.columns if not column.usable}
        events = [
            one._replace(out=f"{scope} {one.out}")
            if one.meth in ("passive", "outlier") or one.dep in unusable
            else one
            for one in plan.events
        ]
        plan = dataclasses.replace(plan, events=tuple(events))
    for step in dict.fromkeys((*plan.sweep, *plan.derivations)):
        if isinstance(step, Step):
            _check_method(step)
        for slot, post in step.posts.items():
            _check_post(plan, slot, post)
    rebaser = Rebaser(plan, functools.partial(_completed, plan), 1)
    for one in (one for one in plan.derivations if not one.rule.rowwise):
        # An expression would keep the summaries of the sample, which are not those of all rows.
        if not (isinstance(one.rule.given, Passive) and rebaser.is_rowwise(one.rule, one.column)):
            cure = "Compute the summary first, and write its value into the rule."
            raise refuse(f"{one.title} reads other rows than its own, which", cure)
    return rebaser, settings


def typical_values(plan: Plan, slot: int) -> np.ndarray:
    """The sample's values of a field that may train a model."""
    typical = plan.fields[slot].typical
    return typical[~np.isnan(typical)]


def _completed(plan: Plan, slot: int, chain: int = 0) -> np.ndarray:
    values = plan.columns[slot].values
    return np.where(np.isnan(values), np.resize(typical_values(plan, slot), len(values)), values)


def is_filled_with_constant(step: Step) -> bool:
    return step.regression.column.is_constant and not step.choice.method.not_at_random


def _check_method(step: Step) -> None:
    if "partitions" not in step.choice.method.abilities and not is_filled_with_constant(step):
        able = [name for name, own in list_methods()["abilities"].items() if "partitions" in own]
        raise refuse(step.title, f"Use one with the ability 'partitions': {listed(able, 20)}.")


def _check_post(plan: Plan, slot: int, post: Post) -> None:
    column, frame = plan.columns[slot], plan.data.copy()
    for at in plan.fields:
        if at == slot or (at < len(plan.columns) and len(plan.fields[at].rows)):
            frame.isetitem(at, plan.columns[at].natural(_completed(plan, at)))

    def values_in(rows: Any) -> np.ndarray:
        part = frame.iloc[rows].copy()
        given = pd.Series(part.iloc[:, slot], copy=True)
        return column.encode(in_row_order(post(given, lambda: part), part.index))

    with error_context(f"post for column {column.label!r}"):
        values_in(slice(None))
    if not is_rowwise(values_in, len(frame), [_completed(plan, slot)]):
        raise refuse(
            f"post for column {column.label!r} reads other rows or draws at random, which",
            "Make each value depend on its own row alone.",
        )
