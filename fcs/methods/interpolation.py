"""Matching where donors lie further apart than the noise, as for a discharge given admission.

A copied value would then be off by the distance to its donor. So the recipient takes the donor's
residual instead, and then the nearest observed value, unless those are too far apart as well.
"""

import numpy as np

from fcs.kit import Recipients

_TRIMMED = 20  # One value in this many at each end is too far out to count.
_LEAST_SIGNAL = 2  # The spread of the predictions, in residual standard deviations.
_MOST_ERROR = 0.25  # What a copy may add, as a share of the residual variance.
_NEAR = 0.25  # In residual standard deviations.
_EXACT = 1e-6  # A residual standard deviation, in those of the target.
_LEAST_DF, _FEW_VALUES, _MOST_DECIMALS = 10, 10, 6


def trusted_sigma(sigma: np.ndarray, df: np.ndarray | int) -> np.ndarray:
    """Residual standard deviations, but infinite where so few `df` could make one small by luck."""
    return np.where(df >= _LEAST_DF, sigma, np.inf)


def _lie_apart(ordered: np.ndarray, lag: int, sigma: float) -> bool:
    """Whether the distance from a value to its neighbour at `lag` is more than `sigma` hides."""
    steps = ordered[lag:] - ordered[:-lag]
    nearer = np.minimum(steps[lag:], steps[:-lag])
    cut = max(len(ordered) // _TRIMMED - lag, 0)
    error = np.square(nearer[cut : len(nearer) - cut]).mean()
    return bool(sigma < _EXACT or error > _MOST_ERROR * sigma**2)


def may_be_sparse(ends: np.ndarray, n_donors: int, size: int, sigma: np.ndarray) -> np.ndarray:
    """A quick screen for `are_sparse`, from each chain's least and greatest score."""
    return (ends[:, 1] - ends[:, 0]) * min(8 * size / n_donors, 0.25) > sigma


def are_sparse(ordered: np.ndarray, size: int, sigma: float) -> bool:
    """Whether a copy from the `size` nearest of the `ordered` scores would add to the noise."""
    lag = (size + 1) // 2
    is_tight = len(ordered) > 2 * lag and ordered.std() > _LEAST_SIGNAL * sigma + _EXACT
    return is_tight and _lie_apart(ordered, lag, sigma)


def lack_values(ordered: np.ndarray, sigma: float) -> bool:
    """Whether rounding to the `ordered` values, in standard units, would add to the noise."""
    return int(np.count_nonzero(np.diff(ordered))) >= _FEW_VALUES and _lie_apart(ordered, 1, sigma)


def if_sparse(
    recipients: Recipients,
    chain: int,
    donors: tuple[np.ndarray, np.ndarray],
    chosen: np.ndarray,
    scores: np.ndarray,
    size: int,
    extrapolate: bool = True,
) -> np.ndarray | None:
    """Like `interpolated`, with σ from the donors' residuals; None unless they `are_sparse`."""
    values, fitted = donors
    df = len(values) - recipients.n_coefficients
    if recipients.column.n_levels or df < _LEAST_DF:
        return None
    sigma = float((values / recipients.scale - fitted).std(ddof=recipients.n_coefficients))
    if not are_sparse(np.sort(fitted), size, sigma):
        return None
    ordered = np.sort(values)
    return interpolated(recipients, chain, donors, chosen, scores, sigma, ordered, extrapolate)


def interpolated(
    recipients: Recipients,
    chain: int,
    donors: tuple[np.ndarray, np.ndarray],
    chosen: np.ndarray,
    scores: np.ndarray,
    sigma: float,
    ordered: np.ndarray,
    extrapolate: bool = True,
) -> np.ndarray:
    """Return one chain's imputations: each score plus the residual of its `chosen` donor.

    `donors` are values and their scores, and `ordered` those values sorted. Scores and `sigma` are
    in the target's standard units.
    """
    (values, fitted), scale = donors, recipients.scale
    residuals = values - scale * fitted
    wanted, limits = scale * scores + residuals[chosen], np.array([[-np.inf], [np.inf]])
    if recipients.is_bounded:
        limits = recipients.limits[:, chain]
        _redraw(wanted, scale * scores, residuals, limits, recipients.uniform_noise()[chain])
    # The observed range grows only as far as the prediction passes the last donor.
    beyond = scale * (scores - scores.clip(fitted.min(), fitted.max())) * extrapolate
    wanted = wanted.clip(ordered[0] + np.minimum(beyond, 0), ordered[-1] + np.maximum(beyond, 0))
    if ordered[0] + (origin := float(recipients.column.origin)) >= 0:
        wanted = np.maximum(wanted, -origin)
    wanted = wanted.clip(*limits)
    at = np.searchsorted(ordered[:-1] + np.diff(ordered) / 2, wanted)
    first, stop = np.searchsorted(ordered, limits[0]), np.searchsorted(ordered, limits[1], "right")
    nearest, serves = ordered.take(at.clip(first, stop - 1), mode="clip"), first < stop
    if lack_values(ordered / scale, sigma):
        serves = serves & (np.abs(nearest - wanted) <= scale * max(_NEAR * sigma, _EXACT))
    return nearest if serves.all() else np.where(serves, nearest, _on_grid(wanted, ordered, limits))


def _redraw(
    wanted: np.ndarray,
    predicted: np.ndarray,
    residuals: np.ndarray,
    limits: np.ndarray,
    uniforms: np.ndarray,
) -> None:
    """Give each value beyond its limits a random one of the residuals that respect them."""
    rows, ordered = np.flatnonzero((wanted < limits[0]) | (wanted > limits[1])), np.sort(residuals)
    first = np.searchsorted(ordered, (limits[0] - predicted)[rows])
    count = np.searchsorted(ordered, (limits[1] - predicted)[rows], "right") - first
    places = first + (uniforms[rows] * count).astype(np.intp)
    wanted[rows] = predicted[rows] + ordered.take(places, mode="clip")


def _on_grid(wanted: np.ndarray, ordered: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Round as the observed values are, to whole days or to tenths, but not past the limits."""
    for factor in 10.0 ** np.arange(_MOST_DECIMALS + 1):
        ticks = np.rint(ordered * factor)
        error = np.abs(ticks - ordered * factor).max()
        if error < min(1e-3, 1e-6 * np.abs(ticks).max()) and ticks[-1] - ticks[0] < 2**62:
            unit = max(int(np.gcd.reduce(np.diff(ticks).astype(np.int64))), 1)
            lower, upper = (limits * factor - ticks[0]) / unit
            steps = np.rint((wanted * factor - ticks[0]) / unit)
            steps = steps.clip(np.ceil(lower - 1e-9), np.floor(upper + 1e-9))
            return ((ticks[0] + unit * steps) / factor).clip(*limits)
    return wanted
