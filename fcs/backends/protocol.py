"""What a back end implements: every operation whose cost grows with the rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fcs.backends.design import Design
from fcs.backends.donors import DonorPool, Matching

Spread = Callable[[Callable[[Any], Any], Any], Iterator[Any]]
"""Like `map`, and free to use threads."""

ByChains = Callable[[Callable[[slice], Any], float], None]
"""Applies a function to slices that cover the chains, given one chain's cost."""


class Source(NamedTuple):
    """The rows `picks` of a design on `panel`, whose holes the chains `members` fill."""

    panel: Any
    picks: np.ndarray
    design: Design
    cells: np.ndarray
    members: np.ndarray


class Backend(ABC):
    """Arrays as long as the rows are `xp`'s; keys, coefficients and sums are NumPy's.

    A panel's `values` are (slots, rows), with each hole a NaN whose low bits number its cell.
    """

    xp: Any = np
    cache_bytes = 64 << 20
    """The most that the selections which last from visit to visit may take."""
    copy_bytes = math.inf
    """A larger selection is gathered again, block by block, for each pass over it."""
    few_rows = 0
    """So few are always read in place."""

    def put(self, array: np.ndarray) -> Any:
        return self.xp.asarray(array)

    @abstractmethod
    def block_count(self, n_rows: int, n_fields: int) -> int:
        """Into how many blocks a selection is cut."""

    @abstractmethod
    def blank_panel(self, n_slots: int, n_rows: int, n_cells: int) -> Any: ...

    @abstractmethod
    def blank_cells(self, n_chains: int, n_cells: int) -> np.ndarray:
        """(chains, cells) zeros, in the layout that the primitives need."""

    @abstractmethod
    def fill(self, panel: Any, values: Mapping[int, np.ndarray], spread: Spread) -> None:
        """Copy values into the panel, by slot."""

    @abstractmethod
    def number_holes(
        self, panel: Any, rows: Mapping[int, np.ndarray], starts: np.ndarray, spread: Spread
    ) -> None:
        """Give the missing ones among each slot's `rows` their cells, counted from its start."""

    @abstractmethod
    def gather(self, panel: Any, slots: np.ndarray, rows: np.ndarray) -> tuple[Any, Any]:
        """Copy some rows into a panel of their own; also return what `take_cells` needs."""

    @abstractmethod
    def take_cells(self, cells: np.ndarray, holes: Any) -> np.ndarray:
        """The cells that fill a gathered panel."""

    @abstractmethod
    def scores(self, source: Source, coefficients: np.ndarray, out: np.ndarray, first: int) -> None:
        """Write Xβ for (chains, sets, columns) coefficients to `out[:, :, first:]`."""

    @abstractmethod
    def project(self, source: Source, vectors: np.ndarray) -> np.ndarray:
        """Xᵀv: (chains, sets, rows) to (chains, sets, columns)."""

    @abstractmethod
    def crossproducts(self, source: Source, weights: np.ndarray | None) -> np.ndarray:
        """XᵀWX: (chains, sets, rows), or none for one set of ones, to (chains, sets, q, q)."""

    def single_crossproducts(self, source: Source, weights: np.ndarray | None) -> np.ndarray:
        """The same, right to seven digits, where that is quicker."""
        return self.crossproducts(source, weights)

    @abstractmethod
    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sum (chains, rows) values over the rows, in an order that no other chain affects."""

    @abstractmethod
    def uniforms(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def normals(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def categories(
        self, keys: np.ndarray, rows: np.ndarray, probabilities: np.ndarray
    ) -> np.ndarray:
        """Draw a class for each row from (chains, classes, rows) probabilities that sum to one."""

    @abstractmethod
    def rank(self, scores: np.ndarray, mask: int, by_chains: ByChains) -> np.ndarray:
        """Sort each chain's scores, with their indices in the bits `mask`; may overwrite them."""

    @abstractmethod
    def match(
        self, pool: DonorPool, scores: np.ndarray, how: Matching, by_chains: ByChains
    ) -> np.ndarray:
        """Return each recipient's donor, or −1 where the limits admit none."""

    @abstractmethod
    def moments(
        self, cells: np.ndarray, starts: np.ndarray, counted: np.ndarray, spread: Spread = map
    ) -> np.ndarray:
        """The mean and sample variance of each run of counted cells: (2, chains, runs)."""
