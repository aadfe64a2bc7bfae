"""Fitting a likelihood and drawing its parameters, on training rows or on plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fcs.backends.chains import Sums, summed
from fcs.backends.interface import Training
from fcs.backends.table import Field
from fcs.errors import FcsValueError
from fcs.models.families import Multinomial, Ordinal
from fcs.models.linear import keep_double_precision, single_precision_chains, warn_of_shrinkage
from fcs.models.matrix_kernels import factorise, solve_upper
from fcs.models.newton import Cauchy, DenseBlock, Family, NewtonSolver, diagonal_matrices

Uncertainty = Literal["posterior", "bootstrap", "none"]

LOGIT_PRIOR_SCALE = 2.5
"""The scale of the Cauchy prior on log odds per standard deviation of a predictor."""

_DISTANCE_PENALTY = 0.25
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class _QuadraticPrior:
    centre: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def terms(self, parameters: np.ndarray, active: np.ndarray) -> Sums:
        away, slope = parameters - self.centre[active], self.slope[active]
        curvature = self.curvature if len(active) == len(self.centre) else self.curvature[active]
        pull = (curvature @ away[:, :, None])[:, :, 0]
        return ((slope - pull / 2) * away).sum(axis=1), slope - pull, curvature


def draw_posterior(
    mode: NewtonSolver, prior: Cauchy, rngs: list[np.random.Generator]
) -> np.ndarray:
    """Draw each chain's parameters around `mode`, by maximising the posterior under a random tilt.

    Where the likelihood is quadratic this is the usual draw from N(mode, H⁻¹). Where it is not, as
    under separation or with a rare level, that draw lands on parameters that the data rule out, and
    this one does not. A penalty on the distance from the mode, which the tilt makes up for, keeps
    the maximum finite where the likelihood is flat.
    """
    centre = mode.parameters
    precisions = prior.precisions(centre)
    own = diagonal_matrices(precisions)
    hessians = mode.information + own
    factors, pivots = factorise(hessians)
    noise = np.array([rng.standard_normal(centre.shape[1]) for rng in rngs]) * (pivots > 0)
    tilt = (1 + _DISTANCE_PENALTY) * (factors @ noise[:, :, None])[:, :, 0]
    tilted = _QuadraticPrior(centre, tilt - precisions * centre, own + _DISTANCE_PENALTY * hessians)
    start = centre + solve_upper(factors, noise)
    solver = NewtonSolver(
        mode.rows,
        mode.family,
        tilted,
        start,
        information=mode.information,
        fallback=centre,
        single_precision=mode.single_precision,
    )
    return solver.solve().parameters


def likelihood_parameters(
    training: Training,
    family: Family,
    start: np.ndarray,
    scales: np.ndarray,
    uncertainty: Uncertainty = "posterior",
) -> np.ndarray:
    """Draw the parameters of `family`, (chains, size), under Cauchy priors of the given `scales`.

    The priors are centred on zero, and an infinite scale is a flat one. The first fit begins at
    `start`, and later ones at the chain's last fit. Under sampling weights a posterior draw is a
    weighted bootstrap fit.
    """
    if uncertainty == "posterior" and training.weights is not None:
        uncertainty = "bootstrap"
    if uncertainty == "bootstrap":
        training = training.bootstrapped()
    start = np.broadcast_to(start, (training.n_chains, len(scales)))
    warm = start.copy()
    for chain, memory in enumerate(training.memory):
        if len(memory.get("mode", ())) == len(scales):
            warm[chain] = memory["mode"]
    if training.n_rows <= training.n_coefficients > 1:
        warn_of_shrinkage(training, None)
    training.expect_many_passes()
    prior, single = Cauchy(scales), single_precision_chains(training) & (uncertainty == "posterior")
    mode = NewtonSolver(training, family, prior, warm, fallback=start, single_precision=single)
    mode.solve()
    if (curvatures := mode.information.diagonal(0, 1, 2)).max() <= 0 and curvatures.min() < 0:
        raise FcsValueError(
            "The information of its likelihood is negative. Return minus the second derivatives."
        )
    keep_double_precision(training, single & ~mode.single_precision)
    for chain, (memory, found) in enumerate(zip(training.memory, mode.parameters, strict=True)):
        memory["mode"] = found
        if not mode.converged[chain]:
            message = "has a model that did not converge. Choose fewer predictors, or 'pmm'"
            training.log(chain, message, warn=not training.is_scarce)
    if uncertainty == "none":
        return mode.parameters
    drawn = mode.parameters
    if uncertainty == "posterior":
        drawn = draw_posterior(mode, prior, training.rngs)
    elif np.isfinite(scales).any():
        drawn = drawn + _undetermined(mode, scales, training.rngs)
    is_informed = mode.information.diagonal(0, 1, 2) != 0
    if not is_informed.all() and isinstance(family, Multinomial | Ordinal):
        for chain in np.flatnonzero(~is_informed[:, family.is_slope].all(axis=1)).tolist():
            slopes = drawn[chain, family.is_slope].reshape(-1, training.n_coefficients - 1)
            _centre_unseen(training, chain, slopes, is_informed[chain, family.is_slope])
            drawn[chain, family.is_slope] = slopes.ravel()
    return drawn


def _centre_unseen(training: Training, chain: int, slopes: np.ndarray, is_seen: np.ndarray) -> None:
    """Add to each unseen level's (sets, columns) `slopes` those of a random seen level.

    Otherwise it would always resemble the first level, which is first only by its name. A number
    that never varies gets no slope.
    """
    stop = 0
    for n_levels in training.predictor_levels:
        start, stop = stop, stop + max(n_levels - 1, 1)
        own, seen = slopes[:, start:stop], is_seen[start:stop]
        if not n_levels:
            own[:, ~seen] = 0
        elif not seen.all():
            effects = np.pad(own[:, seen], ((0, 0), (1, 0)))
            own[:, ~seen] += training.rngs[chain].choice(effects, np.count_nonzero(~seen), axis=1)


def _undetermined(
    mode: NewtonSolver, scales: np.ndarray, rngs: list[np.random.Generator]
) -> np.ndarray:
    """Draw from the prior whatever no row informs, and so no bootstrap moves."""
    factors, pivots = factorise(mode.information)
    noise = np.array([rng.standard_normal(len(scales)) for rng in rngs])
    spread = np.minimum(scales, LOGIT_PRIOR_SCALE) / np.sqrt(2)
    return solve_upper(factors, noise * spread * (pivots == 0))


class RepeatedLogit:
    """The regression of `events` on `x` and on one more predictor, which changes at each draw.

    `x` is (chains, predictors, rows), and only the rows that `counted` marks enter the fit. The
    prior and the draws are those of 'logreg'.
    """

    def __init__(self, events: np.ndarray, x: np.ndarray, counted: np.ndarray) -> None:
        self._design = np.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=1.0)
        _, size, self.n_rows = self._design.shape
        self._events, self._counted = events.astype(np.intp), counted
        self._counts = np.bincount(self._events[counted], minlength=2)
        for own in self._design:
            self._standardise(own[1:-1])
        self._family = Multinomial(np.arange(2), 2, size)
        self._prior = Cauchy(np.where(self._family.is_slope, LOGIT_PRIOR_SCALE, np.inf))
        self._modes: np.ndarray | None = None

    def _standardise(self, columns: np.ndarray) -> None:
        for own in columns:
            centre, scale = Field((), own, own[:0], own[self._counted]).centre_and_scale
            own[:] = (own - centre) / scale

    def total(self, function: Callable[[DenseBlock], Sums], active: np.ndarray) -> Sums:
        chains = slice(None) if len(active) == len(self._design) else active
        weights = None if self._counts.sum() == self.n_rows else self._counted[None]

        def block(first: int) -> DenseBlock:
            rows = slice(first, first + _BLOCK_ROWS)
            own = None if weights is None else weights[:, rows]
            return DenseBlock(self._design[chains, :, rows].swapaxes(1, 2), self._events[rows], own)

        return summed(map(function, map(block, range(0, self.n_rows, _BLOCK_ROWS))))

    def draw(
        self, last: np.ndarray, rngs: list[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw each row's log odds given the (chains, rows) `last`; say which fits converged."""
        if not self._counts.all():
            certain = np.inf if self._counts[1] else -np.inf
            return np.full(last.shape, certain), np.ones(len(last), bool)
        self._design[:, -1] = last
        self._standardise(self._design[:, -1])
        start = np.tile(self._family.start(self._counts), (len(last), 1))
        warm = start if self._modes is None else self._modes
        mode = NewtonSolver(self, self._family, self._prior, warm, fallback=start).solve()
        self._modes = mode.parameters
        drawn = draw_posterior(mode, self._prior, rngs)
        return (drawn[:, None] @ self._design)[:, 0], mode.converged
