"""Likelihood ratios of nested models, at each fit's own parameters and at the pooled ones."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError, listed, warn
from fcs.inference.pooling.combining import combine
from fcs.inference.pooling.estimates import Estimates, last_labels
from fcs.inference.pooling.hypotheses import check_comparable, check_one_null, named_terms
from fcs.inference.pooling.imputations import Imputations, as_imputations, original
from fcs.inference.pooling.mipo import Mipo
from fcs.inference.pooling.mira import Mira, as_mira
from fcs.inference.pooling.reporting import Report
from fcs.inference.pooling.spelling import respeller
from fcs.models.analysis.base import Fit
from fcs.models.analysis.frame import ModelFrame

_FEW_DF = 20  # On fewer, a χ² test at 5% rejects a true null 7% of the time or more.


class Ratios(NamedTuple):
    """Likelihood-ratio statistics on `k` degrees of freedom, (m,) each."""

    k: int
    own: np.ndarray
    at_pooled: np.ndarray


def parameter_count(estimates: Estimates) -> int:
    """Count the coefficients and nuisance parameters; a matrix is a symmetric one."""
    shapes = [np.shape(value) for value in estimates.nuisance.values()]
    sizes = [s[0] * (s[0] + 1) // 2 if len(s) == 2 else int(np.prod(s)) for s in shapes]
    return int(estimates.coefficients.count()) + sum(sizes)


class _Model:
    """The m fits of one model, with their log-likelihoods.

    Built-in fits hold no data, so theirs are found from the imputations, less the design's
    columns in `dropped`.
    """

    def __init__(self, mira: Mira, imp: Any, dropped: Collection[Hashable] = ()) -> None:
        self.mira, self.dropped = mira, dropped
        self.imp = mira.imp if imp is None else as_imputations(imp)
        self.estimates = mira.estimates()
        self.pooled: Mipo = combine(self.estimates)
        self.size = parameter_count(self.estimates[0])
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

    def without(self, terms: Any) -> "_Model":
        """Refit with the coefficients that `terms` names fixed at 0."""
        if not self.built_in:
            raise FcsValueError(
                "Only fcs's own models can be refitted here. Give the smaller model as fit0."
            )
        positions = named_terms(self.pooled, terms)
        labels = last_labels(self.pooled.terms)
        dropped = set(labels[positions])
        columns = self.mira[0].model.builder.design.names
        if labels.isin(dropped).sum() != len(positions) or not dropped <= set(columns):
            raise FcsValueError("A likelihood test drops whole columns of the design. Use D1.")
        # An aliased column would otherwise step in for the one that is dropped.
        dropped |= set(columns) - set(labels)
        report, fits = Report(self.mira.m), []
        for k, fit in enumerate(self.mira, 1):
            with report.imputation(k):
                fits.append(fit.model.fit_frame(self._frame(k, dropped)))
            report.note(k, [note for note in fits[-1].notes if note not in fit.notes])
        report.warn()
        return _Model(Mira(fits), self.imp, dropped)

    def _source(self) -> Imputations:
        if self.imp is None or self.imp.m != self.mira.m:
            raise FcsValueError(
                f"This test reads the {self.mira.m} imputations that were analysed. Pass them as "
                "imp=; a list of fits, or a Mira from a pickle, does not hold them."
            )
        return self.imp

    def _frame(self, k: int, dropped: Collection[Hashable]) -> ModelFrame:
        source, model = self._source(), self.mira.getfit(k).model
        columns = list(model.columns(original(source).columns))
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
        nuisance, qbar = _mean_nuisance(self.estimates), self.pooled.qbar
        return np.array([self._loglik(k + 1, qbar, nuisance) for k in range(self.mira.m)])


def _mean_nuisance(estimates: Sequence[Estimates]) -> dict[str, Any]:
    names = estimates[0].nuisance
    return {name: np.mean([one.nuisance[name] for one in estimates], axis=0) for name in names}


def _warn_of_few_groups(larger: Mipo, smaller: Mipo) -> None:
    if not larger.term_df:
        return
    kept = set(map(respeller(larger.terms), smaller.terms))
    by_term = zip(larger.terms, larger.dfcom_by_term, strict=True)
    if few := [term for term, df in by_term if df < _FEW_DF and term not in kept]:
        warn(
            f"Few groups inform {listed(few)}, and a likelihood-ratio test needs many, so its "
            "p-value is too small. Use D1 on the REML fits."
        )


def likelihood_ratios(fit1: Any, fit0: Any, terms: Any, imp: Any, at_pooled: bool) -> Ratios:
    """Compare `fit1` with `fit0`, or with itself less `terms`; pooled ratios only if asked for."""
    check_one_null(fit0, terms)
    larger = _Model(as_mira(fit1), imp)
    if fit0 is None and larger.built_in:
        larger.check_tables()
    smaller = larger.without(terms) if fit0 is None else _Model(as_mira(fit0), imp)
    check_comparable(larger.pooled, smaller.pooled)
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
    return Ratios(larger.size - smaller.size, np.maximum(own, 0), pooled)
