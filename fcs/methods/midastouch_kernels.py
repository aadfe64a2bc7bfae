"""Kernels over a block of recipients (first axis) by all donors."""

import numpy as np

from fcs.kit import summing_kernel

# In standard deviations of the target; shorter distances are rounding errors, and tie.
_TIED = 1e-9
_RUN = 128


@summing_kernel
def closeness(differences: np.ndarray, least: float, out: np.ndarray) -> None:
    """Write the nearest donor's distance over each donor's, but no less than `least`."""
    for j in range(len(out)):
        row, own = differences[j], out[j]
        for i in range(len(own)):
            own[i] = max(abs(row[i]), _TIED)
        # Positive floats order as their bits do, and a minimum of integers is vectorised.
        bits = own.view(np.int32)
        lowest = bits[0]
        for i in range(len(bits)):
            lowest = min(lowest, bits[i])
        nearest, floor = np.int32(lowest).view(np.float32), np.float32(least)
        for i in range(len(own)):
            own[i] = max(nearest / own[i], floor)


@summing_kernel
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@summing_kernel
def choose(probabilities: np.ndarray, weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Draw a donor for each recipient, in proportion to `probabilities` × `weights`."""
    out = np.empty(len(probabilities), np.int64)
    for j in range(len(probabilities)):
        row, at = probabilities[j], 0
        left = uniforms[j] * _dot(row, weights)
        while at + _RUN < len(row):
            run = _dot(row[at : at + _RUN], weights[at : at + _RUN])
            if run >= left:
                break
            left, at = left - run, at + _RUN
        while at + 1 < len(row) and row[at] * weights[at] < left:
            left, at = left - row[at] * weights[at], at + 1
        out[j] = at
    return out
