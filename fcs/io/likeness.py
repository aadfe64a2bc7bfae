"""Telling whether a checkpoint was made with the same functions and objects."""

import datetime
import dis
import functools
import re
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

_SCALARS = int | float | str | bytes | datetime.date | datetime.timedelta | np.generic | None
_COLLECTIONS = tuple | list | set | frozenset | dict | np.ndarray | pd.Series | pd.DataFrame
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1] / "_")[:-1], "<frozen")
_DEEPEST_ATTRIBUTE = 3


class Likeness:
    """What tells one function or object from another, in any process.

    That is its code, its attributes, and the values that it closes over or reads as globals. Of
    an object among the latter only the attributes that the code reads count, since any use
    changes a logger or a generator.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        name = getattr(value, "__qualname__", getattr(value, "__name__", type(value).__qualname__))
        if id(value) in self._seen or isinstance(value, type | types.ModuleType):
            return name
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _read_by(value)]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if hasattr(value, "__array__"):
            return np.asarray(value)
        if hasattr(value, "py_func"):  # Numba's, whose other attributes change as it compiles.
            return value.py_func
        methods = [
            one
            for kind in type(value).__mro__
            for key, one in vars(kind).items()
            if _is_users(one) and (key == "__call__" or not key.startswith("__"))
        ]
        return [name, getattr(value, "__dict__", None), *methods]


def _is_users(value: Any) -> bool:
    """Whether `value` is a function from outside fcs and the installed libraries."""
    if not isinstance(value, types.FunctionType):
        return False
    file = value.__code__.co_filename
    return not (file.startswith(_LIBRARIES) or re.search("(site|dist)-packages", file))


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Comprehensions and inner functions have code of their own."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes_in(inner)


def _read_by(function: types.FunctionType) -> list[Any]:
    known, codes = function.__globals__, list(_codes_in(function.__code__))
    names = [name for code in codes for name in code.co_names]
    values = [known[name] for name in names if name in known]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    steps = (step for code in codes for step in dis.get_instructions(code))
    written = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    attributes = [name for name in dict.fromkeys(names) if name not in written]

    def compared(value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, types.FunctionType):
            if value.__globals__ is known or _is_users(value):
                yield value
        elif isinstance(value, _SCALARS | _COLLECTIONS | functools.partial):
            yield value
        elif depth < _DEEPEST_ATTRIBUTE:
            own = getattr(value, "__dict__", {})
            for name in (name for name in attributes if name in own):
                yield from compared(own[name], depth + 1)

    return [found for value in values for found in compared(value, 0)]
