"""From a table to the arrays of a model: formula, weights, offset, subset and incomplete rows.

It also says how to read them: whether weights count rows, and which of two labels is the event.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fcs.data.arguments import RowValues
from fcs.errors import FcsTypeError, FcsValueError, listed, unknown_column
from fcs.expressions import DesignSpec, Expression, Formula, parse_expression
from fcs.expressions.design import Variable
from fcs.expressions.expression import column_expression
from fcs.expressions.values import Value, collation, from_column

_LARGEST = 1e100  # Sums of squares must not overflow.
# A table of counts seldom has this many rows with such large counts.
_MANY_ROWS, _LARGE_COUNT = 200, 20
_NO_EVENT = {
    *("0", "no", "n", "false", "none", "absent", "negative", "control", "healthy"),
    *("alive", "living", "survived", "censor", "censored", "censoring", "no event"),
}

RowArgument: TypeAlias = Hashable | RowValues
"""None, a column label, an R expression, or one value a row."""


@dataclass(frozen=True)
class RandomEffects:
    """One ``(terms | group)`` of a formula, on the n rows used.

    ``(1 | a/b)`` gives two, for ``b:a`` and ``a``. ``(x || g)`` gives one for each term, the
    intercept first, as lme4 does; so the columns within one are always correlated.

    Attributes
    ----------
    z, names
        The (n, r) design of the random effects, and its columns' names.
    group
        The grouping's label, such as ``"school"`` or ``"b:a"``.
    codes
        (n,) group of each row, 0 to G − 1 with none unused.
    """

    z: np.ndarray
    names: tuple[str, ...]
    group: str
    codes: np.ndarray


@dataclass(frozen=True)
class ModelFrame:
    """The n rows that a model uses: in the subset, complete, finite and of positive weight.

    Attributes
    ----------
    x, names
        The (n, p) float64 design in column order, which a fit may overwrite, and R's names for
        its columns. Columns may be aliased, or all zero if this table lacks a level.
    y
        (n,) floats: the outcome, or codes 0 to K − 1 if `levels` is set. For ``cbind(a, b)``,
        ``Surv(time, status)`` and ``Surv(start, stop, status)``, one column an argument; a
        logical or categorical status is coded from 0, and a numeric one is left as it is.
    outcome
        The text of the formula's left side, for messages.
    response_kind
        "numeric", "logical", "factor", "ordered", "cbind" or "Surv".
    levels
        The K labels of a logical, categorical or text outcome, as R prints them, those that no
        imputation uses dropped; else None.
    weights, offset
        (n,) floats, or None. `offset` sums the argument and the ``offset()`` terms.
    strata, cluster
        (n,) codes 0 to G − 1 with none unused, or None. Several ``strata()`` are crossed.
    random
        The random effects, in the formula's order.
    rows
        Boolean mask of the table's rows that are used.
    """

    x: np.ndarray
    names: tuple[str, ...]
    y: np.ndarray
    outcome: str
    response_kind: str
    levels: tuple[str, ...] | None
    weights: np.ndarray | None
    offset: np.ndarray | None
    strata: np.ndarray | None
    cluster: np.ndarray | None
    random: tuple[RandomEffects, ...]
    rows: np.ndarray


def _is_per_row(argument: RowArgument) -> bool:
    return isinstance(argument, list | np.ndarray | pd.Series | pd.api.extensions.ExtensionArray)


@dataclass(frozen=True, eq=False)
class RowArguments:
    """A model's arguments that give one value a row, as the user gave them."""

    weights: RowArgument
    offset: RowArgument
    subset: RowArgument
    cluster: RowArgument

    def expressions(self, labels: Sequence[Hashable]) -> dict[str, Expression]:
        """Parse, by the argument's name, those that are labels or expressions."""
        parsed = {}
        for name, given in vars(self).items():
            if given is None or _is_per_row(given):
                continue
            if callable(given) or not isinstance(given, Hashable):
                raise FcsTypeError(
                    f"{name} must be a column label, an R expression as text, or one value a "
                    f"row, not {type(given).__name__}."
                )
            if given in labels:
                parsed[name] = column_expression(labels[labels.index(given)])
            elif isinstance(given, str):
                parsed[name] = parse_expression(given, labels)
            else:
                raise unknown_column(given, labels, name)
        return parsed

    def columns(self, labels: Sequence[Hashable]) -> list[Hashable]:
        """Return the labels that the arguments read."""
        return [label for one in self.expressions(labels).values() for label in one.columns]


def _per_row(name: str, given: Any, table: pd.DataFrame) -> Any:
    """Line up values with the table: a Series by its index, anything else by position."""
    if isinstance(given, pd.Series) and not given.index.equals(table.index):
        if not (given.index.is_unique and table.index.isin(given.index).all()):
            raise FcsValueError(f"The index of {name} is not the table's. Make {name} a column.")
        return given.reindex(table.index)
    if np.shape(given) != (len(table),):
        raise FcsValueError(
            f"{name} has shape {np.shape(given)} for {len(table)} rows. Make it a column."
        )
    return given


def _group_codes(column: Any) -> np.ndarray:
    """Number the groups, −1 for NA. Identifiers are not made floats, which could merge them."""
    return pd.factorize(pd.Series(column, copy=False))[0]


def _crossed(groupings: Sequence[np.ndarray], rows: Any) -> np.ndarray | None:
    codes = None
    for grouping in groupings:
        own = grouping[rows]
        codes = pd.factorize(own if codes is None else codes * (own.max() + 1) + own)[0]
    return codes


class FrameBuilder:
    """A formula and its arguments, fixed over all imputations, which makes each one's frame.

    Attributes
    ----------
    formula, design
        The parsed formula, and the fixed design of its ordinary terms.
    names
        The names of the frame's columns.
    """

    def __init__(
        self,
        formula: Formula,
        arguments: RowArguments,
        labels: Sequence[Hashable],
        tables: Iterable[pd.DataFrame],
        implicit_intercept: bool,
    ) -> None:
        self.formula, self._arguments = formula, arguments
        self._expressions = arguments.expressions(labels)
        if len(formula.clusters) + (arguments.cluster is not None) > 1:
            raise FcsValueError("Errors can be clustered by one variable only.")
        self.design = formula.fix_for_fitting(
            tables, lambda table: self._select(table)[0], formula.intercept or implicit_intercept
        )
        self._random = [
            DesignSpec(one.terms, one.intercept, self.design.variables) for one in formula.random
        ]
        self._skipped = int(implicit_intercept)
        self.names = self.design.names[self._skipped :]
        if len(set(self.names)) < len(self.names):
            twice = {name for name in self.names if self.names.count(name) > 1}
            raise FcsValueError(
                f"Two coefficients would be named {listed(sorted(twice))}. Rename a column."
            )

    def _argument(self, name: str, table: pd.DataFrame) -> Value | None:
        given = getattr(self._arguments, name)
        if name in self._expressions:
            return self._expressions[name].value(table)
        return None if given is None else from_column(_per_row(name, given, table))

    def _numbers(self, name: str, table: pd.DataFrame) -> np.ndarray | None:
        value = self._argument(name, table)
        if value is not None and (value.coded or value.data.ndim > 1):
            raise FcsTypeError(f"{name} must be one column of numbers.")
        return None if value is None else value.data

    def _groupings(self, table: pd.DataFrame) -> dict[str, list[np.ndarray]]:
        def codes(one: Expression) -> np.ndarray:
            bare = one.column is not None and one.column in table
            return _group_codes(table[one.column] if bare else one.evaluate(table))

        formula, cluster = self.formula, self._arguments.cluster
        groupings = {
            f"|{r.group.label}": list(map(codes, r.group.variables)) for r in formula.random
        }
        groupings["strata"] = list(map(codes, formula.strata))
        groupings["cluster"] = list(map(codes, formula.clusters))
        if "cluster" in self._expressions:
            groupings["cluster"] = [codes(self._expressions["cluster"])]
        elif cluster is not None:
            groupings["cluster"] = [_group_codes(_per_row("cluster", cluster, table))]
        return groupings

    def _select(self, table: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the mask of rows that the arguments and groupings allow, and what they hold."""
        mask = np.ones(len(table), bool)
        if (subset := self._argument("subset", table)) is not None:
            if subset.kind != "logical" or subset.data.ndim > 1:
                raise FcsTypeError("subset must be true or false in each row, as 'age > 40' is.")
            mask &= subset.data == 1
        weights, offset = self._numbers("weights", table), self._numbers("offset", table)
        if weights is not None:
            if (wrong := mask & ((weights < 0) | np.isinf(weights))).any():
                raise FcsValueError(
                    f"weights must be finite and not negative, but row "
                    f"{listed(table.index[wrong], 1)} has {weights[wrong][0]:g}."
                )
            mask &= weights > 0
        if offset is not None:
            mask &= ~np.isnan(offset)
        groupings = self._groupings(table)
        for codes in itertools.chain.from_iterable(groupings.values()):
            mask &= codes >= 0
        return mask, {"weights": weights, "offset": offset, **groupings}

    def _offset(self, given: np.ndarray | None, table: pd.DataFrame) -> np.ndarray | None:
        parts = [] if given is None else [given]
        for one in self.formula.offsets:
            value = self.design.variables[one.text].expression.value(table)
            if value.coded or value.data.ndim > 1:
                raise FcsTypeError(f"offset({one.text}) must be one column of numbers.")
            parts.append(value.data)
        return np.sum(parts, axis=0) if parts else None

    def new_rows(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the design and the offset of every row of `table`, which needs no outcome."""
        if _is_per_row(self._arguments.offset):
            raise FcsValueError("To predict, the offset must be a column or an expression.")
        offset = self._offset(self._numbers("offset", table), table)
        return self.design.matrix(table)[:, self._skipped :], offset

    def usable(self, table: pd.DataFrame) -> tuple[np.ndarray, dict[str, Value], dict[str, Any]]:
        """Return the mask of rows to use, the variables' values, and the arguments' values."""
        mask, given = self._select(table)
        values = {text: one.expression.value(table) for text, one in self.design.variables.items()}
        for value in values.values():
            mask &= ~value.incomplete()
        return mask, values, given

    def build(self, table: pd.DataFrame) -> ModelFrame:
        """Return the frame of one table. Incomplete rows are left out, as R's ``na.omit`` does."""
        (mask, values, given), variables = self.usable(table), self.design.variables
        count = int(np.count_nonzero(mask))
        self._check_rows(count, values)
        rows = slice(None) if count == len(mask) else mask
        encoded = {
            text: variables[text].encode(value.with_data(value.data[rows]))
            for text, value in values.items()
        }
        offset = self._offset(given["offset"], table)
        offset = None if offset is None else offset[rows]
        for text, data in {**encoded, "offset": offset}.items():
            if data is not None:
                _check_finite(text, data, table.index, mask)
        random = [
            RandomEffects(
                design.assemble(encoded, count),
                design.names,
                one.group.label,
                np.asarray(_crossed(given[f"|{one.group.label}"], rows)),
            )
            for one, design in zip(self.formula.random, self._random, strict=True)
        ]
        response = self.formula.response
        assert response is not None
        outcome = variables[response.text]
        return ModelFrame(
            x=self.design.assemble(encoded, count)[:, self._skipped :],
            names=self.names,
            y=np.asarray(encoded[response.text], float),
            outcome=response.text,
            response_kind=_response_kind(outcome),
            levels=None if outcome.kind == "numeric" else outcome.labels,
            weights=None if given["weights"] is None else given["weights"][rows],
            offset=offset,
            strata=_crossed(given["strata"], rows),
            cluster=_crossed(given["cluster"], rows),
            random=tuple(random),
            rows=mask,
        )

    def _check_rows(self, count: int, values: dict[str, Value]) -> None:
        if not count:
            empty = [text for text, value in values.items() if value.incomplete().all()]
            cause = f"{listed(empty)} is always missing" if empty else "check subset and weights"
            raise FcsValueError(f"No complete row is left for {self.formula.text!r}: {cause}.")
        for design in (self.design, *self._random):
            for one in (one for term in design.terms for one in term.variables):
                variable = design.variables[one.text]
                if variable.kind != "numeric" and len(variable.labels) < 2:
                    raise FcsValueError(
                        f"{one.text!r} has only the level {listed(variable.labels)} in the rows "
                        "used. Take it out of the formula."
                    )


def _check_finite(text: str, data: np.ndarray, index: pd.Index, mask: np.ndarray) -> None:
    if max(-data.min(), data.max()) > _LARGEST:
        where = np.nonzero(np.abs(data) > _LARGEST)[0][:1]
        size = "infinite" if np.isinf(data[where]).any() else f"beyond {_LARGEST:g}"
        raise FcsValueError(
            f"{text!r} is {size} in row {listed(index[mask][where])}. Mend it, or leave such "
            "rows out with subset=."
        )


def _response_kind(outcome: Variable) -> str:
    node = outcome.expression.node
    if outcome.kind != "numeric" or len(outcome.labels) == 1:
        return outcome.kind
    if not node.is_call("Surv", "cbind"):
        raise FcsValueError(f"The outcome {node.text!r} has several columns. Fit one at a time.")
    return str(node.value)


def are_whole(weights: np.ndarray | None) -> bool:
    """Tell whether `weights` can be counts."""
    return weights is None or bool((np.abs(weights - np.rint(weights)) <= 1e-12 * weights).all())


def count_notes(weights: np.ndarray | None) -> list[str]:
    """Return a sentence if weights that are about to be read as counts look like a survey's."""
    if weights is None or len(weights) < _MANY_ROWS or weights.mean() < _LARGE_COUNT:
        return []
    return [
        f"The weights are whole numbers, so {len(weights):,} rows count as {weights.sum():,.0f} "
        "cases. If they are sampling weights the standard errors are far too small: pass "
        "robust=True. If they are counts, pass robust=False."
    ]


def means_no_event(label: str) -> bool:
    """Tell whether `label` is a usual word for the lack of an event."""
    return label.strip().casefold() in _NO_EVENT


def check_status(status: Value, text: str) -> None:
    """Refuse two labels unless the second is the event, by their meaning or a declared order.

    The alphabet is no guide: 'deceased' sorts before 'living'.
    """
    if not status.coded or status.labels == ("1", "2"):
        return
    first, second = status.labels
    declared = status.kind == "ordered" or collation(first) > collation(second)
    if means_no_event(second) or not (declared or means_no_event(first)):
        # Users copy the example, so it names one label only where that is clearly the event.
        events = [first] if means_no_event(second) else [first, second]
        raise FcsValueError(
            f"Which of {first!r} and {second!r} is the event? Write the status as a condition, "
            f"as in {' or '.join(f'{text} == {event!r}' for event in events)}."
        )
