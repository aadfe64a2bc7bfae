"""`with_`: one analysis, repeated on every completed table."""

import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd

from fcs.errors import FcsTypeError, HeldWarning
from fcs.inference.pooling.imputations import Imputations, as_imputations, original
from fcs.inference.pooling.mira import Mira
from fcs.inference.pooling.reporting import Report
from fcs.models.analysis.base import Analysis
from fcs.results.partitioned import is_partitioned
from fcs.signatures import names_keywords
from fcs.threads import single_threaded_blas, thread_count

# On fewer rows a fit is mostly Python, which threads only take turns at.
_ROWS_FOR_THREADS = 20_000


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
        small = n_jobs is None and len(original(source)) < _ROWS_FOR_THREADS
        with single_threaded_blas():
            fits = _fit_built_in(source, model, 1 if small else workers, executor)
        return Mira(fits, repr(model), source)
    if not callable(model) or (isinstance(model, type) and issubclass(model, Analysis)):
        raise FcsTypeError(
            "with_() takes a model such as fcs.lm('y ~ x'), or a function of one completed "
            f"table, not this {type(model).__name__}."
        )
    report = Report(source.m)
    results = _each(source, None, model, 1 if n_jobs is None else workers, executor, report)
    report.warn()
    return Mira(results, imp=source)


def _fit_built_in(source: Imputations, model: Analysis, workers: int, executor: Any) -> list[Any]:
    columns = list(model.columns(original(source).columns))
    prepared = model.prepare(source.complete(k + 1, columns=columns) for k in range(source.m))
    report = Report(source.m)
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
    report: Report,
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
    source: Imputations, columns: list[Hashable] | None, analyse: Any, report: Report, k: int
) -> Any:
    with report.imputation(k):
        return analyse(source.complete(k, columns=columns))


def _some(
    columns: list[Hashable] | None, analyse: Any, numbers: range, source: Imputations
) -> tuple[list[Any], dict[int, list[HeldWarning]]]:
    """One worker's share of the results, and the warnings that it held back."""
    report = Report(source.m)
    with single_threaded_blas():
        return [_one(source, columns, analyse, report, k) for k in numbers], report.held
