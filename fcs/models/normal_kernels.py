"""Conditioning a multivariate normal on each pattern's observed columns."""

import numpy as np

from fcs.jit import kernel

# Patterns with equally many gaps are inverted side by side, so that the loops are vector ones.
_LANES = 64


@kernel
def _sweep(blocks: np.ndarray, size: int, lanes: int, logs: np.ndarray) -> None:
    """Turn the lower half of each ``blocks[:size, :size, lane]`` into minus its inverse.

    The log determinants go into `logs`.
    """
    column, scale, factor = np.empty((size, lanes)), np.empty(lanes), np.empty(lanes)
    determinant = np.ones(lanes)
    for lane in range(lanes):
        logs[lane] = 0.0
    for k in range(size):
        for i in range(size):
            high, low = max(i, k), min(i, k)
            for lane in range(lanes):
                column[i, lane] = blocks[high, low, lane]
                blocks[high, low, lane] = 0.0
        for lane in range(lanes):
            determinant[lane] *= column[k, lane]
            scale[lane], column[k, lane] = 1.0 / column[k, lane], -1.0
        for i in range(size):
            for lane in range(lanes):
                factor[lane] = column[i, lane] * scale[lane]
            for j in range(i + 1):
                for lane in range(lanes):
                    blocks[i, j, lane] -= factor[lane] * column[j, lane]
        if k % 16 == 15 or k == size - 1:  # Before the product can overflow.
            for lane in range(lanes):
                logs[lane] += np.log(determinant[lane])
                determinant[lane] = 1.0


@kernel
def _next_batch(missing: np.ndarray, first: int, gaps: np.ndarray) -> tuple[int, int]:
    """List the gaps of the patterns from `first` that have equally many; return both counts."""
    size = lanes = 0
    for g in range(first, min(first + _LANES, len(missing))):
        own = 0
        for j in range(missing.shape[1]):
            gaps[lanes, own] = j
            own += missing[g, j]
        if lanes and own != size:
            break
        size, lanes = own, lanes + 1
    return size, lanes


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
    times its count, is added to the lower half of `uncertainty`. Returns minus the like sum of log
    determinants.
    """
    gaps, logs = np.empty((_LANES, len(precision)), np.uint64), np.empty(_LANES)
    blocks, filling = np.empty((0, 0, 0)), np.empty(len(precision))
    first, log_determinants = 0, 0.0
    while first < len(missing):
        size, lanes = _next_batch(missing, first, gaps)
        if size != len(blocks) or lanes > blocks.shape[2]:
            blocks = np.empty((size, size, lanes))
        for a in range(size):
            for b in range(a + 1):
                for lane in range(lanes):
                    blocks[a, b, lane] = precision[gaps[lane, a], gaps[lane, b]]
        _sweep(blocks, size, lanes, logs)
        for lane in range(lanes):
            g = first + lane
            count = float(counts[g])
            log_determinants += count * logs[lane]
            for row in range(bounds[g], bounds[g + 1]):
                share = count if row == bounds[g] else 0.0
                for a in range(size):
                    gap, total = gaps[lane, a], 0.0
                    pull = pulls[row, gap]
                    for b in range(a):
                        entry, other = blocks[a, b, lane], gaps[lane, b]
                        uncertainty[gap, other] -= share * entry
                        total += entry * pulls[row, other]
                        filling[b] += entry * pull
                    uncertainty[gap, gap] -= share * blocks[a, a, lane]
                    filling[a] = total + blocks[a, a, lane] * pull
                for a in range(size):
                    residuals[row, gaps[lane, a]] = filling[a]
        first += lanes
    return log_determinants
