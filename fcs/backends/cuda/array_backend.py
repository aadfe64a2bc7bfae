"""The table's primitives in stock array operations, for NumPy or CuPy."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fcs.backends.cpu.draw_kernels import (
    BYTE_WEIGHTS,
    GOLDEN,
    MIXERS,
    TIES,
    WEIGHTS,
    WINDOW,
    subkeys,
)
from fcs.backends.cpu.ranking import TINY
from fcs.backends.cpu.tiles import QUIET_NAN
from fcs.backends.protocol import (
    OUTER_DONORS,
    Backend,
    ByChains,
    DonorPool,
    Matching,
    Source,
    Spread,
    on_host,
)
from fcs.data.column import row_spans

_AT_ONCE, _SPANS = 4096, 8


class Values(NamedTuple):
    """A panel that needs nothing but its values, since each hole names its cell."""

    values: Any


class ArrayBackend(Backend):
    """It takes neither limits nor sampling weights in a match."""

    block_rows = 1 << 18

    def __init__(self, xp: Any = np, card: Any = None) -> None:
        """`card` is a context within which `xp` uses the right device."""
        self.xp, self.card = xp, nullcontext() if card is None else card

    @functools.cached_property
    def _byte_weights(self) -> np.ndarray:
        return self.put(BYTE_WEIGHTS)

    def free_bytes(self) -> float:
        """What the device could still hold."""
        return np.inf

    def work_bytes(self, n_rows: int, width: int) -> int:
        """What one set of cross-products takes while it is summed."""
        return 8 * width**2

    def fetch(self, array: Any, out: np.ndarray) -> None:
        out[:] = on_host(array)

    def block_count(self, n_rows: int, n_fields: int) -> int:
        return max(1, -(-n_rows // self.block_rows))

    def blank_panel(self, n_slots: int, n_rows: int, n_cells: int) -> Values:
        return Values(self.xp.empty((n_slots, n_rows)))

    def blank_cells(self, n_chains: int, n_cells: int) -> np.ndarray:
        return self.xp.zeros((n_chains, n_cells))

    def fill(self, panel: Values, values: Mapping[int, np.ndarray], spread: Spread) -> None:
        spans, slots = row_spans(panel.values.shape[1], len(values)), self.put(np.array([*values]))
        runs = [
            spans[first : first + _SPANS] for first in range(0, len(spans) * bool(values), _SPANS)
        ]

        def stacked(run: list[slice]) -> np.ndarray:
            return np.hstack([[own[span] for own in values.values()] for span in run])

        for run, block in zip(runs, spread(stacked, runs), strict=True):
            panel.values[slots, run[0].start : run[-1].stop] = self.put(block)

    def number_holes(
        self, panel: Values, rows: Mapping[int, np.ndarray], starts: np.ndarray, spread: Spread
    ) -> None:
        for slot, own in rows.items():
            given, first = panel.values[slot].take(own), int(starts[slot]) | QUIET_NAN
            bits = np.where(np.isnan(given), self.xp.arange(len(own)) + first, given.view(np.int64))
            panel.values[slot].view(np.int64)[own] = bits

    def gather(self, panel: Values, slots: np.ndarray, rows: np.ndarray) -> tuple[Values, Any]:
        return Values(panel.values.take(rows, axis=1)), None

    def take_cells(self, cells: np.ndarray, holes: Any) -> np.ndarray:
        return cells

    def _designs(self, source: Source) -> Any:
        """Yield each chain's design, (columns, rows)."""
        columns, names = source.design.columns, ("slot", "level", "centre", "factor")
        slot, level, centre, factor = (self.put(columns[name][:, None].copy()) for name in names)
        values = source.panel.values[slot, source.picks]
        holes = np.isnan(values)
        numbers = values.view(np.int64)[holes] - QUIET_NAN
        for chain in source.members.tolist():
            values[holes] = source.cells[chain][numbers]
            x = self.xp.ones((len(columns) + 1, len(source.picks)))
            x[1:] = np.where(level > 0, values == level, (values - centre) * factor)
            yield x

    def scores(self, source: Source, coefficients: np.ndarray, out: np.ndarray, first: int) -> None:
        # A matrix product would not score identical rows identically.
        for k, x in enumerate(self._designs(source)):
            terms = self.put(coefficients[k, :, :, None]) * x
            out[k, :, first : first + len(source.picks)] = terms.sum(axis=1)

    def project(self, source: Source, vectors: np.ndarray) -> np.ndarray:
        return on_host(np.stack([vectors[k] @ x.T for k, x in enumerate(self._designs(source))]))

    def crossproducts(self, source: Source, weights: np.ndarray | None) -> np.ndarray:
        products = [
            np.stack([x @ x.T] if weights is None else [(x * own) @ x.T for own in weights[k]])
            for k, x in enumerate(self._designs(source))
        ]
        return on_host(np.stack(products))

    def totals(self, values: np.ndarray) -> np.ndarray:
        return on_host(np.stack([own.sum() for own in values]))

    def _hashes(self, keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
        z = self.put(keys[:, None]) + (counters + 1).view(np.uint64) * GOLDEN
        z = (z ^ (z >> np.uint64(30))) * MIXERS[0]
        z = (z ^ (z >> np.uint64(27))) * MIXERS[1]
        return z ^ (z >> np.uint64(31))

    def uniforms(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return ((self._hashes(keys, rows) >> np.uint64(12)).astype(float) + 0.5) * 2.0**-52

    def normals(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        radius = np.sqrt(-2.0 * np.log(self.uniforms(keys, 2 * rows)))
        return radius * np.cos(np.pi * self.uniforms(keys, 2 * rows + 1))

    def categories(
        self, keys: np.ndarray, rows: np.ndarray, probabilities: np.ndarray
    ) -> np.ndarray:
        left, drawn = self.uniforms(keys, rows), self.xp.zeros((len(keys), len(rows)), np.int64)
        for level in range(probabilities.shape[1] - 1):
            left -= probabilities[:, level]
            drawn += left > 0
        return drawn

    def _packed(self, scores: np.ndarray, mask: int) -> np.ndarray:
        bits = np.where(abs(scores) > TINY, scores, TINY).view(np.int64)
        return (bits & ~mask | self.xp.arange(scores.shape[1])).view(float)

    def rank(self, scores: np.ndarray, mask: int, by_chains: ByChains) -> np.ndarray:
        return np.stack([np.sort(own) for own in self._packed(scores, mask)])

    def match(
        self, pool: DonorPool, scores: np.ndarray, how: Matching, by_chains: ByChains
    ) -> np.ndarray:
        packed, chosen = self._packed(scores, pool.mask), self.xp.empty(scores.shape, np.int64)
        for k, donors in enumerate(pool.ranked):
            chosen[k] = self._nearest(donors, packed[k], pool.mask, how, how.keys[k : k + 1])
            if how.outwards is not False:
                eligible = how.outwards if how.outwards is True else how.outwards[k]
                for inwards in (1, -1):
                    _move(
                        pool, donors[::inwards].copy(), packed[k], inwards, eligible, how, chosen[k]
                    )
        return chosen

    def _nearest(
        self, donors: np.ndarray, scores: np.ndarray, mask: int, how: Matching, key: np.ndarray
    ) -> np.ndarray:
        places, bits = self.xp.arange(len(donors)), donors.view(np.int64)
        running = self.xp.arange(len(donors) + 1.0)
        if how.bootstrap:
            words = self._hashes(subkeys(key, WEIGHTS), places >> 3)[0].view(np.int64)
            running[1:] = self._byte_weights[words >> 8 * (places & 7) & 255].cumsum()

        def pick(start: np.ndarray, stop: np.ndarray, stream: int) -> np.ndarray:
            share = self.uniforms(subkeys(key, stream), how.rows)[0]
            wanted = running[start] + share * (running[stop] - running[start])
            return np.maximum(np.searchsorted(running, wanted) - 1, start)

        low = np.searchsorted(donors[: -how.size] + donors[how.size :], 2 * scores)
        blurred = (bits & ~mask).view(float)
        found = blurred[pick(low, low + how.size, WINDOW)]
        start, stop = (np.searchsorted(blurred, found, side) for side in ("left", "right"))
        return bits[pick(start, stop, TIES)] & mask

    def moments(
        self, cells: np.ndarray, starts: np.ndarray, counted: np.ndarray, spread: Spread = map
    ) -> np.ndarray:
        out = np.full((2, len(cells), len(starts) - 1), np.nan)
        for j, (start, stop) in enumerate(pairwise(starts.tolist())):
            run = cells[:, start:stop][:, counted[start:stop]]
            if run.shape[1]:
                out[0, :, j] = on_host(run.mean(axis=1))
            if run.shape[1] > 1:
                out[1, :, j] = on_host(run.var(axis=1, ddof=1))
        return out


def _move(
    pool: DonorPool,
    donors: np.ndarray,
    scores: np.ndarray,
    inwards: int,
    eligible: Any,
    how: Matching,
    chosen: np.ndarray,
) -> None:
    """Change one chain's donors for the recipients beyond the end at which `donors` begin."""
    mask, values, bits = pool.mask, pool.values, donors.view(np.int64)
    is_apart = (scores.view(np.int64) ^ bits[0]) & ~mask != 0
    beyond = np.flatnonzero(is_apart & (inwards * (donors[0] - scores) > 0) & eligible)
    outer = bits[:OUTER_DONORS] & mask
    for first in range(0, len(beyond), _AT_ONCE):
        some = beyond[first : first + _AT_ONCE]
        wanted = values[chosen[some]] + how.scale * (scores[some] - donors[: how.size].mean())
        chosen[some] = outer[abs(values[outer] - wanted[:, None]).argmin(axis=1)]
