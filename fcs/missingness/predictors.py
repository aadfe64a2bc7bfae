"""A quick choice of predictors from correlations."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import as_floats, check_choice
from fcs.errors import FcsValueError
from fcs.missingness.correlations import target_correlations
from fcs.missingness.inputs import (
    label_order,
    missing_cells,
    original_frame,
    positions,
    read_numbers,
)
from fcs.missingness.patterns import pair_counts
from fcs.models.incomplete import ratio
from fcs.signatures import names_keywords


def _threshold(given: Any, columns: pd.Index, argument: str) -> np.ndarray:
    """Shape a threshold to broadcast over (targets, predictors)."""
    given = pd.Series(given) if isinstance(given, dict) else given
    limits, p = as_floats(argument, given), len(columns)
    if isinstance(given, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(given.axes):
            limits = limits.take(label_order(labels, columns, argument), axis=axis)
    if limits.shape not in [(), (p,), (p, p)] or not ((limits >= 0) & (limits <= 1)).all():
        raise FcsValueError(
            f"{argument} must lie between 0 and 1: give one number, one for each of the {p} "
            f"columns, or a {p} × {p} table."
        )
    return limits[:, None] if limits.ndim == 1 else limits


@names_keywords
def quickpred(
    data: Any,
    mincor: Any = 0.1,
    minpuc: Any = 0.0,
    include: Any = (),
    exclude: Any = (),
    method: str = "pearson",
) -> pd.DataFrame:
    """Build a predictor matrix of 0 and 1, targets in rows, from simple statistics.

    A column predicts a target if its absolute correlation with the target, or with the target's
    response indicator, exceeds `mincor`, and it is observed in at least the share `minpuc` of
    the target's missing rows (van Buuren, Boshuizen and Knook 1999). Categories count as their
    codes. Identifiers and free text are never chosen, where R correlates their alphabetical order.

    Parameters
    ----------
    mincor, minpuc : a number, one per target, or (targets, predictors)
        A dict, Series or DataFrame is matched by label.
    include, exclude : labels
        Columns that predict every incomplete target, or none; `include` wins.
        An unknown label is an error, where R disregards it.
    method : "pearson", "spearman" or "kendall"
    """
    frame = original_frame(data)
    columns = frame.columns
    check_choice("method", method, ["pearson", "spearman", "kendall"])
    mincor, minpuc = _threshold(mincor, columns, "mincor"), _threshold(minpuc, columns, "minpuc")
    include, exclude = (
        positions(include, columns, "include"),
        positions(exclude, columns, "exclude"),
    )
    values, usable = read_numbers(frame)
    _, _, mr, mm = pair_counts(missing_cells(frame))
    chosen = np.abs(target_correlations(values, method)).max(axis=0) > mincor
    chosen &= ratio(mr, mr + mm, 1.0) >= minpuc
    chosen[:, exclude] = False
    chosen[:, include] = True
    chosen[(np.diag(mm) == 0) | ~usable] = False
    np.fill_diagonal(chosen, False)
    return pd.DataFrame(chosen.astype(np.int64), columns, columns)
