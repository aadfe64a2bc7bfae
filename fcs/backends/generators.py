"""NumPy generators from the chains' keys."""

from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


class _MixedKey(ISpawnableSeedSequence):
    """A key that is already well mixed, and so can skip the slow hashing of `SeedSequence`."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        # SFC64's author seeds all its words with one number, and discards twelve outputs.
        return np.array([self._key] * n_words, np.uint64).astype(dtype, copy=False)

    def spawn(self, n_children: int) -> list[Any]:
        self._parent = self._parent or np.random.SeedSequence(self._key)
        return self._parent.spawn(n_children)


def generators(keys: np.ndarray) -> list[np.random.Generator]:
    seeds: list[Any] = [_MixedKey(key) for key in keys.tolist()]
    return [np.random.Generator(np.random.SFC64(seed)) for seed in seeds]
