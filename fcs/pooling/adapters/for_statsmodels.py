"""Adapters for the results of statsmodels, which is never imported here."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError, listed, warn
from fcs.hooks import hookimpl
from fcs.pooling.adapters import estimates_of
from fcs.pooling.estimates import Estimates

Nuisance = Mapping[str, Any]


@hookimpl
def fcs_adapters() -> dict[str, Callable[[Any], Estimates]]:
    adapters = {
        "base.wrapper.ResultsWrapper": lambda wrapper: estimates_of(wrapper._results),
        "base.model.LikelihoodModelResults": _any_model,
        "regression.linear_model.RegressionResults": _least_squares,
        "regression.quantile_regression.QuantRegResults": _any_model,
        "regression.mixed_linear_model.MixedLMResults": _mixed,
        "genmod.generalized_linear_model.GLMResults": _glm,
        "genmod.generalized_estimating_equations.GEEResults": _any_model,
        "discrete.discrete_model.DiscreteResults": _discrete,
        "discrete.discrete_model.MultinomialResults": _multinomial,
        "miscmodels.ordinal_model.OrderedResults": _ordered,
        "duration.hazard_regression.PHRegResults": _cox,
    }
    return {f"statsmodels.{name}": adapter for name, adapter in adapters.items()}


def _any_model(results: Any) -> Estimates:
    # Clustered errors come with degrees of freedom of their own, clusters minus one.
    dfcom = getattr(results, "df_resid_inference", None) or getattr(results, "df_resid", None)
    names = results.model.data.param_names
    if np.shape(results.params) != (len(names),):
        raise FcsValueError(
            f"The parameters of this {type(results).__name__} do not match their names. "
            "Return fcs.Estimates(coefficients, covariance) from the analysis."
        )
    coefficients = pd.Series(np.asarray(results.params), _flat(names))
    return _labelled(results, coefficients, np.asarray(results.cov_params()), dfcom)


def _flat(names: Any) -> pd.Index:
    return pd.Index(list(names), tupleize_cols=False)


def _labelled(
    results: Any, coefficients: pd.Series, covariance: np.ndarray, dfcom: float | None
) -> Estimates:
    groups: dict[Hashable, list[Hashable]] = {}
    data = results.model.data
    spec: Any = getattr(data, "model_spec", None) or getattr(data, "design_info", None)
    slices = getattr(spec, "term_name_slices", None) or getattr(spec, "term_slices", {})
    for term, columns in slices.items():
        groups[str(term)] = list(spec.column_names[columns])
    nobs = len(results.model.endog)
    return Estimates(coefficients, covariance, dfcom, nobs=nobs, groups=groups)


def _without_aliases(estimates: Estimates, design: np.ndarray, rank: float) -> Estimates:
    """statsmodels reports numbers even for coefficients that the data do not determine."""
    if rank >= design.shape[1]:
        return estimates
    empty = ~design.any(axis=0)
    if rank < design.shape[1] - empty.sum():
        warn(
            "The model's columns are linearly dependent, so some coefficients are arbitrary. "
            "Drop redundant terms and unused levels."
        )
    return replace(estimates, coefficients=estimates.coefficients.mask(empty))


def _least_squares(results: Any) -> Estimates:
    model, n = results.model, results.nobs

    def loglik(coefficients: np.ndarray, nuisance: Nuisance) -> float:
        squares = np.sum((model.wendog - model.wexog @ coefficients) ** 2)
        change = n * np.log(nuisance["sigma2"] * n / results.ssr) + squares / nuisance["sigma2"]
        return results.llf + (n - change) / 2

    estimates = replace(
        _any_model(results),
        loglik=loglik,
        nuisance={"sigma2": results.ssr / n},
        predict=partial(_predict, results, {}),
        figures={
            "r.squared": results.rsquared,
            "adj.r.squared": results.rsquared_adj,
            "sigma": np.sqrt(results.scale),
        },
    )
    return _without_aliases(estimates, model.exog, results.df_model + model.k_constant)


def _glm(results: Any) -> Estimates:
    model = results.model
    family, outcomes = type(model.family).__name__, model.endog_names
    if family == "Binomial" and isinstance(outcomes, list) and _are_levels(outcomes):
        warn(
            f"statsmodels took {outcomes[0]!r} as the event, so every sign is the opposite of "
            "R's. Code the outcome as 0 and 1, or use fcs.glm()."
        )
    scale = results.scale
    if family == "Gaussian":
        scale = results.deviance / model.wnobs
    quasi = family in ("Binomial", "Poisson", "NegativeBinomial") and scale != 1

    def loglik(coefficients: np.ndarray, nuisance: Nuisance) -> float:
        return model.loglike(coefficients, nuisance["scale"])

    estimates = replace(
        _any_model(results),
        loglik=None if quasi else loglik,
        nuisance={"scale": scale},
        predict=partial(_predict, results, {"link": {"which": "linear"}}),
    )
    return _without_aliases(estimates, model.exog, results.df_model + 1)


def _are_levels(outcomes: list[Any]) -> bool:
    """Tell ``['y[no]', 'y[yes]']`` from columns of successes and failures."""
    parts = [str(name).partition("[") for name in outcomes]
    return len({stem for stem, _, _ in parts}) == 1 and all(level for _, _, level in parts)


def _predict(
    results: Any, options: Mapping[str, Any], newdata: pd.DataFrame, type: str
) -> tuple[np.ndarray, np.ndarray]:
    model = results.model
    if any(getattr(model, name, None) is not None for name in ("offset", "exposure")):
        raise FcsValueError(
            "statsmodels would predict without the offset. Use fcs.glm() with an offset() term."
        )
    design = model.data.orig_exog
    if getattr(model, "formula", None) is None and isinstance(design, pd.DataFrame):
        # statsmodels would take the columns by position.
        if lacking := [label for label in design if label not in newdata]:
            raise FcsValueError(f"newdata lacks the model's columns {listed(lacking)}. Add them.")
        newdata = newdata[design.columns]
    predicted = results.get_prediction(newdata, **options.get(type, {}))
    if len(predicted.predicted) != len(newdata):
        raise FcsValueError("newdata has gaps in the model's predictors. Impute them first.")
    return predicted.predicted, predicted.se


def _at_coefficients(model: Any, coefficients: np.ndarray, nuisance: Nuisance) -> float:
    return model.loglike(coefficients)


def _discrete(results: Any) -> Estimates:
    estimates = _any_model(results)
    extra = getattr(results.model, "k_extra", 0)  # Such as the dispersion of a count.
    names = list(estimates.terms)
    baseline = [*(estimates.baseline or []), *names[len(names) - extra :]]
    baseline += [name for name in names if name in ("inflate_const", "inflate_Intercept")]
    return replace(estimates, baseline=baseline, loglik=partial(_at_coefficients, results.model))


def _multinomial(results: Any) -> Estimates:
    model = results.model
    levels = [model._ynames_map[code] for code in range(1, model.J)]
    terms = pd.MultiIndex.from_product([levels, _flat(model.exog_names)], names=["y.level", "term"])
    coefficients = pd.Series(results.params.ravel(order="F"), terms)
    estimates = _labelled(results, coefficients, results.cov_params(), results.df_resid)
    return replace(estimates, loglik=partial(_at_coefficients, model))


def _ordered(results: Any) -> Estimates:
    """Turn the first threshold and the logs of the increments into the thresholds."""
    model, parameters = results.model, np.asarray(results.params)
    slopes = len(parameters) - (model.k_levels - 1)
    steps = np.append(1.0, np.exp(parameters[slopes + 1 :]))
    jacobian = np.eye(len(parameters))
    jacobian[slopes:, slopes:] = np.tri(len(steps)) * steps
    cuts = [f"{below}|{above}" for below, above in pairwise(model.labels)]
    coefficients = pd.Series(
        np.append(parameters[:slopes], model.transform_threshold_params(parameters)[1:-1]),
        _flat([*model.exog_names[:slopes], *cuts]),
    )

    def loglik(values: np.ndarray, nuisance: Nuisance) -> float:
        return model.loglike(np.append(values[: slopes + 1], np.log(np.diff(values[slopes:]))))

    covariance = jacobian @ results.cov_params() @ jacobian.T
    estimates = _labelled(results, coefficients, covariance, len(model.endog) - len(parameters))
    return replace(estimates, baseline=cuts, loglik=loglik)


def _cox(results: Any) -> Estimates:
    dfcom = int(np.count_nonzero(results.model.status)) - len(results.params)
    loglik = partial(_at_coefficients, results.model)
    return replace(_any_model(results), dfcom=dfcom, loglik=loglik)


def _mixed(results: Any) -> Estimates:
    """Take the fixed effects; every variance parameter costs a degree of freedom, as in mice."""
    model, k = results.model, results.k_fe
    coefficients = pd.Series(np.asarray(results.fe_params), _flat(model.exog_names[:k]))
    dfcom = len(model.endog) - len(results.params) - 1
    estimates = _labelled(results, coefficients, np.asarray(results.cov_params())[:k, :k], dfcom)
    if results.method == "REML" or model.k_vc:
        return estimates
    nuisance = {"sigma2": results.scale, "psi": np.asarray(results.cov_re)}
    return replace(estimates, loglik=partial(_mixed_loglik, model), nuisance=nuisance)


def _mixed_loglik(model: Any, coefficients: np.ndarray, nuisance: Nuisance) -> float:
    """The marginal likelihood, by Woodbury's identity: statsmodels always profiles σ² out."""
    sigma2, relative = nuisance["sigma2"], nuisance["psi"] / nuisance["sigma2"]
    deviance = len(model.endog) * np.log(2 * np.pi * sigma2)
    for y, x, z in zip(model.endog_li, model.exog_li, model.exog_re_li, strict=True):
        residuals = y - x @ coefficients
        scores, core = z.T @ residuals, np.eye(len(relative)) + relative @ z.T @ z
        squares = residuals @ residuals - scores @ np.linalg.solve(core, relative @ scores)
        deviance += squares / sigma2 + np.linalg.slogdet(core)[1]
    return -deviance / 2
