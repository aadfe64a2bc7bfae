"""What the design of a statsmodels fit says of its parameters: their roles, and their df."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fcs.errors import FcsValueError
from fcs.models.analysis.degrees_of_freedom import (
    ListedDf,
    SandwichDf,
    TermDf,
    cluster_df,
    df_without_intercept,
)
from fcs.models.analysis.frame import ModelFrame, RandomEffects
from fcs.models.analysis.mixed import satterthwaite_df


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


def parameter_names(model: Any) -> list[Any]:
    """Return the names of the parameters; a hurdle model calls its columns x1, x2 and so on."""
    names, design = list(model.data.param_names), model.data.orig_exog
    if hasattr(model, "model1") and hasattr(design, "columns"):
        (zero, _), (count, _) = _equations(model)
        names[zero], names[count] = [f"zm_{name}" for name in design.columns], design.columns
    return names


def is_slope(model: Any, names: list[Any]) -> np.ndarray | None:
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


def is_fixed(results: Any) -> np.ndarray:
    """Mark the parameters that a constraint or a penalty set, and the data did not."""
    parameters = np.ravel(results.params, order="F")
    if hasattr(results, "trimmed"):
        return np.ravel(results.trimmed, order="F")
    if getattr(results, "regularized", False):
        return parameters == 0
    if (matrix := constraint_matrix(results)) is None:
        return np.zeros(len(parameters), bool)
    return np.isclose(np.diag(np.linalg.pinv(matrix) @ matrix), 1, rtol=1e-12)


def constraint_matrix(results: Any) -> np.ndarray | None:
    """Return R of a fit under Rβ = q."""
    if hasattr(results, "constraints"):
        return np.atleast_2d(results.constraints.coefs)
    return getattr(getattr(results.model, "constraint", None), "lhs", None)


def error_source(results: Any) -> Any:
    """Return the results that know the kind of covariance; constrained ones wrap theirs."""
    return getattr(results, "results_constrained", results)


def _groupings(results: Any) -> list[np.ndarray]:
    """Return the rows' clusters: none, one set, or two if the errors are clustered two ways."""
    source = error_source(results)
    if str(getattr(source, "cov_type", "")).lower().startswith("cluster"):
        groups = source.cov_kwds["groups"]
    elif hasattr(results.model, "cov_struct") or hasattr(results.model, "surv"):  # GEE, PHReg.
        groups = getattr(results.model, "groups", None)
    else:
        groups = None
    return [] if groups is None else list(np.asarray(groups).reshape(len(groups), -1).T)


def clustered_df(results: Any) -> TermDf | None:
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


def mixed_df(results: Any) -> TermDf:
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
