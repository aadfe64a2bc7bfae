import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from fcs_counts.kernels import draw_counts
from fcs_counts.likelihood import Counts
from fcs_counts.methods import quantile
from scipy import stats
from scipy.special import expit

import fcs
from fcs import kit

MODELS = {"poisson": (False, False), "negbin": (True, False), "zip": (False, True)}
MODELS["zinb"] = (True, True)


def simulate(name, n, rng):
    dispersed, inflated = MODELS[name]
    x = rng.standard_normal(n)
    y = rng.poisson(np.exp(1.2 + 0.5 * x) * (rng.gamma(2, 1 / 2, n) if dispersed else 1))
    return x, y * (rng.random(n) > inflated * expit(-0.8 - 0.7 * x)).astype(float)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_installed_and_conforms(name):
    assert fcs.list_methods().loc[name, "plugin"].startswith("fcs-counts")
    assert "proper" in fcs.testing.check_method(name)


@pytest.mark.parametrize("name", MODELS)
def test_the_likelihood_and_its_derivatives(name):
    rng = np.random.default_rng(1)
    dispersed, inflated = MODELS[name]
    x, y = simulate(name, 500, rng)
    training, _ = kit.visit_arrays(y, x[:, None], x[:1, None], rng)
    family = Counts(2, dispersed, inflated)
    at = np.array([1.2, 0.5] + [0.7] * dispersed + [-0.8, -0.7] * inflated)

    def sums(point):
        return [own[0] for own in training.total(lambda b: family.sums(b, point[None], True))]

    value, gradient, information = sums(at)
    seen = training.dense(0)[:, 0]
    mean, size, zero = np.exp(1.2 + 0.5 * seen), np.exp(0.7), inflated * expit(-0.8 - 0.7 * seen)
    law = stats.nbinom(size, size / (size + mean)) if dispersed else stats.poisson(mean)
    expected = np.log(zero * (y == 0) + (1 - zero) * law.pmf(y)).sum()
    assert value - np.log(np.arange(1, y.max() + 1)).cumsum()[y[y > 0].astype(int) - 1].sum() == (
        pytest.approx(expected)
    )
    for j, step in enumerate(1e-5 * np.eye(len(at))):
        up, down = sums(at + step), sums(at - step)
        assert gradient[j] == pytest.approx((up[0] - down[0]) / 2e-5, abs=1e-4)
        np.testing.assert_allclose(information[j], (down[1] - up[1]) / 2e-5, atol=1e-4)


@pytest.mark.parametrize(("size", "zero"), [(np.inf, 0.0), (1.5, 0.0), (np.inf, 0.3), (0.4, 0.3)])
def test_the_kernel_draws_the_distribution(size, zero):
    n, values = 100_000, np.arange(15)
    drawn = draw_counts(np.full(n, 4.0), size, np.full(n, zero), np.random.default_rng(2))
    law = stats.poisson(4) if np.isinf(size) else stats.nbinom(size, size / (size + 4))
    expected = zero * (values == 0) + (1 - zero) * law.pmf(values)
    np.testing.assert_allclose(np.bincount(drawn.astype(int))[:15] / n, expected, atol=0.005)


@pytest.mark.parametrize("name", MODELS)
def test_imputations_follow_the_true_model(name):
    x, y = simulate(name, 20_000, np.random.default_rng(3))
    gaps = np.random.default_rng(4).random(len(x)) < expit(x)
    data = pd.DataFrame({"x": x, "y": np.where(gaps, np.nan, y)})
    drawn = fcs.mice(data, 4, name, maxit=1, seed=1).imp["y"].to_numpy()
    assert drawn.mean() == pytest.approx(y[gaps].mean(), rel=0.05)
    assert drawn.std() == pytest.approx(y[gaps].std(), rel=0.07)
    assert (drawn == 0).mean() == pytest.approx((y[gaps] == 0).mean(), abs=0.015)


@pytest.mark.parametrize("mean", [1e-3, 4.0, 480.0, 1e6])
@pytest.mark.parametrize(("size", "zero"), [(np.inf, 0.0), (1.5, 0.0), (np.inf, 0.3), (0.4, 0.3)])
def test_the_quantiles_are_scipys(mean, size, zero):
    probabilities = np.random.default_rng(2).random(200)
    law = stats.poisson(mean) if np.isinf(size) else stats.nbinom(size, size / (size + mean))
    expected = law.ppf(np.maximum(probabilities - zero, 1e-300) / (1 - zero))
    expected[probabilities <= zero] = 0
    np.testing.assert_array_equal(quantile(probabilities, mean, size, zero), expected)


def curved(name, n=3000):
    """An outcome that is quadratic in a count, which is missing more where the outcome is high."""
    rng = np.random.default_rng(6)
    x, visits = simulate(name, n, rng)
    outcome = visits - 0.15 * visits**2 + x + rng.standard_normal(n)
    is_missing = rng.random(n) < expit(-0.5 + (outcome - outcome.mean()) / outcome.std())
    return pd.DataFrame(
        {"outcome": outcome, "x": x, "visits": np.where(is_missing, np.nan, visits)}
    )


@pytest.mark.parametrize("name", ["poisson", "zinb"])
def test_as_a_covariate_it_removes_the_bias_of_a_nonlinear_analysis(name):
    data, model = curved(name), fcs.lm("outcome ~ visits + I(visits^2) + x")

    compatible, ordinary = (
        fcs.mice(data, 5, name, maxit=2, substantive=given, seed=1) for given in (model, None)
    )
    found, biased = (fcs.pool(imp.with_(model)).summary() for imp in (compatible, ordinary))
    truth = [0, 1, -0.15, 1]
    assert (np.abs(found["estimate"] - truth) < 3 * found["std.error"]).all()
    assert (np.abs(biased["estimate"] - truth) > 8 * found["std.error"]).any()
    assert (compatible.imp["visits"] % 1 == 0).all(axis=None)


def test_as_a_covariate_it_keeps_the_promises_on_randomness():
    data, model = curved("poisson", 200), fcs.lm("outcome ~ visits * x")
    options = {"method": "poisson", "substantive": model, "seed": 1}
    whole = fcs.mice(data, 3, maxit=2, **options).imp["visits"]
    resumed = fcs.mice(data, 2, maxit=1, **options).iterate(1).imp["visits"]
    pd.testing.assert_frame_equal(whole.iloc[:, :2], resumed, check_exact=True)


def test_as_a_covariate_it_keeps_to_bounds():
    data, model = curved("poisson", 300), fcs.lm("outcome ~ visits * x")
    data = data[~(data["visits"] < 2) & ~(data["visits"] > 6)]
    imp = fcs.mice(data, 3, "poisson", substantive=model, bounds={"visits": (2, 6)}, seed=1)
    assert set(imp.imp["visits"].to_numpy().ravel()) == {2, 3, 4, 5, 6}


def counted(name, n, **options):
    x, y = simulate(name, n, np.random.default_rng(7))
    data = pd.DataFrame({"x": x, "y": pd.array(np.where(np.arange(n) % 4, y, np.nan), "Int64")})
    return fcs.mice(data, 5, name, maxit=1, seed=1, **options)


@pytest.mark.parametrize("substantive", [None, fcs.lm("x ~ y")], ids=str)
def test_sensitivity_moves_counts_but_not_below_zero(substantive):
    imp = counted("poisson", 400, substantive=substantive)
    found = fcs.sensitivity(imp, fcs.lm("y ~ x"), "y", [-2, 2])
    for delta in (-2, 2):
        expected = (imp.imp["y"] + delta).clip(lower=0)
        pd.testing.assert_frame_equal(found.imputations(delta).imp["y"], expected)


def test_overimputation_tells_a_model_that_is_too_sure():
    data = counted("negbin", 1000).data
    poisson, negbin = (
        fcs.overimpute(fcs.mice(data, 1, name, maxit=1, seed=1), m=19, folds=2, seed=1).table
        for name in ("poisson", "negbin")
    )
    assert negbin.loc["y", "actual"] == pytest.approx(0.9, abs=0.03)
    assert poisson.loc["y", "actual"] < 0.8


def test_point_predictions_are_the_expected_counts():
    imp, x = counted("zip", 8000), np.linspace(-1.5, 1.5, 7)
    imp = fcs.mice(imp.data.astype(float), 5, "zip", maxit=1, seed=1)
    new = pd.DataFrame({"x": x, "y": np.nan})
    first, second = (imp.impute(new, seed=seed, point=True).complete()["y"] for seed in (1, 2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, np.exp(1.2 + 0.5 * x) * expit(0.8 + 0.7 * x), rtol=0.08)


@pytest.mark.parametrize("value", [-1.0, 2.5, 1e12])
def test_other_values_are_refused(value):
    data = pd.DataFrame({"x": np.arange(6.0), "visits": [1, 4, value, 0, 2, np.nan]})
    with pytest.raises(fcs.FcsValueError, match=f"'visits'.*whole numbers.*holds {value}"):
        fcs.mice(data, method="poisson")


@pytest.mark.filterwarnings("ignore:.*far from the rest")
def test_a_wild_extrapolation_is_capped():
    x, y = simulate("poisson", 200, np.random.default_rng(5))
    x[0], y[0] = 1e4, np.nan
    with pytest.warns(fcs.FcsWarning, match="capped"):
        imp = fcs.mice(pd.DataFrame({"x": x, "y": y}), method="poisson", seed=1)
    assert imp.imp["y"].max(axis=None) < 25 * (np.nanmax(y) + 1)


def test_loading_leaves_the_kernels_alone():
    script = "import sys, fcs; fcs.list_methods(); sys.exit('fcs_counts.kernels' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("name", ["poisson", "zinb"])
def test_it_runs_on_the_partitions_of_a_dask_frame(name):
    dd, distributed = pytest.importorskip("dask.dataframe"), pytest.importorskip("distributed")
    x, y = simulate(name, 20_000, np.random.default_rng(3))
    gaps = np.random.default_rng(4).random(len(x)) < expit(x)
    data = pd.DataFrame({"x": x, "y": np.where(gaps, np.nan, y)}).sort_values("y")
    with distributed.Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0"):
        imp = fcs.mice(dd.from_pandas(data, npartitions=3, sort=False), 2, name, maxit=1, seed=1)
        drawn = imp.complete(1).compute().sort_index()["y"][gaps]
    assert drawn.mean() == pytest.approx(y[gaps].mean(), rel=0.05)
    assert drawn.std() == pytest.approx(y[gaps].std(), rel=0.07)
    assert (drawn == 0).mean() == pytest.approx((y[gaps] == 0).mean(), abs=0.02)
