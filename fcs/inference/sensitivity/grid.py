"""`sensitivity`: one analysis, pooled under each of a grid of departures."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import fcs
from fcs.data.arguments import Columns, RowValues, check_level
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.steps import Plan, Step, with_derivations
from fcs.engine.record import Record
from fcs.engine.scheduler import ChainState, Engine, run_sweeps
from fcs.errors import FcsValueError, FcsWarning, names_keywords, warn
from fcs.inference.pooling.combining import pool
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.mira import with_
from fcs.inference.pooling.rules import check_several
from fcs.inference.sensitivity.departures import (
    NEUTRAL,
    Departure,
    MovedDraws,
    StoredDraws,
    check_feedback,
    read_departure,
    read_grid,
)
from fcs.io.placeholders import check_present
from fcs.models.analysis.base import Analysis
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of
from fcs.results.running import announce, engine_for

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

_LIMITS = ["conf.low", "conf.high"]
_FIGURES = ["estimate", "std.error", "p.value", *_LIMITS]
_CLOSED = "its imputations were moved by fcs.sensitivity"
_PRECISION = 1e-3  # As a share of the distance between two points of the grid.


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Displayed):
    """What `sensitivity` returns.

    Attributes
    ----------
    table
        A row for each delta and term: ``delta``, ``term``, ``estimate``, ``std.error``,
        ``p.value``, and the 1 − `alpha` limits ``conf.low`` and ``conf.high``.
    tipping_point
        By term, the delta nearest to no departure at which p crosses `alpha`; NaN if the grid
        holds none.
    moved
        By delta and column, how far the mean of the chosen cells moved: in the column's units, as
        the share of a level, or for an order in levels.
    imputations
        A function from any delta to its `Mids`.
    """

    table: pd.DataFrame
    tipping_point: pd.Series
    alpha: float
    moved: pd.DataFrame = field(default_factory=pd.DataFrame)
    imputations: Callable[[float], Mids] | None = None

    def plot(
        self, term: Hashable | Sequence[Hashable] = None, *, figure: "FigureBase | None" = None
    ) -> "FigureBase":
        """Draw the estimates against delta, and return the figure; see `fcs.tippingplot`."""
        return fcs.tippingplot(self, term, figure=figure)

    def _display(self) -> tuple[str, pd.DataFrame]:
        found = self.tipping_point.dropna().items()
        points = ", ".join(f"{term} at {delta:.4g}" for term, delta in found) or "none in the grid"
        return f"Sensitivity: tipping points for alpha {self.alpha:g}: {points}", self.table


@names_keywords
def sensitivity(
    imp: Mids,
    model: Analysis | Callable[[pd.DataFrame], Any],
    columns: Columns | Mapping[Any, float],
    delta: ArrayLike,
    *,
    rows: str | RowValues | None = None,
    how: Literal["shift", "scale"] = "shift",
    level: Hashable | Mapping[Any, Hashable] = None,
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


class Reruns:
    """Repeats `record`. Without `feedback`, all iterations but the last are run once and shared."""

    def __init__(
        self, record: Record, plan: Plan, departure: Departure, feedback: bool, engine: Engine
    ) -> None:
        self._plan, self._departure = plan, departure
        self._feedback, self._engine = feedback, engine
        self._record, self._shared = record, 0 if feedback else record.iteration - 1
        self._start = ChainState(record.seed, [{} for _ in range(record.m)])
        if self._shared:
            self._start = run_sweeps(engine, plan, self._start, self._shared)

    def __call__(self, delta: float) -> Mids:
        """The run under a departure of size `delta`."""
        record, shared, start = self._record, self._shared, self._start
        plan, recalls = self._moved_plan(delta)
        if recalls:
            # A sweep of their own, since further steps would change the engine's order of sums.
            start = dataclasses.replace(run_sweeps(self._engine, plan, start, 1), iteration=shared)
            plan = dataclasses.replace(plan, sweep=with_derivations(recalls, plan.derivations))
        before = dataclasses.replace(
            record,
            iteration=shared,
            moments={label: own[:, :shared] for label, own in record.moments.items()},
            events=tuple(event for event in record.events if recalls or not event.it),
            closed=_CLOSED,
        )
        state = run_sweeps(self._engine, plan, start, record.iteration - shared)
        announce(state.events)
        return Mids(before.with_history(plan, state).with_cells(plan, state))

    def _moved_plan(self, delta: float) -> tuple[Plan, list[Step]]:
        """The plan that moves the draws, and the steps that fetch those which it puts by."""
        sweep, recalls = list(self._plan.sweep), list[Step]()
        for at, step in enumerate(sweep):
            if isinstance(step, Step) and step.slots[0] in self._departure.multiples:
                move = self._departure.move(step.slots[0], delta)
                sweep[at] = step.with_method(
                    MovedDraws(step.choice.method, move, not self._feedback)
                )
                if not self._feedback:
                    recalls.append(step.with_method(StoredDraws()))
        return dataclasses.replace(self._plan, sweep=tuple(sweep)), recalls

    def cells(self, imp: Mids) -> dict[Hashable, np.ndarray]:
        """By chosen column, its (m, rows) chosen cells: numbers, codes, or 1 for its `level`."""
        cells = {}
        for slot in self._departure.multiples:
            column, level = self._plan.columns[slot], self._departure.levels.get(slot)
            imputed = record_of(imp).imputed[column.label]
            numbers = np.array([column.encode(values) for values in imputed.values])
            numbers = numbers[:, self._departure.rows[imputed.rows]]
            cells[column.label] = numbers if level is None else 1.0 * (numbers == level)
        return cells


def tipping_point(limits: Callable[[float], np.ndarray], grid: np.ndarray, neutral: float) -> float:
    """Return the delta nearest to `neutral` at which one of a term's two `limits` is zero.

    The limits are followed rather than p, which is small at both ends of a step that takes the
    estimate from one side of zero to the other.
    """
    from scipy.optimize import brentq

    def limit(delta: float, side: int) -> float:
        return limits(delta)[side]

    crossings = [
        (max(low - neutral, neutral - high, 0), low, high, side)
        for low, high in pairwise(grid)
        for side in (0, 1)
        if np.sign(limit(low, side)) * np.sign(limit(high, side)) <= 0
    ]
    nearest = math.nan
    for distance, low, high, side in sorted(crossings):
        if abs(nearest - neutral) <= distance:
            break
        root = brentq(limit, low, high, args=(side,), xtol=_PRECISION * (high - low))
        if not abs(nearest - neutral) <= abs(root - neutral):
            nearest = root
    return nearest
