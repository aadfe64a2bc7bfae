"""The errors and warnings of fcs, and the phrases that their messages share."""

import difflib
import functools
import inspect
import operator
import re
import sys
import threading
import unicodedata
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

_PACKAGE = str(Path(__file__).parent / "_")[:-1]
_MOST_CHOICES, _MOST_PROBLEMS = 12, 100
_KEYS = "qwertyuiop asdfghjkl zxcvbnm"


class FcsError(Exception):
    """Base of every error that fcs raises."""


class FcsValueError(FcsError, ValueError):
    """An argument, or the data, holds a value that cannot be used."""


class FcsTypeError(FcsError, TypeError):
    """An argument, or a column, is of a type that cannot be used."""


class FcsWarning(UserWarning):
    """Base of every warning that fcs gives."""


class Problems:
    """Gathers the errors raised in ``with problems:`` blocks, so that one error can name all."""

    def __init__(self) -> None:
        self.errors: list[FcsError] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, FcsError):
            self.errors.append(error)
        return isinstance(error, FcsError)

    def as_one(self) -> FcsError:
        """Return an error of the first one's type, with a line for each."""
        if len(self.errors) == 1:
            return self.errors[0]
        lines = list(dict.fromkeys(map(str, self.errors)))
        if len(lines) > _MOST_PROBLEMS:
            lines[_MOST_PROBLEMS:] = [f"And {len(lines) - _MOST_PROBLEMS} more."]
        return type(self.errors[0])("\n".join(lines))

    def raise_all(self) -> None:
        if self.errors:
            raise self.as_one()


@contextmanager
def error_context(culprit: str) -> Iterator[None]:
    """Turn any failure of the code that a user or a plugin supplied into an error that names it."""
    try:
        yield
    except FcsError as error:
        raise type(error)(f"{culprit} failed. {error}") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:
        raise FcsValueError(f"{culprit} raised {type(error).__name__}: {error}") from error


def warn(message: str) -> None:
    """Give an `FcsWarning` that points at the first caller outside fcs."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FcsWarning, stacklevel=level)


class HeldWarning(NamedTuple):
    """A warning that was held back, and the line that gave it."""

    warning: Warning
    filename: str = ""
    lineno: int = 0


class _Interception:
    """Python's warning state is process-wide, so overlapping calls share one change to it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.undo = ExitStack()
        self.thread = threading.local()

    def start(self) -> None:
        self.undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always")
        show = warnings.showwarning

        def hold(*args: Any, **kwargs: Any) -> None:
            if (held := getattr(self.thread, "held", None)) is None:
                show(*args, **kwargs)
            else:
                warning, _, filename, lineno = args[:4]
                held.append(HeldWarning(warning, filename, lineno))

        warnings.showwarning = hold


_interception = _Interception()


@contextmanager
def hold_warnings(held: list[HeldWarning] | None) -> Iterator[None]:
    """Append this thread's warnings to `held` instead of showing them.

    With None they are shown. Enter that around worker threads that hold theirs, so that the
    caller's thread is the one to restore the filters.
    """
    shared = _interception
    with shared.lock:
        if shared.holders == 0:
            shared.start()
        shared.holders += 1
    outer, shared.thread.held = getattr(shared.thread, "held", None), held
    try:
        yield
    finally:
        shared.thread.held = outer
        with shared.lock:
            shared.holders -= 1
            if shared.holders == 0:
                shared.undo.close()


def listed(items: Iterable[object], most: int = 8) -> str:
    """Quote items for a message: ``'a', 'b' and 3 more``."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(given: object, known: Iterable[Hashable]) -> str:
    """Return a sentence that offers the name that `given` misspells, or else the choices."""
    names = list(dict.fromkeys(known))
    if meant := misspelt(given, names):
        return f"Did you mean {' or '.join(map(repr, meant))}?"
    if len(names) > _MOST_CHOICES:  # The list is cut short, so the likeliest must come first.
        names.sort(key=lambda name: -_likeness(_bare(given), _bare(name)))
    return f"The choices are {listed(names, _MOST_CHOICES)}." if names else "There are none."


def misspelt(given: object, known: Iterable[Hashable]) -> list[Hashable]:
    """Return the few names that `given` spells but for case, punctuation, its end or a typo.

    A name that is merely similar, as "quasibinomial" is to "negative.binomial", means something
    else, and a user who took the advice would get a wrong result.
    """
    text, bare = _bare(given), {name: _bare(name) for name in known}
    for fits in (operator.eq, _is_typo, _abbreviates):
        if text and (found := [name for name, own in bare.items() if fits(text, own)]):
            return found if len(found) <= 2 else []
    return []


def _bare(name: object) -> str:
    """A name's letters and digits, in lower case and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", str(name)).casefold()))


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one[:100], other[:100]).ratio()


def _abbreviates(text: str, name: str) -> bool:
    return len(text) >= 3 and name.startswith(text) and not name[len(text) :][:1].isdigit()


def _shared(one: str, other: str) -> int:
    """The length of their common beginning."""
    return [*map(operator.eq, one, other), False].index(False)


def _is_typo(text: str, name: str) -> bool:
    """Whether one letter is added, lost, changed or swapped; in a long name, two."""
    start = _shared(text, name)
    end = _shared(text[start:][::-1], name[start:][::-1])
    typed, right = text[start : len(text) - end], name[start : len(name) - end]
    if any(map(str.isdigit, typed + right)):  # wave1 is not wave2.
        return False
    if len(typed) == 2 and typed == right[::-1]:
        return True
    if not start:  # Nor is dnorm pnorm, or unordered ordered.
        return False
    if len(name) < 4 and len(typed) == len(right) == 1:  # Nor is lag log.
        return len(name) == 3 and (typed + right in _KEYS or right + typed in _KEYS)
    if max(len(typed), len(right)) == 1:
        return max(len(text), len(name)) > 2 or typed == text[start - 1]
    return len(name) >= 8 and _likeness(text, name) > 0.82


def unknown_column(label: object, columns: Iterable[Hashable], argument: str) -> FcsValueError:
    """Build the error for a label, found in `argument`, that is not a column."""
    return FcsValueError(
        f"{argument} names {label!r}, which is not a column. {suggestion(label, columns)}"
    )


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
