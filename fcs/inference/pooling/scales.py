"""Scales on which constrained quantities are closer to normal, and so fit for Rubin's rules."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from fcs.data.checks import check_choice
from fcs.errors import FcsValueError

Elementwise = Callable[[np.ndarray], np.ndarray]


class Scale(NamedTuple):
    """A transformation, its inverse and its derivative, on the open interval (low, high)."""

    forward: Elementwise
    inverse: Elementwise
    slope: Elementwise
    low: float
    high: float

    def onto(self, estimates: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform estimates, and their variances by the delta method."""
        outside = (estimates <= self.low) | (estimates >= self.high)
        if outside.any():
            raise FcsValueError(
                f"This scale needs estimates strictly between {self.low:g} and {self.high:g}, but "
                f"imputation {np.argwhere(outside)[0, 0] + 1} gives {estimates[outside][0]:g}. "
                "Use scale='identity'."
            )
        return self.forward(estimates), variances * self.slope(estimates) ** 2


_SCALES = {
    "identity": Scale(np.positive, np.positive, np.ones_like, -np.inf, np.inf),
    "log": Scale(np.log, np.exp, np.reciprocal, 0, np.inf),
    "logit": Scale(special.logit, special.expit, lambda p: 1 / (p * (1 - p)), 0, 1),
    "fisher_z": Scale(np.arctanh, np.tanh, lambda r: 1 / (1 - r**2), -1, 1),
}


def scale_named(name: str) -> Scale:
    """Return the scale "identity", "log", "logit" or "fisher_z"."""
    check_choice("scale", name, _SCALES)
    return _SCALES[name]
