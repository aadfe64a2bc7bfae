"""The engine's Newton solver on one dense table, run to the end and checked for divergence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.rows import Sums
from fcs.errors import FcsValueError, listed
from fcs.models.newton import Ascent, Cauchy, Family

MAX_PARAMETERS = 2_000
_BLOCK_ROWS = 8_192
_SQUARED_ERROR = 1e-11
_NO_INFORMATION = 1e-14  # For each row, in the whitened design's units.
_ONLY_CHAIN = np.zeros(1, int)


@dataclass(frozen=True)
class _Block:
    """What `fcs.backends.rows.Block` is to the sampler, for one chain of a dense design."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    offset: np.ndarray | float

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients @ self.x.T + self.offset

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.x

    def crossproducts(self, weights: np.ndarray) -> np.ndarray:
        return np.array([[(self.x.T * one) @ self.x for one in weights[0]]])


class DenseRows:
    """The (n, p) design `x` and the (n,) codes `y`, in blocks, or in one if `whole`."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        offset: np.ndarray | None,
        whole: bool = False,
    ) -> None:
        self.n_rows = len(x)
        size = len(x) if whole else _BLOCK_ROWS
        self.blocks = [
            _Block(
                x[span],
                y[span],
                None if weights is None else weights[None, span],
                0.0 if offset is None else offset[span],
            )
            for span in (slice(first, first + size) for first in range(0, len(x), size))
        ]

    def total(self, function: Callable[[Any], Sums], active: np.ndarray = _ONLY_CHAIN) -> Sums:
        """Sum the arrays that `function` returns over the blocks."""
        return tuple(
            np.sum(parts, axis=0) for parts in zip(*map(function, self.blocks), strict=True)
        )

    def sums(self, family: Family, parameters: np.ndarray, curved: bool) -> list[Any]:
        """Return the log-likelihood, its gradient and, if `curved`, the information."""
        with np.errstate(all="ignore"):
            return [s[0] for s in self.total(lambda b: family.sums(b, parameters[None], curved))]


@dataclass(frozen=True)
class Summit:
    """Where the search ended; `root` times its transpose is the inverse of the information."""

    parameters: np.ndarray
    root: np.ndarray
    loglik: float
    converged: bool
    diverges: bool

    def notes(self, names: pd.Index, reach: np.ndarray) -> list[str]:
        """Say what went wrong; `reach` is each coefficient's standard error times its span."""
        if self.diverges:
            unbounded = names[reach >= min(100, reach.max() / 2)]
            return [
                f"The likelihood has no maximum (separation): {listed(unbounded)} can grow "
                "without limit, so neither estimates nor errors mean anything there. A rare level "
                "with one outcome only is the usual cause; merge it, or drop the term."
            ]
        return [] if self.converged else ["The fit did not converge. Simplify the model."]


def check_size(parameters: int, model: object) -> None:
    """Refuse a model that is too large for Newton's method."""
    if parameters > MAX_PARAMETERS:
        raise FcsValueError(
            f"{model!r} would have {parameters:,} coefficients, and the limit is "
            f"{MAX_PARAMETERS:,}. Merge levels, and check that no identifier is in the formula."
        )


def climb(rows: DenseRows, family: Family, start: np.ndarray, spans: np.ndarray) -> Summit:
    """Maximise a concave likelihood; a unit of a parameter moves a score by at most its span.

    Under separation the likelihood stops rising while Newton's step stays long.
    """
    parameters, converged = start, True
    if len(start):
        flat = Cauchy(np.full(len(start), np.inf))
        found = Ascent(rows, family, flat, start[None], tolerance=_SQUARED_ERROR).climb()
        parameters, converged = found.parameters[0], bool(found.converged[0])
    loglik, gradient, information = rows.sums(family, parameters, curved=True)
    if not (np.isfinite(loglik) and np.isfinite(information).all()):
        raise FcsValueError("The likelihood overflows. Check that the offset is on the log scale.")
    curvatures, axes = np.linalg.eigh(information)
    floor = _NO_INFORMATION * rows.n_rows
    root = axes / np.sqrt(np.maximum(curvatures, floor))
    step = root @ (gradient @ root)
    diverges = bool((curvatures < floor).any() or (np.abs(step) * spans > 0.01).any())
    converged = converged and not diverges
    return Summit(parameters + converged * step, root, float(loglik), converged, diverges)
