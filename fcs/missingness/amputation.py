"""Making complete data incomplete, by a known mechanism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fcs.data.checks import as_generator, check_choice
from fcs.errors import FcsValueError, listed, warn
from fcs.missingness import amputation_options as options
from fcs.missingness.inputs import missing_cells, original_frame, read_numbers
from fcs.models.incomplete import standardise
from fcs.signatures import names_keywords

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


def _logistic(curve: np.ndarray, prop: float) -> np.ndarray:
    """Return expit(curve + shift), shifted by bracketed Newton steps to have the mean `prop`."""
    if prop in (0, 1):
        return np.full(len(curve), prop)
    low, high = logit(prop) - curve.max(), logit(prop) - curve.min()
    shift = logit(prop) - curve.mean()
    for _ in range(100):
        chances = expit(curve + shift)
        excess = chances.mean() - prop
        if abs(excess) <= 1e-10 * prop:
            break
        low, high = (low, shift) if excess > 0 else (shift, high)
        shift -= excess / max(np.mean(chances * (1 - chances)), 1e-300)
        shift = shift if low < shift < high else (low + high) / 2
    return chances


def _stepped(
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


def _blank(frame: pd.DataFrame, cells: np.ndarray) -> pd.DataFrame:
    """Delete `cells`; NumPy's integers and booleans become nullable, so that none is altered."""
    amputed = frame.copy()
    for j in np.flatnonzero(cells.any(axis=0)):
        column = frame.iloc[:, j]
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
            column = column.convert_dtypes()
        amputed.isetitem(j, column.mask(cells[:, j]).array)
    return amputed


def _complete_frame(data: Any) -> pd.DataFrame:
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
    data: Any,
    prop: float = 0.5,
    patterns: Any = None,
    freq: Any = None,
    mech: str = "MAR",
    weights: Any = None,
    std: bool = True,
    cont: bool = True,
    type: Any = None,
    odds: Any = None,
    bycases: bool = True,
    run: bool = True,
    seed: Any = None,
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
    deletes = options.read_patterns(patterns, frame.columns)
    count = len(deletes)
    if (odds if cont else type) is not None:
        warn(f"{'odds' if cont else 'type'} has no effect with cont={cont}.")
    freq = options.read_freq(freq, count)
    prop = options.row_share(prop, bycases, deletes, freq)
    weights = options.read_weights(weights, mech, deletes, frame.columns, usable)
    types, odds = options.read_types(type, count), options.read_odds(odds, count)

    amp, cand, scores = None, None, []
    if run:
        drawn, chances = rng.choice(count, len(frame), p=freq), np.full(len(frame), prop)
        for k in range(0 if mech == "MCAR" else count):
            rows = np.flatnonzero(drawn == k)
            score = _scores(values, rows, weights[k], std)
            scores.append(pd.Series(score, frame.index[rows]))
            if score.any() and cont:
                chances[rows] = _logistic(_CURVES[types[k]](score), prop)
            elif score.any():
                chances[rows] = _stepped(score, odds[k], prop, rng)
            elif len(rows):
                warn(f"The scores of pattern {k + 1} do not vary, so it is MCAR.")
        amp = _blank(frame, deletes[drawn] & (rng.random(len(frame)) < chances)[:, None])
        cand = pd.Series(drawn + 1, frame.index)
    numbers = pd.RangeIndex(1, count + 1)
    patterns = pd.DataFrame(1 - deletes, numbers, frame.columns)
    weights = pd.DataFrame(weights, numbers, frame.columns)
    return Mads(amp, frame, prop, patterns, freq, mech, weights, cont, types, odds, cand, scores)
