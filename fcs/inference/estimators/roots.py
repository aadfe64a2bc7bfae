"""Slopes and roots of an estimating function, whatever the units of its parameters."""

from collections.abc import Callable

import numpy as np

from fcs.errors import FcsValueError

Function = Callable[[np.ndarray], np.ndarray]
"""From (p,) parameters to each unit's terms, (n, p); NaN outside the parameters' range."""

_CHANGE = 1e-6  # By how much of their size a difference should move the terms.
_MOST_TRIES = 60


def sizes(terms: np.ndarray) -> np.ndarray:
    """The root sum of squares of each equation's terms, which is the noise in its sum."""
    return np.maximum(np.sqrt(np.einsum("ij,ij->j", terms, terms)), 1e-150)


def inverse(slope: np.ndarray) -> np.ndarray:
    """Invert a matrix whose rows and columns have units of their own."""
    rows = np.abs(slope).max(axis=1, keepdims=True).clip(1e-300)
    try:
        return np.linalg.inv(slope / rows) / rows.T
    except np.linalg.LinAlgError:
        raise FcsValueError(
            "The equations do not determine every parameter. Give one equation for each."
        ) from None


class Newton:
    """Newton's method by differences, whose steps are kept from one function to the next."""

    def __init__(self, start: np.ndarray) -> None:
        self.steps = _CHANGE * np.where(start == 0, 1.0, np.abs(start))
        self.errors, self.back = np.ones(len(start)), np.eye(len(start))

    def slope(self, function: Function, theta: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return the (equations, parameters) derivative of the sums; `terms` are at `theta`."""
        size = sizes(terms)
        return np.column_stack([self._partial(function, theta, j, size) for j in range(len(theta))])

    def _partial(
        self, function: Function, theta: np.ndarray, j: int, size: np.ndarray
    ) -> np.ndarray:
        up, down, finest = theta.copy(), theta.copy(), 4 * np.spacing(abs(theta[j]))
        for _ in range(_MOST_TRIES):
            step = max(self.steps[j], finest)
            up[j], down[j] = theta[j] + step, theta[j] - step
            difference = function(up) - function(down)
            change = (sizes(difference) / size).max() / _CHANGE
            if 0.1 < change < 100 or (step == finest and 100 <= change < np.inf):
                return difference.sum(axis=0) / (up[j] - down[j])
            self.steps[j] = step / (np.clip(change, 1e-3, 1e3) if np.isfinite(change) else 10)
        raise FcsValueError(
            f"The equations do not change smoothly with parameter {j} near {theta.tolist()}. "
            "They must depend on every parameter, without jumps."
        )

    def root(self, function: Function, theta: np.ndarray, tolerance: float) -> np.ndarray:
        """Solve from `theta` to `tolerance` standard errors, and keep `errors` and `back`."""
        terms = function(theta)
        if not np.isfinite(terms).all():
            raise FcsValueError(f"The equations are not finite at {theta.tolist()}. Change start.")
        slope = self.slope(function, theta, terms)
        for _ in range(_MOST_TRIES):
            self.back = back = inverse(slope)
            self.errors = sizes(terms @ back.T)
            step = -back @ terms.sum(axis=0)
            if (length := self.length(step, theta)) < tolerance:
                return theta + step
            for share in 0.5 ** np.arange(_MOST_TRIES):
                terms = function(trial := theta + share * step)
                onward = -back @ terms.sum(axis=0)
                if (left := self.length(onward, theta)) < tolerance and length < 10:
                    return trial + onward
                if left < length:
                    slope = self.slope(function, trial, terms)
                    # Past a fold lies another root, such as the negative of a standard deviation.
                    if np.linalg.slogdet(back @ slope)[0] > 0:
                        break
            else:
                break
            theta = trial
        raise FcsValueError(
            f"The equations have no root near {theta.tolist()}. Start nearer, for example from "
            "the complete rows' estimates."
        )

    def is_flat(self, back: np.ndarray) -> bool:
        """Whether the slope that `back` inverts keeps next to none of the last root's slope."""
        return bool(np.abs(np.linalg.eigvals(back @ inverse(self.back))).max() > 1e6)

    def length(self, step: np.ndarray, theta: np.ndarray) -> float:
        """The longest part of `step` in standard errors, less what rounding explains."""
        return float(((np.abs(step) - 4 * np.spacing(np.abs(theta))) / self.errors).max())
