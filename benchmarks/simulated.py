"""Seeded tables with correlated columns, values missing at random, and the truth kept."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, ndtri


class Design(NamedTuple):
    """`share` of the cells is missing in every column but x0. Categories come last."""

    rows: int
    columns: int
    share: float
    binary: int = 0
    unordered: int = 0
    ordered: int = 0

    @property
    def title(self) -> str:
        mixed = ", mixed" if self.binary + self.unordered + self.ordered else ""
        return f"{self.rows:,} × {self.columns}{mixed}, {self.share:.0%}"

    def shrunk(self) -> "Design":
        kinds = [min(count, 1) for count in (self.binary, self.unordered, self.ordered)]
        return Design(max(self.rows // 50, 300), 8, self.share, *kinds)


def _categories(latent: np.ndarray, codes: list[int], ordered: bool) -> pd.Categorical:
    cuts = ndtri(np.arange(1, len(codes)) / len(codes))
    names = list("abcde"[: len(codes)])
    return pd.Categorical.from_codes(np.take(codes, np.searchsorted(cuts, latent)), names, ordered)


def simulate(design: Design) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the incomplete table and the truth.

    Columns i and j are standard normal with correlation 0.3 + 0.7 × 0.5^|i−j|, or such a column
    cut into equal groups. A cell's log odds of being missing rise with x0 in odd columns and fall
    with it in even ones.
    """
    rng, n, p = np.random.default_rng(2011), design.rows, design.columns
    correlation = 0.3 + 0.7 * 0.5 ** np.abs(np.subtract.outer(range(p), range(p)))
    latent = rng.standard_normal((n, p)) @ np.linalg.cholesky(correlation).T
    truth = pd.DataFrame(latent, columns=[f"x{j}" for j in range(p)])
    kinds = (
        [([0, 1], False)] * design.binary
        + [([2, 0, 3, 1], False)] * design.unordered
        + [([0, 1, 2, 3, 4], True)] * design.ordered
    )
    for j, (codes, ordered) in enumerate(kinds, p - len(kinds)):
        truth[f"x{j}"] = _categories(latent[:, j], codes, ordered)
    chances = np.zeros((n, p))
    for first, score in [(1, latent[:, 0]), (2, -latent[:, 0])]:
        shift = brentq(lambda b, s: expit(s + b).mean() - design.share, -20, 20, args=(score,))
        chances[:, first::2] = expit(score + shift)[:, None]
    return truth.mask(rng.random((n, p)) < chances), truth
