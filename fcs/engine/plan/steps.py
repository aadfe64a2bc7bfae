"""What a plan is made of, and the order of its steps and derivations."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.backends.table import Field
from fcs.backends.visit import ConditionalModel
from fcs.data.column import Column
from fcs.engine.plan.arguments import Group
from fcs.engine.plan.choices import Choice
from fcs.engine.plan.rules import Gate, Lineage, Post, Rule
from fcs.kit import Method


class Event(NamedTuple):
    """A row of `logged_events`; iteration and imputation are 0 before sampling."""

    it: int
    im: int
    dep: Hashable
    meth: str
    out: str
    warn: bool = False


class Pattern(NamedTuple):
    """The rows that lack all the slots `lacking`, but not all those of any set in `larger`."""

    lacking: tuple[int, ...]
    larger: tuple[tuple[int, ...], ...]

    def places(self, fields: Mapping[int, Field], rows: np.ndarray) -> np.ndarray:
        """Where among `rows` they are."""
        slots = set(self.lacking).union(*self.larger)
        missing = {at: np.isnan(fields[at].values[rows]) for at in slots}

        def lacks(some: tuple[int, ...]) -> np.ndarray:
            return np.all([np.ones(len(rows), bool), *(missing[at] for at in some)], axis=0)

        return np.flatnonzero(lacks(self.lacking) & ~np.any([*map(lacks, self.larger)], axis=0))


@dataclass(frozen=True, eq=False)
class Step:
    """A column or block imputed by one method. `stream` names its random numbers and memory.

    With a `pattern`, it imputes only those rows. `left_out` holds, by the number of a group, the
    predictors that the group does without. A step without groups or a gate may train only on the
    rows that have the slots `trains_with` too.
    """

    stream: int
    choice: Choice
    regression: ConditionalModel
    groups: tuple[Group, ...] = ()
    gate: Gate | None = None
    posts: Mapping[int, Post] = field(default_factory=dict)
    pattern: Pattern | None = None
    left_out: Mapping[int, list[int]] = field(default_factory=dict)
    trains_with: tuple[int, ...] = ()

    def with_regression(self, **changes: Any) -> "Step":
        return replace(self, regression=replace(self.regression, **changes))

    def without(self, predictors: Iterable[int]) -> "Step":
        return replace(self, regression=self.regression.without(predictors))

    def with_method(self, method: Method) -> "Step":
        """The same step, under the same name and stream, drawn by another method."""
        return replace(self, choice=replace(self.choice, method=method))

    def regression_in(self, group: int) -> ConditionalModel:
        slots = self.left_out.get(group)
        return self.regression.without(slots) if slots else self.regression

    @property
    def slots(self) -> tuple[int, ...]:
        """The slots that the step writes."""
        return (self.regression.slot, *self.regression.companions)

    @functools.cached_property
    def title(self) -> str:
        is_foreign = self.choice.origin and not self.choice.origin.startswith("fcs.")
        origin = f" (from {self.choice.origin})" if is_foreign else ""
        return f"Method {self.choice.name!r}{origin} of column {self.regression.column.label!r}"

    @property
    def constraints(self) -> list[int]:
        """The slots that bound or gate the step."""
        limits = [limit for limit in self.regression.limits or () if isinstance(limit, int)]
        return [*limits, *(self.gate.condition.sources if self.gate else ())]

    @property
    def reads(self) -> set[int]:
        """The slots whose current values the step needs."""
        further = self.choice.method.further_slots
        return {*self.regression.predictors.tolist(), *self.constraints, *further}


@dataclass(frozen=True, eq=False)
class Derivation:
    """Fields computed by a rule: a passive `column`, or the columns of a formula's term."""

    title: str
    slots: tuple[int, ...]
    rule: Rule
    column: Column | None = None
    posts: Mapping[int, Post] = field(default_factory=dict)

    @property
    def reads(self) -> set[int]:
        return set(self.rule.sources)


@dataclass(frozen=True, eq=False)
class Outline:
    """The models in the user's terms, by block. `predictor_matrix` is (blocks, columns)."""

    blocks: Mapping[Hashable, list[Hashable]]
    method: Mapping[Hashable, Any]
    predictor_matrix: np.ndarray
    visit_sequence: list[Hashable]
    formulas: Mapping[Hashable, str] = field(default_factory=dict)


class MissingMasks(Mapping[int, np.ndarray]):
    """The masks of some columns' missing cells, made on use, to save an eighth of a table."""

    def __init__(self, columns: Mapping[int, Column]) -> None:
        self._columns = columns

    def __getitem__(self, slot: int) -> np.ndarray:
        return np.isnan(self._columns[slot].values)

    def __contains__(self, slot: object) -> bool:
        return slot in self._columns

    def __iter__(self) -> Iterator[int]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that the engine needs.

    A column's slot is its position; the terms of formulas come after. `requested` masks the rows
    that the user gets back, by slot. `trainable` masks the rows that may train a model, if not all
    may. `derivations` are in the order of their dependence, `warm_up` runs once before the first
    sweep, and `sweep` at every iteration. `by` are the slots that divide the rows. In a plan for
    new rows, `refusals` says by slot why a complete column can have no model.
    """

    data: pd.DataFrame
    columns: list[Column]
    fields: Mapping[int, Field]
    requested: Mapping[int, np.ndarray]
    trainable: np.ndarray | None
    derivations: tuple[Derivation, ...]
    warm_up: tuple[Step | Derivation, ...]
    sweep: tuple[Step | Derivation, ...]
    events: tuple[Event, ...]
    outline: Outline
    by: tuple[int, ...] = ()
    refusals: Mapping[int, str] = field(default_factory=dict)

    @functools.cached_property
    def steps_by_stream(self) -> dict[int, Step]:
        """The steps of the warm-up and of the sweep."""
        return {one.stream: one for one in (*self.warm_up, *self.sweep) if isinstance(one, Step)}

    def requested_cells(self, slot: int) -> np.ndarray:
        """Which of a field's cells the user gets back."""
        rows = self.fields[slot].rows
        if slot not in self.requested or isinstance(self.requested, MissingMasks):
            return np.full(len(rows), slot in self.requested)
        return self.requested[slot][rows]


def constraints_last(steps: list[Step], lineage: Lineage) -> list[Step]:
    """Move a column after those that gate or bound it, so that the constraint holds at the end.

    Columns that bound each other keep their order: the later one restores both.
    """
    after = {}
    for step in steps:
        if step.constraints:
            after[step.regression.slot] = lineage.closure(step.constraints)
    steps = list(steps)
    for _ in after:
        for slot, earlier in after.items():
            last = {one: at for at, step in enumerate(steps) for one in step.slots}
            places = [last.get(one, 0) for one in earlier if slot not in after.get(one, ())]
            if max(places, default=0) > last[slot]:
                steps.insert(max(places), steps.pop(last[slot]))
    return steps


def with_derivations(
    steps: Sequence[Step], derivations: Sequence[Derivation]
) -> tuple[Step | Derivation, ...]:
    """Recompute each derived field when it is stale and about to be read, and at the end."""
    if not derivations:
        return tuple(steps)
    schedule: list[Step | Derivation] = []
    stale: set[Derivation] = set()

    def bring_up_to_date(slots: set[int] | None) -> None:
        due = []
        for one in reversed(derivations):
            if one in stale and (slots is None or not slots.isdisjoint(one.slots)):
                due.append(one)
                slots = None if slots is None else slots | one.reads
        stale.difference_update(due)
        schedule.extend(reversed(due))

    for step in steps:
        bring_up_to_date(None if step.posts else step.reads)
        schedule.append(step)
        changed = set(step.slots)
        for one in derivations:
            if one.posts or not changed.isdisjoint(one.rule.sources):
                stale.add(one)
                changed.update(one.slots)
    stale.update(one for one in derivations if one not in schedule)
    bring_up_to_date(None)
    return tuple(schedule)


def with_derived_slots(slots: Iterable[int], derivations: Sequence[Derivation]) -> set[int]:
    """`slots`, and the fields that are derived from them."""
    found = set(slots)
    for one in derivations:
        if not found.isdisjoint(one.rule.sources):
            found.update(one.slots)
    return found
