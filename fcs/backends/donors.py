"""Donors ranked for matching."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fcs.backends.placement import beside, on_host

OUTER_DONORS = 512
"""So many donors at each end may serve a recipient that lies beyond them all."""

_OUTWARDS = np.array([-1.0, 1.0])


def index_mask(count: int) -> int:
    """The low bits that can hold the index of any of `count` scores."""
    return (1 << (count - 1).bit_length()) - 1


@dataclass(frozen=True, eq=False)
class DonorPool:
    """What `Training.donors` returns, and `Recipients.match` takes.

    Attributes
    ----------
    values
        The donors' targets, (donors,).
    weights
        Their sampling weights, (donors,), or none at all.
    ranked
        Each chain's scores in order, (chains, donors). The bits `mask` of a score hold its index.
    ends
        Each chain's least and greatest score, (chains, 2).
    has_tied_end
        Whether a chain's two lowest scores are equal, or its two highest, (chains,).
    """

    values: np.ndarray
    weights: np.ndarray
    ranked: np.ndarray
    mask: int
    ends: np.ndarray
    has_tied_end: np.ndarray

    @classmethod
    def from_ranked(
        cls, ranked: np.ndarray, mask: int, values: np.ndarray, weights: np.ndarray | None = None
    ) -> "DonorPool":
        edges = on_host(np.concatenate([ranked[:, :2], ranked[:, -2:]], axis=1))
        ends, blurred = edges[:, :: edges.shape[1] - 1], edges.view(np.int64) & ~mask
        # The index blurs a score, so the range is widened to hold the true ones.
        ends = ends + (abs(ends) * (mask * 2.0**-52) + 1e-280) * _OUTWARDS
        is_tied = blurred[:, ::2] == blurred[:, 1::2]
        weights = np.empty(0) if weights is None else weights
        return cls(values, weights, ranked, mask, ends, is_tied[:, 0] | is_tied[:, -1])

    def __getitem__(self, name: str) -> Any:
        """``pool["values"]`` is ``pool.values``."""
        return vars(self)[name]

    def scores(self, chain: int) -> np.ndarray:
        """One chain's scores, in the order of `values`."""
        ranked = on_host(self.ranked[chain])
        scores = np.empty(len(ranked))
        scores[ranked.view(np.int64) & self.mask] = ranked
        return scores

    def is_beyond(self, scores: np.ndarray) -> np.ndarray:
        """Which of the (chains, rows) `scores` lie outside those of all donors."""
        ends = beside(self.ends, scores)
        return (scores < ends[:, :1]) | (scores > ends[:, 1:])

    def with_room_for(self, n_recipients: int) -> "DonorPool":
        """The same, with a `mask` wide enough for the index of any of so many recipients."""
        if n_recipients <= self.mask + 1:
            return self
        mask, bits = index_mask(n_recipients), self.ranked.view(np.int64)
        ranked = (bits & ~mask | bits & self.mask).view(float)
        ranked.sort()
        return dataclasses.replace(self, ranked=ranked, mask=mask)


class Matching(NamedTuple):
    """How recipients draw donors; see `Recipients.match`.

    `rows` and `keys` determine the noise. `limits` is (2, chains, rows), and `outwards` is true,
    false or a (chains, rows) mask. `scale` turns a difference of scores into one of values.
    """

    size: int
    bootstrap: bool
    rows: np.ndarray
    keys: np.ndarray
    limits: np.ndarray | None
    outwards: Any
    scale: float
