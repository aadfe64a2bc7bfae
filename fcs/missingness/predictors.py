"""Predictors for imputation models: a quick choice by correlations, and the cumulative hazard."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import is_numeric_dtype

from fcs.data.arguments import Columns, as_floats, check_choice
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords
from fcs.missingness.inputs import (
    DataOrMids,
    label_order,
    missing_cells,
    original_frame,
    positions,
    read_numbers,
)
from fcs.missingness.patterns import pair_counts
from fcs.models.incomplete import ratio, standardise

Threshold: TypeAlias = ArrayLike | dict[Any, float] | pd.Series | pd.DataFrame
"""One number, one for each target, or a (targets, predictors) table."""

_Statistic: TypeAlias = Callable[[np.ndarray, np.ndarray], float]


def _read_threshold(given: Any, columns: pd.Index, argument: str) -> np.ndarray:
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
    data: DataOrMids,
    mincor: Threshold = 0.1,
    minpuc: Threshold = 0.0,
    include: Columns = (),
    exclude: Columns = (),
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
    least_correlation = _read_threshold(mincor, columns, "mincor")
    least_usable_share = _read_threshold(minpuc, columns, "minpuc")
    included = positions(include, columns, "include")
    excluded = positions(exclude, columns, "exclude")
    values, usable = read_numbers(frame)
    _, _, mr, mm = pair_counts(missing_cells(frame))
    chosen = np.abs(target_correlations(values, method)).max(axis=0) > least_correlation
    chosen &= ratio(mr, mr + mm, 1.0) >= least_usable_share
    chosen[:, excluded] = False
    chosen[:, included] = True
    chosen[(np.diag(mm) == 0) | ~usable] = False
    np.fill_diagonal(chosen, False)
    return pd.DataFrame(chosen.astype(np.int64), columns, columns)


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - x.mean(), y - y.mean()
    return float(x @ y / np.sqrt((x @ x) * (y @ y)))


def _midranks(codes: np.ndarray) -> np.ndarray:
    counts = np.bincount(codes)
    return (np.cumsum(counts) - counts / 2)[codes]


def _spearman(x: np.ndarray, y: np.ndarray) -> float:
    return _pearson(_midranks(x), _midranks(y))


def _kendall(x: np.ndarray, y: np.ndarray) -> float:
    from scipy.stats import kendalltau

    return float(kendalltau(x, y).statistic)


def _on_rows(statistic: _Statistic, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> float:
    x, y = x.compress(rows), y.compress(rows)
    return statistic(x, y) if len(x) and np.ptp(x) and np.ptp(y) else 0.0


def _rank_correlations(values: np.ndarray, statistic: _Statistic) -> tuple[np.ndarray, np.ndarray]:
    seen = ~np.isnan(values.T)
    codes = [np.unique(column, return_inverse=True)[1] for column in values.T]
    direct, response = np.zeros((2, len(codes), len(codes)))
    for j in np.flatnonzero(~seen.all(axis=1)):
        indicator = seen[j].astype(np.intp)
        for k in range(len(codes)):
            both = seen[j] & seen[k]
            direct[j, k] = direct[k, j] or _on_rows(statistic, codes[j], codes[k], both)
            response[j, k] = _on_rows(statistic, indicator, codes[k], seen[k])
    return direct, response


def _pearson_correlations(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    seen = ~np.isnan(values)
    weights, z = seen.astype(float), standardise(values).scores
    # Entry [j, k] sums column k over the rows that observe both.
    count, sums, squares = weights.T @ weights, weights.T @ z, weights.T @ (z * z)
    means = ratio(sums, count, 0.0)
    spread = np.maximum(squares - sums * means, 0)
    direct = ratio(z.T @ z - sums.T * means, np.sqrt(spread * spread.T), 0.0)
    # Where the shared rows barely vary, the subtraction above leaves only rounding error.
    for j, k in np.argwhere(spread < 1e-6 * squares):
        both = seen[:, j] & seen[:, k]
        direct[j, k] = direct[k, j] = _on_rows(_pearson, values[:, j], values[:, k], both)
    indicator_spread = ratio(count * (np.diag(count) - count), np.diag(count), 0.0)
    return direct, ratio(sums, np.sqrt(indicator_spread * np.diag(squares)), 0.0)


def target_correlations(values: np.ndarray, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Correlate each incomplete column j, and its response indicator, with each column k.

    `values` is (rows, columns) with NaN for missing. Both results are indexed [j, k]; the rows of
    complete columns mean nothing. A pair is correlated, and as in R ranked anew, within the rows
    that observe both. An undefined correlation is 0.
    """
    if method == "pearson":
        return _pearson_correlations(values)
    return _rank_correlations(values, {"spearman": _spearman, "kendall": _kendall}[method])


def _read_events(status: pd.Series) -> np.ndarray:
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


def _read_times(time: pd.Series) -> np.ndarray:
    if not (is_numeric_dtype(time) or time.dtype.kind in "mM"):
        raise FcsTypeError(f"Column {time.name!r} is {time.dtype}. Give times as numbers.")
    return read_numbers(time.to_frame())[0][:, 0]


@names_keywords
def nelsonaalen(data: DataOrMids, timevar: Hashable, statusvar: Hashable) -> pd.Series:
    """Return the Nelson–Aalen cumulative hazard at each row's time, on the data's index.

    White and Royston (2009) advise it, with the status, as a predictor in place of the time.
    The status is 0 or 1, False or True, or 1 or 2, the second being the event. Rows that lack
    time or status do not enter the estimate, and only those that lack the time get NaN.

    With d tied events among n at risk the hazard rises by d/n; R applies Efron's correction.
    Times that differ by rounding error alone are tied.
    """
    frame = original_frame(data)
    time = _read_times(frame.iloc[:, positions([timevar], frame.columns, "timevar")[0]])
    events = _read_events(frame.iloc[:, positions([statusvar], frame.columns, "statusvar")[0]])
    timed = np.flatnonzero(~np.isnan(time))
    rows = timed[np.argsort(time[timed])]
    time, events = time[rows], events[rows]
    step = np.cumsum(np.diff(time, prepend=time[:1]) > 1e-13 * np.abs(time))
    at_risk = np.cumsum(np.bincount(step, ~np.isnan(events))[::-1])[::-1]
    hazard = np.full(len(frame), np.nan)
    hazard[rows] = np.cumsum(np.bincount(step, events == 1) / np.maximum(at_risk, 1))[step]
    return pd.Series(hazard, frame.index, name="hazard")
