import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fcs

AS_IN_JAGS = {"prior": (0, 10), "sigma_prior": ("uniform", 0, 10), "seed": 1}
SHORT = {"chains": 16, "burn_in": 40, "draws": 200, "seed": 1}


def assert_agrees(table, jags):
    mean, sd, mcse, low, high = (np.array(own[: len(table)]) for own in jags.values())
    error = sd / np.sqrt(table.ess)
    assert (abs(table.estimate - mean) < 4 * np.hypot(error, mcse)).all()
    assert (abs(table["std.error"] - sd) < 4 * np.hypot(error, mcse)).all()
    assert (abs(table["conf.low"] - low) < 12 * np.hypot(error, mcse)).all()
    assert (abs(table["conf.high"] - high) < 12 * np.hypot(error, mcse)).all()


def test_whiteside_against_jags(reference):
    data = fcs.datasets.load("whiteside")
    fit = fcs.bayes_lm("Gas ~ Temp", data, chains=16, **AS_IN_JAGS)
    assert_agrees(fit.summary(), reference["whiteside"])
    data.loc[data.index[4], "Gas"] = np.nan
    fit = fcs.bayes_lm("Gas ~ Temp", data, chains=16, m=2000, **AS_IN_JAGS)
    jags, fifth = reference["without_fifth"], fit.imputations.imp["Gas"].iloc[0]
    assert_agrees(fit.summary(), jags)
    assert_allclose([fifth.mean(), fifth.std()], [jags["mean"][3], jags["sd"][3]], atol=0.06)


def test_squares_interactions_and_a_binary_with_gaps_against_jags(reference, curved):
    fit = fcs.bayes_lm("y ~ x * g + z + I(x^2)", curved, chains=8, draws=600, **AS_IN_JAGS)
    assert fit.covariates == ["g ~ z", "x ~ g + z"]
    assert_agrees(fit.summary(), reference["curved"])
    assert set(fit.imputations.complete(1).g) == {0, 1}


def test_default_priors_give_the_limits_of_lm(base):
    data, limits = base.head(20), ["conf.low", "conf.high"]
    for formula in "y ~ z + g", "y ~ z - 1":
        exact = fcs.lm(formula)(data).summary(conf_int=True)
        table = fcs.bayes_lm(formula, data, **SHORT | {"chains": 100}).summary().drop("sigma")
        assert ((table[limits] - exact[limits]).abs().max(axis=1) < exact["std.error"] / 8).all()


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (("half_cauchy", 0.5), lambda s: 1 / (1 + 4 * s**2)),
        (("inverse_gamma", 3, 40), lambda s: s**-7 * np.exp(-40 / s**2)),
        (("uniform", 12, 15), lambda s: (s > 12) & (s < 15)),
        (("uniform", 0, 2), lambda s: s < 2),
    ],
)
@pytest.mark.filterwarnings("ignore:sigma is held")
def test_priors_against_quadrature(prior, density):
    y = np.array([3.0, 9, -4, 12, 7, 1])
    mean, sigma = np.meshgrid(np.linspace(-15, 15, 200), np.arange(0.0025, 40, 0.005))
    squares = np.square(y - y.mean()).sum() + 6 * (mean - y.mean()) ** 2
    weights = sigma**-6 * np.exp(-squares / (2 * sigma**2) - (mean + 1) ** 2 / 18) * density(sigma)
    exact = [np.average(own, weights=weights) for own in (mean, sigma)]
    options = {"prior": {"(Intercept)": (-1, 3)}, "sigma_prior": prior, **SHORT}
    table = fcs.bayes_lm("y ~ 1", pd.DataFrame({"y": y}), **options).summary()
    assert (abs(table.estimate - exact) < 4 * table["std.error"] / np.sqrt(table.ess)).all()


def test_agrees_with_maximum_likelihood_in_any_units(base):
    data = base.assign(x=np.exp(base.x), z=base.z + 1e9, y=base.y * 1e-8)
    exact = fcs.em(data).regression("y ~ log(x) + z + g").summary()
    fit = fcs.bayes_lm("y ~ log(x) + z + g", data, **SHORT)
    table = fit.summary().drop("sigma")
    assert fit.covariates == ["log(x) ~ z + g"]
    assert (abs(table.estimate - exact.estimate) < exact["std.error"] / 5).all()
    assert_allclose(table["std.error"], exact["std.error"], rtol=0.1)


def test_recovers_a_category_missing_according_to_the_outcome():
    rng = np.random.default_rng(1)
    z = rng.normal(size=400)
    codes = (np.outer(z, [0, 1, -1]) + rng.gumbel(size=(400, 3))).argmax(axis=1)
    y = z + np.take([0, 3, -3], codes) + rng.normal(size=400)
    full = pd.DataFrame({"y": y, "z": z, "g": np.take(["a", "b", "c"], codes)})
    data = full.assign(g=full.g.mask(rng.random(400) < np.where(y > 1, 0.6, 0.1)))
    fit = fcs.bayes_lm("y ~ z + g", data, draws=300, burn_in=50, m=5, seed=1)
    exact, done = fcs.lm("y ~ z + g")(full), fit.imputations.complete(5)
    assert (abs(fit.summary().estimate[:4] - exact.coefficients) < 1.5 * exact.std_errors).all()
    assert (done.g == full.g)[data.g.isna()].mean() > 0.8


def test_imputations_keep_the_table_and_pool(base):
    data = base.assign(y=np.exp(base.y), k=(base.z > 0).astype("boolean").mask(base.index % 9 == 0))
    data = data.set_axis(base.index[::-1].astype(str))
    options = {"covariates": "x ~ z", "m": 7, **SHORT, "chains": 4}
    fit = pickle.loads(pickle.dumps(fcs.bayes_lm("log(y) ~ x + k", data, **options)))
    imp = fit.imputations
    assert fit.covariates == ["x ~ z", "k ~ x + z"]
    assert imp.m == 7
    assert imp.complete(7).notna().all(axis=None)
    pd.testing.assert_frame_equal(imp.complete(7).mask(data.isna()), data)
    assert_allclose(imp.chain_mean.x.loc[imp.iteration], imp.imp["x"].mean())
    pooled = imp.with_(fcs.lm("log(y) ~ x + k")).pool().summary()
    assert_allclose(pooled.estimate, fit.summary().estimate[:3], atol=0.1)
    assert fit.draws.equals(fcs.bayes_lm("log(y) ~ x + k", data, **options).draws)


def test_warnings(base):
    with pytest.warns(fcs.FcsWarning, match="have not mixed"):
        fcs.bayes_lm("y ~ x", base, draws=10, burn_in=0, seed=1)
    fit = fcs.bayes_lm("I(2 * y) ~ z", base, **SHORT)
    with pytest.warns(fcs.FcsWarning, match="'y' keeps its gaps"):
        assert fit.imputations.complete(1).y.isna().any()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ z + I(2 * z)", {}, "follows from other terms"),
        ("y ~ x + twin", {}, "falls to 0"),
        ("y ~ z + lone", {}, "'loneTRUE' is constant"),
        ("z ~ y + apart", {}, "together in 0 rows"),
        ("y ~ x + is.na(x)", {}, "is.na"),
        ("y ~ log(x)", {}, "undefined in row"),
        ("g ~ x", {}, "not one column of numbers"),
        ("y ~ x", {"covariates": "x ~ y"}, "uses the outcome"),
        ("y ~ x", {"covariates": "z ~ x"}, "no covariate"),
        ("y ~ x + twin", {"covariates": ["x ~ twin", "twin ~ x"]}, "circle"),
        ("y ~ x", {"prior": {"z": (0, 1)}}, "no coefficient"),
        ("y ~ x", {"prior": (0, -1)}, "positive SD"),
        ("y ~ x", {"sigma_prior": "uniform"}, "sigma_prior must be"),
        ("y ~ x", {"sigma_prior": ("uniform", 3, 2)}, "low < high"),
    ],
)
def test_refusals(base, formula, options, message):
    data = base.assign(
        twin=base.x.mask(base.z > 1), lone=base.y.isna(), apart=base.x.where(base.y.isna())
    )
    with pytest.raises(fcs.FcsError, match=message):
        fcs.bayes_lm(formula, data, seed=1, **options)


def test_no_chain_stays_on_the_wrong_branch_of_a_square(curved):
    options = {"chains": 24, "burn_in": 100, "draws": 100, "m": 24, "seed": 1}
    with warnings.catch_warnings(action="ignore", category=fcs.FcsWarning):
        imp = fcs.bayes_lm("y ~ x * g + z + I(x^2)", curved, **options).imputations
    assert (imp.imp["x"].loc[curved.y.idxmax()] > 0).all()


@pytest.mark.parametrize(("offset", "sd"), [(5, 1e-9), (1e9, 10)])
def test_a_tight_prior_on_a_distant_intercept_leaves_the_slopes_their_digits(base, offset, sd):
    data = base[["y", "x", "z"]].dropna() + offset
    ours = fcs.bayes_lm("y ~ x + z", data, prior={"(Intercept)": (0, sd)}, **SHORT).summary()
    # Far from the origin, a line through it has slopes that sum to 1.
    exact = fcs.lm("y ~ x + z - 1" if offset < 10 else "I(y - z) ~ I(x - z) - 1")(data)
    assert ours.loc["x", "estimate"] == pytest.approx(exact.coefficients.iloc[0], abs=0.005)
    assert ours.loc["x", "std.error"] == pytest.approx(exact.std_errors.iloc[0], rel=0.06)


@pytest.mark.parametrize("limits", [(0, 0.35), (0.8, 10)])
def test_a_limit_on_sigma_that_contradicts_the_data_is_named(base, limits):
    with pytest.warns(fcs.FcsWarning, match="by a limit of sigma_prior"):
        fcs.bayes_lm("y ~ x + z", base.dropna(), sigma_prior=("uniform", *limits), **SHORT)
