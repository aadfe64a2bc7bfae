"""Draws from a likelihood's posterior, by maximising it under a random tilt.

Where the likelihood is quadratic this is the usual draw from N(mode, H⁻¹). Where it is not, as
under separation or with a rare level, that draw lands on parameters that the data rule out, whereas
this one stays inside the likelihood's walls. A tether to the mode, which the tilt makes up for,
keeps the maximum finite where the likelihood is flat.
"""

from dataclasses import dataclass

import numpy as np

from fcs.models.matrix_kernels import factorise, solve_upper
from fcs.models.newton import Ascent, Cauchy, diagonal_matrices
from fcs.tables.rows import Sums

_TETHER = 0.25
# Errors in squared standard errors: of a draw's start, and of the mode behind it.
_SURPRISING, _MISPLACED = 0.5, 0.1


@dataclass(frozen=True)
class _Quadratic:
    centre: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def terms(self, parameters: np.ndarray, active: np.ndarray) -> Sums:
        away, slope = parameters - self.centre[active], self.slope[active]
        curvature = self.curvature if len(active) == len(self.centre) else self.curvature[active]
        pull = (curvature @ away[:, :, None])[:, :, 0]
        return ((slope - pull / 2) * away).sum(axis=1), slope - pull, curvature


def draw_posterior(mode: Ascent, prior: Cauchy, rngs: list[np.random.Generator]) -> np.ndarray:
    """Take `mode` to its maximum, and draw each chain's parameters around it.

    The draw's first pass over the rows also checks the mode's last step, and so spares it one.
    """
    centres = mode.climb(hasty=True).parameters
    noise = np.array([rng.standard_normal(centres.shape[1]) for rng in rngs])
    tilted = _tilted(mode, prior, noise).climb()
    drawn = tilted.parameters
    if len(doubtful := (mode.is_unchecked & (tilted.first_error > _SURPRISING)).nonzero()[0]):
        misplaced = doubtful[mode.climb(doubtful).first_error[doubtful] > _MISPLACED]
        if len(misplaced):
            drawn[misplaced] = _tilted(mode, prior, noise).climb(misplaced).parameters[misplaced]
    return drawn


def _tilted(mode: Ascent, prior: Cauchy, noise: np.ndarray) -> Ascent:
    centre = mode.parameters
    precisions = prior.precisions(centre)
    own = diagonal_matrices(precisions)
    hessians = mode.information + own
    factors, pivots = factorise(hessians)
    noise = noise * (pivots > 0)
    tilt = (1 + _TETHER) * (factors @ noise[:, :, None])[:, :, 0]
    tilted = _Quadratic(centre, tilt - precisions * centre, own + _TETHER * hessians)
    start = centre + solve_upper(factors, noise)
    return Ascent(
        mode.rows,
        mode.family,
        tilted,
        start,
        information=mode.information,
        fallback=centre,
        rough=mode.rough,
    )
