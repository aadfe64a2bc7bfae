"""The arguments of `ampute`, checked and given one row for each pattern."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import as_floats, check_choice, check_share
from fcs.errors import FcsValueError, listed, warn
from fcs.missingness.inputs import label_order


def _by_column(given: Any, columns: pd.Index, argument: str) -> np.ndarray:
    table = np.atleast_2d(as_floats(argument, given))
    if isinstance(given, pd.Series | pd.DataFrame):
        table = table[:, label_order(given.axes[-1], columns, argument)]
    if table.ndim != 2 or table.shape[1] != len(columns) or not table.size:
        raise FcsValueError(
            f"{argument} needs a row for each pattern and {len(columns)} columns, "
            f"but its shape is {table.shape}."
        )
    return table


def _for_each_pattern(table: np.ndarray, count: int, argument: str) -> np.ndarray:
    if len(table) not in (1, count):
        raise FcsValueError(
            f"{argument} has {len(table)} entries for {count} patterns. Give one, or one for each."
        )
    return np.repeat(table, count // len(table), axis=0)


def read_patterns(given: Any, columns: pd.Index) -> np.ndarray:
    """Return (patterns, columns), true where a pattern deletes."""
    if given is None:
        return np.eye(len(columns), dtype=bool)
    table = _by_column(given, columns, "patterns")
    if not np.isin(table, [0, 1]).all() or table.all(axis=1).any():
        raise FcsValueError("patterns must hold 0 (delete) and 1 (keep), with a 0 in every row.")
    return table == 0


def read_freq(given: Any, count: int) -> np.ndarray:
    """Return the patterns' shares, which sum to 1."""
    freq = np.ones(count) if given is None else as_floats("freq", given).ravel()
    if len(freq) != count or not (freq >= 0).all() or not 0 < freq.sum() < np.inf:
        raise FcsValueError(f"freq must hold {count} relative frequencies, one for each pattern.")
    return freq / freq.sum()


def row_share(prop: Any, bycases: bool, deletes: np.ndarray, freq: np.ndarray) -> float:
    """Return the share of rows to make incomplete."""
    check_share("prop", prop, most=100)
    share = prop / 100 if prop > 1 else prop
    reach = 1.0 if bycases else freq @ deletes.mean(axis=1)
    if share > reach + 1e-12:
        raise FcsValueError(
            f"These patterns can delete at most {reach:.3g} of the cells, not {share:.3g}. "
            "Lower prop, or let the patterns delete more columns."
        )
    return min(float(share / reach), 1.0)


def read_weights(
    given: Any, mech: str, deletes: np.ndarray, columns: pd.Index, usable: np.ndarray
) -> np.ndarray:
    """Return the (patterns, columns) weights of the scores."""
    if mech == "MCAR":
        if given is not None:
            warn("weights have no effect under mech='MCAR'.")
        return np.zeros(deletes.shape)
    if given is None:
        return ((deletes if mech == "MNAR" else ~deletes) & usable).astype(float)
    weights = _for_each_pattern(_by_column(given, columns, "weights"), len(deletes), "weights")
    wrong = (~np.isfinite(weights) | (weights != 0) & ~usable).any(axis=0)
    if wrong.any():
        raise FcsValueError(
            f"The weights of {listed(columns[wrong])} must be finite, and 0 for free text."
        )
    hidden = ((weights != 0) & deletes).any(axis=0)
    if mech == "MAR" and hidden.any():
        warn(
            f"A pattern both deletes and weighs {listed(columns[hidden])}, so the data will be "
            "missing not at random. Set those weights to 0, or mech to 'MNAR'."
        )
    return weights


def read_types(given: Any, count: int) -> list[str]:
    """Return each pattern's shape of probability curve."""
    types = np.array("RIGHT" if given is None else given, object).ravel()
    for name in types:
        check_choice("type", name, ["RIGHT", "LEFT", "MID", "TAIL"])
    return list(_for_each_pattern(types, count, "type"))


def read_odds(given: Any, count: int) -> np.ndarray:
    """Return (patterns, quantile groups); a pattern with fewer groups has NaN for the rest."""
    odds = np.atleast_2d(as_floats("odds", [1, 2, 3, 4] if given is None else given))
    if odds.ndim != 2 or (odds < 0).any() or np.isinf(odds).any() or not (odds > 0).any(1).all():
        raise FcsValueError("odds must be rows of finite numbers, none negative and not all 0.")
    return _for_each_pattern(odds, count, "odds")
