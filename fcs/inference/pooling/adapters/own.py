"""The adapter for the `Fit` of fcs's own models."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from fcs.hooks import hookimpl
from fcs.inference.pooling.estimates import Estimates, last_labels

if TYPE_CHECKING:
    from fcs.models.analysis.base import Fit

_FIGURES = ("r_squared", "adj_r_squared", "sigma", "deviance")


@hookimpl
def fcs_adapters() -> dict[str, Callable[[Any], Estimates]]:
    return {"fcs.models.analysis.base.Fit": _adapt}


def _adapt(fit: "Fit") -> Estimates:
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


def _predict(fit: "Fit", newdata: pd.DataFrame, type: str) -> tuple[pd.Series, pd.Series]:
    predicted = fit.predict(newdata, type)
    return predicted["fit"], predicted["se.fit"]
