"""Likelihoods of categories and of bounded numbers, as array expressions over blocks of rows.

Parameters are (chains, size). `classes` maps a categorical target's codes to the family's classes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_ndtr, logit, ndtri_exp

from fcs.backends.chains import Sums
from fcs.backends.protocol import beside, on_host

_SAFE_SCORE = 500.0
_FAR = 1e6


def weighted(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Multiply (chains, sets, rows) values by a block's weights, if it has any."""
    return values if weights is None else values * weights[:, None]


def _over_sets(values: np.ndarray) -> np.ndarray:
    return values if values.shape[1] == 1 else values.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Multinomial:
    """The multinomial logit, logistic for two classes: coefficients for each class but 0."""

    classes: np.ndarray
    n_classes: int
    n_coefficients: int

    @property
    def is_slope(self) -> np.ndarray:
        return np.tile(np.arange(self.n_coefficients) > 0, self.n_classes - 1)

    def start(self, counts: np.ndarray) -> np.ndarray:
        """The fit without predictors, from the count of each class."""
        parameters = np.zeros(len(self.is_slope))
        parameters[~self.is_slope] = np.log(counts[1:] / counts[0])
        return parameters

    def _softmax(self, block: Any, parameters: np.ndarray) -> Sums:
        """Return the scores, the probabilities of classes 1, 2, ..., and their log denominator."""
        scores = block.scores(parameters.reshape(len(parameters), -1, self.n_coefficients))
        shift: Any = 0.0
        if scores.max() > _SAFE_SCORE:
            shift = np.maximum(scores.max(axis=1, keepdims=True) - _SAFE_SCORE, 0)
        odds = np.exp(scores if isinstance(shift, float) else scores - shift)
        denominator = _over_sets(odds) + np.exp(-shift)
        odds /= denominator
        return scores, odds, np.log(denominator) + shift

    def chances(self, block: Any, parameters: np.ndarray) -> np.ndarray:
        """The probability of each class, (chains, classes, rows)."""
        later = self._softmax(block, parameters)[1]
        return np.concatenate([1 - _over_sets(later), later], axis=1)

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        scores, probabilities, normaliser = self._softmax(block, parameters)
        weights, n_chains = block.weights, len(parameters)
        is_class = self.classes == np.arange(1, self.n_classes)[:, None]
        seen = beside(is_class, scores).take(block.y, 1)
        scores *= seen
        by_row = weighted(_over_sets(scores) - normaliser, weights)
        value = on_host(by_row[:, 0].sum(axis=1))
        gradient = block.project(weighted(seen - probabilities, weights)).reshape(n_chains, -1)
        if not curved:
            return value, gradient
        n_sets, q = self.n_classes - 1, self.n_coefficients
        information = np.empty((n_chains, n_sets, q, n_sets, q))
        for a in range(n_sets):
            covariances = -probabilities[:, a:]
            covariances[:, 0] += 1
            covariances *= probabilities[:, a : a + 1]
            products = block.crossproducts(weighted(covariances, weights))
            information[:, a:, :, a] = products
            information[:, a, :, a:] = products.transpose(0, 2, 1, 3)
        return value, gradient, information.reshape(n_chains, n_sets * q, n_sets * q)


@dataclass(frozen=True)
class Ordinal:
    """Proportional odds, P(class ≤ k) = expit(θₖ − xβ): the slopes β, then the thresholds θ."""

    classes: np.ndarray
    n_classes: int
    n_coefficients: int

    @property
    def is_slope(self) -> np.ndarray:
        return np.arange(self.n_coefficients + self.n_classes - 2) < self.n_coefficients - 1

    def start(self, counts: np.ndarray) -> np.ndarray:
        """The fit without predictors, from the count of each class."""
        shares = counts.cumsum()[:-1] / counts.sum()
        return np.concatenate([np.zeros(self.n_coefficients - 1), logit(shares)])

    def _parts(self, block: Any, parameters: np.ndarray) -> Sums:
        """Return the scores, (chains, 1, rows), and the thresholds between −∞ and ∞."""
        n_slopes = self.n_coefficients - 1
        coefficients = np.zeros((len(parameters), 1, self.n_coefficients))
        coefficients[:, 0, 1:] = parameters[:, :n_slopes]
        cuts = np.empty((len(parameters), self.n_classes + 1))
        cuts[:, 0], cuts[:, 1:-1], cuts[:, -1] = -np.inf, parameters[:, n_slopes:], np.inf
        return block.scores(coefficients), cuts

    def chances(self, block: Any, parameters: np.ndarray) -> np.ndarray:
        """The probability of each class, (chains, classes, rows)."""
        scores, cuts = self._parts(block, parameters)
        with np.errstate(over="ignore"):
            under = 1 / (1 + np.exp(scores - beside(cuts, scores)[:, :, None]))
        return under[:, 1:] - under[:, :-1]

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        # A row's probability is P(under its upper cut) × P(over its lower cut) × (1 − e^−gap).
        scores, cuts = self._parts(block, parameters)
        y, weights = beside(self.classes, scores)[block.y], block.weights
        placed = beside(cuts, scores)[:, None]
        under = 1 / (1 + np.exp(scores - placed[..., 1:].take(y, axis=2)))
        over = 1 / (1 + np.exp(placed.take(y, axis=2) - scores))
        seen = (y == beside(np.arange(self.n_classes)[:, None], y)).astype(float)
        counts = on_host(seen.sum(axis=1) if weights is None else (weights[:, None] @ seen.T)[:, 0])
        closing = -np.expm1(cuts[:, :-1] - cuts[:, 1:])
        value = on_host(weighted(np.log(under * over), weights)[:, 0].sum(axis=1))
        value += (counts * np.log(closing)).sum(axis=1)
        up, down = weighted(1 - under, weights), weighted(1 - over, weights)
        widening = counts * (1 / closing - 1)
        by_cut = on_host(up @ seen[:-1].T - down @ seen[1:].T)[:, 0]
        by_cut += widening[:, :-1] - widening[:, 1:]
        gradient = np.concatenate([block.project(down - up)[:, 0, 1:], by_cut], axis=1)
        if not curved:
            return value, gradient
        up *= under
        down *= over
        n_slopes, bend = self.n_coefficients - 1, widening / closing
        mixed = block.project(up * seen[:-1] + down * seen[1:])
        information = np.zeros((*gradient.shape, gradient.shape[1]))
        information[:, :n_slopes, :n_slopes] = block.crossproducts(up + down)[:, 0, 1:, 1:]
        information[:, n_slopes:, :n_slopes] = -mixed[:, :, 1:]
        information[:, :n_slopes, n_slopes:] = -mixed[:, :, 1:].transpose(0, 2, 1)
        at = np.arange(n_slopes, gradient.shape[1])
        information[:, at, at] = mixed[:, :, 0] + bend[:, :-1] + bend[:, 1:]
        information[:, at[1:], at[:-1]] = information[:, at[:-1], at[1:]] = -bend[:, 1:-1]
        return value, gradient, information


def _in_lower_tail(lower: np.ndarray, upper: np.ndarray) -> Sums:
    """Mirror standard normal intervals so that their probabilities suffer no cancellation.

    Returns the sign applied, and the log probabilities below each end.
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
