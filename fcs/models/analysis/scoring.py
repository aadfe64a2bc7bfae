"""Fisher scoring for a generalised linear model, with step halving and a test of separation."""

from typing import NamedTuple

import numpy as np

from fcs.errors import FcsValueError
from fcs.models.analysis.families import Family, Link, Outcome
from fcs.models.analysis.least_squares import (
    Predictors,
    scaled_rows,
    solve_normal,
    triangular_factor,
)
from fcs.models.analysis.regression import Solution

_MAX_ITERATIONS = 200
_MAX_HALVINGS = 40
_SQUARED_STEP = 1e-15  # In standard errors: the last step is below 1e-7 of one.


class Point(NamedTuple):
    """Coefficients with what they imply; the deviance is infinite where μ is impossible."""

    beta: np.ndarray
    eta: np.ndarray
    mu: np.ndarray
    deviance: float


class Scored(NamedTuple):
    """Where scoring stopped. `escape` is the direction in which estimates diverge, if they do."""

    point: Point
    solution: Solution
    converged: bool
    escape: np.ndarray | None


class Scoring:
    """One model on one table. Call `run` with floating-point warnings off."""

    def __init__(
        self,
        predictors: Predictors,
        data: Outcome,
        offset: np.ndarray | None,
        family: Family,
        link: Link,
    ) -> None:
        self.predictors, self.data, self.family, self.link = predictors, data, family, link
        self.offset = 0.0 if offset is None else offset

    def at(self, beta: np.ndarray) -> Point:
        """Evaluate the model at `beta`."""
        eta = self.predictors.x @ beta + self.offset
        mu = self.link.inverse(eta)
        low, high = self.family.bounds
        deviance = np.inf
        if low < mu.min() and mu.max() < high:
            deviance = float(self.data.weights @ self.family.unit_deviance(self.data.y, mu))
        return Point(beta, eta, mu, deviance if np.isfinite(deviance) else np.inf)

    def _working(self, eta: np.ndarray, mu: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the working weights and residuals, and the information's triangular factor."""
        slope = self.link.slope(eta, mu)
        weights = self.data.weights * slope * (slope / self.family.variance(mu))
        factor = triangular_factor(scaled_rows(self.predictors.x, weights))
        return weights, (self.data.y - mu) / slope, factor

    def _start(self) -> Point:
        """The better of R's first step and the model of a constant mean."""
        x, mu = self.predictors.x, self.family.start(self.data)
        starts = []
        if np.isfinite(eta := self.link.forward(mu)).all():
            weights, residuals, factor = self._working(eta, mu)
            starts.append(solve_normal(factor, (weights * (eta - self.offset + residuals)) @ x))
        constant = self.link.forward(np.average(mu, weights=self.data.weights, keepdims=True))
        target = self.data.weights * (constant - np.max(self.offset))
        starts.append(solve_normal(self.predictors.factor, target @ x))
        best = min(map(self.at, starts), key=lambda point: point.deviance)
        if np.isinf(best.deviance):
            raise FcsValueError(
                "No coefficients were found at which every mean is possible. Add an intercept, "
                "or use the family's default link."
            )
        return best

    def _descend(self, point: Point, step: np.ndarray, slack: float) -> Point | None:
        for halvings in range(_MAX_HALVINGS):
            trial = self.at(point.beta + step / 2**halvings)
            if trial.deviance <= point.deviance + slack:
                return trial
        return None

    def _is_adrift(self, step: np.ndarray, gain: float) -> bool:
        """Say whether `step` moves the linear predictor for next to no `gain` in deviance."""
        if not (self.family.discrete and self.link.unitless and gain < 1e-4):
            return False
        reach = np.abs(self.predictors.x @ step).max()
        return bool(reach > 0.01 and gain < 1e-8 * max(reach, 1) ** 2)

    def run(self) -> Scored:
        """Iterate until the step is negligible beside the standard errors.

        Under separation the likelihood stops rising while the linear predictor keeps moving;
        three such steps in a row end the search.
        """
        x, point = self.predictors.x, self._start()
        mean_weight, adrift = self.data.weights.mean(), 0
        for _ in range(_MAX_ITERATIONS):
            weights, residuals, factor = self._working(point.eta, point.mu)
            score = (weights * residuals) @ x
            step = solve_normal(factor, score)
            gain, pearson = step @ score, weights @ residuals**2
            size = weights @ (point.eta**2 + self.link.unitless)
            converged = bool(gain <= _SQUARED_STEP * pearson / len(x) + 1e-28 * size)
            adrift = adrift + 1 if self._is_adrift(step, gain / mean_weight) else 0
            moved = self._descend(point, step, 1e-12 * point.deviance + 1e-14 * size)
            point = moved or point
            if (converged and not adrift) or adrift == 3 or moved is None:
                break
        residuals = (self.data.y - point.mu) / self.link.slope(point.eta, point.mu)
        solution = Solution(self.predictors, point.beta, factor, weights, residuals)
        return Scored(point, solution, converged and not adrift, step if adrift else None)
