"""The engine for rows in partitions: the client fits from sums, and the partitions impute.

Every task is a pure function of its inputs, so Dask can spill any result, and computes again what
a lost worker held.
"""

import copy
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Client, Future

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.dask import tasks
from fcs.backends.rows import Block, Rows, Sums
from fcs.backends.table import Selection, Table
from fcs.backends.visit import TableTraining, Visit
from fcs.engine.batch import Batch
from fcs.engine.partitions import donor_exchange as dealing
from fcs.engine.partitions.drawing import draw
from fcs.engine.partitions.partition import Bench, Order, advanced
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.progress import Progress
from fcs.engine.sampler import Outcome, Position, take_steps
from fcs.threads import single_threaded_blas

_DEALING = 7
_LEAST_SPREAD = 1e-9


@dataclass(frozen=True, eq=False)
class Cluster:
    """The `partitions` that have rows, each one's chains in `states`, and the chains' `keys`.

    `n_training` counts each column's training rows in all partitions.
    """

    client: Client
    partitions: list[Future]
    states: list[Any]
    keys: np.ndarray
    n_training: np.ndarray


class RowEngine:
    """An `Engine` for one call, which leaves the cells in the `states` of its `cluster`.

    Orders wait for the next question, so that drawing one column and summing for the next take
    one round trip.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.states = cluster, cluster.states
        self._orders: list[Order] = []
        self._claims: list[list[Any]] = []

    def __call__(self, plan: Plan, start: Position, n_sweeps: int, show: bool) -> Outcome:
        m = len(start.memory)
        fitter = _Fitter(self, plan, copy.deepcopy(start.memory))
        moments = np.empty((2, n_sweeps, m, len(plan.requested)))
        with single_threaded_blas(), Progress(n_sweeps * m * len(plan.sweep), show) as progress:

            def run(step: Step | Derivation, iteration: int) -> None:
                fitter.run(step, iteration)
                progress.advance(m * (iteration > 0))

            for sweep in take_steps(plan, start, n_sweeps, run, lambda: self.order(_refresh)):
                moments[:, sweep] = fitter.moments(self.ask(Bench.moments)[0])
            events = [*fitter.events, *self.ask(Bench.take_events, _distinct)]
        return Outcome({}, fitter.memory, moments, sorted(events, key=lambda e: (e.it, e.im)))

    def order(self, order: Order, scoring: dealing.Scoring | None = None) -> None:
        """Queue an order for all partitions; with `scoring`, one that needs donors."""
        if scoring is not None:
            assert not self._orders, "Donors are scored on the state that was just summed."
            cluster = self.cluster
            self._claims = [dealing.deal(cluster.client, scoring, cluster.partitions, self.states)]
        self._orders.append(order)

    def ask(self, question: Callable[[Bench], Any], merge: Any = tasks.added) -> Any:
        """Have the orders carried out, and merge the partitions' answers."""
        client, job = self.cluster.client, functools.partial(advanced, self._orders, question)
        inputs = self.cluster.partitions, self.states, *self._claims
        self.states = tasks.each(client, "step", job, *inputs)
        self._orders, self._claims = [], []
        del inputs
        return tasks.merged(client, tasks.picked(client, self.states, 1), merge)


def _refresh(bench: Bench) -> None:
    bench.chains.refresh()


def _distinct(answers: list[list[Event]]) -> list[Event]:
    return list(dict.fromkeys(event for events in answers for event in events))


class _Fitter(Batch):
    """The client's chains, which hold memory and events, but no cells."""

    def __init__(self, engine: RowEngine, plan: Plan, memory: list[Any]) -> None:
        keys, table = engine.cluster.keys, Table(plan.fields, len(plan.data))
        chains = Chains(table, len(keys), np.arange(0))
        super().__init__(plan, chains, 0, keys, memory, [])
        self._engine = engine

    def run(self, step: Step | Derivation, iteration: int) -> None:
        if isinstance(step, Derivation):
            self._engine.order(operator.methodcaller("derive", step.slots, iteration))
            return
        method, slot = step.choice.method, step.regression.slot
        keys = subkeys(subkeys(self.keys, iteration), self.table.fields[slot].stream + step.stream)
        part = self._whole(step, Selection(self.table, np.arange(0), step.regression.slots))
        training = _Summed(self._visit(step, part, keys, iteration), self._engine, step.stream)
        if step.trains_with:
            training.n_rows = round(training.joint_crossproducts()[0, 0, 0])
        model = {} if training.column.is_constant else method.fit(training)
        scoring = None
        if (for_donors := model.pop("pool", {}).get("coefficients")) is not None:
            sides = for_donors, model["drawn"], *training.scores_scale(for_donors)
            size = method.donors  # type: ignore[attr-defined]
            scoring = dealing.Scoring(step.stream, *sides, subkeys(keys, _DEALING), size)
        self._engine.order(functools.partial(draw, step.stream, model, iteration), scoring)

    def moments(self, sums: np.ndarray) -> np.ndarray:
        """Turn the sums of `Bench.moments` into means and variances."""
        (count, total, squares), slots = sums, list(self.plan.requested)
        centres, scales = self.table.centres[slots], self.table.scales[slots]
        with np.errstate(all="ignore"):
            spread = np.maximum(squares - total**2 / count, 0) / np.where(
                count > 1, count - 1, np.nan
            )
            return np.array([centres + scales * total / count, scales**2 * spread])


class _AllChains(Chains):
    """Chains whose cross-products are the partitions', each of which downdates its own."""

    def __init__(self, chains: Chains, products: Callable[[], np.ndarray]) -> None:
        super().__init__(chains.table, len(chains.cells), chains.tracked)
        self._summed = products

    def products_without(
        self, left_out: Rows, single_precision: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._summed().copy(), np.ones(len(self.cells), dtype=bool)


class _Summed(TableTraining):
    """The training rows of all partitions, reached through their sums alone."""

    def __init__(self, visit: Visit, engine: RowEngine, stream: int) -> None:
        nothing = Selection(visit.chains.table, np.arange(0), visit.regression.slots)
        super().__init__(visit, nothing, nothing)
        self._ask = functools.partial(_asked, engine, stream)
        self._products = functools.cache(
            functools.partial(_only, self._ask, operator.methodcaller("joint_crossproducts"))
        )
        self.chains = _AllChains(visit.chains, self._products)
        self.n_rows = int(engine.cluster.n_training[visit.regression.slot])

    def level_counts(self) -> np.ndarray:
        return _only(self._ask, TableTraining.level_counts)

    def total(
        self, function: Callable[[Block], Sums], active: np.ndarray | slice = slice(None)
    ) -> Sums:
        return self._ask(operator.methodcaller("total", function, active))

    def expect_many_passes(self) -> None:
        pass

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        """Scores stay with their rows, so here the coefficients stand for them."""
        return coefficients

    def donors(self, scores: np.ndarray, **how: Any) -> Any:
        return {"coefficients": scores}

    def scores_scale(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each chain's scores."""
        q = self.n_coefficients
        moments = (self._products()[:, :q, :q] * coefficients[:, None]).sum(axis=2) / self.n_rows
        variances = (moments * coefficients).sum(axis=1) - moments[:, 0] ** 2
        return moments[:, 0], np.sqrt(np.maximum(variances, _LEAST_SPREAD**2))


def _asked(engine: RowEngine, stream: int, question: Callable[[TableTraining], Sums]) -> Sums:
    return engine.ask(functools.partial(_of_training, stream, question))


def _only(ask: Callable[..., Sums], question: Callable[[TableTraining], np.ndarray]) -> np.ndarray:
    return ask(question)[0]


def _of_training(
    stream: int, question: Callable[[TableTraining], Any], bench: Bench
) -> Sums | None:
    training = bench.sides(stream)[0]
    if not training.n_rows:
        return None
    answer = question(training)
    return answer if isinstance(answer, tuple) else (answer,)
