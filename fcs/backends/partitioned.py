"""`Training` for rows that lie in partitions, and so are reached through sums alone."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fcs.backends.chains import Block, Sums, summed
from fcs.backends.interface import Submodel
from fcs.backends.protocol import DonorPool, index_mask
from fcs.backends.visit import TableRecipients, TableTraining, check_any_left
from fcs.errors import FcsTypeError

Question = Callable[[TableTraining], Any]
Ask = Callable[[Question, Callable[[list[Any]], Any]], Any]
"""Puts a question to each partition's training rows, and merges the answers other than None."""

_LEAST_SPREAD = 1e-9
# The members that need no row.
_WITHOUT_ROWS = (
    *("n_rows", "n_chains", "n_coefficients", "backend", "column", "columns", "centre", "scale"),
    *("predictor_names", "predictor_labels", "predictor_levels", "is_dummy", "roles"),
    *("in_user_units", "is_bounded", "sampling_weights", "weights", "memory", "rngs", "uniforms"),
    *("map_chains", "by_chains", "log", "log_scarcity", "is_scarce"),
)


class _NeedsRows(FcsTypeError, AttributeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"It declares the ability 'partitions', but uses {what}, which needs all rows in one "
            "place. Use each or total, whose blocks have the rows, or take the ability out."
        )


class _Scores:
    """Scores stay with their rows, so their coefficients stand for them."""

    def __init__(self, coefficients: np.ndarray) -> None:
        self.coefficients = coefficients

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        raise _NeedsRows("the training rows' scores for more than donors")


class DonorRequest(NamedTuple):
    """Stands for a `DonorPool` in a model, until each partition has been sent its share.

    `subsets` lead from a step's training rows to the donors. The arrays are by chain: the
    coefficients that score both sides, and the centre and spread of the donors' scores.
    """

    subsets: tuple[Question, ...]
    for_donors: np.ndarray
    for_recipients: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    size: int


@dataclass(frozen=True)
class _Within:
    """A `question` about the training rows that `subsets` leave, unless there are none."""

    subsets: tuple[Question, ...]
    question: Question

    def __call__(self, training: TableTraining) -> Any:
        training = follow(self.subsets, training)
        return self.question(training) if training.n_rows else None


def follow(subsets: tuple[Question, ...], training: TableTraining) -> TableTraining:
    return functools.reduce(lambda rows, subset: subset(rows), subsets, training)


class PartitionedTraining:
    """The training rows of all partitions, of which there are `n_rows` if that is known.

    `empty` is the same visit to no rows at all.
    """

    def __init__(
        self,
        empty: TableTraining,
        ask: Ask,
        n_rows: int | None = None,
        subsets: tuple[Question, ...] = (),
    ) -> None:
        self._empty, self._ask, self._subsets = empty, ask, subsets
        empty.n_rows = n_rows or self._sum(operator.attrgetter("n_rows")) or 0
        check_any_left(self)

    def __getattr__(self, name: str) -> Any:
        if name in _WITHOUT_ROWS:
            return getattr(self._empty, name)
        is_member = not name.startswith("_") and (
            hasattr(TableTraining, name) or name == "positions"
        )
        raise _NeedsRows(f"training.{name}") if is_member else AttributeError(name)

    def __reduce__(self) -> Any:
        raise FcsTypeError(
            "Its model, or a function that it gives to each or total, refers to training itself, "
            "which cannot be sent to the partitions. Copy out the numbers that it needs first."
        )

    def _sum(self, question: Question, merge: Callable[[list[Any]], Any] | None = None) -> Any:
        added = functools.partial(functools.reduce, operator.add)
        return self._ask(_Within(self._subsets, question), merge or added)

    def each(
        self, function: Callable[[Block], Any], active: np.ndarray | slice = slice(None)
    ) -> Iterator[Any]:
        return iter(self._sum(lambda training: list(training.each(function, active))))

    def total(
        self, function: Callable[[Block], Sums], active: np.ndarray | slice = slice(None)
    ) -> Sums:
        return self._sum(operator.methodcaller("total", function, active), summed)

    @functools.cached_property
    def _products(self) -> np.ndarray:
        return self._sum(operator.methodcaller("joint_crossproducts"))

    def joint_crossproducts(self, *, single_precision: bool = False) -> np.ndarray:
        return self._products.copy()

    def crossproducts(self, *, single_precision: bool = False) -> np.ndarray:
        return self._products[:, : self.n_coefficients, : self.n_coefficients].copy()

    def level_counts(self) -> np.ndarray:
        return self._sum(operator.methodcaller("level_counts"))

    def expect_many_passes(self) -> None:
        """Each pass is a task of its own, which keeps nothing."""

    def derive(self, submodel: Submodel) -> "PartitionedTraining":
        n_rows = None if submodel.rows else self.n_rows
        return self._subset(operator.methodcaller("derive", submodel), n_rows)

    def without(self, values: np.ndarray) -> "PartitionedTraining":
        subset = self._subset(operator.methodcaller("without", values), None)
        return self if subset.n_rows == self.n_rows else subset

    def _subset(self, subset: Question, n_rows: int | None) -> "PartitionedTraining":
        empty = subset(TableTraining(self._empty.visit, self._empty.selection))
        return PartitionedTraining(empty, self._ask, n_rows, (*self._subsets, subset))

    def scores(self, coefficients: np.ndarray) -> Any:
        return _Scores(coefficients)

    def donors(self, scores: Any, *, sought_by: np.ndarray | None = None, size: int = 1) -> Any:
        if not isinstance(scores, _Scores):
            raise _NeedsRows("donors with other scores than those of training.scores")
        coefficients = scores.coefficients
        moments = (self.crossproducts() * coefficients[:, None]).sum(axis=2) / self.n_rows
        variances = (moments * coefficients).sum(axis=1) - moments[:, 0] ** 2
        spreads = np.sqrt(np.maximum(variances, _LEAST_SPREAD**2))
        sought_by = coefficients if sought_by is None else sought_by
        return DonorRequest(self._subsets, coefficients, sought_by, moments[:, 0], spreads, size)


def donor_request(model: Any, n_chains: int) -> DonorRequest | None:
    """Return a model's request for donors, if it has one and can be split by chain for them."""
    leaves = _leaves(model)
    requests = [leaf for leaf in leaves if isinstance(leaf, DonorRequest)]
    is_shared = (np.ndim(one) and len(one) != n_chains for one in leaves if hasattr(one, "shape"))
    if len(requests) > 1 or (requests and any(is_shared)):
        raise FcsTypeError(
            "On partitions each chain has donors of its own, so a model may hold only one pool, "
            "and its arrays must have the chains on their first axis. Change the model, or take "
            "out the ability 'partitions'."
        )
    return requests[0] if requests else None


def _leaves(model: Any) -> list[Any]:
    if not isinstance(model, dict | list):
        return [model]
    parts = model.values() if isinstance(model, dict) else model
    return [leaf for part in parts for leaf in _leaves(part)]


def impute_partition(
    impute: Callable[[Any, TableRecipients], np.ndarray],
    model: Any,
    recipients: TableRecipients,
    donors: list[np.ndarray] | None,
) -> np.ndarray:
    """Call a method's `impute`: chain by chain, if each has (2, donors) scores and values."""
    if donors is None:
        return impute(model, recipients)
    drawn = []
    for chain, (scores, values) in enumerate(donors):
        visit = recipients.visit.of_chains(slice(chain, chain + 1))
        own = TableRecipients(visit, recipients.selection)
        mask = index_mask(max(len(values), own.n_rows))
        pool = DonorPool.from_ranked(
            own.backend.rank(scores[None], mask, own.by_chains), mask, values
        )
        drawn.append(impute(_of_chain(model, chain, pool), own))
    return np.concatenate(drawn)


def _of_chain(model: Any, chain: int, pool: DonorPool) -> Any:
    """One chain's part of a model, with `pool` in place of its request for donors."""
    if isinstance(model, dict):
        return {name: _of_chain(part, chain, pool) for name, part in model.items()}
    if isinstance(model, list):
        return [_of_chain(part, chain, pool) for part in model]
    if isinstance(model, DonorRequest):
        return pool
    return model[chain : chain + 1] if getattr(model, "ndim", 0) else model
