import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, ttest_1samp

import fcs


def log_likelihood(values, mean, covariance):
    total, seen = 0.0, ~np.isnan(values)
    for own in np.unique(seen[seen.any(axis=1)], axis=0):
        rows = values[(seen == own).all(axis=1)][:, own]
        total += multivariate_normal(mean[own], covariance[np.ix_(own, own)]).logpdf(rows).sum()
    return total


def inverse_information(function, at, step=1e-3):
    steps = np.eye(len(at)) * step

    def second(a, b):
        return (
            function(at + a + b)
            - function(at + a - b)
            - function(at - a + b)
            + function(at - a - b)
        )

    return np.linalg.inv(-np.array([[second(a, b) for a in steps] for b in steps]) / (4 * step**2))


def test_equals_norm_on_airquality(reference):
    air = fcs.datasets.load("airquality")
    fit = fcs.em(air)
    assert_allclose(fit.mean, reference["airquality"]["mu"], rtol=0, atol=1e-6)
    assert_allclose(fit.cov, reference["airquality"]["sigma"], rtol=1e-6)
    direct = log_likelihood(air.to_numpy(float), fit.mean.to_numpy(), fit.cov.to_numpy())
    assert fit.loglik == pytest.approx(direct, abs=1e-8)


def test_whiteside_without_its_fifth_gas():
    data = fcs.datasets.load("whiteside")[["Gas", "Temp"]]
    data.loc[data.index[4], "Gas"] = np.nan
    fit = fcs.em(data)
    line = fit.regression("Gas ~ Temp")
    assert fit.iterations == 0
    assert_allclose(line.coefficients, [5.43748, -0.28457], atol=5e-6)
    assert line.predict(data.iloc[[4]])["fit"].item() == pytest.approx(4.61224, abs=5e-6)


def test_errors_are_those_of_the_numerical_hessian(base):
    data = base[["y", "x", "z"]]
    fit, (i, j), values = fcs.em(data), np.triu_indices(3), data.to_numpy()

    def unpack(point):
        covariance = np.empty((3, 3))
        covariance[i, j] = covariance[j, i] = point[3:]
        return point[:3], covariance

    def coefficients(point):
        mean, covariance = unpack(point)
        slopes = np.linalg.solve(covariance[1:, 1:], covariance[1:, 0])
        return np.append(mean[0] - slopes @ mean[1:], slopes)

    at = np.append(fit.mean, fit.cov.to_numpy()[i, j])
    expected = inverse_information(lambda point: log_likelihood(values, *unpack(point)), at, 2e-4)
    errors = np.append(fit.mean_se, fit.cov_se.to_numpy()[i, j])
    assert_allclose(errors, np.sqrt(np.diag(expected)), rtol=1e-4)
    slopes = np.array(
        [(coefficients(at + h) - coefficients(at - h)) / 2e-6 for h in np.eye(9) / 1e6]
    )
    line = fit.regression("y ~ x + z")
    assert_allclose(line.coefficients, coefficients(at))
    rows = line.test_df + 3
    assert (
        len(values) - np.isnan(values).any(axis=1).sum() <= rows <= np.isfinite(values[:, 0]).sum()
    )
    assert_allclose(line.covariance * (1 - 3 / rows), slopes.T @ expected @ slopes, atol=1e-7)


def test_rate_is_the_largest_fraction_of_missing_information():
    fit = fcs.em(fcs.datasets.load("airquality"))
    root = fit._joint.information.cholesky
    assert fit.rate == pytest.approx(1 - np.linalg.eigvalsh(root @ root.T)[0] / 153, abs=1e-3)


def test_information_does_not_depend_on_its_blocks(base, monkeypatch):
    whole = fcs.em(base).cov_se
    monkeypatch.setattr("fcs.inference.likelihood.normal._CELLS", 100)
    assert_allclose(fcs.em(base).cov_se, whole)


def test_with_only_the_outcome_missing_it_is_least_squares(base):
    data = base.drop(columns="x").assign(y=np.exp(base.y))
    formula = "log(y) ~ z * g + I(z^2)"
    ours, theirs = fcs.em(data).regression(formula), fcs.lm(formula)(data)
    pd.testing.assert_series_equal(ours.coefficients, theirs.coefficients)
    assert_allclose(ours.summary(True), theirs.summary(True), atol=1e-9)
    assert_allclose(ours.predict(data), theirs.predict(data))


def test_columns_left_out_of_a_formula_still_inform_it(base):
    fit = fcs.em(base)
    assert list(fit.mean.index) == ["y", "x", "z", "gb", "gc"]
    assert_allclose(fit.regression("y ~ I(x)").summary(), fit.regression("y ~ x").summary())
    assert_allclose(fit.regression("y ~ 1").summary(True), fit.summary(True).iloc[:1])
    assert pickle.loads(pickle.dumps(fit.regression("y ~ g"))).coefficients.index[1] == "gb"


def test_units_labels_and_dtypes_do_not_matter(base):
    changed = base.assign(x=base.x * 1e-8, z=base.z + 1e9, y=(base.y * 1e12).astype("Float64"))
    changed = changed.set_axis(["y y", 1, ("a", 2), "g"], axis=1).set_axis(["row"] * 200)
    ours = fcs.em(changed).regression("`y y` ~ .").summary()
    assert_allclose(
        ours.statistic[1:], fcs.em(base).regression("y ~ .").summary().statistic[1:], 1e-4
    )


def test_slow_convergence_is_reached():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20_000, 2)) @ [[1, 0.5], [0, 1]]
    values[12:10_000, 0] = values[10_000:, 1] = np.nan
    fit = fcs.em(values)
    assert fit.rate > 0.995
    best = fit.loglik
    for nudge in (-1e-3, 1e-3):
        covariance = fit.cov.to_numpy() + nudge * (1 - np.eye(2))
        assert log_likelihood(values, fit.mean.to_numpy(), covariance) < best


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(w=2 * d.z), "singular in 'z', 'w'"),
        (lambda d: d.assign(w=d.x.where(d.y.isna())), "'y' and 'w' are observed together in 0"),
        (lambda d: d.assign(y=d.y.mask(d.g == "c")), "Where 'y' is observed, 'gc'"),
        (lambda d: d.assign(g=d.g.mask(d.z > 1)), "'g' is categorical and has gaps"),
        (lambda d: d.assign(w=np.nan), "distinct values are seen in 'w'"),
        (lambda d: d.assign(w=d.index.astype(str) + "k"), "'w' looks like an identifier"),
        (
            lambda d: (
                d.dropna().head(12).assign(w=[1, 4, 2, 8, *[np.nan] * 8]).iloc[:, [0, 1, 2, 4]]
            ),
            "singular",
        ),
        (lambda d: d.assign(w=pd.to_timedelta(d.index, "D")), "'w' holds times"),
    ],
)
def test_refuses_what_it_cannot_estimate(base, change, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.em(change(base))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x * z", "nonlinear in 'x'"),
        ("y ~ x + I(x^2)", "nonlinear in 'x'"),
        ("y ~ poly(x, 2)", "nonlinear in 'x'"),
        ("y ~ I(x > 0)", "categorical and has gaps"),
        ("y ~ log(x)", "undefined in row"),
        ("y ~ x - 1", "intercept"),
        ("y ~ x + offset(z)", "offset"),
        ("g ~ x", "not one column of numbers"),
        ("~ x", "no outcome"),
    ],
)
def test_refuses_regressions_that_the_model_does_not_imply(base, formula, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.em(base).regression(formula)


def test_failure_to_converge_and_binary_gaps_are_told(base):
    with pytest.raises(fcs.FcsValueError, match="did not converge"):
        fcs.em(base, maxit=2)
    with pytest.warns(fcs.FcsWarning, match="'x' has gaps and only two values"):
        fcs.em(base.assign(x=np.sign(base.x)))


def test_a_complete_column_inside_a_term_still_explains_the_gaps():
    rng = np.random.default_rng(1)
    before, arm, noise = rng.normal(size=(3, 4000))
    full = pd.DataFrame({"before": before, "arm": arm, "after": before / 4 + arm + noise})
    fit = fcs.em(full.assign(after=full["after"].mask(before + arm > rng.logistic(size=4000))))
    parts = [fit.regression(f"{one} ~ arm").coefficients for one in ("after", "before")]
    assert_allclose(fit.regression("I(after - before) ~ arm").coefficients, parts[0] - parts[1])
    for formula in ("after ~ arm + I(before > 1)", "after ~ arm + before:arm"):
        ours = fit.regression(formula)
        assert (
            abs(ours.coefficients - fcs.lm(formula)(full).coefficients) < 3 * ours.std_errors
        ).all()


def test_a_monotone_term_takes_the_place_of_its_column(base):
    ours = fcs.em(base).regression("y ~ x + exp(-z)")
    theirs = fcs.em(base.assign(z=np.exp(-base["z"]))).regression("y ~ x + z")
    assert_allclose(ours.summary(), theirs.summary(), atol=1e-7)


def test_what_only_the_observed_values_would_decide_is_refused(base):
    fit = fcs.em(base)
    with pytest.raises(fcs.FcsValueError, match="joins several columns with gaps"):
        fit.regression("I(y - x) ~ z")
    for formula in ("scale(y) ~ z", "z ~ scale(x, scale = FALSE)", "z ~ scale(x, 1, TRUE)"):
        for run in (fit.regression, lambda text: fcs.bayes_lm(text, base)):
            with pytest.raises(fcs.FcsValueError, match="from the observed values"):
                run(formula)
    scaled, plain = (fit.regression(one) for one in ("y ~ scale(x, 1, 2) + scale(z)", "y ~ x + z"))
    assert scaled.coefficients.iloc[1] == pytest.approx(2 * plain.coefficients["x"])


def test_a_complete_columns_mean_has_the_limits_of_the_t_test(base):
    data = base[:15].assign(z=np.random.default_rng(5).normal(size=15))
    limits = fcs.em(data[["y", "z"]]).summary(conf_int=True).loc["z", ["conf.low", "conf.high"]]
    assert_allclose(limits, ttest_1samp(data["z"], 0).confidence_interval(), rtol=1e-6)
