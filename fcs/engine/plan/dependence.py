"""Finding columns that nearly determine each other and go missing together.

Imputed one at a time, such columns only predict each other, and keep their starting values. The
search runs on a sample of rows, and picks a column's sources by forward selection.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fcs.data.column import Column

_ROWS, _ROWS_IF_WIDE, _WIDE = 1000, 400, 200
_LEAST_ROWS = 10
_MOST_LEVELS, _MOST_SOURCES = 60, 40
# The share of a start that one sweep keeps. Below this, five sweeps leave under 3% of it.
_LEAST_STRENGTH = 0.5
_EXACT_STRENGTH = 0.99
_SWEEPS = 5
_START_ERROR = 0.5  # How far off a start typically is, in residual standard deviations.
_SELECTION_ROWS, _CHANCE = 50_000, 2.5
# A column is examined past this squared rank correlation, or this variance inflation.
_NUMBER_SCREEN, _LEVEL_SCREEN, _INFLATION_SCREEN = 0.48, 0.1, 4.0
_EXACT = 1e-10
_PRODUCT_ERROR, _MOST_FACTORS = 1e-3, 5
_ALIKE = 0.9  # Two counts of missing values in this ratio are about the same.


class Product(NamedTuple):
    """Columns whose logarithms, times `powers`, add up to `constant`: height, weight and BMI."""

    slots: tuple[int, ...]
    powers: tuple[float, ...]
    constant: float


@dataclass(frozen=True)
class Dependence:
    """The column in `slot` is held in place by its `sources`, in rows that lack them too.

    `strength` is the share that they explain of the variance that the columns `others` leave.
    `spread` is what those leave of it or of its first source, in standard deviations. With
    `is_function`, the one source fixes its value.
    """

    slot: int
    sources: tuple[int, ...]
    others: tuple[int, ...]
    strength: float
    spread: float
    is_function: bool = False
    product: Product | None = None

    @property
    def remainder(self) -> float:
        """The share of a start that the default number of ordinary sweeps would leave."""
        return self.strength**_SWEEPS

    @property
    def is_exact(self) -> bool:
        return self.strength > _EXACT_STRENGTH or self.product is not None


def find_dependences(
    columns: Sequence[Column],
    predictors: Mapping[int, np.ndarray],
    trainable: np.ndarray | None,
    together: np.ndarray | None,
) -> list[Dependence]:
    """Examine the columns that have `predictors`, the least complete first.

    A column that depends on others is no source of a later one, or it would hide what they depend
    on. `together` masks, among those columns in order, the pairs that share a missing row; None
    stands for all.
    """
    targets = sorted(predictors)
    if together is not None:
        together = together & ~np.eye(len(targets), dtype=bool)
        if not together.any():
            return []
    is_used = np.zeros(len(columns), dtype=bool)
    for slot, own in predictors.items():
        is_used[own] = is_used[slot] = True
    slots = np.flatnonzero(is_used)
    size = _ROWS if sum(columns[at].width for at in slots.tolist()) <= _WIDE else _ROWS_IF_WIDE
    sample = _Search(columns, slots, _spread_rows(len(columns[0].values), trainable, size))
    found: list[Dependence] = []

    def examined(slot: int) -> tuple[Dependence | None, float]:
        met = targets if together is None else np.compress(together[targets.index(slot)], targets)
        candidates = np.setdiff1d(predictors[slot], [one.slot for one in found])
        partners = {at for at in np.intersect1d(met, candidates).tolist() if slot in predictors[at]}
        one = sample.dependence(slot, candidates, partners) if partners else None
        return one, _selection_bias(columns, trainable, one) if one else 0.0

    doubtful = {}
    for slot in sorted(sample.suspects(targets), key=lambda at: (-columns[at].n_missing, -at)):
        one, bias = examined(slot)
        if bias:  # Its source may do better to follow it.
            doubtful[slot] = bias
        elif one:
            found.append(one)
    for slot in sorted(doubtful, key=lambda at: doubtful[at]):
        one, bias = examined(slot)
        if one and bias < _START_ERROR * one.remainder:
            found.append(one)
    return found


def _selection_bias(
    columns: Sequence[Column], trainable: np.ndarray | None, one: Dependence
) -> float:
    """How far a column is above or below its prediction in the rows that have one of its sources.

    A source is drawn first, from a model of those rows that lacks the column. That is biased if its
    being missing depends on the column. The result is in residual standard deviations, less chance.
    """
    has = ~columns[one.slot].missing
    sources = [s for s in one.sources if np.count_nonzero(columns[s].missing & has) >= _LEAST_ROWS]
    if not sources:
        return 0.0
    rows = _spread_rows(len(has), has if trainable is None else has & trainable, _SELECTION_ROWS)
    sample = _RowSample(columns, np.unique([one.slot, *sources, *one.others]), rows)
    return max(sample.selection_bias(one.slot, at, one.others) for at in sources)


class _SourceFit(NamedTuple):
    """A regression on the columns `sources`, in the `rows` that have them all."""

    sources: list[int]
    rows: np.ndarray
    residuals: np.ndarray
    variance: float


class _RowSample:
    """Some rows of the columns in `slots`: `values` by slot, and as numbers and dummies in `x`."""

    def __init__(self, columns: Sequence[Column], slots: np.ndarray, rows: np.ndarray) -> None:
        self._columns = columns
        slots = slots[[columns[at].n_levels <= _MOST_LEVELS for at in slots]]
        self.values = {at: columns[at].values[rows] for at in slots.tolist()}
        self.owners = slots.repeat([max(columns[at].n_levels, 1) for at in slots])
        parts = [_as_numbers(own, columns[at].n_levels) for at, own in self.values.items()]
        raw = np.vstack([np.empty((0, len(rows))), *parts])
        self.seen = ~np.isnan(raw)
        self.x = _standardised(raw, self.seen)

    def _of(self, slots: Iterable[int]) -> np.ndarray:
        """The mask of the rows of `x` that come from `slots`."""
        is_wanted = np.zeros(len(self._columns), dtype=bool)
        is_wanted[list(slots)] = True
        return is_wanted[self.owners]

    def _target(self, slot: int, nearest: int) -> tuple[np.ndarray, float]:
        """A column as one standardised number, and the most of it that a normal one can explain.

        Levels are scored by their means of the row `nearest` of `x`.
        """
        values, own = self.values[slot], self.owners == slot
        if not (n_levels := self._columns[slot].n_levels):
            return np.where(np.isnan(values), np.nan, self.x[own][0]), 1.0
        both = ~np.isnan(values) & self.seen[nearest]
        codes = values[both].astype(np.intp)
        counts = np.bincount(codes, minlength=n_levels)
        means = np.bincount(codes, self.x[nearest, both], n_levels) / np.maximum(counts, 1)
        y = np.append(means, np.nan)[np.nan_to_num(values, nan=n_levels).astype(np.intp)]
        shares = counts[np.argsort(means)] / counts.sum()
        cuts = ndtri(np.append(0, shares.cumsum()).clip(0, 1))
        densities = np.exp(-(cuts**2) / 2) / math.sqrt(2 * math.pi)
        ceiling = (np.diff(densities) ** 2 / np.maximum(shares, _EXACT)).sum()
        return y / (np.nanstd(y) or 1), max(float(ceiling), 0.2)

    def _fit(self, y: np.ndarray, sources: list[int], rows: np.ndarray) -> _SourceFit:
        own = self._of(sources)
        rows = rows & self.seen[own].all(axis=0)
        x = np.vstack([np.ones(np.count_nonzero(rows)), self.x[own][:, rows]])
        residuals, df = np.zeros(len(y)), x.shape[1] - len(x)
        if df < max(_LEAST_ROWS, len(x)):
            return _SourceFit(sources, rows, residuals, math.inf)
        slopes = np.linalg.solve(x @ x.T + _EXACT * x.shape[1] * np.eye(len(x)), x @ y[rows])
        residuals[rows] = y[rows] - slopes @ x
        variance = max(float(residuals @ residuals) / df, _EXACT)
        return _SourceFit(sources, rows, residuals, variance)

    def selection_bias(self, slot: int, source: int, others: Iterable[int]) -> float:
        """The mean residual of a column on `others` in the rows with `source`, less chance."""
        both = self.x[self.owners == slot] @ self.x.T * (self.owners == source)
        y = self._target(slot, int(np.abs(both).max(axis=0).argmax()))[0]
        fit = self._fit(y, [at for at in others if at != source], ~np.isnan(y))
        own = fit.residuals[fit.rows & ~np.isnan(self.values[source])]
        if not len(own) or fit.variance == math.inf:
            return 0.0
        error = math.sqrt(1 / len(own) - 1 / np.count_nonzero(fit.rows))
        return max(abs(own.mean()) / math.sqrt(fit.variance) - _CHANCE * error, 0.0)


class _Search(_RowSample):
    """A sample in which to look for each column's sources."""

    def __init__(self, columns: Sequence[Column], slots: np.ndarray, rows: np.ndarray) -> None:
        super().__init__(columns, slots, rows)
        self._is_number = np.array([not columns[at].n_levels for at in self.owners], dtype=bool)
        self._squares = np.square(self.x)
        seen = self.seen.astype(float)
        is_telling = (seen @ seen.T >= _LEAST_ROWS) & (self.owners[:, None] != self.owners)
        self._correlations = _correlations(self.x, seen) * is_telling
        # Long tails can hide a line from the ranks, or a curve from the values.
        ranks = np.where(self.seen, self.x, np.nan)
        ranks[self._is_number] = _ranks(ranks[self._is_number])
        by_ranks = _correlations(_standardised(ranks, self.seen), seen) * is_telling
        self._closeness = np.maximum(np.abs(self._correlations), np.abs(by_ranks))

    def suspects(self, slots: list[int]) -> list[int]:
        """Those of `slots` that other columns may predict well, by a quick look at all pairs."""
        best = self._closeness.max(axis=1, initial=0) ** 2
        is_suspect = best > np.where(self._is_number, _NUMBER_SCREEN, _LEVEL_SCREEN)
        if 2 * len(best) < self.x.shape[1]:
            values, vectors = np.linalg.eigh(self._correlations + np.eye(len(best)))
            inflation = np.square(vectors) @ (1 / np.maximum(values, 0.01))
            is_suspect |= inflation > _INFLATION_SCREEN
        else:
            is_suspect |= best > _LEVEL_SCREEN
        return np.intersect1d(self.owners[is_suspect], slots).tolist()

    def dependence(
        self, slot: int, candidates: np.ndarray, partners: set[int]
    ) -> Dependence | None:
        """What holds a column in place, among the `partners` that go missing with it."""
        is_candidate = self._of(candidates)
        closeness = self._closeness[self.owners == slot].max(axis=0) * is_candidate
        if not closeness.any():
            return None
        ranking = np.argsort(-closeness)[: min(np.count_nonzero(closeness), _MOST_FACTORS)]
        nearest = ranking[:3]
        y, ceiling = self._target(slot, nearest[0])
        for source in dict.fromkeys(self.owners[nearest].tolist()):
            if source in partners and self._had_better_follow(source, slot):
                return None
            if source in partners and self._is_function(slot, source):
                rest = self._without(y, slot, source, is_candidate, partners)[1]
                spread = math.sqrt(min(rest.variance, 1))
                return Dependence(slot, (source,), (*rest.sources,), 1.0, spread, is_function=True)
        fit = self._select(y, is_candidate)
        product = self._product(slot, fit, self.owners[ranking].tolist())
        if product and (factors := [at for at in product.slots if at in partners]):
            rest = self._without(y, slot, factors[0], is_candidate, partners)[1]
            return Dependence(slot, (*factors,), (*rest.sources,), 1.0, 1.0, product=product)
        if not (held := [at for at in fit.sources if at in partners]):
            return None

        def strength(variance: float) -> float:
            # A category's score is no line even where a number fixes it, so it has a ceiling.
            lost = 1 - fit.variance / max(variance, _EXACT)
            return lost if ceiling == 1 else min(max(lost, 0) / ceiling, 1) ** 2

        alone = {
            at: strength(self._fit(y, [o for o in fit.sources if o != at], fit.rows).variance)
            for at in held
        }
        absent, rest = self._without(y, slot, held[0], is_candidate, partners)
        variance = min(rest.variance, 1.0)
        jointly = strength(variance)
        sources = [at for at in held if max(alone[at], jointly * (at in absent)) > _LEAST_STRENGTH]
        if not sources:
            return None
        if variance < _LEAST_STRENGTH**2:
            # One item is a small part of a total, so far more of it is left than of the total.
            theirs = self._target(held[0], int(np.argmax(self.owners == slot)))[0]
            left = self._select(theirs, is_candidate & ~self._of(absent)).variance
            variance = max(variance, min(left, 1.0))
        spread = math.sqrt(variance)
        most = max(jointly, *alone.values())
        return Dependence(slot, (*sources,), (*rest.sources,), most, spread)

    def _had_better_follow(self, source: int, slot: int) -> bool:
        """Whether `source` is a coarser or more skewed form of a column, missing about as often."""
        if self._columns[source].n_missing < _ALIKE * self._columns[slot].n_missing:
            return False
        if not self._is_function(source, slot):
            return False
        skew = [np.abs(np.mean(self.x[self.owners == at] ** 3)) for at in (source, slot)]
        are_numbers = not (self._columns[source].n_levels or self._columns[slot].n_levels)
        return not self._is_function(slot, source) or (are_numbers and skew[0] > skew[1] + 0.05)

    def _is_function(self, slot: int, source: int) -> bool:
        """Whether a column is a recoding, a rounding, a monotone function or groups of `source`."""
        y, x = self.values[slot], self.values[source]
        both = np.flatnonzero(~np.isnan(y + x))
        order = both[np.argsort(x[both])]
        steps = np.diff(y[order])
        if np.count_nonzero(steps[np.diff(x[order]) == 0]):
            return False
        counts = np.unique(y[both], return_counts=True)[1]
        if len(both) - counts.max(initial=0) < _LEAST_ROWS:
            return False
        if n_levels := self._columns[source].n_levels:
            return len(both) >= n_levels + _LEAST_ROWS
        if self._columns[slot].n_levels:
            return np.count_nonzero(steps) == len(counts) - 1
        return bool((steps >= 0).all() or (steps <= 0).all())

    def _select(self, y: np.ndarray, is_candidate: np.ndarray) -> _SourceFit:
        """Add the column that best predicts the residuals, while its gain is more than chance."""
        fit, is_candidate = self._fit(y, [], ~np.isnan(y)), is_candidate.copy()
        chance = 2 * math.log(len(is_candidate)) + 1
        while is_candidate.any() and fit.variance > _EXACT and len(fit.sources) < _MOST_SOURCES:
            squares = self._squares @ fit.rows
            gains = np.square(self.x @ fit.residuals) / np.maximum(squares, 1) * is_candidate
            slot = int(self.owners[gains.argmax()])
            is_candidate &= self.owners != slot
            larger = self._fit(y, [*fit.sources, slot], fit.rows)
            before = np.square(fit.residuals[larger.rows]).sum()
            if before - np.square(larger.residuals).sum() <= chance * larger.variance:
                break
            fit = larger
        return fit

    def _without(
        self, y: np.ndarray, slot: int, source: int, is_candidate: np.ndarray, partners: set[int]
    ) -> tuple[set[int], _SourceFit]:
        """The columns that most rows lack if they lack these two, and the fit without them."""
        rows = np.isnan(self.values[slot]) & np.isnan(self.values[source])
        is_absent = 2 * np.count_nonzero(~self.seen[:, rows], axis=1) > np.count_nonzero(rows)
        absent = {source, *partners.intersection(self.owners[is_absent].tolist())}
        return absent, self._select(y, is_candidate & ~self._of(absent))

    def _product(self, slot: int, fit: _SourceFit, nearest: list[int]) -> Product | None:
        """The relation of a column to some of its sources or `nearest` ones, if it is a product."""
        offered = dict.fromkeys([slot, *fit.sources[:_MOST_FACTORS], *nearest])
        slots = np.array([at for at in offered if _is_positive(self._columns[at])])
        if fit.variance <= _EXACT or slot not in slots:
            return None
        while len(slots) > 2:
            logs = np.log([self.values[at] for at in slots])
            logs = logs[:, ~np.isnan(logs).any(axis=0)]
            if logs.shape[1] < len(slots) + _LEAST_ROWS:
                slots = slots[:-1]
                continue
            centred = logs - logs.mean(axis=1, keepdims=True)
            powers = np.append(1, -np.linalg.lstsq(centred[1:].T, centred[0])[0])
            error = np.square(powers @ centred).sum()
            parts = np.square(centred).sum(axis=1) * powers**2
            if error >= min(_PRODUCT_ERROR, fit.variance / 4) * parts[0]:
                return None
            if parts.min() > max(20 * error, _EXACT * parts[0]):
                constant = float(powers @ logs.mean(axis=1))
                return Product(tuple(slots.tolist()), tuple(powers), constant)
            slots = np.delete(slots, 1 + parts[1:].argmin())
        return None


def _is_positive(column: Column) -> bool:
    """Zeros of some formats are read as tiny numbers, which would rule the logarithms."""
    is_number = not (column.n_levels or column.origin)
    return is_number and bool(column.extent[0] > _EXACT * abs(column.extent[1]))


def _spread_rows(n_rows: int, among: np.ndarray | None, size: int) -> np.ndarray:
    """At most `size` rows from all over the table, or from the mask `among`."""
    rows = None if among is None else np.flatnonzero(among)
    n = n_rows if rows is None else len(rows)
    places = np.arange(n) if n <= size else scattered_rows(n, size)
    return places if rows is None else rows[places]


def scattered_rows(n_rows: int, size: int) -> np.ndarray:
    """About `size` distinct rows of `n_rows`, in order, at multiples of the golden section."""
    return np.unique((np.arange(size) * (math.sqrt(5) - 1) / 2 % 1 * n_rows).astype(np.intp))


def _as_numbers(values: np.ndarray, n_levels: int) -> np.ndarray:
    if not n_levels:
        return values[None]
    return np.where(np.isnan(values), np.nan, values == np.arange(n_levels)[:, None])


def _standardised(raw: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Give (columns, rows) values mean 0 and variance 1, with zeros for the missing ones."""
    counts = np.maximum(seen.sum(axis=1, keepdims=True), 1)
    centred = np.where(seen, raw - np.where(seen, raw / counts, 0).sum(axis=1, keepdims=True), 0)
    reach = np.abs(centred).max(axis=1, keepdims=True, initial=0)
    is_constant = np.fmin.reduce(raw, axis=1) == np.fmax.reduce(raw, axis=1)
    centred /= np.where((reach > 0) & ~is_constant[:, None], reach, np.inf)
    return centred / np.sqrt(
        np.maximum(np.square(centred).sum(axis=1, keepdims=True) / counts, _EXACT)
    )


def _correlations(x: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Of each pair of standardised rows of `x`, where both are `seen`."""
    squares = np.square(x) @ seen.T
    return x @ x.T / np.sqrt(np.maximum(squares * squares.T, _EXACT))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Mean ranks within each row of `values`; NaN stays."""
    ranks = np.empty(values.shape)
    for own, ordered, out in zip(values, np.sort(values), ranks, strict=True):
        out[:] = np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")
    return np.where(np.isnan(values), np.nan, ranks)
