"""Polars, Arrow and NumPy tables to pandas, and back to what they were."""

import importlib.util
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.errors import FcsTypeError


@dataclass(frozen=True)
class Flavour:
    """The kind of table that the user gave: "pandas", "numpy", "polars" or "arrow".

    For the last two, `schema` is the serialized Arrow schema, `dtypes` names the pandas dtype that
    each of its fields became, and `enums` are the columns that were Polars Enums.
    """

    kind: str = "pandas"
    schema: bytes = b""
    dtypes: tuple[str, ...] = ()
    enums: tuple[str, ...] = ()

    def restore(self, frame: pd.DataFrame, sources: Sequence[Hashable] | None = None) -> Any:
        """Return `frame` as this kind. `sources` are its columns' labels in the data, if others."""
        if self.kind == "pandas":
            return frame
        if self.kind == "numpy":
            return np.array(frame, order="C")
        _need("pyarrow", *["polars"] * (self.kind == "polars"))
        from fcs.data import arrow

        restore = arrow.polars_of if self.kind == "polars" else arrow.table_of
        return restore(frame, list(frame.columns if sources is None else sources), self)


PANDAS = Flavour()


def is_table(data: Any) -> bool:
    """Whether `data` is a pandas, Polars or Arrow table, whose columns have labels."""
    return isinstance(data, pd.DataFrame) or bool(_library(data))


def to_pandas(data: Any) -> tuple[pd.DataFrame, Flavour]:
    """Return a table or a 2-D array as a pandas frame, and the flavour that turns it back.

    A pandas frame is returned itself; any other result shares no writable memory with `data`.
    """
    if isinstance(data, pd.DataFrame):
        return data, PANDAS
    if isinstance(data, np.ndarray) and data.ndim == 2 and not data.dtype.names:
        dtype = object if data.dtype == object else None
        return pd.DataFrame(data, dtype=dtype, copy=True), Flavour("numpy")
    if library := _library(data):
        _need("pyarrow")
        from fcs.data import arrow

        return arrow.read(data, library)
    is_lazy = hasattr(type(data), "collect")
    raise FcsTypeError(
        "The data must be a pandas DataFrame, a Polars or Arrow table or a 2-D array, not "
        f"{type(data).__name__}; {'collect it' if is_lazy else 'wrap it in pd.DataFrame(...)'}."
    )


def _library(data: Any) -> str:
    if data is None or isinstance(data, str | np.ndarray | pd.Series | list | tuple | dict):
        return ""
    from narwhals import dependencies

    if dependencies.is_polars_dataframe(data):
        return "polars"
    return "arrow" if dependencies.is_pyarrow_table(data) else ""


def _need(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise FcsTypeError(
                f"This kind of table needs {package}: pip install {package}. Imputations that "
                "were made from one also complete without it, after .to_pandas()."
            )
