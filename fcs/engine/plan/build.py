"""From the arguments of `mice` to a `Plan`."""

import dataclasses
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.visit import Regression
from fcs.engine.plan.arguments import Settings, complete_codes, formula_text, items
from fcs.engine.plan.checks import (
    check_censoring,
    check_pairs,
    check_rows,
    check_step,
    check_unseen_levels,
    with_mutual_limits,
)
from fcs.engine.plan.choices import given_methods
from fcs.engine.plan.dependence import Dependence
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.missing_together import JointDraws, Overlaps, dependences_of, warm_up_steps
from fcs.engine.plan.predictors import CLUSTER, ConstantPredictors, Predictors
from fcs.engine.plan.rules import Passive, Rule, is_passive
from fcs.engine.plan.specification import Specification, Target
from fcs.engine.plan.steps import Gaps, Outline, Plan, Step, constraints_last, with_derivations
from fcs.errors import FcsError, FcsValueError
from fcs.threads import single_threaded_blas


def build_plan(data: pd.DataFrame, settings: Settings) -> Plan:
    """Check all arguments against `data`, and resolve them into steps."""
    spec = Specification(data, settings)
    if settings.substantive is None:
        model, predictors = None, Predictors(spec)
    else:
        from fcs.engine.plan.substantive import Substantive

        model = Substantive(spec)
        predictors = Predictors(spec, [*model.covariates, *model.outcomes])
        model.choose_methods([*predictors.hidden, *predictors.targets])
    fields = Fields(spec, predictors.needed)
    models = {t: _step(spec, fields, t) for t in (*predictors.hidden, *predictors.targets)}
    # The columns of a substantive model learn from all rows, and have their own way to mix.
    inside = {t.position for t in models if model is not None and model.holds(t.position)}
    constants = ConstantPredictors(spec, fields)
    models |= {t: constants.removed_from(models[t]) for t in models if t.position not in inside}
    visits = [*predictors.hidden, *(t for name in spec.order for t in spec.targets.get(name, ()))]
    steps = [dataclasses.replace(models[target], stream=at) for at, target in enumerate(visits)]
    steps = constraints_last(steps, spec.lineage)
    steps = with_mutual_limits(spec, steps, fields.by_slot.keys() - inside)

    slots = sorted({step.regression.slot for step in steps})
    overlaps = Overlaps(slots, [spec.columns[slot].missing for slot in slots])
    with single_threaded_blas():
        dependences = dependences_of(spec, steps, overlaps)
        overlaps.tie(dependences)
    check_rows(spec)
    check_unseen_levels(spec, steps)
    check_pairs(spec, steps, overlaps)
    pmm = spec.chooser.find("pmm")
    warm_up = warm_up_steps(steps, overlaps, fields.derivations, pmm)
    if model is not None:
        from fcs.engine.plan.compatible import Compatibility

        ordinary, compatibility = steps, Compatibility(spec, fields, model, steps, overlaps)
        steps = compatibility.sweep(ordinary)
        warm_up += compatibility.burn_in(ordinary, steps, len(steps) + len(warm_up))
    outside = [one for one in dependences if inside.isdisjoint([one.slot, *one.sources])]
    joint = JointDraws(spec, fields, outside)
    warm_up += joint.starts(steps, len(steps) + len(warm_up))
    steps = joint.sweep(steps, len(steps) + len(warm_up))
    joint.log()
    derivations = tuple(fields.derivations)
    outline, requested = _outline(spec, predictors), _requested(spec)
    return Plan(
        data=data,
        columns=spec.columns,
        fields=fields.by_slot,
        requested=requested,
        trainable=spec.trainable,
        derivations=derivations,
        warm_up=with_derivations(warm_up, derivations) if warm_up else (),
        sweep=with_derivations(steps, derivations),
        events=tuple(dict.fromkeys(spec.events)),
        outline=outline,
    )


def _requested(spec: Specification) -> Mapping[int, np.ndarray]:
    if spec.settings.where is not None:
        return {at: spec.where[at] for at in sorted(spec.filled)}
    for column in spec.columns:
        vars(column).pop("missing", None)  # Only planning needs it often.
    return Gaps({at: spec.columns[at] for at in sorted(spec.filled)})


def _outline(spec: Specification, predictors: Predictors) -> Outline:
    names, order = spec.labels.names, spec.order
    blocks = {name: [names[at] for at in members] for name, members in spec.blocks.items()}
    if spec.settings.visit_sequence is None:
        order = sorted(order, key=lambda name: spec.blocks[name][0] in spec.passives)
    # Spelt out, so that a dot keeps its meaning when columns are added.
    formulas = {
        name: formula_text(blocks[name], [term.label for term in formula.terms])
        for name, formula in spec.formulas.items()
    }
    return Outline(blocks, spec.method, _predictor_matrix(spec, predictors), order, formulas)


def _step(spec: Specification, fields: Fields, target: Target) -> Step:
    position = target.position
    plain, derived = np.flatnonzero(Predictors.plain(target)), fields.term_slots(target)
    clusters = None
    if "multilevel" in target.choice.method.abilities:
        cluster = _cluster_column(spec, target)
        clusters = complete_codes(spec.columns[cluster], "predictor code -2")
        for averaged in np.flatnonzero(target.codes >= 3).tolist():
            derived += fields.cluster_mean_slots(averaged, cluster, clusters)
    regression = Regression(
        column=spec.columns[position],
        slot=position,
        predictors=np.concatenate([plain, derived]).astype(np.int64),
        roles=np.concatenate([target.codes[plain], np.ones(len(derived), np.int64)]),
        clusters=clusters,
        weights=spec.weights,
        limits=spec.limits.get(position),
        companions={at: spec.columns[at] for at in target.companions},
    )
    groups = () if regression.column.is_constant else spec.groups
    posts = spec.posts_of([position, *target.companions])
    step = Step(0, target.choice, regression, groups, spec.gates.get(position), posts)
    check_step(spec, fields, step, 1 + int(spec.widths[plain].sum()) + len(derived))
    check_censoring(spec, step)
    return step


def _cluster_column(spec: Specification, target: Target) -> int:
    marked = np.flatnonzero(target.codes == CLUSTER)
    if len(marked) != 1:
        raise FcsValueError(
            f"Method {target.choice.name!r} of column {spec.labels.names[target.position]!r} "
            f"needs one cluster column, but predictor_matrix marks {len(marked)} with -2."
        )
    return int(marked[0])


def _predictor_matrix(spec: Specification, predictors: Predictors) -> np.ndarray:
    """The codes in force, by block; a formula's row marks every column that it reads.

    A block whose method uses none shows those it was given, to be passed back with another method.
    """
    matrix = np.zeros((len(spec.blocks), len(spec.columns)), dtype=np.int64)
    for row, (name, members) in zip(matrix, spec.blocks.items(), strict=True):
        targets = [t for t in spec.targets.get(name, ()) if t.choice.method.uses_predictors]
        for target in targets:
            row[:] = np.where(target.codes, target.codes, row)
            for term in target.terms:
                row[spec.labels.positions(list(term.columns), "formulas")] = 1
        if not targets and (codes := spec.model_of(name, members[0])[0]) is not None:
            row[:] = codes * (predictors.is_fit | (codes == CLUSTER))
    return matrix


@dataclass(frozen=True, eq=False)
class ReusablePlan:
    """A `plan` with a step or a derivation for every field that can have one.

    `written` holds the passive rules and conditions as the user gave them, and `by` the slots that
    divide the rows. `refusals` says, by slot, why a complete column can have no model.
    """

    plan: Plan
    written: Mapping[Rule, str | Passive]
    by: tuple[int, ...]
    refusals: Mapping[int, str]


def build_reusable_plan(data: pd.DataFrame, settings: Settings) -> ReusablePlan:
    """Like `build_plan`, with a spare model for each complete column.

    The run's own models keep their predictors, and the warm-up serves any pattern of gaps.
    """
    in_use = np.zeros(data.shape[1], dtype=bool)
    in_use[list(Predictors(Specification(data, settings)).needed)] = True
    spec = _WithSpares(data, settings, in_use)
    predictors = Predictors(spec)
    for target in predictors.hidden:
        target.codes *= in_use
    fields = Fields(spec, predictors.needed)
    own = [t for name in spec.order for t in spec.targets.get(name, ()) if t not in spec.spares]
    steps, refusals = [], {}
    for stream, target in enumerate([*predictors.hidden, *own, *spec.spares]):
        try:
            steps.append(dataclasses.replace(_step(spec, fields, target), stream=stream))
        except FcsError as error:
            refusals[target.position] = str(error)
    constants = ConstantPredictors(spec, fields)
    steps = constraints_last(list(map(constants.removed_from, steps)), spec.lineage)
    steps = with_mutual_limits(spec, steps, fields.by_slot)
    with single_threaded_blas():
        dependences = dependences_of(spec, steps, None)
    joint = JointDraws(spec, fields, dependences, any_rows=True)
    passives = [one for one in fields.derivations if one.column is not None]
    derivations = (*passives, *fields.terms)
    ties = _Ties(spec, steps, dependences)
    warm_up = warm_up_steps(steps, ties, derivations, spec.chooser.find("pmm"))
    # A refused step leaves a stream unused, so the warm-up's are numbered anew.
    first = len(steps) + len(refusals)
    warm_up = [dataclasses.replace(one, stream=first + at) for at, one in enumerate(warm_up)]
    steps = joint.sweep(steps, first + len(warm_up))
    plan = Plan(
        data,
        spec.columns,
        fields.by_slot,
        {at: spec.where[at] for at in sorted(spec.filled)},
        spec.trainable,
        derivations,
        with_derivations(warm_up, derivations) if warm_up else (),
        with_derivations(steps, derivations),
        (),
        _outline(spec, predictors),
    )
    return ReusablePlan(plan, spec.written(), tuple(spec.by), refusals)


class _WithSpares(Specification):
    """A spec in which complete columns have methods too. `in_use` masks the run's own columns."""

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


class _Ties(Overlaps):
    """Columns that go missing together in the data, and tied ones, which might in other rows."""

    def __init__(
        self, spec: Specification, steps: list[Step], dependences: list[Dependence]
    ) -> None:
        slots = sorted({step.regression.slot for step in steps})
        super().__init__(slots, [np.ones(len(spec.data), dtype=bool)] * len(slots))
        self.tie(dependences)
        self._seen = Overlaps(slots, [spec.columns[at].missing for at in slots])

    def missing_together(self) -> dict[int, set[int]]:
        tied, seen = super().missing_together(), self._seen.missing_together()
        return {at: tied.get(at, set()) | seen.get(at, set()) for at in {*tied, *seen}}
