"""Sweeping new rows through models that no longer change."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.table import Selection, Table
from fcs.backends.visit import TableRecipients
from fcs.engine.batch import Batch, _Part
from fcs.engine.capacity import check_capacity
from fcs.engine.plan.rebasing import ChainTable
from fcs.engine.plan.steps import Derivation, Plan, Step
from fcs.engine.starts import chain_keys
from fcs.engine.trained import Trained
from fcs.engine.user_code import UserCode, checked
from fcs.errors import error_context

_IMPUTING = -4


class _ByChain(UserCode):
    """Tells the rules which chain's summaries of the training rows to use."""

    def _current(
        self, slots: Iterable[int], chain: Any, rows: np.ndarray | None = None
    ) -> dict[Hashable, Any]:
        table = ChainTable(super()._current(slots, chain, rows))
        table.chain = chain
        return table


class Replay(Batch):
    """The chains of `trained`, over a `plan` that was rebased from its own.

    Rows start from random training values, and take their noise from their `identities`.
    """

    def __init__(self, plan: Plan, trained: Trained, seed: int, identities: np.ndarray) -> None:
        m = len(trained.keys)
        check_capacity(plan, m)
        table = Table(plan.fields, len(plan.data), identities=identities)
        chains = Chains(table, m, np.arange(0))
        memory: list[Any] = [{} for _ in range(m)]
        super().__init__(plan, chains, 0, chain_keys(seed, range(m), _IMPUTING), memory, [])
        self._user_code = _ByChain(plan, chains)
        self._trained, self._skipped = trained, 0
        self._used: set[tuple[int, int, int]] = set()
        for slot, field in plan.fields.items():
            if slot < len(plan.columns) and len(field.rows):
                self.cells_of(slot)[:] = trained.starts(slot, self.keys, identities[field.rows])

    def cells_of(self, slot: int) -> np.ndarray:
        """The (chains, rows) cells of a field, which may be written to."""
        return self.chains.cells[:, self.table.cells_of(slot)]

    def sweep(self, maxit: int, n_kept: int = 1, keep: Callable[[], None] = lambda: None) -> None:
        """Run `maxit` iterations, and call `keep` after each of the last `n_kept`."""
        for derivation in self.plan.derivations:
            self.run(derivation, 0)
        if self._gaps_meet():
            for step in self.plan.warm_up:
                self.run(step, 0)
        else:
            # A lone gap forgets its past, so the last sweeps give what all of them would.
            self._skipped = maxit - n_kept
        for iteration in range(1, maxit - self._skipped + 1):
            for step in self.plan.sweep:
                self.run(step, iteration)
            if iteration + self._skipped > maxit - n_kept:
                keep()

    def settle(self, cells: Mapping[int, np.ndarray]) -> None:
        """Give all chains the same `cells` by slot, and then what follows from them by rule."""
        for slot, numbers in cells.items():
            self.cells_of(slot)[:] = self.plan.columns[slot].conform(numbers)
        for step in (*self.plan.derivations, *self.plan.sweep):
            if isinstance(step, Derivation):
                self.run(step, 1)
            elif step.gate:
                slot = step.regression.slot
                is_open = self._user_code.admitted(step, 0)[self.plan.fields[slot].rows]
                self.cells_of(slot)[:, ~is_open] = step.gate.otherwise

    def _gaps_meet(self) -> bool:
        """Whether a draw may depend on an earlier one."""
        steps = [step for step in self.plan.sweep if isinstance(step, Step)]
        if self.plan.derivations and any(step.posts for step in self.plan.sweep):
            return True
        rows = [self.plan.fields[slot].rows for slot in {step.regression.slot for step in steps}]
        return len(rows) > 1 and np.bincount(np.concatenate(rows)).max() > 1

    def _impute(self, step: Step, cells: Selection, iteration: int) -> Any:
        return super()._impute(step, cells, iteration + self._skipped)

    def _whole(self, step: Step, cells: Selection) -> _Part:
        return _Part(0, self.chains.everyone, cells, cells)

    def _parts(self, step: Step, rows: np.ndarray) -> Iterator[_Part]:
        is_wanted = np.zeros(self.table.n_rows, dtype=bool)
        is_wanted[rows] = True
        for members in self._trained.shares(step):
            is_open = is_wanted & self._user_code.admitted(step, members[0])
            for number, within in enumerate([group.rows for group in step.groups] or [rows]):
                if len(within) and len(wanted := within[is_open[within]]):
                    selection = Selection(self.table, wanted, step.regression.slots)
                    yield _Part(number, members, selection, selection)

    def _draw(self, step: Step, part: _Part, keys: np.ndarray, iteration: int) -> list[np.ndarray]:
        method, slot = step.choice.method, step.regression.slot
        model, events = self._trained.fit(step.stream, part.group, part.members)
        if iteration and (key := (step.stream, part.group, part.members[0])) not in self._used:
            self._used.add(key)
            self.events += events
        visit = self._visit(step, part, keys, iteration)
        recipients = TableRecipients(visit, part.recipients)
        with error_context(step.title):
            returned = method.impute(model, recipients)
            shape = recipients.n_chains, len(step.slots), recipients.n_rows
            is_block = "multivariate" in method.abilities
            values = checked(returned, shape if is_block else shape[::2]).reshape(shape)
        if not (iteration or method.copies) and recipients.column.loses_fractions(values):
            observed = self._trained.observed(slot)
            values = values.clip(observed.min(), observed.max())
        finish, rows = self._user_code.finish, part.recipients.rows
        return [
            finish(step, at, part.members, rows, values[:, j]) for j, at in enumerate(step.slots)
        ]
