"""Departures from missing at random: how draws are moved, and which ones the user chose."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fcs.backends.interface import Recipients, Training
from fcs.data.arguments import check_choice
from fcs.data.column import Column, LevelColumn, TimeColumn, WholeColumn
from fcs.engine.plan.arguments import Labels, aligned, as_mask
from fcs.engine.plan.steps import Derivation, Plan, Step
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions import parse_expression
from fcs.expressions.expression import check_levels
from fcs.kit import Block, CategoricalDistribution, Method, Model, impute_within_limits


@dataclass(frozen=True, eq=False)
class Move:
    """What happens to one column in the mask `rows`.

    A number is multiplied by `factor` and gets `shift` added. A category gets `shift` added to the
    log odds of the code `level`, or without one to the log odds of lying above each level.
    """

    rows: np.ndarray
    shift: float = 0.0
    factor: float = 1.0
    level: int | None = None

    def numbers(self, drawn: np.ndarray, recipients: Recipients, limits: np.ndarray) -> np.ndarray:
        """Move the (chains, rows) draws, but not past their (2, chains, rows) `limits`."""
        column = recipients.column
        drawn = column.conform(drawn)
        change = self.shift + (self.factor - 1) * (drawn + float(column.origin))
        change *= self.rows[recipients.positions]
        if isinstance(column, WholeColumn):
            # Rounding at random keeps the mean of a shift that plain rounding would undo.
            noise = [rng.random(recipients.n_rows) for rng in recipients.rngs]
            change = np.floor(change + noise)
        moved = drawn + change
        if np.isfinite(limits).any():
            moved = column.conform(moved.clip(*column.before_rounding(limits)))
        return moved

    def categories(
        self, own: CategoricalDistribution, recipients: Recipients
    ) -> CategoricalDistribution:
        """Shift the log odds of the recipients' distribution."""
        shifts, order = self.shift * self.rows[recipients.positions], np.argsort(own.levels)
        if self.level is not None:
            return own.tilted(
                lambda block: (own.levels == self.level)[:, None] * shifts[block.span]
            )

        def probabilities(block: Block) -> np.ndarray:
            below = own.probabilities(block)[:, order[:-1]].cumsum(axis=1).clip(0, 1)
            below = expit(logit(below) - shifts[block.span])
            return np.diff(below, axis=1, prepend=0.0, append=1.0)[:, np.argsort(order)]

        return CategoricalDistribution(own.levels, probabilities)


@dataclass(frozen=True, eq=False)
class MovedDraws(Method):
    """`inner` with its draws moved: at once, or if `later` only when `StoredDraws` fetches them."""

    abilities = frozenset({"bounds"})
    inner: Method
    move: Move
    later: bool

    def fit(self, training: Training) -> Model:
        return {"inner": self.inner.fit(training), "memory": training.memory}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        own = model["inner"]
        drawn = np.asarray(impute_within_limits(self.inner, own, recipients), dtype=float)
        if recipients.column.n_levels:
            distribution = self.inner.predictive_distribution(own, recipients)
            assert isinstance(distribution, CategoricalDistribution)
            moved = self.move.categories(distribution, recipients).draw(recipients)
        else:
            moved = self.move.numbers(drawn, recipients, self.inner.value_limits(recipients))
        if not self.later:
            return moved
        for memory, values in zip(model["memory"], moved, strict=True):
            memory["moved"] = values
        return drawn


@dataclass(frozen=True)
class StoredDraws(Method):
    """The draws that `MovedDraws` has put by, for a step with the same name and stream."""

    abilities = frozenset({"bounds"})

    def fit(self, training: Training) -> Model:
        return {"moved": np.array([memory.pop("moved") for memory in training.memory])}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        return model["moved"]


NEUTRAL = {"shift": 0.0, "scale": 1.0}
"""For each sort of departure, the delta at which nothing moves."""


@dataclass(frozen=True, eq=False)
class Departure:
    """Which cells move: each slot's multiple of delta and its level's code, in the mask `rows`."""

    how: str
    multiples: Mapping[int, float]
    levels: Mapping[int, int | None]
    rows: np.ndarray

    def move(self, slot: int, delta: float) -> Move:
        multiple = self.multiples[slot]
        if self.how == "shift":
            return Move(self.rows, multiple * delta, level=self.levels.get(slot))
        if slot in self.levels:
            return Move(self.rows, multiple * math.log(delta), level=self.levels[slot])
        return Move(self.rows, factor=delta**multiple)


def read_grid(delta: Any, how: str) -> np.ndarray:
    """Return the distinct deltas in rising order."""
    check_choice("how", how, NEUTRAL)
    grid = np.atleast_1d(delta)
    if grid.ndim > 1 or not grid.size or grid.dtype.kind not in "fiu":
        raise FcsTypeError("delta must be a list of numbers, such as np.linspace(-2, 2, 9).")
    if not np.isfinite(grid).all() or (how == "scale" and grid.min() <= 0):
        raise FcsValueError("delta must be finite, and for how='scale' positive.")
    return np.unique(grid.astype(float))


def read_departure(plan: Plan, columns: Any, rows: Any, level: Any, how: str) -> Departure:
    labels = Labels(plan.data)
    multiples = _multiples(labels, columns)
    for slot in multiples:
        _check_movable(plan, slot)
    categorical = [slot for slot in multiples if plan.columns[slot].n_levels]
    if isinstance(level, Mapping):
        given = labels.keyed(level, "level")
    else:
        given = {} if level is None else dict.fromkeys(categorical or multiples, level)
    if stray := [labels.names[slot] for slot in given if slot not in categorical]:
        raise FcsValueError(f"level is for the categories among columns, not {listed(stray)}.")
    levels = {slot: _level_code(plan.columns[slot], given.get(slot)) for slot in categorical}
    cells = np.any([plan.requested[slot] for slot in multiples], axis=0)
    return Departure(how, multiples, levels, _chosen_rows(plan.data, rows, cells))


def _multiples(labels: Labels, columns: Any) -> dict[int, float]:
    if isinstance(columns, Mapping):
        multiples = labels.keyed(columns, "columns")
    else:
        multiples = dict.fromkeys(labels.positions(columns, "columns"), 1.0)
    if not multiples or not all(
        isinstance(x, Real) and math.isfinite(x) for x in multiples.values()
    ):
        raise FcsValueError(
            "columns must name a column, or be a dict that gives each its multiple of delta."
        )
    return {slot: float(multiple) for slot, multiple in multiples.items()}


def _check_movable(plan: Plan, slot: int) -> None:
    column = plan.columns[slot]
    steps = [step for step in plan.sweep if isinstance(step, Step) and slot in step.slots]
    if not steps or slot not in plan.requested:
        raise FcsValueError(
            f"No model of this run imputes column {column.label!r}, so it cannot be moved. Name a "
            "column with imputations; for a passive one, name its sources."
        )
    step = steps[-1]
    if len(step.slots) > 1:
        raise FcsValueError(f"{step.title} is multivariate. Impute the column by itself.")
    if isinstance(column, TimeColumn):
        raise FcsTypeError(f"Column {column.label!r} holds times. Make a number of it, as days.")
    if column.n_levels and any(one.choice.name != step.choice.name for one in steps):
        raise FcsValueError(f"Column {column.label!r} follows from another column. Move that one.")
    if column.n_levels and "predictive distribution" not in step.choice.method.abilities:
        raise FcsValueError(
            f"{step.title} has no log odds to shift. Impute it without substantive, and with "
            "'logreg', 'polyreg', 'polr' or another method that has the ability 'predictive "
            "distribution'."
        )
    if not column.n_levels and column.series.nunique() == 2:
        raise FcsValueError(
            f"Column {column.label!r} has two values, which a shift would leave. Impute it with "
            "'logreg', so that its log odds are shifted."
        )


def _level_code(column: Column, level: Any) -> int | None:
    assert isinstance(column, LevelColumn)
    if level is None and column.kind == "unordered":
        raise FcsValueError(
            f"Column {column.label!r} has no order. Say whose log odds to shift, with level= one "
            f"of {listed(pd.Index(column.levels))}."
        )
    if level is not None and (not pd.api.types.is_scalar(level) or pd.isna(level)):
        raise FcsTypeError(f"level must be one level of column {column.label!r}, not {level!r}.")
    return None if level is None else int(column.encode([level])[0])


def _chosen_rows(data: pd.DataFrame, rows: Any, cells: np.ndarray) -> np.ndarray:
    if rows is None:
        return np.ones(len(data), dtype=bool)
    if isinstance(rows, str):
        check_levels([expression := parse_expression(rows, data.columns)], [data])
        value = expression.value(data)
        if value.kind != "logical" or value.data.ndim > 1:
            raise FcsTypeError("rows must be true or false in each row, as \"arm == 'drug'\" is.")
        if (unknown := value.missing() & cells).any():
            raise FcsValueError(
                f"rows is unknown in row {listed(data.index[unknown], 1)}, which has a cell to "
                "move. Use columns that are observed there."
            )
        mask = value.data == 1
    else:
        mask = as_mask(aligned(rows, data.index, "rows"), "rows")
    if mask.ndim != 1 or not (mask & cells).any():
        raise FcsValueError("rows must have one truth value a row, and pick some imputed cell.")
    return mask


def check_feedback(plan: Plan, slots: set[int], feedback: bool) -> None:
    """Refuse what the chosen way of moving would get wrong."""
    changed = set(slots)
    for derivation in plan.derivations:
        if not changed.isdisjoint(derivation.reads):
            changed.update(derivation.slots)
    for step in plan.sweep:
        if isinstance(step, Derivation):
            continue
        method = step.choice.method
        if feedback and step.regression.slot in slots and method.learns_from_imputations:
            raise FcsValueError(
                f"Under substantive, column {step.regression.column.label!r} learns from its own "
                "imputations, so a shift would grow at each iteration. Leave out feedback=True."
            )
        if not feedback and not changed.isdisjoint(step.constraints):
            raise FcsValueError(
                f"The bounds or only_if of column {step.regression.column.label!r} read a column "
                "that is to be moved, so it must be imputed again. Pass feedback=True."
            )
