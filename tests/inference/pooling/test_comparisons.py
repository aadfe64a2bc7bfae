import functools
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import fcs

FULL = "y ~ x + z + arm"


@pytest.fixture(scope="module", params=["fcs", "statsmodels"])
def lm(request, trial, ols):
    if request.param == "fcs":
        return functools.cache(lambda formula: fcs.with_(trial, fcs.lm(formula)))
    return functools.cache(lambda formula: ols(trial, formula))


@pytest.fixture(scope="module")
def same(r):
    def check(test, case, rtol=1e-8):
        found = [test.statistic, test.df1, test.df2, test.p_value, test.riv]
        np.testing.assert_allclose(found, r["tests"][case], rtol)

    return check


def test_d1_equals_r(lm, same):
    same(fcs.D1(lm(FULL), lm("y ~ x")), "D1")
    same(fcs.D1(lm("y ~ x"), lm(FULL)), "D1")
    same(fcs.D1(lm(FULL)), "D1_null")
    same(fcs.D1(lm(FULL), lm("y ~ x"), dfcom=30), "D1_dfcom")
    same(fcs.D1(lm(FULL), lm("y ~ x"), dfcom=np.inf), "D1_large")
    same(fcs.D1(lm(FULL), terms=["z", "arm"]), "D1")
    same(fcs.D1(lm(FULL).pool(), terms="z"), "D1_one")


def test_d1_in_a_small_sample_equals_r(nhanes2, same):
    same(fcs.D1(fcs.with_(nhanes2, fcs.lm("chl ~ age + bmi")), terms="age"), "D1_tiny")


def test_d2_equals_r(lm, same):
    same(fcs.D2(lm(FULL), lm("y ~ x")), "D2")
    same(fcs.D2(lm(FULL)), "D2_null")
    same(fcs.D2(lm(FULL), lm("y ~ x"), use="likelihood"), "D2_likelihood")


def test_d2_takes_plain_statistics(trial, ols, same):
    pairs = zip(ols(trial, FULL), ols(trial, "y ~ x"), strict=True)
    same(fcs.D2([2 * (a.llf - b.llf) for a, b in pairs], df=3), "D2_likelihood")
    assert fcs.D2([4.0] * 3, df=2).p_value == pytest.approx(np.exp(-2))
    assert fcs.D2([0.0, 0.0, 9.0], df=5).p_value == 1


def test_d3_equals_mitml(lm, same):
    same(fcs.D3(lm(FULL), lm("y ~ x")), "D3")
    same(fcs.D3(lm("y ~ 1"), lm(FULL)), "D3_null")


def test_d3_refits_built_in_models(trial, ols, same):
    fits = fcs.with_(trial, fcs.lm(FULL))
    same(fcs.D3(fits), "D3_null")
    same(fcs.D3(fits, terms=["z", "arm"]), "D3")
    with pytest.raises(fcs.FcsValueError, match="Give the smaller model"):
        fcs.D3(ols(trial, FULL))


def test_d3_needs_the_very_imputations(trial, same):
    fits = pickle.loads(pickle.dumps(fcs.with_(trial, fcs.lm(FULL))))
    same(fcs.D3(fits, imp=trial), "D3_null")
    with pytest.raises(fcs.FcsValueError, match="imp="):
        fcs.D3(fits)
    with pytest.raises(fcs.FcsValueError, match="not made on these"):
        fcs.D3(fits, imp=trial[::-1])


def test_d3_of_a_gaussian_glm_is_that_of_lm(trial, same):
    models = [fcs.with_(trial, lambda d, f=f: smf.glm(f, d).fit()) for f in (FULL, "y ~ x")]
    same(fcs.D3(*models), "D3")


@pytest.mark.parametrize(
    "logistic",
    [
        lambda f: fcs.glm(f, family="binomial"),
        lambda f: lambda d: smf.glm(f, d, family=sm.families.Binomial()).fit(tol=1e-13),
        lambda f: lambda d: smf.logit(f, d).fit(disp=0),
    ],
)
def test_logistic_models_equal_r(trial, same, logistic):
    models = [fcs.with_(trial, logistic(f)) for f in ("dead ~ x + z + arm", "dead ~ x")]
    same(fcs.D1(*models), "D1_logit", 1e-6)
    same(fcs.D2(*models, use="likelihood"), "D2_logit", 1e-6)
    same(fcs.D3(*models), "D3_logit", 1e-6)


def test_cox_equals_r(trial, same):
    fits = fcs.with_(trial, fcs.coxph("Surv(time, dead) ~ x + z + arm"))
    same(fcs.D1(fits, terms=["z", "arm"]), "D1_cox", 1e-6)


def test_d3_of_mixed_models_equals_mitml(trial, same):
    fits = fcs.with_(trial, fcs.lmer("y ~ x + z + (1 | site)", reml=False))
    same(fcs.D3(fits, terms="z"), "D3_mixed", 1e-5)
    assert fcs.D3(fits, fcs.with_(trial, fcs.lm("y ~ x + z"))).df1 == 1
    with pytest.raises(fcs.FcsValueError, match="reml=False"):
        fcs.D3(fcs.with_(trial, fcs.lmer("y ~ x + (1 | site)")))


def test_d3_of_mixedlm_equals_mitml(trial, same):
    def fitted(formula):
        return fcs.with_(
            trial, lambda d: smf.mixedlm(formula, d, groups="site").fit(reml=False, gtol=1e-8)
        )

    same(fcs.D3(fitted("y ~ x + z"), fitted("y ~ x")), "D3_mixed", 1e-5)


@pytest.mark.parametrize(
    ("model", "k"),
    [
        (lambda: fcs.polr("grade ~ x + z"), 2),
        (lambda: fcs.multinom("grade ~ x + z"), 4),
        (lambda: fcs.coxph("Surv(time, dead) ~ x + z"), 2),
    ],
)
def test_the_empty_model_keeps_thresholds_and_intercepts(trial, model, k):
    fits = fcs.with_(trial, model())
    wald, ratio = fcs.D1(fits), fcs.D3(fits)
    assert wald.df1 == ratio.df1 == k
    assert ratio.statistic == pytest.approx(wald.statistic, rel=0.3)


@pytest.mark.parametrize("m", [2, 3, 5])
@pytest.mark.parametrize("dfcom", [None, 3, np.inf])
def test_d1_of_one_term_and_few_imputations_is_the_t_test(lm, m, dfcom):
    fits = lm(FULL)[:m]
    test, row = fcs.D1(fits, terms="z", dfcom=dfcom), fcs.pool(fits, dfcom).summary().loc["z"]
    assert [test.df2, test.p_value] == pytest.approx([row["df"], row["p.value"]])


def test_d1_always_has_valid_degrees_of_freedom():
    rng = np.random.default_rng(1)
    for _ in range(60):
        m, k = rng.integers(2, 7), rng.integers(1, 5)
        dfcom, spread = rng.choice([1, 4, 20, np.inf]), rng.choice([0, 0.3, 5])
        fits = [fcs.Estimates(1 + spread * rng.normal(size=k), np.eye(k), dfcom) for _ in range(m)]
        test = fcs.D1(fits)
        assert 0 < test.df2 <= dfcom
        assert 0 < test.p_value <= 1


def test_without_missing_data_the_tests_are_the_usual_ones(trial, ols):
    larger, smaller = (ols([trial[0]] * 3, formula) for formula in (FULL, "y ~ x"))
    assert fcs.D1(larger, smaller).statistic == pytest.approx(
        larger[0].compare_f_test(smaller[0])[0]
    )
    expected = stats.chi2.sf(2 * (larger[0].llf - smaller[0].llf), 3)
    assert fcs.D3(larger, smaller).p_value == pytest.approx(expected)


def test_d1_tests_contrasts_and_ignores_units(trial, same):
    tables = [d.assign(z=d["z"] * 1e12) for d in trial]
    pooled = fcs.with_(tables, fcs.lm(FULL)).pool()
    same(fcs.D1(pooled, terms=["z", "arm"]), "D1")
    same(fcs.D1(pooled.contrast([[0, 0, 0, 1, -1], [0, 0, 0, 0, 1]])), "D1_arm")
    with pytest.raises(fcs.FcsValueError, match="singular"):
        fcs.D1(pooled.contrast([[0, 0, 0, 1, -1], [0, 0, 0, -1, 1]]))


def test_anova_orders_the_models(lm, r):
    table = fcs.anova(lm("y ~ x"), lm(FULL), lm("y ~ x + z"))
    assert list(table.index) == ["2 ~~ 3", "3 ~~ 1"]
    expected = [r["tests"]["D1_arm"], r["tests"]["D1_z"]]
    np.testing.assert_allclose(table.drop(columns="dfcom"), expected, rtol=1e-8)
    other = fcs.anova(lm(FULL), lm("y ~ x"), method="D2", use="likelihood")
    assert other["statistic"].item() == pytest.approx(r["tests"]["D2_likelihood"][0])
    assert fcs.anova(lm(FULL))["df1"].item() == 4


@pytest.mark.parametrize("test", [fcs.D1, fcs.D2, fcs.D3])
def test_models_must_be_nested_and_alike(trial, ols, test):
    larger = ols(trial, "y ~ z + arm")
    with pytest.raises(fcs.FcsValueError, match="not nested"):
        test(larger, ols(trial, "y ~ x"))
    with pytest.raises(fcs.FcsValueError, match="6 and 3 imputations"):
        test(larger, ols(trial[:3], "y ~ z"))
    with pytest.raises(fcs.FcsValueError, match="numbers of rows"):
        test(larger, ols([d[1:] for d in trial], "y ~ z"))
    with pytest.raises(fcs.FcsValueError, match="not both"):
        test(larger, larger, terms="z")


def test_terms_must_exist(lm):
    with pytest.raises(fcs.FcsValueError, match="Did you mean 'arm'"):
        fcs.D1(lm(FULL), terms="Arm")
    with pytest.raises(fcs.FcsValueError, match="nothing to test"):
        fcs.D1(lm("y ~ 1"))
