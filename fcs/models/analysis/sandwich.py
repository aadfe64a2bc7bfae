"""Robust and clustered covariances, equal to ``vcovHC`` and ``vcovCL`` of R's sandwich package.

MacKinnon and White (1985) define HC0 to HC3; Bell and McCaffrey (2002) the clustered HC2 and HC3.
Those two are here always taken with the weights multiplied into the rows, so that HC3 is the
leave-one-cluster-out jackknife; under unequal weights ``vcovCL`` departs from that.
"""

import numpy as np

from fcs.errors import FcsValueError
from fcs.models.analysis.least_squares import triangular_factor

ROBUST_TYPES = ("HC0", "HC1", "HC2", "HC3")
_LEVERAGE_POWER = {"HC2": 0.5, "HC3": 1.0}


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


def sandwich_root(
    x: np.ndarray,
    residuals: np.ndarray,
    bread_root: np.ndarray,
    kind: str,
    cluster: np.ndarray | None,
) -> np.ndarray:
    """Return a matrix that times its transpose is the covariance.

    The (n, p) `x` and the (n,) `residuals` are both multiplied by the roots of the working
    weights; `bread_root` times its transpose is (xᵀx)⁻¹; `cluster` holds codes from 0.
    """
    if cluster is None:
        scores = _row_scores(x @ bread_root, residuals, kind)
    else:
        scores = _cluster_scores((bread_root.T @ x.T).T, residuals, kind, cluster)
    return bread_root @ triangular_factor(scores).T
