"""Where completed tables come from: a `Mids`, or a list of DataFrames."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from fcs.data.foreign import is_table, to_pandas
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.results.partitioned import is_partitioned, not_on_partitions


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


def original(source: Imputations) -> pd.DataFrame:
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
