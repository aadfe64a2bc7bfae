"""The multilevel sampler's kernels, against NumPy, quadrature and closed forms."""

import numpy as np
import pytest
from scipy import special

from fcs.methods.multilevel import sampler_kernels as kernels
from fcs.methods.multilevel.mixed import whitened
from fcs.methods.multilevel.sampler_kernels import polya_gamma


def sums(w, z, starts):
    zz, zw = (kernels.cluster_products(z, other, starts) for other in (z, w))
    return (w @ w.T).reshape(len(w), len(w), 1), zz, zw


def intercept_chain(n_clusters, size, tau, n_draws, step=1):
    """Return a one-way layout, and the sampler's draws of (mean, cluster SD, residual SD)."""
    rng = np.random.default_rng(3)
    y = tau * rng.normal(size=(n_clusters, 1)) + rng.normal(size=(n_clusters, size))
    w = np.array([np.ones(y.size), y.ravel()])
    data = *sums(w, w[:1], np.arange(n_clusters + 1) * size), np.zeros((2, 2))
    root, variances, law = np.eye(1) / 2, np.ones(1), np.log([1.0, 4.0])
    draws = []
    for count in [100] + [step] * n_draws:
        contrast, _, root = kernels.linear_sweeps(*data, root, variances, law, count, rng)
        draws.append((-contrast[0], abs(root[0, 0]), np.sqrt(variances[0])))
    return y, np.array(draws[1:])


def test_cluster_products_match_numpy():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 30)), rng.normal(size=(3, 30))
    found = kernels.cluster_products(left, right, np.array([0, 1, 12, 30]))
    for c, rows in enumerate([slice(1), slice(1, 12), slice(12, 30)]):
        np.testing.assert_allclose(found[..., c], left[:, rows] @ right[:, rows].T)


def test_fixed_effects_are_drawn_around_generalised_least_squares():
    rng = np.random.default_rng(1)
    starts = np.array([0, 1, 3, 10, 25, 40])
    w = np.vstack([np.ones(40), rng.normal(size=(4, 40))])
    z, root = w[:3].copy(), rng.normal(size=(3, 3))
    cluster = np.repeat(np.arange(5), np.diff(starts))
    covariance = (z.T @ root @ root.T @ z) * (cluster[:, None] == cluster) + 0.5 * np.eye(40)
    products = w @ np.linalg.solve(covariance, w.T)
    data = *sums(w, z, starts), np.zeros((5, 5)), root, np.array([0.5]), rng
    draws = np.array([-kernels.sweep(*data)[0][:-1] for _ in range(3000)])
    factor = np.linalg.cholesky(products[:4, :4])
    standard = (draws - np.linalg.solve(products[:4, :4], products[4, :4])) @ factor
    np.testing.assert_allclose(standard.mean(axis=0), 0, atol=0.07)
    np.testing.assert_allclose(np.cov(standard.T), np.eye(4), atol=0.09)


def test_without_data_the_sampler_keeps_the_prior_of_the_covariance():
    rng = np.random.default_rng(2)
    empty = np.zeros((2, 2, 1)), np.zeros((2, 2, 3)), np.zeros((2, 2, 3)), np.eye(2)
    root, drawn = np.eye(2), []
    for _ in range(4000):
        root = kernels.sweep(*empty, root, np.ones(1), rng)[2]
        drawn.append(np.square(root).sum(axis=1))
    prior = rng.chisquare(2, 100_000) / 4 * 2 / rng.chisquare(2, 100_000)
    shares = (np.ravel(drawn)[:, None] < np.quantile(prior, [0.1, 0.5, 0.9])).mean(axis=0)
    np.testing.assert_allclose(shares, [0.1, 0.5, 0.9], atol=0.025)


@pytest.mark.parametrize(
    ("n_clusters", "size", "tau"), [(6, 3, 0.7), (5, 2000, 1.0), (200, 10, 0.0)]
)
def test_the_variances_follow_their_posterior_by_quadrature(n_clusters, size, tau):
    y, draws = intercept_chain(n_clusters, size, tau, 2000, step=4)
    between = size * np.square(y.mean(axis=1) - y.mean()).sum()
    within = np.square(y - y.mean(axis=1, keepdims=True)).sum()
    taus = np.linspace(0, 12 * tau + 0.5, 1200)[:, None]
    sigmas = y.std(axis=1, ddof=1).mean() * np.exp(np.linspace(-7, 7, 200) / np.sqrt(y.size))
    total = sigmas**2 + size * taus**2
    log_density = -((n_clusters - 1) * np.log(total) + between / total + within / sigmas**2) / 2
    # The priors are half-t with 2 and 4 degrees of freedom; the grid is even in log sigma.
    log_density += (1 + n_clusters - y.size) * np.log(sigmas)
    log_density -= 1.5 * np.log1p(taus**2 / 2) + 2.5 * np.log1p(sigmas**2 / 4)
    mass = special.softmax(log_density)
    for grid, own, drawn in zip(
        (taus[:, 0], sigmas), (mass.sum(1), mass.sum(0)), draws.T[1:], strict=True
    ):
        quantiles = np.quantile(drawn, [0.1, 0.5, 0.9])
        shares = np.interp(quantiles, grid, own.cumsum() - own / 2)
        np.testing.assert_allclose(shares, [0.1, 0.5, 0.9], atol=0.04)


@pytest.mark.parametrize(
    ("n_clusters", "size", "tau"), [(900, 20, 0.0), (900, 2, 0.3), (10, 2000, 1.0), (10, 2000, 0.0)]
)
def test_one_visit_forgets_the_last(n_clusters, size, tau):
    step = max(12, int(np.sqrt(n_clusters)))
    for series in intercept_chain(n_clusters, size, tau, 200, step)[1].T:
        assert np.corrcoef(series[1:], series[:-1])[0, 1] < 0.35


@pytest.mark.parametrize("score", [1e-6, -1.0, 3.0, 3.3, 12.0, 500.0])
def test_polya_gamma_draws_have_their_mean_and_laplace_transform(score):
    draws = polya_gamma(np.full(100_000, score), np.random.default_rng(4))
    mean = np.tanh(score / 2) / (2 * score)
    assert draws.mean() == pytest.approx(mean, rel=0.01)
    for t in np.array([0.3, 2.0]) / mean:
        expected = np.cosh(score / 2) / np.cosh(np.sqrt(score**2 / 4 + t / 2))
        assert np.exp(-t * draws).mean() == pytest.approx(expected, rel=0.01)


def test_whitening_keeps_the_span_and_survives_redundancy():
    x = np.random.default_rng(5).normal(3, [[1], [100]], size=(2, 50))
    z, transform = whitened(x)
    np.testing.assert_allclose(z @ z.T / 50, np.eye(3), atol=1e-10)
    np.testing.assert_allclose(transform.T @ np.vstack([np.ones(50), x]), z, atol=1e-10)
    z = whitened(np.vstack([x, x[0] + x[1], np.ones(50)]))[0]
    np.testing.assert_allclose(np.linalg.eigvalsh(z @ z.T / 50), [0, 0, 1, 1, 1], atol=1e-8)
