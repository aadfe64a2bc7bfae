"""Kernels that grow one tree, and draw donors from its leaves.

Splits are sought in histograms of the predictors' ranks. The bins span only the ranks in the node,
and the best cut is refined in ever finer bins, so that resolution is not lost to binning.

A tree is `splits` (splits, 4), `thresholds`, and its rows in an order that keeps every node's rows
together. A split holds its predictor, where its right rows begin in that order, and the numbers of
its left and right splits, or `LEAF`. Split 0 is the root.
"""

from typing import NamedTuple

import numpy as np

from fcs.kit import kernel

LEAF = -1
PREDICTOR, MIDDLE, LEFT, RIGHT = range(4)
_LEAST_BITS, _MOST_BITS = 3, 5
# Gains that differ by rounding alone are ties, so that units cannot decide between them.
_BETTER = 1 + 1e-9
_NEGLIGIBLE = 1e-12
_BLOCK = 32
_TRIES = 32


class Rules(NamedTuple):
    """How a tree grows. Sizes are sums of weights.

    A node tries `mtry` predictors that vary in it: the `n_favoured` first, then others at random.
    A split must pay for itself with the share `cp` of the root's impurity, or under `local_cp`
    of the impurity that the root would have if it varied as much as the split's node.
    """

    mtry: int
    least_leaf: float
    least_parent: float
    cp: float = 0.0
    n_favoured: int = 0
    local_cp: bool = False


@kernel
def _bit_length(number: int) -> int:
    return int(np.float64(number).view(np.int64) >> 52) - 1022


@kernel
def _load_numbers(
    y: np.ndarray, weights: np.ndarray, rows: np.ndarray, terms: np.ndarray, totals: np.ndarray
) -> float:
    """Write each row's weight and weighted target, and their totals; return the sum of squares."""
    origin = y[rows[0]]
    weight = total = squares = 0.0
    for i in range(len(rows)):
        own, deviation = weights[rows[i]], y[rows[i]] - origin
        terms[2 * i], terms[2 * i + 1] = own, own * deviation
        weight += own
        total += own * deviation
        squares += own * deviation * deviation
    totals[0], totals[1] = weight, total
    return squares - total * (total / weight)


@kernel
def _load_classes(
    y: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    terms: np.ndarray,
    totals: np.ndarray,
    numbering: np.ndarray,
) -> tuple[float, int]:
    """Write each row's weight and class, and the totals; return Gini's index and their number.

    Only the classes in the node are numbered, from 1, so small nodes have small histograms.
    """
    width = 1
    totals[0] = 0.0
    for i in range(len(rows)):
        own, level = weights[rows[i]], int(y[rows[i]])
        if not numbering[level]:
            numbering[level], totals[width] = width, 0.0
            width += 1
        terms[2 * i], terms[2 * i + 1] = own, numbering[level]
        totals[0] += own
        totals[numbering[level]] += own
    for row in rows:
        numbering[int(y[row])] = 0
    impurity = 0.0
    for k in range(1, width):
        impurity += totals[k] * (1 - totals[k] / totals[0])
    return impurity, width


@kernel
def _cut_numbers(
    keys: np.ndarray,
    terms: np.ndarray,
    totals: np.ndarray,
    bins: np.ndarray,
    grid: tuple[int, int, int, int, int],
    least: float,
) -> tuple[float, int]:
    """Return the greatest fall in the sum of squares, and the first rank to the right of its cut.

    `grid` holds the number of keys, the range that they are clipped to, and log₂ of a bin's width.
    `bins` is all zeros, and is left so.
    """
    size, low, high, shift, n_bins = grid
    one = np.uint64(1)
    for i in range(np.uint64(size)):
        at = np.uint64(2 * ((min(max(keys[i], low), high) - low) >> shift))
        own, term = terms[i + i], terms[i + i + one]
        bins[at] += own
        bins[at + one] += term
    weight, mean = totals[0], totals[1] / totals[0]
    floor = least * (weight - least)
    best, best_bin, left, total = 0.0, 0, 0.0, 0.0
    for b in range(np.uint64(n_bins)):
        left += bins[b + b]
        total += bins[b + b + one]
        bins[b + b] = bins[b + b + one] = 0.0
        product = left * (weight - left)
        gain = (total - mean * left) ** 2 * np.float64(product >= floor) / max(product, floor)
        best_bin = int(np.int64(b)) if gain > best * _BETTER else best_bin
        best = gain if gain > best else best
    return best * weight, low + ((best_bin + 1) << shift)


@kernel
def _cut_classes(
    keys: np.ndarray,
    terms: np.ndarray,
    totals: np.ndarray,
    bins: np.ndarray,
    grid: tuple[int, int, int, int, int],
    least: float,
    width: int,
) -> tuple[float, int]:
    """Like `_cut_numbers` for Gini's index, which is the sum of squares of the class indicators."""
    size, low, high, shift, n_bins = grid
    # The first `width` bins hold the running sums.
    for i in range(size):
        at = width * (1 + ((min(max(keys[i], low), high) - low) >> shift))
        bins[np.uint64(at)] += terms[2 * i]
        bins[np.uint64(at + int(terms[2 * i + 1]))] += terms[2 * i]
    weight, best, best_bin, left = totals[0], 0.0, 0, 0.0
    for b in range(n_bins):
        first = np.uint64(width * (b + 1))
        if not bins[first]:
            continue
        left += bins[first]
        bins[first], share, squares = 0.0, left / weight, 0.0
        for k in range(np.uint64(1), np.uint64(width)):
            bins[k] += bins[first + k]
            bins[first + k] = 0.0
            squares += (bins[k] - share * totals[k]) ** 2
        gain = squares / (left * (weight - left)) if min(left, weight - left) >= least else 0.0
        if gain > best * _BETTER:
            best, best_bin = gain, b
    for level in range(width):
        bins[level] = 0.0
    return best * weight, low + ((best_bin + 1) << shift)


@kernel
def _gather(ranks: np.ndarray, j: int, rows: np.ndarray, keys: np.ndarray) -> tuple[int, int]:
    """Copy the ranks of `rows` on predictor `j` to `keys`, and return their range."""
    for i in range(len(rows)):
        keys[i] = ranks[np.uint64(j), rows[i]]
    # Whole blocks of keys use vector instructions; the rest of the last block is filled in.
    low = high = keys[0]
    for i in range(_BLOCK):
        keys[np.uint64(len(rows) + i)] = low
    for i in range((len(rows) + _BLOCK - 1) & -_BLOCK):
        low, high = min(low, keys[i]), max(high, keys[i])
    return int(np.int64(low)), int(np.int64(high))


@kernel
def _partition(
    keys: np.ndarray, cut: int, rows: np.ndarray, spare: np.ndarray
) -> tuple[int, int, int]:
    """Move the rows below `cut` to the front; return their number and the rows beside the cut."""
    n_left = n_right = 0
    below, above = 0, 1 << 62
    for i in range(len(rows)):
        row, is_left = rows[i], keys[i] < cut
        rows[np.uint64(n_left)] = spare[np.uint64(n_right)] = row
        n_left += is_left
        n_right += not is_left
        packed = np.int64(keys[i]) << 32 | np.int64(row)
        below = max(below, int(packed & -np.int64(is_left)))
        above = min(above, int(packed | np.int64(is_left) << 62))
    for i in range(n_right):
        rows[np.uint64(n_left + i)] = spare[i]
    return n_left, below & 0xFFFFFFFF, above & 0xFFFFFFFF


@kernel
def _best_cut(
    ranks: np.ndarray,
    rows: np.ndarray,
    candidates: np.ndarray,
    rules: Rules,
    rng: np.random.Generator,
    keys: np.ndarray,
    terms: np.ndarray,
    totals: np.ndarray,
    bins: np.ndarray,
    width: int,
) -> tuple[float, int, int]:
    """Return a node's best gain, predictor and cut, and leave that predictor's ranks in `keys`."""
    size, least = len(rows), rules.least_leaf
    bits = min(max(_bit_length(size) - 1, _LEAST_BITS), _MOST_BITS)
    best, best_j, cut, shift, n_tried = 0.0, 0, 0, 0, 0
    for drawn in range(len(candidates)):
        if drawn >= rules.n_favoured:
            pick = drawn + int(rng.random() * (len(candidates) - drawn))
            candidates[pick], candidates[drawn] = candidates[drawn], candidates[pick]
        low, high = _gather(ranks, candidates[drawn], rows, keys)
        if low == high:
            continue
        grid = size, low, high, max(_bit_length(high - low) - bits, 0), 1 << bits
        if width:
            gain, own_cut = _cut_classes(keys, terms, totals, bins, grid, least, width)
        else:
            gain, own_cut = _cut_numbers(keys, terms, totals, bins, grid, least)
        if gain > best * _BETTER:
            best, best_j, cut, shift = gain, drawn, own_cut, grid[3]
        n_tried += 1
        if n_tried == rules.mtry:
            break
    low, high = _gather(ranks, candidates[best_j], rows, keys)
    span = high - low
    # Look closer at the two bins beside the cut, until a bin holds about one row.
    while shift and size << shift > span:
        reach, shift = 1 << shift, max(shift - bits + 1, 0)
        low, high = cut - reach - (1 << shift), cut + reach
        grid = size, low, high, shift, ((high - low) >> shift) + 1
        if width:
            best, cut = _cut_classes(keys, terms, totals, bins, grid, least, width)
        else:
            best, cut = _cut_numbers(keys, terms, totals, bins, grid, least)
    return best, candidates[best_j], cut


@kernel
def grow(
    x: np.ndarray,
    ranks: np.ndarray,
    y: np.ndarray,
    n_classes: int,
    weights: np.ndarray,
    rows: np.ndarray,
    candidates: np.ndarray,
    rules: Rules,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grow a tree, and return its splits, their thresholds and their gains.

    `x` and `ranks` are (predictors, rows); `y` holds numbers, or codes below `n_classes`. `rows`
    and `candidates`, the predictors with the favoured ones first, are reordered.
    """
    n = len(rows)
    splits, thresholds, gains = np.empty((n, 4), np.int32), np.empty(n), np.empty(n)
    terms, totals = np.empty(2 * n), np.empty(n_classes + 2)
    bins = np.zeros(((1 << _MOST_BITS) + 3) * (n_classes + 2))
    keys, spare = np.empty(n + _BLOCK, np.int32), np.empty(n, np.int32)
    numbering = np.zeros(n_classes, np.int32)
    # A waiting node is its range of rows, its parent, and its side there.
    waiting = [(0, n, 0, LEFT)]
    n_splits, root_weight, root_impurity, shares = 0, 0.0, 0.0, np.empty(n)
    while waiting:
        start, stop, parent, side = waiting.pop()
        own, width = rows[start:stop], 0
        if n_classes:
            impurity, width = _load_classes(y, weights, own, terms, totals, numbering)
        else:
            impurity = _load_numbers(y, weights, own, terms, totals)
        if not n_splits:
            root_weight, root_impurity = totals[0], impurity
        whole = impurity * (root_weight / totals[0]) if rules.local_cp else root_impurity
        is_small = totals[0] < max(rules.least_parent, 2 * rules.least_leaf)
        if is_small or impurity <= rules.cp * whole or not len(candidates):
            continue
        gain, j, cut = _best_cut(
            ranks, own, candidates, rules, rng, keys, terms, totals, bins, width
        )
        if gain <= _NEGLIGIBLE * impurity:
            continue
        n_left, below, above = _partition(keys, cut, own, spare)
        if not 0 < n_left < len(own):
            continue
        halfway, middle = 0.5 * x[j, below] + 0.5 * x[j, above], start + n_left
        thresholds[n_splits] = halfway if halfway < x[j, above] else x[j, below]
        splits[parent, side], gains[n_splits], shares[n_splits] = n_splits, gain, gain / whole
        splits[n_splits, PREDICTOR], splits[n_splits, MIDDLE] = j, middle
        splits[n_splits, LEFT] = splits[n_splits, RIGHT] = LEAF
        waiting.append((middle, stop, n_splits, RIGHT))
        waiting.append((start, middle, n_splits, LEFT))
        n_splits += 1
    n_splits = _prune(splits, shares, n_splits, rules.cp)
    return splits[:n_splits], thresholds[:n_splits], gains[:n_splits]


@kernel
def _prune(splits: np.ndarray, gains: np.ndarray, n_splits: int, price: float) -> int:
    """Unlink the branches that gain less than their splits cost; return 0 if that is all."""
    surplus = np.empty(n_splits)
    for node in range(n_splits - 1, -1, -1):
        surplus[node] = gains[node] - price
        for side in (LEFT, RIGHT):
            child = splits[node, side]
            if child != LEAF and surplus[child] > 0:
                surplus[node] += surplus[child]
            else:
                splits[node, side] = LEAF
    return n_splits if n_splits and surplus[0] > 0 else 0


@kernel
def rank(values: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    """Number the distinct `values` from 0 upwards, given the `order` that sorts them."""
    count, last = 0, values[order[0]]
    for row in order:
        count += values[row] != last
        out[row], last = count, values[row]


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
    recipients: np.ndarray,
    rng: np.random.Generator,
    out: np.ndarray,
) -> None:
    """For each of the `recipients`, write the value of a donor from its leaf, drawn by weight.

    A value outside the (2, rows) `limits` is drawn again, from ever larger nodes, and stays if even
    the root yields none. `cumulative` sums the weights of `donors`.
    """
    starts, stops = np.empty(len(splits) + 1, np.int64), np.empty(len(splits) + 1, np.int64)
    starts[0], stops[0] = 0, len(donors)
    for i in recipients:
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
