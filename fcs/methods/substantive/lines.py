"""Likelihoods whose scores are linear in the cell, as under products of columns."""

import numpy as np

from fcs.data.column import Column
from fcs.methods.substantive.factors import Factor, derivatives, normal_density
from fcs.methods.substantive.following import Following
from fcs.methods.substantive.sampling import LogWeights

_Line = tuple[Factor, np.ndarray, np.ndarray]
_NEWTON_STEPS, _LONGEST_RISE = 4, 2.0


class Lines:
    """Scores that are linear in the cell, found from two of its values."""

    def __init__(
        self, following: Following, factors: list[Factor], column: Column, n_cells: int
    ) -> None:
        self._low, high = np.fmin.reduce(column.values), np.fmax.reduce(column.values)
        cells = np.arange(n_cells)
        columns = following(cells, np.tile([self._low, high], (n_cells, 1)))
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
