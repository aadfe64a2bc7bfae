"""Running the user's expressions and functions on the chains' current values."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.chains import Chains
from fcs.backends.protocol import beside, on_host
from fcs.engine.plan.rebasing import ChainTable
from fcs.engine.plan.rules import in_row_order
from fcs.engine.plan.steps import Derivation, Plan, Step
from fcs.errors import FcsValueError, error_context


def checked(returned: Any, shape: tuple[int, ...], xp: Any = np) -> np.ndarray:
    """Return what a method or `post` gave as finite numbers of the given shape."""
    values = xp.asarray(returned, dtype=float)
    if values.shape != shape:
        raise FcsValueError(
            f"It must return {shape[-1]} values for each chain, in the shape {shape}, but "
            f"returned the shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise FcsValueError("It returned missing or infinite values.")
    return values


class UserCode:
    """Passive columns, formula terms, conditions and `post`, for one batch of chains."""

    def __init__(self, plan: Plan, chains: Chains) -> None:
        self._plan, self._chains = plan, chains

    def _current(
        self, slots: Iterable[int], chain: Any, rows: np.ndarray | None = None
    ) -> dict[Hashable, Any]:
        columns = self._plan.columns
        table = ChainTable(
            (columns[slot].label, columns[slot].natural(self._chains.current(slot, chain, rows)))
            for slot in slots
        )
        table.chain = chain
        return table

    def admitted(self, step: Step, chain: Any) -> np.ndarray:
        """The mask of rows that a step's gate admits in one chain."""
        if step.gate is None:
            return np.ones(len(self._plan.data), dtype=bool)
        with error_context(f"only_if for column {step.regression.column.label!r}"):
            return step.gate.holds(self._current(step.gate.condition.sources, chain))

    def derive(self, step: Derivation, rows: np.ndarray, strict: bool) -> Any:
        """Return (chains, rows) values for each of a derivation's fields."""
        column, everyone = step.column, self._chains.everyone
        with error_context(step.title):
            values = self._computed(step, rows)
            undefined = ~np.isfinite(values)
            if strict and undefined.any():
                row = self._plan.data.index[on_host(rows[undefined.any(axis=(0, 1))])].tolist()[0]
                raise FcsValueError(
                    f"It is not finite in row {row!r}. Keep the columns that it uses in range, "
                    "with bounds or with 'pmm'."
                )
        if not strict:
            centres = beside(self._chains.table.centres[step.slots, None, None], values)
            values = np.where(undefined, centres, values)
        if column is None:
            return values
        return [self.finish(step, step.slots[0], everyone, rows, values[0], exactly=strict)]

    def _computed(self, step: Derivation, rows: np.ndarray) -> np.ndarray:
        rule, column, chains = step.rule, step.column, self._chains
        if rule.arithmetic:
            labels = {slot: self._plan.columns[slot].label for slot in rule.sources}
            return rule.arithmetic({labels[at]: chains.completed(at, rows) for at in labels})[None]
        values = np.empty((len(step.slots), len(chains.everyone), len(rows)))
        for chain in chains.everyone:
            table = self._current(rule.sources, chain, rows if rule.rowwise else None)
            computed = rule.evaluate(table)
            computed = computed if column is None else column.encode(computed)
            values[:, chain] = computed if rule.rowwise else computed[..., rows]
        return values

    def finish(
        self,
        step: Step | Derivation,
        slot: int,
        members: np.ndarray,
        rows: np.ndarray,
        values: np.ndarray,
        *,
        exactly: bool = False,
    ) -> np.ndarray:
        """Apply a column's `post`, if the step has one, and round to the column's type."""
        column, post = self._plan.columns[slot], step.posts.get(slot)
        if post is None or column.n_levels:
            with error_context(step.title):
                values = column.conform(values, exactly=exactly)
        if post is None:
            return values
        index, edited = self._plan.data.index[rows], []
        with error_context(f"post for column {column.label!r}"):
            for chain, numbers in zip(members, values, strict=True):
                given = pd.Series(column.natural(numbers), index, name=column.label, copy=True)
                returned = post(given, functools.partial(self._frame, slot, chain, rows, given))
                edited.append(column.encode(in_row_order(returned, index)))
            # Rounding would undo a shift of whole values, such as a sensitivity analysis adds.
            exactly = exactly or not column.loses_fractions(values)
            return column.conform(checked(edited, values.shape), exactly=exactly)

    def _frame(
        self, slot: int, chain: Any, rows: np.ndarray, values: pd.Series, observed: bool = False
    ) -> pd.DataFrame:
        """Some rows of one chain's table, with the new `values` in `slot`."""
        frame, fields = self._plan.data.take(rows), self._plan.fields
        if observed:
            return frame
        slots = [at for at in range(frame.shape[1]) if at in fields and len(fields[at].rows)]
        for at, current in zip(slots, self._current(slots, chain, rows).values(), strict=True):
            frame.isetitem(at, values.array.copy() if at == slot else current)
        return frame
