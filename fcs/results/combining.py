"""Reshaping imputed data: joining columns, rows or chains, keeping rows, and deriving columns."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy.linalg import block_diag

from fcs.data.arguments import RowValues, TableLike
from fcs.data.columns import check_frame
from fcs.data.frames import (
    array_of,
    concatenated,
    differs,
    frame_of,
    private_copy,
    stacked,
    to_pandas,
)
from fcs.engine.plan.arguments import (
    Labels,
    Settings,
    aligned,
    as_mask,
    ignored_rows,
    items,
    label_index,
    row_weights,
)
from fcs.engine.plan.choices import method_name
from fcs.engine.plan.makers import make_where
from fcs.engine.plan.rules import in_row_order
from fcs.engine.plan.steps import Outline
from fcs.engine.record import Imputed, Record
from fcs.errors import FcsError, FcsValueError, Problems, error_context, listed, warn
from fcs.expressions import parse_expression
from fcs.expressions.expression import check_levels
from fcs.results.imputing import check_mids, labelled
from fcs.results.mids import Mids, RowRule, record_of

_BY_COLUMN = ("blots", "post", "only_if", "bounds")
_CONTENTS = {
    "numbers": ("integer", "floating", "mixed-integer-float", "decimal"),
    "booleans": ("boolean",),
    "dates": ("date",),
    "datetimes": ("datetime", "datetime64"),
    "durations": ("timedelta", "timedelta64"),
}


def cbind(x: Mids, *others: Mids | TableLike | pd.Series, **named: RowValues) -> Mids:
    """Add columns: frames, Series, `named` arrays, or another result of `mice` on the same rows.

    Rows are matched by index. Plain columns are not imputed and predict nothing, and a label that
    is taken gains a suffix such as ".1".
    """
    record = record_of(check_mids(x, "cbind"))
    index = record.data.index
    for other in (*others, *(_named_column(*pair, index) for pair in named.items())):
        if isinstance(other, Mids):
            _check_joinable(record, record_of(other), "cbind")
            if not record_of(other).data.index.equals(index):
                raise FcsValueError("cbind needs two results with the same rows, in one order.")
            record = _with_columns(record, record_of(other))
        else:
            other = aligned(labelled(other, record.data), index, "cbind's columns")
            frame = private_copy(pd.DataFrame(other))
            record = _with_columns(record, _unimputed(frame.set_axis(index), record))
    return Mids(record)


def _named_column(name: str, values: Any, index: pd.Index) -> pd.Series:
    if isinstance(values, pd.Series):
        return values.rename(name)
    if np.ndim(values):
        aligned(values, index, name)
    return pd.Series(values, index, name=name)


def _with_columns(left: Record, right: Record) -> Record:
    renamed: dict[Hashable, Hashable] = {}
    taken = set(left.data.columns)
    for label in right.data.columns:
        renamed[label] = _free_label(label, taken)
        taken.add(renamed[label])
    columns = label_index([*left.data.columns, *renamed.values()])

    def both(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
        arrays = [array_of(series) for part in (first, second) for _, series in part.items()]
        return frame_of(arrays, left.data.index, columns)

    def merged(name: str) -> dict[Hashable, Any]:
        return {**getattr(left, name), **{renamed[k]: v for k, v in getattr(right, name).items()}}

    outline = _join_outlines(left.outline, right.outline, renamed)
    ours, theirs = left.settings, right.settings
    changes: dict[str, Any] = {
        name: dict(items(getattr(ours, name), name) + items(getattr(theirs, name), name))
        for name in _BY_COLUMN
    }
    if ours.where is not None or (theirs.where is not None and right.imputed):
        changes["where"] = both(*(make_where(r.data, r.settings.where) for r in (left, right)))
    closed = left.closed or right.closed
    is_renamed = any(k != v for k, v in renamed.items())
    is_ambiguous = (
        changes["blots"].keys() & left.outline.blocks.keys() & right.outline.blocks.keys()
    )
    if right.imputed and (is_renamed or is_ambiguous or _run_wide(left) != _run_wide(right)):
        closed = "cbind joined runs that share a name, or differ in ignore, by, weights or options"
    return dataclasses.replace(
        left,
        data=both(left.data, right.data),
        settings=_explicit_settings(outline, columns, dataclasses.replace(ours, **changes)),
        outline=outline,
        imputed=merged("imputed"),
        hidden=merged("hidden"),
        moments=merged("moments"),
        iteration=max(left.iteration, right.iteration),
        events=(*left.events, *right.events),
        other_seeds=left.other_seeds | right.seeds,
        closed=closed,
    )


def _join_outlines(left: Outline, right: Outline, renamed: Mapping[Hashable, Hashable]) -> Outline:
    """Join two outlines whose columns do not predict each other; `right`'s may be `renamed`."""
    names: dict[Hashable, Hashable] = {}
    for name in right.blocks:
        names[name] = _free_label(renamed.get(name, name), {*left.blocks, *names.values()})
    blocks = {names[n]: [renamed.get(c, c) for c in held] for n, held in right.blocks.items()}
    return Outline(
        {**left.blocks, **blocks},
        {**left.method, **{names[name]: method for name, method in right.method.items()}},
        block_diag(left.predictor_matrix, right.predictor_matrix),
        [*left.visit_sequence, *(names[name] for name in right.visit_sequence)],
        {**left.formulas, **{names[name]: text for name, text in right.formulas.items()}},
    )


def _free_label(label: Hashable, taken: set[Hashable]) -> Hashable:
    """`label`, or if it is taken the first free one of label.1, label.2, ..."""
    number, free = 0, label
    while free in taken:
        number += 1
        free = f"{label}.{number}"
    return free


def _explicit_settings(outline: Outline, columns: pd.Index, settings: Settings) -> Settings:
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


def _unimputed(frame: pd.DataFrame, like: Record) -> Record:
    """The record of plain data that is joined to `like`."""
    outline = _unimputed_outline(list(check_frame(frame).columns))
    return Record(frame, Settings(where="none"), outline, like.seed, like.memory)


def _unimputed_outline(labels: Sequence[Hashable]) -> Outline:
    """The outline of columns that are not imputed and predict nothing."""
    matrix = np.zeros((len(labels), len(labels)), dtype=np.int64)
    return Outline({label: [label] for label in labels}, dict.fromkeys(labels, ""), matrix, [])


def _check_joinable(first: Record, second: Record, taker: str) -> None:
    if first.m != second.m:
        raise FcsValueError(f"{taker} needs equal m, but got {first.m} and {second.m} imputations.")
    # The parts that filter makes of one run have its seed, but no moments.
    shared = first.seeds & second.seeds if first.moments and second.moments else None
    if shared and not _imputed_rows(first).isdisjoint(_imputed_rows(second)):
        warn(
            f"{taker} got two runs with the seed {min(shared)} and with gaps in the same places. "
            "They share their random numbers, which distorts correlations and standard errors. "
            "Give each run its own seed."
        )


def _imputed_rows(record: Record) -> set[bytes]:
    return {cells.rows.tobytes() for cells in record.imputed.values()}


def _run_wide(record: Record) -> list[Any]:
    """The settings that hold for every column, in a form that can be compared."""
    by_row = _row_settings(record)
    weights = None if by_row["weights"] is None else by_row["weights"].tobytes()
    return [by_row["ignore"].tobytes(), weights, record.settings.by, repr(record.settings.options)]


def _row_settings(record: Record) -> dict[str, Any]:
    """The settings that have an entry for each row, as arrays; `where` only if it is given."""
    data, settings = record.data, record.settings
    return {
        "ignore": ignored_rows(data, settings.ignore),
        "weights": row_weights(data, Labels(data), settings.weights),
        "where": None if settings.where is None else make_where(data, settings.where).to_numpy(),
    }


def rbind(x: Mids, *others: Mids | TableLike) -> Mids:
    """Add rows: another result of `mice`, or a frame, whose missing values then stay.

    Columns are matched by label, and the models of `x` are kept.
    """
    return Mids(functools.reduce(_with_rows, others, record_of(check_mids(x, "rbind"))))


def _with_rows(top: Record, other: Any) -> Record:
    bottom = record_of(other) if isinstance(other, Mids) else _unimputed(to_pandas(other)[0], top)
    _check_joinable(top, bottom, "rbind")
    columns = top.data.columns
    if odd := set(columns) ^ set(bottom.data.columns):
        raise FcsValueError(f"rbind needs the same columns, but only one side has {listed(odd)}.")
    problems = Problems()
    for label in columns:
        with problems:
            _check_contents(label, top, bottom)
    problems.raise_all()
    index = top.data.index.append(bottom.data.index)
    if all(r.data.index.equals(pd.RangeIndex(len(r.data))) for r in (top, bottom)):
        index = pd.RangeIndex(len(index))
    arrays = [_stack_two(top.data[label], bottom.data[label]) for label in columns]
    data = frame_of(arrays, index, columns)
    dtypes = {label: array.dtype for label, array in zip(columns, arrays, strict=True)}
    imputed, moments = {}, {}
    for label in (label for label in columns if label in top.imputed or label in bottom.imputed):
        parts = [
            (r, start) for r, start in ((top, 0), (bottom, len(top.data))) if label in r.imputed
        ]
        rows = np.concatenate([r.imputed[label].rows + start for r, start in parts])
        held = zip(*(r.imputed[label].values for r, _ in parts), strict=True)
        values = concatenated([_cast(array, dtypes[label]) for own in held for array in own])
        imputed[label] = Imputed.from_stacked(rows, values, top.m)
        if all(r.iteration == top.iteration for r, _ in parts):
            traces = [r.moments_of(label, top.iteration) for r, _ in parts]
            moments[label] = np.average(traces, 0, [len(r.imputed[label].rows) for r, _ in parts])
    if bottom.imputed and bottom.iteration != top.iteration:
        warn("rbind drops the chain means and variances, because the runs differ in length.")
        moments = {}
    ours, theirs = _row_settings(top), _row_settings(bottom)
    changes: dict[str, Any] = {"ignore": np.concatenate([ours["ignore"], theirs["ignore"]])}
    if ours["where"] is not None or theirs["where"] is not None:
        masks = [make_where(r.data, r.settings.where)[columns].to_numpy() for r in (top, bottom)]
        changes["where"] = np.concatenate(masks)
    closed = top.closed or bottom.closed
    if ours["weights"] is not None and top.settings.weights not in Labels(data):
        if theirs["weights"] is None:
            closed = "rbind added rows without weights"
        else:
            changes["weights"] = np.concatenate([ours["weights"], theirs["weights"]])
    top = dataclasses.replace(top, closed=closed, other_seeds=top.other_seeds | bottom.seeds)
    return _on_other_rows(top, data, changes, imputed=imputed, moments=moments)


def _check_contents(label: Hashable, top: Record, bottom: Record) -> None:
    """Stacking unlike columns would turn numbers or dates into further levels."""
    first, second = top.data[label], bottom.data[label]
    if first.dtype == second.dtype != object:
        return
    above, below = _content_of(first), _content_of(second)
    if not (above and below) or above == below:
        return
    is_category = isinstance(first.dtype, pd.CategoricalDtype) and label not in bottom.imputed
    if not (is_category and set(second.dropna()) <= set(first.dtype.categories)):
        raise FcsValueError(
            f"Column {label!r} holds {above} above and {below} below, so rbind cannot join "
            "them. Give it the same type and coding in both tables before imputing."
        )


def _content_of(series: pd.Series) -> str:
    """What a column holds, in words; nothing if it is all missing."""
    values, is_category = series.dropna(), isinstance(series.dtype, pd.CategoricalDtype)
    if values.empty:
        return ""
    inferred = infer_dtype(np.asarray(values.unique() if is_category else values))
    content = next(
        (name for name, kinds in _CONTENTS.items() if inferred in kinds), "text or levels"
    )
    return "numbered categories" if is_category and content == "numbers" else content


def _stack_two(first: pd.Series, second: pd.Series) -> Any:
    if first.dtype == second.dtype:
        return concatenated([array_of(first), array_of(second)])
    return array_of(stacked([first, second]))


def _cast(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else array_of(pd.Series(array).astype(dtype))


def _on_other_rows(
    record: Record, data: pd.DataFrame, settings: Mapping[str, Any], **changes: Any
) -> Record:
    """What methods remember, and what was imputed only internally, belongs to the old rows."""
    return dataclasses.replace(
        record,
        data=data,
        settings=dataclasses.replace(record.settings, **settings),
        memory=[{} for _ in record.memory],
        hidden={},
        **changes,
    )


def filter(data: Mids, condition: RowRule) -> Mids:
    """Keep the rows where `condition` holds in the original, incomplete data.

    `condition` is an R expression, a function of the frame, or a mask. Chain statistics are
    dropped.
    """
    record = record_of(check_mids(data, "filter"))
    frame = record.data
    if isinstance(condition, str):
        condition = _parse_rule(data.to_pandas(), condition)(0)
    elif callable(condition):
        condition = condition(private_copy(frame))
    verdicts = np.asarray(aligned(condition, frame.index, "filter's condition"))
    unknown = pd.isna(verdicts)
    keep = as_mask(np.where(unknown, False, verdicts), "filter's condition")
    if keep.ndim != 1 or not keep.any():
        raise FcsValueError("filter's condition must hold in at least one row.")
    if unknown.any():
        warn(
            f"filter drops {unknown.sum()} rows whose condition rests on a missing value. To "
            "select on imputed values, give the analysis a subset instead."
        )
    position = keep.cumsum() - 1
    kept = {label: cells.within(keep[cells.rows]) for label, cells in record.imputed.items()}
    imputed = {k: Imputed(position[v.rows], v.values) for k, v in kept.items() if len(v.rows)}
    settings = {k: v[keep] for k, v in _row_settings(record).items() if v is not None}
    if record.settings.weights in Labels(frame):
        del settings["weights"]
    return Mids(_on_other_rows(record, frame[keep], settings, imputed=imputed, moments={}))


def _parse_rule(imp: Mids, text: str) -> Callable[[int], Any]:
    """Return the function from an imputation's number to the expression's values in it."""
    expression = parse_expression(text, record_of(imp).data.columns)
    table = functools.partial(imp.complete, columns=list(expression.columns) or None)
    check_levels([expression], map(table, range(imp.m + 1)))
    return lambda number: expression.evaluate(table(number))


def ibind(x: Mids, *others: Mids) -> Mids:
    """Join the imputations of runs on the same data with the same models and different seeds."""
    records = [record_of(check_mids(one, "ibind")) for one in (x, *others)]
    first = records[0]
    for other in records[1:]:
        _check_alike(first, other)
    for one, other in combinations(records, 2):
        if shared := one.seeds & other.seeds:
            raise FcsValueError(
                f"ibind got two runs with the seed {min(shared)}, whose imputations repeat each "
                "other and would understate the uncertainty. Give each run its own seed."
            )

    def joined(name: str) -> dict[Hashable, Imputed]:
        sides = [getattr(record, name) for record in records]
        return {
            label: Imputed(cells.rows, [values for side in sides for values in side[label].values])
            for label, cells in sides[0].items()
            if all(label in side for side in sides)
        }

    iteration, events, before = max(record.iteration for record in records), [], 0
    for record in records:
        events += [e._replace(im=e.im + before) if e.im else e for e in record.events]
        before += record.m
    combined = dataclasses.replace(
        first,
        memory=[memory for record in records for memory in record.memory],
        imputed=joined("imputed"),
        hidden=joined("hidden"),
        iteration=iteration,
        moments={
            label: np.concatenate([record.moments_of(label, iteration) for record in records], 2)
            for label in first.moments
        },
        events=tuple(dict.fromkeys(events)),
        closed=_why_closed(records),
        other_seeds=frozenset().union(*(record.seeds for record in records)),
    )
    return Mids(combined)


def _why_closed(records: list[Record]) -> str:
    """Further iterations would run every chain under the settings of the first record."""
    settings = [
        [*_run_wide(r), *(repr(items(getattr(r.settings, name), name)) for name in _BY_COLUMN)]
        for r in records
    ]
    if any(own != settings[0] for own in settings):
        return "ibind joined runs that differ in their options, constraints or training rows"
    return max(record.closed for record in records)


def _check_alike(first: Record, other: Record) -> None:
    def models(record: Record) -> list[Any]:
        outline = record.outline
        methods = [method_name(method) for method in outline.method.values()]
        return [methods, outline.blocks, outline.formulas, outline.predictor_matrix.tolist()]

    if not first.data.equals(other.data):
        raise FcsValueError("ibind needs runs on the same data; use rbind or cbind for other data.")
    same_cells = first.imputed.keys() == other.imputed.keys() and all(
        np.array_equal(cells.rows, other.imputed[label].rows)
        for label, cells in first.imputed.items()
    )
    if not same_cells or models(first) != models(other):
        raise FcsValueError("ibind needs runs with the same methods, predictors and imputed cells.")


def assign(imp: Mids, columns: Mapping[Hashable, Any]) -> Mids:
    """See `Mids.assign`. A later column may use an earlier one."""
    for label, given in columns.items():
        with error_context(f"assign for column {label!r}"):
            imp = _with_column(imp, label, _in_every_table(imp.to_pandas(), given))
    return imp


def _in_every_table(imp: Mids, given: Any) -> list[pd.Series]:
    """Compute a column in the original, and then in each imputation."""
    data = record_of(imp).data
    if isinstance(given, str):
        compute = _parse_rule(imp, given)
    elif callable(given):
        compute = lambda k: in_row_order(given(imp.complete(k)), data.index)  # noqa: E731
    else:
        shared = aligned(given, data.index, "it") if isinstance(given, pd.Series) else given
        return [pd.Series(shared, data.index)] * (imp.m + 1)
    completed = [pd.Series(compute(number)) for number in range(1, imp.m + 1)]
    try:
        original = pd.Series(compute(0))
    except (FcsError, TypeError, ValueError):
        # The function cannot take missing values, so the original holds what never varies.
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
        outline = _join_outlines(outline, _unimputed_outline([label]), {})
    changed = dataclasses.replace(
        record,
        data=data,
        settings=dataclasses.replace(record.settings, where=where),
        outline=outline,
        imputed=imputed,
        closed=f"column {label!r} was assigned, and would no longer follow the imputations",
    )
    return Mids(changed)
