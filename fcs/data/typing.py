"""Names for the types of arguments that several public functions take."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


class ForeignTable(Protocol):
    """A Polars, Arrow or Dask table. None of these libraries need be installed."""

    @property
    def columns(self) -> Any: ...


TableLike: TypeAlias = pd.DataFrame | np.ndarray | ForeignTable
"""A pandas, Polars or Arrow table, or a 2-D array."""

Columns: TypeAlias = Hashable | Sequence[Hashable] | pd.Index
"""The label of one column, or several labels."""

RowValues: TypeAlias = pd.Series | ArrayLike
"""One value for each row."""

Seed: TypeAlias = int | np.random.Generator | None
"""A whole number makes the result repeatable; with None it differs at each call."""

FilePath: TypeAlias = str | os.PathLike[str]
