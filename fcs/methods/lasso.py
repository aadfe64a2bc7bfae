"""Imputation from the lasso (Zhao and Long 2016; Deng, Chang, Ido and Long 2016)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from fcs.kit import Method, Model, Recipients, Training, check_count, hookimpl
from fcs.methods.dense import (
    LOGIT_PRIOR_SCALE,
    certainty,
    draw_events,
    draw_linear,
    draw_logistic,
    log_of,
    unseen_effects,
    unstandardised,
)

# Shares of the least penalty that leaves every slope zero.
_PENALTIES = np.geomspace(1, 1e-4, 41)
_LEAST_IF_WIDE = 0.01
_PATIENCE = 5
_NEGLIGIBLE = 1e-9
_MOST_STEPS = 50
# In squared standard errors.
_CONVERGED = 0.01
_CHEAP_CURVATURE = 200_000


class LassoPath(ABC):
    """The lasso of `y` on (rows, predictors) `x`, which it standardises; `folds` count from 0.

    The fit to all rows and the fits without each fold advance together, from the largest penalty
    down. Arrays have those fits on their first axis, the one to all rows last.
    """

    def __init__(self, y: np.ndarray, x: np.ndarray, weights: np.ndarray, folds: np.ndarray):
        order = np.argsort(folds, kind="stable")
        self.y, self.weights, self.total = y[order], weights[order], weights.sum()
        edges = np.append(0, np.bincount(folds).cumsum())
        self.folds = [slice(*span) for span in pairwise(edges)]
        self.totals = self.total - np.append(np.bincount(folds, weights), 0.0)
        self.varies = np.ptp(x, axis=0) > 0
        self.centres = weights @ x / self.total
        self.design = np.ones((x.shape[1] + 1, len(y)))
        centred = np.subtract(x.T.take(order, axis=1), self.centres[:, None], out=self.design[1:])
        self.scales = np.where(self.varies, np.sqrt(centred**2 @ self.weights / self.total), 1.0)
        centred *= (self.varies / self.scales)[:, None]
        self.mean = weights @ y / self.total
        self.coefficients = np.zeros((len(self.totals), len(self.design)))
        self._begin()

    @abstractmethod
    def _begin(self) -> None:
        """Prepare the fits without slopes."""

    @abstractmethod
    def advance(self, penalty: float) -> float:
        """Move the fits to `penalty`, on glmnet's scale, and return the held-out deviance."""

    @property
    def estimate(self) -> np.ndarray:
        """The intercept and slopes of the fit to all rows, for `x` as it was given."""
        return unstandardised(self.coefficients[-1], self.centres, self.scales)

    def best(self) -> np.ndarray:
        """Return the estimate of least held-out deviance; the search ends once that only rises."""
        if len(self.folds) < 3:
            return self.estimate
        moments = self.design[1:] @ (self.weights * (self.y - self.mean)) / self.total
        is_wide = len(self.y) <= self.varies.sum()
        shares = _PENALTIES[_LEAST_IF_WIDE * is_wide <= _PENALTIES]
        least, chosen, waited = np.inf, self.estimate, 0
        for penalty in shares * np.abs(moments).max(initial=0.0) * (1 + 1e-6):
            deviance = self.advance(penalty)
            waited += 1
            if deviance < least:
                least, chosen, waited = deviance, self.estimate, 0
            if waited == _PATIENCE:
                break
        return chosen


class LinearPath(LassoPath):
    """Squared error, from the folds' cross-products alone."""

    def _begin(self) -> None:
        joint = np.vstack([self.design, self.y]) * np.sqrt(self.weights)
        self._held_out = np.array([joint[:, fold] @ joint[:, fold].T for fold in self.folds])
        whole = self._held_out.sum(axis=0, keepdims=True)
        products = np.concatenate([whole - self._held_out, whole])
        self._curvatures, self._moments = products[:, :-1, :-1].copy(), products[:, -1, :-1]
        self._tolerance = _NEGLIGIBLE * self.weights @ (self.y - self.mean) ** 2
        self.coefficients[:, 0] = self.mean

    def advance(self, penalty: float) -> float:
        from fcs.methods.lasso_kernels import descend

        gradients = self._moments - np.einsum("kij,kj->ki", self._curvatures, self.coefficients)
        self.coefficients = descend(
            self._curvatures, gradients, self.coefficients, penalty * self.totals, self._tolerance
        )
        contrasts = np.column_stack([self.coefficients[:-1], -np.ones(len(self.folds))])
        return np.einsum("ki,kij,kj->", contrasts, self._held_out, contrasts)


class LogisticPath(LassoPath):
    """Binomial deviance, by proximal Newton steps that reuse a curvature while it serves."""

    def _begin(self) -> None:
        self._weights = np.tile(self.weights, (len(self.totals), 1))
        for own, fold in zip(self._weights, self.folds, strict=False):
            own[fold] = 0.0
        # With each row's sign turned by its class, a score is the log odds of the wrong class.
        self._signed = self.design * (1 - 2 * self.y)
        self.coefficients[:, 0] = np.log(self.mean / (1 - self.mean))
        self._curvatures = np.empty((*self.coefficients.shape, len(self.design)))
        self._probabilities, self._losses = np.empty((2, *self._weights.shape))
        # On a short table, the rows' outer products give all the curvatures in one product.
        is_cheap = self.design.size * len(self.design) < _CHEAP_CURVATURE
        self._outers = self.design[:, None] * self.design if is_cheap else None
        self._evaluate()
        self._update_curvatures(np.arange(len(self.totals)))

    def _evaluate(self) -> None:
        """Find each row's loss and probability of error, and each fit's loss and gradient."""
        odds = np.matmul(self.coefficients, self._signed, out=self._probabilities)
        np.exp(np.minimum(odds, 700.0, out=odds), out=odds)
        odds /= np.add(odds, 1.0, out=self._losses)
        np.log(self._losses, out=self._losses)
        self._values = np.einsum("kn,kn->k", self._losses, self._weights)
        self._gradients = -((self._probabilities * self._weights) @ self._signed.T)

    def _update_curvatures(self, fits: np.ndarray) -> None:
        probabilities = self._probabilities[fits]
        variances = np.maximum(probabilities * (1 - probabilities), 1e-9) * self._weights[fits]
        if self._outers is not None:
            flat = variances @ self._outers.reshape(-1, len(self.y)).T
            self._curvatures[fits] = flat.reshape(-1, *self._curvatures.shape[1:])
            return
        for k, own in zip(fits, variances, strict=True):
            scaled = self.design * np.sqrt(own)
            self._curvatures[k] = scaled @ scaled.T

    def _objectives(self, penalties: np.ndarray) -> np.ndarray:
        return self._values + penalties * np.abs(self.coefficients[:, 1:]).sum(axis=1)

    def _step(self, steps: np.ndarray, penalties: np.ndarray) -> None:
        """Take the steps, halving those that lose ground."""
        start, before = self.coefficients, self._objectives(penalties)
        for _ in range(_MOST_STEPS):
            self.coefficients = start + steps
            self._evaluate()
            lost = self._objectives(penalties) > before + _NEGLIGIBLE * self.total
            if not lost.any():
                return
            steps[lost] /= 2

    def advance(self, penalty: float) -> float:
        from fcs.methods.lasso_kernels import descend

        penalties = penalty * self.totals
        for attempt in range(_MOST_STEPS):
            start = self.coefficients
            steps = descend(self._curvatures, self._gradients, start, penalties, 1e-6) - start
            moving = np.einsum("ki,kij,kj->k", steps, self._curvatures, steps) > _CONVERGED
            if attempt and not moving.any():
                break
            self._step(steps, penalties)
            if attempt > 1 or self._outers is not None:
                self._update_curvatures(np.flatnonzero(moving))
        pairs = zip(self._losses, self.folds, strict=False)
        return 2 * sum(losses[fold] @ self.weights[fold] for losses, fold in pairs)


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


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {
        "lasso.norm": LassoNorm(),
        "lasso.logreg": LassoLogreg(),
        "lasso.select.norm": LassoSelectNorm(),
        "lasso.select.logreg": LassoSelectLogreg(),
    }
