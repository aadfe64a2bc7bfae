"""The sampler for rows in partitions: the client fits from sums, and the partitions impute.

Every task is a pure function of its inputs, so Dask can spill any result, and computes again what
a lost worker held.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.partitioned import PartitionedTraining, Question, donor_request
from fcs.backends.table import Selection, Table
from fcs.backends.visit import TableTraining
from fcs.engine.batch import Batch, Scope
from fcs.engine.partitions import tasks
from fcs.engine.partitions.donor_exchange import Claim, exchange_donors
from fcs.engine.partitions.partition import Order, PartitionChains, carry_out
from fcs.engine.partitions.planning import is_filled_with_constant
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.scheduler import ChainState, sweeps
from fcs.errors import error_context
from fcs.threads import single_threaded_blas

_DONORS = 7


class Cluster(NamedTuple):
    """The `partitions` that have rows, each one's chains in `states`, and the chains' `keys`.

    `n_training` counts each column's training rows in all partitions.
    """

    client: Client
    partitions: list[Future]
    states: list[Any]
    keys: np.ndarray
    n_training: np.ndarray


class PartitionSampler:
    """Leaves the cells on the workers, in the `states` of its `cluster`.

    Orders wait for the next question, so that drawing one column and summing for the next take
    one round trip.
    """

    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.plan, self.cluster = plan, cluster
        self._table = Table(plan.fields, len(plan.data), is_partition=True)
        self._orders: list[Order] = []
        self._claims: list[list[Any]] = []

    def advance(self, state: ChainState, n_sweeps: int, tick: Callable[[int], Any]) -> ChainState:
        plan, m = self.plan, len(state.memory)
        # The client's chains hold memory and events, but no cells.
        batch = Batch(plan, Chains(self._table, m), self.cluster.keys, copy.deepcopy(state.memory))
        derived = dataclasses.replace(state, cells={one.slots[0]: () for one in plan.derivations})
        moments = np.empty((2, n_sweeps, m, len(plan.requested)))

        def run(step: Step | Derivation, iteration: int) -> None:
            if isinstance(step, Step):
                self._fit(batch, step, iteration)
            else:
                self._orders.append(operator.methodcaller("derive", step.slots, iteration))
            tick(m * (iteration > 0))

        def refresh() -> None:
            self._orders.append(PartitionChains.refresh)

        with single_threaded_blas():
            for sweep in sweeps(plan, derived, n_sweeps, run, refresh):
                moments[:, sweep] = self._moments(self._ask(PartitionChains.moments, sum))
            events = [*batch.events, *self._ask(PartitionChains.take_events, _distinct)]
        return state.after(batch.memory, {}, moments, events)

    def _fit(self, batch: Batch, step: Step, iteration: int) -> None:
        """Fit a step's model to all partitions, and order them to draw from it."""

        def ask(question: Question, merge: Callable[[list[Any]], Any]) -> Any:
            return self._ask(operator.methodcaller("answer", stream, question), merge)

        stream, model = step.stream, None
        if not is_filled_with_constant(step):
            keys = batch.step_keys(step, iteration)
            nothing = Selection(self._table, np.arange(0), step.regression.slots)
            visit = batch.visit(step, Scope(batch.chains.everyone, nothing), keys, iteration)
            n_rows = None if step.trains_with else int(self.cluster.n_training[step.slots[0]])
            training = PartitionedTraining(TableTraining(visit, nothing), ask, n_rows)
            with error_context(step.title):
                model = step.choice.method.fit(training)
                request = donor_request(model)
            if request:
                # The request has asked for sums, so no order waits and the states are current.
                client, partitions, states = self.cluster[:3]
                keys = subkeys(keys, _DONORS)
                self._claims = [exchange_donors(client, stream, request, keys, partitions, states)]
        self._orders.append(functools.partial(_draw, stream, model, iteration))

    def _ask(
        self, question: Callable[[PartitionChains], Any], merge: Callable[[list[Any]], Any]
    ) -> Any:
        """Have the orders carried out, and merge the partitions' answers."""
        client, job = self.cluster.client, functools.partial(carry_out, self._orders, question)
        states = tasks.each(
            client, "step", job, self.cluster.partitions, self.cluster.states, *self._claims
        )
        self.cluster = self.cluster._replace(states=states)
        self._orders, self._claims = [], []
        return tasks.merged(client, tasks.picked(client, states, 1), merge)

    def _moments(self, sums: np.ndarray) -> np.ndarray:
        """Turn the sums of `PartitionChains.moments` into means and variances."""
        (count, total, squares), slots = sums, list(self.plan.requested)
        centres, scales = self._table.centres[slots], self._table.scales[slots]
        with np.errstate(all="ignore"):
            df = np.where(count > 1, count - 1, np.nan)
            variances = np.maximum(squares - total**2 / count, 0) / df
            return np.array([centres + scales * total / count, scales**2 * variances])


def _draw(
    stream: int, model: Any, iteration: int, chains: PartitionChains, claim: Any = None
) -> None:
    chains.draw(stream, model, iteration, None if claim is None else Claim(*claim).donors()[0])


def _distinct(answers: list[list[Event]]) -> list[Event]:
    return list(dict.fromkeys(event for events in answers for event in events))
