"""Where completed tables come from, and the errors and warnings of a task run on each of them."""

import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard, TypeVar, runtime_checkable

import numpy as np
import pandas as pd

from fcs.data.arguments import TableLike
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

if TYPE_CHECKING:
    from fcs.results.mids import Mids

T = TypeVar("T")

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


ImputationsLike: TypeAlias = Imputations | Iterable[TableLike] | Mapping[Any, TableLike]
"""The result of `mice`, or the completed tables in a list or a dict."""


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


def _is_mids(given: object) -> TypeGuard["Mids"]:
    # Importing Mids would load Numba, which tables and fits from elsewhere do not need.
    return isinstance(given, getattr(sys.modules.get("fcs.results.mids"), "Mids", ()))


def incomplete_data(source: Imputations) -> pd.DataFrame:
    """Return ``source.data`` to be read only, without the copy that a `Mids` makes."""
    if not _is_mids(source):
        return source.data
    from fcs.results.mids import record_of

    return record_of(source).data


def _is_matrix(table: object) -> bool:
    return isinstance(table, np.ndarray) and table.ndim == 2


def as_imputations(imp: object) -> Imputations:
    """Accept a `Mids`, or completed tables in a list or the like. Either completes to pandas."""
    if is_partitioned(imp):
        raise FcsTypeError(not_on_partitions("This analysis"))
    if _is_mids(imp):
        return imp.to_pandas()
    if not is_table(imp) and isinstance(imp, Imputations):
        return imp
    if not is_table(imp) and isinstance(imp, Iterable):
        tables = list(imp.values() if isinstance(imp, Mapping) else imp)
        if tables and all(is_table(table) or _is_matrix(table) for table in tables):
            return _Tables([to_pandas(table)[0] for table in tables])
    raise FcsTypeError(
        "Expected the result of fcs.mice(), or a list of completed DataFrames, not this "
        f"{type(imp).__name__}. For imputations stacked in one table use fcs.as_mids()."
    )


def run_on_imputation(task: Callable[[int], T], m: int, k: int) -> tuple[T, list[HeldWarning]]:
    """Return ``task(k)`` and its warnings, held back. An error names imputation `k` of `m`."""
    held: list[HeldWarning] = []
    try:
        with hold_warnings(held):
            return task(k), held
    except Exception as error:
        # The error keeps its type, so that the caller's `except` still works.
        if error.args == (str(error),) and type(error).__str__ is Exception.__str__:
            error.args = (f"Imputation {k} of {m}: {error}",)
        else:
            error.add_note(f"This happened in imputation {k} of {m}.")
        raise


def gather_results(runs: Sequence[tuple[T, list[HeldWarning]]]) -> list[T]:
    """Return the m results, and give each distinct warning once, naming its imputations."""
    causes: dict[tuple[type, str], dict[int, HeldWarning]] = {}
    for k, (_, own) in enumerate(runs, 1):
        for held in own:
            cause = type(held.warning), _FIGURE.sub(r"\1", str(held.warning))
            causes.setdefault(cause, {}).setdefault(k, held)
    for alike in causes.values():
        which = f"imputation{'s' * (len(alike) > 1)} {listed(alike)} of {len(runs)}"
        _repeat(alike[min(alike)], "every imputation" if len(alike) == len(runs) else which)
    return [result for result, _ in runs]


def map_imputations(task: Callable[[int], T], m: int) -> list[T]:
    """Return ``task(k)`` for k from 1 to m, with errors and warnings that name the imputation."""
    return gather_results([run_on_imputation(task, m, k) for k in range(1, m + 1)])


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
