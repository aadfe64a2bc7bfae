"""Recipients that belong to another table than the one that trained the model."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fcs.backends.cpu import draw_kernels
from fcs.backends.generators import generators
from fcs.backends.rows import Block
from fcs.backends.table import Selection
from fcs.backends.visit import Recipients, Visit


class Strangers(Recipients):
    """Their noise is keyed by `identities`, a number for each row of the table, not by position."""

    def __init__(self, visit: Visit, selection: Selection, identities: np.ndarray) -> None:
        self._identities, self._own = identities, identities[selection.rows]
        super().__init__(visit, selection)

    @functools.cached_property
    def rngs(self) -> list[np.random.Generator]:
        return generators(draw_kernels.subkeys(self._keys, int(self._own.sum())))

    def uniform_noise(self) -> np.ndarray:
        return draw_kernels.uniforms(self._keys, self._own)

    def normal_noise(self) -> np.ndarray:
        return draw_kernels.normals(self._keys, self._own)

    def draw_categories(self, chances: Callable[[Block], np.ndarray]) -> np.ndarray:
        def by_identity(block: Block) -> np.ndarray:
            given = chances(block)
            block.rows = self._identities[block.rows]
            return given

        return super().draw_categories(by_identity)

    def match(
        self, donors: dict[str, Any], scores: np.ndarray, size: int, **how: Any
    ) -> np.ndarray:
        if self.n_rows > donors["mask"] + 1:
            donors = _with_room_for(donors, self.n_rows)
        if self.is_bounded:
            self.limits  # noqa: B018  They are read by position, so before that changes.
        self.positions = self._own
        try:
            return super().match(donors, scores, size, **how)
        finally:
            self.positions = self.selection.rows

    def _first_row(self, marked: np.ndarray) -> Any:
        placed = copy.copy(self)
        placed.positions = self.selection.rows
        return Recipients._first_row(placed, marked)


def _with_room_for(donors: dict[str, Any], n_rows: int) -> dict[str, Any]:
    """Rank the donors again, with enough bits for the index of any of `n_rows` recipients."""
    mask, bits = (1 << (n_rows - 1).bit_length()) - 1, donors["ranked"].view(np.int64)
    ranked = (bits & ~mask | bits & donors["mask"]).view(float)
    ranked.sort()
    return donors | {"ranked": ranked, "mask": mask}
