"""Kernels for the noise of single cells, and for draws of categories and donors.

Noise is a hash of a key and the cell's row, so it does not depend on how rows are divided.
"""

import math

import numpy as np

from fcs.jit import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MAGNITUDE = 0x7FFFFFFFFFFFFFFF
_TRIES = 32


@kernel
def _hash(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of SplitMix64 (Steele, Lea and Flood 2014) started at `key`."""
    z = key + np.uint64(counter + 1) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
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
def categories(keys: np.ndarray, rows: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Draw a class for each row from (chains, classes, rows) chances that sum to one."""
    out = np.zeros((len(keys), len(rows)), np.int64)
    for k in range(len(keys)):
        for i in range(len(rows)):
            left = _uniform(keys[k], rows[i])
            for level in range(chances.shape[1] - 1):
                left -= chances[k, level, i]
                out[k, i] += left > 0.0
    return out


@kernel
def pack(scores: np.ndarray, mask: int) -> None:
    """Turn the bits of floats into integers of the same order, with their index under `mask`."""
    for i in range(len(scores)):
        bits = scores[i]
        ranked = -(bits & _MAGNITUDE) if bits < 0 else bits
        scores[i] = (ranked & ~mask) | i


@kernel
def _score(packed: int, mask: int) -> float:
    ranked = packed & ~mask
    return math.copysign(np.int64(abs(ranked)).view(np.float64), ranked)


@kernel
def extent(ranked: np.ndarray, mask: int) -> tuple[float, float]:
    """Return a range that just holds the scores from which sorted integers were packed."""
    return _score(ranked[0], mask), _score(ranked[-1] + mask + 1, mask)


@kernel
def slide(
    donors: np.ndarray, recipients: np.ndarray, mask: int, size: int, out: np.ndarray
) -> None:
    """Find where the `size` nearest donors of each recipient begin; both are packed and sorted.

    The merge has no branch on the data, which a processor could not predict.
    """
    low = at = np.uint64(0)
    last, span, one = np.uint64(len(donors) - size), np.uint64(size), np.uint64(1)
    while at < len(recipients) and low < last:
        reach = _score(donors[low], mask) + _score(donors[low + span], mask)
        onward = np.uint64(reach < 2.0 * _score(recipients[at], mask))
        out[at] = low
        low += onward
        at += one - onward
    for i in range(np.int64(at), len(recipients)):
        out[i] = low


@kernel
def _nearest_allowed(
    donors: np.ndarray,
    mask: int,
    score: float,
    right: int,
    size: int,
    values: np.ndarray,
    weights: np.ndarray,
    lower: float,
    upper: float,
    key: np.uint64,
) -> int:
    """Choose by weight among the `size` nearest donors within the limits; −1 if there is none."""
    while right < len(donors) and _score(donors[right], mask) < score:
        right += 1
    left, found, total, choice = right - 1, 0, 0.0, -1
    while found < size and (left >= 0 or right < len(donors)):
        if left < 0 or (
            right < len(donors)
            and _score(donors[left], mask) + _score(donors[right], mask) < 2.0 * score
        ):
            place, right = right, right + 1
        else:
            place, left = left, left - 1
        donor = donors[place] & mask
        if lower <= values[donor] <= upper:
            weight = weights[donor] if len(weights) else 1.0
            total += weight
            found += 1
            if _uniform(key, -1 - found) * total <= weight:
                choice = place
    return choice


@kernel
def _weigh_group(
    donors: np.ndarray,
    mask: int,
    place: int,
    weights: np.ndarray,
    key: np.uint64,
    bootstrap: bool,
    groups: np.ndarray,
    running: np.ndarray,
) -> None:
    """Record the extent of the tied group around `place`, and its running bootstrap weights."""
    tied = donors[place] & ~mask
    start = stop = place
    while start > 0 and donors[start - 1] & ~mask == tied:
        start -= 1
    total, stop = 0.0, start
    while stop < len(donors) and donors[stop] & ~mask == tied:
        donor = donors[stop] & mask
        weight = weights[donor] if len(weights) else 1.0
        total += -weight * math.log(_uniform(key, donor)) if bootstrap else weight
        running[stop] = total
        stop += 1
    for member in range(start, stop):
        groups[member, 0], groups[member, 1] = start, stop


@kernel
def _from_group(
    donors: np.ndarray,
    mask: int,
    start: int,
    stop: int,
    running: np.ndarray,
    values: np.ndarray,
    lower: float,
    upper: float,
    key: np.uint64,
) -> int:
    """Choose by weight among the tied donors `start:stop` that lie within the limits."""
    for attempt in range(1, _TRIES):
        wanted = _uniform(key, attempt) * running[stop - 1]
        place, count = start, stop - start
        while count > 1:
            half = count // 2
            place += half * (running[place + half - 1] < wanted)
            count -= half
        if lower <= values[donors[place] & mask] <= upper:
            return place
    total, choice = 0.0, start
    for place in range(start, stop):
        if lower <= values[donors[place] & mask] <= upper:
            weight = running[place] - (running[place - 1] if place > start else 0.0)
            total += weight
            if _uniform(key, _TRIES + place) * total <= weight:
                choice = place
    return choice


@kernel
def choose_donors(
    donors: np.ndarray,
    recipients: np.ndarray,
    mask: int,
    size: int,
    windows: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    limits: np.ndarray,
    key: np.uint64,
    bootstrap: bool,
    out: np.ndarray,
) -> None:
    """Write the index of each recipient's donor to `out`, or −1 where the limits allow none.

    `windows` comes from `slide`. `weights`, by donor, and `limits`, (2, recipients), may be empty.
    A donor that ties with others stands for its whole group.
    """
    groups = np.zeros((0, 2), np.int64)
    running = np.empty(0)
    cell_key, group_key = _hash(key, 0), _hash(key, 1)
    lower, upper = -np.inf, np.inf
    for i in range(len(recipients)):
        recipient = recipients[i] & mask
        own = _hash(cell_key, rows[recipient])
        if limits.size:
            lower, upper = limits[0, recipient], limits[1, recipient]
        if limits.size or len(weights):
            score = _score(recipients[i], mask)
            place = _nearest_allowed(
                donors, mask, score, windows[i], size, values, weights, lower, upper, own
            )
            if place < 0:
                out[recipient] = -1
                continue
        else:
            place = windows[i] + int(_uniform(own, 0) * size)
        before = place > 0 and (donors[place - 1] ^ donors[place]) & ~mask == 0
        if before or (place + 1 < len(donors) and (donors[place + 1] ^ donors[place]) & ~mask == 0):
            if not len(running):
                groups, running = np.zeros((len(donors), 2), np.int64), np.empty(len(donors))
            if groups[place, 1] == 0:
                _weigh_group(donors, mask, place, weights, group_key, bootstrap, groups, running)
            start, stop = groups[place, 0], groups[place, 1]
            place = _from_group(donors, mask, start, stop, running, values, lower, upper, own)
        out[recipient] = donors[place] & mask


@kernel
def moments(cells: np.ndarray, starts: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Return the mean and sample variance of each run of counted cells: (2, chains, runs)."""
    out = np.empty((2, len(cells), len(starts) - 1))
    for k in range(len(cells)):
        for j in range(len(starts) - 1):
            run, use = cells[k, starts[j] : starts[j + 1]], counted[starts[j] : starts[j + 1]]
            origin = run[0] if len(run) else 0.0
            count = total = squares = 0.0
            for i in range(len(run)):
                if use[i]:
                    count += 1.0
                    total += run[i] - origin
                    squares += (run[i] - origin) ** 2
            out[0, k, j] = origin + total / count
            spread = max(squares - total * total / count, 0.0)
            out[1, k, j] = spread / (count - 1.0) if count > 1.0 else np.nan
    return out
