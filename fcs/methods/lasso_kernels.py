"""Coordinate descent for the lasso, on cross-products (Friedman, Hastie and Tibshirani 2010)."""

import math

import numpy as np

from fcs.kit import kernel

_MOST_SWEEPS = 2000


@kernel
def descend(
    curvatures: np.ndarray,
    gradients: np.ndarray,
    start: np.ndarray,
    penalties: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Minimise ½ dᵀHd − gᵀd + λ‖β‖₁ over β = `start` + d, for each fit on the first axis.

    The first coefficient is free. A fit ends when no step of a sweep gains more than `tolerance`.
    """
    out, slopes = start.copy(), gradients.copy()
    for k in range(len(out)):
        curvature, slope, beta = curvatures[k], slopes[k], out[k]
        for _ in range(_MOST_SWEEPS):
            largest = 0.0
            for j in range(len(beta)):
                own = curvature[j, j]
                if own <= 0.0:
                    continue
                pull = slope[j] + own * beta[j]
                excess = max(abs(pull) - (penalties[k] if j else 0.0), 0.0)
                shrunk = math.copysign(excess, pull) / own
                step = shrunk - beta[j]
                if step != 0.0:
                    beta[j] = shrunk
                    for i in range(len(beta)):
                        slope[i] -= step * curvature[j, i]
                    largest = max(largest, own * step * step)
            if largest <= tolerance:
                break
    return out
