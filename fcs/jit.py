"""The one decorator that holds Numba's options."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def _compile(function: F, fastmath: set[str] | bool) -> F:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No cache folder can be written.
        return cast(F, numba.njit(**options)(function))


def kernel(function: F) -> F:
    """Compile `function` on first use, cached, without the GIL and in strict arithmetic.

    Numba's cache watches one file, so a kernel may call only kernels of its own module.
    """
    return _compile(function, False)


def summing_kernel(function: F) -> F:
    """Like `kernel`, but sums may be reordered so that they use vector instructions."""
    return _compile(function, {"reassoc", "contract"})
