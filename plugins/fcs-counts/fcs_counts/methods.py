"""The four methods: one fit and one draw, with or without dispersion and extra zeros."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from fcs.kit import (
    Block,
    FcsValueError,
    Method,
    Model,
    QuantileDistribution,
    Recipients,
    Training,
    likelihood_parameters,
)
from fcs_counts.likelihood import Counts

_PRIOR_SCALE, _INTERCEPT_SCALE = 2.5, 10.0
_LARGEST_COUNT = 1e9
_REACH = 20
_LOG_SIZES = (-10.0, 25.0)
_ALMOST_ONE = 1 - 1e-15


@dataclass(frozen=True)
class Poisson(Method):
    """Poisson regression with a log link, with parameters drawn from their posterior.

    The standardised slopes have Cauchy(0, 2.5) priors, which are tighter where the rows are few.
    """

    kinds = ("numeric",)
    abilities = frozenset(
        {
            "proper",
            "weights",
            "new rows",
            "point prediction",
            "predictive distribution",
            "partitions",
        }
    )
    trial: ClassVar[dict[str, Any]] = {"target": "count"}
    dispersed: ClassVar[bool] = False
    inflated: ClassVar[bool] = False

    def fit(self, training: Training) -> Model:
        (total, greatest), n = _sum_and_greatest(training), training.n_rows
        family = Counts(training.n_coefficients, self.dispersed, self.inflated)
        start, scales = np.zeros(family.free.shape), np.full(family.free.shape, _PRIOR_SCALE)
        start[0, 0], scales[0, 0] = np.log((total + 0.5) / n), _INTERCEPT_SCALE
        n_slopes = training.n_coefficients - 1
        if n < 2 * n_slopes + 2 and n_slopes:
            scales[:, 1:] = 0.5 / np.sqrt(n_slopes)
            training.log_scarcity(None, "its coefficients were shrunk")
        drawn = likelihood_parameters(training, family, start[family.free], scales[family.free])
        return {"coefficients": family.coefficients(drawn), "most": _REACH * (greatest + 1)}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        from fcs_counts.kernels import draw_counts

        means, sizes, zeros = self._parameters(model, recipients)
        chains = zip(means, sizes[:, 0], zeros, recipients.rngs, strict=True)
        return np.array([draw_counts(*own) for own in chains])

    def predictive_distribution(self, model: Model, recipients: Recipients) -> QuantileDistribution:
        return QuantileDistribution(quantile, self._parameters(model, recipients))

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        means, _, zeros = self._parameters(model, recipients)
        return means * (1 - zeros)

    def value_limits(self, recipients: Recipients) -> np.ndarray:
        return np.maximum(recipients.limits, 0)

    def _parameters(self, model: Model, recipients: Recipients) -> tuple[np.ndarray, ...]:
        """Return the means, the (chains, 1) sizes, and the chances of an extra zero."""
        sets, most = model["coefficients"], np.log(model["most"])
        log_means = recipients.scores(sets[:, 0])
        for chain in np.flatnonzero((log_means > most).any(axis=1)):
            why = f"has expected counts over {_REACH} times the largest observed, which were capped"
            recipients.log(chain, why, warn=True)
        means = np.exp(np.minimum(log_means, most))
        sizes, zeros = np.full((len(sets), 1), np.inf), np.zeros(means.shape)
        if self.dispersed:
            sizes = np.exp(sets[:, 1, 0].clip(*_LOG_SIZES))[:, None]
        if self.inflated:
            zeros = expit(recipients.scores(sets[:, -1]))
        return means, sizes, zeros


def quantile(
    probabilities: np.ndarray, means: np.ndarray, sizes: np.ndarray, zero_chances: np.ndarray
) -> np.ndarray:
    """The least counts that have at least `probabilities` at or below them. Arrays broadcast."""
    from fcs_counts.kernels import small_quantiles

    left = np.maximum(probabilities - zero_chances, 0) / np.maximum(1 - zero_chances, 1e-300)
    left, means, sizes = np.broadcast_arrays(np.minimum(left, _ALMOST_ONE), means, sizes)
    counts = small_quantiles(left.flatten(), means.flatten(), sizes.flatten()).reshape(left.shape)
    if (is_large := np.isnan(counts)).any():
        from scipy import stats

        plain, mixed = is_large & np.isinf(sizes), is_large & np.isfinite(sizes)
        counts[plain] = stats.poisson.ppf(left[plain], means[plain])
        shares = sizes[mixed] / (sizes[mixed] + means[mixed])
        counts[mixed] = stats.nbinom.ppf(left[mixed], sizes[mixed], shares)
    return counts


def _sum_and_greatest(training: Training) -> tuple[float, float]:
    """Those of the counts. Taken block by block, they need no more than a partition at a time."""
    sums, greatest, illegal = zip(*training.each(_summary), strict=True)
    illegal = np.concatenate(illegal)
    if len(illegal) or training.column.origin:
        value = training.column.decode(illegal if len(illegal) else np.array(greatest))[0]
        raise FcsValueError(
            f"Counts are whole numbers from 0 to {_LARGEST_COUNT:,.0f}, but the column holds "
            f"{value}. Use 'pmm'."
        )
    return sum(sums), max(greatest)


def _summary(block: Block) -> tuple[float, float, np.ndarray]:
    y = block.values
    return y.sum(), y.max(), y[(y < 0) | (y > _LARGEST_COUNT) | (y != np.rint(y))][:1]


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Negative binomial regression, for counts whose variance is mean + mean²/size."""

    dispersed = True


@dataclass(frozen=True)
class Zip(Poisson):
    """Poisson counts mixed with extra zeros, whose chance is logistic in the same predictors."""

    inflated = True


@dataclass(frozen=True)
class Zinb(Poisson):
    """Negative binomial counts mixed with extra zeros."""

    dispersed = inflated = True
