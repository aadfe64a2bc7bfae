"""The models of a finished run, each fitted once to its chains' completed tables."""

import dataclasses
import functools
import threading

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.table import Table
from fcs.engine.batch import Batch, Fitted, Scope, chain_keys
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.rebasing import Rebaser
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.record import Record
from fcs.errors import FcsValueError
from fcs.kit import Method, Model, Recipients, Training
from fcs.threads import single_threaded_blas

_FITTING = -3
_LEAST_SWEEPS, _LEAST_POINT_SWEEPS = 5, 10


class TrainedModels:
    """What draws new rows from a `record`, or with `point` what predicts them.

    A model is fitted when it is first asked for, from its own random stream and a cold start, so
    it does not depend on which were asked for before.
    """

    def __init__(self, record: Record, point: bool) -> None:
        plan = build_plan(record.data, record.settings, for_new_rows=True)
        _check_methods(plan)
        self.plan = plan = _predicting(plan) if point else plan
        self.m, self.point = record.m, point
        self.maxit = max(record.iteration, _LEAST_POINT_SWEEPS if point else _LEAST_SWEEPS)
        chains = Chains(Table(plan.fields, len(plan.data)), record.m)
        self._batch = batch = Batch(plan, chains, chain_keys(record.seed, range(self.m), _FITTING))
        self._fits: dict[tuple[int, int, int], tuple[Fitted, list[Event]]] = {}
        self._lock = threading.Lock()
        self.observed = functools.cache(batch.observed)
        known = record.state(plan).cells
        for slot in plan.fields.keys() & range(len(plan.columns)):
            batch.start(slot, known.get(slot, ()), keys=subkeys(batch.keys, -1 - slot))
        for derivation in plan.derivations:
            if derivation.slots[0] not in known:
                batch.run(derivation, 0)
        self.rebaser = Rebaser(plan, chains.current, record.m)

    def fitted(self, stream: int, scope: Scope) -> tuple[Fitted, list[Event]]:
        """The model for a scope of the step with a `stream`, and what its fit logged."""
        key = stream, scope.group, int(scope.members[0])
        if key not in self._fits:
            with self._lock, single_threaded_blas():
                if key not in self._fits:
                    self._fits[key] = self._fit(self.plan.steps_by_stream[stream], scope)
        return self._fits[key]

    def _fit(self, step: Step, scope: Scope) -> tuple[Fitted, list[Event]]:
        batch, regression = self._batch, step.regression
        scope = scope._replace(rows=batch.admitted_rows(step, scope.members[0])[scope.group])
        keys = subkeys(subkeys(batch.keys, step.stream), scope.group)
        batch.events, batch.memory = [], [{} for _ in keys]
        draw = batch.fit(step, scope, batch.visit(step, scope, keys, 1)).draw
        # The run itself has given the warnings of the columns that it imputed.
        is_news = not regression.column.n_missing
        events = [event._replace(it=0, warn=event.warn and is_news) for event in batch.events]
        return Fitted(draw, functools.partial(self.observed, regression.slot), True), events


def _check_methods(plan: Plan) -> None:
    for step in plan.sweep:
        if isinstance(step, Step) and "new rows" not in step.choice.method.abilities:
            needs_all = step.choice.method.learns_from_recipients
            cure = "run mice again" if needs_all else "mark them in ignore"
            raise FcsValueError(
                f"{step.title} cannot impute new rows. Append them to the data instead, and "
                f"{cure}; or use a method that has the ability 'new rows'."
            )


@dataclasses.dataclass(frozen=True)
class _PointPredictions(Method):
    """Imputes the point predictions of `method`."""

    method: Method

    def fit(self, training: Training) -> Model:
        return self.method.fit_mean(training)

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        return self.method.predict_mean(model, recipients)

    impute = predict_mean


def imputes_mean(method: Method) -> bool:
    return type(method).impute is type(method).predict_mean


def _predicting(plan: Plan) -> Plan:
    """Let the methods that can give a conditional mean do so, which is quicker than many draws."""

    def converted(step: Step | Derivation) -> Step | Derivation:
        if isinstance(step, Derivation) or "point prediction" not in step.choice.method.abilities:
            return step
        regression = step.regression
        if step.posts or regression.limits or regression.companions or regression.column.n_levels:
            return step
        return step.with_method(_PointPredictions(step.choice.method))

    warm_up, sweep = (tuple(map(converted, steps)) for steps in (plan.warm_up, plan.sweep))
    return dataclasses.replace(plan, warm_up=warm_up, sweep=sweep)
