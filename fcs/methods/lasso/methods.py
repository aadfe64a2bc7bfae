"""Imputation from the lasso (Zhao and Long 2016; Deng, Chang, Ido and Long 2016)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fcs.kit import Method, Model, Recipients, Training, check_count
from fcs.methods.dense import (
    LOGIT_PRIOR_SCALE,
    certainty,
    draw_events,
    draw_linear,
    draw_logistic,
    log_of,
    unseen_effects,
)


@dataclass(frozen=True)
class _Lasso(Method):
    """A regression whose penalty has the least deviance in `nfolds`-fold cross-validation."""

    abilities = frozenset({"proper", "weights", "new rows"})
    is_logistic: ClassVar[bool] = False
    nfolds: int = 10

    def __post_init__(self) -> None:
        check_count("nfolds", self.nfolds, 3)

    def _estimate(self, training: Training, chain: int, x: np.ndarray) -> np.ndarray:
        """One chain's cross-validated intercept and slopes."""
        from fcs.methods.lasso.paths import LinearPath, LogisticPath

        y, n = training.standard_y, training.n_rows
        if n <= x.shape[1]:
            training.log_scarcity(chain, f"few of its {x.shape[1]} predictors are used")
        if self.is_logistic and y.min() == y.max():
            return certainty(bool(y[0]), training.n_coefficients)
        weights = np.ones(n) if training.weights is None else training.weights[chain]
        folds = training.rngs[chain].permutation(n) % self.nfolds
        path = LogisticPath if self.is_logistic else LinearPath
        return path(y.astype(float), x, weights, folds).best()

    def _bootstrap_estimates(self, training: Training, prior_sd: float) -> np.ndarray:
        """Fit to a Bayesian bootstrap, and draw the effects of unseen levels from a prior."""
        resampled, chains = training.bootstrapped(), range(training.n_chains)
        fitted = np.array([self._estimate(resampled, k, training.dense(k)) for k in chains])
        return fitted + unseen_effects(training, prior_sd, fitted=fitted)[:, 0]

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        scores = recipients.scores(model["coefficients"])
        if self.is_logistic:
            return draw_events(recipients, scores)
        scores += model["sigma"][:, None] * recipients.normal_noise()
        return recipients.centre + recipients.scale * scores


@dataclass(frozen=True)
class LassoNorm(_Lasso):
    """The linear lasso on a Bayesian bootstrap of the rows, plus normal noise.

    In mice a resampled row can lie in several folds, which favours overfitting, and σ is that of
    the resample's own residuals. Here a row has one fold, and σ*² = RSS(β*)/χ²(n) over all rows.
    """

    kinds = ("numeric",)

    def fit(self, training: Training) -> Model:
        coefficients = self._bootstrap_estimates(training, training.standard_y.std())
        squares = (training.standard_y - training.scores(coefficients)) ** 2
        rss = (squares if training.weights is None else squares * training.weights).sum(axis=1)
        chi_squares = [rng.chisquare(training.n_rows) for rng in training.rngs]
        return {"coefficients": coefficients, "sigma": np.sqrt(rss / chi_squares)}


@dataclass(frozen=True)
class LassoLogreg(_Lasso):
    """The logistic lasso on a Bayesian bootstrap of the rows."""

    kinds = ("binary",)
    is_logistic = True

    def fit(self, training: Training) -> Model:
        return {"coefficients": self._bootstrap_estimates(training, LOGIT_PRIOR_SCALE)}


@dataclass(frozen=True)
class _Selecting(_Lasso):
    """An unpenalised posterior draw on the predictors that the lasso selects."""

    abilities = frozenset({"proper", "new rows"})

    def fit(self, training: Training) -> Model:
        coefficients = np.zeros((training.n_chains, training.n_coefficients))
        sigma = np.zeros(training.n_chains)
        for chain, rng in enumerate(training.rngs):
            x, y = training.dense(chain), training.standard_y
            kept = self._estimate(training, chain, x)[1:] != 0
            names = [training.predictor_names[j] for j in np.flatnonzero(kept)]
            options = {"names": names, "log": log_of(training, chain)}
            if self.is_logistic:
                drawn = draw_logistic(y, x[:, kept], rng, **options)
            else:
                drawn, sigma[chain] = draw_linear(y, x[:, kept], rng, **options)
            coefficients[chain, np.append(True, kept)] = drawn
        prior_sd = LOGIT_PRIOR_SCALE if self.is_logistic else training.standard_y.std()
        coefficients += unseen_effects(training, prior_sd, fitted=coefficients)[:, 0]
        return {"coefficients": coefficients, "sigma": sigma}


@dataclass(frozen=True)
class LassoSelectNorm(_Selecting):
    """'norm' on the predictors that the lasso selects."""

    kinds = ("numeric",)


@dataclass(frozen=True)
class LassoSelectLogreg(_Selecting):
    """'logreg' on the predictors that the lasso selects."""

    kinds = ("binary",)
    is_logistic = True
