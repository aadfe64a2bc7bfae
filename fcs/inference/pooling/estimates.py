"""`Estimates`: what pooling needs to know of one fit, and how terms are labelled and matched."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fcs.data.arguments import as_floats
from fcs.errors import FcsValueError, listed
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.rules import known_dfcom
from fcs.models.analysis.degrees_of_freedom import ListedDf, TermDf

ByTerm: TypeAlias = pd.Series | Mapping[Any, float] | ArrayLike
"""A number for each term: labelled in a Series or a dict, or else in the terms' order."""

LogLikelihood: TypeAlias = Callable[[np.ndarray, Mapping[str, Any]], float]
Prediction: TypeAlias = Callable[[pd.DataFrame, str], tuple[Any, Any]]

_INTERCEPTS = ("(Intercept)", "Intercept", "const")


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
