"""Exact Pólya–Gamma draws (Polson, Scott and Windle 2013)."""

import math

import numpy as np

from fcs.kit import kernel

# Where the proposal changes from an inverse Gaussian to an exponential.
_CUT = 0.64
# Past this the exponential part has no mass in double precision, and its formula would overflow.
_FAR = 30.0


@kernel
def _tail_share(z: float, rate: float) -> float:
    if z > _FAR:
        return 0.0
    growth, width = math.exp(z), math.sqrt(2.0 * _CUT)
    body = math.erfc((1.0 - _CUT * z) / width) / growth
    body += math.erfc((1.0 + _CUT * z) / width) * growth
    tail = math.pi / (2.0 * rate) * math.exp(-rate * _CUT)
    return tail / (tail + body)


@kernel
def _body(z: float, rng: np.random.Generator) -> float:
    """An inverse Gaussian of mean 1/z and shape 1, below the cut."""
    while z * _CUT < 1.0:
        first = rng.standard_exponential()
        if first * first * _CUT <= 2.0 * rng.standard_exponential():
            x = _CUT / (1.0 + _CUT * first) ** 2
            if rng.standard_exponential() >= z * z * x / 2.0:
                return x
    while True:
        half = rng.standard_normal() ** 2 / (2.0 * z)
        ratio = 1.0 + half + math.sqrt(half * (2.0 + half))
        x = 1.0 / (z * ratio) if rng.random() * (1.0 + ratio) <= ratio else ratio / z
        if x < _CUT:
            return x


@kernel
def _accepts(x: float, uniform: float) -> bool:
    """Compare with the alternating series of the density, relative to its first term."""
    if uniform < 0.994:  # The series never falls below this.
        return True
    decay = math.pi**2 * x / 2.0 if x > _CUT else 2.0 / x
    total = 1.0
    for n in range(1, 6):
        total += (1 - 2 * (n % 2)) * (2 * n + 1) * math.exp(-decay * n * (n + 1))
    return uniform < total


@kernel
def polya_gamma(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw PG(1, score) for each of the finite `scores`."""
    out = np.zeros(len(scores))
    for i in range(len(scores)):
        z = abs(scores[i]) / 2.0
        if not z < math.inf:
            raise ValueError("A linear predictor is not finite.")
        rate = math.pi**2 / 8.0 + z * z / 2.0
        share = _tail_share(z, rate)
        while out[i] == 0.0:
            x = _CUT + rng.standard_exponential() / rate if rng.random() < share else _body(z, rng)
            if _accepts(x, rng.random()):
                out[i] = x / 4.0
    return out
