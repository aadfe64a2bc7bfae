"""Adapters for the regression models of lifelines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fcs.errors import FcsTypeError
from fcs.hooks import hookimpl
from fcs.inference.pooling.estimates import Estimates
from fcs.models.analysis.degrees_of_freedom import SandwichDf, cluster_df


@hookimpl
def fcs_adapters() -> dict[str, Callable[[Any], Estimates]]:
    cox = partial(_adapt, information=np.count_nonzero)
    return {
        "lifelines.fitters.RegressionFitter": partial(_adapt, information=len),
        "lifelines.CoxPHFitter": cox,
        "lifelines.CoxTimeVaryingFitter": cox,
    }


def _adapt(fitter: Any, information: Callable[[Any], int]) -> Estimates:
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
