"""When cross-products may be summed in single precision, which takes half the time.

They serve only draws, and only where rounding is far below the sampling error. A chain whose
predictors prove too nearly collinear for that sums again exactly, and at all later visits.
"""

import functools

import numpy as np

from fcs.backends.visit import Training
from fcs.models.matrix_kernels import solve_upper

ROUNDING = 6e-8
"""The error of a rough cross-product, as a share of its columns' sums of squares."""

_LEAST_WORK = 2_000_000


def rough_chains(training: Training) -> np.ndarray:
    """Mark the chains that should try rough sums."""
    if training.n_rows * training.n_coefficients**2 < _LEAST_WORK:
        return np.zeros(training.n_chains, dtype=bool)
    return np.array(["is_exact" not in memory for memory in training.memory])


def stay_exact(training: Training, chains: np.ndarray) -> None:
    for chain in np.flatnonzero(chains):
        training.memory[chain]["is_exact"] = True


def withstands(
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
