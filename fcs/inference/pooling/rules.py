"""Rubin's rules on arrays: the one place where estimates and their variances are combined."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from fcs.data.arguments import check_choice, check_level
from fcs.errors import FcsTypeError, FcsValueError

TotalVariance = Callable[[np.ndarray, np.ndarray, int], np.ndarray]

# The t distribution is not defined at 0 degrees of freedom, which Ū = 0 < B gives.
_LEAST_DF = 0.001


def check_several(m: int) -> None:
    """Refuse to pool fewer than two imputations."""
    if m < 2:
        raise FcsValueError(
            f"Pooling needs at least 2 imputations to measure the variance between them, not {m}. "
            "Impute with a larger m, such as m=20."
        )


def check_poolable(terms: Any, qhat: np.ndarray, u: np.ndarray) -> None:
    """Refuse (m, k) estimates or variances that are not finite, and negative variances."""
    unusable = ~(np.isfinite(qhat) & np.isfinite(u) & (u >= 0))
    if unusable.any():
        k, j = np.argwhere(unusable)[0]
        raise FcsValueError(
            f"In imputation {k + 1}, {terms[j]!r} has estimate {qhat[k, j]:g} and "
            f"variance {u[k, j]:g}, which cannot be pooled. The fit may have failed to "
            "converge: inspect it, and simplify the model or rescale its columns."
        )


def known_dfcom(known: Any) -> np.ndarray:
    """Return a model's complete-data degrees of freedom: at least 1, and infinite if unknown."""
    values = np.asarray(known, float)
    return np.where(np.isnan(values), np.inf, np.maximum(values, 1.0))


def chosen_dfcom(given: Any, known: float | None) -> float:
    """Return the user's complete-data degrees of freedom, else the model's, else infinity."""
    if given is None:
        return float(known_dfcom(known))
    if not isinstance(given, Real) or not float(given) >= 1:
        raise FcsValueError(f"dfcom must be a number of at least 1, or infinity, not {given!r}.")
    return float(given)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, taking 0/0 as 0 and anything else over 0 as infinite."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, np.divide(top, bottom))


def barnard_rubin(m: int, lambda_: np.ndarray, dfcom: np.ndarray | float) -> np.ndarray:
    """Return the degrees of freedom of Barnard and Rubin (1999), with their limits."""
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = np.maximum(1 - lambda_, 0) * dfcom * (dfcom + 1) / (dfcom + 3)
        return 1 / (lambda_**2 / (m - 1) + np.where(np.isinf(dfcom), 0.0, 1 / observed))


def centre(estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over the first axis and the deviations, exactly 0 if all agree."""
    shifted = estimates - estimates[0]
    shift = shifted.mean(axis=0)
    return estimates[0] + shift, shifted - shift


@dataclass(frozen=True)
class PooledFigures:
    """The pooled figures of k quantities, each (k,), under the names of mice."""

    m: int
    qbar: np.ndarray
    ubar: np.ndarray
    b: np.ndarray
    t: np.ndarray
    df: np.ndarray
    riv: np.ndarray
    lambda_: np.ndarray
    fmi: np.ndarray

    @property
    def std_error(self) -> np.ndarray:
        return np.sqrt(self.t)

    @property
    def statistic(self) -> np.ndarray:
        return ratio(self.qbar, self.std_error)

    @property
    def p_value(self) -> np.ndarray:
        return 2 * special.stdtr(np.maximum(self.df, _LEAST_DF), -np.abs(self.statistic))

    def quantile(self, conf_level: float) -> np.ndarray:
        """Return the t quantile of a two-sided interval."""
        check_level("The confidence level", conf_level)
        return special.stdtrit(np.maximum(self.df, _LEAST_DF), (1 + conf_level) / 2)

    def limits(self, conf_level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper confidence limits."""
        margin = self.quantile(conf_level) * self.std_error
        return self.qbar - margin, self.qbar + margin


@dataclass(frozen=True)
class PoolingRule:
    """How within and between variance add up: for missing data, or for synthetic data.

    "rubin1987" has T = Ū + (1 + 1/m)B. "reiter2003" has T = Ū + B/m, on (m − 1)(1 + mŪ/B)²
    degrees of freedom. `custom_t` replaces T by its value at (Ū, B, m).
    """

    name: str = "rubin1987"
    custom_t: TotalVariance | None = None

    def __post_init__(self) -> None:
        check_choice("rule", self.name, ("rubin1987", "reiter2003"))
        if self.custom_t is not None and not callable(self.custom_t):
            raise FcsTypeError("custom_t must be a function, such as lambda ubar, b, m: b + b / m.")

    @property
    def synthetic(self) -> bool:
        return self.name == "reiter2003"

    def total(self, ubar: np.ndarray, b: np.ndarray, m: int) -> np.ndarray:
        """Return T, for variances or for covariance matrices."""
        if self.custom_t is not None:
            return np.broadcast_to(self.custom_t(ubar, b, m), b.shape).astype(float)
        return ubar + (b / m if self.synthetic else (1 + 1 / m) * b)

    def combine(
        self, estimates: np.ndarray, variances: np.ndarray, dfcom: np.ndarray | float = np.inf
    ) -> PooledFigures:
        """Pool (m, k) `estimates` and `variances` (Rubin 1987, section 3.1).

        Where mice gives NaN the limits are used: T = 0 counts as nothing missing, and
        Ū = 0 < B as everything missing.
        """
        m = len(estimates)
        check_several(m)
        qbar, deviations = centre(estimates)
        ubar, b = variances.mean(axis=0), (deviations**2).sum(axis=0) / (m - 1)
        t = self.total(ubar, b, m)
        if np.any(t < 0):
            raise FcsValueError("custom_t gave a negative variance.")
        added = (1 + 1 / m) * b
        riv = ratio(added, ubar)
        if self.synthetic:
            df = barnard_rubin(m, ratio(b / m, ubar + b / m), np.inf)
            undefined = np.full_like(b, np.nan)
            return PooledFigures(m, qbar, ubar, b, t, df, riv, undefined, undefined)
        lambda_ = ratio(added, t)
        df = barnard_rubin(m, lambda_, dfcom)
        fmi = ratio(added, ubar + added) + 2 / (df + 3) / (1 + riv)
        return PooledFigures(m, qbar, ubar, b, t, df, riv, lambda_, fmi)


RUBIN = PoolingRule()
