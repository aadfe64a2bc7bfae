"""Matching for numbers whose predictions lie far from the donors': between them, or beyond all.

Where donors lie further apart than the noise, as for a discharge given admission, a copied value
would be off by the distance to its donor. So the recipient takes the donor's residual instead, and
then the nearest observed value, unless those are too far apart as well.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fcs.kit import DonorPool, Recipients, beside, on_host

_FETCHING = 20  # What one random read costs, in multiplications.
_LEAST_CROWD = 10

_TRIMMED = 20  # One value in this many at each end is too far out to count.
_LEAST_SIGNAL = 2  # The spread of the predictions, in residual standard deviations.
_MOST_ERROR = 0.25  # What a copy may add, as a share of the residual variance.
_NEAR = 0.25  # In residual standard deviations.
_EXACT = 1e-6  # A residual standard deviation, in those of the target.
_LEAST_DF, _AMPLE_DF = 3, 10
_WIDENING, _LEAST_WINDOWS = 8, 10
_MOST_CORRELATION = 0.2  # Between the residuals of neighbouring donors.
_FEW_VALUES, _MOST_DECIMALS = 10, 6


def match_numbers(
    recipients: Recipients,
    pool: DonorPool,
    scores: np.ndarray,
    size: int,
    fitted: Callable[[], np.ndarray],
    sigma: np.ndarray,
    extrapolate: bool = True,
) -> np.ndarray:
    """Copy donors' values for (chains, rows) `scores`, which predict the standardised target.

    The values take the place of the scores. A chain whose donors lie further apart than its
    residual standard deviation `sigma` is interpolated; infinity rules that out.

    With `extrapolate`, values follow the prediction beyond the last donor. Elsewhere they must not,
    or a spike such as the zeros of a cost would be smeared. `fitted` gives the recipients' scores
    under the donors' coefficients.
    """
    n_donors, width = len(pool.values), size
    if len(pool.weights):  # Recipients pass over light donors, and so look further.
        width = round(size * min(pool.weights.max(), max(2, math.sqrt(n_donors) / 6)))
    suspects = may_be_sparse(pool.ends, n_donors, width, sigma).nonzero()[0].tolist()
    sparse = [k for k in suspects if are_sparse(on_host(pool.ranked[k]), width, sigma[k])]
    predicted = [on_host(scores[k]).copy() for k in sparse]
    if sparse:
        donated = on_host(pool.values)
        observed = ObservedValues(donated, recipients.scale)
    donors = {k: (donated, pool.scores(k)) for k in sparse}
    unconfined = [k for k in sparse if observed.are_too_few(sigma[k])]
    _warn_of_crowding(recipients, pool, scores, fitted, unconfined * extrapolate)
    outwards: bool | np.ndarray = bool(extrapolate)
    unbounded: bool | np.ndarray = False
    if extrapolate and np.count_nonzero(pool.has_tied_end):
        # A drawn coefficient can push a whole tied group just past the end.
        outwards = pool.is_beyond(fitted()) | beside(~pool.has_tied_end[:, None], scores)
    if sparse:
        unbounded = np.zeros(scores.shape, dtype=bool)
        unbounded[sparse] = True
        outwards = outwards & beside(~unbounded, scores)
    # A few donors' residuals vary too little between chains, so more serve where any would do.
    many = min(_WIDENING * size, n_donors // _LEAST_WINDOWS)
    unrelated = [k for k in sparse if many > size and _are_unrelated(*donors[k], recipients.scale)]
    if unrelated:
        from_many = recipients.match(pool, scores.copy(), many, unbounded=True)
    chosen = recipients.match(pool, scores, size, outwards=outwards, unbounded=unbounded)
    for k in unrelated:
        chosen[k] = from_many[k]

    def copy(some: slice) -> None:
        scores[some] = pool.values.take(chosen[some])

    recipients.by_chains(copy, _FETCHING * recipients.n_rows)
    for k, own in zip(sparse, predicted, strict=True):
        sides = donors[k], on_host(chosen[k]), own
        values = interpolate_donors(recipients, k, *sides, sigma[k], observed, extrapolate)
        scores[k] = beside(values, scores)
    return scores


def _are_unrelated(values: np.ndarray, scores: np.ndarray, scale: float) -> bool:
    """Whether neighbouring donors have unrelated residuals, which along a curve they do not."""
    residuals = (values / scale - scores)[np.argsort(scores)]
    return bool(np.diff(residuals).var() > 2 * (1 - _MOST_CORRELATION) * residuals.var())


def _warn_of_crowding(
    recipients: Recipients,
    pool: DonorPool,
    scores: np.ndarray,
    fitted: Callable[[], np.ndarray],
    exempt: list[int],
) -> None:
    """Warn where more recipients lie past the last donor than chance would put there."""
    if recipients.n_rows < _LEAST_CROWD:
        return
    share = recipients.n_rows / (recipients.n_rows + len(pool.values))
    many = max(_LEAST_CROWD, 0.01 * recipients.n_rows, math.log(1e-6) / math.log(share))
    if recipients.n_rows < many or np.count_nonzero(is_beyond := pool.is_beyond(scores)) < many:
        return
    is_crowded = on_host(is_beyond.sum(axis=1)) >= many
    is_crowded[exempt] = False
    if is_crowded.any():
        # A partition holds the donors of an end only if its drawn scores reach that end.
        ends, own = beside(pool.ends, scores), fitted()
        is_beyond &= pool.is_beyond(own) & ((own < ends[:, :1]) == (scores < ends[:, :1]))
        is_crowded &= on_host(is_beyond.sum(axis=1)) >= many
    message = (
        "has many missing cells whose prediction lies beyond that of every observed one, and "
        "'pmm' cannot leave the observed range. 'norm' extrapolates"
    )
    for chain in np.flatnonzero(is_crowded):
        recipients.log(chain, message, warn=True)


def trusted_sigma(sigma: np.ndarray, df: np.ndarray | int) -> np.ndarray:
    """Residual standard deviations, raised where so few `df` could make one small by luck."""
    margin = np.maximum(_AMPLE_DF / np.maximum(df, 1), 1) ** 2
    return np.where(df >= _LEAST_DF, sigma * margin, np.inf)


def _copying_error(ordered: np.ndarray, lag: int) -> float:
    """The mean squared distance from a value to its neighbour at `lag`, on the nearer side."""
    steps = ordered[lag:] - ordered[:-lag]
    nearer = np.minimum(steps[lag:], steps[:-lag])
    cut = max(len(ordered) // _TRIMMED - lag, 0)
    inner = nearer[cut : len(nearer) - cut]
    return float(inner @ inner) / len(inner)


def _exceeds(error: float, sigma: float) -> bool:
    return bool(sigma < _EXACT or error > _MOST_ERROR * sigma**2)


def may_be_sparse(ends: np.ndarray, n_donors: int, size: int, sigma: np.ndarray) -> np.ndarray:
    """A quick screen for `are_sparse`, from each chain's least and greatest score."""
    return (ends[:, 1] - ends[:, 0]) * min(8 * size / n_donors, 0.25) > sigma


def are_sparse(ordered: np.ndarray, size: int, sigma: float) -> bool:
    """Whether a copy from the `size` nearest of the `ordered` scores would add to the noise."""
    lag = min(size + 1, len(ordered) - 1) // 2
    is_tight = lag > 0 and ordered.std() > _LEAST_SIGNAL * sigma + _EXACT
    return is_tight and _exceeds(_copying_error(ordered, lag), sigma)


class ObservedValues:
    """The donors' values in order, for a target whose standard unit is `scale`."""

    def __init__(self, values: np.ndarray, scale: float) -> None:
        self.ordered = ordered = np.sort(values)
        self._halfway = ordered[:-1] + np.diff(ordered) / 2
        self._are_few = np.count_nonzero(np.diff(ordered)) < min(_FEW_VALUES, len(ordered) / 2)
        self._error = _copying_error(ordered / scale, 1)

    def are_too_few(self, sigma: float) -> bool:
        """Whether rounding to them would add to the noise. A scale of a few values is complete."""
        return not self._are_few and _exceeds(self._error, sigma)

    def nearest(self, wanted: np.ndarray, limits: np.ndarray | None) -> np.ndarray:
        """The nearest value within the (2, rows) `limits`, or NaN if there is none."""
        places = np.searchsorted(self._halfway, wanted)
        if limits is None:
            return self.ordered[places]
        first = np.searchsorted(self.ordered, limits[0])
        stop = np.searchsorted(self.ordered, limits[1], "right")
        found = self.ordered.take(places.clip(first, stop - 1), mode="clip")
        return np.where(first < stop, found, np.nan)

    @functools.cached_property
    def _grid(self) -> tuple[float, float, int] | None:
        """A power of ten that makes all values whole; and then the least, and their common step."""
        for factor in 10.0 ** np.arange(_MOST_DECIMALS + 1):
            ticks = np.rint(self.ordered * factor)
            error = np.abs(ticks - self.ordered * factor).max()
            if error < min(1e-3, 1e-6 * np.abs(ticks).max()) and ticks[-1] - ticks[0] < 2**62:
                return factor, ticks[0], max(int(np.gcd.reduce(np.diff(ticks).astype(np.int64))), 1)
        return None

    def round_alike(self, wanted: np.ndarray, limits: np.ndarray | None) -> np.ndarray:
        """Round as these values are, to whole days or to tenths, but not past the limits."""
        if self._grid is None:
            return wanted
        factor, first, unit = self._grid
        steps = np.rint((wanted * factor - first) / unit)
        if limits is None:
            return (first + unit * steps) / factor
        lower, upper = (limits * factor - first) / unit
        steps = steps.clip(np.ceil(lower - 1e-9), np.floor(upper + 1e-9))
        return ((first + unit * steps) / factor).clip(*limits)


def interpolate_if_sparse(
    recipients: Recipients,
    chain: int,
    donors: tuple[np.ndarray, np.ndarray],
    chosen: np.ndarray,
    scores: np.ndarray,
    size: int,
    extrapolate: bool = True,
) -> np.ndarray | None:
    """Interpolate with σ from the donors' residuals, or return None unless they `are_sparse`."""
    values, fitted = donors
    df = len(values) - recipients.n_coefficients
    if recipients.column.n_levels or df < _LEAST_DF:
        return None
    spread = (values / recipients.scale - fitted).std(ddof=recipients.n_coefficients)
    sigma = float(trusted_sigma(spread, df))
    if not are_sparse(np.sort(fitted), size, sigma):
        return None
    observed = ObservedValues(values, recipients.scale)
    return interpolate_donors(
        recipients, chain, donors, chosen, scores, sigma, observed, extrapolate
    )


def interpolate_donors(
    recipients: Recipients,
    chain: int,
    donors: tuple[np.ndarray, np.ndarray],
    chosen: np.ndarray,
    scores: np.ndarray,
    sigma: float,
    observed: ObservedValues,
    extrapolate: bool = True,
) -> np.ndarray:
    """Return one chain's imputations: each score plus the residual of its `chosen` donor.

    `donors` are values and their scores. Scores and `sigma` are in the target's standard units.
    """
    (values, fitted), scale = donors, recipients.scale
    wanted, limits = values[chosen] + scale * (scores - fitted[chosen]), None
    if recipients.is_bounded:
        limits, noise = recipients.limits[:, chain], recipients.uniform_noise()[chain]
        _redraw_residuals(wanted, scale * scores, values - scale * fitted, limits, noise)
    # The observed range grows only as far as the prediction passes the last donor.
    reach = scale * extrapolate
    lowest = observed.ordered[0] + reach * np.minimum(scores - fitted.min(), 0)
    highest = observed.ordered[-1] + reach * np.maximum(scores - fitted.max(), 0)
    if observed.ordered[0] + (origin := float(recipients.column.origin)) >= 0:
        lowest = np.maximum(lowest, -origin)
    wanted = np.minimum(np.maximum(wanted, lowest), highest)
    wanted = wanted if limits is None else wanted.clip(*limits)
    nearest = observed.nearest(wanted, limits)
    slack = scale * max(_NEAR * sigma, _EXACT) if observed.are_too_few(sigma) else np.inf
    if (serves := np.abs(nearest - wanted) <= slack).all():
        return nearest
    return np.where(serves, nearest, observed.round_alike(wanted, limits))


def _redraw_residuals(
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
