"""Matching recipients whose prediction lies beyond that of every donor."""

import math
from collections.abc import Callable

import numpy as np

from fcs.kit import Model, Recipients, beside, on_host

_FETCHING = 20  # What one random read costs, in multiplications.
_LEAST_CROWD = 10


def matched(
    recipients: Recipients,
    pool: Model,
    scores: np.ndarray,
    size: int,
    fitted: Callable[[], np.ndarray],
    extrapolate: bool = True,
) -> np.ndarray:
    """Copy donors' values for (chains, rows) `scores`, which predict the standardised target.

    The values take the place of the scores.

    With `extrapolate`, values follow the prediction beyond the last donor. Elsewhere they must not,
    or a spike such as the zeros of a cost would be smeared. `fitted` gives the recipients' scores
    under the donors' coefficients.
    """
    _warn_of_crowding(recipients, pool, scores, fitted)
    outwards: bool | np.ndarray = bool(extrapolate)
    if extrapolate and np.count_nonzero(pool["has_tied_end"]):
        # A drawn coefficient can push a whole tied group just past the end.
        outwards = _is_beyond(pool, fitted()) | beside(~pool["has_tied_end"][:, None], scores)
    chosen = recipients.match(pool, scores, size, outwards=outwards)

    def copy(some: slice) -> None:
        scores[some] = pool["values"].take(chosen[some])

    recipients.by_chains(copy, _FETCHING * recipients.n_rows)
    return scores


def _is_beyond(pool: Model, scores: np.ndarray) -> np.ndarray:
    ends = beside(pool["ends"], scores)
    return (scores < ends[:, :1]) | (scores > ends[:, 1:])


def _warn_of_crowding(
    recipients: Recipients, pool: Model, scores: np.ndarray, fitted: Callable[[], np.ndarray]
) -> None:
    """Warn where more recipients lie past the last donor than chance would put there."""
    if recipients.n_rows < _LEAST_CROWD:
        return
    share = recipients.n_rows / (recipients.n_rows + len(pool["values"]))
    many = max(_LEAST_CROWD, 0.01 * recipients.n_rows, math.log(1e-6) / math.log(share))
    if recipients.n_rows < many or np.count_nonzero(is_beyond := _is_beyond(pool, scores)) < many:
        return
    is_crowded = on_host(is_beyond.sum(axis=1)) >= many
    if is_crowded.any():
        is_crowded &= on_host(_is_beyond(pool, fitted()).sum(axis=1)) >= many
    message = (
        "has many missing cells whose prediction lies beyond that of every observed one, and "
        "'pmm' cannot leave the observed range. 'norm' extrapolates"
    )
    for chain in np.flatnonzero(is_crowded):
        recipients.log(chain, message, warn=True)
