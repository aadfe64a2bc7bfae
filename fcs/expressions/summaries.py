"""R's functions that reduce whole columns. Once fixed, their results are constants."""

from collections.abc import Callable

import numpy as np

from fcs.errors import FcsValueError
from fcs.expressions.registry import Call, r_function
from fcs.expressions.values import FALSE, Value, concatenate, numeric

_QUARTERS, _QUARTILES = numeric([0, 0.25, 0.5, 0.75, 1]), numeric([0.25, 0.75])


def _sample(x: Value, na_rm: Value) -> np.ndarray:
    """Return the numbers to reduce: a lone NaN where there are none."""
    data = x.numbers().ravel()
    if na_rm.number("na.rm"):
        data = data[~np.isnan(data)]
    return data if data.size else np.full(1, np.nan)


def _of_all(reduce: Callable[[np.ndarray], object]) -> Callable[..., Value]:
    return lambda *values, na_rm=FALSE: numeric(reduce(_sample(concatenate(values), na_rm)))


def _of_one(reduce: Callable[[np.ndarray], object]) -> Callable[..., Value]:
    return lambda x, *, na_rm=FALSE: numeric(reduce(_sample(x, na_rm)))


r_function("min", scope="summary")(_of_all(np.min))
r_function("max", scope="summary")(_of_all(np.max))
r_function("range", scope="summary")(_of_all(lambda data: [data.min(), data.max()]))
r_function("mean", scope="summary")(_of_one(np.mean))
r_function("median", scope="summary")(_of_one(np.median))


@r_function("c", scope="summary")
def _c(*values: Value) -> Value:
    return concatenate(values)


@r_function("sum", scope="summary")
def _sum(*values: Value, na_rm: Value = FALSE, call: Call) -> Value:
    add = np.nansum if na_rm.number("na.rm") else np.sum
    return numeric(sum(add(v.numbers()) / call.copies_in(v) for v in values))


@r_function("var", scope="summary")
def _var(x: Value, *, na_rm: Value = FALSE, call: Call) -> Value:
    data = _sample(x, na_rm)
    df = len(data) - call.copies_in(x)
    return numeric(np.sum((data - data.mean()) ** 2) / df if df > 0 else np.nan)


@r_function("sd", scope="summary")
def _sd(x: Value, na_rm: Value = FALSE, *, call: Call) -> Value:
    return numeric(np.sqrt(_var(x, na_rm=na_rm, call=call).data))


@r_function("quantile", scope="summary")
def _quantile(
    x: Value, probs: Value = _QUARTERS, na_rm: Value = FALSE, names: Value = FALSE
) -> Value:
    data, shares = _sample(x, na_rm), probs.numbers().ravel()
    if not ((shares >= 0) & (shares <= 1)).all():
        raise FcsValueError("probs must lie from 0 to 1.")
    if np.isnan(data).any():
        raise FcsValueError("quantile() met missing values. Add na.rm = TRUE.")
    return numeric(np.quantile(data, shares))


@r_function("IQR", scope="summary")
def _iqr(x: Value, na_rm: Value = FALSE) -> Value:
    return numeric(np.diff(_quantile(x, _QUARTILES, na_rm).data))
