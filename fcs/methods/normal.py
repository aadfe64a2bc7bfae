"""Imputation from a normal linear model."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fcs.kit import (
    Ability,
    LeastSquares,
    Method,
    Model,
    NormalDistribution,
    Recipients,
    Training,
    TruncatedNormal,
    Uncertainty,
    draw_regression,
    hookimpl,
    least_squares,
    likelihood_parameters,
    portable,
)

_ABILITIES: frozenset[Ability] = frozenset(
    {"weights", "bounds", "new rows", "point prediction", "predictive distribution"}
)


class _LinearMean(Method):
    """Point predictions by least squares."""

    kinds = ("numeric",)

    def fit_mean(self, training: Training) -> Model:
        return {"coefficients": least_squares(training).coefficients}

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        return recipients.centre + recipients.scale * recipients.scores(model["coefficients"])


@portable
@dataclass(frozen=True)
class Norm(_LinearMean):
    """Bayesian linear regression (Rubin 1987, p. 167); truncated, where the column has bounds."""

    abilities = _ABILITIES | {"proper", "batched fit", "partitions"}
    draws_starts = True
    uncertainty: ClassVar[Uncertainty] = "posterior"

    def fit(self, training: Training) -> Model:
        if self.uncertainty == "posterior":
            coefficients, sigma = draw_regression(training)
        elif self.uncertainty == "bootstrap":
            fit = least_squares(training.bootstrapped(), for_draw=True)
            coefficients, sigma = fit.draw_resampled(training)
        else:
            fit = least_squares(training)
            coefficients, sigma = fit.coefficients, fit.sigma
        if training.is_bounded:
            self._refit_truncated(training, least_squares(training), coefficients, sigma)
        return {"coefficients": coefficients, "sigma": sigma}

    def _refit_truncated(
        self, training: Training, fit: LeastSquares, coefficients: np.ndarray, sigma: np.ndarray
    ) -> None:
        """Overwrite the parameters of the chains that have the rows, and the noise, to refit."""
        usable = (fit.sigma > 1e-4) & (fit.df == training.n_rows - fit.kept.sum(axis=1))
        if training.n_rows < 2 * training.n_coefficients + 5 or not usable.any():
            training.log(None, "drawn within its bounds from a fit that disregards them")
            return
        precision = np.where(usable, fit.sigma, 1.0)[:, None] ** -2
        start = np.hstack([fit.coefficients * precision, precision])
        family = TruncatedNormal(barrier=0.001)
        flat = np.full(start.shape[1], np.inf)
        drawn = likelihood_parameters(training, family, start, flat, self.uncertainty)[usable]
        coefficients[usable], sigma[usable] = drawn[:, :-1] / drawn[:, -1:], drawn[:, -1] ** -0.5

    def predictive_distribution(self, model: Model, recipients: Recipients) -> NormalDistribution:
        sds = recipients.scale * model["sigma"][:, None]
        return NormalDistribution(self.predict_mean(model, recipients), sds)

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        return self.predictive_distribution(model, recipients).draw(recipients)


@portable
@dataclass(frozen=True)
class NormBoot(Norm):
    """Linear regression on a Bayesian bootstrap of the rows, plus noise."""

    abilities = _ABILITIES | {"proper"}
    uncertainty = "bootstrap"


@portable
@dataclass(frozen=True)
class NormNob(Norm):
    """Linear regression plus noise, without parameter uncertainty."""

    abilities = _ABILITIES | {"partitions"}
    uncertainty = "none"


@portable
@dataclass(frozen=True)
class NormPredict(_LinearMean):
    """The predicted value of a linear regression, without noise."""

    abilities = frozenset({"weights", "new rows", "point prediction", "partitions"})
    fit, impute = _LinearMean.fit_mean, _LinearMean.predict_mean


@portable
@dataclass(frozen=True)
class Mean(NormPredict):
    """The mean of the observed values."""

    uses_predictors = False


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {
        "norm": Norm(),
        "norm.boot": NormBoot(),
        "norm.nob": NormNob(),
        "norm.predict": NormPredict(),
        "mean": Mean(),
    }
