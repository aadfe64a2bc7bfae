"""Normal regression of a target that is known to lie between limits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from fcs.backends.rows import Sums
from fcs.models.families import weighted

_FAR = 1e6


def _in_lower_tail(lower: np.ndarray, upper: np.ndarray) -> Sums:
    """Mirror standard normal intervals so that their chances are computed without cancellation.

    Returns the sign applied, and the log chances below each end.
    """
    mirrored = lower > -upper
    low, high = np.where(mirrored, -upper, lower), np.where(mirrored, -lower, upper)
    return np.where(mirrored, -1.0, 1.0), log_ndtr(low), log_ndtr(high)


def truncated_normal(
    means: np.ndarray, sigma: np.ndarray, limits: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Turn `uniforms` into normal draws between `limits[0]` and `limits[1]`, by inversion."""
    with np.errstate(over="ignore"):
        ends = (limits - means) / np.maximum(sigma, np.finfo(float).tiny)
    sign, below, top = _in_lower_tail(*ends.clip(-_FAR, _FAR))
    drawn = sign * ndtri_exp(top + np.log1p(uniforms * np.expm1(below - top)))
    # Only rounding, or a σ of zero, can pass a limit.
    return np.clip(means + sigma * drawn, limits[0], limits[1])


@dataclass(frozen=True)
class TruncatedNormal:
    """The likelihood in its natural parameters β/σ², then 1/σ², in which it is concave.

    Data more skewed than an exponential would send σ to infinity, so the precision gets a slight
    log barrier. A row beyond one of its limits counts as having no such limit.
    """

    barrier: float

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        precision = parameters[:, -1:, None]
        y, sigma, weights = block.y, precision**-0.5, block.weights
        means = block.scores(parameters[:, None, :-1]) / precision
        lower, upper = block.limits[:, :, None]
        a = ((np.where(y < lower, -np.inf, lower) - means) / sigma).clip(-_FAR, _FAR)
        b = ((np.where(y > upper, np.inf, upper) - means) / sigma).clip(-_FAR, _FAR)
        # Equal limits fix the value, which then says nothing about the model.
        free = np.broadcast_to(lower != upper, a.shape)
        a, b = np.where(free, a, -_FAR), np.where(free, b, _FAR)
        _, below, top = _in_lower_tail(a, b)
        log_mass = top + np.log(-np.expm1(below - top))
        at_a, at_b = (np.exp(-end * end / 2 - log_mass) / np.sqrt(2 * np.pi) for end in (a, b))
        m1 = at_a - at_b
        m2 = 1 + a * at_a - b * at_b
        z = (y - means) / sigma

        def rowwise(values: np.ndarray) -> np.ndarray:
            return weighted(values * free, weights)

        log_density = (0.5 + self.barrier) * np.log(precision) - z * z / 2 - log_mass
        by_precision = -means * sigma * (z - m1) - (z * z - m2 - 2 * self.barrier) / precision / 2
        gradient = np.column_stack(
            [block.project(rowwise(sigma * (z - m1)))[:, 0], rowwise(by_precision).sum(axis=2)]
        )
        value = rowwise(log_density)[:, 0].sum(axis=1)
        if not curved:
            return value, gradient
        m3 = 2 * m1 + a * a * at_a - b * b * at_b
        m4 = 3 * m2 + a * a * a * at_a - b * b * b * at_b
        # The covariances of the sufficient statistics y and y²/2.
        first, across, second = m2 - m1 * m1, sigma * (m3 - m1 * m2) / 2, (m4 - m2 * m2) / 4
        mixed = (means * first + across) / precision
        last = (
            means * (means * first + 2 * across) + (second + self.barrier) / precision
        ) / precision
        information = np.empty((*gradient.shape, gradient.shape[1]))
        information[:, :-1, :-1] = block.crossproducts(rowwise(first / precision))[:, 0]
        information[:, -1, :-1] = information[:, :-1, -1] = -block.project(rowwise(mixed))[:, 0]
        information[:, -1, -1] = rowwise(last)[:, 0].sum(axis=1)
        return value, gradient, information
