"""Matching for numbers, whose predictions may lie between the donors' or beyond them all."""

import math
from collections.abc import Callable

import numpy as np

from fcs.kit import Model, Recipients, beside, on_host
from fcs.methods.interpolation import ObservedValues, are_sparse, interpolated, may_be_sparse

_FETCHING = 20  # What one random read costs, in multiplications.
_LEAST_CROWD = 10


def matched(
    recipients: Recipients,
    pool: Model,
    scores: np.ndarray,
    size: int,
    fitted: Callable[[], np.ndarray],
    sigma: np.ndarray,
    extrapolate: bool = True,
) -> np.ndarray:
    """Copy donors' values for (chains, rows) `scores`, which predict the standardised target.

    The values take the place of the scores. A chain whose donors lie further apart than its
    residual standard deviation `sigma` is `interpolated`; infinity rules that out.

    With `extrapolate`, values follow the prediction beyond the last donor. Elsewhere they must not,
    or a spike such as the zeros of a cost would be smeared. `fitted` gives the recipients' scores
    under the donors' coefficients.
    """
    n_donors, width = len(pool["values"]), size
    if len(pool["weights"]):  # Recipients pass over light donors, and so look further.
        width = round(size * min(pool["weights"].max(), max(2, math.sqrt(n_donors) / 6)))
    suspects = may_be_sparse(pool["ends"], n_donors, width, sigma).nonzero()[0].tolist()
    sparse = [k for k in suspects if are_sparse(on_host(pool["ranked"][k]), width, sigma[k])]
    predicted = [on_host(scores[k]).copy() for k in sparse]
    if sparse:
        observed = ObservedValues(on_host(pool["values"]), recipients.scale)
    unconfined = [k for k in sparse if observed.are_too_few(sigma[k])]
    _warn_of_crowding(recipients, pool, scores, fitted, unconfined * extrapolate)
    outwards: bool | np.ndarray = bool(extrapolate)
    unbounded: bool | np.ndarray = False
    if extrapolate and np.count_nonzero(pool["has_tied_end"]):
        # A drawn coefficient can push a whole tied group just past the end.
        outwards = _is_beyond(pool, fitted()) | beside(~pool["has_tied_end"][:, None], scores)
    if sparse:
        unbounded = np.zeros(scores.shape, dtype=bool)
        unbounded[sparse] = True
        outwards = outwards & beside(~unbounded, scores)
    chosen = recipients.match(pool, scores, size, outwards=outwards, unbounded=unbounded)

    def copy(some: slice) -> None:
        scores[some] = pool["values"].take(chosen[some])

    recipients.by_chains(copy, _FETCHING * recipients.n_rows)
    for k, own in zip(sparse, predicted, strict=True):
        sides = donors_of(pool, k), on_host(chosen[k]), own
        values = interpolated(recipients, k, *sides, sigma[k], observed, extrapolate)
        scores[k] = beside(values, scores)
    return scores


def donors_of(pool: Model, chain: int) -> tuple[np.ndarray, np.ndarray]:
    """The values of a pool's donors, and their scores in one chain."""
    ranked = on_host(pool["ranked"][chain])
    scores = np.empty(len(ranked))
    scores[ranked.view(np.int64) & pool["mask"]] = ranked
    return on_host(pool["values"]), scores


def _is_beyond(pool: Model, scores: np.ndarray) -> np.ndarray:
    ends = beside(pool["ends"], scores)
    return (scores < ends[:, :1]) | (scores > ends[:, 1:])


def _warn_of_crowding(
    recipients: Recipients,
    pool: Model,
    scores: np.ndarray,
    fitted: Callable[[], np.ndarray],
    exempt: list[int],
) -> None:
    """Warn where more recipients lie past the last donor than chance would put there."""
    if recipients.n_rows < _LEAST_CROWD:
        return
    share = recipients.n_rows / (recipients.n_rows + len(pool["values"]))
    many = max(_LEAST_CROWD, 0.01 * recipients.n_rows, math.log(1e-6) / math.log(share))
    if recipients.n_rows < many or np.count_nonzero(is_beyond := _is_beyond(pool, scores)) < many:
        return
    is_crowded = on_host(is_beyond.sum(axis=1)) >= many
    is_crowded[exempt] = False
    if is_crowded.any():
        # A partition holds the donors of an end only if its drawn scores reach that end.
        ends, own = beside(pool["ends"], scores), fitted()
        is_beyond &= _is_beyond(pool, own) & ((own < ends[:, :1]) == (scores < ends[:, :1]))
        is_crowded &= on_host(is_beyond.sum(axis=1)) >= many
    message = (
        "has many missing cells whose prediction lies beyond that of every observed one, and "
        "'pmm' cannot leave the observed range. 'norm' extrapolates"
    )
    for chain in np.flatnonzero(is_crowded):
        recipients.log(chain, message, warn=True)
