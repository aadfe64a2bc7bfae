"""Rows grouped by cluster, and the imputation of columns that have one value in each."""

import functools
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from fcs.kit import FcsValueError, Method, Model, Recipients, Training, visit_arrays
from fcs.methods.matching import Pmm
from fcs.methods.normal import Norm

# Differences below this share of a column's spread are rounding error.
_ROUNDING = 1e-9


class Grouping:
    """Some rows' clusters: the sorted `ids` that occur, their `sizes`, and each row's `place`.

    `order` sorts the rows by cluster, after which cluster c is `starts[c]:starts[c + 1]`.
    """

    def __init__(self, rows: Training | Recipients) -> None:
        clusters = rows.clusters
        assert clusters is not None
        counts = np.bincount(clusters)
        self.ids = np.flatnonzero(counts)
        self.sizes = counts[self.ids]
        self.starts = np.append(0, self.sizes.cumsum())
        self.place = (np.cumsum(counts > 0) - 1)[clusters]
        # Short integers get NumPy's radix sort.
        self.order = self.place.astype(np.min_scalar_type(len(self.ids))).argsort(kind="stable")

    def sums(self, values: np.ndarray) -> np.ndarray:
        """(columns, rows) to (columns, clusters)."""
        return np.add.reduceat(values.take(self.order, axis=1), self.starts[:-1], axis=1)

    def among(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each cluster's position in the sorted `ids`, and whether it is there at all."""
        positions = np.minimum(np.searchsorted(ids, self.ids), len(ids) - 1)
        return positions, ids[positions] == self.ids


def _cluster_values(training: Training, grouping: Grouping) -> np.ndarray:
    """Return each training cluster's one observed value."""
    firsts = grouping.order[grouping.starts[:-1]]
    values = training.y[firsts]
    differs = np.abs(training.y - values[grouping.place]) > _ROUNDING * training.scale
    if differs.any():
        row = differs.argmax()
        rows = training.positions[[firsts[grouping.place[row]], row]]
        pair = training.column.series.iloc[rows]
        (one, other), (here, there) = pair.tolist(), pair.index.tolist()
        raise FcsValueError(
            f"The column must have one value in each cluster, but rows {here!r} and {there!r} of "
            f"one cluster hold {one!r} and {other!r}. Correct the data; or use '2l.pmm' for a "
            "column that varies within clusters, or '2lonly.mean' to average them."
        )
    return values


@dataclass(frozen=True)
class ClusterMean(Method):
    """The cluster's mean or commonest level; without `average`, values that differ are an error.

    A cluster with no observed value, which mice leaves missing, gets the mean or the commonest
    of the other clusters' values, with a warning.
    """

    abilities = frozenset({"multilevel", "cluster level"})
    uses_predictors = False
    average: bool = True

    def fit(self, training: Training) -> Model:
        grouping, n_levels = Grouping(training), training.column.n_levels
        if not self.average:
            values = _cluster_values(training, grouping)
        elif n_levels:
            cells = grouping.place * n_levels + training.standard_y
            counts = np.bincount(cells, minlength=len(grouping.ids) * n_levels)
            values = counts.reshape(-1, n_levels).argmax(axis=1)
        else:
            # Averaging the differences from one value keeps a cluster's only value exact.
            values = training.y[grouping.order[grouping.starts[:-1]]]
            values += grouping.sums((training.y - values[grouping.place])[None])[0] / grouping.sizes
        overall = np.bincount(values.astype(np.intp)).argmax() if n_levels else values.mean()
        return {"clusters": grouping.ids, "values": values, "overall": float(overall)}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        grouping = Grouping(recipients)
        positions, is_known = grouping.among(model["clusters"])
        if not is_known.all():
            count = int(np.count_nonzero(~is_known))
            message = (
                f"has no observed value in {count} cluster{'s' * (count > 1)}, whose rows all got "
                "the same typical value. '2lonly.pmm' draws one for each"
            )
            recipients.log(None, message, warn=True)
        values = np.where(is_known, model["values"][positions], model["overall"])
        return np.tile(values[grouping.place], (recipients.n_chains, 1))


@dataclass(frozen=True)
class ClusterRegression(Method):
    """A single-level method on one row for each cluster, with its predictors' means.

    Unlike in mice, a partly observed cluster is no error: its missing cells take its observed
    value. Its means need its recipients too, or their noise would flatten the slopes, so `fit` only
    gathers sums and the regression waits for `impute`.
    """

    @abstractmethod
    def single_level(self) -> Method:
        """The method that imputes the clusters."""

    def fit(self, training: Training) -> Model:
        grouping = Grouping(training)
        return {
            "clusters": grouping.ids,
            "values": _cluster_values(training, grouping),
            "sizes": grouping.sizes,
            "sums": [grouping.sums(training.dense(k).T) for k in range(training.n_chains)],
        }

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        grouping = Grouping(recipients)
        positions, is_known = grouping.among(model["clusters"])
        values = np.tile(model["values"][positions], (recipients.n_chains, 1))
        is_missing = recipients.column.missing[recipients.positions]
        n_missing = np.bincount(grouping.place, is_missing)
        # A cluster whose observed cells are asked for, by `where`, is drawn anew.
        is_drawn = ~is_known | (n_missing < grouping.sizes)
        shared, sizes = positions[is_known], model["sizes"].astype(float)
        sizes[shared] += n_missing[is_known]
        for chain in range(recipients.n_chains if is_drawn.any() else 0):
            x, sums = recipients.dense(chain).T, model["sums"][chain].copy()
            sums[:, shared] += grouping.sums(x * is_missing)[:, is_known]
            means = sums / sizes
            wanted = np.where(is_known, means[:, positions], grouping.sums(x) / grouping.sizes)
            values[chain, is_drawn] = self._draw(
                recipients, chain, model["values"], means, wanted[:, is_drawn]
            )
        return values[:, grouping.place]

    def _draw(
        self, recipients: Recipients, chain: int, y: np.ndarray, x: np.ndarray, x_new: np.ndarray
    ) -> np.ndarray:
        names, rng = recipients.predictor_names, recipients.rngs[chain]
        unseen = _replace_unseen_levels(recipients, x, x_new, rng)
        # The means of a predictor that was centred within clusters are only rounding error.
        varies = np.ptp(x, axis=1) > _ROUNDING
        varies_in_all = np.ptp(np.hstack([x, x_new]), axis=1) > _ROUNDING
        if constant := np.flatnonzero(~varies & varies_in_all).tolist():
            left_out = ", ".join(names[j] for j in constant)
            recipients.log(chain, f"constant in the training clusters, so left out: {left_out}")
        known, wanted = visit_arrays(
            y,
            x[varies].T,
            x_new[varies].T,
            rng,
            n_levels=recipients.column.n_levels,
            names=[names[j] for j in np.flatnonzero(varies)],
            log=functools.partial(_log, recipients, chain),
        )
        if known.is_scarce and not recipients.is_scarce:
            message = f"is imputed from only {len(y)} cluster{'s' * (len(y) > 1)}"
            recipients.log(chain, message, warn=True)
        method = self.single_level()
        drawn = method.impute(method.fit(known), wanted)[0]
        if recipients.column.n_levels or not unseen.any():
            return drawn
        drawn = drawn + y.std() * unseen
        if not self.copies:
            return drawn
        values = np.unique(y)
        return values[np.searchsorted(values[:-1] + np.diff(values) / 2, drawn)]


def _replace_unseen_levels(
    recipients: Recipients, x: np.ndarray, x_new: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """In `x_new`, move the share of each level that no training cluster has to a random other one.

    Returns each cluster's part of those levels' own effects, which are standard normal.
    """
    labels, effects = np.array(recipients.predictor_labels), np.zeros(x_new.shape[1])
    for label in dict.fromkeys(labels[recipients.is_dummy].tolist()):
        dummies = np.flatnonzero(labels == label)
        known, shares = (
            np.vstack([1 - own[dummies].sum(axis=0), own[dummies]]) for own in (x, x_new)
        )
        is_seen = known.max(axis=1) > _ROUNDING
        for level in np.flatnonzero(~is_seen):
            effects += rng.standard_normal() * shares[level]
            shares[rng.choice(np.flatnonzero(is_seen))] += shares[level]
            shares[level] = 0.0
        x_new[dummies] = shares[1:]
    return effects


def _log(recipients: Recipients, chain: int, message: str, warn: bool) -> None:
    message += ". Each cluster counts as one row"
    recipients.log(chain, message, warn=warn and not recipients.is_scarce)


@dataclass(frozen=True)
class ClusterNorm(ClusterRegression):
    """Bayesian linear regression of the clusters' values on their predictors' means."""

    kinds = ("numeric",)
    abilities = frozenset({"proper", "multilevel", "cluster level"})

    def single_level(self) -> Method:
        return Norm()


@dataclass(frozen=True)
class ClusterPmm(ClusterRegression):
    """Predictive mean matching between clusters; the options are those of `Pmm`."""

    abilities = frozenset({"proper", "multilevel", "cluster level"})
    copies = True
    donors: int = 5
    matchtype: int = 1
    interpolate: bool = True

    def __post_init__(self) -> None:
        self.single_level()

    def single_level(self) -> Method:
        return Pmm(donors=self.donors, matchtype=self.matchtype, interpolate=self.interpolate)
