"""Designs turned to uncorrelated columns of unit size, so that a search ignores their units."""

from collections.abc import Sequence

import numpy as np

from fcs.models.analysis.least_squares import Predictors, inverse_factor


def relative_weights(weights: np.ndarray | None) -> tuple[np.ndarray | None, float]:
    """Return the weights scaled to a mean of 1, and their mean."""
    if weights is None:
        return None, 1.0
    return weights / weights.mean(), float(weights.mean())


class Whitened:
    """A design without its aliased columns, with xᵀWx = nI. An intercept stays a column of ones.

    Attributes
    ----------
    x
        The (n, rank) design; the array that was given is overwritten.
    kept, notes
        Which of the p columns count, and a sentence on those that do not.
    back
        The upper triangular matrix that takes coefficients of `x` to those of the kept columns.
    spans
        The greatest size of each kept column, after centring.
    """

    def __init__(self, x: np.ndarray, names: Sequence[str], weights: np.ndarray | None) -> None:
        predictors = Predictors(x, names, weights)
        turn = inverse_factor(predictors.factor) * np.sqrt(len(x))
        turn *= np.sign(np.diag(turn))
        self.x = predictors.x @ turn
        self.kept, self.rank, self.notes = predictors.kept, predictors.rank, predictors.notes()
        self.back = predictors.uncentring() @ turn
        self.spans = np.abs(predictors.x).max(axis=0)


def with_aliased(
    kept: np.ndarray, estimates: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return all coefficients and their covariance root·rootᵀ, NaN where not `kept`."""
    padded = np.full((len(kept), 1 + root.shape[1]), np.nan)
    padded[kept] = np.column_stack([estimates, root])
    covariance = padded[:, 1:] @ padded[:, 1:].T
    covariance[~kept] = covariance[:, ~kept] = np.nan
    return padded[:, 0], covariance
