"""The two things that a mixed model's likelihood needs of V = I + ZΛΛᵀZᵀ: log|V| and AᵀV⁻¹A.

Both come from cross-products that are taken once, so a trial Λ costs nothing for each row. The
finest grouping, and each that it is nested in, is eliminated group by group; crossed groupings
that remain are eliminated together, as one dense matrix.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from fcs.errors import FcsValueError

MAX_CROSSED = 5_000
_SMALL = 120  # Up to this many effects, one dense matrix costs less than sparse bookkeeping.


class Grouping(NamedTuple):
    """The (n, r) design `z` of some random effects, and the (n,) `codes` of their groups."""

    z: np.ndarray
    codes: np.ndarray
    n_groups: int

    @property
    def size(self) -> int:
        return self.n_groups * self.z.shape[1]

    def matrix(self) -> Any:
        """Return the sparse (n, groups × r) design."""
        rows, width = self.z.shape
        columns = (self.codes[:, None] * width + np.arange(width)).ravel()
        starts = np.arange(rows + 1) * width
        return sparse.csr_array((self.z.ravel(), columns, starts), shape=(rows, self.size))

    def lies_within(self, other: "Grouping") -> bool:
        parent = np.empty(self.n_groups, other.codes.dtype)
        parent[self.codes] = other.codes
        return bool((parent[self.codes] == other.codes).all())


def _split(gram: Any, grouping: Grouping) -> tuple[np.ndarray, Any, Any]:
    """Return the leading grouping's (groups, r, r) blocks, its links to the rest, and the rest."""
    size, width = grouping.size, grouping.z.shape[1]
    blocks = gram[:size, :size] @ np.tile(np.eye(width), (grouping.n_groups, 1))
    return blocks.reshape(-1, width, width), gram[:size, size:], gram[size:, size:]


def _posteriors(blocks: np.ndarray, root: np.ndarray) -> tuple[float, np.ndarray]:
    """Return Σ log|H| and ΛH⁻¹Λᵀ by group, where H = I + Λᵀ·block·Λ."""
    if len(root) == 1:
        inner = 1 + root**2 * blocks
        return np.log(inner).sum(), root**2 / inner
    both = np.kron(root, root)
    inner = (blocks.reshape(len(blocks), -1) @ both).reshape(blocks.shape) + np.eye(len(root))
    inverses = np.linalg.inv(inner).reshape(len(blocks), -1)
    return np.linalg.slogdet(inner)[1].sum(), (inverses @ both.T).reshape(blocks.shape)


class Marginal:
    """The cross-products of the `groupings` and of the (n, c) `columns`, A."""

    def __init__(self, groupings: Sequence[Grouping], columns: np.ndarray) -> None:
        self._order = sorted(range(len(groupings)), key=lambda k: -groupings[k].n_groups)
        self._groupings = ordered = [groupings[k] for k in self._order]
        self._nested = int(len(ordered) == 1 or sum(one.size for one in ordered) > _SMALL)
        while 0 < self._nested < len(ordered):
            if not ordered[self._nested - 1].lies_within(ordered[self._nested]):
                break
            self._nested += 1
        if (crossed := sum(one.size for one in ordered[self._nested :])) > MAX_CROSSED:
            raise FcsValueError(
                f"{crossed:,} random effects are crossed with the largest grouping, and the limit "
                f"is {MAX_CROSSED:,}. If the groups are nested, write (1 | outer/inner)."
            )
        z = sparse.hstack([one.matrix() for one in ordered], format="csr")
        self._gram, self._links, self._own = (z.T @ z).tocsr(), z.T @ columns, columns.T @ columns
        self._finest = _split(self._gram, ordered[0])

    def at(self, roots: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
        """Return log|V| and the (c, c) AᵀV⁻¹A, given each grouping's (r, r) Λ."""
        roots = [roots[k] for k in self._order]
        logdet, gram, links, own = 0.0, self._gram, self._links, self._own
        for k, grouping in enumerate(self._groupings[: self._nested]):
            blocks, across, gram = _split(gram, grouping) if k else self._finest
            part, posteriors = _posteriors(blocks, roots[k])
            inner, links = links[: grouping.size], links[grouping.size :]
            effects = (posteriors @ inner.reshape(*blocks.shape[:2], -1)).reshape(inner.shape)
            logdet, own = logdet + part, own - inner.T @ effects
            if len(links):
                places = np.arange(grouping.n_groups + 1)
                shrink = sparse.bsr_array((posteriors, places[:-1], places)).tocsr()
                gram = gram - across.T.tocsr() @ (shrink @ across)
                links = links - across.T @ effects
        if not len(links):
            return logdet, own
        inner = self._scaled(self._scaled(gram.toarray(), roots).T, roots)
        inner[np.diag_indices(len(inner))] += 1
        factor = linalg.cholesky(inner.T, lower=True, overwrite_a=True, check_finite=False)
        half = linalg.solve_triangular(
            factor, self._scaled(links, roots), lower=True, check_finite=False
        )
        return logdet + 2 * np.log(np.diag(factor)).sum(), own - half.T @ half

    def _scaled(self, matrix: np.ndarray, roots: Sequence[np.ndarray]) -> np.ndarray:
        """Return Λᵀ·matrix, for the groupings that are eliminated together."""
        out, first = np.empty(matrix.shape), 0
        for one, root in list(zip(self._groupings, roots, strict=True))[self._nested :]:
            span = slice(first, first := first + one.size)
            part = matrix[span].reshape(one.n_groups, len(root), -1)
            out[span] = (root * part if len(root) == 1 else root.T @ part).reshape(one.size, -1)
        return out
