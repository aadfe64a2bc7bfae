"""The imputed cells of one column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcs.data.frames import concatenated


@dataclass(frozen=True, eq=False)
class Imputed:
    """For the sorted row positions `rows`, an array of the column's dtype for each imputation."""

    rows: np.ndarray
    values: Sequence[Any]

    def within(self, keep: np.ndarray) -> "Imputed":
        """The cells that the mask `keep` marks."""
        if keep.all():
            return self
        return Imputed(self.rows[keep], [values[keep] for values in self.values])

    def then(self, later: "Imputed", offset: int) -> "Imputed":
        """These cells, followed by those of a table that begins at row `offset`."""
        values = [concatenated(pair) for pair in zip(self.values, later.values, strict=True)]
        return Imputed(np.concatenate([self.rows, later.rows + offset]), values)
