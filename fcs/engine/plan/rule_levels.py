"""Checking the levels that a run's conditions, passive rules and formulas name."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column, LevelColumn
from fcs.engine.plan.labels import items
from fcs.engine.plan.rules import is_passive
from fcs.engine.plan.settings import Settings
from fcs.engine.plan.steps import Plan
from fcs.expressions import Expression, parse_expression, parse_formula
from fcs.expressions.levels import check_levels
from fcs.expressions.values import Value, coded, from_column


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
