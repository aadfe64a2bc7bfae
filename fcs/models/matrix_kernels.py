"""Small dense linear algebra, for each matrix of a batch in turn."""

import math
from typing import Any

import numpy as np

from fcs.backends.cpu.simd import LANES, add_totals, fma, load_register, splat, store, zero_register
from fcs.jit import part, summing_kernel

# Shares of a column's sum of squares: what must remain after centring, and after the rest.
CONSTANT_SHARE = 1e-12
_REDUNDANT = 1e-10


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
