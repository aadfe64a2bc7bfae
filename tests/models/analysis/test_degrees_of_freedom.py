"""Each term's degrees of freedom in mixed and clustered fits, alone and through pooling."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.model_data import completed, table
from support.regression_data import recorded

import fcs
from fcs.models.analysis import degrees_of_freedom

DATA = table().assign(arm=lambda d: d.school % 4 == 0)
FIGURES = recorded("inference")
MODELS = {
    "lmer": fcs.lmer("y ~ arm + x + (1 | g)"),
    "lm": fcs.lm("y ~ arm + x", cluster="g"),
    "glm": fcs.glm("y > 0 ~ arm + x", "binomial", cluster="g"),
    "coxph": fcs.coxph("Surv(exp(y)) ~ arm + x + cluster(g)"),
}


def cases(kind):
    return pytest.mark.parametrize("case", FIGURES[kind], ids=lambda case: case["formula"])


def ten_clusters(arms=2, clusters=10):
    rng, g = np.random.default_rng(1), np.repeat(range(clusters), 20)
    y = rng.normal(size=clusters)[g] + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "arm": g % arms, "x": np.tile(np.arange(20), clusters), "y": y})


def twice(model, data):
    prepared = model.prepare([data])
    return [prepared.fit(data) for _ in range(2)]


@cases("mixed")
def test_satterthwaite_equals_lmertest(case):
    fits = twice(fcs.lmer(case["formula"], **dict(case["options"])), DATA)
    summary, pooled = fits[0].summary(), fcs.pool(fits)
    np.testing.assert_allclose(summary["df"], case["df"], rtol=1e-4)
    np.testing.assert_allclose(np.log(summary["p.value"]), np.log(case["p"]), 1e-4, 1e-5)
    np.testing.assert_allclose(pooled.pooled["dfcom"], case["df"], rtol=1e-4)
    weights = np.arange(len(summary)) + 1
    assert pooled.contrast(weights).dfcom == pytest.approx(case["contrast"], rel=1e-4)
    assert pooled.transform(lambda b: b @ weights).dfcom == pytest.approx(case["contrast"], 1e-4)
    assert fcs.D1(fits).dfcom == pytest.approx(case["joint"], rel=1e-4)


@cases("clustered")
def test_clustered_df_equal_estimatr(case):
    summary = fcs.lm(case["formula"], robust="HC2", **case["options"])(DATA).summary()
    np.testing.assert_allclose(summary["df"], case["df"], rtol=1e-7)
    np.testing.assert_allclose(summary["p.value"], case["p"], rtol=1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-8, 0), (1e12, 0), (1, 1e9)])
def test_two_arms_of_five_clusters_have_eight_in_any_units(name, scale, shift):
    data = ten_clusters()
    fits = twice(MODELS[name], data.assign(x=data.x * scale + shift, arm=data.arm * scale + shift))
    assert fits[0].summary().loc["arm", "df"] == pytest.approx(8, rel=2e-3)
    assert fcs.pool(fits).pooled.loc["arm", "dfcom"] == pytest.approx(8, rel=2e-3)
    assert fcs.D1(fits, terms="arm").dfcom == pytest.approx(8, rel=2e-3)
    assert fcs.pool(fits).contrast({"arm": 2}).dfcom == pytest.approx(8, rel=2e-3)


def test_a_balanced_trial_gets_the_tests_of_its_cluster_means():
    data = ten_clusters(arms=3, clusters=12)
    fits = twice(fcs.lmer("y ~ factor(arm) + (1 | g)"), data)
    means = data.groupby("g").mean()
    expected = stats.f_oneway(*(one for _, one in means.groupby("arm").y))
    test = fcs.D1(fits)
    assert (test.statistic, test.dfcom) == pytest.approx((expected.statistic, 9), rel=1e-4)
    assert fcs.D2(fits).p_value == pytest.approx(expected.pvalue, rel=1e-4)


def test_a_joint_test_of_clustered_means_is_hotellings():
    rng, g = np.random.default_rng(1), np.repeat(range(10), 3)
    data = pd.DataFrame({"g": g, "visit": np.tile(list("abc"), 10), "y": rng.normal(size=30)})
    test = fcs.D1(twice(fcs.lm("y ~ 0 + visit", cluster="g", robust="HC2"), data))
    y = data.y.to_numpy().reshape(10, 3)
    squared = 10 * y.mean(axis=0) @ np.linalg.solve(np.cov(y.T), y.mean(axis=0))
    assert (test.statistic, test.dfcom) == pytest.approx((squared * 7 / (3 * 9), 7))


def test_clusters_as_fixed_effects_leave_the_other_terms_their_df():
    summary = fcs.lm("y ~ x + factor(g)", cluster="g")(ten_clusters()).summary()
    assert summary.loc["x", "df"] == pytest.approx(9)
    assert summary["df"].between(1, 9).all()


def test_very_many_clusters_have_their_number_less_one(monkeypatch):
    monkeypatch.setattr(degrees_of_freedom, "_MANY_CLUSTERS", 9)
    assert (MODELS["lm"](ten_clusters()).summary()["df"] == 9).all()


@pytest.mark.parametrize(
    "model",
    [
        fcs.lmer("y ~ x + I(2 * x) + I(school > 9) + (1 | school)"),
        fcs.coxph("Surv(time, status) ~ x + I(2 * x) + I(school > 9)", cluster="school"),
        fcs.lm("y ~ x + I(2 * x) + I(school > 9)", cluster="school"),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:.*I.2 . x.")
def test_pooling_averages_the_fits_and_obeys_the_user(model):
    fits = fcs.with_(completed(), model)
    own = pd.concat([fit.summary()["df"].dropna() for fit in fits], axis=1)
    np.testing.assert_allclose(fits.pool().pooled["dfcom"], stats.hmean(own, axis=1))
    assert fits.pool().dfcom == fits.pool().pooled["dfcom"].min()
    assert (fits.pool(dfcom=50).pooled["dfcom"] == 50).all()
    assert fcs.D1(fits.pool(), dfcom=50).dfcom == 50


@pytest.mark.parametrize("terms", ["", " + (1 | school)", " + cluster(school)"])
def test_a_table_keeps_the_degrees_of_freedom(terms):
    model = (fcs.lmer if "|" in terms else fcs.lm)(f"y ~ x + z{terms}", subset="x > 0")
    fits = fcs.with_(completed(), model)
    expected = fits.pool().summary("all", conf_int=True)
    pd.testing.assert_frame_equal(fcs.pool_table(fits.tidy()), expected)
    assert (fcs.pool_table(fits.tidy(), dfcom=7)["dfcom"] == 7).all()


def test_estimates_take_a_dfcom_for_each_term():
    fits = [fcs.Estimates({"a": k, "b": 1}, np.eye(2), {"b": 5, "a": None}) for k in (1, 2)]
    assert list(fcs.pool(fits).pooled["dfcom"]) == [np.inf, 5]
    assert fcs.pool(fits).contrast({"a": 1, "b": -1}).dfcom == fcs.D1(fits).dfcom == 5
    with pytest.raises(fcs.FcsValueError, match="one for each term"):
        fcs.Estimates([1, 2], [1, 1], [3, 4, 5])


def test_clustered_predictions_use_the_clusters_df():
    data = ten_clusters()
    fits = twice(fcs.lm("y ~ arm", cluster="g"), data)
    predicted = fcs.predict_mi(fits, data[:1], interval="confidence")
    expected = fcs.pool(fits).summary(conf_int=True).loc["(Intercept)", "conf.high"]
    assert predicted["upr"].item() == pytest.approx(expected)


def test_likelihood_ratios_on_few_groups_are_warned_of():
    fits = fcs.with_([ten_clusters()] * 2, fcs.lmer("y ~ arm + x + (1 | g)", reml=False))
    assert fcs.D3(fits, terms="x").df1 == 1
    with pytest.warns(fcs.FcsWarning, match="Few groups inform 'arm'"):
        fcs.D3(fits, terms="arm")
