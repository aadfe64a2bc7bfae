"""Imputation of counts for fcs: `poisson`, `negbin`, `zip` and `zinb`."""

import fcs
from fcs_counts.methods import NegativeBinomial, Poisson, Zinb, Zip

__all__ = ["NegativeBinomial", "Poisson", "Zinb", "Zip"]


@fcs.hookimpl
def fcs_methods() -> dict[str, fcs.Method]:
    return {"poisson": Poisson(), "negbin": NegativeBinomial(), "zip": Zip(), "zinb": Zinb()}
