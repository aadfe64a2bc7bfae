"""Errors that name their imputation, and warnings given once to a cause rather than m times."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from fcs.errors import FcsWarning, HeldWarning, hold_warnings, listed, warn

# Figures differ from one imputation to the next, but a quoted label is part of the cause.
_FIGURE = re.compile(r"""('[^']*'|"[^"]*")|(?<![\w.])-?\d[\d.]*(?:e[-+]?\d+)?""")


class Report:
    """What went wrong over m imputations. Run each within `imputation`, then call `warn`."""

    def __init__(self, m: int) -> None:
        self.m = m
        self.held: dict[int, list[HeldWarning]] = {}

    @contextmanager
    def imputation(self, k: int) -> Iterator[None]:
        """Hold back this thread's warnings, and name imputation `k` in any error."""
        try:
            with hold_warnings(self.held.setdefault(k, [])):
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
        return hold_warnings(None)

    def note(self, k: int, sentences: Iterable[str]) -> None:
        """Record warnings of fcs's own about imputation `k`."""
        self.held.setdefault(k, []).extend(HeldWarning(FcsWarning(text)) for text in sentences)

    def warn(self) -> None:
        """Give each distinct warning once, with the imputations that it concerns."""
        causes: dict[tuple[type, str], dict[int, HeldWarning]] = {}
        for k in sorted(self.held):
            for held in self.held[k]:
                cause = type(held.warning), _FIGURE.sub(r"\1", str(held.warning))
                causes.setdefault(cause, {}).setdefault(k, held)
        for alike in causes.values():
            which = f"imputation{'s' * (len(alike) > 1)} {listed(alike)} of {self.m}"
            _repeat(alike[min(alike)], "every imputation" if len(alike) == self.m else which)


def _repeat(held: HeldWarning, where: str) -> None:
    warning, text = held.warning, f"{held.warning} (In {where}.)"
    if type(warning) is FcsWarning:
        warn(text)
        return
    warning.args = (text,)
    # The caller's filters may select by module.
    modules = sys.modules.copy().items()
    files = {getattr(one, "__dict__", {}).get("__file__"): name for name, one in modules}
    module = files.get(held.filename, "__main__")
    warnings.warn_explicit(warning, type(warning), held.filename, held.lineno, module)
