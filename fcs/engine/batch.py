"""Running a plan's steps for one batch of chains."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.placement import beside
from fcs.backends.table import Selection
from fcs.backends.visit import TableRecipients, TableTraining, Visit
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.user_code import UserCode, checked
from fcs.errors import FcsValueError, error_context
from fcs.kit import is_portable

Memory = dict[str, dict[str, Any]]
"""What one chain's methods carry from visit to visit, by step and group."""

# Under this spread, rounding to integers adds more than 1% to a column's variance.
_COARSE = 3


class _Part(NamedTuple):
    """A share of a step: some chains, some of the column's cells, and their training rows.

    `rest` is set where the recipients are all rows but the training ones, and the fewer.
    """

    group: int
    members: np.ndarray
    training: Selection
    recipients: Selection
    rest: Selection | None = None


class Batch:
    """Chains in lockstep, numbered from `first` and seeded by `keys`, that log to `events`."""

    def __init__(
        self,
        plan: Plan,
        chains: Chains,
        first: int,
        keys: np.ndarray,
        memory: list[Memory],
        events: list[Event],
    ) -> None:
        self.plan, self.chains, self.table = plan, chains, chains.table
        self.first, self.keys, self.memory = first, keys, memory
        self.events = events
        self._user_code = UserCode(plan, chains)
        self._steps = [step for step in plan.sweep if isinstance(step, Step)]
        self._last_stream = {at: step.stream for step in self._steps for at in step.slots}
        self._undrawn = set(self._last_stream)

    @functools.cached_property
    def _places(self) -> dict[Hashable, np.ndarray]:
        """By stream, which of its column's cells a step with a pattern imputes."""
        fields = self.plan.fields
        return {
            step.stream: step.pattern.places(fields, fields[step.regression.slot].rows)
            for step in self._steps
            if step.pattern
        }

    def run(self, step: Step | Derivation, iteration: int) -> None:
        """Take one step; iteration 0 is the drawing of starting values, and logs nothing."""
        if isinstance(step, Derivation):
            cells = self._cells(step.slots, step.slots[0], np.array(step.slots))
            # Starting values respect no bounds, so a rule must hold only once they are replaced.
            strict = iteration > 1 or (iteration == 1 and self._undrawn.isdisjoint(step.reads))
            values, places = self._user_code.derive(step, cells.rows, strict), None
        else:
            self._note_drawn(step, iteration)
            places = self._places.get(step.stream)
            if places is not None and not len(places):
                return
            cells = self._cells(step.stream, step.regression.slot, step.regression.slots)
            values = self._impute(step, cells, iteration)
        for slot, own in zip(step.slots, values, strict=True):
            self.chains.write(slot, cells, own, places)

    def _note_drawn(self, step: Step, iteration: int) -> None:
        if iteration == 1:
            self._undrawn -= {at for at in step.slots if self._last_stream.get(at) == step.stream}

    def look_ahead(self, step: Step) -> None:
        """Have idle threads find and gather the rows of a later step, which no chain affects."""
        regression, prefetch_queue = step.regression, self.chains.prefetch_queue
        cells = self._cells(step.stream, regression.slot, regression.slots, early=True)
        prefetch_queue.clear()
        is_whole = len(cells.rows) and not step.groups and not step.gate
        if is_whole and cells.is_copied and cells.keeps_copies:
            prefetch_queue.append(functools.partial(self._training, step, early=True))
            prefetch_queue.extend(
                functools.partial(cells.gathered, piece) for piece in cells.pieces
            )

    def _cells(self, key: Hashable, slot: int, slots: np.ndarray, early: bool = False) -> Selection:
        """Select the rows of a field's cells, with all that a write or a model reads.

        Where `key` is the stream of a step with a pattern, they are that pattern's rows.
        """
        slots = self.chains.tracked if len(self.chains.tracked) else slots

        def find_rows() -> np.ndarray:
            rows, places = self.table.cell_rows[slot], self._places.get(key)
            return rows if places is None else rows[beside(places, rows)]

        return self.table.select((key, "cells"), find_rows, slots, early=early)

    def _training(self, step: Step, early: bool = False) -> Selection:
        slot, slots = step.regression.slot, step.regression.slots
        find_rows = functools.partial(self.training_rows, slot, step.trains_with)
        return self.table.select((step.stream, "training"), find_rows, slots, early=early)

    def training_rows(self, slot: int, also: tuple[int, ...] = ()) -> np.ndarray:
        """The rows that may train a model, and that have a column and those in `also`."""
        usable = ~np.isnan(self.table.panel.values[slot])
        for other in also:
            usable &= ~np.isnan(self.table.panel.values[other])
        if self.plan.trainable is not None:
            usable &= self._trainable
        return usable.nonzero()[0]

    @functools.cached_property
    def _trainable(self) -> np.ndarray:
        return self.table.backend.put(np.asarray(self.plan.trainable))

    def _impute(self, step: Step, cells: Selection, iteration: int) -> Any:
        """Return (chains, rows) values for each of the step's columns."""
        stream = self.table.fields[step.regression.slot].stream + step.stream
        keys = subkeys(subkeys(self.keys, iteration), stream)
        if not step.groups and not step.gate:
            return self._draw(step, self._whole(step, cells), keys, iteration)
        values = np.zeros((len(step.slots), len(keys), len(cells.rows)))
        if step.gate:
            values += step.gate.otherwise
        for part in self._parts(step, cells.rows):
            places = np.searchsorted(cells.rows, part.recipients.rows)
            drawn = self._draw(step, part, subkeys(keys, part.group), iteration)
            values[:, part.members[:, None], places] = drawn
        return values

    def _whole(self, step: Step, cells: Selection) -> _Part:
        regression, training = step.regression, self._training(step)
        n_training, n_cells = len(training.rows), len(self.plan.fields[regression.slot].rows)
        is_rest = n_cells == regression.column.n_missing == self.table.n_rows - n_training
        subtracts = is_rest and n_cells <= n_training and len(self.chains.tracked)
        rest = cells if subtracts else None
        if subtracts and len(cells.rows) < n_cells:
            rest = Batch._cells(self, step.slots, regression.slot, regression.slots)
        return _Part(0, self.chains.everyone, training, cells, rest)

    def _parts(self, step: Step, rows: np.ndarray) -> Iterator[_Part]:
        """Split a step by group, and behind a gate also by chain."""
        regression, everyone = step.regression, self.chains.everyone
        groups = [group.rows for group in step.groups] or [np.arange(self.table.n_rows)]
        is_wanted = np.zeros(self.table.n_rows, dtype=bool)
        is_wanted[rows] = True
        is_known = self.plan.training_rows(regression.slot)
        for members in everyone[:, None] if step.gate else [everyone]:
            is_open = self._user_code.admitted(step, members[0])
            for number, within in enumerate(groups):
                within = within[is_open[within]]
                wanted, known = within[is_wanted[within]], within[is_known[within]]
                if not len(wanted):
                    continue
                if not len(known):
                    scope = f"group {step.groups[number].name}" if step.groups else "those rows"
                    raise FcsValueError(
                        f"Column {regression.column.label!r} has cells to impute under by or "
                        f"only_if, but no observed value in {scope}. Merge groups, or widen the "
                        "condition."
                    )
                training = Selection(self.table, known, regression.slots)
                yield _Part(
                    number, members, training, Selection(self.table, wanted, regression.slots)
                )

    def _visit(self, step: Step, part: _Part, keys: np.ndarray, iteration: int) -> Visit:
        label, method = step.regression.column.label, step.choice.name
        scope = f"within {step.groups[part.group].name} " if step.groups else ""

        def record(chain: int, message: str, warn: bool) -> None:
            if iteration:
                number = self.first + chain + 1
                self.events.append(Event(iteration, number, label, method, scope + message, warn))

        name = f"{label!r}/{method}/{step.stream}/{part.group}"
        memory = [self.memory[k].setdefault(name, {}) if iteration else {} for k in part.members]
        regression = step.regression_in(part.group)
        return Visit(self.chains, part.members, regression, keys[part.members], memory, record)

    def _draw(self, step: Step, part: _Part, keys: np.ndarray, iteration: int) -> list[np.ndarray]:
        method, visit = step.choice.method, self._visit(step, part, keys, iteration)
        training = TableTraining(visit, part.training, part.rest)
        recipients = TableRecipients(visit, part.recipients)
        n_columns = [len(step.slots)] * ("multivariate" in method.abilities)
        with error_context(step.title):
            returned = method.impute(method.fit(training), recipients)
            shape = recipients.n_chains, *n_columns, recipients.n_rows
            is_sound = method.copies and is_portable(method)
            values = returned if is_sound else checked(returned, shape, self.table.backend.xp)
        if not method.copies and training.column.loses_fractions(values):
            message = (
                "holds integers, so its imputations are rounded. Convert it to float to keep them"
            )
            training.log(None, message, warn=training.scale < _COARSE)
            if not iteration:  # Starts are drawn without bounds, but must fit the dtype.
                values = values.clip(training.y.min(), training.y.max())
        by_column = values.swapaxes(0, 1) if n_columns else [values]
        return [
            self._user_code.finish(step, slot, part.members, part.recipients.rows, own)
            for slot, own in zip(step.slots, by_column, strict=True)
        ]
