"""Sorting scores, each with its index in its lowest bits, so that one sort ranks both."""

import numpy as np

from fcs.backends.cpu.simd import bits_of, from_bits, prefetch
from fcs.jit import kernel, part

TINY = 1e-290

_BUCKETED = range(1_000, 1_500_000)  # Fewer scores gain nothing, and more leave the cache.
_SAMPLE = 128
_AHEAD = 16
_MOST_NEIGHBOURS = 8


def rank(scores: np.ndarray, mask: int) -> None:
    """Sort each row of `scores` in place, once its indices are in the bits `mask`."""
    _pack(scores, mask)
    size = scores.shape[1]
    if size not in _BUCKETED:
        scores.sort()
        return
    buckets, dealt = np.empty((2, size), np.uint32), np.empty(size + 3)
    for own in scores:
        if not _bucket_sort(own, buckets, dealt):
            own.sort()


@kernel
def _pack(scores: np.ndarray, mask: int) -> None:
    for k in range(len(scores)):
        for i in range(scores.shape[1]):
            # Some processors flush the numbers next to zero, index and all.
            score = scores[k, i] if abs(scores[k, i]) > TINY else TINY
            scores[k, i] = from_bits((bits_of(score) & ~mask) | i)


@part
def _find_buckets(scores: np.ndarray, buckets: np.ndarray) -> None:
    """Give about one score to each bucket, if they roughly follow a t distribution on 2 df."""
    step, centre, spread = len(scores) // _SAMPLE, 0.0, TINY
    for i in range(_SAMPLE):
        centre += scores[i * step] / _SAMPLE
    for i in range(_SAMPLE):
        spread += abs(scores[i * step] - centre) / _SAMPLE
    factor, half = 0.6 / spread, np.float32(0.49999 * len(scores))
    for i in range(len(scores)):
        far = (scores[i] - centre) * factor
        z = np.float32(far if abs(far) < 1e9 else 1e9 if far > 0 else -1e9)
        buckets[i] = np.int32(half + half * z / np.sqrt(np.float32(1) + z * z))


@part
def _finish_sorting(dealt: np.ndarray, out: np.ndarray) -> None:
    """An insertion sort that holds the three largest so far, and so rarely has to branch."""
    a = b = c = last = -np.inf
    for i in range(len(dealt)):
        new = dealt[i]
        least, over_a, over_b = new if new < a else a, new if new > a else a, new if new > b else b
        a, b, c = over_a if over_a < b else b, over_b if over_b < c else c, new if new > c else c
        if i >= 3:
            at = np.uint64(i - 3)
            if least >= last:
                last = least
            else:
                while at and out[at - np.uint64(1)] > least:
                    out[at] = out[at - np.uint64(1)]
                    at -= np.uint64(1)
            out[at] = least


@kernel
def _bucket_sort(scores: np.ndarray, work: np.ndarray, dealt: np.ndarray) -> bool:
    """Sort in linear time, unless the scores crowd into few buckets; return whether it did."""
    buckets, starts, size = work[0], work[1], len(scores)
    _find_buckets(scores, buckets)
    for i in range(size):
        starts[i] = 0
    for i in range(size):
        starts[buckets[i]] += 1
    total = pairs = np.int64(0)
    for i in range(size):
        count = np.int64(starts[i])
        starts[i], total, pairs = total, total + count, pairs + count * count
    if pairs > _MOST_NEIGHBOURS * size:
        return False
    for i in range(size):
        prefetch(dealt, starts[buckets[min(i + _AHEAD, size - 1)]])
        at = starts[buckets[i]]
        dealt[at], starts[buckets[i]] = scores[i], at + 1
    dealt[size] = dealt[size + 1] = dealt[size + 2] = np.inf
    _finish_sorting(dealt, scores)
    return True
