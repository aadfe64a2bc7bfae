"""The data and the arguments that the tools of this package share."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from fcs.data.arguments import TableLike
from fcs.data.columns import check_frame, read_columns
from fcs.data.frames import to_pandas
from fcs.engine.plan.arguments import Labels
from fcs.errors import FcsTypeError, FcsValueError, listed

if TYPE_CHECKING:
    from fcs.results.mids import Mids

DataOrMids: TypeAlias = "TableLike | pd.Series | Mids"
"""A table, Series or array; or a `Mids`, which stands for its incomplete data."""


def is_mids(data: Any) -> bool:
    """Whether `data` holds imputations. A frame's columns named data and m do not count."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return False
    return hasattr(data, "m") and isinstance(getattr(data, "data", None), pd.DataFrame)


def original_frame(data: Any) -> pd.DataFrame:
    """Return any table, Series or array as a pandas frame, and a `Mids` as its incomplete data."""
    if is_mids(data):
        return data.data
    if isinstance(data, pd.Series) or (isinstance(data, np.ndarray) and data.ndim in (1, 2)):
        data = pd.DataFrame(data)
    frame = to_pandas(data)[0]
    return check_frame(frame) if len(frame) else frame


def _is_missing(series: pd.Series) -> Any:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return (np.isnan if dtype.kind == "f" else pd.isna)(series.to_numpy())
    if dtype.kind == "f":  # Nullable floats can hold NaN beside NA.
        return np.isnan(series.to_numpy(float, na_value=np.nan))
    return series.array.isna()


def missing_cells(frame: pd.DataFrame) -> np.ndarray:
    """Return the (rows, columns) mask of missing cells, stored column by column."""
    missing = np.empty(frame.shape, bool, order="F")
    for j, (_, series) in enumerate(frame.items()):
        missing[:, j] = _is_missing(series)
    return missing


def read_numbers(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return (rows, columns) numbers or codes, and which columns are usable; the rest are 0."""
    columns = read_columns(frame)
    values = np.array([c.values if c.usable else c.values * 0 for c in columns]).T
    return values, np.array([column.usable for column in columns])


def read_measurements(frame: pd.DataFrame, caller: str, codes: bool = False) -> np.ndarray:
    """Return (rows, columns) numbers. With `codes`, two-level and ordered columns pass too."""
    columns = read_columns(frame)
    kinds = ["numeric", "binary", "ordered"] if codes else ["numeric"]
    refused = [c.label for c in columns if c.kind not in kinds or not c.usable]
    if refused:
        cure = "Leave them out, or use pd.get_dummies" if codes else "Leave them out"
        raise FcsTypeError(f"{caller} needs numeric columns, unlike {listed(refused)}. {cure}.")
    return np.array([column.values for column in columns]).T


def positions(labels: Any, columns: pd.Index, argument: str) -> list[int]:
    """Find one label, or several. None and R's empty string mean none."""
    known = Labels(columns)
    is_blank = labels is None or (isinstance(labels, str) and not labels)
    return [] if is_blank and labels not in known else known.positions(labels, argument)


def label_order(given: pd.Index, columns: pd.Index, argument: str) -> np.ndarray:
    """Return where in `given` each of `columns` is; each must be there once."""
    found = positions(given, columns, argument)
    wrong = np.bincount(found, minlength=len(columns)) != 1
    if wrong.any():
        raise FcsValueError(
            f"{argument} must name every column once: see {listed(columns[wrong])}."
        )
    return np.argsort(found)
