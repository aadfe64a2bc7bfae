"""Tests of several coefficients at once: D1, D2, D3 and `anova`."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fcs.data.checks import as_floats, check_choice
from fcs.errors import FcsValueError, listed, warn
from fcs.inference.pooling.checks import check_several
from fcs.inference.pooling.combining import as_mipo
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.hypotheses import check_one_null, extra_terms, named_terms
from fcs.inference.pooling.likelihood import likelihood_ratios, parameter_count
from fcs.inference.pooling.mipo import Mipo
from fcs.inference.pooling.mira import as_mira
from fcs.inference.pooling.rules import barnard_rubin, centred
from fcs.signatures import names_keywords


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """An F test over `m` imputations; `riv` is the mean relative increase in variance."""

    method: str
    m: int
    statistic: float
    df1: int
    df2: float
    riv: float
    dfcom: float = np.inf

    @property
    def p_value(self) -> float:
        """The upper tail of F(df1, df2)."""
        statistic = max(self.statistic, 0.0)
        if self.df2 > 1e12:
            return float(special.chdtrc(self.df1, self.df1 * statistic))
        return float(special.fdtrc(self.df1, self.df2, statistic))

    def summary(self) -> pd.DataFrame:
        """Return one row: statistic, df1, df2, dfcom, p.value and riv."""
        names = ("statistic", "df1", "df2", "dfcom", "p_value", "riv")
        row = {name.replace("_", "."): getattr(self, name) for name in names}
        return pd.DataFrame(row, [self.method])

    def _display(self) -> tuple[str, pd.DataFrame]:
        return f"Test over {self.m} imputations", self.summary()


@names_keywords
def D1(fit1: Any, fit0: Any = None, dfcom: float | None = None, terms: Any = None) -> Comparison:
    """Test that coefficients are all 0, by the Wald test of Li, Raghunathan and Rubin (1991).

    Parameters
    ----------
    fit1, fit0
        Nested models, in either order: results of `with_`, lists of fits, or pooled ones.
    dfcom
        The complete-data degrees of freedom; by default those of the larger model, or for
        mixed and clustered fits those of the tested terms.
    terms
        In place of `fit0`, the coefficients or the formula's terms to test. With neither, all
        but the intercept are tested.

    The denominator degrees of freedom are Reiter's (2007), as in mice. Where his formula fails,
    for k(m − 1) ≤ 4 or very few rows, they are (k + 1)/2 times Barnard and Rubin's (Marchenko and
    Reiter 2009), so that a test of one coefficient is the t test of `Mipo.summary`.
    """
    _, complete, estimates, covariances = _tested(fit1, fit0, terms, dfcom)
    m, k = estimates.shape
    qbar, deviations = centred(estimates)
    lengths = _squared_lengths(np.vstack([qbar, deviations]), covariances.mean(axis=0))
    riv = float((1 + 1 / m) * lengths[1:].sum() / (m - 1) / k)
    statistic = float(lengths[0] / (k * (1 + riv)))
    return Comparison("D1", m, statistic, k, _wald_df(k, m, riv, complete), riv, complete)


@names_keywords
def D2(
    fit1: Any,
    fit0: Any = None,
    use: str = "wald",
    terms: Any = None,
    df: int | None = None,
    imp: Any = None,
) -> Comparison:
    """Combine a χ² statistic from each imputation (Li, Meng, Raghunathan and Rubin 1991).

    The models are given as for `D1`, and `use` is "wald" or "likelihood"; for `imp` see `D3`.
    Or `fit1` holds the m statistics of any χ² test, and `df` their degrees of freedom.
    Wald statistics of mixed and clustered fits are first turned from F into χ² with the same p.
    The statistic can be negative, as in mice; the p value is then 1.
    """
    check_choice("use", use, ("wald", "likelihood"))
    if df is not None:
        if fit0 is not None or terms is not None:
            raise FcsValueError("df goes with plain statistics, not with fit0 or terms.")
        k, statistics = df, _given_statistics(fit1, df)
    elif use == "likelihood":
        k, statistics, _ = likelihood_ratios(fit1, fit0, terms, imp, at_pooled=False)
    else:
        pooled, complete, estimates, covariances = _tested(fit1, fit0, terms)
        k = estimates.shape[1]
        statistics = np.concatenate(list(map(_squared_lengths, estimates[:, None], covariances)))
        if pooled.term_df and complete < np.inf:
            statistics = _as_chi_squared(statistics, k, complete)
    m = len(statistics)
    riv = float((1 + 1 / m) * np.sum(centred(np.sqrt(statistics))[1] ** 2) / (m - 1))
    statistic = (float(statistics.mean()) / k - riv * (m + 1) / (m - 1)) / (1 + riv)
    df2 = k ** (-3 / m) * _scalar_df(m, riv, np.inf)
    return Comparison("D2", m, statistic, int(k), df2, riv)


@names_keywords
def D3(
    fit1: Any, fit0: Any = None, dfcom: float | None = None, terms: Any = None, imp: Any = None
) -> Comparison:
    """Compare nested models by the likelihood-ratio test of Meng and Rubin (1992).

    The models are given as for `D1`, but not pooled; without `fit0` they must be built in, to be
    refitted. Built-in fits hold no data, so pass the imputations as `imp` if the fits did not
    come straight from `with_`. As in mice, `dfcom` has no effect on this test.

    Every parameter is fixed at its pooled value, as in the paper and in mitml; mice estimates
    the intercept and the variances anew.
    """
    k, own, at_pooled = likelihood_ratios(fit1, fit0, terms, imp, at_pooled=True)
    m = len(own)
    riv = float((m + 1) * (own.mean() - at_pooled.mean()) / (k * (m - 1)))
    if not riv > -1:
        raise FcsValueError("The fits differ too much between imputations for D3. Use D1.")
    if riv < -1e-3:
        warn(f"D3 finds a negative increase in variance ({riv:.2g}), so is unreliable. Use D1.")
    statistic = float(at_pooled.mean() / (k * (1 + riv)))
    return Comparison("D3", m, statistic, k, _wald_df(k, m, riv, np.inf), riv)


def anova(*fits: Any, method: str = "D1", use: str = "wald", **options: Any) -> pd.DataFrame:
    """Order nested models from largest to smallest, and test each against the next.

    `method` is "D1", "D2" or "D3", and `options` go to that test; `use` is for D2. The rows are
    labelled by the models' places in the call, from 1: ``"2 ~~ 1"``. One model is tested against
    the empty one, 0.
    """
    tests: dict[str, Any] = {"D1": D1, "D2": partial(D2, use=use), "D3": D3}
    check_choice("method", method, tests)
    if not fits:
        raise FcsValueError("anova() needs at least one result of with_().")
    models = dict(enumerate(map(as_mira, fits), 1))
    check_several(min(map(len, models.values())))
    order = sorted(models, key=lambda place: -parameter_count(models[place].estimates()[0]))
    rows = {
        f"{larger} ~~ {smaller}": tests[method](models[larger], models.get(smaller), **options)
        for larger, smaller in list(pairwise(order)) or [(1, 0)]
    }
    table = pd.concat([row.summary() for row in rows.values()])
    return table.set_axis(pd.Index(list(rows), name="test"))


def _tested(
    fit1: Any, fit0: Any, terms: Any, dfcom: float | None = None
) -> tuple[Mipo, float, np.ndarray, np.ndarray]:
    """Return the larger model, and the test's dfcom, (m, k) estimates and (m, k, k) covariances."""
    check_one_null(fit0, terms)
    pooled = as_mipo(fit1, dfcom)
    if fit0 is None:
        positions = named_terms(pooled, terms)
    else:
        smaller, pooled = sorted([as_mipo(fit0, dfcom), pooled], key=lambda one: len(one.terms))
        positions = extra_terms(pooled, smaller)
    if pooled.rule.synthetic or pooled.rule.custom_t:
        raise FcsValueError("These tests hold under Rubin's rules only. Pool with the defaults.")
    covariances = pooled.covariances_of(positions)
    if not _positive_definite(covariances):
        raise FcsValueError(
            f"The covariance matrix of {listed(pooled.terms[positions])} is singular, so they "
            "cannot be tested together. Test fewer, or drop those that repeat others."
        )
    complete, inflation = pooled.joint_df(positions)
    return pooled, complete, pooled.qhat[:, positions], covariances * inflation


def _as_chi_squared(statistics: np.ndarray, k: int, df: float) -> np.ndarray:
    """Return the χ² values with the tail probabilities of k times F(k, df)."""
    return special.chdtri(k, np.maximum(special.fdtrc(k, df, statistics / k), 1e-300))


def _positive_definite(covariances: np.ndarray) -> bool:
    errors = np.sqrt(np.einsum("kjj->kj", covariances))
    if not (errors > 0).all() or not np.isfinite(covariances).all():
        return False
    correlations = covariances / errors[:, :, None] / errors[:, None, :]
    return bool(np.linalg.eigvalsh(correlations).min() > 1e-13)


def _squared_lengths(vectors: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return v′C⁻¹v for each row v, solving with correlations so that units do not matter."""
    errors = np.sqrt(np.diag(covariance))
    scaled = (vectors / errors).T
    return np.sum(scaled * np.linalg.solve(covariance / np.outer(errors, errors), scaled), axis=0)


def _given_statistics(given: Any, df: int) -> np.ndarray:
    statistics = as_floats("With df, fit1", list(as_mira(given)))
    if not isinstance(df, Integral) or df < 1:
        raise FcsValueError(f"df must be a positive whole number, not {df!r}.")
    if statistics.ndim != 1 or not (np.isfinite(statistics) & (statistics >= 0)).all():
        raise FcsValueError(
            "Give one chi-squared statistic for each imputation, finite and not negative."
        )
    check_several(len(statistics))
    return statistics


def _scalar_df(m: int, riv: float, dfcom: float) -> float:
    return float(barnard_rubin(m, np.asarray(riv / (1 + riv)), dfcom))


def _wald_df(k: int, m: int, riv: float, dfcom: float) -> float:
    t = k * (m - 1)
    complete = _scalar_df(m, 0.0, dfcom)
    few = min((k + 1) / 2 * _scalar_df(m, riv, dfcom), complete)
    if t <= 4:
        return few
    a = riv * t / (t - 2)
    if np.isinf(dfcom):
        return 4 + (t - 4) * (1 + 1 / a) ** 2 if abs(a) > 1e-100 else np.inf
    g, h = complete - 2 * (1 + a), complete - 4 * (1 + a)
    if h <= 0:  # Reiter's formula has fallen to 4 on the way here.
        return min(few, 4.0)
    series = g / ((1 + a) ** 2 * h) + 8 * g / ((1 + a) * h**2) + 4 / ((1 + a) * h)
    series += 4 / (g * h) + 16 * g / h**3 + 8 / h**2
    return 4 + 1 / (1 / h + a**2 / (t - 4) * series)
