"""Weighted least squares at the speed of the normal equations and the accuracy of QR.

It holds the designs that all analysis models fit on, and the sandwich covariances of lm and glm.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from fcs.errors import FcsValueError, listed

_ALIASED = 1e-7  # R's tolerance: the share of a column's norm that earlier columns must leave.
_ROUNDING = 1e-13
_CHOLESKY_RCOND = 3e-3  # Squared, it costs at most five of the sixteen digits.
ROBUST_TYPES = ("HC0", "HC1", "HC2", "HC3")
_LEVERAGE_POWER = {"HC2": 0.5, "HC3": 1.0}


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
    """Return √W x, for a vector or a matrix."""
    if weights is None:
        return x
    return x * (np.sqrt(weights) if x.ndim == 1 else np.sqrt(weights)[:, None])


def solve_normal(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve RᵀR b = `right`."""
    return linalg.cho_solve((factor, False), right, check_finite=False) if len(right) else right


def inverse_factor(factor: np.ndarray) -> np.ndarray:
    """Return R⁻¹, which times its transpose is (RᵀR)⁻¹."""
    return linalg.lapack.dtrtri(factor)[0] if len(factor) else factor


def with_aliased(
    kept: np.ndarray, estimates: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return all coefficients and their covariance root·rootᵀ, NaN where not `kept`."""
    padded = np.full((len(kept), 1 + root.shape[1]), np.nan)
    padded[kept] = np.column_stack([estimates, root])
    covariance = padded[:, 1:] @ padded[:, 1:].T
    covariance[~kept] = covariance[:, ~kept] = np.nan
    return padded[:, 0], covariance


class CentredDesign:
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
        back = self.uncentring()
        return with_aliased(self.kept, back @ beta, back @ root)

    def notes(self) -> list[str]:
        """Return a sentence on the aliased columns, if there are any."""
        aliased = [name for name, kept in zip(self.names, self.kept, strict=True) if not kept]
        if not aliased:
            return []
        return [
            f"{listed(aliased)} cannot be estimated and is NaN: it is constant, empty, or a "
            "combination of earlier terms. Drop the term or merge levels."
        ]


@dataclass(frozen=True)
class Solution:
    """A weighted least-squares problem at its solution `beta`, on ``predictors.x``.

    `weights` and `residuals` are the working ones, and `factor` is R with RᵀR = xᵀWx.
    """

    predictors: CentredDesign
    beta: np.ndarray
    factor: np.ndarray
    weights: np.ndarray | None
    residuals: np.ndarray


def relative_weights(weights: np.ndarray | None) -> tuple[np.ndarray | None, float]:
    """Return the weights scaled to a mean of 1, and their mean."""
    if weights is None:
        return None, 1.0
    return weights / weights.mean(), float(weights.mean())


class Whitened:
    """A design without its aliased columns, with xᵀWx = nI. An intercept stays a column of ones.

    A search for its coefficients does not depend on the columns' units or correlations.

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
        predictors = CentredDesign(x, names, weights)
        turn = inverse_factor(predictors.factor) * np.sqrt(len(x))
        turn *= np.sign(np.diag(turn))
        self.x = predictors.x @ turn
        self.kept, self.rank, self.notes = predictors.kept, predictors.rank, predictors.notes()
        self.back = predictors.uncentring() @ turn
        self.spans = np.abs(predictors.x).max(axis=0)


def _inflation(leverage: np.ndarray, kind: str) -> np.ndarray:
    if (leverage > 1 - 1e-10).any():
        raise FcsValueError(
            f"{kind} errors are undefined here, since one row or cluster alone determines a "
            "coefficient. Use robust='HC1', or merge rare levels."
        )
    return (1 - leverage) ** -_LEVERAGE_POWER[kind]


def _row_scores(q: np.ndarray, residuals: np.ndarray, kind: str) -> np.ndarray:
    rows, rank = q.shape
    if kind in _LEVERAGE_POWER:
        residuals = residuals * _inflation(np.einsum("ij,ij->i", q, q), kind)
    elif kind == "HC1":
        residuals = residuals * np.sqrt(rows / (rows - rank))
    return q * residuals[:, None]


def _cluster_scores(
    q: np.ndarray, residuals: np.ndarray, kind: str, cluster: np.ndarray
) -> np.ndarray:
    (rows, rank), sizes = q.shape, np.bincount(cluster)
    if len(sizes) < 2:
        raise FcsValueError("Clustered errors need at least two clusters.")
    scores = np.column_stack([np.bincount(cluster, column * residuals) for column in q.T])
    if kind not in _LEVERAGE_POWER:
        correction = (rows - 1) / (rows - rank) if kind == "HC1" else 1.0
        return scores * np.sqrt(correction * len(sizes) / (len(sizes) - 1))
    # Qᵀf(QQᵀ) = f(QᵀQ)Qᵀ, so a cluster needs a matrix of the coefficients' size, not its own.
    blocks = np.split(q[np.argsort(cluster, kind="stable")], np.cumsum(sizes)[:-1])
    for score, block in zip(scores, blocks, strict=True):
        leverage, axes = np.linalg.eigh(block.T @ block)
        score[:] = axes @ (_inflation(leverage, kind) * (score @ axes))
    return scores


def sandwich_scores(solution: Solution, kind: str, cluster: np.ndarray | None) -> np.ndarray:
    """Return the rows' or clusters' scores, corrected as in R's ``vcovHC`` and ``vcovCL``.

    MacKinnon and White (1985) define HC0 to HC3; Bell and McCaffrey (2002) the clustered HC2 and
    HC3. Those two are here always taken with the weights multiplied into the rows, so that HC3 is
    the leave-one-cluster-out jackknife; under unequal weights ``vcovCL`` departs from that.

    The scores are in the basis where the information is the identity. `cluster` holds codes from 0.
    """
    x, bread = scaled_rows(solution.predictors.x, solution.weights), inverse_factor(solution.factor)
    residuals = scaled_rows(solution.residuals, solution.weights)
    if cluster is None:
        return _row_scores(x @ bread, residuals, kind)
    return _cluster_scores((bread.T @ x.T).T, residuals, kind, cluster)
