"""Running a plan's steps for one batch of chains."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError
from fcs.plan.rules import blaming, in_row_order
from fcs.plan.steps import Derivation, Event, Plan, Post, Step
from fcs.tables.chains import Chains
from fcs.tables.draw_kernels import subkeys
from fcs.tables.table import Selection
from fcs.tables.visit import Recipients, Training, Visit

Memory = dict[str, dict[str, Any]]
"""What one chain's methods carry from visit to visit, by step and group."""


class _Part(NamedTuple):
    """A share of a step: some chains, some of the column's cells, and their training rows."""

    group: int
    members: np.ndarray
    places: np.ndarray | slice
    training: Selection
    recipients: Selection


class Batch:
    """Chains in lockstep. `first` numbers the first of them, and `keys` seed each one."""

    def __init__(
        self, plan: Plan, chains: Chains, first: int, keys: np.ndarray, memory: list[Memory]
    ) -> None:
        self.plan, self.chains, self.table = plan, chains, chains.table
        self.first, self.keys, self.memory = first, keys, memory
        self.events: list[Event] = []

    def run(self, step: Step | Derivation, iteration: int) -> None:
        """Take one step; iteration 0 is the drawing of starting values, and logs nothing."""
        if isinstance(step, Derivation):
            self._derive(step, strict=iteration > 0)
        else:
            self._impute(step, iteration)

    def _cells(self, key: Hashable, slot: int, slots: np.ndarray) -> Selection:
        """Select the rows of a field's cells, with all that a write or a model reads."""
        tracked = self.chains.tracked
        return self.table.select(
            key, lambda: self.table.fields[slot].rows, tracked if len(tracked) else slots
        )

    def _impute(self, step: Step, iteration: int) -> None:
        regression, everyone = step.regression, self.chains.everyone
        slots = np.append(regression.predictors, regression.slot)
        cells = self._cells((step.stream, "cells"), regression.slot, slots)
        keys = subkeys(subkeys(self.keys, iteration), step.stream)
        if step.groups or step.gate:
            values = np.full(
                (len(everyone), len(cells.rows)), (step.gate and step.gate.otherwise) or 0.0
            )
            for part in self._parts(step, cells.rows, slots):
                drawn = self._draw(step, part, subkeys(keys, part.group), iteration)
                values[part.members[:, None], part.places] = drawn
        else:
            training = self.table.select(
                (step.stream, "training"),
                lambda: np.flatnonzero(self.plan.training_rows(regression.slot)),
                slots,
            )
            whole = _Part(0, everyone, slice(None), training, cells)
            values = self._draw(step, whole, keys, iteration)
        self.chains.write(regression.slot, cells, values)

    def _parts(self, step: Step, rows: np.ndarray, slots: np.ndarray) -> Iterator[_Part]:
        """Split a step by group, and behind a gate also by chain."""
        column, n_rows = step.regression.column, self.table.n_rows
        observed = self.plan.training_rows(step.regression.slot)
        place = np.full(n_rows, -1)
        place[rows] = np.arange(len(rows))
        everyone = self.chains.everyone
        for members in everyone[:, None] if step.gate else [everyone]:
            is_open = np.ones(n_rows, dtype=bool)
            if step.gate:
                with blaming(f"only_if for column {column.label!r}"):
                    is_open = step.gate.holds(
                        self._current(step.gate.condition.sources, members[0])
                    )
            for number, group in enumerate(step.groups or [None]):
                within = (
                    np.flatnonzero(is_open) if group is None else group.rows[is_open[group.rows]]
                )
                wanted, known = within[place[within] >= 0], within[observed[within]]
                if len(wanted) and not len(known):
                    scope = f"group {group.name}" if group else "the rows that only_if admits"
                    raise FcsValueError(
                        f"Column {column.label!r} has cells to impute but no observed value in "
                        f"{scope}. Merge groups or widen the condition."
                    )
                if len(wanted):
                    training, recipients = (
                        Selection(self.table, r, slots) for r in (known, wanted)
                    )
                    yield _Part(number, members, place[wanted], training, recipients)

    def _draw(self, step: Step, part: _Part, keys: np.ndarray, iteration: int) -> np.ndarray:
        column, choice = step.regression.column, step.choice
        scope = f"within {step.groups[part.group].name} " if step.groups else ""

        def record(chain: int, message: str, warn: bool) -> None:
            if iteration:
                number = self.first + chain + 1
                self.events.append(
                    Event(iteration, number, column.label, choice.name, scope + message, warn)
                )

        name = f"{column.label!r}/{choice.name}/{step.stream}/{part.group}"
        memory = [self.memory[k].setdefault(name, {}) if iteration else {} for k in part.members]
        visit = Visit(
            self.chains, part.members, step.regression, keys[part.members], memory, record
        )
        n_training, n_recipients = len(part.training.rows), len(part.recipients.rows)
        subtracts = (
            len(self.chains.tracked) > 0
            and isinstance(part.places, slice)
            and n_recipients == column.n_missing == self.table.n_rows - n_training
            and n_recipients <= n_training
        )
        origin = (
            f" (from {choice.origin})"
            if not choice.origin.startswith("fcs.") and choice.origin
            else ""
        )
        with blaming(f"Method {choice.name!r}{origin} of column {column.label!r}"):
            training = Training(visit, part.training, part.recipients if subtracts else None)
            recipients = Recipients(visit, part.recipients)
            values = choice.method.impute(choice.method.fit(training), recipients)
            values = _checked(values, (len(part.members), n_recipients))
            if not step.post or column.n_levels:
                values = column.conform(values)
        if step.post:
            values = self._post(
                step.post, step.regression.slot, part.members, recipients.selection.rows, values
            )
        return values

    def _current(
        self, slots: Iterable[int], chain: int, rows: np.ndarray | None = None
    ) -> dict[Hashable, Any]:
        """One chain's columns by label, as expressions and users' functions see them."""
        columns = self.plan.columns
        return {
            columns[slot].label: columns[slot].natural(self.chains.current(slot, chain, rows))
            for slot in slots
        }

    def _post(
        self, post: Post, slot: int, members: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        column, index = self.plan.columns[slot], self.plan.data.index[rows]
        edited = []
        with blaming(f"post for column {column.label!r}"):
            for chain, numbers in zip(members, values, strict=True):
                given = pd.Series(column.natural(numbers), index, name=column.label, copy=True)
                returned = post(given, functools.partial(self._frame, slot, chain, rows, given))
                edited.append(column.encode(in_row_order(returned, index)))
            return column.conform(_checked(edited, values.shape))

    def _frame(self, slot: int, chain: int, rows: np.ndarray, values: pd.Series) -> pd.DataFrame:
        frame = self.plan.data.take(rows)
        slots = [
            at for at, field in self.table.fields.items() if at < frame.shape[1] and len(field.rows)
        ]
        for at, current in zip(slots, self._current(slots, chain, rows).values(), strict=True):
            frame.isetitem(at, values.array.copy() if at == slot else current)
        return frame

    def _derive(self, step: Derivation, strict: bool) -> None:
        rule, column, everyone = step.rule, step.column, self.chains.everyone
        cells = self._cells((step.slots, "cells"), step.slots[0], np.array(step.slots))
        values = np.empty((len(step.slots), len(everyone), len(cells.rows)))
        with blaming(step.name):
            for chain in everyone:
                table = self._current(rule.sources, chain, cells.rows if rule.rowwise else None)
                computed = rule.evaluate(table)
                computed = computed if column is None else column.encode(computed)
                values[:, chain] = computed if rule.rowwise else computed[cells.rows]
            undefined = ~np.isfinite(values)
            if undefined.any() and strict:
                row = self.plan.data.index[cells.rows[undefined.any(axis=(0, 1))]].tolist()[0]
                raise FcsValueError(
                    f"It is not finite in row {row!r}. Keep the columns that it uses in range, "
                    "with bounds or with 'pmm'."
                )
            # Random starts may fall outside the domain that imputed values will respect.
            values = np.where(undefined, self.table.centres[step.slots, None, None], values)
            if column and not step.post:
                values = column.conform(values, exactly=strict)
        if step.post:
            values[0] = self._post(step.post, step.slots[0], everyone, cells.rows, values[0])
        for slot, own in zip(step.slots, values, strict=True):
            self.chains.write(slot, cells, own)


def _checked(returned: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(returned, dtype=float)
    if values.shape != shape:
        raise FcsValueError(
            f"It must return {shape[1]} values for each of {shape[0]} chains, but returned the "
            f"shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise FcsValueError("It returned missing or infinite values.")
    return values
