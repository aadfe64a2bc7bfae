"""The models against closed forms, statsmodels and numerical derivatives."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

from fcs import kit
from fcs.models import newton
from fcs.models.matrix_kernels import factorise, solve_lower, solve_upper


def training_of(y, x, n_levels=0, seed=0):
    return kit.visit_arrays(y, x, x[:1], np.random.default_rng(seed), n_levels=n_levels)[0]


def design_of(training):
    return sm.add_constant(training.dense(0))


@pytest.mark.parametrize("size", [1, 3, 4, 9, 12, 30])
def test_cholesky_and_solves(size):
    rng = np.random.default_rng(size)
    x, v = rng.normal(size=(2, 50, size)), rng.normal(size=(2, size))
    matrices = x.transpose(0, 2, 1) @ x
    factors, pivots = factorise(matrices)
    assert_allclose(factors, np.linalg.cholesky(matrices), atol=1e-12)
    solved = solve_upper(factors, solve_lower(factors, pivots, v))
    assert_allclose(solved, np.linalg.solve(matrices, v[..., None])[..., 0], atol=1e-12)


def test_least_squares_leaves_out_only_the_redundant_column():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 6))
    x[:, 3] = x[:, 0] - 2 * x[:, 1]
    training = training_of(x[:, 0] + rng.normal(size=40), x)
    fit, design = kit.least_squares(training), design_of(training)
    reference = sm.OLS(training.standard_y, np.delete(design, 4, axis=1)).fit()
    assert fit.kept[0].tolist() == [True] * 4 + [False, True, True]
    assert_allclose(np.delete(fit.coefficients[0], 4), reference.params, atol=1e-10)
    assert_allclose([fit.rss[0], fit.df[0]], [reference.ssr, reference.df_resid])


def test_the_normal_draw_follows_its_posterior():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(12, 2)) @ [[1, 0.8], [0, 0.6]]
    training = training_of(x[:, 0] + rng.normal(size=12), x)
    fit, design = kit.least_squares(training), design_of(training)
    draws = [fit.draw(training) for _ in range(4000)]
    beta, sigma = (np.concatenate(part) for part in zip(*draws, strict=True))
    assert stats.kstest(fit.rss / sigma**2, stats.chi2(9).cdf).pvalue > 0.01
    standard = (beta - fit.coefficients) / sigma[:, None] @ np.linalg.cholesky(design.T @ design)
    assert_allclose(np.cov(standard.T), np.eye(3), atol=0.07)


def test_level_scores_are_the_leading_canonical_variate():
    rng = np.random.default_rng(2)
    y = rng.integers(4, size=300)
    x = rng.normal(size=(300, 3)) + np.array([0, 2, -1, 0.5])[y][:, None]
    training = training_of(y, x, 4)
    scores = np.append(0, kit.level_scores(training.joint_crossproducts(), 4)[0])[y]
    dummies = np.eye(4)[y][:, 1:]
    bases = [np.linalg.qr(block - block.mean(axis=0))[0] for block in (x, dummies)]
    canonical = np.linalg.svd(bases[0].T @ bases[1])[1][0]
    assert sm.OLS(scores, sm.add_constant(x)).fit().rsquared == pytest.approx(canonical**2)
    assert scores.var() == pytest.approx(1)


def case(name, n=300):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(n, 2))
    if name == "truncated":
        training = training_of(np.abs(x[:, 0] + rng.normal(size=n)), x)
        training.standard_limits = np.stack([np.full((1, n), -1.5), np.full((1, n), 6.0)])
        return training, kit.TruncatedNormal(0.01), np.array([[0.2, 0.3, -0.1, 0.8]])
    k = 2 if name == "logistic" else 4
    y = np.digitize(x[:, 0] + rng.logistic(size=n), [0, 1, 2][: k - 1])
    family = (kit.Ordinal if name == "ordinal" else kit.Multinomial)(np.arange(k), k, 3)
    return training_of(y, x, k), family, family.start(np.bincount(y))[None] + 0.1


@pytest.mark.parametrize("name", ["logistic", "multinomial", "ordinal", "truncated"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_derivatives(name, is_weighted):
    training, family, at = case(name)
    if is_weighted:
        training.weights = np.random.default_rng(0).random((1, training.n_rows))

    def sums(parameters):
        return [s[0] for s in training.total(lambda block: family.sums(block, parameters, True))]

    _, gradient, information = sums(at)
    for j, step in enumerate(1e-5 * np.eye(at.shape[1])):
        up, down = sums(at + step), sums(at - step)
        assert gradient[j] == pytest.approx((up[0] - down[0]) / 2e-5, abs=1e-5)
        assert_allclose(information[j], (down[1] - up[1]) / 2e-5, atol=1e-4)


@pytest.mark.parametrize("n", [400, 30_000])
def test_the_multinomial_draw_has_the_mean_and_covariance_of_the_posterior(n):
    training, family, start = case("multinomial", n)
    reference = sm.MNLogit(training.y, design_of(training)).fit(disp=False)
    flat, draws = np.full(9, np.inf), []
    for seed in range(600 if n < 1000 else 60):
        training.rngs = [np.random.default_rng(seed)]
        draws.append(kit.likelihood_parameters(training, family, start, flat)[0])
    root = np.linalg.cholesky(np.linalg.inv(reference.cov_params()))
    standard = (np.array(draws) - reference.params.T.ravel()) @ root
    assert_allclose(training.memory[0]["mode"], reference.params.T.ravel(), atol=0.05 / n**0.5)
    assert np.abs(standard.mean(axis=0)).max() < 0.15 + 3.5 / len(draws) ** 0.5
    assert standard.var() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("events", [2, 0])
def test_quick_draws_are_near_those_of_exact_and_converged_fits(events, monkeypatch):
    rng = np.random.default_rng(events)
    x = np.column_stack([rng.normal(size=(6000, 19)), np.arange(6000) < 12])
    y = (x[:, 0] + rng.logistic(size=6000) > 1).astype(int)
    y[:12] = np.arange(12) < events
    training, family = training_of(y, x, 2), kit.Multinomial(np.arange(2), 2, 21)
    scales = np.where(family.is_slope, 2.5, np.inf)

    def draws():
        for seed in range(40):
            training.rngs = [np.random.default_rng(seed)]
            yield kit.likelihood_parameters(training, family, np.zeros(21), scales)[0]
            # The next fit starts as far off as new imputations would put it.
            training.memory[0]["mode"] += training.rngs[0].normal(0, 0.03, 21)

    quick = np.array(list(draws()))
    training.memory[0] = {"is_exact": True}
    monkeypatch.setattr(newton, "_CHEAP_HESSIAN", np.inf)
    monkeypatch.setitem(newton.NewtonSolver.__init__.__kwdefaults__, "tolerance", 1e-9)
    converged = np.array(list(draws()))
    errors = ((quick - converged) ** 2).mean(axis=0) ** 0.5 / converged.std(axis=0)
    assert errors[:-1].max() < 0.03
    assert errors[-1] < 0.3  # Twelve rows inform it, so its curvature changes quickly.


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_start_without_curvature_overflows_in_silence_and_does_not_converge():
    rows = newton.DenseRows(np.ones((100, 1)), np.arange(100) % 2, None, None)
    family, flat = kit.Multinomial(np.arange(2), 2, 1), newton.Cauchy(np.array([np.inf]))
    solver = newton.NewtonSolver(rows, family, flat, np.array([[-708.0]])).solve()
    assert not solver.converged.any()
    assert np.isfinite(solver.parameters).all()


def test_a_rare_class_keeps_its_posterior_mean_share():
    y = (np.arange(200) < 2).astype(int)
    training, family = training_of(y, np.zeros((200, 0)), 2), kit.Multinomial(np.arange(2), 2, 1)
    shares = []
    for seed in range(1000):
        training.rngs = [np.random.default_rng(seed)]
        drawn = kit.likelihood_parameters(training, family, np.array([-4.0]), np.array([np.inf]))
        shares.append(special.expit(drawn[0, 0]))
    # The plain normal approximation gives 0.0128.
    assert np.mean(shares) == pytest.approx(0.01, abs=0.0015)


@pytest.mark.parametrize("limits", [(-1, 2), (0, np.inf), (-np.inf, -30), (40, 40.1)])
def test_truncated_draws_are_quantiles(limits):
    uniforms = np.linspace(0.001, 0.999, 999)
    drawn = kit.truncated_normal(np.array(3.0), np.array(2.0), 3 + 2 * np.array(limits), uniforms)
    assert_allclose(np.sort(drawn), stats.truncnorm(*limits, 3, 2).ppf(uniforms), rtol=1e-7)
