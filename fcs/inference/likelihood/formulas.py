"""What `em` and `bayes_lm` ask of a regression's formula."""

import numpy as np
import pandas as pd

from fcs.errors import FcsTypeError, FcsValueError
from fcs.expressions import Expression, Formula, parse_expression, parse_formula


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
    for one in (outcome, *(one for term in formula.terms for one in term.variables)):
        _check_scaling(one, data)
    return formula, outcome, value.data.ravel()


def _check_scaling(expression: Expression, data: pd.DataFrame) -> None:
    """Under MAR the observed values have the wrong mean and SD to standardise by."""
    for call in (node for node in expression.node.walk() if node.is_call("scale")):
        own = parse_expression(call.text, data.columns)
        gappy = [label for label in own.columns if data[label].isna().any()]
        if gappy and (len(call.args) < 3 or {"TRUE", "T"} & {arg.text for arg in call.args}):
            raise FcsValueError(
                f"{call.text!r} would take its mean and SD from the observed values of "
                f"{gappy[0]!r} alone, which biases standardised coefficients. Give the numbers, "
                "as in scale(x, 50, 10); fcs.em(data) estimates them."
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


def check_terms(formula: Formula, data: pd.DataFrame) -> None:
    """Apply `check_defined` to each variable on the right of `formula`."""
    for one in {one.text: one for term in formula.terms for one in term.variables}.values():
        value = one.value(data)
        check_defined(np.where(value.missing(), np.nan, value.data), one, data)
