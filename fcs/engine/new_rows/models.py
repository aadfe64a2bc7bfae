"""The models of a finished run, ready for other rows."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.engine.new_rows import points
from fcs.engine.new_rows.identities import identities
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.rebasing import Rebaser
from fcs.engine.plan.steps import Plan, Step
from fcs.engine.record import Record
from fcs.engine.replay import Replay
from fcs.engine.trained import Trained
from fcs.errors import FcsValueError
from fcs.io.placeholders import check_present
from fcs.results.mids import Mids
from fcs.results.running import known_cells
from fcs.threads import single_threaded_blas

_LEAST_SWEEPS, _LEAST_POINT_SWEEPS = 5, 10


class Models:
    """What draws new rows from a `record`, or with `point` what predicts them."""

    def __init__(self, record: Record, point: bool) -> None:
        _check_reusable(record)
        plan = build_plan(record.data, record.settings, for_new_rows=True)
        _check_methods(plan)
        self.plan, self._point = points.predicting(plan) if point else plan, point
        self.maxit = max(record.iteration, _LEAST_POINT_SWEEPS if point else _LEAST_SWEEPS)
        self.trained = Trained(self.plan, known_cells(record, self.plan), record.seed, record.m)
        self.rebaser = Rebaser(self.plan, self.trained.chains.current, record.m)

    def run(
        self,
        frame: pd.DataFrame,
        read: Mapping[int, Column],
        seed: int,
        maxit: int,
        labels: pd.Index | None,
    ) -> Replay:
        """Impute `frame`, whose rows are told apart by their values and any `labels`."""
        plan = self.rebaser.over(frame, read, only_gaps=True)
        values = [read[slot].values for slot in self.rebaser.slots] or [np.zeros(len(frame))]
        replay = Replay(plan, self.trained, seed, identities(values, labels))
        with single_threaded_blas():
            if self._point:
                points.settle_on_points(replay, maxit)
            else:
                replay.sweep(maxit)
        return replay


_kept: WeakKeyDictionary[Mids, dict[bool, Models]] = WeakKeyDictionary()


def models_of(imp: Mids, point: bool) -> Models:
    """The models of a run, which are kept for as long as the run is."""
    own = _kept.setdefault(imp, {})
    if point not in own:
        own[point] = Models(imp._record, point)
    return own[point]


def _check_reusable(record: Record) -> None:
    if record.closed:
        raise FcsValueError(
            f"This run has no models for new rows, because {record.closed}. Call impute on the "
            "run as fcs.mice returned it."
        )
    if record.settings.substantive is not None:
        raise FcsValueError(
            "A run with substantive= cannot impute new rows. Run mice without it for that."
        )
    check_present(record.settings)
    if record.imputed and not record.is_started:
        raise FcsValueError("This run holds only starting values (maxit=0). Iterate it first.")


def _check_methods(plan: Plan) -> None:
    for step in plan.sweep:
        if isinstance(step, Step) and "new rows" not in step.choice.method.abilities:
            needs_all = step.choice.method.learns_from_recipients
            cure = "run mice again" if needs_all else "mark them in ignore"
            raise FcsValueError(
                f"{step.title} cannot impute new rows. Append them to the data instead, and "
                f"{cure}; or use a method that has the ability 'new rows'."
            )
