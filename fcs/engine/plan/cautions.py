"""What is wrong or doubtful in a plan's models, found before any is fitted."""

import numpy as np
import pandas as pd

from fcs.backends.extremes import FEW_VALUES, is_scarce
from fcs.data.column import LevelColumn
from fcs.engine.plan.choices import MOST_PARAMETERS
from fcs.engine.plan.draft import Draft
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.rules import blaming
from fcs.engine.plan.schedule import Overlaps
from fcs.engine.plan.steps import Step
from fcs.errors import FcsValueError, listed

_FEW_ROWS = 10
_GLANCE = 512


def check_step(draft: Draft, fields: Fields, step: Step, n_coefficients: int) -> None:
    """Refuse a model that cannot be fitted as asked, and warn of one that is doubtful."""
    regression, name, method = step.regression, step.choice.name, step.choice.method
    column, position = regression.column, regression.slot
    for ability, asked in (("weights", regression.weights), ("bounds", regression.limits)):
        if asked is not None and ability not in method.abilities:
            raise FcsValueError(
                f"Method {name!r} of column {column.label!r} cannot honour {ability}; use 'pmm'."
            )
    if regression.companions and any(at in {*draft.gates, *draft.limits} for at in step.slots):
        raise FcsValueError(f"{step.title} is multivariate, and takes neither only_if nor bounds.")
    size = max(n_coefficients, method.n_parameters(column.n_levels, n_coefficients))
    if size > MOST_PARAMETERS:
        raise FcsValueError(
            f"The model of column {column.label!r} would have {size} parameters, past the limit "
            f"of {MOST_PARAMETERS}. Choose fewer predictors, for example with fcs.quickpred"
            + (", or use 'pmm'." if size > n_coefficients else ".")
        )
    n_observed = draft.n_trainable(position)
    if not n_observed:
        raise FcsValueError(f"Column {column.label!r} is observed only in rows that are ignored.")
    if is_scarce(n_observed, column):
        why = f"is imputed from only {n_observed} observed value{'s' * (n_observed > 1)}"
        draft.log(position, name, why, warn=True)
    if step.gate:
        _check_gate(draft, fields, step)


def _check_gate(draft: Draft, fields: Fields, step: Step) -> None:
    assert step.gate
    column, sources = step.regression.column, step.gate.condition.sources
    with blaming(f"only_if for column {column.label!r}"):
        holds = step.gate.holds(fields.reference(sources))
    unsure = np.any([draft.columns[at].missing for at in sources], axis=0)
    answered = ~column.missing & (column.values != step.gate.otherwise)
    doubtful = np.where(unsure, ~column.missing, answered & ~holds)
    for one in draft.implications:
        doubtful &= ~one.rows(draft.data) | (one.source != draft.labels.names[sources[0]])
    if count := np.count_nonzero(doubtful):
        names = listed(draft.labels.names[at] for at in sources)
        why = (
            f"has an answer in {count} rows where its condition is false or unknown. Observed "
            f"cells never change, so correct or fill in {names} there first"
        )
        draft.log(step.regression.slot, step.choice.name, why, warn=True)


def check_rows(draft: Draft) -> None:
    if draft.trainable is not None and (left := int(draft.trainable.sum())) < _FEW_ROWS:
        draft.log(None, "ignore", f"Only {left} rows are left to train the models", warn=True)


def check_levels(draft: Draft, steps: list[Step]) -> None:
    """Warn of predictor levels that occur only where the target is missing."""
    categorical = {at for at, column in enumerate(draft.columns) if column.n_levels > 1}
    for step in steps if categorical else ():
        target = step.regression.column
        if is_scarce(draft.n_trainable(step.regression.slot), target):
            continue
        observed = ~target.missing if draft.trainable is None else draft.trainable & ~target.missing
        glance = np.flatnonzero(observed[:_GLANCE])
        gate = draft.lineage.closure(step.gate.condition.sources if step.gate else ())
        for position in sorted(categorical.intersection(step.regression.predictors.tolist())):
            column = draft.columns[position]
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
                draft.log(step.regression.slot, step.choice.name, why, warn=True)


def _levels_in(codes: np.ndarray, n_levels: int) -> np.ndarray:
    return np.bincount(np.fmin(codes, n_levels).astype(np.intp), minlength=n_levels + 1)[:-1] > 0


def check_pairs(draft: Draft, steps: list[Step], overlaps: Overlaps) -> None:
    """Warn of columns that predict each other, but are hardly ever observed together."""
    observed = overlaps.n_rows - overlaps.counts.diagonal()
    together = observed[:, None] + observed - overlaps.n_rows + overlaps.counts
    scarce = [is_scarce(observed[j], draft.columns[at]) for j, at in enumerate(overlaps.slots)]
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
                f"is observed together with {listed(draft.labels.names[at] for at in fresh)} in "
                f"fewer than {FEW_VALUES} rows, so the data say little of how they relate"
            )
            draft.log(slot, step.choice.name, why, warn=True)
