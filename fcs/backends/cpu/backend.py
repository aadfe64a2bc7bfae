"""The back end for the CPU, on Numba's kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fcs.backends.cpu import draw_kernels, product_kernels, score_kernels, tiles, wide
from fcs.backends.cpu.ranking import rank
from fcs.backends.cpu.simd import LANES
from fcs.backends.cpu.tiles import QUIET_NAN, TILE, Panel
from fcs.backends.protocol import (
    OUTER_DONORS,
    Backend,
    ByChains,
    DonorPool,
    Matching,
    Source,
    Spread,
)
from fcs.data.column import row_spans

_BLOCK_ROWS = 8192
_SHARED_VALUES = 65_536
_SORTING = 60  # What ranking one row costs, in multiplications.
_NO_WEIGHTS, _NO_LIMITS, _ALL = np.empty((0, 1, 0)), np.empty((2, 0, 0)), np.empty((0, 0), bool)


class CpuBackend(Backend):
    copy_bytes, few_rows = 256 << 20, 128

    def block_count(self, n_rows: int, n_fields: int) -> int:
        """A power of two, so that the blocks divide evenly among the usual numbers of threads."""
        by_length = 1 << (max(n_rows - 1, 0) // _BLOCK_ROWS).bit_length()
        # Each block has its own cross-products to write and add, so it needs many rows a field.
        return max(by_length, 1 + (n_rows * n_fields > _SHARED_VALUES and n_rows > 8 * n_fields))

    def blank_panel(self, n_slots: int, n_rows: int, n_cells: int) -> Panel:
        starts = np.empty((n_slots, -(-n_rows // TILE) + 1), np.uint64)
        return Panel(_with_spare(n_slots, n_rows), starts, np.empty(n_cells, np.uint16))

    def blank_cells(self, n_chains: int, n_cells: int) -> np.ndarray:
        """The chains lie innermost, so that one vector holds a cell of eight."""
        return np.zeros(n_chains * n_cells + LANES)[:-LANES].reshape(n_cells, n_chains).T

    def fill(self, panel: Panel, values: Mapping[int, np.ndarray], spread: Spread) -> None:
        def copy(span: slice) -> None:
            for slot, own in values.items():
                panel.values[slot, span] = own[span]

        is_scattered = not all(own.flags.c_contiguous for own in values.values())
        list(spread(copy, row_spans(panel.values.shape[1], len(values) * is_scattered)))

    def number_holes(
        self, panel: Panel, rows: Mapping[int, np.ndarray], starts: np.ndarray, spread: Spread
    ) -> None:
        list(spread(lambda slot: _number_holes(panel, slot, rows[slot], int(starts[slot])), rows))

    def gather(self, panel: Panel, slots: np.ndarray, rows: np.ndarray) -> tuple[Panel, Any]:
        capacity = len(slots) * len(rows) + 1
        copy = self.blank_panel(len(panel.values), len(rows), capacity)
        cells = np.empty(capacity, np.uint32)
        whole, bits = panel.values.view(np.int64), copy.values.view(np.int64)
        count = tiles.gather(whole, slots, rows, bits, *copy[1:], cells)
        return copy._replace(hole_at=copy.hole_at[:count].copy()), cells[:count].copy()

    def take_cells(self, cells: np.ndarray, holes: Any) -> np.ndarray:
        taken = np.empty((len(holes) + LANES, len(cells)))
        taken[-LANES:] = 0
        tiles.take_cells(cells.T, holes, taken)
        return taken.T

    def scores(self, source: Source, coefficients: np.ndarray, out: np.ndarray, first: int) -> None:
        score_kernels.scores(*_narrow(source), coefficients, out, first)
        if source.design.wide:
            wide.add_scores(source, coefficients, out[:, :, first : first + len(source.picks)])

    def project(self, source: Source, vectors: np.ndarray) -> np.ndarray:
        vectors = np.ascontiguousarray(vectors)
        out = np.empty((*vectors.shape[:2], source.design.width))
        score_kernels.project(*_narrow(source), vectors, out)
        if source.design.wide:
            wide.project(source, vectors, out)
        return out

    def crossproducts(self, source: Source, weights: np.ndarray | None) -> np.ndarray:
        return self._crossproducts(source, weights, np.float64)

    def single_crossproducts(self, source: Source, weights: np.ndarray | None) -> np.ndarray:
        return self._crossproducts(source, weights, np.float32)

    def _crossproducts(self, source: Source, weights: np.ndarray | None, dtype: type) -> np.ndarray:
        given = _NO_WEIGHTS if weights is None else np.ascontiguousarray(weights)
        out = np.empty((len(source.members), given.shape[1], *[source.design.width] * 2))
        product_kernels.crossproducts(*_narrow(source), given, dtype(0), out)
        if source.design.wide:
            wide.crossproducts(source, None if weights is None else given, out)
        return out

    def dense(self, source: Source, out: np.ndarray, first: int) -> None:
        """Write the first member's design, less the intercept, to the zeros `out[:, first:]`."""
        product_kernels.dense(*_narrow(source)[:-1], source.members[0], out, first)
        wide.write_dummies(source, out[:, first:])

    def totals(self, values: np.ndarray) -> np.ndarray:
        return values.sum(axis=1)

    def uniforms(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return draw_kernels.uniforms(keys, rows)

    def normals(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return draw_kernels.normals(keys, rows)

    def categories(
        self, keys: np.ndarray, rows: np.ndarray, probabilities: np.ndarray
    ) -> np.ndarray:
        return draw_kernels.categories(keys, rows, np.ascontiguousarray(probabilities))

    def rank(self, scores: np.ndarray, mask: int, by_chains: ByChains) -> np.ndarray:
        ranked = np.ascontiguousarray(scores, dtype=float)
        by_chains(lambda some: rank(ranked[some], mask), _SORTING * ranked.shape[1])
        return ranked

    def match(
        self, pool: DonorPool, scores: np.ndarray, how: Matching, by_chains: ByChains
    ) -> np.ndarray:
        ranked, chosen = np.ascontiguousarray(scores, dtype=float), np.empty(scores.shape, np.int64)
        values, mask, weights = pool.values, pool.mask, pool.weights

        def match(some: slice) -> None:
            rank(ranked[some], mask)
            pair: tuple[Any, Any, int, int] = pool.ranked[some], ranked[some], mask, how.size
            limits = _NO_LIMITS if how.limits is None else how.limits[:, some].copy()
            noise = how.rows, how.keys[some]
            if limits.size or len(weights):
                draw_kernels.pick_allowed(
                    *pair, how.bootstrap, weights, *noise, values, limits, chosen[some]
                )
            else:
                draw_kernels.pick_nearest(*pair, how.bootstrap, *noise, chosen[some])
            if how.outwards is not False:
                eligible = _ALL if how.outwards is True else how.outwards[some]
                draw_kernels.move_outwards(
                    *pair, values, OUTER_DONORS, how.scale, eligible, limits, chosen[some]
                )

        by_chains(match, 3 * _SORTING * ranked.shape[1])
        return chosen

    def moments(
        self, cells: np.ndarray, starts: np.ndarray, counted: np.ndarray, spread: Spread = map
    ) -> np.ndarray:
        by_cell = np.ascontiguousarray(cells.T)
        out = np.full((len(starts) - 1, 2, len(cells)), np.nan)

        def fill(j: int) -> None:
            run = slice(starts[j], starts[j + 1])
            draw_kernels.moments(by_cell[run], counted[run], out[j])

        list(spread(fill, np.flatnonzero(np.diff(starts))))
        return out.transpose(1, 2, 0)


def _number_holes(panel: Panel, slot: int, rows: np.ndarray, first: int) -> None:
    values, hole_start, hole_at = panel
    is_hole = np.isnan(values[slot][rows])
    holes = np.flatnonzero(is_hole)
    values[slot].view(np.int64)[rows[holes]] = holes + (first | QUIET_NAN)
    hole_start[slot] = first + np.searchsorted(rows, np.arange(hole_start.shape[1]) * TILE)
    hole_at[first : first + len(rows)] = np.where(is_hole, rows & (TILE - 1), TILE)


def _with_spare(n_rows: int, n_columns: int) -> np.ndarray:
    """An empty matrix, past whose end a vector may reach."""
    memory = np.empty(n_rows * n_columns + LANES)
    memory[-LANES:] = 0
    return memory[:-LANES].reshape(n_rows, n_columns)


def _narrow(source: Source) -> tuple[Panel, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return source.panel, source.picks, source.design.narrow, source.cells.T, source.members


CPU = CpuBackend()
