"""What a method sees when its column is visited: `Training` rows, then `Recipients`.

`visit` implements both for the rows of one table, on the CPU or a GPU. `dask.training` implements
`Training` by sums over partitions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fcs.backends.chains import Block, Sums
from fcs.backends.protocol import Backend, DonorPool
from fcs.data.column import Column


@dataclass(frozen=True)
class Submodel:
    """One of several models within a method, for `Training.derive` and `Recipients.derive`.

    Parameters
    ----------
    name
        Names its warm starts and its random numbers, which no other model shares.
    rows
        From an array of observed values to the mask of those that train it; by default all do.
    target
        From an array of those values to what it models, such as ``np.log``; by default the values.
        It must treat each value on its own. The column's bounds do not apply to the result.
    n_levels
        The number of classes, if `target` gives codes from 0, or False and True.
    """

    name: str
    rows: Callable[[np.ndarray], np.ndarray] | None = None
    target: Callable[[np.ndarray], np.ndarray] | None = None
    n_levels: int = 0


class VisitedRows(Protocol):
    """What training rows and recipients share: a design X, as each chain has completed it.

    X has an intercept, then the centred and scaled numbers and the 0/1 dummies of categories.
    """

    n_rows: int
    n_chains: int
    n_coefficients: int
    """The number of columns of X, with the intercept."""
    backend: Backend
    column: Column
    """The target: its `label`, its `kind` and its `n_levels`, which is 0 for numbers."""
    columns: list[Column]
    """All the targets of a multivariate method."""
    centre: float
    scale: float
    """A standardised target t is ``centre + scale * t`` in the user's units."""
    positions: np.ndarray
    """The rows' places in the data, (rows,)."""
    is_bounded: bool

    @property
    def rngs(self) -> list[np.random.Generator]:
        """A generator for each chain, fresh for this visit."""

    @property
    def is_scarce(self) -> bool:
        """Whether the user has already been warned that the column has hardly any values."""

    @property
    def predictor_names(self) -> list[str]:
        """The names of the columns of X, without the intercept."""

    @property
    def predictor_labels(self) -> list[str]:
        """For each of those, the column or term that it comes from."""

    @property
    def is_dummy(self) -> np.ndarray:
        """Which of those are dummies."""

    @property
    def roles(self) -> np.ndarray:
        """The code of each of those in the predictor matrix."""

    @property
    def predictor_levels(self) -> list[int]:
        """The number of levels of each predictor, before dummies are made; 0 for numbers."""

    @property
    def clusters(self) -> np.ndarray | None:
        """Each row's cluster, (rows,), from 0 over the whole table, if a predictor has code −2."""

    @property
    def limits(self) -> np.ndarray:
        """The target's lower and upper limits in the user's units, (2, chains, rows)."""

    @property
    def continuous_limits(self) -> np.ndarray:
        """The `limits` of a draw that is yet to be rounded to the column's type."""

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        """Xβ: (chains, columns) to (chains, rows)."""

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """Xᵀv: (chains, sets, rows) to (chains, sets, columns)."""

    def crossproducts(self, *, rough: bool = False) -> np.ndarray:
        """XᵀWX under the rows' own weights, (chains, columns, columns)."""

    def each(
        self, function: Callable[[Block], Any], active: np.ndarray | slice = ...
    ) -> Iterator[Any]:
        """Apply `function` to every block of rows, for the chains `active`, in a fixed order."""

    def total(self, function: Callable[[Block], Sums], active: np.ndarray | slice = ...) -> Sums:
        """Like `each`, but add up the tuples of arrays that `function` returns."""

    def dense(self, chain: int) -> np.ndarray:
        """One chain's X without its intercept, (rows, columns − 1), in Fortran order."""

    def in_user_units(self, x: np.ndarray) -> np.ndarray:
        """Undo the centring and scaling of what `dense` returned."""

    def predictor(self, number: int, chain: int) -> np.ndarray:
        """One chain's values of a predictor, (rows,), in the user's units or as codes."""

    def map_chains(self, function: Callable[[int], Any]) -> list[Any]:
        """Call `function` for each chain, in threads where the run has some to spare."""

    def by_chains(self, function: Callable[[slice], Any], cost: float) -> None:
        """Apply `function` to slices that cover the chains: one for each thread, if a chain's
        `cost`, in multiplications, repays that."""

    def log(self, chain: int | np.integer | None, message: str, *, warn: bool = False) -> None:
        """Add to `logged_events`, for one chain or with None for all.

        With `warn`, the user also gets one warning for each message.
        """


class Training(VisitedRows, Protocol):
    """The rows whose target is observed, from which a method draws its parameters."""

    sampling_weights: np.ndarray | None
    """The user's weights, (rows,), scaled to mean one."""
    weights: np.ndarray | None
    """The weights in all sums, (chains, rows): sampling weights, bootstrap weights or both."""
    memory: list[dict[str, Any]]
    """For each chain, a dict of arrays, numbers and strings that lasts from visit to visit."""

    @property
    def y(self) -> np.ndarray:
        """The target in the user's units, or its codes, (rows,)."""

    @property
    def standard_y(self) -> np.ndarray:
        """The target centred and scaled, or its codes as integers, (rows,)."""

    @property
    def ys(self) -> np.ndarray:
        """Like `y`, for each of the `columns` of a multivariate method: (columns, rows)."""

    def joint_crossproducts(self, *, rough: bool = False) -> np.ndarray:
        """ZᵀWZ for Z = (X, standardised target or its dummies), by chain.

        `rough` ones, summed in single precision, are right to about seven digits, or else NaN.
        """

    def level_counts(self) -> np.ndarray:
        """How often each level of a categorical target occurs."""

    def uniforms(self, count: int) -> np.ndarray:
        """(chains, count) uniform numbers, new at each call, and far cheaper than `rngs`."""

    def derive(self, submodel: Submodel) -> "Training":
        """The rows and the target of a submodel, with a memory and random numbers of its own."""

    def without(self, values: np.ndarray) -> "Training":
        """The same, less the rows whose `y` is among `values`."""

    def bootstrapped(self) -> "Training":
        """The same rows under each chain's Bayesian bootstrap weights (Rubin 1981), of mean one."""

    def donors(
        self, scores: np.ndarray, *, sought_by: np.ndarray | None = None, size: int = 1
    ) -> DonorPool:
        """Rank these rows by their (chains, rows) `scores`, which are overwritten, for matching.

        On partitions, donors are sent to the recipients that may need them. For that, give the
        coefficients that will score the recipients as `sought_by`, unless they are the donors'
        own, and the `size` that will be passed to `Recipients.match`.
        """

    def expect_many_passes(self) -> None:
        """Copy the rows together, so that no later pass reads the ones between them."""

    def log_scarcity(self, chain: int | np.integer | None, remedy: str) -> None:
        """Log what was done for want of rows. However many remedies, the user gets one warning."""


class Recipients(VisitedRows, Protocol):
    """The rows to impute. Every draw returns (chains, rows), in the user's units or as codes."""

    def uniform_noise(self) -> np.ndarray:
        """One uniform number a cell; the same at every call in a visit."""

    def normal_noise(self) -> np.ndarray:
        """One standard normal number a cell; the same at every call in a visit."""

    def draw_categories(self, chances: Callable[[Block], np.ndarray]) -> np.ndarray:
        """Draw a class from what `chances` gives for a block: (chains, classes, rows)."""

    def derive(self, submodel: Submodel) -> "Recipients":
        """The same rows for the target of a submodel, with noise of its own."""

    def match(
        self,
        donors: DonorPool,
        scores: np.ndarray,
        size: int,
        *,
        bootstrap: bool = True,
        outwards: bool | np.ndarray = False,
        unbounded: bool | np.ndarray = False,
    ) -> np.ndarray:
        """Draw one of the `size` donors nearest to `scores`, which are overwritten.

        Returns positions among the donors, so `donors.values[positions]` imputes. Bounds and
        sampling weights are honoured. Donors with equal scores are one group, from which each
        recipient draws anew. With `bootstrap`, donors have random weights, renewed at each visit.

        `outwards`, which may be a (chains, rows) mask, is for scores that predict the standardised
        target. Beyond the last donor, the drawn value then moves by the gap between the recipient's
        score and the mean one of its `size` donors, and the outer donor nearest in value is taken.
        Bounds do not hold where `unbounded`, a mask that broadcasts to (chains, rows), is true.
        """
