"""Bars of the observed and the imputed shares of a column's categories."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from fcs.diagnostics.plots import canvas
from fcs.diagnostics.scales import Cells

_MOST_BARS = 10
_FEW_VALUES = 6
_GLANCE = 1000


def few_values(cells: Cells) -> np.ndarray | None:
    """Return the values of a numeric column that only repeats a few whole numbers, such as 0/1."""
    if cells.scale.kind != "number" or len(np.unique(cells.observed[:_GLANCE])) > _FEW_VALUES:
        return None
    values = np.union1d(pd.unique(cells.observed), pd.unique(cells.imputed.ravel()))
    is_few = len(values) <= min(_FEW_VALUES, len(cells.observed) / 3)
    return values if is_few and (values % 1 == 0).all() else None


def draw_shares(axes: Axes, cells: Cells, values: np.ndarray | None = None) -> None:
    """Draw a pair of bars for each level, or each of `values`; a line spans the imputations."""
    if values is None:
        assert cells.scale.levels is not None
        names, values = list(cells.scale.levels), np.arange(len(cells.scale.levels))
    else:
        names = [f"{value:.0f}" for value in values]
    shares = np.array([_shares(own, values) for own in (cells.observed, *cells.imputed)])
    if len(names) > _MOST_BARS:
        weight = np.maximum(shares[0], shares[1:].mean(axis=0))
        kept = np.sort(np.argsort(-weight, kind="stable")[: _MOST_BARS - 1])
        names = [*(names[at] for at in kept), f"{len(names) - len(kept)} others"]
        shares = np.column_stack([shares[:, kept], np.delete(shares, kept, axis=1).sum(axis=1)])
    places, imputed = np.arange(len(names)), shares[1:]
    axes.barh(places - 0.2, shares[0], 0.4, color=canvas.OBSERVED)
    axes.barh(places + 0.2, imputed.mean(axis=0), 0.4, color=canvas.IMPUTED)
    axes.hlines(places + 0.2, imputed.min(axis=0), imputed.max(axis=0), "black", linewidth=0.8)
    axes.set_yticks(places, [canvas.short(name, 16) for name in names], **canvas.TEXT)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _shares(numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
    codes = np.searchsorted(values, numbers[~np.isnan(numbers)])
    return np.bincount(codes, minlength=len(values)) / max(len(codes), 1)
