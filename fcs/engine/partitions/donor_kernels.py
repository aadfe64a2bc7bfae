"""Kernels that sort donors into bins of their scores, and cut shares from those bins."""

import math

import numpy as np

from fcs.jit import kernel

_OCTAVES, _BITS = 12, 5
_HALF = _OCTAVES << _BITS
N_BINS = 2 * _HALF
_ONE = 1023 << _BITS
_GOLDEN = (math.sqrt(5) - 1) / 2


@kernel
def bins_of(scores: np.ndarray, centre: float, factor: float, counts: np.ndarray) -> np.ndarray:
    """Return each score's bin, and add to the bins' `counts`.

    Bins are 1/32 wide about the centre, and twice as wide each time that 1 + |z| doubles.
    """
    bins = np.empty(len(scores), np.uint16)
    for i in range(len(scores)):
        z = (scores[i] - centre) * factor
        bits = int(np.float64(abs(z) + 1.0).view(np.int64))
        away = min((bits >> (52 - _BITS)) - _ONE, _HALF - 1)
        bins[i] = _HALF + away if z >= 0 else _HALF - 1 - away
    for i in range(len(scores)):
        counts[bins[i]] += 1
    return bins


@kernel
def by_bin(
    scores: np.ndarray,
    values: np.ndarray,
    bins: np.ndarray,
    sizes: np.ndarray,
    kept: np.ndarray,
    chances: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `kept` of each bin's (score, value) pairs to `out`, which has one row to spare.

    A bin's donors take its places in steps of the golden section from a random one, so that any run
    of places holds an even sample of the rows.
    """
    state, start = np.empty((len(sizes), 5), np.int64), 0
    for own, size in enumerate(sizes):
        stride = int(size * _GOLDEN)
        while math.gcd(stride, size) > 1:
            stride += 1
        state[own, 0], state[own, 1], state[own, 2] = int(chances[own] * size), stride, size
        state[own, 3], state[own, 4] = kept[own], start
        start += kept[own]
    for i in range(len(scores)):
        own = bins[i]
        at = state[own, 0] + state[own, 1]
        state[own, 0] = at = at - state[own, 2] * (at >= state[own, 2])
        place = np.uint64(state[own, 4] + at if at < state[own, 3] else start)
        out[place, 0], out[place, 1] = scores[i], values[i]


@kernel
def cut(
    pairs: np.ndarray,
    sizes: np.ndarray,
    skipped: np.ndarray,
    taken: np.ndarray,
    places: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copy `taken` of each bin's pairs to its place in the (2, donors) `out`.

    They follow the `skipped`, and go round at the bin's end.
    """
    start = 0
    for own in range(len(sizes)):
        done, at = 0, skipped[own] % max(sizes[own], 1)
        while done < taken[own]:
            count = min(taken[own] - done, sizes[own] - at)
            source, first = pairs[start + at :], places[own] + done
            scores, values = out[0, first:], out[1, first:]
            for i in range(count):
                scores[i], values[i] = source[i, 0], source[i, 1]
            done, at = done + count, 0
        start += sizes[own]
