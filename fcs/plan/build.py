"""From the arguments of `mice` to a `Plan`."""

import dataclasses

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError
from fcs.plan import cautions, schedule
from fcs.plan.draft import Draft, Target
from fcs.plan.fields import Fields
from fcs.plan.predictors import CLUSTER, Predictors
from fcs.plan.rows import complete_codes
from fcs.plan.settings import Settings
from fcs.plan.steps import Plan, Step
from fcs.tables.visit import Regression


def build_plan(data: pd.DataFrame, settings: Settings) -> Plan:
    """Check all arguments against `data`, and resolve them into steps."""
    draft = Draft(data, settings)
    predictors = Predictors(draft)
    fields = Fields(draft, predictors.needed)
    models = {t: _step(draft, fields, t) for t in (*predictors.hidden, *predictors.targets)}
    visits = [*predictors.hidden, *(t for name in draft.order for t in draft.targets.get(name, ()))]
    steps = [dataclasses.replace(models[target], stream=at) for at, target in enumerate(visits)]
    steps = schedule.constraints_last(steps, draft.lineage)

    slots = sorted({step.regression.slot for step in steps})
    overlaps = schedule.Overlaps(slots, [draft.columns[slot].missing for slot in slots])
    cautions.check_rows(draft)
    cautions.check_levels(draft, steps)
    cautions.check_pairs(draft, steps, overlaps)
    derivations = tuple(fields.derivations)
    warm_up = schedule.warm_up_steps(steps, overlaps, derivations, draft.chooser.find("pmm"))
    names = draft.labels.names
    return Plan(
        data=data,
        columns=draft.columns,
        fields=fields.by_slot,
        requested={at: draft.where[at] for at in sorted(draft.filled)},
        trainable=draft.trainable,
        derivations=derivations,
        warm_up=schedule.with_derivations(warm_up, derivations) if warm_up else (),
        sweep=schedule.with_derivations(steps, derivations),
        events=tuple(dict.fromkeys(draft.events)),
        blocks={name: [names[at] for at in members] for name, members in draft.blocks.items()},
        method=draft.method,
        predictor_matrix=_predictor_matrix(draft, predictors),
        visit_sequence=_visit_sequence(draft),
        formulas={name: formula.text for name, formula in draft.formulas.items()},
    )


def _step(draft: Draft, fields: Fields, target: Target) -> Step:
    position = target.position
    plain, derived = np.flatnonzero(Predictors.plain(target)), fields.term_slots(target)
    regression = Regression(
        column=draft.columns[position],
        slot=position,
        predictors=np.concatenate([plain, derived]).astype(np.int64),
        roles=np.concatenate([target.codes[plain], np.ones(len(derived), np.int64)]),
        clusters=_clusters(draft, target),
        weights=draft.weights,
        limits=draft.limits.get(position),
    )
    groups = () if regression.column.is_constant else draft.groups
    step = Step(
        0, target.choice, regression, groups, draft.gates.get(position), draft.posts.get(position)
    )
    cautions.check_step(draft, fields, step, 1 + int(draft.widths[plain].sum()) + len(derived))
    return step


def _clusters(draft: Draft, target: Target) -> np.ndarray | None:
    if "multilevel" not in target.choice.method.abilities:
        return None
    marked = np.flatnonzero(target.codes == CLUSTER)
    if len(marked) != 1:
        raise FcsValueError(
            f"Method {target.choice.name!r} of column {draft.labels.names[target.position]!r} "
            f"needs one cluster column, but predictor_matrix marks {len(marked)} with -2."
        )
    return complete_codes(draft.columns[marked[0]], "predictor code -2")


def _predictor_matrix(draft: Draft, predictors: Predictors) -> np.ndarray:
    """The codes in force, by block; a formula's row marks every column that it reads."""
    matrix = np.zeros((len(draft.blocks), len(draft.columns)), dtype=np.int64)
    for row, (name, members) in zip(matrix, draft.blocks.items(), strict=True):
        for target in draft.targets.get(name, ()):
            row[:] = np.where(target.codes, target.codes, row)
            for term in target.terms:
                row[draft.labels.positions(list(term.columns), "formulas")] = 1
        if name not in draft.targets and (codes := draft.model_of(name, members[0])[0]) is not None:
            row[:] = codes * (predictors.is_fit | (codes == CLUSTER))
    return matrix


def _visit_sequence(draft: Draft) -> list:
    if draft.settings.visit_sequence is not None:
        return draft.order
    return sorted(draft.order, key=lambda name: draft.blocks[name][0] in draft.passives)
