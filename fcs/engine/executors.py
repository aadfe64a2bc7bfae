"""Sharing out imputations among the workers of a Dask client or a `concurrent.futures` executor."""

import functools
import io
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.engine.plan.steps import Plan
from fcs.engine.sampler import even_batches, in_threads
from fcs.engine.scheduler import ChainState, Sampler, run_sweeps
from fcs.errors import FcsTypeError, FcsWarning, HeldWarning, hold_warnings, warn
from fcs.threads import thread_count


def is_client(executor: Any) -> bool:
    return isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))


class _Pickler(cloudpickle.Pickler):
    """Leaves out a plan's views of its data, each of which would be pickled as a copy."""

    def __init__(self, file: io.BytesIO, plan: Plan | None) -> None:
        super().__init__(file)
        self._views: dict[int, tuple[str, int]] = {}
        if plan is not None:
            self._views[id(plan.data)] = "data", 0
            for slot, column in enumerate(plan.columns):
                self._views[id(column.series)] = "series", slot
                if type(column) is Column and column.series.dtype == np.float64:
                    self._views[id(column.values)] = "values", slot

    def reducer_override(self, given: Any) -> Any:
        # A method keeps notes on this process's chains in one, and a worker has its own chains.
        if isinstance(given, WeakKeyDictionary):
            return WeakKeyDictionary, ()
        return super().reducer_override(given)

    def persistent_id(self, given: Any) -> Any:
        return self._views.get(id(given))


class _Unpickler(pickle.Unpickler):
    data: pd.DataFrame

    def persistent_load(self, view: tuple[str, int]) -> Any:
        kind, slot = view
        if kind == "data":
            return self.data
        series = self.data.iloc[:, slot]
        return series if kind == "series" else series.to_numpy()


def packed(given: Any) -> bytes:
    """Pickle anything, lambdas and classes that only this process knows too."""
    file, plan = io.BytesIO(), given if isinstance(given, Plan) else None
    try:
        cloudpickle.dump(plan and plan.data, file)
        _Pickler(file, plan).dump(given)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise FcsTypeError(
            f"A function, method or result cannot be sent between processes ({error}). Keep locks, "
            "files and connections out of it, or use threads."
        ) from error
    return file.getvalue()


def unpacked(parcel: bytes) -> Any:
    file = io.BytesIO(parcel)
    try:
        data, reader = pickle.load(file), _Unpickler(file)
        reader.data = data
        return reader.load()
    except ImportError as error:
        raise FcsTypeError(
            f"A worker lacks the module {error.name!r}. Install it there, or pass the module to "
            "cloudpickle.register_pickle_by_value first."
        ) from error


def _remotely(shared: bytes, job: bytes) -> bytes:
    heard: list[HeldWarning] = []
    task, given = unpacked(job), unpacked(shared)
    with hold_warnings(heard):
        return packed((task(given), heard))


def _recomputable(client: Any, function: Callable[..., Any], *arguments: Any, **how: Any) -> Any:
    """Submit a task that carries its data. Scattered data needs a worker, and is lost with it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(function, *arguments, pure=False, **how)


class WorkerPool:
    """The workers of `executor`, to each of which what their jobs share is sent once."""

    def __init__(self, executor: Any) -> None:
        if not (is_client(executor) or isinstance(executor, Executor)):
            raise FcsTypeError(
                "executor must be a dask.distributed Client or a concurrent.futures Executor, "
                f"not {type(executor).__name__}."
            )
        self._executor = executor
        self._sent: tuple[Any, Any] = None, None

    def shares(self, m: int) -> list[slice]:
        """Divide `m` imputations into one run of them for each worker.

        A cluster that has no worker yet gets them singly, so that it can scale up to them.
        """
        if is_client(self._executor):
            size = len(self._threads()) or m
        else:
            size = getattr(self._executor, "_max_workers", None) or thread_count(None)
        return even_batches(m, min(m, max(size, 1)))

    def _threads(self) -> list[str]:
        """A client's workers, each once for each of its threads, taking turns."""
        counts = self._executor.nthreads()
        turns = range(max(counts.values(), default=0))
        return [worker for turn in turns for worker, count in counts.items() if turn < count]

    def _submit(self, parcel: Any, job: bytes, worker: str | None) -> Any:
        if not is_client(self._executor):
            return self._executor.submit(_remotely, parcel, job)
        # Left to itself, Dask would queue all jobs on the worker that holds the parcel.
        wish = {"workers": [worker], "allow_other_workers": True} if worker else {}
        return _recomputable(self._executor, _remotely, parcel, job, **wish)

    def _parcel(self, shared: Any) -> Any:
        if self._sent[0] is not shared:
            parcel = packed(shared)
            if is_client(self._executor):
                parcel = _recomputable(self._executor, bytes, parcel)
            self._sent = shared, parcel
        return self._sent[1]

    def run(self, shared: Any, jobs: Sequence[Callable[[Any], Any]]) -> Iterator[Any]:
        """Yield what each job makes of `shared`, in order, and repeat its warnings here."""
        executor = self._executor
        if in_process := isinstance(executor, ThreadPoolExecutor):
            futures = [executor.submit(job, shared) for job in jobs]
        else:
            parcel = self._parcel(shared)
            workers = cycle((is_client(executor) and self._threads()) or [None])
            futures = [self._submit(parcel, packed(job), next(workers)) for job in jobs]
        shown: dict[Any, Any] = {}
        try:
            for future in futures:
                result, heard = (future.result(), ()) if in_process else unpacked(future.result())
                for warning, filename, lineno in heard:
                    if type(warning) is FcsWarning:
                        warn(str(warning))
                    else:
                        warnings.warn_explicit(
                            warning, type(warning), filename, lineno, registry=shown
                        )
                yield result
        except BaseException:
            for future in futures:
                future.cancel()
            raise


def on_workers(
    plan: Plan, m: int, workers: WorkerPool, n_threads: int
) -> AbstractContextManager[Sampler]:
    """The `Engine` that gives each worker some of the chains, which changes no result."""
    return nullcontext(_WorkerSampler(plan, workers, n_threads))


@dataclass(frozen=True, eq=False)
class _WorkerSampler:
    plan: Plan
    workers: WorkerPool
    n_threads: int

    def advance(self, state: ChainState, n_sweeps: int, tick: Callable[[int], Any]) -> ChainState:
        engine = functools.partial(in_threads, n_threads=self.n_threads)
        jobs = [
            functools.partial(run_sweeps, engine, state=state.share(own), n_sweeps=n_sweeps)
            for own in self.workers.shares(len(state.memory))
        ]
        parts: list[ChainState] = []
        for part in self.workers.run(self.plan, jobs):
            parts.append(part)
            tick(len(part.memory) * n_sweeps * len(self.plan.sweep))
        cells = {
            slot: [(rows, np.concatenate([part.cells[slot][0][1] for part in parts]))]
            for slot, ((rows, _),) in parts[0].cells.items()
        }
        return state.after(
            [memory for part in parts for memory in part.memory],
            cells,
            np.concatenate([part.moments for part in parts], axis=2),
            [event for part in parts for event in part.events],
        )
