"""`Mids.impute`: other rows, imputed from a run's models alone."""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from fcs.data.arguments import Seed, TableLike, check_choice, check_count, check_flag
from fcs.data.column import Column, LevelColumn, TimeColumn
from fcs.data.columns import check_frame
from fcs.data.frames import array_of, frame_of, private_copy, to_pandas, unwrapped, with_plain_gaps
from fcs.engine.new_rows import NewRows, unseen_rows
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.steps import Event, Outline
from fcs.engine.record import Imputed, Record
from fcs.engine.trained import TrainedModels
from fcs.errors import FcsValueError, listed
from fcs.io.placeholders import check_present
from fcs.results.imputing import resolve_seed
from fcs.results.mids import Mids, record_of
from fcs.results.running import announce

_UNSEEN = ("keep", "error", "missing")
_kept: WeakKeyDictionary[Mids, dict[bool, TrainedModels]] = WeakKeyDictionary()


def impute(
    imp: Mids, new_rows: TableLike, seed: Seed, maxit: int | None, unseen: str, point: bool
) -> Mids:
    """See `Mids.impute`."""
    check_options(unseen, point)
    models = models_of(imp, bool(point))
    maxit, seed = models.maxit if maxit is None else maxit, resolve_seed(seed)
    check_count("maxit", maxit)
    given, flavour = to_pandas(new_rows)
    labels = models.plan.data.columns
    if flavour.kind == "numpy" and given.shape[1] == len(labels):
        given.columns = labels
    data, read, events = _read(models, with_plain_gaps(check_frame(given)), unseen)
    frame = data if data.columns.equals(labels) else data.reindex(columns=labels)
    imputing = NewRows(models, frame, read, seed, data.index if flavour.kind == "pandas" else None)
    events += imputing.impute(maxit)
    m, imputed = 1 if point else imp.m, {}
    for slot in models.plan.requested:
        rows, cells = imputing.cells(slot)
        if len(rows):
            first, dtype = models.plan.columns[slot], read[slot].series.dtype
            values = [_decoded(first, numbers, dtype) for numbers in cells[:m]]
            imputed[first.label] = Imputed(rows, values)
    announce(events)
    record = Record(
        data,
        Settings(),
        _outline(models.plan.outline, labels, data.columns),
        seed,
        [{} for _ in range(m)],
        imputed,
        iteration=maxit,
        is_started=True,
        events=tuple(events),
        closed="it holds new rows, imputed from the models of another run",
        flavour=flavour,
    )
    return Mids(record)


def models_of(imp: Mids, point: bool) -> TrainedModels:
    """The models of a run, which are kept for as long as the run is."""
    own = _kept.setdefault(imp, {})
    if point not in own:
        _check_reusable(record_of(imp))
        own[point] = TrainedModels(record_of(imp), point)
    return own[point]


def _check_reusable(record: Record) -> None:
    if record.closed:
        raise FcsValueError(
            f"This run has no models for new rows, because {record.closed}. Call impute on the "
            "run as fcs.mice returned it."
        )
    if record.settings.substantive is not None:
        raise FcsValueError(
            "A run with substantive= cannot impute new rows. Run mice without it for that."
        )
    check_present(record.settings)
    if record.imputed and not record.is_started:
        raise FcsValueError("This run holds only starting values (maxit=0). Iterate it first.")


def check_options(unseen: Any, point: Any) -> None:
    check_choice("unseen", unseen, _UNSEEN)
    check_flag("point", point)


def _read(
    models: TrainedModels, given: pd.DataFrame, unseen: str
) -> tuple[pd.DataFrame, dict[int, Column], list[Event]]:
    """Return a copy that can hold the imputations, its columns by slot, and what to log."""
    data, firsts = private_copy(given), models.plan.columns
    by_label, needed = dict(data.items()), models.rebaser.needed
    if absent := [firsts[slot].label for slot in needed if firsts[slot].label not in by_label]:
        raise FcsValueError(
            f"The new rows lack the columns {listed(absent)}. Add them, as missing values if "
            "they should be imputed."
        )
    read, events, retyped = {}, [], {}
    for slot in needed:
        first = firsts[slot]
        series = by_label[first.label]
        column = models.rebaser.read(slot, series, unseen_as_missing=unseen != "error")
        count = len(unseen_rows(column))
        if count and unseen == "missing":
            why = f"has a level that training never saw in {count} rows, taken as missing"
            events.append(Event(0, 0, first.label, "unseen", why))
            series = series.mask(column.missing)
        if count and unseen == "keep":
            series = _with_unseen_levels(first, series)
        elif slot in models.plan.fields:
            series = _retyped(first, series, column.n_missing > 0)
        if series is not column.series:
            retyped[first.label], column = series, dataclasses.replace(column, series=series)
        read[slot] = column
    for first in firsts:
        if first.unusable and first.label in by_label and by_label[first.label].hasnans:
            why = f"keeps its missing values, because in training it {first.unusable}"
            events.append(Event(0, 0, first.label, "", why, warn=True))
    if retyped:
        arrays = [array_of(retyped.get(label, series)) for label, series in by_label.items()]
        data = frame_of(arrays, data.index, data.columns)
        data.attrs = given.attrs
    return data, read, events


def _retyped(first: Column, series: pd.Series, has_gaps: bool) -> pd.Series:
    """Give a column a type that holds all that training may put in its gaps.

    A few rows often have another type than the training data: fewer categories, floats for
    integers, or none at all where every value is missing.
    """
    dtype = first.series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        # To pandas, categories in another order are the same type.
        if series.dtype == dtype and series.dtype.categories.equals(dtype.categories):
            return series
        return series.astype(object).astype(dtype)
    if series.dtype == dtype or not has_gaps:
        return series
    is_number = not isinstance(first, LevelColumn | TimeColumn) and dtype.kind != "O"
    if (is_number and first.origin) or (dtype.kind == "b" and isinstance(dtype, np.dtype)):
        dtype = object
    elif is_number or (dtype.kind in "iu" and isinstance(dtype, np.dtype)):
        if series.dtype.kind == "f" and series.notna().any():
            return series
        return pd.Series(series.to_numpy(float, na_value=np.nan), series.index, name=series.name)
    return series.astype(dtype)


def _with_unseen_levels(first: Column, series: pd.Series) -> pd.Series:
    """Give a column a type that holds its own values and the training levels."""
    dtype = first.series.dtype
    if not isinstance(dtype, pd.CategoricalDtype):
        return series if series.dtype == dtype or not series.hasnans else series.astype(object)
    values = series.astype(object)
    further = pd.Index(values[values.notna() & ~values.isin(dtype.categories)].unique().tolist())
    if further.empty:
        return _retyped(first, series, True)
    own = series.dtype
    if isinstance(own, pd.CategoricalDtype) and dtype.categories.isin(own.categories).all():
        return series
    # Nothing says where a further level lies in an order, so the result has none.
    return values.astype(pd.CategoricalDtype(dtype.categories.append(further)))


def _decoded(first: Column, numbers: np.ndarray, dtype: Any) -> Any:
    values = unwrapped(first.decode(numbers))
    return values if values.dtype == dtype else array_of(pd.Series(values).astype(dtype))


def _outline(outline: Outline, labels: pd.Index, given: pd.Index) -> Outline:
    """The training models, against the columns `given`."""
    if given.equals(labels):
        return outline
    kept = [all(label in given for label in members) for members in outline.blocks.values()]
    names = [name for name, is_kept in zip(outline.blocks, kept, strict=True) if is_kept]
    matrix = np.pad(outline.predictor_matrix, ((0, 0), (0, 1)))
    return Outline(
        {name: outline.blocks[name] for name in names},
        {name: outline.method[name] for name in names},
        matrix[kept][:, labels.get_indexer(given)],
        [name for name in outline.visit_sequence if name in names],
        {name: text for name, text in outline.formulas.items() if name in names},
    )
