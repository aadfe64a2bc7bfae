"""`lm` and `glm` on the partitions of each imputation, by their own fitting code.

That code is written for NumPy, and is handed a `RowArray` in place of each array of rows.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.sizeof import sizeof
from distributed import Client, Future
from numpy.lib.mixins import NDArrayOperatorsMixin

from fcs.engine.partitions import tasks
from fcs.engine.partitions.planning import refuse, stacked_frames
from fcs.expressions.expression import level_codes
from fcs.inference.pooling.mira import Mira, map_imputations
from fcs.models.analysis.base import Analysis, Fit, warn_of_notes
from fcs.models.analysis.frame import ModelFrame
from fcs.models.analysis.least_squares import triangular_factor
from fcs.models.analysis.regression import Regression
from fcs.results.partitioned_mids import PartitionedMids, client_of, map_partitions

_ARRAYS = ("x", "y", "weights", "offset")
_ELSEWHERE = "Use fcs.lm or fcs.glm, or work on the Dask frames of complete('all')."
_BY_ROW = (np.where, np.clip, np.ones_like, np.einsum)


class _LazyCall(NamedTuple):
    """A call on constants and other nodes; without arguments, on a partition's block."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def value(self, block: Any, known: dict[int, Any]) -> Any:
        if id(self) not in known:
            given = [
                a.value(block, known) if isinstance(a, _LazyCall) else a for a in self.arguments
            ]
            known[id(self)] = self.function(*(given or [block]))
        return known[id(self)]


def _evaluate(node: _LazyCall, block: Any) -> Any:
    with np.errstate(all="ignore"):
        return None if block is None else node.value(block, {})


def _unless_empty(function: Callable[..., Any], first: np.ndarray, *rest: Any) -> Any:
    return function(first, *rest) if len(first) else None


class _Blocks(NamedTuple):
    """A block of arrays for each partition, None where it has no rows."""

    client: Client
    futures: Sequence[Future]


class RowArray(NDArrayOperatorsMixin):
    """An array with the rows on its first axis. `like` has its type and its other axes.

    An operation on rows is only recorded. One that sums over rows runs at once, in a single round
    trip, and returns NumPy's own result.
    """

    def __init__(
        self, blocks: _Blocks, node: _LazyCall, like: np.ndarray, n_rows: int | None
    ) -> None:
        self._blocks, self._node, self._like, self._n_rows = blocks, node, like, n_rows
        self.ndim = like.ndim

    @classmethod
    def named(cls, blocks: _Blocks, name: str, like: np.ndarray, n_rows: int) -> "RowArray":
        """The attribute `name` of the blocks."""
        return cls(blocks, _LazyCall(operator.attrgetter(name)), like[:0], n_rows)

    def _map(self, function: Callable[..., Any], *arguments: Any) -> "RowArray":
        like = function(*(a._like if isinstance(a, RowArray) else a for a in arguments))
        return RowArray(self._blocks, _call(function, arguments), like, self._n_rows)

    def _reduce(self, function: Callable[..., Any], merge: Any, *arguments: Any) -> Any:
        node = _call(functools.partial(_unless_empty, function), arguments or (self,))
        client, futures = self._blocks
        answers = tasks.each(client, "sum", functools.partial(_evaluate, node), futures)
        return tasks.merged(client, answers, merge)

    def _fold(self, ufunc: np.ufunc, axis: int | None) -> Any:
        fold = functools.partial(ufunc.reduce, axis=axis)
        if axis:
            return self._map(fold, self)
        result = self._reduce(fold, functools.partial(functools.reduce, ufunc))
        return fold(self._like) if result is None else result

    def sum(self, axis: int | None = None) -> Any:
        return self._fold(np.add, axis)

    def min(self, axis: int | None = None) -> Any:
        return self._fold(np.minimum, axis)

    def max(self, axis: int | None = None) -> Any:
        return self._fold(np.maximum, axis)

    def all(self, axis: int | None = None) -> Any:
        return self._fold(np.logical_and, axis)

    def any(self, axis: int | None = None) -> Any:
        return self._fold(np.logical_or, axis)

    def mean(self) -> Any:
        return self.sum() / len(self)

    def __len__(self) -> int:
        if self._n_rows is None:
            self._n_rows = self._reduce(len, sum) or 0
        return self._n_rows

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._like.shape[1:]

    def __getitem__(self, key: Any) -> "RowArray":
        """Take a mask of rows, or all rows of some columns."""
        is_mask = isinstance(key, RowArray)
        if not (is_mask or (isinstance(key, tuple) and key[0] == slice(None))):
            raise TypeError("Rows in partitions have no positions.")
        taken = self._map(operator.getitem, self, key)
        taken._n_rows = None if is_mask else self._n_rows
        return taken

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `x -= y` names x as the output; it is bound to the result instead.
        if method != "__call__" or set(options) - {"out"}:
            return NotImplemented
        if ufunc is np.matmul and isinstance(inputs[1], RowArray):
            total = self._reduce(ufunc, sum, *inputs)
            return inputs[0]._like @ inputs[1]._like if total is None else total
        return self._map(ufunc, *inputs)

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        if function in _BY_ROW:
            return self._map(functools.partial(function, **options), *given)
        if function is np.max:
            return self.max(**options)
        if function is np.average:
            weights = options.get("weights")
            mean = self.mean() if weights is None else (weights @ self) / weights.sum()
            return np.array([mean]) if options.get("keepdims") else mean
        return NotImplemented

    def __array__(self, *given: Any, **options: Any) -> np.ndarray:
        raise TypeError("Rows in partitions are never collected.")

    def __bool__(self) -> bool:
        raise TypeError("Rows in partitions are neither true nor false.")


def _call(function: Callable[..., Any], arguments: Sequence[Any]) -> _LazyCall:
    return _LazyCall(function, tuple(a._node if isinstance(a, RowArray) else a for a in arguments))


def _stacked_factor(factors: list[np.ndarray]) -> np.ndarray:
    return triangular_factor(np.vstack(factors))


def _block_factor(block: np.ndarray) -> np.ndarray:
    return triangular_factor(block)


@triangular_factor.register(RowArray)
def _(a: Any) -> np.ndarray:  # type: ignore[misc]
    """Factor the blocks' stacked factors (TSQR; Demmel, Grigori, Hoemmen and Langou 2012)."""
    return a._reduce(_block_factor, _stacked_factor)


@sizeof.register(ModelFrame)
def _frame_size(frame: ModelFrame) -> int:
    return sum(sizeof(getattr(frame, name)) for name in (*_ARRAYS, "rows"))


def with_partitions(imp: PartitionedMids, model: Any) -> Mira:
    """Fit `model` to one imputation after another."""
    columns, client = _columns(model, list(imp.nmis.index)), client_of(imp)
    numbers, examples = range(1, imp.m + 1), functools.partial(_level_examples, model)

    def merge(tables: list[pd.DataFrame]) -> pd.DataFrame:
        return examples(stacked_frames(tables))

    tables = [
        tasks.merged(client, map_partitions(imp, "levels", examples, k, columns), merge)
        for k in numbers
    ]
    prepared = model.prepare(tables)

    def fit(k: int) -> Fit:
        like = prepared.frame(tables[k - 1])
        frames = map_partitions(imp, "design", functools.partial(_frame, prepared), k, columns)
        return warn_of_notes(_fit(prepared, like, _Blocks(client, frames)))

    return Mira(map_imputations(fit, imp.m), repr(model))


def _columns(model: Any, labels: list[Hashable]) -> tuple[Hashable, ...]:
    """Return the columns that `model` reads, if partitions can fit it."""
    if not isinstance(model, Regression):
        what = f"The model {model.name}" if isinstance(model, Analysis) else "with_ on a function"
        raise refuse(what, _ELSEWHERE)
    formula, parsed = model.parse(labels), model.arguments.expressions(labels)
    if formula.clusters or model.arguments.cluster is not None:
        raise refuse("cluster", "Use robust=True if the rows are independent.")
    for name, given in vars(model.arguments).items():
        if given is not None and name not in parsed:
            raise refuse(f"{name} as one value a row", "Make it a column.")
    for one in (*formula.expressions, *parsed.values()):
        if not one.rowwise:
            raise refuse(
                f"{one.text} learns from all rows, which",
                "Write its figures out, as in I((x - 50) / 10), poly(x, 2, raw = TRUE) or "
                "cut(x, c(0, 18, 65, 120)).",
            )
    return model.columns(labels)


def _level_examples(model: Analysis, table: pd.DataFrame) -> pd.DataFrame:
    """A few rows from which `model` takes the same levels as from all of `table`."""
    labels = list(table.columns)
    used, values, _ = model.builder_over(labels, [table]).usable(table)
    kinds = [used, *(2 * one.data.astype(np.intp) + used for one in values.values() if one.coded)]
    kinds += level_codes(model.expressions(labels), table)
    return table[~np.all([pd.Series(kind).duplicated() for kind in kinds], axis=0)]


def _frame(prepared: Analysis, table: pd.DataFrame) -> ModelFrame | None:
    return prepared.frame(table) if prepared.builder.usable(table)[0].any() else None


def _count(frame: ModelFrame | None) -> int:
    return 0 if frame is None else len(frame.y)


def _fit(prepared: Analysis, like: ModelFrame, blocks: _Blocks) -> Fit:
    client = blocks.client
    n_rows = tasks.merged(client, tasks.each(client, "count", _count, blocks.futures), sum)
    arrays: dict[str, Any] = {
        name: RowArray.named(blocks, name, array, n_rows)
        for name in _ARRAYS
        if (array := getattr(like, name)) is not None
    }
    return prepared.fit_frame(dataclasses.replace(like, **arrays))
