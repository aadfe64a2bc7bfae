"""Newton's method by finite differences, for the few variance parameters of a mixed model.

The parameters are the entries of triangular roots, of either sign. A variance of zero is then an
ordinary smooth minimum, and needs no bounds.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Criterion = Callable[[np.ndarray], float]

_MOST_STEPS = 200
_DIFFERENCE = 3e-4
_NEAR = 1e-2
_CLOSE = 1e-8  # In deviance; the step that is then taken squares the error.
_CLOSE_ENOUGH = 1e-4  # Where rounding hides any further gain.


class Minimum(NamedTuple):
    """Where the search ended; `flat` if the criterion is the same along some line through it.

    The rows of `errors` are steps of one standard error along the Hessian's axes, flat ones
    left out.
    """

    parameters: np.ndarray
    converged: bool
    flat: bool
    errors: np.ndarray


def _derivatives(
    criterion: Criterion, at: np.ndarray, value: float, scales: np.ndarray, precise: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and the Hessian, with each parameter in units of its scale."""
    moves = np.diag(scales * _DIFFERENCE)
    up, down = (np.array([criterion(at + sign * m) - value for m in moves]) for sign in (1, -1))
    hessian = np.diag(up + down)
    for i, j in itertools.combinations(range(len(at)), 2):
        both = sum(criterion(at + sign * (moves[i] + moves[j])) - value for sign in (1, -1))
        hessian[i, j] = hessian[j, i] = (both - hessian[i, i] - hessian[j, j]) / 2
    rises = up - down
    if precise:  # Richardson's extrapolation.
        wider = np.array([criterion(at + 2 * m) - criterion(at - 2 * m) for m in moves])
        rises = (8 * rises - wider) / 6
    return rises / (2 * _DIFFERENCE), hessian / _DIFFERENCE**2


def _descend(
    criterion: Criterion, at: np.ndarray, value: float, step: np.ndarray
) -> tuple[np.ndarray, float] | None:
    for halvings in range(20):
        trial = at + step / 2**halvings
        if (lower := criterion(trial)) < value:
            return trial, lower
    return None


def _best_multiple(criterion: Criterion, start: np.ndarray) -> tuple[np.ndarray, float]:
    value = criterion(start)
    for factor, most in ((0.5, 3), (2.0, 24)):
        for _ in range(most):
            if not (lower := criterion(start * factor)) < value - _NEAR:
                break
            start, value = start * factor, lower
    return start, value


def minimise(
    criterion: Criterion, start: np.ndarray, scale: Callable[[np.ndarray], np.ndarray], rows: int
) -> Minimum:
    """Minimise a deviance over `rows` rows; ``scale(at)`` gives each parameter's natural unit."""
    at, value = _best_multiple(criterion, start)
    noise = 1e-4 + 1e-8 * rows  # What rounding leaves in a curvature.
    precise, errors = False, np.empty((0, len(at)))
    for _ in range(_MOST_STEPS):
        scales = scale(at)
        with np.errstate(invalid="ignore"):
            gradient, hessian = _derivatives(criterion, at, value, scales, precise)
        if not np.isfinite(hessian + gradient).all():
            break
        curvatures, axes = np.linalg.eigh(hessian)
        slopes, flat = gradient @ axes, bool(curvatures[0] < 10 * noise)
        curved = curvatures >= 10 * noise
        errors = (axes[:, curved] * np.sqrt(2 / curvatures[curved])).T * scales
        moves = -slopes / np.maximum(np.abs(curvatures), noise)
        gain, saddle = -slopes @ moves, curvatures[0] < -10 * noise
        if precise and gain < _CLOSE and not saddle:
            return Minimum(at + scales * (axes @ moves), True, flat, errors)
        if saddle:
            moves[0] = np.copysign(max(abs(moves[0]), 0.25), moves[0])
        step = axes @ moves
        moved = _descend(criterion, at, value, scales * step / max(1, np.abs(step).max()))
        if moved is None and precise:
            return Minimum(at, bool(gain < _CLOSE_ENOUGH), flat, errors)
        precise = precise or moved is None or gain < _NEAR
        at, value = moved or (at, value)
    return Minimum(at, False, False, errors)
