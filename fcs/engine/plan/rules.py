"""Columns that follow from others: passive ones, and those behind a condition."""

import functools
import graphlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column, LevelColumn, TimeColumn
from fcs.engine.plan.labels import Labels
from fcs.errors import FcsError, FcsTypeError, FcsValueError, listed
from fcs.expressions import Expression, parse_expression
from fcs.expressions.arithmetic import Arithmetic, as_arithmetic


@dataclass(frozen=True)
class Passive:
    """What `passive` returns."""

    function: Callable[[pd.DataFrame], Any]
    uses: Any

    def __str__(self) -> str:
        return f"~{getattr(self.function, '__name__', 'function')}()"


def passive(function: Callable[[pd.DataFrame], Any], uses: Any) -> Passive:
    """Derive a column by a function, as a method string ``"~ expression"`` does by an expression.

    `function` gets a frame with all rows of the columns `uses`, as one chain has completed them,
    and returns a value for each row.
    """
    if not callable(function):
        raise FcsTypeError("passive() needs a function. For an expression, write '~ expression'.")
    return Passive(function, uses)


def is_passive(method: Any) -> bool:
    return isinstance(method, Passive) or (isinstance(method, str) and method.lstrip()[:1] == "~")


@dataclass(frozen=True)
class Rule:
    """A value for each row, from a mapping by label of the columns at the positions `sources`."""

    sources: tuple[int, ...]
    rowwise: bool
    evaluate: Callable[[Mapping[Hashable, Any]], Any]
    # The same for arrays of any shape and back end, where the rule is that simple.
    arithmetic: Arithmetic | None = None


def in_terms_of(
    target: Column | None, expression: Expression, table: Mapping[Hashable, Any]
) -> Any:
    """Evaluate an expression for the column `target`, which may hold times or pandas' intervals."""
    if isinstance(target, TimeColumn):
        return target.from_days(np.asarray(expression.evaluate(table)))
    return expression.evaluate(table, target.levels if isinstance(target, LevelColumn) else ())


def read_rule(
    given: str | Passive,
    data: pd.DataFrame,
    labels: Labels,
    argument: str,
    target: Column | None = None,
) -> Rule:
    if isinstance(given, str):
        expression = parse_expression(given, labels.names)
        sources = labels.positions(list(expression.columns), argument)
        evaluate = functools.partial(in_terms_of, target, expression)
        arithmetic = None if isinstance(target, TimeColumn) else as_arithmetic(expression)
        rule = Rule(tuple(sources), expression.rowwise, evaluate, arithmetic)
    elif isinstance(given, Passive):
        function, sources = given.function, labels.positions(given.uses, argument)
        rule = Rule(tuple(sources), False, lambda table: _called(function, table, data.index))
    else:
        raise FcsTypeError(f"{argument} must be an R expression, or fcs.passive(function, uses).")
    if not rule.sources:
        raise FcsValueError(f"{argument} must use at least one column.")
    return rule


def _called(function: Callable[..., Any], table: Mapping[Hashable, Any], index: pd.Index) -> Any:
    return in_row_order(function(pd.DataFrame(table, index=index)), index)


def in_row_order(returned: Any, index: pd.Index) -> Any:
    """Check that a user's function gave one value a row, and undo any sorting of a Series."""
    if np.ndim(returned) != 1 or len(returned) != len(index):
        raise FcsValueError(
            f"The function must return {len(index)} values, one a row, but returned "
            f"{type(returned).__name__} of shape {np.shape(returned)}."
        )
    if not isinstance(returned, pd.Series) or returned.index.equals(index):
        return returned
    # A fresh default index carries no labels, even where it happens to hold the same ones.
    if returned.index.identical(pd.RangeIndex(len(index))):
        return returned
    if index.is_unique and index.nlevels == returned.index.nlevels:
        places = index.get_indexer(returned.index)
        if np.array_equal(np.sort(places), np.arange(len(index))):
            return returned.iloc[np.argsort(places)]
    raise FcsValueError(
        "The function returned a Series whose index does not tell which row is which. Keep the "
        "index (after groupby, use transform or droplevel), or return an array in the rows' order."
    )


@dataclass(frozen=True)
class Gate:
    """Impute where `condition` holds, and give the number `otherwise` elsewhere."""

    condition: Rule
    otherwise: float

    def holds(self, table: Mapping[Hashable, Any]) -> np.ndarray:
        result = np.asarray(self.condition.evaluate(table))
        if result.dtype != bool:
            raise FcsValueError("The condition of only_if must be true or false in every row.")
        return result


class Lineage:
    """Which columns determine which, from each follower's direct `sources`."""

    def __init__(self, sources: Mapping[int, Iterable[int]], labels: Labels) -> None:
        try:
            order = list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError as error:
            names = [labels.names[position] for position in error.args[1][:-1]]
            raise FcsValueError(
                f"Column {names[0]!r} is defined by itself. For a skip pattern use only_if."
                if len(names) == 1
                else f"Columns {listed(names)} are defined by each other. Impute one of them."
            ) from None
        self.order = [position for position in order if position in sources]
        self.ancestors: dict[int, set[int]] = {}
        for position in self.order:
            self.ancestors[position] = self.closure(sources[position])

    def closure(self, positions: Iterable[int]) -> set[int]:
        """`positions`, and all that determine them."""
        direct = set(positions)
        return direct.union(*(self.ancestors.get(position, ()) for position in direct))

    def followers(self, position: int) -> list[int]:
        """All that `position` helps to determine."""
        return [one for one, ancestors in self.ancestors.items() if position in ancestors]


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn any failure of the code that a user or a plugin supplied into an error that names it."""
    try:
        yield
    except FcsError as error:
        raise type(error)(f"{culprit} failed. {error}") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:
        raise FcsValueError(f"{culprit} raised {type(error).__name__}: {error}") from error
