"""Calibration of the imputation models, on observed cells that they were not shown."""

import math
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fcs.data.arguments import Columns, Seed, check_count, check_level
from fcs.data.column import Column, LevelColumn
from fcs.diagnostics.scales import ColumnScale, HeldOut, imputed_columns, scale_of
from fcs.engine.plan.arguments import label_index
from fcs.engine.plan.specification import CLUSTER, Specification, Target, read_specification
from fcs.errors import FcsValueError, FcsWarning, listed, names_keywords
from fcs.inference.pooling.display import Displayed, WideTable
from fcs.results.imputing import check_mids, mice, resolve_seed
from fcs.results.mids import Mids, record_of

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

_FEWEST_CELLS = 10
_FIGURES = ["cells", "measure", "actual", "expected", "std.error", "bias", "rmse"]

# Two columns go missing together if they share this many gaps, and this share of all theirs.
_FEWEST_SHARED, _ALIKE = 3, 0.8


@dataclass(frozen=True, eq=False, repr=False)
class Overimputation(Displayed):
    """What `overimpute` returns. An interval runs from the `depth`-th draw to that from the top."""

    held_out: Mapping[Hashable, HeldOut]
    index: pd.Index
    depth: int
    seed: int

    @property
    def table(self) -> pd.DataFrame:
        """By column: cells, measure, actual, expected, std.error, bias and rmse.

        The measure is "coverage" of the intervals, or for a category the "agreement" of a draw
        with the truth, which is expected to equal that between two draws. ``std.error`` is that
        of actual less expected. Bias and rmse are of the draws' mean; times count in days.
        """
        rows = [
            _coverage(held, self.depth) if held.scale.levels is None else _agreement(held)
            for held in self.held_out.values()
        ]
        return WideTable(pd.DataFrame(rows, label_index(self.held_out), _FIGURES))

    def cells(self, column: Hashable) -> pd.DataFrame:
        """By row: observed, mean, low and high; for a category, observed and the share correct."""
        if column not in self.held_out:
            raise FcsValueError(f"{column!r} was not checked; {listed(self.held_out)} were.")
        held = self.held_out[column]
        if held.scale.levels is None:
            low, high = held.draws[self.depth - 1], held.draws[-self.depth]
            table = {"observed": held.truth, "mean": held.draws.mean(0), "low": low, "high": high}
        else:
            observed = held.scale.levels.take(held.truth.astype(np.intp))
            table = {"observed": observed, "correct": (held.draws == held.truth).mean(axis=0)}
        return pd.DataFrame(table, self.index[held.rows])

    def plot(self, *, figure: "FigureBase | None" = None) -> "FigureBase":
        """Draw what was observed against what was predicted, and return the figure."""
        from fcs.diagnostics.plots.checks import plot_calibration

        return plot_calibration(self.held_out, self.table, self.depth, figure)

    def _display(self) -> tuple[str, pd.DataFrame]:
        m = len(next(iter(self.held_out.values())).draws)
        return f"Overimputation: held-out cells, each imputed {m} times", self.table


def _coverage(held: HeldOut, depth: int) -> tuple[Any, ...]:
    """The truth's rank among m draws is uniform on 0 to m; a tie takes each of its ranks alike."""
    m, n = held.draws.shape
    lowest, highest = (held.draws < held.truth).sum(0), (held.draws <= held.truth).sum(0)
    within = np.minimum(highest, m - depth) - np.maximum(lowest, depth) + 1
    actual = np.mean(within.clip(0) / (highest - lowest + 1))
    expected = 1 - 2 * depth / (m + 1)
    errors = (held.draws - held.truth).mean(axis=0)
    spread = np.sqrt(expected * (1 - expected) / n)
    return n, "coverage", actual, expected, spread, errors.mean(), np.sqrt(np.mean(errors**2))


def _agreement(held: HeldOut) -> tuple[Any, ...]:
    m, n = held.draws.shape
    actual = (held.draws == held.truth).mean(axis=0)
    expected = (sum((held.draws == draw).sum(axis=0) for draw in held.draws) - m) / (m * (m - 1))
    spread = np.std(actual - expected) / np.sqrt(n)
    return n, "agreement", actual.mean(), np.mean(expected), spread, np.nan, np.nan


@names_keywords
def overimpute(
    imp: Mids,
    columns: Columns | None = None,
    *,
    m: int = 39,
    folds: int = 5,
    cells: int = 2000,
    conf_level: float = 0.9,
    seed: Seed = None,
    n_jobs: int | None = None,
    print_flag: bool = True,
) -> Overimputation:
    """Delete observed cells, impute them `m` times as `imp` would, and compare with the truth.

    Up to `cells` of each column are checked, over as many runs as it takes for none to lose more
    than one in `folds`. A deleted cell trains no model and is no donor. What is derived from it,
    goes missing with it or is its cluster's same value is deleted too. By default `columns` are
    all that have a model and 10 observed values.
    The idea is from Honaker, King and Blackwell (2011), Journal of Statistical Software 45(7).
    """
    record = record_of(check_mids(imp, "overimpute"))
    for name, count, least in (("m", m, 2), ("folds", folds, 2), ("cells", cells, _FEWEST_CELLS)):
        check_count(name, count, least)
    depth, seed = _depth(m, conf_level), resolve_seed(seed)
    if record.closed or not record.iteration:
        why = record.closed or "it has run no iteration"
        raise FcsValueError(f"overimpute cannot repeat this run, because {why}.")
    spec = read_specification(record.data, record.settings)
    labels = _checkable(imp, spec, columns)
    rng, scales = np.random.default_rng(seed), {label: scale_of(imp, label) for label in labels}
    arguments = {"m": m, "maxit": record.iteration, "n_jobs": n_jobs, "print_flag": print_flag}
    found: dict[Hashable, list[Any]] = {label: [] for label in labels}
    positions = set(spec.labels.positions(labels, "columns"))
    sets = [(units, own) for units, own in _deleted_together(spec) if positions.intersection(own)]
    for held in _split_rows(spec, sets, folds, cells, rng):
        for label, rows, arrays in _reimpute(imp, spec, held, seed=rng, **arguments):
            if label in found:
                found[label].append((rows, [scales[label].numbers(values) for values in arrays]))
    units = {spec.labels.names[at]: own for own, members in sets for at in members}
    held_out = {label: _joined(scales[label], found[label], units[label]) for label in labels}
    return Overimputation(held_out, record.data.index, depth, seed)


def _depth(m: int, conf_level: float) -> int:
    check_level("conf_level", conf_level)
    spacing = round(2 / (1 - conf_level), 6)
    if m + 1 < spacing:
        raise FcsValueError(
            f"conf_level={conf_level} needs m of at least {np.ceil(spacing) - 1:.0f}, not {m}."
        )
    return int((m + 1) / spacing)


def _checkable(imp: Mids, spec: Specification, columns: Any) -> list[Hashable]:
    chosen = imputed_columns(imp, columns)
    fit = {
        spec.labels.names[at]
        for at in spec.filled.difference(spec.passives)
        if len(_checkable_rows(spec, at)) >= _FEWEST_CELLS
    }
    unfit = [label for label in chosen if label not in fit]
    if unfit and (columns is not None or unfit == chosen):
        raise FcsValueError(
            f"overimpute cannot check {listed(unfit)}: a column needs a model of its own and "
            f"{_FEWEST_CELLS} observed values."
        )
    return [label for label in chosen if label in fit]


def _joined(scale: ColumnScale, runs: list[Any], units: np.ndarray) -> HeldOut:
    """Keep one row of each unit: a cluster's rows repeat one value, and are one check of it."""
    rows, draws = (np.concatenate(parts, axis=-1) for parts in zip(*runs, strict=True))
    order = np.unique(units[rows], return_index=True)[1]
    order = order[np.argsort(rows[order])]
    return HeldOut(scale, rows[order], scale.original[rows[order]], np.sort(draws[:, order], 0))


_HeldRows = dict[int, np.ndarray]
"""Sorted row positions, by column position."""

_ColumnSet = tuple[np.ndarray, list[int]]
"""For each row, the number of the row or cluster that it is deleted with; and the columns."""


def _checkable_rows(spec: Specification, position: int) -> np.ndarray:
    """The observed cells that a model would draw; behind a closed gate there is nothing to draw."""
    checkable = ~spec.columns[position].missing
    if position in spec.gates:
        is_open = pd.Series(np.asarray(spec.gates[position].condition.evaluate(spec.data)))
        checkable = checkable & is_open.isin([True]).to_numpy()
    return np.flatnonzero(checkable)


def _split_rows(
    spec: Specification, sets: list[_ColumnSet], folds: int, most: int, rng: np.random.Generator
) -> list[_HeldRows]:
    """Deal up to `most` cells of each column to runs, none of which loses over one of `folds`."""
    chosen: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    n_runs = 1
    for units, members in sets:
        rows = {at: _checkable_rows(spec, at) for at in members}
        present = np.unique(np.concatenate([units[own] for own in rows.values()]))
        turns = np.zeros(int(units.max()) + 1, np.intp)
        turns[present] = rng.permutation(len(present))
        chosen |= {at: (own, turns[units[own]]) for at, own in rows.items()}
        count = max(len(present), 1)
        n_runs = max(n_runs, math.ceil(min(folds, count) * min(most, count) / count))
    return [
        {at: rows[(turns < most) & (turns % n_runs == run)] for at, (rows, turns) in chosen.items()}
        for run in range(n_runs)
    ]


def _deleted_together(spec: Specification) -> Iterator[_ColumnSet]:
    """Yield the sets of columns whose cells are deleted together.

    Columns that go missing together never predict each other's gaps from observed values, so they
    must not do so for a deleted cell.
    """
    each_row = np.arange(len(spec.data))
    sets: list[tuple[np.ndarray, int | None, list[int]]] = []
    for target in (one for targets in spec.targets.values() for one in targets):
        gaps, cluster = spec.columns[target.position].missing, _shared_within(spec, target)
        alike = (own for first, by, own in sets if by == cluster and _are_alike(gaps, first))
        if (members := next(alike, None)) is None:
            sets.append((gaps, cluster, members := []))
        members += [target.position, *target.companions]
    for _, cluster, members in sets:
        units = each_row if cluster is None else pd.factorize(spec.columns[cluster].values)[0]
        yield units, members


def _are_alike(gaps: np.ndarray, others: np.ndarray) -> bool:
    shared = np.count_nonzero(gaps & others)
    return bool(shared >= max(_FEWEST_SHARED, _ALIKE * np.count_nonzero(gaps | others)))


def _shared_within(spec: Specification, target: Target) -> int | None:
    """The cluster column, if a cluster's other rows would give away the target's deleted value.

    A multilevel method that does not say so is judged by its column's values.
    """
    abilities = target.choice.method.abilities
    if "multilevel" not in abilities:
        return None
    cluster = int(np.argmax(target.codes == CLUSTER))
    if "cluster level" in abilities:
        return cluster
    by_cluster = pd.Series(spec.columns[target.position].values).groupby(
        spec.columns[cluster].values
    )
    return cluster if by_cluster.nunique().max() == 1 else None


def _reimpute(
    imp: Mids, spec: Specification, held: _HeldRows, **arguments: Any
) -> Iterator[tuple[Hashable, np.ndarray, list[Any]]]:
    """Run again without the `held` cells; yield each column's label, rows and m imputations."""
    data, settings = spec.data, spec.settings
    held = {at: _sparing_levels(spec.columns[at], rows) for at, rows in held.items()}
    own, following = np.zeros((2, *data.shape), dtype=bool)
    for position, rows in held.items():
        own[rows, position] = True
        # A passive column would otherwise hand the deleted value to other models.
        for follower in spec.lineage.followers(position):
            following[rows, follower] = True
    deleted = own | following
    reduced = data.copy()
    for position in np.flatnonzero(deleted.any(axis=0)).tolist():
        reduced.isetitem(position, data.iloc[:, position].mask(deleted[:, position]))
    given = settings.as_keywords()
    if settings.where is not None:
        given["where"] = deleted | (imp.where.to_numpy() & data.isna().to_numpy())
    with warnings.catch_warnings(action="ignore", category=FcsWarning):  # The run gave its own.
        again = record_of(mice(reduced, **given, **arguments))
    for position, rows in held.items():
        label, rows = spec.labels.names[position], rows[~following[rows, position]]
        places = np.searchsorted(again.imputed[label].rows, rows)
        yield label, rows, [values[places] for values in again.imputed[label].values]


def _sparing_levels(column: Column, rows: np.ndarray) -> np.ndarray:
    """Return those of the observed `rows` that can be deleted without losing a level of text."""
    if not isinstance(column, LevelColumn) or isinstance(column.series.dtype, pd.CategoricalDtype):
        return rows
    return rows[np.isin(column.values[rows], np.delete(column.values, rows))]
