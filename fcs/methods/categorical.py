"""Imputation of categories: logistic, multinomial, proportional-odds and discriminant models."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import linalg
from scipy.special import softmax

from fcs.kit import (
    CATEGORICAL,
    CONSTANT_SHARE,
    LOGIT_PRIOR_SCALE,
    CategoricalDistribution,
    Method,
    Model,
    Multinomial,
    Ordinal,
    Recipients,
    Training,
    Uncertainty,
    hookimpl,
    likelihood_parameters,
    portable,
)
from fcs.methods.dense import (
    MOST_DEFAULT_PARAMETERS,
    unseen_effects,
    unstandardised,
)

_RIDGE = 1e-8
_SHARP = 0.7


@portable
@dataclass(frozen=True)
class Polyreg(Method):
    """The multinomial logit, with parameters drawn from their posterior (mice draws none).

    Cauchy(0, 2.5) priors on the standardised slopes keep the fit finite under separation, in place
    of mice's added rows. Levels that no training row has are never imputed.
    """

    kinds = CATEGORICAL
    abilities = frozenset(
        {"proper", "weights", "new rows", "predictive distribution", "batched fit", "partitions"}
    )
    family: ClassVar[type[Multinomial | Ordinal]] = Multinomial
    uncertainty: ClassVar[Uncertainty] = "posterior"

    def n_parameters(self, n_levels: int, n_coefficients: int) -> int:
        return (n_levels - 1) * n_coefficients

    def _in_class_order(self, counts: np.ndarray) -> np.ndarray:
        """The commonest level is the reference, against which the priors shrink the others."""
        return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]

    def _family(self, levels: np.ndarray, n_coefficients: int) -> Multinomial | Ordinal:
        classes = np.zeros(levels.max() + 1, dtype=np.intp)
        classes[levels] = np.arange(len(levels))
        return self.family(classes, len(levels), n_coefficients)

    def fit(self, training: Training) -> Model:
        counts = training.level_counts()
        levels = self._in_class_order(counts)
        if len(levels) == 1:
            return {"levels": levels}
        family = self._family(levels, training.n_coefficients)
        start = family.start(counts[levels])
        scales = np.where(family.is_slope, LOGIT_PRIOR_SCALE, np.inf)
        drawn = likelihood_parameters(training, family, start, scales, self.uncertainty)
        return {"levels": levels, "parameters": drawn}

    def predictive_distribution(
        self, model: Model, recipients: Recipients
    ) -> CategoricalDistribution:
        family = self._family(model["levels"], recipients.n_coefficients)
        return CategoricalDistribution(
            model["levels"], lambda block: family.chances(block, model["parameters"])
        )

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        return self.predictive_distribution(model, recipients).draw(recipients)


@portable
@dataclass(frozen=True)
class Logreg(Polyreg):
    """Logistic regression, with parameters drawn from their posterior."""

    kinds = ("binary",)
    abilities = Polyreg.abilities

    def n_parameters(self, n_levels: int, n_coefficients: int) -> int:
        return 0


@portable
@dataclass(frozen=True)
class LogregBoot(Logreg):
    """Logistic regression on a Bayesian bootstrap of the rows."""

    abilities = Logreg.abilities - {"batched fit", "partitions"}
    uncertainty = "bootstrap"


@portable
@dataclass(frozen=True)
class Polr(Polyreg):
    """Proportional odds over the declared order, with parameters drawn (mice draws none)."""

    family = Ordinal

    def n_parameters(self, n_levels: int, n_coefficients: int) -> int:
        return n_levels + n_coefficients - 2

    def _in_class_order(self, counts: np.ndarray) -> np.ndarray:
        return np.flatnonzero(counts)


@dataclass(frozen=True)
class Lda(Method):
    """Normal classes with one covariance matrix, fitted to a Bayesian bootstrap of the rows.

    mice draws no parameters, and fails on unused levels and on predictors that are constant within
    the classes. Where the rows are too few, the covariances are shrunk towards zero. Where the
    classes overlap much less than normal ones would, as when they are ranges of a predictor, the
    same linear log odds are fitted as in 'polyreg'.
    """

    kinds = CATEGORICAL
    abilities = frozenset({"proper", "weights", "new rows", "predictive distribution"})

    def fit(self, training: Training) -> Model:
        levels = np.flatnonzero(training.level_counts())
        q = training.n_coefficients
        coefficients = np.zeros((training.n_chains, len(levels), q))
        if len(levels) > 1:
            df = training.n_rows - len(levels)
            is_scarce = q > 1 and df < 2 * (q - 1)
            # Weights use up degrees of freedom, or the log odds would be too steep.
            left = df if is_scarce else df * max(df - q, 1) / training.n_rows
            resampled = training.bootstrapped()
            for chain, products in enumerate(resampled.joint_crossproducts()):
                if is_scarce:
                    training.log_scarcity(chain, "its predictors' covariances were shrunk")
                later = products[q:, :q]
                sums = np.vstack([products[0, :q] - later.sum(axis=0), later])[levels]
                coefficients[chain] = discriminants(
                    products[:q, :q], sums, left, (q - 1) * is_scarce, training.rngs[chain]
                )
            if not is_scarce and (len(levels) - 1) * q <= MOST_DEFAULT_PARAMETERS:
                _refit_by_logit(resampled, levels, coefficients)
        return {"levels": levels, "coefficients": coefficients}

    def predictive_distribution(
        self, model: Model, recipients: Recipients
    ) -> CategoricalDistribution:
        return CategoricalDistribution(
            model["levels"], lambda block: softmax(block.scores(model["coefficients"]), axis=1)
        )

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        return self.predictive_distribution(model, recipients).draw(recipients)


def _refit_by_logit(training: Training, levels: np.ndarray, coefficients: np.ndarray) -> None:
    """Refit by the logit the chains that misplace far fewer rows than normal classes would, or
    that need a prior for a predictor's level."""

    def errors(block: Any) -> tuple[np.ndarray, ...]:
        scores = block.scores(coefficients)
        scores -= scores.max(axis=1, keepdims=True)
        own = scores[:, np.searchsorted(levels, block.y), np.arange(len(block.y))]
        return (own < 0).sum(axis=1), (1 - 1 / np.exp(scores).sum(axis=1)).sum(axis=1)

    found, expected = training.total(errors)
    is_sharp = found < np.minimum(_SHARP * expected, expected - np.sqrt(expected))
    doubtful = np.flatnonzero(is_sharp | unseen_effects(training, 1.0).any(axis=(1, 2)))
    if not len(doubtful):
        return
    # A warm start would depend on whether other chains of the batch needed an earlier refit.
    training.memory = [{} for _ in training.memory]
    logit = Polyreg().fit(training)
    places: Any = np.searchsorted(levels, logit["levels"])
    for chain in doubtful:
        training.log(chain, "does not suit normal classes, so a logit was fitted")
        coefficients[chain, places[0]] = 0
        coefficients[chain, places[1:]] = logit["parameters"][chain].reshape(len(levels) - 1, -1)


def discriminants(
    products: np.ndarray, sums: np.ndarray, df: float, n_added: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each class's log chance, up to a constant, as (classes, columns) coefficients.

    `products` is XᵀWX, and `sums` holds each class's weighted sums of X. `n_added` imaginary rows
    of uncorrelated predictors join the `df` real ones. Constant predictors' effects are drawn.
    """
    total, counts = products[0, 0], sums[:, 0]
    centres = products[0, 1:] / total
    scatter = products[1:, 1:] - total * np.outer(centres, centres)
    varies = scatter.diagonal() > CONSTANT_SHARE * products.diagonal()[1:]
    scales = np.sqrt(np.where(varies, scatter.diagonal() / total, 1.0))
    means = (sums[:, 1:] / counts[:, None] - centres) / scales * varies
    within = scatter / np.outer(scales, scales) * np.outer(varies, varies)
    within += (n_added + _RIDGE * total) * np.eye(len(scales)) - (means.T * counts) @ means
    slopes = means
    if varies.any():
        slopes = linalg.lu_solve(linalg.lu_factor(within / (df + n_added)), means.T).T
    intercepts = np.log(counts / total) - (slopes * means).sum(axis=1) / 2
    slopes[:, ~varies] = rng.normal(0, LOGIT_PRIOR_SCALE / 2, slopes[:, ~varies].shape)
    rows = np.column_stack([intercepts, slopes])
    return np.array([unstandardised(row, centres, scales) for row in rows])


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {
        "logreg": Logreg(),
        "logreg.boot": LogregBoot(),
        "polyreg": Polyreg(),
        "polr": Polr(),
        "lda": Lda(),
    }
