"""Correlations over the rows that observe both columns. An undefined one is 0."""

from collections.abc import Callable

import numpy as np

from fcs.models.incomplete import ratio, standardise

Statistic = Callable[[np.ndarray, np.ndarray], float]


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - x.mean(), y - y.mean()
    return float(x @ y / np.sqrt((x @ x) * (y @ y)))


def _midranks(codes: np.ndarray) -> np.ndarray:
    counts = np.bincount(codes)
    return (np.cumsum(counts) - counts / 2)[codes]


def _spearman(x: np.ndarray, y: np.ndarray) -> float:
    return _pearson(_midranks(x), _midranks(y))


def _kendall(x: np.ndarray, y: np.ndarray) -> float:
    from scipy.stats import kendalltau

    return float(kendalltau(x, y).statistic)


def _on_rows(statistic: Statistic, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> float:
    x, y = x.compress(rows), y.compress(rows)
    return statistic(x, y) if len(x) and np.ptp(x) and np.ptp(y) else 0.0


def _by_ranks(values: np.ndarray, statistic: Statistic) -> tuple[np.ndarray, np.ndarray]:
    seen = ~np.isnan(values.T)
    codes = [np.unique(column, return_inverse=True)[1] for column in values.T]
    direct, response = np.zeros((2, len(codes), len(codes)))
    for j in np.flatnonzero(~seen.all(axis=1)):
        indicator = seen[j].astype(np.intp)
        for k in range(len(codes)):
            both = seen[j] & seen[k]
            direct[j, k] = direct[k, j] or _on_rows(statistic, codes[j], codes[k], both)
            response[j, k] = _on_rows(statistic, indicator, codes[k], seen[k])
    return direct, response


def _by_products(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    seen = ~np.isnan(values)
    weights, z = seen.astype(float), standardise(values).scores
    # Entry [j, k] sums column k over the rows that observe both.
    count, sums, squares = weights.T @ weights, weights.T @ z, weights.T @ (z * z)
    means = ratio(sums, count, 0.0)
    spread = np.maximum(squares - sums * means, 0)
    direct = ratio(z.T @ z - sums.T * means, np.sqrt(spread * spread.T), 0.0)
    # Where the shared rows barely vary, the subtraction above leaves only rounding error.
    for j, k in np.argwhere(spread < 1e-6 * squares):
        both = seen[:, j] & seen[:, k]
        direct[j, k] = direct[k, j] = _on_rows(_pearson, values[:, j], values[:, k], both)
    indicator_spread = ratio(count * (np.diag(count) - count), np.diag(count), 0.0)
    return direct, ratio(sums, np.sqrt(indicator_spread * np.diag(squares)), 0.0)


def target_correlations(values: np.ndarray, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Correlate each incomplete column j, and its response indicator, with each column k.

    `values` is (rows, columns) with NaN for missing. Both results are indexed [j, k]; the rows of
    complete columns mean nothing. Ranks are taken anew within each pair's rows, as R does.
    """
    if method == "pearson":
        return _by_products(values)
    return _by_ranks(values, {"spearman": _spearman, "kendall": _kendall}[method])
