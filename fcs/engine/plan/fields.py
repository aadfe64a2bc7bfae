"""The table's fields: the columns that a run needs, and those derived from them."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.table import Field
from fcs.data.column import Column, LevelColumn
from fcs.data.columns import read_levels
from fcs.data.frames import concatenated
from fcs.engine.plan.rules import STALE_PASSIVE_CURE, Rule
from fcs.engine.plan.specification import Specification, Target
from fcs.engine.plan.steps import Derivation
from fcs.errors import FcsValueError, error_context
from fcs.expressions import DesignSpec, Formula, Term
from fcs.expressions.design import fix_variables
from fcs.expressions.values import level_text

# Observed values of a derived column are often rounded; this share of their spread allows for that.
_ROUNDING = 0.25


class Fields:
    """Builds the fields by slot, and the derivations that keep some of them current.

    Scales, levels and spline knots of derived fields come from one fixed completion of the data
    by random observed values, so that they depend on no chain. In `columns`, the passive ones have
    the levels that their rules give.
    """

    def __init__(self, spec: Specification) -> None:
        self.columns = list(spec.columns)
        self._spec = spec
        self.by_slot: dict[int, Field] = {}
        self.derivations: list[Derivation] = []
        self.terms: list[Derivation] = []  # All that are not columns, complete or not.
        self._reference: dict[int, np.ndarray] = {}
        self._derived: dict[tuple[str, ...], tuple[int, ...]] = {}
        self._next_slot = len(self.columns)
        for position in spec.lineage.ancestors:
            if position in spec.passives and position in spec.needed:
                self._add_passive(position)
        for position in sorted(spec.needed):
            self.by_slot[position] = self._field(position)

    def _trainable(self, values: np.ndarray) -> np.ndarray:
        return values if self._spec.trainable is None else values[self._spec.trainable]

    def _field(self, position: int) -> Field:
        spec, column = self._spec, self.columns[position]
        cells = column.missing
        if position in spec.filled and spec.where[position] is not cells:
            cells = cells | spec.where[position]
        names: tuple[str, ...] = (str(column.label),)
        if isinstance(column, LevelColumn) and column.n_levels > 1:
            names = tuple(f"{column.label}{level_text(level)}" for level in column.levels[1:])
        typical = self._reference[position] if position in spec.passives else column.values
        return Field(
            names,
            column.values,
            np.flatnonzero(cells),
            self._trainable(typical),
            column.n_levels,
            column.origin,
            str(column.label),
            are_all_missing=cells is column.missing,
        )

    def _completed(self, position: int) -> np.ndarray:
        if position not in self._reference:
            values = self.columns[position].values
            self._reference[position] = _fill_at_random(values, self._trainable(values), position)
        return self._reference[position]

    def reference(self, positions: Iterable[int]) -> dict[Hashable, Any]:
        """The fixed completion of some columns, as an expression sees them."""
        columns = self.columns
        return {columns[at].label: columns[at].natural(self._completed(at)) for at in positions}

    def _add_passive(self, position: int) -> None:
        spec, rule = self._spec, self._spec.passives[position]
        column = self.columns[position]
        title = f"The passive method of column {column.label!r}"
        with error_context(title):
            computed = rule.evaluate(self.reference(rule.sources))
            column = self.columns[position] = _able_to_hold(column, computed)
            numbers = column.encode(computed)
        if position not in spec.posts:
            self._check_observed(position, numbers)
        numbers = np.where(column.missing, numbers, column.values)
        numbers = np.where(np.isfinite(numbers), numbers, np.nan)
        self._reference[position] = _fill_at_random(numbers, numbers, 0)
        posts = spec.posts_of([position])
        if not all(_holds_own_numbers(self.columns[at]) for at in (position, *rule.sources)):
            rule = dataclasses.replace(rule, arithmetic=None)
        self.derivations.append(Derivation(title, (position,), rule, column, posts))

    def _check_observed(self, position: int, computed: np.ndarray) -> None:
        """Warn where a passive column's observed values, which stay, contradict its rule."""
        spec, column = self._spec, self.columns[position]
        observed = np.flatnonzero(~column.missing)
        if not len(observed):
            return
        values = column.values[observed]
        slack = 0 if column.n_levels else _ROUNDING * values.std() + 1e-6 * np.abs(values).min()
        is_off = np.abs(computed[observed] - values) > slack
        sources = spec.passives[position].sources
        is_open = np.any([self.columns[at].missing[observed] for at in sources], axis=0)
        if (count := np.count_nonzero(is_off & ~is_open)) > np.count_nonzero(~is_open) / 2:
            why = (
                f"is passive, but its rule does not give its observed value in {count} rows. "
                "Check the rule and its units"
            )
            spec.log(position, "passive", why, warn=True)
        elif (is_off & is_open).any():
            why = (
                f"is passive but is observed in {is_open.sum()} rows where a source is not, so "
                f"cannot follow it. {STALE_PASSIVE_CURE}"
            )
            spec.log(position, "passive", why, warn=True)

    def term_slots(self, target: Target) -> list[int]:
        """Return the slots of the derived terms in a target's formula."""
        if not target.terms:
            return []
        by_term = self.formula_slots(self._spec.formulas[target.block], target.terms)
        return [slot for slots in by_term.values() for slot in slots]

    def formula_slots(
        self, formula: Formula, derived: Sequence[Term]
    ) -> dict[Term, tuple[int, ...]]:
        """Return the slots of each of a formula's `derived` terms."""
        # Plain terms stay in the formula, because they decide how an interaction is coded.
        labels = [label for term in derived for label in term.columns]
        terms = tuple(t for t in formula.terms if t in derived or t.column in labels)
        table = self.reference(dict.fromkeys(self._spec.labels.positions(labels, "formulas")))
        variables = fix_variables([one for term in terms for one in term.variables], [table])
        design = DesignSpec(terms, True, variables)
        return {term: self._add_term(design, term) for term in derived}

    def add_complete(self, column: Column) -> int:
        """Add a field for a column that is complete and is not the data's, and return its slot."""
        slot, self._next_slot = self._next_slot, self._next_slot + 1
        names, typical = (str(column.label),), self._trainable(column.values)
        self.by_slot[slot] = Field(names, column.values, np.arange(0), typical, column.n_levels)
        return slot

    def _add_term(self, design: DesignSpec, term: Term) -> tuple[int, ...]:
        columns = self.columns
        sources = tuple(self._spec.labels.positions(list(term.columns), "formulas"))
        missing = functools.reduce(np.logical_or, (columns[at].missing for at in sources))
        rule = Rule(sources, True, lambda table: design.term_matrix(term, table).T)
        names = design.term_names[term.label]
        return self.add_derived(f"The term {term.label}", names, rule, missing)

    def cluster_mean_slots(self, position: int, cluster: int, codes: np.ndarray) -> tuple[int, ...]:
        """Return the slots of a column's means, or its levels' shares, by the clusters `codes`."""
        column, sizes = self.columns[position], np.bincount(codes)

        def means(table: Mapping[Hashable, Any]) -> np.ndarray:
            numbers = column.encode(table[column.label])
            parts = [numbers == level for level in range(1, column.n_levels)] or [numbers]
            return np.array([(np.bincount(codes, part) / sizes)[codes] for part in parts])

        by = self._spec.labels.names[cluster]
        names = tuple(f"mean({name} | {by})" for name in self.by_slot[position].names)
        missing = np.bincount(codes, column.missing)[codes] > 0
        title = f"The cluster mean of {column.label!r}"
        return self.add_derived(title, names, Rule((position,), False, means), missing)

    def add_derived(
        self, title: str, names: tuple[str, ...], rule: Rule, missing: np.ndarray
    ) -> tuple[int, ...]:
        """Add a field for each name, once; `missing` masks the rows that follow imputations."""
        if names in self._derived or not names:
            return self._derived.get(names, ())
        matrix, rows = rule.evaluate(self.reference(rule.sources)), np.flatnonzero(missing)
        undefined = ~np.isfinite(matrix).all(axis=0) & ~missing
        if undefined.any():
            row = self._spec.data.index[undefined].tolist()[0]
            raise FcsValueError(f"{title} is not finite in row {row!r}; change the formula.")
        slots = self._derived[names] = tuple(range(self._next_slot, self._next_slot + len(names)))
        self._next_slot += len(names)
        for slot, name, values in zip(slots, names, matrix, strict=True):
            typical = self._trainable(np.where(np.isfinite(values), values, np.nan))
            self.by_slot[slot] = Field((name,), np.where(missing, np.nan, values), rows, typical)
        self.terms.append(Derivation(title, slots, rule))
        if len(rows) or self._spec.for_new_rows:
            self.derivations.append(self.terms[-1])
        return slots


def _holds_own_numbers(column: Column) -> bool:
    return not (column.origin or isinstance(column, LevelColumn))


def _fill_at_random(values: np.ndarray, donors: np.ndarray, seed: int) -> np.ndarray:
    missing, filled, donors = np.isnan(values), values.copy(), donors[~np.isnan(donors)]
    rng = np.random.default_rng(seed)
    filled[missing] = rng.choice(donors, missing.sum()) if len(donors) else 0
    return filled


def _able_to_hold(column: Column, computed: Any) -> Column:
    """Give a passive column of text, or one with nothing observed, the values that it will get."""
    result = pd.Series(computed)
    is_number = pd.api.types.is_numeric_dtype(result) and result.dtype != bool
    dtype = column.series.dtype
    if dtype.kind == "f" and any(isinstance(value, str) for value in result.dropna().head(1)):
        raise FcsValueError("It gives text. Start the column as None, or as a Categorical.")
    if isinstance(dtype, pd.CategoricalDtype) or not isinstance(column, LevelColumn):
        return column
    if is_number and not column.n_levels and pd.api.types.is_object_dtype(dtype):
        return Column(column.label, column.series, column.values)
    offered = read_levels(column.label, result, declared=True).levels
    fresh = [level for level in offered.tolist() if not len(column.encode_known([level]))]
    levels = concatenated([column.levels, pd.array(fresh, dtype=dtype)])
    return dataclasses.replace(column, levels=levels)
