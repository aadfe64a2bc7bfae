"""`Mipo`: pooled estimates, and what can be derived from them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fcs.data.arguments import as_floats, check_choice
from fcs.errors import FcsValueError, listed, names_keywords, suggestion
from fcs.inference.pooling.display import Displayed, WideTable
from fcs.inference.pooling.estimates import ByTerm, labelled_values, term_index, term_matcher
from fcs.inference.pooling.rules import (
    RUBIN,
    PooledFigures,
    PoolingRule,
    centre,
    check_poolable,
    check_several,
    known_dfcom,
)
from fcs.models.analysis.degrees_of_freedom import JointDf, TermDf, harmonic_mean

ContrastWeights: TypeAlias = ByTerm | Mapping[Any, ByTerm] | pd.DataFrame
"""The weights of one contrast by term, or those of several by name."""

_POOLED = ["m", "estimate", "ubar", "b", "t", "dfcom", "df", "riv", "lambda", "fmi"]
_TESTS = ["estimate", "std.error", "statistic", "df", "p.value"]
_LIMITS = ["conf.low", "conf.high"]
_VARIANCES = ["riv", "lambda", "fmi", "ubar", "b", "t", "dfcom"]


@dataclass(frozen=True, eq=False, repr=False)
class Mipo(Displayed):
    """Estimates of k terms, pooled over m imputations: what `pool` returns.

    Attributes
    ----------
    terms
        The k labels.
    qhat, u
        The (m, k) estimates and their (m, k) variances.
    covariances
        The (m, k, k) covariance matrices, or None if the fits gave standard errors only.
    dfcom
        The complete-data degrees of freedom; the least, if they differ by term.
    rule
        How the variances are added.
    baseline, groups
        As in `Estimates`.
    glanced
        The figures of each fit, as from `Mira.glance`.
    term_df
        Each fit's degrees of freedom by term, if it has such.
    """

    terms: pd.Index
    qhat: np.ndarray
    u: np.ndarray
    covariances: np.ndarray | None
    dfcom: float
    rule: PoolingRule = RUBIN
    baseline: Sequence[Hashable] = ()
    groups: Mapping[Hashable, Sequence[Hashable]] = field(default_factory=dict)
    glanced: pd.DataFrame = field(default_factory=pd.DataFrame)
    term_df: Sequence[TermDf] = ()

    def __post_init__(self) -> None:
        check_several(self.m)
        check_poolable(self.terms, self.qhat, self.u)
        if self.term_df:
            object.__setattr__(self, "dfcom", float(self.dfcom_by_term.min(initial=np.inf)))

    @property
    def m(self) -> int:
        """The number of imputations."""
        return len(self.qhat)

    @cached_property
    def dfcom_by_term(self) -> np.ndarray:
        """The (k,) complete-data degrees of freedom, averaged over the fits if they are by term."""
        if not self.term_df:
            return np.full(len(self.terms), self.dfcom)
        return harmonic_mean([known_dfcom(one.values()) for one in self.term_df])

    def joint_df(self, positions: np.ndarray) -> JointDf:
        """Return the complete-data degrees of freedom of a test of the terms at `positions`."""
        if not self.term_df:
            return JointDf(self.dfcom)
        df, inflation = zip(*(one.take(positions).joint() for one in self.term_df), strict=True)
        return JointDf(float(harmonic_mean(df)), float(np.mean(inflation)))

    @cached_property
    def combined(self) -> PooledFigures:
        """The pooled figures as arrays."""
        return self.rule.combine(self.qhat, self.u, self.dfcom_by_term)

    @property
    def pooled(self) -> pd.DataFrame:
        """By term: m, estimate, ubar, b, t, dfcom, df, riv, lambda and fmi."""
        return self._table(self._figures(self.combined), _POOLED)

    @property
    def qbar(self) -> pd.Series:
        """The pooled estimates, R's ``getqbar``."""
        return pd.Series(self.combined.qbar, self.terms, name="estimate", copy=True)

    @property
    def within(self) -> pd.DataFrame:
        """Ū, the mean of the covariance matrices."""
        mean = self.covariances_of(np.arange(len(self.terms))).mean(axis=0)
        return pd.DataFrame(mean, self.terms, self.terms)

    @property
    def between(self) -> pd.DataFrame:
        """B, the covariance matrix of the estimates across imputations."""
        deviations = centre(self.qhat)[1]
        return pd.DataFrame(deviations.T @ deviations / (self.m - 1), self.terms, self.terms)

    @property
    def covariance(self) -> pd.DataFrame:
        """T, the total covariance matrix of the pooled estimates."""
        total = self.rule.total(self.within.to_numpy(), self.between.to_numpy(), self.m)
        return pd.DataFrame(total, self.terms, self.terms)

    def covariances_of(self, positions: np.ndarray) -> np.ndarray:
        """Return each imputation's covariance matrix of the terms at `positions`."""
        if self.covariances is not None:
            return self.covariances[:, positions[:, None], positions]
        if len(positions) > 1:
            raise FcsValueError(
                f"This needs the covariances of {listed(self.terms[positions])}, but the fits "
                "gave standard errors only, as a table does, or lifelines with robust errors. "
                "Use a fit with a covariance matrix, such as that of fcs.coxph()."
            )
        return self.u[:, positions, None]

    @names_keywords
    def summary(
        self,
        type: str = "tests",
        conf_int: bool = False,
        conf_level: float = 0.95,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """Return estimate, std.error, statistic, df and p.value by term.

        `conf_int` adds conf.low and conf.high, and `type` "all" adds the columns of `pooled`.
        `exponentiate` changes the estimate and the limits only.
        """
        check_choice("type", type, ("tests", "all"))
        columns = _TESTS + _LIMITS * bool(conf_int)
        figures = self._figures(self.combined, conf_level, exponentiate)
        columns = ["m", *columns, *_VARIANCES] if type == "all" else columns
        return WideTable(self._table(figures, columns))

    @names_keywords
    def tidy(
        self, conf_int: bool = False, conf_level: float = 0.95, exponentiate: bool = False
    ) -> pd.DataFrame:
        """Return ``summary("all")`` with the terms as a column."""
        return self.summary("all", conf_int, conf_level, exponentiate).reset_index()

    def glance(self) -> pd.DataFrame:
        """Return one row: ``nimp``, ``nobs`` and, for a linear model, the pooled R²."""
        from fcs.inference.pooling.quantities import pool_r_squared

        row = {"nimp": self.m, "nobs": np.mean(self.glanced.get("nobs", np.nan))}
        for name, adjusted in (("r.squared", False), ("adj.r.squared", True)):
            if name in self.glanced:
                row[name] = pool_r_squared(self, adjusted).to_numpy()[0, 0]
        return pd.DataFrame([row])

    @names_keywords
    def mc_errors(self, conf_level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """Return the Monte Carlo standard error of each pooled figure, by term.

        That is how much the figure would vary between runs with other seeds. It is estimated by
        leaving out one imputation at a time (Royston, Carlin and White 2009), which gives
        √(B/m) for the estimate. A figure that is infinite without some imputation gets infinity.
        """
        if self.m < 3:
            raise FcsValueError("Monte Carlo errors need at least 3 imputations. Use a larger m.")
        columns = _TESTS + _LIMITS + _VARIANCES[:-1]
        left_out = np.empty((self.m, len(self.terms), len(columns)))
        for k in range(self.m):
            rest = np.arange(self.m) != k
            combined = self.rule.combine(self.qhat[rest], self.u[rest], self.dfcom_by_term)
            figures = self._figures(combined, conf_level, exponentiate)
            left_out[k] = np.column_stack([figures[name] for name in columns])
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.sqrt((self.m - 1) * left_out.var(axis=0))
        errors[np.isinf(left_out).any(axis=0)] = np.inf
        errors[(left_out == left_out[0]).all(axis=0)] = 0
        return pd.DataFrame(errors, self.terms, columns)

    def contrast(self, weights: ContrastWeights) -> "Mipo":
        """Pool linear combinations of the coefficients.

        `weights` is a dict or Series by term, absent terms counting 0. For several contrasts it
        is a dict of those by name, or a DataFrame with a row for each. An array has a column for
        every term.
        """
        names, matrix = _contrast_weights(weights, self.terms)
        gradients = np.broadcast_to(matrix, (self.m, *matrix.shape))
        return self._derive(names, self.qhat @ matrix.T, gradients)

    def transform(self, function: Callable[[pd.Series], ByTerm]) -> "Mipo":
        """Pool a smooth function of the coefficients, by the delta method in each imputation.

        `function` gets a Series by term, and returns a number, or several in a dict or Series.
        Rubin's rules suit quantities that are near normal: pool the log of a positive ratio, and
        exponentiate in `summary`.
        """
        return self._derive(*_values_and_gradients(function, self.terms, self.qhat, self.u))

    def _derive(self, names: pd.Index, values: np.ndarray, gradients: np.ndarray) -> "Mipo":
        used = np.flatnonzero(gradients.any(axis=(0, 1)))
        slopes = gradients[:, :, used]
        if not len(used):
            raise FcsValueError("The result depends on no coefficient, so there is none to pool.")
        covariances = slopes @ self.covariances_of(used) @ slopes.transpose(0, 2, 1)
        u = np.maximum(np.einsum("kjj->kj", covariances), 0)
        term_df = [one.combine(own) for one, own in zip(self.term_df, gradients, strict=False)]
        return Mipo(
            names, values, u, covariances, self.dfcom, self.rule, (), {}, self.glanced, term_df
        )

    def _figures(
        self, pooled: PooledFigures, conf_level: float = 0.95, exponentiate: bool = False
    ) -> dict[str, Any]:
        shown = np.array([pooled.qbar, *pooled.limits(conf_level)])
        with np.errstate(over="ignore"):
            estimate, low, high = np.exp(shown) if exponentiate else shown
        return {
            **vars(pooled),
            "estimate": estimate,
            "std.error": pooled.std_error,
            "statistic": pooled.statistic,
            "p.value": pooled.p_value,
            "conf.low": low,
            "conf.high": high,
            "lambda": pooled.lambda_,
            "dfcom": self.dfcom_by_term,
        }

    def _table(self, figures: dict[str, Any], columns: list[str]) -> pd.DataFrame:
        return pd.DataFrame({name: figures[name] for name in columns}, self.terms)

    def _display(self) -> tuple[str, pd.DataFrame]:
        table = self._table(self._figures(self.combined), [*_TESTS, *_LIMITS, "fmi"])
        dfcom = "by term" if self.term_df else f"{self.dfcom:g}"
        return f"Mipo: {self.m} imputations pooled, dfcom {dfcom}, 95% limits", table


def unknown_term(label: object, known: Any) -> FcsValueError:
    """Build the error for a label that is not among the `known` terms."""
    return FcsValueError(f"The model has no term {label!r}. {suggestion(label, known)}")


def _contrast_weights(weights: Any, terms: pd.Index) -> tuple[pd.Index, np.ndarray]:
    """Return the names of c contrasts and their (c, k) weights; see `Mipo.contrast`."""
    if isinstance(weights, pd.DataFrame):
        weights = {name: row.dropna() for name, row in weights.iterrows()}
    if isinstance(weights, pd.Series | Mapping):
        several = all(isinstance(row, pd.Series | Mapping) for _, row in weights.items())
        rows: Any = weights if several and len(weights) else {"contrast": weights}
        return term_index(rows), np.array([_by_label(row, terms) for row in rows.values()])
    matrix = np.atleast_2d(as_floats("A contrast that is not a dict by term", weights))
    if matrix.shape[1:] != (len(terms),):
        raise FcsValueError(
            f"A contrast needs {len(terms)} weights, one for each term, not shape {matrix.shape}. "
            "Or give a dict by term."
        )
    return term_index(f"contrast {c + 1}" for c in range(len(matrix))), matrix


def _by_label(weights: Any, terms: pd.Index) -> np.ndarray:
    row: dict[Hashable, float] = dict.fromkeys(terms, 0.0)
    spelt = term_matcher(terms)
    for term, weight in labelled_values(weights, "A contrast").items():
        if spelt(term) not in row:
            raise unknown_term(term, terms)
        row[spelt(term)] += weight
    return np.array(list(row.values()))


def _values_and_gradients(
    function: Callable[[pd.Series], Any], terms: pd.Index, qhat: np.ndarray, u: np.ndarray
) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return c names, the (m, c) values of `function` and its (m, c, k) central differences."""

    def at(point: np.ndarray) -> pd.Series:
        value = function(pd.Series(point, terms, copy=True))
        single = np.ndim(value) == 0 and not isinstance(value, Mapping)
        return labelled_values({"value": value} if single else value, "The function's result")

    values = [at(point) for point in qhat]
    gradients = np.zeros((len(qhat), len(values[0]), len(terms)))
    # Steps follow each coefficient's own uncertainty, so that units do not matter.
    steps = 1e-5 * np.sqrt(u) + 1e-9 * np.abs(qhat)
    for k, j in np.argwhere(u > 0):
        above, below = qhat[k].copy(), qhat[k].copy()
        above[j] += steps[k, j]
        below[j] -= steps[k, j]
        gradients[k, :, j] = (at(above).to_numpy() - at(below).to_numpy()) / (above[j] - below[j])
    return values[0].index, np.array(values), gradients
