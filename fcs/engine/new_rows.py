"""Sweeping new rows through models that no longer change."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys, uniforms
from fcs.backends.table import Table
from fcs.backends.visit import Visit
from fcs.data.column import Column
from fcs.engine.batch import Batch, Fitted, Scope, chain_keys
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.scheduler import ChainState, sweeps
from fcs.engine.trained import TrainedModels, imputes_mean
from fcs.errors import FcsValueError, listed
from fcs.threads import single_threaded_blas

_IMPUTING, _STAND_INS = -4, -5
_POINT_DRAWS = 100


class NewRows:
    """The chains of `models` over a `frame`, whose columns have been `read` by slot.

    Rows are told apart by their values and any `labels`. A level that the training rows never had
    is read as missing, but with `keeps_unseen` it is no real gap.
    """

    def __init__(
        self,
        models: TrainedModels,
        frame: pd.DataFrame,
        read: Mapping[int, Column],
        seed: int,
        labels: pd.Index | None,
        keeps_unseen: bool = True,
    ) -> None:
        self._models = models
        self._plan = plan = models.rebaser.over(frame, read, only_gaps=True)
        self._steps = [step for step in plan.sweep if isinstance(step, Step)]
        found = {at: unseen_rows(one) for at, one in read.items() if keeps_unseen}
        self._unseen = {at: rows for at, rows in found.items() if len(rows)}
        self._unseen_events = [_unseen_event(plan, slot, self._unseen) for slot in self._unseen]
        check_capacity(plan, models.m)
        values = [read[slot].values for slot in models.rebaser.slots] or [np.zeros(len(frame))]
        table = Table(plan.fields, len(frame), identities=_identities(values, labels))
        keys = chain_keys(seed, range(models.m), _IMPUTING)
        self._batch = Batch(plan, Chains(table, models.m), keys)
        self._reported: set[tuple[int, int, int]] = set()
        # A point prediction averages over the training levels, as it does for a missing one.
        self._stand_ins = {} if models.point else {at: self._stand_in(at) for at in self._unseen}
        for slot in models.rebaser.slots:
            if len(plan.fields[slot].rows):
                self._batch.start(slot, (), models.observed(slot), subkeys(keys, -1 - slot))
                self._hold(slot)

    def impute(self, maxit: int) -> list[Event]:
        """Run `maxit` iterations, and return what they logged."""
        with single_threaded_blas():
            if self._models.point:
                self._settle(self._averages(maxit))
            else:
                list(self._sweeps(maxit, 1))
        events = [*self._batch.events, *self._unseen_events]
        return sorted(events, key=lambda event: (event.it, event.im))

    def cells(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of a slot's real gaps, and their (chains, rows) values."""
        rows, cells = self._plan.fields[slot].rows, self._batch.cells_of(slot)
        if slot not in self._unseen:
            return rows, cells
        is_gap = ~np.isin(rows, self._unseen[slot])
        return rows[is_gap], cells[:, is_gap]

    def _sweeps(self, maxit: int, n_kept: int) -> Iterator[int]:
        """Run `maxit` iterations, and pause after each of the last `n_kept`."""
        # With one missing value in a row, its draw does not depend on earlier sweeps.
        is_dependent = self._gaps_meet()
        skipped = 0 if is_dependent else maxit - n_kept
        state = ChainState(0, [], iteration=skipped, is_started=not is_dependent)
        for sweep in sweeps(self._plan, state, maxit - skipped, self._run):
            if skipped + sweep >= maxit - n_kept:
                yield sweep

    def _gaps_meet(self) -> bool:
        """Whether a draw may depend on an earlier one."""
        plan = self._plan
        if plan.derivations and any(step.posts for step in plan.sweep):
            return True
        rows = [plan.fields[slot].rows for slot in {step.regression.slot for step in self._steps}]
        return len(rows) > 1 and np.bincount(np.concatenate(rows)).max() > 1

    def _run(self, step: Step | Derivation, iteration: int) -> None:
        def fit(step: Step, scope: Scope, visit: Visit) -> Fitted:
            fitted, events = self._models.fitted(step.stream, scope)
            key = step.stream, scope.group, scope.members[0]
            if iteration and key not in self._reported:
                self._reported.add(key)
                self._batch.events += events
            return fitted

        self._batch.run(step, iteration, fit)
        for slot in step.slots:
            self._hold(slot)

    def _stand_in(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """In each chain, an unseen level takes the effects of one random training level.

        All its rows share that level, so the doubt about it shows between the imputations.
        """
        column, rows = self._plan.columns[slot], self._unseen[slot]
        keys = subkeys(subkeys(self._batch.keys, _STAND_INS), slot)
        which, levels = pd.factorize(column.series.iloc[rows])
        names = np.array([zlib.crc32(str(level).encode()) for level in levels])
        codes = np.floor(uniforms(keys, names) * column.n_levels)[:, which]
        return np.searchsorted(self._plan.fields[slot].rows, rows), codes

    def _hold(self, slot: int) -> None:
        if slot in self._stand_ins:
            places, codes = self._stand_ins[slot]
            self._batch.cells_of(slot)[:, places] = codes

    def _averages(self, maxit: int) -> dict[int, np.ndarray]:
        """By slot, each cell's mean over chains and later sweeps, or its commonest level."""
        batch, m = self._batch, self._models.m
        is_exact = all(imputes_mean(step.choice.method) for step in self._steps)
        n_kept = 1 if is_exact else -(-_POINT_DRAWS // m)
        fields = {slot: self._plan.fields[slot] for step in self._steps for slot in step.slots}
        totals = {at: np.zeros((one.n_levels or 1, len(one.rows))) for at, one in fields.items()}
        for slot, field in fields.items():
            if not field.n_levels:  # What is left of a random start would be error.
                batch.cells_of(slot)[:] = batch.table.centres[slot]
        for _ in self._sweeps(maxit + n_kept - 1, n_kept):
            for slot, total in totals.items():
                for numbers in batch.cells_of(slot):
                    if fields[slot].n_levels:
                        total[numbers.astype(np.intp), np.arange(len(numbers))] += 1
                    else:
                        total += numbers
        return {
            slot: total.argmax(axis=0) if fields[slot].n_levels else total[0] / (m * n_kept)
            for slot, total in totals.items()
        }

    def _settle(self, cells: Mapping[int, np.ndarray]) -> None:
        """Give all chains the same `cells` by slot, and then what follows from them by rule."""
        plan, batch = self._plan, self._batch
        for slot, numbers in cells.items():
            batch.cells_of(slot)[:] = plan.columns[slot].conform(numbers)
        for step in (*plan.derivations, *plan.sweep):
            if isinstance(step, Derivation):
                batch.run(step, 1)
            elif step.gate:
                slot = step.regression.slot
                is_open = batch.user_code.admitted(step, 0)[plan.fields[slot].rows]
                batch.cells_of(slot)[:, ~is_open] = step.gate.otherwise


def _identities(values: list[np.ndarray], index: pd.Index | None) -> np.ndarray:
    """Hash each row's `values`, its label, and the number of rows before it that share both.

    Keyed by its position instead, every row of a stream of one-row calls would get the same noise;
    keyed by its values alone, so would all the equal rows of a table of categories.
    """
    matrix = np.array(values) + 0.0
    matrix[np.isnan(matrix)] = np.inf
    hashes = subkeys(matrix.view(np.uint64).ravel(), 0).reshape(matrix.shape)
    hashes *= subkeys(np.arange(len(matrix), dtype=np.uint64), 0)[:, None] | np.uint64(1)
    combined = hashes.sum(axis=0)
    if index is not None:
        is_whole = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iu"
        labels = index if is_whole else pd.util.hash_pandas_object(index)
        combined += subkeys(labels.to_numpy().astype(np.uint64), 1)
    if len(combined) > 1 and not np.diff(np.sort(combined)).all():
        combined += pd.Series(combined).groupby(combined, sort=False).cumcount().to_numpy("uint64")
    # The kernels double a row's number, which must stay within a signed integer.
    return (subkeys(combined, 2) >> np.uint64(3)).astype(np.int64)


def unseen_rows(column: Column) -> np.ndarray:
    """The rows whose observed value was read as missing, since training has no code for it."""
    if not (column.n_levels and column.n_missing):
        return np.arange(0)
    return np.flatnonzero(column.missing & column.series.notna().to_numpy())


def _unseen_event(plan: Plan, slot: int, unseen: Mapping[int, np.ndarray]) -> Event:
    """Warn only where an imputation rests on the level. Refuse a rule, which needs the real one."""
    column, rows, is_used = plan.columns[slot], unseen[slot], False
    levels = listed(column.series.iloc[rows].unique().tolist())
    terms = [one for one in plan.derivations if one.column is None and slot in one.reads]
    sources = {slot}.union(*(term.slots for term in terms))
    for step in plan.sweep:
        target = step.slots[0]
        gaps = np.setdiff1d(plan.fields[target].rows, unseen.get(target, ()))
        if step in terms or sources.isdisjoint(step.reads) or not np.isin(rows, gaps).any():
            continue
        if isinstance(step, Derivation) or slot in step.constraints:
            raise FcsValueError(
                f"Column {column.label!r} has {levels}, which the training rows never had, and the "
                f"rule for column {plan.columns[target].label!r} reads it. Recode the level, fill "
                "that column in those rows, or pass unseen='missing'."
            )
        is_used = True
    why = f"has {levels}, which the training rows never had. It is kept"
    if is_used:
        why += ", and gaps in those rows are imputed without knowing its effect"
    return Event(0, 0, column.label, "unseen", why, warn=is_used)
