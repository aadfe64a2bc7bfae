"""Deleting observed cells from a run's data, and imputing them by the same models."""

import dataclasses
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.engine.plan.checks import sparing_levels
from fcs.engine.plan.predictors import CLUSTER
from fcs.engine.plan.specification import Specification, Target
from fcs.errors import FcsWarning
from fcs.results.imputing import mice
from fcs.results.mids import Mids, record_of

Rows = dict[int, np.ndarray]
"""Sorted row positions, by column position."""

# Two columns go missing together if they share this many gaps, and this share of all theirs.
_FEWEST_SHARED, _ALIKE = 3, 0.8


def checkable_rows(spec: Specification, position: int) -> np.ndarray:
    """The observed cells that a model would draw; behind a closed gate there is nothing to draw."""
    checkable = ~spec.columns[position].missing
    if position in spec.gates:
        is_open = pd.Series(np.asarray(spec.gates[position].condition.evaluate(spec.data)))
        checkable = checkable & is_open.isin([True]).to_numpy()
    return np.flatnonzero(checkable)


def split_rows(
    spec: Specification, positions: Sequence[int], folds: int, most: int, rng: np.random.Generator
) -> list[Rows]:
    """Deal up to `most` cells of each column to runs, none of which loses over one of `folds`."""
    chosen: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    n_runs = 1
    for units, members in _deleted_together(spec):
        if not set(members).isdisjoint(positions):
            rows = {at: checkable_rows(spec, at) for at in members}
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


def deletion_units(spec: Specification) -> dict[Hashable, np.ndarray]:
    """By column, the number of the row or cluster that each cell is deleted with."""
    names = spec.labels.names
    return {names[at]: units for units, members in _deleted_together(spec) for at in members}


def _deleted_together(spec: Specification) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yield sets of columns, each with the number of the row or cluster that it is deleted by.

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


def reimputed(
    imp: Mids, spec: Specification, held: Rows, **arguments: Any
) -> Iterator[tuple[Hashable, np.ndarray, list[Any]]]:
    """Run again without the `held` cells; yield each column's label, rows and m imputations."""
    data, settings = spec.data, spec.settings
    held = {at: sparing_levels(spec.columns[at], rows) for at, rows in held.items()}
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
    given = {one.name: getattr(settings, one.name) for one in dataclasses.fields(settings)}
    given.update(given.pop("options"))
    if settings.where is not None:
        given["where"] = deleted | (imp.where.to_numpy() & data.isna().to_numpy())
    with warnings.catch_warnings(action="ignore", category=FcsWarning):  # The run gave its own.
        again = record_of(mice(reduced, **given, **arguments))
    for position, rows in held.items():
        label, rows = spec.labels.names[position], rows[~following[rows, position]]
        places = np.searchsorted(again.imputed[label].rows, rows)
        yield label, rows, [values[places] for values in again.imputed[label].values]
