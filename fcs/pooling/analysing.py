"""`with_`: one analysis, repeated on every completed table."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd

from fcs.analysis.base import Analysis
from fcs.errors import FcsTypeError
from fcs.pooling.imputations import Imputations, as_imputations
from fcs.pooling.mira import Mira
from fcs.pooling.reporting import Report
from fcs.signatures import names_keywords
from fcs.threads import single_threaded_blas, thread_count

# On fewer rows a fit is mostly Python, which threads only take turns at.
_ROWS_FOR_THREADS = 20_000


@names_keywords
def with_(
    imp: Any, model: Analysis | Callable[[pd.DataFrame], Any], n_jobs: int | None = None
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

    An error keeps its type and names the imputation. Each distinct warning is given once.
    """
    source = as_imputations(imp)
    workers = min(thread_count(n_jobs), source.m)
    if isinstance(model, Analysis):
        small = n_jobs is None and len(source.data) < _ROWS_FOR_THREADS
        with single_threaded_blas():
            fits = _fit_built_in(source, model, 1 if small else workers)
        return Mira(fits, repr(model), source)
    if not callable(model) or (isinstance(model, type) and issubclass(model, Analysis)):
        raise FcsTypeError(
            "with_() takes a model such as fcs.lm('y ~ x'), or a function of one completed "
            f"table, not this {type(model).__name__}."
        )
    report = Report(source.m)
    results = _each(source, None, model, 1 if n_jobs is None else workers, report)
    report.warn()
    return Mira(results, imp=source)


def _fit_built_in(source: Imputations, model: Analysis, workers: int) -> list[Any]:
    columns = list(model.columns(source.data.columns))
    prepared = model.prepare(source.complete(k + 1, columns=columns) for k in range(source.m))
    report = Report(source.m)
    fits = _each(source, columns, prepared.fit, workers, report)
    for k, fit in enumerate(fits, 1):
        report.note(k, fit.notes)
    report.warn()
    return fits


def _each(
    source: Imputations,
    columns: list[Hashable] | None,
    analyse: Callable[[pd.DataFrame], Any],
    workers: int,
    report: Report,
) -> list[Any]:
    def one(k: int) -> Any:
        with report.imputation(k):
            return analyse(source.complete(k, columns=columns))

    numbers = range(1, source.m + 1)
    if workers == 1:
        return [one(k) for k in numbers]
    with single_threaded_blas(), report.among_threads(), ThreadPoolExecutor(workers) as threads:
        return list(threads.map(one, numbers))
