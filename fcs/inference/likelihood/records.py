"""Between the user's table and a sampler: the frame going in, and the `Record` coming out."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.data.columns import check_frame
from fcs.data.foreign import Flavour, to_pandas
from fcs.data.frames import private_copy, unwrapped, with_plain_gaps
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.steps import Event, Outline
from fcs.engine.record import Imputed, Record


class Filled(NamedTuple):
    """A column's (m, gaps) `numbers`, and its (2, iterations, m) chain means and variances."""

    column: Column
    numbers: np.ndarray
    moments: np.ndarray | None
    predictors: Iterable[Hashable]


def own_frame(data: Any) -> tuple[pd.DataFrame, Flavour]:
    """Return a checked pandas frame that the caller's edits cannot reach, and the table's kind."""
    frame, flavour = to_pandas(data)
    return private_copy(with_plain_gaps(check_frame(frame))), flavour


def chain_moments(cells: np.ndarray) -> np.ndarray:
    """Return the mean and the sample variance over the last axis, stacked."""
    count = cells.shape[-1]
    mean = cells.sum(axis=-1) / count
    return np.array([mean, np.square(cells - mean[..., None]).sum(axis=-1) / (count - 1 or np.nan)])


def sampler_record(
    source: tuple[pd.DataFrame, Flavour],
    method: str,
    filled: Sequence[Filled],
    *,
    m: int,
    seed: int,
    iteration: int,
    events: Sequence[Event],
) -> Record:
    data, flavour = source
    labels = list(data.columns)
    methods: dict[Hashable, str] = dict.fromkeys(labels, "")
    predictors = np.zeros((len(labels), len(labels)), int)
    imputed, moments = {}, {}
    for column, numbers, trace, used in filled:
        arrays = [unwrapped(column.decode(column.conform(own))) for own in numbers]
        imputed[column.label] = Imputed(np.flatnonzero(column.missing), arrays)
        methods[column.label], others = method, set(used) - {column.label}
        predictors[labels.index(column.label)] = [label in others for label in labels]
        if trace is not None:
            shift = 1 if column.n_levels else float(column.origin)
            moments[column.label] = np.array([trace[0] + shift, trace[1]])
    return Record(
        data,
        Settings(),
        Outline({label: [label] for label in labels}, methods, predictors, labels),
        seed,
        [{} for _ in range(m)],
        imputed,
        iteration=iteration,
        is_started=True,
        moments=moments,
        events=tuple(events),
        closed=f"it was drawn by {method}, not by chained equations",
        flavour=flavour,
    )
