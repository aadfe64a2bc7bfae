"""The one copy of the observed data, which all chains share, and the scales of its columns."""

import copy
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fcs.backends.cpu.backend import CPU
from fcs.backends.protocol import Backend, Design, Spread
from fcs.data.column import Column

_COARSE_ROWS = 1 << 17
FEW_VALUES = 3
_SAMPLE = 1024
_TAIL = 20  # One value in this many can be wild.
_JUMP = 50
_SCARCE_SHARE, _AMPLE = 0.05, 50


def is_scarce(n_observed: int, column: Column) -> bool:
    """Whether so few of a column's values are observed that the plan warns of it."""
    share = _SCARCE_SHARE * (n_observed + column.n_missing)
    return n_observed <= max(FEW_VALUES, min(share, _AMPLE))


def sorted_sample(values: np.ndarray, *, whole: bool = False) -> np.ndarray:
    """About a thousand of the values, or all, in order and without NaN."""
    sample = np.sort(values[:: 1 if whole else 1 + len(values) // _SAMPLE])
    return sample[: np.searchsorted(sample, np.nan)]


def _may_be_wild(ordered: np.ndarray, lowest: float, highest: float) -> bool:
    centre, n_tail = ordered[len(ordered) // 2], len(ordered) // _TAIL
    inner = max(centre - ordered[n_tail], ordered[-1 - n_tail] - centre)
    return bool(max(centre - lowest, highest - centre) / _JUMP > inner)


def tame_reach(ordered: np.ndarray) -> float:
    """How far from their median the sorted values lie, wild ones apart; infinite if none is.

    Wild values lie 50 times as far out as any of the rest. A long tail has no such gap.
    """
    if not _may_be_wild(ordered, ordered[0], ordered[-1]):
        return math.inf
    distances = np.abs(ordered - ordered[len(ordered) // 2])
    distances = np.sort(distances[distances > 0])
    tail = distances[-1 - len(distances) // _TAIL :]
    gaps = np.flatnonzero(tail[1:] / _JUMP > tail[:-1])
    return float(tail[gaps[0]]) if len(gaps) else math.inf


def wild_positions(values: np.ndarray, extent: tuple[float, float]) -> list[int]:
    """The positions of the wild ones among `values`, which are NaN or within `extent`."""
    sample = sorted_sample(values)
    if not len(sample) or not _may_be_wild(sample, *extent):
        return []
    ordered = sorted_sample(values, whole=True)
    distances = np.abs(values - ordered[len(ordered) // 2])
    return np.flatnonzero(distances > tame_reach(ordered)).tolist()


@dataclass(frozen=True, eq=False)
class Field:
    """A column of the table.

    `values` is NaN where missing. `rows` are the rows that have an imputed cell: all the missing
    ones, and any observed ones to impute as well. `typical` values set the centre and scale.
    `names` are those of the design columns, and `label` that of a data column. Values count from
    `origin`. `are_all_missing` spares looking whether any of `rows` is observed.
    """

    names: tuple[str, ...]
    values: np.ndarray
    rows: np.ndarray
    typical: np.ndarray
    n_levels: int = 0
    origin: int = 0
    label: str = ""
    are_all_missing: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def width(self) -> int:
        return max(self.n_levels - 1, 1)

    @functools.cached_property
    def stream(self) -> int:
        """A base for numbering random streams, so that runs on different gaps do not share them."""
        return zlib.crc32(self.rows.astype(np.int64, copy=False).tobytes()) << 24

    @functools.cached_property
    def is_hole(self) -> np.ndarray:
        """Which of the imputed cells stand in for a missing value."""
        if self.are_all_missing:
            return np.broadcast_to(True, len(self.rows))
        return np.isnan(self.values[self.rows])

    @functools.cached_property
    def has_only_holes(self) -> bool:
        return self.are_all_missing or bool(self.is_hole.all())

    @functools.cached_property
    def centre_and_scale(self) -> tuple[float, float]:
        """The median and the spread about it. A few wild values can move neither."""
        if self.n_levels:
            return 0.0, 1.0
        for whole in (False, True):
            sample = sorted_sample(self.typical, whole=whole)
            if len(sample) and sample[0] < sample[-1]:
                centre = sample[len(sample) // 2]
                if (tame := tame_reach(sample)) < math.inf:
                    sample = sample[np.abs(sample - centre) <= tame]
                reach = sample[-1] - sample[0]
                shrunk = (sample - centre) / reach
                return float(centre), float(reach * math.sqrt(np.square(shrunk).mean()))
        return (float(sample[0]) if len(sample) else 0.0), 1.0


@dataclass(eq=False)
class Piece:
    """One block of a selection: its rows, and where they start in it.

    `copy` holds its own panel, its rows there and its holes' cells, once they have been gathered.
    """

    rows: np.ndarray
    first: int
    copy: tuple[Any, np.ndarray, Any] | None = None


def _pieces(rows: np.ndarray, count: int) -> list[Piece]:
    edges = [len(rows) * block // count for block in range(count + 1)]
    return [Piece(rows[start:stop], start) for start, stop in pairwise(edges)]


class Selection:
    """Sorted rows of the table, in blocks whose sizes depend on the number of rows alone."""

    def __init__(self, table: "Table", rows: np.ndarray, slots: np.ndarray) -> None:
        self.rows = rows
        self._whole, self._slots, self._backend = table.panel, slots, table.backend
        # Sparse rows are copied together; dense ones are cheaper to read in place.
        self.is_copied = 2 * len(rows) <= table.n_rows and table.n_rows > table.backend.few_rows
        self.pieces = _pieces(rows, table.backend.block_count(len(rows), len(slots)))
        self.n_bytes = len(rows) * (8 + (8 + 14 * len(slots)) * self.is_copied)
        self.keeps_copies = self.n_bytes <= table.backend.copy_bytes

    def packed(self) -> "Selection":
        """The same rows, copied together if that takes little memory."""
        if (
            self.is_copied
            or len(self.rows) <= self._backend.few_rows
            or 14 * len(self.rows) * len(self._slots) > self._backend.cache_bytes
        ):
            return self
        packed = copy.copy(self)
        packed.is_copied = True
        packed.pieces = [Piece(piece.rows, piece.first) for piece in self.pieces]
        return packed

    def coarse_pieces(self, n_threads: int) -> list[Piece]:
        """Fewer blocks, for work whose result does not depend on them."""
        count = n_threads * -(-len(self.rows) // (n_threads * _COARSE_ROWS))
        if self.is_copied or count >= len(self.pieces) or not count:
            return self.pieces
        return _pieces(self.rows, count)

    def gathered(self, piece: Piece) -> tuple[Any, np.ndarray, Any]:
        if piece.copy is not None:
            return piece.copy
        panel, holes = self._backend.gather(self._whole, self._slots, piece.rows)
        gathered = panel, self._backend.xp.arange(len(piece.rows)), holes
        if self.keeps_copies:
            piece.copy = gathered
        return gathered


class Table:
    """Fields side by side, by slot, and the numbering of their imputed cells.

    A slot without a field is never touched, so it takes no memory. `identities` are numbers that
    key the rows' noise in place of their positions. A partition holds only some of a table's rows.
    """

    def __init__(
        self,
        fields: Mapping[int, Field],
        n_rows: int,
        spread: Spread = map,
        backend: Backend = CPU,
        *,
        identities: np.ndarray | None = None,
        is_partition: bool = False,
    ) -> None:
        self.identities, self.is_partition = identities, is_partition
        self.fields, self.n_rows, self.backend = fields, n_rows, backend
        slots = np.array(sorted(fields), dtype=np.int64)
        n_slots = max(fields, default=0) + 1
        self.cell_starts = np.zeros(n_slots + 1, dtype=np.int64)
        self.cell_starts[slots + 1] = [len(fields[slot].rows) for slot in slots]
        self.cell_starts = self.cell_starts.cumsum()
        self.widths, self.is_categorical = np.zeros(n_slots, np.int64), np.zeros(n_slots, bool)
        self.widths[slots] = [fields[slot].width for slot in slots]
        self.is_categorical[slots] = [fields[slot].n_levels > 0 for slot in slots]
        self.centres, self.scales = np.ones((2, n_slots))
        self.panel = backend.blank_panel(n_slots, n_rows, self.cell_starts[-1])
        self.cell_rows = {slot: backend.put(field.rows) for slot, field in fields.items()}
        backend.fill(self.panel, {slot: fields[slot].values for slot in slots.tolist()}, spread)
        backend.number_holes(self.panel, self.cell_rows, self.cell_starts, spread)
        for slot, field in fields.items():
            self.centres[slot], self.scales[slot] = field.centre_and_scale
        self._selections: dict[Hashable, Selection] = {}
        self._early: dict[Hashable, Selection] = {}
        self._cached_bytes = 0
        self._designs: dict[bytes, Design] = {}

    def cells_of(self, slot: int) -> slice:
        return slice(self.cell_starts[slot], self.cell_starts[slot + 1])

    def noise_numbers(self, rows: np.ndarray) -> np.ndarray:
        """What keys the noise of each of `rows`."""
        return rows if self.identities is None else self.identities[rows]

    def design(self, slots: np.ndarray) -> Design:
        key = slots.tobytes()
        if key not in self._designs:
            offsets = np.ones(len(slots) + 1, dtype=np.int64)
            offsets[1:] += np.cumsum(self.widths[slots])
            self._designs[key] = Design(slots, offsets, self.centres[slots], 1 / self.scales[slots])
        return self._designs[key]

    def select(
        self,
        key: Hashable,
        find_rows: Callable[[], np.ndarray],
        slots: np.ndarray,
        *,
        early: bool = False,
    ) -> Selection:
        """Select rows, with the fields `slots`.

        Small selections are kept under `key`, and any `early` one until it is next asked for.
        """
        if key in self._selections:
            return self._selections[key]
        selection = self._early.pop(key, None) or Selection(self, find_rows(), slots)
        if self._cached_bytes + selection.n_bytes <= self.backend.cache_bytes:
            self._cached_bytes += selection.n_bytes
            self._selections[key] = selection
        elif early:
            self._early[key] = selection
        return selection
