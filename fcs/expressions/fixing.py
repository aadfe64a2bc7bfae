"""Fixing variables over several imputations, so that each is coded the same way in all."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from fcs.errors import FcsError, FcsTypeError, FcsValueError
from fcs.expressions.expression import Expression, Table, blaming
from fcs.expressions.values import Value, concatenate, used_levels


@dataclass(frozen=True)
class Variable:
    """A row-wise expression with its `kind` and, unless numeric, the `labels` of its levels.

    The `labels` of a numeric variable are the suffixes of its columns' names.
    """

    expression: Expression
    kind: str
    labels: tuple[str, ...]

    def encode(self, value: Value) -> np.ndarray:
        """Return the numbers of a numeric variable; of any other, codes with −1 for NA."""
        try:
            if self.kind == "numeric":
                return value.numbers()
            if self.kind == "logical" and not value.coded:
                value = self._as_logical(value)
            return value.codes_among(self.labels)
        except FcsError:
            with blaming(self.expression.text):
                raise

    @staticmethod
    def _as_logical(value: Value) -> Value:
        if value.kind == "numeric" and not (np.isin(value.data, (0, 1)) | value.missing()).all():
            raise FcsTypeError("It was true or false when the model was made, and is now a number.")
        return Value("logical", value.data)


def _same(one: Value, other: Value) -> bool:
    alike = (one.kind, one.levels) == (other.kind, other.levels)
    return alike and np.array_equal(one.data, other.data, equal_nan=True)


def _keep(history: list[Value], value: Value) -> None:
    """Append `value`: as a reference if it repeats the first, and never as a view of a table."""
    repeats = history and _same(history[0], value)
    history.append(history[0] if repeats else value.holding(value.data.copy()))


def _distinct(value: Value, rows: np.ndarray | slice = slice(None)) -> Value:
    return value.holding(np.unique(value.data[rows]))


def _learn(expression: Expression, inputs: dict[Hashable, list[Value]]) -> Expression:
    """Fix on the stacked tables; on just one if the inputs are the same in all, as R would."""
    own = {label: inputs[label] for label in expression.columns}
    if all(value is history[0] for history in own.values() for value in history):
        return expression.fixed({label: history[0] for label, history in own.items()})
    if expression.learns_from_set:
        own = {label: list(map(_distinct, history)) for label, history in own.items()}
    stacked = {label: concatenate(history) for label, history in own.items()}
    return expression.fixed(stacked, copies=len(own[expression.columns[0]]))


def _variable(expression: Expression, values: list[Value]) -> Variable:
    first = values[0]
    if len({value.coded for value in values}) > 1:
        raise FcsTypeError(
            f"{expression.text!r} is a number in some tables and a category in others. "
            "Give it one type."
        )
    if not first.coded:
        if first.kind == "logical":
            return Variable(expression, "logical", ("FALSE", "TRUE"))
        numbers = range(1, first.data.shape[1] + 1) if first.data.ndim == 2 else [""]
        return Variable(expression, "numeric", first.names or tuple(map(str, numbers)))
    kind = "ordered" if first.kind == "ordered" else "factor"
    return Variable(expression, kind, used_levels(concatenate(values)).labels)


def fix_variables(
    expressions: Iterable[Expression],
    tables: Iterable[Table],
    rows: Callable[[Table], np.ndarray] | None = None,
) -> dict[str, Variable]:
    """Return each expression fixed over `tables`, by its text.

    Of each table only the levels in use are kept, or what the learning of bases needs.
    With `rows`, levels count only in rows that it picks and in which no expression is NA.
    """
    by_text = {expression.text: expression for expression in expressions}
    learners = [one for one in by_text.values() if one.learns]
    inputs: dict[Hashable, list[Value]] = {}
    results: dict[str, list[Value]] = {text: [] for text in by_text}
    masks: dict[int, np.ndarray] = {}

    def record(expression: Expression, value: Value, table: int) -> None:
        if masks:
            masks[table] &= ~value.incomplete()
        _keep(results[expression.text], value if value.coded else value.holding(value.data[:0]))

    def reduce(table: int) -> None:
        used = masks.pop(table, slice(None))
        for values in results.values():
            if values[table].coded:
                values[table] = _distinct(values[table], used)

    count = 0
    for table in tables:
        if rows is not None:
            masks[count] = rows(table).copy()
        for label, value in {k: v for one in learners for k, v in one.read(table).items()}.items():
            _keep(inputs.setdefault(label, []), value)
        for one in by_text.values():
            if not one.learns:
                record(one, one.value(table), count)
        if not learners:
            reduce(count)
        count += 1
        del table  # Before the next is made.
    if not count:
        raise FcsValueError("A formula is fixed on at least one table.")
    learnt = [_learn(one, inputs) for one in learners]
    by_text |= {one.text: one for one in learnt}
    for number in range(count if learnt else 0):
        for one in learnt:
            record(one, one.value({k: inputs[k][number] for k in one.columns}), number)
        reduce(number)
    return {text: _variable(one, results[text]) for text, one in by_text.items()}
