"""Tests on values that come group after group, with the groups' sizes in `counts`."""

import numpy as np


def _legendre(uniforms: np.ndarray) -> np.ndarray:
    """The orthonormal polynomials of degree 1 to 4 on [0, 1], along a new last axis."""
    return np.polynomial.legendre.legvander(2 * uniforms - 1, 4)[..., 1:] * np.sqrt([3, 5, 7, 9])


def simulate_neyman(
    sizes: set[int], replications: int, rng: np.random.Generator
) -> dict[int, np.ndarray]:
    """Draw the null distribution of Neyman's statistic, sorted, for samples of each size."""
    sums, simulated = np.zeros((replications, 4)), {}
    for size in range(1, max(sizes, default=0) + 1):
        sums += _legendre(rng.random(replications))
        if size in sizes:
            simulated[size] = np.sort(np.square(sums).sum(axis=1) / size)
    return simulated


def neyman_log_p(
    uniforms: np.ndarray, counts: np.ndarray, simulated: dict[int, np.ndarray]
) -> np.ndarray:
    """Log p-values of Neyman's fourth-order smooth test of uniformity, one for each group.

    Groups of a size in `simulated` are referred to it, and the others to χ²(4).
    """
    sums = np.add.reduceat(_legendre(uniforms), np.cumsum(counts) - counts)
    statistics = np.square(sums).sum(axis=1) / counts
    log_p = np.log1p(statistics / 2) - statistics / 2
    for size, null in simulated.items():
        beyond = len(null) - np.searchsorted(null, statistics[counts == size])
        log_p[counts == size] = np.log((beyond + 1) / (len(null) + 1))
    return log_p


def _anderson_darling_variance(counts: np.ndarray) -> float:
    """Scholz and Stephens' equation 4, in their letters."""
    n, k, big_h = float(counts.sum()), len(counts), (1 / counts).sum()
    i = np.arange(1, n)
    harmonic = np.cumsum(1 / i)
    h = harmonic[-1]
    g = ((h - harmonic) / (n - i)).sum()
    cubic = [
        (4 * g - 6) * (k - 1) + (10 - 6 * g) * big_h,
        (2 * g - 4) * k**2 + 8 * h * k + (2 * g - 14 * h - 4) * big_h - 8 * h + 4 * g - 6,
        (6 * h + 2 * g - 2) * k**2 + (4 * h - 4 * g + 6) * k + (2 * h - 6) * big_h + 4 * h,
        (2 * h + 6) * k**2 - 4 * h * k,
    ]
    return float(np.polyval(cubic, n) / ((n - 1) * (n - 2) * (n - 3)))


def anderson_darling_tail(x: float, df: int) -> float:
    """P(Σⱼ χ²ⱼ(df) / (j(j+1)) > x), by inverting its characteristic function; at least 1e-12."""
    reach = df + 40 + 20 * np.sqrt(df)  # No probability that a float can hold lies beyond.
    step = np.pi / reach
    t = np.arange(step / 2, 500 / np.sqrt(df), step)
    product = -np.cos(np.pi / 2 * np.sqrt(1 + 8j * t)) / (2j * np.pi * t)
    phase = -df / 2 * np.unwrap(np.angle(product)) - t * np.clip(x, 0, reach)
    terms = np.abs(product) ** (-df / 2) * np.sin(phase) / t
    return float(np.clip(0.5 + step / np.pi * terms.sum(), 1e-12, 1))


def anderson_darling(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The k-sample Anderson–Darling statistic and its p-value (Scholz and Stephens 1987)."""
    n, df = len(values), len(counts) - 1
    order = np.argsort(values)
    groups = np.repeat(np.arange(len(counts)), counts)[order]
    # Σᵢ Mᵢ²/nᵢ, with Mᵢ the values of group i so far, rises by (2Mᵢ − 1)/nᵢ at each value.
    rank = np.empty(n)
    rank[np.argsort(groups, kind="stable")] = np.arange(1, n + 1)
    rank -= (np.cumsum(counts) - counts)[groups]
    squares = np.cumsum((2 * rank - 1) / counts[groups])
    below = np.flatnonzero(np.diff(values[order])) + 1
    ties = np.diff(below, prepend=0)
    terms = (squares[below - 1] * n / below - below) / (n - below)
    statistic = float(ties @ terms)
    stretch = np.sqrt(2 * df * (np.pi**2 / 3 - 3) / _anderson_darling_variance(counts))
    return statistic, anderson_darling_tail(df + (statistic - df) * stretch, df)
