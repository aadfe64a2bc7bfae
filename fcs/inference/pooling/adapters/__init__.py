"""From fitted objects to `Estimates`, through the hook ``fcs_adapters``."""

import sys
from collections.abc import Callable
from typing import Any

from fcs import hooks
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.inference.pooling.estimates import Estimates

_BUILT_INS = [f"{__name__}.{name}" for name in ("own", "for_statsmodels", "for_lifelines")]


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
