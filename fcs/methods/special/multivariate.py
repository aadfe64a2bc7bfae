"""Predictive mean matching for a block of columns."""

import functools
from dataclasses import dataclass

import numpy as np

from fcs.kit import (
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    draw_regression,
    least_squares,
    level_scores,
    standardised,
    with_scored_target,
)
from fcs.methods.dense import with_targets


@dataclass(frozen=True)
class Mpmm(Method):
    """Copy a whole block from one of the `donors` nearest on its first canonical variate.

    Whatever holds between the block's columns in every donor holds in the imputations. Unlike in
    mice, the columns may be categorical, and other columns may have gaps of their own.
    """

    abilities = frozenset({"proper", "multivariate", "weights", "new rows"})
    copies = True
    donors: int = 5

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    def fit(self, training: Training) -> Model:
        targets = np.tile(_as_numbers(training), (training.n_chains, 1, 1))
        products = with_targets(training, targets)
        scores = level_scores(products, training.n_coefficients)
        fit = least_squares(training, with_scored_target(products, scores))
        drawn, _ = draw_regression(training, fit, functools.partial(_scored, targets, scores))
        pool = training.donors(training.scores(fit.coefficients))
        return {"pool": pool, "drawn": drawn, "block": training.ys}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        chosen = recipients.match(model["pool"], recipients.scores(model["drawn"]), self.donors)
        return model["block"][:, chosen].transpose(1, 0, 2)


def _scored(targets: np.ndarray, scores: np.ndarray, training: Training) -> np.ndarray:
    return with_scored_target(with_targets(training, targets), scores)


def _as_numbers(training: Training) -> np.ndarray:
    """The block as standardised numbers and dummies, (columns, rows)."""
    parts = [
        y == np.arange(1, column.n_levels)[:, None] if column.n_levels > 2 else y
        for column, y in zip(training.columns, training.ys, strict=True)
    ]
    numbers = np.vstack(parts, dtype=float).T
    mean, spread = standardised(numbers)
    return ((numbers - mean) / spread).T
