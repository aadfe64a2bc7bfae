"""Where values are missing: patterns, flux and incomplete rows (van Buuren 2018, section 4.1).

Each public function takes a table, Series, array or `Mids`.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import fcs
from fcs.data.arguments import Columns
from fcs.errors import names_keywords
from fcs.missingness.inputs import DataOrMids, missing_cells, original_frame, positions
from fcs.models.incomplete import Patterns, group_patterns, ratio


class Pairs(NamedTuple):
    """Row counts for each pair of columns. The first letter is the row label's state."""

    rr: pd.DataFrame
    rm: pd.DataFrame
    mr: pd.DataFrame
    mm: pd.DataFrame


def pair_counts(missing: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the rr, rm, mr and mm counts of a (rows, columns) mask."""
    n, p = missing.shape
    mm = np.zeros((p, p), np.int64)
    for start in range(0, n, 8192):  # Counts this small are exact in single precision.
        block = missing[start : start + 8192].astype(np.float32)
        mm += (block.T @ block).astype(np.int64)
    mr = np.diag(mm)[:, None] - mm
    return n - mm - mr - mr.T, mr.T.copy(), mr, mm


def sorted_patterns(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, Patterns]:
    """Order the columns by their missing cells; return that order, those counts, the patterns."""
    missing = missing_cells(frame)
    counts = np.array([np.count_nonzero(column) for column in missing.T], np.int64)
    order = np.argsort(counts, kind="stable")
    return order, counts[order], group_patterns(missing.T[order].T)


def _with_margin(labels: Iterable[Hashable]) -> pd.Index:
    return pd.Index([*labels, ""], dtype=object, tupleize_cols=False)


@names_keywords
def md_pattern(x: DataOrMids, plot: bool = False) -> pd.DataFrame:
    """Tabulate the patterns of missingness, with 1 for observed and 0 for missing.

    Columns go by ascending number of missing values. Each row is a pattern, labelled with its
    frequency. The margins, labelled ``""``, count a pattern's missing columns and a column's
    missing cells. Unlike R's, it draws only with `plot`; `plot_pattern` returns that figure.
    """
    frame = original_frame(x)
    if plot:
        fcs.plot_pattern(frame)
    order, totals, patterns = sorted_patterns(frame)
    table = np.empty((len(patterns.counts) + 1, len(order) + 1), np.int64)
    table[:-1, :-1] = ~patterns.missing
    table[:-1, -1] = patterns.missing.sum(axis=1)
    table[-1] = [*totals, totals.sum()]
    index, columns = _with_margin(patterns.counts.tolist()), _with_margin(frame.columns[order])
    return pd.DataFrame(table, index, columns, copy=False)


@names_keywords
def md_pairs(data: DataOrMids) -> Pairs:
    """Count the rows in which each pair of columns is observed (r) or missing (m).

    ``md_pairs(data).rm.loc["a", "b"]`` counts the rows that have a and lack b.
    """
    frame = original_frame(data)
    counts = pair_counts(missing_cells(frame))
    return Pairs(*(pd.DataFrame(count, frame.columns, frame.columns) for count in counts))


def _fico(missing: np.ndarray) -> np.ndarray:
    observed = len(missing) - missing.sum(axis=0)
    return ratio(observed - np.count_nonzero(~missing.any(axis=1)), observed)


@names_keywords
def fico(data: DataOrMids) -> pd.Series:
    """Return, for each column, the share of incomplete rows among those that observe it."""
    frame = original_frame(data)
    return pd.Series(_fico(missing_cells(frame)), frame.columns, name="fico")


@names_keywords
def flux(data: DataOrMids, local: Columns | None = None) -> pd.DataFrame:
    """Measure how each column's missing values connect to the other columns' observed values.

    Returns a row for each column, or for each label in `local`, with pobs (share observed),
    influx, outflux, ainb and aout (average inbound and outbound statistics) and fico.
    R recycles the figures of `local` over the other columns' rows; here those rows are left out.
    """
    frame = original_frame(data)
    missing = missing_cells(frame)
    rr, rm, mr, mm = pair_counts(missing)
    others = np.array(frame.shape[1] - 1)
    figures = {
        "pobs": ratio(np.diag(rr), np.array(len(frame))),
        "influx": ratio(mr.sum(axis=1), (mr + rr).sum(axis=1)),
        "outflux": ratio(rm.sum(axis=1), (rm + mm).sum(axis=1)),
        "ainb": ratio(ratio(mr, mr + mm, 0.0).sum(axis=1), others),
        "aout": ratio(ratio(rm, rm + rr, 0.0).sum(axis=1), others),
        "fico": _fico(missing),
    }
    table = pd.DataFrame(figures, frame.columns)
    return table if local is None else table.iloc[positions(local, frame.columns, "local")]


def _is_incomplete(x: DataOrMids) -> np.ndarray:
    return np.asarray(missing_cells(original_frame(x)).any(axis=1))


@names_keywords
def ici(x: DataOrMids) -> pd.Series:
    """Mark the rows with a missing value: a boolean Series on the data's index."""
    frame = original_frame(x)
    return pd.Series(_is_incomplete(frame), frame.index, copy=False)


@names_keywords
def cci(x: DataOrMids) -> pd.Series:
    """Mark the rows with no missing value: a boolean Series on the data's index."""
    return ~ici(x)


def _rows(x: DataOrMids, incomplete: bool) -> Any:
    table = x if isinstance(x, pd.Series | np.ndarray) else original_frame(x)
    return table.take(np.flatnonzero(_is_incomplete(table) == incomplete), axis=0)


@names_keywords
def cc(x: DataOrMids) -> Any:
    """Return the complete rows, in the type of `x`; of a `Mids`, those of its original data."""
    return _rows(x, incomplete=False)


@names_keywords
def ic(x: DataOrMids) -> Any:
    """Return the incomplete rows, in the type of `x`; of a `Mids`, those of its original data."""
    return _rows(x, incomplete=True)


@names_keywords
def ncc(x: DataOrMids) -> int:
    """Count the complete rows."""
    return int(np.count_nonzero(~_is_incomplete(x)))


@names_keywords
def nic(x: DataOrMids) -> int:
    """Count the incomplete rows."""
    return int(np.count_nonzero(_is_incomplete(x)))
