"""A run that saves itself as it goes, and takes up its own file again."""

import dataclasses
import datetime
import dis
import functools
import hashlib
import json
import re
import sqlite3
import sysconfig
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fcs.engine.record import Record
from fcs.errors import FcsValueError
from fcs.io import runs
from fcs.io.atomic import writable
from fcs.io.serialization import ArrayWriter, Encoder

_SCALARS = int | float | str | bytes | datetime.date | datetime.timedelta | np.generic | None
_COLLECTIONS = tuple | list | set | frozenset | dict | np.ndarray | pd.Series | pd.DataFrame
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1] / "_")[:-1], "<frozen")
_DEEPEST_ATTRIBUTE = 3


class Checkpoint:
    """The file of the run that starts as `fresh`; `arguments` are those that it does not hold."""

    def __init__(self, path: Any, fresh: Record, arguments: list[Any]) -> None:
        self._path, self._fresh = writable(path, "checkpoint"), fresh
        self._identity = {
            "data": _digest(lambda writer: runs.describe_data(fresh.data, Encoder(writer))),
            "arguments": _digest(
                lambda writer: Encoder(writer, _Fingerprint())([vars(fresh.settings), *arguments])
            ),
        }

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from the file, by a lock that ends if the process is killed.

        SQLite's is the standard library's one lock that holds on every system, between threads as
        between processes, and that forked workers do not inherit. Its empty file stays, since
        deleting it would let two runs lock different files of one name.
        """
        lock = self._path.with_name(f".{self._path.name[:200]}.lock")
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(closing(sqlite3.connect(lock, timeout=0.1)))
                connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.Error as error:
                # A folder that is read-only, or that has no locks, must not stop a lone run.
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    raise FcsValueError(
                        f"The checkpoint {str(self._path)!r} is in use by a run that is still "
                        "going. Wait for it, stop it, or give this run a checkpoint of its own."
                    ) from None
            yield

    def found(self, most: int) -> Record | None:
        """Return the run as far as it got, unless there is no file; it may have `most` sweeps."""
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        try:
            record, manifest = runs.read(self._path)
        except FcsValueError as error:
            raise FcsValueError(f"The checkpoint is left as it is: {error}") from None
        if why := self._mismatch(manifest, most):
            raise FcsValueError(
                f"The checkpoint {str(self._path)!r} {why}, so it is neither resumed nor "
                "overwritten. Delete it, or give another name; fcs.load opens it as it is."
            )
        fresh = self._fresh
        own = {name: getattr(fresh, name) for name in ("data", "settings", "outline", "flavour")}
        return dataclasses.replace(record, **own)

    def _mismatch(self, manifest: dict[str, Any], most: int) -> str:
        if "checkpoint" not in manifest:
            return "was written by Mids.save"
        if manifest["fcs"] != runs.release():
            return f"is from fcs {manifest['fcs']}"
        for name, digest in self._identity.items():
            if manifest["checkpoint"].get(name) != digest:
                return f"belongs to a run with other {name}"
        if manifest["iteration"] > most:
            return f"has run {manifest['iteration']} iterations, which is more than maxit"
        return "lacks a method's state" if None in manifest["state"] else ""

    def save(self, record: Record) -> None:
        runs.save(record, self._path, checkpoint=self._identity)


def _digest(describe: Callable[[ArrayWriter], Any]) -> str:
    digest = hashlib.sha256()
    writer = ArrayWriter(digest.update)
    digest.update(json.dumps([describe(writer), writer.shapes]).encode())
    return digest.hexdigest()


class _Fingerprint:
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
