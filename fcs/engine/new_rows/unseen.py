"""New rows with a level that the training rows never had."""

import zlib
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fcs.backends.cpu.draw_kernels import subkeys, uniforms
from fcs.data.column import Column
from fcs.engine.new_rows.identities import identities
from fcs.engine.new_rows.models import Models
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.replay import Replay
from fcs.errors import FcsValueError, listed
from fcs.threads import single_threaded_blas

_STAND_INS = -5


def unseen_rows(column: Column) -> np.ndarray:
    """The rows whose observed value was read as missing, since training has no code for it."""
    if not (column.n_levels and column.n_missing):
        return np.arange(0)
    return np.flatnonzero(column.missing & column.series.notna().to_numpy())


def unseen_cells(read: Mapping[int, Column]) -> dict[int, np.ndarray]:
    """Those rows by slot, for the columns that have any."""
    return {slot: rows for slot, column in read.items() if len(rows := unseen_rows(column))}


def imputed_cells(
    replay: Replay, slot: int, unseen: Mapping[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of a slot's real gaps, and their (chains, rows) values."""
    rows, cells = replay.plan.fields[slot].rows, replay.cells_of(slot)
    if slot not in unseen:
        return rows, cells
    is_gap = ~np.isin(rows, unseen[slot])
    return rows[is_gap], cells[:, is_gap]


class _WithStandIns(Replay):
    """In each chain, an unseen level takes the effects of one random training level.

    All its rows share that level, so the doubt about it shows between the imputations.
    """

    def __init__(
        self,
        plan: Plan,
        models: Models,
        seed: int,
        row_numbers: np.ndarray,
        unseen: Mapping[int, np.ndarray],
    ) -> None:
        super().__init__(plan, models.trained, seed, row_numbers)
        self._stand_ins = {}
        for slot, rows in unseen.items():
            column, keys = plan.columns[slot], subkeys(subkeys(self.keys, _STAND_INS), slot)
            which, levels = pd.factorize(column.series.iloc[rows])
            names = np.array([zlib.crc32(str(level).encode()) for level in levels])
            codes = np.floor(uniforms(keys, names) * column.n_levels)[:, which]
            self._stand_ins[slot] = np.searchsorted(plan.fields[slot].rows, rows), codes
            self._hold(slot)

    def _hold(self, slot: int) -> None:
        places, codes = self._stand_ins[slot]
        self.cells_of(slot)[:, places] = codes

    def run(self, step: Step | Derivation, iteration: int) -> None:
        super().run(step, iteration)
        for slot in self._stand_ins.keys() & step.slots:
            self._hold(slot)


def run_keeping_levels(
    models: Models,
    frame: pd.DataFrame,
    read: Mapping[int, Column],
    unseen: Mapping[int, np.ndarray],
    seed: int,
    maxit: int,
    labels: pd.Index | None,
    point: bool,
) -> Replay:
    """Like `Models.run`, where the cells in the `unseen` rows of some slots are no real gaps.

    A point prediction averages over the training levels, as it does for a missing one.
    """
    if not unseen:
        return models.run(frame, read, seed, maxit, labels)
    plan = models.rebaser.over(frame, read, only_gaps=True)
    events = [_event(plan, slot, unseen) for slot in unseen]
    if point:
        replay = models.run(frame, read, seed, maxit, labels)
    else:
        row_numbers = identities([read[slot].values for slot in models.rebaser.slots], labels)
        replay = _WithStandIns(plan, models, seed, row_numbers, unseen)
        with single_threaded_blas():
            replay.sweep(maxit)
    replay.events += events
    return replay


def _event(plan: Plan, slot: int, unseen: Mapping[int, np.ndarray]) -> Event:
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
