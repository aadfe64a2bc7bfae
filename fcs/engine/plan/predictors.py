"""Settling which columns really predict which."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from fcs.backends.extremes import wild_positions
from fcs.data.column import LevelColumn
from fcs.data.columns import codes_of_column
from fcs.engine.plan.choices import suited
from fcs.engine.plan.dependence import scattered_rows
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.specification import Specification, Target
from fcs.engine.plan.steps import Step
from fcs.errors import FcsValueError, listed
from fcs.kit import Method

CLUSTER = -2


class Predictors:
    """Screens the targets' predictors in place, and finds all the columns that the run needs.

    `hidden` are the models of columns that keep their gaps, but must be filled to serve others.
    The columns `also` are needed whether or not they predict.
    """

    def __init__(self, spec: Specification, also: Iterable[int] = ()) -> None:
        self._spec = spec
        self._reasons = {at: why for at in range(len(spec.columns)) if (why := self._unfit(at))}
        self.is_fit = np.ones(len(spec.columns), dtype=bool)
        self.is_fit[[*self._reasons, *spec.by]] = False
        self._dropped = np.zeros(len(spec.columns), dtype=bool)
        self.targets = [target for held in spec.targets.values() for target in held]
        used = np.zeros(len(spec.columns), dtype=bool)
        for target in self.targets:
            self._screen(target)
            used |= self.plain(target)
        self.needed = self._closure({*np.flatnonzero(used).tolist(), *also})
        self.hidden = [self._hidden(at) for at in sorted(self.needed) if self._lacks_model(at)]
        for position in np.flatnonzero(self._dropped).tolist():
            if position in self._reasons:
                meth, reason = self._reasons[position]
                spec.log(position, meth, f"predicts nothing, because it {reason}")
        for position in sorted(self.needed):
            is_data = position not in self._reasons and position not in spec.passives
            if is_data and not self._has_codes(position):
                self._check_values(position)

    def _has_codes(self, position: int) -> bool:
        """Warn of codes for missing, which would be modelled and imputed as real values."""
        column = self._spec.columns[position]
        codes = codes_of_column(column)
        for target in self.targets if codes else ():
            if target.position == position:
                excluded = np.ravel(target.choice.method.excluded_values)
                codes = [code for code in codes if code.value not in excluded]
        if codes:
            texts, n_cells = ", ".join(one.text for one in codes), sum(c.n_cells for c in codes)
            why = (
                f"holds {texts} in {n_cells} {'row' if n_cells == 1 else 'rows'}, "
                f"{codes[0].setting}, and fcs takes that for a real value. If it is a code for "
                f"missing, set it to NaN, as in column.mask(column.isin([{texts}]))"
            )
            self._spec.log(position, "missing code", why, warn=True)
        return bool(codes)

    def _check_values(self, position: int) -> None:
        """Warn of wild values: each would decide a slope, or be extrapolated from."""
        spec, column = self._spec, self._spec.columns[position]
        if column.n_levels:
            return
        values = column.values
        if spec.trainable is not None:
            values = np.where(spec.trainable, values, np.nan)
        if wild := wild_positions(values, column.extent):
            first = column.series.iloc[wild[:1]]
            others = f" and {len(wild) - 1} more like it" * (len(wild) > 1)
            why = (
                f"has the value {first.iloc[0]} in row {first.index.tolist()[0]!r}{others}, so far "
                "from the rest that it can ruin a regression. If that is an error or a code for "
                "missing, set it to NaN; otherwise transform the column"
            )
            spec.log(position, "outlier", why, warn=True)

    def _unfit(self, position: int) -> tuple[str, str] | None:
        column = self._spec.columns[position]
        if position in self._spec.passives and column.usable:
            return None
        if column.n_missing == len(column.values):
            return "empty", "has no observed value"
        if not column.usable:
            return "unusable", column.unusable
        if column.is_constant and position not in self._spec.gates:
            return "constant", "is constant"
        return None

    @staticmethod
    def plain(target: Target) -> np.ndarray:
        """The mask of columns in the target's design. Only multilevel methods have clusters."""
        if "multilevel" in target.choice.method.abilities:
            return (target.codes != 0) & (target.codes != CLUSTER)
        return target.codes != 0

    def _screen(self, target: Target) -> None:
        spec, position = self._spec, target.position
        method: Method = target.choice.method
        if spec.columns[position].is_constant:
            if method.not_at_random:
                raise FcsValueError(
                    f"Column {spec.labels.names[position]!r} has one distinct observed value, and "
                    f"{target.choice.name!r} needs two to tell how far from it the gaps lie. "
                    "Analyse whether it was observed, as a column of yes and no."
                )
            spec.log(position, "constant", "has one observed value, which fills its gaps")
            target.choice = spec.chooser.find("sample")
            method = target.choice.method
        if not method.uses_predictors:
            target.codes[self.plain(target)], target.terms = 0, ()
        unfit = self.plain(target) & ~self.is_fit
        self._dropped |= unfit
        target.codes[unfit] = 0
        members = [position, *target.companions]
        target.codes[members] = 0
        followers = [one for at in members for one in spec.lineage.followers(at)]
        cut = [spec.labels.names[at] for at in followers if target.codes[at]]
        target.codes[followers] = 0
        circular = {spec.labels.names[at] for at in (*members, *followers)}
        cut += [term.label for term in target.terms if circular.intersection(term.columns)]
        target.terms = tuple(t for t in target.terms if not circular.intersection(t.columns))
        if cut:
            why = f"is not predicted from {listed(cut)}, which it helps to determine"
            spec.log(position, "feedback", why)

    def _closure(self, used: set[int]) -> set[int]:
        """Add the targets, and whatever terms, rules and limits read."""
        spec = self._spec
        for target in self.targets:
            for term in target.terms:
                used.update(spec.labels.positions(list(term.columns), "formulas"))
        needed = spec.lineage.closure(used | spec.filled)
        while True:
            limits = {at for one in needed for at in spec.limits.get(one, ()) if type(at) is int}
            if limits <= needed:
                return needed
            needed = spec.lineage.closure(needed | limits)

    def _lacks_model(self, position: int) -> bool:
        spec = self._spec
        has_model = position in spec.filled or position in spec.passives
        return spec.columns[position].n_missing > 0 and not has_model

    def _hidden(self, position: int) -> Target:
        spec, column = self._spec, self._spec.columns[position]
        if position in self._reasons and not column.is_constant:
            raise FcsValueError(
                f"Column {column.label!r} is needed by an expression, but its gaps cannot be "
                f"filled, because it {self._reasons[position][1]}."
            )
        codes = np.zeros(len(spec.columns), dtype=np.int64)
        codes[list(self.needed - {position})] = 1
        codes *= self.is_fit
        method = spec.default_for([position], 1 + int(spec.widths @ codes)) or "pmm"
        choice = spec.chooser.with_options(spec.chooser.find(method), {}, column.label)
        spec.columns[position] = suited(column, choice)
        target = Target(column.label, position, choice, codes)
        spec.log(position, choice.name, "keeps its gaps, but is imputed internally to serve others")
        self._screen(target)
        return target


_GLANCE, _SECOND_LOOK = 64, 4096
_LEAST_ROWS = 10
# Values that differ by less are one value, but for rounding.
_SHARE_OF_SPREAD, _SHARE_OF_SIZE = 1e-5, 1e-13


class ConstantPredictors:
    """Finds them from a glance at some rows, and reads more only where that shows no variation."""

    def __init__(self, spec: Specification, fields: Fields) -> None:
        self._spec, self._fields = spec, fields
        self._rows = scattered_rows(len(spec.data), _GLANCE)
        self._glance = np.zeros((max(fields.by_slot, default=0) + 1, len(self._rows)))
        self._rounding = np.zeros(len(self._glance))
        for slot, field in fields.by_slot.items():
            centre, scale = field.centre_and_scale
            ends = spec.columns[slot].extent if slot < len(spec.columns) else (0, 0)
            size = max(abs(centre), np.fmin(max(map(abs, ends)), 1.0))
            self._rounding[slot] = max(_SHARE_OF_SPREAD * scale, _SHARE_OF_SIZE * size)
            self._glance[slot] = field.values[self._rows]
        if spec.trainable is not None:
            self._glance[:, ~spec.trainable[self._rows]] = np.nan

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
        mask, trainable = ~step.regression.column.missing, self._spec.trainable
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
            self._spec.log(step.regression.slot, step.choice.name, why, warn=is_skip)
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
        columns = [self._spec.columns[at] for at in slots if at < len(self._spec.columns)]
        return any(isinstance(one, LevelColumn) and one.series.dtype.kind != "b" for one in columns)

    def _varies(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        lowest = np.fmin.reduce(values, axis=1, initial=np.inf)
        return lowest + self._rounding[slots] < np.fmax.reduce(values, axis=1, initial=-np.inf)
