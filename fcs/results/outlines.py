"""The models of a run whose columns have been added to."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from fcs.engine.plan.arguments import Settings, label_index
from fcs.engine.plan.steps import Outline


def idle(labels: Sequence[Hashable]) -> Outline:
    """The outline of columns that are not imputed and predict nothing."""
    matrix = np.zeros((len(labels), len(labels)), dtype=np.int64)
    return Outline({label: [label] for label in labels}, dict.fromkeys(labels, ""), matrix, [])


def side_by_side(left: Outline, right: Outline, renamed: Mapping[Hashable, Hashable]) -> Outline:
    """Join two outlines whose columns do not predict each other; `right`'s may be `renamed`."""
    names: dict[Hashable, Hashable] = {}
    for name in right.blocks:
        names[name] = distinct(renamed.get(name, name), {*left.blocks, *names.values()})
    blocks = {names[n]: [renamed.get(c, c) for c in held] for n, held in right.blocks.items()}
    return Outline(
        {**left.blocks, **blocks},
        {**left.method, **{names[name]: method for name, method in right.method.items()}},
        block_diag(left.predictor_matrix, right.predictor_matrix),
        [*left.visit_sequence, *(names[name] for name in right.visit_sequence)],
        {**left.formulas, **{names[name]: text for name, text in right.formulas.items()}},
    )


def distinct(label: Hashable, taken: set[Hashable]) -> Hashable:
    """`label`, or if it is taken the first free one of label.1, label.2, ..."""
    number, free = 0, label
    while free in taken:
        number += 1
        free = f"{label}.{number}"
    return free


def settings_for(outline: Outline, columns: pd.Index, settings: Settings) -> Settings:
    """Return `settings` with the models spelt out, so that no default reaches a new column."""
    return dataclasses.replace(
        settings,
        blocks=dict(outline.blocks),
        method=dict(outline.method),
        predictor_matrix=pd.DataFrame(
            outline.predictor_matrix, label_index(outline.blocks), columns
        ),
        visit_sequence=outline.visit_sequence,
        formulas=dict(outline.formulas),
    )
