"""Which fields make up a design matrix, and how."""

import functools
from dataclasses import dataclass

import numpy as np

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
