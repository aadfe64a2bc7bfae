"""Finding methods by name, and listing them."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from fcs import hooks
from fcs.errors import FcsError, FcsTypeError, FcsValueError, listed, suggestion
from fcs.kit import Method
from fcs.methods.estimators import FunctionMethod

_FAMILIES = (
    *("normal", "matching", "categorical", "trees"),
    *("lasso", "matching_variants", "not_at_random", "multilevel", "censoring"),
)
_BUILT_INS = tuple(f"fcs.methods.{family}" for family in _FAMILIES)
_NEAREST = {
    "panimpute": "Use '2l.pan', which fits the same model one column at a time.",
    "jomoimpute": "Use '2l.pan' for numeric columns, with '2l.bin' for binary ones.",
}

_COLUMNS = ["method", "plugin", "kinds", "abilities", "options", "problem"]


def as_method(offered: Method | Callable[..., Any]) -> Method:
    """Accept a `Method`, a subclass of it, or a plain function."""
    if isinstance(offered, type) and issubclass(offered, Method):
        return offered()
    if isinstance(offered, Method):
        return offered
    if callable(offered):
        return FunctionMethod(offered)
    raise FcsTypeError(f"A method must be a name, a function or an fcs.Method, not {offered!r}.")


def is_built_in(origin: str) -> bool:
    return origin in _BUILT_INS


def qualified(name: str, origin: str) -> str:
    """The name that tells a method from others of the same name: ``fcs-counts:poisson``."""
    return f"{origin.partition(' (')[0]}:{name}"


def method_of(name: str, offered: Any, origin: str) -> Method:
    """Like `as_method`, for what the plugin `origin` offers under `name`."""
    try:
        return as_method(offered)
    except Exception as error:
        raise FcsTypeError(f"Plugin {origin!r} offers an unusable {name!r}. {error}") from error


class Registry:
    """The methods that are installed now: `offers` holds each name's (method, plugin) claims."""

    def __init__(self) -> None:
        offers = hooks.ask("fcs_methods", _BUILT_INS)
        self.failed = offers.failed
        self.offers: dict[str, list[tuple[Any, str]]] = {}
        for name, offered, origin in offers.entries:
            self.offers.setdefault(str(name), []).append((offered, origin))

    def find(self, name: str) -> tuple[Method, str]:
        """Return the method called `name`, and the plugin that it came from.

        A built-in keeps its name against any plugin. A name that two plugins claim is refused.
        """
        claims = self.offers.get(name) or self._qualified_claims(name)
        if not claims:
            bare = name.removeprefix("mice.impute.")
            nearest = _NEAREST.get(bare.lower().replace("_", "")) or suggestion(bare, self.offers)
            raise FcsValueError(
                " ".join([f"There is no method {name!r}.", nearest, *self.failed.values()])
            )
        offered, origin = claims[0]
        if len(claims) > 1:
            if not is_built_in(origin):
                raise FcsValueError(self.clash(name))
            hooks.warn_once(self.clash(name))
        return method_of(name, offered, origin), origin

    def _qualified_claims(self, given: str) -> list[tuple[Any, str]]:
        name = given.rpartition(":")[2]
        return [one for one in self.offers.get(name, ()) if qualified(name, one[1]) == given][:1]

    def clash(self, name: str) -> str:
        """Say who claims `name`, and how to ask for each."""
        origins = [origin for _, origin in self.offers[name]]
        plugins = [origin for origin in origins if not is_built_in(origin)] or origins
        names = " or ".join(repr(qualified(name, origin)) for origin in plugins)
        if is_built_in(origins[0]):
            return (
                f"The name {name!r} is claimed by {listed(plugins)}, but means the built-in "
                f"method. For the plugin's, ask for {names}."
            )
        return f"The name {name!r} is claimed by {listed(plugins)}. Ask for {names}."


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
                method = method_of(name, offered, origin)
                abilities = tuple(sorted(method.abilities))
                described = tuple(method.kinds), abilities, method.option_values
            except FcsError as error:
                described, problem = ((), (), {}), str(error)
            rows.append((shown, "fcs" if is_built_in(origin) else origin, *described, problem))
    rows += [("", origin, (), (), {}, why) for origin, why in registry.failed.items()]
    return pd.DataFrame(rows, columns=_COLUMNS).set_index("method")
