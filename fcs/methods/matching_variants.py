"""Variants of matching: donors drawn by distance, whole blocks, and columns with a square."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from scipy import linalg

from fcs.kit import (
    FcsValueError,
    LeastSquares,
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    draw_regression,
    hookimpl,
    least_squares,
    level_scores,
    standardised,
    suggestion,
    with_scored_target,
)
from fcs.methods.dense import (
    draw_events,
    draw_linear,
    draw_logistic,
    log_of,
    resample,
    with_targets,
)
from fcs.methods.distant_donors import interpolate_if_sparse
from fcs.methods.matching import RidgeMean

_MOST_KAPPA = 100.0
_BLOCK_CELLS = 1 << 17
# Relative probabilities are kept above e to this power, clear of slow subnormal numbers.
_LEAST_LOG_PROBABILITY = -60.0
# In standard deviations of the target; a tied group must not lie beyond itself by rounding.
_ROUNDING = 1e-9


def _is_beyond(donor_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Mark the `scores` that lie outside the range of the donors'."""
    return (scores < donor_scores.min() - _ROUNDING) | (scores > donor_scores.max() + _ROUNDING)


def _shifted(targets: np.ndarray, chosen: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return the donors whose `targets` are nearest to those of the `chosen` ones plus `shifts`."""
    order = np.argsort(targets, kind="stable")
    halfway = targets[order[:-1]] + np.diff(targets[order]) / 2
    return order[np.searchsorted(halfway, targets[chosen] + shifts)]


@dataclass(frozen=True)
class Midastouch(RidgeMean):
    """Copy donor i with probability proportional to ωᵢ/dᵢ^κ (Gaffert, Meinfelder and Bosch 2016).

    ω are bootstrap counts, and d the distance in prediction: with `outout`, under the fit without
    that donor. κ is `midas_kappa`, or else grows with R². Unlike in mice, distances count relative
    to the nearest, so units do not matter; levels are scored by their canonical variate; and only
    a block of the distances is held at a time. With `extrapolate`, a number whose prediction lies
    beyond every donor's moves by its distance from its own donor, to the nearest observed value.
    `interpolate` is as in pmm.
    """

    abilities = frozenset({"proper", "new rows", "point prediction"})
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
                values = interpolate_if_sparse(
                    recipients, chain, donors, chosen, scores, 1, self.extrapolate
                )
            if values is None and self.extrapolate and not recipients.column.n_levels:
                beyond = _is_beyond(pool["scores"], scores)
                shifts = recipients.scale * (scores - pool["scores"][chosen])[beyond]
                chosen[beyond] = _shifted(pool["values"], chosen[beyond], shifts)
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
    adjusted = weights * residuals / np.where(left > 1e-6, left, np.inf)
    return (whitened * adjusted[:, None]) @ whiten


def draw_donors(pool: Model, x: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Return the position in one chain's `pool` of the donor of each row of the design `x`."""
    from fcs.methods import midastouch_kernels as kernels

    kappa, n_donors = pool["kappa"], len(pool["weights"])
    size = min(max(_BLOCK_CELLS // n_donors, 8), len(x))
    differences, probabilities = np.empty((size, n_donors)), np.empty((size, n_donors), np.float32)
    least = math.exp(_LEAST_LOG_PROBABILITY / max(kappa, 1.0))
    chosen = np.empty(len(x), np.int64)
    for first in range(0, len(x), size):
        span = slice(first, first + size)
        own = probabilities[: len(x[span])]
        np.matmul(x[span], pool["contrasts"], out=differences[: len(own)])
        kernels.closeness(differences, least, own)
        np.log(own, out=own)
        own *= kappa
        chosen[span] = kernels.choose(np.exp(own, out=own), pool["weights"], uniforms[span])
    return chosen


@dataclass(frozen=True)
class Mpmm(Method):
    """Copy a whole block from one of the `donors` nearest on its first canonical variate.

    Whatever holds between the block's columns in every donor holds in the imputations. Unlike in
    mice, the columns may be categorical, and other columns may be incomplete too. A block of
    numbers follows the prediction beyond the last donor, as in pmm, unless `extrapolate` is false.
    """

    abilities = frozenset({"proper", "multivariate", "weights", "new rows"})
    copies = True
    donors: int = 5
    extrapolate: bool = True

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    def fit(self, training: Training) -> Model:
        targets = np.tile(_as_numbers(training), (training.n_chains, 1, 1))
        products = with_targets(training, targets)
        scores = level_scores(products, training.n_coefficients)
        fit = least_squares(training, with_scored_target(products, scores))
        drawn, _ = draw_regression(training, fit, functools.partial(_scored, targets, scores))
        predictions = training.scores(fit.coefficients)
        model = {"pool": training.donors(predictions.copy()), "drawn": drawn, "block": training.ys}
        if self.extrapolate and not any(column.n_levels for column in training.columns):
            variates = (scores[:, :, None] * targets).sum(axis=1)
            model |= {"fitted": fit.coefficients, "predictions": predictions, "variates": variates}
        return model

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        scores = recipients.scores(model["drawn"])
        chosen = recipients.match(model["pool"], scores.copy(), self.donors)
        for k, fitted in enumerate(recipients.scores(model["fitted"]) if "fitted" in model else ()):
            # A drawn coefficient can push a whole tied group just past the end.
            is_tied = model["pool"].has_tied_end[k]
            beyond = _is_beyond(model["predictions"][k], fitted if is_tied else scores[k])
            shifts = scores[k, beyond] - model["predictions"][k, chosen[k, beyond]]
            chosen[k, beyond] = _shifted(model["variates"][k], chosen[k, beyond], shifts)
        return model["block"][:, chosen].transpose(1, 0, 2)


def _scored(targets: np.ndarray, scores: np.ndarray, training: Training) -> np.ndarray:
    return with_scored_target(with_targets(training, targets), scores)


def _as_numbers(training: Training) -> np.ndarray:
    """The block as standardised numbers and dummies, (columns, rows)."""
    parts = [
        y == np.arange(1, column.n_levels)[:, None] if column.n_levels > 2 else y
        for column, y in zip(training.columns, training.ys, strict=True)
    ]
    numbers = np.vstack(parts, dtype=float).T
    mean, spread = standardised(numbers)
    return ((numbers - mean) / spread).T


@dataclass(frozen=True)
class Quadratic(Method):
    """The polynomial combination method (Vink and van Buuren 2013).

    The predictor `quad_outcome` is regressed on y and y², and u = b₁y + b₂y² is imputed by pmm.
    Its two roots are the donor's y and that value's mirror image about the parabola's vertex, and
    a logistic model chooses the side. Unlike in mice, the side is right for a concave parabola
    too, the other predictors inform it, and the parameters of all three models are drawn.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper", "new rows"})
    names_predictors = True
    trial: ClassVar[dict[str, Any]] = {"options": {"quad_outcome": "x"}}
    quad_outcome: Hashable = None
    donors: int = 5

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    def _outcome(self, training: Training) -> np.ndarray:
        """The coefficients whose score is the outcome, (chains, columns)."""
        labels = training.predictor_labels
        names = [label if labels.count(label) == 1 else "" for label in labels]
        if self.quad_outcome is None:
            raise FcsValueError("It needs quad_outcome, the outcome of the quadratic analysis.")
        if str(self.quad_outcome) not in names:
            raise FcsValueError(
                f"quad_outcome must be a numeric or binary predictor, which {self.quad_outcome!r} "
                f"is not. {suggestion(self.quad_outcome, names)}"
            )
        picks = np.zeros((training.n_chains, training.n_coefficients))
        picks[:, 1 + names.index(str(self.quad_outcome))] = 1.0
        return picks

    def fit(self, training: Training) -> Model:
        y, rngs = training.standard_y, training.rngs
        # The outcome, and the linear prediction of y: what the side of the vertex depends on.
        guides = np.array([self._outcome(training), least_squares(training).coefficients])
        outcomes, predictions = (training.scores(guide) for guide in guides)
        powers = np.array([y, y * y])
        slopes = np.array(
            [draw_linear(o, powers.T, rng)[0][1:] for o, rng in zip(outcomes, rngs, strict=True)]
        )
        # Without a slope or a bend to go by, the method is pmm.
        slopes[~slopes.any(axis=1), 0] = 1.0
        combined = slopes[:, :1] * y + slopes[:, 1:] * powers[1]
        fit = least_squares(training, with_targets(training, combined[:, None]))
        vertices = [_vertex(slope, bend, y) for slope, bend in slopes]
        sides = [
            draw_logistic(
                y >= vertex,
                _side_design(outcomes[k], predictions[k], np.abs(y - vertex)),
                rngs[k],
                log=log_of(training, k),
            )
            for k, vertex in enumerate(vertices)
        ]
        return {
            "pool": training.donors(training.scores(fit.coefficients)),
            "drawn": fit.draw(training)[0],
            "guides": guides,
            "vertices": np.array(vertices),
            "sides": np.array(sides),
        }

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, sides = model["pool"], model["sides"]
        y = pool.values[recipients.match(pool, recipients.scores(model["drawn"]), self.donors)]
        away = (y - recipients.centre) / recipients.scale - model["vertices"][:, None]
        outcomes, predictions = (recipients.scores(guide) for guide in model["guides"])
        designs = map(_side_design, outcomes, predictions, np.abs(away))
        log_odds = np.array([b[0] + x @ b[1:] for x, b in zip(designs, sides, strict=True)])
        is_mirrored = draw_events(recipients, log_odds) != (away >= 0)
        return y - 2 * recipients.scale * away * is_mirrored


def _vertex(slope: float, bend: float, y: np.ndarray) -> float:
    """Where the parabola turns; any point below all `y` serves if it does not turn among them."""
    turns = (slope + 2 * bend * y.min()) * (slope + 2 * bend * y.max()) < 0
    return -slope / (2 * bend) if turns else y.min() - 1


def _side_design(outcome: np.ndarray, prediction: np.ndarray, distance: np.ndarray) -> np.ndarray:
    return np.array([outcome, prediction, distance, outcome * distance, prediction * distance]).T


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"midastouch": Midastouch(), "quadratic": Quadratic(), "mpmm": Mpmm()}
