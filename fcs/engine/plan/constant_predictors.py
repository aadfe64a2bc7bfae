"""Leaving out predictors that are constant in a model's training rows.

Nothing shows their effect, and any guess at it would be multiplied by a value that can lie any
number of standard deviations away.
"""

import dataclasses

import numpy as np

from fcs.data.column import LevelColumn
from fcs.engine.plan.dependence import scattered_rows
from fcs.engine.plan.draft import Draft
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.steps import Step
from fcs.errors import listed

_GLANCE, _SECOND_LOOK = 64, 4096
_LEAST_ROWS = 10
# Values that differ by less are one value, but for rounding.
_SHARE_OF_SPREAD, _SHARE_OF_SIZE = 1e-5, 1e-13


class ConstantPredictors:
    """Finds them from a glance at some rows, and reads more only where that shows no variation."""

    def __init__(self, draft: Draft, fields: Fields) -> None:
        self._draft, self._fields = draft, fields
        self._rows = scattered_rows(len(draft.data), _GLANCE)
        self._glance = np.zeros((max(fields.by_slot, default=0) + 1, len(self._rows)))
        self._rounding = np.zeros(len(self._glance))
        for slot, field in fields.by_slot.items():
            centre, scale = field.centre_and_scale
            ends = draft.columns[slot].extent if slot < len(draft.columns) else (0, 0)
            size = max(abs(centre), np.fmin(max(map(abs, ends)), 1.0))
            self._rounding[slot] = max(_SHARE_OF_SPREAD * scale, _SHARE_OF_SIZE * size)
            self._glance[slot] = field.values[self._rows]
        if draft.trainable is not None:
            self._glance[:, ~draft.trainable[self._rows]] = np.nan

    def removed_from(self, step: Step) -> Step:
        regression, method = step.regression, step.choice.method
        if method.names_predictors or method.not_at_random or not len(regression.predictors):
            return step
        suspects = regression.predictors
        if not (step.gate or step.groups):
            is_known = ~np.isnan(self._glance[regression.slot])
            suspects = suspects[~self._varies(suspects, self._glance[suspects][:, is_known])]
            if not len(suspects):
                return step
        is_known = self._training_rows(step)
        constant = self._among(step, suspects, np.flatnonzero(is_known), None)
        regression = regression.without(constant)
        left_out = {}
        for number, group in enumerate(step.groups):
            rows = group.rows[is_known[group.rows]]
            if slots := self._among(step, regression.predictors, rows, number):
                left_out[number] = slots
        return dataclasses.replace(step, regression=regression, left_out=left_out)

    def _training_rows(self, step: Step) -> np.ndarray:
        mask, trainable = ~step.regression.column.missing, self._draft.trainable
        if step.gate:
            mask &= step.gate.holds(self._fields.reference(step.gate.condition.sources))
        return mask if trainable is None else mask & trainable

    def _among(
        self, step: Step, slots: np.ndarray, rows: np.ndarray, group: int | None
    ) -> list[int]:
        """Log and return those of `slots` that are constant in `rows`, and so are to go."""
        fields, found = self._fields.by_slot, self._constant(slots, rows)
        constant = [at for at, value in found.items() if self._goes(step, at, value, group)]
        if constant:
            scope = "" if group is None else f"within {step.groups[group].name} "
            names = listed(fields[at].label or fields[at].names[0] for at in constant)
            why = f"{scope}is not predicted from {names}, which never varies where it is observed"
            if is_skip := self._is_skip(constant):
                why += ". If the question was skipped in the other rows, say so with only_if"
            self._draft.log(step.regression.slot, step.choice.name, why, warn=is_skip)
        return constant

    def _constant(self, slots: np.ndarray, rows: np.ndarray) -> dict[int, float]:
        """The one value of each of `slots` that has no other in `rows`."""
        if len(rows) < 2:
            return {}
        for size in (_GLANCE, _SECOND_LOOK, len(rows)):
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

    def _goes(self, step: Step, slot: int, value: float, group: int | None) -> bool:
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
        columns = [self._draft.columns[at] for at in slots if at < len(self._draft.columns)]
        return any(isinstance(one, LevelColumn) and one.series.dtype.kind != "b" for one in columns)

    def _varies(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        lowest = np.fmin.reduce(values, axis=1, initial=np.inf)
        return lowest + self._rounding[slots] < np.fmax.reduce(values, axis=1, initial=-np.inf)
