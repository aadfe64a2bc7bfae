"""Complete and incomplete rows. Each function takes a frame, Series, array or `Mids`."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.missingness.inputs import missing_cells, original_frame
from fcs.signatures import names_keywords


def _is_incomplete(x: Any) -> np.ndarray:
    return np.asarray(missing_cells(original_frame(x)).any(axis=1))


@names_keywords
def ici(x: Any) -> pd.Series:
    """Mark the rows with a missing value: a boolean Series on the data's index."""
    frame = original_frame(x)
    return pd.Series(_is_incomplete(frame), frame.index, copy=False)


@names_keywords
def cci(x: Any) -> pd.Series:
    """Mark the rows with no missing value: a boolean Series on the data's index."""
    frame = original_frame(x)
    return pd.Series(~_is_incomplete(frame), frame.index, copy=False)


def _rows(x: Any, incomplete: bool) -> Any:
    table = x if isinstance(x, pd.Series | np.ndarray) else original_frame(x)
    return table.take(np.flatnonzero(_is_incomplete(table) == incomplete), axis=0)


@names_keywords
def cc(x: Any) -> Any:
    """Return the complete rows, in the type of `x`; of a `Mids`, those of its original data."""
    return _rows(x, incomplete=False)


@names_keywords
def ic(x: Any) -> Any:
    """Return the incomplete rows, in the type of `x`; of a `Mids`, those of its original data."""
    return _rows(x, incomplete=True)


@names_keywords
def ncc(x: Any) -> int:
    """Count the complete rows."""
    return int(np.count_nonzero(~_is_incomplete(x)))


@names_keywords
def nic(x: Any) -> int:
    """Count the incomplete rows."""
    return int(np.count_nonzero(_is_incomplete(x)))
