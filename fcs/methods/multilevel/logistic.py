"""Imputation from a logistic mixed model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from fcs.kit import Model, Multinomial, Recipients, Training, likelihood_parameters
from fcs.methods.multilevel.grouping import Grouping
from fcs.methods.multilevel.mixed import BURN_IN, Mixed, n_sweeps, resumes, whitened

_INTERCEPT_SCALE, _SLOPE_SCALE = 10.0, 2.5
_LEAST_ROUNDS, _MOST_ROUNDS = 8, 64


@dataclass(frozen=True)
class MixedLogreg(Mixed):
    """The logistic mixed model, drawn from its posterior.

    Given Pólya–Gamma weights (Polson, Scott and Windle 2013) it is a weighted linear mixed model.
    Cauchy priors keep the coefficients finite under separation. Unlike in mice, a cluster's
    imputations use that cluster's own effects.
    """

    kinds = ("binary",)

    def fit(self, training: Training) -> Model:
        counts = training.level_counts()
        if not counts.all():
            return {"level": int(counts.argmax())}
        if training.n_rows < training.n_coefficients:
            training.log_scarcity(None, "its priors decide its coefficients")
        scales = np.full(training.n_coefficients, _SLOPE_SCALE)
        scales[0] = _INTERCEPT_SCALE
        if not all("coefficients" in memory for memory in training.memory):
            _start(training, scales)
        grouping, chains = Grouping(training), []
        signs = training.standard_y[grouping.order] - 0.5
        for chain, (memory, rng) in enumerate(zip(training.memory, training.rngs, strict=True)):
            w = np.ones((training.n_coefficients + 1, training.n_rows))
            w[1:-1] = training.dense(chain).T.take(grouping.order, axis=1)
            z, transform = whitened(self.slopes(training, w[1:-1]))
            # The prior of a constant number's slope would be per SD of rows that never trained it.
            is_constant = np.append(False, (np.ptp(w[1:-1], axis=1) == 0) & ~training.is_dummy)
            w[:-1][is_constant] = 0.0
            rounds = memory["rounds"]
            if not resumes(memory, grouping, len(z)):
                memory["effects"] = np.zeros((len(z), len(grouping.ids)))
                rounds *= BURN_IN
            for _ in range(rounds):
                _round(memory, grouping, w, z, signs, scales, rng)
            memory["coefficients"][is_constant] = 0.0
            chains.append({name: transform @ memory[name] for name in ("effects", "root")})
        coefficients = np.array([memory["coefficients"] for memory in training.memory])
        return {"clusters": grouping.ids, "coefficients": coefficients, "chains": chains}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        if "level" in model:
            return np.full((recipients.n_chains, recipients.n_rows), model["level"])
        scores = self.scores(model, recipients, Grouping(recipients))
        return (recipients.uniform_noise() < expit(scores)).astype(float)


def _start(training: Training, scales: np.ndarray) -> None:
    """Begin at the single-level fit, and settle how many rounds a visit needs.

    The sampler slows by as much as the weights overstate the information, as for a rare event.
    """
    family = Multinomial(np.arange(2), 2, training.n_coefficients)
    start = family.start(training.level_counts())
    modes = likelihood_parameters(training, family, start, scales, "none")
    halves = np.maximum(np.abs(training.scores(modes)) / 2, 1e-6)
    for memory, mode, half in zip(training.memory, modes, halves, strict=True):
        tanh = np.tanh(half)
        slowness = (tanh / half).sum() / max((1 - tanh**2).sum(), 1e-6)
        memory.setdefault("coefficients", mode)
        memory.setdefault("rounds", min(round(_LEAST_ROUNDS * float(slowness)), _MOST_ROUNDS))


def _round(
    memory: dict[str, Any],
    grouping: Grouping,
    w: np.ndarray,
    z: np.ndarray,
    signs: np.ndarray,
    scales: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Draw the weights, write the working response into `w`, and sweep the linear model."""
    from fcs.methods.multilevel.polya_gamma_kernels import polya_gamma
    from fcs.methods.multilevel.sampler_kernels import cluster_products, sweep

    beta = memory["coefficients"]
    scores = beta @ w[:-1] + (z * memory["effects"].repeat(grouping.sizes, axis=1)).sum(axis=0)
    weights = polya_gamma(scores, rng)
    w[-1] = signs / weights
    # A Cauchy prior is a normal one whose precision is drawn too.
    precisions = 2 * rng.standard_exponential(len(beta)) / (scales**2 + beta**2)
    prior = np.diag(np.append(precisions, 0.0))
    ww, weighted = ((w * weights) @ w.T).reshape(len(w), len(w), 1), z * weights
    zz, zw = (cluster_products(weighted, other, grouping.starts) for other in (z, w))
    for _ in range(n_sweeps(grouping) // _LEAST_ROUNDS + 1):
        contrast, memory["effects"], memory["root"], _ = sweep(
            ww, zz, zw, prior, memory["root"], np.ones(1), rng
        )
    memory["coefficients"] = -contrast[:-1]
