"""A plan re-expressed over another frame's rows: new ones, or a partition's."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.table import Field
from fcs.data.column import Column, LevelColumn
from fcs.engine.plan.arguments import Group, groups_of
from fcs.engine.plan.rules import Gate, Passive, Rule, call_on_rows, in_terms_of
from fcs.engine.plan.steps import Derivation, Plan, Step
from fcs.errors import FcsError, FcsValueError, error_context, listed
from fcs.expressions import parse_expression

Completed = Callable[[int, int], np.ndarray]
"""The numbers of a slot in all rows of the first frame, as a chain has completed them."""

_PROBES = 12
_NO_ROWS = np.arange(0)


class ChainTable(dict[Hashable, Any]):
    """Columns by label, that know which `chain` completed them."""

    chain = 0


def is_rowwise(
    values_in: Callable[[Any], np.ndarray], n_rows: int, sources: Sequence[np.ndarray]
) -> bool:
    """Whether some rows, the ends of `sources` among them, get the same values when alone."""
    probes = np.linspace(0, n_rows - 1, _PROBES).astype(int).tolist()
    probes += [int(end(numbers)) for numbers in sources for end in (np.argmin, np.argmax)]
    subsets: list[Any] = [slice(None, None, -2), *([row] for row in probes)]
    try:
        with error_context("The rule"):
            whole = values_in(slice(None))
            return all(
                np.allclose(values_in(rows), whole[rows], rtol=1e-9, atol=0, equal_nan=True)
                for rows in subsets
            )
    except FcsError:
        return False


class _RowRule:
    """A rule that may read other rows than its own, such as ``x - mean(x)``, for other frames.

    An expression keeps the summaries of each chain's first frame. Nothing can be kept of a
    function, so `is_rowwise` says whether rows of that frame get the same value when alone.
    """

    def __init__(
        self, rule: Rule, target: Column | None, first: Plan, completed: Completed, m: int
    ) -> None:
        self._rule, self._target = rule, target
        columns, sources, index = first.columns, rule.sources, first.data.index

        def table(chain: int, rows: Any = slice(None)) -> ChainTable:
            own = {at: columns[at].natural(completed(at, chain)[rows]) for at in sources}
            return ChainTable({columns[at].label: values for at, values in own.items()})

        if isinstance(rule.given, str):
            expression = parse_expression(rule.given, list(first.data.columns))
            self._fixed = [expression.fixed(table(chain)) for chain in range(m)]

        def values_in(rows: Any) -> np.ndarray:
            computed = self.over(index[rows]).evaluate(table(0, rows))
            return np.asarray(computed, dtype=float) if target is None else target.encode(computed)

        self.is_rowwise = is_rowwise(values_in, len(index), [completed(at, 0) for at in sources])

    def over(self, index: pd.Index) -> Rule:
        """The rule for the rows `index`."""
        given, sources = self._rule.given, self._rule.sources
        if isinstance(given, Passive):
            return Rule(sources, False, functools.partial(call_on_rows, given.function, index))
        return Rule(sources, True, self._evaluate)

    def _evaluate(self, table: Mapping[Hashable, Any]) -> Any:
        return in_terms_of(self._target, self._fixed[getattr(table, "chain", 0)], table)


@dataclass(frozen=True, eq=False)
class _BorrowedField(Field):
    """A field with another's centre and scale, and with streams that ignore which rows it lacks."""

    scaling: tuple[float, float] = (0.0, 1.0)

    @property
    def stream(self) -> int:
        return 0

    @property
    def centre_and_scale(self) -> tuple[float, float]:
        return self.scaling


class Rebaser:
    """Makes plans for other frames that have the columns of the `first` plan's frame.

    Slots, streams, groups' numbers, levels, origins, centres, scales and the bases of terms are all
    the first frame's, so a model that was fitted under one of these plans serves under any other.
    `completed` gives the `m` chains' first frame to the rules that summarise it.
    """

    def __init__(self, first: Plan, completed: Completed, m: int) -> None:
        self.first, self._completed, self._m = first, completed, m
        self._row_rules: dict[Rule, _RowRule] = {}
        self.slots = sorted(slot for slot in first.fields if slot < len(first.columns))
        self.needed = sorted({*self.slots, *first.by})
        self._fillable = {slot for step in first.sweep for slot in step.slots}

    def read(self, slot: int, series: pd.Series, *, unseen_as_missing: bool = False) -> Column:
        """Read a column in the encoding that its slot has in the first frame."""
        first = self.first.columns[slot]
        if slot not in self.first.fields:
            return Column(first.label, series, np.where(series.isna(), np.nan, 0.0))
        if isinstance(first, LevelColumn):
            values = first.codes_of(series)
            is_unseen = np.isnan(values) & np.asarray(pd.notna(series.array))
            if is_unseen.any() and not unseen_as_missing:
                raise FcsValueError(
                    f"Column {first.label!r} has {listed(series[is_unseen].unique().tolist())}, "
                    f"which the training rows never had; its levels are {listed(first.levels)}. "
                    "Recode it, or pass unseen='missing' to impute those cells."
                )
        else:
            values = first.encode(series.to_numpy() if series.dtype == np.float64 else series)
            if (infinite := np.isinf(values)).any():
                raise FcsValueError(
                    f"Column {first.label!r} is infinite in row "
                    f"{series.index[infinite].tolist()[0]!r}. Make it NaN to have it imputed."
                )
        return dataclasses.replace(first, series=series, values=values)

    def over(
        self,
        frame: pd.DataFrame,
        read: Mapping[int, Column],
        *,
        only_gaps: bool = False,
        trainable: np.ndarray | None = None,
        where: np.ndarray | None = None,
    ) -> Plan:
        """Return the plan that imputes `frame`, whose `needed` slots have been `read`.

        `frame` has the first frame's columns, in their order. With `only_gaps`, steps that have no
        cell to impute are left out. `trainable` is for plans that also fit. `where` masks the cells
        to return, (columns, rows), if they are not just the missing ones.
        """
        first = self.first
        columns = [read.get(slot, column) for slot, column in enumerate(first.columns)]
        requested = {
            at: columns[at].missing if where is None else where[at] for at in first.requested
        }
        fields = {
            at: self._field(at, columns[at].values, requested.get(at, False)) for at in self.slots
        }
        self._check_fillable(fields)
        for derivation in first.derivations:
            if derivation.column is None:
                fields |= self._term_fields(derivation, columns, frame.index)
        groups = self._groups(columns)

        @functools.cache
        def moved(step: Step | Derivation) -> Any:
            if isinstance(step, Step):
                return self._step(step, frame.index, columns, groups)
            rule = self._rule(step.rule, step.column, step.title, frame.index)
            return dataclasses.replace(step, rule=rule)

        def all_moved(steps: Sequence[Step | Derivation]) -> tuple[Any, ...]:
            return tuple(
                moved(one)
                for one in steps
                if (isinstance(one, Step) and not only_gaps)
                or any(len(fields[at].rows) for at in one.slots)
            )

        return dataclasses.replace(
            first,
            data=frame,
            columns=columns,
            fields=fields,
            requested=requested,
            trainable=trainable,
            derivations=all_moved(first.derivations),
            warm_up=all_moved(first.warm_up),
            sweep=all_moved(first.sweep),
        )

    def _field(self, slot: int, values: np.ndarray, also: np.ndarray | bool = False) -> Field:
        one, rows = self.first.fields[slot], np.flatnonzero(np.isnan(values) | also)
        shared = one.typical, one.n_levels, one.origin, one.label, one.centre_and_scale
        return _BorrowedField(one.names, values, rows, *shared)

    def _check_fillable(self, fields: Mapping[int, Field]) -> None:
        for slot in self.slots:
            if slot not in self._fillable and len(fields[slot].rows):
                column = self.first.columns[slot]
                why = self.first.refusals.get(slot) or (
                    f"It {column.unusable or 'divides the rows (by)'}; fill it first."
                )
                raise FcsValueError(f"Column {column.label!r} has gaps but no model. {why}")

    def _term_fields(
        self, term: Derivation, columns: list[Column], index: pd.Index
    ) -> dict[int, Field]:
        table: dict[Hashable, Any] = {}
        missing = np.zeros(len(index), dtype=bool)
        for slot in term.rule.sources:
            column, stand_in = columns[slot], self.first.fields[slot].centre_and_scale[0]
            table[column.label] = column.natural(np.where(column.missing, stand_in, column.values))
            missing |= column.missing
        with error_context(term.title):
            matrix = self._rule(term.rule, None, term.title, index).evaluate(table)
        if (undefined := ~np.isfinite(matrix).all(axis=0) & ~missing).any():
            row = index[undefined].tolist()[0]
            raise FcsValueError(f"{term.title} is not finite in row {row!r}; correct that row.")
        pairs = zip(term.slots, np.where(missing, np.nan, matrix), strict=True)
        return {slot: self._field(slot, values) for slot, values in pairs}

    @functools.cached_property
    def _group_numbers(self) -> dict[tuple[Any, ...], int]:
        by = [self.first.columns[slot] for slot in self.first.by]
        return {_key(by, group): number for number, group in enumerate(groups_of(by))}

    def _groups(self, columns: list[Column]) -> tuple[Group, ...]:
        """The first frame's groups, of which some may have no row here."""
        by = [columns[slot] for slot in self.first.by]
        groups = [Group("", _NO_ROWS)] * len(self._group_numbers)
        for group in groups_of(by):
            if (number := self._group_numbers.get(_key(by, group))) is None:
                raise FcsValueError(
                    f"The training rows never had the group {group.name}, so by gave it no "
                    "models. Recode those rows, or drop them."
                )
            groups[number] = group
        return tuple(groups)

    def _step(
        self, step: Step, index: pd.Index, columns: list[Column], groups: tuple[Group, ...]
    ) -> Step:
        old, gate = step.regression, step.gate
        column, companions = columns[old.slot], {at: columns[at] for at in old.companions}
        for other in companions.values():
            if not np.array_equal(other.missing, column.missing):
                raise FcsValueError(
                    f"{step.title} imputes its block as a whole, so {other.label!r} must be "
                    "missing in the same rows. Split the block, or use 'pmm'."
                )
        if gate:
            title = f"only_if for column {column.label!r}"
            gate = Gate(self._rule(gate.condition, None, title, index), gate.otherwise)
        regression = dataclasses.replace(
            old, column=column, clusters=None, weights=None, companions=companions
        )
        own_groups = groups if step.groups else ()
        return dataclasses.replace(step, regression=regression, groups=own_groups, gate=gate)

    def is_rowwise(self, rule: Rule, target: Column | None) -> bool:
        """Whether a rule can serve other frames. `target` is its column, if it is a passive one."""
        if rule.rowwise or rule.given is None:
            return rule.rowwise
        if rule not in self._row_rules:
            self._row_rules[rule] = _RowRule(rule, target, self.first, self._completed, self._m)
        return self._row_rules[rule].is_rowwise

    def _rule(self, rule: Rule, target: Column | None, title: str, index: pd.Index) -> Rule:
        if not self.is_rowwise(rule, target):
            raise FcsValueError(
                f"{title} reads other rows than its own, so it cannot serve new rows. Write it as "
                "an expression, in which summaries such as mean(x) keep their training values."
            )
        return rule if rule.rowwise else self._row_rules[rule].over(index)


def _key(by: Sequence[Column], group: Group) -> tuple[Any, ...]:
    return tuple(column.series.iloc[group.rows[0]] for column in by)
