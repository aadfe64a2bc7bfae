"""Kernels that complete a tile for one chain at a time: XᵀWX and X itself. See `tiles`."""

from typing import Any

import numpy as np

from fcs.backends.cpu.simd import (
    REGISTER_BYTES,
    add_totals,
    fma,
    load_register,
    store,
    zero_register,
)
from fcs.backends.cpu.tiles import STRIDE, TILE, Panel, aligned, read_tile, tile_end
from fcs.jit import kernel, part

# A workspace holds four weighted columns of a tile, its weights, and then all its columns.
_WEIGHTS, _COLUMNS = 4 * STRIDE, 5 * STRIDE


@part
def _patch(
    panel: Panel, tile: int, columns: np.ndarray, cells: np.ndarray, chain: int, x: np.ndarray
) -> None:
    """Overwrite the holes of a tile, (columns, rows), with one chain's cells."""
    _, hole_start, hole_at = panel
    for j in range(len(columns)):
        slot, level = columns[j].slot, columns[j].level
        centre, factor = columns[j].centre, columns[j].factor
        for h in range(hole_start[slot, tile], hole_start[slot, tile + 1]):
            value = cells[h, np.uint64(chain)]
            value = np.float64(value == level) if level else (value - centre) * factor
            x[np.uint64(j * STRIDE + hole_at[h])] = value


@part
def _add_three(three: Any, other: Any, sums: Any) -> Any:
    (a, b, c), (p, q, r) = three, sums
    return fma(a, other, p), fma(b, other, q), fma(c, other, r)


@part
def _add_products(x: np.ndarray, width: int, size: int, is_plain: bool, out: np.ndarray) -> None:
    """Add the upper triangle of XᵀWX to `out`; both are padded by three zero columns.

    Four columns meet three at a time: twelve sums and their operands fill the vector registers.
    `is_plain` says that all weights are one.
    """
    step, zero = REGISTER_BYTES // x.itemsize, zero_register(x)
    for a in range(0, width, 4):
        four = (_COLUMNS + a * STRIDE) * is_plain
        for r in range(0 if is_plain else min(4, width - a)):
            for i in range(0, size, step):
                own = load_register(x, _COLUMNS + (a + r) * STRIDE + i)
                store(x, r * STRIDE + i, own * load_register(x, _WEIGHTS + i))
        for b in range(0, min(a + 4, width), 3):
            s = t = u = v = zero, zero, zero
            at, i = _COLUMNS + b * STRIDE, 0
            while i < size:
                three = (
                    load_register(x, at + i),
                    load_register(x, at + STRIDE + i),
                    load_register(x, at + 2 * STRIDE + i),
                )
                s = _add_three(three, load_register(x, four + i), s)
                t = _add_three(three, load_register(x, four + STRIDE + i), t)
                u = _add_three(three, load_register(x, four + 2 * STRIDE + i), u)
                v = _add_three(three, load_register(x, four + 3 * STRIDE + i), v)
                i += step
            add_totals(out, b * len(out) + a, (s[0], t[0], u[0], v[0]))
            add_totals(out, (b + 1) * len(out) + a, (s[1], t[1], u[1], v[1]))
            add_totals(out, (b + 2) * len(out) + a, (s[2], t[2], u[2], v[2]))


@kernel
def crossproducts(
    panel: Panel,
    picks: np.ndarray,
    columns: np.ndarray,
    cells: np.ndarray,
    chains: np.ndarray,
    weights: np.ndarray,
    zero: np.floating,
    out: np.ndarray,
) -> None:
    """Write XᵀWX for (chains, sets, picks) weights, or none, to (chains, sets, q, q) `out`.

    A tile's sums have the precision of `zero`, and those of several tiles are doubles.
    """
    n_sets, n = out.shape[1], len(columns)
    sums = np.zeros((len(chains) * n_sets, n + 4, n + 4))
    work = aligned(_COLUMNS + (n + 4) * STRIDE, zero)
    x, start = work[_COLUMNS:], np.int64(0)
    for i in range(TILE):
        x[n * STRIDE + i] = 1.0
    while start < len(picks):
        stop, tile = tile_end(picks, start), picks[start] // TILE
        size, is_plain = (
            picks[stop - 1] - tile * TILE + 1,
            stop - start == TILE and not weights.size,
        )
        for j in range(n):
            read_tile(panel.values, tile, columns[j], x, j * STRIDE)
        for i in range(TILE):
            work[_WEIGHTS + i] = 0.0
        for fit in range(len(sums)):
            k, s = fit // n_sets, fit % n_sets
            if not s:
                _patch(panel, tile, columns, cells, chains[k], x)
            for i in range(np.uint64(start), np.uint64(stop * (weights.size > 0 or not fit))):
                at = np.uint64(_WEIGHTS + (picks[i] & (TILE - 1)))
                work[at] = weights[k, s, i] if weights.size else 1.0
            _add_products(work, n + 1, size, is_plain, sums[fit])
        start = stop
    for fit in range(len(sums)):
        own = out[fit // n_sets, fit % n_sets]
        for a in range(n + 1):
            row = np.uint64(columns[a].place if a < n else 0)
            for b in range(a, n + 1):
                column = np.uint64(columns[b].place if b < n else 0)
                own[row, column] = own[column, row] = sums[fit, a, np.uint64(b)]


@kernel
def dense(
    panel: Panel,
    picks: np.ndarray,
    columns: np.ndarray,
    cells: np.ndarray,
    chain: int,
    out: np.ndarray,
    first: int,
) -> None:
    """Write one chain's columns, each to the row before its place in `out[:, first:]`."""
    x, start = aligned(len(columns) * STRIDE, 0.0), np.int64(0)
    while start < len(picks):
        stop, tile = tile_end(picks, start), picks[start] // TILE
        for j in range(len(columns)):
            read_tile(panel.values, tile, columns[j], x, j * STRIDE)
        _patch(panel, tile, columns, cells, chain, x)
        for j in range(len(columns)):
            source, target = x[j * STRIDE :], out[columns[j].place - 1, first:]
            for i in range(np.uint64(start), np.uint64(stop)):
                target[i] = source[np.uint64(picks[i] & (TILE - 1))]
        start = stop


@kernel
def by_level(
    codes: np.ndarray, n_levels: int, vectors: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Sum (vectors, rows) times the rows' weights within each level: (vectors, levels)."""
    out = np.zeros((len(vectors), n_levels))
    for j in range(len(vectors)):
        for i in range(len(codes)):
            out[j, np.uint64(codes[i])] += vectors[j, i] * weights[i]
    return out


@kernel
def downdate(
    whole: np.ndarray, starts: np.ndarray, columns: np.ndarray, least: np.ndarray, some: np.ndarray
) -> np.ndarray:
    """Replace `some` by the design's share of `whole`, in which slots begin at `starts`, less it.

    Returns, by chain, whether each slot's sums of squares keep their `least` share.
    """
    places, trusted = np.empty(len(columns) + 1, np.uint64), np.empty(len(some), np.bool_)
    places[0] = 0
    for j in range(len(columns)):
        places[j + 1] = starts[columns[j].slot] + max(columns[j].level - 1, 0)
    for k in range(len(some)):
        trusted[k] = True
        for a in range(len(places)):
            for b in range(len(places)):
                some[k, a, b] = whole[k, places[a], places[b]] - some[k, a, b]
            if a and least[columns[a - 1].slot]:
                trusted[k] &= (
                    some[k, a, a] >= least[columns[a - 1].slot] * whole[k, places[a], places[a]]
                )
    return trusted
