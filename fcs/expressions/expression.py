"""An expression tied to a table's labels: its evaluation, and a check of the levels it names."""

import copy
import functools
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from fcs.errors import FcsError, FcsValueError, listed, misspelt, unknown_column, warn
from fcs.expressions.columnwise import with_pandas_intervals
from fcs.expressions.elementwise import ARITHMETIC, INFIX, PREFIX, UFUNCS
from fcs.expressions.registry import FUNCTIONS, Call, NothingLeftToLearn, unknown_function
from fcs.expressions.syntax import Node, name_node, parse, quote_briefly
from fcs.expressions.values import (
    FALSE,
    NA,
    TRUE,
    Value,
    categories,
    from_column,
    numeric,
    string,
    used_levels,
)

DataTable: TypeAlias = pd.DataFrame | Mapping[Any, Any]
Arithmetic: TypeAlias = Callable[[Mapping[Hashable, Any]], Any]
T = TypeVar("T", bound=DataTable)

_CONSTANTS = {
    **dict.fromkeys(["TRUE", "T"], TRUE),
    **dict.fromkeys(["FALSE", "F"], FALSE),
    **dict.fromkeys(["NA", "NA_character_"], NA),
    **dict.fromkeys(["NA_real_", "NA_integer_", "NaN"], numeric(np.nan)),
    "Inf": numeric(np.inf),
    "NULL": numeric([]),
    "pi": numeric(np.pi),
}
_UNARY = {name: one for name, one in UFUNCS.items() if hasattr(np, one.__name__)}
_UNARY |= {"I": np.positive, "+": np.positive, "-": np.negative, "log": np.log}
_MOST_SHOWN = 12


class ColumnNames:
    """A table's labels by the names that reach them: a label that is no string by its text."""

    def __init__(self, columns: Iterable[Hashable]) -> None:
        self.columns = list(columns)
        self._by_name: dict[str, list[Hashable]] = {}
        for label in self.columns:
            self._by_name.setdefault(unicodedata.normalize("NFC", str(label)), []).append(label)

    def find(self, name: str) -> list[Hashable]:
        """Return the one label that `name` reaches, in a list, or an empty list."""
        found = self._by_name.get(unicodedata.normalize("NFC", name), [])
        if len(found) > 1:
            raise FcsValueError(f"The name {name!r} fits {listed(found)}. Rename one of them.")
        return found


def row_count(table: DataTable) -> int:
    """Return the number of rows of a frame, or of a mapping's columns."""
    if isinstance(table, pd.DataFrame):
        return len(table)
    for column in table.values():
        return len(column.data if isinstance(column, Value) else column)
    raise FcsValueError("The table has no column to tell its length by.")


@contextmanager
def expression_context(text: str) -> Iterator[None]:
    """Begin the message of any error from fcs with the expression that it arose in."""
    try:
        yield
    except FcsError as error:
        raise type(error)(f"In {quote_briefly(text)}: {error}") from None


class Expression:
    """A parsed R expression; see `parse_expression`. Immutable, picklable and thread-safe.

    Attributes
    ----------
    text
        The expression as R prints it.
    columns
        The labels that it reads, in order of appearance.
    column
        The label, if the expression is one bare variable; else None.
    rowwise
        True if a row's value depends on that row alone, unlike ``x - mean(x)``.
    learns
        True if it takes levels, knots or other figures from the rows that it is given.
    """

    def __init__(self, node: Node, labels: ColumnNames) -> None:
        self.node, self.text = node, node.text
        self.labels: dict[str, Hashable] = {}
        self._arguments: dict[str, tuple[list[Node], dict[str, Node]]] = {}
        self._learnt: dict[str, Any] = {}
        with expression_context(self.text):
            for part in node.walk():
                self._resolve(part, labels)
        self.columns = tuple(dict.fromkeys(self.labels.values()))
        self.column = self.labels.get(node.value) if node.kind == "name" else None
        self.learns = any(self._scope(part) != "row" for part in node.walk())
        self.rowwise = self._is_rowwise(node, by_label=True)

    def _resolve(self, node: Node, labels: ColumnNames) -> None:
        if node.kind == "name":
            if found := labels.find(node.value):
                self.labels[node.value] = found[0]
            elif node.value not in _CONSTANTS:
                spelt = {"True": "TRUE", "False": "FALSE", "None": "NA"}.get(node.value)
                if spelt:
                    raise FcsValueError(f"R spells {node.value} as {spelt}.")
                raise unknown_column(node.value, labels.columns, "It")
        elif node.kind == "call":
            if node.value not in FUNCTIONS:
                raise unknown_function(node.value)
            self._arguments[node.text] = FUNCTIONS[node.value].match(node)
        elif node.kind == "infix" and (wrong := set(node.value) - set(INFIX)):
            operator = min(wrong)
            cure = "" if operator == "~" else f" Use {operator[0]!r}."
            raise FcsValueError(f"{operator!r} does not work on columns.{cure}")
        elif node.kind == "prefix" and node.value not in PREFIX:
            raise FcsValueError("A '~' may stand only at the start.")

    def _reads_rows(self, node: Node) -> bool:
        return any(part.kind == "name" and part.value in self.labels for part in node.walk())

    def _scope(self, node: Node) -> str:
        """Return what this node itself reads, in the terms of `Function.scope`."""
        if node.kind == "infix":
            pairs = zip(node.value, node.args[1:], strict=True)
            searched = any(op == "%in%" and self._reads_rows(arg) for op, arg in pairs)
            return "column" if searched else "row"
        if node.kind != "call" or not self._reads_rows(node):
            return "row"
        named = self._arguments[node.text][1]
        options = [arg for name, arg in named.items() if name != "x"]
        has_constant_options = not any(map(self._reads_rows, options))
        breaks, raw = named.get("breaks"), named.get("raw")
        if has_constant_options and (
            "levels" in named
            or (raw is not None and raw.text in ("TRUE", "T"))
            or (breaks is not None and _lists_breaks(breaks))
            or (node.is_call("c") and len(node.args) == 1)
        ):
            return "row"
        if "labels" in named or (not has_constant_options and node.is_call("findInterval")):
            return "column"
        return FUNCTIONS[node.value].scope

    def _is_rowwise(self, node: Node, by_label: bool) -> bool:
        """A level learnt from other rows changes a row's code, but not its label."""
        scope = self._scope(node)
        if scope not in ("row", "levels") or (scope == "levels" and not by_label):
            return False
        keeps_labels = scope == "levels" or node.kind == "group" or node.is_call("I")
        return all(self._is_rowwise(arg, by_label and keeps_labels) for arg in node.args)

    @property
    def learns_from_set(self) -> bool:
        """Whether the distinct values of its one column are all that it needs to learn."""
        scopes = set(map(self._scope, self.node.walk()))
        return len(self.columns) == 1 and scopes <= {"row", "levels"}

    def fixed(self, table: DataTable, copies: int = 1) -> Self:
        """Return a copy that keeps what it learns from `table`, and so is row-wise.

        `table` is `copies` imputations stacked.
        """
        fixed = copy.copy(self)
        fixed._learnt, fixed.rowwise = {}, True
        with suppress(NothingLeftToLearn):
            self._run(table, fixed._learnt, copies)
        return fixed

    def part(self, node: Node) -> "Expression":
        """Return the expression of one of its nodes."""
        return Expression(node, ColumnNames(self.columns))

    def constant(self) -> Value:
        """Return the values, however many, of an expression that reads no column."""
        with expression_context(self.text), np.errstate(all="ignore"):
            return self._evaluate(self.node, {}, Call(self.node, {}, 1, 1))

    def value(self, table: DataTable) -> Value:
        """Return the result with R's type, a row for each of the table's."""
        return self._run(table, dict(self._learnt), 1)

    def evaluate(
        self, table: DataTable, intervals: Iterable[object] = ()
    ) -> np.ndarray | pd.Categorical:
        """Return one value for each row of a DataFrame, or of a mapping from label to column.

        Numbers come as floats with NaN for NA; truth values as booleans, or as floats 0, 1 and
        NaN if any is NA; text and categories as a Categorical. The result is the caller's own.
        Where cut() makes one of pandas' `intervals`, that is the level.
        """
        value = self.value(table)
        if value.intervals:
            value = with_pandas_intervals(value, intervals)
        if value.data.ndim > 1:
            raise FcsValueError(
                f"{quote_briefly(self.text)} gives {value.data.shape[1]} columns; one is needed."
            )
        if value.coded:
            levels = pd.Index(list(value.levels), tupleize_cols=False)
            if not levels.is_unique:  # To pandas, 1 and TRUE are one level.
                levels = pd.Index(value.labels)
            dtype = pd.CategoricalDtype(levels, ordered=value.kind == "ordered")
            return pd.Categorical.from_codes(value.data.copy(), dtype=dtype, validate=False)
        if value.kind == "logical" and not value.missing().any():
            return value.data != 0
        return value.data.copy()

    def read(self, table: DataTable) -> dict[Hashable, Value]:
        """Return the columns that the expression needs."""
        values = {}
        for label in self.columns:
            if label not in table:
                raise unknown_column(label, table.keys(), quote_briefly(self.text))
            try:
                values[label] = from_column(table[label])
            except FcsError as error:
                raise type(error)(f"Column {label!r} cannot be used. {error}") from None
        return values

    def _run(self, table: DataTable, learnt: dict[str, Any], copies: int) -> Value:
        columns = self.read(table)
        if self.node.kind == "name" and columns:
            return columns[self.columns[0]]
        rows = row_count(columns or table)
        with expression_context(self.text), np.errstate(all="ignore"):
            value = self._evaluate(self.node, columns, Call(self.node, learnt, rows, copies))
            if len(value.data) not in (1, rows):
                raise FcsValueError(f"It gives {len(value.data)} values for {rows} rows.")
        if len(value.data) == rows:
            return value
        return value.with_data(value.data.repeat(rows, axis=0))

    def _evaluate(self, node: Node, columns: dict[Hashable, Value], top: Call) -> Value:
        kind = node.kind
        if kind == "name" and node.value in self.labels:
            return columns[self.labels[node.value]]
        if kind == "number":
            return Value("numeric", np.array([node.value]))
        if kind == "string":
            return string(node.value)
        if kind in ("name", "reserved"):
            return _CONSTANTS[node.value]
        if kind == "call":
            only_learns = top.copies > 1 and node is self.node
            return self._call(Call(node, top.learnt, top.rows, top.copies, only_learns), columns)
        result = self._evaluate(node.args[0], columns, top)
        if kind != "infix":
            return PREFIX[node.value](result) if kind == "prefix" else result
        for operator, arg in zip(node.value, node.args[1:], strict=True):
            operand = self._evaluate(arg, columns, top)
            if operator == "%in%":
                operand = top.learnt.setdefault(f"%in% {arg.text}", operand)
            result = INFIX[operator](result, operand)
        return result

    def _call(self, call: Call, columns: dict[Hashable, Value]) -> Value:
        function = FUNCTIONS[call.node.value]
        loose, named = self._arguments[call.node.text]

        def compute() -> Value:
            values = [self._evaluate(arg, columns, call) for arg in loose]
            keywords = {name: self._evaluate(arg, columns, call) for name, arg in named.items()}
            return function.body(
                *values, **keywords, **({"call": call} if function.takes_call else {})
            )

        # c(x) is how scripts strip a matrix of one column; it is no summary.
        stripping = call.node.is_call("c") and len(loose) == 1
        return call.learn(compute) if function.scope == "summary" and not stripping else compute()

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"


def _lists_breaks(node: Node) -> bool:
    """Say whether a constant is a list of breaks, and not their number."""
    return node.is_call("seq") or node.is_infix(":") or (node.is_call("c") and len(node.args) > 1)


def column_expression(label: Hashable) -> Expression:
    """Return the expression that is one column."""
    return Expression(name_node(str(label)), ColumnNames([label]))


def parse_expression(text: str, columns: Iterable[Hashable]) -> Expression:
    """Parse R's `text`, such as ``"~I(wgt/(hgt/100)^2)"``, against the available labels.

    A leading ``~`` is allowed. Unknown names, functions and arguments are errors at once.
    """
    node = parse(text)
    if node.kind == "prefix" and node.value == "~":
        node = node.args[0]
    return Expression(node, ColumnNames(columns))


def as_arithmetic(expression: Expression) -> Arithmetic | None:
    """Return `expression` as a function of a mapping from label to array of any kind.

    None unless it is nothing but ufuncs of numbers.
    """
    is_arithmetic = all(_is_arithmetic(expression, node) for node in expression.node.walk())
    return functools.partial(_evaluate_arithmetic, expression) if is_arithmetic else None


def _is_arithmetic(expression: Expression, node: Node) -> bool:
    if node.kind == "infix":
        return all(operator in ARITHMETIC for operator in node.value)
    if node.kind in ("call", "prefix"):
        return node.value in _UNARY and len(node.args) == 1
    return (
        node.value in expression.labels if node.kind == "name" else node.kind in ("number", "group")
    )


def _evaluate_arithmetic(expression: Expression, table: Mapping[Hashable, Any]) -> Any:
    arrays = {name: table[label] for name, label in expression.labels.items()}
    with np.errstate(all="ignore"):
        return _apply_ufuncs(expression.node, arrays)


def _apply_ufuncs(node: Node, arrays: Mapping[str, Any]) -> Any:
    if node.kind in ("name", "number"):
        return arrays[node.value] if node.kind == "name" else node.value
    result = _apply_ufuncs(node.args[0], arrays)
    if node.kind != "infix":
        return result if node.kind == "group" else _UNARY[node.value](result)
    for operator, operand in zip(node.value, node.args[1:], strict=True):
        result = ARITHMETIC[operator](result, _apply_ufuncs(operand, arrays))
    return result


@dataclass
class _LevelCheck:
    """A `subject` that reads rows, and the `constants` that `node` looks for in it."""

    node: Node
    subject: Expression
    constants: Value
    kinds: set[str] = field(default_factory=set)
    levels: dict[str, None] = field(default_factory=dict)

    def read(self, table: DataTable) -> None:
        value = self.subject.value(table)
        if value.coded or value.kind == "logical":
            self.levels.update(dict.fromkeys(categories(value.with_data(value.data[:0])).labels))
        elif value.missing().all():  # pandas gives an empty column of any kind as numbers.
            return
        self.kinds.add(value.kind)

    def check(self) -> None:
        named = used_levels(self.constants).labels
        if self.kinds <= {"numeric", "logical"} and not self.constants.coded:
            return
        if "numeric" in self.kinds:
            if words := [one for one in named if pd.isna(pd.to_numeric(one, errors="coerce"))]:
                raise FcsValueError(f"{self._opening} holds numbers, so is never {listed(words)}.")
        elif self.levels and (absent := [one for one in named if one not in self.levels]):
            self._refuse(absent, [level for level in self.levels if level not in named])

    @property
    def _opening(self) -> str:
        return f"In {quote_briefly(self.node.text)}: {self.subject.text}"

    def _refuse(self, absent: list[str], unnamed: list[str]) -> None:
        if self.node.kind == "call" and not unnamed:  # factor() may declare further levels.
            return
        meant = [level for one in absent for level in misspelt(one, unnamed)]
        message = (
            f"{self._opening} has no level {listed(absent)}. Its levels are "
            f"{listed(self.levels, _MOST_SHOWN)}." + f" Did you mean {listed(meant)}?" * bool(meant)
        )
        # A list of codes, such as diagnoses, often holds some that no row has.
        if self.kinds == {"text"} and len(unnamed) < len(self.levels) and not meant:
            warn(message)
            return
        cure = " If it is a level that no row has, declare it in a pd.Categorical."
        raise FcsValueError(message + cure * (self.kinds != {"logical"} and not meant))


def _operands(node: Node) -> list[tuple[Node, Node]]:
    """The pairs of a subject and what may be looked for in it."""
    if node.is_infix("==", "!="):
        return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]
    if node.is_infix("%in%"):
        return [(node.args[0], node.args[1])]
    if node.is_call("factor", "ordered"):
        named = FUNCTIONS[node.value].match(node)[1]
        return [(named["x"], named["levels"])] if "levels" in named else []
    return []


def _level_checks(expressions: Iterable[Expression]) -> list[_LevelCheck]:
    found = {}
    for whole in expressions:
        for node in whole.node.walk():
            for subject, sought in (map(whole.part, pair) for pair in _operands(node)):
                if subject.columns and not sought.columns:
                    found[node.text] = _LevelCheck(node, subject, sought.constant())
    return list(found.values())


def with_level_check(expressions: Iterable[Expression], tables: Iterable[T]) -> Iterator[T]:
    """Yield `tables`, and after the last raise if an expression names a level that none has."""
    checks = _level_checks(expressions)
    for table in tables:
        for one in checks:
            if all(label in table for label in one.subject.columns):
                one.read(table)
        yield table
        del table  # Before the next is made.
    for one in checks:
        one.check()


def check_levels(expressions: Iterable[Expression], tables: Iterable[DataTable]) -> None:
    """Raise if an expression names a level that is neither declared nor in any of `tables`.

    ``smoker != 'No'``, where the level is 'no', has the same value in every row. Evaluation cannot
    refuse it, because it may see only some rows. So whoever first holds them all checks here, once.
    """
    expressions = list(expressions)
    for _ in with_level_check(expressions, tables) if _level_checks(expressions) else ():
        pass


def level_codes(expressions: Iterable[Expression], table: DataTable) -> list[np.ndarray]:
    """Return codes of rows, such that one row of each code shows `check_levels` what all would."""
    codes = []
    for one in _level_checks(expressions):
        if (value := one.subject.value(table)).coded:
            named = value.codes_in(used_levels(one.constants).labels)
            codes.append(np.where(named >= 0, -2 - named, np.minimum(value.data, _MOST_SHOWN)))
    return codes
