"""The defaults of `mice`'s arguments, to edit and pass back."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

import fcs
from fcs.data.arguments import Columns, TableLike
from fcs.data.columns import check_frame, read_columns
from fcs.data.frames import array_of, frame_of, is_table, with_plain_gaps
from fcs.engine.plan import arguments
from fcs.engine.plan.arguments import (
    DEFAULT_METHODS,
    Blocks,
    BlocksLike,
    Labels,
    PredictorCodes,
    PredictorMatrix,
    Settings,
    WhereLike,
    label_index,
)
from fcs.engine.plan.choices import Chooser, MethodLike
from fcs.errors import FcsValueError, names_keywords


def _blocks(data: TableLike, blocks: BlocksLike | None) -> Blocks:
    return arguments.resolve_blocks(Labels(check_frame(data)), Settings(blocks=blocks))[0]


@names_keywords
def make_where(data: TableLike, keyword: WhereLike = "missing") -> pd.DataFrame:
    """Return a mask of the cells that are "missing" or "observed", of "all" or of "none"."""
    data = check_frame(data)
    return frame_of([mask.copy() for mask in _masks(data, keyword)], data.index, data.columns)


def _masks(data: pd.DataFrame, where: WhereLike | None) -> list[np.ndarray]:
    missing = [np.asarray(pd.isna(array_of(series))) for _, series in with_plain_gaps(data).items()]
    return arguments.requested_cells(data, missing, where)


def _n_requested(data: pd.DataFrame, where: WhereLike | None) -> list[int]:
    return [int(np.count_nonzero(mask)) for mask in _masks(data, where)]


@names_keywords
def nimp(
    data: "TableLike | fcs.Mids", where: WhereLike | None = None, blocks: BlocksLike | None = None
) -> pd.Series:
    """Count the cells to impute in each block, of a frame or of the result of `mice`."""
    if not is_table(data) and isinstance(data, fcs.Mids):
        where, blocks = data.where, data.blocks
        data = where  # The mask has the labels of the data, and spares a copy of it.
    frame = check_frame(data)
    counts = arguments.count_by_block(_blocks(frame, blocks), _n_requested(frame, where))
    return pd.Series(np.fromiter(counts.values(), np.int64), label_index(counts))


@names_keywords
def make_method(
    data: TableLike,
    where: WhereLike | None = None,
    blocks: BlocksLike | None = None,
    default_method: Sequence[MethodLike | None] = DEFAULT_METHODS,
) -> pd.Series:
    """Return each block's default method, which is empty where nothing can or need be imputed."""
    data = check_frame(data)
    columns, resolved = read_columns(data), _blocks(data, blocks)
    masks = arguments.requested_cells(data, [column.missing for column in columns], where)
    chooser = Chooser(Settings(default_method=default_method))
    widths = np.array([column.width for column in columns])
    methods = []
    for members in resolved.values():
        wanted = [columns[at] for at in members if columns[at].usable and masks[at].any()]
        n_coefficients = 1 + int(widths.sum()) - (wanted[0].width if wanted else 0)
        methods.append(chooser.default(wanted, n_coefficients)[0] if wanted else "")
    return pd.Series(methods, label_index(resolved), dtype=object)


@names_keywords
def make_predictor_matrix(data: TableLike, blocks: BlocksLike | None = None) -> pd.DataFrame:
    """Return a matrix, with the targets in rows, in which every column predicts every other."""
    data = check_frame(data)
    resolved = _blocks(data, blocks)
    matrix = np.ones((len(resolved), data.shape[1]), dtype=np.int64)
    for row, members in zip(matrix, resolved.values(), strict=True):
        if len(members) == 1:
            row[members[0]] = 0
    return pd.DataFrame(matrix, label_index(resolved), data.columns)


@names_keywords
def make_blocks(
    data: TableLike | Sequence[Columns], partition: str = "scatter"
) -> dict[Hashable, list[Hashable]]:
    """Return a block for each column ("scatter"), one for all ("collect"), or none ("void").

    `data` is a frame, or a list of labels and lists of labels that are to be named.
    """
    if not (is_table(data) or (isinstance(data, np.ndarray) and data.ndim == 2)):
        groups = [one if isinstance(one, list) else [one] for one in cast(Sequence[Columns], data)]
        labels = Labels(dict.fromkeys(label for one in groups for label in one))
        blocks = arguments.read_blocks(labels, groups)
        return {name: [labels.names[at] for at in members] for name, members in blocks.items()}
    data = check_frame(data)
    choices = {
        "scatter": {label: [label] for label in data.columns},
        "collect": {"collect": list(data.columns)},
        "void": {},
    }
    if partition not in choices:
        raise FcsValueError(f"partition must be 'scatter', 'collect' or 'void', not {partition!r}.")
    return choices[partition]


@names_keywords
def make_formulas(
    data: TableLike,
    blocks: BlocksLike | None = None,
    predictor_matrix: PredictorMatrix | None = None,
) -> dict[Hashable, str]:
    """Return each block's model as an R formula, with the predictors of `predictor_matrix`."""
    data = check_frame(data)
    resolved, labels = _blocks(data, blocks), Labels(data)
    if predictor_matrix is None:
        predictor_matrix = np.ones((len(resolved), data.shape[1]), dtype=np.int64)
    codes = PredictorCodes(predictor_matrix, resolved, labels)
    texts = [arguments.in_formula(label) for label in labels.names]
    formulas = {}
    for name, members in resolved.items():
        if (row := codes.find(name, members[0])) is not None:
            right = [texts[at] for at in np.flatnonzero(row) if at not in members]
            formulas[name] = arguments.formula_text([labels.names[at] for at in members], right)
    return formulas


@names_keywords
def make_visit_sequence(
    data: TableLike, blocks: BlocksLike | None = None, order: str | None = None
) -> list[Hashable]:
    """Return the names of the blocks in their own order, or in an `order` such as "monotone"."""
    data = check_frame(data)
    return arguments.visit_order(
        order, _blocks(data, blocks), _n_requested(data, None), Labels(data)
    )


@names_keywords
def make_blots(data: TableLike, blocks: BlocksLike | None = None) -> dict[Hashable, dict[str, Any]]:
    """Return an empty dict of options for each block."""
    return {name: {} for name in _blocks(data, blocks)}


def make_post(data: TableLike) -> dict[Hashable, Any]:
    """Return None, which is no post-processing, for each column."""
    return dict.fromkeys(check_frame(data).columns)
