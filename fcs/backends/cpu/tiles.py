"""A panel of observed values, and the parts that its kernels share.

Kernels walk a panel in tiles of rows, read a tile once, and serve every chain from it. A chain's
arithmetic never depends on the other chains in the call.

Shared arguments: `picks` are the sorted panel rows to use; `columns` are a design's narrow ones;
`cells` is (holes, chains) in the user's units; `chains` says which of them take part. A vector may
be read past the end of the values and of the cells. Indices are unsigned where that saves Numba's
test for a negative index in an inner loop, and constants are `np.int64` where a bare one would
compile a part again.
"""

from typing import Any, NamedTuple

import numpy as np

from fcs.backends.cpu.simd import LANES, load, prefetch, splat, store, where_equal, zero_for_nan
from fcs.jit import inlined, kernel, part

TILE = 512
STRIDE = TILE + LANES  # Keeps a tile's columns from sharing cache sets.
QUIET_NAN = 0x7FF8 << 48


class Panel(NamedTuple):
    """Values by slot and row, NaN in the holes.

    The holes of a slot and tile are numbers `hole_start[slot, tile]` up to that of the next tile,
    and `hole_at` gives each one's row within its tile. A hole at `TILE` has no effect.
    """

    values: np.ndarray
    hole_start: np.ndarray
    hole_at: np.ndarray


@part
def tile_end(picks: np.ndarray, start: Any) -> Any:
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


@part
def aligned(size: int | np.int64, like: Any) -> np.ndarray:
    """Zeros that begin on a cache line."""
    memory = np.empty(size + 2 * LANES, type(like))
    for i in range(len(memory)):
        memory[i] = 0
    return memory[(-np.int64(memory.ctypes.data) & 63) // memory.itemsize :][:size]


@part
def entry(values: Any, level: int, centre: float) -> Any:
    """What a vector of values gives in a column, short of its factor."""
    if level:
        return where_equal(values, splat(level), splat(1.0))
    return values - splat(centre)


@inlined
def read(values: np.ndarray, row: int, column: Any, ahead: int) -> Any:
    """Such a vector from `row` on, with 0 in its holes. That `ahead` rows on is read soon."""
    at = column.slot * values.shape[1] + row
    prefetch(values, at + ahead)
    return zero_for_nan(entry(load(values, at), column.level, column.centre))


@part
def read_tile(values: np.ndarray, tile: int, column: Any, out: np.ndarray, at: int) -> None:
    """Write a column's tile to `out` from `at` on, with 0 in its holes and after its end."""
    size, factor = min(TILE, values.shape[1] - tile * TILE), splat(column.factor)
    for i in range(0, size, LANES):
        store(out, at + i, read(values, tile * TILE + i, column, TILE) * factor)
    store(out, at + size, splat(0.0))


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
