"""Checks of the arguments that several pooling functions share."""

from numbers import Real
from typing import Any

import numpy as np

from fcs.errors import FcsValueError


def check_several(m: int) -> None:
    """Refuse to pool fewer than two imputations."""
    if m < 2:
        raise FcsValueError(
            f"Pooling needs at least 2 imputations to measure the variance between them, not {m}. "
            "Impute with a larger m, such as m=20."
        )


def check_poolable(terms: Any, qhat: np.ndarray, u: np.ndarray) -> None:
    """Refuse (m, k) estimates or variances that are not finite, and negative variances."""
    unusable = ~(np.isfinite(qhat) & np.isfinite(u) & (u >= 0))
    if unusable.any():
        k, j = np.argwhere(unusable)[0]
        raise FcsValueError(
            f"In imputation {k + 1}, {terms[j]!r} has estimate {qhat[k, j]:g} and "
            f"variance {u[k, j]:g}, which cannot be pooled. The fit may have failed to "
            "converge: inspect it, and simplify the model or rescale its columns."
        )


def known_dfcom(known: Any) -> np.ndarray:
    """Return a model's complete-data degrees of freedom: at least 1, and infinite if unknown."""
    values = np.asarray(known, float)
    return np.where(np.isnan(values), np.inf, np.maximum(values, 1.0))


def chosen_dfcom(given: Any, known: float | None) -> float:
    """Return the user's complete-data degrees of freedom, else the model's, else infinity."""
    if given is None:
        return float(known_dfcom(known))
    if not isinstance(given, Real) or not float(given) >= 1:
        raise FcsValueError(f"dfcom must be a number of at least 1, or infinity, not {given!r}.")
    return float(given)
