"""Each chain's models, fitted once to its completed table."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu import draw_kernels
from fcs.backends.table import Selection, Table
from fcs.backends.visit import TableTraining
from fcs.engine.batch import Batch, _Part
from fcs.engine.plan.steps import Event, Plan, Step
from fcs.engine.starts import Known, chain_keys, random_values
from fcs.errors import FcsValueError, error_context
from fcs.kit import Model
from fcs.threads import single_threaded_blas

_FITTING = -3


class Fit(NamedTuple):
    """A model, and what was logged while it was fitted."""

    model: Model
    events: tuple[Event, ...]


class Trained(Batch):
    """The `m` chains of a finished run, whose cells never change again.

    A model is fitted when it is first asked for, from its own random stream and a cold start, so
    it does not depend on which were asked for before.
    """

    def __init__(self, plan: Plan, known: Known, seed: int, m: int) -> None:
        table = Table(plan.fields, len(plan.data))
        chains = Chains(table, m, np.arange(0))
        super().__init__(plan, chains, 0, chain_keys(seed, range(m), _FITTING), [], [])
        self.steps = {s.stream: s for s in (*plan.warm_up, *plan.sweep) if isinstance(s, Step)}
        self._fits: dict[tuple[int, int, int], Fit] = {}
        self._observed: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        for slot, field in plan.fields.items():
            if slot < len(plan.columns) and len(field.rows):
                self._restore(slot, known.get(slot, ()))
        for derivation in plan.derivations:
            if len(plan.fields[derivation.slots[0]].rows) and derivation.slots[0] not in known:
                self.run(derivation, 0)

    def _restore(self, slot: int, known: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        rows = self.plan.fields[slot].rows
        cells = np.full((len(self.keys), len(rows)), np.nan)
        for own_rows, numbers in known:
            cells[:, np.isin(rows, own_rows)] = numbers[:, np.isin(own_rows, rows)]
        if (unknown := np.isnan(cells)).any():
            cells[unknown] = self.starts(slot, self.keys, rows)[unknown]
        self.chains.cells[:, self.table.cells_of(slot)] = cells

    def observed(self, slot: int) -> np.ndarray:
        """The values of a column that may train a model."""
        if slot not in self._observed:
            self._observed[slot] = self.plan.columns[slot].values[self.plan.training_rows(slot)]
        return self._observed[slot]

    def starts(self, slot: int, keys: np.ndarray, identities: np.ndarray) -> np.ndarray:
        """Draw (chains, rows) values from those."""
        return random_values(self.observed(slot), draw_kernels.subkeys(keys, -1 - slot), identities)

    def fit(self, stream: int, group: int, members: np.ndarray) -> Fit:
        """The model of the step with a `stream`, in a group, for one of its `shares` of chains."""
        key = stream, group, int(members[0])
        if key not in self._fits:
            with self._lock, single_threaded_blas():
                if key not in self._fits:
                    self._fits[key] = self._fit(self.steps[stream], group, members)
        return self._fits[key]

    def _fit(self, step: Step, group: int, members: np.ndarray) -> Fit:
        regression = step.regression
        is_known = self.plan.training_rows(regression.slot)
        rows = np.flatnonzero(is_known & self._user_code.admitted(step, members[0]))
        if step.groups:
            rows = np.intersect1d(rows, step.groups[group].rows, assume_unique=True)
        if not len(rows):
            scope = f"group {step.groups[group].name}" if step.groups else "the rows of its only_if"
            raise FcsValueError(
                f"Column {regression.column.label!r} was never observed in {scope}, so it has no "
                "model there. Merge groups, or widen the condition."
            )
        selection = Selection(self.table, rows, regression.slots)
        keys = draw_kernels.subkeys(draw_kernels.subkeys(self.keys, step.stream), group)
        self.events, self.memory = [], [{} for _ in keys]
        visit = self._visit(step, _Part(group, members, selection, selection), keys, 1)
        with error_context(step.title):
            model = step.choice.method.fit(TableTraining(visit, selection))
        # The run itself has given the warnings of the columns that it imputed.
        is_news = not regression.column.n_missing
        return Fit(model, tuple(e._replace(it=0, warn=e.warn and is_news) for e in self.events))

    def shares(self, step: Step) -> Iterator[np.ndarray]:
        """The sets of chains that a step draws together: behind a gate, one at a time."""
        everyone = self.chains.everyone
        return iter(everyone[:, None] if step.gate else [everyone])
