"""Inverse probability weighting of the complete rows."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.columns import check_frame, read_columns
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords
from fcs.expressions import Formula, parse_formula
from fcs.inference.likelihood.variables import has_two_values, joint_variables
from fcs.missingness.inputs import missing_cells
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.families import FAMILIES, LINKS, FisherScoring, GlmOutcome
from fcs.models.analysis.frame import ModelFrame
from fcs.models.analysis.generalized import GeneralizedLinearModel
from fcs.models.analysis.least_squares import CentredDesign, Solution, inverse_factor
from fcs.models.analysis.regression import LinearModel, lm
from fcs.models.newton import check_size

_LEAST_PROBABILITY = 1e-6
_HEAVY_SHARE = 0.1


def as_model(model: Any, taker: str) -> Analysis:
    """Return a built-in model; a formula stands for its linear regression."""
    if not isinstance(model, Analysis | str):
        raise FcsTypeError(
            f"{taker}() takes the data and then a model such as fcs.lm('y ~ x'), or its formula, "
            f"not this {type(model).__name__}."
        )
    return lm(model) if isinstance(model, str) else model


class _ResponseModel:
    """The logistic regression of being complete, on the `terms` that the user gave, if any."""

    def __init__(self, terms: str | None, table: pd.DataFrame, is_complete: np.ndarray) -> None:
        self.is_complete = is_complete
        self.probabilities, self.basis = np.ones(len(table)), np.empty((len(table), 0))
        if is_complete.all():
            return
        z, names = _response_design(terms, table)
        check_size(len(names), "The model of who is complete")
        predictors = CentredDesign(z, names, None)
        outcome = GlmOutcome(is_complete.astype(float), np.ones(len(z)))
        with np.errstate(all="ignore"):
            scored = FisherScoring(
                predictors, outcome, None, FAMILIES["binomial"], LINKS["logit"]
            ).run()
        self.probabilities = scored.point.mu
        # In this basis the model's information is the identity.
        self.basis = predictors.x @ inverse_factor(scored.solution.factor)

    def influence(self, scores: np.ndarray) -> np.ndarray:
        """Turn the complete rows' weighted scores into those of all rows, less what the
        estimated weights explain."""
        spread = np.zeros((len(self.probabilities), scores.shape[1]))
        spread[self.is_complete] = scores
        explained = self.basis @ (self.basis.T @ (spread * (1 - self.probabilities)[:, None]))
        return spread - (self.is_complete - self.probabilities)[:, None] * explained


@dataclass(frozen=True)
class _WeightedFrame(ModelFrame):
    response: _ResponseModel


def response_formula(response: Any, table: pd.DataFrame) -> Formula:
    """Parse the terms that predict who is complete."""
    if not isinstance(response, str):
        raise FcsTypeError("response must be a formula as text, such as '~ age + sex'.")
    formula = parse_formula(response, table.columns)
    if formula.response is not None or formula.offsets or not formula.intercept:
        raise FcsValueError("response takes only an intercept and terms, as in '~ age + sex'.")
    return formula


def _is_indicator(values: np.ndarray, gaps: np.ndarray) -> bool:
    """Whether `values` only say where one column of the (rows, columns) `gaps` is missing."""
    if not has_two_values(values):
        return False
    return bool((gaps == ((values != values[0])[:, None] ^ gaps[0])).all(axis=0).any())


def _numeric_columns(table: pd.DataFrame) -> np.ndarray:
    """Return a complete table as numbers and dummies, without its constants and identifiers."""
    columns = read_columns(table) if table.shape[1] else []
    varying = [one for one in columns if one.usable and not (one.n_missing or one.is_constant)]
    return joint_variables(varying, len(table)).values


def _response_design(response: str | None, table: pd.DataFrame) -> tuple[np.ndarray, Any]:
    if response is None:
        missing = missing_cells(table)
        is_complete = ~missing.any(axis=0)
        z, gaps = _numeric_columns(table.loc[:, is_complete]), missing[:, ~is_complete]
        z = z[:, [not _is_indicator(values, gaps) for values in z.T]]
        if not z.shape[1]:
            raise FcsValueError("No column is complete, so none can predict who is missing.")
        return np.column_stack([np.ones(len(z)), z]), ("(Intercept)", *map(str, range(z.shape[1])))
    design = response_formula(response, table).fix([table])
    z = design.matrix(table)
    if (is_unknown := ~np.isfinite(z).all(axis=0)).any():
        raise FcsValueError(
            f"The terms of response must be known in every row, unlike "
            f"{listed(np.array(design.names)[is_unknown].tolist())}. Leave them out, or use mice."
        )
    return z, design.names


class WeightedRegression(GeneralizedLinearModel):
    """The model that `ipw` fits."""

    name = "ipw"

    def __init__(self, model: Analysis, response: str | None) -> None:
        if not isinstance(model, LinearModel | GeneralizedLinearModel):
            raise FcsTypeError(f"Weighting is for fcs.lm and fcs.glm, not fcs.{model.name}.")
        family = model.family if isinstance(model, GeneralizedLinearModel) else "gaussian"
        kind = model.robust if isinstance(model.robust, str) else "HC3"
        super().__init__(model.formula, family, model.link, kind, **vars(model.arguments))
        self.response = response

    def options(self) -> dict[str, object]:
        return {**super().options(), "response": self.response}

    def fit(self, table: pd.DataFrame) -> Fit:
        frame = self.frame(table)
        extra = (frame.weights, frame.cluster, self.arguments.subset)
        if frame.response_kind == "cbind" or any(one is not None for one in extra):
            raise FcsValueError(
                "Weighting takes a model without weights, subset, cluster or cbind."
            )
        response = _ResponseModel(self.response, table, frame.rows)
        if (is_lost := response.probabilities < _LEAST_PROBABILITY).any():
            raise FcsValueError(
                f"No complete row resembles row {listed(table.index[is_lost], 3)}, so no weight "
                "can stand for it. Merge levels, or give response= fewer terms."
            )
        weights = 1 / response.probabilities[frame.rows]
        fit = self.fit_frame(
            _WeightedFrame(**vars(frame) | {"weights": weights}, response=response)
        )
        extras = {name: fit.extras[name] for name in ("family", "link", "converged", "_centred")}
        extras |= {
            "weights": pd.Series(weights, table.index[frame.rows], name="weight"),
            "max_weight": float(weights.max()),
            "effective_n": float(weights.sum() ** 2 / (weights @ weights)),
        }
        notes = (*fit.notes, *_weight_notes(extras["weights"]))
        return dataclasses.replace(fit, extras=extras, notes=notes, loglik=np.nan, nuisance={})

    def robust_scores(self, frame: ModelFrame, solution: Solution, kind: str) -> np.ndarray:
        """Replace the scores under fixed weights by those of both models' equations, stacked."""
        assert isinstance(frame, _WeightedFrame)
        return frame.response.influence(super().robust_scores(frame, solution, kind))

    def frame_loglik(self, *arguments: Any, **named: Any) -> float:
        return Analysis.frame_loglik(self, *arguments, **named)


def _weight_notes(weights: pd.Series) -> list[str]:
    share = weights.max() / weights.sum()
    if share < max(_HEAVY_SHARE, 5 / len(weights)):
        return []
    row = listed(weights.nlargest(1).index)
    return [
        f"Row {row} carries {share:.0%} of all the weight, so the estimates are "
        "unstable and their errors too small. Give response= fewer terms, or use mice."
    ]


@names_keywords
def ipw(data: pd.DataFrame, model: Analysis | str, response: str | None = None) -> Fit:
    """Fit `model` to the complete rows, weighted by the inverse probability of being complete.

    That comes from a logistic regression on all rows. The errors are the sandwich of the two
    models' estimating equations stacked (Robins, Rotnitzky and Zhao 1994), so they allow for the
    weights' being estimated. Residuals are corrected for leverage as in HC3, unless the model asks
    for another type; ``robust="HC0"`` gives the plain stacked sandwich.

    Parameters
    ----------
    model
        ``fcs.lm(...)`` or ``fcs.glm(...)``, or the formula of a linear regression.
    response
        The terms that predict whether a row is complete, such as ``"~ age * sex"``. They must be
        complete. By default, every complete column but identifiers and indicators of missingness.

    Returns
    -------
    A fit that also has ``weights``, ``max_weight`` and ``effective_n``.
    """
    return WeightedRegression(as_model(model, "ipw"), response)(check_frame(data))
