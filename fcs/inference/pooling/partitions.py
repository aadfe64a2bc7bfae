"""`lm` and `glm` on the partitions of each imputation, by their own fitting code."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from dask.sizeof import sizeof

from fcs.backends.dask import tasks
from fcs.engine.partitions.planning import refuse
from fcs.engine.partitions.survey import stacked_frames
from fcs.expressions.expression import level_codes
from fcs.inference.pooling.mira import Mira
from fcs.inference.pooling.reporting import Report
from fcs.inference.pooling.row_arrays import Blocks, RowArray
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.frame import ModelFrame
from fcs.models.analysis.regression import Regression
from fcs.results.partitioned_mids import PartitionedMids

_ARRAYS = ("x", "y", "weights", "offset")
_ELSEWHERE = "Use fcs.lm or fcs.glm, or work on the Dask frames of complete('all')."


@sizeof.register(ModelFrame)
def _frame_size(frame: ModelFrame) -> int:
    return sum(sizeof(getattr(frame, name)) for name in (*_ARRAYS, "rows"))


def with_partitions(imp: PartitionedMids, model: Any) -> Mira:
    """Fit `model` to one imputation after another."""
    columns, client = _columns(model, list(imp.nmis.index)), imp._cluster.client
    numbers, witnesses = range(1, imp.m + 1), functools.partial(_witnesses, model)

    def merge(tables: list[pd.DataFrame]) -> pd.DataFrame:
        return witnesses(stacked_frames(tables))

    tables = [
        tasks.merged(client, imp._each("levels", witnesses, k, columns), merge) for k in numbers
    ]
    prepared, report, fits = model.prepare(tables), Report(imp.m), []
    for k, table in zip(numbers, tables, strict=True):
        with report.imputation(k):
            like = prepared.frame(table)
            frames = imp._each("design", functools.partial(_frame, prepared), k, columns)
            fits.append(_fit(prepared, like, Blocks(client, frames)))
        report.note(k, fits[-1].notes)
        del frames
    report.warn()
    return Mira(fits, repr(model))


def _columns(model: Any, labels: list[Hashable]) -> tuple[Hashable, ...]:
    """Return the columns that `model` reads, if partitions can fit it."""
    if not isinstance(model, Regression):
        what = f"The model {model.name}" if isinstance(model, Analysis) else "with_ on a function"
        raise refuse(what, _ELSEWHERE)
    formula, parsed = model.parse(labels), model.arguments.expressions(labels)
    if formula.clusters or model.arguments.cluster is not None:
        raise refuse("cluster", "Use robust=True if the rows are independent.")
    for name, given in vars(model.arguments).items():
        if given is not None and name not in parsed:
            raise refuse(f"{name} as one value a row", "Make it a column.")
    variables = [one for term in formula.terms for one in term.variables]
    for one in (*filter(None, [formula.response]), *variables, *formula.offsets, *parsed.values()):
        if not one.rowwise:
            raise refuse(
                f"{one.text} learns from all rows, which",
                "Write its figures out, as in I((x - 50) / 10), poly(x, 2, raw = TRUE) or "
                "cut(x, c(0, 18, 65, 120)).",
            )
    return model.columns(labels)


def _witnesses(model: Analysis, table: pd.DataFrame) -> pd.DataFrame:
    """A few rows from which `model` takes the same levels as from all of `table`."""
    labels = list(table.columns)
    used, values, _ = model.builder_over(labels, [table]).usable(table)
    kinds = [used, *(2 * one.data.astype(np.intp) + used for one in values.values() if one.coded)]
    kinds += level_codes(model.expressions(labels), table)
    return table[~np.all([pd.Series(kind).duplicated() for kind in kinds], axis=0)]


def _frame(prepared: Analysis, table: pd.DataFrame) -> ModelFrame | None:
    return prepared.frame(table) if prepared.builder.usable(table)[0].any() else None


def _count(frame: ModelFrame | None) -> int:
    return 0 if frame is None else len(frame.y)


def _fit(prepared: Analysis, like: ModelFrame, blocks: Blocks) -> Fit:
    client = blocks.client
    n_rows = tasks.merged(client, tasks.each(client, "count", _count, blocks.futures), sum)
    arrays: dict[str, Any] = {
        name: RowArray.named(blocks, name, array, n_rows)
        for name in _ARRAYS
        if (array := getattr(like, name)) is not None
    }
    return prepared.fit_frame(dataclasses.replace(like, **arrays))
