"""The array back end on CuPy, with CUDA kernels where stock operations would waste the card."""

import functools
import math
from importlib import resources
from typing import Any

import numpy as np

from fcs.backends.cpu import draw_kernels as draws
from fcs.backends.cpu.ranking import TINY
from fcs.backends.cpu.tiles import QUIET_NAN
from fcs.backends.cuda.array_backend import ArrayBackend
from fcs.backends.protocol import (
    OUTER_DONORS,
    ByChains,
    Design,
    DonorPool,
    Matching,
    Source,
    Spread,
)

_THREADS, _PANEL, _RUN = 256, 64, 8
_LEAST_SPAN, _MOST_SPANS, _MOST_PARTS = 256, 256, 1 << 21
_NULL = 0
_USABLE = 0.9  # The rest is lost between blocks.


def kernel_source() -> str:
    constants = {
        **{"THREADS": _THREADS, "PANEL": _PANEL, "RUN": _RUN, "QUIET_NAN": f"{QUIET_NAN}LL"},
        **{"GOLDEN": f"{draws.GOLDEN}ULL", "TINY": TINY},
        **{"FIRST_MIXER": f"{draws.MIXERS[0]}ULL", "SECOND_MIXER": f"{draws.MIXERS[1]}ULL"},
        **{"WINDOW": draws.WINDOW, "WEIGHTS": draws.WEIGHTS, "TIES": draws.TIES},
    }
    header = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return header + resources.files(__package__).joinpath("kernels.cu").read_text("utf-8")


@functools.cache
def _module(cupy: Any) -> Any:
    # Without contraction, the kernels draw the same donors as Numba's.
    return cupy.RawModule(code=kernel_source(), options=("--std=c++17", "--fmad=false"))


def _blocks(count: int, each: int = _THREADS) -> int:
    return -(-count // each)


def _spans(n_rows: int, size: int) -> tuple[int, int]:
    """The length and number of the spans of rows, each of which gives a sum of `size` numbers."""
    most = max(1, min(_MOST_SPANS, _MOST_PARTS // size))
    span = max(_LEAST_SPAN, 32 * _blocks(n_rows, 32 * most))
    return span, max(1, _blocks(n_rows, span))


class Cuda(ArrayBackend):
    """One run's use of a GPU."""

    block_rows = 1 << 20
    cache_bytes = 1 << 30

    def __init__(self, cupy: Any, card: Any) -> None:
        super().__init__(cupy, card)
        self._kernel = functools.cache(_module(cupy).get_function)
        self._columns: dict[int, tuple[Design, Any]] = {}
        self._members = functools.cache(lambda key: self.put(np.frombuffer(key, np.int64)))

    def put(self, array: np.ndarray) -> Any:
        """Skips CuPy's pinned staging, which costs more than a step's small arrays do."""
        array, placed = np.ascontiguousarray(array), self.xp.empty(array.shape, array.dtype)
        if array.size:
            # CUDA has read pageable memory by the time that it returns.
            placed.data.copy_from_host_async(array.ctypes.data, array.nbytes)
        return placed

    def free_bytes(self) -> float:
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return _USABLE * min(free, (pool.get_limit() or np.inf) - pool.used_bytes())

    def work_bytes(self, n_rows: int, width: int) -> int:
        return 8 * width**2 * (1 + _spans(min(n_rows, self.block_rows), width**2)[1])

    def fetch(self, array: Any, out: np.ndarray) -> None:
        array.get(out=out)

    def _launch(self, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        """CuPy passes an array as its address, and Python's numbers in 64 bits."""
        if all(grid):
            self._kernel(name)(grid, (_THREADS,), arguments)

    def _arguments(self, source: Source) -> tuple[Any, ...]:
        panel, picks, design, cells, members = source
        if id(design) not in self._columns:
            self._columns[id(design)] = design, self.put(design.columns.view(np.int64))
        rows = panel.values, panel.values.shape[1], picks, len(picks)
        columns = self._columns[id(design)][1], design.width
        return *rows, *columns, cells, cells.shape[1], self._members(members.tobytes())

    def scores(self, source: Source, coefficients: np.ndarray, out: np.ndarray, first: int) -> None:
        n_chains, n_sets, _ = coefficients.shape
        grid = _blocks(n_chains, 4) * n_sets, _blocks(len(source.picks))
        target = out[:, :, first:], out.shape[2]
        arguments = n_chains, n_sets, self.put(coefficients), *target
        self._launch("scores", grid, *self._arguments(source), *arguments)

    def _summed(
        self,
        name: str,
        given: tuple[Any, ...],
        groups: tuple[int, int],
        shape: tuple[int, ...],
        vectors: Any,
        depth: int = 1,
    ) -> np.ndarray:
        """Run a kernel over spans of rows, for (chains, sets) `groups`, and add up its parts."""
        n_rows, size, n_groups = given[3], math.prod(shape), groups[0] * groups[1]
        span, n_spans = _spans(n_rows, size)
        parts, out = self.xp.empty((n_groups, n_spans, size)), self.xp.empty((*groups, *shape))
        vectors = _NULL if vectors is None else self.xp.ascontiguousarray(vectors, dtype=float)
        self._launch(name, (n_groups, n_spans, depth), *given, groups[1], span, vectors, parts)
        self._launch("add_spans", (_blocks(n_groups * size),), parts, n_groups, n_spans, size, out)
        return out.get()

    def project(self, source: Source, vectors: np.ndarray) -> np.ndarray:
        shape = (source.design.width,)
        return self._summed("project", self._arguments(source), vectors.shape[:2], shape, vectors)

    def crossproducts(self, source: Source, weights: np.ndarray | None) -> np.ndarray:
        groups = len(source.members), 1 if weights is None else weights.shape[1]
        width = source.design.width
        n_pairs = _blocks(width, _PANEL) * (_blocks(width, _PANEL) + 1) // 2
        given = self._arguments(source)
        return self._summed("crossproducts", given, groups, (width, width), weights, n_pairs)

    def totals(self, values: np.ndarray) -> np.ndarray:
        members = self._members(bytes(8 * len(values)))
        intercept = _NULL, 0, _NULL, values.shape[1], _NULL, 1, _NULL, 0, members
        return self._summed("project", intercept, (len(values), 1), (), values)[:, 0]

    def uniforms(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        out = self.xp.empty((len(keys), len(rows)))
        grid = _blocks(len(rows)), len(keys)
        self._launch("uniforms", grid, self.put(keys), rows, len(rows), out)
        return out

    def rank(self, scores: np.ndarray, mask: int, by_chains: ByChains) -> np.ndarray:
        spare, ranked = self.xp.ascontiguousarray(scores, dtype=float), self.xp.empty(scores.shape)
        n, length = scores.shape[1], _THREADS * _RUN
        grid = _blocks(n, length), len(scores)
        self._launch("sort_tiles", grid, spare, n, mask, ranked)
        while length < n:
            self._launch("merge_runs", grid, ranked, n, length, spare)
            ranked, spare, length = spare, ranked, 2 * length
        return ranked

    def match(
        self, pool: DonorPool, scores: np.ndarray, how: Matching, by_chains: ByChains
    ) -> np.ndarray:
        (n_chains, n_rows), n_donors = scores.shape, len(pool.values)
        keys, before = self.put(how.keys), _NULL
        if how.bootstrap:
            n_groups = n_donors // 8 + 1
            before = self.xp.empty((n_chains, n_groups))
            self._launch("accumulate", (n_chains,), keys, self._byte_weights, n_groups, before)
        n_outer = 0 if how.outwards is False else min(OUTER_DONORS, n_donors)
        eligible = _NULL if isinstance(how.outwards, bool) else how.outwards
        chosen = self.xp.empty(scores.shape, np.int64)
        self._launch(
            "match",
            (_blocks(n_rows), n_chains),
            *(pool.ranked, n_donors, pool.mask, pool.values),
            *(self.xp.ascontiguousarray(scores, dtype=float), how.rows, n_rows, int(how.size)),
            *(keys, self._byte_weights, before, n_outer, eligible, float(how.scale), chosen),
        )
        return chosen

    def moments(
        self, cells: np.ndarray, starts: np.ndarray, counted: np.ndarray, spread: Spread = map
    ) -> np.ndarray:
        out = self.xp.empty((2, len(cells), len(starts) - 1))
        grid = len(starts) - 1, len(cells)
        self._launch("moments", grid, cells, cells.shape[1], self.put(starts), counted, out)
        return out.get()
