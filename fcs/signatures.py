"""Errors for keywords that a function does not take, R's spellings above all."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

from fcs.errors import FcsTypeError, suggestion

P = ParamSpec("P")
R = TypeVar("R")


def snake_case(name: str) -> str:
    """Spell R's ``predictorMatrix`` or ``conf.int`` as Python does."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).replace(".", "_").lower()


def unknown_keyword(given: str, known: Collection[str], taker: str) -> FcsTypeError:
    """Build the error for a keyword that `taker` lacks, with the right name if there is one."""
    spelt = snake_case(given)
    # R completes abbreviations, so scripts say `meth=` and `pred=`.
    meant = [spelt] if spelt in known else [name for name in known if name.startswith(spelt)]
    cure = f"Use {meant[0]!r}." if meant else suggestion(spelt, known)
    return FcsTypeError(f"{taker} takes no argument {given!r}. {cure}")


def names_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` answer an unknown keyword with `unknown_keyword`."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for given in kwargs:
            if given not in known:
                raise unknown_keyword(given, known, f"{function.__name__}()")
        return function(*args, **kwargs)

    return checked
