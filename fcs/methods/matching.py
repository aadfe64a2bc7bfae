"""Imputation from a donor: its observed value, or its residual."""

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
    with_scored_target,
)
from fcs.methods.dense import resample
from fcs.methods.distant_donors import match_numbers, trusted_sigma
from fcs.methods.ridge import RidgeMean

_OUTER_SHARE = 0.25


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
