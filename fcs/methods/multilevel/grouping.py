"""The rows of a visit, cluster by cluster."""

import numpy as np

from fcs.kit import Recipients, Training


class Grouping:
    """Some rows' clusters: the sorted `ids` that occur, their `sizes`, and each row's `place`.

    `order` sorts the rows by cluster, after which cluster c is `starts[c]:starts[c + 1]`.
    """

    def __init__(self, rows: Training | Recipients) -> None:
        clusters = rows.clusters
        assert clusters is not None
        counts = np.bincount(clusters)
        self.ids = np.flatnonzero(counts)
        self.sizes = counts[self.ids]
        self.starts = np.append(0, self.sizes.cumsum())
        self.place = (np.cumsum(counts > 0) - 1)[clusters]
        # Short integers get NumPy's radix sort.
        self.order = self.place.astype(np.min_scalar_type(len(self.ids))).argsort(kind="stable")

    def sums(self, values: np.ndarray) -> np.ndarray:
        """(columns, rows) to (columns, clusters)."""
        return np.add.reduceat(values.take(self.order, axis=1), self.starts[:-1], axis=1)

    def among(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each cluster's position in the sorted `ids`, and whether it is there at all."""
        positions = np.minimum(np.searchsorted(ids, self.ids), len(ids) - 1)
        return positions, ids[positions] == self.ids
