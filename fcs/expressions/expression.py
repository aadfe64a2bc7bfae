"""An expression tied to a table's labels, and its evaluation."""

import copy
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from fcs.errors import FcsError, FcsValueError, listed, unknown_column
from fcs.expressions import bases, elementwise, factors, summaries  # noqa: F401  They register.
from fcs.expressions.operators import INFIX, PREFIX
from fcs.expressions.registry import FUNCTIONS, Call, NothingLeftToLearn, unknown_function
from fcs.expressions.syntax import Node, abbreviated, name_node, parse
from fcs.expressions.values import FALSE, NA, TRUE, Value, from_column, numeric, string

Table: TypeAlias = pd.DataFrame | Mapping[Any, Any]

_CONSTANTS = {
    **dict.fromkeys(["TRUE", "T"], TRUE),
    **dict.fromkeys(["FALSE", "F"], FALSE),
    **dict.fromkeys(["NA", "NA_character_"], NA),
    **dict.fromkeys(["NA_real_", "NA_integer_", "NaN"], numeric(np.nan)),
    "Inf": numeric(np.inf),
    "NULL": numeric([]),
    "pi": numeric(np.pi),
}


class Labels:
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


def row_count(table: Table) -> int:
    """Return the number of rows of a frame, or of a mapping's columns."""
    if isinstance(table, pd.DataFrame):
        return len(table)
    for column in table.values():
        return len(column.data if isinstance(column, Value) else column)
    raise FcsValueError("The table has no column to tell its length by.")


@contextmanager
def blaming(text: str) -> Iterator[None]:
    """Begin the message of any error from fcs with the expression that it arose in."""
    try:
        yield
    except FcsError as error:
        raise type(error)(f"In {abbreviated(text)}: {error}") from None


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

    def __init__(self, node: Node, labels: Labels) -> None:
        self.node, self.text = node, node.text
        self.labels: dict[str, Hashable] = {}
        self._arguments: dict[str, tuple[list[Node], dict[str, Node]]] = {}
        self._learnt: dict[str, Any] = {}
        with blaming(self.text):
            for part in node.walk():
                self._resolve(part, labels)
        self.columns = tuple(dict.fromkeys(self.labels.values()))
        self.column = self.labels.get(node.value) if node.kind == "name" else None
        self.learns = any(self._scope(part) != "row" for part in node.walk())
        self.rowwise = self._is_rowwise(node, by_label=True)

    def _resolve(self, node: Node, labels: Labels) -> None:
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
        settled = not any(self._reads_rows(arg) for name, arg in named.items() if name != "x")
        breaks, raw = named.get("breaks"), named.get("raw")
        if settled and (
            "levels" in named
            or (raw is not None and raw.text in ("TRUE", "T"))
            or (breaks is not None and _is_several(breaks))
            or (node.is_call("c") and len(node.args) == 1)
        ):
            return "row"
        if "labels" in named or (not settled and node.is_call("findInterval")):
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

    def fixed(self, table: Table, copies: int = 1) -> Self:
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
        return Expression(node, Labels(self.columns))

    def constant(self) -> Value:
        """Return the values, however many, of an expression that reads no column."""
        with blaming(self.text), np.errstate(all="ignore"):
            return self._evaluate(self.node, {}, Call(self.node, {}, 1, 1))

    def value(self, table: Table) -> Value:
        """Return the result with R's type, a row for each of the table's."""
        return self._run(table, dict(self._learnt), 1)

    def evaluate(
        self, table: Table, intervals: Iterable[object] = ()
    ) -> np.ndarray | pd.Categorical:
        """Return one value for each row of a DataFrame, or of a mapping from label to column.

        Numbers come as floats with NaN for NA; truth values as booleans, or as floats 0, 1 and
        NaN if any is NA; text and categories as a Categorical. The result is the caller's own.
        Where cut() makes one of pandas' `intervals`, that is the level.
        """
        value = self.value(table)
        if value.intervals:
            value = factors.with_pandas_intervals(value, intervals)
        if value.data.ndim > 1:
            raise FcsValueError(
                f"{abbreviated(self.text)} gives {value.data.shape[1]} columns; one is needed."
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

    def read(self, table: Table) -> dict[Hashable, Value]:
        """Return the columns that the expression needs."""
        values = {}
        for label in self.columns:
            if label not in table:
                raise unknown_column(label, table.keys(), abbreviated(self.text))
            try:
                values[label] = from_column(table[label])
            except FcsError as error:
                raise type(error)(f"Column {label!r} cannot be used. {error}") from None
        return values

    def _run(self, table: Table, learnt: dict[str, Any], copies: int) -> Value:
        columns = self.read(table)
        if self.node.kind == "name" and columns:
            return columns[self.columns[0]]
        rows = row_count(columns or table)
        with blaming(self.text), np.errstate(all="ignore"):
            value = self._evaluate(self.node, columns, Call(self.node, learnt, rows, copies))
            if len(value.data) not in (1, rows):
                raise FcsValueError(f"It gives {len(value.data)} values for {rows} rows.")
        return value if len(value.data) == rows else value.holding(value.data.repeat(rows, axis=0))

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


def _is_several(node: Node) -> bool:
    """Say whether a constant is a list of breaks, and not their number."""
    return node.is_call("seq") or node.is_infix(":") or (node.is_call("c") and len(node.args) > 1)


def column_expression(label: Hashable) -> Expression:
    """Return the expression that is one column."""
    return Expression(name_node(str(label)), Labels([label]))


def parse_expression(text: str, columns: Iterable[Hashable]) -> Expression:
    """Parse R's `text`, such as ``"~I(wgt/(hgt/100)^2)"``, against the available labels.

    A leading ``~`` is allowed. Unknown names, functions and arguments are errors at once.
    """
    node = parse(text)
    if node.kind == "prefix" and node.value == "~":
        node = node.args[0]
    return Expression(node, Labels(columns))
