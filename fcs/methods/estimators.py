"""Plain functions, regressors and classifiers as methods."""

import copy
import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from scipy.special import softmax

from fcs.kit import (
    CATEGORICAL,
    DonorPool,
    FcsTypeError,
    FcsValueError,
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    least_squares,
    standardised,
    visit_arrays,
)
from fcs.methods.dense import unseen_effects
from fcs.methods.distant_donors import interpolate_if_sparse

# Scores that put a row behind every real donor.
_LAST_RESORT, _NEVER = 1e100, 1e200
_FEW_ROWS = 10
_ROWS_PER_SLOPE = 4
_ROWS_PER_DONOR = 40
_JITTER = 1e-6


class Estimator(Protocol):
    """A regressor or classifier in the manner of scikit-learn, which need not be installed."""

    def fit(self, x: Any, y: Any, /) -> object: ...


@dataclass(frozen=True)
class FunctionMethod(Method):
    """A plain function ``(y, x, x_new, rng, **options)`` of one chain's arrays, as a method."""

    abilities = frozenset({"new rows"})
    names_predictors = True
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind_partial(*range(4))
        except TypeError:
            raise FcsTypeError(
                f"A method must take (y, x, x_new, rng), which {self.function!r} does not. "
                "For a derived column, use fcs.passive(function, uses=[...])."
            ) from None

    @property
    def option_values(self) -> dict[str, Any]:
        later = list(inspect.signature(self.function).parameters.values())[4:]
        named = [one for one in later if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        return {one.name: None if one.default is one.empty else one.default for one in named}

    @property
    def option_names(self) -> list[str]:
        return list(self.option_values)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, function=functools.partial(self.function, **options))

    def fit(self, training: Training) -> Model:
        """Keep the first chain's design, and of the others only the cells in which they differ."""
        first, changes = training.dense(0).T, []
        for chain in range(training.n_chains):
            own = training.dense(chain).T if chain else first
            places = np.flatnonzero(own != first)
            changes.append([places, own.take(places)])
        y = training.standard_y if training.column.n_levels else training.y
        return {"y": y, "columns": first, "changes": changes}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        drawn = []
        for chain, rng in enumerate(recipients.rngs):
            columns = model["columns"].copy()
            columns.put(*model["changes"][chain])
            x, x_new = columns.T, recipients.dense(chain)
            mean, spread = standardised(x)
            x -= mean
            x /= spread
            drawn.append(self.function(model["y"].copy(), x, (x_new - mean) / spread, rng))
        return np.array(drawn, dtype=float)


def from_estimator(estimator: Estimator, donors: int = 5, standardise: bool = True) -> Method:
    """Turn a scikit-learn regressor or classifier, or a pipeline, into a proper method.

    At each visit a clone is fitted to a random half of the observed rows, and each missing cell
    copies one of the `donors` rows of the other half that are nearest in prediction. A random half
    varies as a bootstrap sample does, so the draws carry the uncertainty of both model and donors;
    and no donor's prediction has seen its own value, so overfitting cannot narrow them. Matching on
    a noisy prediction would weaken the relations with the predictors, so where the donors are
    enough, it is first blended with the predictors by a linear regression among them.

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

    copies = names_predictors = True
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
    def _predict(self, fitted: Any, x: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return a prediction of each outcome: (outcomes, rows)."""

    def _scores(
        self, fitted: Any, rows: Training | Recipients, x: np.ndarray, levels: np.ndarray
    ) -> np.ndarray:
        if fitted is None:
            return np.zeros((max(len(levels) - 1, 1), len(x)))
        scores = self._predict(fitted, x if self.standardise else rows.in_user_units(x), levels)
        if not np.isfinite(scores).all():
            raise FcsValueError("The estimator predicted missing or infinite values.")
        return scores

    def _fit_half(
        self, training: Training, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> Any:
        """Return the estimator fitted to `rows`, or None where there is nothing to learn."""
        y = training.standard_y if self.standardise or training.column.n_levels else training.y
        if training.sampling_weights is not None and len(rows):
            weights = training.sampling_weights[rows]
            rows = rng.choice(rows, len(rows), p=weights / weights.sum())
        if not x.shape[1] or not len(rows) or np.ptp(y[rows]) == 0:
            return None
        fitted = _seeded(self.estimator, rng)
        fitted.fit(x[rows] if self.standardise else training.in_user_units(x[rows]), y[rows])
        return fitted

    def _learn(
        self, training: Training, outcomes: np.ndarray, levels: np.ndarray
    ) -> tuple[Model, np.ndarray]:
        """Return the model, and each chain's scores of the (outcomes, rows), which NaN rules out.

        The fitted half donates only where no other row can, as under narrow bounds.
        """
        scores = np.where(np.isnan(outcomes), _NEVER, _LAST_RESORT)
        scores = np.tile(scores, (training.n_chains, 1, 1))
        model: Model = {"estimators": [], "blends": [], "levels": levels}
        if training.n_rows <= (n_predictors := len(training.predictor_levels)):
            training.log_scarcity(
                None, f"its estimator can learn little from {n_predictors} predictors"
            )
        for chain, rng in enumerate(training.rngs):
            x = training.dense(chain)
            learners, held = np.split(rng.permutation(len(x)), [len(x) // 2])
            try:
                fitted = self._fit_half(training, x, learners, rng)
                predictions = self._scores(fitted, training, x[held], levels)
            except ValueError:
                if len(learners) >= _FEW_ROWS:
                    raise
                fitted, predictions = None, self._scores(None, training, x[held], levels)
                why = "has too few observed values for its estimator, which was left out"
                training.log(chain, why, warn=not training.is_scarce)
            blends = []
            for outcome, predicted, own in zip(outcomes, predictions, scores[chain], strict=True):
                is_left = ~np.isnan(outcome[held])
                rows = held[is_left]
                blends.append(_blend(training, outcome, predicted[is_left], x, rows, rng))
                own[rows] = _blended(blends[-1], predicted[is_left], x[rows])
            model["estimators"].append(fitted)
            model["blends"].append(blends)
        model["unseen"] = unseen_effects(training, np.nanstd(outcomes), len(outcomes))
        return model, scores

    def _recipient_scores(self, model: Model, recipients: Recipients) -> np.ndarray:
        """Return (chains, outcomes, rows)."""
        scores = []
        for chain, fitted in enumerate(model["estimators"]):
            x = recipients.dense(chain)
            predictions = self._scores(fitted, recipients, x, model["levels"])
            pairs = zip(model["blends"][chain], predictions, strict=True)
            scores.append([_blended(blend, predicted, x) for blend, predicted in pairs])
        shifts = [recipients.scores(effects) for effects in model["unseen"].swapaxes(0, 1)]
        return np.array(scores) + np.stack(shifts, axis=1)

    def _match(
        self, recipients: Recipients, pool: DonorPool, scores: np.ndarray, n: int
    ) -> np.ndarray:
        """Use fewer donors where the `n` rows are few, since distant ones flatten the tails."""
        size = min(self.donors, max(1, n // _ROWS_PER_DONOR))
        return recipients.match(pool, scores, size, bootstrap=False)


def _blend(
    training: Training,
    outcome: np.ndarray,
    predicted: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Regress the outcome in `rows` on its prediction and `x`; return their centres and slopes."""
    width = 1 + x.shape[1]
    if len(rows) < _ROWS_PER_SLOPE * (width + 1) or np.ptp(outcome[rows]) == 0:
        return np.array([np.zeros(width), np.arange(width) == 0])
    design = np.column_stack([predicted, x[rows]])
    donors = visit_arrays(outcome[rows], design, design[:1], rng)[0]
    if training.sampling_weights is not None:
        donors.weights = training.sampling_weights[None, rows]
    centres, ends = donors.in_user_units(np.array([np.zeros(width), np.ones(width)]))
    slopes = least_squares(donors).coefficients[0, 1:] * donors.scale / (ends - centres)
    return np.array([centres, slopes])


def _blended(blend: np.ndarray, predicted: np.ndarray, x: np.ndarray) -> np.ndarray:
    # Unlike a matrix product, this gives identical rows identical scores.
    return ((np.column_stack([predicted, x]) - blend[0]) * blend[1]).sum(axis=1)


@dataclass(frozen=True)
class Regressor(_HeldOutMatching):
    """Matching on a regressor's predictions."""

    kinds = ("numeric",)
    abilities = frozenset({"proper", "weights", "bounds", "new rows"})

    def _predict(self, fitted: Any, x: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return np.asarray(fitted.predict(x), dtype=float).reshape(1, len(x))

    def fit(self, training: Training) -> Model:
        model, scores = self._learn(training, training.standard_y[None], np.arange(0))
        return model | {"pool": training.donors(scores[:, 0])}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        scores, pool = self._recipient_scores(model, recipients)[:, 0], model["pool"]
        chosen = self._match(recipients, pool, scores.copy(), len(pool.values))
        drawn = pool.values[chosen]
        for chain, own in enumerate(chosen):
            values, fitted = pool.values, pool.scores(chain)
            is_held = fitted < _LAST_RESORT / 2
            donors, places = (values[is_held], fitted[is_held]), (is_held.cumsum() - 1)[own]
            found = interpolate_if_sparse(
                recipients, chain, donors, places, scores[chain], self.donors
            )
            drawn[chain] = drawn[chain] if found is None else found
        return drawn


@dataclass(frozen=True)
class Classifier(_HeldOutMatching):
    """Matching on a classifier's probabilities, one level at a time, commonest first.

    A row takes a level if its donor has it. If not, it goes on to the next level, whose donors are
    those of the levels still left, matched on that level's chance among them.
    """

    kinds = CATEGORICAL
    abilities = frozenset({"proper", "weights", "new rows"})

    def _predict(self, fitted: Any, x: np.ndarray, levels: np.ndarray) -> np.ndarray:
        by_code = np.zeros((levels.max() + 1, len(x)))
        by_code[fitted.classes_] = _probabilities(fitted, x).T
        left = by_code[levels[::-1]].cumsum(axis=0)[::-1]
        return (by_code[levels] / np.maximum(left, np.finfo(float).tiny))[:-1]

    def fit(self, training: Training) -> Model:
        counts = training.level_counts()
        order = np.argsort(-counts, kind="stable")
        levels = order[: np.count_nonzero(counts)]
        if len(levels) == 1:
            return {"levels": levels}
        place, turns = np.argsort(order)[training.standard_y], np.arange(len(levels) - 1)[:, None]
        outcomes = np.where(place < turns, np.nan, place == turns)
        model, scores = self._learn(training, outcomes, levels)
        pools = [training.donors(own) for own in _by_turn(scores, training.rngs)]
        return model | {"pools": pools, "left": (place >= turns).sum(axis=1)}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        levels = model["levels"]
        drawn = np.full((recipients.n_chains, recipients.n_rows), levels[-1])
        if len(levels) > 1:
            scores = _by_turn(self._recipient_scores(model, recipients), recipients.rngs)
            for turn in reversed(range(len(scores))):
                pool, n_left = model["pools"][turn], model["left"][turn]
                given = pool.values[self._match(recipients, pool, scores[turn], n_left)]
                drawn[given == levels[turn]] = levels[turn]
        return drawn


def _probabilities(fitted: Any, x: np.ndarray) -> np.ndarray:
    """Return (rows, classes) numbers that rise with the probabilities; matching calibrates them."""
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(x)
    if hasattr(fitted, "decision_function"):
        margins = fitted.decision_function(x)
        if len(fitted.classes_) == 2:
            margins = np.column_stack([np.zeros(len(x)), margins])
        if margins.shape[1] == len(fitted.classes_):
            return softmax(margins, axis=1)
    return fitted.predict(x)[:, None] == fitted.classes_


def _by_turn(scores: np.ndarray, rngs: list[np.random.Generator]) -> np.ndarray:
    """Put the turns first, and break ties anew in each, so that their donors are independent."""
    jitter = np.array([rng.random(scores.shape[1:]) for rng in rngs])
    return (scores + _JITTER * jitter).swapaxes(0, 1)
