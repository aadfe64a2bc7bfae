"""Multiply imputed data."""

import dataclasses
import html
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

import fcs
from fcs.data.arguments import Columns, FilePath, RowValues, Seed, TableLike
from fcs.data.frames import PANDAS, frame_of, private_copy
from fcs.engine.completing import Completer
from fcs.engine.plan.arguments import Labels, ignored_rows, items, label_index
from fcs.engine.plan.choices import method_name
from fcs.engine.plan.makers import make_where
from fcs.engine.plan.rules import is_passive
from fcs.engine.plan.steps import Event
from fcs.engine.record import Imputed, Record
from fcs.errors import names_keywords
from fcs.results.lost_edits import copy_only, lost_edit, refuse_edit
from fcs.results.running import engine_for, resume
from fcs.results.stopping import check_maxit

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client
    from matplotlib.figure import FigureBase

    from fcs.models.analysis.base import Analysis

Action: TypeAlias = int | Iterable[int] | str
"""What to complete: an imputation's number, several numbers, or the name of a layout."""

RowRule: TypeAlias = str | Callable[[pd.DataFrame], RowValues] | RowValues
"""A value for each row, or the R expression or function of the table that gives them."""

_NAME_IT = "Give the copy a name first: {name} = imp.{name}."
_PASS_BACK = "Write {name} = imp.{name}, edit that, and call fcs.mice(data, {name}={name})."
_EDIT_VALUES = (
    "Use imp.assign, or edit imp.complete('long', include=True) and pass it to fcs.as_mids."
)


class Mids:
    """The result of `mice`: the data, its `m` imputations, and how they were made.

    It never changes. Its attributes are copies: name one before you edit it, because an edit in
    place is an error. Iterating over it gives the completed tables.
    """

    def __init__(self, record: Record) -> None:
        self._record = record

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            cure = _EDIT_VALUES if name in ("data", "imp") else "Pass the setting to fcs.mice."
            raise AttributeError(*lost_edit(name, cure).args)
        super().__setattr__(name, value)

    @property
    @copy_only(_EDIT_VALUES)
    def data(self) -> pd.DataFrame:
        """The incomplete data, as a pandas frame."""
        return private_copy(self._record.data)

    @property
    def m(self) -> int:
        """The number of imputations."""
        return self._record.m

    @property
    def iteration(self) -> int:
        """The number of iterations run so far."""
        return self._record.iteration

    @property
    def seed(self) -> int:
        """The seed that repeats this run, also where none was given."""
        return self._record.seed

    @property
    @copy_only(_NAME_IT)
    def nmis(self) -> pd.Series:
        """The number of missing values in each column."""
        return self._record.data.isna().sum()

    @property
    @copy_only(_EDIT_VALUES)
    def imp(self) -> Mapping[Hashable, pd.DataFrame]:
        """By column, a frame of its imputed rows against the imputations 1 to m."""
        return _ImputedFrames(self._record)

    @property
    @copy_only(_PASS_BACK)
    def method(self) -> pd.Series:
        """Each block's method; empty where nothing is imputed."""
        methods = self._record.outline.method
        return pd.Series(list(methods.values()), label_index(methods), dtype=object)

    @property
    @copy_only(_PASS_BACK)
    def predictor_matrix(self) -> pd.DataFrame:
        """The predictor codes in force, with the targets in rows."""
        outline, columns = self._record.outline, self._record.data.columns
        return pd.DataFrame(outline.predictor_matrix.copy(), label_index(outline.blocks), columns)

    @property
    @copy_only(_PASS_BACK)
    def visit_sequence(self) -> list[Hashable]:
        return list(self._record.outline.visit_sequence)

    @property
    @copy_only(_PASS_BACK)
    def blocks(self) -> dict[Hashable, list[Hashable]]:
        return {name: list(members) for name, members in self._record.outline.blocks.items()}

    @property
    @copy_only(_PASS_BACK)
    def formulas(self) -> dict[Hashable, str]:
        """The formulas of the blocks that have one."""
        return dict(self._record.outline.formulas)

    @property
    @copy_only(_PASS_BACK)
    def blots(self) -> dict[Hashable, Any]:
        return {name: dict(own) for name, own in items(self._record.settings.blots, "blots")}

    @property
    @copy_only(_PASS_BACK)
    def post(self) -> dict[Hashable, Any]:
        return dict(items(self._record.settings.post, "post"))

    @property
    @copy_only(_PASS_BACK)
    def where(self) -> pd.DataFrame:
        """The mask of cells that were asked for."""
        return make_where(self._record.data, self._record.settings.where)

    @property
    @copy_only(_PASS_BACK)
    def ignore(self) -> pd.Series:
        """The mask of rows that train no model."""
        data = self._record.data
        return pd.Series(ignored_rows(data, self._record.settings.ignore), data.index, copy=True)

    @property
    @copy_only(_NAME_IT)
    def chain_mean(self) -> pd.DataFrame:
        """The mean of each column's imputed cells by iteration and chain; levels count from 1."""
        return self._trace(0)

    @property
    @copy_only(_NAME_IT)
    def chain_var(self) -> pd.DataFrame:
        """The sample variance of each column's imputed cells by iteration and chain."""
        return self._trace(1)

    def _trace(self, moment: int) -> pd.DataFrame:
        record = self._record
        moments = {label: record.moments_of(label, record.iteration) for label in record.moments}
        numbers = [range(1, self.iteration + 1), range(1, self.m + 1)]
        index = pd.MultiIndex.from_product(numbers, names=["iteration", ".imp"])
        arrays = [values[moment].flatten() for values in moments.values()]
        return frame_of(arrays, index, label_index(moments))

    @property
    @copy_only(_NAME_IT)
    def logged_events(self) -> pd.DataFrame:
        """What fcs changed or noticed: iteration, imputation, column, method and message."""
        return pd.DataFrame([event[:5] for event in self._record.events], columns=Event._fields[:5])

    @names_keywords
    def complete(
        self,
        action: Action = 1,
        include: bool = False,
        mild: bool = False,
        order: str = "last",
        columns: Columns | None = None,
    ) -> Any:
        """Return completed data, as fresh tables of the kind and with the types of the original.

        `action` is an imputation's number (0 is the original), several numbers to stack, or:

        - "all": a list of frames, as is any action with `mild`;
        - "long": stacked, with ``.imp`` and ``.id`` (the index), which `order` puts "first" or
          "last";
        - "stacked": the same without them;
        - "broad": side by side as a.1, b.1, a.2, b.2; "repeated": as a.1, a.2, b.1, b.2.

        `include` puts the original in front, and `columns` keeps only those.
        """
        data = self._record.data
        positions = None if columns is None else Labels(data).positions(columns, "columns")
        completer = Completer(data, self._record.imputed, self.m, self._record.flavour, positions)
        return completer.layout(action, include, mild, order)

    def to_pandas(self) -> "Mids":
        """Return the same imputations, completing to pandas whatever kind the data was."""
        if self._record.flavour == PANDAS:
            return self
        return Mids(dataclasses.replace(self._record, flavour=PANDAS))

    def __iter__(self) -> Iterator[Any]:
        return (self.complete(number) for number in range(1, self.m + 1))

    def __len__(self) -> int:
        return self.m

    @names_keywords
    def iterate(
        self,
        maxit: int | str = 1,
        *,
        n_jobs: int | None = None,
        device: str = "cpu",
        executor: "Executor | Client | None" = None,
        print_flag: bool = True,
    ) -> "Mids":
        """Return the run after `maxit` more iterations, exactly as if it had never stopped.

        With "auto" it goes on until the chains mix, as `mice` does.
        """
        check_maxit(maxit, self.m)
        engine = engine_for(n_jobs, device, executor)
        return Mids(resume(self._record, maxit, engine, print_flag))

    @names_keywords
    def with_(
        self,
        model: "Analysis | Callable[[pd.DataFrame], Any]",
        *,
        n_jobs: int | None = None,
        executor: "Executor | Client | None" = None,
    ) -> "fcs.Mira":
        """Fit `model` to each completed table; see `fcs.with_`."""
        return fcs.with_(self, model, n_jobs, executor=executor)

    @names_keywords
    def impute(
        self,
        new_rows: TableLike,
        *,
        seed: Seed = None,
        maxit: int | None = None,
        unseen: str = "keep",
        point: bool = False,
    ) -> "Mids":
        """Impute `new_rows` from this run's models, once for each of its imputations.

        Each chain's models are fitted once, to its completed training table, and kept while this
        run lives; columns that were complete get one too. New rows then iterate over those fixed
        models, so unlike in ``mice.mids(newdata=)`` they neither refit them nor see each other.

        Parameters
        ----------
        new_rows
            A table with the training columns, in any order; further columns are carried through.
        seed
            A row's noise follows from the seed, the row's values and its index label, so it is the
            same alone as in a batch, and differs from row to row of a stream of calls.
        maxit
            The number of iterations: by default that of the run, and at least 5 (10 for `point`).
        unseen
            What to do with a level that the training rows never had: "keep" it, and let each chain
            give it the effects of a random other level; raise an "error"; or treat it as "missing".
        point
            Return one table of means and commonest levels instead. It serves prediction, and would
            make any inference overconfident.
        """
        from fcs.results.new_rows import impute

        return impute(self, new_rows, seed, maxit, unseen, point)

    @names_keywords
    def plot(
        self, columns: Columns | None = None, *, figure: "FigureBase | None" = None
    ) -> "FigureBase":
        """Draw the chains' traces, and return the figure; see `fcs.traceplot`."""
        return fcs.traceplot(self, columns, figure=figure)

    @names_keywords
    def report(
        self,
        path: FilePath,
        pooled: "fcs.Mipo | fcs.Mira | Mapping[Any, fcs.Mipo | fcs.Mira] | None" = None,
        *,
        title: str = "Multiple imputation report",
        columns: Columns | None = None,
        conf_level: float = 0.95,
        exponentiate: bool = False,
        row_details: bool = False,
    ) -> Path:
        """Write the run as one HTML page that needs no other file and no network; return its path.

        Parameters
        ----------
        pooled
            The result of `pool` or `with_` for these imputations, or a dict of them by heading.
        columns
            The columns to plot; by default the 60 with the most imputed cells.
        conf_level, exponentiate
            As in `Mipo.summary`.
        row_details
            Whether to show what could reveal one row: the values and row labels in warnings, and
            the plots of columns with fewer than 5 observed or imputed cells.
        """
        return fcs.diagnostics.write_report(
            self, path, pooled, title, columns, conf_level, exponentiate, row_details
        )

    def save(self, path: FilePath) -> None:
        """Write the run to one file, without pickle, for `fcs.load`.

        The file is replaced in one step, so a failure leaves the old one.
        """
        from fcs.io.runs import save

        save(self._record, path)

    @names_keywords
    def export(self, path: FilePath, convention: str | None = None) -> None:
        """Write the original and every imputation, stacked, for another program or `as_mids`.

        The name's ending chooses the format: .rds (R), .dta (Stata), .sav (SPSS), .parquet or
        .csv. The last two hold one completed table at a time. `convention` names the two key
        columns: "r" (``.imp``, ``.id``), "stata" (``_mj``, ``_mi``) or "spss" (``Imputation_``,
        ``Id_``). It follows the format, and is otherwise "r".
        """
        from fcs.io.writing import export

        export(self._record, path, convention)

    def filter(self, condition: RowRule) -> "Mids":
        """Keep some rows; see `fcs.filter`."""
        return fcs.filter(self, condition)

    def assign(self, columns: Mapping[Any, RowRule] | None = None, /, **named: RowRule) -> "Mids":
        """Add or replace columns, computed in each completed table and in the original.

        Each is an R expression, a function of the table, or values that all tables share.
        """
        from fcs.results.combining import assign

        return assign(self, dict([*items(columns, "assign"), *named.items()]))

    def _headline(self) -> str:
        rows, columns = self._record.data.shape
        events = len(self._record.events)
        return (
            f"Mids: {self.m} imputations of {rows:,} rows × {columns:,} columns, after "
            f"{self.iteration} iterations" + (f"; {events:,} logged events" if events else "")
        )

    def _overview(self) -> pd.DataFrame:
        record, outline = self._record, self._record.outline
        models = {}
        for codes, name in zip(outline.predictor_matrix, outline.blocks, strict=True):
            method, members = outline.method[name], outline.blocks[name]
            used = int(np.count_nonzero(codes)) - (len(members) > 1)
            is_model = method != "" and not is_passive(method)
            models.update(dict.fromkeys(members, (method_name(method), max(used, 0) * is_model)))
        sizes = {label: len(cells.rows) for label, cells in record.imputed.items()}
        rows = [
            (missing, sizes.get(label, 0), *models.get(label, ("", 0)))
            for label, missing in self.nmis.items()
        ]
        return pd.DataFrame(
            rows, record.data.columns, ["missing", "imputed", "method", "predictors"]
        )

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self._overview()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._headline())}</p>{self._overview().to_html(max_rows=60)}"


def record_of(imp: Mids) -> Record:
    """What `imp` holds. This is how the rest of fcs reads a run, without copies."""
    return imp._record


class _ImputedFrames(Mapping[Hashable, pd.DataFrame]):
    def __init__(self, record: Record) -> None:
        self._record = record

    def __getitem__(self, label: Hashable) -> pd.DataFrame:
        refuse_edit("imp", _EDIT_VALUES)
        series, m = self._record.data[label], self._record.m
        nothing = Imputed(np.arange(0), [series.array[:0]] * m)
        cells = self._record.imputed.get(label, nothing)
        arrays = [values.copy() for values in cells.values]
        return frame_of(arrays, series.index[cells.rows], pd.RangeIndex(1, m + 1))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._record.data.columns)

    def __len__(self) -> int:
        return self._record.data.shape[1]

    def __repr__(self) -> str:
        return "\n\n".join(f"{label}\n{self[label]}" for label in self._record.imputed)
