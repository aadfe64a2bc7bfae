"""The model and the columns that the estimators share."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.data.columns import read_columns
from fcs.errors import FcsTypeError
from fcs.models.analysis.base import Analysis
from fcs.models.analysis.regression import lm


def as_model(model: Any, taker: str) -> Analysis:
    """Return a built-in model; a formula stands for its linear regression."""
    if not isinstance(model, Analysis | str):
        raise FcsTypeError(
            f"{taker}() takes the data and then a model such as fcs.lm('y ~ x'), or its formula, "
            f"not this {type(model).__name__}."
        )
    return lm(model) if isinstance(model, str) else model


def numeric_columns(table: pd.DataFrame) -> np.ndarray:
    """Return (rows, columns) numbers of the varying numeric columns, and dummies of the complete
    categorical ones. Identifiers and categories with gaps are left out."""
    parts = [np.empty((len(table), 0))]
    for column in read_columns(table) if table.shape[1] else ():
        if not column.usable or column.n_missing == len(table) or column.is_constant:
            continue
        if not column.n_levels:
            parts.append(column.values)
        elif not column.n_missing:
            parts.append(column.values[:, None] == np.unique(column.values)[1:])
    return np.column_stack(parts)
