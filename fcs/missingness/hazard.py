"""The cumulative hazard, as a predictor for imputing the covariates of a survival model."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.missingness.inputs import original_frame, positions, read_numbers
from fcs.signatures import names_keywords


def _events(status: pd.Series) -> np.ndarray:
    """Read a status as R's ``Surv`` does: 1 for an event, 0 for censoring, or NaN."""
    if is_numeric_dtype(status):
        codes = status.to_numpy(float, na_value=np.nan)
        events = codes - (codes == 2).any()
        if ((events == 0) | (events == 1) | np.isnan(events)).all():
            return events
    raise FcsValueError(
        f"Column {status.name!r} holds {listed(status.dropna().drop_duplicates().tolist())}. "
        "Code censoring and event as 0 and 1, False and True, or 1 and 2."
    )


def _times(time: pd.Series) -> np.ndarray:
    if not (is_numeric_dtype(time) or time.dtype.kind in "mM"):
        raise FcsTypeError(f"Column {time.name!r} is {time.dtype}. Give times as numbers.")
    return read_numbers(time.to_frame())[0][:, 0]


@names_keywords
def nelsonaalen(data: Any, timevar: Hashable, statusvar: Hashable) -> pd.Series:
    """Return the Nelson–Aalen cumulative hazard at each row's time, on the data's index.

    White and Royston (2009) advise it, with the status, as a predictor in place of the time.
    The status is 0 or 1, False or True, or 1 or 2, the second being the event. Rows that lack
    time or status do not enter the estimate, and only those that lack the time get NaN.

    With d tied events among n at risk the hazard rises by d/n; R applies Efron's correction.
    Times that differ by rounding error alone are tied.
    """
    frame = original_frame(data)
    time = _times(frame.iloc[:, positions([timevar], frame.columns, "timevar")[0]])
    events = _events(frame.iloc[:, positions([statusvar], frame.columns, "statusvar")[0]])
    timed = np.flatnonzero(~np.isnan(time))
    rows = timed[np.argsort(time[timed])]
    time, events = time[rows], events[rows]
    step = np.cumsum(np.diff(time, prepend=time[:1]) > 1e-13 * np.abs(time))
    at_risk = np.cumsum(np.bincount(step, ~np.isnan(events))[::-1])[::-1]
    hazard = np.full(len(frame), np.nan)
    hazard[rows] = np.cumsum(np.bincount(step, events == 1) / np.maximum(at_risk, 1))[step]
    return pd.Series(hazard, frame.index, name="hazard")
