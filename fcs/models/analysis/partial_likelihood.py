"""Risk sets, and the partial likelihood of Cox (1972) with Efron's (1977) or Breslow's ties."""

from typing import Any

import numpy as np

from fcs.backends.rows import Sums
from fcs.models.analysis.risk_kernels import over_rows, over_times

_SAME_TIME = np.sqrt(np.finfo(float).eps)


def time_ranks(times: np.ndarray) -> np.ndarray:
    """Number the distinct times from 1; as in R, those that differ only by rounding are tied."""
    distinct, position = np.unique(times, return_inverse=True)
    tolerance = _SAME_TIME * min(np.abs(distinct).mean(), 1e4 * np.ptp(distinct))
    apart = np.diff(distinct, prepend=-np.inf) > tolerance
    return np.cumsum(apart)[position].reshape(times.shape)


class RiskSets:
    """Who is at risk at each stratum's event times, from (n,) ranks: start < time ≤ stop.

    Attributes
    ----------
    rows
        The positions of the rows that are ever in a risk set: the `n_events` events in order of
        time, then the others. Every other array follows this order.
    first, last, opens
        See `fcs.models.analysis.risk_kernels`.
    """

    def __init__(
        self, start: np.ndarray, stop: np.ndarray, event: np.ndarray, strata: np.ndarray | None
    ) -> None:
        shift = 0 if strata is None else strata * (stop.max() + 1)
        order = np.argsort(stop + shift, kind="stable")
        start, stop, event = (start + shift)[order], (stop + shift)[order], event[order]
        times = np.unique(stop[event])
        first, last = times.searchsorted(start, "right"), times.searchsorted(stop, "right") - 1
        used = np.append(np.flatnonzero(event), np.flatnonzero(~event & (first <= last)))
        self.rows, self.first, self.last = order[used], first[used], last[used]
        self.n_events = int(event.sum())
        joining, leaving = (np.bincount(at, minlength=len(times)) for at in (self.first, self.last))
        self.opens = np.append(True, np.cumsum(joining - leaving)[:-1] == 0)

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Return the rows' (n, p) `values` less their means among rows that are ever compared.

        That leaves the likelihood as it is, and a column that it cannot see as exact zeros.
        """
        group = np.cumsum(self.opens)[self.last] - 1
        sizes = np.bincount(group)
        member = self.rows[self.last[: self.n_events].searchsorted(np.flatnonzero(self.opens))]
        out = np.empty((values.shape[1], len(group)))
        for column, given in zip(out, values.T, strict=True):
            column[:] = given[self.rows] - given[member][group]
            column -= (np.bincount(group, column) / sizes)[group]
        return out.T


class PartialLikelihood:
    """A family for `fcs.models.newton.Ascent`, over one block that holds ``sets.rows``."""

    def __init__(self, sets: RiskSets, weights: np.ndarray | None, efron: bool) -> None:
        self._spans = sets.first, sets.last, sets.opens
        self._events = slice(sets.n_events)
        self._weights = np.ones(len(sets.rows)) if weights is None else weights
        self._time = sets.last[self._events]
        self._counts = np.bincount(self._time)
        self._firsts = np.cumsum(self._counts) - self._counts
        self._share = self._tied_mean(self._weights[self._events])
        # By Efron's rule, the j-th of d tied events finds j/d of each of them gone.
        place = np.arange(sets.n_events) - self._firsts[self._time]
        self._gone = (place / self._counts[self._time])[:, None] if efron and place.any() else None

    def _by_time(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._firsts)

    def _tied_mean(self, values: np.ndarray) -> np.ndarray:
        return (self._by_time(values).T / self._counts).T[self._time]

    def _at_risk(self, risks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sum risks times (rows, columns) `values` over the rivals of each event."""
        sums = over_rows(risks, np.ascontiguousarray(values), *self._spans).take(self._time, 0)
        if self._gone is not None:
            tied = self._by_time(risks[self._events, None] * values[self._events])
            sums -= self._gone * tied.take(self._time, 0)
        return sums

    def _borne(self, risks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The transpose of `_at_risk`: (events, columns) to (rows, columns)."""
        sums = over_times(np.ascontiguousarray(self._by_time(values)), *self._spans)
        if self._gone is not None:
            sums[self._events] -= self._by_time(self._gone * values).take(self._time, 0)
        return sums * risks[:, None]

    def _expectations(self, block: Any, parameters: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the rows' scores, risks and expected events, and the events' total risks."""
        scores = block.scores(parameters)[0]
        scores -= max(scores.max() - 300, 0)
        risks = self._weights * np.exp(scores)
        totals = self._at_risk(risks, np.ones((len(risks), 1)))
        return scores, risks, self._borne(risks, self._share[:, None] / totals)[:, 0], totals

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        scores, risks, expected, totals = self._expectations(block, parameters)
        observed, x = self._weights[self._events], block.x
        value = observed @ scores[self._events] - self._share @ np.log(totals[:, 0])
        gradient = observed @ x[self._events] - expected @ x
        if not np.isfinite(gradient).all():
            value = -np.inf
        if not curved:
            return np.array([value]), gradient[None]
        means = self._at_risk(risks, x) * (np.sqrt(self._share)[:, None] / totals)
        spread = x * np.sqrt(np.maximum(expected, 0))[:, None]
        return np.array([value]), gradient[None], (spread.T @ spread - means.T @ means)[None]

    def score_residuals(self, block: Any, parameters: np.ndarray) -> np.ndarray:
        """Return each row's weighted part in the gradient, (rows, p) (Lin and Wei 1989)."""
        _, risks, expected, totals = self._expectations(block, parameters[None])
        events, x = self._events, block.x
        means = self._at_risk(risks, x) / totals
        residuals = self._borne(risks, means * (self._share[:, None] / totals))
        residuals -= expected[:, None] * x
        residuals[events] += self._weights[events, None] * (x[events] - self._tied_mean(means))
        return residuals
