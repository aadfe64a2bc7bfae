"""A linear regression read off a multivariate normal, with errors by the delta method."""

from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np
import pandas as pd

from fcs.data.checks import check_choice
from fcs.data.column import Column
from fcs.errors import FcsTypeError, FcsValueError
from fcs.expressions import DesignSpec, Expression
from fcs.inference.likelihood.joint import Joint
from fcs.inference.likelihood.variables import categorical_gaps, joint_variables, redundant
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.frame import ModelFrame
from fcs.models.incomplete import standardise


class Implied(Analysis):
    """The model of a `Fit` that comes from `fcs.em`. It predicts, but fits nothing itself."""

    name = "em"

    def __init__(self, formula: str, design: DesignSpec) -> None:
        super().__init__(formula)
        self.design = design

    def fit_frame(self, frame: ModelFrame) -> Fit:
        raise FcsTypeError(f"Use fcs.em(data).regression({self.formula!r}).")

    def predict(self, fit: Fit, newdata: pd.DataFrame, type: str) -> pd.DataFrame:
        check_choice("type", type, ("link", "response"))
        centre, beta, root = fit.extras["_centred"]
        x = self.design.matrix(self._checked(newdata)) - centre
        errors = np.linalg.norm(x @ root, axis=1)
        return pd.DataFrame({"fit": x @ beta, "se.fit": errors}, newdata.index)


def check_linear(design: DesignSpec, outcome: Expression, incomplete: set[Hashable]) -> None:
    """Refuse terms that cannot be jointly normal: each incomplete column gives one variable."""
    if not design.intercept:
        raise FcsValueError("The regression of a joint normal model has an intercept. Keep it.")
    taken = incomplete.intersection(outcome.columns)
    if len(taken) > 1:
        raise FcsValueError(
            f"The outcome {outcome.text!r} joins several columns with gaps, so it would lose the "
            "rows that have only some of them. Use fcs.data_augmentation or fcs.mice."
        )
    for term in design.terms:
        if not (own := incomplete.intersection(term.columns)):
            continue
        variable = design.variables[term.variables[0].text]
        if len(term.variables) == 1 and variable.kind != "numeric":
            raise categorical_gaps(term.label)
        if len(term.columns) > 1 or len(design.term_names[term.label]) > 1 or own & taken:
            raise FcsValueError(
                f"The term {term.label!r} makes the model nonlinear in {own.pop()!r}, which has "
                "gaps, so a joint normal model would be biased. Use fcs.bayes_lm, or fcs.mice "
                "with substantive=."
            )
        taken |= own


def _is_replaced(column: Column, values: np.ndarray) -> bool:
    """Whether one of the (rows, variables) `values` rises or falls strictly with the column."""
    order = np.argsort(column.values)
    signs, rises = np.sign(np.diff(values[order], axis=0)), np.diff(column.values[order]) > 0
    return any((signs == way * rises[:, None]).all(axis=0).any() for way in (1, -1))


def auxiliaries(
    columns: Sequence[Column], used: set[Hashable], values: np.ndarray
) -> tuple[np.ndarray, list[Hashable]]:
    """Return the variables to model beside a regression's own `values`, and their names.

    A complete column may explain the gaps although the regression has `used` it, as the baseline
    does in ``I(after - before)``. It stays, unless the regression's variables stand for it.
    """
    whole = values[:, ~np.isnan(values).any(axis=0)]
    others = [one for one in columns if one.label not in used]
    lost = [one for one in columns if one.label in used and not one.n_missing]
    lost = [one for one in lost if one.n_levels or not _is_replaced(one, whole)]
    found, names, _ = joint_variables([*others, *lost], len(values))
    is_complete, keep = ~np.isnan(found).any(axis=0), np.ones(len(names), bool)
    scores = standardise(np.hstack([whole, found[:, is_complete]])).scores
    keep[is_complete] = ~redundant(scores.T @ scores)[whole.shape[1] :]
    return found[:, keep], list(compress(names, keep))


def implied_regression(model: Implied, joint: Joint, x: Sequence[int], y: int) -> Fit:
    """Regress the variable at `y` on those at `x`; the others are auxiliary."""
    curvature, scale, x = joint.curvature, joint.scale, list(x)
    covariance = curvature.fit.covariance
    inverse = np.zeros((len(x), len(scale)))
    inverse[:, x] = np.linalg.inv(covariance[np.ix_(x, x)])
    slopes = inverse @ covariance[y]
    residual = np.zeros((1, len(scale)))
    residual[0, y], residual[0, x] = 1.0, -slopes
    _ = curvature.information_root  # It refuses a model too wide, before gradients are built.
    gradients = [curvature.of_means(residual), curvature.of_covariances(inverse, residual)]
    units = scale[y] / np.append(1.0, scale[x])
    triangle = np.linalg.qr(curvature.error_roots(np.vstack(gradients)).T, mode="r")
    df = curvature.small_sample_df(np.vstack(gradients), x, y)
    # As least squares does, allow for the coefficients that the residual variance has lost.
    root = np.transpose(triangle) * units[:, None] * np.sqrt(1 + len(units) / df)
    centre, beta = (
        np.append(0.0, joint.fit.mean[x]),
        np.append(joint.fit.mean[y], slopes * units[1:]),
    )
    uncentre = np.eye(len(beta))
    uncentre[0] -= centre
    variance = float(residual[0] @ covariance[y])
    return Fit.from_arrays(
        model,
        model.design.names,
        uncentre @ beta,
        (uncentre @ root) @ (uncentre @ root).T,
        df_resid=joint.nobs - len(beta),
        nobs=joint.nobs,
        test_df=df,
        nuisance={"sigma2": variance * scale[y] ** 2},
        extras={
            "sigma": float(np.sqrt(variance) * scale[y]),
            "r_squared": float(1 - variance / covariance[y, y]),
            "_centred": (centre, beta, root),
        },
    )
