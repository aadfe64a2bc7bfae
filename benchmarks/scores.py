"""Accuracy of a set of imputations.

Both scores are in their fair form (Ferro 2014): unbiased for the score of the distribution that
was drawn from, so that a few draws gain nothing by leaving out the noise. Lower is better.
"""

from collections.abc import Callable, Iterable
from itertools import combinations

import numpy as np
import pandas as pd

from benchmarks.exchange import levels, numbers


def _kernel_score(
    draws: np.ndarray, truth: np.ndarray, distance: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> float:
    spread = np.mean([distance(a, b).mean() for a, b in combinations(draws, 2)])
    return float(distance(draws, truth).mean() - spread / 2)


def crps(draws: np.ndarray, truth: np.ndarray) -> float:
    """The mean continuous ranked probability score of (m, cells) numbers."""
    return _kernel_score(draws, truth, lambda a, b: np.abs(a - b))


def brier(draws: np.ndarray, truth: np.ndarray) -> float:
    """The mean Brier score, summed over categories, of (m, cells) codes."""
    return 2 * _kernel_score(draws, truth, np.not_equal)


def least_squares(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients, intercept first, and their standard errors."""
    x = np.column_stack([np.ones(len(y)), x])
    coefficients, (squares,), *_ = np.linalg.lstsq(x, y)
    return coefficients, np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * squares / (len(y) - x.shape[1]))


def _coefficient(table: np.ndarray) -> tuple[float, float]:
    estimates, errors = least_squares(table[:, 1], table[:, [2, 0, 3]])
    return estimates[1], errors[1]


def cell_scores(
    tables: list[np.ndarray], data: pd.DataFrame, truth: pd.DataFrame
) -> dict[str, float]:
    """Score the imputed numbers and categories of completed tables, where there are any."""
    true_values, missing = numbers(truth), data.isna().to_numpy()
    categorical = np.array([bool(levels(column)) for _, column in truth.items()])
    return {
        score.__name__: score(np.array([table[cells] for table in tables]), true_values[cells])
        for score, cells in [(crps, missing & ~categorical), (brier, missing & categorical)]
        if cells.any()
    }


def accuracy(
    completed: Iterable[np.ndarray], data: pd.DataFrame, truth: pd.DataFrame
) -> dict[str, float]:
    """Score the imputed cells, and the pooled coefficient of x2 in x1 ~ x0 + x2 + x3."""
    tables = list(completed)
    estimate, error = _coefficient(numbers(truth))
    pooled = np.mean([_coefficient(table)[0] for table in tables])
    scores = {"error": float(pooled - estimate), "standard_error": float(error)}
    return scores | cell_scores(tables, data, truth)
