"""The sandwich of an equation's conditional expectation, from draws of the missing data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fcs.errors import FcsValueError
from fcs.inference.estimators.roots import inverse

Drawn = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""The (n, p) terms at some parameters, of data drawn at those same parameters."""

_BATCH = 100
_MOST_BATCHES = 50


@dataclass(frozen=True)
class Linearised:
    """The expected equation near some parameters.

    `back` inverts its slope, and `step` leads to its root. `sampling` is the covariance of that
    root, and `noise` the covariance that one draw of the missing data adds. `doubt` is the relative
    Monte Carlo error of the standard errors, after `n_draws` draws.
    """

    back: np.ndarray
    step: np.ndarray
    sampling: np.ndarray
    noise: np.ndarray
    doubt: float
    n_draws: int

    @property
    def noise_ratio(self) -> float:
        """The most that one draw adds to a parameter's variance, as a multiple of it."""
        return float((self.noise.diagonal() / self.sampling.diagonal()).max())


def _slope(drawn: Drawn, theta: np.ndarray, steps: np.ndarray, seed: int) -> np.ndarray:
    """Central differences under common random numbers. `steps` shrink to stay within range."""
    slope = np.empty((len(theta), len(theta)))
    for j, axis in enumerate(np.eye(len(theta))):
        for _ in range(20):
            up, down = (
                drawn(theta + sign * steps[j] * axis, np.random.default_rng(seed)).sum(axis=0)
                for sign in (1, -1)
            )
            slope[:, j] = (up - down) / (2 * steps[j])
            if np.isfinite(slope[:, j]).all():
                break
            steps[j] /= 2
    return slope


def linearise(
    drawn: Drawn, theta: np.ndarray, errors: np.ndarray, rng: np.random.Generator, doubt: float
) -> Linearised:
    """Draw until the standard errors are known to within the share `doubt`.

    The slope is the total derivative, through the draws as well, and that is what allows for the
    missing information. Differences span the complete-data `errors`, so that draws which jump, as
    those of a category do, still show their slope.
    """
    first = drawn(theta, rng)
    steps = errors * min(1.0, np.sqrt(len(first)) / 10)
    # Sums are kept about the first draw, so that what is observed cancels exactly.
    shifts, squares, slopes = np.zeros(first.shape), np.zeros((len(theta),) * 2), []
    for count in range(_BATCH, _BATCH * _MOST_BATCHES + 1, _BATCH):
        for seed in rng.integers(2**63, size=_BATCH).tolist():
            shift = drawn(theta, rng) - first
            shifts += shift
            squares += shift.T @ shift
            slopes.append(_slope(drawn, theta, steps, seed))
        if not (np.isfinite(shifts).all() and np.isfinite(slopes).all()):
            raise FcsValueError(f"psi is not finite for some draws near {theta.tolist()}.")
        back = inverse(np.mean(slopes, axis=0))
        means = (first + shifts / count) @ back.T
        noise = back @ (squares - shifts.T @ shifts / count) @ back.T / (count - 1)
        sampling = means.T @ means - noise / count
        # To first order, a slope's error moves each variance by twice this.
        moves = np.einsum("ij,djk,ki->di", back, slopes, sampling) / sampling.diagonal()
        left = float(moves.std(axis=0).max() / np.sqrt(count))
        if left < doubt:
            break
    return Linearised(back, -means.sum(axis=0), sampling, noise, left, count)
