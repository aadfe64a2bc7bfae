"""Imputation from the leaves of classification and regression trees."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fcs.kit import (
    FcsValueError,
    Method,
    Model,
    Recipients,
    Training,
    check_count,
    check_share,
    hookimpl,
    suggestion,
)

if TYPE_CHECKING:
    from fcs.methods.tree_growing import Grower, Tree

_RF_PACKAGES = ("ranger", "randomForest", "literanger")
_NEAREST_DONORS = 5
_AMPLE_ROWS = 2000
_MOST_TREES = 10_000


@dataclass(frozen=True)
class TreeMethod(Method):
    """Copy a donor from the recipient's leaf in a random tree (Doove et al. 2014).

    Each chain draws Bayesian bootstrap weights at each visit, which govern both its trees and the
    choice of donors. That is the draw of parameters, which mice does not make.
    """

    abilities = frozenset({"proper", "weights", "bounds", "new rows"})
    copies = True

    @abstractmethod
    def _trees(self, grower: "Grower", weights: np.ndarray, is_numeric: bool) -> list["Tree"]:
        """Grow one chain's trees, given the (rows,) `weights` of its bootstrap."""

    def fit(self, training: Training) -> Model:
        from fcs.methods.tree_growing import Grower, robust_target

        if training.n_rows <= (n_predictors := len(training.predictor_levels)):
            training.log_scarcity(None, f"chance decides among its {n_predictors} predictors")
        weights = training.bootstrapped().weights
        assert weights is not None
        robust_y = robust_target(training)
        inclusion = _inclusion_probabilities(training.sampling_weights)

        def forest(chain: int) -> Model:
            grower, own = Grower(training, robust_y, chain), weights[chain]
            if inclusion is not None:
                own = _thinned(own, inclusion, grower.rng)
            trees = self._trees(grower, own, not training.column.n_levels)
            return {"orders": grower.orders, "trees": trees}

        forests = training.map_chains(forest)
        model: Model = {"forests": forests, "values": training.y}
        if training.is_bounded:
            model["pool"] = training.donors(np.tile(training.y, (training.n_chains, 1)))
        return model

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        from fcs.methods.tree_growing import variables
        from fcs.methods.tree_kernels import draw

        noise, limits = recipients.uniform_noise(), recipients.limits
        drawn = np.empty(noise.shape)
        for chain, forest in enumerate(model["forests"]):
            uniforms, choices = np.modf(noise[chain] * len(forest["trees"]))
            x, own_limits = variables(recipients, chain, forest["orders"]), limits[:, chain].copy()
            for number, (splits, thresholds, donors, cumulative) in enumerate(forest["trees"]):
                tree = splits, thresholds, donors, cumulative, model["values"]
                assigned = np.flatnonzero(choices == number)
                draw(*tree, x, own_limits, uniforms, assigned, recipients.rngs[chain], drawn[chain])
        outside = (drawn < limits[0]) | (drawn > limits[1])
        if outside.any():
            nearest = recipients.match(model["pool"], drawn.copy(), _NEAREST_DONORS)
            drawn[outside] = model["values"][nearest[outside]]
        return drawn


@dataclass(frozen=True)
class Cart(TreeMethod):
    """One tree (Breiman et al. 1984) on all predictors, by squared error or Gini's index.

    A leaf weighs at least `minbucket` rows, and a node that is split three times that. Branches
    that gain less than `cp` for each split are pruned. For categories the gain is a share of the
    root's Gini index, so a split may change class shares but not the mode. For numbers it is
    the share of the node's own sum of squares, times the node's share of the rows: unlike in
    rpart, a long tail elsewhere cannot prune a node.
    """

    minbucket: int = 5
    cp: float = 1e-4

    def __post_init__(self) -> None:
        check_count("minbucket", self.minbucket)
        check_share("cp", self.cp)

    def _trees(self, grower: "Grower", weights: np.ndarray, is_numeric: bool) -> list["Tree"]:
        return [
            grower.tree(weights, grower.n_variables, self.minbucket, 3 * self.minbucket, self.cp)
        ]


@dataclass(frozen=True)
class Rf(TreeMethod):
    """A random forest (Breiman 2001) of `ntree` trees, each on a sample of the chain's bootstrap.

    A sample has `sample_fraction` of the rows: by default all, but from 2,000 rows on a share that
    falls to a quarter. Nodes of at most `nodesize` rows (5 for numbers, 10 for categories) are not
    split, and a leaf has more than half that. A node tries `mtry` random predictors. By default it
    tries the strongest few and as many random ones, since the random √p of mice so often miss a
    strong predictor that its coefficient is biased towards zero.
    """

    ntree: int = 10
    mtry: int | None = None
    nodesize: int | None = None
    sample_fraction: float | None = None
    rf_package: str | None = None

    def __post_init__(self) -> None:
        check_count("ntree", self.ntree)
        if self.ntree > _MOST_TREES:
            raise FcsValueError(
                f"ntree={self.ntree} is past the limit of {_MOST_TREES:,}. Each missing value uses "
                "one tree, so 10 to 100 are enough."
            )
        for name in ("mtry", "nodesize"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.sample_fraction is not None:
            check_share("sample_fraction", self.sample_fraction)
            if not self.sample_fraction:
                raise FcsValueError("sample_fraction must be above 0.")
        if self.rf_package not in (None, *_RF_PACKAGES):
            hint = suggestion(self.rf_package, _RF_PACKAGES)
            raise FcsValueError(f"rf_package cannot be {self.rf_package!r}. {hint}")

    def fit(self, training: Training) -> Model:
        if self.rf_package:
            for chain in range(training.n_chains):
                training.log(chain, "rf_package has no effect: fcs grows its own trees")
        return super().fit(training)

    def _trees(self, grower: "Grower", weights: np.ndarray, is_numeric: bool) -> list["Tree"]:
        share = self.sample_fraction or min(max(_AMPLE_ROWS / weights.sum(), 0.25), 1.0)
        # The heaviest row is certain, so that no sample is empty.
        expected = weights * max(float(share), 1 / weights.max())

        def sample() -> np.ndarray:
            return np.floor(expected + grower.rng.random(len(expected)))

        few = max(math.ceil(math.sqrt(grower.n_variables) / 2), 3)
        if not self.mtry and 2 * few < grower.n_variables:
            grower.favour(few, sample())
        size = self.nodesize or (5 if is_numeric else 10)
        rules = min(self.mtry or 2 * few, grower.n_variables), size // 2 + 1, size + 1
        return [grower.tree(sample(), *rules) for _ in range(self.ntree)]


def _inclusion_probabilities(sampling_weights: np.ndarray | None) -> np.ndarray | None:
    """Each row's probability of staying: proportional to its weight; 1 for the heaviest tenth."""
    if sampling_weights is None:
        return None
    heavy = np.quantile(sampling_weights[sampling_weights > 0], 0.9)
    return np.minimum(sampling_weights / heavy, 1.0)


def _thinned(weights: np.ndarray, inclusion: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Drop light rows at random. Weights alone do too little: they cancel within a small leaf."""
    stays = rng.random(len(weights)) < inclusion
    kept = np.divide(weights, inclusion, out=np.zeros(len(weights)), where=stays)
    return kept / kept[stays].mean()


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"cart": Cart(), "rf": Rf()}
