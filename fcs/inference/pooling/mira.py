"""`with_` repeats one analysis on every completed table, and `Mira` holds the results."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd

from fcs.errors import FcsTypeError, FcsValueError, HeldWarning
from fcs.inference.pooling.adapters import estimates_of
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import Estimates
from fcs.inference.pooling.imputations import (
    Imputations,
    ImputationWarnings,
    as_imputations,
    incomplete_data,
)
from fcs.models.analysis.base import Analysis
from fcs.results.partitioned import is_partitioned
from fcs.signatures import names_keywords
from fcs.threads import single_threaded_blas, thread_count

if TYPE_CHECKING:
    from fcs.inference.pooling.mipo import Mipo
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
        self, analyses: Iterable[Any], call: str | None = None, imp: Imputations | None = None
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
        self.analyses = list(analyses.values() if isinstance(analyses, Mapping) else analyses)
        self.call, self.imp = call, imp

    @property
    def m(self) -> int:
        """The number of imputations."""
        return len(self.analyses)

    def __len__(self) -> int:
        return self.m

    def __getitem__(self, position: Any) -> Any:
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
        report, estimates = ImputationWarnings(self.m), []
        for k, fit in enumerate(self.analyses, 1):
            with report.imputation(k):
                estimates.append(estimates_of(fit))
        if len({id(fit) for fit in self.analyses}) < self.m:
            raise FcsValueError(
                f"The same {type(self[0]).__name__} object stands for several imputations, so "
                "these are one fit. Make a new model inside the function, as in "
                "lambda d: CoxPHFitter().fit(d, ...)."
            )
        report.warn()
        return estimates

    def pool(self, *args: Any, **options: Any) -> "Mipo":
        """Pool the fits; see `fcs.pool`."""
        from fcs.inference.pooling.combining import pool

        return pool(self, *args, **options)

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
            with ImputationWarnings(self.m).imputation(1):  # Printing neither warns nor fails.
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
    imp: Any,
    model: Analysis | Callable[[pd.DataFrame], Any],
    n_jobs: int | None = None,
    *,
    executor: Any = None,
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
            return with_partitions(imp, model)
    source = as_imputations(imp)
    workers = min(thread_count(n_jobs), source.m)
    if isinstance(model, Analysis):
        small = n_jobs is None and len(incomplete_data(source)) < _ROWS_FOR_THREADS
        with single_threaded_blas():
            fits = _fit_built_in(source, model, 1 if small else workers, executor)
        return Mira(fits, repr(model), source)
    if not callable(model) or (isinstance(model, type) and issubclass(model, Analysis)):
        raise FcsTypeError(
            "with_() takes a model such as fcs.lm('y ~ x'), or a function of one completed "
            f"table, not this {type(model).__name__}."
        )
    report = ImputationWarnings(source.m)
    results = _each(source, None, model, 1 if n_jobs is None else workers, executor, report)
    report.warn()
    return Mira(results, imp=source)


def _fit_built_in(source: Imputations, model: Analysis, workers: int, executor: Any) -> list[Any]:
    columns = list(model.columns(incomplete_data(source).columns))
    prepared = model.prepare(source.complete(k + 1, columns=columns) for k in range(source.m))
    report = ImputationWarnings(source.m)
    fits = _each(source, columns, prepared.fit, workers, executor, report)
    for k, fit in enumerate(fits, 1):
        report.note(k, fit.notes)
    report.warn()
    return fits


def _each(
    source: Imputations,
    columns: list[Hashable] | None,
    analyse: Callable[[pd.DataFrame], Any],
    workers: int,
    executor: Any,
    report: ImputationWarnings,
) -> list[Any]:
    one = functools.partial(_one, source, columns, analyse, report)
    numbers = range(1, source.m + 1)
    if executor is not None:
        from fcs.engine.executors import Crew

        crew, results = Crew(executor), []
        jobs = [
            functools.partial(_some, columns, analyse, numbers[own])
            for own in crew.shares(source.m)
        ]
        with report.among_threads():
            for own, held in crew.run(source, jobs):
                results += own
                report.held |= held
        return results
    if workers == 1:
        return [one(k) for k in numbers]
    with single_threaded_blas(), report.among_threads(), ThreadPoolExecutor(workers) as threads:
        return list(threads.map(one, numbers))


def _one(
    source: Imputations,
    columns: list[Hashable] | None,
    analyse: Any,
    report: ImputationWarnings,
    k: int,
) -> Any:
    with report.imputation(k):
        return analyse(source.complete(k, columns=columns))


def _some(
    columns: list[Hashable] | None, analyse: Any, numbers: range, source: Imputations
) -> tuple[list[Any], dict[int, list[HeldWarning]]]:
    """One worker's share of the results, and the warnings that it held back."""
    report = ImputationWarnings(source.m)
    with single_threaded_blas():
        return [_one(source, columns, analyse, report, k) for k in numbers], report.held
