"""Finding methods by name."""

from collections.abc import Callable
from typing import Any

from fcs import hooks
from fcs.errors import FcsTypeError, FcsValueError, listed, suggestion
from fcs.methods.base import FunctionMethod, Method

_BUILT_INS = tuple(f"fcs.methods.{family}" for family in ("normal", "matching", "categorical"))


def as_method(offered: Method | Callable[..., Any]) -> Method:
    """Accept a `Method`, a subclass of it, or a plain function."""
    if isinstance(offered, type) and issubclass(offered, Method):
        return offered()
    if isinstance(offered, Method):
        return offered
    if callable(offered):
        return FunctionMethod(offered)
    raise FcsTypeError(f"A method must be a name, a function or an fcs.Method, not {offered!r}.")


class Registry:
    """The methods that are installed now."""

    def __init__(self) -> None:
        offers = hooks.ask("fcs_methods", _BUILT_INS)
        self._failures = offers.failures
        self.offers: dict[str, list[tuple[Any, str]]] = {}
        for name, offered, origin in offers.entries:
            self.offers.setdefault(name, []).append((offered, origin))

    def find(self, name: str) -> tuple[Method, str]:
        """Return the method called `name`, and the plugin that it came from."""
        if name not in self.offers:
            hint = " ".join([suggestion(name, self.offers), *self._failures])
            raise FcsValueError(f"There is no method {name!r}. {hint}")
        (offered, origin), *others = self.offers[name]
        if others:
            raise FcsValueError(
                f"The name {name!r} is claimed by {listed(o for _, o in self.offers[name])}. "
                "Remove one plugin, or pass the method itself instead of its name."
            )
        return as_method(offered), origin
