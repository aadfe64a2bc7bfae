"""`sensitivity`: one analysis, pooled under each of a grid of departures."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import check_level
from fcs.engine.engines import engine_for
from fcs.engine.plan.build import build_plan
from fcs.errors import FcsValueError, FcsWarning, warn
from fcs.inference.pooling.analysing import with_
from fcs.inference.pooling.checks import check_several
from fcs.inference.pooling.combining import pool
from fcs.inference.sensitivity.arguments import NEUTRAL, check_feedback, read_departure, read_grid
from fcs.inference.sensitivity.reruns import Reruns
from fcs.inference.sensitivity.tipping import Sensitivity, tipping_point
from fcs.results.absent import check_present
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of
from fcs.signatures import names_keywords

_LIMITS = ["conf.low", "conf.high"]
_FIGURES = ["estimate", "std.error", "p.value", *_LIMITS]


@names_keywords
def sensitivity(
    imp: Mids,
    model: Any,
    columns: Any,
    delta: Any,
    *,
    rows: Any = None,
    how: str = "shift",
    level: Any = None,
    feedback: bool = False,
    alpha: float = 0.05,
    n_jobs: int | None = None,
) -> Sensitivity:
    """Move imputations by each `delta`, pool `model`, and find where its conclusions change.

    This is the delta adjustment of a pattern-mixture model (Rubin 1987). Every delta repeats the
    run with its own random numbers, so the curves are smooth, and no departure gives `imp` itself.

    Parameters
    ----------
    imp
        The result of `mice`.
    model
        An analysis, as `with_` takes it.
    columns
        The column or columns to move, or a dict that gives each its multiple of delta.
    delta
        The grid, in the column's units, or for a category in log odds.
    rows
        The rows whose imputations move: a mask, or an R expression such as ``"arm == 'drug'"``.
    how
        "shift" adds delta. "scale" multiplies numbers, or odds, by it.
    level
        The level whose odds change against all others, or a dict by column. Without it, those of
        lying above each level do: of the second level, where there are two.
    feedback
        By default the last iteration's draws are moved and only passive columns follow, so a cell
        moves by delta exactly. With True they are moved at every visit and the other columns are
        imputed from them, as with mice's `post`; columns missing together then amplify delta.
    alpha
        The level of the tests, and one less that of the limits.
    """
    record, grid = record_of(check_mids(imp, "sensitivity")), read_grid(delta, how)
    check_level("alpha", alpha)
    check_several(imp.m)
    if record.closed or not record.iteration:
        why = record.closed or "it has had no iteration"
        raise FcsValueError(f"This run cannot be repeated, because {why}. Pass what mice returned.")
    check_present(record.settings)
    plan, neutral = build_plan(record.data, record.settings), NEUTRAL[how]
    departure = read_departure(plan, columns, rows, level, how)
    check_feedback(plan, set(departure.multiples), feedback)
    rerun = Reruns(record, plan, departure, feedback, engine_for(n_jobs))
    unmoved, moved = rerun.cells(imp), {}

    @functools.cache
    def summary(delta: float) -> pd.DataFrame:
        shifted = imp if delta == neutral else rerun(delta)
        cells = rerun.cells(shifted).items()
        moved[delta] = [(x - unmoved[label]).mean() if x.size else 0.0 for label, x in cells]
        pooled = pool(with_(shifted, model, n_jobs))
        return pd.DataFrame(pooled.summary(conf_int=True, conf_level=1 - alpha)[_FIGURES])

    def limits(term: Any, delta: float) -> np.ndarray:
        return summary(delta)[_LIMITS].reindex([term]).to_numpy()[0]

    with _each_warning_once():
        _check_repeated(imp, rerun(neutral))
        terms = summary(grid[0]).index
        table = pd.concat([_long(delta, summary(delta)) for delta in grid], ignore_index=True)
        # No departure is a point of the search wherever the grid spans it.
        points = np.union1d(grid, np.clip(neutral, grid[0], grid[-1]))
        tips = [tipping_point(functools.partial(limits, term), points, neutral) for term in terms]
    labels = pd.Index(list(unmoved), tupleize_cols=False)
    means = pd.DataFrame([moved[delta] for delta in grid], pd.Index(grid, name="delta"), labels)
    return Sensitivity(table, pd.Series(tips, terms, name="delta"), alpha, means, rerun)


def _long(delta: float, summary: pd.DataFrame) -> pd.DataFrame:
    figures = {name: summary[name].to_numpy() for name in summary}
    return pd.DataFrame({"delta": delta, "term": summary.index.to_flat_index(), **figures})


def _check_repeated(imp: Mids, again: Mids) -> None:
    for label in record_of(imp).imputed:
        if not imp.imp[label].equals(again.imp[label]):
            raise FcsValueError(
                f"Repeating this run gives other imputations of column {label!r}. Pass what mice "
                "returned, made without data_init and before any filter, bind or assign; those "
                "can go in the model. A post must not be random, and one that reads other imputed "
                "columns needs feedback=True."
            )


@contextmanager
def _each_warning_once() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for message, category in dict.fromkeys((str(one.message), one.category) for one in caught):
        if category is FcsWarning:
            warn(message)
        else:
            warnings.warn(message, category, stacklevel=5)
