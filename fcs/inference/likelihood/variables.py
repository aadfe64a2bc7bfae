"""What the likelihood methods ask of columns and formulas, and whether these identify a model."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fcs.data.column import Column, LevelColumn
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions import Expression, Formula, parse_expression, parse_formula
from fcs.expressions.values import level_text
from fcs.missingness.patterns import pair_counts
from fcs.models.incomplete import Standardised, standardise

_FEWEST_TOGETHER = 3
_FIRST_ROWS = 100


class Variables(NamedTuple):
    """(rows, variables) `values`, NaN where missing, and the column that each comes from."""

    values: np.ndarray
    names: list[Hashable]
    sources: list[Column]


def joint_variables(columns: Sequence[Column], rows: int) -> Variables:
    """Take numbers as they are, and a complete category as a dummy for each level but the first.

    The likelihood factors into that of the complete columns and that of the rest given them, so
    complete columns need not be normal.
    """
    parts: list[np.ndarray] = []
    names: list[Hashable] = []
    sources: list[Column] = []
    for column in columns:
        if not column.usable:
            raise FcsTypeError(f"Column {column.label!r} {column.unusable}. Leave it out.")
        if not isinstance(column, LevelColumn):
            parts.append(column.values)
            names.append(column.label)
        elif column.n_missing:
            raise categorical_gaps(column.label)
        else:
            parts += [column.values == code for code in range(1, column.n_levels)]
            names += [f"{column.label}{level_text(level)}" for level in column.levels[1:]]
        sources += [column] * (len(names) - len(sources))
    return Variables(np.array(parts, float).reshape(-1, rows).T, names, sources)


def categorical_gaps(name: Hashable) -> FcsTypeError:
    return FcsTypeError(
        f"{name!r} is categorical and has gaps, which a normal model cannot fill. "
        "Use fcs.mice or fcs.bayes_lm, or leave it out."
    )


def has_two_values(values: np.ndarray) -> bool:
    """Whether exactly two numbers are ever observed."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return bool(low < high and not ((values > low) & (values < high)).any())


def check_pairs(missing: np.ndarray, names: Sequence[Hashable], cure: str) -> None:
    """Refuse two variables that are seen together too rarely to tell their correlation."""
    together = pair_counts(missing)[0]
    if together.diagonal().min() < _FEWEST_TOGETHER:
        name, count = names[int(together.diagonal().argmin())], together.diagonal().min()
        raise FcsValueError(f"{name!r} is observed in only {count} rows. {cure}")
    if together.min() < _FEWEST_TOGETHER:
        one, other = divmod(int(together.argmin()), len(together))
        raise FcsValueError(
            f"{names[one]!r} and {names[other]!r} are observed together in {together.min()} "
            f"rows, too few to tell how they are related. {cure}"
        )


def redundant(products: np.ndarray, tolerance: float = 1e-10) -> np.ndarray:
    """Mark the columns of scaled cross-products that follow from those before them."""
    rest, marks = products.copy(), np.zeros(len(products), bool)
    for j in range(len(rest)):
        marks[j] = rest[j, j] <= tolerance * max(products[j, j], 1.0)
        if not marks[j]:
            rest[j:, j:] -= np.outer(rest[j:, j], rest[j, j:] / rest[j, j])
    return marks


def redundant_columns(values: np.ndarray) -> np.ndarray:
    """Mark the columns of complete `values` that are constant or follow from those before them."""
    scores = standardise(values).scores
    return redundant(scores.T @ scores)


def check_identified(scaled: Standardised, names: Sequence[Hashable], cure: str) -> None:
    """Refuse data whose likelihood is flat in some direction, where EM would stop anywhere."""
    check_pairs(scaled.missing, names, cure)
    complete = ~scaled.missing.any(axis=0)
    if not complete.any():
        return
    fixed = np.column_stack([np.ones(len(scaled.scores)), scaled.scores[:, complete]])
    products = fixed.T @ fixed
    always = redundant(products)
    for j in np.flatnonzero(~complete).tolist():
        absent = fixed[scaled.missing[:, j]]
        lost = redundant(products - absent.T @ absent, 1e-9) & ~always
        if lost.any():
            culprits = [names[at] for at in np.flatnonzero(complete)[lost[1:]]]
            raise FcsValueError(
                f"Where {names[j]!r} is observed, {listed(culprits)} is constant or follows from "
                f"other columns, so its effect there is unknown. {cure}"
            )


def constant_where_observed(columns: Sequence[Column]) -> dict[Hashable, list[Hashable]]:
    """Find the complete numeric columns that vary only in the rows where another is missing.

    Returns, for each, the incomplete columns on which the data cannot show its effect.
    """
    numbers = [one for one in columns if one.usable and not (one.n_missing or one.n_levels)]
    found: dict[Hashable, list[Hashable]] = {}
    for target in columns:
        if 0 < target.n_missing < len(target.values) - 1:
            rows = np.flatnonzero(~target.missing)
            for one in numbers:
                # A few rows settle it for nearly every column.
                parts = (one.values[some] for some in (rows[:_FIRST_ROWS], rows))
                if all(np.ptp(part) == 0 for part in parts) and not one.is_constant:
                    found.setdefault(one.label, []).append(target.label)
    return found


def read_formula(text: str, data: pd.DataFrame) -> tuple[Formula, Expression, np.ndarray]:
    """Return the formula, its outcome, and the outcome's values with NaN where missing."""
    if not isinstance(text, str):
        raise FcsTypeError(f"A formula is text, such as 'y ~ x', not {type(text).__name__}.")
    formula = parse_formula(text, data.columns)
    outcome = formula.response
    if outcome is None or not outcome.columns:
        raise FcsValueError(f"{text!r} has no outcome. Write it before the '~'.")
    if formula.offsets:
        raise FcsValueError(f"{text!r} has an offset. Subtract it from the outcome instead.")
    value = outcome.value(data)
    if value.kind != "numeric" or value.data.size != len(data):
        raise FcsTypeError(
            f"The outcome {outcome.text!r} is not one column of numbers. "
            "For categories use fcs.mice and fcs.glm."
        )
    check_defined(value.data, outcome, data)
    for one in formula.expressions:
        _check_scaling(one, data)
    return formula, outcome, value.data.ravel()


def _check_scaling(expression: Expression, data: pd.DataFrame) -> None:
    """Under MAR the observed values have the wrong mean and SD to standardise by."""
    for call in (node for node in expression.node.walk() if node.is_call("scale")):
        own = parse_expression(call.text, data.columns)
        incomplete = [label for label in own.columns if data[label].isna().any()]
        if incomplete and (len(call.args) < 3 or {"TRUE", "T"} & {arg.text for arg in call.args}):
            raise FcsValueError(
                f"{call.text!r} would take its mean and SD from the observed values of "
                f"{incomplete[0]!r} alone, which biases standardised coefficients. Give the "
                "numbers, as in scale(x, 50, 10); fcs.em(data) estimates them."
            )


def check_defined(values: np.ndarray, expression: Expression, data: pd.DataFrame) -> None:
    """Refuse such as log(0) and log(−1), which must not pass for values missing at random."""
    gaps = data.isna().to_numpy()[:, [label in expression.columns for label in data.columns]]
    values = values.reshape(len(data), -1)
    wrong = np.isinf(values).any(axis=1) | (np.isnan(values).any(axis=1) & ~gaps.any(axis=1))
    if wrong.any():
        raise FcsValueError(
            f"{expression.text!r} is infinite or undefined in row "
            f"{data.index[wrong].tolist()[0]!r}. Mend that row, or leave it out."
        )


def term_variables(formulas: Sequence[Formula]) -> list[Expression]:
    """Return the distinct variables on the right of `formulas`."""
    every = (one for formula in formulas for term in formula.terms for one in term.variables)
    return list({one.text: one for one in every}.values())


def check_terms(formula: Formula, data: pd.DataFrame) -> None:
    """Apply `check_defined` to each variable on the right of `formula`."""
    for one in term_variables([formula]):
        value = one.value(data)
        check_defined(np.where(value.missing(), np.nan, value.data), one, data)
