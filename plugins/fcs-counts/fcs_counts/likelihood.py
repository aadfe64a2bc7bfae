"""The likelihood of counts, as the sums that `fcs.kit.likelihood_parameters` asks for.

A row has up to three scores: the log mean, the log size of the negative binomial, and the log odds
of an extra zero. Arrays are (chains, scores, rows), and curvatures (chains, scores, scores, rows).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpotrf
from scipy.special import digamma, expit, gammaln, log_expit, polygamma

from fcs.kit import Block, weighted

Terms = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each row's log-likelihood, its gradient in the scores, and its curvature (minus the Hessian)."""


def _poisson(y: np.ndarray, log_mean: np.ndarray) -> Terms:
    mean = np.exp(log_mean)
    return y * log_mean - mean, (y - mean)[:, None], mean[:, None, None]


def _negative_binomial(y: np.ndarray, log_mean: np.ndarray, log_size: np.ndarray) -> Terms:
    """The variance is mean + mean²/size. `log_size` is (chains, 1)."""
    mean, size = np.exp(log_mean), np.exp(log_size)
    distinct, where = np.unique(y, return_inverse=True)
    # Special functions are slow, and counts have few distinct values.
    rise, slope, bend = (
        (function(distinct + size) - function(size)).take(where, axis=1)
        for function in (gammaln, digamma, lambda at: polygamma(1, at))
    )
    excess, share = np.log1p(mean / size), size / (size + mean)
    value = rise + y * (log_mean - log_size) - (size + y) * excess
    by_mean = share * (y - mean)
    by_size = size * (slope - excess) - by_mean
    mixed = -by_mean * (1 - share)
    first = share * (1 - share) * (size + y)
    second = -size * size * bend - size * (1 - share) - share * by_mean - by_size
    curvature = np.stack([first, mixed, mixed, second], axis=1).reshape(len(mean), 2, 2, -1)
    return value, np.stack([by_mean, by_size], axis=1), curvature


def _inflated(y: np.ndarray, terms: Terms, log_odds: np.ndarray) -> Terms:
    """Mix extra zeros into the `terms` of a count model (Lambert 1992)."""
    value, gradient, curvature = terms
    chance, is_zero = expit(log_odds), y == 0
    counted = np.where(is_zero, expit(value - log_odds), 1.0)
    value = log_expit(-log_odds) + np.where(is_zero, np.logaddexp(log_odds, value), value)
    contrast = np.concatenate([gradient, -np.ones_like(gradient[:, :1])], axis=1)
    doubt = (counted * (1 - counted))[:, None, None]
    joint = -doubt * contrast[:, None] * contrast[:, :, None]
    joint[:, :-1, :-1] += counted[:, None, None] * curvature
    joint[:, -1, -1] += chance * (1 - chance)
    by_odds = (1 - counted - chance)[:, None]
    return value, np.concatenate([counted[:, None] * gradient, by_odds], axis=1), joint


@dataclass(frozen=True)
class Counts:
    """The family for counts. Each score has a set of coefficients."""

    n_coefficients: int
    dispersed: bool
    inflated: bool

    @property
    def free(self) -> np.ndarray:
        """Which of the (scores, coefficients) are parameters: the size has only an intercept."""
        free = np.ones((1 + self.dispersed + self.inflated, self.n_coefficients), dtype=bool)
        if self.dispersed:
            free[1, 1:] = False
        return free

    def coefficients(self, parameters: np.ndarray) -> np.ndarray:
        """Lay out (chains, parameters) as (chains, scores, coefficients)."""
        sets = np.zeros((len(parameters), *self.free.shape))
        sets[:, self.free] = parameters
        return sets

    def sums(self, block: Block, parameters: np.ndarray, curved: bool) -> tuple[np.ndarray, ...]:
        y, scores = block.values, block.scores(self.coefficients(parameters))
        if self.dispersed:
            terms = _negative_binomial(y, scores[:, 0], scores[:, 1, :1])
        else:
            terms = _poisson(y, scores[:, 0])
        value, gradient, curvature = _inflated(y, terms, scores[:, -1]) if self.inflated else terms
        value = weighted(value[:, None], block.weights)[:, 0].sum(axis=1)
        gradient = block.project(weighted(gradient, block.weights)).reshape(len(value), -1)
        gradient = gradient.compress(self.free.ravel(), axis=1)
        return (
            (value, gradient, self._information(block, curvature)) if curved else (value, gradient)
        )

    def _information(self, block: Block, curvature: np.ndarray) -> np.ndarray:
        n_chains, n_scores, q = *curvature.shape[:2], self.n_coefficients
        a, b = np.triu_indices(n_scores)
        products = block.crossproducts(weighted(curvature[:, a, b], block.weights))
        full = np.empty((n_chains, n_scores, n_scores, q, q))
        full[:, a, b] = full[:, b, a] = products
        square, free = full.swapaxes(2, 3).reshape(n_chains, n_scores * q, -1), self.free.ravel()
        return square.compress(free, axis=1).compress(free, axis=2)

    def positive_definite(self, information: np.ndarray) -> np.ndarray:
        is_concave = not (self.dispersed or self.inflated)
        return information if is_concave else np.array([_positive(one) for one in information])


def _positive(information: np.ndarray) -> np.ndarray:
    """Flip negative curvatures, which occur away from the maximum, so that Newton's steps climb."""
    finite = np.nan_to_num(information, nan=0.0, posinf=0.0, neginf=0.0)
    # Most are positive already, which takes a small part of the time to find out.
    if not dpotrf(finite)[1]:
        return finite
    values, vectors = np.linalg.eigh(finite)
    return (vectors * np.abs(values)) @ vectors.T
