"""Finding columns that nearly determine each other and go missing together.

Imputed one at a time, such columns only predict each other, and keep their starting values. If
weight is there in kilograms and in pounds, and a row lacks both, each is imputed as the other was.

The search runs on a sample of rows. A quick look at all pairs finds the suspects. For each of them
it then tries, in turn, a function of one column, a product of several, and a linear regression.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fcs.data.column import Column

# The rows of the sample, and how many it has if there are over `_WIDE` design columns.
_ROWS, _ROWS_IF_WIDE, _WIDE = 1000, 400, 200
_LEAST_ROWS = 10
_MOST_LEVELS, _MOST_SOURCES, _MOST_FACTORS = 60, 40, 5
# The share of a start that one sweep keeps. Below this, five sweeps leave under 3% of it.
_LEAST_STRENGTH = 0.5
_EXACT_STRENGTH = 0.99
_SWEEPS = 5
_START_ERROR = 0.5  # How far off a start typically is, in residual standard deviations.
# The rows that measure a selection bias, and the standard errors of it that may be chance.
_SELECTION_ROWS, _CHANCE = 50_000, 2.5
# A column is examined past this squared rank correlation, or this variance inflation.
_NUMBER_SCREEN, _LEVEL_SCREEN, _INFLATION_SCREEN = 0.48, 0.1, 4.0
_TINY = 1e-10
_PRODUCT_ERROR = 1e-3  # The share of a logarithm's variance that a product may leave.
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
    def members(self) -> tuple[int, ...]:
        return (*self.sources, self.slot)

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
    together: np.ndarray,
) -> list[Dependence]:
    """Examine the columns that have `predictors`, the least complete first.

    A column that depends on others is no source of a later one, or it would hide what they depend
    on. `together` masks, among those columns in order, the pairs that a row may lack.
    """
    targets = sorted(predictors)
    together = together & ~np.eye(len(targets), dtype=bool)
    if not together.any():
        return []
    is_used = np.zeros(len(columns), dtype=bool)
    for slot, own in predictors.items():
        is_used[own] = is_used[slot] = True
    slots = np.flatnonzero(is_used)
    size = _ROWS if sum(columns[at].width for at in slots.tolist()) <= _WIDE else _ROWS_IF_WIDE
    search = _Search(columns, slots, spread_rows(len(columns[0].values), size, trainable))
    found: list[Dependence] = []

    def examine(slot: int) -> Dependence | None:
        met = np.compress(together[targets.index(slot)], targets)
        candidates = np.setdiff1d(predictors[slot], [one.slot for one in found])
        partners = {at for at in np.intersect1d(met, candidates).tolist() if slot in predictors[at]}
        return search.find(slot, candidates, partners) if partners else None

    biased = {}
    for slot in sorted(search.suspects(targets), key=lambda at: (-columns[at].n_missing, -at)):
        if (one := examine(slot)) and (bias := _selection_bias(columns, trainable, one)):
            biased[slot] = bias  # It waits, since its source may do better to depend on it.
        elif one:
            found.append(one)
    for slot in sorted(biased, key=biased.__getitem__):
        one = examine(slot)
        if one and _selection_bias(columns, trainable, one) < _START_ERROR * one.remainder:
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
    rows = spread_rows(len(has), _SELECTION_ROWS, has if trainable is None else has & trainable)
    sample = _RowSample(columns, np.unique([one.slot, *sources, *one.others]), rows)
    return max(sample.selection_bias(one.slot, at, one.others) for at in sources)


class _SourceFit(NamedTuple):
    """A regression on the columns `sources`, in the `rows` that have them all."""

    sources: list[int]
    rows: np.ndarray
    residuals: np.ndarray
    variance: float


class _Suspect(NamedTuple):
    """A column whose sources are sought. `y` and `ceiling` are as `_as_response` gives them."""

    slot: int
    y: np.ndarray
    ceiling: float
    is_candidate: np.ndarray
    partners: set[int]


class _RowSample:
    """Some rows of the columns in `slots`, with their `values` by slot.

    `x` is (design columns, rows): standardised numbers and dummies, 0 where not `seen`. `owners`
    holds the slot of each design column.
    """

    def __init__(self, columns: Sequence[Column], slots: np.ndarray, rows: np.ndarray) -> None:
        self._columns = columns
        slots = slots[[columns[at].n_levels <= _MOST_LEVELS for at in slots]]
        self.values = {at: columns[at].values[rows] for at in slots.tolist()}
        self.owners = slots.repeat([max(columns[at].n_levels, 1) for at in slots])
        parts = [_as_numbers(own, columns[at].n_levels) for at, own in self.values.items()]
        raw = np.vstack([np.empty((0, len(rows))), *parts])
        self.seen = ~np.isnan(raw)
        self.x = _standardised(raw, self.seen)

    def _design_of(self, slots: Iterable[int]) -> np.ndarray:
        """The mask of the design columns that come from `slots`."""
        is_wanted = np.zeros(len(self._columns), dtype=bool)
        is_wanted[list(slots)] = True
        return is_wanted[self.owners]

    def _as_response(self, slot: int, nearest: int) -> tuple[np.ndarray, float]:
        """A column as one standardised number, and the most of it that a normal one can explain.

        A level is scored by its mean of the design column `nearest`. The ceiling is that of a
        normal variable which is cut into groups of the levels' shares.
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
        ceiling = (np.diff(densities) ** 2 / np.maximum(shares, _TINY)).sum()
        return y / (np.nanstd(y) or 1), max(float(ceiling), 0.2)

    def _fit(self, y: np.ndarray, sources: list[int], rows: np.ndarray) -> _SourceFit:
        """Least squares, within the mask `rows`. With too few rows the variance is infinite."""
        own = self._design_of(sources)
        rows = rows & self.seen[own].all(axis=0)
        x = np.vstack([np.ones(np.count_nonzero(rows)), self.x[own][:, rows]])
        residuals, df = np.zeros(len(y)), x.shape[1] - len(x)
        if df < max(_LEAST_ROWS, len(x)):
            return _SourceFit(sources, rows, residuals, math.inf)
        slopes = np.linalg.solve(x @ x.T + _TINY * x.shape[1] * np.eye(len(x)), x @ y[rows])
        residuals[rows] = y[rows] - slopes @ x
        variance = max(float(residuals @ residuals) / df, _TINY)
        return _SourceFit(sources, rows, residuals, variance)

    def selection_bias(self, slot: int, source: int, others: Iterable[int]) -> float:
        """The mean residual of a column on `others` in the rows with `source`, less chance."""
        both = self.x[self.owners == slot] @ self.x.T * (self.owners == source)
        y = self._as_response(slot, int(np.abs(both).max(axis=0).argmax()))[0]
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

    def find(self, slot: int, candidates: np.ndarray, partners: set[int]) -> Dependence | None:
        """What holds a column in place: `partners` are the `candidates` that go missing with it."""
        is_candidate = self._design_of(candidates)
        closeness = self._closeness[self.owners == slot].max(axis=0) * is_candidate
        if not closeness.any():
            return None
        ranking = np.argsort(-closeness)[: min(np.count_nonzero(closeness), _MOST_FACTORS)]
        nearest = self.owners[ranking].tolist()
        suspect = _Suspect(slot, *self._as_response(slot, ranking[0]), is_candidate, partners)
        for source in dict.fromkeys(at for at in nearest[:3] if at in partners):
            if self._should_depend_on(source, slot):
                return None
            if self._is_function(slot, source):
                rest = self._fit_without(suspect, source)[1]
                spread = math.sqrt(min(rest.variance, 1))
                return Dependence(slot, (source,), (*rest.sources,), 1.0, spread, is_function=True)
        fit = self._select(suspect.y, is_candidate)
        product = self._find_product(slot, fit, nearest)
        if product and (factors := [at for at in product.slots if at in partners]):
            rest = self._fit_without(suspect, factors[0])[1]
            return Dependence(slot, (*factors,), (*rest.sources,), 1.0, 1.0, product=product)
        return self._find_linear(suspect, fit)

    def _find_linear(self, suspect: _Suspect, fit: _SourceFit) -> Dependence | None:
        """The partners in the best `fit` without which, alone or jointly, it is far worse."""
        slot, y, ceiling, is_candidate, partners = suspect
        if not (selected := [at for at in fit.sources if at in partners]):
            return None

        def strength(variance: float) -> float:
            # A category's score is no line even where a number fixes it, so it has a ceiling.
            lost = 1 - fit.variance / max(variance, _TINY)
            return lost if ceiling == 1 else min(max(lost, 0) / ceiling, 1) ** 2

        alone = {
            at: strength(self._fit(y, [o for o in fit.sources if o != at], fit.rows).variance)
            for at in selected
        }
        absent, rest = self._fit_without(suspect, selected[0])
        variance = min(rest.variance, 1.0)
        jointly = strength(variance)
        sources = [at for at in alone if max(alone[at], jointly * (at in absent)) > _LEAST_STRENGTH]
        if not sources:
            return None
        if variance < _LEAST_STRENGTH**2:
            # One item is a small part of a total, so far more of it is left than of the total.
            theirs = self._as_response(selected[0], int(np.argmax(self.owners == slot)))[0]
            left = self._select(theirs, is_candidate & ~self._design_of(absent)).variance
            variance = max(variance, min(left, 1.0))
        most = max(jointly, *alone.values())
        return Dependence(slot, (*sources,), (*rest.sources,), most, math.sqrt(variance))

    def _should_depend_on(self, source: int, slot: int) -> bool:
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
        while is_candidate.any() and fit.variance > _TINY and len(fit.sources) < _MOST_SOURCES:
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

    def _fit_without(self, suspect: _Suspect, source: int) -> tuple[set[int], _SourceFit]:
        """The partners that most rows lack if they lack these two, and the fit without them."""
        rows = np.isnan(self.values[suspect.slot]) & np.isnan(self.values[source])
        is_absent = 2 * np.count_nonzero(~self.seen[:, rows], axis=1) > np.count_nonzero(rows)
        absent = {source, *suspect.partners.intersection(self.owners[is_absent].tolist())}
        return absent, self._select(suspect.y, suspect.is_candidate & ~self._design_of(absent))

    def _find_product(self, slot: int, fit: _SourceFit, nearest: list[int]) -> Product | None:
        """The relation of a column to some of its sources or `nearest` ones, if it is a product.

        Its logarithm is regressed on theirs, and the least of them dropped until all are needed.
        """
        offered = dict.fromkeys([slot, *fit.sources[:_MOST_FACTORS], *nearest])
        slots = np.array([at for at in offered if _is_positive(self._columns[at])])
        if fit.variance <= _TINY or slot not in slots:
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
            if parts.min() > max(20 * error, _TINY * parts[0]):
                constant = float(powers @ logs.mean(axis=1))
                return Product(tuple(slots.tolist()), tuple(powers), constant)
            slots = np.delete(slots, 1 + parts[1:].argmin())
        return None


def _is_positive(column: Column) -> bool:
    """Zeros of some formats are read as tiny numbers, which would rule the logarithms."""
    is_number = not (column.n_levels or column.origin)
    return is_number and bool(column.extent[0] > _TINY * abs(column.extent[1]))


def spread_rows(n_rows: int, size: int, among: np.ndarray | None = None) -> np.ndarray:
    """At most `size` sorted rows, of all or of the mask `among`, spread by the golden ratio."""
    if among is not None:
        rows = np.flatnonzero(among)
        return rows[spread_rows(len(rows), size)]
    if n_rows <= size:
        return np.arange(n_rows)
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
        np.maximum(np.square(centred).sum(axis=1, keepdims=True) / counts, _TINY)
    )


def _correlations(x: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Of each pair of standardised rows of `x`, where both are `seen`."""
    squares = np.square(x) @ seen.T
    return x @ x.T / np.sqrt(np.maximum(squares * squares.T, _TINY))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Mean ranks within each row of `values`; NaN stays."""
    ranks = np.empty(values.shape)
    for own, ordered, out in zip(values, np.sort(values), ranks, strict=True):
        out[:] = np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")
    return np.where(np.isnan(values), np.nan, ranks)
