"""One chain's training rows, ranked once and grown into any number of trees."""

import numpy as np

from fcs.kit import Training
from fcs.methods import tree_kernels
from fcs.methods.tree_kernels import Rules
from fcs.methods.tree_predictors import level_orders, variables

Tree = list[np.ndarray]
"""Splits, their thresholds, the donors in the order of the leaves, and their running weight."""

# A leaf must not fall short of its least size by the rounding of its weights.
_SLACK = 1e-6
_PILOT_PARTS = 16
_ABOUT_AS_WELL = 0.9
_SQUARABLE = 1e100
_FENCE = 3  # Times the 90th percentile of the distances from the median: 5 SDs of normal data.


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
