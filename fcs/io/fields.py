"""A column of a file: the values to impute, and the way its cells are written."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.data.columns import read_column
from fcs.io.labelled import Codebook


@dataclass(frozen=True, eq=False)
class Field:
    """`cells` spells `values` as the file did, and `style` spells a value that it does not hold.

    `stays_text` marks cells that a number would not preserve, such as 007. `book` holds the
    labels that an SPSS, Stata or SAS file has for the column.
    """

    values: pd.Series
    cells: np.ndarray | None = None
    style: Callable[[Any], str] = str
    stays_text: bool = False
    book: Codebook = field(default_factory=Codebook)

    @property
    def kind(self) -> str:
        """The type, in the words of ``--type``."""
        column = read_column(self.values.name, self.values)
        if not column.usable:
            return "text"
        if column.n_levels:
            kind = "ordered" if column.kind == "ordered" else "category"
            return f"{kind} ({column.n_levels})"
        if hasattr(column, "clock"):
            return "date"
        return "integer" if types.is_integer_dtype(self.values) else "number"

    def spelled(self, completed: pd.Series) -> np.ndarray:
        """Return the cells of a completed column as text; a donor's value keeps its spelling."""
        cells = self._cells.copy()
        filled = np.flatnonzero(self.values.isna().to_numpy() & completed.notna().to_numpy())
        if len(filled):
            known, spellings = self._donors
            imputed = completed.iloc[filled]
            donors = known.get_indexer(imputed)
            cells[filled] = spellings[donors]
            cells[filled[donors < 0]] = self._styled(imputed[donors < 0])
        return cells

    def typed(self, completed: pd.Series) -> pd.Series:
        """Return a completed column as a file with types should hold it."""
        if not self.stays_text:
            return completed
        cells = pd.Series(self.spelled(completed), completed.index, dtype=object)
        return cells.where(completed.notna(), None)

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        observed = self.values.notna().to_numpy()
        cells = np.full(len(observed), "", dtype=object)
        given = self.cells
        cells[observed] = self._styled(self.values[observed]) if given is None else given[observed]
        return cells

    @functools.cached_property
    def _donors(self) -> tuple[pd.Index, np.ndarray]:
        first = (self.values.notna() & ~self.values.duplicated()).to_numpy()
        return pd.Index(self.values[first]), np.append(self._cells[first], "")

    def _styled(self, values: pd.Series) -> list[str]:
        # A float32 that became a Python float would print as 22.700000762939453.
        is_float = types.is_float_dtype(values) and not isinstance(values.dtype, pd.ArrowDtype)
        return list(map(self.style, values.array if is_float else values.tolist()))


def with_point(point: str) -> Callable[[Any], str]:
    """Return the style that writes numbers at full precision, with the decimal mark `point`."""
    return lambda number: str(number).replace(".", point)
