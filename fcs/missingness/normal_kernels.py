"""Conditioning a multivariate normal on each pattern's observed columns."""

import numpy as np

from fcs.jit import kernel


@kernel
def _invert(matrix: np.ndarray, size: int) -> float:
    """Invert the leading positive definite block in place; return its log determinant."""
    log_determinant = 0.0
    for k in range(size):
        log_determinant += np.log(matrix[k, k])
        scale = 1.0 / matrix[k, k]
        matrix[k, k] = 1.0
        for j in range(size):
            matrix[k, j] *= scale
        for i in range(size):
            if i != k:
                factor = matrix[i, k]
                matrix[i, k] = 0.0
                for j in range(size):
                    matrix[i, j] -= factor * matrix[k, j]
    return log_determinant


@kernel
def centre_observed(
    missing: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Write ``rows - weights * mean`` into `residuals`, with 0 in the missing cells."""
    for g in range(len(missing)):
        for row in range(bounds[g], bounds[g + 1]):
            for j in range(len(mean)):
                residuals[row, j] = (rows[row, j] - weights[row] * mean[j]) * (1 - missing[g, j])


@kernel
def condition(
    precision: np.ndarray,
    missing: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    residuals: np.ndarray,
    pulls: np.ndarray,
    uncertainty: np.ndarray,
) -> float:
    """Fill the missing cells of `residuals` with their conditional means.

    Pattern g owns the rows from ``bounds[g]`` to ``bounds[g + 1]``. `pulls` is
    ``residuals @ precision`` with the missing cells at 0. Each pattern's conditional covariance,
    times its count, is added to `uncertainty`. Returns minus the like sum of log determinants.
    """
    p = len(precision)
    gaps, block = np.empty(p, np.int64), np.empty((p, p))
    log_determinants = 0.0
    for g in range(len(missing)):
        size = 0
        for j in range(p):
            gaps[size] = j
            size += missing[g, j]
        for a in range(size):
            for b in range(size):
                block[a, b] = precision[gaps[a], gaps[b]]
        log_determinants += counts[g] * _invert(block, size)
        for a in range(size):
            for b in range(size):
                uncertainty[gaps[a], gaps[b]] += counts[g] * block[a, b]
            for row in range(bounds[g], bounds[g + 1]):
                total = 0.0
                for b in range(size):
                    total -= block[a, b] * pulls[row, gaps[b]]
                residuals[row, gaps[a]] = total
    return log_determinants
