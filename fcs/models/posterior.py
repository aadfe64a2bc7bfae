"""Fitting a likelihood to a visit's training rows, and drawing its parameters."""

from typing import Literal

import numpy as np

from fcs.models.linear import warn_of_shrinkage
from fcs.models.newton import Cauchy, Family, draw_posterior, maximise
from fcs.tables.visit import Training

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
        warn_of_shrinkage(training, 0)
    training.expect_many_passes()
    prior = Cauchy(scales)
    mode = maximise(training, family, prior, warm, fallback=start)
    for chain, memory in enumerate(training.memory):
        memory["mode"] = mode.parameters[chain]
        if not mode.converged[chain]:
            message = "has a model that did not converge. Choose fewer predictors, or 'pmm'"
            training.log(chain, message, warn=True)
    if uncertainty == "posterior":
        return draw_posterior(training, family, prior, mode, training.rngs)
    return mode.parameters
