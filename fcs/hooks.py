"""The plugin hooks, and the loading of whoever implements them."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module, metadata
from typing import Any

import pluggy

from fcs.errors import FcsValueError, suggestion, warn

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


_HOOKS = [name for name in vars(Hooks) if name.startswith("fcs_")]
# A plugin that calls sys.exit on import must not end the user's program.
_FAULTS = (Exception, SystemExit)


@dataclass
class Offers:
    """What the plugins answer to one hook.

    `entries` holds (key, value, plugin name), built-ins first. `failed` holds a sentence for each
    plugin that could not be loaded or asked, by its name.
    """

    entries: list[tuple[Any, Any, str]] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


class _Plugins:
    """The plugins of this process, loaded on first use, and their answers so far."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.manager = pluggy.PluginManager("fcs")
        self.manager.add_hookspecs(Hooks)
        self.is_loaded = False
        self.failed: dict[str, str] = {}
        self.answers: dict[str, Offers] = {}
        self.told: set[str] = set()

    def load(self) -> None:
        if self.is_loaded:
            return
        self.is_loaded = True  # Set first, because a plugin may use fcs as it is imported.
        try:
            for entry in metadata.entry_points(group="fcs"):
                self._load(entry)
        except KeyboardInterrupt:
            self.is_loaded = False
            raise

    def _load(self, entry: metadata.EntryPoint) -> None:
        name = f"{entry.dist.name if entry.dist else entry.name} ({entry.value})"
        try:
            if not self.manager.has_plugin(name):
                self.add(entry.load(), name)
        except _FAULTS as error:
            self.failed[name] = f"Plugin {name!r} could not be loaded: {_described(error)}."
            self.answers.clear()

    def add(self, plugin: object, name: str | None) -> None:
        """Register all of a plugin's hooks, or none."""
        for attribute in dir(plugin):
            marks = self.manager.parse_hookimpl_opts(plugin, attribute)
            hook = marks and (marks.get("specname") or attribute)
            if marks and hook not in _HOOKS and not marks.get("optionalhook"):
                raise FcsValueError(f"There is no hook {hook!r}. {suggestion(hook, _HOOKS)}")
        self.answers.clear()
        try:
            self.manager.register(plugin, name)
        except pluggy.PluginValidationError as error:
            if self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            raise FcsValueError(" ".join(str(error).split())) from None

    def ask(self, hook: str, built_ins: Sequence[str]) -> Offers:
        for module in built_ins:
            if not self.manager.has_plugin(module):
                self.add(import_module(module), module)
        offers = Offers(failed=dict(self.failed))
        implementations = getattr(self.manager.hook, hook).get_hookimpls()
        for one in sorted(implementations, key=lambda one: one.plugin_name not in built_ins):
            name = one.plugin_name
            try:
                answer = dict(one.function() or {})
            except _FAULTS as error:
                offers.failed[name] = f"Plugin {name!r} failed in {hook}: {_described(error)}."
            else:
                offers.entries += [(key, value, name) for key, value in answer.items()]
        return offers


_plugins = _Plugins()


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")


def register_plugin(plugin: object, name: str | None = None) -> None:
    """Add a module or object with `hookimpl` functions, without installing a package."""
    with _plugins.lock:
        _plugins.load()
        if _plugins.manager.is_registered(plugin) or _plugins.manager.has_plugin(name or ""):
            raise FcsValueError(f"Plugin {name or plugin!r} is registered already.")
        _plugins.add(plugin, name)


def unregister_plugin(plugin: object) -> None:
    """Undo `register_plugin`."""
    with _plugins.lock:
        if not _plugins.manager.is_registered(plugin):
            raise FcsValueError(f"Plugin {plugin!r} is not registered.")
        _plugins.manager.unregister(plugin)
        _plugins.answers.clear()


def warn_once(message: str) -> None:
    """Warn of a plugin's fault, the first time in this process only."""
    if message not in _plugins.told:
        _plugins.told.add(message)
        warn(message)


def ask(hook: str, built_ins: Sequence[str]) -> Offers:
    """Call `hook` on the modules named in `built_ins` and on every plugin, each on its own.

    The answers are kept until a plugin is added or removed.
    """
    with _plugins.lock:
        _plugins.load()
        if hook not in _plugins.answers:
            _plugins.answers[hook] = _plugins.ask(hook, built_ins)
        offers = _plugins.answers[hook]
    for failure in offers.failed.values():
        warn_once(f"{failure} The other plugins still work.")
    return offers
