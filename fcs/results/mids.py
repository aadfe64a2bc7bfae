"""Multiply imputed data."""

import dataclasses
import functools
import html
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fcs.data.frames import frame_of, private_copy
from fcs.engine.batch import Memory
from fcs.engine.sampler import Position, sample
from fcs.errors import warn
from fcs.methods.base import check_count
from fcs.plan.blocks import label_index
from fcs.plan.build import build_plan
from fcs.plan.choices import method_name
from fcs.plan.labels import Labels, items
from fcs.plan.makers import make_where
from fcs.plan.rows import ignored_rows
from fcs.plan.settings import Settings
from fcs.plan.steps import Event, Plan
from fcs.results.completing import Completer
from fcs.results.imputed import Imputed
from fcs.signatures import names_keywords
from fcs.threads import thread_count

if TYPE_CHECKING:
    from fcs.pooling import Mira


@dataclass(frozen=True, eq=False)
class Record:
    """What a `Mids` holds; nothing in it is ever changed.

    `imputed` are the cells that the user sees, and `hidden` those that only serve other models.
    `moments` holds each column's chain means, then variances: (2, iterations, m).
    """

    data: pd.DataFrame
    settings: Settings
    seed: int
    memory: list[Memory]
    imputed: Mapping[Hashable, Imputed] = field(default_factory=dict)
    hidden: Mapping[Hashable, Imputed] = field(default_factory=dict)
    iteration: int = 0
    is_started: bool = False
    moments: Mapping[Hashable, np.ndarray] = field(default_factory=dict)
    events: tuple[Event, ...] = ()


class Mids:
    """The result of `mice`: the data, `m` imputations of its gaps, and how they were made.

    It never changes. Its attributes are copies, and iterating over it gives the completed tables.
    """

    def __init__(self, record: Record, plan: Plan | None = None) -> None:
        self._record = record
        if plan is not None:
            self._plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return Mids, (self._record,)

    @functools.cached_property
    def _plan(self) -> Plan:
        return build_plan(self._record.data, self._record.settings)

    @property
    def data(self) -> pd.DataFrame:
        """The incomplete data."""
        return private_copy(self._record.data)

    @property
    def m(self) -> int:
        """The number of imputations."""
        return len(self._record.memory)

    @property
    def iteration(self) -> int:
        """The number of iterations run so far."""
        return self._record.iteration

    @property
    def seed(self) -> int:
        """The seed that repeats this run, also where none was given."""
        return self._record.seed

    @property
    def nmis(self) -> pd.Series:
        """The number of missing values in each column."""
        return self._record.data.isna().sum()

    @property
    def imp(self) -> Mapping[Hashable, pd.DataFrame]:
        """By column, a frame of its imputed rows against the imputations 1 to m."""
        return _ImputedFrames(self._record, self.m)

    @property
    def method(self) -> pd.Series:
        """Each block's method; empty where nothing is imputed."""
        methods = self._plan.method
        return pd.Series(list(methods.values()), label_index(methods), dtype=object)

    @property
    def predictor_matrix(self) -> pd.DataFrame:
        """The predictor codes in force, with the targets in rows."""
        plan = self._plan
        return pd.DataFrame(
            plan.predictor_matrix.copy(), label_index(plan.blocks), plan.data.columns
        )

    @property
    def visit_sequence(self) -> list[Hashable]:
        return list(self._plan.visit_sequence)

    @property
    def blocks(self) -> dict[Hashable, list[Hashable]]:
        return {name: list(members) for name, members in self._plan.blocks.items()}

    @property
    def formulas(self) -> dict[Hashable, str]:
        """The formulas of the blocks that have one."""
        return dict(self._plan.formulas)

    @property
    def blots(self) -> dict[Hashable, Any]:
        return {name: dict(own) for name, own in items(self._record.settings.blots, "blots")}

    @property
    def post(self) -> dict[Hashable, Any]:
        return dict(items(self._record.settings.post, "post"))

    @property
    def where(self) -> pd.DataFrame:
        """The mask of cells that were asked for."""
        return make_where(self._record.data, self._record.settings.where)

    @property
    def ignore(self) -> pd.Series:
        """The mask of rows that train no model."""
        data = self._record.data
        return pd.Series(ignored_rows(data, self._record.settings.ignore), data.index, copy=True)

    @property
    def chain_mean(self) -> pd.DataFrame:
        """The mean of each column's imputed cells by iteration and chain; levels count from 1."""
        return self._trace(0)

    @property
    def chain_var(self) -> pd.DataFrame:
        """The sample variance of each column's imputed cells by iteration and chain."""
        return self._trace(1)

    def _trace(self, moment: int) -> pd.DataFrame:
        moments = self._record.moments
        numbers = [range(1, self.iteration + 1), range(1, self.m + 1)]
        index = pd.MultiIndex.from_product(numbers, names=["iteration", ".imp"])
        arrays = [values[moment].flatten() for values in moments.values()]
        return frame_of(arrays, index, label_index(moments))

    @property
    def logged_events(self) -> pd.DataFrame:
        """What fcs changed or noticed: iteration, imputation, column, method and message."""
        return pd.DataFrame([event[:5] for event in self._record.events], columns=Event._fields[:5])

    @names_keywords
    def complete(
        self,
        action: Any = 1,
        include: bool = False,
        mild: bool = False,
        order: str = "last",
        columns: Any = None,
    ) -> Any:
        """Return completed data, as fresh frames with the dtypes of the original.

        `action` is an imputation's number (0 is the original), several numbers to stack, or:

        - "all": a list of frames, as is any action with `mild`;
        - "long": stacked, with ``.imp`` and ``.id`` (the index), which `order` puts "first" or
          "last";
        - "stacked": the same without them;
        - "broad": side by side as a.1, b.1, a.2, b.2; "repeated": as a.1, a.2, b.1, b.2.

        `include` puts the original in front, and `columns` keeps only those.
        """
        data = self._record.data
        if columns is not None:
            data = data.iloc[:, Labels(data).positions(columns, "columns")]
        return Completer(data, self._record.imputed, self.m).layout(action, include, mild, order)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return (self.complete(number) for number in range(1, self.m + 1))

    def __len__(self) -> int:
        return self.m

    @names_keywords
    def iterate(
        self, maxit: int = 1, *, n_jobs: int | None = None, print_flag: bool = True
    ) -> "Mids":
        """Return the run after `maxit` more iterations, exactly as if it had never stopped."""
        check_count("maxit", maxit, least=0)
        old, plan = self._record, self._plan
        known: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for slot, column in enumerate(plan.columns):
            for cells in (old.imputed.get(column.label), old.hidden.get(column.label)):
                if cells is not None and slot in plan.fields:
                    numbers = np.array([column.encode(values) for values in cells.values])
                    known.setdefault(slot, []).append((cells.rows, numbers))
        return advanced(old, plan, known, maxit, thread_count(n_jobs), print_flag)

    def with_(self, model: Any, **options: Any) -> "Mira":
        """Fit `model` to each completed table; see `fcs.with_`."""
        from fcs.pooling import with_

        return with_(self, model, **options)

    def filter(self, condition: Any) -> "Mids":
        """Keep some rows; see `fcs.filter`."""
        from fcs.results.reshaping import filter

        return filter(self, condition)

    def assign(self, columns: Mapping[Hashable, Any] | None = None, /, **named: Any) -> "Mids":
        """Add or replace columns, computed in each completed table and in the original.

        Each is an R expression, a function of the table, or values that all tables share.
        """
        from fcs.results.reshaping import assign

        return assign(self, {**(columns or {}), **named})

    def _headline(self) -> str:
        rows, columns = self._record.data.shape
        events = len(self._record.events)
        return (
            f"Mids: {self.m} imputations of {rows:,} rows × {columns:,} columns, after "
            f"{self.iteration} iterations" + (f"; {events:,} logged events" if events else "")
        )

    def _overview(self) -> pd.DataFrame:
        record, plan = self._record, self._plan
        rows = {label: [0, 0, "", 0] for label in record.data.columns}
        for codes, (name, members) in zip(plan.predictor_matrix, plan.blocks.items(), strict=True):
            method = plan.method[name]
            for label in members:
                used = np.count_nonzero(codes) - (len(members) > 1)
                is_model = method != "" and not method_name(method).startswith("~")
                rows[label][2:] = method_name(method), used if is_model else 0
        for label, missing in self.nmis.items():
            rows[label][:2] = (
                missing,
                len(record.imputed[label].rows) if label in record.imputed else 0,
            )
        columns = ["missing", "imputed", "method", "predictors"]
        return pd.DataFrame(rows.values(), label_index(rows), columns)

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self._overview()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._headline())}</p>{self._overview().to_html(max_rows=60)}"


class _ImputedFrames(Mapping[Hashable, pd.DataFrame]):
    def __init__(self, record: Record, m: int) -> None:
        self._record, self._m = record, m

    def __getitem__(self, label: Hashable) -> pd.DataFrame:
        series = self._record.data[label]
        nothing = Imputed(np.arange(0), [series.array[:0]] * self._m)
        cells = self._record.imputed.get(label, nothing)
        arrays = [values.copy() for values in cells.values]
        return frame_of(arrays, series.index[cells.rows], pd.RangeIndex(1, self._m + 1))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._record.data.columns)

    def __len__(self) -> int:
        return self._record.data.shape[1]

    def __repr__(self) -> str:
        return "\n\n".join(f"{label}\n{self[label]}" for label in self._record.imputed)


def advanced(
    old: Record, plan: Plan, known: Mapping[int, Any], maxit: int, n_threads: int, show: bool
) -> Mids:
    """Run the chains of `old` for `maxit` iterations from the `known` cells."""
    start = Position(old.seed, old.memory, old.iteration, known, old.is_started)
    outcome = sample(plan, start, maxit, n_threads, show)
    # Columns that the plan does not impute, such as assigned ones, keep what they have.
    imputed, hidden, moments = dict(old.imputed), {}, {}
    for slot, cells in outcome.cells.items():
        column, rows = plan.columns[slot], plan.fields[slot].rows
        if len(rows):
            both = Imputed(rows, [column.decode(numbers) for numbers in cells])
            shown = (
                plan.requested[slot][rows] if slot in plan.requested else np.zeros(len(rows), bool)
            )
            if shown.any():
                imputed[column.label] = both.within(shown)
            if not shown.all():
                hidden[column.label] = both.within(~shown)
    for at, slot in enumerate(plan.requested):
        column, new = plan.columns[slot], outcome.moments[..., at]
        new[0] += 1 if column.n_levels else float(column.origin)
        before = old.moments.get(column.label, np.full((2, old.iteration, len(old.memory)), np.nan))
        moments[column.label] = np.concatenate([before, new], axis=1)
    record = dataclasses.replace(
        old,
        memory=outcome.memory,
        imputed=imputed,
        hidden=hidden,
        iteration=old.iteration + maxit,
        is_started=old.is_started or maxit > 0,
        moments=moments,
        events=(*old.events, *outcome.events),
    )
    announce(outcome.events)
    return Mids(record, plan)


def announce(events: Any) -> None:
    """Give one warning for each cause among `events`."""
    for label, message in dict.fromkeys((e.dep, e.out) for e in events if e.warn):
        warn(f"{message}." if label == "" else f"Column {label!r} {message}.")
