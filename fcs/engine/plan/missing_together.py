"""Steps for columns that go missing together, which would otherwise only predict each other.

They start from the other columns, in a warm-up. Those that nearly determine each other are also
drawn in sequence at every sweep: the first from a model without the others, the second from one
with the first but not the rest, and so on. That is one Gibbs update of the whole set (Liu 1994), so
it forgets their last values however tight their relation is. Rows that lack only some of the set
are left to a smaller set or to the ordinary steps, in which the observed members still predict.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fcs.engine.plan.dependence import Dependence, Product, find_dependences, spread_rows
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.rules import Rule
from fcs.engine.plan.specification import Specification
from fcs.engine.plan.steps import Pattern, Step, with_derived_slots
from fcs.errors import listed

# Past this squared correlation, five sweeps leave over a third of a bad start.
_TIED = 0.8
# The rows in which patterns of missing values are counted, and how many patterns are considered.
_PATTERN_ROWS, _MOST_PATTERNS = 20_000, 500
# The bias that is put up with after the default number of sweeps, in standard errors.
_MOST_BIAS = 0.2
_MOST_ROW_BIAS = 0.05  # The same for one new row, in standard deviations.
_EXACT_WEIGHT = 100
# A group of dependent columns may add this many steps, or this many for each column.
_MOST_STEPS, _STEPS_A_COLUMN = 24, 4
_ROWS_A_SLOPE = 3  # A start from the rows that have all related columns needs this many.
# Past this share of a column's training rows with its partners, the sweeps soon mend a start.
_MOST_OVERLAP = 0.75
_LEAST_OVERLAP = 0.5  # Under this, two columns are examined even if no row lacks both.
# The options of pmm that copy a function's value from the one donor that is nearest in its source.
_NEAREST_DONOR = {"donors": 1, "matchtype": 0, "quantify": False}

Members = frozenset[int]
"""The slots of some dependent columns."""


class Overlaps:
    """How many rows are missing in both columns, for all pairs of the columns that `steps` fill."""

    def __init__(self, spec: Specification, steps: Sequence[Step]) -> None:
        slots = sorted({step.regression.slot for step in steps})
        self.slots = np.array(slots, dtype=np.int64)
        self.n_rows = len(spec.data)
        bits = np.zeros((len(slots), -(-self.n_rows // 64) * 8), np.uint8)
        for row, slot in zip(bits, slots, strict=True):
            row[: -(-self.n_rows // 8)] = np.packbits(spec.columns[slot].missing)
        words = bits.view(np.uint64)
        self.counts = np.zeros((len(slots), len(slots)), dtype=np.int64)
        for j, own in enumerate(words):
            self.counts[j, j:] = self.counts[j:, j] = np.bitwise_count(words[j:] & own).sum(axis=1)


def dependent_columns(
    spec: Specification, steps: Sequence[Step], overlaps: Overlaps
) -> list[Dependence]:
    """Find the columns that nearly determine each other. In new rows, any may be missing."""
    n_columns = len(spec.columns)
    is_data = np.ones(n_columns, dtype=bool)
    is_data[list(spec.passives)] = False
    predictors = {}
    for step in steps:
        own = step.regression.predictors[step.regression.predictors < n_columns]
        if len(step.slots) == 1 and len(own) and not step.choice.method.not_at_random:
            predictors[step.slots[0]] = own[is_data[own]]
    places = np.searchsorted(overlaps.slots, sorted(predictors))
    shared = overlaps.counts[np.ix_(places, places)]
    n_missing = shared.diagonal()
    seldom_observed = n_missing > _LEAST_OVERLAP * (overlaps.n_rows - n_missing[:, None])
    together = (shared > 0) | seldom_observed | spec.for_new_rows
    return find_dependences(spec.columns, predictors, spec.trainable, together)


def find_partners(
    spec: Specification, overlaps: Overlaps, dependences: Iterable[Dependence]
) -> dict[int, set[int]]:
    """For each column, the others that are missing in most of its missing rows, beyond chance.

    One that nearly determines it counts if it is, or may be, missing in any of those rows.
    """
    slots, counts = overlaps.slots, overlaps.counts
    tied = np.zeros(counts.shape, dtype=bool)
    for one in dependences:
        places = np.searchsorted(slots, one.members)
        tied[np.ix_(places, places)] |= one.strength > _TIED
    # Two copies of a third column are copies of each other.
    among = np.ix_(*[tied.any(axis=0)] * 2)
    tied[among] |= np.linalg.matrix_power(tied[among].astype(float), 2) > 0
    sizes = counts.diagonal()
    together = counts > np.outer(sizes, 1 + sizes / overlaps.n_rows) / 2
    together |= tied if spec.for_new_rows else tied & (counts > 0)
    np.fill_diagonal(together, False)
    rows = np.flatnonzero(together.any(axis=1))
    return {int(slots[j]): set(slots[together[j]].tolist()) for j in rows}


def warm_up_steps(
    spec: Specification, fields: Fields, steps: Sequence[Step], together: Mapping[int, set[int]]
) -> list[Step]:
    """Start columns that go missing together from the other columns, the most complete first.

    From random starts, near-copies or a total and its parts would only ever predict each other.
    """
    by_slot = {s.slots[0]: s for s in steps if len(s.regression.predictors) and len(s.slots) == 1}
    together = {slot: others for slot, others in together.items() if slot in by_slot}
    waiting, pmm = set(together).union(*together.values()) & set(by_slot), spec.chooser.find("pmm")
    warm_up: list[Step] = []
    for slot in sorted(waiting, key=lambda at: (by_slot[at].regression.column.n_missing, at)):
        step = by_slot[slot]
        unknown = with_derived_slots(together.get(slot, set()) & waiting, fields.derivations)
        new = replace(step.regression.without(unknown), limits=None)
        choice = step.choice if step.choice.method.draws_starts else pmm
        warm_up.append(Step(0, choice, new, step.groups, step.gate, left_out=step.left_out))
        waiting.remove(slot)
    return warm_up


class JointDraws:
    """Chooses the sets of dependent columns to draw in sequence, and makes the steps that do so.

    A group is all the columns that dependences connect. A set is a part of one that rows lack.
    """

    def __init__(
        self, spec: Specification, fields: Fields, dependences: Sequence[Dependence]
    ) -> None:
        self._spec, self._fields, self._dependences = spec, fields, dependences
        self._pmm = spec.chooser.find("pmm")
        # A column that was found earlier may depend on a later one, so it is drawn after that.
        self._turns = {one.slot: turn for turn, one in enumerate(reversed(dependences), 1)}
        sets: set[Members] = set()
        for group in self._connected(at for one in dependences for at in one.members):
            sets.update(self._sets_in_data(group))
            if spec.for_new_rows:
                sets.update(self._sets_in_new_rows(group))
        self._sets = sorted(sets, key=lambda one: (-len(one), sorted(one)))
        members = set().union(*self._sets)
        # By slot: the column that it is a function of; or its factors, and their product's field.
        self._functions = {one.slot: one.sources[0] for one in dependences if one.is_function}
        self._products = {
            at: (set(one.product.slots) - {at}, self._add_product(one.product, at))
            for one in dependences
            if one.product
            for at in members.intersection(one.product.slots)
        }
        for group in self._connected(members):
            first, *others = self._in_order(group)
            why = (
                f"is closely related to {listed(spec.labels.names[at] for at in others)}, so a row "
                "that lacks several of them has those drawn in sequence, from the other columns"
            )
            spec.log(first, "together", why)

    def _connected(self, slots: Iterable[int]) -> list[Members]:
        """Divide `slots` into the groups of two or more that dependences join."""
        among, groups = set(slots), list[Members]()
        for one in self._dependences:
            if len(joined := among.intersection(one.members)) > 1:
                met = [group for group in groups if not joined.isdisjoint(group)]
                groups = [*(g for g in groups if g not in met), frozenset(joined.union(*met))]
        return groups

    def _bias(self, members: Members) -> float:
        """How much of a start the ordinary sweeps would leave, in standard deviations.

        An exact relation counts for more, since no number of sweeps would move its rows.
        """
        return max(
            one.remainder * one.spread * (_EXACT_WEIGHT if one.is_exact else 1)
            for one in self._dependences
            if len(members.intersection(one.members)) > 1
        )

    def _sets_in_data(self, group: Members) -> list[Members]:
        """The sets within a group that enough rows lack to matter, as far as the steps allow."""
        slots, n = np.array(sorted(group)), len(self._spec.data)
        rows = spread_rows(n, _PATTERN_ROWS)
        missing = np.isnan([self._spec.columns[at].values[rows] for at in slots]).T
        packed = np.packbits(missing[missing.sum(axis=1) > 1], axis=1)
        counts = Counter[Members]()
        for pattern, count in Counter(map(bytes, packed)).most_common(_MOST_PATTERNS):
            is_missing = np.unpackbits(np.frombuffer(pattern, np.uint8), count=len(slots))
            for members in self._connected(slots[is_missing > 0].tolist()):
                counts[members] += count
        # The bias of a mean over all rows, in its standard errors.
        harm = {one: self._bias(one) * c / len(rows) * math.sqrt(n) for one, c in counts.items()}
        worst_first = sorted(harm, key=lambda one: -harm[one])
        return _within_step_limit(group, [one for one in worst_first if harm[one] > _MOST_BIAS])

    def _sets_in_new_rows(self, group: Members) -> list[Members]:
        """New rows may lack anything: the whole group, each of its relations, or their pairs."""
        relations = [frozenset([o.slot, *o.sources]) for o in self._dependences if o.slot in group]
        pairs = [frozenset(two) for one in relations for two in itertools.combinations(one, 2)]
        sets = [one for one in (group, *relations, *pairs) if self._bias(one) > _MOST_ROW_BIAS]
        return _within_step_limit(group, list(dict.fromkeys(sets)))

    def _add_product(self, product: Product, slot: int) -> int:
        """Add the field that a product gives for one of its columns, from the others."""
        columns, powers = self._spec.columns, dict(zip(product.slots, product.powers, strict=True))
        own = powers.pop(slot)
        factors = {columns[at].label: (-p / own, columns[at].extent[0]) for at, p in powers.items()}
        constant, highest = product.constant / own, math.log(2 * columns[slot].extent[1])

        def evaluate(table: Mapping[Hashable, Any]) -> np.ndarray:
            # A draw from 'norm' may be negative.
            logs = (p * np.log(np.maximum(table[k], low / 2)) for k, (p, low) in factors.items())
            return np.exp(np.minimum(constant + sum(logs), highest))[None]

        name = " * ".join(f"{label}^{power:.3g}" for label, (power, _) in factors.items())
        missing = np.any([columns[at].missing for at in powers], axis=0)
        rule = Rule(tuple(powers), True, evaluate)
        return self._fields.add_derived(f"The term {name}", (name,), rule, missing)[0]

    def sweep(self, steps: Sequence[Step], first_stream: int) -> list[Step]:
        """Add each set's steps before its first member's, numbered from `first_stream`."""
        by_slot = {step.slots[0]: step for step in reversed(steps)}
        streams, waiting, sweep = itertools.count(first_stream), list(self._sets), list[Step]()
        for step in steps:
            for members in [one for one in waiting if step.slots[0] in one]:
                waiting.remove(members)
                sweep += self._sequence(members, by_slot, streams)
            sweep.append(self._for_other_rows(step))
        return sweep

    def starts(self, steps: Sequence[Step]) -> list[Step]:
        """Start dependent numbers, if missing in different rows, from the rows that have them all.

        In other rows a predictor holds a start, which blurs the relation; and where few rows have
        both, the sweeps would take hundreds of iterations to sharpen it again.
        """
        spec, found = self._spec, list[Step]()
        by_slot = {step.slots[0]: step for step in steps}
        for one in reversed(self._dependences):
            has_all = ~np.any([spec.columns[at].missing for at in one.members], axis=0)
            n_rows = np.count_nonzero(has_all & (spec.trainable is None or spec.trainable))
            predictors = {*one.members, *one.others}
            if n_rows < _ROWS_A_SLOPE * sum(spec.columns[at].width for at in predictors):
                continue
            for slot in one.members:
                step, old = by_slot[slot], by_slot[slot].regression
                is_blurred = n_rows < _MOST_OVERLAP * spec.n_trainable(slot)
                if is_blurred and not (old.column.n_levels or step.gate):
                    new = old.without(set(old.predictors.tolist()) - predictors)
                    new = replace(new, limits=None, clusters=None)
                    found.append(Step(0, self._pmm, new, trains_with=one.members))
        return found

    def _in_order(self, members: Members) -> list[int]:
        """Sources come first, but for a column that `post` edits, so that the others follow it."""
        posts = self._spec.posts
        return sorted(members, key=lambda at: (at not in posts, self._turns.get(at, 0), at))

    def _sequence(
        self, members: Members, steps: Mapping[int, Step], streams: Iterator[int]
    ) -> Iterator[Step]:
        """A step for each of a set's columns, in its rows, without those that come after it."""
        order, pattern = self._in_order(members), self._pattern(members)
        derivations = [*self._fields.derivations, *self._fields.terms]
        for at, slot in enumerate(order):
            step = steps[slot].without(with_derived_slots(order[at + 1 :], derivations))
            if self._is_constrained(step):
                step = step.with_regression(limits=None)
            choice = self._pmm if step.choice.method.names_predictors else step.choice
            step = replace(step, stream=next(streams), choice=choice, pattern=pattern)
            yield self._with_exact_relation(step)

    def _pattern(self, members: Members) -> Pattern:
        larger = [tuple(sorted(one)) for one in self._sets if one > members]
        return Pattern(tuple(sorted(members)), tuple(larger))

    def _is_constrained(self, step: Step) -> bool:
        """Whether imputed cells bound or gate the step."""
        sources = self._spec.lineage.closure(step.constraints)
        return any(self._spec.columns[at].n_missing or at in self._spec.filled for at in sources)

    def _for_other_rows(self, step: Step) -> Step:
        """Spare an ordinary step the rows that a set has drawn, unless it must draw them last."""
        drawn = self._pattern(frozenset(step.slots[:1])).larger
        if not drawn or _keeps_its_model(step):
            return step
        if not self._is_constrained(step):
            step = replace(step, pattern=Pattern((), drawn))
        return self._with_exact_relation(step)

    def _with_exact_relation(self, step: Step) -> Step:
        """Make a step keep an exact relation to its predictors that no linear model holds."""
        if _keeps_its_model(step):
            return step
        old, method = step.regression, step.choice.method
        predictors, source = set(old.predictors.tolist()), self._functions.get(old.slot)
        can_match = method.copies and _NEAREST_DONOR.keys() <= set(method.option_names)
        if source in predictors and (can_match or old.column.n_levels):
            choice = step.choice if can_match else self._pmm
            choice = replace(choice, method=choice.method.with_options(_NEAREST_DONOR))
            step = step.without(predictors - {source}).with_regression(weights=None)
            return replace(step, choice=choice, left_out={})
        if old.slot in self._products:
            factors, product = self._products[old.slot]
            if factors <= predictors:
                slots, roles = np.append(product, old.predictors), np.append(1, old.roles)
                return step.with_regression(predictors=slots, roles=roles)
        return step


def _keeps_its_model(step: Step) -> bool:
    """Whether the user's model must impute all of a column's rows, with its own predictors."""
    method = step.choice.method
    return method.names_predictors or "multilevel" in method.abilities


def _within_step_limit(group: Members, sets: list[Members]) -> list[Members]:
    """As many of `sets`, from the first, as the steps that a group may add suffice for."""
    most = max(_MOST_STEPS, _STEPS_A_COLUMN * len(group))
    totals = itertools.accumulate(map(len, sets))
    return [one for one, total in zip(sets, totals, strict=True) if total <= most]
