"""What determines or limits a column: a passive rule, `only_if`, `bounds` and `post`."""

import dataclasses
import datetime
import functools
import graphlib
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fcs.data.arguments import Columns
from fcs.data.column import Column, LevelColumn, TimeColumn
from fcs.data.columns import read_levels
from fcs.data.frames import concatenated
from fcs.engine.plan.arguments import Labels
from fcs.errors import FcsTypeError, FcsValueError, error_context, listed
from fcs.expressions import Expression, parse_expression
from fcs.expressions.expression import Arithmetic, as_arithmetic

Post = Callable[[pd.Series, Callable[..., pd.DataFrame]], Any]
"""Edits imputed values; the frame of their rows is built only if it is asked for.

With ``observed=True`` that frame holds the data, and no imputations.
"""

Limits = tuple[float | int, float | int]
"""A lower and an upper limit: each a number, as a float, or a column's position, as an int."""

Limit: TypeAlias = float | datetime.date | datetime.timedelta | None
"""A number or a time; None is no limit."""

STALE_PASSIVE_CURE = (
    "Make it missing where its sources are: in pandas NaN > 0 is False, and sum skips NaN"
)
# The value of skipped rows shows that a row was skipped, if at most this share of them were not.
_MOST_EXCEPTIONS = 0.02


@dataclass(frozen=True)
class Passive:
    """What `passive` returns."""

    function: Callable[[pd.DataFrame], Any]
    uses: Columns

    def __str__(self) -> str:
        return f"~{getattr(self.function, '__name__', 'function')}()"


def passive(function: Callable[[pd.DataFrame], Any], uses: Columns) -> Passive:
    """Derive a column by a function, as a method string ``"~ expression"`` does by an expression.

    `function` gets a frame with all rows of the columns `uses`, as one chain has completed them,
    and returns a value for each row.
    """
    if not callable(function):
        raise FcsTypeError("passive() needs a function. For an expression, write '~ expression'.")
    return Passive(function, uses)


def is_passive(method: Any) -> bool:
    return isinstance(method, Passive) or (isinstance(method, str) and method.lstrip()[:1] == "~")


@dataclass(frozen=True, eq=False)
class Rule:
    """A value for each row, from a mapping by label of the columns at the positions `sources`."""

    sources: tuple[int, ...]
    rowwise: bool
    evaluate: Callable[[Mapping[Hashable, Any]], Any]
    # The same for arrays of any shape and back end, where the rule is that simple.
    arithmetic: Arithmetic | None = None
    # What the user wrote, from which the rule can be made anew for other rows.
    given: str | Passive | None = None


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
        rule = Rule(tuple(sources), expression.rowwise, evaluate, arithmetic, given)
    elif isinstance(given, Passive):
        evaluate = functools.partial(call_on_rows, given.function, data.index)
        rule = Rule(tuple(labels.positions(given.uses, argument)), False, evaluate, given=given)
    else:
        raise FcsTypeError(f"{argument} must be an R expression, or fcs.passive(function, uses).")
    if not rule.sources:
        raise FcsValueError(f"{argument} must use at least one column.")
    return rule


def read_passive(
    given: str | Passive, column: Column, data: pd.DataFrame, labels: Labels
) -> tuple[Rule, Column]:
    """Read a passive method. The column comes back with its unobserved categories too."""
    if isinstance(column, LevelColumn):
        column = read_levels(column.label, column.series, declared=True)
    # The rule gets the column's type alone, since it is sent to workers.
    empty = dataclasses.replace(column, series=column.series.iloc[:0].copy(), values=np.empty(0))
    return read_rule(given, data, labels, f"The method of column {column.label!r}", empty), column


def call_on_rows(
    function: Callable[..., Any], index: pd.Index, table: Mapping[Hashable, Any]
) -> Any:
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


@dataclass(frozen=True, eq=False)
class Lineage:
    """The `ancestors` that determine each passive or gated column, which comes after them."""

    ancestors: dict[int, set[int]] = dataclasses.field(default_factory=dict)

    def closure(self, positions: Iterable[int]) -> set[int]:
        """`positions`, and all that determine them."""
        direct = set(positions)
        return direct.union(*(self.ancestors.get(position, ()) for position in direct))

    def followers(self, position: int) -> list[int]:
        """All that `position` helps to determine."""
        return [one for one, ancestors in self.ancestors.items() if position in ancestors]


def trace_lineage(sources: Mapping[int, Iterable[int]], labels: Labels) -> Lineage:
    """Follow each column's direct `sources` back, and refuse a circle."""
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = [labels.names[position] for position in error.args[1][:-1]]
        raise FcsValueError(
            f"Column {names[0]!r} is defined by itself. For a skip pattern use only_if."
            if len(names) == 1
            else f"Columns {listed(names)} are defined by each other. Impute one of them."
        ) from None
    lineage = Lineage()
    for position in order:
        if position in sources:
            lineage.ancestors[position] = lineage.closure(sources[position])
    return lineage


def _pair(given: Any, argument: str, column: Column, form: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise FcsTypeError(f"{argument} for column {column.label!r} must be a pair {form}.")
    return given[0], given[1]


def read_gate(
    given: Any, column: Column, data: pd.DataFrame, labels: Labels
) -> tuple[Gate, Column]:
    """Read an entry of `only_if`. The column comes back able to hold the value given."""
    condition, value = _pair(given, "only_if", column, "(condition, value elsewhere)")
    rule = read_rule(condition, data, labels, f"only_if for column {column.label!r}")
    if not pd.api.types.is_scalar(value) or pd.isna(value):
        raise FcsValueError(
            f"only_if for column {column.label!r} needs one value for the skipped rows, such as 0 "
            "or a level 'not applicable', because the column predicts others there."
        )
    if isinstance(column, LevelColumn) and not len(column.encode_known([value])):
        column = _with_level(column, value)
    return Gate(rule, float(column.conform(column.encode([value]), exactly=True)[0])), column


def _with_level(column: LevelColumn, value: Any) -> LevelColumn:
    dtype = column.series.dtype
    if isinstance(dtype, pd.CategoricalDtype) and value not in dtype.categories:
        raise FcsValueError(
            f"Column {column.label!r} has no category {value!r}; add it with cat.add_categories."
        )
    levels = concatenated([column.levels, pd.array([value], dtype=dtype)])
    return dataclasses.replace(column, levels=levels)


def read_limits(given: Any, column: Column, columns: list[Column], labels: Labels) -> Limits:
    """Read an entry of `bounds`."""
    if column.kind != "numeric":
        raise FcsTypeError(f"bounds need a numeric column, but {column.label!r} is categorical.")
    limits: list[float | int] = []
    pair = _pair(given, "bounds", column, "(lower, upper)")
    for limit, unlimited in zip(pair, (-math.inf, math.inf), strict=True):
        if limit is None or (isinstance(limit, Real) and limit == unlimited):
            limits.append(unlimited)
        elif isinstance(limit, str | tuple):
            limits.append(labels.position(limit, f"bounds for column {column.label!r}"))
            _check_comparable(column, columns[int(limits[-1])])
        else:
            limits.append(float(column.encode([limit])[0]))
    lower, upper = limits
    are_crossed = isinstance(lower, float) and isinstance(upper, float) and lower > upper
    if math.isnan(lower) or math.isnan(upper) or are_crossed:
        raise FcsValueError(f"bounds for column {column.label!r} leave no value: {given}.")
    return lower, upper


def _check_comparable(column: Column, limit: Column) -> None:
    clocks = getattr(column, "clock", None), getattr(limit, "clock", None)
    if limit.label == column.label or limit.kind != "numeric" or str(clocks[0]) != str(clocks[1]):
        raise FcsTypeError(
            f"Column {limit.label!r} cannot bound {column.label!r}; a limit must be another "
            "column of the same sort of numbers or times."
        )


def read_post(given: Any, column: Column) -> Post | None:
    """Read an entry of `post`: a function of the values, and of their rows if it takes two."""
    if given is None or (isinstance(given, str) and not given):
        return None
    if not callable(given):
        raise FcsTypeError(
            f"post for column {column.label!r} must be a function such as fcs.squeeze(1, 25) or "
            "lambda values, rows: values.where(rows.age > 8, 1); R code is not run."
        )
    if _needs_two(given):
        return lambda values, rows: given(values, rows())
    return lambda values, rows: given(values)


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # A compiled function, such as np.abs, has no signature.
        pass
    return False


@dataclass(frozen=True)
class Squeeze:
    """What `squeeze` returns."""

    lower: Any
    upper: Any

    def __post_init__(self) -> None:
        lower, upper = self.lower, self.upper
        if np.ndim(lower) or np.ndim(upper):
            raise FcsTypeError("squeeze takes two limits: post={'x': fcs.squeeze(1, 25)}.")
        if lower is not None and upper is not None and lower > upper:
            raise FcsValueError(f"squeeze needs lower <= upper, but got {lower} and {upper}.")

    def __call__(self, values: Any) -> Any:
        return np.clip(values, self.lower, self.upper)


def squeeze(lower: Limit = None, upper: Limit = None) -> Callable[[Any], Any]:
    """Return a function for `post` that clips values to a range.

    Clipping piles values on the limits; the `bounds` argument of `mice` does not.
    """
    return Squeeze(lower, upper)


@dataclass(frozen=True, eq=False)
class Implication:
    """A missing `source` is `value` where column `answer` holds an answer.

    With `is_skipped`, it is so where `answer` holds `skipped` instead. `skipped` and `value` are
    arrays of one element.

    A column never predicts the columns of its own `only_if`. Without implications, a row with 10
    cigarettes could be imputed as a non-smoker, and a row with none as a smoker.
    """

    answer: Hashable
    skipped: Any
    is_skipped: bool
    source: Hashable
    value: Any

    def rows(self, observed: pd.DataFrame) -> np.ndarray:
        """The mask of rows whose missing `source` follows."""
        answers = observed[self.answer]
        applies = answers.notna() & (answers.isin(self.skipped) == self.is_skipped)
        return (applies & observed[self.source].isna()).to_numpy(bool)


def find_implications(gates: Mapping[int, Gate], columns: Sequence[Column]) -> list[Implication]:
    """Find the conditions on one column that only one of its values meets, or only one fails."""
    found = []
    for position, gate in gates.items():
        answer, source = columns[position], columns[gate.condition.sources[0]]
        is_simple = len(gate.condition.sources) == 1 and gate.condition.rowwise
        if not (is_simple and 0 < source.n_missing < len(source.values)):
            continue
        seen = ~source.missing
        with error_context(f"only_if for column {answer.label!r}"):
            is_open = gate.holds({source.label: source.natural(source.values[seen])})
        skipped = answer.decode(np.array([gate.otherwise]))
        looks_skipped = answer.values[seen] == gate.otherwise
        is_telling = looks_skipped.any() and is_open[looks_skipped].mean() <= _MOST_EXCEPTIONS
        for is_skipped in (True, False) if is_telling else (False,):
            if len(fitting := np.unique(source.values[seen][is_open != is_skipped])) == 1:
                value = source.natural(fitting)
                found.append(Implication(answer.label, skipped, is_skipped, source.label, value))
    # An answer outweighs the lack of another, so it is applied last.
    return sorted(found, key=lambda one: not one.is_skipped)


def with_implications(own: Sequence[Implication], post: Post | None) -> Post:
    """Return a `post` that first puts the implied values in place of the drawn ones."""

    def edit(values: pd.Series, rows: Callable[..., pd.DataFrame]) -> Any:
        observed = rows(observed=True)
        for one in own:
            values.iloc[np.flatnonzero(one.rows(observed))] = one.value[0]
        return values if post is None else post(values, rows)

    return edit
