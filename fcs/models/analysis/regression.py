"""What lm and glm share: the choice of covariance, the making of the fit, and prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.data.checks import check_choice
from fcs.errors import FcsTypeError, FcsValueError, listed, warn
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.degrees_of_freedom import SandwichDf, cluster_df
from fcs.models.analysis.families import LINKS
from fcs.models.analysis.frame import ModelFrame, RowArgument
from fcs.models.analysis.least_squares import Predictors, inverse_factor, scaled_rows
from fcs.models.analysis.sandwich import ROBUST_TYPES, sandwich_root


@dataclass(frozen=True)
class Solution:
    """A weighted least-squares problem at its solution `beta`, on ``predictors.x``.

    `weights` and `residuals` are the working ones, and `factor` is R with RᵀR = xᵀWx.
    """

    predictors: Predictors
    beta: np.ndarray
    factor: np.ndarray
    weights: np.ndarray | None
    residuals: np.ndarray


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
    that it also runs on the arrays of `fcs.inference.pooling.row_arrays`.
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
            residuals = scaled_rows(solution.residuals[:, None], weights)[:, 0]
            x = scaled_rows(predictors.x, weights)
            root = sandwich_root(x, residuals, root, kind, frame.cluster)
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
        x, offset = self.builder.new_rows(self._checked(newdata))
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
