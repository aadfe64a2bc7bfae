"""The one step runner: a batch of chains over a table fits, draws, checks and writes."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.protocol import beside
from fcs.backends.table import Selection, Table
from fcs.backends.visit import TableRecipients, TableTraining, Visit
from fcs.engine.plan.steps import Derivation, Event, Plan, Step
from fcs.engine.scheduler import Memory
from fcs.engine.user_code import UserCode, checked
from fcs.errors import FcsValueError, error_context
from fcs.kit import impute_within_limits, is_portable

_STARTS = -2
_LEAST_STARTS = 1024  # The fewest rows whose starting values are drawn at once.
# Under this spread, rounding to integers adds more than 1% to a column's variance.
_COARSE = 3
# What gathering one value and writing it back costs, in multiplications.
_UPKEEP = 12
_STEP_UPKEEP = 20_000  # And what the calls of one step cost, whatever its size.


class Scope(NamedTuple):
    """What one model of a step serves: some chains, and their `recipients` in one group.

    `rows` are all that the group has and the step's gate admits; None stands for the whole table.
    """

    members: np.ndarray
    recipients: Selection
    group: int = 0
    rows: np.ndarray | None = None


class Fitted(NamedTuple):
    """A model that is ready to `draw`, and a function that gives the values it was fitted to.

    One that `is_reused` comes from an earlier run, which has given its warnings.
    """

    draw: Callable[[TableRecipients], Any]
    observed: Callable[[], np.ndarray]
    is_reused: bool = False


Fitter = Callable[[Step, Scope, Visit], Fitted]
"""Where a step's model comes from: `Batch.fit`, another table, or sums over all partitions."""


def chain_keys(seed: int, chains: range, purpose: int | None = None) -> np.ndarray:
    """A key for each chain. Those of a `purpose` share no stream with a run under the seed."""
    root = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    if purpose is not None:
        root = subkeys(root, purpose)
    return np.concatenate([subkeys(root, chain) for chain in chains])


class Batch:
    """Chains in lockstep, numbered from `first` and seeded by `keys`, that log to `events`.

    `undrawn` are the slots that still hold starting values.
    """

    def __init__(
        self,
        plan: Plan,
        chains: Chains,
        keys: np.ndarray,
        memory: list[Memory] | None = None,
        first: int = 0,
    ) -> None:
        self.plan, self.chains, self.table = plan, chains, chains.table
        self.first, self.keys = first, keys
        self.memory = [{} for _ in keys] if memory is None else memory
        self.events: list[Event] = []
        self.user_code = UserCode(plan, chains)
        steps = [step for step in plan.sweep if isinstance(step, Step)]
        self._last_stream = {at: step.stream for step in steps for at in step.slots}
        self.undrawn = set(self._last_stream)
        # By stream, which of its column's cells a step with a pattern imputes.
        self._places: dict[Hashable, np.ndarray] = {
            step.stream: step.pattern.places(plan.fields, plan.fields[step.regression.slot].rows)
            for step in steps
            if step.pattern
        }
        self._latest: tuple[int, Selection] | None = None

    def run(self, step: Step | Derivation, iteration: int, fit: Fitter | None = None) -> None:
        """Take one step. Iteration 0 draws starting values, and logs nothing."""
        places = None
        if isinstance(step, Step):
            places = self._places.get(step.stream)
            if iteration and self.undrawn:
                self.undrawn -= {
                    at for at in step.slots if self._last_stream.get(at) == step.stream
                }
        if not len(self.plan.fields[step.slots[0]].rows if places is None else places):
            return
        if isinstance(step, Step):
            cells = self.recipients(step)
            values = self._impute(step, cells, iteration, fit or self.fit)
        else:
            cells = self.select_cells(step.slots)
            # Starting values respect no bounds, so a rule must hold only once they are replaced.
            strict = iteration > 0 and self.undrawn.isdisjoint(step.reads)
            values = self.user_code.derive(step, cells.rows, strict)
        for slot, own in zip(step.slots, values, strict=True):
            self.chains.write(slot, cells, own, places)

    def _impute(self, step: Step, cells: Selection, iteration: int, fit: Fitter) -> Any:
        """Return (chains, rows) values for each of the step's columns."""
        keys = self.step_keys(step, iteration)
        if not step.groups and not step.gate:
            return self._draw(step, Scope(self.chains.everyone, cells), keys, iteration, fit)
        values = np.zeros((len(step.slots), len(keys), len(cells.rows)))
        if step.gate:
            values += step.gate.otherwise
        for scope in self._scopes(step, cells.rows):
            places = np.searchsorted(cells.rows, scope.recipients.rows)
            drawn = self._draw(step, scope, subkeys(keys, scope.group), iteration, fit)
            values[:, scope.members[:, None], places] = drawn
        return values

    def _draw(
        self, step: Step, scope: Scope, keys: np.ndarray, iteration: int, fit: Fitter
    ) -> list[np.ndarray]:
        method, visit = step.choice.method, self.visit(step, scope, keys, iteration)
        recipients = TableRecipients(visit, scope.recipients)
        fitted = fit(step, scope, visit)
        is_block = "multivariate" in method.abilities
        with error_context(step.title):
            values = fitted.draw(recipients)
            if not (method.copies and is_portable(method)):
                shape = recipients.n_chains, *[len(step.slots)] * is_block, recipients.n_rows
                values = checked(values, shape, self.table.backend.xp)
        if not method.copies and recipients.column.loses_fractions(values):
            if not iteration:  # Starts are drawn without bounds, but must fit the dtype.
                values = values.clip(fitted.observed().min(), fitted.observed().max())
            elif not fitted.is_reused:
                why = "holds integers, so its imputations are rounded"
                warn = recipients.scale < _COARSE
                recipients.log(None, f"{why}. Convert it to float to keep them", warn=warn)
        by_column = values.swapaxes(0, 1) if is_block else [values]
        return [
            self.user_code.finish(step, slot, scope.members, recipients.positions, own)
            for slot, own in zip(step.slots, by_column, strict=True)
        ]

    def fit(self, step: Step, scope: Scope, visit: Visit) -> Fitted:
        """Fit a step's model to this table's own rows."""
        method, training = step.choice.method, self.training(step, scope, visit)
        with error_context(step.title):
            model = method.fit(training)
        return Fitted(functools.partial(impute_within_limits, method, model), lambda: training.y)

    def step_keys(self, step: Step, iteration: int) -> np.ndarray:
        stream = self.table.fields[step.regression.slot].stream + step.stream
        return subkeys(subkeys(self.keys, iteration), stream)

    def visit(self, step: Step, scope: Scope, keys: np.ndarray, iteration: int) -> Visit:
        label, method = step.regression.column.label, step.choice.name
        within = f"within {step.groups[scope.group].name} " if step.groups else ""
        logged: set[Event] = set()

        def record(chain: int, message: str, warn: bool) -> None:
            event = Event(iteration, self.first + chain + 1, label, method, within + message, warn)
            if iteration and event not in logged:
                logged.add(event)
                self.events.append(event)

        name = f"{label!r}/{method}/{step.stream}/{scope.group}"
        memory = [self.memory[k].setdefault(name, {}) if iteration else {} for k in scope.members]
        regression = step.regression_in(scope.group)
        return Visit(self.chains, scope.members, regression, keys[scope.members], memory, record)

    def _scopes(self, step: Step, rows: np.ndarray) -> Iterator[Scope]:
        """Split the cells in `rows` by group, and behind a gate also by chain."""
        everyone = self.chains.everyone
        is_wanted = np.zeros(self.table.n_rows, dtype=bool)
        is_wanted[rows] = True
        for members in everyone[:, None] if step.gate else [everyone]:
            for group, within in enumerate(self.admitted_rows(step, members[0])):
                if len(wanted := within[is_wanted[within]]):
                    recipients = Selection(self.table, wanted, step.regression.slots)
                    yield Scope(members, recipients, group, within)

    def admitted_rows(self, step: Step, chain: int) -> list[np.ndarray]:
        """By group, the rows that a step's gate admits in one chain."""
        is_open = self.user_code.admitted(step, chain)
        groups = [group.rows[is_open[group.rows]] for group in step.groups]
        return groups or [np.flatnonzero(is_open)]

    def training(self, step: Step, scope: Scope, visit: Visit) -> TableTraining:
        """The rows of this table that train the model of a scope."""
        regression, values = step.regression, self.table.panel.values[step.regression.slot]
        if scope.rows is not None:
            rows = scope.rows[~np.isnan(values[scope.rows])]
            rows = rows if self.plan.trainable is None else rows[self.plan.trainable[rows]]
            if not len(rows):
                where = f"group {step.groups[scope.group].name}" if step.groups else "those rows"
                raise FcsValueError(
                    f"Column {regression.column.label!r} has cells to impute under by or only_if, "
                    f"but no observed value in {where}. Merge groups, or widen the condition."
                )
            return TableTraining(visit, Selection(self.table, rows, regression.slots))
        known = self._select_training(step)
        n_known, n_cells = len(known.rows), len(self.plan.fields[regression.slot].rows)
        is_rest = n_cells == regression.column.n_missing == self.table.n_rows - n_known
        if not (is_rest and n_cells <= n_known and len(self.chains.tracked)):
            return TableTraining(visit, known)
        # The cells' rows are the fewer, so their cross-products are subtracted from the table's.
        has_all = len(scope.recipients.rows) == n_cells
        rest = scope.recipients if has_all else self.select_cells(step.slots)
        return TableTraining(visit, known, rest)

    def recipients(self, step: Step) -> Selection:
        """Select the rows that a step imputes."""
        if self._latest and self._latest[0] == step.stream:
            return self._latest[1]
        cells = self._select_recipients(step)
        if self.table.is_partition:  # It keeps no selection, but a step takes several tasks.
            self._latest = step.stream, cells
        return cells

    def _select_recipients(self, step: Step, early: bool = False) -> Selection:
        def find_rows() -> np.ndarray:
            rows, places = self.table.cell_rows[step.regression.slot], self._places.get(step.stream)
            return rows if places is None else rows[beside(places, rows)]

        slots = self.chains.tracked if len(self.chains.tracked) else step.regression.slots
        return self.table.select((step.stream, "cells"), find_rows, slots, early=early)

    def select_cells(self, slots: tuple[int, ...]) -> Selection:
        """Select the rows of the cells of some fields, with all that a write to them reads."""
        read = self.chains.tracked if len(self.chains.tracked) else np.array(slots)
        return self.table.select((slots, "cells"), lambda: self.table.cell_rows[slots[0]], read)

    def _select_training(self, step: Step, early: bool = False) -> Selection:
        find_rows = functools.partial(self._training_rows, step.regression.slot, *step.trains_with)
        key = step.stream, "training"
        return self.table.select(key, find_rows, step.regression.slots, early=early)

    def _training_rows(self, slot: int, *others: int) -> np.ndarray:
        """The rows that may train a model, and that have the columns in these slots."""
        usable = ~np.isnan(self.table.panel.values[slot])
        for other in others:
            usable &= ~np.isnan(self.table.panel.values[other])
        if self.plan.trainable is not None:
            usable &= self._trainable
        return usable.nonzero()[0]

    @functools.cached_property
    def _trainable(self) -> np.ndarray:
        return self.table.backend.put(np.asarray(self.plan.trainable))

    def prefetch(self, step: Step) -> None:
        """Have idle threads find and gather the rows of a later step, which no chain affects."""
        cells, queue = self._select_recipients(step, early=True), self.chains.prefetch_queue
        queue.clear()
        is_whole = len(cells.rows) and not step.groups and not step.gate
        if is_whole and cells.is_copied and cells.keeps_copies:
            queue.append(functools.partial(self._select_training, step, early=True))
            queue.extend(functools.partial(cells.gathered, piece) for piece in cells.pieces)

    def cells_of(self, slot: int) -> np.ndarray:
        """The (chains, rows) cells of a field, which may be written to between sweeps."""
        return self.chains.cells[:, self.table.cells_of(slot)]

    def observed(self, slot: int) -> np.ndarray:
        """The values of a column that may train a model."""
        return self.table.panel.values[slot].take(self._training_rows(slot))

    def start(
        self,
        slot: int,
        known: Sequence[tuple[np.ndarray, np.ndarray]] = (),
        observed: np.ndarray | None = None,
        keys: np.ndarray | None = None,
    ) -> None:
        """Give a column's cells their `known` numbers, and the rest random `observed` values."""
        field, own, backend = self.plan.fields[slot], self.cells_of(slot), self.table.backend
        if not len(field.rows):
            return
        if len(known) == 1 and known[0][0] is field.rows:  # As a pause between sweeps left them.
            own[:] = beside(known[0][1], own)
            return
        observed = self.observed(slot) if observed is None else observed
        keys = subkeys(subkeys(self.keys, _STARTS), field.stream + slot) if keys is None else keys
        numbers = self.table.noise_numbers(self.table.cell_rows[slot])
        size = max(_LEAST_STARTS, backend.cache_bytes // (1024 * len(keys)))
        for first in range(0, len(numbers) if len(observed) else 0, size):
            shares = backend.uniforms(keys, numbers[first : first + size])
            own[:, first : first + size] = observed.take((shares * len(observed)).astype(np.intp))
        for rows, values in known:
            _, here, there = np.intersect1d(field.rows, rows, True, return_indices=True)
            given, here = beside(values[:, there], own), beside(here, own)
            own[:, here] = np.where(np.isnan(given), own[:, here], given)


def worth_tracking(plan: Plan, table: Table) -> np.ndarray:
    """Return the slots whose cross-products the chains should keep: all in use, or none.

    They pay where the steps share most of their predictors and have few rows to impute.
    """
    steps = [step for step in plan.sweep if isinstance(step, Step)]
    in_use = np.zeros(len(table.widths), dtype=bool)
    for step in (*steps, *(one for one in plan.warm_up if isinstance(one, Step))):
        in_use[step.regression.slots] = True
    n, width = table.n_rows, table.widths[in_use].sum() + 1
    saving = -n * width**2 / 2
    for step in steps:
        slot = step.regression.slot
        n_cells = len(plan.fields[slot].rows)
        own = table.widths[step.regression.predictors].sum() + table.widths[slot] + 1
        is_whole = not (step.groups or step.gate) and step.regression.weights is None
        if is_whole and plan.trainable is None and 2 * n_cells <= n:
            saving += (n - n_cells) * own * (own / 2 + _UPKEEP / 4)
        saving -= n_cells * width * _UPKEEP / 2 + _STEP_UPKEEP
    return np.flatnonzero(in_use & (saving > 0))
