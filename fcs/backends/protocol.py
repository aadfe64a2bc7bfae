"""What a back end implements, which is every operation whose cost grows with the rows.

Small arrays live on the host; those as long as the rows live with their table's back end.
"""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


def beside(array: np.ndarray, other: Any) -> Any:
    """Return a host `array` in the memory that `other` is in."""
    return array if isinstance(other, np.ndarray) else np.asarray(array, like=other)


def on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


COLUMN = np.dtype(
    [("slot", "i8"), ("place", "i8"), ("level", "i8"), ("centre", "f8"), ("factor", "f8")]
)
"""A column of a design: (value − centre) × factor, or where `level` is not 0, that code's dummy."""

_FEW_DUMMIES = 8


@dataclass(frozen=True, eq=False)
class Design:
    """An intercept, then the columns at `offsets[j]:offsets[j + 1]` from the field `slots[j]`."""

    slots: np.ndarray
    offsets: np.ndarray
    centres: np.ndarray
    factors: np.ndarray

    @property
    def width(self) -> int:
        return int(self.offsets[-1])

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """Every column but the intercept."""
        widths, columns = self._widths, np.empty(self.width - 1, COLUMN)
        for name, given in (
            ("slot", self.slots),
            ("centre", self.centres),
            ("factor", self.factors),
        ):
            columns[name] = given.repeat(widths)
        columns["place"] = places = np.arange(1, self.width)
        columns["level"] = (places + 1 - self.offsets[:-1].repeat(widths)) * (widths > 1).repeat(
            widths
        )
        return columns

    @functools.cached_property
    def narrow(self) -> np.ndarray:
        """The columns of numbers and of categories with few levels."""
        if not self.wide:
            return self.columns
        return self.columns[(self._widths <= _FEW_DUMMIES).repeat(self._widths)]

    @functools.cached_property
    def wide(self) -> list[tuple[int, slice]]:
        """The slot and places of each other category, whose dummies are never made."""
        many = (self._widths > _FEW_DUMMIES).nonzero()[0]
        return [(self.slots[j], slice(self.offsets[j], self.offsets[j + 1])) for j in many]

    @functools.cached_property
    def _widths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]


OUTER_DONORS = 512
"""So many donors at each end may serve a recipient that lies beyond them all."""

_OUTWARDS = np.array([-1.0, 1.0])


def index_mask(count: int) -> int:
    """The low bits that can hold the index of any of `count` scores."""
    return (1 << (count - 1).bit_length()) - 1


@dataclass(frozen=True, eq=False)
class DonorPool:
    """What `Training.donors` returns, and `Recipients.match` takes.

    Attributes
    ----------
    values
        The donors' targets, (donors,).
    weights
        Their sampling weights, (donors,), or none at all.
    ranked
        Each chain's scores in order, (chains, donors). The bits `mask` of a score hold its index.
    ends
        Each chain's least and greatest score, (chains, 2).
    has_tied_end
        Whether a chain's two lowest scores are equal, or its two highest, (chains,).
    """

    values: np.ndarray
    weights: np.ndarray
    ranked: np.ndarray
    mask: int
    ends: np.ndarray
    has_tied_end: np.ndarray

    @classmethod
    def from_ranked(
        cls, ranked: np.ndarray, mask: int, values: np.ndarray, weights: np.ndarray | None = None
    ) -> "DonorPool":
        edges = on_host(np.concatenate([ranked[:, :2], ranked[:, -2:]], axis=1))
        ends, blurred = edges[:, :: edges.shape[1] - 1], edges.view(np.int64) & ~mask
        # The index blurs a score, so the range is widened to hold the true ones.
        ends = ends + (abs(ends) * (mask * 2.0**-52) + 1e-280) * _OUTWARDS
        is_tied = blurred[:, ::2] == blurred[:, 1::2]
        weights = np.empty(0) if weights is None else weights
        return cls(values, weights, ranked, mask, ends, is_tied[:, 0] | is_tied[:, -1])

    def __getitem__(self, name: str) -> Any:
        """``pool["values"]`` is ``pool.values``."""
        return vars(self)[name]

    def scores(self, chain: int) -> np.ndarray:
        """One chain's scores, in the order of `values`."""
        ranked = on_host(self.ranked[chain])
        scores = np.empty(len(ranked))
        scores[ranked.view(np.int64) & self.mask] = ranked
        return scores

    def is_beyond(self, scores: np.ndarray) -> np.ndarray:
        """Which of the (chains, rows) `scores` lie outside those of all donors."""
        ends = beside(self.ends, scores)
        return (scores < ends[:, :1]) | (scores > ends[:, 1:])

    def with_room_for(self, n_recipients: int) -> "DonorPool":
        """The same, with a `mask` wide enough for the index of any of so many recipients."""
        if n_recipients <= self.mask + 1:
            return self
        mask, bits = index_mask(n_recipients), self.ranked.view(np.int64)
        ranked = (bits & ~mask | bits & self.mask).view(float)
        ranked.sort()
        return dataclasses.replace(self, ranked=ranked, mask=mask)


class Matching(NamedTuple):
    """How recipients draw donors; see `Recipients.match`.

    `rows` and `keys` determine the noise. `limits` is (2, chains, rows), and `outwards` is true,
    false or a (chains, rows) mask. `scale` turns a difference of scores into one of values.
    """

    size: int
    bootstrap: bool
    rows: np.ndarray
    keys: np.ndarray
    limits: np.ndarray | None
    outwards: Any
    scale: float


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
