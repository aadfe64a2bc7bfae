"""`Sensitivity`, and the search for the delta at which a conclusion changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fcs.inference.pooling.display import Displayed

if TYPE_CHECKING:
    from fcs.results.mids import Mids

_PRECISION = 1e-3  # As a share of the distance between two points of the grid.


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Displayed):
    """What `sensitivity` returns.

    Attributes
    ----------
    table
        A row for each delta and term: ``delta``, ``term``, ``estimate``, ``std.error``,
        ``p.value``, and the 1 − `alpha` limits ``conf.low`` and ``conf.high``.
    tipping_point
        By term, the delta nearest to no departure at which p crosses `alpha`; NaN if the grid
        holds none.
    moved
        By delta and column, how far the mean of the chosen cells moved: in the column's units, as
        the share of a level, or for an order in levels.
    imputations
        A function from any delta to its `Mids`.
    """

    table: pd.DataFrame
    tipping_point: pd.Series
    alpha: float
    moved: pd.DataFrame = field(default_factory=pd.DataFrame)
    imputations: Callable[[float], "Mids"] | None = None

    def plot(self, term: Any = None, **options: Any) -> Any:
        """Draw the estimates against delta, and return the figure; see `fcs.tippingplot`."""
        from fcs.diagnostics.plots.estimates import tippingplot

        return tippingplot(self, term, **options)

    def _display(self) -> tuple[str, pd.DataFrame]:
        found = self.tipping_point.dropna().items()
        points = ", ".join(f"{term} at {delta:.4g}" for term, delta in found) or "none in the grid"
        return f"Sensitivity: tipping points for alpha {self.alpha:g}: {points}", self.table


def tipping_point(limits: Callable[[float], np.ndarray], grid: np.ndarray, neutral: float) -> float:
    """Return the delta nearest to `neutral` at which one of a term's two `limits` is zero.

    The limits are followed rather than p, which is small at both ends of a step that takes the
    estimate from one side of zero to the other.
    """
    from scipy.optimize import brentq

    def limit(delta: float, side: int) -> float:
        return limits(delta)[side]

    crossings = [
        (max(low - neutral, neutral - high, 0), low, high, side)
        for low, high in pairwise(grid)
        for side in (0, 1)
        if np.sign(limit(low, side)) * np.sign(limit(high, side)) <= 0
    ]
    nearest = math.nan
    for distance, low, high, side in sorted(crossings):
        if abs(nearest - neutral) <= distance:
            break
        root = brentq(limit, low, high, args=(side,), xtol=_PRECISION * (high - low))
        if not abs(nearest - neutral) <= abs(root - neutral):
            nearest = root
    return nearest
