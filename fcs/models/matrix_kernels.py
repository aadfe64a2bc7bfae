"""Small dense linear algebra, for each matrix of a batch.

First come Cholesky factors and their solves; then the conditioning of a multivariate normal on each
missingness pattern's observed columns, by the sweep operator.
"""

import functools
import math
from typing import Any

import numpy as np

from fcs.backends.cpu.simd import LANES, add_totals, fma, load_register, splat, store, zero_register
from fcs.jit import kernel, part, summing_kernel

# Shares of a column's sum of squares: what must remain after centring, and after the rest.
CONSTANT_SHARE = 1e-12
_REDUNDANT = 1e-10
# Patterns with equally many missing columns are inverted side by side, in vector instructions.
_BATCH_PATTERNS = 64

ROUNDING = 6e-8
"""The error of a single-precision cross-product, as a share of its columns' sums of squares."""


def factorise(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cholesky factors of (batch, n, n) positive semidefinite matrices, and their pivots.

    A column that earlier ones explain has pivot 0, and a 1 on the diagonal with zeros below it,
    so that solving leaves it out. Only lower triangles are read.
    """
    factors, pivots = np.empty(matrices.shape), np.empty(matrices.shape[:2])
    factorise_into(matrices, factors, pivots)
    return factors, pivots


@part
def _solve_four(given: np.ndarray, low: np.ndarray, first: int, inverses: np.ndarray) -> None:
    """Fill four rows of a factor, which are zero, up to their first one's diagonal.

    They meet two earlier rows at a time, and so share the loads. `inverses` has eight to spare.
    """
    size, zero = len(low), zero_register(low)
    for j in range(0, first, 2):
        s = t = u = v = zero, zero
        for i in range(0, j, 4):
            two = load_register(low, j * size + i), load_register(low, (j + 1) * size + i)
            s = _add_two(two, load_register(low, first * size + i), s)
            t = _add_two(two, load_register(low, (first + 1) * size + i), t)
            u = _add_two(two, load_register(low, (first + 2) * size + i), u)
            v = _add_two(two, load_register(low, (first + 3) * size + i), v)
        store(inverses, size, splat(0.0))
        add_totals(inverses, size, (s[0], t[0], u[0], v[0]))
        add_totals(inverses, size + 4, (s[1], t[1], u[1], v[1]))
        at, later = np.uint64(j), np.uint64(j + 1)
        for r in range(4):
            row = np.uint64(first + r)
            low[row, at] = (given[row, at] - inverses[np.uint64(size + r)]) * inverses[at]
            known = inverses[np.uint64(size + 4 + r)] + low[row, at] * low[later, at]
            low[row, later] = (given[row, later] - known) * inverses[later]


@part
def _add_two(two: Any, other: Any, sums: Any) -> Any:
    return fma(two[0], other, sums[0]), fma(two[1], other, sums[1])


@summing_kernel
def factorise_into(matrices: np.ndarray, factors: np.ndarray, pivots: np.ndarray) -> None:
    size = matrices.shape[1]
    inverses = np.empty(size + LANES)
    for k in range(len(matrices)):
        given, low, shared = matrices[k], factors[k], 0
        for row in range(size):
            if row % 4 == 0:
                for r in range(np.uint64(row), np.uint64(min(row + 4, size))):
                    for j in range(size):
                        low[r, j] = 0.0
                shared = row if row + 4 <= size else 0
                _solve_four(given, low, shared, inverses)
            left = 0.0
            for j in range(shared, row + 1):
                known = 0.0
                for i in range(j):
                    known += low[row, i] * low[j, i]
                left = given[row, j] - known
                if j < row:
                    low[row, j] = left * inverses[j]
            centred = given[row, row] - (low[row, 0] * low[row, 0] if row else 0.0)
            if left > max(CONSTANT_SHARE * given[row, row], _REDUNDANT * centred, 0.0):
                pivots[k, row], low[row, row] = left, math.sqrt(left)
                inverses[row] = 1.0 / low[row, row]
            else:
                pivots[k, row], low[row, row], inverses[row] = 0.0, 1.0, 0.0


@summing_kernel
def solve_lower(factors: np.ndarray, pivots: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve L x = v for (batch, n) vectors, with zeros where the pivot is zero."""
    out = np.zeros(vectors.shape)
    for k in range(len(vectors)):
        for row in range(vectors.shape[1]):
            if pivots[k, row] > 0.0:
                known = 0.0
                for i in range(row):
                    known += factors[k, row, i] * out[k, i]
                out[k, row] = (vectors[k, row] - known) / factors[k, row, row]
    return out


@summing_kernel
def solve_upper(factors: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve Lᵀ x = v for (batch, n) vectors, on the factors' first n rows and columns."""
    out = vectors.copy()
    for k in range(len(vectors)):
        for row in range(vectors.shape[1] - 1, -1, -1):
            found = out[k, row] / factors[k, row, row]
            out[k, row] = found
            for i in range(row):
                out[k, i] -= factors[k, row, i] * found
    return out


def tolerates_rounding(
    matrices: np.ndarray, factors: np.ndarray, pivots: np.ndarray, tolerance: float
) -> np.ndarray:
    """Whether rounding changes the inverse of each factorised matrix by less than `tolerance`.

    Pivots show most near-dependences, and solving for one irregular vector shows the rest.
    """
    solved = solve_upper(factors, _probes(*pivots.shape))
    room = matrices.diagonal(0, 1, 2) * (ROUNDING / tolerance)
    with np.errstate(all="ignore"):  # A wild value overflows single precision.
        return np.asarray(((pivots > room) & (room * solved * solved < 1)).all(axis=1))


@functools.lru_cache(256)
def _probes(n_chains: int, size: int) -> np.ndarray:
    places = np.arange(size)
    return np.tile(np.copysign(1 + 0.3 * np.cos(places), np.sin(places**2 + 1)), (n_chains, 1))


@kernel
def _sweep_operator(blocks: np.ndarray, size: int, lanes: int, logs: np.ndarray) -> None:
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
def _next_batch(missing: np.ndarray, first: int, unknowns: np.ndarray) -> tuple[int, int]:
    """List the missing columns of patterns from `first` that lack equally many; count both."""
    size = lanes = 0
    for g in range(first, min(first + _BATCH_PATTERNS, len(missing))):
        own = 0
        for j in range(missing.shape[1]):
            unknowns[lanes, own] = j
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
    gradients: np.ndarray,
    uncertainty: np.ndarray,
) -> float:
    """Fill the missing cells of `residuals` with their conditional means.

    Pattern g owns the rows from ``bounds[g]`` to ``bounds[g + 1]``. `gradients` is
    ``residuals @ precision`` with the missing cells at 0. Each pattern's conditional covariance,
    times its count, is added to the lower half of `uncertainty`. Returns minus the like sum of log
    determinants.
    """
    unknowns, logs = (
        np.empty((_BATCH_PATTERNS, len(precision)), np.uint64),
        np.empty(_BATCH_PATTERNS),
    )
    blocks, filling = np.empty((0, 0, 0)), np.empty(len(precision))
    first, log_determinants = 0, 0.0
    while first < len(missing):
        size, lanes = _next_batch(missing, first, unknowns)
        if size != len(blocks) or lanes > blocks.shape[2]:
            blocks = np.empty((size, size, lanes))
        for a in range(size):
            for b in range(a + 1):
                for lane in range(lanes):
                    blocks[a, b, lane] = precision[unknowns[lane, a], unknowns[lane, b]]
        _sweep_operator(blocks, size, lanes, logs)
        for lane in range(lanes):
            g = first + lane
            count = float(counts[g])
            log_determinants += count * logs[lane]
            for row in range(bounds[g], bounds[g + 1]):
                share = count if row == bounds[g] else 0.0
                for a in range(size):
                    unknown, total = unknowns[lane, a], 0.0
                    gradient = gradients[row, unknown]
                    for b in range(a):
                        entry, other = blocks[a, b, lane], unknowns[lane, b]
                        uncertainty[unknown, other] -= share * entry
                        total += entry * gradients[row, other]
                        filling[b] += entry * gradient
                    uncertainty[unknown, unknown] -= share * blocks[a, a, lane]
                    filling[a] = total + blocks[a, a, lane] * gradient
                for a in range(size):
                    residuals[row, unknowns[lane, a]] = filling[a]
        first += lanes
    return log_determinants
