"""Imputation from the lasso."""

from fcs.kit import Method, hookimpl
from fcs.methods.lasso.methods import LassoLogreg, LassoNorm, LassoSelectLogreg, LassoSelectNorm


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {
        "lasso.norm": LassoNorm(),
        "lasso.logreg": LassoLogreg(),
        "lasso.select.norm": LassoSelectNorm(),
        "lasso.select.logreg": LassoSelectLogreg(),
    }
