"""A plan that is ready for gaps which its own data does not have."""

import dataclasses
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.engine.plan import build, schedule
from fcs.engine.plan.choices import given_methods
from fcs.engine.plan.constant_predictors import ConstantPredictors
from fcs.engine.plan.dependence import Dependence
from fcs.engine.plan.draft import Draft, Target
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.joint_draws import JointDraws, dependences_of
from fcs.engine.plan.labels import items
from fcs.engine.plan.limits import with_mutual_limits
from fcs.engine.plan.predictors import Predictors
from fcs.engine.plan.rules import Passive, Rule, is_passive
from fcs.engine.plan.settings import Settings
from fcs.engine.plan.steps import Plan, Step
from fcs.errors import FcsError
from fcs.threads import single_threaded_blas


@dataclass(frozen=True, eq=False)
class Portable:
    """A `plan` with a step or a derivation for every field that can have one.

    `written` holds the passive rules and conditions as the user gave them, and `by` the slots that
    divide the rows. `refusals` says, by slot, why a complete column can have no model.
    """

    plan: Plan
    written: Mapping[Rule, str | Passive]
    by: tuple[int, ...]
    refusals: Mapping[int, str]


def build_portable(data: pd.DataFrame, settings: Settings) -> Portable:
    """Like `build_plan`, with a spare model for each complete column.

    The run's own models keep their predictors, and the warm-up serves any pattern of gaps.
    """
    in_use = np.zeros(data.shape[1], dtype=bool)
    in_use[list(Predictors(Draft(data, settings)).needed)] = True
    draft = _WithSpares(data, settings, in_use)
    predictors = Predictors(draft)
    for target in predictors.hidden:
        target.codes *= in_use
    fields = Fields(draft, predictors.needed)
    own = [t for name in draft.order for t in draft.targets.get(name, ()) if t not in draft.spares]
    steps, refusals = [], {}
    for stream, target in enumerate([*predictors.hidden, *own, *draft.spares]):
        try:
            steps.append(dataclasses.replace(build._step(draft, fields, target), stream=stream))
        except FcsError as error:
            refusals[target.position] = str(error)
    constants = ConstantPredictors(draft, fields)
    steps = schedule.constraints_last(list(map(constants.removed_from, steps)), draft.lineage)
    steps = with_mutual_limits(draft, steps, fields.by_slot)
    with single_threaded_blas():
        dependences = dependences_of(draft, steps, None)
    joint = JointDraws(draft, fields, dependences, any_rows=True)
    passives = [one for one in fields.derivations if one.column is not None]
    derivations = (*passives, *fields.terms)
    ties = _Ties(draft, steps, dependences)
    warm_up = schedule.warm_up_steps(steps, ties, derivations, draft.chooser.find("pmm"))
    # A refused step leaves a stream unused, so the warm-up's are numbered anew.
    first = len(steps) + len(refusals)
    warm_up = [dataclasses.replace(one, stream=first + at) for at, one in enumerate(warm_up)]
    steps = joint.sweep(steps, first + len(warm_up))
    plan = Plan(
        data,
        draft.columns,
        fields.by_slot,
        {at: draft.where[at] for at in sorted(draft.filled)},
        draft.trainable,
        derivations,
        schedule.with_derivations(warm_up, derivations) if warm_up else (),
        schedule.with_derivations(steps, derivations),
        (),
        build._outline(draft, predictors),
    )
    return Portable(plan, draft.written(), tuple(draft.by), refusals)


class _WithSpares(Draft):
    """A draft in which complete columns have methods too. `in_use` masks the run's own columns."""

    def __init__(self, data: pd.DataFrame, settings: Settings, in_use: np.ndarray) -> None:
        self._in_use = in_use
        self.spares: list[Target] = []
        super().__init__(data, settings)

    def _read_methods(self) -> None:
        super()._read_methods()
        self._given = given_methods(self.settings.method, self.blocks, self.labels)
        self._block_of = {at: name for name, members in self.blocks.items() for at in members}
        is_complete = np.array([not column.n_missing for column in self.columns])
        self._available = self._in_use | is_complete
        for position in np.flatnonzero(is_complete).tolist():
            if position in self.filled or position in self.by:
                continue
            block = self._block_of.get(position, self.labels.names[position])
            if is_passive(method := self._given.get(block)):
                self._read_passive(block, method, [position])
            elif self.columns[position].usable:
                self.spares.append(self._spare(block, position, method))
                self.targets.setdefault(block, []).append(self.spares[-1])
                self.method[block] = self.method.get(block) or self.spares[-1].choice.name
                self.filled.add(position)

    def _spare(self, block: Hashable, position: int, method: Any) -> Target:
        codes, terms = self.model_of(block, position) if position in self._block_of else (None, ())
        # quickpred gives a complete column no predictors, since it expects no model of it.
        if codes is None or not (codes.any() or block in self.formulas):
            codes = (self._in_use if self._in_use.any() else self._available).astype(np.int64)
        codes = codes * self._available
        size = 1 + len(terms) + int(self.widths[codes != 0].sum())
        blots = dict(items(self.settings.blots, "blots"))
        options = dict(items(blots.get(block), "blots"))
        options.update(items(blots.get(self.labels.names[position]), "blots"))
        for offered in (method, self.default_for([position], size)):
            with suppress(FcsError):
                choice = self.chooser.with_options(self.chooser.find(offered), options, block)
                abilities = choice.method.abilities & {"new rows", "multivariate"}
                if abilities == {"new rows"} and self.columns[position].kind in choice.method.kinds:
                    return Target(block, position, choice, codes, terms)
        return Target(block, position, self.chooser.find("pmm"), codes, terms)

    def written(self) -> dict[Rule, str | Passive]:
        conditions = self.labels.keyed(self.settings.only_if, "only_if")
        written = {gate.condition: conditions[at][0] for at, gate in self.gates.items()}
        return written | {
            rule: self._given[self._block_of[at]] for at, rule in self.passives.items()
        }


class _Ties(schedule.Overlaps):
    """Columns that go missing together in the data, and tied ones, which might in other rows."""

    def __init__(self, draft: Draft, steps: list[Step], dependences: list[Dependence]) -> None:
        slots = sorted({step.regression.slot for step in steps})
        super().__init__(slots, [np.ones(len(draft.data), dtype=bool)] * len(slots))
        self.tie(dependences)
        self._seen = schedule.Overlaps(slots, [draft.columns[at].missing for at in slots])

    def shadows(self) -> dict[int, set[int]]:
        tied, seen = super().shadows(), self._seen.shadows()
        return {at: tied.get(at, set()) | seen.get(at, set()) for at in {*tied, *seen}}
