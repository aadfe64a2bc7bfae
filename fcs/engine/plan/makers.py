"""The defaults of `mice`'s arguments, to edit and pass back."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.columns import check_frame, read_columns
from fcs.data.foreign import is_table
from fcs.data.frames import array_of, frame_of, with_plain_gaps
from fcs.engine.plan.arguments import (
    DEFAULT_METHODS,
    Blocks,
    Labels,
    PredictorCodes,
    Settings,
    all_predictors,
    formula_text,
    in_formula,
    label_index,
    read_blocks,
    requested_cells,
    resolve_blocks,
    visit_order,
)
from fcs.engine.plan.choices import Chooser
from fcs.errors import FcsValueError
from fcs.signatures import names_keywords


def _blocks(data: pd.DataFrame, blocks: Any) -> Blocks:
    return resolve_blocks(Labels(check_frame(data)), Settings(blocks=blocks))[0]


@names_keywords
def make_where(data: pd.DataFrame, keyword: Any = "missing") -> pd.DataFrame:
    """Return a mask of the cells that are "missing" or "observed", of "all" or of "none"."""
    data = check_frame(data)
    return frame_of([mask.copy() for mask in _masks(data, keyword)], data.index, data.columns)


def _masks(data: pd.DataFrame, where: Any) -> list[np.ndarray]:
    missing = [np.asarray(pd.isna(array_of(series))) for _, series in with_plain_gaps(data).items()]
    return requested_cells(data, missing, where)


def _counts(data: pd.DataFrame, where: Any, blocks: Blocks) -> dict[Hashable, int]:
    by_column = [int(np.count_nonzero(mask)) for mask in _masks(data, where)]
    return {name: sum(by_column[at] for at in members) for name, members in blocks.items()}


@names_keywords
def nimp(data: Any, where: Any = None, blocks: Any = None) -> pd.Series:
    """Count the cells to impute in each block, of a frame or of the result of `mice`."""
    if not isinstance(data, pd.DataFrame) and hasattr(data, "_record"):
        record, labels = data._record, Labels(data._record.data)
        data, where = record.data, record.settings.where
        resolved = {
            name: tuple(labels.position(member, "blocks") for member in members)
            for name, members in record.outline.blocks.items()
        }
    else:
        data = check_frame(data)
        resolved = _blocks(data, blocks)
    counts = _counts(data, where, resolved)
    return pd.Series(np.fromiter(counts.values(), np.int64), label_index(counts))


@names_keywords
def make_method(
    data: pd.DataFrame,
    where: Any = None,
    blocks: Any = None,
    default_method: Sequence[Any] = DEFAULT_METHODS,
) -> pd.Series:
    """Return each block's default method, which is empty where nothing can or need be imputed."""
    data = check_frame(data)
    columns, resolved = read_columns(data), _blocks(data, blocks)
    masks = requested_cells(data, [column.missing for column in columns], where)
    chooser = Chooser(Settings(default_method=default_method))
    widths = np.array([column.width for column in columns])
    methods = []
    for members in resolved.values():
        wanted = [columns[at] for at in members if columns[at].usable and masks[at].any()]
        n_coefficients = 1 + int(widths.sum()) - (wanted[0].width if wanted else 0)
        methods.append(chooser.default(wanted, n_coefficients)[0] if wanted else "")
    return pd.Series(methods, label_index(resolved), dtype=object)


@names_keywords
def make_predictor_matrix(data: pd.DataFrame, blocks: Any = None) -> pd.DataFrame:
    """Return a matrix, with the targets in rows, in which every column predicts every other."""
    data = check_frame(data)
    resolved = _blocks(data, blocks)
    matrix = all_predictors(resolved, data.shape[1])
    return pd.DataFrame(matrix, label_index(resolved), data.columns)


@names_keywords
def make_blocks(data: Any, partition: str = "scatter") -> dict[Hashable, list[Hashable]]:
    """Return a block for each column ("scatter"), one for all ("collect"), or none ("void").

    `data` is a frame, or a list of labels and lists of labels that are to be named.
    """
    if not (is_table(data) or (isinstance(data, np.ndarray) and data.ndim == 2)):
        groups = [one if isinstance(one, list) else [one] for one in data]
        names = label_index(dict.fromkeys(label for one in groups for label in one))
        labels = Labels(pd.DataFrame(columns=names))
        return _by_label(read_blocks(labels, groups), labels)
    data = check_frame(data)
    choices = {
        "scatter": {label: [label] for label in data.columns},
        "collect": {"collect": list(data.columns)},
        "void": {},
    }
    if partition not in choices:
        raise FcsValueError(f"partition must be 'scatter', 'collect' or 'void', not {partition!r}.")
    return choices[partition]


def _by_label(blocks: Blocks, labels: Labels) -> dict[Hashable, list[Hashable]]:
    return {name: [labels.names[at] for at in members] for name, members in blocks.items()}


@names_keywords
def make_formulas(
    data: pd.DataFrame, blocks: Any = None, predictor_matrix: Any = None
) -> dict[Hashable, str]:
    """Return each block's model as an R formula, with the predictors of `predictor_matrix`."""
    data = check_frame(data)
    resolved, labels = _blocks(data, blocks), Labels(data)
    if predictor_matrix is None:
        predictor_matrix = all_predictors(resolved, data.shape[1])
    codes = PredictorCodes(predictor_matrix, resolved, labels)
    texts = [in_formula(label) for label in labels.names]
    formulas = {}
    for name, members in resolved.items():
        if (row := codes.find(name, members[0])) is not None:
            right = [texts[at] for at in np.flatnonzero(row) if at not in members]
            formulas[name] = formula_text([labels.names[at] for at in members], right)
    return formulas


@names_keywords
def make_visit_sequence(
    data: pd.DataFrame, blocks: Any = None, order: str | None = None
) -> list[Hashable]:
    """Return the names of the blocks in their own order, or in an `order` such as "monotone"."""
    data = check_frame(data)
    resolved = _blocks(data, blocks)
    return visit_order(order, resolved, _counts(data, None, resolved), Labels(data))


@names_keywords
def make_blots(data: pd.DataFrame, blocks: Any = None) -> dict[Hashable, dict[str, Any]]:
    """Return an empty dict of options for each block."""
    return {name: {} for name in _blocks(data, blocks)}


def make_post(data: pd.DataFrame) -> dict[Hashable, Any]:
    """Return None, which is no post-processing, for each column."""
    return dict.fromkeys(check_frame(data).columns)
