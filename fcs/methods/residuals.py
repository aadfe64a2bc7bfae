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
from fcs.methods.dense import resample

_OUTER_SHARE = 0.25


@dataclass(frozen=True)
class Lrd(Method):
    """Local residual draws (Schenker and Taylor 1996): xβ* plus a near donor's residual.

    The donors are a bootstrap sample, so that the error of a neighbourhood's mean residual is
    counted. Their residuals are those of the sample's own fit, which leaves out the part of that
    error that β* already carries, and are scaled to the drawn σ*. A recipient whose prediction lies
    beyond every donor's draws from the outer quarter of them, not all from the same few.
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
