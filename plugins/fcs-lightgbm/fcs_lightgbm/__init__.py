"""Imputation by boosted trees and matching for fcs: `lightgbm`."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

import fcs
from fcs.kit import Model, check_count
from fcs_lightgbm.boosters import RESERVED, Classifier, Regressor

__all__ = ["LightGBM"]


@dataclass(frozen=True)
class LightGBM(fcs.Method):
    """Gradient-boosted trees (Ke et al. 2017), made proper as by `fcs.from_estimator`.

    The trees are grown on a random half of the observed rows, and each missing cell copies one of
    the `donors` rows of the other half that are nearest in prediction. `lightgbm_params` holds any
    further parameters of LightGBM.
    """

    abilities = frozenset({"proper", "weights", "bounds", "new rows"})
    copies = True
    donors: int = 5
    num_iterations: int = 60
    learning_rate: float = 0.15
    num_leaves: int = 8
    lightgbm_params: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_count("donors", self.donors)
        check_count("num_iterations", self.num_iterations)
        check_count("num_leaves", self.num_leaves, least=2)
        rate, further = self.learning_rate, self.lightgbm_params or {}
        if not isinstance(rate, Real) or not 0 < float(rate) <= 1:
            raise fcs.FcsValueError(f"learning_rate must be above 0 and at most 1, not {rate!r}.")
        if not isinstance(further, Mapping):
            raise fcs.FcsTypeError(f"lightgbm_params must be a dict, not {further!r}.")
        if taken := sorted(RESERVED.intersection(further)):
            raise fcs.FcsValueError(f"lightgbm_params cannot set {taken[0]!r}, which fcs sets.")

    def _matching(self, n_levels: int) -> fcs.Method:
        parameters = {"learning_rate": self.learning_rate, "num_leaves": self.num_leaves}
        parameters |= self.lightgbm_params or {}
        booster = (Classifier if n_levels else Regressor)(parameters, self.num_iterations)
        return fcs.from_estimator(booster, donors=self.donors)

    def fit(self, training: fcs.Training) -> Model:
        return self._matching(training.column.n_levels).fit(training)

    def impute(self, model: Model, recipients: fcs.Recipients) -> np.ndarray:
        return self._matching(recipients.column.n_levels).impute(model, recipients)


@fcs.hookimpl
def fcs_methods() -> dict[str, fcs.Method]:
    return {"lightgbm": LightGBM()}
