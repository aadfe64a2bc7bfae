"""From fitted objects to `Estimates`, through the hook ``fcs_adapters``.

The adapters for fcs's own models and for lifelines follow the lookup.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fcs import hooks
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.inference.pooling.estimates import Estimates, last_labels
from fcs.models.analysis.base import Fit
from fcs.models.analysis.degrees_of_freedom import SandwichDf, cluster_df

_BUILT_INS = [__name__, "fcs.inference.pooling.statsmodels_adapters"]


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
    raise FcsTypeError(" ".join([message, *offers.failures]))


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


_FIGURES = ("r_squared", "adj_r_squared", "sigma", "deviance")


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
