"""Kernels for Xβ and Xᵀv. See `tiles`.

Observed cells are taken along the rows, for several fits (a chain and a set) at once. Imputed cells
are scattered, so they are taken one by one, with a chain in each lane.
"""

from typing import Any

import numpy as np

from fcs.backends.cpu.simd import LANES, bits_of, fma, from_bits, load, prefetch, splat, store
from fcs.backends.cpu.tiles import STRIDE, TILE, Panel, aligned, entry, read, read_tile, tile_end
from fcs.jit import inlined, kernel, part

_EXPONENT = 0x7FF << 52
_FITS = 5  # Their sums over eight rows, and the operands, fill the vector registers.
_STRIP = 16  # Columns that are read side by side.
_NEAR = 64  # So many rows of a strip, or of all lanes' sums, fit in the first cache.


@part
def _arrange(
    coefficients: np.ndarray,
    chains: np.ndarray,
    columns: np.ndarray,
    by_fit: np.ndarray,
    by_lane: np.ndarray,
) -> None:
    """Write slopes in the user's units, then the intercept and an anchor: by group of fits, and by
    group of chains and set.

    Sums begin at the anchor, which is so large that every term is rounded to the same grid. They
    are then the same in any order, so identical rows tie, whether observed or imputed.
    """
    n_sets, n = coefficients.shape[1], len(columns)
    for fit in range(len(chains) * n_sets):
        k, s, total = fit // n_sets, fit % n_sets, 0.0
        turn, lane = chains[k] // LANES * n_sets + s, chains[k] % LANES
        for j in range(n + 1):
            value = coefficients[k, s, columns[j].place if j < n else 0]
            total += abs(value)
            value *= columns[j].factor if j < n else 1.0
            # An odd last bit keeps a term from falling halfway between two points of the grid.
            value = from_bits(bits_of(value) | (value != 0.0))
            by_lane[turn, j, lane] = by_fit[fit // _FITS, j, fit % _FITS] = value
        anchor = 48.0 * from_bits(bits_of(total) & _EXPONENT)
        by_lane[turn, n + 1, lane] = by_fit[fit // _FITS, n + 1, fit % _FITS] = anchor


@part
def _score_observed(
    values: np.ndarray, tile: int, columns: np.ndarray, slopes: np.ndarray, sums: np.ndarray
) -> None:
    """Write the anchors plus the observed cells' terms to (fits, rows) `sums`."""
    size, n = min(TILE, values.shape[1] - tile * TILE), len(columns)
    for fit in range(len(slopes) * _FITS):
        for i in range(0, size, LANES):
            store(sums, fit * STRIDE + i, splat(slopes[fit // _FITS, n + 1, fit % _FITS]))
    for first in range(0, n, _STRIP):
        for group in range(np.uint64(len(slopes))):
            for i in range(0, size, LANES):
                at = np.int64(group) * _FITS * STRIDE + i
                a, b, c = load(sums, at), load(sums, at + STRIDE), load(sums, at + 2 * STRIDE)
                d, e = load(sums, at + 3 * STRIDE), load(sums, at + 4 * STRIDE)
                for j in range(np.uint64(first), np.uint64(min(first + _STRIP, n))):
                    x = read(values, tile * TILE + i, columns[j], _NEAR)
                    a = fma(x, splat(slopes[group, j, 0]), a)
                    b = fma(x, splat(slopes[group, j, 1]), b)
                    c = fma(x, splat(slopes[group, j, 2]), c)
                    d = fma(x, splat(slopes[group, j, 3]), d)
                    e = fma(x, splat(slopes[group, j, 4]), e)
                for fit, total in enumerate((a, b, c, d, e)):
                    store(sums, at + fit * STRIDE, total)


@part
def _score_holes(
    panel: Panel,
    tile: int,
    columns: np.ndarray,
    cells: np.ndarray,
    lane: int,
    slopes: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write the anchors plus the intercepts and imputed cells' terms to (rows, lanes) `sums`."""
    (values, hole_start, hole_at), m, n = panel, cells.shape[1], len(columns)
    base = load(slopes, n * LANES) + load(slopes, (n + 1) * LANES)
    for i in range(min(TILE, values.shape[1] - tile * TILE)):
        store(sums, i * LANES, base)
    for j in range(n):
        slot, level, centre = columns[j].slot, columns[j].level, columns[j].centre
        own = load(slopes, j * LANES)
        first, last = np.int64(hole_start[slot, tile]), np.int64(hole_start[slot, tile + 1])
        ahead = np.int64(hole_start[columns[min(j + 2, n - 1)].slot, tile]) - first
        for h in range(first, last):
            prefetch(cells, (h + ahead) * m + lane)
            x, at = entry(load(cells, h * m + lane), level, centre), hole_at[np.uint64(h)]
            store(sums, at * LANES, fma(x, own, load(sums, at * LANES)))


@kernel
def scores(
    panel: Panel,
    picks: np.ndarray,
    columns: np.ndarray,
    cells: np.ndarray,
    chains: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
    first: int,
) -> None:
    """Write Xβ for (chains, sets, design columns) coefficients to `out[:, :, first:]`."""
    n_chains, n_sets, _ = coefficients.shape
    by_fit = np.zeros((-(-n_chains * n_sets // _FITS), len(columns) + 2, _FITS))
    by_lane = np.zeros((-(-cells.shape[1] // LANES) * n_sets, len(columns) + 2, LANES))
    _arrange(coefficients, chains, columns, by_fit, by_lane)
    observed = aligned(len(by_fit) * _FITS * STRIDE, 0.0)
    imputed, start = aligned(np.int64(STRIDE * LANES), 0.0), np.int64(0)
    while start < len(picks):
        stop, tile = tile_end(picks, start), picks[start] // TILE
        _score_observed(panel.values, tile, columns, by_fit, observed)
        for turn in range(len(by_lane)):
            lane, s = turn // n_sets * LANES, turn % n_sets
            _score_holes(panel, tile, columns, cells, lane, by_lane[turn], imputed)
            for near in range(start, stop, _NEAR):
                for k in range(n_chains):
                    r, fit = chains[k] - lane, k * n_sets + s
                    anchor = by_fit[fit // _FITS, -1, fit % _FITS]
                    end = min(near + _NEAR, stop) * (0 <= r < LANES)
                    for i in range(np.uint64(near), np.uint64(end)):
                        row = picks[i] & (TILE - 1)
                        known = observed[np.uint64(fit * STRIDE + row)] - anchor
                        drawn = imputed[np.uint64(row * LANES + r)] - anchor
                        out[k, s, np.uint64(first) + i] = known + drawn
        start = stop


@inlined
def _add(sums: np.ndarray, place: int, vector: Any) -> None:
    store(sums, place * LANES, load(sums, place * LANES) + vector)


@part
def _project_observed(
    values: np.ndarray,
    tile: int,
    columns: np.ndarray,
    vectors: np.ndarray,
    four: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the products of observed cells and (fits, rows) `vectors` to (fits, columns, lanes)."""
    size = min(TILE, values.shape[1] - tile * TILE)
    for j in range(0, len(columns), 4):
        for r in range(4):
            read_tile(values, tile, columns[min(j + r, len(columns) - 1)], four, r * STRIDE)
        for fit in range(len(sums)):
            a = b = c = d = splat(0.0)
            for i in range(0, size, LANES):
                v = load(vectors, fit * STRIDE + i)
                a, b = fma(load(four, i), v, a), fma(load(four, STRIDE + i), v, b)
                c, d = fma(load(four, 2 * STRIDE + i), v, c), fma(load(four, 3 * STRIDE + i), v, d)
            for r, total in enumerate((a, b, c, d)):
                _add(sums, fit * sums.shape[1] + j + r, total)


@part
def _project_holes(
    panel: Panel,
    tile: int,
    columns: np.ndarray,
    cells: np.ndarray,
    lane: int,
    vectors: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the products of imputed cells, then of ones, and (rows, lanes) `vectors` to `sums`."""
    (values, hole_start, hole_at), m = panel, cells.shape[1]
    for j in range(len(columns)):
        slot, level, centre = columns[j].slot, columns[j].level, columns[j].centre
        total = splat(0.0)
        for h in range(np.int64(hole_start[slot, tile]), np.int64(hole_start[slot, tile + 1])):
            x = entry(load(cells, h * m + lane), level, centre)
            total = fma(x, load(vectors, hole_at[np.uint64(h)] * LANES), total)
        _add(sums, j, total * splat(columns[j].factor))
    total = splat(0.0)
    for i in range(min(TILE, values.shape[1] - tile * TILE)):
        total = total + load(vectors, i * LANES)
    _add(sums, len(columns), total)


@kernel
def project(
    panel: Panel,
    picks: np.ndarray,
    columns: np.ndarray,
    cells: np.ndarray,
    chains: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write Xᵀv for (chains, sets, picks) vectors to (chains, sets, design columns) `out`."""
    (n_chains, n_sets, _), n = vectors.shape, len(columns)
    imputed = np.zeros((-(-cells.shape[1] // LANES) * n_sets, n + 1, LANES))
    observed = np.zeros((n_chains * n_sets, n + 4, LANES))
    by_row, by_fit = aligned(np.int64(STRIDE * LANES), 0.0), aligned(len(observed) * STRIDE, 0.0)
    four, start = aligned(np.int64(4 * STRIDE), 0.0), np.int64(0)
    while start < len(picks):
        stop, tile = tile_end(picks, start), picks[start] // TILE
        for i in range(len(by_fit)):
            by_fit[i] = 0.0
        for turn in range(len(imputed)):
            lane, s = turn // n_sets * LANES, turn % n_sets
            for i in range(len(by_row)):
                by_row[i] = 0.0
            for k in range(n_chains):
                r, first = chains[k] - lane, (k * n_sets + s) * STRIDE
                for i in range(np.uint64(start), np.uint64(stop * (0 <= r < LANES))):
                    row, value = picks[i] & (TILE - 1), vectors[k, s, i]
                    by_row[np.uint64(row * LANES + r)] = by_fit[np.uint64(first + row)] = value
            _project_holes(panel, tile, columns, cells, lane, by_row, imputed[turn])
        _project_observed(panel.values, tile, columns, by_fit, four, observed)
        start = stop
    for fit in range(len(observed)):
        k, s = fit // n_sets, fit % n_sets
        for j in range(n + 1):
            total = imputed[chains[k] // LANES * n_sets + s, j, chains[k] % LANES]
            for r in range(LANES * (j < n)):
                total += observed[fit, j, r]
            out[k, s, columns[j].place if j < n else 0] = total
