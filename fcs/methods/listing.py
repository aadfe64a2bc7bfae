"""A table of the installed methods."""

import inspect
from typing import Any

import pandas as pd

from fcs.errors import FcsError
from fcs.kit import FunctionMethod, Method
from fcs.methods.registry import Registry, is_built_in, method_of, qualified

_COLUMNS = ["method", "plugin", "kinds", "abilities", "options", "problem"]


def list_methods() -> pd.DataFrame:
    """List the installed methods, by the name that `mice` takes for each, built-ins first.

    `plugin` is "fcs" or the distribution and module that offer the method, `kinds` are the columns
    that it imputes, `abilities` what it promises, and `options` a dict with their defaults.
    `problem` is empty unless the name clashes or the method is unusable. A plugin that could not be
    loaded has a row with an empty name.
    """
    registry = Registry()
    rows = []
    for name, claims in registry.offers.items():
        for offered, origin in claims:
            keeps_name = len(claims) == 1 or is_built_in(origin)
            shown = name if keeps_name else qualified(name, origin)
            problem = "" if keeps_name else registry.clash(name)
            try:
                described = _described(method_of(name, offered, origin))
            except FcsError as error:
                described, problem = ((), (), {}), str(error)
            rows.append((shown, "fcs" if is_built_in(origin) else origin, *described, problem))
    rows += [("", origin, (), (), {}, why) for origin, why in registry.failed.items()]
    return pd.DataFrame(rows, columns=_COLUMNS).set_index("method")


def _described(method: Method) -> tuple[tuple[str, ...], tuple[str, ...], dict[str, Any]]:
    if isinstance(method, FunctionMethod):
        parameters = inspect.signature(method.function).parameters
        given = {
            name: one.default for name, one in parameters.items() if one.default is not one.empty
        }
        options = {name: given.get(name) for name in method.option_names}
    else:
        options = {name: getattr(method, name, None) for name in method.option_names}
    return tuple(method.kinds), tuple(sorted(method.abilities)), options
