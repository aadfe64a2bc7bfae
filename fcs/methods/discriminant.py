"""Imputation of categories by linear discriminant analysis."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.special import softmax

from fcs.kit import CATEGORICAL, Method, Model, Recipients, Training, hookimpl
from fcs.methods.dense import LOGIT_PRIOR_SCALE, unstandardised

_RIDGE = 1e-8
_CONSTANT = 1e-12


@dataclass(frozen=True)
class Lda(Method):
    """Normal classes with one covariance matrix, fitted to a Bayesian bootstrap of the rows.

    mice draws no parameters, and fails on unused levels and on predictors that are constant within
    the classes. Where the rows are too few, the covariances are shrunk towards zero.
    """

    kinds = CATEGORICAL
    abilities = frozenset({"proper", "weights", "new rows"})

    def fit(self, training: Training) -> Model:
        levels = np.flatnonzero(training.level_counts())
        q = training.n_coefficients
        coefficients = np.zeros((training.n_chains, len(levels), q))
        if len(levels) > 1:
            df = training.n_rows - len(levels)
            is_scarce = q > 1 and df < 2 * (q - 1)
            for chain, products in enumerate(training.bootstrapped().joint_crossproducts()):
                if is_scarce:
                    message = (
                        f"has only {training.n_rows} observed values for {q - 1} predictors, so "
                        "their covariances were shrunk. Choose fewer predictors"
                    )
                    training.log(chain, message, warn=True)
                later = products[q:, :q]
                sums = np.vstack([products[0, :q] - later.sum(axis=0), later])[levels]
                coefficients[chain] = discriminants(
                    products[:q, :q], sums, df, (q - 1) * is_scarce, training.rngs[chain]
                )
        return {"levels": levels, "coefficients": coefficients}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        coefficients = model["coefficients"]
        drawn = recipients.draw_categories(lambda b: softmax(b.scores(coefficients), axis=1))
        return model["levels"][drawn]


def discriminants(
    products: np.ndarray, sums: np.ndarray, df: int, n_added: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each class's log chance, up to a constant, as (classes, columns) coefficients.

    `products` is XᵀWX, and `sums` holds each class's weighted sums of X. `n_added` imaginary rows
    of uncorrelated predictors join the `df` real ones. Constant predictors' effects are drawn.
    """
    total, counts = products[0, 0], sums[:, 0]
    centres = products[0, 1:] / total
    scatter = products[1:, 1:] - total * np.outer(centres, centres)
    varies = scatter.diagonal() > _CONSTANT * products.diagonal()[1:]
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
    return {"lda": Lda()}
