"""`Estimates`: what pooling needs to know of one fit, and how terms are labelled and matched.

Fitted objects become `Estimates` through the hook ``fcs_adapters``. That lookup ends the module,
with the adapters for fcs's own models and for lifelines.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fcs import hooks
from fcs.data.arguments import as_floats
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.rules import known_dfcom
from fcs.models.analysis.base import Fit
from fcs.models.analysis.degrees_of_freedom import ListedDf, SandwichDf, TermDf, cluster_df

ByTerm: TypeAlias = pd.Series | Mapping[Any, float] | ArrayLike
"""A number for each term: labelled in a Series or a dict, or else in the terms' order."""

LogLikelihood: TypeAlias = Callable[[np.ndarray, Mapping[str, Any]], float]
Prediction: TypeAlias = Callable[[pd.DataFrame, str], tuple[Any, Any]]

_INTERCEPTS = ("(Intercept)", "Intercept", "const")
_BUILT_INS = [__name__, "fcs.inference.pooling.statsmodels_adapters"]
_FIGURES = ("r_squared", "adj_r_squared", "sigma", "deviance")


def term_index(terms: Iterable[Hashable]) -> pd.Index:
    """Return `terms` as the index of a result, named ``term`` unless it has several levels."""
    if isinstance(terms, pd.MultiIndex):
        return terms
    return pd.Index(list(terms), name="term", tupleize_cols=False)


def last_labels(terms: pd.Index) -> pd.Index:
    """Return the terms without the outcome level, or the like, that goes before them."""
    return terms.get_level_values(-1)


@dataclass(init=False, eq=False, repr=False)
class Estimates(Displayed):
    """One fit, ready for pooling. An adapter returns it, and so may the function of `with_`.

    Parameters
    ----------
    coefficients
        The k estimates: a Series or dict by term, an array, or one number. NaN marks a term
        that could not be estimated.
    covariance
        Their (k, k) covariance matrix, or their k variances if no more is known; joint tests
        and contrasts need the matrix. pandas objects are matched to the terms by label.
    dfcom
        The complete-data degrees of freedom; infinite, NaN or None if unknown. One number,
        or one for each term, given like the variances.
    term_df
        Degrees of freedom by term, which win over `dfcom`. Built-in adapters set this.
    nobs
        The number of rows used.
    baseline
        The terms that a test against the empty model leaves alone. By default the intercept.
    groups
        For each term of the formula, the labels of its coefficients; for ``D1(terms=...)``.
    loglik, nuisance
        For likelihood tests: ``loglik(coefficients, nuisance)`` is the log-likelihood of this
        fit's data at any parameters, and `nuisance` holds by name the maximum-likelihood
        estimates of those that are not coefficients.
    predict
        For `predict_mi`: ``predict(newdata, type)`` returns predictions and their standard
        errors, `type` being "link" or "response".
    figures
        Numbers that describe the fit, under R's names. ``r.squared`` and ``adj.r.squared``
        serve `pool_r_squared`, and ``sigma`` serves prediction intervals.
    """

    coefficients: pd.Series
    covariance: np.ndarray
    dfcom: Any
    term_df: TermDf | None
    nobs: float | None
    baseline: Sequence[Hashable]
    groups: Mapping[Any, Sequence[Hashable]]
    loglik: LogLikelihood | None
    nuisance: Mapping[str, Any]
    predict: Prediction | None
    figures: Mapping[str, float]

    def __init__(
        self,
        coefficients: ByTerm,
        covariance: pd.DataFrame | ByTerm,
        dfcom: ByTerm | None = None,
        *,
        term_df: TermDf | None = None,
        nobs: float | None = None,
        baseline: Sequence[Hashable] | None = None,
        groups: Mapping[Any, Sequence[Hashable]] | None = None,
        loglik: LogLikelihood | None = None,
        nuisance: Mapping[str, ArrayLike] | None = None,
        predict: Prediction | None = None,
        figures: Mapping[str, float] | None = None,
    ) -> None:
        labelled = isinstance(coefficients, pd.Series | Mapping)
        self.coefficients = labelled_values(coefficients, "coefficients")
        self.covariance = _match_terms(covariance, self.terms, labelled, "covariance")
        k = len(self.terms)
        if self.covariance.shape not in ((k,), (k, k)):
            raise FcsValueError(
                f"{k} coefficients need a ({k}, {k}) covariance matrix or {k} variances, "
                f"not shape {self.covariance.shape}."
            )
        self.term_df, self.dfcom = term_df, dfcom
        if isinstance(dfcom, Mapping) or np.ndim(self.dfcom):
            df = _match_terms(dfcom, self.terms, labelled, "dfcom")
            if df.shape != (k,):
                raise FcsValueError("dfcom must be one number, or one for each term.")
            self.term_df, self.dfcom = ListedDf(known_dfcom(df)), None
        if baseline is None:
            baseline = list(self.terms[last_labels(self.terms).isin(_INTERCEPTS)])
        self.nobs, self.baseline, self.groups = nobs, baseline, groups or {}
        self.loglik, self.nuisance = loglik, {} if nuisance is None else nuisance
        self.predict, self.figures = predict, {} if figures is None else figures

    @property
    def terms(self) -> pd.Index:
        """The labels of the coefficients."""
        return self.coefficients.index

    @property
    def variances(self) -> np.ndarray:
        """The (k,) squared standard errors."""
        return np.diag(self.covariance) if self.covariance.ndim == 2 else self.covariance

    def df_by_term(self) -> TermDf:
        """Return `term_df`, or else `dfcom` for every term."""
        return self.term_df or ListedDf(np.full(len(self.terms), known_dfcom(self.dfcom)))

    def table(self) -> pd.DataFrame:
        """Return estimate and std.error by term."""
        return self.coefficients.to_frame().assign(**{"std.error": np.sqrt(self.variances)})

    def _display(self) -> tuple[str, pd.DataFrame]:
        return "Estimates of one fit", self.table()


def labelled_values(given: Any, argument: str) -> pd.Series:
    """Make a float Series, with distinct labels, of a Series, dict, vector or number."""
    terms = given.index if isinstance(given, pd.Series) else None
    if isinstance(given, Mapping):
        terms, given = list(given), list(given.values())
    values = np.atleast_1d(as_floats(argument, given))
    if values.ndim != 1:
        raise FcsValueError(f"{argument} must be one-dimensional, not of shape {values.shape}.")
    index = term_index(range(len(values)) if terms is None else terms)
    if index.has_duplicates:
        repeated = listed(index[index.duplicated()])
        raise FcsValueError(f"{argument} has the labels {repeated} twice. Make them distinct.")
    return pd.Series(values, index, name="estimate")


def _match_terms(given: Any, terms: pd.Index, by_label: bool, argument: str) -> np.ndarray:
    if isinstance(given, Mapping):
        given = labelled_values(given, argument)
    values = np.atleast_1d(as_floats(argument, given))
    if by_label and isinstance(given, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(given.axes):
            if labels.equals(terms) or isinstance(labels, pd.RangeIndex):
                continue
            positions = labels.get_indexer_for(terms)
            if len(positions) != len(terms) or (positions < 0).any():
                raise FcsValueError(f"{argument} must have each of the labels {listed(terms)}.")
            values = values.take(positions, axis)
    return values


def _meaning(label: Hashable) -> Hashable:
    if isinstance(label, tuple):
        return tuple(map(_meaning, label))
    if not isinstance(label, str):
        return label
    factors, depth = [""], 0
    for character in label:
        depth += (character in "([") - (character in ")]")
        if character == ":" and depth <= 0:
            factors.append("")
        elif character != " " or depth <= 0:
            factors[-1] += character
    return ":".join(sorted(factor.strip() for factor in factors))


def term_matcher(known: Iterable[Hashable]) -> Callable[[Hashable], Hashable]:
    """Return a function that spells a label as in `known`, if just one there means the same."""
    meanings = {label: _meaning(label) for label in known}
    counts = Counter(meanings.values())
    spelling = {meaning: label for label, meaning in meanings.items() if counts[meaning] == 1}
    return lambda label: label if label in meanings else spelling.get(_meaning(label), label)


def estimates_of(fit: object) -> Estimates:
    """Adapt `fit` by the adapter of the first class in its MRO that has one."""
    if isinstance(fit, Estimates):
        return fit
    adapter, plugin = _adapter(type(fit))
    estimates = adapter(fit)
    if not isinstance(estimates, Estimates):
        raise FcsTypeError(
            f"The adapter of plugin {plugin!r} for {type(fit).__name__} must return "
            f"fcs.Estimates, not {type(estimates).__name__}."
        )
    return estimates


def _adapter(kind: type) -> tuple[Callable[[Any], object], str]:
    offers = hooks.ask("fcs_adapters", _BUILT_INS)
    for base in kind.__mro__:
        claims = [(adapter, plugin) for key, adapter, plugin in offers.entries if _names(key, base)]
        if len(claims) > 1:
            raise FcsValueError(
                f"The plugins {listed(plugin for _, plugin in claims)} each adapt "
                f"{base.__name__}, but a class has one adapter. Remove all but one."
            )
        if claims:
            return claims[0]
    message = (
        f"There is no adapter for {kind.__name__}. Have the analysis return a fitted model "
        "(did you call .fit()?) or fcs.Estimates(coefficients, covariance), or add an adapter "
        "through the hook fcs_adapters. For plain numbers use fcs.pool_scalar()."
    )
    raise FcsTypeError(" ".join([message, *offers.failed.values()]))


def _names(key: object, kind: type) -> bool:
    """Tell whether `key` is `kind`, or a dotted name of it; nothing is imported to find out."""
    if not isinstance(key, str):
        return key is kind
    module, _, name = key.rpartition(".")
    exported = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return exported is kind or key == f"{kind.__module__}.{kind.__qualname__}"


@hooks.hookimpl
def fcs_adapters() -> dict[str | type, Callable[[Any], Estimates]]:
    cox = partial(_adapt_lifelines, information=np.count_nonzero)
    return {
        Fit: _adapt_fit,
        "lifelines.fitters.RegressionFitter": partial(_adapt_lifelines, information=len),
        "lifelines.CoxPHFitter": cox,
        "lifelines.CoxTimeVaryingFitter": cox,
    }


def _adapt_fit(fit: Fit) -> Estimates:
    figures = {name.replace("_", "."): fit.extras[name] for name in _FIGURES if name in fit.extras}
    criteria = {name.upper(): fit.extras[name] for name in ("aic", "bic") if name in fit.extras}
    groups = fit.model.builder.design.term_names
    terms = fit.coefficients.index
    slopes = [name for names in groups.values() for name in names]
    return Estimates(
        fit.coefficients,
        fit.covariance.to_numpy(),
        fit.df_resid,
        term_df=fit.term_df,
        nobs=fit.nobs,
        baseline=list(terms[~last_labels(terms).isin(slopes)]),
        groups=groups,
        nuisance=fit.nuisance,
        predict=partial(_predict, fit),
        figures={**figures, "logLik": fit.loglik, **criteria},
    )


def _predict(fit: Fit, newdata: pd.DataFrame, type: str) -> tuple[pd.Series, pd.Series]:
    predicted = fit.predict(newdata, type)
    return predicted["fit"], predicted["se.fit"]


def _adapt_lifelines(fitter: Any, information: Callable[[Any], int]) -> Estimates:
    """`information` counts what dfcom starts from: events for Cox models, else rows."""
    if not hasattr(fitter, "params_") or not hasattr(fitter, "standard_errors_"):
        raise FcsTypeError(
            f"This {type(fitter).__name__} has no coefficients to pool. Did you call .fit()?"
        )
    variances = np.asarray(fitter.standard_errors_) ** 2
    matrix = np.asarray(fitter.variance_matrix_)
    # With robust=True or cluster_col the matrix stays the naive one, and only the standard
    # errors of the sandwich are kept.
    naive = np.allclose(np.diag(matrix), variances, rtol=1e-10, atol=0)
    return Estimates(
        fitter.params_,
        matrix if naive else variances,
        information(fitter.event_observed) - len(variances),
        term_df=_clustered_df(fitter),
        nobs=len(fitter.event_observed),
        figures={"logLik": fitter.log_likelihood_},
    )


def _clustered_df(fitter: Any) -> SandwichDf | None:
    """lifelines keeps no design, so each term gets the df of one that halves the clusters."""
    if not getattr(fitter, "cluster_col", None):
        return None
    clusters = np.asarray(fitter._clusters)[np.asarray(fitter.event_observed, bool)]
    df = cluster_df(np.ones((len(clusters), 1)), clusters)[0] - 1
    return SandwichDf(np.full(len(fitter.params_), max(df, 1.0)))
