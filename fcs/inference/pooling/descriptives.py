"""Pooled means, proportions and correlations, overall or by group."""

from collections.abc import Callable, Hashable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from fcs.data.arguments import Columns
from fcs.engine.plan.arguments import Labels
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords, warn
from fcs.inference.pooling.mira import Imputations, ImputationsLike, as_imputations, incomplete_data
from fcs.inference.pooling.quantities import fisher_z
from fcs.inference.pooling.rules import RUBIN, PooledFigures, check_several, ratio

_MOST_LEVELS = 200

# Of one group's rows, for each quantity: its estimate, the estimate's variance, the rows counted.
Measure = Callable[[pd.DataFrame], tuple[np.ndarray, np.ndarray, np.ndarray]]


class _Measurements(NamedTuple):
    """The labels of k quantities, and their (m, k) figures."""

    labels: pd.Index
    estimates: np.ndarray
    variances: np.ndarray
    n: np.ndarray


@names_keywords
def pool_mean(
    imp: ImputationsLike,
    columns: Columns | None = None,
    by: Columns | None = None,
    conf_level: float = 0.95,
) -> pd.DataFrame:
    """Pool the means of `columns`, by default the numeric ones, within the groups of `by`.

    `imp` is the result of `mice` or a list of completed tables; `columns` and `by` are each a
    label or a list. Each mean has variance s²/n and dfcom n − 1. The groups may be imputed too.

    Returns n (the mean number of rows), estimate, std.error, df, conf.low, conf.high, fmi and
    mc.error, the Monte Carlo error of the estimate.
    """
    source, columns, by = _read_arguments(imp, columns, by, numeric=True)

    def measure(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = _numbers(rows)
        n = values.count().to_numpy()
        return values.mean().to_numpy(), ratio(values.var().to_numpy(), n), n

    found = _measure_groups(source, columns, by, measure, {"variable": columns})
    pooled = RUBIN.combine(found.estimates, found.variances, found.n.mean(axis=0) - 1)
    return _table(found, pooled, pooled.qbar, pooled.limits(conf_level))


@names_keywords
def pool_proportion(
    imp: ImputationsLike,
    columns: Columns | None = None,
    by: Columns | None = None,
    conf_level: float = 0.95,
) -> pd.DataFrame:
    """Pool the share of each level of `columns`, by default the categorical and boolean ones.

    Arguments and result are those of `pool_mean`. A share p has variance p(1 − p)/n, and the
    pooled shares add up to 1. The limits are Wilson's, at the effective sample size p(1 − p)/T
    and with a t quantile, so they stay within 0 and 1 and serve for shares of 0 too.
    """
    source, columns, by = _read_arguments(imp, columns, by, numeric=False)
    levels = [_levels(source, column) for column in columns]
    sizes = [len(known) for known in levels]

    def measure(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        codes = [known.get_indexer(rows.iloc[:, j].dropna()) for j, known in enumerate(levels)]
        counts = [np.bincount(c, minlength=size) for c, size in zip(codes, sizes, strict=True)]
        n = np.repeat([len(c) for c in codes], sizes)
        shares = np.concatenate(counts) / np.where(n, n, np.nan)
        return shares, shares * (1 - shares) / n, n

    labels = {
        "variable": [c for c, known in zip(columns, levels, strict=True) for _ in known],
        "level": [level for known in levels for level in known],
    }
    found = _measure_groups(source, columns, by, measure, labels)
    pooled = RUBIN.combine(found.estimates, found.variances)
    return _table(found, pooled, pooled.qbar, _wilson(pooled, found.n.mean(axis=0), conf_level))


def _wilson(
    pooled: PooledFigures, n: np.ndarray, conf_level: float
) -> tuple[np.ndarray, np.ndarray]:
    p = pooled.qbar
    effective = np.where(pooled.t > 0, ratio(p * (1 - p), pooled.t), n)
    shrinkage = pooled.quantile(conf_level) ** 2 / effective
    margin = np.sqrt(shrinkage * p * (1 - p) + shrinkage**2 / 4)
    low, high = ((p + shrinkage / 2 + sign * margin) / (1 + shrinkage) for sign in (-1, 1))
    return np.clip(low, 0, p), np.clip(high, p, 1)


@names_keywords
def pool_correlation(
    imp: ImputationsLike,
    columns: Columns | None = None,
    by: Columns | None = None,
    conf_level: float = 0.95,
) -> pd.DataFrame:
    """Pool Pearson's correlation of each pair of `columns`, on the scale of Fisher's z.

    Arguments and result are those of `pool_mean`, with a p.value for no correlation added.
    std.error and mc.error are carried back from z by the delta method.
    """
    source, columns, by = _read_arguments(imp, columns, by, numeric=True)
    if len(columns) < 2:
        raise FcsValueError(f"A correlation needs two columns, not only {listed(columns)}.")
    pairs = np.triu_indices(len(columns), 1)

    def measure(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = _numbers(rows)
        seen = values.notna().to_numpy(float)
        n = (seen.T @ seen)[pairs]
        return np.where(n > 3, _pearson(values)[pairs], np.nan), np.zeros(len(n)), n

    first, second = zip(*combinations(columns, 2), strict=True)
    found = _measure_groups(source, columns, by, measure, {"x": list(first), "y": list(second)})
    pooled = fisher_z(found.estimates, found.n)
    estimate = np.tanh(pooled.qbar)
    table = _table(found, pooled, estimate, np.tanh(pooled.limits(conf_level)), 1 - estimate**2)
    table.insert(4, "p.value", pooled.p_value)
    return table


def _pearson(values: pd.DataFrame) -> np.ndarray:
    array = values.to_numpy()
    if len(array) < 2 or np.isnan(array).any():
        return values.corr().to_numpy()  # Pair by pair, which is far slower.
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.corrcoef(array - array[0], rowvar=False)


def _read_arguments(
    imp: Any, columns: Any, by: Any, numeric: bool
) -> tuple[Imputations, list[Hashable], list[Hashable]]:
    source = as_imputations(imp)
    check_several(source.m)
    data = incomplete_data(source)
    known, dtypes = Labels(data), dict(data.dtypes.items())
    by = _labels(by, known, "by")
    suits = types.is_numeric_dtype if numeric else _is_categorical
    if columns is None:
        columns = [label for label, dtype in dtypes.items() if suits(dtype) and label not in by]
    columns = _labels(columns, known, "columns")
    if not columns:
        kind = "numeric" if numeric else "categorical"
        raise FcsValueError(f"There is no {kind} column to describe. Name some in `columns`.")
    if numeric and (others := [label for label in columns if not suits(dtypes[label])]):
        raise FcsTypeError(
            f"{listed(others)} must be numeric. For categories use fcs.pool_proportion()."
        )
    return source, columns, by


def _is_categorical(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) or types.is_bool_dtype(dtype)


def _labels(given: Columns | None, known: Labels, argument: str) -> list[Hashable]:
    positions = [] if given is None else known.positions(given, argument)
    return [known.names[at] for at in dict.fromkeys(positions)]


def _numbers(rows: pd.DataFrame) -> pd.DataFrame:
    columns = [column.to_numpy(float, na_value=np.nan) for _, column in rows.items()]
    values = np.array(columns).T
    if (infinite := np.isinf(values).any(axis=0)).any():
        raise FcsValueError(f"{listed(rows.columns[infinite])} holds an infinite value. Remove it.")
    return pd.DataFrame(values)


def _levels(source: Imputations, label: Hashable) -> pd.Index:
    """Return the declared levels of a column, or else the values in any imputation, sorted."""
    seen = []
    for k in range(1, source.m + 1):
        column = source.complete(k, columns=[label]).iloc[:, 0]
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        seen.append(column.cat.categories if declared else pd.Index(column.dropna().unique()))
        if not declared and len(seen[-1]) > _MOST_LEVELS:
            raise FcsValueError(
                f"{label!r} has over {_MOST_LEVELS} distinct values. Use fcs.pool_mean(), or "
                "make it categorical."
            )
    levels = seen[0].append(seen[1:]).unique()
    return levels if declared else pd.factorize(levels, sort=True)[1]


def _groups(table: pd.DataFrame, by: list[Hashable]) -> Iterator[tuple[tuple, pd.DataFrame]]:
    if not by:
        return iter([((), table)])
    keys = [column.array for _, column in table.iloc[:, -len(by) :].items()]
    return iter(table.iloc[:, : -len(by)].groupby([pd.Index(key) for key in keys], observed=True))


def _measure_groups(
    source: Imputations,
    columns: list[Hashable],
    by: list[Hashable],
    measure: Measure,
    labels: dict[str, list[Any]],
) -> _Measurements:
    """Apply `measure` to each group of each table; `labels` name the quantities that it returns."""
    if both := [label for label in by if label in columns]:
        raise FcsValueError(f"{listed(both)} is in both columns and by. Leave it out of one.")
    quantities = list(zip(*labels.values(), strict=True))
    groups: dict[tuple, np.ndarray] = {}
    for k in range(source.m):
        for group, rows in _groups(source.complete(k + 1, columns=[*columns, *by]), by):
            if group not in groups:
                groups[group] = np.full((3, source.m, len(quantities)), np.nan)
            groups[group][:, k] = measure(rows)
    keys = [(*group, *quantity) for group in groups for quantity in quantities]
    figures = np.concatenate([np.empty((3, source.m, 0)), *groups.values()], axis=2)
    defined = np.isfinite(figures).all(axis=(0, 1))
    reason = "in some imputation there are too few rows, or a correlated column is constant"
    if not defined.any():
        raise FcsValueError(f"Nothing can be pooled: {reason}. Use larger groups or other columns.")
    if not defined.all():
        warn(f"The table omits {listed(keys[j] for j in np.flatnonzero(~defined))}: {reason}.")
    kept = [keys[j] for j in np.flatnonzero(defined)]
    index = pd.MultiIndex.from_tuples(kept, names=[*by, *labels])
    return _Measurements(
        index if index.nlevels > 1 else index.get_level_values(0), *figures[:, :, defined]
    )


def _table(
    found: _Measurements, pooled: PooledFigures, estimate: np.ndarray, limits: Any, slope: Any = 1.0
) -> pd.DataFrame:
    """Lay out the result; `slope` carries errors from the scale of the pooling."""
    table = {
        "n": found.n.mean(axis=0),
        "estimate": estimate,
        "std.error": pooled.std_error * slope,
        "df": pooled.df,
        "conf.low": limits[0],
        "conf.high": limits[1],
        "fmi": pooled.fmi,
        "mc.error": np.sqrt(pooled.b / pooled.m) * slope,
    }
    return pd.DataFrame(table, found.labels)
