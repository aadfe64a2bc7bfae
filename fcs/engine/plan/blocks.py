"""Blocks of target columns, their formulas and predictor codes, and the order of visits."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable, is_list_like

from fcs.engine.plan.labels import Labels, check_distinct, unknown_block
from fcs.engine.plan.settings import Settings
from fcs.errors import FcsTypeError, FcsValueError, suggestion
from fcs.expressions import Formula, parse_formula
from fcs.expressions.syntax import name_node

Blocks = dict[Hashable, tuple[int, ...]]
"""The positions of each block's columns, by the block's name."""

_CODES = (0, 1, 2, 3, 4, -2)
_ORDERS = ("roman", "arabic", "monotone", "revmonotone")


def _named(given: Any, argument: str) -> list[tuple[Hashable | None, Any]]:
    if isinstance(given, Mapping | pd.Series):
        return list(given.items())
    if isinstance(given, str):
        return [(None, given)]
    if not is_list_like(given):
        raise FcsTypeError(f"{argument} must be a list or a dict, not {type(given).__name__}.")
    return [(None, one) for one in given]


def _add(blocks: Blocks, name: Hashable, members: list[int], labels: Labels, stem: str) -> Hashable:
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
        _add(blocks, name, labels.positions(members, "blocks"), labels, "B")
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
            name = same[0] if same else _add(blocks, name, members, labels, "F")
        if name in formulas:
            raise FcsValueError(f"formulas has two models for {name!r}; keep one.")
        formulas[name] = formula
    if settings.blocks is None and (not formulas or settings.predictor_matrix is not None):
        covered = {position for members in blocks.values() for position in members}
        for position in range(len(labels.names)):
            if position not in covered:
                _add(blocks, None, [position], labels, "B")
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


def all_predictors(blocks: Blocks, n_columns: int) -> np.ndarray:
    """Ones, but for each lone target's own column."""
    matrix = np.ones((len(blocks), n_columns), dtype=np.int64)
    for row, members in zip(matrix, blocks.values(), strict=True):
        if len(members) == 1:
            row[members[0]] = 0
    return matrix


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


def label_index(names: Any) -> pd.Index:
    """An index in which a tuple is one label."""
    return pd.Index(list(names), tupleize_cols=False)


def visit_order(
    given: Any, blocks: Blocks, counts: Mapping[Hashable, int], labels: Labels
) -> list[Hashable]:
    """Resolve a visit sequence into block names; `counts` are each block's cells to impute."""
    if given is None:
        return list(blocks)
    if isinstance(given, str) and given in _ORDERS:
        if given.endswith("monotone"):
            order = sorted(blocks, key=counts.__getitem__)
        else:
            order = [name for name in blocks if counts[name]]
        return order[::-1] if given in ("arabic", "revmonotone") else order
    if isinstance(given, str) and given not in blocks:
        raise FcsValueError(f"visit_sequence cannot be {given!r}. {suggestion(given, _ORDERS)}")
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
