"""What a method sees when its column is visited: `Training` rows, then `Recipients`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fcs.backends.chains import Chains
from fcs.backends.cpu import draw_kernels
from fcs.backends.extremes import is_scarce
from fcs.backends.generators import generators
from fcs.backends.placement import beside, on_host
from fcs.backends.protocol import Matching
from fcs.backends.rows import Block, Rows
from fcs.backends.table import Selection
from fcs.data.column import Column
from fcs.errors import FcsValueError

_FIT, _BOOTSTRAP, _IMPUTE, _NOISE, _FIRST_PARAMETERS = range(5)
_NO_WEIGHTS = np.empty(0)
_OUTWARDS = np.array([-1.0, 1.0])
_NO_LIMITS = np.inf * _OUTWARDS[:, None, None]


@dataclass(frozen=True, eq=False)
class Regression:
    """The column in `slot` on the fields `predictors`, whose predictor codes are `roles`.

    `clusters` (codes) and sampling `weights` have one entry for each row of the table. `limits`
    are a lower and an upper one, each a number or, as an int, a slot. `companions` are the further
    targets of a multivariate method, by slot. A limit that is `provisional` follows a column that
    is drawn later in the sweep, and gives way where it would leave no value.
    """

    column: Column
    slot: int
    predictors: np.ndarray
    roles: np.ndarray
    clusters: np.ndarray | None = None
    weights: np.ndarray | None = None
    limits: tuple[float | int, float | int] | None = None
    companions: Mapping[int, Column] = field(default_factory=dict)
    provisional: tuple[bool, bool] = (False, False)

    def without(self, slots: Iterable[int]) -> "Regression":
        kept = ~np.isin(self.predictors, list(slots))
        return replace(self, predictors=self.predictors[kept], roles=self.roles[kept])

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """The predictors, then the target."""
        return np.append(self.predictors, self.slot)


@dataclass(frozen=True, eq=False)
class Visit:
    """One step of the chains `members`, each with its random key and its memory."""

    chains: Chains
    members: np.ndarray
    regression: Regression
    keys: np.ndarray
    memory: list[dict[str, Any]]
    record: Callable[[int, str, bool], None]


class _Visited(Rows):
    """What training rows and recipients share. `positions` are the rows' places in the data."""

    _stream: int

    def __init__(self, visit: Visit, selection: Selection) -> None:
        table, regression = visit.chains.table, visit.regression
        super().__init__(
            visit.chains, selection, table.design(regression.predictors), visit.members
        )
        self._visit, self._regression = visit, regression
        self.positions = selection.rows
        self.column = regression.column
        self.columns = [regression.column, *regression.companions.values()]
        self.centre, self.scale = table.centres[regression.slot], table.scales[regression.slot]
        self.is_bounded = regression.limits is not None

    @functools.cached_property
    def rngs(self) -> list[np.random.Generator]:
        """A generator for each chain, fresh for this visit."""
        return generators(draw_kernels.subkeys(self._visit.keys, self._stream))

    def log(self, chain: int | np.integer | None, message: str, *, warn: bool = False) -> None:
        """Add to `logged_events`, for one chain or with None for all.

        With `warn`, the user also gets one warning for each message.
        """
        for member in self.members if chain is None else [self.members[chain]]:
            self._visit.record(int(member), message, warn)

    @property
    def is_scarce(self) -> bool:
        """Whether the user has already been warned that the column has hardly any values."""
        return is_scarce(len(self.column.values) - self.column.n_missing, self.column)

    @functools.cached_property
    def predictor_names(self) -> list[str]:
        """The names of the design's columns, without the intercept."""
        return [name for slot in self.design.slots for name in self.chains.table.fields[slot].names]

    @property
    def predictor_labels(self) -> list[str]:
        """For each design column, without the intercept, the column or term that it comes from."""
        fields = [self.chains.table.fields[slot] for slot in self.design.slots]
        return [field.label for field in fields for _ in field.names]

    @property
    def predictor_levels(self) -> list[int]:
        """The number of levels of each predictor, before dummies are made; 0 for numbers."""
        return [self.chains.table.fields[slot].n_levels for slot in self.design.slots]

    def predictor(self, number: int, chain: int) -> np.ndarray:
        """One chain's values of one of those predictors, in the user's units or as codes."""
        return self.chains.current(self.design.slots[number], self.members[chain], self.positions)

    def map_chains(self, function: Callable[[int], Any]) -> list[Any]:
        """Call `function` for each chain, in threads where the run has some to spare."""
        return list(self.chains.spread(function, range(self.n_chains)))

    def _by_column(self, by_predictor: np.ndarray) -> np.ndarray:
        return np.repeat(by_predictor, self.chains.table.widths[self.design.slots])

    @property
    def is_dummy(self) -> np.ndarray:
        """Which design columns, without the intercept, are 0/1 dummies of a category."""
        return self._by_column(self.chains.table.is_categorical[self.design.slots])

    def in_user_units(self, x: np.ndarray) -> np.ndarray:
        """Undo the centring and scaling of what `dense` returned."""
        return x / self._by_column(self.design.factors) + self._by_column(self.design.centres)

    @property
    def roles(self) -> np.ndarray:
        """The predictor-matrix code of each design column, without the intercept."""
        return self._by_column(self._regression.roles)

    @property
    def clusters(self) -> np.ndarray | None:
        """Each row's cluster, numbered from 0 over the whole table, if a predictor has code −2."""
        clusters = self._regression.clusters
        return None if clusters is None else clusters[self.positions]

    @functools.cached_property
    def limits(self) -> np.ndarray:
        """The target's lower and upper limits in the user's units, (2, chains, rows)."""
        limits = np.empty((2, self.n_chains, self.n_rows))
        for side, limit in zip(limits, self._regression.limits or (-np.inf, np.inf), strict=True):
            if isinstance(limit, int):
                rows = self.positions
                side[:] = [self.chains.current(limit, chain, rows) for chain in self.members]
                side += self.chains.table.fields[limit].origin - self.column.origin
            else:
                side[:] = limit
        return self._widened(limits, limits[1], limits[0])

    def _widened(self, limits: np.ndarray, highest: Any, lowest: Any) -> np.ndarray:
        """Let a provisional lower limit fall to `highest`, and an upper one rise to `lowest`."""
        if self._regression.provisional[1]:
            np.maximum(limits[1], lowest, out=limits[1])
        if self._regression.provisional[0]:
            np.minimum(limits[0], highest, out=limits[0])
        return limits

    @property
    def continuous_limits(self) -> np.ndarray:
        """The limits of a draw that is still to be rounded to the column's type."""
        return self.column.before_rounding(self.limits)

    @functools.cached_property
    def standard_limits(self) -> np.ndarray:  # type: ignore[override]
        return (self.continuous_limits - self.centre) / self.scale


class Training(_Visited):
    """The rows whose target is observed, from which a method draws its parameters.

    Numeric predictors, and `standard_y`, are centred and scaled; the target in the user's units is
    `centre + scale × standard_y`. `memory[chain]` is a dict of arrays, numbers and strings that
    lasts from one visit to the next.
    """

    _stream = _FIT

    def __init__(self, visit: Visit, selection: Selection, rest: Selection | None = None) -> None:
        """`rest` is given when it holds all other rows of the table and is worth subtracting."""
        super().__init__(visit, selection)
        self._rest, self._streams = rest, itertools.count(_FIRST_PARAMETERS)
        self.memory = visit.memory
        self.sampling_weights: np.ndarray | None = None
        if self._regression.weights is not None:
            weights = self._regression.weights[selection.rows]
            self.sampling_weights = weights / weights.mean()
            self.weights = np.broadcast_to(self.sampling_weights, (self.n_chains, self.n_rows))

    @functools.cached_property
    def y(self) -> np.ndarray:
        """The target in the user's units, or its codes, (rows,)."""
        return self.chains.table.panel.values[self._regression.slot].take(self.positions)

    @functools.cached_property
    def standard_y(self) -> np.ndarray:  # type: ignore[override]
        if self.column.n_levels:
            return self.y.astype(np.intp)
        return (self.y - self.centre) / self.scale

    @property
    def ys(self) -> np.ndarray:
        """Like `y`, for each of the `columns` of a multivariate method: (columns, rows)."""
        return np.array([column.values[self.positions] for column in self.columns])

    def log_scarcity(self, chain: int | np.integer | None, remedy: str) -> None:
        """Log what was done for want of rows. However many remedies, the user gets one warning."""
        count = f"has only {self.n_rows} observed value{'s' * (self.n_rows > 1)}"
        self.log(chain, f"{count}, so {remedy}")
        if not self.is_scarce:
            message = (
                f"{count} for its model, too few to fit it in full; logged_events has the details. "
                "Choose fewer predictors, for example with fcs.quickpred"
            )
            self.log(chain, message, warn=True)

    def uniforms(self, count: int) -> np.ndarray:
        """(chains, count) uniform numbers, new at each call, and far cheaper than `rngs`."""
        keys = draw_kernels.subkeys(self._visit.keys, next(self._streams))
        return draw_kernels.uniforms(keys, np.arange(count))

    def level_counts(self) -> np.ndarray:
        """How often each level of a categorical target occurs."""
        return on_host(np.bincount(self.standard_y, minlength=self.column.n_levels))

    def without(self, values: np.ndarray) -> "Training":
        """The same, less the rows whose `y` is among `values`."""
        kept = self.positions[~np.isin(self.y, beside(values, self.y))]
        if len(kept) == self.n_rows:
            return self
        if not len(kept):
            raise FcsValueError(
                f"No observed value of column {self.column.label!r} is left to learn from; "
                "exclude fewer."
            )
        return Training(self._visit, Selection(self.chains.table, kept, self._regression.slots))

    def bootstrapped(self) -> "Training":
        """The same rows under each chain's Bayesian bootstrap weights (Rubin 1981), of mean one."""
        keys = draw_kernels.subkeys(self._visit.keys, _BOOTSTRAP)
        weights = -np.log(self.backend.uniforms(keys, self.positions))
        if self.sampling_weights is not None:
            weights *= self.sampling_weights
        resampled = Training(self._visit, self.selection)
        resampled.weights = weights / beside(
            self.backend.totals(weights)[:, None] / self.n_rows, weights
        )
        resampled.rngs, resampled._streams = self.rngs, self._streams
        return resampled

    def joint_crossproducts(self, *, rough: bool = False) -> np.ndarray:
        """ZᵀWZ for Z = (intercept, predictors, standardised target or its dummies), by chain.

        `rough` ones are right to about seven digits, or else NaN.
        """
        design = self.chains.table.design(self._regression.slots)
        if self._rest is None or self.weights is not None:
            rows = Rows(self.chains, self.selection, design, self.members, self.weights)
            return rows.crossproducts(rough=rough)
        products, trusted = self.chains.products_without(
            Rows(self.chains, self._rest, design), rough
        )
        if not trusted.all():
            doubtful = Rows(self.chains, self.selection, design, self.members[~trusted])
            products[~trusted] = np.nan if rough else doubtful.crossproducts()
        return products

    def donors(self, scores: np.ndarray) -> dict[str, Any]:
        """Rank these rows by their (chains, rows) `scores`, which are overwritten, for matching."""
        mask = (1 << (self.chains.table.n_rows - 1).bit_length()) - 1
        weights = _NO_WEIGHTS if self.sampling_weights is None else self.sampling_weights
        if self.chains.chores:
            self.chains.chores.appendleft(lambda: self.y)
        return donor_pool(self.backend.rank(scores, mask, self.by_chains), mask, self.y, weights)


def donor_pool(
    ranked: np.ndarray, mask: int, values: np.ndarray, weights: np.ndarray = _NO_WEIGHTS
) -> dict[str, Any]:
    """What matching needs of donors whose `ranked` scores index `values` in the bits `mask`."""
    edges = on_host(np.concatenate([ranked[:, :2], ranked[:, -2:]], axis=1))
    ends, blurred = edges[:, :: edges.shape[1] - 1], edges.view(np.int64) & ~mask
    # The index blurs a score, so the range is widened to hold the true ones.
    ends = ends + (abs(ends) * (mask * 2.0**-52) + 1e-280) * _OUTWARDS
    pool = {"ranked": ranked, "mask": mask, "values": values, "weights": weights, "ends": ends}
    is_tied = blurred[:, ::2] == blurred[:, 1::2]
    return pool | {"has_tied_end": is_tied[:, 0] | is_tied[:, -1]}


class Recipients(_Visited):
    """The rows to impute. Every draw returns (chains, rows), in the user's units or as codes."""

    _stream = _IMPUTE

    def __init__(self, visit: Visit, selection: Selection) -> None:
        super().__init__(visit, selection)
        if self.is_bounded and (crossed := np.greater(*self.continuous_limits)).any():
            raise FcsValueError(
                f"The bounds of column {self.column.label!r} leave no value in row "
                f"{self._first_row(crossed)!r}. Widen them, or bound the limiting column too."
            )

    def _first_row(self, marked: np.ndarray) -> Any:
        """The index label of the first row that is marked in any chain."""
        return self.column.series.index[self.positions[marked.any(axis=0)]].tolist()[0]

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return draw_kernels.subkeys(self._visit.keys, _NOISE)

    def uniform_noise(self) -> np.ndarray:
        """One uniform number a cell; the same at every call in a visit."""
        return self.backend.uniforms(self._keys, self.positions)

    def normal_noise(self) -> np.ndarray:
        """One standard normal number a cell; the same at every call in a visit."""
        return self.backend.normals(self._keys, self.positions)

    def draw_categories(self, chances: Callable[[Block], np.ndarray]) -> np.ndarray:
        """Draw a class from what `chances` gives for a block: (chains, classes, rows)."""

        def draw(block: Block) -> np.ndarray:
            given = chances(block)
            return self.backend.categories(self._keys, block.rows, given)

        return np.concatenate(list(self.each(draw)), axis=1)

    def match(
        self,
        donors: dict[str, Any],
        scores: np.ndarray,
        size: int,
        *,
        bootstrap: bool = True,
        outwards: bool | np.ndarray = False,
        unbounded: bool | np.ndarray = False,
    ) -> np.ndarray:
        """Draw one of the `size` donors nearest to `scores`, which are overwritten.

        Returns positions among the training rows, so `donors["values"][positions]` imputes. Bounds
        and sampling weights are honoured. Donors with equal scores are one group, from which each
        recipient draws anew. With `bootstrap`, donors have random weights, renewed at each visit.

        `outwards`, which may be a (chains, rows) mask, is for scores that predict the standardised
        target. Beyond the last donor, the drawn value then moves by the gap between the recipient's
        score and the mean one of its `size` donors, and the outer donor nearest in value is taken.
        Bounds do not hold where `unbounded`, a mask that broadcasts to (chains, rows), is true.
        """
        size, limits = min(size, len(donors["values"])), None
        if self.is_bounded:
            limits = np.where(unbounded, _NO_LIMITS, self.limits)
            limits = self._widened(limits, donors["values"].max(), donors["values"].min())
        how = Matching(size, bootstrap, self.positions, self._keys, limits, outwards, self.scale)
        chosen = self.backend.match(donors, scores, how, self.by_chains)
        if self.is_bounded and chosen.min() < 0:
            raise FcsValueError(
                f"No observed value of column {self.column.label!r} lies within its bounds in row "
                f"{self._first_row(chosen < 0)!r}. Widen the bounds, or use a method that "
                "needs no donor, such as 'norm'."
            )
        return chosen
