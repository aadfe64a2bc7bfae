"""Kernels that read a panel of observed values together with each chain's imputed cells.

They walk the panel in tiles of rows, load a tile once, and serve every chain from it. A chain's
arithmetic never depends on the other chains in the call.

Shared arguments: `picks` are the sorted panel rows to use; `cells` is (chains, holes) in the
user's units; `chains` says which rows of `cells` take part. Indices are unsigned where that saves
Numba's test for a negative index in an inner loop.
"""

from typing import NamedTuple

import numpy as np

from fcs.jit import kernel, summing_kernel

TILE = 512
QUIET_NAN = 0x7FF8 << 48
_STRIDE = TILE + 8  # Keeps a tile's rows from sharing cache sets.
_LEAST_REMAINDER = 1e-4  # Subtraction loses as many digits as a sum of squares shrinks.
_FEW_DUMMIES = 8  # Up to here, a vector pass for each level beats adding to its cell in memory.


class Panel(NamedTuple):
    """Values by slot and row, NaN in the holes.

    The holes of a slot and tile are numbers `hole_start[slot, tile]` up to that of the next tile,
    and `hole_at` gives each one's row within its tile. A hole at `TILE` has no effect.
    """

    values: np.ndarray
    hole_start: np.ndarray
    hole_at: np.ndarray


class Design(NamedTuple):
    """A design matrix: an intercept, then columns `offsets[j]:offsets[j + 1]` from `slots[j]`.

    One column is (value − centre) × factor. Several are the dummies of codes 1, 2, ...
    """

    slots: np.ndarray
    offsets: np.ndarray
    centres: np.ndarray
    factors: np.ndarray


@kernel
def gather(
    whole: np.ndarray, slots: np.ndarray, rows: np.ndarray, panel: Panel, hole_cell: np.ndarray
) -> int:
    """Copy `rows` into `panel`, and return its number of holes; the lists need a spare entry.

    The low 32 bits of a NaN in `whole` number its imputed cell, and go to `hole_cell`.
    """
    values, hole_start, hole_at = panel
    sources, targets = whole.view(np.int64), values.view(np.int64)
    count = np.uint64(0)
    for slot in slots:
        for tile in range(hole_start.shape[1] - 1):
            hole_start[slot, tile] = count
            for i in range(np.uint64(tile * TILE), np.uint64(min((tile + 1) * TILE, len(rows)))):
                targets[slot, i] = sources[slot, np.uint64(rows[i])]
            for i in range(np.uint64(tile * TILE), np.uint64(min((tile + 1) * TILE, len(rows)))):
                bits = targets[slot, i]
                hole_at[count], hole_cell[count] = i & np.uint64(TILE - 1), bits
                count += np.uint64(bits >= QUIET_NAN)
        hole_start[slot, -1] = count
    return int(count)


@kernel
def take_cells(cells: np.ndarray, hole_cell: np.ndarray) -> np.ndarray:
    out = np.empty((len(cells), len(hole_cell)))
    for k in range(len(cells)):
        for h in range(len(hole_cell)):
            out[k, h] = cells[k, hole_cell[h]]
    return out


@kernel
def _tile_end(picks: np.ndarray, start: int) -> int:
    """Return where the picks leave the tile that holds `picks[start]`."""
    limit = (picks[start] // TILE + 1) * TILE
    low, high = start, min(start + TILE, len(picks))
    while low < high:
        middle = (low + high) // 2
        if picks[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _load(run: np.ndarray, centre: float, factor: float, out: np.ndarray) -> None:
    for i in range(len(run)):
        value = (run[i] - centre) * factor
        out[i] = value if value == value else 0.0


@kernel
def _load_codes(run: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(run)):
        out[i] = np.int32(run[i] if run[i] == run[i] else 0.0)


@kernel
def _scatter(given: np.ndarray, picks: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Spread `given[start:stop]` over a tile, with zeros in the rows that are not picked."""
    for i in range(TILE):
        out[i] = 0.0
    for i in range(np.uint64(start), np.uint64(stop)):
        out[np.uint64(picks[i] & (TILE - 1))] = given[i]


@kernel
def scores(
    panel: Panel,
    picks: np.ndarray,
    design: Design,
    cells: np.ndarray,
    chains: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
    first: int,
) -> None:
    """Write X β for (chains, sets, design columns) coefficients to `out[:, :, first:]`.

    Terms are added in one order, observed or imputed, so identical rows score identically.
    """
    values, hole_start, hole_at = panel
    slots, offsets, centres, factors = design
    n_chains, n_sets, width = coefficients.shape
    sums = np.empty((n_chains, n_sets, _STRIDE))
    four, held = np.zeros((4, _STRIDE)), np.zeros(4, np.int64)
    codes, effects = np.empty(_STRIDE, np.uint32), np.zeros(width)
    start = 0
    while start < len(picks):
        stop = _tile_end(picks, start)
        tile = picks[start] // TILE
        size = min(TILE, values.shape[1] - tile * TILE)
        for k in range(n_chains):
            for s in range(n_sets):
                intercept = coefficients[k, s, 0]
                for i in range(size):
                    sums[k, s, i] = intercept
        n_held = 0
        for j in range(len(slots)):
            run = values[slots[j], tile * TILE : tile * TILE + size]
            at, n_dummies = offsets[j], offsets[j + 1] - offsets[j]
            if n_dummies == 1:
                _load(run, centres[j], factors[j], four[n_held])
                held[n_held] = j
                n_held += 1
            else:
                _load_codes(run, codes)
                for k in range(n_chains):
                    chain = np.uint64(chains[k])
                    for h in range(hole_start[slots[j], tile], hole_start[slots[j], tile + 1]):
                        codes[hole_at[h]] = np.int32(cells[chain, h])
                    for s in range(n_sets):
                        for level in range(n_dummies):
                            effects[level + 1] = coefficients[k, s, at + level]
                        for i in range(size):
                            sums[k, s, i] += effects[codes[i]]
            # Numeric columns are added four at a time, which saves passes over the sums.
            if n_held < 4 and (j + 1 < len(slots) or n_held == 0):
                continue
            for k in range(n_chains):
                chain = np.uint64(chains[k])
                for r in range(n_held):
                    slot, centre, factor = slots[held[r]], centres[held[r]], factors[held[r]]
                    for h in range(hole_start[slot, tile], hole_start[slot, tile + 1]):
                        four[r, hole_at[h]] = (cells[chain, h] - centre) * factor
                for s in range(n_sets):
                    a = coefficients[k, s, offsets[held[0]]]
                    b = coefficients[k, s, offsets[held[1]]] * (n_held > 1)
                    c = coefficients[k, s, offsets[held[2]]] * (n_held > 2)
                    d = coefficients[k, s, offsets[held[3]]] * (n_held > 3)
                    for i in range(size):
                        pair = a * four[0, i] + b * four[1, i]
                        sums[k, s, i] += pair + (c * four[2, i] + d * four[3, i])
            n_held = 0
        for k in range(n_chains):
            for s in range(n_sets):
                total, target = sums[k, s], out[k, s, first:]
                for r in range(np.uint64(start), np.uint64(stop)):
                    target[r] = total[np.uint64(picks[r] & (TILE - 1))]
        start = stop


@summing_kernel
def project(
    panel: Panel,
    picks: np.ndarray,
    design: Design,
    cells: np.ndarray,
    chains: np.ndarray,
    vectors: np.ndarray,
) -> np.ndarray:
    """Return Xᵀv for (chains, sets, picks) vectors, as (chains, sets, design columns)."""
    values, hole_start, hole_at = panel
    slots, offsets, centres, factors = design
    n_chains, n_sets, _ = vectors.shape
    out = np.zeros((n_chains, n_sets, offsets[-1]))
    spread = np.empty((n_chains, n_sets, _STRIDE))
    column = np.empty(_STRIDE)
    by_level = np.zeros(offsets[-1])
    start = 0
    while start < len(picks):
        stop = _tile_end(picks, start)
        tile = picks[start] // TILE
        size = min(TILE, values.shape[1] - tile * TILE)
        for k in range(n_chains):
            for s in range(n_sets):
                _scatter(vectors[k, s], picks, start, stop, spread[k, s])
                total = 0.0
                for i in range(size):
                    total += spread[k, s, i]
                out[k, s, 0] += total
        for j in range(len(slots)):
            run = values[slots[j], tile * TILE : tile * TILE + size]
            holes = range(hole_start[slots[j], tile], hole_start[slots[j], tile + 1])
            at, n_dummies = offsets[j], offsets[j + 1] - offsets[j]
            centre, factor = centres[j], factors[j]
            _load(run, centre, factor, column)
            for k in range(n_chains):
                chain = np.uint64(chains[k])
                for h in holes:
                    column[hole_at[h]] = (cells[chain, h] - centre) * factor
                for s in range(n_sets):
                    if n_dummies == 1:
                        total = 0.0
                        for i in range(size):
                            total += spread[k, s, i] * column[i]
                        out[k, s, at] += total
                    elif n_dummies <= _FEW_DUMMIES:
                        for level in range(n_dummies):
                            total, code = 0.0, level + 1.0
                            for i in range(size):
                                value = spread[k, s, i]
                                total += value if column[i] == code else 0.0
                            out[k, s, at + level] += total
                    else:
                        for level in range(n_dummies + 1):
                            by_level[level] = 0.0
                        for i in range(size):
                            by_level[np.uint32(column[i])] += spread[k, s, i]
                        for level in range(n_dummies):
                            out[k, s, at + level] += by_level[level + 1]
        start = stop
    return out


@kernel
def _load_tile(panel: Panel, tile: int, design: Design, out: np.ndarray) -> None:
    """Write a tile's observed design to `out`, (design columns, rows)."""
    slots, offsets, centres, factors = design
    for i in range(TILE):
        out[0, i] = 1.0
    for j in range(len(slots)):
        run = panel.values[slots[j], tile * TILE : (tile + 1) * TILE]
        if offsets[j + 1] - offsets[j] == 1:
            _load(run, centres[j], factors[j], out[offsets[j]])
            continue
        for level in range(offsets[j + 1] - offsets[j]):
            dummy, code = out[offsets[j] + level], level + 1.0
            for i in range(len(run)):
                dummy[i] = 1.0 if run[i] == code else 0.0


@kernel
def _patch_tile(panel: Panel, tile: int, design: Design, own: np.ndarray, out: np.ndarray) -> None:
    """Overwrite the holes of a loaded tile with one chain's cells."""
    _, hole_start, hole_at = panel
    slots, offsets, centres, factors = design
    for j in range(len(slots)):
        holes = range(hole_start[slots[j], tile], hole_start[slots[j], tile + 1])
        if offsets[j + 1] - offsets[j] == 1:
            column, centre, factor = out[offsets[j]], centres[j], factors[j]
            for h in holes:
                column[hole_at[h]] = (own[h] - centre) * factor
            continue
        for level in range(offsets[j + 1] - offsets[j]):
            dummy, code = out[offsets[j] + level], level + 1.0
            for h in holes:
                dummy[hole_at[h]] = np.float64(own[h] == code)


@summing_kernel
def _add_products(
    x: np.ndarray, width: int, weights: np.ndarray, size: int, four: np.ndarray, out: np.ndarray
) -> None:
    """Add the lower triangle of X W Xᵀ to `out`; both are padded by three zero rows.

    Four columns meet three at a time: twelve sums and their operands fill the vector registers.
    """
    length = np.uint64((size + 7) // 8 * 8)
    for a in range(0, width, 4):
        for r in range(4):
            for i in range(length):
                four[r, i] = x[a + r, i] * weights[i]
        for b in range(0, min(a + 4, width), 3):
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = 0.0
            for i in range(length):
                u, v, w = x[b, i], x[b + 1, i], x[b + 2, i]
                s00 += four[0, i] * u
                s01 += four[0, i] * v
                s02 += four[0, i] * w
                s10 += four[1, i] * u
                s11 += four[1, i] * v
                s12 += four[1, i] * w
                s20 += four[2, i] * u
                s21 += four[2, i] * v
                s22 += four[2, i] * w
                s30 += four[3, i] * u
                s31 += four[3, i] * v
                s32 += four[3, i] * w
            sums = ((s00, s01, s02), (s10, s11, s12), (s20, s21, s22), (s30, s31, s32))
            for r in range(4):
                for c in range(3):
                    out[np.uint64(a + r), np.uint64(b + c)] += sums[r][c]


@kernel
def crossproducts(
    panel: Panel,
    picks: np.ndarray,
    design: Design,
    cells: np.ndarray,
    chains: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return XᵀWX for (chains, sets, picks) weights, as (chains, sets, columns, columns)."""
    n_chains, n_sets, _ = weights.shape
    width = design.offsets[-1]
    sums = np.zeros((n_chains, n_sets, width + 3, width + 3))
    x = np.zeros((width + 3, _STRIDE))
    spread = np.empty(TILE)
    four = np.empty((4, _STRIDE))
    start = 0
    while start < len(picks):
        stop = _tile_end(picks, start)
        tile = picks[start] // TILE
        size = picks[stop - 1] - tile * TILE + 1
        _load_tile(panel, tile, design, x)
        for k in range(n_chains):
            _patch_tile(panel, tile, design, cells[chains[k]], x)
            for s in range(n_sets):
                _scatter(weights[k, s], picks, start, stop, spread)
                _add_products(x, width, spread, size, four, sums[k, s])
        start = stop
    out = np.empty((n_chains, n_sets, width, width))
    for k in range(n_chains):
        for s in range(n_sets):
            for a in range(width):
                for b in range(a + 1):
                    out[k, s, a, b] = out[k, s, b, a] = sums[k, s, a, b]
    return out


@kernel
def dense(
    panel: Panel, picks: np.ndarray, design: Design, own: np.ndarray, out: np.ndarray, first: int
) -> None:
    """Write one chain's design, without its intercept, to `out[:, first:]`."""
    x = np.empty((design.offsets[-1], _STRIDE))
    start = 0
    while start < len(picks):
        stop = _tile_end(picks, start)
        _load_tile(panel, picks[start] // TILE, design, x)
        _patch_tile(panel, picks[start] // TILE, design, own, x)
        for j in range(len(out)):
            source, target = x[j + 1], out[j, first:]
            for i in range(np.uint64(start), np.uint64(stop)):
                target[i] = source[np.uint64(picks[i] & (TILE - 1))]
        start = stop


@kernel
def downdate(whole: np.ndarray, starts: np.ndarray, design: Design, part: np.ndarray) -> np.ndarray:
    """Replace `part` by the design's share of `whole`, in which slots begin at `starts`, less it.

    Returns, by chain and slot, whether enough of its sum of squares is left to trust.
    """
    slots, offsets = design.slots, design.offsets
    positions = np.zeros(offsets[-1], np.uint64)
    for j in range(len(slots)):
        for a in range(offsets[j], offsets[j + 1]):
            positions[a] = starts[slots[j]] + a - offsets[j]
    kept = np.empty((len(part), len(slots)), np.bool_)
    for k in range(len(part)):
        for a in range(len(positions)):
            for b in range(len(positions)):
                part[k, a, b] = whole[k, positions[a], positions[b]] - part[k, a, b]
        for j in range(len(slots)):
            a = offsets[j]
            kept[k, j] = part[k, a, a] >= _LEAST_REMAINDER * whole[k, positions[a], positions[a]]
    return kept
