"""Planning for partitions from a few thousand rows, and refusing whatever they cannot do.

Each row has a random priority. The sample holds the first rows by priority, and witnesses of
whatever a plan asks about: every level, each column's ends, gaps and observed values, and the
levels and columns that are observed together. So what is scarce in it is as scarce in the table.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.cpu.draw_kernels import subkeys, uniforms
from fcs.data.columns import MOST_LEVELS
from fcs.data.frames import array_of, frame_of, stacked, with_plain_gaps
from fcs.engine.plan.arguments import Settings, ignored_rows, requested_cells
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.checks import check_rule_levels
from fcs.engine.plan.rebasing import Rebaser, is_rowwise
from fcs.engine.plan.rules import Passive, Post, in_row_order
from fcs.engine.plan.steps import Plan, Step
from fcs.errors import FcsTypeError, FcsValueError, error_context, listed
from fcs.methods.registry import list_methods

_UNCOVERED = ("blocks", "formulas", "only_if", "bounds", "by", "weights", "substantive")
_CURE = "Leave it out, or pass data.compute() if the table fits in memory."
_RANDOM_ROWS = 2000
_OBSERVED_ROWS = 64
_ROWS_OF_A_KIND = 4
_NUMERIC_LEVELS = 50


@dataclass(frozen=True, eq=False)
class Slab:
    """Some rows of the data, with `where` as (columns, rows), if it was given, and `ignore`."""

    frame: pd.DataFrame
    where: np.ndarray | None
    ignored: np.ndarray

    def take(self, rows: np.ndarray) -> "Slab":
        where = None if self.where is None else self.where[:, rows]
        return Slab(self.frame.take(rows), where, self.ignored[rows])


@dataclass(frozen=True, eq=False)
class Survey:
    """A `sample` in the order of its `priorities`, and counts over all the rows surveyed.

    `counts` is (2, columns): the missing cells, and the observed ones that may train a model.
    """

    sample: Slab
    priorities: np.ndarray
    n_rows: int
    counts: np.ndarray


def read_slab(frame: pd.DataFrame, where: Any, ignore: Any) -> Slab:
    frame = with_plain_gaps(frame)
    if where is not None:
        where = np.array(requested_cells(frame, list(frame.isna().to_numpy().T), where))
    return Slab(frame, where, ignored_rows(frame, ignore))


def survey(number: int, frame: pd.DataFrame, where: Any, ignore: Any) -> Survey | None:
    """Survey one partition."""
    if not len(frame):
        return None
    slab = read_slab(frame, where, ignore)
    missing = slab.frame.isna().to_numpy().T
    counts = np.array([missing.sum(axis=1), (~missing & ~slab.ignored).sum(axis=1)])
    priorities = uniforms(subkeys(np.zeros(1, np.uint64), number), np.arange(len(frame)))[0]
    return _thinned(Survey(slab, priorities, len(frame), counts))


def size(found: Survey | None) -> int:
    return 0 if found is None else found.n_rows


def joined(surveys: list[Survey]) -> Survey:
    """The survey of several partitions' rows together."""
    slabs = [one.sample for one in surveys]
    masks = [slab.where for slab in slabs if slab.where is not None]
    slab = Slab(
        stacked_frames([slab.frame for slab in slabs]),
        np.hstack(masks) if masks else None,
        np.concatenate([slab.ignored for slab in slabs]),
    )
    priorities = np.concatenate([one.priorities for one in surveys])
    counts = np.sum([one.counts for one in surveys], axis=0)
    return _thinned(Survey(slab, priorities, sum(one.n_rows for one in surveys), counts))


def stacked_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack partitions' rows, with the categories of all of them."""
    first, arrays = frames[0], []
    if not all(frame.columns.equals(first.columns) for frame in frames):
        raise FcsValueError("The partitions differ in their columns. Give them all the same.")
    for at, label in enumerate(first.columns):
        parts = [frame.iloc[:, at] for frame in frames]
        whole = stacked(parts)
        is_ordered = any(getattr(part.dtype, "ordered", False) for part in parts)
        if is_ordered and not getattr(whole.dtype, "ordered", False):
            raise FcsValueError(
                f"Column {label!r} has other ordered categories in each partition. Declare them "
                "all, with astype(pd.CategoricalDtype([...], ordered=True))."
            )
        arrays.append(array_of(whole))
    return frame_of(arrays, first.index.append([f.index for f in frames[1:]]), first.columns)


def _thinned(whole: Survey) -> Survey:
    order = np.argsort(whole.priorities)
    kept = np.zeros(len(order), dtype=bool)
    kept[order[:_RANDOM_ROWS]] = True
    for rows in _witnesses(whole.sample, order) if len(order) > _RANDOM_ROWS else ():
        kept[rows] = True
    rows = order[kept[order]]
    return dataclasses.replace(
        whole, sample=whole.sample.take(rows), priorities=whole.priorities[rows]
    )


def _witnesses(slab: Slab, order: np.ndarray) -> Iterator[np.ndarray]:
    head = order[:_RANDOM_ROWS]

    def first(mask: np.ndarray, count: int) -> np.ndarray:
        rows = head if np.count_nonzero(mask[head]) >= count else order
        return rows[mask[rows]][:count]

    missing = np.ascontiguousarray(slab.frame.isna().to_numpy().T)
    training = ~missing & ~slab.ignored
    asked = missing if slab.where is None else slab.where
    for at, (_, series) in enumerate(slab.frame.items()):
        yield from (first(mask, _OBSERVED_ROWS) for mask in (training[at], ~missing[at]))
        yield from (first(mask, 1) for mask in (missing[at], asked[at], asked[at] & ~missing[at]))
        if series.dtype.kind in "fiumM" and not missing[at].all():
            yield np.array([series.argmin(), series.argmax()])
        with suppress(TypeError, NotImplementedError):  # Lists and the like have no levels.
            yield from _level_witnesses(series, order, [*training, *missing])
    seen = (~missing[:, head]).astype(float)
    for one, other in np.argwhere(np.tril(seen @ seen.T < _ROWS_OF_A_KIND, -1)):
        yield first(~missing[one] & ~missing[other], _ROWS_OF_A_KIND)


def _level_witnesses(
    series: pd.Series, order: np.ndarray, masks: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Some rows of each level, and one within each mask; of too many levels, enough to tell."""
    most = _NUMERIC_LEVELS if series.dtype.kind in "fiumM" else MOST_LEVELS
    is_varied = series.take(order[:_RANDOM_ROWS]).nunique() > most
    order = order[:_RANDOM_ROWS] if is_varied else order
    codes, levels = pd.factorize(series.take(order))
    order, codes = order[codes >= 0], codes[codes >= 0]
    if len(levels) > most:
        yield order[np.unique(codes, return_index=True)[1][: most + 1]]
        return
    yield order[pd.Series(codes).groupby(codes).cumcount().to_numpy() < _ROWS_OF_A_KIND]
    for mask in filter(np.any, masks):
        for stop in (_RANDOM_ROWS, None):
            within = np.flatnonzero(mask[order[:stop]])
            firsts = within[~pd.Series(codes[within]).duplicated().to_numpy()]
            if len(firsts) == len(levels):
                break
        yield order[firsts]


def refuse(what: str, cure: str = _CURE) -> FcsValueError:
    return FcsValueError(f"{what} is not available on a Dask frame. {cure}")


def check_arguments(data: Any, settings: Settings, others: Mapping[str, Any]) -> None:
    """Refuse by name, before any row is read. `others` are further arguments, None if not given."""
    given = {**{name: getattr(settings, name) for name in _UNCOVERED}, **others}
    if names := [name for name, value in given.items() if value is not None]:
        raise refuse(f"The argument {listed(names)}")
    if isinstance(order := settings.visit_sequence, str) and "monotone" in order:
        raise refuse(f"visit_sequence={order!r}", "List the columns in their order.")
    for name, ndim, kind in (("where", 2, "frame"), ("ignore", 1, "Series")):
        mask = getattr(settings, name)
        if mask is None or (name == "where" and isinstance(mask, str)):
            continue
        if getattr(mask, "npartitions", None) != data.npartitions or mask.ndim != ndim:
            raise FcsTypeError(
                f"With a Dask frame, {name} must be a Dask {kind} with the same partitions. "
                "Derive it from the data, as in data.isna() or data['age'] > 90."
            )


def plan_from(found: Survey, settings: Settings) -> tuple[Rebaser, Settings]:
    """Plan on the sample. Return what rebases that plan, and the settings in the sample's terms."""
    sample = found.sample
    where = None if sample.where is None else sample.where.T
    settings = dataclasses.replace(settings, where=where, ignore=sample.ignored)
    plan = build_plan(sample.frame, settings)
    check_rule_levels(plan, settings, is_sample=True)
    if found.n_rows > len(sample.frame):
        scope = f"(in a sample of {len(sample.frame):,} rows)"
        unusable = {column.label for column in plan.columns if not column.usable}
        events = [
            one._replace(out=f"{scope} {one.out}")
            if one.meth in ("passive", "outlier") or one.dep in unusable
            else one
            for one in plan.events
        ]
        plan = dataclasses.replace(plan, events=tuple(events))
    for step in dict.fromkeys((*plan.sweep, *plan.derivations)):
        if isinstance(step, Step):
            _check_method(step)
        for slot, post in step.posts.items():
            _check_post(plan, slot, post)
    rebaser = Rebaser(plan, functools.partial(_completed, plan), 1)
    for one in (one for one in plan.derivations if not one.rule.rowwise):
        # An expression would keep the summaries of the sample, which are not those of all rows.
        if not (isinstance(one.rule.given, Passive) and rebaser.is_rowwise(one.rule, one.column)):
            cure = "Compute the summary first, and write its value into the rule."
            raise refuse(f"{one.title} reads other rows than its own, which", cure)
    return rebaser, settings


def typical_values(plan: Plan, slot: int) -> np.ndarray:
    """The sample's values of a field that may train a model."""
    typical = plan.fields[slot].typical
    return typical[~np.isnan(typical)]


def _completed(plan: Plan, slot: int, chain: int = 0) -> np.ndarray:
    values = plan.columns[slot].values
    return np.where(np.isnan(values), np.resize(typical_values(plan, slot), len(values)), values)


def is_filled_with_constant(step: Step) -> bool:
    return step.regression.column.is_constant and not step.choice.method.not_at_random


def _check_method(step: Step) -> None:
    if "partitions" not in step.choice.method.abilities and not is_filled_with_constant(step):
        able = [name for name, own in list_methods()["abilities"].items() if "partitions" in own]
        raise refuse(step.title, f"Use one with the ability 'partitions': {listed(able, 20)}.")


def _check_post(plan: Plan, slot: int, post: Post) -> None:
    column, frame = plan.columns[slot], plan.data.copy()
    for at in plan.fields:
        if at == slot or (at < len(plan.columns) and len(plan.fields[at].rows)):
            frame.isetitem(at, plan.columns[at].natural(_completed(plan, at)))

    def values_in(rows: Any) -> np.ndarray:
        part = frame.iloc[rows].copy()
        given = pd.Series(part.iloc[:, slot], copy=True)
        return column.encode(in_row_order(post(given, lambda: part), part.index))

    with error_context(f"post for column {column.label!r}"):
        values_in(slice(None))
    if not is_rowwise(values_in, len(frame), [_completed(plan, slot)]):
        raise refuse(
            f"post for column {column.label!r} reads other rows or draws at random, which",
            "Make each value depend on its own row alone.",
        )
