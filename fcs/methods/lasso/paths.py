"""The lasso's path and its cross-validation, for one chain's arrays.

The fit to all rows and the fits without each fold advance together, from the largest penalty down.
Arrays have those fits on their first axis, the one to all rows last.
"""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np

from fcs.methods.dense import unstandardised
from fcs.methods.lasso.descent_kernels import descend

# Shares of the least penalty that leaves every slope zero.
_PENALTIES = np.geomspace(1, 1e-4, 41)
_LEAST_IF_WIDE = 0.01
_PATIENCE = 5
_NEGLIGIBLE = 1e-9
_MOST_STEPS = 50
# In squared standard errors.
_CONVERGED = 0.01
_CHEAP_CURVATURE = 200_000


class Path(ABC):
    """The lasso of `y` on (rows, predictors) `x`, which it standardises; `folds` count from 0."""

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
        pulls = self.design[1:] @ (self.weights * (self.y - self.mean)) / self.total
        is_wide = len(self.y) <= self.varies.sum()
        shares = _PENALTIES[_LEAST_IF_WIDE * is_wide <= _PENALTIES]
        least, chosen, waited = np.inf, self.estimate, 0
        for penalty in shares * np.abs(pulls).max(initial=0.0) * (1 + 1e-6):
            deviance = self.advance(penalty)
            waited += 1
            if deviance < least:
                least, chosen, waited = deviance, self.estimate, 0
            if waited == _PATIENCE:
                break
        return chosen


class LinearPath(Path):
    """Squared error, from the folds' cross-products alone."""

    def _begin(self) -> None:
        joint = np.vstack([self.design, self.y]) * np.sqrt(self.weights)
        self._held_out = np.array([joint[:, fold] @ joint[:, fold].T for fold in self.folds])
        whole = self._held_out.sum(axis=0, keepdims=True)
        products = np.concatenate([whole - self._held_out, whole])
        self._curvatures, self._pulls = products[:, :-1, :-1].copy(), products[:, -1, :-1]
        self._tolerance = _NEGLIGIBLE * self.weights @ (self.y - self.mean) ** 2
        self.coefficients[:, 0] = self.mean

    def advance(self, penalty: float) -> float:
        gradients = self._pulls - np.einsum("kij,kj->ki", self._curvatures, self.coefficients)
        self.coefficients = descend(
            self._curvatures, gradients, self.coefficients, penalty * self.totals, self._tolerance
        )
        contrasts = np.column_stack([self.coefficients[:-1], -np.ones(len(self.folds))])
        return np.einsum("ki,kij,kj->", contrasts, self._held_out, contrasts)


class LogisticPath(Path):
    """Binomial deviance, by proximal Newton steps that reuse a curvature while it serves."""

    def _begin(self) -> None:
        self._weights = np.tile(self.weights, (len(self.totals), 1))
        for own, fold in zip(self._weights, self.folds, strict=False):
            own[fold] = 0.0
        # With each row's sign turned by its class, a score is the log odds of the wrong class.
        self._signed = self.design * (1 - 2 * self.y)
        self.coefficients[:, 0] = np.log(self.mean / (1 - self.mean))
        self._curvatures = np.empty((*self.coefficients.shape, len(self.design)))
        self._chances, self._losses = np.empty((2, *self._weights.shape))
        # On a short table, the rows' outer products give all the curvatures in one product.
        is_cheap = self.design.size * len(self.design) < _CHEAP_CURVATURE
        self._outers = self.design[:, None] * self.design if is_cheap else None
        self._evaluate()
        self._bend(np.arange(len(self.totals)))

    def _evaluate(self) -> None:
        """Find each row's loss and chance of the wrong class, and each fit's loss and gradient."""
        odds = np.matmul(self.coefficients, self._signed, out=self._chances)
        np.exp(np.minimum(odds, 700.0, out=odds), out=odds)
        odds /= np.add(odds, 1.0, out=self._losses)
        np.log(self._losses, out=self._losses)
        self._values = np.einsum("kn,kn->k", self._losses, self._weights)
        self._gradients = -((self._chances * self._weights) @ self._signed.T)

    def _bend(self, fits: np.ndarray) -> None:
        chances = self._chances[fits]
        variances = np.maximum(chances * (1 - chances), 1e-9) * self._weights[fits]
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
        penalties = penalty * self.totals
        for attempt in range(_MOST_STEPS):
            start = self.coefficients
            steps = descend(self._curvatures, self._gradients, start, penalties, 1e-6) - start
            moving = np.einsum("ki,kij,kj->k", steps, self._curvatures, steps) > _CONVERGED
            if attempt and not moving.any():
                break
            self._step(steps, penalties)
            if attempt > 1 or self._outers is not None:
                self._bend(np.flatnonzero(moving))
        pairs = zip(self._losses, self.folds, strict=False)
        return 2 * sum(losses[fold] @ self.weights[fold] for losses, fold in pairs)
