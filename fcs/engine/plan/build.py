"""From the arguments of `mice` to a `Plan`."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fcs.backends.visit import Regression
from fcs.engine.plan import cautions, limits, schedule
from fcs.engine.plan.blocks import formula_text
from fcs.engine.plan.constant_predictors import ConstantPredictors
from fcs.engine.plan.draft import Draft, Target
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.joint_draws import JointDraws, dependences_of
from fcs.engine.plan.predictors import CLUSTER, Predictors
from fcs.engine.plan.rows import complete_codes
from fcs.engine.plan.settings import Settings
from fcs.engine.plan.steps import Gaps, Outline, Plan, Step
from fcs.errors import FcsValueError
from fcs.threads import single_threaded_blas


def build_plan(data: pd.DataFrame, settings: Settings) -> Plan:
    """Check all arguments against `data`, and resolve them into steps."""
    draft = Draft(data, settings)
    if settings.substantive is None:
        model, predictors = None, Predictors(draft)
    else:
        from fcs.engine.plan.substantive import Substantive

        model = Substantive(draft)
        predictors = Predictors(draft, [*model.covariates, *model.outcomes])
        model.choose_methods([*predictors.hidden, *predictors.targets])
    fields = Fields(draft, predictors.needed)
    models = {t: _step(draft, fields, t) for t in (*predictors.hidden, *predictors.targets)}
    # The columns of a substantive model learn from all rows, and have their own way to mix.
    inside = {t.position for t in models if model is not None and model.holds(t.position)}
    constants = ConstantPredictors(draft, fields)
    models |= {t: constants.removed_from(models[t]) for t in models if t.position not in inside}
    visits = [*predictors.hidden, *(t for name in draft.order for t in draft.targets.get(name, ()))]
    steps = [dataclasses.replace(models[target], stream=at) for at, target in enumerate(visits)]
    steps = schedule.constraints_last(steps, draft.lineage)
    steps = limits.with_mutual_limits(draft, steps, fields.by_slot.keys() - inside)

    slots = sorted({step.regression.slot for step in steps})
    overlaps = schedule.Overlaps(slots, [draft.columns[slot].missing for slot in slots])
    with single_threaded_blas():
        dependences = dependences_of(draft, steps, overlaps)
        overlaps.tie(dependences)
    cautions.check_rows(draft)
    cautions.check_levels(draft, steps)
    cautions.check_pairs(draft, steps, overlaps)
    pmm = draft.chooser.find("pmm")
    warm_up = schedule.warm_up_steps(steps, overlaps, fields.derivations, pmm)
    if model is not None:
        from fcs.engine.plan.compatible import Compatibility

        ordinary, compatibility = steps, Compatibility(draft, fields, model, steps, overlaps)
        steps = compatibility.sweep(ordinary)
        warm_up += compatibility.burn_in(ordinary, steps, len(steps) + len(warm_up))
    outside = [one for one in dependences if inside.isdisjoint([one.slot, *one.sources])]
    joint = JointDraws(draft, fields, outside)
    warm_up += joint.starts(steps, len(steps) + len(warm_up))
    steps = joint.sweep(steps, len(steps) + len(warm_up))
    joint.log()
    derivations = tuple(fields.derivations)
    outline, requested = _outline(draft, predictors), _requested(draft)
    return Plan(
        data=data,
        columns=draft.columns,
        fields=fields.by_slot,
        requested=requested,
        trainable=draft.trainable,
        derivations=derivations,
        warm_up=schedule.with_derivations(warm_up, derivations) if warm_up else (),
        sweep=schedule.with_derivations(steps, derivations),
        events=tuple(dict.fromkeys(draft.events)),
        outline=outline,
    )


def _requested(draft: Draft) -> Mapping[int, np.ndarray]:
    if draft.settings.where is not None:
        return {at: draft.where[at] for at in sorted(draft.filled)}
    for column in draft.columns:
        vars(column).pop("missing", None)  # Only planning needs it often.
    return Gaps({at: draft.columns[at] for at in sorted(draft.filled)})


def _outline(draft: Draft, predictors: Predictors) -> Outline:
    names, order = draft.labels.names, draft.order
    blocks = {name: [names[at] for at in members] for name, members in draft.blocks.items()}
    if draft.settings.visit_sequence is None:
        order = sorted(order, key=lambda name: draft.blocks[name][0] in draft.passives)
    # Spelt out, so that a dot keeps its meaning when columns are added.
    formulas = {
        name: formula_text(blocks[name], [term.label for term in formula.terms])
        for name, formula in draft.formulas.items()
    }
    return Outline(blocks, draft.method, _predictor_matrix(draft, predictors), order, formulas)


def _step(draft: Draft, fields: Fields, target: Target) -> Step:
    position = target.position
    plain, derived = np.flatnonzero(Predictors.plain(target)), fields.term_slots(target)
    clusters = None
    if "multilevel" in target.choice.method.abilities:
        cluster = _cluster_column(draft, target)
        clusters = complete_codes(draft.columns[cluster], "predictor code -2")
        for averaged in np.flatnonzero(target.codes >= 3).tolist():
            derived += fields.cluster_mean_slots(averaged, cluster, clusters)
    regression = Regression(
        column=draft.columns[position],
        slot=position,
        predictors=np.concatenate([plain, derived]).astype(np.int64),
        roles=np.concatenate([target.codes[plain], np.ones(len(derived), np.int64)]),
        clusters=clusters,
        weights=draft.weights,
        limits=draft.limits.get(position),
        companions={at: draft.columns[at] for at in target.companions},
    )
    groups = () if regression.column.is_constant else draft.groups
    posts = draft.posts_of([position, *target.companions])
    step = Step(0, target.choice, regression, groups, draft.gates.get(position), posts)
    cautions.check_step(draft, fields, step, 1 + int(draft.widths[plain].sum()) + len(derived))
    limits.check_censoring(draft, step)
    return step


def _cluster_column(draft: Draft, target: Target) -> int:
    marked = np.flatnonzero(target.codes == CLUSTER)
    if len(marked) != 1:
        raise FcsValueError(
            f"Method {target.choice.name!r} of column {draft.labels.names[target.position]!r} "
            f"needs one cluster column, but predictor_matrix marks {len(marked)} with -2."
        )
    return int(marked[0])


def _predictor_matrix(draft: Draft, predictors: Predictors) -> np.ndarray:
    """The codes in force, by block; a formula's row marks every column that it reads.

    A block whose method uses none shows those it was given, to be passed back with another method.
    """
    matrix = np.zeros((len(draft.blocks), len(draft.columns)), dtype=np.int64)
    for row, (name, members) in zip(matrix, draft.blocks.items(), strict=True):
        targets = [t for t in draft.targets.get(name, ()) if t.choice.method.uses_predictors]
        for target in targets:
            row[:] = np.where(target.codes, target.codes, row)
            for term in target.terms:
                row[draft.labels.positions(list(term.columns), "formulas")] = 1
        if not targets and (codes := draft.model_of(name, members[0])[0]) is not None:
            row[:] = codes * (predictors.is_fit | (codes == CLUSTER))
    return matrix
