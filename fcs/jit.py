"""The decorators that hold Numba's options, and the key of its cache on disk.

Numba keys a cached kernel on its own file, but compiles into it the helpers that it calls from
other files. So the key here also holds every kernel source of fcs and of the kernel's own package.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_PART_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SUMMING = {"reassoc", "contract"}
_DECORATOR = re.compile(rb"\n@[\w.]*(kernel|part|inlined)\b")


@functools.cache
def _sources_digest(package: str) -> bytes:
    """Hash the files of an imported package that use these decorators or Numba itself.

    They are read when its first kernel is defined, so a later edit cannot label the old code.
    """
    digest = hashlib.sha256()
    for root in getattr(sys.modules.get(package), "__path__", ()):
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(filter(str.isidentifier, set(subfolders) - {"__pycache__"}))
            for name in sorted(name for name in names if name.endswith(".py")):
                with contextlib.suppress(OSError):  # Such as an editor's dangling link.
                    source = Path(folder, name).read_bytes()
                    if b"numba" in source or _DECORATOR.search(source):
                        digest.update(source)
    return digest.digest()


def _cached(function: F, fastmath: set[str] | bool) -> F:
    package = (function.__globals__.get("__package__") or "").partition(".")[0]
    try:
        compiled: Any = numba.njit(cache=True, fastmath=fastmath, **_OPTIONS)(function)
        # Numba has no public way to add to the stamp. It discards an index whose stamp differs.
        index = compiled._cache._cache_file
        index._source_stamp = index._source_stamp, _sources_digest("fcs"), _sources_digest(package)
    except (RuntimeError, AttributeError):  # No folder can be written, or there is no such stamp.
        compiled = numba.njit(fastmath=fastmath, **_OPTIONS)(function)
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Compile `function` on first use, cached, without the GIL and in strict arithmetic.

    It is compiled again after any change to its own file, or to a file of its package or of fcs
    that holds kernels. Constants are frozen when it compiles, so keep them in such a file.
    """
    return _cached(function, False)


def summing_kernel(function: F) -> F:
    """Like `kernel`, but sums may be reordered so that they use vector instructions."""
    return _cached(function, _SUMMING)


def part(function: F) -> F:
    """What only kernels call. It compiles faster than one, and is cached within them."""
    return cast(F, numba.njit(fastmath=False, **_PART_OPTIONS)(function))


def inlined(function: F) -> F:
    """A part that is copied into its callers, where a call would count its arrays' references."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))
