"""Drawing from a cell's own distribution times a bounded weight, for many cells at once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtr

from fcs.backends.cpu.draw_kernels import normals, subkeys, uniforms
from fcs.data.column import Column
from fcs.kit import QuantileDistribution
from fcs.methods.substantive.outcomes import Factor, derivatives, normal_density
from fcs.methods.substantive.visits import CandidateDesign
from fcs.models.families import truncated_normal

LogWeights = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From cells and their (cells, candidates) values to log weights, which are at most 0."""

_ROUNDS = (1, 7, 24, 96)  # Candidates in each round of rejection.
_ANGLES, _MOST_STEPS = 8, 30
# By then the bracket has closed on the present value, to the last digit.
_MOST_ANGLES = 30 * _ANGLES
# Where each use of a cell's counter-based noise begins; a normal number takes two counts.
_ACCEPTANCE, _ELLIPSE, _START, _SLICE = 1000, 1000, 1500, 2000
# Beyond this normal score, a probability rounds to 1.
_FARTHEST_SCORE, _BISECTIONS = 8.0, 45

_NEWTON_STEPS, _LONGEST_RISE = 4, 2.0


@dataclass(frozen=True)
class NormalSampler:
    """By cell: a normal law, its (2, cells) `limits` if any, and a key for random numbers."""

    means: np.ndarray
    sds: np.ndarray
    limits: np.ndarray | None
    keys: np.ndarray

    def propose(self, cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Draw (cells, counts) values from it."""
        means, sds, keys = self.means[cells, None], self.sds[cells, None], self.keys[cells]
        if self.limits is None:
            return means + sds * normals(keys, counts)
        return truncated_normal(means, sds, self.limits[:, cells, None], uniforms(keys, counts))


@dataclass(frozen=True)
class RejectionSampler(NormalSampler):
    """The same times a weight. A cell that needs slice steps takes at least `least_steps`."""

    log_weights: LogWeights
    least_steps: int = 1

    def draw(self, cells: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return new values for `cells`, and which of them took slice steps from `present`.

        Rejection gives independent draws. Where it fails, slice steps take its place: the more, the
        further its best candidate fell short. Neither depends on the present value, so the target
        distribution stays exactly invariant.
        """
        values, waiting, first = present.copy(), np.arange(len(cells)), 0
        for size in _ROUNDS:
            own, counts = cells[waiting], np.arange(first, first + size)
            candidates = self.propose(own, counts)
            weights = self.log_weights(own, candidates)
            passes = weights > np.log(uniforms(self.keys[own], _ACCEPTANCE + counts))
            waiting, first = _keep_first(values, waiting, candidates, passes), first + size
            if not len(waiting):
                return values, waiting
        # A step from outside a narrow peak closes in on it by a constant factor.
        best = np.fmax.reduce(weights[~passes.any(axis=1)], axis=1, initial=-np.inf)
        n_steps = self.least_steps + np.minimum(np.log1p(-best / 3), _MOST_STEPS).astype(int)
        values[waiting] = self._starts(cells[waiting], present[waiting])
        for step in range(n_steps.max()):
            due = waiting[n_steps > step]
            values[due] = self._slice(cells[due], values[due], _SLICE + step)
        return values, waiting

    def _starts(self, cells: np.ndarray, present: np.ndarray) -> np.ndarray:
        return present

    def _within(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.limits is None:
            return np.ones(values.shape, dtype=bool)
        return (self.limits[0, cells, None] <= values) & (values <= self.limits[1, cells, None])

    def _slice(self, cells: np.ndarray, present: np.ndarray, stream: int) -> np.ndarray:
        """One step of elliptical slice sampling (Murray, Adams and MacKay 2010)."""
        keys, means = subkeys(self.keys[cells], stream), self.means[cells, None]
        # A starting value may lie out of bounds, or where a term is undefined.
        start = present[:, None]
        if not (is_inside := self._within(cells, start)).all():
            start = np.where(is_inside, start, self.propose(cells, np.arange(1)))
        height, turn = uniforms(keys, np.arange(2)).T
        bars = np.fmax(self.log_weights(cells, start), -np.inf) + np.log(height)[:, None]
        across = self.sds[cells, None] * normals(keys, np.array([_ELLIPSE]))
        bracket = 2 * np.pi * np.array([turn - 1, turn])
        values, waiting = start[:, 0].copy(), np.arange(len(cells))
        for first in range(2, _MOST_ANGLES, _ANGLES):
            noise = uniforms(keys[waiting], np.arange(first, first + _ANGLES))
            angles, bracket[:, waiting] = _shrinking(bracket[:, waiting], noise)
            own, centre = cells[waiting], means[waiting]
            candidates = centre + (start[waiting] - centre) * np.cos(angles)
            candidates += across[waiting] * np.sin(angles)
            passes = self.log_weights(own, candidates) > bars[waiting]
            passes &= self._within(own, candidates)
            if not len(waiting := _keep_first(values, waiting, candidates, passes)):
                break
        return values


class Quantiles:
    """The cells' values as a rising function of standard normal scores."""

    def __init__(self, own: QuantileDistribution, shape: tuple[int, int]) -> None:
        self._quantile = own.quantile
        self._parameters = [np.broadcast_to(one, shape).ravel() for one in own.parameters]

    def __call__(self, cells: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Turn (cells, candidates) scores into values."""
        probabilities = ndtr(scores.clip(-_FARTHEST_SCORE, _FARTHEST_SCORE))
        values = self._quantile(probabilities, *(one[cells, None] for one in self._parameters))
        return np.asarray(values, dtype=float)

    def scores_within(self, cells: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Find by bisection the (2, cells) range of scores whose values lie within `limits`."""
        low, high = np.full((2, len(cells), 2), _FARTHEST_SCORE) * [[[-1]], [[1]]]
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            first, last = self(cells, middle).T
            is_past = np.column_stack([first >= limits[0], last > limits[1]])
            low, high = np.where(is_past, (low, middle), (middle, high))
        return np.sort([high[:, 0], low[:, 1]], axis=0)


@dataclass(frozen=True)
class QuantileSampler(RejectionSampler):
    """The same for any distribution: it draws normal scores, and `quantiles` makes them values."""

    quantiles: Quantiles = field(kw_only=True)

    def draw(self, cells: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, sliced = super().draw(cells, present)
        return self.quantiles(cells, scores[:, None])[:, 0], sliced

    def _starts(self, cells: np.ndarray, present: np.ndarray) -> np.ndarray:
        """A discrete value has a range of scores, and drawing from it keeps the target exact."""
        ranges = self.quantiles.scores_within(cells, np.array([present, present]))
        noise = uniforms(self.keys[cells], np.array([_START]))[:, 0]
        return truncated_normal(np.zeros(len(cells)), np.ones(len(cells)), ranges, noise)


def _shrinking(bracket: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The angles that are tried if each in turn is refused, and the bracket that they leave."""
    (low, high), angles = bracket, np.empty(noise.shape)
    for at, own in enumerate(noise.T):
        angles[:, at] = angle = low + (high - low) * own
        low, high = np.where(angle < 0, (angle, high), (low, angle))
    return angles, (low, high)


def _keep_first(
    values: np.ndarray, waiting: np.ndarray, candidates: np.ndarray, passes: np.ndarray
) -> np.ndarray:
    """Store each waiting cell's first candidate that passes, and return those that have none."""
    chosen = np.arange(len(waiting)), passes.argmax(axis=1)
    found = passes[chosen]
    values[waiting[found]] = candidates[chosen][found]
    return waiting[~found]


_Line = tuple[Factor, np.ndarray, np.ndarray]


class LinearScores:
    """Scores that are linear in the cell, found from two of its values."""

    def __init__(
        self, design: CandidateDesign, factors: list[Factor], column: Column, n_cells: int
    ) -> None:
        self._low, high = np.fmin.reduce(column.values), np.fmax.reduce(column.values)
        cells = np.arange(n_cells)
        columns = design(cells, np.tile([self._low, high], (n_cells, 1)))
        self._normal: list[_Line] = []
        self._others: list[_Line] = []
        for factor in factors:
            ends = factor.scores(cells, columns)
            line = factor, ends[..., 0], (ends[..., 1] - ends[..., 0]) / (high - self._low)
            (self._normal if factor.density is normal_density else self._others).append(line)

    def absorb_normals(self, means: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The normal law that is the given one times all normal factors."""
        precision, pull = np.ones(len(means)), np.zeros(len(means))
        for _, levels, slopes in self._normal:
            for level, slope in zip(levels, slopes, strict=True):
                precision += (slope * sds) ** 2
                pull -= slope * sds * (level + slope * (means - self._low))
        return means + sds * pull / precision, sds / np.sqrt(precision)

    def envelope(self, means: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, LogWeights]:
        """Return the means to propose from under a logistic or Cox outcome, and their weights.

        Those log likelihoods are concave, so any tangent bounds them, and a normal law times a
        tangent is a shifted normal law. The tangent near the mode wastes few candidates, even where
        the outcome puts the cell far in the tail of its own model.
        """
        ((factor, (levels,), (slopes,)),) = self._others
        density, outcomes, low = factor.density, factor.outcomes, self._low
        centres, variances = levels + slopes * (means - low), (slopes * sds) ** 2
        at = np.zeros(len(means))
        with np.errstate(over="ignore"):
            for _ in range(_NEWTON_STEPS):
                first, second = derivatives(density, at, outcomes)
                step = (centres - at + variances * first) / (1 + variances * second)
                at += np.minimum(step, _LONGEST_RISE)
            tangents = derivatives(density, at, outcomes)[0]
            heights = density(at, outcomes) - tangents * at

        def log_weights(cells: np.ndarray, candidates: np.ndarray) -> np.ndarray:
            own = cells[:, None]
            scores = levels[own] + slopes[own] * (candidates - low)
            with np.errstate(over="ignore"):
                return density(scores, outcomes[own]) - heights[own] - tangents[own] * scores

        return means + sds * sds * slopes * tangents, log_weights
