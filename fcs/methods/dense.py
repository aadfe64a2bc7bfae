"""The kit's regressions on one chain's own arrays, with coefficients in those arrays' units."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from fcs.kit import (
    LOGIT_PRIOR_SCALE,
    Multinomial,
    Recipients,
    Training,
    draw_regression,
    likelihood_parameters,
    visit_arrays,
)

Log = Callable[[str, bool], None]

MOST_DEFAULT_PARAMETERS = 500
"""The largest model of categories that is fitted without being asked for by name."""

# Rows that a resample leaves out keep this weight in a fit, so that rare levels keep theirs.
_TRACE = 0.01


def log_of(visited: Training | Recipients, chain: int) -> Log:
    """Pass the events of an inner fit on to a chain's own log."""
    return lambda message, warn: visited.log(chain, message, warn=warn and not visited.is_scarce)


def resample(training: Training, size: int | None = None) -> tuple[np.ndarray, Training]:
    """Draw each chain's bootstrap sample; return the rows' counts, and the rows weighted by them.

    Sampling weights set the rows' probabilities, and so have no further part to play.
    """
    n, weights = training.n_rows, training.sampling_weights
    probabilities = None if weights is None else weights / weights.sum()
    rows = (rng.choice(n, size or n, p=probabilities) for rng in training.rngs)
    counts = np.array([np.bincount(own, minlength=n) for own in rows])
    resampled = training.bootstrapped()
    resampled.weights = (counts * (n / (size or n)) + _TRACE) / (1 + _TRACE)
    resampled.sampling_weights = None
    return counts, resampled


def unstandardised(coefficients: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Turn an intercept and slopes for (x − centres)/scales into those for x."""
    slopes = coefficients[1:] / scales
    return np.append(coefficients[0] - slopes @ centres, slopes)


def _in_given_units(coefficients: np.ndarray, training: Training) -> np.ndarray:
    centres, one_above = training.in_user_units(np.array([[0.0], [1.0]]))
    return unstandardised(coefficients, centres, one_above - centres)


def draw_linear(
    y: np.ndarray, x: np.ndarray, rng: np.random.Generator, **options: Any
) -> tuple[np.ndarray, float]:
    """Draw the intercept and slopes, and σ, as 'norm' does. `options` go to `visit_arrays`."""
    training, _ = visit_arrays(y, x, x[:0], rng, **options)
    drawn, sigma = draw_regression(training)
    coefficients = training.scale * _in_given_units(drawn[0], training)
    coefficients[0] += training.centre
    return coefficients, training.scale * sigma[0]


def draw_logistic(
    events: np.ndarray, x: np.ndarray, rng: np.random.Generator, **options: Any
) -> np.ndarray:
    """Draw the intercept and slopes as 'logreg' does; if all `events` agree, they are certain."""
    counts = np.bincount(events, minlength=2)
    if not counts.all():
        return certainty(bool(counts[1]), x.shape[1] + 1)
    training, _ = visit_arrays(events, x, x[:0], rng, n_levels=2, **options)
    family = Multinomial(np.arange(2), 2, training.n_coefficients)
    scales = np.where(family.is_slope, LOGIT_PRIOR_SCALE, np.inf)
    drawn = likelihood_parameters(training, family, family.start(counts), scales)
    return _in_given_units(drawn[0], training)


def unseen_effects(
    training: Training, spread: float, n_sets: int = 1, fitted: np.ndarray | None = None
) -> np.ndarray:
    """Draw a normal effect for each predictor level that no training row has, the first included.

    Returns (chains, sets, columns) coefficients, under which every training row scores zero.
    Added to (chains, columns) `fitted` ones, they centre such a level on the average of the others.
    """
    effects = np.zeros((training.n_chains, n_sets, training.n_coefficients))
    if not any(training.predictor_levels):
        return effects
    counts = training.project(np.ones((training.n_chains, 1, training.n_rows)))[:, 0]
    stop = 1
    for n_levels in training.predictor_levels:
        start, stop = stop, stop + max(n_levels - 1, 1)
        if n_levels < 2:
            continue
        later = counts[:, start:stop]
        sizes = np.column_stack([counts[:, 0] - later.sum(axis=1), later])
        is_unseen = sizes == 0
        for chain in np.flatnonzero(is_unseen.any(axis=1)):
            drawn = training.rngs[chain].normal(0, spread, (n_sets, n_levels))
            if fitted is not None:
                by_level = np.append(0, fitted[chain, start:stop])
                drawn += np.average(by_level, weights=sizes[chain]) - by_level
            drawn *= is_unseen[chain]
            effects[chain, :, 0] += drawn[:, 0]
            effects[chain, :, start:stop] = drawn[:, 1:] - drawn[:, :1]
    return effects


def certainty(event: bool, n_coefficients: int) -> np.ndarray:
    """Finite logistic coefficients under which the event always happens, or never."""
    return np.append(1e3 if event else -1e3, np.zeros(n_coefficients - 1))


def draw_events(recipients: Recipients, log_odds: np.ndarray) -> np.ndarray:
    """Draw true or false for each of (chains, rows) log odds."""
    return recipients.uniform_noise() < expit(log_odds)


def with_targets(training: Training, targets: np.ndarray) -> np.ndarray:
    """Like `joint_crossproducts`, for (chains, sets, rows) `targets` in place of the column."""
    q = training.n_coefficients
    weighted = targets if training.weights is None else targets * training.weights[:, None]
    mixed = training.project(weighted)
    design = training.joint_crossproducts()[:, :q, :q]
    squares = np.array([own @ other.T for own, other in zip(weighted, targets, strict=True)])
    return np.block([[design, mixed.transpose(0, 2, 1)], [mixed, squares]])
