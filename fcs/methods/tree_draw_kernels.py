"""Kernels that draw donors from the leaves of a tree, which `tree_kernels` describes."""

import numpy as np

from fcs.kit import kernel
from fcs.methods.tree_kernels import LEAF, LEFT, MIDDLE, PREDICTOR, RIGHT

_TRIES = 32


@kernel
def _weighted_position(cumulative: np.ndarray, start: int, stop: int, uniform: float) -> int:
    before = cumulative[start - 1] if start else 0.0
    goal = before + uniform * (cumulative[stop - 1] - before)
    stop -= 1
    while start < stop:
        middle = (start + stop) >> 1
        if cumulative[middle] > goal:
            stop = middle
        else:
            start = middle + 1
    return start


@kernel
def draw(
    splits: np.ndarray,
    thresholds: np.ndarray,
    donors: np.ndarray,
    cumulative: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    limits: np.ndarray,
    uniforms: np.ndarray,
    takers: np.ndarray,
    rng: np.random.Generator,
    out: np.ndarray,
) -> None:
    """For each of `takers`, write the value of a donor from its leaf, drawn by weight.

    A value outside the (2, rows) `limits` is drawn again, from ever larger nodes, and stays if even
    the root yields none. `cumulative` sums the weights of `donors`.
    """
    starts, stops = np.empty(len(splits) + 1, np.int64), np.empty(len(splits) + 1, np.int64)
    starts[0], stops[0] = 0, len(donors)
    for i in takers:
        node, depth = 0 if len(splits) else LEAF, 0
        while node != LEAF:
            is_left = x[splits[node, PREDICTOR], i] <= thresholds[node]
            starts[depth + 1] = starts[depth] if is_left else splits[node, MIDDLE]
            stops[depth + 1] = splits[node, MIDDLE] if is_left else stops[depth]
            node, depth = splits[node, LEFT if is_left else RIGHT], depth + 1
        for attempt in range(_TRIES * (depth + 1)):
            level, uniform = depth - attempt // _TRIES, rng.random() if attempt else uniforms[i]
            position = _weighted_position(cumulative, starts[level], stops[level], uniform)
            value = values[donors[position]]
            is_within = limits[0, i] <= value <= limits[1, i]
            if is_within or not attempt:
                out[i] = value
            if is_within:
                break
