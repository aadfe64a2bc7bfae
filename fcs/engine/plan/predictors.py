"""Settling which columns really predict which."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from fcs.data.column import LevelColumn
from fcs.engine.plan.choices import convert_for
from fcs.engine.plan.dependence import spread_rows
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.specification import Specification, Target
from fcs.engine.plan.steps import Step
from fcs.errors import FcsValueError, listed

_FIRST_LOOK, _SECOND_LOOK = 64, 4096
_LEAST_ROWS = 10
# Values that differ by less are one value, but for rounding.
_SHARE_OF_SPREAD, _SHARE_OF_SIZE = 1e-5, 1e-13


def screen_predictors(spec: Specification, also: Iterable[int] = ()) -> Specification:
    """Drop the predictors that cannot serve, and find all the columns that the run needs.

    The columns `also` are needed whether or not they predict. A needed column that keeps its
    missing values gets a hidden model.
    """
    unfit = {at: why for at in range(len(spec.columns)) if (why := _why_unfit(spec, at))}
    asked, spec = spec.models, spec.copy(unfit=unfit)
    for block, targets in spec.targets.items():
        spec.targets[block] = [_screen(spec, target) for target in targets]
    needed = _needed_columns(spec, also)
    lacks_model = sorted(needed - spec.filled - spec.passives.keys())
    hidden = [_hidden_model(spec, at, needed) for at in lacks_model if spec.columns[at].n_missing]
    if unfit:
        pairs = zip(asked, spec.models, strict=True)
        masks = [old.predictors for old, new in pairs if new.choice.method.uses_predictors]
        was_asked = np.any(masks, axis=0)
        for position, (meth, reason) in unfit.items():
            if masks and was_asked[position]:
                spec.log(position, meth, f"predicts nothing, because it {reason}")
    return dataclasses.replace(spec, needed=frozenset(needed), hidden=tuple(hidden))


def _why_unfit(spec: Specification, position: int) -> tuple[str, str] | None:
    """The `meth` and the words of the event that says why a column cannot predict."""
    column = spec.columns[position]
    if position in spec.passives and column.usable:
        return None
    if column.n_missing == len(column.values):
        return "empty", "has no observed value"
    if not column.usable:
        return "unusable", column.unusable
    if column.is_constant and position not in spec.gates:
        return "constant", "is constant"
    return None


def _screen(spec: Specification, target: Target) -> Target:
    """Return the target without unfit predictors, and without those that it helps to determine."""
    position, names = target.position, spec.labels.names
    if spec.columns[position].is_constant:
        if target.choice.method.not_at_random:
            raise FcsValueError(
                f"Column {names[position]!r} has one distinct observed value, and "
                f"{target.choice.name!r} needs two to tell how far from it the gaps lie. "
                "Analyse whether it was observed, as a column of yes and no."
            )
        spec.log(position, "constant", "has one observed value, which fills its gaps")
        target = dataclasses.replace(target, choice=spec.chooser.find("sample"))
    codes, terms = target.codes.copy(), target.terms
    if target.choice.method.uses_predictors:
        codes[target.predictors & ~spec.can_predict] = 0
    else:
        codes[target.predictors], terms = 0, ()
    members = [position, *target.companions]
    codes[members] = 0
    followers = [one for at in members for one in spec.lineage.followers(at)]
    cut = [names[at] for at in followers if codes[at]]
    codes[followers] = 0
    circular = {names[at] for at in (*members, *followers)}
    cut += [term.label for term in terms if circular.intersection(term.columns)]
    terms = tuple(term for term in terms if not circular.intersection(term.columns))
    if cut:
        why = f"is not predicted from {listed(cut)}, which it helps to determine"
        spec.log(position, "feedback", why)
    return dataclasses.replace(target, codes=codes, terms=terms)


def _needed_columns(spec: Specification, also: Iterable[int]) -> set[int]:
    """The targets, their predictors, and whatever terms, rules and limits read."""
    needed, predicts = {*spec.filled, *also}, np.zeros(len(spec.columns), dtype=bool)
    for target in spec.models:
        predicts |= target.predictors
        for term in target.terms:
            needed.update(spec.labels.positions(list(term.columns), "formulas"))
    needed.update(np.flatnonzero(predicts).tolist())
    while True:
        needed = spec.lineage.closure(needed)
        limits = {at for one in needed for at in spec.limits.get(one, ()) if type(at) is int}
        if limits <= needed:
            return needed
        needed |= limits


def _hidden_model(spec: Specification, position: int, needed: set[int]) -> Target:
    column = spec.columns[position]
    if position in spec.unfit and not column.is_constant:
        raise FcsValueError(
            f"Column {column.label!r} is needed by an expression, but its gaps cannot be "
            f"filled, because it {spec.unfit[position][1]}."
        )
    codes = np.zeros(len(spec.columns), dtype=np.int64)
    codes[list(needed - {position})] = 1
    codes *= spec.can_predict
    choice = spec.chooser.choose(spec.default_method([position], codes) or "pmm", {}, column.label)
    spec.columns[position] = convert_for(choice, column)
    spec.log(position, choice.name, "keeps its gaps, but is imputed internally to serve others")
    if spec.in_run is not None:
        codes *= spec.in_run  # The model must be the one that the run had.
    return _screen(spec, Target(column.label, position, choice, codes))


class ConstantPredictors:
    """Leaves out the predictors that are constant in a model's training rows.

    Nothing shows their effect, and any guess at it would be multiplied by a value that can lie any
    number of standard deviations away. A first look is at a few rows, and more are read only where
    that shows no variation.
    """

    def __init__(self, spec: Specification, fields: Fields) -> None:
        self._spec, self._fields = spec, fields
        self._rows = spread_rows(len(spec.data), _FIRST_LOOK)
        self._first_look = np.zeros((max(fields.by_slot, default=0) + 1, len(self._rows)))
        self._rounding = np.zeros(len(self._first_look))
        for slot, field in fields.by_slot.items():
            centre, scale = field.centre_and_scale
            ends = spec.columns[slot].extent if slot < len(spec.columns) else (0, 0)
            size = max(abs(centre), np.fmin(max(map(abs, ends)), 1.0))
            self._rounding[slot] = max(_SHARE_OF_SPREAD * scale, _SHARE_OF_SIZE * size)
            self._first_look[slot] = field.values[self._rows]
        if spec.trainable is not None:
            self._first_look[:, ~spec.trainable[self._rows]] = np.nan

    def remove_from(self, step: Step) -> Step:
        regression, method = step.regression, step.choice.method
        if method.names_predictors or method.not_at_random or not len(regression.predictors):
            return step
        suspects = regression.predictors
        if not (step.gate or step.groups):
            is_known = ~np.isnan(self._first_look[regression.slot])
            suspects = suspects[~self._varies(suspects, self._first_look[suspects][:, is_known])]
            if not len(suspects):
                return step
        is_known = self._training_rows(step)
        constant = self._find_dropped(step, suspects, np.flatnonzero(is_known), None)
        regression = regression.without(constant)
        left_out = {}
        for number, group in enumerate(step.groups):
            rows = group.rows[is_known[group.rows]]
            if slots := self._find_dropped(step, regression.predictors, rows, number):
                left_out[number] = slots
        return dataclasses.replace(step, regression=regression, left_out=left_out)

    def _training_rows(self, step: Step) -> np.ndarray:
        mask, trainable = ~step.regression.column.missing, self._spec.trainable
        if step.gate:
            mask &= step.gate.holds(self._fields.reference(step.gate.condition.sources))
        return mask if trainable is None else mask & trainable

    def _find_dropped(
        self, step: Step, slots: np.ndarray, rows: np.ndarray, group: int | None
    ) -> list[int]:
        """Log and return those of `slots` that are constant in `rows`, and so are to go."""
        fields, found = self._fields.by_slot, self._constant(slots, rows)
        constant = [at for at, value in found.items() if self._is_dropped(step, at, value, group)]
        if constant:
            scope = "" if group is None else f"within {step.groups[group].name} "
            names = listed(fields[at].label or fields[at].names[0] for at in constant)
            why = f"{scope}is not predicted from {names}, which never varies where it is observed"
            if is_skip := self._is_skip(constant):
                why += ". If the question was skipped in the other rows, say so with only_if"
            self._spec.log(step.regression.slot, step.choice.name, why, warn=is_skip)
        return constant

    def _constant(self, slots: np.ndarray, rows: np.ndarray) -> dict[int, float]:
        """The one value of each of `slots` that has no other in `rows`."""
        if len(rows) < 2:
            return {}
        for size in (_FIRST_LOOK, _SECOND_LOOK, len(rows)):
            some = rows[:: -(-len(rows) // size)]
            values = np.array([self._fields.by_slot[at].values[some] for at in slots])
            is_constant = ~self._varies(slots, values.reshape(-1, len(some)))
            slots, values = slots[is_constant], values[is_constant]
        # Columns that are hardly observed together have a warning of their own.
        return {
            at: np.fmax.reduce(own)
            for at, own in zip(slots.tolist(), values, strict=True)
            if np.count_nonzero(~np.isnan(own)) >= min(_LEAST_ROWS, len(rows))
        }

    def _is_dropped(self, step: Step, slot: int, value: float, group: int | None) -> bool:
        """A number always goes. A category goes only if it marks the missing rows, and so no more.

        Otherwise its unseen levels get an effect from a prior.
        """
        field, missing = self._fields.by_slot[slot], step.regression.column.missing
        if not field.n_levels:
            return True
        rows = slice(None) if group is None else step.groups[group].rows
        wanted = field.values[rows][missing[rows]]
        return len(wanted) > 0 and not (wanted == value).any()

    def _is_skip(self, slots: list[int]) -> bool:
        """Whether an answer to another question may be why the values are missing."""
        columns = [self._spec.columns[at] for at in slots if at < len(self._spec.columns)]
        return any(isinstance(one, LevelColumn) and one.series.dtype.kind != "b" for one in columns)

    def _varies(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        lowest = np.fmin.reduce(values, axis=1, initial=np.inf)
        return lowest + self._rounding[slots] < np.fmax.reduce(values, axis=1, initial=-np.inf)
