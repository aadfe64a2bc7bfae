"""Tests of several coefficients at once: D1, D2, D3 and `anova`.

The tests come first, then the choice of the tested terms, then the likelihood ratios.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from scipy import special

from fcs.data.arguments import as_floats, check_choice, check_count
from fcs.errors import FcsValueError, listed, names_keywords, warn
from fcs.inference.pooling.combining import FitsOrPooled, as_mipo, combine
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import Estimates, last_labels, term_matcher
from fcs.inference.pooling.mipo import Mipo, unknown_term
from fcs.inference.pooling.mira import (
    Fits,
    ImputationsLike,
    Mira,
    as_imputations,
    as_mira,
    incomplete_data,
    map_imputations,
)
from fcs.inference.pooling.rules import barnard_rubin, centre, check_several
from fcs.models.analysis.base import Fit, warn_of_notes
from fcs.models.analysis.frame import ModelFrame

_FEW_DF = 20  # On fewer, a χ² test at 5% rejects a true null 7% of the time or more.

Terms: TypeAlias = Hashable | Iterable[Hashable]
"""A coefficient's label or a term of the formula, or several of those."""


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
def D1(
    fit1: FitsOrPooled,
    fit0: FitsOrPooled | None = None,
    dfcom: float | None = None,
    terms: Terms | None = None,
) -> Comparison:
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
    _, complete, estimates, covariances = _wald_inputs(fit1, fit0, terms, dfcom)
    m, k = estimates.shape
    qbar, deviations = centre(estimates)
    lengths = _squared_lengths(np.vstack([qbar, deviations]), covariances.mean(axis=0))
    riv = float((1 + 1 / m) * lengths[1:].sum() / (m - 1) / k)
    statistic = float(lengths[0] / (k * (1 + riv)))
    return Comparison("D1", m, statistic, k, _wald_df(k, m, riv, complete), riv, complete)


@names_keywords
def D2(
    fit1: FitsOrPooled,
    fit0: FitsOrPooled | None = None,
    use: str = "wald",
    terms: Terms | None = None,
    df: int | None = None,
    imp: ImputationsLike | None = None,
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
        k, statistics, _ = _likelihood_ratios(fit1, fit0, terms, imp, at_pooled=False)
    else:
        pooled, complete, estimates, covariances = _wald_inputs(fit1, fit0, terms)
        k = estimates.shape[1]
        statistics = np.concatenate(list(map(_squared_lengths, estimates[:, None], covariances)))
        if pooled.term_df and complete < np.inf:
            statistics = _as_chi_squared(statistics, k, complete)
    m = len(statistics)
    riv = float((1 + 1 / m) * np.sum(centre(np.sqrt(statistics))[1] ** 2) / (m - 1))
    statistic = (float(statistics.mean()) / k - riv * (m + 1) / (m - 1)) / (1 + riv)
    df2 = k ** (-3 / m) * _scalar_df(m, riv, np.inf)
    return Comparison("D2", m, statistic, int(k), df2, riv)


@names_keywords
def D3(
    fit1: Fits,
    fit0: Fits | None = None,
    dfcom: float | None = None,
    terms: Terms | None = None,
    imp: ImputationsLike | None = None,
) -> Comparison:
    """Compare nested models by the likelihood-ratio test of Meng and Rubin (1992).

    The models are given as for `D1`, but not pooled; without `fit0` they must be built in, to be
    refitted. Built-in fits hold no data, so pass the imputations as `imp` if the fits did not
    come straight from `with_`. As in mice, `dfcom` has no effect on this test.

    Every parameter is fixed at its pooled value, as in the paper and in mitml; mice estimates
    the intercept and the variances anew.
    """
    k, own, at_pooled = _likelihood_ratios(fit1, fit0, terms, imp, at_pooled=True)
    m = len(own)
    riv = float((m + 1) * (own.mean() - at_pooled.mean()) / (k * (m - 1)))
    if not riv > -1:
        raise FcsValueError("The fits differ too much between imputations for D3. Use D1.")
    if riv < -1e-3:
        warn(f"D3 finds a negative increase in variance ({riv:.2g}), so is unreliable. Use D1.")
    statistic = float(at_pooled.mean() / (k * (1 + riv)))
    return Comparison("D3", m, statistic, k, _wald_df(k, m, riv, np.inf), riv)


def anova(*fits: Fits, method: str = "D1", use: str = "wald", **options: object) -> pd.DataFrame:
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
    order = sorted(models, key=lambda place: -_parameter_count(models[place].estimates()[0]))
    rows = {
        f"{larger} ~~ {smaller}": tests[method](models[larger], models.get(smaller), **options)
        for larger, smaller in list(pairwise(order)) or [(1, 0)]
    }
    table = pd.concat([row.summary() for row in rows.values()])
    return table.set_axis(pd.Index(list(rows), name="test"))


def _wald_inputs(
    fit1: Any, fit0: Any, terms: Any, dfcom: float | None = None
) -> tuple[Mipo, float, np.ndarray, np.ndarray]:
    """Return the larger model, and the test's dfcom, (m, k) estimates and (m, k, k) covariances."""
    _check_one_null(fit0, terms)
    pooled = as_mipo(fit1, dfcom)
    if fit0 is None:
        positions = _named_terms(pooled, terms)
    else:
        smaller, pooled = sorted([as_mipo(fit0, dfcom), pooled], key=lambda one: len(one.terms))
        positions = _extra_terms(pooled, smaller)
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
    check_count("df", df)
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


def _check_one_null(fit0: object, terms: object) -> None:
    """Refuse two statements of the null hypothesis."""
    if fit0 is not None and terms is not None:
        raise FcsValueError("Give either the smaller model or terms, not both.")


def _check_comparable(one: Mipo, other: Mipo) -> None:
    """Refuse two models that were not fitted to the same imputations and rows."""
    if one.m != other.m:
        raise FcsValueError(
            f"The models were fitted to {one.m} and {other.m} imputations. Fit both to the same."
        )
    rows = [pooled.glanced.get("nobs", np.full(one.m, np.nan)) for pooled in (one, other)]
    if (differ := np.flatnonzero(np.abs(np.subtract(*map(np.asarray, rows))) > 0)).size:
        raise FcsValueError(
            f"The models use different numbers of rows in imputation {differ[0] + 1}. Fit both to "
            "the same rows; a column with gaps left in it drops rows."
        )


def _extra_terms(larger: Mipo, smaller: Mipo) -> np.ndarray:
    """Return the positions of the coefficients that `smaller` lacks."""
    _check_comparable(larger, smaller)
    known, spelt = set(larger.terms), term_matcher(larger.terms)
    kept = dict.fromkeys(map(spelt, smaller.terms))
    if foreign := [term for term in kept if term not in known]:
        raise FcsValueError(
            f"The models are not nested: the larger one lacks {listed(foreign)}. Write the smaller "
            "model with some of the larger one's terms."
        )
    return _positions(
        [term not in kept for term in larger.terms], "The two models have the same terms."
    )


def _named_terms(pooled: Mipo, terms: Any) -> np.ndarray:
    """Return the positions of the coefficients that `terms` names; None is all but the baseline.

    A name is a coefficient or a term of the formula, and covers every level of the outcome.
    """
    if terms is None:
        baseline = set(pooled.baseline)
        slopes = [term not in baseline for term in pooled.terms]
        return _positions(slopes, "The model has no coefficient but its intercept.")
    labels = list(zip(pooled.terms, last_labels(pooled.terms), strict=True))
    known: dict[Hashable, Any] = {label: [label] for pair in labels for label in pair}
    known.update(pooled.groups)
    wanted: set[Hashable] = set()
    spelt = term_matcher(known)
    single = not is_list_like(terms) or (isinstance(terms, tuple) and spelt(terms) in known)
    for name in [terms] if single else terms:
        if not isinstance(name, Hashable) or spelt(name) not in known:
            raise unknown_term(name, known)
        wanted.update(known[spelt(name)])
    return _positions(
        [not wanted.isdisjoint(pair) for pair in labels], "terms names no coefficient."
    )


def _positions(chosen: list[bool], reason: str) -> np.ndarray:
    if not any(chosen):
        raise FcsValueError(f"{reason} There is nothing to test.")
    return np.flatnonzero(chosen)


def _parameter_count(estimates: Estimates) -> int:
    """Count the coefficients and nuisance parameters; a matrix is a symmetric one."""
    shapes = [np.shape(value) for value in estimates.nuisance.values()]
    sizes = [s[0] * (s[0] + 1) // 2 if len(s) == 2 else int(np.prod(s)) for s in shapes]
    return int(estimates.coefficients.count()) + sum(sizes)


class _Likelihoods:
    """The m fits of one model, with their log-likelihoods.

    Built-in fits hold no data, so theirs are found from the imputations, less the design's
    columns in `dropped`.
    """

    def __init__(self, mira: Mira, imp: Any, dropped: Collection[Hashable] = ()) -> None:
        self.mira, self.dropped = mira, dropped
        self.imp = mira.imp if imp is None else as_imputations(imp)
        self.estimates = mira.estimates()
        self.pooled: Mipo = combine(self.estimates)
        self.size = _parameter_count(self.estimates[0])
        self.built_in = all(isinstance(fit, Fit) for fit in mira)
        if not all(map(self._has_likelihood, mira, self.estimates)):
            raise FcsValueError(
                "These fits have no likelihood to compare: quasi-likelihood, GEE, REML and fits "
                "with robust or clustered errors give none, nor does lifelines here. Use D1, or "
                "refit mixed models with reml=False."
            )

    def _has_likelihood(self, fit: Any, estimates: Estimates) -> bool:
        if self.built_in:
            return np.isfinite(fit.loglik) and not any(map(fit.extras.get, ("reml", "robust")))
        return estimates.loglik is not None

    def without(self, terms: Any) -> "_Likelihoods":
        """Refit with the coefficients that `terms` names fixed at 0."""
        if not self.built_in:
            raise FcsValueError(
                "Only fcs's own models can be refitted here. Give the smaller model as fit0."
            )
        positions = _named_terms(self.pooled, terms)
        labels = last_labels(self.pooled.terms)
        dropped = set(labels[positions])
        columns = self.mira[0].model.builder.design.names
        if labels.isin(dropped).sum() != len(positions) or not dropped <= set(columns):
            raise FcsValueError("A likelihood test drops whole columns of the design. Use D1.")
        # An aliased column would otherwise step in for the one that is dropped.
        dropped |= set(columns) - set(labels)

        def refit(k: int) -> Fit:
            fit = self.mira.getfit(k)
            return warn_of_notes(fit.model.fit_frame(self._frame(k, dropped)), known=fit.notes)

        return _Likelihoods(Mira(map_imputations(refit, self.mira.m)), self.imp, dropped)

    def _frame(self, k: int, dropped: Collection[Hashable]) -> ModelFrame:
        source, model = self.imp, self.mira.getfit(k).model
        if source is None or source.m != self.mira.m:
            raise FcsValueError(
                f"This test reads the {self.mira.m} imputations that were analysed. Pass them as "
                "imp=; a list of fits, or a Mira from a pickle, does not hold them."
            )
        columns = list(model.columns(incomplete_data(source).columns))
        frame = model.frame(source.complete(k, columns=columns))
        if not dropped:
            return frame
        kept = [j for j, name in enumerate(frame.names) if name not in dropped]
        names = tuple(frame.names[j] for j in kept)
        return replace(frame, x=np.asfortranarray(frame.x[:, kept]), names=names)

    def _loglik(self, k: int, coefficients: pd.Series, nuisance: Mapping[str, Any]) -> float:
        one = self.estimates[k - 1]
        values = coefficients.reindex(one.terms).fillna(0.0).to_numpy()
        if one.loglik is not None:
            return one.loglik(values, nuisance)
        return self.mira.getfit(k).model.frame_loglik(
            self._frame(k, self.dropped), values, nuisance
        )

    def _at_own(self) -> np.ndarray:
        fits = enumerate(self.estimates, 1)
        return np.array([self._loglik(k, one.coefficients, one.nuisance) for k, one in fits])

    def own(self) -> np.ndarray:
        """Return each fit's maximised log-likelihood."""
        return np.array([fit.loglik for fit in self.mira]) if self.built_in else self._at_own()

    def check_tables(self) -> None:
        """Make sure that built-in fits came from the imputations at hand."""
        if self.built_in and not np.allclose(self._at_own(), self.own(), rtol=1e-7, atol=1e-6):
            raise FcsValueError(
                "The fits were not made on these imputations as they stand. Add derived columns "
                "to the imputations, and pass the model itself to with_()."
            )

    def at_pooled(self) -> np.ndarray:
        """Return each table's log-likelihood at the means of all parameters."""
        qbar, each = self.pooled.qbar, [one.nuisance for one in self.estimates]
        nuisance = {name: np.mean([own[name] for own in each], axis=0) for name in each[0]}
        return np.array([self._loglik(k + 1, qbar, nuisance) for k in range(self.mira.m)])


def _warn_of_few_groups(larger: Mipo, smaller: Mipo) -> None:
    if not larger.term_df:
        return
    kept = set(map(term_matcher(larger.terms), smaller.terms))
    by_term = zip(larger.terms, larger.dfcom_by_term, strict=True)
    if few := [term for term, df in by_term if df < _FEW_DF and term not in kept]:
        warn(
            f"Few groups inform {listed(few)}, and a likelihood-ratio test needs many, so its "
            "p-value is too small. Use D1 on the REML fits."
        )


def _likelihood_ratios(
    fit1: Any, fit0: Any, terms: Any, imp: Any, at_pooled: bool
) -> tuple[int, np.ndarray, np.ndarray]:
    """Compare `fit1` with `fit0`, or with itself less `terms`.

    Returns the degrees of freedom, the (m,) statistics at each fit's own parameters, and, if
    `at_pooled`, those at the pooled parameters.
    """
    _check_one_null(fit0, terms)
    larger = _Likelihoods(as_mira(fit1), imp)
    if fit0 is None and larger.built_in:
        larger.check_tables()
    smaller = larger.without(terms) if fit0 is None else _Likelihoods(as_mira(fit0), imp)
    _check_comparable(larger.pooled, smaller.pooled)
    if larger.size < smaller.size:
        larger, smaller = smaller, larger
    maxima = larger.own()
    own = 2 * (maxima - smaller.own())
    if larger.size == smaller.size or (own < -1e-4 - 1e-7 * np.abs(maxima)).any():
        raise FcsValueError(
            "The models are not nested: one must have more parameters than the other, and fit at "
            "least as well. Check both formulas, and that both fits converged."
        )
    _warn_of_few_groups(larger.pooled, smaller.pooled)
    pooled = np.full_like(own, np.nan)
    if at_pooled:
        if fit0 is not None:
            larger.check_tables()
            smaller.check_tables()
        pooled = 2 * (larger.at_pooled() - smaller.at_pooled())
    return larger.size - smaller.size, np.maximum(own, 0), pooled
