"""The Gibbs sampler of a linear mixed model, over per-cluster sums.

The model is y = Xβ + Zb + e, with b ~ N(0, Ψ) in each cluster. W is X with y as a last column,
and `root` is any Λ with ΛΛᵀ = Ψ. Clusters are the last axis, so that loops over them are
vectorised. Residual variances belong to pools: one for all clusters, or one for each.
A logistic model is a weighted linear one, given Pólya–Gamma draws (Polson, Scott and Windle 2013).
"""

import math

import numpy as np

from fcs.kit import kernel, summing_kernel

_LEAST_VARIANCE = 1e-8
_LOG_SCALE_RANGE = (math.log(_LEAST_VARIANCE), math.log(100.0))
_LOG_DF_RANGE = (math.log(3.0), math.log(1000.0))
# Where the Pólya–Gamma proposal changes from an inverse Gaussian to an exponential.
_CUT = 0.64
# Past this the exponential part has no mass in double precision, and its formula would overflow.
_FAR = 30.0


@summing_kernel
def cluster_products(left: np.ndarray, right: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each cluster's products of (a, rows) with (b, rows), as (a, b, clusters)."""
    out = np.empty((len(left), len(right), len(starts) - 1))
    for c in range(len(starts) - 1):
        for i in range(len(left)):
            for j in range(len(right)):
                total = 0.0
                for row in range(np.uint64(starts[c]), np.uint64(starts[c + 1])):
                    total += left[i, row] * right[j, row]
                out[i, j, c] = total
    return out


@summing_kernel
def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right."""
    out = np.zeros((len(left), right.shape[1]))
    for i in range(len(left)):
        for k in range(len(right)):
            factor = left[i, k]
            for c in range(right.shape[1]):
                out[i, c] += factor * right[k, c]
    return out


@summing_kernel
def _inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The lower triangle of left @ right.T."""
    out = np.zeros((len(left), len(left)))
    for i in range(len(left)):
        for j in range(i + 1):
            total = 0.0
            for c in range(left.shape[1]):
                total += left[i, c] * right[j, c]
            out[i, j] = total
    return out


@kernel
def _transposed(matrix: np.ndarray) -> np.ndarray:
    out = np.zeros((matrix.shape[1], len(matrix)))
    for i in range(len(out)):
        for j in range(len(matrix)):
            out[i, j] = matrix[j, i]
    return out


@kernel
def _cholesky(low: np.ndarray, ridge: float) -> np.ndarray:
    """Factorise a lower triangle plus `ridge` in place, holding pivots above rounding error."""
    for i in range(len(low)):
        for j in range(i + 1):
            left = low[i, j]
            for k in range(j):
                left -= low[i, k] * low[j, k]
            if j < i:
                low[i, j] = left / low[j, j]
            else:
                low[i, i] = math.sqrt(max(left + ridge, 1e-14 * abs(low[i, i]), 1e-100))
    return low


@kernel
def _inverse(low: np.ndarray) -> np.ndarray:
    """Invert a lower triangle."""
    out = np.zeros((len(low), len(low)))
    for i in range(len(low)):
        out[i, i] = 1.0 / low[i, i]
        for j in range(i):
            for k in range(j, i):
                out[i, j] -= low[i, k] * out[k, j] * out[i, i]
    return out


@kernel
def _draw_regression(products: np.ndarray, ridge: float, rng: np.random.Generator) -> np.ndarray:
    """Draw coefficients from weighted cross-products, target last, which are overwritten."""
    low, size = _cholesky(products, ridge), len(products) - 1
    drawn = np.zeros(size)
    for i in range(size - 1, -1, -1):
        left = low[size, i] + rng.standard_normal()
        for k in range(i + 1, size):
            left -= low[k, i] * drawn[k]
        drawn[i] = left / low[i, i]
    return drawn


@kernel
def _bartlett(size: int, df: float, rng: np.random.Generator) -> np.ndarray:
    """A lower triangle B such that BBᵀ ~ Wishart(df, I)."""
    low = np.zeros((size, size))
    for i in range(size):
        low[i, i] = math.sqrt(2.0 * rng.standard_gamma((df - i) / 2.0))
        for j in range(i):
            low[i, j] = rng.standard_normal()
    return low


@summing_kernel
def _eliminate(
    zz: np.ndarray, zw: np.ndarray, root: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's L, where LLᵀ = I + ΛᵀZᵀZΛ/σ², and L⁻¹ΛᵀZᵀW/σ².

    They are (r, r, clusters) and (columns of W, r, clusters); `weights` are 1/σ².
    """
    r, width, n = zw.shape
    low, taken = np.zeros((r, r, n)), np.zeros((width, r, n))
    for i in range(r):
        half = np.zeros((r, n))
        for k in range(r):
            factor = root[k, i]
            for j in range(r):
                for c in range(n):
                    half[j, c] += factor * zz[k, j, c] * weights[c]
            for a in range(width):
                for c in range(n):
                    taken[a, i, c] += factor * zw[k, a, c] * weights[c]
        for j in range(i + 1):
            for k in range(r):
                factor = root[k, j]
                for c in range(n):
                    low[i, j, c] += half[k, c] * factor
            for k in range(j):
                for c in range(n):
                    low[i, j, c] -= low[i, k, c] * low[j, k, c]
            if j < i:
                for c in range(n):
                    low[i, j, c] /= low[j, j, c]
        for c in range(n):
            low[i, i, c] = math.sqrt(1.0 + max(low[i, i, c], 0.0))
        for a in range(width):
            for k in range(i):
                for c in range(n):
                    taken[a, i, c] -= low[i, k, c] * taken[a, k, c]
            for c in range(n):
                taken[a, i, c] /= low[i, i, c]
    return low, taken


@summing_kernel
def _draw_fixed(
    ww: np.ndarray,
    taken: np.ndarray,
    weights: np.ndarray,
    prior: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw β with b integrated out, and return (−β, 1), which takes W to its residuals."""
    width = len(ww)
    flat = taken.reshape((width, taken.size // width))
    products = _inner(flat, flat)
    for i in range(width):
        for j in range(i + 1):
            total = 0.0
            for pool in range(ww.shape[2]):
                total += ww[i, j, pool] * weights[pool]
            products[i, j] = total - products[i, j] + prior[i, j]
    beta = _draw_regression(products, 0.0, rng)
    contrast = np.zeros(width)
    for i in range(width):
        contrast[i] = -beta[i] if i < len(beta) else 1.0
    return contrast


@kernel
def _draw_effects(
    low: np.ndarray, taken: np.ndarray, contrast: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw u = Λ⁻¹b given β, (r, clusters)."""
    width, r, n = taken.shape
    u = np.zeros((r, n))
    for i in range(r - 1, -1, -1):
        for c in range(n):
            u[i, c] = rng.standard_normal()
        for a in range(width):
            for c in range(n):
                u[i, c] += taken[a, i, c] * contrast[a]
        for k in range(i + 1, r):
            for c in range(n):
                u[i, c] -= low[k, i, c] * u[k, c]
        for c in range(n):
            u[i, c] /= low[i, i, c]
    return u


@kernel
def _draw_covariance(
    zz: np.ndarray,
    ze: np.ndarray,
    weights: np.ndarray,
    root: np.ndarray,
    u: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a new Λ and b. `ze` holds Zᵀ(y − Xβ).

    The prior is b = Aξ, ξ ~ N(0, Ω), with Ω ~ IW(r + 1, 2I) and the entries of A ~ N(0, 1/r²).
    Drawing Ω given ξ mixes where clusters say much about their effects, and regressing the data
    on ξ for A mixes where they say little. A is first drawn afresh given Ψ = AΩAᵀ.
    """
    r, n = u.shape
    turned = _transposed(root)
    scale = _inner(turned, turned)
    for i in range(r):
        for j in range(i + 1):
            scale[i, j] *= r * r
    upper, split = _transposed(_cholesky(scale, 2.0)), _bartlett(r, 2.0 * r + 1.0, rng)
    xi = _times(_times(_inverse(split), upper), u)
    spread = _cholesky(_inner(xi, xi), 2.0)
    omega_root = _times(spread, _transposed(_inverse(_bartlett(r, r + 1.0 + n, rng))))
    b, loadings = _times(root, u), np.zeros((r, r))
    plain, weighted = np.zeros((r + 1, n)), np.zeros((r + 1, n))
    for j in range(r):
        for i in range(r):
            for c in range(n):
                plain[i, c] = xi[i, c]
                weighted[i, c] = xi[i, c] * zz[j, j, c] * weights[c]
        for c in range(n):
            weighted[r, c] = ze[j, c] * weights[c]
            b[j, c] = 0.0
        for k in range(r):
            for c in range(n):
                weighted[r, c] -= zz[j, k, c] * b[k, c] * weights[c]
        row = _draw_regression(_inner(weighted, plain), 1.0 * r * r, rng)
        for i in range(r):
            loadings[j, i] = row[i]
            for c in range(n):
                b[j, c] += row[i] * xi[i, c]
    return _times(loadings, omega_root), b


@kernel
def sweep(
    ww: np.ndarray,
    zz: np.ndarray,
    zw: np.ndarray,
    prior: np.ndarray,
    root: np.ndarray,
    variances: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Draw β, b and Λ given the pools' variances. Return (−β, 1), b, Λ and Zᵀ(y − Xβ).

    `prior` holds the cross-products of pseudo-rows of W that stand for β's normal prior.
    """
    r, width, n = zw.shape
    weights = np.zeros(n)
    for c in range(n):
        weights[c] = 1.0 / variances[min(c, len(variances) - 1)]
    low, taken = _eliminate(zz, zw, root, weights)
    contrast = _draw_fixed(ww, taken, weights, prior, rng)
    u, ze = _draw_effects(low, taken, contrast, rng), np.zeros((r, n))
    for i in range(r):
        for a in range(width):
            for c in range(n):
                ze[i, c] += zw[i, a, c] * contrast[a]
    root, b = _draw_covariance(zz, ze, weights, root, u, rng)
    return contrast, b, root, ze


@kernel
def _residual_squares(
    ww: np.ndarray, zz: np.ndarray, ze: np.ndarray, contrast: np.ndarray, b: np.ndarray
) -> np.ndarray:
    squares, own = np.zeros(ww.shape[2]), np.zeros(b.shape[1])
    for i in range(len(ww)):
        for j in range(len(ww)):
            for pool in range(len(squares)):
                squares[pool] += contrast[i] * contrast[j] * ww[i, j, pool]
    for i in range(len(b)):
        for c in range(len(own)):
            own[c] -= 2.0 * b[i, c] * ze[i, c]
        for j in range(len(b)):
            for c in range(len(own)):
                own[c] += b[i, c] * zz[i, j, c] * b[j, c]
    for c in range(len(own)):
        squares[min(c, len(squares) - 1)] += own[c]
    return squares


@kernel
def _log_density(hyper: np.ndarray, squares: np.ndarray, sizes: np.ndarray, of_df: bool) -> float:
    """The posterior of `hyper` = (log s², log ν), with each σ² ~ νs²/χ²(ν) integrated out.

    s is half-normal and 1/ν uniform. Terms free of s² are left out unless `of_df`.
    """
    scale, df = math.exp(hyper[0]), math.exp(hyper[1])
    total = (hyper[0] - scale) / 2.0 - hyper[1] + len(sizes) * df / 2.0 * (hyper[0] + hyper[1])
    for pool in range(len(sizes)):
        shape = (df + sizes[pool]) / 2.0
        total -= shape * math.log(df * scale + max(squares[pool], 0.0))
        if of_df:
            total += math.lgamma(shape)
    return total - len(sizes) * math.lgamma(df / 2.0)


@kernel
def _draw_hyperparameters(
    hyper: np.ndarray, squares: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> None:
    """Slice-sample `hyper` in place (Neal 2003). One pool says nothing of ν, which then stays."""
    for at in range(min(len(sizes), 2)):
        lower, upper = _LOG_DF_RANGE if at else _LOG_SCALE_RANGE
        old = hyper[at]
        level = _log_density(hyper, squares, sizes, at > 0) + math.log(1.0 - rng.random())
        for _ in range(100):
            hyper[at] = lower + (upper - lower) * rng.random()
            if _log_density(hyper, squares, sizes, at > 0) >= level:
                break
            lower, upper = (hyper[at], upper) if hyper[at] < old else (lower, hyper[at])


@kernel
def linear_sweeps(
    ww: np.ndarray,
    zz: np.ndarray,
    zw: np.ndarray,
    prior: np.ndarray,
    root: np.ndarray,
    variances: np.ndarray,
    hyper: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run `count` sweeps, updating `variances` and `hyper` in place. Return (−β, 1), b and Λ.

    The first column of W must be the intercept.
    """
    sizes = ww[0, 0]
    while True:
        contrast, b, root, ze = sweep(ww, zz, zw, prior, root, variances, rng)
        squares = _residual_squares(ww, zz, ze, contrast, b)
        _draw_hyperparameters(hyper, squares, sizes, rng)
        df, prior_squares = math.exp(hyper[1]), math.exp(hyper[0] + hyper[1])
        for pool in range(len(sizes)):
            chi_square = 2.0 * rng.standard_gamma((df + sizes[pool]) / 2.0)
            variances[pool] = max((prior_squares + squares[pool]) / chi_square, _LEAST_VARIANCE)
        count -= 1
        if count <= 0:
            return contrast, b, root


@kernel
def _tail_share(z: float, rate: float) -> float:
    if z > _FAR:
        return 0.0
    growth, width = math.exp(z), math.sqrt(2.0 * _CUT)
    body = math.erfc((1.0 - _CUT * z) / width) / growth
    body += math.erfc((1.0 + _CUT * z) / width) * growth
    tail = math.pi / (2.0 * rate) * math.exp(-rate * _CUT)
    return tail / (tail + body)


@kernel
def _body(z: float, rng: np.random.Generator) -> float:
    """An inverse Gaussian of mean 1/z and shape 1, below the cut."""
    while z * _CUT < 1.0:
        first = rng.standard_exponential()
        if first * first * _CUT <= 2.0 * rng.standard_exponential():
            x = _CUT / (1.0 + _CUT * first) ** 2
            if rng.standard_exponential() >= z * z * x / 2.0:
                return x
    while True:
        half = rng.standard_normal() ** 2 / (2.0 * z)
        ratio = 1.0 + half + math.sqrt(half * (2.0 + half))
        x = 1.0 / (z * ratio) if rng.random() * (1.0 + ratio) <= ratio else ratio / z
        if x < _CUT:
            return x


@kernel
def _accepts(x: float, uniform: float) -> bool:
    """Compare with the alternating series of the density, relative to its first term."""
    if uniform < 0.994:  # The series never falls below this.
        return True
    decay = math.pi**2 * x / 2.0 if x > _CUT else 2.0 / x
    total = 1.0
    for n in range(1, 6):
        total += (1 - 2 * (n % 2)) * (2 * n + 1) * math.exp(-decay * n * (n + 1))
    return uniform < total


@kernel
def polya_gamma(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw PG(1, score) for each of the finite `scores`."""
    out = np.zeros(len(scores))
    for i in range(len(scores)):
        z = abs(scores[i]) / 2.0
        if not z < math.inf:
            raise ValueError("A linear predictor is not finite.")
        rate = math.pi**2 / 8.0 + z * z / 2.0
        share = _tail_share(z, rate)
        while out[i] == 0.0:
            x = _CUT + rng.standard_exponential() / rate if rng.random() < share else _body(z, rng)
            if _accepts(x, rng.random()):
                out[i] = x / 4.0
    return out
