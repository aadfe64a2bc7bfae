"""Errors that name their imputation, and warnings given once to a cause rather than m times."""

import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from fcs.errors import FcsWarning, listed, warn

# Figures differ from one imputation to the next, but a quoted label is part of the cause.
_FIGURE = re.compile(r"""('[^']*'|"[^"]*")|(?<![\w.])-?\d[\d.]*(?:e[-+]?\d+)?""")


class _Interception:
    """Sends each thread's warnings to its own listener.

    Python's warning state is process-wide, so overlapping calls share one change to it, and the
    last of them undoes it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.undo = ExitStack()
        self.thread = threading.local()

    def _start(self) -> None:
        self.undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always")
        show = warnings.showwarning
        warnings.showwarning = lambda *args, **kwargs: (
            getattr(self.thread, "listener", None) or show
        )(*args, **kwargs)

    @contextmanager
    def sent_to(self, listener: Callable[..., None] | None) -> Iterator[None]:
        with self.lock:
            if self.holders == 0:
                self._start()
            self.holders += 1
        outer, self.thread.listener = getattr(self.thread, "listener", None), listener
        try:
            yield
        finally:
            self.thread.listener = outer
            with self.lock:
                self.holders -= 1
                if self.holders == 0:
                    self.undo.close()


_interception = _Interception()


class _Heard(NamedTuple):
    k: int
    warning: Warning
    filename: str = ""
    lineno: int = 0


class Report:
    """What went wrong over m imputations. Run each within `imputation`, then call `warn`."""

    def __init__(self, m: int) -> None:
        self.m = m
        self.heard: list[_Heard] = []

    @contextmanager
    def imputation(self, k: int) -> Iterator[None]:
        """Hold back this thread's warnings, and name imputation `k` in any error."""

        def listen(warning: Warning, _: type, filename: str, lineno: int, *rest: Any) -> None:
            self.heard.append(_Heard(k, warning, filename, lineno))

        try:
            with _interception.sent_to(listen):
                yield
        except Exception as error:
            # The error keeps its type, so that the caller's `except` still works.
            if error.args == (str(error),) and type(error).__str__ is Exception.__str__:
                error.args = (f"Imputation {k} of {self.m}: {error}",)
            else:
                error.add_note(f"This happened in imputation {k} of {self.m}.")
            raise

    def among_threads(self) -> AbstractContextManager[None]:
        """Enter this around worker threads, so that the caller's thread restores the filters."""
        return _interception.sent_to(None)

    def note(self, k: int, sentences: Iterable[str]) -> None:
        """Record warnings of fcs's own about imputation `k`."""
        self.heard.extend([_Heard(k, FcsWarning(sentence)) for sentence in sentences])

    def warn(self) -> None:
        """Give each distinct warning once, with the imputations that it concerns."""
        causes: dict[tuple[type, str], list[_Heard]] = {}
        for heard in sorted(self.heard, key=lambda heard: heard.k):
            cause = _FIGURE.sub(r"\1", str(heard.warning))
            causes.setdefault((type(heard.warning), cause), []).append(heard)
        for alike in causes.values():
            numbers = sorted({heard.k for heard in alike})
            which = f"imputation{'s' * (len(numbers) > 1)} {listed(numbers)} of {self.m}"
            _repeat(alike[0], "every imputation" if len(numbers) == self.m else which)


def _repeat(heard: _Heard, where: str) -> None:
    warning, text = heard.warning, f"{heard.warning} (In {where}.)"
    if type(warning) is FcsWarning:
        warn(text)
        return
    warning.args = (text,)
    # The caller's filters may select by module.
    modules = sys.modules.copy().items()
    files = {getattr(one, "__dict__", {}).get("__file__"): name for name, one in modules}
    module = files.get(heard.filename, "__main__")
    warnings.warn_explicit(warning, type(warning), heard.filename, heard.lineno, module)
