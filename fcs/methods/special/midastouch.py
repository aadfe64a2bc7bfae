"""Donors drawn with chances that fall with their distance."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy import linalg

from fcs.kit import (
    FcsValueError,
    LeastSquares,
    Method,
    Model,
    Recipients,
    Training,
    least_squares,
    level_scores,
    with_scored_target,
)
from fcs.methods.dense import resample
from fcs.methods.interpolation import if_sparse
from fcs.methods.special.outwards import is_beyond, moved

_MOST_KAPPA = 100.0
_BLOCK_CELLS = 1 << 17
# Relative chances are kept above e to this power, clear of slow subnormal numbers.
_LEAST_LOG_CHANCE = -60.0


@dataclass(frozen=True)
class Midastouch(Method):
    """Copy donor i with a chance in proportion to ωᵢ/dᵢ^κ (Gaffert, Meinfelder and Bosch 2016).

    ω are bootstrap counts, and d the distance in prediction: with `outout`, under the fit without
    that donor. κ is `midas_kappa`, or else grows with R². Unlike in mice, distances count relative
    to the nearest, so units do not matter; levels are scored by their canonical variate; and only
    a block of the distances is held at a time. With `extrapolate`, a number whose prediction lies
    beyond every donor's moves by its distance from its own donor, to the nearest observed value.
    `interpolate` is as in pmm.
    """

    abilities = frozenset({"proper", "new rows"})
    copies = draws_starts = True
    outout: bool = True
    midas_kappa: float | None = None
    extrapolate: bool = True
    interpolate: bool = True

    def __post_init__(self) -> None:
        if self.outout not in (True, False):
            raise FcsValueError(f"outout must be True or False, not {self.outout!r}.")
        kappa = self.midas_kappa
        if kappa is not None and not (isinstance(kappa, Real) and 0 <= kappa < math.inf):
            raise FcsValueError(f"midas_kappa must be a number of at least 0, not {kappa!r}.")

    def fit(self, training: Training) -> Model:
        # A regression's bootstrap lacks about 2q/n of its variance; a smaller sample makes that up.
        n = training.n_rows
        counts, resampled = resample(training, max(n - 2 * training.n_coefficients, n - n // 4))
        weights = resampled.weights
        assert weights is not None
        products, targets = _numeric_target(resampled)
        fit = least_squares(resampled, products)
        totals = products[:, -1, -1] - products[:, 0, -1] ** 2 / n
        pools = []
        for chain, estimate in enumerate(fit.draw(training, sampling=False)[0]):
            drawn = np.flatnonzero(counts[chain])
            x = _with_intercept(training.dense(chain)[drawn])
            slopes = np.tile(estimate, (len(x), 1))
            if self.outout:
                residuals = targets[chain, drawn] - x @ estimate
                slopes -= influences(fit, chain, x, weights[chain, drawn], residuals)
            # A recipient's design row times a donor's column is their difference in prediction.
            slopes[:, 0] = -(slopes[:, 1:] * x[:, 1:]).sum(axis=1)
            pools.append(
                {
                    "contrasts": slopes.T.copy(),
                    "weights": counts[chain, drawn].astype(float),
                    "values": training.y[drawn],
                    "estimate": estimate,
                    "scores": x @ estimate,
                    "kappa": self._kappa(fit.rss[chain], totals[chain]),
                }
            )
        return {"pools": pools}

    def _kappa(self, rss: float, total: float) -> float:
        if self.midas_kappa is not None:
            return float(self.midas_kappa)
        if rss <= 0:
            return _MOST_KAPPA
        return min(float(50 * max(total / rss - 1, 0)) ** 0.375, _MOST_KAPPA)

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        uniforms, drawn = recipients.uniform_noise(), []
        for chain, pool in enumerate(model["pools"]):
            x = _with_intercept(recipients.dense(chain))
            chosen = draw_donors(pool, x, uniforms[chain])
            scores, donors = x @ pool["estimate"], (pool["values"], pool["scores"])
            values = None
            if self.interpolate:
                values = if_sparse(recipients, chain, donors, chosen, scores, 1, self.extrapolate)
            if values is None and self.extrapolate and not recipients.column.n_levels:
                beyond = is_beyond(pool["scores"], scores)
                gaps = recipients.scale * (scores - pool["scores"][chosen])[beyond]
                chosen[beyond] = moved(pool["values"], chosen[beyond], gaps)
            drawn.append(pool["values"][chosen] if values is None else values)
        return np.array(drawn)


def _with_intercept(x: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(x)), x])


def _numeric_target(training: Training) -> tuple[np.ndarray, np.ndarray]:
    """Return the joint cross-products, and the (chains, rows) target, with any levels scored."""
    products, y = training.joint_crossproducts(), training.standard_y
    if training.column.n_levels <= 2:
        return products, np.broadcast_to(y, (training.n_chains, len(y)))
    scores = level_scores(products, training.n_coefficients)
    return with_scored_target(products, scores), np.pad(scores, ((0, 0), (1, 0)))[:, y]


def influences(
    fit: LeastSquares, chain: int, x: np.ndarray, weights: np.ndarray, residuals: np.ndarray
) -> np.ndarray:
    """Return β̂ less the fit without each row of `x`; zero for a row that alone fixes a slope."""
    kept = np.flatnonzero(fit.kept[chain])
    whiten = np.zeros((len(kept), x.shape[1]))
    factor = fit.factors[chain][np.ix_(kept, kept)]
    whiten[:, kept] = linalg.solve_triangular(factor, np.eye(len(kept)), lower=True)
    whitened = x @ whiten.T
    left = 1 - weights * np.einsum("ij,ij->i", whitened, whitened)
    pulls = weights * residuals / np.where(left > 1e-6, left, np.inf)
    return (whitened * pulls[:, None]) @ whiten


def draw_donors(pool: Model, x: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Return the position in one chain's `pool` of the donor of each row of the design `x`."""
    from fcs.methods.special import midastouch_kernels as kernels

    kappa, n_donors = pool["kappa"], len(pool["weights"])
    size = min(max(_BLOCK_CELLS // n_donors, 8), len(x))
    differences, chances = np.empty((size, n_donors)), np.empty((size, n_donors), np.float32)
    least = math.exp(_LEAST_LOG_CHANCE / max(kappa, 1.0))
    chosen = np.empty(len(x), np.int64)
    for first in range(0, len(x), size):
        span = slice(first, first + size)
        own = chances[: len(x[span])]
        np.matmul(x[span], pool["contrasts"], out=differences[: len(own)])
        kernels.closeness(differences, least, own)
        np.log(own, out=own)
        own *= kappa
        chosen[span] = kernels.choose(np.exp(own, out=own), pool["weights"], uniforms[span])
    return chosen
