"""Whether the chains of a run have mixed."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fcs.data.arguments import Columns, check_choice
from fcs.diagnostics.scales import imputed_columns
from fcs.engine.plan.arguments import label_index
from fcs.errors import FcsValueError, names_keywords
from fcs.models.mixing import FEWEST_DRAWS, effective_size, rhat
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of

# The two statistics are defined in an earlier layer, where a run uses them to decide when to stop.
__all__ = ["convergence", "effective_size", "rhat"]

_DIAGNOSTICS = {"all": ["ac", "psrf"], "ac": ["ac"], "psrf": ["psrf"], "gr": ["psrf"]}
_PARAMETERS = ("mean", "sd")


def traces_of(imp: Mids, label: Hashable) -> np.ndarray:
    """Return the mean, then the SD, of a column's imputed cells: (2, chains, iterations)."""
    mean, variance = record_of(imp).moments_of(label, imp.iteration)
    return np.array([mean.T, np.sqrt(variance.T)])


def traced_columns(imp: Mids, columns: Columns | None = None) -> list[Hashable]:
    """Like `imputed_columns`, less those without a record of their iterations."""
    chosen = imputed_columns(imp, columns)
    traced = [label for label in chosen if not np.isnan(traces_of(imp, label)).all()]
    if not traced:
        raise FcsValueError(
            "These imputations have no traces: maxit=0, as_mids, assign and filter record none. "
            "Examine the run that they came from, or call iterate."
        )
    return traced


@names_keywords
def convergence(
    data: Mids, diagnostic: str = "all", parameter: str = "mean", *, columns: Columns | None = None
) -> pd.DataFrame:
    """Tabulate, by iteration ``.it`` and imputed column ``vrb``, how well the chains have mixed.

    ``psrf`` is the rank-normalised split R-hat of iterations 1 to ``.it``. ``ac`` is the mean so
    far of the correlations, across chains, between one iteration and the next. Both describe the
    `parameter` "mean" or "sd" of the imputed cells; `diagnostic` "ac" or "psrf" keeps one.

    Unlike R's, it has no rows for complete columns, ``psrf`` is NaN before the fourth iteration,
    where a half chain has no variance, and an undefined correlation is left out, not taken as 0.
    """
    imp = check_mids(data, "convergence")
    check_choice("diagnostic", diagnostic, _DIAGNOSTICS)
    check_choice("parameter", parameter, _PARAMETERS)
    labels = traced_columns(imp, columns)
    if imp.m < 2 or imp.iteration < FEWEST_DRAWS:
        raise FcsValueError(
            f"convergence needs at least 2 imputations and {FEWEST_DRAWS} iterations, but the run "
            f"has {imp.m} and {imp.iteration}. Use a larger m or maxit."
        )
    traces = [traces_of(imp, label)[_PARAMETERS.index(parameter)] for label in labels]
    table = {
        ".it": np.repeat(np.arange(1, imp.iteration + 1), len(labels)),
        "vrb": label_index(labels * imp.iteration),
    }
    for name in _DIAGNOSTICS[diagnostic]:
        running = running_correlation if name == "ac" else _running_rhat
        table[name] = np.column_stack([running(trace) for trace in traces]).ravel()
    return pd.DataFrame(table)


def recorded_rhat(trace: np.ndarray) -> float:
    """R-hat of a (chains, iterations) trace, over the iterations that every chain recorded."""
    return float(rhat(trace[:, ~np.isnan(trace).any(axis=0)]))


def _running_rhat(trace: np.ndarray) -> np.ndarray:
    return np.array([recorded_rhat(trace[:, : end + 1]) for end in range(trace.shape[1])])


def running_correlation(trace: np.ndarray) -> np.ndarray:
    """Return ``ac`` for each iteration of a (chains, iterations) trace."""
    shifted = trace - trace[0]  # Chains that agree then give exact zeros.
    centred = shifted - shifted.mean(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        unit = centred / np.linalg.norm(centred, axis=0)
        steps = np.append(np.nan, (unit[:, 1:] * unit[:, :-1]).sum(axis=0))
        return np.nancumsum(steps) / np.cumsum(~np.isnan(steps))
