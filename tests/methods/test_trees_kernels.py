"""The tree kernels against an exhaustive search in plain NumPy."""

import numpy as np
import pytest

from fcs.methods import tree_kernels
from fcs.methods.tree_kernels import LEAF, Rules, draw


def grown(x, y, n_classes, weights, rules):
    ranks = np.empty(x.shape, np.int32)
    for values, out in zip(x, ranks, strict=True):
        tree_kernels.rank(values, np.argsort(values), out)
        np.testing.assert_array_equal(out, np.unique(values, return_inverse=True)[1])
    rows, rng = np.arange(len(y), dtype=np.uint32), np.random.default_rng(0)
    data = x, ranks, y.astype(float), n_classes, weights
    return rows, *tree_kernels.grow(*data, rows, np.arange(len(x)), rules, rng)


def leaves(splits, rows):
    def under(node, start, stop):
        if node == LEAF:
            return [sorted(rows[start:stop].tolist())]
        _, middle, left, right = splits[node]
        return under(left, start, middle) + under(right, middle, stop)

    return sorted(under(0 if len(splits) else LEAF, 0, len(rows)))


def impurity(targets, weights):
    deviations = targets - np.average(targets, axis=0, weights=weights)
    return weights @ np.square(deviations).sum(axis=1)


def reference(x, targets, weights, rules, rows):
    """Return the cost of the best pruned tree on `rows`, and its leaves."""
    own_impurity, as_leaf = impurity(targets[rows], weights[rows]), (0.0, [rows.tolist()])
    sides = [(rows[own <= cut], rows[own > cut]) for own in x[:, rows] for cut in np.unique(own)]
    sides = [two for two in sides if min(weights[one].sum() for one in two) >= rules.least_leaf]
    if not sides or weights[rows].sum() < rules.least_parent or own_impurity < 1e-9:
        return as_leaf
    best = min(sides, key=lambda two: sum(impurity(targets[one], weights[one]) for one in two))
    left, right = (reference(x, targets, weights, rules, one) for one in best)
    gain = own_impurity - sum(impurity(targets[one], weights[one]) for one in best)
    share = gain / impurity(targets, weights)
    if rules.local_cp:
        share = gain / own_impurity * weights[rows].sum() / weights.sum()
    return min(as_leaf, (left[0] + right[0] + rules.cp - share, sorted(left[1] + right[1])))


@pytest.mark.parametrize(("n_classes", "local_cp"), [(0, False), (0, True), (4, False)])
@pytest.mark.parametrize("cp", [0.0, 0.005, 0.9])
def test_tree_is_exact_when_every_value_has_a_bin(n_classes, local_cp, cp):
    rng = np.random.default_rng(1)
    x, weights = rng.integers(7, size=(3, 300)).astype(float), rng.exponential(size=300)
    y = (x[0] - 3) * (x[1] - 3) + x[2] + rng.normal(size=300)
    y = np.digitize(y + rng.normal(size=300), [0, 3, 6]) if n_classes else y
    targets = np.eye(n_classes)[y] if n_classes else y[:, None]
    rules = Rules(3, 5.0, 15.0, cp, local_cp=local_cp)
    rows, splits, _, _ = grown(x, y, n_classes, weights, rules)
    expected = reference(x, targets, weights, rules, np.arange(300))[1]
    assert leaves(splits, rows) == expected
    assert (len(expected) == 1) == (cp == 0.9)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_step_is_cut_exactly_among_many_skewed_values(n_classes):
    x = np.exp(5 * np.random.default_rng(2).normal(size=(2, 50_000)))
    y = 2 * (x[1] > 3)
    _, splits, thresholds, gains = grown(x, y, n_classes, np.ones(50_000), Rules(2, 5.0, 15.0))
    assert splits.tolist() == [[1, (y == 0).sum(), LEAF, LEAF]]
    assert thresholds[0] == pytest.approx((x[1, y == 0].max() + x[1, y > 0].min()) / 2)
    assert gains[0] == pytest.approx(50_000 * y.var() / (2 if n_classes else 1))


def test_binning_loses_little_against_every_cut():
    rng = np.random.default_rng(3)
    x, weights = rng.normal(size=(2, 250)), np.ones(250)
    y = (x[0] + np.sin(2 * x[1]) + 0.2 * rng.normal(size=250))[:, None]
    rules = Rules(2, 5.0, 15.0)
    rows, splits, _, _ = grown(x, y[:, 0], 0, weights, rules)
    left = sum(impurity(y[leaf], weights[leaf]) for leaf in leaves(splits, rows))
    best = reference(x, y, weights, rules, np.arange(250))[1]
    assert left < 1.1 * sum(impurity(y[leaf], weights[leaf]) for leaf in best)


def test_donors_come_from_the_leaf_by_weight():
    rng = np.random.default_rng(4)
    x, y, weights = rng.normal(size=(2, 200)), rng.normal(size=200), rng.exponential(size=200)
    rows, splits, thresholds, _ = grown(x, y, 0, weights, Rules(2, 5.0, 15.0))
    uniforms, out = rng.random(200), np.empty(200)
    limits = np.repeat([[-np.inf], [np.inf]], 200, axis=1)
    tree = splits, thresholds, rows, weights[rows].cumsum(), np.arange(200.0)
    draw(*tree, x, limits, uniforms, np.arange(200), rng, out)
    for leaf in map(np.array, leaves(splits, rows)):
        shares = weights[leaf].cumsum() / weights[leaf].sum()
        np.testing.assert_array_equal(out[leaf], leaf[np.searchsorted(shares, uniforms[leaf])])
