"""The draws, compiled on first use."""

import numpy as np

from fcs.kit import kernel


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
