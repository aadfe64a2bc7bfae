"""Kernels for the noise of single cells, and for draws of categories and donors.

Noise is a hash of a key and the cell's row, so it does not depend on how rows are divided.
"""

import math
from typing import Any, cast

import numpy as np

from fcs.backends.cpu.simd import LANES, bits_of, count_less, load, splat
from fcs.jit import inlined, kernel, part

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
WINDOW, WEIGHTS, TIES = cast("list[int]", np.arange(3))
"""The streams of a match. Each plain int would compile `_hash` again."""
BYTE_WEIGHTS = np.ceil(-4096 * np.log((np.arange(256) + 0.5) / 256))
"""Exponential quantiles, of which a random byte picks a Bayesian bootstrap weight. They are whole,
so that their sums are exact in any order."""

_SPARSE = 200  # Donors to a recipient, past which a search beats a walk.
_SPARE = LANES + 9
_TRIES = 32
_LEAST_RUN = 16  # Ranked donors that share a cap on their weights.


@part
def _hash(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of SplitMix64 (Steele, Lea and Flood 2014) started at `key`."""
    z = key + np.uint64(counter + 1) * GOLDEN
    z = (z ^ (z >> np.uint64(30))) * MIXERS[0]
    z = (z ^ (z >> np.uint64(27))) * MIXERS[1]
    return z ^ (z >> np.uint64(31))


@part
def _uniform(key: np.uint64, counter: int) -> float:
    """A uniform number strictly between 0 and 1."""
    return (np.int64(_hash(key, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def subkeys(keys: np.ndarray, counter: int) -> np.ndarray:
    """Return the keys of stream number `counter` under each of `keys`."""
    out = np.empty(len(keys), np.uint64)
    for k in range(len(keys)):
        out[k] = _hash(keys[k], counter)
    return out


@kernel
def uniforms(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(keys), len(rows)))
    for k in range(len(keys)):
        for i in range(len(rows)):
            out[k, i] = _uniform(keys[k], rows[i])
    return out


@kernel
def normals(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Standard normal noise, by the Box-Muller transform."""
    out = np.empty((len(keys), len(rows)))
    for k in range(len(keys)):
        for i in range(len(rows)):
            radius = math.sqrt(-2.0 * math.log(_uniform(keys[k], 2 * rows[i])))
            out[k, i] = radius * math.cos(math.pi * _uniform(keys[k], 2 * rows[i] + 1))
    return out


@kernel
def categories(keys: np.ndarray, rows: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Draw a class for each row from (chains, classes, rows) probabilities that sum to one."""
    out = np.zeros((len(keys), len(rows)), np.int64)
    for k in range(len(keys)):
        for i in range(len(rows)):
            left = _uniform(keys[k], rows[i])
            for level in range(probabilities.shape[1] - 1):
                left -= probabilities[k, level, i]
                out[k, i] += left > 0.0
    return out


@part
def _accumulate(
    ranked: np.ndarray,
    mask: int,
    key: np.uint64,
    bootstrap: bool,
    weights: np.ndarray,
    running: np.ndarray,
) -> None:
    """Write the total weight of the ranked donors before each place, and `_SPARE` more."""
    total = running[0] = 0.0
    for first in range(0, len(ranked) + LANES, 8):
        word, within = _hash(key, first >> 3), 0.0
        for offset in range(8):
            weight = BYTE_WEIGHTS[word & np.uint64(255)] if bootstrap else 1.0
            if len(weights) and first + offset < len(ranked):
                weight *= weights[bits_of(ranked[first + offset]) & mask]
            within += weight
            running[np.uint64(first + offset + 1)] = total + within
            word >>= np.uint64(8)
        total += within


@inlined
def _pick(running: np.ndarray, start: int, stop: int, share: float) -> int:
    """Return the place at which the weights from `start` to `stop` reach `share` of their total."""
    before = running[np.uint64(start)]
    wanted, count = before + share * (running[np.uint64(stop)] - before), stop - start
    while count > LANES:
        half = count >> 1
        start += half * (running[np.uint64(start + half)] < wanted)
        count -= half
    return start + min(count_less(load(running, start + 1), splat(wanted)), count - 1)


@part
def _tied_group(ranked: np.ndarray, mask: int, place: int) -> tuple[int, int]:
    """Return the range of places that share the score at `place`."""
    tied, start, stop, step = bits_of(ranked[place]) & ~mask, place, place, 1
    while step:
        if start >= step and bits_of(ranked[start - step]) & ~mask == tied:
            start, step = start - step, 2 * step
        else:
            step //= 2
    step = 1
    while step:
        if stop + step < len(ranked) and bits_of(ranked[stop + step]) & ~mask == tied:
            stop, step = stop + step, 2 * step
        else:
            step //= 2
    return start, stop + 1


@inlined
def _window(ranked: np.ndarray, size: int, low: int, twice: float, is_sparse: bool) -> int:
    """Return where the `size` nearest to half of `twice` begin, which is not before `low`."""
    high = len(ranked) - size
    while not is_sparse and low + 2 * LANES <= high:
        # Counting many steps at once spares a branch that no processor could predict.
        steps = count_less(load(ranked, low) + load(ranked, low + size), splat(twice))
        steps += count_less(
            load(ranked, low + LANES) + load(ranked, low + LANES + size), splat(twice)
        )
        low += steps
        if steps < 2 * LANES:
            return low
    while low < high:
        middle = (low + high) >> 1
        if ranked[middle] + ranked[middle + size] < twice:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def pick_nearest(
    donors: np.ndarray,
    recipients: np.ndarray,
    mask: int,
    size: int,
    bootstrap: bool,
    rows: np.ndarray,
    keys: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Give each recipient one of its `size` nearest donors, or one that is tied with it.

    Both sides are ranked, and like `chosen` have the chains on their first axis.
    """
    n_donors, weights = donors.shape[1], np.empty(0)
    running, is_sparse = np.empty(n_donors + _SPARE), n_donors > _SPARSE * len(rows)
    for k in range(len(keys)):
        ranked, low, start, stop = donors[k], 0, 0, 0
        key, tie_key = _hash(keys[k], WINDOW), _hash(keys[k], TIES)
        _accumulate(ranked, mask, _hash(keys[k], WEIGHTS), bootstrap, weights, running)
        for i in range(len(rows)):
            low = _window(ranked, size, low, 2.0 * recipients[k, i], is_sparse)
            recipient = np.uint64(bits_of(recipients[k, i]) & mask)
            row = rows[recipient]
            at = _pick(running, low, low + size, _uniform(key, row))
            found = bits_of(ranked[np.uint64(at)])
            before = bits_of(ranked[np.uint64(at - (at > 0))]) ^ found
            after = bits_of(ranked[np.uint64(at + (at + 1 < n_donors))]) ^ found
            if (before & ~mask == 0) | (after & ~mask == 0):
                if not start <= at < stop:
                    start, stop = _tied_group(ranked, mask, at)
                found = bits_of(ranked[_pick(running, start, stop, _uniform(tie_key, row))])
            chosen[k, recipient] = found & mask


@part
def _thin(ranked: np.ndarray, mask: int, weights: np.ndarray, kept: np.ndarray) -> None:
    """Write each ranked donor's chance to be `kept` as one of a recipient's candidates.

    A draw by weight among a few donors favours the light ones, because it divides by the few's own
    total. Keeping each with the chance weight/cap has no such bias. The cap is the greatest weight
    nearby, unless that would send recipients too far for their candidates.
    """
    n, ordered = len(kept), np.empty(len(kept))
    run, reach = max(_LEAST_RUN, int(math.sqrt(n) / 2)), max(2.0, math.sqrt(n) / 6)
    for place in range(n):
        ordered[place] = weights[bits_of(ranked[place]) & mask]
    for first in range(0, n, run):
        start, stop, most, total = max(first - run, 0), min(first + 2 * run, n), 0.0, 0.0
        for place in range(start, stop):
            most, total = max(most, ordered[place]), total + ordered[place]
        cap = min(most, reach * total / (stop - start))
        for place in range(first, min(first + run, n)):
            kept[place] = min(ordered[place] / cap, 1.0)


@part
def _pick_near(
    score: float, right: int, size: int, probabilities: Any, allowed: Any, kept: Any, key: np.uint64
) -> int:
    """Draw a place among the `size` nearest donors that are allowed and `kept`; −1 if none is.

    `right` is the first place past `score`. An empty `kept` keeps all.
    """
    (running, donors, mask), (values, lower, upper) = probabilities, allowed
    left, found, total, picked = right - 1, 0, 0.0, -1
    is_free = lower == -np.inf and upper == np.inf
    while found < size and (left >= 0 or right < len(donors)):
        if left < 0 or (right < len(donors) and donors[left] + donors[right] < 2 * score):
            place, right = right, right + 1
        else:
            place, left = left, left - 1
        chance = kept[place] if len(kept) else 1.0
        if chance < 1.0 and _uniform(key, left - right) > chance:
            continue
        if is_free or lower <= values[bits_of(donors[place]) & mask] <= upper:
            weight = (running[place + 1] - running[place]) / chance
            total += weight
            found += 1
            if _uniform(key, found) * total <= weight:
                picked = place
    return picked


@part
def _pick_tied(place: int, probabilities: Any, allowed: Any, key: np.uint64) -> int:
    """Draw an allowed place among those tied with `place`."""
    (running, donors, mask), (values, lower, upper) = probabilities, allowed
    start, stop = _tied_group(donors, mask, place)
    for attempt in range(_TRIES):
        tried = _pick(running, start, stop, _uniform(key, attempt))
        if lower <= values[bits_of(donors[tried]) & mask] <= upper:
            return tried
    # So few of the group are allowed that it is quicker to go through them.
    total = 0.0
    for tried in range(start, stop):
        if lower <= values[bits_of(donors[tried]) & mask] <= upper:
            weight = running[tried + 1] - running[tried]
            total += weight
            if _uniform(key, _TRIES + tried) * total <= weight:
                place = tried
    return place


@kernel
def pick_allowed(
    donors: np.ndarray,
    recipients: np.ndarray,
    mask: int,
    size: int,
    bootstrap: bool,
    weights: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    limits: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Like `pick_nearest`, under the donors' `weights` and within (2, chains, rows) `limits`.

    Either may be empty. A recipient for whom no donor is allowed gets −1.
    """
    n_donors = donors.shape[1]
    running, kept = np.empty(n_donors + _SPARE), np.empty(len(weights))
    for k in range(len(keys)):
        _accumulate(donors[k], mask, _hash(keys[k], WEIGHTS), bootstrap, weights, running)
        _thin(donors[k], mask, weights, kept)
        key, tie_key = _hash(keys[k], WINDOW), _hash(keys[k], TIES)
        probabilities, right = (running, donors[k], mask), 0
        for i in range(len(rows)):
            score, recipient = recipients[k, i], bits_of(recipients[k, i]) & mask
            while right < n_donors and donors[k, right] < score:
                right += 1
            lower = limits[0, k, recipient] if limits.size else -np.inf
            upper = limits[1, k, recipient] if limits.size else np.inf
            allowed, own = (values, lower, upper), _hash(key, rows[recipient])
            place = _pick_near(score, right, size, probabilities, allowed, kept, own)
            if place < 0 < len(kept):
                place = _pick_near(score, right, size, probabilities, allowed, kept[:0], own)
            if place >= 0:
                place = _pick_tied(place, probabilities, allowed, _hash(tie_key, rows[recipient]))
                place = bits_of(donors[k, place]) & mask
            chosen[k, recipient] = place


@kernel
def move_outwards(
    donors: np.ndarray,
    recipients: np.ndarray,
    mask: int,
    size: int,
    values: np.ndarray,
    n_outer: int,
    scale: float,
    eligible: np.ndarray,
    limits: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Change the donors of recipients beyond the last; see `Recipients.match`.

    `eligible`, (chains, rows), and `limits` may be empty.
    """
    n_donors, n_recipients = donors.shape[1], recipients.shape[1]
    outer = np.empty(min(n_outer, n_donors), np.int64)
    offered = np.empty(len(outer))
    for k in range(len(donors)):
        for inwards in (1, -1):
            end, mean = (n_donors - 1) * (inwards < 0), 0.0
            for i in range(n_recipients):
                at = i if inwards > 0 else n_recipients - 1 - i
                score, edge = recipients[k, at], donors[k, end]
                recipient = bits_of(score) & mask
                if (bits_of(score) ^ bits_of(edge)) & ~mask == 0 or inwards * (edge - score) < 0:
                    break
                if i == 0:
                    for j in range(size):
                        mean += donors[k, end + inwards * j] / size
                    for j in range(len(outer)):
                        outer[j] = bits_of(donors[k, end + inwards * j]) & mask
                        offered[j] = values[outer[j]]
                if chosen[k, recipient] < 0 or (eligible.size and not eligible[k, recipient]):
                    continue
                wanted, best = values[chosen[k, recipient]] + scale * (score - mean), np.inf
                lower = limits[0, k, recipient] if limits.size else -np.inf
                upper = limits[1, k, recipient] if limits.size else np.inf
                for j in range(len(outer)):
                    if abs(offered[j] - wanted) < best and lower <= offered[j] <= upper:
                        best, chosen[k, recipient] = abs(offered[j] - wanted), outer[j]


@kernel
def moments(cells: np.ndarray, counted: np.ndarray, out: np.ndarray) -> None:
    """Write the means and sample variances of the counted (cells, chains) to (2, chains) `out`."""
    sums, count = np.zeros(out.shape), 0.0
    for i in range(len(cells)):
        count += counted[i]
        for k in range(cells.shape[1]):
            away = (cells[i, k] - cells[0, k]) * counted[i]
            sums[0, k] += away
            sums[1, k] += away * away
    for k in range(cells.shape[1]):
        spread = max(sums[1, k] - sums[0, k] * sums[0, k] / count, 0.0)
        out[0, k] = cells[0, k] + sums[0, k] / count
        out[1, k] = spread / (count - 1.0) if count > 1.0 else np.nan
