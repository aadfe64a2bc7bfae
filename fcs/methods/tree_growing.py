"""One chain's predictors as ordered variables, never dummies, and the trees grown on them."""

import math

import numpy as np

from fcs.kit import Recipients, Training
from fcs.methods import tree_kernels
from fcs.methods.tree_kernels import Rules

Tree = list[np.ndarray]
"""Splits, their thresholds, the donors in the order of the leaves, and their running weight."""
Orders = list[dict[str, np.ndarray | int]]
"""For some categorical predictors, their "position" among all, and a "score" for each level."""

# A leaf must not fall short of its least size by the rounding of its weights.
_SLACK = 1e-6
_PILOT_PARTS = 16
_ABOUT_AS_WELL = 0.9
_SQUARABLE = 1e100
_FENCE = 3  # Times the 90th percentile of the distances from the median: 5 SDs of normal data.
_POWER_STEPS = 8


def robust_target(training: Training) -> np.ndarray:
    """Return the target's codes, or its numbers with the outliers pulled in.

    One outlier would otherwise decide the order of levels and the favoured predictors. Values
    beyond the fence keep their order, but stay within twice its distance from the median.
    """
    if training.column.n_levels:
        return training.standard_y
    y = training.standard_y - np.median(training.standard_y)
    if (distances := np.abs(y)).any():
        fence = _FENCE * np.quantile(distances[distances > 0], 0.9, method="lower")
        far = distances > fence
        y[far] = np.sign(y[far]) * fence * (2 - fence / distances[far])
    return y


def variables(rows: Training | Recipients, chain: int, orders: Orders) -> np.ndarray:
    """Return one chain's numbers and level codes, then its level scores: (variables, rows)."""
    n_predictors = len(rows.predictor_levels)
    x = np.empty((n_predictors + len(orders), rows.n_rows))
    for position in range(n_predictors):
        x[position] = rows.predictor(position, chain)
    for scored, order in zip(x[n_predictors:], orders, strict=True):
        np.take(order["score"], x[order["position"]].astype(np.intp), out=scored)
    return x


def level_orders(training: Training, y: np.ndarray, chain: int) -> Orders:
    """Order the levels of each categorical predictor by the target `y`, if it differs between them.

    An order that is fitted to noise would draw splits away from the real predictors.
    """
    orders: Orders = []
    for position, n_levels in enumerate(training.predictor_levels):
        if n_levels <= 2:
            continue
        codes = training.predictor(position, chain).astype(np.intp)
        counts = np.bincount(codes, minlength=n_levels)
        seen = np.flatnonzero(counts)
        effects, spread = _level_effects(training, y, codes, counts)
        df = (len(seen) - 1) * max(effects.shape[1] - 1, 1)
        chi_square = counts @ np.square(effects).sum(axis=1) / spread if spread else 0.0
        if len(seen) < 2 or chi_square <= df + 2 * math.sqrt(2 * df):
            continue
        score = _leading_component(effects, counts)
        score[counts == 0] = training.rngs[chain].choice(score[seen], n_levels - len(seen))
        orders.append({"position": position, "score": score})
    return orders


def _level_effects(
    training: Training, y: np.ndarray, codes: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return how each level's mean or class shares deviate, (levels, k), and one row's variance."""
    n_classes, sizes = training.column.n_levels, np.maximum(counts, 1)
    if not n_classes:
        return (np.bincount(codes, y - y.mean(), len(counts)) / sizes)[:, None], float(y.var())
    table = np.bincount(codes * n_classes + y, minlength=len(counts) * n_classes)
    table = table.reshape(len(counts), n_classes)[:, training.level_counts() > 0]
    shares = table.sum(axis=0) / len(y)
    return (table / sizes[:, None] - shares) / np.sqrt(shares), 1.0


def _leading_component(effects: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Score levels on the first principal component of their effects, by power iteration."""
    score = effects @ effects[np.argmax(counts * np.square(effects).sum(axis=1))]
    for _ in range(_POWER_STEPS):
        score = effects @ ((counts * score / np.abs(score).max()) @ effects)
    return score


class Grower:
    """Grows trees for the target of `training`, from the predictors as `chain` completes them."""

    def __init__(self, training: Training, robust_y: np.ndarray, chain: int) -> None:
        self.rng = training.rngs[chain]
        self.orders = level_orders(training, robust_y, chain)
        self._x = variables(training, chain, self.orders)
        self.n_variables = len(self._x)
        self._ranks = np.empty(self._x.shape, np.int32)
        for values, out in zip(self._x, self._ranks, strict=True):
            tree_kernels.rank(values, np.argsort(values), out)
        self._y = training.standard_y.astype(float).clip(-_SQUARABLE, _SQUARABLE)
        self._robust_y, self._is_numeric = robust_y.astype(float), not training.column.n_levels
        # For two classes, Gini's index is twice the sum of squares of their codes.
        self._n_classes = training.column.n_levels if training.column.n_levels > 2 else 0
        self._candidates = np.arange(self.n_variables)
        self._n_favoured = 0

    def favour(self, count: int, weights: np.ndarray) -> None:
        """Have every later node try the `count` variables that gain most in a shallow tree.

        None is favoured if the others do about as well without them: variety then serves better.
        """
        merit = self._merit(weights, self._candidates)
        self._candidates = np.argsort(-merit.astype(np.float32), kind="stable")
        count = min(count, int(np.count_nonzero(merit)))
        if self._merit(weights, self._candidates[count:]).sum() < _ABOUT_AS_WELL * merit.sum():
            self._n_favoured = count

    def _merit(self, weights: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        rules = Rules(len(candidates), 1 - _SLACK, float(weights.sum()) / _PILOT_PARTS)
        _, splits, _, gains = self._grow(self._robust_y, weights, candidates, rules)
        return np.bincount(splits[:, tree_kernels.PREDICTOR], gains, self.n_variables)

    def tree(self, weights: np.ndarray, mtry: int, leaf: int, parent: int, cp: float = 0) -> Tree:
        """Grow a tree whose leaves weigh at least `leaf`, and whose split nodes `parent`."""
        sizes = leaf - _SLACK, parent - _SLACK
        rules = Rules(int(mtry), *sizes, float(cp), self._n_favoured, self._is_numeric)
        rows, splits, thresholds, _ = self._grow(self._y, weights, self._candidates, rules)
        return [splits.copy(), thresholds.copy(), rows, weights.take(rows).cumsum()]

    def _grow(
        self, y: np.ndarray, weights: np.ndarray, candidates: np.ndarray, rules: Rules
    ) -> tuple[np.ndarray, ...]:
        rows = np.flatnonzero(weights > 0).astype(np.uint32)
        data = self._x, self._ranks, y, self._n_classes, weights
        return rows, *tree_kernels.grow(*data, rows, candidates, rules, self.rng)
