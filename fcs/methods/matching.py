"""Imputation from a donor: its observed value, or its residual.

Such draws are too noisy to average, so the methods take their point predictions from `RidgeMean`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from fcs.kit import (
    FcsValueError,
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    draw_regression,
    hookimpl,
    least_squares,
    level_scores,
    portable,
    standardised,
    with_scored_target,
)
from fcs.methods.dense import resample
from fcs.methods.distant_donors import match_numbers, trusted_sigma

_OUTER_SHARE = 0.25
# For `RidgeMean`.
_PENALTIES = np.logspace(-6, 2, 17)
_MOST_QUADRATIC = 8
_MOST_ROWS = 20_000
_TAILS = 0.005, 0.995


class RidgeMean(Method):
    """Ridge regression, with squares and products of the strongest predictors where they help.

    Both penalties minimise the leave-one-out error. The products' factors are clipped at the edge
    of the training rows, and like a donor's value the prediction stays within the observed range.
    """

    def fit_mean(self, training: Training) -> Model:
        weights = training.sampling_weights
        weights = np.ones(training.n_rows) if weights is None else weights
        y = training.standard_y
        chains = [_fit_chain_mean(training.dense(k), y, weights) for k in range(training.n_chains)]
        lines = np.array([chain.pop("line") for chain in chains])
        return {"lines": lines, "quadratics": chains, "range": (training.y.min(), training.y.max())}

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        means = recipients.scores(model["lines"])
        for chain, quadratic in enumerate(model["quadratics"]):
            if quadratic:
                z = _clipped(recipients.dense(chain), quadratic)
                means[chain] += (z @ quadratic["form"] * z).sum(axis=1)
        return np.clip(recipients.centre + recipients.scale * means, *model["range"])


def _clipped(x: np.ndarray, quadratic: Model) -> np.ndarray:
    inside = x[:, quadratic["columns"]].clip(*quadratic["edges"])
    return (inside - quadratic["mean"]) / quadratic["spread"]


def _fit_chain_mean(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Model:
    """Return one chain's intercept and slopes, with the quadratic form of any products."""
    line = _ridge(x, y, weights)[0]
    stride = slice(None, None, 1 + len(y) // _MOST_ROWS)
    x, y, weights = x[stride], y[stride], weights[stride]
    if len(y) < 2 * x.shape[1] + _MOST_QUADRATIC or not x.shape[1]:
        return {"line": line}
    mean, spread = standardised(x)
    columns = np.argsort(-np.abs(line[1:]) * spread, kind="stable")[:_MOST_QUADRATIC]
    quadratic = {"columns": columns, "mean": mean[columns], "spread": spread[columns]}
    quadratic["edges"] = np.quantile(x[:, columns], _TAILS, axis=0)
    z, (left, right) = _clipped(x, quadratic), np.triu_indices(len(columns))
    design, products = np.column_stack([np.ones(len(x)), x]), z[:, left] * z[:, right]
    # What a line can say of the products is left to the line.
    straight = np.linalg.lstsq(design, products)[0]
    curve, gains = _ridge(products - design @ straight, y - design @ line, weights, scale=False)
    if gains.mean() <= gains.std() / np.sqrt(len(gains)) / 2:
        return {"line": line}
    line -= straight @ curve[1:]
    line[0] += curve[0]
    quadratic["form"] = np.zeros((len(columns), len(columns)))
    quadratic["form"][left, right] = curve[1:]
    return quadratic | {"line": line}


def _ridge(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, scale: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intercept and slopes, and how much less each row errs, left out, than the mean."""
    shares = weights / weights.sum()
    centre, level, roots = shares @ x, shares @ y, np.sqrt(shares)
    spread = standardised(x)[1] if scale else 1.0
    x, y = (x - centre) / spread * roots[:, None], (y - level) * roots
    values, axes = np.linalg.eigh(x.T @ x)
    rotated, shrinking = x @ axes, 1 / (np.maximum(values, 0)[:, None] + _PENALTIES)
    slopes = (y @ rotated)[:, None] * shrinking
    room = np.maximum(1 - shares, 1e-12)
    left = np.maximum(room[:, None] - rotated**2 @ shrinking, 1e-12)
    errors = ((y[:, None] - rotated @ slopes) / left) ** 2
    best = errors.sum(axis=0).argmin()
    chosen = axes @ slopes[:, best] / spread
    return np.append(level - centre @ chosen, chosen), (y / room) ** 2 - errors[:, best]


@portable
@dataclass(frozen=True)
class Pmm(RidgeMean):
    """Predictive mean matching (Little 1988): copy one of the `donors` nearest in prediction.

    `matchtype` 0 scores donors and recipients by β̂, 1 donors by β̂ and recipients by β*, and 2 both
    by β*. Values in `exclude`, and levels seen fewer than `trim` times, neither train nor donate.
    Levels are scored by their canonical variate, or without `quantify` by their codes.

    Unlike in mice, tied donors are all available to every recipient, donors are drawn under
    bootstrap weights, and with `extrapolate` a recipient beyond every donor gets an observed value
    that lies further out. With `interpolate`, donors that lie further apart than the noise lend
    their residuals, so that a number may get a value between the observed ones.
    """

    abilities = frozenset(
        {"proper", "weights", "bounds", "new rows", "point prediction", "partitions"}
    )
    copies = draws_starts = True
    donors: int = 5
    matchtype: int = 1
    exclude: Any = None
    quantify: bool = True
    trim: int = 1
    extrapolate: bool = True
    interpolate: bool = True

    def __post_init__(self) -> None:
        check_count("donors", self.donors)
        check_count("trim", self.trim)
        if self.matchtype not in (0, 1, 2):
            raise FcsValueError(f"matchtype must be 0, 1 or 2, not {self.matchtype!r}.")
        if self.exclude is not None:  # The ridge regression would learn from the excluded values.
            object.__setattr__(self, "abilities", self.abilities - {"point prediction"})

    @property
    def excluded_values(self) -> list[Any]:
        if self.exclude is None:
            return []
        return list(self.exclude) if is_list_like(self.exclude) else [self.exclude]

    def fit(self, training: Training) -> Model:
        training = self._eligible(training)
        if training.n_rows < self.donors:
            training.log_scarcity(None, f"there are fewer donors than the {self.donors} asked for")
        fit = least_squares(training, self._products(training), for_draw=True)
        estimate = drawn = fit.coefficients
        if self.matchtype:
            drawn = draw_regression(training, fit, self._products)[0]
        for_donors = drawn if self.matchtype == 2 else estimate
        pool = training.donors(training.scores(for_donors), sought_by=drawn, size=self.donors)
        sigma = trusted_sigma(fit.sigma, fit.df * self.interpolate)
        return {"pool": pool, "fitted": for_donors, "drawn": drawn, "sigma": sigma}

    def _eligible(self, training: Training) -> Training:
        column = training.column
        if self.exclude is not None:
            training = training.without(column.encode_known(self.excluded_values))
        if self.trim > 1 and column.n_levels:
            training = training.without(np.flatnonzero(training.level_counts() < self.trim))
        return training

    def _products(self, training: Training) -> np.ndarray | None:
        """The cross-products for a target whose levels need scores."""
        if (n_levels := training.column.n_levels) <= 2:
            return None
        products = training.joint_crossproducts()
        if self.quantify:
            return with_scored_target(products, level_scores(products, training.n_coefficients))
        return with_scored_target(products, np.tile(np.arange(1.0, n_levels), (len(products), 1)))

    def model_of_chain(self, model: Model, chain: int) -> Model:
        own = {name: model[name][chain : chain + 1] for name in ("fitted", "drawn", "sigma")}
        return model | own

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, scores = model["pool"], recipients.scores(model["drawn"])
        if recipients.column.n_levels:
            return pool.values[recipients.match(pool, scores, self.donors)]
        fitted = functools.partial(recipients.scores, model["fitted"])
        sigma = model["sigma"]
        return match_numbers(recipients, pool, scores, self.donors, fitted, sigma, self.extrapolate)


@portable
@dataclass(frozen=True)
class Sample(Method):
    """A random observed value, without parameter uncertainty."""

    abilities = frozenset({"weights", "bounds", "new rows"})
    copies, uses_predictors = True, False

    def fit(self, training: Training) -> Model:
        scores = training.backend.xp.zeros((training.n_chains, training.n_rows))
        return {"pool": training.donors(scores)}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool = model["pool"]
        scores = recipients.backend.xp.zeros((recipients.n_chains, recipients.n_rows))
        return pool.values[recipients.match(pool, scores, 1, bootstrap=False)]


@dataclass(frozen=True)
class Lrd(RidgeMean):
    """Local residual draws (Schenker and Taylor 1996): xβ* plus a near donor's residual.

    The donors are a bootstrap sample, so that the error of a neighbourhood's mean residual is
    counted. Their residuals are those of the sample's own fit, which leaves out the part of that
    error that β* already carries, and are scaled to the drawn σ*. A recipient whose prediction lies
    beyond every donor's draws from the outer quarter of them, not all from the same few.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper", "weights", "new rows", "point prediction"})
    draws_starts = True
    donors: int = 10

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    def fit(self, training: Training) -> Model:
        fit = least_squares(training)
        drawn, sigma = draw_regression(training, fit)
        scores, donors = training.scores(fit.coefficients), training
        residuals = training.standard_y - scores
        # Under weights, the nearest of a resample would hold too few copies of the heavy rows.
        if training.sampling_weights is None:
            counts, donors = resample(training)
            own_fit = training.scores(least_squares(donors).coefficients)
            scores, residuals = (
                by_row.repeat(counts.ravel()).reshape(counts.shape)
                for by_row in (scores, training.standard_y - own_fit)
            )
        spread = np.sqrt(np.average(residuals**2, 1, training.sampling_weights))
        residuals *= (sigma / np.where(spread > 0, spread, 1.0))[:, None]
        pool = donors.donors(scores)
        return {"pool": pool, "residuals": residuals, "fitted": fit.coefficients, "drawn": drawn}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, residuals = model["pool"], model["residuals"]
        means, fitted = recipients.scores(model["drawn"]), recipients.scores(model["fitted"])
        chosen = recipients.match(pool, fitted.copy(), self.donors, bootstrap=False)
        lowest, highest = pool.ends.T[:, :, None]
        beyond = (fitted < lowest) | (fitted > highest)
        if beyond.any():
            many = max(self.donors, int(_OUTER_SHARE * residuals.shape[1]))
            chosen[beyond] = recipients.match(pool, fitted, many, bootstrap=False)[beyond]
        drawn = means + np.take_along_axis(residuals, chosen, axis=1)
        return recipients.centre + recipients.scale * drawn


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"pmm": Pmm(), "sample": Sample(), "lrd": Lrd()}
