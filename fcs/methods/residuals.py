"""Imputation by a predicted value plus the residual of a similar row."""

from dataclasses import dataclass

import numpy as np

from fcs.kit import (
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    draw_regression,
    hookimpl,
    least_squares,
)

_OUTER_SHARE = 0.25


@dataclass(frozen=True)
class Lrd(Method):
    """Local residual draws (Schenker and Taylor 1996): xβ* plus a near donor's residual.

    Donors are matched as in pmm, and their residuals are scaled to the drawn σ*. A recipient whose
    prediction lies beyond every donor's draws from the outer quarter of them, because otherwise
    all such recipients would share the same few residuals, and the error of their mean.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper", "weights", "new rows"})
    draws_starts = True
    donors: int = 10

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    def fit(self, training: Training) -> Model:
        fit = least_squares(training)
        drawn, sigma = draw_regression(training, fit)
        scores = training.scores(fit.coefficients)
        residuals = training.standard_y - scores
        weights = 1.0 if training.weights is None else training.weights
        spread = np.sqrt((weights * residuals**2).mean(axis=1))
        residuals *= (sigma / np.where(spread > 0, spread, 1.0))[:, None]
        pool = training.donors(scores)
        return {"pool": pool, "residuals": residuals, "fitted": fit.coefficients, "drawn": drawn}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, residuals = model["pool"], model["residuals"]
        means, fitted = recipients.scores(model["drawn"]), recipients.scores(model["fitted"])
        # The mean carries the parameters' uncertainty, so tied donors need no bootstrap.
        chosen = recipients.match(pool, means.copy(), self.donors, bootstrap=False)
        lowest, highest = pool["ends"].T[:, :, None]
        beyond = (fitted < lowest) | (fitted > highest)
        if beyond.any():
            many = max(self.donors, int(_OUTER_SHARE * residuals.shape[1]))
            chosen[beyond] = recipients.match(pool, fitted, many, bootstrap=False)[beyond]
        drawn = means + np.take_along_axis(residuals, chosen, axis=1)
        return recipients.centre + recipients.scale * drawn


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"lrd": Lrd()}
