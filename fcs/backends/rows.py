"""A design matrix over some rows, for a batch of chains, reached through sums and scores."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fcs.backends.cpu.backend import CPU
from fcs.backends.design import Design
from fcs.backends.protocol import Source
from fcs.backends.table import Piece, Selection

if TYPE_CHECKING:
    from fcs.backends.chains import Chains

Sums = tuple[np.ndarray, ...]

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

    def in_single_precision(self, is_single: bool) -> "Block":
        """Allow this block's cross-products to be right to seven digits only."""
        self._is_single = is_single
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

    def crossproducts(self, *, single_precision: bool = False) -> np.ndarray:
        def products(block: Block) -> Sums:
            weights = None if block.weights is None else block.weights[:, None]
            return (block.in_single_precision(single_precision).crossproducts(weights)[:, 0],)

        return self.total(products)[0]

    def dense(self, chain: int) -> np.ndarray:
        out = np.zeros((self.n_coefficients - 1, self.n_rows))
        list(self.each(lambda b: CPU.dense(b.source, out, b.span.start), np.array([chain])))
        return out.T
