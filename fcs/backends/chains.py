"""A batch of chains: their imputed cells, and the cross-products of their completed tables."""

from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fcs.backends.cpu.product_kernels import downdate
from fcs.backends.cpu.tiles import QUIET_NAN
from fcs.backends.placement import beside
from fcs.backends.protocol import Spread
from fcs.backends.rows import Block, Rows, Sums
from fcs.backends.table import Piece, Selection, Table

# Subtraction loses as many digits as a sum of squares shrinks, so this share of it must remain.
_LEAST_REMAINDER, _LEAST_SINGLE_REMAINDER = 1e-4, 0.2
_NO_SLOTS = np.arange(0)


class Chains:
    """Chains that advance in lockstep.

    `start` is their number, or (chains, cells) values for `cells`. Cross-products of the fields
    `tracked` are computed on first use and kept current by `write` (Perini and Nikolic, SIGMOD
    2024). `spread` shares a step's work among `n_threads`; those that would wait for another
    take jobs from `prefetch_queue`, which only spare work later.
    """

    def __init__(
        self,
        table: Table,
        start: np.ndarray | int,
        tracked: np.ndarray = _NO_SLOTS,
        spread: Spread = map,
        n_threads: int = 1,
    ) -> None:
        self.table, self.tracked, self.spread, self.n_threads = table, tracked, spread, n_threads
        self.everyone = np.arange(start if isinstance(start, int) else len(start))
        self.cells = table.backend.blank_cells(len(self.everyone), table.cell_starts[-1])
        if not isinstance(start, int):
            self.cells[:] = table.backend.put(start)
        self.prefetch_queue: deque[Callable[[], Any]] = deque()
        self._design = table.design(tracked)
        self._offset = np.full(len(table.widths), -1)
        self._offset[tracked] = self._design.offsets[:-1]
        self.products: np.ndarray | None = None
        self._least_remainders = {
            False: _LEAST_REMAINDER * ~table.is_categorical,  # Exact counts lose nothing.
            True: np.full(len(table.widths), _LEAST_SINGLE_REMAINDER),
        }
        self._taken: WeakKeyDictionary[Piece, np.ndarray] = WeakKeyDictionary()

    def source(self, selection: Selection, piece: Piece) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the panel that holds a piece, its rows there, and the cells of the holes."""
        if not selection.is_copied:
            return self.table.panel, piece.rows, self.cells
        panel, picks, hole_cell = selection.gathered(piece)
        if (cells := self._taken.get(piece)) is None:
            cells = self.table.backend.take_cells(self.cells, hole_cell)
            if selection.keeps_copies:
                self._taken[piece] = cells
        return panel, picks, cells

    def share(self, function: Callable[[Any], Any], items: list[Any]) -> None:
        """Apply `function` to a few long `items`, and prefetch in the threads left over."""
        unfinished = list(items)

        def work(item: Any) -> None:
            if item is None:
                while unfinished and (job := self._next_job()):
                    job()
                return
            try:
                function(item)
            finally:
                unfinished.remove(item)

        idlers = [None] * (self.n_threads - 1) if self.prefetch_queue else []
        list(self.spread(work, [*items, *idlers]))

    def _next_job(self) -> Callable[[], Any] | None:
        try:
            return self.prefetch_queue.popleft()
        except IndexError:
            return None

    def refresh(self) -> None:
        """Drop the running cross-products, and with them any drift."""
        self.products = None

    def current(
        self, slot: int, chain: int | np.integer, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return one chain's values of a field, in the user's units."""
        stored = self.table.panel.values[slot]
        values = stored.copy() if rows is None else stored[rows]
        holes = np.flatnonzero(np.isnan(values))
        values[holes] = self.cells[chain, values.view(np.int64)[holes] - QUIET_NAN]
        return values

    def completed(self, slot: int, rows: np.ndarray) -> np.ndarray:
        """Return every chain's values of a field, (chains, rows)."""
        stored = self.table.panel.values[slot].take(rows)
        holes = np.isnan(stored)
        cells = self.cells[:, (stored.view(np.int64) - QUIET_NAN) * holes]
        return np.where(holes, cells, stored)

    def _all_rows(self) -> Selection:
        table = self.table
        return table.select("all", lambda: table.backend.xp.arange(table.n_rows), self.tracked)

    def products_without(
        self, left_out: Rows, single_precision: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the cross-products of all rows but `left_out`, and which chains can trust them."""
        if self.products is None:
            self.products = Rows(self, self._all_rows(), self._design).crossproducts()
        products = left_out.crossproducts(single_precision=single_precision)
        least = self._least_remainders[single_precision]
        trusted = downdate(self.products, self._offset, left_out.design.columns, least, products)
        return products, trusted

    def write(
        self, slot: int, selection: Selection, values: np.ndarray, places: np.ndarray | None = None
    ) -> None:
        """Store (chains, rows) `values` in a field's cells, or those at `places`; safe to repeat.

        `selection` holds those cells' rows, with all tracked fields.
        """
        cells, field = self.cells[:, self.table.cells_of(slot)], self.table.fields[slot]
        if self.products is None or self._offset[slot] < 0:
            cells[:, slice(None) if places is None else beside(places, cells)] = values
            self._taken.clear()
            return

        def exchange(block: Block) -> Sums:
            span: Any = block.span if places is None else places[block.span]
            own = span if places is None else beside(span, cells)
            change = self._design_change(slot, cells[:, own], values[:, block.span])
            if not field.has_only_holes:
                change *= beside(field.is_hole[span], change)
            shift = block.project(change)
            cells[:, own] = values[:, block.span]
            return (
                (shift,)
                if field.n_levels
                else (shift, self.table.backend.totals(change[:, 0] ** 2))
            )

        shift, *squares = Rows(self, selection, self._design).total(exchange)
        self._taken.clear()
        own = slice(self._offset[slot], self._offset[slot] + field.width)
        self.products[:, own, :] += shift
        self.products[:, :, own] += shift.transpose(0, 2, 1)
        if field.n_levels:  # A level's dummy meets only itself.
            self.products[:, own, own] = self.products[:, 0, own, None] * np.eye(field.width)
        else:
            self.products[:, own.start, own.start] += squares[0]

    def _design_change(self, slot: int, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if self.table.widths[slot] == 1:
            change = old.copy()
            change -= new
            change /= -self.table.scales[slot]
            return change[:, None]
        codes = self.table.backend.xp.arange(1.0, self.table.widths[slot] + 1)[:, None]
        return (new[:, None] == codes).astype(float) - (old[:, None] == codes)
