"""Predictors as a tree needs them: one ordered variable each, never dummies."""

import math

import numpy as np

from fcs.kit import Recipients, Training

Orders = list[dict[str, np.ndarray | int]]
"""For some categorical predictors, their "position" among all, and a "score" for each level."""

_POWER_STEPS = 8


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
