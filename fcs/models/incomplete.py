"""Incomplete columns: their patterns of missing values, and their standardising."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fcs.errors import FcsValueError, listed


class Patterns(NamedTuple):
    """Rows grouped by the columns they lack; observed sorts before missing, column by column."""

    missing: np.ndarray  # (patterns, columns), boolean
    counts: np.ndarray  # (patterns,)
    rows: np.ndarray  # (rows,) positions, pattern after pattern

    @property
    def starts(self) -> np.ndarray:
        """Where each pattern begins in `rows`."""
        return np.cumsum(self.counts) - self.counts


def group_patterns(missing: np.ndarray) -> Patterns:
    """Group the rows of a (rows, columns) mask, by a radix sort of 16 columns at a time."""
    n, p = missing.shape
    keys = np.zeros((p // 16 + 1, n), np.uint16)
    for j in range(p):
        keys[j // 16] |= missing[:, j] * np.uint16(1 << (15 - j % 16))
    rows = np.lexsort(keys[::-1])
    keys = keys.take(rows, axis=1)
    is_first = np.ones(n, bool)
    is_first[1:] = (keys[:, 1:] != keys[:, :-1]).any(axis=0)
    starts = np.flatnonzero(is_first)
    return Patterns(missing[rows[starts]], np.diff(starts, append=n), rows)


class Standardised(NamedTuple):
    """Columns in standard units, and the way back to the data's."""

    scores: np.ndarray  # (rows, columns); 0 where missing, and throughout a constant column
    missing: np.ndarray
    centre: np.ndarray
    scale: np.ndarray  # 0 for a constant or empty column


def ratio(top: np.ndarray, bottom: np.ndarray, undefined: float = np.nan) -> np.ndarray:
    """Divide, with `undefined` where the denominator is not positive."""
    return np.divide(top, bottom, out=np.full(top.shape, undefined), where=bottom > 0)


def standardise(values: np.ndarray) -> Standardised:
    """Give the observed values of each column mean 0 and sample variance 1."""
    seen = ~np.isnan(values)
    count = seen.sum(axis=0)
    # Measured from its least value, a constant column is exactly 0.
    least = np.fmin.reduce(values, axis=0, initial=np.inf)
    scores = values - least
    np.fmax(scores, 0, out=scores)
    mean = ratio(scores.sum(axis=0), count, 0.0)
    scores -= mean
    scores *= seen
    scale = np.sqrt(ratio(np.einsum("ij,ij->j", scores, scores), count - 1, 0.0))
    scores /= np.where(scale > 0, scale, 1)
    return Standardised(scores, ~seen, least + mean, scale)


def scale_columns(values: np.ndarray, labels: Sequence[Hashable]) -> Standardised:
    """Standardise `values` for EM, which cannot take a constant column; `labels` serve errors."""
    scaled = standardise(values)
    if not scaled.scale.all():
        flat = listed(compress(labels, scaled.scale == 0))
        raise FcsValueError(f"Fewer than two distinct values are seen in {flat}. Leave it out.")
    return scaled


def whitener(covariance: np.ndarray, labels: Sequence[Hashable]) -> np.ndarray:
    """Return W with W Wᵀ the inverse of `covariance`, or an error that names redundant columns."""
    spread = np.sqrt(np.diag(covariance))
    redundant = spread <= 0
    if not redundant.any():
        roots, vectors = np.linalg.eigh(covariance / np.outer(spread, spread))
        if roots[0] > 1e-11 * roots[-1]:
            return vectors / np.sqrt(roots) / spread[:, None]
        redundant = np.abs(vectors[:, 0]) > 1e-3
    raise FcsValueError(
        f"The covariance is singular in {listed(compress(labels, redundant))}: "
        "a column is constant, follows from others, or is seen with them in too few rows. "
        "Leave it out."
    )
