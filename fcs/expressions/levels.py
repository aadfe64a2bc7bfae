"""Refusing a level that a column does not have, as in ``smoker != 'No'`` where it is 'no'.

Such a comparison has the same value in every row. Evaluation cannot refuse it, because it may see
only some of the rows. So whoever first holds all the rows checks them here, once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError, listed, misspelt, warn
from fcs.expressions.expression import Expression, Table
from fcs.expressions.registry import FUNCTIONS
from fcs.expressions.syntax import Node, abbreviated
from fcs.expressions.values import Value, categories, used_levels

T = TypeVar("T", bound=Table)

_MOST_SHOWN = 12


@dataclass
class _Comparison:
    """A `subject` that reads rows, and the `constants` that `node` looks for in it."""

    node: Node
    subject: Expression
    constants: Value
    kinds: set[str] = field(default_factory=set)
    levels: dict[str, None] = field(default_factory=dict)

    def read(self, table: Table) -> None:
        value = self.subject.value(table)
        if value.coded or value.kind == "logical":
            self.levels.update(dict.fromkeys(categories(value.holding(value.data[:0])).labels))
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
        return f"In {abbreviated(self.node.text)}: {self.subject.text}"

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


def _comparisons(expressions: Iterable[Expression]) -> list[_Comparison]:
    found = {}
    for whole in expressions:
        for node in whole.node.walk():
            for subject, sought in (map(whole.part, pair) for pair in _operands(node)):
                if subject.columns and not sought.columns:
                    found[node.text] = _Comparison(node, subject, sought.constant())
    return list(found.values())


def checking_levels(expressions: Iterable[Expression], tables: Iterable[T]) -> Iterator[T]:
    """Yield `tables`, and after the last raise if an expression names a level that none has."""
    comparisons = _comparisons(expressions)
    for table in tables:
        for one in comparisons:
            if all(label in table for label in one.subject.columns):
                one.read(table)
        yield table
        del table  # Before the next is made.
    for one in comparisons:
        one.check()


def check_levels(expressions: Iterable[Expression], tables: Iterable[Table]) -> None:
    """Raise if an expression names a level that is neither declared nor in any of `tables`."""
    expressions = list(expressions)
    for _ in checking_levels(expressions, tables) if _comparisons(expressions) else ():
        pass


def level_codes(expressions: Iterable[Expression], table: Table) -> list[np.ndarray]:
    """Return codes of rows, such that one row of each code shows `check_levels` what all would."""
    codes = []
    for one in _comparisons(expressions):
        if (value := one.subject.value(table)).coded:
            named = value.codes_in(used_levels(one.constants).labels)
            codes.append(np.where(named >= 0, -2 - named, np.minimum(value.data, _MOST_SHOWN)))
    return codes
