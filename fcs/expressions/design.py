"""R's model matrix: its variables' coding, contrasts, marginality and the columns' names.

Variables are fixed over all imputations at once, so that each is coded the same way in all.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fcs.errors import FcsError, FcsTypeError, FcsValueError
from fcs.expressions.columnwise import polynomial_contrasts
from fcs.expressions.expression import DataTable, Expression, expression_context, row_count
from fcs.expressions.values import Value, concatenate, used_levels

MAX_COLUMNS = 10_000
_MAX_ORDERED_LEVELS = 30


@dataclass(frozen=True)
class Term:
    """A product of variables under R's `label`, such as ``age:log(bmi)``."""

    label: str
    variables: tuple[Expression, ...] = field(compare=False, repr=False)

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """The labels that the term reads."""
        return columns_of(self.variables)

    @property
    def column(self) -> Hashable | None:
        """The label, if the term is one bare variable; else None."""
        return self.variables[0].column if len(self.variables) == 1 else None


def columns_of(expressions: Iterable[Expression]) -> tuple[Hashable, ...]:
    """Return the labels that any of `expressions` reads, in order of appearance."""
    return tuple(dict.fromkeys(label for one in expressions for label in one.columns))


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
            with expression_context(self.expression.text):
                raise

    @staticmethod
    def _as_logical(value: Value) -> Value:
        if value.kind == "numeric" and not (np.isin(value.data, (0, 1)) | value.missing()).all():
            raise FcsTypeError("It was true or false when the model was made, and is now a number.")
        return Value("logical", value.data)


def _same(one: Value, other: Value) -> bool:
    alike = (one.kind, one.levels) == (other.kind, other.levels)
    return alike and np.array_equal(one.data, other.data, equal_nan=True)


def _append_compactly(history: list[Value], value: Value) -> None:
    """Append `value`: as a reference if it repeats the first, and never as a view of a table."""
    repeats = history and _same(history[0], value)
    history.append(history[0] if repeats else value.with_data(value.data.copy()))


def _distinct(value: Value, rows: np.ndarray | slice = slice(None)) -> Value:
    return value.with_data(np.unique(value.data[rows]))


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
    tables: Iterable[DataTable],
    rows: Callable[[DataTable], np.ndarray] | None = None,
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
        needed = value if value.coded else value.with_data(value.data[:0])
        _append_compactly(results[expression.text], needed)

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
            _append_compactly(inputs.setdefault(label, []), value)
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


class _TermFactor(NamedTuple):
    """A variable within a term; `full` if it has a column for each level, not contrasts."""

    variable: Variable
    full: bool

    def suffixes(self) -> Sequence[str]:
        labels = self.variable.labels
        if self.full or self.variable.kind == "numeric":
            return labels
        if self.variable.kind != "ordered":
            return labels[1:]
        if len(labels) > _MAX_ORDERED_LEVELS:
            raise FcsValueError(
                f"{self.variable.expression.text!r} has {len(labels)} ordered levels, too many "
                "for polynomial contrasts. Use as.numeric() or factor(x, ordered = FALSE)."
            )
        return [(".L", ".Q", ".C")[i - 1] if i < 4 else f"^{i}" for i in range(1, len(labels))]

    def columns(self, data: np.ndarray) -> np.ndarray:
        """Return the coding of `data`, transposed: (width, rows)."""
        if self.variable.kind == "numeric":
            return np.atleast_2d(data.T)
        count = len(self.variable.labels)
        if self.variable.kind == "ordered" and not self.full and count > 1:
            block = polynomial_contrasts(count).T.take(data, axis=1)
        else:
            block = (np.arange(0 if self.full else 1, count)[:, None] == data).astype(float)
        block[:, data < 0] = np.nan
        return block


def _code_terms(
    terms: Sequence[Term], intercept: bool, variables: Mapping[str, Variable]
) -> dict[str, list[_TermFactor]]:
    """A category takes contrasts in a term if an earlier term holds the rest of that term."""
    coding = {}
    holders: dict[str, set[int]] = {}
    lacks_constant = not intercept
    for place, term in enumerate(terms):
        texts = [expression.text for expression in term.variables]
        parts = []
        for text in texts:
            others = [holders.get(other, set()) for other in texts if other != text]
            full = bool(others) and not set.intersection(*others)
            if lacks_constant and variables[text].kind != "numeric":
                full, lacks_constant = True, False
            parts.append(_TermFactor(variables[text], full))
        coding[term.label] = parts
        for text in texts:
            holders.setdefault(text, set()).add(place)
    return coding


def _names(parts: list[_TermFactor]) -> tuple[str, ...]:
    names: list[tuple[str, ...]] = [()]
    for part in parts:
        text = part.variable.expression.text
        names = [(*earlier, text + suffix) for suffix in part.suffixes() for earlier in names]
    return tuple(map(":".join, names))


class DesignSpec:
    """A formula's terms with their levels and bases fixed. Row-wise, picklable, thread-safe.

    Unordered categories, text and truth values take treatment contrasts, and ordered categories
    polynomial ones. A category of one level has no contrast, so its term has no column.

    Attributes
    ----------
    names
        R's names for the columns of `matrix`.
    term_names
        The names of each term's columns, by the term's label.
    variables
        The fixed variables, by their text.
    """

    def __init__(
        self, terms: Sequence[Term], intercept: bool, variables: Mapping[str, Variable]
    ) -> None:
        self.terms, self.intercept, self.variables = tuple(terms), intercept, variables
        self._coding = _code_terms(terms, intercept, variables)
        widths = {
            label: math.prod(len(part.suffixes()) for part in parts)
            for label, parts in self._coding.items()
        }
        if sum(widths.values()) > MAX_COLUMNS:
            widest = max(widths, key=widths.__getitem__)
            raise FcsValueError(
                f"The design would have more than {MAX_COLUMNS:,} columns, {widths[widest]:,} "
                f"of them from {widest!r}. Leave out identifiers, or merge levels."
            )
        self.term_names = {label: _names(parts) for label, parts in self._coding.items()}
        own = [name for names in self.term_names.values() for name in names]
        self.names = ("(Intercept)", *own) if intercept else tuple(own)

    def _encode(self, terms: Sequence[Term], table: DataTable) -> dict[str, np.ndarray]:
        used = {one.text: self.variables[one.text] for term in terms for one in term.variables}
        return {text: one.encode(one.expression.value(table)) for text, one in used.items()}

    def _block(self, term: Term, encoded: Mapping[str, np.ndarray]) -> np.ndarray:
        parts = self._coding[term.label]
        block, *others = (part.columns(encoded[part.variable.expression.text]) for part in parts)
        with np.errstate(all="ignore"):
            for other in others:
                shape = len(other) * len(block), block.shape[1]
                block = (other[:, None] * block).reshape(shape)
        return block

    def assemble(self, encoded: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """Return the matrix, from each variable's `Variable.encode` by its text."""
        transposed = np.empty((len(self.names), rows))
        start = int(self.intercept)
        transposed[:start] = 1.0
        for term in self.terms:
            block = self._block(term, encoded)
            transposed[start : start + len(block)] = block
            start += len(block)
        return transposed.T

    def matrix(self, table: DataTable) -> np.ndarray:
        """Return the float64 (rows, names) matrix in column order, NaN where an input is NA.

        A level that was not seen when the design was fixed is an error.
        """
        return self.assemble(self._encode(self.terms, table), row_count(table))

    def term_matrix(self, term: Term, table: DataTable) -> np.ndarray:
        """Return one term's columns of `matrix`; `table` needs only ``term.columns``."""
        return self._block(term, self._encode([term], table)).T.copy("F")
