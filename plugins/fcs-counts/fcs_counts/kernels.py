"""The draws and quantiles, compiled on first use."""

import numpy as np

from fcs.kit import kernel

_LONGEST_SEARCH = 500


@kernel
def draw_counts(
    means: np.ndarray, size: float, zero_chances: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw an extra zero, or else a Poisson count whose rate is gamma unless `size` is infinite."""
    drawn = np.zeros(len(means))
    for i in range(len(means)):
        if zero_chances[i] > 0.0 and rng.random() < zero_chances[i]:
            continue
        rate = means[i]
        if size < np.inf:
            rate *= rng.standard_gamma(size) / size
        drawn[i] = rng.poisson(rate)
    return drawn


@kernel
def small_quantiles(probabilities: np.ndarray, means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Sum the probabilities of 0, 1, 2, ... until they suffice; NaN where that would take long."""
    counts = np.full(len(means), np.nan)
    for i in range(len(means)):
        mean, excess = means[i], means[i] / sizes[i]
        mass = np.exp(-sizes[i] * np.log1p(excess) if excess > 0.0 else -mean)
        total = mass
        for count in range(_LONGEST_SEARCH):
            if total >= probabilities[i]:
                counts[i] = count
                break
            mass *= (mean + count * excess) / ((1.0 + excess) * (count + 1))
            total += mass
    return counts
