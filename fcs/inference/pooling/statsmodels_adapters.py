"""Adapters for the results of statsmodels, which is never imported here."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError, listed, warn
from fcs.hooks import hookimpl
from fcs.inference.pooling.estimates import Estimates, estimates_of, term_index
from fcs.models.analysis.degrees_of_freedom import (
    ListedDf,
    SandwichDf,
    TermDf,
    cluster_df,
    df_without_intercept,
)
from fcs.models.analysis.frame import ModelFrame, RandomEffects, are_whole
from fcs.models.analysis.mixed import satterthwaite_df

Nuisance = Mapping[str, Any]


@hookimpl
def fcs_adapters() -> dict[str, Callable[[Any], Estimates]]:
    adapters = {
        "base.model.LikelihoodModelResults": _any_model,
        "regression.linear_model.RegressionResults": _least_squares,
        "regression.quantile_regression.QuantRegResults": _any_model,
        "regression.mixed_linear_model.MixedLMResults": _mixed,
        "genmod.generalized_linear_model.GLMResults": _glm,
        "genmod.generalized_estimating_equations.GEEResults": _gee,
        "discrete.discrete_model.DiscreteResults": _discrete,
        "discrete.discrete_model.MultinomialResults": _multinomial,
        "miscmodels.ordinal_model.OrderedResults": _ordered,
        "duration.hazard_regression.PHRegResults": _cox,
    }
    return {
        "statsmodels.base.wrapper.ResultsWrapper": lambda wrapper: estimates_of(wrapper._results),
        "statsmodels.base.elastic_net.RegularizedResults": _refuse_penalised,
        **{f"statsmodels.{name}": partial(_adapt, one) for name, one in adapters.items()},
    }


def _refuse_penalised(results: Any) -> Estimates:
    raise FcsValueError(
        "A penalised fit has no standard errors, so it cannot be pooled. Choose the terms first, "
        "and fit them without a penalty."
    )


def _adapt(adapter: Callable[[Any], Estimates], results: Any) -> Estimates:
    estimates = _without_fixed(adapter(results), results)
    kind = getattr(_error_source(results), "cov_type", None)
    if (term_df := _clustered_df(results)) or kind not in (None, "nonrobust"):
        # A likelihood ratio would ignore these errors.
        return replace(estimates, term_df=term_df, loglik=None)
    return estimates


def _without_fixed(estimates: Estimates, results: Any) -> Estimates:
    """Mark as not estimated the terms that a constraint or a penalty has set."""
    is_penalised = hasattr(results, "trimmed") or getattr(results, "regularized", False)
    if not is_penalised and _constraint_matrix(results) is None:
        return estimates
    if is_penalised:
        warn(
            "The fit is regularised, and its standard errors ignore the shrinking and selecting of "
            "terms. For valid tests, choose the terms first and fit them without a penalty."
        )
    fixed = _is_fixed(results)[: len(estimates.terms)]
    # Likelihood tests count the terms that are left, and take the others for 0.
    only_drops = getattr(results, "k_constr", None) == fixed.sum()
    only_drops = only_drops and np.allclose(estimates.coefficients[fixed], 0, atol=1e-14)
    loglik = estimates.loglik if only_drops else None
    return replace(estimates, coefficients=estimates.coefficients.mask(fixed), loglik=loglik)


def _any_model(results: Any) -> Estimates:
    # Panel errors come with degrees of freedom of their own.
    dfcom = getattr(results, "df_resid_inference", None) or getattr(results, "df_resid", None)
    names = _parameter_names(results.model)
    if np.shape(results.params) != (len(names),):
        raise FcsValueError(
            f"The parameters of this {type(results).__name__} do not match their names. "
            "Return fcs.Estimates(coefficients, covariance) from the analysis."
        )
    coefficients = pd.Series(np.asarray(results.params), term_index(names))
    estimates = _make_estimates(results, coefficients, np.asarray(results.cov_params()), dfcom)
    if (slopes := _is_slope(results.model, names)) is not None:
        estimates.baseline = list(estimates.terms[~slopes])
    return estimates


def _make_estimates(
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
    return _without_aliases(estimates, model.exog, model.df_model + model.k_constant)


def _glm(results: Any) -> Estimates:
    model = results.model
    family = type(model.family).__name__
    if not are_whole(np.asarray(model.freq_weights)):
        warn(
            "freq_weights count repeated rows, but these are not whole. If they are sampling "
            "weights the standard errors are wrong: use fcs.glm(..., weights=, robust=True)."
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
    rank = model.df_model + 1
    return _second_level_as_event(_without_aliases(estimates, model.exog, rank), model)


def _gee(results: Any) -> Estimates:
    return _second_level_as_event(_any_model(results), results.model)


def _second_level_as_event(estimates: Estimates, model: Any) -> Estimates:
    """statsmodels takes the first level of a text or boolean outcome as the event."""
    outcomes = model.endog_names
    if not (isinstance(outcomes, list) and _are_levels(outcomes)):
        return estimates
    taken = f"statsmodels took {outcomes[0]!r} as the event"
    link, points = model.family.link.inverse, np.array([0.3, 1.7])
    offsets = [getattr(model, name, None) for name in ("offset", "exposure")]
    if any(map(np.any, offsets)) or not np.allclose(link(points) + link(-points), 1):
        raise FcsValueError(f"{taken}, not {outcomes[1]!r}. Code the outcome as 0 and 1.")
    warn(
        f"{taken}. The pooled results are for {outcomes[1]!r}, as in R, so their signs are the "
        "opposite of the fits' own. Code the outcome as 0 and 1 to make them agree."
    )
    own_loglik, own_predict = estimates.loglik, estimates.predict
    estimates = replace(estimates, coefficients=-estimates.coefficients)
    if own_loglik is not None:
        estimates.loglik = lambda coefficients, nuisance: own_loglik(-coefficients, nuisance)
    if own_predict is not None:
        estimates.predict = partial(_predict_complement, own_predict)
    return estimates


def _predict_complement(predict: Any, newdata: pd.DataFrame, type: str) -> tuple[Any, Any]:
    values, errors = predict(newdata, type)
    return (1 - values if type == "response" else -values), errors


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
    return replace(_any_model(results), loglik=partial(_at_coefficients, results.model))


def _multinomial(results: Any) -> Estimates:
    model = results.model
    levels = [model._ynames_map[code] for code in range(1, model.J)]
    names = term_index(model.exog_names)
    terms = pd.MultiIndex.from_product([levels, names], names=["y.level", "term"])
    coefficients = pd.Series(results.params.ravel(order="F"), terms)
    estimates = _make_estimates(results, coefficients, results.cov_params(), results.df_resid)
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
        term_index([*model.exog_names[:slopes], *cuts]),
    )

    def loglik(values: np.ndarray, nuisance: Nuisance) -> float:
        return model.loglike(np.append(values[: slopes + 1], np.log(np.diff(values[slopes:]))))

    covariance = jacobian @ results.cov_params() @ jacobian.T
    dfcom = len(model.endog) - len(parameters)
    estimates = _make_estimates(results, coefficients, covariance, dfcom)
    return replace(estimates, baseline=cuts, loglik=loglik)


def _cox(results: Any) -> Estimates:
    dfcom = int(np.count_nonzero(results.model.status)) - len(results.params)
    loglik = partial(_at_coefficients, results.model)
    return replace(_any_model(results), dfcom=dfcom, loglik=loglik)


def _mixed(results: Any) -> Estimates:
    """Take the fixed effects, each with its own degrees of freedom."""
    model, k = results.model, results.k_fe
    coefficients = pd.Series(np.asarray(results.fe_params), term_index(model.exog_names[:k]))
    dfcom = len(model.endog) - len(results.params) - 1
    covariance = np.asarray(results.cov_params())[:k, :k]
    estimates = _make_estimates(results, coefficients, covariance, dfcom)
    estimates = replace(estimates, term_df=_mixed_df(results))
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


def _equations(model: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the parameters and the design of each equation; the rest are dispersions or cuts."""
    width = 0 if model.exog is None else model.exog.shape[1]
    first = 0
    if hasattr(model, "exog_infl"):
        yield slice(first := model.k_inflate), np.asarray(model.exog_infl)
    elif hasattr(model, "model1"):  # A hurdle.
        yield slice(width), model.exog
        first = len(model.model1.exog_names)
    if width:
        yield slice(first, first + width), model.exog
    if hasattr(model, "exog_precision"):
        yield slice(width, None), np.asarray(model.exog_precision)


def _parameter_names(model: Any) -> list[Any]:
    """Return the names of the parameters; a hurdle model calls its columns x1, x2 and so on."""
    names, design = list(model.data.param_names), model.data.orig_exog
    if hasattr(model, "model1") and hasattr(design, "columns"):
        (zero, _), (count, _) = _equations(model)
        names[zero], names[count] = [f"zm_{name}" for name in design.columns], design.columns
    return names


def _is_slope(model: Any, names: list[Any]) -> np.ndarray | None:
    """Mark the parameters that are not intercepts, thresholds or dispersions, if the design can."""
    if type(model).__module__.startswith("statsmodels.tsa"):
        return None
    slopes = np.zeros(len(names), bool)
    for span, design in _equations(model):
        if len(slopes[span]) != design.shape[1]:
            return None
        slopes[span] = np.ptp(design, axis=0) > 0
    # Ordinal and nominal GEE stack the rows, so their intercepts are columns that vary.
    stacked = ("I(y>", "Intercept[", "const[") if hasattr(model, "endog_orig") else ()
    return slopes & [not str(name).startswith(stacked) for name in names]


def _is_fixed(results: Any) -> np.ndarray:
    """Mark the parameters that a constraint or a penalty set, and the data did not."""
    parameters = np.ravel(results.params, order="F")
    if hasattr(results, "trimmed"):
        return np.ravel(results.trimmed, order="F")
    if getattr(results, "regularized", False):
        return parameters == 0
    if (matrix := _constraint_matrix(results)) is None:
        return np.zeros(len(parameters), bool)
    return np.isclose(np.diag(np.linalg.pinv(matrix) @ matrix), 1, rtol=1e-12)


def _constraint_matrix(results: Any) -> np.ndarray | None:
    """Return R of a fit under Rβ = q."""
    if hasattr(results, "constraints"):
        return np.atleast_2d(results.constraints.coefs)
    return getattr(getattr(results.model, "constraint", None), "lhs", None)


def _error_source(results: Any) -> Any:
    """Return the results that know the kind of covariance; constrained ones wrap theirs."""
    return getattr(results, "results_constrained", results)


def _groupings(results: Any) -> list[np.ndarray]:
    """Return the rows' clusters: none, one set, or two if the errors are clustered two ways."""
    source = _error_source(results)
    if str(getattr(source, "cov_type", "")).lower().startswith("cluster"):
        groups = source.cov_kwds["groups"]
    elif hasattr(results.model, "cov_struct") or hasattr(results.model, "surv"):  # GEE, PHReg.
        groups = getattr(results.model, "groups", None)
    else:
        groups = None
    return [] if groups is None else list(np.asarray(groups).reshape(len(groups), -1).T)


def _clustered_df(results: Any) -> TermDf | None:
    """Return each parameter's degrees of freedom, if the errors are clustered."""
    if not (groupings := _groupings(results)):
        return None
    df = np.min([_by_parameter(results, groups) for groups in groupings], axis=0)
    return ListedDf(df) if getattr(results, "cov_type", "") == "naive" else SandwichDf(df)


def _by_parameter(results: Any, groups: np.ndarray) -> np.ndarray:
    model = results.model
    if hasattr(model, "surv"):
        events = np.asarray(model.status) != 0
        return df_without_intercept(model.exog[events], groups[events])
    weights: Any = getattr(model, "weights", None)
    weights = np.asarray(weights, float) if np.shape(weights) == groups.shape else None
    if np.ndim(results.params) == 2:
        return np.tile(cluster_df(model.exog, groups, weights), results.params.shape[1])
    of_design = df_without_intercept if hasattr(model, "k_levels") else cluster_df
    df = np.full(len(results.params), np.inf)
    for span, design in _equations(model):
        df[span] = of_design(design, groups, weights)
    overall = cluster_df(np.ones((len(groups), 1)), groups, weights)[0]
    return np.where(np.isinf(df), min(overall, df.min()), df)


def _mixed_df(results: Any) -> TermDf:
    """Return Satterthwaite's degrees of freedom, or the clusters' if `lmer` lacks the model."""
    model = results.model
    with suppress(FcsValueError):
        return satterthwaite_df(_mixed_frame(model), results.method == "REML")
    return ListedDf(cluster_df(model.exog, np.asarray(model.groups)))


def _mixed_frame(model: Any) -> ModelFrame:
    """Restate a MixedLM for `lmer`, with its rows in the order of their groups."""
    sizes = list(map(len, model.endog_li))
    groups, random = np.repeat(np.arange(len(sizes)), sizes), []
    if model.k_re:
        z = np.vstack(model.exog_re_li).astype(float)
        random.append(RandomEffects(z, ("",) * model.k_re, "groups", groups))
    for name, blocks in zip(model.exog_vc.names, model.exog_vc.mats, strict=True):
        random.append(_variance_component(name, blocks, groups))
    x, y = np.vstack(model.exog_li).astype(float), np.concatenate(model.endog_li)
    names = ("(Intercept)" if (x[:, 0] == 1).all() else "", *[""] * (x.shape[1] - 1))
    absent: dict[str, Any] = dict.fromkeys(["levels", "weights", "offset", "strata", "cluster"])
    rows = np.ones(len(y), bool)
    return ModelFrame(x, names, y, "y", "numeric", **absent, random=tuple(random), rows=rows)


def _variance_component(name: str, blocks: list[Any], groups: np.ndarray) -> RandomEffects:
    dense = [block.toarray() if hasattr(block, "toarray") else block for block in blocks]
    if any(np.count_nonzero(block, axis=1).max() > 1 for block in dense):
        raise FcsValueError(f"A row has several of the effects {name!r}.")
    columns = np.concatenate([np.abs(block).argmax(axis=1) for block in dense])
    codes = np.unique(groups * (columns.max() + 1) + columns, return_inverse=True)[1]
    z = np.concatenate([block.sum(axis=1) for block in dense]).astype(float)
    return RandomEffects(z[:, None], (name,), name, codes)
