"""Rank-normalised split R-hat and bulk effective sample size.

Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), Bayesian Analysis 16, 667-718.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from fcs.errors import FcsValueError

Floats = NDArray[np.float64]

FEWEST_DRAWS = 4
"""Each half of a split chain needs two draws to have a variance."""

_BATCH_DRAWS = 2**13


def rhat(draws: ArrayLike) -> Floats:
    """Return the larger of the bulk and the folded R-hat of each quantity.

    `draws` has shape (chains, draws, ...) and the result has shape (...). It is NaN for a
    quantity that is constant or ever not finite, and with fewer than four draws; it is infinite
    where the half chains stand still at different values.
    """
    return _for_each_trace(_rhat, draws)


def effective_size(draws: ArrayLike) -> Floats:
    """Return the bulk effective sample size of each quantity, over all chains together.

    Shapes and NaN are as for `rhat`.
    """
    return _for_each_trace(_effective_sizes, draws)


def _for_each_trace(statistic: Callable[[Floats], ArrayLike], draws: ArrayLike) -> Floats:
    """Apply a statistic to batches of usable traces, of shape (quantities, chains, draws)."""
    values = np.asarray(draws, dtype=np.float64)
    if values.ndim < 2:
        raise FcsValueError(f"draws must have shape (chains, draws, ...), not {values.shape}.")
    (m, length), result = values.shape[:2], np.full(math.prod(values.shape[2:]), np.nan)
    if m and length >= FEWEST_DRAWS:
        traces = values.reshape(m, length, len(result)).transpose(2, 0, 1)
        size = max(_BATCH_DRAWS // (m * length), 1)
        for start in range(0, len(result), size):
            batch = traces[start : start + size]
            is_usable = np.isfinite(batch).all(axis=(1, 2)) & _varies(_split(batch))
            if is_usable.any():
                result[start : start + size][is_usable] = statistic(batch[is_usable])
    return result.reshape(values.shape[2:])[()]


def _split(traces: Floats) -> Floats:
    half = traces.shape[2] // 2
    return np.concatenate([traces[..., :half], traces[..., -half:]], axis=1)


def _varies(traces: Floats) -> NDArray[np.bool_]:
    return np.asarray((traces != traces[:, :1, :1]).any(axis=(1, 2)))


def _normal_scores(traces: Floats) -> Floats:
    """Rank the draws of each quantity, giving ties their mean rank."""
    flat = traces.reshape(len(traces), -1)
    size, order = flat.shape[1], flat.argsort(axis=1)
    order = (order + np.arange(0, flat.size, size)[:, None]).ravel()
    ordered = flat.ravel()[order]
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    is_first[::size] = True
    firsts = np.flatnonzero(is_first)
    ties = np.diff(firsts, append=flat.size)
    ranks, scores = firsts % size + (ties + 1) / 2, np.empty(flat.size)
    scores[order] = np.repeat(ndtri((ranks - 3 / 8) / (size + 1 / 4)), ties)
    return scores.reshape(traces.shape)


def _variances(halves: Floats) -> tuple[Floats, Floats]:
    """Return the variance within chains, and the estimate of the target's variance."""
    length = halves.shape[-1]
    # Measured from the first draw, so that a chain that stands still gives exactly zero.
    within = (halves - halves[..., :1]).var(axis=-1, ddof=1).mean(axis=-1)
    return within, within * (length - 1) / length + halves.mean(axis=-1).var(axis=-1, ddof=1)


def _rhat(traces: Floats) -> Floats:
    folded = np.abs(traces - np.median(traces, axis=(1, 2), keepdims=True))
    halves = _split(np.concatenate([traces, folded]))
    within, total = _variances(_normal_scores(halves))
    ratios = np.divide(total, within, out=np.full(len(halves), np.inf), where=within > 0)
    return np.sqrt(np.where(_varies(halves), ratios, 0).reshape(2, -1).max(axis=0))


def _effective_sizes(traces: Floats) -> list[float]:
    return [_effective_size(halves) for halves in _normal_scores(_split(traces))]


def _effective_size(halves: Floats) -> float:
    length = halves.shape[1]
    within, total = _variances(halves)
    spectrum = np.fft.rfft(halves - halves.mean(axis=1, keepdims=True), 2 * length)
    covariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=0))[:length] / length
    correlation = 1 - (within - covariance) / total
    correlation[0] = 1
    # The floor keeps antithetic chains from claiming a size without bound.
    return float(halves.size / max(_autocorrelation_time(correlation), 1 / np.log10(halves.size)))


def _autocorrelation_time(correlation: Floats) -> float:
    """Sum correlations by Geyer's initial monotone sequence, leaving out the noisy last lags."""
    count = max(len(correlation) // 2 - 1, 1)
    even = correlation[: 2 * count : 2]
    pairs = even + correlation[1 : 2 * count : 2]
    if count == 1:
        return float(2 * pairs[0] - 1)
    ended = np.flatnonzero(pairs <= 0)
    last = ended[0] if len(ended) else count - 1
    return float(2 * np.minimum.accumulate(pairs[:last]).sum() - 1 + max(even[last], 0))
