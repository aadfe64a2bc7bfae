"""Imputation by copying an observed value."""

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
from fcs.methods.extrapolation import matched
from fcs.methods.interpolation import trusted_sigma


@portable
@dataclass(frozen=True)
class Pmm(Method):
    """Predictive mean matching (Little 1988): copy one of the `donors` nearest in prediction.

    `matchtype` 0 scores donors and recipients by β̂, 1 donors by β̂ and recipients by β*, and 2 both
    by β*. Values in `exclude`, and levels seen fewer than `trim` times, neither train nor donate.
    Levels are scored by their canonical variate, or without `quantify` by their codes.

    Unlike in mice, tied donors are all available to every recipient, donors are drawn under
    bootstrap weights, and with `extrapolate` a recipient beyond every donor gets an observed value
    that lies further out. With `interpolate`, donors that lie further apart than the noise lend
    their residuals, so that a number may get a value between the observed ones.
    """

    abilities = frozenset({"proper", "weights", "bounds", "new rows"})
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

    def fit(self, training: Training) -> Model:
        training = self._eligible(training)
        if training.n_rows < self.donors:
            training.log_scarcity(None, f"there are fewer donors than the {self.donors} asked for")
        fit = least_squares(training, self._products(training), for_draw=True)
        estimate = drawn = fit.coefficients
        if self.matchtype:
            drawn = draw_regression(training, fit, self._products)[0]
        for_donors = drawn if self.matchtype == 2 else estimate
        pool = training.donors(training.scores(for_donors))
        sigma = trusted_sigma(fit.sigma, fit.df * self.interpolate)
        return {"pool": pool, "fitted": for_donors, "drawn": drawn, "sigma": sigma}

    def _eligible(self, training: Training) -> Training:
        column = training.column
        if self.exclude is not None:
            values = self.exclude if is_list_like(self.exclude) else [self.exclude]
            training = training.without(column.encode_known(values))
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
            return pool["values"][recipients.match(pool, scores, self.donors)]
        fitted = functools.partial(recipients.scores, model["fitted"])
        sigma = model["sigma"]
        return matched(recipients, pool, scores, self.donors, fitted, sigma, self.extrapolate)


@portable
@dataclass(frozen=True)
class Sample(Method):
    """A random observed value, without parameter uncertainty."""

    abilities = frozenset({"weights", "bounds", "new rows"})
    copies, uses_predictors = True, False

    def fit(self, training: Training) -> Model:
        return {
            "pool": training.donors(training.backend.xp.zeros((training.n_chains, training.n_rows)))
        }

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, scores = (
            model["pool"],
            recipients.backend.xp.zeros((recipients.n_chains, recipients.n_rows)),
        )
        return pool["values"][recipients.match(pool, scores, 1, bootstrap=False)]


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"pmm": Pmm(), "sample": Sample()}
