"""`Training` for rows that lie in partitions, and so are reached through sums alone."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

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
    """A member of `Training` that partitions cannot have."""


def _needs_rows(what: str) -> _NeedsRows:
    return _NeedsRows(
        f"It declares the ability 'partitions', but uses {what}, which needs all rows in one "
        "place. Use each or total, whose blocks have the rows, or take the ability out."
    )


class _Scores(NDArrayOperatorsMixin):
    """Scores stay with their rows, so their coefficients stand for them."""

    def __init__(self, coefficients: np.ndarray) -> None:
        self.coefficients = coefficients

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        raise _needs_rows("training.scores for something other than training.donors")

    __array__ = __getitem__ = __array_ufunc__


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
        raise _needs_rows(f"training.{name}") if is_member else AttributeError(name)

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

    def joint_crossproducts(self, *, rough: bool = False) -> np.ndarray:
        return self._products.copy()

    def crossproducts(self, *, rough: bool = False) -> np.ndarray:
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
            raise _needs_rows("donors with other scores than those of training.scores")
        coefficients = scores.coefficients
        moments = (self.crossproducts() * coefficients[:, None]).sum(axis=2) / self.n_rows
        variances = (moments * coefficients).sum(axis=1) - moments[:, 0] ** 2
        spreads = np.sqrt(np.maximum(variances, _LEAST_SPREAD**2))
        sought_by = coefficients if sought_by is None else sought_by
        return DonorRequest(self._subsets, coefficients, sought_by, moments[:, 0], spreads, size)


def donor_request(model: Any) -> DonorRequest | None:
    """Return a model's request for donors, if it has one."""
    requests: list[DonorRequest] = []
    _replace_requests(model, requests.append)
    if len(requests) > 1:
        raise FcsTypeError(
            "On partitions a model may hold only one pool of donors. Change the model, or take out "
            "the ability 'partitions'."
        )
    return requests[0] if requests else None


def _replace_requests(model: Any, replacement: Callable[[DonorRequest], Any]) -> Any:
    if isinstance(model, DonorRequest):
        return replacement(model)
    if isinstance(model, dict):
        return {name: _replace_requests(part, replacement) for name, part in model.items()}
    if type(model) in (list, tuple):
        return type(model)(_replace_requests(part, replacement) for part in model)
    return model


def impute_partition(
    method: Any, model: Any, recipients: TableRecipients, donors: list[np.ndarray] | None
) -> np.ndarray:
    """Call a method's `impute`: once for each chain, if each has (2, donors) scores and values."""
    if donors is None:
        return method.impute(model, recipients)
    by_chain = functools.partial(_impute_chain, method, model, recipients)
    return np.array(list(map(by_chain, range(len(donors)), donors)))


def _impute_chain(
    method: Any, model: Any, everyone: TableRecipients, chain: int, donors: np.ndarray
) -> np.ndarray:
    """Unless the method can split its model, all chains draw from these donors and one is kept."""

    def record(member: int, message: str, warn: bool) -> None:
        if member == everyone.members[chain]:
            everyone.visit.record(member, message, warn)

    visit, kept = replace(everyone.visit, record=record), chain
    if (own := method.model_of_chain(model, chain)) is not None:
        visit, model, kept = visit.of_chains(slice(chain, chain + 1)), own, 0
    recipients = TableRecipients(visit, everyone.selection)
    mask = index_mask(max(donors.shape[1], recipients.n_rows))
    ranked = recipients.backend.rank(donors[:1], mask, recipients.by_chains)
    pool = DonorPool.from_ranked(ranked.repeat(recipients.n_chains, axis=0), mask, donors[1])
    return method.impute(_replace_requests(model, lambda request: pool), recipients)[kept]
