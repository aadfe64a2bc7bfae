"""`mice` on a Dask frame, and its result."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import dask
import dask.dataframe as dd
import distributed
import pandas as pd

import fcs
from fcs.data.arguments import check_count
from fcs.engine.batch import chain_keys
from fcs.engine.completing import Completer
from fcs.engine.executors import is_client
from fcs.engine.partitions import planning, tasks
from fcs.engine.partitions.partition import Partition, PartitionState
from fcs.engine.partitions.sampler import Cluster, PartitionSampler
from fcs.engine.plan.arguments import Labels, Settings
from fcs.engine.plan.steps import Plan
from fcs.engine.record import Record
from fcs.errors import FcsTypeError, FcsValueError, names_keywords
from fcs.results.mids import Mids
from fcs.results.partitioned import not_on_partitions
from fcs.results.running import announce, run_until

_PARTITIONS = -7
_SHARED = (
    *("m", "iteration", "seed", "method", "predictor_matrix", "visit_sequence", "blocks"),
    *("formulas", "blots", "post", "chain_mean", "chain_var", "logged_events"),
)


class _Unavailable(FcsTypeError, AttributeError):
    """An attribute of `Mids` that would need all rows in one place."""


@dataclass(frozen=True, eq=False)
class _Layout:
    """The Dask frame, the numbers of its partitions that have rows, and its counts."""

    data: Any
    numbers: list[int]
    n_rows: int
    nmis: pd.Series


def mice_on_partitions(
    data: Any,
    settings: Settings,
    m: int,
    maxit: int | str,
    seed: int,
    show: bool,
    executor: Any,
    others: Mapping[str, Any],
) -> "PartitionedMids":
    """Impute a Dask frame where its partitions are. `others` are arguments that must be None."""
    planning.check_arguments(data, settings, others)
    _check_maxit(maxit)
    client = _client(executor)
    inputs = [_by_partition(given, data) for given in (data, settings.where, settings.ignore)]
    surveys = client.compute([dask.delayed(planning.survey)(*own) for own in _numbered(inputs)])
    if (found := tasks.merged(client, surveys, planning.joined)) is None:
        raise FcsValueError("The data is empty: none of its partitions has a row.")
    sizes = client.gather(tasks.each(client, "size", planning.size, surveys))
    del surveys
    rebaser, settings = planning.plan_from(found, settings)
    plan, keys = rebaser.first, chain_keys(seed, range(m), _PARTITIONS)
    announce(plan.events)
    (shared,) = tasks.each(client, "plan", functools.partial(_given, rebaser), [None])
    load = dask.delayed(Partition)
    partitions = client.compute(
        [load(shared, keys, sizes[own[0]], *own) for own in _numbered(inputs) if sizes[own[0]]]
    )
    cluster = Cluster(client, partitions, [(None, None)] * len(partitions), keys, found.counts[1])
    numbers = [number for number, size in enumerate(sizes) if size]
    layout = _Layout(data, numbers, found.n_rows, pd.Series(found.counts[0], plan.data.columns))
    memory: list[Any] = [{} for _ in range(m)]
    record = Record(plan.data, settings, plan.outline, seed, memory, events=plan.events)
    return PartitionedMids(record, plan, cluster, layout)._advance(int(maxit), show)


def _given(value: Any, _: None) -> Any:
    return value


def _check_maxit(maxit: Any) -> None:
    if isinstance(maxit, str):
        raise planning.refuse(f"maxit={maxit!r}", "Look at chain_mean, and go on with iterate.")
    check_count("maxit", maxit, least=0)


def _client(executor: Any) -> distributed.Client:
    if executor is None:
        try:
            return distributed.get_client()
        except ValueError:
            pass
    if not is_client(executor):
        raise FcsTypeError(
            "A Dask frame is imputed on a dask.distributed Client. Start one, or pass it as "
            "executor; or pass data.compute() if the table fits in memory."
        )
    return executor


def _by_partition(given: Any, data: Any) -> list[Any]:
    return given.to_delayed() if dask.is_dask_collection(given) else [given] * data.npartitions


def _numbered(inputs: Sequence[list[Any]]) -> Iterator[tuple[Any, ...]]:
    return zip(range(len(inputs[0])), *inputs, strict=True)


def _completed(
    columns: Sequence[int],
    k: int,
    long: str,
    partition: Partition,
    latest: tuple[PartitionState, Any],
) -> pd.DataFrame:
    return _laid_out(partition.completed(latest[0], k, columns), k, long)


def _laid_out(completer: Completer, k: int, long: str) -> pd.DataFrame:
    return completer.long([k], long) if long else completer.layout(k, False, False, "last")


class PartitionedMids:
    """The result of `mice` on a Dask frame. Rows and imputations stay on the cluster.

    It never changes, and lasts as long as its client. Like a `Mids` it has `m`, `iteration`,
    `seed`, `method`, `predictor_matrix`, `visit_sequence`, `chain_mean`, `chain_var` and
    `logged_events`.
    """

    def __init__(self, record: Record, plan: Plan, cluster: Cluster, layout: _Layout) -> None:
        self._sample, self._plan, self._cluster, self._layout = record, plan, cluster, layout

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED:
            return getattr(Mids(self._sample), name)
        if name.startswith("_") or not hasattr(Mids, name):
            raise AttributeError(f"'PartitionedMids' object has no attribute {name!r}")
        raise _Unavailable(not_on_partitions(name))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_SHARED]

    @property
    def data(self) -> Any:
        """The incomplete Dask frame."""
        return self._layout.data.copy()

    @property
    def nmis(self) -> pd.Series:
        """The number of missing values in each column."""
        return self._layout.nmis.copy()

    def _advance(self, maxit: int, show: bool) -> "PartitionedMids":
        sampler, counts = PartitionSampler(self._plan, self._cluster), self._layout.nmis.to_dict()
        record = run_until(
            self._sample, self._plan, maxit, lambda *_: nullcontext(sampler), show, counts=counts
        )
        return PartitionedMids(record, self._plan, sampler.cluster, self._layout)

    @names_keywords
    def iterate(self, maxit: int = 1, *, print_flag: bool = True) -> "PartitionedMids":
        """Return the run after `maxit` more iterations, exactly as if it had never stopped."""
        _check_maxit(maxit)
        return self._advance(maxit, print_flag) if maxit else self

    @names_keywords
    def complete(
        self,
        action: Any = 1,
        include: bool = False,
        mild: bool = False,
        order: str = "last",
        columns: Any = None,
    ) -> Any:
        """Return lazy Dask frames; see `Mids.complete`. "broad" and "repeated" are refused."""
        sample = self._sample.data
        at = (
            range(sample.shape[1])
            if columns is None
            else Labels(sample).positions(columns, "columns")
        )
        empty = Completer(sample.iloc[:0, list(at)], {}, self.m)
        layout, numbers = empty.asked(action, include, order)
        if layout in ("broad", "repeated"):
            raise planning.refuse(f"The layout {layout!r}", "Use 'long' or 'all'.")
        if mild or layout == "all":
            return [self._frame(at, [k], "", empty) for k in numbers]
        return self._frame(at, numbers, order if layout == "long" else "", empty)

    def _frame(self, at: Sequence[int], numbers: list[int], long: str, empty: Completer) -> Any:
        data, meta, parts = self._layout.data, _laid_out(empty, 0, long), []
        for k in numbers:
            own = [dask.delayed(meta)] * data.npartitions
            fill = dask.delayed(functools.partial(_completed, at, k, long))
            held = self._layout.numbers, self._cluster.partitions, self._cluster.states
            for number, partition, state in zip(*held, strict=True):
                own[number] = fill(partition, state)
            parts += own
        is_as_given = len(numbers) == 1 and not long and data.known_divisions
        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_delayed(
                parts, meta, data.divisions if is_as_given else None, verify_meta=False
            )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.complete("all"))

    def __len__(self) -> int:
        return self.m

    def with_(self, model: Any, **options: Any) -> "fcs.Mira":
        """Fit `fcs.lm` or `fcs.glm` to each completed table, without collecting its rows."""
        return fcs.with_(self, model, **options)

    def __repr__(self) -> str:
        layout, overview = self._layout, Mids(self._sample)._overview()
        return (
            f"PartitionedMids: {self.m} imputations of {layout.n_rows:,} rows × {len(overview):,} "
            f"columns in {layout.data.npartitions:,} partitions, after {self.iteration} iterations"
            f"\n{overview.drop(columns='imputed').assign(missing=layout.nmis)}"
        )


def map_partitions(
    imp: PartitionedMids,
    name: str,
    job: Callable[[pd.DataFrame], Any],
    k: int,
    columns: Sequence[Hashable],
) -> list[distributed.Future]:
    """Apply `job` to some columns of each partition of imputation `k`, where it is."""
    at, cluster = Labels(imp._sample.data).positions(list(columns), "columns"), imp._cluster

    def on_table(partition: Partition, latest: tuple[PartitionState, Any]) -> Any:
        return job(_completed(at, k, "", partition, latest))

    return tasks.each(cluster.client, name, on_table, cluster.partitions, cluster.states)


def client_of(imp: PartitionedMids) -> distributed.Client:
    return imp._cluster.client
