"""Settling which columns really predict which."""

from collections.abc import Iterable

import numpy as np

from fcs.backends.extremes import wild_positions
from fcs.data.missing_codes import codes_of_column
from fcs.engine.plan.choices import suited
from fcs.engine.plan.draft import Draft, Target
from fcs.errors import FcsValueError, listed
from fcs.kit import Method

CLUSTER = -2


class Predictors:
    """Screens the targets' predictors in place, and finds all the columns that the run needs.

    `hidden` are the models of columns that keep their gaps, but must be filled to serve others.
    The columns `also` are needed whether or not they predict.
    """

    def __init__(self, draft: Draft, also: Iterable[int] = ()) -> None:
        self._draft = draft
        self._reasons = {at: why for at in range(len(draft.columns)) if (why := self._unfit(at))}
        self.is_fit = np.ones(len(draft.columns), dtype=bool)
        self.is_fit[[*self._reasons, *draft.by]] = False
        self._dropped = np.zeros(len(draft.columns), dtype=bool)
        self.targets = [target for held in draft.targets.values() for target in held]
        used = np.zeros(len(draft.columns), dtype=bool)
        for target in self.targets:
            self._screen(target)
            used |= self.plain(target)
        self.needed = self._closure({*np.flatnonzero(used).tolist(), *also})
        self.hidden = [self._hidden(at) for at in sorted(self.needed) if self._lacks_model(at)]
        for position in np.flatnonzero(self._dropped).tolist():
            if position in self._reasons:
                meth, reason = self._reasons[position]
                draft.log(position, meth, f"predicts nothing, because it {reason}")
        for position in sorted(self.needed):
            is_data = position not in self._reasons and position not in draft.passives
            if is_data and not self._has_codes(position):
                self._check_values(position)

    def _has_codes(self, position: int) -> bool:
        """Warn of codes for missing, which would be modelled and imputed as real values."""
        column = self._draft.columns[position]
        codes = codes_of_column(column)
        for target in self.targets if codes else ():
            excluded = getattr(target.choice.method, "exclude", None)
            if target.position == position and excluded is not None:
                codes = [code for code in codes if code.value not in np.ravel(excluded)]
        if codes:
            texts, n_cells = ", ".join(one.text for one in codes), sum(c.n_cells for c in codes)
            why = (
                f"holds {texts} in {n_cells} {'row' if n_cells == 1 else 'rows'}, "
                f"{codes[0].setting}, and fcs takes that for a real value. If it is a code for "
                f"missing, set it to NaN, as in column.mask(column.isin([{texts}]))"
            )
            self._draft.log(position, "missing code", why, warn=True)
        return bool(codes)

    def _check_values(self, position: int) -> None:
        """Warn of wild values: each would decide a slope, or be extrapolated from."""
        draft, column = self._draft, self._draft.columns[position]
        if column.n_levels:
            return
        values = column.values
        if draft.trainable is not None:
            values = np.where(draft.trainable, values, np.nan)
        if wild := wild_positions(values, column.extent):
            first = column.series.iloc[wild[:1]]
            others = f" and {len(wild) - 1} more like it" * (len(wild) > 1)
            why = (
                f"has the value {first.iloc[0]} in row {first.index.tolist()[0]!r}{others}, so far "
                "from the rest that it can ruin a regression. If that is an error or a code for "
                "missing, set it to NaN; otherwise transform the column"
            )
            draft.log(position, "outlier", why, warn=True)

    def _unfit(self, position: int) -> tuple[str, str] | None:
        column = self._draft.columns[position]
        if position in self._draft.passives and column.usable:
            return None
        if column.n_missing == len(column.values):
            return "empty", "has no observed value"
        if not column.usable:
            return "unusable", column.unusable
        if column.is_constant and position not in self._draft.gates:
            return "constant", "is constant"
        return None

    @staticmethod
    def plain(target: Target) -> np.ndarray:
        """The mask of columns in the target's design. Only multilevel methods have clusters."""
        if "multilevel" in target.choice.method.abilities:
            return (target.codes != 0) & (target.codes != CLUSTER)
        return target.codes != 0

    def _screen(self, target: Target) -> None:
        draft, position = self._draft, target.position
        method: Method = target.choice.method
        if draft.columns[position].is_constant:
            if method.not_at_random:
                raise FcsValueError(
                    f"Column {draft.labels.names[position]!r} has one distinct observed value, and "
                    f"{target.choice.name!r} needs two to tell how far from it the gaps lie. "
                    "Analyse whether it was observed, as a column of yes and no."
                )
            draft.log(position, "constant", "has one observed value, which fills its gaps")
            target.choice = draft.chooser.find("sample")
            method = target.choice.method
        if not method.uses_predictors:
            target.codes[self.plain(target)], target.terms = 0, ()
        unfit = self.plain(target) & ~self.is_fit
        self._dropped |= unfit
        target.codes[unfit] = 0
        members = [position, *target.companions]
        target.codes[members] = 0
        followers = [one for at in members for one in draft.lineage.followers(at)]
        cut = [draft.labels.names[at] for at in followers if target.codes[at]]
        target.codes[followers] = 0
        circular = {draft.labels.names[at] for at in (*members, *followers)}
        cut += [term.label for term in target.terms if circular.intersection(term.columns)]
        target.terms = tuple(t for t in target.terms if not circular.intersection(t.columns))
        if cut:
            why = f"is not predicted from {listed(cut)}, which it helps to determine"
            draft.log(position, "feedback", why)

    def _closure(self, used: set[int]) -> set[int]:
        """Add the targets, and whatever terms, rules and limits read."""
        draft = self._draft
        for target in self.targets:
            for term in target.terms:
                used.update(draft.labels.positions(list(term.columns), "formulas"))
        needed = draft.lineage.closure(used | draft.filled)
        while True:
            limits = {at for one in needed for at in draft.limits.get(one, ()) if type(at) is int}
            if limits <= needed:
                return needed
            needed = draft.lineage.closure(needed | limits)

    def _lacks_model(self, position: int) -> bool:
        draft = self._draft
        has_model = position in draft.filled or position in draft.passives
        return draft.columns[position].n_missing > 0 and not has_model

    def _hidden(self, position: int) -> Target:
        draft, column = self._draft, self._draft.columns[position]
        if position in self._reasons and not column.is_constant:
            raise FcsValueError(
                f"Column {column.label!r} is needed by an expression, but its gaps cannot be "
                f"filled, because it {self._reasons[position][1]}."
            )
        codes = np.zeros(len(draft.columns), dtype=np.int64)
        codes[list(self.needed - {position})] = 1
        codes *= self.is_fit
        method = draft.default_for([position], 1 + int(draft.widths @ codes)) or "pmm"
        choice = draft.chooser.with_options(draft.chooser.find(method), {}, column.label)
        draft.columns[position] = suited(column, choice)
        target = Target(column.label, position, choice, codes)
        draft.log(
            position, choice.name, "keeps its gaps, but is imputed internally to serve others"
        )
        self._screen(target)
        return target
