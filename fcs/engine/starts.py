"""Where chains begin: their batches, keys and first values."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fcs.backends.cpu.backend import COMPILED
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.protocol import Backend

Known = Mapping[int, Sequence[tuple[np.ndarray, np.ndarray]]]
"""By slot, pairs of rows and their (chains or 1, rows) numbers."""


def even_batches(m: int, count: int) -> list[slice]:
    edges = np.linspace(0, m, count + 1).round().astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def chain_keys(seed: int, chains: range, purpose: int | None = None) -> np.ndarray:
    """A key for each chain. Those of a `purpose` share no stream with a run under the seed."""
    root = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    if purpose is not None:
        root = subkeys(root, purpose)
    return np.concatenate([subkeys(root, chain) for chain in chains])


def random_values(
    observed: np.ndarray, keys: np.ndarray, rows: np.ndarray, backend: Backend = COMPILED
) -> np.ndarray:
    """Draw (chains, rows) values from the `observed` ones, or zeros if there are none."""
    if not len(observed):
        return backend.xp.zeros((len(keys), len(rows)))
    return observed.take((backend.uniforms(keys, rows) * len(observed)).astype(np.intp))
