"""The order of steps and derivations."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from fcs.engine.plan.choices import Choice
from fcs.engine.plan.dependence import Dependence
from fcs.engine.plan.rules import Lineage
from fcs.engine.plan.steps import Derivation, Step

# Past this squared correlation, five sweeps leave over a third of a bad start.
_TIED = 0.8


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


class Overlaps:
    """How many rows are missing in both columns, for all pairs of the columns in `slots`."""

    def __init__(self, slots: list[int], missing: list[np.ndarray]) -> None:
        self.slots = np.array(slots, dtype=np.int64)
        self.n_rows = len(missing[0]) if missing else 1
        bits = np.zeros((len(slots), -(-self.n_rows // 64) * 8), np.uint8)
        for row, mask in zip(bits, missing, strict=True):
            row[: -(-self.n_rows // 8)] = np.packbits(mask)
        words = bits.view(np.uint64)
        self.counts = np.zeros((len(slots), len(slots)), dtype=np.int64)
        for j, own in enumerate(words):
            self.counts[j, j:] = self.counts[j:, j] = np.bitwise_count(words[j:] & own).sum(axis=1)
        self._tied = np.zeros(self.counts.shape, dtype=bool)

    def tie(self, dependences: Iterable[Dependence]) -> None:
        """Note the columns that nearly determine each other."""
        for one in dependences:
            places = np.searchsorted(self.slots, [one.slot, *one.sources])
            self._tied[np.ix_(places, places)] |= one.strength > _TIED
        # Two copies of a third column are copies of each other.
        among = np.ix_(*[self._tied.any(axis=0)] * 2)
        self._tied[among] |= np.linalg.matrix_power(self._tied[among].astype(float), 2) > 0

    def shadows(self) -> dict[int, set[int]]:
        """For each column, those that are missing in most of its missing rows, beyond chance, or
        that are tied to it and missing in any of them."""
        sizes = self.counts.diagonal()
        shadowed = self.counts > np.outer(sizes, 1 + sizes / self.n_rows) / 2
        shadowed |= self._tied & (self.counts > 0)
        np.fill_diagonal(shadowed, False)
        return {
            int(self.slots[j]): set(self.slots[shadowed[j]].tolist())
            for j in np.flatnonzero(shadowed.any(axis=1))
        }


def following(slots: Iterable[int], derivations: Sequence[Derivation]) -> set[int]:
    """`slots`, and the fields that are derived from them."""
    found = set(slots)
    for one in derivations:
        if not found.isdisjoint(one.rule.sources):
            found.update(one.slots)
    return found


def warm_up_steps(
    steps: Sequence[Step], overlaps: Overlaps, derivations: Sequence[Derivation], stand_in: Choice
) -> list[Step]:
    """Start columns that go missing together from the other columns, fewest gaps first.

    From random starts, near-copies or a total and its parts would only ever predict each other.
    """
    by_slot = {s.slots[0]: s for s in steps if len(s.regression.predictors) and len(s.slots) == 1}
    shadows = {slot: held for slot, held in overlaps.shadows().items() if slot in by_slot}
    waiting = set(shadows).union(*shadows.values()) & set(by_slot)
    warm_up: list[Step] = []
    for slot in sorted(waiting, key=lambda at: (by_slot[at].regression.column.n_missing, at)):
        step = by_slot[slot]
        unknown = following(shadows.get(slot, set()) & waiting, derivations)
        new = dataclasses.replace(step.regression.without(unknown), limits=None)
        choice = step.choice if step.choice.method.draws_starts else stand_in
        stream = len(steps) + len(warm_up)
        warm_up.append(Step(stream, choice, new, step.groups, step.gate, left_out=step.left_out))
        waiting.remove(slot)
    return warm_up
