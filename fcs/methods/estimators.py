"""Any regressor or classifier as a proper method, by bootstrap and matching."""

import copy
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from fcs.kit import (
    CATEGORICAL,
    FcsTypeError,
    FcsValueError,
    Method,
    Model,
    Recipients,
    Training,
    check_count,
)

# Scores that put a row behind every real donor.
_LAST_RESORT, _NEVER = 1e100, 1e200
_FEW_ROWS = 10
_JITTER = 1e-6


def from_estimator(estimator: Any, donors: int = 5, standardise: bool = True) -> Method:
    """Turn a scikit-learn regressor or classifier, or a pipeline, into a proper method.

    At each visit a clone is fitted to a random half of the observed rows, and each missing cell
    copies one of the `donors` rows of the other half that are nearest in prediction. A random half
    varies as a bootstrap sample does, so the draws carry the uncertainty of both model and donors;
    and no donor's prediction has seen its own value, so overfitting cannot narrow them.

    A regressor imputes numeric columns and a classifier categorical ones. Every `random_state` in
    the estimator is set from the run's seed. It gets an array in which categories are dummies, with
    predictors and a numeric target centred and scaled unless `standardise` is false. An object from
    outside scikit-learn needs `fit` and `predict`, or as a classifier `fit`, `predict_proba` and
    `classes_`.
    """
    if isinstance(estimator, type):
        raise FcsTypeError(f"from_estimator needs an instance: {estimator.__name__}().")
    predicts = hasattr(estimator, "predict") or hasattr(estimator, "predict_proba")
    role = "classifier" if hasattr(estimator, "predict_proba") else "regressor"
    if hasattr(estimator, "__sklearn_tags__"):
        role = estimator.__sklearn_tags__().estimator_type or role
    if not (predicts and hasattr(estimator, "fit")) or role not in ("classifier", "regressor"):
        raise FcsTypeError(f"from_estimator needs a regressor or a classifier, not {estimator!r}.")
    adapter = Classifier if role == "classifier" else Regressor
    return adapter(_clone(estimator), donors, standardise)


def _clone(estimator: Any) -> Any:
    if hasattr(estimator, "__sklearn_clone__"):
        return estimator.__sklearn_clone__()
    return copy.deepcopy(estimator)


def _seeded(estimator: Any, rng: np.random.Generator) -> Any:
    """A fresh copy, in which every part that has a `random_state`, splitters too, gets a seed."""
    fresh = _clone(estimator)
    parts = fresh.get_params(deep=True).values() if hasattr(fresh, "get_params") else ()
    for part in (fresh, *parts):
        if hasattr(part, "random_state"):
            part.random_state = int(rng.integers(2**31))
    return fresh


@dataclass(frozen=True)
class _HeldOutMatching(Method):
    """Fit on one half of the training rows, and score the other half as donors."""

    copies = True
    estimator: Any
    donors: int = 5
    standardise: bool = True

    def __post_init__(self) -> None:
        check_count("donors", self.donors)

    @property
    def option_names(self) -> list[str]:
        return ["donors", "standardise"]

    @property
    def __name__(self) -> str:
        return type(self.estimator).__name__

    @abstractmethod
    def _predict(self, fitted: Any, x: np.ndarray, n_levels: int) -> np.ndarray:
        """Return (outputs, rows) predictions."""

    def _design(self, rows: Training | Recipients, chain: int) -> np.ndarray:
        x = rows.dense(chain)
        return x if self.standardise else rows.in_user_units(x)

    def _scores(self, fitted: Any, x: np.ndarray, n_levels: int) -> np.ndarray:
        if fitted is None:
            return np.zeros((max(n_levels, 1), len(x)))
        scores = self._predict(fitted, x, n_levels)
        if not np.isfinite(scores).all():
            raise FcsValueError("The estimator predicted missing or infinite values.")
        return scores

    def _fit_halves(self, training: Training) -> tuple[list[Any], np.ndarray, np.ndarray]:
        """Return by chain the estimator (or None), the donors' mask, and (outputs, rows) scores."""
        n, n_levels = training.n_rows, training.column.n_levels
        is_donor = np.zeros((training.n_chains, n), dtype=bool)
        scores = np.zeros((training.n_chains, max(n_levels, 1), n))
        estimators = []
        for chain, rng in enumerate(training.rngs):
            x = self._design(training, chain)
            learners, held = np.split(rng.permutation(n), [n // 2])
            try:
                fitted = self._fit_one(training, x, learners, rng)
                scores[chain][:, held] = self._scores(fitted, x[held], n_levels)
            except ValueError:
                if len(learners) >= _FEW_ROWS:
                    raise
                fitted = None
                why = "has too few observed values for its estimator, so random ones were copied"
                training.log(chain, why, warn=True)
            is_donor[chain, held] = True
            estimators.append(fitted)
        return estimators, is_donor, scores

    def _fit_one(
        self, training: Training, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> Any:
        y = training.standard_y if self.standardise or training.column.n_levels else training.y
        if training.sampling_weights is not None and len(rows):
            weights = training.sampling_weights[rows]
            rows = rng.choice(rows, len(rows), p=weights / weights.sum())
        if not x.shape[1] or not len(rows) or np.ptp(y[rows]) == 0:
            return None
        fitted = _seeded(self.estimator, rng)
        fitted.fit(x[rows], y[rows])
        return fitted

    def _recipient_scores(self, model: Model, recipients: Recipients) -> np.ndarray:
        n_levels = recipients.column.n_levels
        return np.array(
            [
                self._scores(fitted, self._design(recipients, chain), n_levels)
                for chain, fitted in enumerate(model["estimators"])
            ]
        )

    def _match(self, recipients: Recipients, pool: Model, scores: np.ndarray, n: int) -> np.ndarray:
        """Copy from the nearest third at most of the donors, who are half of `n` rows."""
        size = min(self.donors, max(1, n // 6))
        return pool["values"][recipients.match(pool, scores, size, bootstrap=False)]


@dataclass(frozen=True)
class Regressor(_HeldOutMatching):
    """Matching on a regressor's predictions."""

    kinds = ("numeric",)
    abilities = frozenset({"proper", "weights", "bounds", "new rows"})

    def _predict(self, fitted: Any, x: np.ndarray, n_levels: int) -> np.ndarray:
        return np.asarray(fitted.predict(x), dtype=float).reshape(1, len(x))

    def fit(self, training: Training) -> Model:
        estimators, is_donor, scores = self._fit_halves(training)
        # The fitted half donates only where bounds admit no other row.
        pool = training.donors(np.where(is_donor, scores[:, 0], _LAST_RESORT))
        return {"estimators": estimators, "pool": pool}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        scores, pool = self._recipient_scores(model, recipients)[:, 0], model["pool"]
        return self._match(recipients, pool, scores, len(pool["values"]))


@dataclass(frozen=True)
class Classifier(_HeldOutMatching):
    """Matching on a classifier's chances, one level at a time, commonest first.

    A row takes a level if its donor has it. If not, it goes on to the next level, whose donors are
    those of the levels still left, matched on that level's chance among them.
    """

    kinds = CATEGORICAL
    abilities = frozenset({"proper", "weights", "new rows"})

    def _predict(self, fitted: Any, x: np.ndarray, n_levels: int) -> np.ndarray:
        chances = np.zeros((n_levels, len(x)))
        chances[fitted.classes_] = _chances(fitted, x).T
        return chances

    def fit(self, training: Training) -> Model:
        estimators, is_donor, chances = self._fit_halves(training)
        counts = training.level_counts()
        levels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        scores = _in_turn(chances[:, levels], training.rngs)
        pools = []
        for turn in range(len(levels) - 1):
            own = np.where(is_donor, scores[:, turn], _LAST_RESORT)
            own[:, np.isin(training.standard_y, levels[:turn])] = _NEVER
            pools.append(training.donors(own))
        left = counts[levels[::-1]].cumsum()[::-1]
        return {"estimators": estimators, "levels": levels, "pools": pools, "left": left}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        levels = model["levels"]
        scores = _in_turn(self._recipient_scores(model, recipients)[:, levels], recipients.rngs)
        drawn = np.full((recipients.n_chains, recipients.n_rows), levels[-1])
        for turn, pool in reversed(list(enumerate(model["pools"]))):
            given = self._match(recipients, pool, scores[:, turn].copy(), model["left"][turn])
            drawn[given == levels[turn]] = levels[turn]
        return drawn


def _chances(fitted: Any, x: np.ndarray) -> np.ndarray:
    """Return (rows, classes) numbers that rise with the chances; matching calibrates them."""
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(x)
    if hasattr(fitted, "decision_function"):
        margins = fitted.decision_function(x)
        if len(fitted.classes_) == 2:
            margins = np.column_stack([np.zeros(len(x)), margins])
        if margins.shape[1] == len(fitted.classes_):
            return softmax(margins, axis=1)
    return fitted.predict(x)[:, None] == fitted.classes_


def _in_turn(chances: np.ndarray, rngs: list[np.random.Generator]) -> np.ndarray:
    """Each level's chance given that no earlier one holds: (chains, levels, rows).

    A jitter breaks ties anew at each level, so that one turn's donor says nothing of the next's.
    """
    left = chances[:, ::-1].cumsum(axis=1)[:, ::-1]
    jitter = np.array([rng.random(chances.shape[1:]) for rng in rngs])
    return chances / np.maximum(left, np.finfo(float).tiny) + _JITTER * jitter
