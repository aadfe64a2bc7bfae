"""Arrays whose rows lie in partitions, so that code written for NumPy fits a model on them.

An operation on rows is only recorded. One that sums over rows runs at once, in a single round trip,
and returns NumPy's own result.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future
from numpy.lib.mixins import NDArrayOperatorsMixin

from fcs.backends.dask import tasks
from fcs.models.analysis.least_squares import triangular_factor

_BY_ROW = (np.where, np.clip, np.ones_like, np.einsum)


class _Node(NamedTuple):
    """A call on constants and other nodes; without arguments, on a partition's block."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def value(self, block: Any, known: dict[int, Any]) -> Any:
        if id(self) not in known:
            given = [a.value(block, known) if isinstance(a, _Node) else a for a in self.arguments]
            known[id(self)] = self.function(*(given or [block]))
        return known[id(self)]


def _reduced(node: _Node, block: Any) -> Any:
    with np.errstate(all="ignore"):
        return None if block is None else node.value(block, {})


def _unless_empty(function: Callable[..., Any], first: np.ndarray, *rest: Any) -> Any:
    return function(first, *rest) if len(first) else None


class Blocks(NamedTuple):
    """A block of arrays for each partition, None where it has no rows."""

    client: Client
    futures: Sequence[Future]


class RowArray(NDArrayOperatorsMixin):
    """An array with the rows on its first axis. `like` has its type and its other axes."""

    def __init__(self, blocks: Blocks, node: _Node, like: np.ndarray, n_rows: int | None) -> None:
        self._blocks, self._node, self._like, self._n_rows = blocks, node, like, n_rows
        self.ndim = like.ndim

    @classmethod
    def named(cls, blocks: Blocks, name: str, like: np.ndarray, n_rows: int) -> "RowArray":
        """The attribute `name` of the blocks."""
        return cls(blocks, _Node(operator.attrgetter(name)), like[:0], n_rows)

    def _mapped(self, function: Callable[..., Any], *arguments: Any) -> "RowArray":
        like = function(*(a._like if isinstance(a, RowArray) else a for a in arguments))
        return RowArray(self._blocks, _call(function, arguments), like, self._n_rows)

    def _reduce(self, function: Callable[..., Any], merge: Any, *arguments: Any) -> Any:
        node = _call(functools.partial(_unless_empty, function), arguments or (self,))
        client, futures = self._blocks
        answers = tasks.each(client, "sum", functools.partial(_reduced, node), futures)
        return tasks.merged(client, answers, merge)

    def _folded(self, ufunc: np.ufunc, axis: int | None) -> Any:
        fold = functools.partial(ufunc.reduce, axis=axis)
        if axis:
            return self._mapped(fold, self)
        result = self._reduce(fold, functools.partial(functools.reduce, ufunc))
        return fold(self._like) if result is None else result

    def sum(self, axis: int | None = None) -> Any:
        return self._folded(np.add, axis)

    def min(self, axis: int | None = None) -> Any:
        return self._folded(np.minimum, axis)

    def max(self, axis: int | None = None) -> Any:
        return self._folded(np.maximum, axis)

    def all(self, axis: int | None = None) -> Any:
        return self._folded(np.logical_and, axis)

    def any(self, axis: int | None = None) -> Any:
        return self._folded(np.logical_or, axis)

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
        taken = self._mapped(operator.getitem, self, key)
        taken._n_rows = None if is_mask else self._n_rows
        return taken

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `x -= y` names x as the output; it is bound to the result instead.
        if method != "__call__" or set(options) - {"out"}:
            return NotImplemented
        if ufunc is np.matmul and isinstance(inputs[1], RowArray):
            total = self._reduce(ufunc, sum, *inputs)
            return inputs[0]._like @ inputs[1]._like if total is None else total
        return self._mapped(ufunc, *inputs)

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        if function in _BY_ROW:
            return self._mapped(functools.partial(function, **options), *given)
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


def _call(function: Callable[..., Any], arguments: Sequence[Any]) -> _Node:
    return _Node(function, tuple(a._node if isinstance(a, RowArray) else a for a in arguments))


def _stacked_factor(factors: list[np.ndarray]) -> np.ndarray:
    return triangular_factor(np.vstack(factors))


def _block_factor(block: np.ndarray) -> np.ndarray:
    return triangular_factor(block)


@triangular_factor.register(RowArray)
def _(a: Any) -> np.ndarray:  # type: ignore[misc]
    """Factor the blocks' stacked factors (TSQR; Demmel, Grigori, Hoemmen and Langou 2012)."""
    return a._reduce(_block_factor, _stacked_factor)
