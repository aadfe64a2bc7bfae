"""Derived columns, computed in every completed table."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.frames import array_of, differs, private_copy, stacked
from fcs.engine.plan.arguments import aligned
from fcs.engine.plan.makers import make_where
from fcs.engine.plan.rules import in_row_order
from fcs.engine.record import Imputed
from fcs.errors import FcsError, error_context
from fcs.expressions import parse_expression
from fcs.expressions.expression import check_levels
from fcs.results import outlines
from fcs.results.mids import Mids, record_of


def assign(imp: Mids, columns: Mapping[Hashable, Any]) -> Mids:
    """See `Mids.assign`. A later column may use an earlier one."""
    for label, given in columns.items():
        with error_context(f"assign for column {label!r}"):
            imp = _with_column(imp, label, _in_every_table(imp.to_pandas(), given))
    return imp


def _in_every_table(imp: Mids, given: Any) -> list[pd.Series]:
    """Compute a column in the original, and then in each imputation."""
    data = record_of(imp).data
    compute: Callable[[int], Any]
    if isinstance(given, str):
        expression = parse_expression(given, data.columns)
        used = list(expression.columns) or None
        check_levels([expression], (imp.complete(k, columns=used) for k in range(imp.m + 1)))
        compute = lambda k: expression.evaluate(imp.complete(k, columns=used))  # noqa: E731
    elif callable(given):
        compute = lambda k: in_row_order(given(imp.complete(k)), data.index)  # noqa: E731
    else:
        shared = aligned(given, data.index, "it") if isinstance(given, pd.Series) else given
        return [pd.Series(shared, data.index)] * (imp.m + 1)
    completed = [pd.Series(compute(number)) for number in range(1, imp.m + 1)]
    try:
        original = pd.Series(compute(0))
    except (FcsError, TypeError, ValueError):
        # The function cannot take gaps, so the original holds what no imputation changes.
        first, *others = (array_of(series) for series in completed)
        varies = np.any([differs(first, other) for other in (first, *others)], axis=0)
        original = completed[0].mask(varies)
    if completed[0].dtype == bool != original.dtype:
        return [series.astype("boolean") for series in (original, *completed)]
    return [original, *completed]


def _with_column(imp: Mids, label: Hashable, versions: list[pd.Series]) -> Mids:
    record, n_rows = record_of(imp), len(versions[0])
    everything = array_of(stacked(versions))
    original, *completed = (
        everything[at : at + n_rows] for at in range(0, len(everything), n_rows)
    )
    varies = np.any([differs(original, values) for values in completed], axis=0)
    data, where = private_copy(record.data), make_where(record.data, record.settings.where)
    data[label] = pd.Series(original.copy(), data.index, dtype=original.dtype)
    where[label] = varies
    imputed = {key: cells for key, cells in record.imputed.items() if key != label}
    if varies.any():
        imputed[label] = Imputed(np.flatnonzero(varies), [values[varies] for values in completed])
    outline = record.outline
    if data.shape[1] > record.data.shape[1]:
        outline = outlines.side_by_side(outline, outlines.idle([label]), {})
    changed = dataclasses.replace(
        record,
        data=data,
        settings=dataclasses.replace(record.settings, where=where),
        outline=outline,
        imputed=imputed,
        closed=f"column {label!r} was assigned, and would no longer follow the imputations",
    )
    return Mids(changed)
