"""A `Mids` from a saved run, or from the long form in a table or a file."""

import os
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.arguments import FilePath, Seed, TableLike
from fcs.data.columns import check_frame
from fcs.data.frames import array_of, differs, frame_of, to_pandas
from fcs.engine.plan.arguments import Labels, Settings, WhereLike
from fcs.engine.plan.makers import make_method, make_predictor_matrix, make_where
from fcs.engine.plan.steps import Outline
from fcs.engine.record import Imputed, Record
from fcs.errors import FcsValueError, names_keywords
from fcs.io import runs
from fcs.io.placeholders import fill_placeholders
from fcs.io.reading import read_long
from fcs.io.writing import CONVENTIONS
from fcs.results.imputing import labelled, resolve_seed
from fcs.results.mids import Mids

_STATA_OWN = ("_mi_m", "_mi_id")


def load(path: FilePath, **functions: object) -> Mids:
    """Read what `Mids.save` or a checkpoint wrote. No code is run, and none is imported by name.

    The result can be completed, analysed and plotted as it is. To continue it or to impute new
    rows, pass again the arguments of `mice` that held your functions or `Method` objects, whole
    or only those entries: ``fcs.load(path, method={"bmi": hot_deck})``.

    With the version of fcs that wrote the file, a run continues exactly as if it had never
    stopped. With another it continues from the same imputations, but its fits start afresh.
    """
    return Mids(fill_placeholders(runs.read(path)[0], functions))


@names_keywords
def as_mids(
    long: TableLike | FilePath,
    where: WhereLike | None = None,
    imp: Hashable = None,
    id: Hashable = None,
    seed: Seed = None,
) -> Mids:
    """Turn stacked imputations, with the original as number 0, into a `Mids` with default models.

    `long` is a table, or the name of an .rds, .dta, .sav or .parquet file. Rows may come in any
    order: they are aligned on the columns `imp` and `id`, or by their order within an imputation
    if there is no `id`. By default those are R's ``.imp`` and ``.id``, Stata's ``_mj`` and ``_mi``
    or ``_mi_m`` and ``_mi_id``, or SPSS's ``Imputation_`` and ``Id_``. Cells that are observed in
    the original must be the same in every imputation, unless `where` marks them. `seed` serves
    further iterations.
    """
    if isinstance(long, str | os.PathLike):
        long = read_long(long)
    long, flavour = to_pandas(long)
    labels = Labels(check_frame(long))
    imp, id = _keys(labels, imp, id)
    numbers = _imputation_numbers(long.iloc[:, labels.position(imp, "imp")])
    ids = long.iloc[:, labels.position(id, "id")] if id is not None else None
    places = _places(numbers, ids)
    index = pd.RangeIndex(places.shape[1]) if ids is None else _index_of(ids.iloc[places[0]])
    keys = [imp, id, *(["_mi_miss", *CONVENTIONS["stata"]] if imp == _STATA_OWN[0] else [])]
    kept = [at for at, label in enumerate(labels.names) if label not in keys]
    arrays = [array_of(long.iloc[:, at]) for at in kept]
    data = frame_of([a[places[0]] for a in arrays], index, long.columns[kept])
    mask = make_where(check_frame(data), labelled(where, data))
    imputed = {}
    for array, (label, marked) in zip(arrays, mask.items(), strict=True):
        changed = _changed(array, places, marked.to_numpy(), label, index)
        if changed.any():
            rows = np.flatnonzero(changed)
            imputed[label] = Imputed(rows, [array[own[rows]] for own in places[1:]])
    memory: list[Any] = [{} for _ in places[1:]]
    outline = _default_outline(data, mask, list(imputed))
    settings = Settings(where=None if where is None else mask, method=dict(outline.method))
    seed = resolve_seed(seed)
    return Mids(
        Record(data, settings, outline, seed, memory, imputed, is_started=True, flavour=flavour)
    )


def _keys(labels: Labels, imp: Hashable, id: Hashable) -> tuple[Hashable, Hashable]:
    """Fill in the keys that were not named; the second is None if there is none."""
    pairs = dict([CONVENTIONS["r"], _STATA_OWN, *CONVENTIONS.values()])
    if imp is None:
        imp = next((name for name in pairs if name in labels), ".imp")
    usual = pairs.get(str(imp), ".id")
    if id is None or id == usual:
        id = usual if usual in labels else None
    return imp, id


def _index_of(ids: pd.Series) -> pd.Index:
    """Tuples become the levels of a MultiIndex again, and whole numbers integers."""
    if (
        ids.dtype.kind in "if"
        and ids.notna().all()
        and ((ids % 1 == 0) & (ids.abs() < 2**53)).all()
    ):
        ids = ids.astype(np.int64)
    return pd.Index(ids.tolist() if ids.dtype == object else array_of(ids))


def _imputation_numbers(series: pd.Series) -> np.ndarray:
    """Number the imputations 0, 1, 2, ... in the order of their labels."""
    codes, distinct = pd.factorize(series, use_na_sentinel=False)
    numbers = pd.to_numeric(pd.Series(list(distinct)), errors="coerce").to_numpy(dtype=float)
    if not (numbers >= 0).all() or numbers.min() != 0 or len(numbers) < 2:
        raise FcsValueError(
            f"Column {series.name!r} must number the imputations, with 0 for the original data. "
            "Use complete('long', include=True)."
        )
    return np.unique(numbers, return_inverse=True)[1][codes]


def _places(numbers: np.ndarray, ids: pd.Series | None) -> np.ndarray:
    """Return the row of the long table for each (imputation, row of the original)."""
    sizes = np.bincount(numbers)
    if (sizes != sizes[0]).any():
        raise FcsValueError(
            f"Every imputation must have the {sizes[0]} rows of the original, but one has "
            f"{sizes[sizes != sizes[0]][0]}. To keep some rows, use filter after as_mids."
        )
    places = np.argsort(numbers, kind="stable").reshape(len(sizes), -1)
    if ids is None:
        return places
    keys = pd.factorize(ids, use_na_sentinel=False)[0][places]
    if (keys == keys[0]).all():
        return places
    order = np.argsort(keys, axis=1, kind="stable")
    keys = np.take_along_axis(keys, order, 1)
    if (keys != keys[0]).any() or (np.diff(keys[0]) == 0).any():
        raise FcsValueError(
            f"Column {ids.name!r} must name the same rows, once each, in every imputation."
        )
    return np.take_along_axis(places, order, 1)[:, np.argsort(order[0])]


def _changed(
    array: Any, places: np.ndarray, marked: np.ndarray, label: Hashable, index: pd.Index
) -> np.ndarray:
    """Return the mask of a column's imputed cells, having checked that the others agree."""
    original = array[places[0]]
    changed = np.any([differs(original, array[own]) for own in places[1:]], axis=0)
    if (changed & ~marked).any():
        row = index[changed & ~marked].tolist()[0]
        raise FcsValueError(
            f"Column {label!r} differs between the original and an imputation in row {row!r}, "
            "which is not a cell to impute. If the column is derived, keep it missing where its "
            "sources are (in pandas NaN > 0 is False, and sum skips NaN), or derive it with "
            "Mids.assign. Or mark the cell in where."
        )
    return changed | (marked & ~np.asarray(pd.isna(original)))


def _default_outline(data: pd.DataFrame, mask: pd.DataFrame, imputed: list[Hashable]) -> Outline:
    method = dict.fromkeys(data.columns, "")
    if imputed:
        method.update(make_method(data[imputed], mask[imputed]).items())
    blocks = {label: [label] for label in data.columns}
    return Outline(blocks, method, make_predictor_matrix(data).to_numpy(), list(blocks))
