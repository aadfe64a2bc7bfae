"""The plugin hooks, and the loading of whoever implements them."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module, metadata
from typing import Any

import pluggy

from fcs.errors import warn

hookspec = pluggy.HookspecMarker("fcs")
hookimpl = pluggy.HookimplMarker("fcs")


class Hooks:
    """What a module in the entry-point group ``fcs`` may implement."""

    @hookspec
    def fcs_methods(self) -> Mapping[str, Any] | None:
        """Return imputation methods by name: functions, or instances of `fcs.Method`."""

    @hookspec
    def fcs_adapters(self) -> Mapping[Any, Any] | None:
        """Return, by class of fitted object, the function that makes it ready for pooling."""


@dataclass
class Offers:
    """What the plugins answer to one hook.

    `entries` holds (key, value, plugin name), built-ins first. `failures` holds a sentence for
    each plugin that could not be loaded or asked.
    """

    entries: list[tuple[Any, Any, str]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@functools.cache
def _loaded() -> tuple[pluggy.PluginManager, list[str]]:
    manager = pluggy.PluginManager("fcs")
    manager.add_hookspecs(Hooks)
    failures = []
    for entry in metadata.entry_points(group="fcs"):
        name = entry.dist.name if entry.dist else entry.name
        try:
            manager.register(entry.load(), f"{name} ({entry.module})")
        except Exception as error:
            failures.append(f"Plugin {name!r} could not be loaded: {error!r}.")
            warn(failures[-1] + " The other plugins still work.")
    return manager, failures


def register_plugin(plugin: object, name: str | None = None) -> None:
    """Add a module or object with `hookimpl` functions, without installing a package."""
    _loaded()[0].register(plugin, name)


def unregister_plugin(plugin: object) -> None:
    """Undo `register_plugin`."""
    _loaded()[0].unregister(plugin)


def ask(hook: str, built_ins: Sequence[str]) -> Offers:
    """Call `hook` on the modules named in `built_ins` and on every plugin, each on its own."""
    manager, failures = _loaded()
    for module in built_ins:
        if not manager.has_plugin(module):
            plugin = import_module(module)
            with suppress(ValueError):  # Another thread was first.
                manager.register(plugin, module)
    offers = Offers(failures=list(failures))
    implementations = getattr(manager.hook, hook).get_hookimpls()
    for one in sorted(implementations, key=lambda one: one.plugin_name not in built_ins):
        try:
            answer = dict(one.function() or {})
        except Exception as error:
            offers.failures.append(f"Plugin {one.plugin_name!r} failed in {hook}: {error!r}.")
            warn(offers.failures[-1] + " The other plugins still work.")
        else:
            offers.entries += [(key, value, one.plugin_name) for key, value in answer.items()]
    return offers
