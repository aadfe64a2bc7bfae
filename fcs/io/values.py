"""Values to JSON and back. What JSON lacks is written as ``{tag: [arguments]}``.

A tag chooses among the functions listed here, so a file can name nothing else to call or import.
"""

import json
import math
from collections.abc import Callable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np

from fcs.data.frames import unwrapped
from fcs.engine.plan.rules import Passive, Squeeze, squeeze
from fcs.io.archive import Shelf
from fcs.io.columns import BUILDERS, Parts, parts_of
from fcs.io.scalars import SCALARS
from fcs.results.absent import Absent

_TAGS = {kind: tag for tag, (kind, *_) in SCALARS.items()}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MODELS = ("lm", "glm", "coxph")


def refuse(value: Any) -> Any:
    raise TypeError(f"objects of the type {type(value).__name__}")


class Encoder:
    """Describes values, with their arrays on `shelf`; `stand_in` replaces an unknown object."""

    def __init__(self, shelf: Shelf, stand_in: Callable[[Any], Any] = refuse) -> None:
        self._shelf, self._stand_in = shelf, stand_in

    def __call__(self, value: Any) -> Any:
        kind, value = type(value), unwrapped(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, list | KeysView | ValuesView):
            return [self(item) for item in value]
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            tag = "set" if isinstance(value, set) else "frozenset"
            return {tag: sorted(map(self, value), key=json.dumps)}
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
            return {"array": [self._shelf.add(value)]}
        if isinstance(value, np.ndarray):
            return self._objects(value.astype(object, copy=False))
        if parts := _parts(value):
            return {parts[0]: [self(part) for part in parts[1:]]}
        other = self._stand_in(value)
        if isinstance(other, Absent):
            return {"absent": [other.number, other.name, self(other.options)]}
        return self(other)

    def _objects(self, array: np.ndarray) -> Any:
        """Describe each distinct object once."""
        places: dict[Any, int] = {}
        distinct: list[Any] = []
        codes = np.empty(array.size, np.int64)
        for at, item in enumerate(array.flat):
            is_plain = item is None or type(item) is str
            node = item if is_plain else self(item)
            key = item if is_plain else (repr(node),)
            if key not in places:
                places[key] = len(distinct)
                distinct.append(node)
            codes[at] = places[key]
        small = codes.astype(np.min_scalar_type(len(distinct))).reshape(array.shape)
        return {"objects": [distinct, self(small)]}


def _parts(value: Any) -> Parts | None:
    if tag := _TAGS.get(type(value)):
        return tag, *SCALARS[tag][1](value)
    if isinstance(value, tuple):
        return "tuple", *value
    if isinstance(value, Mapping):
        return "dict", *map(list, value.items())
    if isinstance(value, np.generic):
        plain = value.view(np.int64) if value.dtype.kind in "mM" else value
        is_wide = isinstance(plain.item(), np.generic)
        return "number", np.asarray(value) if is_wide else plain.item(), value.dtype.name
    if isinstance(value, Squeeze):
        return "squeeze", value.lower, value.upper
    if isinstance(value, Passive):
        return "passive", value.function, value.uses
    if (
        type(value).__module__.startswith("fcs.models.analysis.")
        and getattr(value, "name", "") in _MODELS
    ):
        options = {**vars(value.arguments), **value.options()}
        given = {name: option for name, option in options.items() if option is not None}
        return "model", value.name, value.formula, given
    return parts_of(value)


def _number(value: Any, dtype: str) -> Any:
    if isinstance(value, str | bytes):
        return np.str_(value) if isinstance(value, str) else np.bytes_(value)
    if np.dtype(dtype).kind not in "biufcmM":
        raise ValueError(f"it has a number of the type {dtype!r:.40}")
    return np.array(value).astype(dtype)[()]


def _model(name: str, formula: str, options: dict[str, Any]) -> Any:
    from fcs.models.analysis.cox import coxph
    from fcs.models.analysis.generalized import glm
    from fcs.models.analysis.regression import lm

    makers: dict[str, Any] = dict(zip(_MODELS, (lm, glm, coxph), strict=True))
    return makers[name](formula, **options)


def _objects(distinct: list[Any], codes: np.ndarray) -> np.ndarray:
    return np.fromiter(distinct, object, len(distinct))[codes.ravel()].reshape(codes.shape)


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{tag: build for tag, (*_, build) in SCALARS.items()},
    **BUILDERS,
    "dict": lambda *pairs: dict(pairs),
    "objects": _objects,
    "number": _number,
    "squeeze": squeeze,
    "passive": Passive,
    "model": _model,
    "absent": Absent,
}


class Decoder:
    """Makes values from their descriptions. An array serves once, so a file cannot multiply it."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = dict(enumerate(arrays))

    @property
    def n_unused(self) -> int:
        """The number of arrays that no description has named."""
        return len(self._arrays)

    def __call__(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, described),) = node.items()
        arguments: Iterator[Any] = map(self, described)
        if tag == "array":
            return self._arrays.pop(*arguments)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](arguments)
        if tag not in _BUILDERS:
            raise ValueError(f"it has a value of the unknown kind {tag!r:.40}")
        return _BUILDERS[tag](*arguments)
