"""R's functions that learn from whole columns: summaries, then bases, then categories.

What they learn goes through `Call.learn`, so that a fixed expression applies it to other rows.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from numbers import Real

import numpy as np
import pandas as pd

from fcs.errors import FcsTypeError, FcsValueError, suggestion
from fcs.expressions.elementwise import MAX_SEQUENCE
from fcs.expressions.registry import Call, r_function
from fcs.expressions.values import (
    FALSE,
    TRUE,
    Value,
    aligned,
    categories,
    coded,
    concatenate,
    numeric,
    string,
    used_levels,
)

MAX_BASIS = 100
_ONE, _THREE, _DOT = numeric(1), numeric(3), string(".")
_QUARTERS, _QUARTILES = numeric([0, 0.25, 0.5, 0.75, 1]), numeric([0.25, 0.75])
_END = r"(-?(?:inf|\d+\.?\d*(?:e[+-]\d+)?))"
_INTERVAL = re.compile(rf"([(\[]){_END}, {_END}[)\]]")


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


def _vector(x: Value) -> np.ndarray:
    if x.data.ndim > 1:
        raise FcsTypeError("It takes one column at a time.")
    return x.numbers()


def _observed(data: np.ndarray) -> np.ndarray:
    seen = data[~np.isnan(data)]
    if np.isinf(seen).any():
        raise FcsValueError("It met an infinite value. Mend it or make it missing.")
    if not seen.size or seen.min() == seen.max():
        raise FcsValueError("It needs at least two distinct values.")
    return seen


def _basis_value(basis: np.ndarray) -> Value:
    return numeric(basis, [str(number + 1) for number in range(basis.shape[1])])


@r_function("scale", scope="column")
def _scale(x: Value, center: Value = TRUE, scale: Value = TRUE, *, call: Call) -> Value:
    data = _vector(x)

    def moments() -> tuple[float, float]:
        middle, spread = center.number("center"), scale.number("scale")
        seen = data[~np.isnan(data)]
        if center.kind == "logical" and middle:
            middle = seen.sum() / len(seen)
        if scale.kind == "logical":
            df = max(1, len(seen) - call.copies_in(x))
            spread = np.sqrt(np.sum((seen - middle) ** 2) / df) if spread else 1.0
        return middle, spread

    middle, spread = call.learn(moments)
    return numeric((data - middle) / spread)


class _OrthogonalPolynomials:
    """The polynomials of degree 1 to `degree` that are orthonormal over the points of `sample`.

    Before scaling they follow the three-term recurrence pₖ₊₁ = (x − aₖ) pₖ − (sₖ / sₖ₋₁) pₖ₋₁ from
    p₀ = 1, where sₖ = Σ pₖ² and aₖ = Σ x pₖ² / sₖ over the sample.
    """

    def __init__(self, sample: np.ndarray, degree: int) -> None:
        self.centres: list[float] = []
        self.squares = [float(len(sample))]
        p = [np.ones(len(sample))]
        for k in range(degree):
            self.centres.append(np.sum(sample * p[k] ** 2) / self.squares[k])
            p.append(self._next(sample, p))
            self.squares.append(np.sum(p[k + 1] ** 2))

    def _next(self, x: np.ndarray, p: list[np.ndarray]) -> np.ndarray:
        k = len(p) - 1
        lower = self.squares[k] / self.squares[k - 1] * p[k - 1] if k else 0.0
        return (x - self.centres[k]) * p[k] - lower

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return their (points, degree) values."""
        p = [np.ones(len(x))]
        for _ in self.centres:
            p.append(self._next(x, p))
        return np.column_stack(p[1:]) / np.sqrt(self.squares[1:])


@functools.cache
def polynomial_contrasts(count: int) -> np.ndarray:
    """Return R's ``contr.poly(count)``, of shape (count, count − 1)."""
    scores = np.linspace(-1, 1, count)
    return _OrthogonalPolynomials(scores, count - 1)(scores)


@r_function("poly", scope="column")
def _poly(x: Value, degree: Value = _ONE, *, raw: Value = FALSE, call: Call) -> Value:
    """Missing values are passed through, where R refuses them."""
    data, top = _vector(x), degree.whole("degree", 1, MAX_BASIS)
    if raw.number("raw"):
        return _basis_value(data[:, None] ** np.arange(1, top + 1))

    def learn() -> tuple[float, float, _OrthogonalPolynomials, float]:
        seen = _observed(data)
        if len(np.unique(seen)) <= top:
            raise FcsValueError("degree must be less than the number of distinct values.")
        middle, spread = seen.mean(), np.ptp(seen)
        polynomials = _OrthogonalPolynomials((seen - middle) / spread, top)
        return middle, spread, polynomials, np.sqrt(call.copies_in(x))

    middle, spread, polynomials, norm = call.learn(learn)
    return _basis_value(polynomials((data - middle) / spread) * norm)


def _quantile_knots(seen: np.ndarray, count: int, low: float, high: float) -> np.ndarray:
    inside = _observed(seen[(seen >= low) & (seen <= high)])
    knots = np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1])
    if not ((knots > low) & (knots < high)).any():
        raise FcsValueError("Ties put every knot on the boundary. Give the knots.")
    # As in R, a knot on the boundary moves an eighth of the way to its neighbour.
    knots[knots == low] += (knots[knots > low].min() - low) / 8
    knots[knots == high] -= (high - knots[knots < high].max()) / 8
    return knots


def _knot_vector(
    data: np.ndarray, df: Value | None, knots: Value | None, ends: Value | None, least_df: int
) -> np.ndarray:
    """Return the lower boundary, the interior knots and the upper boundary."""
    seen = _observed(data)
    bounds = np.array([seen.min(), seen.max()]) if ends is None else np.sort(_vector(ends))
    if len(bounds) != 2 or not (np.isfinite(bounds).all() and bounds[0] < bounds[1]):
        raise FcsValueError("Boundary.knots must be two distinct numbers.")
    inner = np.empty(0) if knots is None else np.sort(_vector(knots))
    if (
        knots is None
        and df is not None
        and (count := df.whole("df", least_df, MAX_BASIS) - least_df)
    ):
        inner = _quantile_knots(seen, count, *bounds)
    if len(inner) > MAX_BASIS or not ((inner > bounds[0]) & (inner < bounds[1])).all():
        raise FcsValueError(
            f"Give at most {MAX_BASIS} knots, between {bounds[0]:g} and {bounds[1]:g}."
        )
    return np.r_[bounds[0], inner, bounds[1]]


def _b_splines(knots: np.ndarray, degree: int, intercept: bool) -> Callable[..., np.ndarray]:
    from scipy.interpolate import BSpline

    identity = np.eye(len(knots) + degree - 1)
    return BSpline(np.pad(knots, degree, "edge"), identity[:, 0 if intercept else 1 :], degree)


@r_function("bs", scope="column")
def _bs(
    x: Value,
    df: Value | None = None,
    knots: Value | None = None,
    degree: Value = _THREE,
    intercept: Value = FALSE,
    boundary_knots: Value | None = None,
    *,
    call: Call,
) -> Value:
    data, order = _vector(x), degree.whole("degree", 1, 20)
    full = bool(intercept.number("intercept"))
    vector = call.learn(lambda: _knot_vector(data, df, knots, boundary_knots, order + full))
    return _basis_value(_b_splines(vector, order, full)(data))


@r_function("ns", scope="column")
def _ns(
    x: Value,
    df: Value | None = None,
    knots: Value | None = None,
    intercept: Value = FALSE,
    boundary_knots: Value | None = None,
    *,
    call: Call,
) -> Value:
    """Cubic B-splines projected on those with no curvature at the boundary, and linear beyond."""
    data, full = _vector(x), bool(intercept.number("intercept"))
    vector = call.learn(lambda: _knot_vector(data, df, knots, boundary_knots, 1 + full))
    splines, ends = _b_splines(vector, 3, full), vector[[0, -1]]
    inside = np.clip(data, *ends)
    basis = splines(inside)
    beyond = np.flatnonzero((data < ends[0]) | (data > ends[1]))
    basis[beyond] += (data - inside)[beyond, None] * splines(inside[beyond], 1)
    null_space = np.linalg.qr(splines(ends, 2).T, mode="complete").Q[:, 2:]
    return _basis_value(basis @ null_space)


def _elements(value: Value) -> list[object]:
    """List the elements that are not NA, in their order."""
    value = categories(value)
    return [value.levels[code] for code in value.data if code >= 0]


def _relabel(kind: str, codes: np.ndarray, count: int, labels: Value) -> Value:
    names = _elements(labels)
    if len(names) == 1 and count != 1:
        names = [f"{names[0]}{number + 1}" for number in range(count)]
    if len(names) != count:
        raise FcsValueError(f"There are {count} levels but {len(names)} labels.")
    return coded(kind, codes, names)


def _learnt_levels(x: Value, call: Call) -> Value:
    known = call.learn(lambda: used_levels(x).with_data(np.empty(0, np.intp)))
    return known.with_data(x.codes_among(known.labels))


@r_function("factor", "droplevels", scope="levels")
def _factor(
    x: Value,
    levels: Value | None = None,
    labels: Value | None = None,
    *,
    ordered: Value | None = None,
    call: Call,
) -> Value:
    if levels is None:
        made = _learnt_levels(x, call)
    else:
        given = call.learn(lambda: Value("factor", np.empty(0, np.intp), (*_elements(levels),)))
        if len(set(given.labels)) < len(given.labels):
            raise FcsValueError("A level is listed twice.")
        made = given.with_data(x.codes_in(given.labels))
    is_ordered = x.kind == "ordered" if ordered is None else ordered.number("ordered")
    kind = "ordered" if is_ordered else "factor"
    if labels is None:
        return Value(kind, made.data, made.levels)
    return _relabel(kind, made.data, len(made.levels), labels)


@r_function("ordered", "as.ordered", scope="levels")
def _ordered(
    x: Value, levels: Value | None = None, labels: Value | None = None, *, call: Call
) -> Value:
    return _factor(x, levels, labels, ordered=TRUE, call=call)


@r_function("as.factor", scope="levels")
def _as_factor(x: Value, *, call: Call) -> Value:
    return x if x.kind in ("factor", "ordered") else _factor(x, call=call)


@r_function("relevel", scope="column")
def _relevel(x: Value, ref: Value, *, call: Call) -> Value:
    """Text is taken too, since pandas often holds as text what R would hold as a factor."""
    if x.kind not in ("factor", "text"):
        own = call.argument("x").text
        cure = f"factor({own}, ordered = FALSE)" if x.kind == "ordered" else f"factor({own})"
        raise FcsTypeError(f"relevel() needs an unordered category. Write relevel({cure}, ...).")

    def reordered() -> Value:
        if not ref.coded:
            first = ref.whole("A numeric ref is a level's position, so it", 1, len(x.levels)) - 1
        elif len(names := used_levels(ref).labels) != 1:
            raise FcsValueError("ref must be one level.")
        elif names[0] not in x.labels:
            raise FcsValueError(f"{names[0]!r} is not a level. {suggestion(names[0], x.labels)}")
        else:
            first = x.labels.index(names[0])
        levels = (x.levels[first], *x.levels[:first], *x.levels[first + 1 :])
        return Value("factor", np.empty(0, np.intp), levels)

    known = call.learn(reordered)
    return known.with_data(x.codes_among(known.labels))


@r_function("interaction", scope="levels")
def _interaction(*values: Value, sep: Value = _DOT, drop: Value = FALSE, call: Call) -> Value:
    """The first factor varies fastest."""
    parts = [value if value.coded else used_levels(value) for value in values]
    known = call.learn(lambda: [part.labels for part in parts])
    if math.prod(map(len, known)) > MAX_SEQUENCE or not sep.coded or len(sep.labels) != 1:
        raise FcsValueError(f"It takes one 'sep', and makes at most {MAX_SEQUENCE:,} levels.")
    columns = aligned(*(part.codes_among(own) for part, own in zip(parts, known, strict=True)))
    codes, labels = columns[0], list(known[0])
    for column, own in zip(columns[1:], known[1:], strict=True):
        codes = np.where((codes < 0) | (column < 0), -1, codes + len(labels) * column)
        labels = [f"{first}{sep.labels[0]}{second}" for second in own for first in labels]
    made = coded("factor", codes, labels)
    return used_levels(made) if drop.number("drop") else made


def _breaks(data: np.ndarray, breaks: Value) -> np.ndarray:
    if breaks.data.size != 1:
        given = np.sort(breaks.numbers(), axis=None)
        if not 1 < len(given) <= MAX_SEQUENCE or not (given[1:] > given[:-1]).all():
            raise FcsValueError(f"breaks must be 2 to {MAX_SEQUENCE:,} distinct numbers.")
        return given
    count = breaks.whole("The number of intervals", 2, MAX_SEQUENCE)
    seen = data[~np.isnan(data)]
    if not seen.size or np.isinf(seen).any():
        raise FcsValueError("Equal intervals need finite values. Give the breaks.")
    low, high = seen.min(), seen.max()
    margin = (high - low or abs(low) or 1) / 1000
    if low == high:
        return np.linspace(low - margin, high + margin, count + 1)
    return np.r_[low - margin, np.linspace(low, high, count + 1)[1:-1], high + margin]


def _interval_labels(breaks: np.ndarray, right: bool, closed: bool, digits: int) -> list[str]:
    for precision in range(digits, 18):
        ends = [f"{end + 0.0:.{precision}g}".replace("inf", "Inf") for end in breaks]
        if len(set(ends)) == len(ends):
            break
    if ends[0] == "-Inf" and ends[-1] == "Inf":
        ends[-1] = " Inf"  # R pads one infinity to the other's width.
    count = len(ends) - 1
    return [
        ("(" if right and not (closed and i == 0) else "[")
        + f"{ends[i]},{ends[i + 1]}"
        + ("]" if right or (closed and i == count - 1) else ")")
        for i in range(count)
    ]


@r_function("cut", scope="column")
def _cut(
    x: Value,
    breaks: Value,
    labels: Value | None = None,
    include_lowest: Value = FALSE,
    right: Value = TRUE,
    dig_lab: Value = _THREE,
    ordered_result: Value = FALSE,
    *,
    call: Call,
) -> Value:
    data = x.numbers().ravel()
    ends = call.learn(lambda: _breaks(data, breaks))
    to_right, closed = bool(right.number("right")), bool(include_lowest.number("include.lowest"))
    count = len(ends) - 1
    codes = np.searchsorted(ends, data, "left" if to_right else "right") - 1
    if closed:
        codes[data == ends[0 if to_right else -1]] = 0 if to_right else count - 1
    codes[codes >= count] = -1
    kind = "ordered" if ordered_result.number("ordered_result") else "factor"
    if labels is None:
        digits = dig_lab.whole("dig.lab", 1, 17)
        intervals = pd.IntervalIndex.from_breaks(ends, "right" if to_right else "left")
        names = _interval_labels(ends, to_right, closed, digits)
        return Value(kind, codes, tuple(names), intervals=tuple(intervals))
    if labels.kind == "logical" and labels.data.tolist() == [0]:
        return numeric(np.where(codes < 0, np.nan, codes + 1))
    return _relabel(kind, codes, count, labels)


def with_pandas_intervals(value: Value, levels: Iterable[object]) -> Value:
    """Give the result of cut() those of `levels` that pd.cut would make from the same breaks.

    pandas rounds breaks to three decimals, and may move the outer ones by 0.1% of the range.
    """
    known = {level: one for level in levels if (one := _as_interval(level)) is not None}
    if not (value.intervals and known):
        return value
    ends = np.array([value.intervals[0].left, *(one.right for one in value.intervals)])
    slack = np.full(len(ends), min(5.1e-4, np.diff(ends).min() / 10))
    slack[[0, -1]] = 1.1e-3 * max(
        1, np.ptp(finite) if len(finite := ends[np.isfinite(ends)]) else 0
    )
    renamed = list(value.levels)
    for level, theirs in known.items():
        lefts = np.isclose(ends[:-1], theirs.left, rtol=0, atol=slack[:-1])
        rights = np.isclose(ends[1:], theirs.right, rtol=0, atol=slack[1:])
        if theirs.closed == value.intervals[0].closed and (same := lefts & rights).any():
            renamed[same.argmax()] = level
    return Value(value.kind, value.data, tuple(renamed))


def _as_interval(level: object) -> pd.Interval | None:
    """An interval of numbers; also from the text that pandas writes for one."""
    if isinstance(level, str) and (found := _INTERVAL.fullmatch(level)):
        left, right = float(found[2]), float(found[3])
        closed = found[1] == "("
        return pd.Interval(left, right, "right" if closed else "left") if left < right else None
    is_interval = isinstance(level, pd.Interval) and isinstance(level.left, Real)
    return level if is_interval else None
