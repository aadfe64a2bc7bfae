"""Drawing the missing part of each row of a multivariate normal sample."""

import numpy as np

from fcs.jit import summing_kernel


@summing_kernel
def _factor(precision: np.ndarray, gaps: np.ndarray, size: int, lower: np.ndarray) -> None:
    """Write the Cholesky factor of the gaps' block, with the reciprocals on its diagonal."""
    for a in range(size):
        for b in range(a + 1):
            total = precision[gaps[a], gaps[b]]
            for c in range(b):
                total -= lower[a, c] * lower[b, c]
            lower[a, b] = total * lower[b, b] if b < a else 1.0 / np.sqrt(total)


@summing_kernel
def draw_gaps(
    mean: np.ndarray,
    precision: np.ndarray,
    missing: np.ndarray,
    bounds: np.ndarray,
    noise: np.ndarray,
    table: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Redraw the missing cells of `table` given the others, using up a `noise` for each.

    Pattern g owns the rows from ``bounds[g]`` to ``bounds[g + 1]``. The sums and the sums of
    squares of each column's draws are added to the (2, columns) `moments`.
    """
    p = len(mean)
    gaps, lower = np.empty(p, np.uint64), np.empty((p, p))
    residual, work = np.empty(p), np.empty(p)
    used = 0
    for g in range(len(missing)):
        size = 0
        for j in range(p):
            gaps[size] = j
            size += missing[g, j]
        _factor(precision, gaps, size, lower)
        for row in range(bounds[g], bounds[g + 1]):
            for j in range(p):
                residual[j] = table[row, j] - mean[j]
            for a in range(size):
                residual[gaps[a]] = 0.0
            for a in range(size):
                total, gap = 0.0, gaps[a]
                for j in range(p):
                    total -= precision[gap, j] * residual[j]
                for b in range(a):
                    total -= lower[a, b] * work[b]
                work[a] = total * lower[a, a]
            for a in range(size - 1, -1, -1):
                total, gap = work[a] + noise[used + a], gaps[a]
                for b in range(a + 1, size):
                    total -= lower[b, a] * work[b]
                work[a] = total * lower[a, a]
                value = mean[gap] + work[a]
                table[row, gap] = value
                moments[0, gap] += value
                moments[1, gap] += value * value
            used += size
