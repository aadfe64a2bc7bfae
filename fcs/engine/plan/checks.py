"""What is wrong or doubtful in a plan's columns and models, found before any is fitted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.table import FEW_VALUES, is_scarce, wild_positions
from fcs.data.column import Column, LevelColumn
from fcs.data.columns import codes_of_column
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
_FIRST_LOOK = 512
# Shares of the observed values that lie outside the bounds.
_CENSORED, _DOUBTFUL = 0.9, 0.5


def check_values(spec: Specification) -> None:
    """Warn of observed values, in the columns that the run needs, that may not be real ones."""
    if spec.for_new_rows:
        return
    for position in sorted(spec.needed - spec.unfit.keys() - spec.passives.keys()):
        if not _check_missing_codes(spec, position):
            _check_outliers(spec, position)


def _check_missing_codes(spec: Specification, position: int) -> bool:
    """Warn of codes for missing, which would be imputed as real values. Return if there are any."""
    codes = codes_of_column(spec.columns[position])
    for target in spec.models[len(spec.hidden) :] if codes else ():
        if target.position == position:
            excluded = np.ravel(target.choice.method.excluded_values)
            codes = [code for code in codes if code.value not in excluded]
    if codes:
        texts, n_cells = ", ".join(one.text for one in codes), sum(c.n_cells for c in codes)
        why = (
            f"holds {texts} in {n_cells} {'row' if n_cells == 1 else 'rows'}, "
            f"{codes[0].setting}, and fcs takes that for a real value. If it is a code for "
            f"missing, set it to NaN, as in column.mask(column.isin([{texts}]))"
        )
        spec.log(position, "missing code", why, warn=True)
    return bool(codes)


def _check_outliers(spec: Specification, position: int) -> None:
    """Warn of wild values: each would decide a slope, or be extrapolated from."""
    column = spec.columns[position]
    if column.n_levels:
        return
    values = column.values
    if spec.trainable is not None:
        values = np.where(spec.trainable, values, np.nan)
    if wild := wild_positions(values, column.extent):
        first = column.series.iloc[wild[:1]]
        others = f" and {len(wild) - 1} more like it" * (len(wild) > 1)
        why = (
            f"has the value {first.iloc[0]} in row {first.index.tolist()[0]!r}{others}, so far "
            "from the rest that it can ruin a regression. If that is an error or a code for "
            "missing, set it to NaN; otherwise transform the column"
        )
        spec.log(position, "outlier", why, warn=True)


def check_step(spec: Specification, fields: Fields, step: Step, n_coefficients: int) -> None:
    """Refuse a model that cannot be fitted as asked, and warn of one that is doubtful."""
    regression, name, method = step.regression, step.choice.name, step.choice.method
    column, position = regression.column, regression.slot
    # Any other method meets bounds by redrawing single cells.
    can_redraw = not (method.learns_from_recipients or "cluster level" in method.abilities)
    limits = None if can_redraw else regression.limits
    for ability, asked in (("weights", regression.weights), ("bounds", limits)):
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
    _check_censoring(spec, step)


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


def _check_censoring(spec: Specification, step: Step) -> None:
    """Bounds that the observed values break say why values are missing; no model uses that."""
    slot, label = step.regression.slot, step.regression.column.label
    if slot not in spec.limits or step.choice.method.not_at_random:
        return
    why = (
        f"has {(share := share_outside(spec, slot)):.0%} of its observed values outside its "
        "bounds, so the missing ones are censored, and a model of the observed ones is biased. "
        "Use method 'censored' with the option below or above, in place of bounds"
    )
    if share > _CENSORED:
        raise FcsValueError(f"Column {label!r} {why}.")
    if share > _DOUBTFUL:
        spec.log(slot, step.choice.name, why, warn=True)


def share_outside(spec: Specification, slot: int, sides: Sequence[int] = (0, 1)) -> float:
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


def check_training_rows(spec: Specification, steps: list[Step], overlaps: Overlaps) -> None:
    """Warn of what the rows that train the models cannot show."""
    if spec.for_new_rows:
        return
    if spec.trainable is not None and (left := int(spec.trainable.sum())) < _FEW_ROWS:
        spec.log(None, "ignore", f"Only {left} rows are left to train the models", warn=True)
    _check_unseen_levels(spec, steps)
    _check_pairs(spec, steps, overlaps)


def _check_unseen_levels(spec: Specification, steps: list[Step]) -> None:
    """Warn of predictor levels that occur only where the target is missing."""
    categorical = {at for at, column in enumerate(spec.columns) if column.n_levels > 1}
    for step in steps if categorical else ():
        target = step.regression.column
        if is_scarce(spec.n_trainable(step.regression.slot), target):
            continue
        observed = ~target.missing if spec.trainable is None else spec.trainable & ~target.missing
        first_rows = np.flatnonzero(observed[:_FIRST_LOOK])
        gate = spec.lineage.closure(step.gate.condition.sources if step.gate else ())
        for position in sorted(categorical.intersection(step.regression.predictors.tolist())):
            column = spec.columns[position]
            if position in gate or _levels_in(column.values[first_rows], column.n_levels).all():
                continue
            if np.count_nonzero(observed & ~column.missing) < FEW_VALUES:
                continue  # _check_pairs names the cause.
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


def _check_pairs(spec: Specification, steps: list[Step], overlaps: Overlaps) -> None:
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
