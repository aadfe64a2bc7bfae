"""A column's observed and imputed values as numbers on one scale, whatever its dtype."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from fcs.data.arguments import Columns
from fcs.data.column import Column, LevelColumn, TimeColumn, in_units
from fcs.data.columns import read_column
from fcs.engine.plan.arguments import Labels
from fcs.errors import FcsValueError, listed
from fcs.results.mids import Mids, record_of


@dataclass(frozen=True, eq=False)
class ColumnScale:
    """Numbers stay; dates become days since 1970, durations days, and `levels` their positions."""

    column: Column
    kind: Literal["number", "date", "duration", "category"]
    levels: pd.Index | None = None
    zero: float = 0.0
    unit: float = 1.0

    def numbers(self, values: Any) -> np.ndarray:
        """Convert an array of the column's dtype; missing values become NaN."""
        if self.levels is None:
            return self.zero + self.unit * self.column.encode(values)
        codes, distinct = pd.factorize(pd.Series(values))
        return np.append(self.levels.get_indexer(_objects(distinct)), np.nan)[codes]

    @property
    def original(self) -> np.ndarray:
        """The whole incomplete column."""
        if self.levels is None:
            return self.zero + self.unit * self.column.values
        return self.numbers(self.column.series.array)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The (cells,) `truth` in some `rows` of a column, and its (m, cells) sorted `draws`."""

    scale: ColumnScale
    rows: np.ndarray
    truth: np.ndarray
    draws: np.ndarray


def _objects(values: Any) -> pd.Index:
    return pd.Index(np.asarray(values, dtype=object), dtype=object, tupleize_cols=False)


def scale_of(imp: Mids, label: Hashable) -> ColumnScale:
    record = record_of(imp)
    arrays = record.imputed[label].values if label in record.imputed else []
    return column_scale(read_column(label, record.data[label]), arrays)


def column_scale(column: Column, arrays: Sequence[Any] = ()) -> ColumnScale:
    """The scale that holds a column, and the `arrays` of its imputations."""
    if arrays and column.n_missing == len(column.values):  # A passive column shows its type late.
        typed = read_column(column.label, pd.Series(arrays[0]))
        column = replace(typed, series=column.series, values=column.values)
    if isinstance(column, LevelColumn):
        return ColumnScale(column, "category", _levels(column, arrays))
    if not isinstance(column, TimeColumn):
        return ColumnScale(column, "number", zero=float(column.origin))
    reach = max(float(np.fmax.reduce(column.values, initial=0)), 1.0)
    times = pd.Index(column.natural(np.array([0, reach])))
    times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    is_duration = isinstance(times, pd.TimedeltaIndex)
    start = times[:1] if is_duration else times[:1].tz_localize(None)
    zero = float(in_units(pd.Series(start), "D")[0])
    unit = float(in_units(pd.Series(times[1:] - times[:1]), "D")[0]) / reach
    return ColumnScale(column, "duration" if is_duration else "date", zero=zero, unit=unit)


def _levels(column: LevelColumn, arrays: Sequence[Any]) -> pd.Index:
    """The levels that are observed or imputed, in their declared order if they have one."""
    seen = [_objects(pd.Series(values).dropna().unique()) for values in arrays]
    levels = _objects(column.levels).append(seen).astype(object).unique()
    if isinstance(column.series.dtype, pd.CategoricalDtype):
        declared = _objects(column.series.dtype.categories)
        return declared[declared.isin(levels)]
    return levels


def imputed_columns(imp: Mids, columns: Columns | None = None) -> list[Hashable]:
    """Return the labels in `columns`, which must have imputations; by default all that do."""
    record, labels = record_of(imp), Labels(record_of(imp).data)
    if columns is None:
        chosen = [label for label in labels.names if label in record.imputed]
    else:
        chosen = [labels.names[at] for at in dict.fromkeys(labels.positions(columns, "columns"))]
    if bare := [label for label in chosen if label not in record.imputed]:
        raise FcsValueError(f"Nothing was imputed in {listed(bare)}. Choose other columns.")
    if not chosen:
        why = "Nothing was imputed" if columns is None else "columns is empty"
        raise FcsValueError(f"{why}, so there is nothing to examine.")
    return chosen
