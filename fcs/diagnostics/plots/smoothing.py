"""Gaussian kernel densities on a grid, in time that is linear in the values."""

import numpy as np

_SAMPLE = 20_000


def _sample(numbers: np.ndarray) -> np.ndarray:
    """Enough of the numbers to place a quantile."""
    flat = numbers.ravel()
    some = flat if len(flat) <= _SAMPLE else np.random.default_rng(0).choice(flat, _SAMPLE)
    return some[~np.isnan(some)]


def bandwidth(observed: np.ndarray, imputed: np.ndarray) -> float:
    """Silverman's rule, for a size between the number observed and the number imputed."""
    values = _sample(np.concatenate([observed, imputed[0]]))
    values = values if len(values) else _sample(imputed)
    first, third = np.quantile(values, [0.25, 0.75])
    sd = np.std(values - values[0])
    spread = min(sd, (third - first) / 1.34) or sd or np.ptp(window(observed, imputed)) / 10
    size = np.sqrt(max(len(observed), 1) * imputed.shape[1])
    # Narrower kernels would turn counts into a comb.
    least = 0.6 if (values % 1 == 0).all() else 0
    return float(max(0.9 * spread * size**-0.2, least))


def window(*sets: np.ndarray) -> tuple[float, float]:
    """The range of all numbers, less any so remote that the rest would shrink to a spike."""
    filled = [(numbers, some) for numbers in sets if len(some := _sample(numbers))]
    tails = np.array([np.quantile(some, [0.025, 0.975], method="nearest") for _, some in filled])
    low, high = tails.min(), tails.max()
    lowest = min(np.fmin.reduce(numbers, axis=None) for numbers, _ in filled)
    highest = max(np.fmax.reduce(numbers, axis=None) for numbers, _ in filled)
    margin = 1.5 * (high - low) or np.inf
    return max(lowest, low - margin), min(highest, high + margin)


def density(numbers: np.ndarray, grid: np.ndarray, width: float) -> np.ndarray:
    """Evaluate on an even `grid`, by rounding to it and convolving; the rest keep their mass."""
    step = (grid[-1] - grid[0]) / (len(grid) - 1)
    places = np.rint((numbers - grid[0]) / step)
    inside = places[(places >= 0) & (places < len(grid))].astype(np.intp)
    half = min(int(np.ceil(4 * width / step)), len(grid))
    kernel = np.exp(-0.5 * (np.arange(-half, half + 1) * step / width) ** 2)
    smooth = np.convolve(np.bincount(inside, minlength=len(grid)), kernel / kernel.sum())
    return smooth[half:-half] / (step * max(np.count_nonzero(~np.isnan(numbers)), 1))
