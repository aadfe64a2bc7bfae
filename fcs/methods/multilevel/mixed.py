"""What the linear and the logistic mixed models share: their design, effects and schedule."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcs.kit import FcsValueError, Method, Model, Recipients, Training, standardised
from fcs.methods.multilevel.grouping import Grouping

BURN_IN = 4
"""How many times longer a chain's first visit runs than its later ones."""

_RANDOM_ROLES = (2, 4)


@dataclass(frozen=True)
class Mixed(Method):
    """A model with a random intercept, and random slopes on the predictors of code 2 or 4.

    Its `Model` has the sorted training `clusters`, the fixed `coefficients` and a dict for each of
    the `chains`, with the clusters' `effects` on the intercept and the random predictors,
    (r, clusters), and a `root` of their covariance.
    """

    abilities = frozenset({"proper", "multilevel"})
    intercept: bool = True

    def __post_init__(self) -> None:
        if not self.intercept:
            raise FcsValueError(
                "A multilevel model always has a fixed and a random intercept. Leave out "
                "intercept=False, and any column of ones."
            )

    def slopes(self, rows: Training | Recipients, x: np.ndarray) -> np.ndarray:
        """Pick the predictors with random slopes from the (columns, rows) design `x`."""
        return x[_has_random_slope(rows)]

    def random_part(
        self, rows: Training | Recipients, chain: int, effects: np.ndarray, place: np.ndarray
    ) -> np.ndarray:
        """Zb for each row, whose cluster is column `place` of `effects`."""
        total = effects[0][place]
        if len(effects) > 1:
            for slope, own in zip(self.slopes(rows, rows.dense(chain).T), effects[1:], strict=True):
                total += slope * own[place]
        return total

    def scores(self, model: Model, recipients: Recipients, grouping: Grouping) -> np.ndarray:
        """Xβ + Zb, (chains, rows). A cluster without training rows draws b from N(0, Ψ)."""
        scores = recipients.scores(model["coefficients"])
        positions, is_known = grouping.among(model["clusters"])
        for chain, (drawn, rng) in enumerate(zip(model["chains"], recipients.rngs, strict=True)):
            effects = drawn["effects"][:, positions]
            noise = rng.standard_normal((len(effects), np.count_nonzero(~is_known)))
            effects[:, ~is_known] = drawn["root"] @ noise
            scores[chain] += self.random_part(recipients, chain, effects, grouping.place)
        return scores


def _has_random_slope(rows: Training | Recipients) -> np.ndarray:
    return np.array([role in _RANDOM_ROLES for role in rows.roles.tolist()], dtype=bool)


def whitened(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a Z with ZZᵀ = nI that spans (1, `slopes`), and the T with Z = Tᵀ(1, `slopes`).

    A prior that treats Z's rows alike is then free of units. The square root is the symmetric
    one, so that Z changes little from visit to visit, and redundant directions become zero.
    """
    n_slopes, n = slopes.shape
    z, transform = np.ones((n_slopes + 1, n)), np.eye(n_slopes + 1)
    if n_slopes:
        mean, spread = standardised(slopes.T)
        scaled = (slopes - mean[:, None]) / spread[:, None]
        values, vectors = np.linalg.eigh(scaled @ scaled.T / n)
        real = values > 1e-10
        inverse_root = (vectors[:, real] / np.sqrt(values[real])) @ vectors[:, real].T
        z[1:], transform[1:, 1:] = inverse_root @ scaled, inverse_root / spread[:, None]
        transform[0, 1:] = -mean @ transform[1:, 1:]
    return z, transform


def n_sweeps(grouping: Grouping) -> int:
    """The sweeps of a visit. A variance near zero needs about √clusters to cross its posterior."""
    return min(max(math.isqrt(len(grouping.ids)), 12), 60)


def resumes(memory: dict[str, Any], grouping: Grouping, r: int) -> bool:
    """Whether `memory` holds a state for these clusters; if not, give it a starting Λ."""
    if len(memory.get("root", ())) == r and np.array_equal(memory["clusters"], grouping.ids):
        return True
    memory.update(clusters=grouping.ids, root=np.eye(r) * 0.5 / math.sqrt(r))
    return False
