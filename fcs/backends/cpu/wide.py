"""Categories with many levels, as predictors that cost by their rows and not by their dummies.

Each function completes what a kernel did for a design's narrow columns.
"""

from collections.abc import Iterator

import numpy as np

from fcs.backends.cpu import product_kernels, tiles
from fcs.backends.protocol import Source


def _categories(source: Source) -> Iterator[tuple[slice, int, np.ndarray]]:
    """Yield the places, number of levels and (chains, rows) codes of each."""
    panel, picks, design, cells, members = source
    for slot, places in design.wide:
        codes = tiles.codes(panel, picks, slot, cells.T, members)
        yield places, places.stop - places.start + 1, codes


def add_scores(source: Source, coefficients: np.ndarray, out: np.ndarray) -> None:
    for places, _, codes in _categories(source):
        effects = coefficients[:, :, places.start - 1 : places.stop].copy()
        effects[:, :, 0] = 0
        for k, own in enumerate(codes):
            out[k] += effects[k].take(own, axis=1)


def project(source: Source, vectors: np.ndarray, out: np.ndarray) -> None:
    ones = np.ones(len(source.picks))
    for places, n_levels, codes in _categories(source):
        for k, own in enumerate(codes):
            out[k, :, places] = product_kernels.by_level(own, n_levels, vectors[k], ones)[:, 1:]


def crossproducts(source: Source, weights: np.ndarray | None, out: np.ndarray) -> None:
    panel, picks, design, cells, members = source
    categories, columns = list(_categories(source)), design.narrow.copy()
    narrow, columns["place"] = np.append(columns["place"], 0), np.arange(len(columns)) + 1
    x = np.ones((len(narrow), len(picks)))
    for k, s in np.ndindex(out.shape[:2]):
        if not s:
            product_kernels.dense(panel, picks, columns, cells.T, members[k], x, 0)
        own, by_row = out[k, s], x[-1] if weights is None else weights[k, s]
        for at, (places, n_levels, codes) in enumerate(categories):
            sums = product_kernels.by_level(codes[k], n_levels, x, by_row)[:, 1:]
            own[narrow, places], own[places, narrow] = sums, sums.T
            own[places, places] = np.diag(sums[-1])
            for others, n_others, theirs in categories[:at]:
                pairs = codes[k] * n_others + theirs[k]
                sums = product_kernels.by_level(pairs, n_levels * n_others, x[-1:], by_row)
                own[places, others] = sums.reshape(n_levels, n_others)[1:, 1:]
                own[others, places] = own[places, others].T


def write_dummies(source: Source, out: np.ndarray) -> None:
    """Set the first member's ones in (columns − 1, rows) zeros."""
    for places, _, (codes, *_) in _categories(source):
        rows = np.flatnonzero(codes)
        out[codes[rows] + (places.start - 2), rows] = 1
