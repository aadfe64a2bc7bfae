"""Complete and incomplete rows. Each function takes a frame, Series, array or `Mids`."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.missingness.inputs import missing_cells, original_frame
from fcs.signatures import names_keywords


@names_keywords
def ici(x: Any) -> pd.Series:
    """Mark the rows with a missing value: a boolean Series on the data's index."""
    frame = original_frame(x)
    return pd.Series(missing_cells(frame).any(axis=1), index=frame.index)


@names_keywords
def cci(x: Any) -> pd.Series:
    """Mark the rows with no missing value: a boolean Series on the data's index."""
    return ~ici(x)


def _rows(x: Any, mask: pd.Series) -> Any:
    table = x if isinstance(x, pd.Series | np.ndarray) else original_frame(x)
    return table.take(np.flatnonzero(mask), axis=0)


@names_keywords
def cc(x: Any) -> Any:
    """Return the complete rows, in the type of `x`; of a `Mids`, those of its original data."""
    return _rows(x, cci(x))


@names_keywords
def ic(x: Any) -> Any:
    """Return the incomplete rows, in the type of `x`; of a `Mids`, those of its original data."""
    return _rows(x, ici(x))


@names_keywords
def ncc(x: Any) -> int:
    """Count the complete rows."""
    return int(np.count_nonzero(cci(x)))


@names_keywords
def nic(x: Any) -> int:
    """Count the incomplete rows."""
    return int(np.count_nonzero(ici(x)))
