"""Imputation of a column whose square is in the analysis too."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fcs.kit import (
    FcsValueError,
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    least_squares,
    suggestion,
)
from fcs.methods.dense import draw_events, draw_linear, draw_logistic, log_of, with_targets


@dataclass(frozen=True)
class Quadratic(Method):
    """The polynomial combination method (Vink and van Buuren 2013).

    The predictor `quad_outcome` is regressed on y and y², and u = b₁y + b₂y² is imputed by pmm.
    Its two roots are the donor's y and that value's mirror image about the parabola's vertex, and
    a logistic model chooses the side. Unlike in mice, the side is right for a concave parabola
    too, the other predictors inform it, and the parameters of all three models are drawn.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper", "new rows"})
    names_predictors = True
    trial: ClassVar[dict[str, Any]] = {"options": {"quad_outcome": "x"}}
    quad_outcome: Hashable = None
    donors: int = 5

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    def _outcome(self, training: Training) -> np.ndarray:
        """The coefficients whose score is the outcome, (chains, columns)."""
        labels = training.predictor_labels
        names = [label if labels.count(label) == 1 else "" for label in labels]
        if self.quad_outcome is None:
            raise FcsValueError("It needs quad_outcome, the outcome of the quadratic analysis.")
        if str(self.quad_outcome) not in names:
            raise FcsValueError(
                f"quad_outcome must be a numeric or binary predictor, which {self.quad_outcome!r} "
                f"is not. {suggestion(self.quad_outcome, names)}"
            )
        picks = np.zeros((training.n_chains, training.n_coefficients))
        picks[:, 1 + names.index(str(self.quad_outcome))] = 1.0
        return picks

    def fit(self, training: Training) -> Model:
        y, rngs = training.standard_y, training.rngs
        # The outcome, and the linear prediction of y: what the side of the vertex depends on.
        guides = np.array([self._outcome(training), least_squares(training).coefficients])
        outcomes, predictions = (training.scores(guide) for guide in guides)
        powers = np.array([y, y * y])
        slopes = np.array(
            [draw_linear(o, powers.T, rng)[0][1:] for o, rng in zip(outcomes, rngs, strict=True)]
        )
        # Without a slope or a bend to go by, the method is pmm.
        slopes[~slopes.any(axis=1), 0] = 1.0
        combined = slopes[:, :1] * y + slopes[:, 1:] * powers[1]
        fit = least_squares(training, with_targets(training, combined[:, None]))
        vertices = [_vertex(slope, bend, y) for slope, bend in slopes]
        sides = [
            draw_logistic(
                y >= vertex,
                _side_design(outcomes[k], predictions[k], np.abs(y - vertex)),
                rngs[k],
                log=log_of(training, k),
            )
            for k, vertex in enumerate(vertices)
        ]
        return {
            "pool": training.donors(training.scores(fit.coefficients)),
            "drawn": fit.draw(training)[0],
            "guides": guides,
            "vertices": np.array(vertices),
            "sides": np.array(sides),
        }

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, sides = model["pool"], model["sides"]
        y = pool["values"][recipients.match(pool, recipients.scores(model["drawn"]), self.donors)]
        away = (y - recipients.centre) / recipients.scale - model["vertices"][:, None]
        outcomes, predictions = (recipients.scores(guide) for guide in model["guides"])
        designs = map(_side_design, outcomes, predictions, np.abs(away))
        log_odds = np.array([b[0] + x @ b[1:] for x, b in zip(designs, sides, strict=True)])
        is_mirrored = draw_events(recipients, log_odds) != (away >= 0)
        return y - 2 * recipients.scale * away * is_mirrored


def _vertex(slope: float, bend: float, y: np.ndarray) -> float:
    """Where the parabola turns; any point below all `y` serves if it does not turn among them."""
    turns = (slope + 2 * bend * y.min()) * (slope + 2 * bend * y.max()) < 0
    return -slope / (2 * bend) if turns else y.min() - 1


def _side_design(outcome: np.ndarray, prediction: np.ndarray, distance: np.ndarray) -> np.ndarray:
    return np.array([outcome, prediction, distance, outcome * distance, prediction * distance]).T
