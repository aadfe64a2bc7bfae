"""Making complete data incomplete, by a known mechanism."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from fcs.data.arguments import Seed, TableLike, as_floats, as_generator, check_choice, check_share
from fcs.errors import FcsValueError, listed, names_keywords, warn
from fcs.missingness.inputs import label_order, missing_cells, original_frame, read_numbers
from fcs.models.incomplete import standardise

_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "RIGHT": lambda scores: scores,
    "LEFT": lambda scores: -scores,
    "MID": lambda scores: -np.abs(scores),
    "TAIL": np.abs,
}


@dataclass(frozen=True, repr=False, eq=False)
class Mads:
    """Amputed data in `amp`, with the settings that made them. Patterns count from 1."""

    amp: pd.DataFrame | None
    data: pd.DataFrame
    prop: float  # of rows, also when it was given as a share of cells
    patterns: pd.DataFrame
    freq: np.ndarray
    mech: str
    weights: pd.DataFrame
    cont: bool
    type: list[str]
    odds: np.ndarray
    cand: pd.Series | None  # the pattern that each row was a candidate for
    scores: list[pd.Series]  # of each pattern's candidates; empty under MCAR

    def __repr__(self) -> str:
        table = self.patterns.set_axis(self.patterns.columns.to_flat_index(), axis=1)
        table.insert(table.shape[1], "freq", self.freq, allow_duplicates=True)
        return f"{self.mech} amputation of {self.prop:.1%} of {len(self.data)} rows\n{table}"


def _logistic_probabilities(curve: np.ndarray, prop: float) -> np.ndarray:
    """Return expit(curve + shift), shifted by bracketed Newton steps to have the mean `prop`."""
    if prop in (0, 1):
        return np.full(len(curve), prop)
    low, high = logit(prop) - curve.max(), logit(prop) - curve.min()
    shift = logit(prop) - curve.mean()
    for _ in range(100):
        probabilities = expit(curve + shift)
        excess = probabilities.mean() - prop
        if abs(excess) <= 1e-10 * prop:
            break
        low, high = (low, shift) if excess > 0 else (shift, high)
        shift -= excess / max(np.mean(probabilities * (1 - probabilities)), 1e-300)
        shift = shift if low < shift < high else (low + high) / 2
    return probabilities


def _step_probabilities(
    scores: np.ndarray, odds: np.ndarray, prop: float, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's probability by quantile group. Ties and remainders split at random."""
    odds = odds[~np.isnan(odds)]
    if prop * odds.max() > odds.mean() * (1 + 1e-12):
        raise FcsValueError(
            f"With odds {listed(odds.tolist())}, at most {odds.mean() / odds.max():.3g} of the "
            f"rows can be incomplete, not {prop:.3g}. Lower prop, or give more even odds."
        )
    n = len(scores)
    shuffled, quantiles = rng.permutation(n), np.empty(n)
    quantiles[shuffled[np.argsort(scores[shuffled])]] = (np.arange(n) + rng.random()) / n
    return (prop * odds / odds.mean()).take((quantiles * len(odds)).astype(int), mode="clip")


def _scores(values: np.ndarray, rows: np.ndarray, weights: np.ndarray, std: bool) -> np.ndarray:
    used = weights != 0
    block = values.T[np.ix_(used, rows)].T
    sums = (standardise(block).scores if std else block) @ weights[used]
    return standardise(sums[:, None]).scores[:, 0]


def _delete_cells(frame: pd.DataFrame, cells: np.ndarray) -> pd.DataFrame:
    """Delete `cells`; NumPy's integers and booleans become nullable, so that none is altered."""
    amputed = frame.copy()
    for j in np.flatnonzero(cells.any(axis=0)):
        column = frame.iloc[:, j]
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
            column = column.convert_dtypes()
        amputed.isetitem(j, column.mask(cells[:, j]).array)
    return amputed


def _complete_frame(data: TableLike) -> pd.DataFrame:
    frame = original_frame(data)
    incomplete = missing_cells(frame).any(axis=0)
    if incomplete.any():
        raise FcsValueError(
            f"ampute needs complete data, but {listed(frame.columns[incomplete])} has gaps. "
            "Use fcs.cc(data)."
        )
    return frame


@names_keywords
def ampute(
    data: TableLike,
    prop: float = 0.5,
    patterns: ArrayLike | None = None,
    freq: ArrayLike | None = None,
    mech: str = "MAR",
    weights: ArrayLike | None = None,
    std: bool = True,
    cont: bool = True,
    type: str | Sequence[str] | None = None,
    odds: ArrayLike | None = None,
    bycases: bool = True,
    run: bool = True,
    seed: Seed = None,
) -> Mads:
    """Delete values from complete data (Schouten, Lugtig and Vink 2018).

    Each row is a candidate for one pattern, and takes it with a probability that follows a
    weighted sum of its values. Unlike R's, the expected share is exact: the logistic curve is
    placed by the actual scores, not by simulated normal ones, and a share of cells allows for
    patterns of unequal size. Categories weigh in as their codes and stay categories.

    Parameters
    ----------
    prop : share of rows, or with ``bycases=False`` of cells; above 1 it is a percentage
    patterns : (patterns, columns) of 0 (delete) and 1 (keep); by default one for each column
    freq : (patterns,) relative frequencies; by default equal
    mech : "MCAR", "MAR" or "MNAR"
    weights : (patterns, columns); by default 1 on the kept (MAR) or deleted (MNAR) columns
    std : whether to standardise the columns, within each pattern's candidates, before weighing
    cont : whether the probability is a logistic curve, of shape `type`, or steps by `odds`
    type : "RIGHT" (the default), "LEFT", "MID" or "TAIL"; one, or one for each pattern
    odds : relative probabilities of equal groups by score; by default 1, 2, 3, 4
    run : if false, return the settings alone
    """
    check_choice("mech", mech, ["MCAR", "MAR", "MNAR"])
    frame, rng = _complete_frame(data), as_generator(seed)
    values, usable = read_numbers(frame)
    deletes = _read_patterns(patterns, frame.columns)
    count = len(deletes)
    if (odds if cont else type) is not None:
        warn(f"{'odds' if cont else 'type'} has no effect with cont={cont}.")
    freq = _read_freq(freq, count)
    prop = _row_share(prop, bycases, deletes, freq)
    weights = _read_weights(weights, mech, deletes, frame.columns, usable)
    types, odds = _read_types(type, count), _read_odds(odds, count)

    amp, cand, scores = None, None, []
    if run:
        drawn, probabilities = rng.choice(count, len(frame), p=freq), np.full(len(frame), prop)
        for k in range(0 if mech == "MCAR" else count):
            rows = np.flatnonzero(drawn == k)
            score = _scores(values, rows, weights[k], std)
            scores.append(pd.Series(score, frame.index[rows]))
            if score.any() and cont:
                probabilities[rows] = _logistic_probabilities(_CURVES[types[k]](score), prop)
            elif score.any():
                probabilities[rows] = _step_probabilities(score, odds[k], prop, rng)
            elif len(rows):
                warn(f"The scores of pattern {k + 1} do not vary, so it is MCAR.")
        is_incomplete = rng.random(len(frame)) < probabilities
        amp = _delete_cells(frame, deletes[drawn] & is_incomplete[:, None])
        cand = pd.Series(drawn + 1, frame.index)
    numbers = pd.RangeIndex(1, count + 1)
    patterns = pd.DataFrame(1 - deletes, numbers, frame.columns)
    weights = pd.DataFrame(weights, numbers, frame.columns)
    return Mads(amp, frame, prop, patterns, freq, mech, weights, cont, types, odds, cand, scores)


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


def _read_patterns(given: Any, columns: pd.Index) -> np.ndarray:
    """Return (patterns, columns), true where a pattern deletes."""
    if given is None:
        return np.eye(len(columns), dtype=bool)
    table = _by_column(given, columns, "patterns")
    if not np.isin(table, [0, 1]).all() or table.all(axis=1).any():
        raise FcsValueError("patterns must hold 0 (delete) and 1 (keep), with a 0 in every row.")
    return table == 0


def _read_freq(given: Any, count: int) -> np.ndarray:
    """Return the patterns' shares, which sum to 1."""
    freq = np.ones(count) if given is None else as_floats("freq", given).ravel()
    if len(freq) != count or not (freq >= 0).all() or not 0 < freq.sum() < np.inf:
        raise FcsValueError(f"freq must hold {count} relative frequencies, one for each pattern.")
    return freq / freq.sum()


def _row_share(prop: Any, bycases: bool, deletes: np.ndarray, freq: np.ndarray) -> float:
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


def _read_weights(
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


def _read_types(given: Any, count: int) -> list[str]:
    """Return each pattern's shape of probability curve."""
    types = np.array("RIGHT" if given is None else given, object).ravel()
    for name in types:
        check_choice("type", name, _CURVES)
    return list(_for_each_pattern(types, count, "type"))


def _read_odds(given: Any, count: int) -> np.ndarray:
    """Return (patterns, quantile groups); a pattern with fewer groups has NaN for the rest."""
    odds = np.atleast_2d(as_floats("odds", [1, 2, 3, 4] if given is None else given))
    if odds.ndim != 2 or (odds < 0).any() or np.isinf(odds).any() or not (odds > 0).any(1).all():
        raise FcsValueError("odds must be rows of finite numbers, none negative and not all 0.")
    return _for_each_pattern(odds, count, "odds")
