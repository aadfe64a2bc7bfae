"""The user's functions in a run that was loaded: a file holds their names, and never code."""

import dataclasses
import datetime
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.choices import method_name
from fcs.engine.plan.rules import Passive
from fcs.engine.record import Record
from fcs.errors import FcsValueError, listed, unknown_column, unknown_keyword, warn
from fcs.kit import Method

_LONGEST_OPTION = 300


@dataclass(frozen=True, repr=False)
class Placeholder:
    """Stands for the object with this `number` among those that were left out of a file.

    `options` are those of `options_of`, or None if the file does not record them.
    """

    number: int
    name: str
    options: tuple[tuple[str, str], ...] | None = None

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise FcsValueError(f"A file holds no code, so pass {self.name} to fcs.load again.")


def options_of(value: Any) -> tuple[tuple[str, str], ...]:
    """Spell the options of a `Method`, an estimator or a partial, where they are not defaults."""
    if isinstance(value, functools.partial):
        given = {
            **{f"argument {at}": one for at, one in enumerate(value.args, 1)},
            **value.keywords,
        }
        return tuple(sorted((name, _spell(one)) for name, one in given.items()))
    if isinstance(value, Method):
        given = {
            one.name: getattr(value, one.name) for one in dataclasses.fields(value) if one.init
        }
    elif hasattr(value, "get_params") and not isinstance(value, type):
        given = value.get_params(deep=False)
    else:
        return ()
    parameters = inspect.signature(type(value)).parameters
    defaults = {name: _spell(one.default) for name, one in parameters.items()}
    spelled = ((name, _spell(one)) for name, one in given.items())
    return tuple(sorted(pair for pair in spelled if pair not in defaults.items()))


def _spell(value: Any) -> str:
    """Text that is the same for equal values, in any process and version of NumPy."""
    if isinstance(value, np.ndarray | np.generic | pd.Series | pd.Index | pd.DataFrame):
        value = np.asarray(value).tolist()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | int | float | datetime.date | datetime.timedelta | None):
        return repr(value)
    if isinstance(value, Mapping | Set):
        entries = value.items() if isinstance(value, Mapping) else value
        text = f"{{{', '.join(sorted(map(_spell, entries)))}}}"
    elif isinstance(value, list | tuple | range):
        text = f"[{', '.join(map(_spell, value))}]"
    else:
        options = ", ".join(map("=".join, options_of(value)))
        text = method_name(value) + f"({options})" * bool(options)
    if len(text) <= _LONGEST_OPTION:
        return text
    return f"{text[:40]}... (digest {hashlib.sha256(text.encode()).hexdigest()[:16]})"


def _check_options(placeholder: Placeholder, value: Any) -> None:
    if placeholder.options is None:
        return
    saved, given = dict(placeholder.options), dict(options_of(value))
    if names := [name for name in saved | given if saved.get(name) != given.get(name)]:
        before, now = (
            ", ".join(
                f"{name}={own[name]}" if name in own else f"the default {name}" for name in names
            )
            for own in (saved, given)
        )
        raise FcsValueError(
            f"The run's {placeholder.name} was saved with {before}, not {now}. fcs.load takes back "
            "functions and other objects, but changes no setting."
        )


def _entries(value: Any) -> Mapping[Any, Any]:
    """The parts of a setting that may hold objects, by key or by position."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Passive):
        return vars(value)
    if isinstance(value, pd.Series) and value.dtype == object:
        return dict(value.items())
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return dict(enumerate(value)) if is_objects or isinstance(value, list | tuple) else {}


def _placeholders_in(value: Any) -> Iterator[Placeholder]:
    if isinstance(value, Placeholder):
        yield value
    for part in _entries(value).values():
        yield from _placeholders_in(part)


def check_present(settings: Settings) -> None:
    """Raise unless every function that the run used is at hand."""
    lacking = {name: list(_placeholders_in(own)) for name, own in settings.as_keywords().items()}
    if names := [name for name, found in lacking.items() if found]:
        functions = dict.fromkeys(one.name for name in names for one in lacking[name])
        raise FcsValueError(
            f"This run used {listed(functions)}, and a file holds no code. Load it with "
            f"fcs.load(path, {', '.join(f'{name}=...' for name in names)}), as given to mice."
        )


def fill_placeholders(record: Record, given: Mapping[str, Any]) -> Record:
    """Put the objects in the arguments `given` where the saved arguments lack them."""
    saved, found = record.settings.as_keywords(), dict[Placeholder, Any]()
    for name, value in given.items():
        if name not in saved:
            raise unknown_keyword(name, saved, "load(), for this file,")
        for placeholder, own in _match(saved[name], value, name):
            if method_name(own) == placeholder.name:
                _check_options(placeholder, own)
            found[placeholder] = own
    for placeholder, value in found.items():
        if (name := method_name(value)) != placeholder.name:
            warn(f"The run was saved with {placeholder.name}, but is loaded with {name}.")
    if not found:
        return record
    settings = _replace(vars(record.settings), found)
    method = _replace(record.outline.method, found)
    outline = dataclasses.replace(record.outline, method=method)
    return dataclasses.replace(record, settings=Settings(**settings), outline=outline)


def _match(saved: Any, given: Any, argument: str) -> Iterator[tuple[Placeholder, Any]]:
    if isinstance(saved, Placeholder) and not isinstance(given, str | Passive | Mapping | None):
        yield saved, given
        return
    ours, theirs = _entries(saved), _entries(given)
    if isinstance(saved, Placeholder) and isinstance(given, Mapping):
        ours = dict.fromkeys(given, saved)
    elif callable(given) and not isinstance(saved, Passive):
        theirs = {key: given for key, part in ours.items() if isinstance(part, Placeholder)}
    if ours and theirs:
        for key, part in theirs.items():
            if key not in ours:
                raise unknown_column(key, ours, f"Unlike the saved run's, {argument}")
            yield from _match(ours[key], part, argument)
    elif not _is_same(saved, given):
        raise FcsValueError(
            f"The run was saved with {saved!r:.80} in {argument}, not {given!r:.80}. fcs.load "
            "takes back functions and other objects, but changes no setting."
        )


def _is_same(saved: Any, given: Any) -> bool:
    if isinstance(saved, np.ndarray | pd.Index | pd.Series | pd.DataFrame):
        return np.array_equal(saved, given)
    return repr(saved) == repr(given)


def _replace(value: Any, found: Mapping[Placeholder, Any]) -> Any:
    if isinstance(value, Placeholder):
        return found.get(value, value)
    if not any(_placeholders_in(value)):
        return value
    parts = {key: _replace(part, found) for key, part in _entries(value).items()}
    if isinstance(value, Passive):
        return Passive(**parts)
    if isinstance(value, pd.Series | Mapping):
        return parts
    return tuple(parts.values()) if isinstance(value, tuple) else list(parts.values())
