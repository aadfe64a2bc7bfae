"""Linear regression, as R's ``lm``."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fcs.models.analysis.base import Fit, information_criteria
from fcs.models.analysis.families import normal_loglik
from fcs.models.analysis.frame import ModelFrame, RowArgument
from fcs.models.analysis.least_squares import Predictors, solve_normal
from fcs.models.analysis.regression import Regression, Solution, linear_predictor, numeric_outcome
from fcs.signatures import names_keywords


def _weighted(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return values if weights is None else values * weights


def _sum_of_squares(values: np.ndarray, weights: np.ndarray | None) -> float:
    return float(values @ _weighted(values, weights))


class Linear(Regression):
    """The model that `lm` returns."""

    name = "lm"
    specials = frozenset({"cluster"})
    clustered_default = "HC1"

    def instead_of_random(self) -> str:
        return "(terms | group) is for fcs.lmer."

    def fit_frame(self, frame: ModelFrame) -> Fit:
        y, weights = numeric_outcome(frame), frame.weights
        predictors = Predictors(frame.x, frame.names, weights)
        x, beta = predictors.x, np.zeros(predictors.rank)
        residuals = y if frame.offset is None else y - frame.offset
        if predictors.intercept:
            beta[0] = np.average(residuals, weights=weights)
            residuals = residuals - beta[0]
        total = _sum_of_squares(residuals, weights)
        # The second pass corrects the first's rounding (Björck 1987).
        for _ in range(2):
            step = solve_normal(predictors.factor, _weighted(residuals, weights) @ x)
            beta, residuals = beta + step, residuals - x @ step
        rows, rss = len(y), _sum_of_squares(residuals, weights)
        df = rows - predictors.rank or np.nan
        unexplained = rss / total if total else np.nan
        if predictors.rank == predictors.intercept:
            unexplained = 1.0
        loglik = normal_loglik(rss, rss / rows, rows, weights)
        extras = {
            "sigma": float(np.sqrt(rss / df)),
            "r_squared": max(1 - unexplained, 0.0),
            "adj_r_squared": 1 - unexplained * (rows - predictors.intercept) / df,
            "deviance": rss,
            **information_criteria(loglik, predictors.rank + 1, rows),
        }
        solution = Solution(predictors, beta, predictors.factor, weights, residuals)
        nuisance = {"sigma2": rss / rows}
        return self.result(frame, solution, rss / df, [], extras, loglik=loglik, nuisance=nuisance)

    def frame_loglik(
        self, frame: ModelFrame, coefficients: np.ndarray, nuisance: Mapping[str, Any]
    ) -> float:
        self.check_independent(frame)
        residuals = numeric_outcome(frame) - linear_predictor(frame, coefficients)
        rss = _sum_of_squares(residuals, frame.weights)
        variance = self.nuisance_value(nuisance, "sigma2")
        return normal_loglik(rss, variance, len(residuals), frame.weights)


@names_keywords
def lm(
    formula: str,
    *,
    weights: RowArgument = None,
    offset: RowArgument = None,
    subset: RowArgument = None,
    robust: str | bool | None = None,
    cluster: RowArgument = None,
) -> Linear:
    """Specify a linear regression, for `fcs.with_` or to call on one DataFrame.

    Parameters
    ----------
    formula
        R's formula, such as ``"chl ~ age * bmi"``.
    weights, offset, subset
        Each a column label, an R expression, or one value a row. Weights are inverse variances,
        as in R; with sampling weights ask for `robust` errors too.
    robust
        ``"HC0"`` to ``"HC3"``. True means R's sandwich package's default: HC3, or HC1 with
        `cluster`.
    cluster
        Groups of dependent rows, given like `weights`. Each term gets the degrees of freedom of
        Bell and McCaffrey (2002), at most the number of clusters less one.

    Returns
    -------
    The model. Its fits also have ``sigma``, ``r_squared``, ``adj_r_squared``, ``deviance``,
    ``aic``, ``bic`` and ``rank``.
    """
    return Linear(formula, robust, weights=weights, offset=offset, subset=subset, cluster=cluster)
