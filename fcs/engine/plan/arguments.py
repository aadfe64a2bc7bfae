"""The arguments of `mice`, and the readers that match each to the rows and columns of the data."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable, is_list_like

from fcs.data.arguments import Columns, check_choice
from fcs.data.column import Column
from fcs.errors import FcsTypeError, FcsValueError, listed, suggestion, unknown_column
from fcs.expressions import Formula, parse_formula
from fcs.expressions.syntax import name_node

DEFAULT_METHODS = ("pmm", "logreg", "polyreg", "polr")
_CODES = (0, 1, 2, 3, 4, -2)
_ORDERS = ("roman", "arabic", "monotone", "revmonotone")
_MASKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "missing": lambda missing: missing,
    "observed": np.logical_not,
    "all": np.ones_like,
    "none": np.zeros_like,
}

WhereLike: TypeAlias = str | pd.DataFrame | np.ndarray
"""A mask of the cells to impute, or "missing", "observed", "all" or "none"."""

BlocksLike: TypeAlias = Mapping[Any, Columns] | Sequence[Columns] | pd.Series
"""Groups of columns that share a method and predictors: a list, or a dict by the block's name."""

PredictorMatrix: TypeAlias = pd.DataFrame | np.ndarray
"""Predictor codes, with the targets in rows."""

Blocks = dict[Hashable, tuple[int, ...]]
"""The positions of each block's columns, by the block's name."""


@dataclass(frozen=True, eq=False)
class Settings:
    """See `fcs.mice`. `options` holds its further keywords."""

    method: Any = None
    predictor_matrix: Any = None
    ignore: Any = None
    where: Any = None
    blocks: Any = None
    visit_sequence: Any = None
    formulas: Any = None
    blots: Any = None
    post: Any = None
    default_method: Any = DEFAULT_METHODS
    only_if: Any = None
    bounds: Any = None
    by: Any = None
    weights: Any = None
    substantive: Any = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Scripts edit `meth` and `pred` between runs, which must not reach a finished one.
        for one in fields(self):
            object.__setattr__(self, one.name, _detached(getattr(self, one.name)))

    def as_keywords(self) -> dict[str, Any]:
        """The settings under the keywords of `mice`."""
        named = dict(vars(self))
        return {**named.pop("options"), **named}


def _detached(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_detached(item) for item in value]
    if isinstance(value, pd.Series | pd.DataFrame | np.ndarray):
        return value.copy()
    return copy.copy(value) if isinstance(value, set) else value


class Labels:
    """The positions of columns, by label. It is made from a frame, or from its labels."""

    def __init__(self, columns: Iterable[Hashable]) -> None:
        self.names = list(columns)
        self._positions = {label: position for position, label in enumerate(self.names)}

    def __contains__(self, label: Any) -> bool:
        return is_hashable(label) and label in self._positions

    def position(self, label: Any, argument: str) -> int:
        if label not in self:
            raise unknown_column(label, self.names, argument)
        return self._positions[label]

    def positions(self, given: Any, argument: str) -> list[int]:
        """The positions of one label, or of several."""
        several = given not in self and is_list_like(given)
        return [self.position(label, argument) for label in (given if several else [given])]

    def keyed(self, given: Any, argument: str) -> dict[int, Any]:
        """Turn a mapping by label into one by position."""
        return {self.position(key, argument): value for key, value in items(given, argument)}


def label_index(names: Any) -> pd.Index:
    """An index in which a tuple is one label."""
    return pd.Index(list(names), tupleize_cols=False)


def items(given: Any, argument: str) -> list[tuple[Hashable, Any]]:
    """The entries of a dict or a Series; none for None."""
    if given is None:
        return []
    if not isinstance(given, Mapping | pd.Series):
        raise FcsTypeError(f"{argument} must be a dict by column, not {type(given).__name__}.")
    if isinstance(given, pd.Series):
        check_distinct(given.index, argument)
    return list(given.items())


def check_distinct(index: pd.Index, argument: str) -> None:
    if index.has_duplicates:
        raise FcsValueError(f"{argument} names {listed(index[index.duplicated()])} twice.")


def unknown_block(name: Any, known: Iterable[Hashable], argument: str) -> FcsValueError:
    return FcsValueError(
        f"{argument} names {name!r}, which is not a column or block that can be imputed. "
        + suggestion(name, known)
    )


def aligned(given: Any, index: pd.Index, argument: str) -> Any:
    """Put a Series or frame in the order of the rows `index`; anything else goes by position."""
    if not isinstance(given, pd.Series | pd.DataFrame):
        given = np.asarray(given)
    if given.ndim == 0 or len(given) != len(index):
        size = len(given) if given.ndim else 1
        raise FcsValueError(f"{argument} has {size} rows, but the data has {len(index)}.")
    if isinstance(given, np.ndarray) or given.index.equals(index):
        return given
    if given.index.is_unique and index.is_unique and index.isin(given.index).all():
        return given.loc[index]
    raise FcsValueError(
        f"The index of {argument} is not that of the data. Give it the same index, or pass "
        f"{argument}.to_numpy() to match rows by position."
    )


def as_mask(given: Any, argument: str) -> np.ndarray:
    """Return booleans, or zeros and ones, as a boolean array."""
    array = np.asarray(given)
    if array.dtype != bool and (pd.isna(array).any() or not ((array == 0) | (array == 1)).all()):
        raise FcsValueError(f"{argument} must hold only True and False.")
    return array.astype(bool, copy=False)


def requested_cells(data: pd.DataFrame, missing: list[np.ndarray], where: Any) -> list[np.ndarray]:
    """Return for each column the mask of cells to impute, given the masks of `missing` ones."""
    if where is None:
        return missing
    if isinstance(where, str):
        check_choice("where", where, _MASKS)
        return [_MASKS[where](mask) for mask in missing]
    return [as_mask(mask, "where") for mask in columns_like(data, where, "where")]


def columns_like(data: pd.DataFrame, given: Any, argument: str) -> list[Any]:
    """Return the columns of a table that has the data's shape, in the data's order."""
    given = aligned(given, data.index, argument)
    if given.ndim != 2 or (isinstance(given, np.ndarray) and given.shape != data.shape):
        raise FcsValueError(f"{argument} must have the data's shape, {data.shape}.")
    if isinstance(given, np.ndarray):
        return list(given.T)
    check_distinct(given.columns, argument)
    by_position = Labels(data).keyed(dict(given.items()), argument)
    if absent := [label for at, label in enumerate(data.columns) if at not in by_position]:
        raise FcsValueError(f"{argument} lacks the columns {listed(absent)}; add them.")
    return [by_position[position] for position in range(data.shape[1])]


def ignored_rows(data: pd.DataFrame, ignore: Any) -> np.ndarray:
    if ignore is None:
        return np.zeros(len(data), dtype=bool)
    mask = as_mask(aligned(ignore, data.index, "ignore"), "ignore")
    if mask.ndim != 1:
        raise FcsValueError("ignore must have one True or False for each row.")
    return mask


def row_weights(data: pd.DataFrame, labels: Labels, weights: Any) -> np.ndarray | None:
    """Read weights from a column, by its label, or from one number a row."""
    if weights is None:
        return None
    if weights in labels or np.ndim(weights) == 0:
        weights = data.iloc[:, labels.position(weights, "weights")]
    weights = aligned(weights, data.index, "weights")
    if weights.ndim != 1:
        raise FcsValueError("weights must be a column's name, or one number for each row.")
    given = pd.to_numeric(pd.Series(weights), errors="coerce")
    numbers = given.to_numpy(dtype=float, na_value=np.nan)
    illegal = ~(np.isfinite(numbers) & (numbers >= 0))
    if illegal.any():
        row = data.index[illegal].tolist()[0]
        raise FcsValueError(f"weights must be finite and not negative, which fails in row {row!r}.")
    if not numbers.any():
        raise FcsValueError("weights are all zero.")
    return numbers


@dataclass(frozen=True, eq=False)
class Group:
    """The sorted `rows` that share their values of the `by` columns."""

    name: str
    rows: np.ndarray


def groups_of(columns: list[Column]) -> tuple[Group, ...]:
    """Split the rows by the values of `columns`, in order of first appearance."""
    if not columns:
        return ()
    codes = np.zeros(len(columns[0].values), dtype=np.int64)
    for column in columns:
        own = complete_codes(column, "by")
        codes = pd.factorize(codes * (own.max() + 1) + own)[0]
    order = np.argsort(codes, kind="stable")
    return tuple(
        Group(", ".join(f"{c.label}={c.series.iloc[rows[0]]}" for c in columns), rows)
        for rows in np.split(order, np.bincount(codes).cumsum()[:-1])
    )


def complete_codes(column: Column, purpose: str) -> np.ndarray:
    """Number the distinct values of a column that divides the rows."""
    if column.n_missing:
        raise FcsValueError(
            f"Column {column.label!r} divides the rows ({purpose}), so it must have no missing "
            f"value, but has {column.n_missing}. Fill them, or drop those rows."
        )
    return pd.factorize(column.series)[0]


def _named(given: Any, argument: str) -> list[tuple[Hashable | None, Any]]:
    if isinstance(given, Mapping | pd.Series):
        return list(given.items())
    if isinstance(given, str):
        return [(None, given)]
    if not is_list_like(given):
        raise FcsTypeError(f"{argument} must be a list or a dict, not {type(given).__name__}.")
    return [(None, one) for one in given]


def _add_block(
    blocks: Blocks, name: Hashable, members: list[int], labels: Labels, stem: str
) -> Hashable:
    """Add a block, named if need be after its one column, or else by `stem` and a number."""
    if name is None and len(members) == 1:
        name = labels.names[members[0]]
    number = 0
    while name is None or (number and (name in blocks or name in labels)):
        number += 1
        name = f"{stem}{number}"
    if name in blocks or not members:
        raise FcsValueError(f"Block {name!r} is {'given twice' if members else 'empty'}.")
    blocks[name] = tuple(dict.fromkeys(members))
    return name


def read_blocks(labels: Labels, given: Any) -> Blocks:
    blocks: Blocks = {}
    for name, members in _named(given, "blocks"):
        _add_block(blocks, name, labels.positions(members, "blocks"), labels, "B")
    return blocks


def resolve_blocks(labels: Labels, settings: Settings) -> tuple[Blocks, dict[Hashable, Formula]]:
    """Return the blocks, and the formulas of those that have one."""
    blocks = {} if settings.blocks is None else read_blocks(labels, settings.blocks)
    formulas = {}
    for name, text in [] if settings.formulas is None else _named(settings.formulas, "formulas"):
        formula = parse_formula(text, labels.names)
        members = _targets(formula, blocks.get(name) or name, labels)
        same = [known for known, held in blocks.items() if set(held) == set(members)]
        if name not in same:
            name = same[0] if same else _add_block(blocks, name, members, labels, "F")
        if name in formulas:
            raise FcsValueError(f"formulas has two models for {name!r}; keep one.")
        formulas[name] = formula
    if settings.blocks is None and (not formulas or settings.predictor_matrix is not None):
        covered = {position for members in blocks.values() for position in members}
        for position in range(len(labels.names)):
            if position not in covered:
                _add_block(blocks, None, [position], labels, "B")
        blocks = dict(sorted(blocks.items(), key=lambda block: min(block[1])))
    return blocks, formulas


def _targets(formula: Formula, block: Any, labels: Labels) -> list[int]:
    """The columns on a formula's left, or else those of the `block` that it is given for."""
    if formula.offsets:
        raise FcsValueError(f"An imputation model takes no offset; remove it from {formula.text}.")
    if formula.response is None:
        if block is None:
            raise FcsValueError(f"The formula {formula.text} needs a column on its left.")
        is_members = isinstance(block, tuple) and block not in labels
        return list(block) if is_members else [labels.position(block, "formulas")]
    left = formula.response.node
    if not all(node.kind == "name" or node.is_infix("+") for node in left.walk()):
        raise FcsValueError(
            f"The left side of {formula.text} must name columns. To impute on another scale, "
            "add the transformed column to the data and derive the original passively."
        )
    return [labels.position(label, "formulas") for label in formula.response_columns]


def in_formula(label: Hashable) -> str:
    """Write a label as a formula must, with backticks if need be."""
    return name_node(str(label)).text


def formula_text(targets: Sequence[Hashable], terms: Sequence[str]) -> str:
    return f"{' + '.join(map(in_formula, targets))} ~ {' + '.join(terms) or 1}"


class PredictorCodes:
    """A predictor matrix whose rows are found by block, or else by column.

    It may cover only some of the columns. The others predict nothing.
    """

    def __init__(self, given: Any, blocks: Blocks, labels: Labels) -> None:
        self._labels = labels
        if not isinstance(given, pd.DataFrame):
            given = self._labelled(np.asarray(given), blocks)
        check_distinct(given.index, "predictor_matrix")
        check_distinct(given.columns, "predictor_matrix")
        for name in given.index:
            if name not in blocks and name not in labels:
                raise unknown_block(name, blocks, "predictor_matrix")
        positions = [labels.position(label, "predictor_matrix") for label in given.columns]
        values = given.to_numpy()
        legal = np.isin(np.where(pd.isna(values), -1, values), _CODES)
        if not legal.all():
            row, column = np.argwhere(~legal)[0]
            raise FcsValueError(
                f"predictor_matrix holds {values[row, column]} for target {given.index[row]!r} and "
                f"predictor {given.columns[column]!r}; the codes are 0, 1, 2, 3, 4 and -2."
            )
        matrix = np.zeros((len(given), len(labels.names)), dtype=np.int64)
        matrix[:, positions] = values.astype(np.int64)
        self._predictors = set(positions)
        self._rows = dict(zip(given.index, matrix, strict=True))

    def _labelled(self, array: np.ndarray, blocks: Blocks) -> pd.DataFrame:
        shape = len(blocks), len(self._labels.names)
        if array.shape != shape:
            raise FcsValueError(
                f"predictor_matrix must be a DataFrame, or an array of shape {shape} with the "
                "targets in rows. Start from fcs.make_predictor_matrix(data)."
            )
        return pd.DataFrame(array, label_index(blocks), label_index(self._labels.names))

    def find(self, block: Hashable, position: int) -> np.ndarray | None:
        row = self._rows.get(block)
        return self._rows.get(self._labels.names[position]) if row is None else row

    def leaves_out(self, block: Hashable, position: int) -> bool:
        """Whether a column is in the matrix neither as a target nor as a predictor."""
        return position not in self._predictors and self.find(block, position) is None


def count_by_block(blocks: Blocks, by_column: Sequence[int]) -> dict[Hashable, int]:
    return {name: sum(by_column[at] for at in members) for name, members in blocks.items()}


def visit_order(
    given: Any, blocks: Blocks, n_requested: Sequence[int], labels: Labels
) -> list[Hashable]:
    """Resolve a visit sequence into block names; `n_requested` are the cells of each column."""
    if given is None:
        return list(blocks)
    if isinstance(given, str) and (given in _ORDERS or given not in blocks):
        check_choice("visit_sequence", given, _ORDERS)
        counts = count_by_block(blocks, n_requested)
        if given.endswith("monotone"):
            order = sorted(blocks, key=counts.__getitem__)
        else:
            order = [name for name in blocks if counts[name]]
        return order[::-1] if given in ("arabic", "revmonotone") else order
    several = is_list_like(given) and not (is_hashable(given) and given in blocks)
    return [_block_name(one, blocks, labels.names) for one in (given if several else [given])]


def _block_name(one: Any, blocks: Blocks, names: Sequence[Hashable]) -> Hashable:
    """A name, or where no label is a number, R's column number, which counts from 1."""
    if isinstance(one, Integral) and not any(isinstance(name, Integral) for name in names):
        if not 1 <= int(one) <= len(names):
            raise FcsValueError(
                f"visit_sequence holds {one}, but column numbers run from 1 to {len(names)}."
            )
        one = names[int(one) - 1]
    if not is_hashable(one) or one not in blocks:
        raise unknown_block(one, blocks, "visit_sequence")
    return one
