"""Newton's method, for a batch of penalised likelihoods or for one plain likelihood to the end."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from fcs.backends.chains import Sums, summed
from fcs.errors import FcsValueError, listed
from fcs.models.matrix_kernels import factorise, solve_lower, solve_upper, tolerates_rounding

_MOST_STEPS = 200
# Below this many multiplications, a Hessian costs less than the steps it saves.
_CHEAP_HESSIAN = 1_000_000
_SLOW = 0.04  # A step that leaves this share of the squared error calls for a new Hessian.
_MOST_ROUNDING = 0.01  # As a share of the draws' variance.

# For `maximise_likelihood`.
MAX_PARAMETERS = 2_000
_BLOCK_ROWS = 8_192
_SQUARED_ERROR = 1e-11
_NO_INFORMATION = 1e-14  # For each row, in the whitened design's units.
_ONLY_CHAIN = np.zeros(1, int)


class Family(Protocol):
    """A likelihood, as array expressions over a block of rows.

    One that is not concave also has ``positive_definite(information)``, which gets the sum over
    all blocks, (chains, size, size), and returns matrices along which Newton's steps climb.
    """

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        """Return the log-likelihood, its gradient and, if `curved`, the information, by chain."""


class Summable(Protocol):
    """Rows over which sums can be taken, block by block."""

    n_rows: int

    def total(self, function: Callable[[Any], Sums], active: np.ndarray) -> Sums: ...


class Prior(Protocol):
    def terms(self, parameters: np.ndarray, active: np.ndarray) -> Sums:
        """Return the log density, its gradient and a positive curvature matrix, by chain."""


@dataclass(frozen=True)
class Cauchy:
    """Independent Cauchy priors (Gelman, Jakulin, Pittau and Su 2008); infinite scales are flat."""

    scales: np.ndarray

    def precisions(self, parameters: np.ndarray) -> np.ndarray:
        """Those of the normal prior that has the same slope at `parameters`."""
        return 2 / (self.scales**2 + parameters**2)

    def terms(self, parameters: np.ndarray, active: np.ndarray) -> Sums:
        precisions = self.precisions(parameters)
        value = -np.log1p((parameters / self.scales) ** 2).sum(axis=1)
        return value, -precisions * parameters, diagonal_matrices(precisions)


def diagonal_matrices(vectors: np.ndarray) -> np.ndarray:
    (n, size), matrices = vectors.shape, np.zeros((*vectors.shape, vectors.shape[1]))
    matrices.reshape(n, size * size)[:, :: size + 1] = vectors
    return matrices


class NewtonSolver:
    """Maximises each chain's log-likelihood plus log prior, from `start`, (chains, parameters).

    A chain stops when its error, in squared standard errors, is under `tolerance`. Its
    `information` is reused for as long as the steps shrink quickly. A step that lowers the value is
    halved, and an impossible `start` retreats towards `fallback`. The chains that
    `single_precision` marks sum their information so, and are unmarked if that rounds too much.
    """

    def __init__(
        self,
        rows: Summable,
        family: Family,
        prior: Prior,
        start: np.ndarray,
        *,
        tolerance: float = 1e-2,
        information: np.ndarray | None = None,
        fallback: np.ndarray | None = None,
        single_precision: np.ndarray | None = None,
    ) -> None:
        self.rows, self.family, self.prior, self._tolerance = rows, family, prior, tolerance
        n_chains, size = start.shape
        self._is_cheap = rows.n_rows * size**2 < _CHEAP_HESSIAN
        self._stale = np.full(n_chains, information is None or self._is_cheap)
        shape = n_chains, size, size
        self.information = np.empty(shape) if information is None else information.copy()
        self._trial, self._accepted = start.copy(), (start if fallback is None else fallback).copy()
        self._best, self._last_error = np.full(n_chains, -np.inf), np.full(n_chains, np.inf)
        self.converged = np.zeros(n_chains, dtype=bool)
        self.single_precision = (
            np.zeros(n_chains, dtype=bool) if single_precision is None else single_precision.copy()
        )

    @property
    def parameters(self) -> np.ndarray:
        return np.where(self.converged[:, None], self._trial, self._accepted)

    def solve(self) -> Self:
        """Step until every chain has stopped."""
        active = np.arange(len(self._trial))
        # A step from where there is no curvature overflows; it is then refused for its value.
        with np.errstate(all="ignore"):
            for _ in range(_MOST_STEPS):
                self._step(active)
                active = active[~self.converged[active]]
                if not len(active):
                    break
        return self

    def _step(self, active: np.ndarray) -> None:
        at, n_rows = self._trial[active], self.rows.n_rows
        value, gradient, factors, pivots = self._evaluate(active)
        gained = np.isfinite(value) & (value >= self._best[active] - 1e-10 * np.abs(value))
        half = solve_lower(factors, pivots, gradient)
        error = (half * half).sum(axis=1)
        slow = error > _SLOW * self._last_error[active]
        is_done = np.where(slow, error < self._tolerance, self._is_one_step_away(error, half))
        self.converged[active] = gained & is_done
        # From further off, the next error is large: it is near this one's square over n.
        is_near = error < min(math.sqrt(n_rows / 2), 0.02 * n_rows)
        onward, retreat = at + solve_upper(factors, half), (at + self._accepted[active]) / 2
        self._trial[active] = np.where(gained[:, None], onward, retreat)
        self._stale[active] = self._is_cheap | ~gained | slow | ~is_near
        moved = active[gained]
        self._accepted[moved], self._best[moved] = at[gained], value[gained]
        self._last_error[moved] = error[gained]

    def _is_one_step_away(self, error: np.ndarray, half: np.ndarray) -> np.ndarray:
        """A last step removes most of an error, unless one badly curved direction holds it."""
        is_spread = (half * half).max(axis=1) < 5 * self._tolerance
        return error < np.where(is_spread, 50, 10) * self._tolerance

    def _evaluate(self, active: np.ndarray) -> Sums:
        """Return the value, the gradient and the factorised curvature at the trial points."""
        at, fresh = self._trial[active], self._stale[active]
        single = fresh & self.single_precision[active]
        value, gradient, curvature = self.prior.terms(at, active)
        for curved, is_single in set(zip(fresh.tolist(), single.tolist(), strict=True)):
            part = ((fresh == curved) & (single == is_single)).nonzero()[0]
            sums = self._sums(active[part], curved, is_single)
            value[part] += sums[0]
            gradient[part] += sums[1]
            if curved:
                self.information[active[part]] = sums[2]
        is_all = len(active) == len(self.information)
        hessians = (self.information if is_all else self.information[active]) + curvature
        factors, pivots = factorise(hessians)
        if single.any():
            unsafe = active[single & ~tolerates_rounding(hessians, factors, pivots, _MOST_ROUNDING)]
            if len(unsafe):
                self.single_precision[unsafe] = False
                return self._evaluate(active)
        return value, gradient, factors, pivots

    def _sums(self, chains: np.ndarray, curved: bool, is_single: bool) -> Sums:
        at, family = self._trial[chains], self.family  # Partitions are sent no more than these.

        def of_block(block: Any) -> Sums:
            block = block.made_rough(True) if is_single else block
            with np.errstate(all="ignore"):  # Again, since a block may run in another thread.
                return family.sums(block, at, curved)

        sums = self.rows.total(of_block, chains)
        if curved and hasattr(family, "positive_definite"):
            return *sums[:2], family.positive_definite(sums[2])
        return sums


@dataclass(frozen=True)
class DenseBlock:
    """What `fcs.backends.chains.Block` is to the sampler, for a design that is a plain array.

    `x` is (rows, columns) for one chain, or (chains, rows, columns).
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    offset: np.ndarray | float = 0.0

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients @ self.x.swapaxes(-1, -2) + self.offset

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.x

    def crossproducts(self, weights: np.ndarray) -> np.ndarray:
        """XᵀWX. With a design for each chain, the weights must not be negative."""
        if self.x.ndim == 2:
            return np.array([[(self.x.T * one) @ self.x for one in weights[0]]])
        # The product of a matrix with its own transpose takes half the time.
        scaled = self.x.swapaxes(1, 2)[:, None] * np.sqrt(weights)[:, :, None]
        return scaled @ scaled.swapaxes(2, 3)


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
            DenseBlock(
                x[span],
                y[span],
                None if weights is None else weights[None, span],
                0.0 if offset is None else offset[span],
            )
            for span in (slice(first, first + size) for first in range(0, len(x), size))
        ]

    def total(self, function: Callable[[Any], Sums], active: np.ndarray = _ONLY_CHAIN) -> Sums:
        """Sum the arrays that `function` returns over the blocks."""
        return summed(map(function, self.blocks))

    def sums(self, family: Family, parameters: np.ndarray, curved: bool) -> list[Any]:
        """Return the log-likelihood, its gradient and, if `curved`, the information."""
        with np.errstate(all="ignore"):
            return [s[0] for s in self.total(lambda b: family.sums(b, parameters[None], curved))]


@dataclass(frozen=True)
class Optimum:
    """Where the search ended; `root` times its transpose is the inverse of the information."""

    parameters: np.ndarray
    root: np.ndarray
    loglik: float
    converged: bool
    diverges: bool

    def transformed(self, matrix: np.ndarray, shift: np.ndarray | float = 0.0) -> Self:
        """Restate it for matrix·parameters + shift."""
        return replace(self, parameters=matrix @ self.parameters + shift, root=matrix @ self.root)

    def notes(self, names: pd.Index, spans: np.ndarray) -> list[str]:
        """Say what went wrong. A unit of a parameter moves a score by at most its span."""
        if self.diverges:
            reach = np.linalg.norm(self.root, axis=1) * spans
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


def maximise_likelihood(
    rows: DenseRows, family: Family, start: np.ndarray, spans: np.ndarray
) -> Optimum:
    """Maximise a concave likelihood; a unit of a parameter moves a score by at most its span.

    Under separation the likelihood stops rising while Newton's step stays long.
    """
    parameters, converged = start, True
    if len(start):
        flat = Cauchy(np.full(len(start), np.inf))
        found = NewtonSolver(rows, family, flat, start[None], tolerance=_SQUARED_ERROR).solve()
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
    return Optimum(parameters + converged * step, root, float(loglik), converged, diverges)
