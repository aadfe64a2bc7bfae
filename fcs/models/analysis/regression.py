"""Linear regression, as R's ``lm``, and what ``glm`` shares with it: covariances and prediction."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.data.arguments import check_choice
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords, warn
from fcs.models.analysis.base import Analysis, Fit, information_criteria
from fcs.models.analysis.degrees_of_freedom import SandwichDf, cluster_df
from fcs.models.analysis.families import LINKS, normal_loglik
from fcs.models.analysis.frame import ModelFrame, RowArgument
from fcs.models.analysis.least_squares import (
    ROBUST_TYPES,
    CentredDesign,
    Solution,
    inverse_factor,
    sandwich_scores,
    solve_normal,
    triangular_factor,
)


class _Centred(NamedTuple):
    """The fit on centred columns, where predictions lose no digits to cancellation."""

    kept: np.ndarray
    centre: np.ndarray
    beta: np.ndarray
    root: np.ndarray


def linear_predictor(frame: ModelFrame, coefficients: np.ndarray) -> np.ndarray:
    """Return xβ + offset."""
    if coefficients.shape != (len(frame.names),):
        raise FcsValueError(f"Give one coefficient for each of {listed(frame.names)}.")
    return frame.x @ coefficients + (0.0 if frame.offset is None else frame.offset)


def numeric_outcome(frame: ModelFrame) -> np.ndarray:
    """Return the outcome, which must be one column of numbers or truth values."""
    if frame.response_kind not in ("numeric", "logical"):
        raise FcsTypeError(
            f"The outcome {frame.outcome!r} is not one column of numbers. For categories use "
            "fcs.glm with family='binomial', fcs.multinom or fcs.polr."
        )
    return frame.y


class Regression(Analysis):
    """A model whose mean is a function, named by `link`, of a linear predictor.

    A fit reaches the frame's arrays only by operations on single rows and by sums over all, so
    that it also runs on arrays whose rows lie in Dask partitions.
    """

    link = "identity"
    clustered_default = "HC0"

    def __init__(self, formula: str, robust: str | bool | None, **arguments: RowArgument) -> None:
        super().__init__(formula, **arguments)
        if not isinstance(robust, bool | None) and str(robust) not in ROBUST_TYPES:
            raise FcsValueError(f"robust must be True or one of {listed(ROBUST_TYPES)}.")
        self.robust = robust

    def options(self) -> dict[str, object]:
        return {"robust": self.robust}

    def _robust_type(self, frame: ModelFrame) -> str | None:
        if isinstance(self.robust, str):
            return self.robust
        if frame.cluster is not None:
            return self.clustered_default
        if self.robust is None and self.has_sampling_weights(frame):
            return "HC1"
        return "HC3" if self.robust else None

    def has_sampling_weights(self, frame: ModelFrame) -> bool:
        """Tell whether the weights cannot be what the model's own errors take them for."""
        return False

    def robust_scores(self, frame: ModelFrame, solution: Solution, kind: str) -> np.ndarray:
        """Return the independent scores whose cross-products fill the sandwich."""
        return sandwich_scores(solution, kind, frame.cluster)

    def result(
        self,
        frame: ModelFrame,
        solution: Solution,
        dispersion: float | None,
        notes: list[str],
        extras: dict[str, Any],
        **fields: Any,
    ) -> Fit:
        """Make the fit. `dispersion` is its estimate, or None where the family fixes it at 1."""
        predictors, weights = solution.predictors, solution.weights
        rows, kind = len(predictors.x), self._robust_type(frame)
        df, root = rows - predictors.rank, inverse_factor(solution.factor)
        notes = [*predictors.notes(), *notes]
        if df == 0 and (kind or dispersion is not None):
            root = root * np.nan
            notes.append("There are no more rows than coefficients, so standard errors are NaN.")
        elif kind and predictors.rank:
            root = root @ triangular_factor(self.robust_scores(frame, solution, kind)).T
        elif dispersion is not None:
            root = root * np.sqrt(dispersion)
        if frame.cluster is not None:
            df = min(df, int(frame.cluster.max()))
            by_term = np.full(len(frame.names), np.nan)
            by_term[predictors.kept] = cluster_df(predictors.uncentred(), frame.cluster, weights)
            fields["term_df"] = SandwichDf(by_term)
        centred = _Centred(predictors.kept, predictors.centre, solution.beta, root)
        return Fit.from_arrays(
            self,
            frame.names,
            *predictors.restore(solution.beta, root),
            df_resid=df,
            nobs=rows,
            test_df=np.inf if dispersion is None else df,
            notes=tuple(notes),
            extras={**extras, "rank": predictors.rank, "robust": bool(kind), "_centred": centred},
            **fields,
        )

    def check_independent(self, frame: ModelFrame) -> None:
        """Refuse a likelihood for rows that the user has declared dependent."""
        if frame.cluster is not None:
            raise FcsValueError(f"The likelihood of {self!r} ignores its clusters. Use D1.")

    def nuisance_value(self, nuisance: Mapping[str, Any], key: str) -> float:
        """Return the one nuisance parameter that the likelihood needs."""
        if key not in nuisance:
            raise FcsValueError(f"The likelihood of {self!r} needs nuisance={{{key!r}: ...}}.")
        return float(nuisance[key])

    def predict(self, fit: Fit, newdata: pd.DataFrame, type: str) -> pd.DataFrame:
        check_choice("type", type, ("link", "response"))
        x, offset = self.builder.new_rows(self.check_table(newdata))
        kept, centre, beta, root = fit.extras["_centred"]
        if not kept.all():
            warn("The fit has aliased terms, so predictions for rows unlike its own may mislead.")
        x = (x - centre)[:, kept]
        with np.errstate(all="ignore"):
            value = x @ beta + (0.0 if offset is None else offset)
            error = np.linalg.norm(x @ root, axis=1)
            if type == "response":
                mean = LINKS[self.link].inverse(value)
                value, error = mean, error * np.abs(LINKS[self.link].slope(value, mean))
        return pd.DataFrame({"fit": value, "se.fit": error}, newdata.index)


def _weighted(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return values if weights is None else values * weights


def _sum_of_squares(values: np.ndarray, weights: np.ndarray | None) -> float:
    return float(values @ _weighted(values, weights))


class LinearModel(Regression):
    """The model that `lm` returns."""

    name = "lm"
    specials = frozenset({"cluster"})
    clustered_default = "HC1"

    def instead_of_random(self) -> str:
        return "(terms | group) is for fcs.lmer."

    def fit_frame(self, frame: ModelFrame) -> Fit:
        y, weights = numeric_outcome(frame), frame.weights
        predictors = CentredDesign(frame.x, frame.names, weights)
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
) -> LinearModel:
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
    return LinearModel(
        formula, robust, weights=weights, offset=offset, subset=subset, cluster=cluster
    )
