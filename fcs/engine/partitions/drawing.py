"""The second half of a step: a model that was fitted on the client imputes a partition's rows."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcs.backends.visit import TableRecipients
from fcs.engine.partitions.donor_exchange import Claim
from fcs.engine.partitions.partition import Bench
from fcs.engine.partitions.planning import typical_values
from fcs.kit import DonorPool, Method, Model, Training


@dataclass(frozen=True)
class _Fitted(Method):
    """Stands in for a `method` whose `model` is drawn already.

    `donors` are each chain's scores and values, and `span` confines starting values.
    """

    method: Method
    model: Model
    donors: list[np.ndarray] | None
    span: np.ndarray | None

    def fit(self, training: Training) -> Model:
        return self.model

    def impute(self, model: Model, recipients: Any) -> np.ndarray:
        if self.donors is not None:
            by_chain = functools.partial(self._matched, model, recipients)
            return np.concatenate(list(map(by_chain, range(len(self.donors)), self.donors)))
        values = self.method.impute(model, recipients)
        if self.span is not None and recipients.column.loses_fractions(values):
            return np.rint(values.clip(*self.span))
        return values

    def _matched(
        self, model: Model, everyone: TableRecipients, k: int, donors: np.ndarray
    ) -> np.ndarray:
        """Each chain has donors of its own, and so is matched alone."""
        own, visit = slice(k, k + 1), everyone.visit
        alone = dataclasses.replace(visit, members=visit.members[own], keys=visit.keys[own])
        recipients = TableRecipients(alone, everyone.selection)
        mask = (1 << (max(donors.shape[1], recipients.n_rows) - 1).bit_length()) - 1
        ranked = recipients.backend.rank(donors[:1], mask, recipients.by_chains)
        pool = DonorPool.from_ranked(ranked, mask, donors[1])
        parameters = {name: value[own] for name, value in model.items()}
        return self.method.impute(parameters | {"pool": pool}, recipients)


def draw(
    stream: int, model: Model, iteration: int, bench: Bench, claim: list[Any] | None = None
) -> None:
    """Take a step on a partition. `claim` holds the fields of a `Claim` to donors."""
    step = bench.steps[stream]
    slot, donors, span = step.regression.slot, None, None
    observed = typical_values(bench.sample_plan, slot)
    if bench.sample_plan.columns[slot].is_constant:
        donors = [np.repeat([[0.0], observed[:1]], 2, axis=1) for _ in bench.keys]
    elif claim is not None:
        donors = Claim(*claim).donors()[0]
    elif not iteration:
        span = np.array([observed.min(), observed.max()])
    choice = dataclasses.replace(
        step.choice, method=_Fitted(step.choice.method, model, donors, span)
    )
    bench.run(dataclasses.replace(step, choice=choice), iteration)
