"""From the arguments of `mice` to a `Plan`, stage by stage."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fcs.backends.visit import ConditionalModel
from fcs.engine.plan import checks, missing_together
from fcs.engine.plan.arguments import Settings, complete_codes, formula_text
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.predictors import ConstantPredictors, screen_predictors
from fcs.engine.plan.specification import (
    CLUSTER,
    Specification,
    Target,
    add_spare_models,
    choose_methods,
    read_arguments,
    read_constraints,
)
from fcs.engine.plan.steps import (
    MissingMasks,
    Outline,
    Plan,
    Step,
    constraints_last,
    with_derivations,
)
from fcs.errors import FcsError, FcsValueError
from fcs.threads import single_threaded_blas

if TYPE_CHECKING:
    from fcs.engine.plan.substantive import Substantive


def build_plan(data: pd.DataFrame, settings: Settings, *, for_new_rows: bool = False) -> Plan:
    """Check all arguments against `data`, and resolve them into steps.

    A plan `for_new_rows` serves any pattern of missing values, so complete columns have models too.
    The run's own models keep their predictors, and its warnings are not sought again.
    """
    spec = read_arguments(data, settings)
    spec = choose_methods(spec)
    if for_new_rows:
        spec = add_spare_models(spec, screen_predictors(read_constraints(spec)).needed)
    spec = read_constraints(spec)
    spec, substantive = _choose_predictors(spec)
    fields = Fields(spec)
    spec = replace(spec, columns=fields.columns)
    steps, refusals = _make_steps(spec, fields)
    steps = constraints_last(steps, spec.lineage)
    steps = _with_mutual_limits(spec, steps, fields.by_slot.keys() - spec.in_substantive)
    warm_up, sweep = _schedule(spec, fields, steps, substantive, len(steps) + len(refusals))
    return _assemble(spec, fields, warm_up, sweep, refusals)


def _choose_predictors(spec: Specification) -> tuple[Specification, "Substantive | None"]:
    """Screen the predictors, and let a substantive model choose the methods of its columns."""
    model = None
    if spec.settings.substantive is not None:
        from fcs.engine.plan.substantive import Substantive

        model = Substantive(spec)
    spec = screen_predictors(spec, [*model.covariates, *model.outcomes] if model else ())
    checks.check_values(spec)
    if model is None:
        return spec, None
    inside = frozenset(one.position for one in spec.models if model.holds(one.position))
    return replace(model.choose_methods(spec), in_substantive=inside), model


def _make_steps(spec: Specification, fields: Fields) -> tuple[list[Step], dict[int, str]]:
    """Return a step for each visit, numbered in order; and by slot, why a column can have none."""
    steps, refusals = {}, {}
    for target in spec.models:
        try:
            steps[target] = _make_step(spec, fields, target)
        except FcsError as error:
            if not spec.for_new_rows:
                raise
            refusals[target.position] = str(error)  # It matters only if a new row lacks the column.
    constants = ConstantPredictors(spec, fields)
    for target, step in steps.items():
        if target.position not in spec.in_substantive:
            steps[target] = constants.remove_from(step)
    own = [one for name in spec.order for one in spec.targets.get(name, ()) if not one.is_spare]
    spares = sorted((one for one in spec.models if one.is_spare), key=lambda one: one.position)
    visits = enumerate([*spec.hidden, *own, *spares])
    return [replace(steps[one], stream=at) for at, one in visits if one in steps], refusals


def _make_step(spec: Specification, fields: Fields, target: Target) -> Step:
    position = target.position
    plain, derived = np.flatnonzero(target.predictors), fields.term_slots(target)
    clusters = None
    if "multilevel" in target.choice.method.abilities:
        cluster = _cluster_column(spec, target)
        clusters = complete_codes(spec.columns[cluster], "predictor code -2")
        for averaged in np.flatnonzero(target.codes >= 3).tolist():
            derived += fields.cluster_mean_slots(averaged, cluster, clusters)
    regression = ConditionalModel(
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
    checks.check_step(spec, fields, step, 1 + int(spec.widths[plain].sum()) + len(derived))
    return step


def _cluster_column(spec: Specification, target: Target) -> int:
    marked = np.flatnonzero(target.codes == CLUSTER)
    if len(marked) != 1:
        raise FcsValueError(
            f"Method {target.choice.name!r} of column {spec.labels.names[target.position]!r} "
            f"needs one cluster column, but predictor_matrix marks {len(marked)} with -2."
        )
    return int(marked[0])


def _with_mutual_limits(
    spec: Specification, steps: Sequence[Step], slots: Container[int]
) -> list[Step]:
    """Let a column bound the columns that bound it, and mark the limits that may give way.

    Where `end` must follow `start`, an imputed `start` must precede an observed `end`, if both are
    among `slots`. A limit gives way if it is only implied, or if it follows a later column, whose
    own bounds then restore it.
    """
    implied = {
        (limit, 1 - side): slot
        for slot, limits in spec.limits.items()
        for side, limit in enumerate(limits)
        if type(limit) is int and slot in slots and limit in slots and slot not in spec.gates
        if not checks.share_outside(spec, slot, [side])
    }
    marked, later = [], set[int]()
    for step in reversed(steps) if spec.limits else ():
        old = step.regression
        limits: list[Any] = list(old.limits or (-np.inf, np.inf))
        sides = [type(at) is int and bool(later & spec.lineage.closure([at])) for at in limits]
        for side in (0, 1) if "bounds" in step.choice.method.abilities else ():
            if type(limits[side]) is not int and np.isinf(limits[side]):
                limits[side] = implied.get((old.slot, side), limits[side])
                sides[side] = (old.slot, side) in implied
        later.update(step.slots)
        if any(sides):
            step = step.with_regression(limits=tuple(limits), provisional=tuple(sides))
        marked.append(step)
    return marked[::-1] or list(steps)


def _schedule(
    spec: Specification, fields: Fields, steps: list[Step], model: "Substantive | None", stream: int
) -> tuple[list[Step], list[Step]]:
    """Return the warm-up and the sweep. Steps that they add are numbered from `stream`."""
    overlaps = missing_together.Overlaps(spec, steps)
    checks.check_training_rows(spec, steps, overlaps)
    with single_threaded_blas():
        dependences = missing_together.dependent_columns(spec, steps, overlaps)
        together = missing_together.find_partners(spec, overlaps, dependences)
    warm_up = missing_together.warm_up_steps(spec, fields, steps, together)
    if model is not None:
        from fcs.engine.plan.substantive import Compatibility

        ordinary, compatibility = steps, Compatibility(spec, fields, model, steps, together)
        steps = compatibility.sweep(ordinary)
        warm_up += compatibility.burn_in(ordinary, steps)
    outside = [d for d in dependences if spec.in_substantive.isdisjoint(d.members)]
    joint = missing_together.JointDraws(spec, fields, outside)
    if not spec.for_new_rows:
        warm_up += joint.starts(steps)
    warm_up = [replace(step, stream=at) for at, step in enumerate(warm_up, stream)]
    return warm_up, joint.sweep(steps, stream + len(warm_up))


def _assemble(
    spec: Specification,
    fields: Fields,
    warm_up: list[Step],
    sweep: list[Step],
    refusals: Mapping[int, str],
) -> Plan:
    filled, derivations = sorted(spec.filled), tuple(fields.derivations)
    requested: Mapping[int, np.ndarray] = {at: spec.where[at] for at in filled}
    if spec.settings.where is None:
        requested = MissingMasks({at: spec.columns[at] for at in filled})
        for column in spec.columns:
            vars(column).pop("missing", None)  # Only planning needs it often.
    return Plan(
        data=spec.data,
        columns=spec.columns,
        fields=fields.by_slot,
        requested=requested,
        trainable=spec.trainable,
        derivations=derivations,
        warm_up=with_derivations(warm_up, derivations) if warm_up else (),
        sweep=with_derivations(sweep, derivations),
        events=tuple(dict.fromkeys(spec.events)),
        outline=_outline(spec),
        by=spec.by,
        refusals=refusals,
    )


def _outline(spec: Specification) -> Outline:
    names, order = spec.labels.names, spec.order
    blocks = {name: [names[at] for at in members] for name, members in spec.blocks.items()}
    if spec.settings.visit_sequence is None:
        order = sorted(order, key=lambda name: spec.blocks[name][0] in spec.passives)
    # Spelt out, so that a dot keeps its meaning when columns are added.
    formulas = {
        name: formula_text(blocks[name], [term.label for term in formula.terms])
        for name, formula in spec.formulas.items()
    }
    return Outline(blocks, spec.method, _predictor_matrix(spec), order, formulas)


def _predictor_matrix(spec: Specification) -> np.ndarray:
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
        if not targets and (codes := spec.predictors_of(name, members[0])[0]) is not None:
            row[:] = codes * (spec.can_predict | (codes == CLUSTER))
    return matrix
