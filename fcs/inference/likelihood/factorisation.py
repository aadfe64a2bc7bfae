"""The joint model of `bayes_lm`: the outcome given the covariates, and each given those before.

The sequence of regressions is Ibrahim, Chen and Lipsitz's (2002).
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column, LevelColumn
from fcs.data.columns import read_column
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions import DesignSpec, Expression, Formula, Term, parse_expression, parse_formula
from fcs.expressions.expression import column_expression
from fcs.expressions.values import from_column
from fcs.inference.likelihood.formulas import check_defined, check_terms
from fcs.inference.likelihood.variables import has_two_values

_MOST_LEVELS = 50
_INVERSES: dict[str, Any] = {"log": np.exp, "log2": np.exp2, "log10": lambda power: 10.0**power}


@dataclass(frozen=True, eq=False)
class Equation:
    """One regression. `values` are those of `response`, or level numbers; NaN where missing.

    `column` is the incomplete column that it fills, if any. For a category, `examples` holds a
    row at each level.
    """

    response: Expression
    design: DesignSpec
    values: np.ndarray
    column: Column | None
    examples: np.ndarray | None = None

    @property
    def reads(self) -> set[Hashable]:
        return {label for term in self.design.terms for label in term.columns}

    @property
    def text(self) -> str:
        terms = " + ".join(term.label for term in self.design.terms) or "1"
        return f"{self.response.text} ~ {terms}{'' if self.design.intercept else ' - 1'}"

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Return the numeric column at which the response has `values`."""
        node = self.response.node
        return values if node.kind == "name" else _INVERSES[node.value](values)


def is_invertible(expression: Expression) -> bool:
    """Whether this is a column, or its logarithm."""
    node = expression.node
    is_log = node.is_call(*_INVERSES) and len(node.args) == 1 and node.args[0].kind == "name"
    return len(expression.columns) == 1 and (is_log or node.kind == "name")


def _variables(formulas: Sequence[Formula]) -> list[Expression]:
    every = (one for formula in formulas for term in formula.terms for one in term.variables)
    return list({one.text: one for one in every}.values())


def _wrapped_in(functions: Sequence[str], label: Hashable, variables: list[Expression]) -> Any:
    """Return a call of one of `functions` on the bare column, if a variable holds one."""
    bare = column_expression(label).text
    calls = (node for one in variables for node in one.node.walk() if node.is_call(*functions))
    return next((node for node in calls if node.args and node.args[0].text == bare), None)


def _given_formulas(covariates: Any, data: pd.DataFrame, outcome: Expression) -> dict[Any, Formula]:
    texts = [covariates] if isinstance(covariates, str) else covariates or []
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise FcsTypeError("covariates must be a formula such as 'x ~ z', or a list of them.")
    given = {}
    for text in texts:
        formula = parse_formula(text, data.columns)
        if formula.response is None or not is_invertible(formula.response) or formula.offsets:
            raise FcsValueError(f"{text!r} needs a column or its log on the left, and no offset.")
        if set(formula.columns) & set(outcome.columns):
            raise FcsValueError(
                f"{text!r} uses the outcome, which informs the covariates already. Take it out."
            )
        if formula.response.columns[0] in given:
            raise FcsValueError(f"covariates has two models for {formula.response.columns[0]!r}.")
        given[formula.response.columns[0]] = formula
    return given


def _default_formula(formulas: Sequence[Formula], waiting: set[Hashable]) -> Formula:
    """Regress on every term, variable and column of `formulas` that needs nothing `waiting`."""
    variables = _variables(formulas)
    ready = [one for one in variables if waiting.isdisjoint(one.columns)]
    covered = waiting.union(*(one.columns for one in ready))
    labels = dict.fromkeys(label for one in variables for label in one.columns)
    ready += [column_expression(label) for label in labels if label not in covered]
    terms = [Term(one.text, (one,)) for one in ready]
    terms += [term for one in formulas for term in one.terms if waiting.isdisjoint(term.columns)]
    return Formula("", None, tuple(dict.fromkeys(terms)), True)


def _without_constant_terms(formula: Formula, column: Column, data: pd.DataFrame) -> Formula:
    """Leave out the numeric terms that vary only in the rows where `column` is missing."""
    design = formula.fix([data])

    def is_constant(term: Term) -> bool:
        if any(design.variables[one.text].kind != "numeric" for one in term.variables):
            return False
        known = design.term_matrix(term, data)[~column.missing]
        return bool((known == known[0]).all())

    kept = tuple(term for term in formula.terms if not (formula.intercept and is_constant(term)))
    return replace(formula, terms=kept)


def fillable(label: Hashable, data: pd.DataFrame) -> Column:
    """Read a column whose gaps are to be sampled."""
    column = read_column(label, data[label])
    if column.origin or not column.usable:
        why = column.unusable or "holds times or huge integers"
        raise FcsTypeError(f"Column {label!r} has gaps and {why}. Make plain numbers of it.")
    if column.n_missing == len(data) or column.is_constant:
        raise FcsValueError(f"Fewer than two distinct values are seen in {label!r}. Leave it out.")
    return column


def _is_category(column: Column, variables: list[Expression]) -> bool:
    made = _wrapped_in(["factor", "as.factor", "ordered"], column.label, variables)
    return isinstance(column, LevelColumn) or has_two_values(column.values) or made is not None


def _equation(column: Column, formula: Formula, variables: list[Expression], data: Any) -> Equation:
    design, label = formula.fix([data]), column.label
    if _is_category(column, variables):
        seen, values = np.flatnonzero(~column.missing), np.full(len(data), np.nan)
        codes = from_column(column.series).data[seen]
        _, first, values[seen] = np.unique(codes, return_index=True, return_inverse=True)
        if len(first) > _MOST_LEVELS:
            raise FcsValueError(
                f"Column {label!r} has gaps and {len(first)} levels, past the limit of "
                f"{_MOST_LEVELS}. Merge levels, or use fcs.mice."
            )
        return Equation(column_expression(label), design, values, column, seen[first])
    logged = _wrapped_in(list(_INVERSES), label, variables)
    response = formula.response or column_expression(label)
    if formula.response is None and logged is not None:
        response = parse_expression(f"{logged.value}({response.text})", [label])
    values = response.value(data).data
    check_defined(values, response, data)
    return Equation(response, design, values, column)


def _next(waiting: Mapping[Any, Any], given: Mapping[Any, Formula]) -> Hashable:
    """Choose the next covariate, so that default models can condition on the user's."""
    needs = {label: _reads(given[label]) for label in waiting if label in given}
    ready = [label for label in waiting if not needs.get(label, set()) & waiting.keys()]
    if not ready:
        raise FcsValueError(
            f"The models for {listed(waiting)} predict each other in a circle. Each covariate "
            "may depend only on those before it, as in ['x ~ z', 'w ~ x + z']."
        )
    needed = set().union(*needs.values())
    return min(ready, key=lambda one: (one not in given, one not in needed, waiting[one]))


def _reads(formula: Formula) -> set[Hashable]:
    return {label for term in formula.terms for label in term.columns}


def covariate_equations(formula: Formula, covariates: Any, data: pd.DataFrame) -> list[Equation]:
    """Return a regression for each incomplete covariate, in the order of their dependence."""
    assert formula.response is not None
    given = _given_formulas(covariates, data, formula.response)
    formulas = [formula, *given.values()]
    variables = _variables(formulas)
    labels = dict.fromkeys(label for one in variables for label in one.columns)
    if idle := [label for label in given if label not in labels]:
        raise FcsValueError(f"covariates has a model for {listed(idle)}, which is no covariate.")
    columns = {label: fillable(label, data) for label in labels if data[label].isna().any()}
    for label in columns:
        if label in formula.response.columns or _wrapped_in(["is.na"], label, variables):
            raise FcsValueError(
                f"The gaps of {label!r} are sampled, so it cannot stand in is.na() or on both "
                "sides of the formula. Make a column of that."
            )
    for one in formulas:
        check_terms(one, data)
    # With the categories first, no number has a logistic model to satisfy.
    waiting = {k: (not _is_category(v, variables), v.n_missing) for k, v in columns.items()}
    equations = []
    while waiting:
        label = _next(waiting, given)
        own = given.get(label) or _default_formula(formulas, set(waiting))
        own = _without_constant_terms(own, columns[label], data)
        equations.append(_equation(columns[label], own, variables, data))
        del waiting[label]
    return equations
