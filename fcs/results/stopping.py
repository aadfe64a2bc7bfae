"""Whether the chains have mixed: when ``maxit="auto"`` may stop, and when any run must warn."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from scipy.special import chdtri, fdtri

from fcs.data.arguments import check_count
from fcs.engine.plan.steps import Event
from fcs.engine.record import Record
from fcs.errors import FcsValueError, listed

AUTO = "auto"
LIMIT = 200
_LOOKS = (20, 30, 40, 60, 80, 100, 150, LIMIT)
# The second halves of all chains together must have this many draws, to show anything.
_FEWEST_DRAWS = 50
# The autocorrelation time that is tolerated, as a share of the length of a split chain.
_SLOWNESS = 0.2
_FALSE_ALARMS = 0.05
# Methods without noise settle on one value, to this share of the spread of the imputed cells.
_NEGLIGIBLE = 1e-5

MIXING = "mixing"
"""The `meth` of the event that says that the chains have not mixed."""
N_SNAPSHOTS, _FEWEST_CELLS = 4, 10
_CLEAR_FALSE_ALARMS = 0.002  # For each of the two signs, over all columns.
# The variance of a chain's mean over that within it, for an autocorrelation of 0.7.
_TOLERATED = 1.6
# In standard errors of the mean of as many independent cells.
_LEAST_SPREAD, _LEAST_DRIFT = 0.15, 0.25


def check_maxit(maxit: Any, m: int) -> None:
    if not isinstance(maxit, str):
        check_count("maxit", maxit, least=0)
    elif maxit != AUTO:
        raise FcsValueError(f"maxit must be a whole number or {AUTO!r}, not {maxit!r}.")
    elif m < 2:
        raise FcsValueError("maxit='auto' compares chains, so it needs m of at least 2.")


def looks(m: int) -> list[int]:
    """The numbers of iterations after which the chains are judged."""
    return [count for count in _LOOKS if m * count >= 2 * _FEWEST_DRAWS]


def unmixed(record: Record, n_sweeps: int) -> dict[Hashable, float]:
    """Return the R-hat of each column that has not mixed in the last `n_sweeps`, worst first.

    The means and variances of its imputed cells are judged on the second half of those sweeps,
    split into two parts of length L. For stationary chains with autocorrelation time τ, R-hat² − 1
    is about τ/L times a χ² on 2m − 1 degrees of freedom divided by them. R-hat is slow to see a
    drift that all chains share, so that is judged too: its square is about 2τ/(Lm) times a χ² on
    one. Each limit is what the worst of all traces may reach by chance, so that a wide table raises
    no false alarm.
    """
    from fcs.models.mixing import rhat

    traces = [(k, one) for k in record.moments for one in _moving(record, k, n_sweeps // 2)]
    df, chance = 2 * record.m - 1, _FALSE_ALARMS / max(len(traces), 1)
    most_rhat = np.sqrt(1 + _SLOWNESS * chdtri(df, chance) / df)
    most_drift = np.sqrt(2 * _SLOWNESS / record.m * chdtri(1, chance))
    found: dict[Hashable, float] = {}
    for label, trace in traces:
        value, half = float(rhat(trace.T)), len(trace) // 2
        drift = abs(trace[-half:].mean() - trace[:half].mean())
        if value > most_rhat or drift > most_drift * np.sqrt(trace.var(axis=1, ddof=1).mean()):
            found[label] = max(found.get(label, 0.0), value)
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def mixing_event(
    record: Record, counts: Mapping[Hashable, int], also: Collection[Hashable] = ()
) -> Event | None:
    """The warning that names the `clearly_unmixed` columns, and `also` others, if there are any."""
    if not (labels := dict.fromkeys([*also, *clearly_unmixed(record, counts)])):
        return None
    message = (
        f"The chains have not mixed after {record.iteration} iterations, in {listed(labels)}, so "
        "the results depend on the starting values. Look at imp.plot(), and go on with "
        "imp.iterate('auto') or drop predictors that nearly determine each other"
    )
    return Event(record.iteration, 0, "", MIXING, message, warn=True)


def clearly_unmixed(record: Record, counts: Mapping[Hashable, int]) -> list[Hashable]:
    """Return the columns whose chains stay apart, or still move together at the end.

    It looks at the mean of the imputed cells, of which a column has `counts`, at four iterations
    that are a quarter of the run apart. So it can judge a default run, which R-hat cannot.
    """
    m, last = record.m, record.iteration
    labels = [label for label in record.moments if counts.get(label, 0) >= _FEWEST_CELLS]
    if m < 2 or last < N_SNAPSHOTS or not labels:
        return []
    snapshots = last - 1 - last // N_SNAPSHOTS * np.arange(N_SNAPSHOTS)[::-1]
    moments = np.array([record.moments_of(label, last)[:, snapshots] for label in labels])
    errors = np.sqrt(moments[:, 1].mean(axis=(1, 2)) / [counts[label] for label in labels])
    means = moments[:, 0] - moments[:, 0, -1:, :1]
    means /= np.where(errors > 0, errors, np.inf)[:, None, None]
    level, df = 1 - _CLEAR_FALSE_ALARMS / len(labels), (m - 1) * (N_SNAPSHOTS - 1)

    apart = means - means.mean(axis=2, keepdims=True)
    between, within = apart.mean(axis=1).var(axis=1, ddof=1), apart.var(axis=1).sum(axis=1)
    limit = _TOLERATED * fdtri(m - 1, df, level) * within * N_SNAPSHOTS / df
    is_stuck = between > np.maximum(limit, _LEAST_SPREAD**2)

    steps = np.diff(means, axis=1)
    drift, noise = steps[:, -1].mean(axis=1), steps.var(axis=2, ddof=1).mean(axis=1)
    # With many chains, a drift far smaller than their own steps would be significant.
    limit = max(fdtri(1, 2 * df / 3, level) / m, 1.0) * noise
    is_drifting = drift**2 > np.maximum(limit, _LEAST_DRIFT**2)
    return [label for label, found in zip(labels, is_stuck | is_drifting, strict=True) if found]


def _moving(record: Record, label: Hashable, count: int) -> list[np.ndarray]:
    """A column's last (count, m) means and variances, unless only their last digits still move."""
    mean, variance = record.moments_of(label, record.iteration)[:, -count:]
    scale = max(np.sqrt(np.nan_to_num(variance).mean()), 1e-9 * np.abs(mean).max())
    units = ((mean, scale), (variance, scale**2))
    return [trace for trace, unit in units if np.ptp(trace) > _NEGLIGIBLE * unit]
