"""A logistic model of plain arrays that is refitted many times, for several chains at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fcs.backends.rows import Sums, summed
from fcs.backends.table import Field
from fcs.models.families import Multinomial
from fcs.models.newton import Ascent, Cauchy
from fcs.models.posterior import LOGIT_PRIOR_SCALE
from fcs.models.tilting import draw_posterior

_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class _Block:
    """What a likelihood needs of some rows, whose design `x` is (chains, columns, rows)."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients @ self.x

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.x.swapaxes(1, 2)

    def crossproducts(self, weights: np.ndarray) -> np.ndarray:
        scaled = self.x[:, None] * np.sqrt(weights)[:, :, None]
        return scaled @ scaled.swapaxes(2, 3)


class RepeatedLogit:
    """The regression of `events` on `x` and on one more predictor, which changes at each draw.

    `x` is (chains, predictors, rows), and only the rows that `counted` marks enter the fit. The
    prior and the draws are those of 'logreg'.
    """

    def __init__(self, events: np.ndarray, x: np.ndarray, counted: np.ndarray) -> None:
        self._design = np.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=1.0)
        _, size, self.n_rows = self._design.shape
        self._events, self._counted = events.astype(np.intp), counted
        self._counts = np.bincount(self._events[counted], minlength=2)
        for own in self._design:
            self._standardise(own[1:-1])
        self._family = Multinomial(np.arange(2), 2, size)
        self._prior = Cauchy(np.where(self._family.is_slope, LOGIT_PRIOR_SCALE, np.inf))
        self._modes: np.ndarray | None = None

    def _standardise(self, columns: np.ndarray) -> None:
        for own in columns:
            centre, scale = Field((), own, own[:0], own[self._counted]).centre_and_scale
            own[:] = (own - centre) / scale

    def total(self, function: Callable[[_Block], Sums], active: np.ndarray) -> Sums:
        chains = slice(None) if len(active) == len(self._design) else active
        weights = None if self._counts.sum() == self.n_rows else self._counted[None]

        def block(first: int) -> _Block:
            rows = slice(first, first + _BLOCK_ROWS)
            own = None if weights is None else weights[:, rows]
            return _Block(self._design[chains, :, rows], self._events[rows], own)

        return summed(map(function, map(block, range(0, self.n_rows, _BLOCK_ROWS))))

    def draw(
        self, last: np.ndarray, rngs: list[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw each row's log odds given the (chains, rows) `last`; say which fits converged."""
        if not self._counts.all():
            certain = np.inf if self._counts[1] else -np.inf
            return np.full(last.shape, certain), np.ones(len(last), bool)
        self._design[:, -1] = last
        self._standardise(self._design[:, -1])
        start = np.tile(self._family.start(self._counts), (len(last), 1))
        warm = start if self._modes is None else self._modes
        mode = Ascent(self, self._family, self._prior, warm, fallback=start).climb()
        self._modes = mode.parameters
        drawn = draw_posterior(mode, self._prior, rngs)
        return (drawn[:, None] @ self._design)[:, 0], mode.converged
