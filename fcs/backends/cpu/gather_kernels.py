"""Kernels that copy some of a panel's rows, and their cells, together. See `tiles`."""

import numpy as np

from fcs.backends.cpu.simd import LANES, load, prefetch, store
from fcs.backends.cpu.tiles import QUIET_NAN, TILE, Panel, tile_end
from fcs.jit import kernel

_ROWS_AHEAD, _CELLS_AHEAD = 256, 32


@kernel
def gather(
    whole: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    bits: np.ndarray,
    hole_start: np.ndarray,
    hole_at: np.ndarray,
    hole_cell: np.ndarray,
) -> int:
    """Copy `rows` into a panel, and return its number of holes; the lists need a spare entry.

    Values are seen as integers. The low 32 bits of a NaN number its cell, and go to `hole_cell`.
    """
    count = np.uint64(0)
    for slot in slots:
        for tile in range(hole_start.shape[1] - 1):
            hole_start[slot, tile] = count
            for i in range(np.uint64(tile * TILE), np.uint64(min((tile + 1) * TILE, len(rows)))):
                prefetch(whole, slot * whole.shape[1] + rows[i] + _ROWS_AHEAD)
                bits[np.uint64(slot), i] = value = whole[np.uint64(slot), np.uint64(rows[i])]
                hole_at[count], hole_cell[count] = i & np.uint64(TILE - 1), value
                count += np.uint64(value >= QUIET_NAN)
        hole_start[slot, -1] = count
    return int(count)


@kernel
def take_cells(cells: np.ndarray, hole_cell: np.ndarray, out: np.ndarray) -> None:
    """`out` needs a vector's worth of spare rows."""
    m = cells.shape[1]
    for h in range(len(hole_cell)):
        prefetch(cells, hole_cell[min(h + _CELLS_AHEAD, len(hole_cell) - 1)] * m + m // 2)
        for lane in range(0, m, LANES):
            store(out, h * m + lane, load(cells, hole_cell[h] * m + lane))


@kernel
def codes(
    panel: Panel, picks: np.ndarray, slot: int, cells: np.ndarray, chains: np.ndarray
) -> np.ndarray:
    """Return a category's codes, (chains, picks)."""
    values, hole_start, hole_at = panel
    out, own, start = np.empty((len(chains), len(picks)), np.int64), np.empty(TILE + 1), np.int64(0)
    while start < len(picks):
        stop, tile = tile_end(picks, start), picks[start] // TILE
        for i in range(start, stop):
            own[picks[i] & (TILE - 1)] = values[slot, picks[i]]
        for k in range(len(chains)):
            for h in range(hole_start[slot, tile], hole_start[slot, tile + 1]):
                own[hole_at[h]] = cells[h, chains[k]]
            for i in range(np.uint64(start), np.uint64(stop)):
                out[k, i] = np.int64(own[np.uint64(picks[i] & (TILE - 1))])
        start = stop
    return out
