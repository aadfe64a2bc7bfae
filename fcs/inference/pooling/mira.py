"""`with_` repeats one analysis on every completed table, and `Mira` holds the results."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import pandas as pd

from fcs.errors import FcsTypeError, FcsValueError, HeldWarning, hold_warnings, names_keywords
from fcs.inference.pooling.adapters import estimates_of
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import Estimates
from fcs.inference.pooling.imputations import (
    Imputations,
    ImputationsLike,
    as_imputations,
    gather_results,
    incomplete_data,
    map_imputations,
    run_on_imputation,
)
from fcs.inference.pooling.rules import TotalVariance
from fcs.models.analysis.base import Analysis
from fcs.results.partitioned import is_partitioned
from fcs.threads import single_threaded_blas, thread_count

if TYPE_CHECKING:
    from distributed import Client

    from fcs.inference.pooling.mipo import Mipo
    from fcs.results.partitioned_mids import PartitionedMids

Fits: TypeAlias = Iterable[object]
"""The result of `with_`, or one fit for each imputation in a list or a dict."""
# On fewer rows a fit is mostly Python, which threads only take turns at.
_ROWS_FOR_THREADS = 20_000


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
