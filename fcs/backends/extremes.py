"""What sets a column apart: wild values, or hardly any values at all."""

import math

import numpy as np

from fcs.data.column import Column

FEW_VALUES = 3
_SAMPLE = 1024
_TAIL = 20  # One value in this many can be wild.
_JUMP = 50
_SCARCE_SHARE, _AMPLE = 0.05, 50


def is_scarce(n_observed: int, column: Column) -> bool:
    """Whether so few of a column's values are observed that the plan warns of it."""
    share = _SCARCE_SHARE * (n_observed + column.n_missing)
    return n_observed <= max(FEW_VALUES, min(share, _AMPLE))


def sorted_sample(values: np.ndarray, *, whole: bool = False) -> np.ndarray:
    """About a thousand of the values, or all, in order and without NaN."""
    sample = np.sort(values[:: 1 if whole else 1 + len(values) // _SAMPLE])
    return sample[: np.searchsorted(sample, np.nan)]


def _may_be_wild(ordered: np.ndarray, lowest: float, highest: float) -> bool:
    centre, n_tail = ordered[len(ordered) // 2], len(ordered) // _TAIL
    inner = max(centre - ordered[n_tail], ordered[-1 - n_tail] - centre)
    return bool(max(centre - lowest, highest - centre) / _JUMP > inner)


def tame_reach(ordered: np.ndarray) -> float:
    """How far from their median the sorted values lie, wild ones apart; infinite if none is.

    Wild values lie 50 times as far out as any of the rest. A long tail has no such gap.
    """
    if not _may_be_wild(ordered, ordered[0], ordered[-1]):
        return math.inf
    distances = np.abs(ordered - ordered[len(ordered) // 2])
    distances = np.sort(distances[distances > 0])
    tail = distances[-1 - len(distances) // _TAIL :]
    gaps = np.flatnonzero(tail[1:] / _JUMP > tail[:-1])
    return float(tail[gaps[0]]) if len(gaps) else math.inf


def wild_positions(values: np.ndarray, extent: tuple[float, float]) -> list[int]:
    """The positions of the wild ones among `values`, which are NaN or within `extent`."""
    sample = sorted_sample(values)
    if not len(sample) or not _may_be_wild(sample, *extent):
        return []
    ordered = sorted_sample(values, whole=True)
    distances = np.abs(values - ordered[len(ordered) // 2])
    return np.flatnonzero(distances > tame_reach(ordered)).tolist()
