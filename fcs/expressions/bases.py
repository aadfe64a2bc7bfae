"""Bases that are learnt from the data: ``scale``, ``poly``, ``bs`` and ``ns``."""

import functools
from collections.abc import Callable

import numpy as np

from fcs.errors import FcsTypeError, FcsValueError
from fcs.expressions.registry import Call, r_function
from fcs.expressions.values import FALSE, TRUE, Value, numeric

MAX_BASIS = 100
_ONE, _THREE = numeric(1), numeric(3)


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


def _numbered(basis: np.ndarray) -> Value:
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
        return _numbered(data[:, None] ** np.arange(1, top + 1))

    def learn() -> tuple[float, float, _OrthogonalPolynomials, float]:
        seen = _observed(data)
        if len(np.unique(seen)) <= top:
            raise FcsValueError("degree must be less than the number of distinct values.")
        middle, spread = seen.mean(), np.ptp(seen)
        polynomials = _OrthogonalPolynomials((seen - middle) / spread, top)
        return middle, spread, polynomials, np.sqrt(call.copies_in(x))

    middle, spread, polynomials, norm = call.learn(learn)
    return _numbered(polynomials((data - middle) / spread) * norm)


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
    return _numbered(_b_splines(vector, order, full)(data))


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
    return _numbered(basis @ null_space)
