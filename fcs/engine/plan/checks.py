"""What is wrong or doubtful in a plan's models, found before any is fitted."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.extremes import FEW_VALUES, is_scarce
from fcs.data.column import Column, LevelColumn
from fcs.engine.plan.arguments import Settings, items
from fcs.engine.plan.choices import MOST_PARAMETERS
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.missing_together import Overlaps
from fcs.engine.plan.rules import is_passive
from fcs.engine.plan.specification import Specification
from fcs.engine.plan.steps import Plan, Step
from fcs.errors import FcsValueError, error_context, listed
from fcs.expressions import Expression, parse_expression, parse_formula
from fcs.expressions.expression import check_levels
from fcs.expressions.values import Value, coded, from_column

_FEW_ROWS = 10
_GLANCE = 512


def check_step(spec: Specification, fields: Fields, step: Step, n_coefficients: int) -> None:
    """Refuse a model that cannot be fitted as asked, and warn of one that is doubtful."""
    regression, name, method = step.regression, step.choice.name, step.choice.method
    column, position = regression.column, regression.slot
    for ability, asked in (("weights", regression.weights), ("bounds", regression.limits)):
        if asked is not None and ability not in method.abilities:
            raise FcsValueError(
                f"Method {name!r} of column {column.label!r} cannot honour {ability}; use 'pmm'."
            )
    if regression.companions and any(at in {*spec.gates, *spec.limits} for at in step.slots):
        raise FcsValueError(f"{step.title} is multivariate, and takes neither only_if nor bounds.")
    size = max(n_coefficients, method.n_parameters(column.n_levels, n_coefficients))
    if size > MOST_PARAMETERS:
        raise FcsValueError(
            f"The model of column {column.label!r} would have {size} parameters, past the limit "
            f"of {MOST_PARAMETERS}. Choose fewer predictors, for example with fcs.quickpred"
            + (", or use 'pmm'." if size > n_coefficients else ".")
        )
    n_observed = spec.n_trainable(position)
    if not n_observed:
        raise FcsValueError(f"Column {column.label!r} is observed only in rows that are ignored.")
    if is_scarce(n_observed, column):
        why = f"is imputed from only {n_observed} observed value{'s' * (n_observed > 1)}"
        spec.log(position, name, why, warn=True)
    if step.gate:
        _check_gate(spec, fields, step)


def _check_gate(spec: Specification, fields: Fields, step: Step) -> None:
    assert step.gate
    column, sources = step.regression.column, step.gate.condition.sources
    with error_context(f"only_if for column {column.label!r}"):
        holds = step.gate.holds(fields.reference(sources))
    unsure = np.any([spec.columns[at].missing for at in sources], axis=0)
    answered = ~column.missing & (column.values != step.gate.otherwise)
    doubtful = np.where(unsure, ~column.missing, answered & ~holds)
    for one in spec.implications:
        doubtful &= ~one.rows(spec.data) | (one.source != spec.labels.names[sources[0]])
    if count := np.count_nonzero(doubtful):
        names = listed(spec.labels.names[at] for at in sources)
        why = (
            f"has an answer in {count} rows where its condition is false or unknown. Observed "
            f"cells never change, so correct or fill in {names} there first"
        )
        spec.log(step.regression.slot, step.choice.name, why, warn=True)


def check_rows(spec: Specification) -> None:
    if spec.trainable is not None and (left := int(spec.trainable.sum())) < _FEW_ROWS:
        spec.log(None, "ignore", f"Only {left} rows are left to train the models", warn=True)


def check_unseen_levels(spec: Specification, steps: list[Step]) -> None:
    """Warn of predictor levels that occur only where the target is missing."""
    categorical = {at for at, column in enumerate(spec.columns) if column.n_levels > 1}
    for step in steps if categorical else ():
        target = step.regression.column
        if is_scarce(spec.n_trainable(step.regression.slot), target):
            continue
        observed = ~target.missing if spec.trainable is None else spec.trainable & ~target.missing
        glance = np.flatnonzero(observed[:_GLANCE])
        gate = spec.lineage.closure(step.gate.condition.sources if step.gate else ())
        for position in sorted(categorical.intersection(step.regression.predictors.tolist())):
            column = spec.columns[position]
            if position in gate or _levels_in(column.values[glance], column.n_levels).all():
                continue
            if np.count_nonzero(observed & ~column.missing) < FEW_VALUES:
                continue  # check_pairs names the cause.
            unseen = ~_levels_in(column.values[observed], column.n_levels)
            unseen &= _levels_in(column.values[target.missing], column.n_levels)
            if unseen.any() and isinstance(column, LevelColumn):
                why = (
                    f"is never observed where {column.label!r} is "
                    f"{listed(pd.Index(column.levels[unseen]))}, so that effect comes from a "
                    "prior, and may move those imputations by a standard deviation. If it makes "
                    "no difference, merge the level or drop the predictor"
                )
                spec.log(step.regression.slot, step.choice.name, why, warn=True)


def _levels_in(codes: np.ndarray, n_levels: int) -> np.ndarray:
    return np.bincount(np.fmin(codes, n_levels).astype(np.intp), minlength=n_levels + 1)[:-1] > 0


def check_pairs(spec: Specification, steps: list[Step], overlaps: Overlaps) -> None:
    """Warn of columns that predict each other, but are hardly ever observed together."""
    observed = overlaps.n_rows - overlaps.counts.diagonal()
    together = observed[:, None] + observed - overlaps.n_rows + overlaps.counts
    scarce = [is_scarce(observed[j], spec.columns[at]) for j, at in enumerate(overlaps.slots)]
    rare = (together < FEW_VALUES) & ~np.logical_or.outer(scarce, scarce)
    rare_with = {
        int(overlaps.slots[j]): overlaps.slots[rare[j]] for j in np.flatnonzero(rare.any(1))
    }
    told: set[frozenset[int]] = set()
    for step in steps:
        slot = step.regression.slot
        others = (
            np.intersect1d(rare_with[slot], step.regression.predictors) if slot in rare_with else ()
        )
        if fresh := [at for at in others if frozenset((slot, at)) not in told]:
            told.update(frozenset((slot, at)) for at in fresh)
            why = (
                f"is observed together with {listed(spec.labels.names[at] for at in fresh)} in "
                f"fewer than {FEW_VALUES} rows, so the data say little of how they relate"
            )
            spec.log(slot, step.choice.name, why, warn=True)


# Shares of the observed values that lie outside the bounds.
_CENSORED, _DOUBTFUL = 0.9, 0.5


def _share_outside(spec: Specification, slot: int, sides: Sequence[int] = (0, 1)) -> float:
    """Of a column's observed values whose limits are observed too; 0 if there are none."""
    column = spec.columns[slot]
    is_outside, is_known = np.zeros(len(column.values), dtype=bool), ~column.missing
    for side in sides:
        limit: Any = spec.limits[slot][side]
        if type(limit) is int:
            other = spec.columns[limit]
            limit = other.values + (other.origin - column.origin)
            is_known &= ~other.missing
        is_outside |= column.values > limit if side else column.values < limit
    return float(is_outside[is_known].mean()) if is_known.any() else 0.0


def check_censoring(spec: Specification, step: Step) -> None:
    """Bounds that the observed values break say why values are missing; no model uses that."""
    slot, label = step.regression.slot, step.regression.column.label
    if slot not in spec.limits or step.choice.method.not_at_random:
        return
    why = (
        f"has {(share := _share_outside(spec, slot)):.0%} of its observed values outside its "
        "bounds, so the missing ones are censored, and a model of the observed ones is biased. "
        "Use method 'censored' with the option below or above, in place of bounds"
    )
    if share > _CENSORED:
        raise FcsValueError(f"Column {label!r} {why}.")
    if share > _DOUBTFUL:
        spec.log(slot, step.choice.name, why, warn=True)


def with_mutual_limits(
    spec: Specification, steps: Sequence[Step], slots: Container[int]
) -> list[Step]:
    """Let a column bound the columns that bound it, and mark the limits that may give way.

    Where `end` must follow `start`, an imputed `start` must precede an observed `end`, if both are
    among `slots`. A limit gives way if it is only implied, or if it follows a later column, whose
    own bounds then restore it.
    """
    implied = {
        (limit, 1 - side): slot
        for slot, limits in spec.limits.items()
        for side, limit in enumerate(limits)
        if type(limit) is int and slot in slots and limit in slots and slot not in spec.gates
        if not _share_outside(spec, slot, [side])
    }
    marked, later = [], set[int]()
    for step in reversed(steps) if spec.limits else ():
        old = step.regression
        limits: list[Any] = list(old.limits or (-np.inf, np.inf))
        sides = [type(at) is int and bool(later & spec.lineage.closure([at])) for at in limits]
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


def check_rule_levels(plan: Plan, settings: Settings, *, is_sample: bool = False) -> None:
    """Raise for a level that its column lacks. A sample lacks some values of free text.

    This is for a new run only: after `filter`, a column of text may rightly have lost a level.
    """
    expressions = _expressions(plan, settings)
    read = {label for one in expressions for label in one.columns}
    table = {
        column.label: _with_all_levels(column)
        for column in plan.columns
        if column.label in read and (column.usable or not is_sample)
    }
    check_levels(expressions, [table])


def sparing_levels(column: Column, rows: np.ndarray) -> np.ndarray:
    """Return those of the observed `rows` that can be deleted without losing a level of text."""
    if not isinstance(column, LevelColumn) or isinstance(column.series.dtype, pd.CategoricalDtype):
        return rows
    return rows[np.isin(column.values[rows], np.delete(column.values, rows))]


def _expressions(plan: Plan, settings: Settings) -> list[Expression]:
    labels = list(plan.data.columns)
    rules = [method for method in plan.outline.method.values() if is_passive(method)]
    rules += [condition for _, (condition, _) in items(settings.only_if, "only_if")]
    formulas = [parse_formula(text, labels) for text in plan.outline.formulas.values()]
    if settings.substantive is not None:
        formulas.append(settings.substantive.parse(labels))
    parsed = [parse_expression(rule, labels) for rule in rules if isinstance(rule, str)]
    return [*parsed, *(one for formula in formulas for one in formula.expressions)]


def _with_all_levels(column: Column) -> Any:
    """The column, knowing also the levels that only a passive rule or only_if will give it."""
    value: Value = from_column(column.natural(column.values))
    is_text = value.coded and not isinstance(column.series.dtype, pd.CategoricalDtype)
    if is_text and isinstance(column, LevelColumn):
        return coded("text", value.data, value.levels)
    return value
