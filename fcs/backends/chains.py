"""A batch of chains: their imputed cells, and sums and scores over the rows that they complete."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fcs.backends.cpu.backend import CPU
from fcs.backends.cpu.product_kernels import downdate
from fcs.backends.cpu.tiles import QUIET_NAN
from fcs.backends.protocol import Design, Source, Spread, beside
from fcs.backends.table import Piece, Selection, Table

Sums = tuple[np.ndarray, ...]

# Subtraction loses as many digits as a sum of squares shrinks, so this share of it must remain.
_LEAST_REMAINDER, _LEAST_SINGLE_REMAINDER = 1e-4, 0.2
_NO_SLOTS = np.arange(0)
_SHARED_COST = 500_000


def summed(parts: Iterable[Sums]) -> Sums:
    """Add up the blocks' arrays, in order."""
    return functools.reduce(lambda a, b: tuple(map(np.add, a, b)), parts)


class Block:
    """A few thousand rows of a design X, whose first column is the intercept.

    Arrays have the chains on their first axis, and may hold several sets of coefficients or
    weights for each chain.
    """

    _is_single = False

    def __init__(self, owner: "Rows", piece: Piece, active: np.ndarray | slice) -> None:
        self._owner, self._active, self._backend = owner, active, owner.backend
        self.rows = piece.rows
        self.span = slice(piece.first, piece.first + len(piece.rows))
        panel, picks, cells = owner.chains.source(owner.selection, piece)
        self.source = Source(panel, picks, owner.design, cells, owner.members[active])

    @property
    def y(self) -> np.ndarray:
        """The target, (rows,): standardised, or codes."""
        return self._owner.standard_y[self.span]

    @property
    def values(self) -> np.ndarray:
        """The target in the user's units, (rows,)."""
        return self._owner.y[self.span]

    @property
    def weights(self) -> np.ndarray | None:
        """The weights of the rows, (chains, rows), if they have any."""
        weights = self._owner.weights
        return None if weights is None else weights[self._active, self.span]

    @property
    def limits(self) -> np.ndarray:
        """The standardised lower and upper limits of the target, (2, chains, rows)."""
        return self._owner.standard_limits[:, self._active, self.span]

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        """Xβ: (chains, sets, columns) to (chains, sets, rows)."""
        out = self._backend.xp.empty((*coefficients.shape[:2], len(self.rows)))
        self._backend.scores(self.source, np.ascontiguousarray(coefficients), out, 0)
        return out

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """Xᵀv: (chains, sets, rows) to (chains, sets, columns)."""
        return self._backend.project(self.source, vectors)

    def crossproducts(self, weights: np.ndarray | None) -> np.ndarray:
        """XᵀWX: (chains, sets, rows) to (chains, sets, columns, columns)."""
        if self._is_single:
            return self._backend.single_crossproducts(self.source, weights)
        return self._backend.crossproducts(self.source, weights)

    def made_rough(self, is_rough: bool) -> "Block":
        """Allow this block's cross-products to be summed in single precision, to seven digits."""
        self._is_single = is_rough
        return self


class Rows:
    """The rows `selection` of `design`, as the chains `members` of a batch complete them.

    `interface.VisitedRows` documents the methods.
    """

    y: np.ndarray
    standard_y: np.ndarray
    standard_limits: np.ndarray

    def __init__(
        self,
        chains: "Chains",
        selection: Selection,
        design: Design,
        members: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.chains, self.selection, self.design, self.weights = chains, selection, design, weights
        self.backend = chains.table.backend
        self.members = chains.everyone if members is None else members
        self.n_rows, self.n_chains = len(selection.rows), len(self.members)
        self.n_coefficients = design.width

    def expect_many_passes(self) -> None:
        self.selection = self.selection.packed()

    def each(
        self, function: Callable[[Block], Any], active: np.ndarray | slice = slice(None)
    ) -> Iterator[Any]:
        return self._over(self.selection.pieces, function, active)

    def _over(
        self, pieces: list[Piece], function: Callable[[Block], Any], active: np.ndarray | slice
    ) -> Iterator[Any]:
        spread = self.chains.spread if len(pieces) > 1 else map
        return spread(lambda piece: function(Block(self, piece, active)), pieces)

    def by_chains(self, function: Callable[[slice], Any], cost: float) -> None:
        if cost <= _SHARED_COST or self.chains.n_threads == 1:
            function(slice(None))
            return
        step = -(-self.n_chains // self.chains.n_threads)
        self.chains.share(function, [slice(k, k + step) for k in range(0, self.n_chains, step)])

    def total(
        self, function: Callable[[Block], Sums], active: np.ndarray | slice = slice(None)
    ) -> Sums:
        return summed(self.each(function, active))

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        out = self.backend.xp.empty((self.n_chains, 1, self.n_rows))
        sets = np.ascontiguousarray(coefficients[:, None], dtype=float)

        def write(block: Block) -> None:
            self.backend.scores(block.source, sets, out, block.span.start)

        list(self._over(self.selection.coarse_pieces(self.chains.n_threads), write, slice(None)))
        return out[:, 0]

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return self.total(lambda block: (block.project(vectors[:, :, block.span]),))[0]

    def crossproducts(self, *, rough: bool = False) -> np.ndarray:
        def products(block: Block) -> Sums:
            weights = None if block.weights is None else block.weights[:, None]
            return (block.made_rough(rough).crossproducts(weights)[:, 0],)

        return self.total(products)[0]

    def dense(self, chain: int) -> np.ndarray:
        out = np.zeros((self.n_coefficients - 1, self.n_rows))
        list(self.each(lambda b: CPU.dense(b.source, out, b.span.start), np.array([chain])))
        return out.T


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
        products = left_out.crossproducts(rough=single_precision)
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
