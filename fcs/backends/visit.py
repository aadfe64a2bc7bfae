"""`Training` and `Recipients` for the rows of one table; `interface` documents their members."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.random.bit_generator import ISpawnableSeedSequence

from fcs.backends.chains import Block, Chains, Rows
from fcs.backends.cpu.draw_kernels import subkeys, uniforms
from fcs.backends.interface import Recipients, Submodel, Training
from fcs.backends.protocol import DonorPool, Matching, beside, index_mask, on_host
from fcs.backends.table import Field, Selection, Table, is_scarce
from fcs.data.column import Column, LevelColumn
from fcs.errors import FcsValueError

_FIT, _BOOTSTRAP, _IMPUTE, _NOISE, _FIRST_PARAMETERS = range(5)
_NO_LIMITS = np.array([-np.inf, np.inf])[:, None, None]
_TYPICAL_VALUES = 65_536


@dataclass(frozen=True, eq=False)
class ConditionalModel:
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

    def without(self, slots: Iterable[int]) -> "ConditionalModel":
        kept = ~np.isin(self.predictors, list(slots))
        return replace(self, predictors=self.predictors[kept], roles=self.roles[kept])

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """The predictors, then the target."""
        return np.append(self.predictors, self.slot)


@dataclass(frozen=True, eq=False)
class Visit:
    """One step of the chains `members`, each with its random key and its memory.

    The target is what the `submodels`, one after another, make of the column. A visit of one chain
    that `reads_imputed_target` may train on rows in which the chain has imputed it.
    """

    chains: Chains
    members: np.ndarray
    regression: ConditionalModel
    keys: np.ndarray
    memory: list[dict[str, Any]]
    record: Callable[[int, str, bool], None]
    submodels: tuple[Submodel, ...] = ()
    reads_imputed_target: bool = False

    def of_chains(self, own: slice) -> "Visit":
        """The same for some of the chains."""
        return replace(
            self, members=self.members[own], keys=self.keys[own], memory=self.memory[own]
        )

    def within(self, submodel: Submodel) -> "Visit":
        """The visit of a submodel."""
        regression, submodels = self.regression, (*self.submodels, submodel)
        if submodel.target:
            old = regression.column
            column = _plain_column(old.label, old.series, old.values, submodel.n_levels)
            regression = replace(regression, column=column, limits=None)
        keys = subkeys(self.keys, -1 - zlib.crc32(submodel.name.encode()))
        return replace(self, regression=regression, keys=keys, submodels=submodels)

    @property
    def is_transformed(self) -> bool:
        return bool(self.submodels) and any(one.target for one in self.submodels)

    def targets(self, values: np.ndarray) -> np.ndarray:
        """Pass observed values of the column through the submodels, which may drop some."""
        for one in self.submodels:
            values = values[one.rows(values)] if one.rows else values
            values = one.target(values).astype(float) if one.target else values
        return values

    def centre_and_scale(self) -> tuple[float, float]:
        """Those of the target, which are the same for any rows."""
        own = self.chains.table.fields[self.regression.slot]
        if self.is_transformed:
            typical = own.typical[:: 1 + len(own.typical) // _TYPICAL_VALUES]
            with np.errstate(all="ignore"):
                typical = self.targets(typical[~np.isnan(typical)])
            n_levels = self.regression.column.n_levels
            own = Field((), typical, own.rows, typical[np.isfinite(typical)], n_levels)
        return own.centre_and_scale


def _plain_column(label: Any, series: pd.Series, values: np.ndarray, n_levels: int) -> Column:
    if n_levels:
        return LevelColumn(label, series, values, levels=np.arange(n_levels))
    return Column(label, series, values)


class _TableRows(Rows):
    _stream: int

    def __init__(self, visit: Visit, selection: Selection) -> None:
        table, regression = visit.chains.table, visit.regression
        design = table.design(regression.predictors)
        super().__init__(visit.chains, selection, design, visit.members)
        self.visit, self._regression, self._table = visit, regression, table
        self.positions = selection.rows
        self.column = regression.column
        self.columns = [regression.column, *regression.companions.values()]
        self.centre, self.scale = visit.centre_and_scale()
        self.is_bounded = regression.limits is not None

    @functools.cached_property
    def rngs(self) -> list[np.random.Generator]:
        return generators(subkeys(self.visit.keys, self._stream))

    def log(self, chain: int | np.integer | None, message: str, *, warn: bool = False) -> None:
        for member in self.members if chain is None else [self.members[chain]]:
            self.visit.record(int(member), message, warn)

    @property
    def is_scarce(self) -> bool:
        return is_scarce(len(self.column.values) - self.column.n_missing, self.column)

    @property
    def _fields(self) -> list[Field]:
        return [self._table.fields[slot] for slot in self.design.slots]

    @functools.cached_property
    def predictor_names(self) -> list[str]:
        return [name for one in self._fields for name in one.names]

    @property
    def predictor_labels(self) -> list[str]:
        return [one.label for one in self._fields for _ in one.names]

    @property
    def predictor_levels(self) -> list[int]:
        return [one.n_levels for one in self._fields]

    def predictor(self, number: int, chain: int) -> np.ndarray:
        return self.chains.current(self.design.slots[number], self.members[chain], self.positions)

    def map_chains(self, function: Callable[[int], Any]) -> list[Any]:
        return list(self.chains.spread(function, range(self.n_chains)))

    def _by_column(self, by_predictor: np.ndarray) -> np.ndarray:
        return np.repeat(by_predictor, self._table.widths[self.design.slots])

    @property
    def is_dummy(self) -> np.ndarray:
        return self._by_column(self._table.is_categorical[self.design.slots])

    def in_user_units(self, x: np.ndarray) -> np.ndarray:
        return x / self._by_column(self.design.factors) + self._by_column(self.design.centres)

    @property
    def roles(self) -> np.ndarray:
        return self._by_column(self._regression.roles)

    @property
    def clusters(self) -> np.ndarray | None:
        clusters = self._regression.clusters
        return None if clusters is None else clusters[self.positions]

    @functools.cached_property
    def limits(self) -> np.ndarray:
        limits = np.empty((2, self.n_chains, self.n_rows))
        for side, limit in zip(limits, self._regression.limits or (-np.inf, np.inf), strict=True):
            if isinstance(limit, int):
                rows = self.positions
                side[:] = [self.chains.current(limit, chain, rows) for chain in self.members]
                side += self._table.fields[limit].origin - self.column.origin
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
        return self.column.before_rounding(self.limits)

    @functools.cached_property
    def standard_limits(self) -> np.ndarray:  # type: ignore[override]
        return (self.continuous_limits - self.centre) / self.scale


class TableTraining(_TableRows):
    """`rest` is given when it holds all other rows of the table, and is worth subtracting."""

    _stream, _is_resampled = _FIT, False

    def __init__(self, visit: Visit, selection: Selection, rest: Selection | None = None) -> None:
        super().__init__(visit, selection)
        self._rest, self._streams = rest, itertools.count(_FIRST_PARAMETERS)
        self.memory = visit.memory
        self.sampling_weights: np.ndarray | None = None
        if self._regression.weights is not None and self.n_rows:
            weights = self._regression.weights[selection.rows]
            self.sampling_weights = weights / weights.mean()
            self.weights = np.broadcast_to(self.sampling_weights, (self.n_chains, self.n_rows))

    @functools.cached_property
    def y(self) -> np.ndarray:  # type: ignore[override]
        if self.visit.reads_imputed_target:
            values = self.chains.current(self._regression.slot, self.members[0], self.positions)
        else:
            values = self._table.panel.values[self._regression.slot].take(self.positions)
        if not self.visit.is_transformed:
            return values
        with np.errstate(all="ignore"):
            targets = self.visit.targets(values)
        _check_targets(targets, values, self.visit.submodels[-1], self.column.n_levels)
        return targets

    @functools.cached_property
    def standard_y(self) -> np.ndarray:  # type: ignore[override]
        if self.column.n_levels:
            return self.y.astype(np.intp)
        return (self.y - self.centre) / self.scale

    @property
    def ys(self) -> np.ndarray:
        return np.array([self.y, *(one.values[self.positions] for one in self.columns[1:])])

    def log_scarcity(self, chain: int | np.integer | None, remedy: str) -> None:
        count = f"has only {self.n_rows} observed value{'s' * (self.n_rows > 1)}"
        self.log(chain, f"{count}, so {remedy}")
        if not self.is_scarce:
            message = (
                f"{count} for its model, too few to fit it in full; logged_events has the details. "
                "Choose fewer predictors, for example with fcs.quickpred"
            )
            self.log(chain, message, warn=True)

    def uniforms(self, count: int) -> np.ndarray:
        return uniforms(subkeys(self.visit.keys, next(self._streams)), np.arange(count))

    def level_counts(self) -> np.ndarray:
        return on_host(np.bincount(self.standard_y, minlength=self.column.n_levels))

    def derive(self, submodel: Submodel) -> "TableTraining":
        memory = [own.setdefault(f"submodel {submodel.name}", {}) for own in self.memory]
        visit = replace(self.visit.within(submodel), memory=memory)
        return self._subset(visit, submodel.rows(self.y) if submodel.rows else None)

    def without(self, values: np.ndarray) -> "TableTraining":
        kept = ~np.isin(self.y, beside(values, self.y))
        return self if kept.all() else self._subset(self.visit, kept)

    def _subset(self, visit: Visit, kept: np.ndarray | None) -> "TableTraining":
        """The rows that the mask `kept` marks, or else all."""
        selection = self.selection
        if kept is not None:
            selection = Selection(self._table, self.positions[kept], self._regression.slots)
        subset = TableTraining(visit, selection)
        if not self._table.is_partition:
            check_any_left(subset)
        return subset.bootstrapped() if self._is_resampled else subset

    def bootstrapped(self) -> "TableTraining":
        keys = subkeys(self.visit.keys, _BOOTSTRAP)
        weights = -np.log(self.backend.uniforms(keys, self.positions))
        if self.sampling_weights is not None:
            weights *= self.sampling_weights
        resampled = TableTraining(self.visit, self.selection)
        means = self.backend.totals(weights)[:, None] / self.n_rows
        resampled.weights = weights / beside(means, weights)
        resampled.rngs, resampled._streams = self.rngs, self._streams
        resampled._is_resampled = True
        return resampled

    def joint_crossproducts(self, *, rough: bool = False) -> np.ndarray:
        if self.visit.is_transformed:
            return self._bordered(self.crossproducts())
        design = self._table.design(self._regression.slots)
        if self._rest is None or self.weights is not None:
            rows = Rows(self.chains, self.selection, design, self.members, self.weights)
            return rows.crossproducts(rough=rough)
        rest = Rows(self.chains, self._rest, design)
        products, trusted = self.chains.products_without(rest, rough)
        if not trusted.all():
            doubtful = Rows(self.chains, self.selection, design, self.members[~trusted])
            products[~trusted] = np.nan if rough else doubtful.crossproducts()
        return products

    def _bordered(self, products: np.ndarray) -> np.ndarray:
        """Add to XᵀWX the rows and columns of a target that is no field of the table."""
        targets, xp = self.standard_y[None], self.backend.xp
        if n_levels := self.column.n_levels:
            targets = (targets == xp.arange(1, n_levels)[:, None]).astype(float)
        weights = xp.ones((self.n_chains, self.n_rows)) if self.weights is None else self.weights
        weighted = weights[:, None] * targets
        mixed = self.project(weighted)
        # A level's dummy meets only itself.
        squares = mixed[:, :, 0] if n_levels else self.backend.totals(weighted[:, 0] * targets)
        corner = squares.reshape(self.n_chains, -1, 1) * np.eye(len(targets))
        return np.block([[products, mixed.swapaxes(1, 2)], [mixed, corner]])

    def donors(
        self, scores: np.ndarray, *, sought_by: np.ndarray | None = None, size: int = 1
    ) -> DonorPool:
        mask = index_mask(self._table.n_rows)
        if self.chains.prefetch_queue:
            self.chains.prefetch_queue.appendleft(lambda: self.y)
        ranked = self.backend.rank(scores, mask, self.by_chains)
        return DonorPool.from_ranked(ranked, mask, self.y, self.sampling_weights)


def check_any_left(training: Training) -> None:
    if not training.n_rows:
        raise FcsValueError(
            f"No observed value of column {training.column.label!r} is left to learn from; "
            "exclude fewer."
        )


def _check_targets(targets: np.ndarray, values: np.ndarray, of: Submodel, n_levels: int) -> None:
    is_valid = np.isfinite(targets)
    if n_levels:
        is_valid &= (targets >= 0) & (targets < n_levels) & (targets == np.rint(targets))
    if not is_valid.all():
        wanted = f"a code below {n_levels}" if n_levels else "finite"
        raise FcsValueError(
            f"The target of submodel {of.name!r} is not {wanted} where the column holds "
            f"{on_host(values[~is_valid])[0]:g}. Leave such values out with its argument rows."
        )


class TableRecipients(_TableRows):
    """A cell's noise follows from its row's place in the table, or from its identity if any."""

    _stream = _IMPUTE

    def __init__(self, visit: Visit, selection: Selection) -> None:
        super().__init__(visit, selection)
        self._numbers = self._table.noise_numbers(self.positions)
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
        return subkeys(self.visit.keys, _NOISE)

    @functools.cached_property
    def rngs(self) -> list[np.random.Generator]:
        if self._table.identities is None:
            return super().rngs
        # Otherwise every call on new rows would repeat the same numbers.
        return generators(subkeys(self._keys, int(self._numbers.sum())))

    def uniform_noise(self) -> np.ndarray:
        return self.backend.uniforms(self._keys, self._numbers)

    def normal_noise(self) -> np.ndarray:
        return self.backend.normals(self._keys, self._numbers)

    def draw_categories(self, chances: Callable[[Block], np.ndarray]) -> np.ndarray:
        def draw(block: Block) -> np.ndarray:
            given = chances(block)
            return self.backend.categories(self._keys, self._numbers[block.span], given)

        return np.concatenate(list(self.each(draw)), axis=1)

    def derive(self, submodel: Submodel) -> "TableRecipients":
        return TableRecipients(self.visit.within(submodel), self.selection)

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
        size, limits = min(size, len(donors.values)), None
        if self.is_bounded:
            limits = np.where(unbounded, _NO_LIMITS, self.limits)
            limits = self._widened(limits, donors.values.max(), donors.values.min())
        how = Matching(size, bootstrap, self._numbers, self._keys, limits, outwards, self.scale)
        chosen = self.backend.match(donors.with_room_for(self.n_rows), scores, how, self.by_chains)
        if self.is_bounded and chosen.min() < 0:
            raise FcsValueError(
                f"No observed value of column {self.column.label!r} lies within its bounds in row "
                f"{self._first_row(chosen < 0)!r}. Widen the bounds, or use a method that "
                "needs no donor, such as 'norm'."
            )
        return chosen


def visit_arrays(
    y: np.ndarray,
    x: np.ndarray,
    x_new: np.ndarray,
    rng: np.random.Generator,
    *,
    n_levels: int = 0,
    names: list[str] | None = None,
    memory: dict | None = None,
    log: Callable[[str, bool], None] = lambda message, warn: None,
) -> tuple[Training, Recipients]:
    """Return one chain's training rows (`y`, `x`) and recipients (`x_new`), seeded from `rng`.

    `x` and `x_new` are (rows, predictors), without an intercept. `y` holds numbers, or codes below
    `n_levels`. `log` gets each event's message, and whether it deserves a warning.
    """
    n, p = x.shape
    n_rows = n + len(x_new)
    values = np.append(y, np.full(len(x_new), np.nan))
    series, rows = pd.Series(values, copy=False), np.arange(n_rows)
    column = _plain_column("y", series, values, n_levels)
    fields = {p: Field(("y",), values, rows[n:], values, n_levels)}
    for j, own in enumerate(np.concatenate([x.T, x_new.T], axis=1, dtype=float)):
        fields[j] = Field((names[j] if names else f"x{j + 1}",), own, rows[:0], own[:n])
    table, slots = Table(fields, n_rows), np.arange(p + 1)
    chains = Chains(table, 1, slots[:0])
    visit = Visit(
        chains,
        chains.everyone,
        ConditionalModel(column, p, slots[:p], np.ones(p, dtype=np.int64)),
        rng.integers(2**64, size=1, dtype=np.uint64),
        [{} if memory is None else memory],
        lambda chain, message, warn: log(message, warn),
    )
    known, wanted = (Selection(table, part, slots) for part in (rows[:n], rows[n:]))
    return TableTraining(visit, known), TableRecipients(visit, wanted)


class _MixedKey(ISpawnableSeedSequence):
    """A key that is already well mixed, and so can skip the slow hashing of `SeedSequence`."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        # SFC64's author seeds all its words with one number, and discards twelve outputs.
        return np.array([self._key] * n_words, np.uint64).astype(dtype, copy=False)

    def spawn(self, n_children: int) -> list[Any]:
        self._parent = self._parent or np.random.SeedSequence(self._key)
        return self._parent.spawn(n_children)


def generators(keys: np.ndarray) -> list[np.random.Generator]:
    seeds: list[Any] = [_MixedKey(key) for key in keys.tolist()]
    return [np.random.Generator(np.random.SFC64(seed)) for seed in seeds]
