"""Weighted least squares at the speed of the normal equations and the accuracy of QR."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from fcs.errors import listed

_ALIASED = 1e-7  # R's tolerance: the share of a column's norm that earlier columns must leave.
_ROUNDING = 1e-13
_CHOLESKY_RCOND = 3e-3  # Squared, it costs at most five of the sixteen digits.


@functools.singledispatch
def triangular_factor(a: np.ndarray) -> np.ndarray:
    """Return upper triangular R with RᵀR = AᵀA: by Cholesky where that is safe, else by QR."""
    gram = a.T @ a
    norms = np.sqrt(np.diag(gram))
    if not norms.size:
        return gram
    if norms.all():
        factor, failed = linalg.lapack.dpotrf(gram / np.outer(norms, norms))
        if not failed and linalg.lapack.dtrcon(factor)[0] > _CHOLESKY_RCOND:
            return factor * norms
    return np.asarray(np.linalg.qr(a, mode="r"))


def _independent(factor: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Mark the columns of which the earlier marked ones leave more than their floor."""
    rows, count = factor.shape
    if rows == count and (np.abs(np.diag(factor)) > floors).all():
        return np.ones(count, bool)
    kept, basis, rank = np.zeros(count, bool), np.empty((count, rows)), 0
    for column in range(count):
        rest = factor[:, column]
        for _ in range(2):
            rest = rest - (basis[:rank] @ rest) @ basis[:rank]
        if (norm := np.linalg.norm(rest)) > floors[column]:
            kept[column], basis[rank] = True, rest / norm
            rank += 1
    return kept


def scaled_rows(x: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return √W x."""
    return x if weights is None else x * np.sqrt(weights)[:, None]


def solve_normal(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve RᵀR b = `right`."""
    return linalg.cho_solve((factor, False), right, check_finite=False) if len(right) else right


def inverse_factor(factor: np.ndarray) -> np.ndarray:
    """Return R⁻¹, which times its transpose is (RᵀR)⁻¹."""
    return linalg.lapack.dtrtri(factor)[0] if len(factor) else factor


class Predictors:
    """A design, centred if it has an intercept, without its aliased columns.

    As in R, the later of dependent columns is the aliased one. Unlike R, a column is judged
    after centring, so that one far from zero is not mistaken for the intercept.

    Attributes
    ----------
    x
        The (n, rank) design; the array that was given is overwritten.
    kept, centre
        For each of the p columns, whether it is in `x`, and what was taken off it.
    factor
        R with RᵀR = xᵀWx.
    """

    def __init__(self, x: np.ndarray, names: Sequence[str], weights: np.ndarray | None) -> None:
        self.names = names
        self.intercept = bool(names) and names[0] == "(Intercept)"
        self.centre = np.zeros(len(names))
        total = len(x) if weights is None else weights.sum()
        if self.intercept:
            sums = x.sum(axis=0) if weights is None else weights @ x
            self.centre[1:] = sums[1:] / total
            x -= self.centre
        factor = triangular_factor(scaled_rows(x, weights))
        noise = _ROUNDING * np.abs(self.centre) * np.sqrt(total)
        self.kept = _independent(factor, _ALIASED * np.linalg.norm(factor, axis=0) + noise)
        self.rank = int(self.kept.sum())
        self.x, self.factor = x, factor
        if not self.kept.all():
            self.x, self.factor = x[:, self.kept], triangular_factor(factor[:, self.kept])

    def uncentred(self) -> np.ndarray:
        """Return the kept columns as they were given."""
        return self.x + self.centre[self.kept]

    def uncentring(self) -> np.ndarray:
        """Return the matrix that takes coefficients of `x` to those of the columns as given."""
        matrix = np.eye(self.rank)
        matrix[:1] -= self.centre[self.kept]
        return matrix

    def restore(self, beta: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return all p coefficients and their covariance, from `beta` and its root·rootᵀ."""
        count, back = len(self.kept), self.uncentring()
        coefficients, covariance = np.full(count, np.nan), np.full((count, count), np.nan)
        coefficients[self.kept] = back @ beta
        root = back @ root
        covariance[np.ix_(self.kept, self.kept)] = root @ root.T
        return coefficients, covariance

    def notes(self) -> list[str]:
        """Return a sentence on the aliased columns, if there are any."""
        aliased = [name for name, kept in zip(self.names, self.kept, strict=True) if not kept]
        if not aliased:
            return []
        return [
            f"{listed(aliased)} cannot be estimated and is NaN: it is constant, empty, or a "
            "combination of earlier terms. Drop the term or merge levels."
        ]
