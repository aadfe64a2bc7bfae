"""`with_` repeats one analysis on every completed table, and `Mira` holds the results.

The sources of such tables come first, then the errors and warnings of a task run on each of them.
"""

import functools
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from numbers import Integral
from typing import (
    TYPE_CHECKING,
    Any,
    Protocol,
    TypeAlias,
    TypeGuard,
    TypeVar,
    cast,
    runtime_checkable,
)

import numpy as np
import pandas as pd

from fcs.data.arguments import TableLike
from fcs.data.frames import is_table, to_pandas
from fcs.errors import (
    FcsTypeError,
    FcsValueError,
    FcsWarning,
    HeldWarning,
    hold_warnings,
    listed,
    names_keywords,
    warn,
)
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import Estimates, estimates_of
from fcs.inference.pooling.rules import TotalVariance
from fcs.models.analysis.base import Analysis
from fcs.results.partitioned import is_partitioned, not_on_partitions
from fcs.threads import single_threaded_blas, thread_count

if TYPE_CHECKING:
    from distributed import Client

    from fcs.inference.pooling.mipo import Mipo
    from fcs.results.mids import Mids
    from fcs.results.partitioned_mids import PartitionedMids

T = TypeVar("T")

Fits: TypeAlias = Iterable[object]
"""The result of `with_`, or one fit for each imputation in a list or a dict."""

# On fewer rows a fit is mostly Python, which threads only take turns at.
_ROWS_FOR_THREADS = 20_000
# Figures differ from one imputation to the next, but a quoted label is part of the cause.
_FIGURE = re.compile(r"""('[^']*'|"[^"]*")|(?<![\w.])-?\d[\d.]*(?:e[-+]?\d+)?""")


@runtime_checkable
class Imputations(Protocol):
    """What analysis needs of a `Mids`."""

    @property
    def m(self) -> int:
        """The number of imputations."""

    @property
    def data(self) -> pd.DataFrame:
        """A table with the columns and rows of every completed one."""

    def complete(self, k: int, /, *, columns: list[Hashable] | None = None) -> Any:
        """Return a fresh DataFrame of imputation `k`, from 1 to m, with all or some columns."""


ImputationsLike: TypeAlias = Imputations | Iterable[TableLike] | Mapping[Any, TableLike]
"""The result of `mice`, or the completed tables in a list or a dict."""


class _Tables:
    """Completed tables that the caller already holds."""

    def __init__(self, tables: list[pd.DataFrame]) -> None:
        self.tables, self.m, self.data = tables, len(tables), tables[0]
        for k, table in enumerate(tables, 1):
            if table.columns.has_duplicates:
                repeated = listed(table.columns[table.columns.duplicated()])
                raise FcsValueError(f"Table {k} has several columns {repeated}. Rename them.")
            if odd := set(table.columns) ^ set(self.data.columns):
                raise FcsValueError(
                    f"Tables 1 and {k} differ in the columns {listed(odd)}. "
                    "Give every completed table the same columns."
                )

    def complete(self, k: int, /, *, columns: list[Hashable] | None = None) -> pd.DataFrame:
        table = self.tables[k - 1]
        if columns is None:
            return table.copy()
        positions = {label: j for j, label in enumerate(table.columns)}
        return table.take([positions[label] for label in columns], axis=1)


def _is_mids(given: object) -> TypeGuard["Mids"]:
    # Importing Mids would load Numba, which tables and fits from elsewhere do not need.
    return isinstance(given, getattr(sys.modules.get("fcs.results.mids"), "Mids", ()))


def incomplete_data(source: Imputations) -> pd.DataFrame:
    """Return ``source.data`` to be read only, without the copy that a `Mids` makes."""
    if not _is_mids(source):
        return source.data
    from fcs.results.mids import record_of

    return record_of(source).data


def _is_matrix(table: object) -> bool:
    return isinstance(table, np.ndarray) and table.ndim == 2


def as_imputations(imp: object) -> Imputations:
    """Accept a `Mids`, or completed tables in a list or the like. Either completes to pandas."""
    if is_partitioned(imp):
        raise FcsTypeError(not_on_partitions("This analysis"))
    if _is_mids(imp):
        return imp.to_pandas()
    if not is_table(imp) and isinstance(imp, Imputations):
        return imp
    if not is_table(imp) and isinstance(imp, Iterable):
        tables = list(imp.values() if isinstance(imp, Mapping) else imp)
        if tables and all(is_table(table) or _is_matrix(table) for table in tables):
            return _Tables([to_pandas(table)[0] for table in tables])
    raise FcsTypeError(
        "Expected the result of fcs.mice(), or a list of completed DataFrames, not this "
        f"{type(imp).__name__}. For imputations stacked in one table use fcs.as_mids()."
    )


def run_on_imputation(task: Callable[[int], T], m: int, k: int) -> tuple[T, list[HeldWarning]]:
    """Return ``task(k)`` and its warnings, held back. An error names imputation `k` of `m`."""
    held: list[HeldWarning] = []
    try:
        with hold_warnings(held):
            return task(k), held
    except Exception as error:
        # The error keeps its type, so that the caller's `except` still works.
        if error.args == (str(error),) and type(error).__str__ is Exception.__str__:
            error.args = (f"Imputation {k} of {m}: {error}",)
        else:
            error.add_note(f"This happened in imputation {k} of {m}.")
        raise


def gather_results(runs: Sequence[tuple[T, list[HeldWarning]]]) -> list[T]:
    """Return the m results, and give each distinct warning once, naming its imputations."""
    causes: dict[tuple[type, str], dict[int, HeldWarning]] = {}
    for k, (_, own) in enumerate(runs, 1):
        for held in own:
            cause = type(held.warning), _FIGURE.sub(r"\1", str(held.warning))
            causes.setdefault(cause, {}).setdefault(k, held)
    for alike in causes.values():
        which = f"imputation{'s' * (len(alike) > 1)} {listed(alike)} of {len(runs)}"
        _repeat(alike[min(alike)], "every imputation" if len(alike) == len(runs) else which)
    return [result for result, _ in runs]


def map_imputations(task: Callable[[int], T], m: int) -> list[T]:
    """Return ``task(k)`` for k from 1 to m, with errors and warnings that name the imputation."""
    return gather_results([run_on_imputation(task, m, k) for k in range(1, m + 1)])


def _repeat(held: HeldWarning, where: str) -> None:
    warning, text = held.warning, f"{held.warning} (In {where}.)"
    if type(warning) is FcsWarning:
        warn(text)
        return
    warning.args = (text,)
    # The caller's filters may select by module.
    modules = sys.modules.copy().items()
    files = {getattr(one, "__dict__", {}).get("__file__"): name for name, one in modules}
    module = files.get(held.filename, "__main__")
    warnings.warn_explicit(warning, type(warning), held.filename, held.lineno, module)


class Mira(Displayed, Sequence[Any]):
    """One result for each imputation: what `with_` returns. ``Mira(fits)`` is R's ``as.mira``.

    It is a sequence, indexed from 0 like the list `analyses`; `getfit` counts from 1.

    Attributes
    ----------
    analyses
        The m results.
    call
        The built-in model that was fitted, as text, or None.
    imp
        The imputations that were analysed, if known, which likelihood tests read again. They
        are left out of a pickle.
    """

    def __init__(
        self, analyses: Fits, call: str | None = None, imp: Imputations | None = None
    ) -> None:
        if isinstance(analyses, Imputations):
            raise FcsTypeError(
                "These are imputations, not fits. Analyse them first, as in "
                "fcs.pool(fcs.with_(imp, fcs.lm('y ~ x')))."
            )
        if not isinstance(analyses, Iterable) or isinstance(analyses, pd.DataFrame | str):
            raise FcsTypeError(
                "Expected the result of fcs.with_(), or a list with one fit for each imputation, "
                f"not one {type(analyses).__name__}. A table of estimates goes to fcs.pool_table()."
            )
        self.analyses: list[Any] = list(
            analyses.values() if isinstance(analyses, Mapping) else analyses
        )
        self.call, self.imp = call, imp

    @property
    def m(self) -> int:
        """The number of imputations."""
        return len(self.analyses)

    def __len__(self) -> int:
        return self.m

    def __getitem__(self, position: int | slice) -> Any:
        return self.analyses[position]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "imp": None}

    def getfit(self, i: int | None = None) -> Any:
        """Return the result of imputation `i`, from 1 to m, or else the list of all."""
        if i is None:
            return list(self.analyses)
        if not isinstance(i, Integral) or not 1 <= i <= self.m:
            raise FcsValueError(f"Imputations count from 1 to {self.m}; there is no {i!r}.")
        return self.analyses[i - 1]

    def estimates(self) -> list[Estimates]:
        """Return each fit as its adapter sees it."""
        estimates = map_imputations(lambda k: estimates_of(self[k - 1]), self.m)
        if len({id(fit) for fit in self.analyses}) < self.m:
            raise FcsValueError(
                f"The same {type(self[0]).__name__} object stands for several imputations, so "
                "these are one fit. Make a new model inside the function, as in "
                "lambda d: CoxPHFitter().fit(d, ...)."
            )
        return estimates

    @names_keywords
    def pool(
        self,
        dfcom: float | None = None,
        rule: str = "rubin1987",
        custom_t: TotalVariance | None = None,
    ) -> "Mipo":
        """Pool the fits; see `fcs.pool`."""
        from fcs.inference.pooling.combining import pool

        return pool(self, dfcom, rule, custom_t)

    def tidy(self) -> pd.DataFrame:
        """Return ``.imp``, ``term``, ``estimate`` and ``std.error`` of every fit, stacked.

        The complete-data degrees of freedom follow, for `pool_table`: ``df`` where each term has
        its own, and otherwise ``df.residual``.
        """
        estimates = self.estimates()
        name = "df" if any(one.term_df for one in estimates) else "df.residual"
        tables = {
            k: one.table().assign(**{name: one.df_by_term().values()})
            for k, one in enumerate(estimates, 1)
        }
        return pd.concat(tables, names=[".imp"]).reset_index()

    def glance(self) -> pd.DataFrame:
        """Return a row for each imputation: ``nobs``, ``df.residual`` and the fit's figures."""
        return glance_of(self.estimates())

    def _display(self) -> tuple[str, pd.DataFrame | None]:
        kind = self.call or ", ".join(dict.fromkeys(type(fit).__name__ for fit in self.analyses))
        heading = f"Mira: {self.m} analyses, {kind}"
        try:
            with hold_warnings([]):  # Printing neither warns nor fails.
                columns = {k: estimates_of(fit).coefficients for k, fit in enumerate(self[:8], 1)}
                table = pd.concat(columns, axis=1, names=[".imp"], sort=False)
        except Exception:
            return heading, None
        return heading + ". Estimates" + " of the first 8" * (self.m > 8) + ":", table


def as_mira(fits: Any) -> Mira:
    """Accept a `Mira`, or fits in a list or the like."""
    return fits if isinstance(fits, Mira) else Mira(fits)


def glance_of(estimates: Sequence[Estimates]) -> pd.DataFrame:
    """Tabulate the figures of each fit."""
    rows = [{"nobs": one.nobs, "df.residual": one.dfcom, **one.figures} for one in estimates]
    return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name=".imp"), dtype=float)


@names_keywords
def with_(
    imp: "ImputationsLike | PartitionedMids",
    model: Analysis | Callable[[pd.DataFrame], Any],
    n_jobs: int | None = None,
    *,
    executor: "Executor | Client | None" = None,
) -> Mira:
    """Fit `model` to each completed table.

    Parameters
    ----------
    imp
        The result of `mice`, or a list of completed DataFrames.
    model
        ``fcs.lm(...)`` or one of its kin, or any function of a DataFrame. A function gets a
        fresh table that it may change. A built-in model has its levels and its data-dependent
        bases fixed once for all imputations.
    n_jobs
        Threads, each holding one completed table at a time. By default built-in models use
        the cores available on large tables, and functions run one after another.
    executor
        A Dask client or a `concurrent.futures` executor, whose workers share the imputations.
        Those of a Dask frame are always analysed on their own cluster, by `lm` or `glm`.

    An error keeps its type and names the imputation. Each distinct warning is given once.
    """
    if is_partitioned(imp):
        from fcs.inference.pooling.partitions import with_partitions

        with single_threaded_blas():
            return with_partitions(cast("PartitionedMids", imp), model)
    source = as_imputations(imp)
    workers = min(thread_count(n_jobs), source.m)
    if isinstance(model, Analysis):
        data = incomplete_data(source)
        workers = 1 if n_jobs is None and len(data) < _ROWS_FOR_THREADS else workers
        with single_threaded_blas():
            columns = list(model.columns(data.columns))
            tables = (source.complete(k + 1, columns=columns) for k in range(source.m))
            fits = _analyse_all(model.prepare(tables), columns, source, workers, executor)
            return Mira(fits, repr(model), source)
    if not callable(model) or (isinstance(model, type) and issubclass(model, Analysis)):
        raise FcsTypeError(
            "with_() takes a model such as fcs.lm('y ~ x'), or a function of one completed "
            f"table, not this {type(model).__name__}."
        )
    workers = 1 if n_jobs is None else workers
    return Mira(_analyse_all(model, None, source, workers, executor), imp=source)


def _analyse_all(
    analyse: Callable[[pd.DataFrame], Any],
    columns: list[Hashable] | None,
    source: Imputations,
    workers: int,
    executor: Any,
) -> list[Any]:
    """Analyse every completed table: in this thread, in `workers` threads, or on `executor`."""
    numbers, one = range(1, source.m + 1), functools.partial(_analyse_one, analyse, columns)
    if executor is not None:
        from fcs.engine.executors import WorkerPool

        pool = WorkerPool(executor)
        jobs = [functools.partial(_run_share, one, numbers[own]) for own in pool.shares(source.m)]
        with hold_warnings(None):
            runs = [run for share in pool.run(source, jobs) for run in share]
    elif workers == 1:
        runs = [one(source, k) for k in numbers]
    else:
        with single_threaded_blas(), hold_warnings(None), ThreadPoolExecutor(workers) as threads:
            runs = list(threads.map(functools.partial(one, source), numbers))
    return gather_results(runs)


def _analyse_one(
    analyse: Any, columns: list[Hashable] | None, source: Imputations, k: int
) -> tuple[Any, list[HeldWarning]]:
    return run_on_imputation(lambda k: analyse(source.complete(k, columns=columns)), source.m, k)


def _run_share(one: Callable[..., Any], numbers: range, source: Imputations) -> list[Any]:
    with single_threaded_blas():
        return [one(source, k) for k in numbers]
