"""Where completed tables come from, and the errors and warnings of a task run on each of them."""

import re
import sys
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from fcs.data.foreign import is_table, to_pandas
from fcs.errors import (
    FcsTypeError,
    FcsValueError,
    FcsWarning,
    HeldWarning,
    hold_warnings,
    listed,
    warn,
)
from fcs.results.partitioned import is_partitioned, not_on_partitions

# Figures differ from one imputation to the next, but a quoted label is part of the cause.
_FIGURE = re.compile(r"""('[^']*'|"[^"]*")|(?<![\w.])-?\d[\d.]*(?:e[-+]?\d+)?""")


@runtime_checkable
class Imputations(Protocol):
    """What analysis needs of a `Mids`."""

    @property
    def m(self) -> int:
        """The number of imputations."""

    @property
    def data(self) -> pd.DataFrame:
        """A table with the columns and rows of every completed one."""

    def complete(self, k: int, /, *, columns: list[Hashable] | None = None) -> Any:
        """Return a fresh DataFrame of imputation `k`, from 1 to m, with all or some columns."""


class _Tables:
    """Completed tables that the caller already holds."""

    def __init__(self, tables: list[pd.DataFrame]) -> None:
        self.tables, self.m, self.data = tables, len(tables), tables[0]
        for k, table in enumerate(tables, 1):
            if table.columns.has_duplicates:
                repeated = listed(table.columns[table.columns.duplicated()])
                raise FcsValueError(f"Table {k} has several columns {repeated}. Rename them.")
            if odd := set(table.columns) ^ set(self.data.columns):
                raise FcsValueError(
                    f"Tables 1 and {k} differ in the columns {listed(odd)}. "
                    "Give every completed table the same columns."
                )

    def complete(self, k: int, /, *, columns: list[Hashable] | None = None) -> pd.DataFrame:
        table = self.tables[k - 1]
        if columns is None:
            return table.copy()
        positions = {label: j for j, label in enumerate(table.columns)}
        return table.take([positions[label] for label in columns], axis=1)


def incomplete_data(source: Imputations) -> pd.DataFrame:
    """Return ``source.data`` to be read only, without the copy that a `Mids` makes."""
    return getattr(source, "_record", source).data


def _is_matrix(table: object) -> bool:
    return isinstance(table, np.ndarray) and table.ndim == 2


def as_imputations(imp: Any) -> Imputations:
    """Accept a `Mids`, or completed tables in a list or the like. Either completes to pandas."""
    if is_partitioned(imp):
        raise FcsTypeError(not_on_partitions("This analysis"))
    if not is_table(imp) and (hasattr(imp, "_record") or isinstance(imp, Imputations)):
        return imp.to_pandas() if hasattr(imp, "to_pandas") else imp
    if not is_table(imp) and isinstance(imp, Iterable):
        tables = list(imp.values() if isinstance(imp, Mapping) else imp)
        if tables and all(is_table(table) or _is_matrix(table) for table in tables):
            return _Tables([to_pandas(table)[0] for table in tables])
    raise FcsTypeError(
        "Expected the result of fcs.mice(), or a list of completed DataFrames, not this "
        f"{type(imp).__name__}. For imputations stacked in one table use fcs.as_mids()."
    )


class ImputationWarnings:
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
