"""`mice`, and the function forms of what a `Mids` does."""

import dataclasses
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from fcs.data.arguments import Columns, FilePath, RowValues, Seed, TableLike, check_count
from fcs.data.columns import check_frame
from fcs.data.frames import PANDAS, is_table, private_copy, to_pandas, with_plain_gaps
from fcs.engine.capacity import (
    CHAIN_BYTES,
    check_capacity,
    check_memory,
    check_width,
    naming_the_cure,
)
from fcs.engine.plan.arguments import (
    DEFAULT_METHODS,
    BlocksLike,
    PredictorMatrix,
    Settings,
    WhereLike,
    columns_like,
)
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.checks import check_rule_levels
from fcs.engine.plan.choices import MethodLike
from fcs.engine.plan.rules import Limit, Passive
from fcs.engine.plan.steps import Plan
from fcs.engine.record import Record
from fcs.errors import FcsTypeError, names_keywords
from fcs.results.mids import Action, Mids
from fcs.results.partitioned import is_dask_frame, is_partitioned, not_on_partitions
from fcs.results.running import announce, engine_for, run_until
from fcs.results.stopping import AUTO, LIMIT, check_maxit

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client

    from fcs.models.analysis.base import Analysis

T = TypeVar("T")

ByColumn: TypeAlias = Mapping[Any, T] | pd.Series
"""A dict or Series from the labels of some columns, or the names of blocks."""

ColumnMethod: TypeAlias = MethodLike | Passive | None
"""A method, a passive rule, or for neither None or the empty string."""

Methods: TypeAlias = MethodLike | Sequence[ColumnMethod] | ByColumn[ColumnMethod]
"""One method for all columns, a list with one each, or those of some columns."""


def mice(
    data: TableLike,
    m: int = 5,
    method: Methods | None = None,
    predictor_matrix: PredictorMatrix | None = None,
    *,
    ignore: RowValues | None = None,
    where: WhereLike | None = None,
    blocks: BlocksLike | None = None,
    visit_sequence: str | Sequence[Hashable] | None = None,
    formulas: str | Sequence[str] | ByColumn[str] | None = None,
    blots: ByColumn[Mapping[str, object]] | None = None,
    post: ByColumn[Callable[..., RowValues] | None] | None = None,
    default_method: Sequence[MethodLike | None] = DEFAULT_METHODS,
    maxit: int | str = 5,
    print_flag: bool = True,
    seed: Seed = None,
    data_init: TableLike | None = None,
    only_if: ByColumn[tuple[str | Passive, object]] | None = None,
    bounds: ByColumn[tuple[Limit | Hashable, Limit | Hashable]] | None = None,
    by: Columns | None = None,
    weights: Hashable | RowValues | None = None,
    substantive: "Analysis | None" = None,
    n_jobs: int | None = None,
    device: str = "cpu",
    executor: "Executor | Client | None" = None,
    checkpoint: FilePath | None = None,
    **options: object,
) -> Mids:
    """Impute the missing values of `data` `m` times, by chained equations (van Buuren 2007).

    Parameters
    ----------
    data
        A pandas, Polars or Arrow table or a 2-D array, which is never changed. Completed tables
        are of the same kind. A Dask frame is imputed where its partitions are.
    m, maxit
        The number of imputations, and of iterations for each; ``maxit=0`` is a dry run, and
        ``maxit="auto"`` iterates until the chains mix, or warns after 200 iterations.
    method
        A name, function or `Method` for all columns, a list with one each, or a dict or Series
        for some. ``""`` leaves a column as it is; ``"~ expression"`` or `passive` derives it.
    predictor_matrix
        Codes with the targets in rows; see `make_predictor_matrix` and `quickpred`.
    ignore
        A mask of rows that are imputed but train no model.
    where
        A mask of the cells to impute, or "missing", "observed", "all" or "none".
    blocks
        Groups of columns that share a method and predictors: a list of lists, or a dict.
    visit_sequence
        Names in the order of their visits, or "roman", "arabic", "monotone" or "revmonotone".
    formulas
        Models as R formulas, such as ``["y ~ x * z + I(x^2)"]``.
    blots
        Options for one column's method: ``{"y": {"donors": 10}}``.
    post
        By column, a function ``(values)`` or ``(values, rows)`` that edits each new imputation.
    default_method
        The methods for numeric, binary, unordered and ordered columns.
    print_flag
        Whether a long run shows a progress bar.
    seed
        A whole number that makes the run repeatable.
    data_init
        A frame of starting values for all chains.
    only_if
        By column, a condition and the value where it fails: ``{"cigs": ("smoker == 'yes'", 0)}``.
    bounds
        By column, a lower and an upper limit: each a value, a column's name or None.
    by
        A complete column, or several, within whose groups all models are fitted.
    weights
        Sampling weights for the models: a column's name, or a number for each row.
    substantive
        An `lm`, `glm` or `coxph` model that the imputations must be compatible with (SMC-FCS).
    n_jobs
        The most threads to use; by default the cores available. It never changes the result.
    checkpoint
        A file in which the run saves itself as it goes. The same call resumes from it.
    device
        "cpu", or "cuda" for a GPU through CuPy.
    executor
        A Dask client or a `concurrent.futures` executor, whose workers share the chains, each with
        `n_jobs` threads or one. It never changes the result.
    **options
        Options for every method that takes them, such as ``donors=10``.
    """
    check_count("m", m)
    check_maxit(maxit, m)
    is_seeded = seed is not None
    engine, seed = engine_for(n_jobs, device, executor), resolve_seed(seed)
    settings = Settings(
        method=method,
        predictor_matrix=predictor_matrix,
        ignore=ignore,
        where=where,
        blocks=blocks,
        visit_sequence=visit_sequence,
        formulas=formulas,
        blots=blots,
        post=post,
        default_method=default_method,
        only_if=only_if,
        bounds=bounds,
        by=by,
        weights=weights,
        substantive=substantive,
        options=options,
    )
    if is_dask_frame(data):
        from fcs.results.partitioned_mids import mice_on_partitions

        check_memory(CHAIN_BYTES * int(m), f"A run with m={m}", "Use a smaller m.")
        others = {"data_init": data_init, "checkpoint": checkpoint}
        others["device"] = None if device == "cpu" else device
        run = m, maxit, seed, print_flag, executor
        return mice_on_partitions(data, settings, *run, others)  # type: ignore[return-value]
    data, flavour = to_pandas(data)
    data = with_plain_gaps(check_frame(data)).copy(deep=False)
    if is_table(where):
        settings = dataclasses.replace(settings, where=labelled(where, data))
    check_width(data, settings)
    with naming_the_cure():
        plan = build_plan(data, settings)
    # The engine checks the models, where it fits them.
    check_capacity(dataclasses.replace(plan, sweep=()), m)
    check_rule_levels(plan, settings)
    known = {} if data_init is None else _given_starts(plan, labelled(data_init, data))
    announce(plan.events)
    memory: list[Any] = [{} for _ in range(m)]
    record = Record(
        data,
        settings,
        plan.outline,
        seed,
        memory,
        is_started=bool(known),
        events=plan.events,
        flavour=flavour,
    )
    with ExitStack() as held:
        save = reached = None
        if checkpoint is not None:
            from fcs.io.checkpoints import Checkpoint

            is_auto, given_seed = maxit == AUTO, seed if is_seeded else None
            file = Checkpoint(checkpoint, record, [int(m), given_seed, is_auto, known])
            held.enter_context(file.locked())
            save, reached = file.save, file.found(LIMIT if is_auto else int(maxit))
        with naming_the_cure():
            record = run_until(
                record, plan, maxit, engine, print_flag, starts=known, save=save, saved=reached
            )
    # The result's own copy of the data comes last, to take the place of the working table.
    return Mids(dataclasses.replace(record, data=private_copy(data) if flavour == PANDAS else data))


def labelled(given: Any, data: pd.DataFrame) -> Any:
    """Let a Polars or Arrow table match the columns of `data` by label, and its rows in order."""
    if isinstance(given, pd.DataFrame) or not is_table(given):
        return given
    frame = to_pandas(given)[0]
    return frame.set_axis(data.index) if len(frame) == len(data) else frame


def resolve_seed(seed: Any) -> int:
    if seed is None:
        return secrets.randbits(63)
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**63))
    check_count("seed", seed, least=0)
    return int(seed)


def _given_starts(plan: Plan, data_init: Any) -> dict[int, Any]:
    known = {}
    for slot, given in enumerate(columns_like(plan.data, data_init, "data_init")):
        if slot in plan.fields and len(rows := plan.fields[slot].rows):
            column = plan.columns[slot]
            numbers = column.encode(pd.Series(given).iloc[rows])
            finite = np.isfinite(numbers)
            known[slot] = [(rows[finite], column.conform(numbers[finite])[None])]
    return known


def check_mids(given: Any, taker: str) -> Mids:
    if is_partitioned(given):
        raise FcsTypeError(not_on_partitions(taker))
    if not isinstance(given, Mids):
        raise FcsTypeError(f"{taker} needs the result of fcs.mice, not {type(given).__name__}.")
    return given


@names_keywords
def complete(
    data: Mids,
    action: Action = 1,
    include: bool = False,
    mild: bool = False,
    order: str = "last",
    columns: Columns | None = None,
) -> Any:
    """Return completed data; see `Mids.complete`."""
    imp = data if is_partitioned(data) else check_mids(data, "complete")
    return imp.complete(action, include, mild, order, columns)


@names_keywords
def mice_mids(
    obj: Mids,
    maxit: int | str = 1,
    *,
    n_jobs: int | None = None,
    device: str = "cpu",
    executor: "Executor | Client | None" = None,
    print_flag: bool = True,
) -> Mids:
    """Continue a run; see `Mids.iterate`."""
    if is_partitioned(obj) and (device, executor) == ("cpu", None):
        return obj.iterate(maxit, print_flag=print_flag)
    return check_mids(obj, "mice_mids").iterate(
        maxit, n_jobs=n_jobs, device=device, executor=executor, print_flag=print_flag
    )
