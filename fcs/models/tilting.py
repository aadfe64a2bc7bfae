"""Draws from a likelihood's posterior, by maximising it under a random tilt.

Where the likelihood is quadratic this is the usual draw from N(mode, H⁻¹). Where it is not, as
under separation or with a rare level, that draw lands on parameters that the data rule out, whereas
this one stays inside the likelihood's walls. A tether to the mode, which the tilt makes up for,
keeps the maximum finite where the likelihood is flat.
"""

from dataclasses import dataclass

import numpy as np

from fcs.backends.rows import Sums
from fcs.models.matrix_kernels import factorise, solve_upper
from fcs.models.newton import Ascent, Cauchy, diagonal_matrices

_TETHER = 0.25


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
    """Draw each chain's parameters around the maximum that `mode` has climbed to."""
    centre = mode.parameters
    precisions = prior.precisions(centre)
    own = diagonal_matrices(precisions)
    hessians = mode.information + own
    factors, pivots = factorise(hessians)
    noise = np.array([rng.standard_normal(centre.shape[1]) for rng in rngs]) * (pivots > 0)
    tilt = (1 + _TETHER) * (factors @ noise[:, :, None])[:, :, 0]
    tilted = _Quadratic(centre, tilt - precisions * centre, own + _TETHER * hessians)
    start = centre + solve_upper(factors, noise)
    ascent = Ascent(
        mode.rows,
        mode.family,
        tilted,
        start,
        information=mode.information,
        fallback=centre,
        rough=mode.rough,
    )
    return ascent.climb().parameters
