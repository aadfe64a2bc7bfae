"""Fitting a likelihood to a visit's training rows, and drawing its parameters."""

from typing import Literal

import numpy as np

from fcs.backends.visit import Training
from fcs.models.families import Multinomial, Ordinal
from fcs.models.linear import warn_of_shrinkage
from fcs.models.matrix_kernels import factorise, solve_upper
from fcs.models.newton import Ascent, Cauchy, Family
from fcs.models.rounding import rough_chains, stay_exact
from fcs.models.tilting import draw_posterior

Uncertainty = Literal["posterior", "bootstrap", "none"]

LOGIT_PRIOR_SCALE = 2.5
"""The scale of the Cauchy prior on log odds per standard deviation of a predictor."""


def likelihood_parameters(
    training: Training,
    family: Family,
    start: np.ndarray,
    scales: np.ndarray,
    uncertainty: Uncertainty = "posterior",
) -> np.ndarray:
    """Draw the parameters of `family`, (chains, size), under Cauchy priors of the given `scales`.

    The first fit begins at `start`, and later ones at the chain's last fit. Under sampling weights
    a posterior draw is a weighted bootstrap fit.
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
    prior, rough = Cauchy(scales), rough_chains(training) & (uncertainty == "posterior")
    mode = Ascent(training, family, prior, warm, fallback=start, rough=rough).climb()
    stay_exact(training, rough & ~mode.rough)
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


def _undetermined(mode: Ascent, scales: np.ndarray, rngs: list[np.random.Generator]) -> np.ndarray:
    """Draw from the prior whatever no row informs, and so no bootstrap moves."""
    factors, pivots = factorise(mode.information)
    noise = np.array([rng.standard_normal(len(scales)) for rng in rngs])
    spread = np.minimum(scales, LOGIT_PRIOR_SCALE) / np.sqrt(2)
    return solve_upper(factors, noise * spread * (pivots == 0))
