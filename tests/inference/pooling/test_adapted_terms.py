"""Other libraries' fits: each term's degrees of freedom, its role and its sign."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.discrete.truncated_model import HurdleCountModel
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import fcs

BINOMIAL, POISSON = sm.families.Binomial(), sm.families.Poisson()


def _table():
    rng, g = np.random.default_rng(1), np.repeat(range(10), 40)
    x, z = np.tile(rng.normal(size=(2, 40)), 10)
    y = x + rng.normal(size=10)[g] / 2 + rng.normal(size=10)[g] * z / 2 + rng.logistic(size=400)
    count = rng.poisson(np.exp(1.5 + x / 3) * rng.gamma(3, 1 / 3, 400)) * (rng.random(400) > 0.3)
    columns = {"g": g, "arm": g % 2, "x": x, "z": z, "y": y, "count": count, "t": np.exp(y)}
    grade, event = np.digitize(y, [-0.5, 0.5]), 1 * (y > 0)
    return pd.DataFrame(columns).assign(grade=grade, event=event, text=np.where(event, "yes", "no"))


DATA = _table()
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": DATA.g}}


def twice(fit):
    return fcs.Mira([fit(), fit()])


@pytest.mark.parametrize(
    "fit",
    [
        lambda: smf.ols("y ~ arm + x", DATA).fit(**CLUSTERED),
        lambda: smf.ols("y ~ arm + x", DATA).fit().get_robustcov_results("cluster", groups=DATA.g),
        lambda: smf.glm("event ~ arm + x", DATA, family=BINOMIAL).fit(**CLUSTERED),
        lambda: smf.glm("y ~ arm + x + z", DATA).fit_constrained("x = z", **CLUSTERED),
        lambda: smf.negativebinomial("count ~ arm + x", DATA).fit(disp=0, **CLUSTERED),
        lambda: smf.mnlogit("grade ~ arm + x", DATA).fit(disp=0, **CLUSTERED),
        lambda: OrderedModel(DATA.grade, DATA[["arm", "x"]]).fit(
            method="newton", disp=0, **CLUSTERED
        ),
        lambda: smf.gee("y ~ arm + x", "g", DATA, cov_struct=sm.cov_struct.Exchangeable()).fit(),
        lambda: smf.phreg("t ~ arm + x", DATA).fit(groups=DATA.g.astype(str)),
        lambda: smf.mixedlm("y ~ arm + x", DATA, groups="g").fit(),
        lambda: (
            pytest.importorskip("lifelines")
            .CoxPHFitter()
            .fit(DATA, "t", formula="arm + x", cluster_col="g")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_two_arms_of_five_clusters_have_eight_degrees_of_freedom(fit):
    dfcom = twice(fit).pool().pooled["dfcom"]
    np.testing.assert_allclose(dfcom[dfcom.index.get_level_values(-1) == "arm"], 8, rtol=1e-3)
    assert "arm" in dfcom.index.get_level_values(-1)


def test_two_way_clusters_get_the_fewer():
    groups = np.column_stack([DATA.index % 40, DATA.g])
    fits = twice(
        lambda: smf.ols("y ~ 1", DATA).fit(cov_type="cluster", cov_kwds={"groups": groups})
    )
    assert fits.pool().dfcom == pytest.approx(9)


@pytest.mark.parametrize(
    ("random", "options"),
    [
        ("(z | g)", {"re_formula": "z"}),
        ("(z || g)", {"re_formula": "1", "vc_formula": {"z": "0 + z"}}),
        ("(1 | g/side)", {"re_formula": "1", "vc_formula": {"side": "0 + C(side)"}}),
    ],
)
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
def test_mixedlm_has_the_degrees_of_freedom_of_lmer(random, options):
    data = DATA.assign(side=DATA.z > 0).sample(300, random_state=1)
    fit = smf.mixedlm("y ~ arm + x", data, groups="g", **options).fit()
    expected = fcs.lmer(f"y ~ arm + x + {random}").prepare([data]).fit(data).test_df
    np.testing.assert_allclose(fcs.Mira([fit]).tidy()["df"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "slopes"),
    [
        (sm.ZeroInflatedPoisson.from_formula, 2),
        (sm.ZeroInflatedNegativeBinomialP.from_formula, 2),
        (sm.NegativeBinomial.from_formula, 2),
        (sm.GeneralizedPoisson.from_formula, 2),
        (HurdleCountModel.from_formula, 4),
        (lambda f, d: HurdleCountModel.from_formula(f, d, dist="negbin"), 4),
        (
            lambda f, d: sm.ZeroInflatedPoisson.from_formula(
                f, d, exog_infl=sm.add_constant(d.arm)
            ),
            3,
        ),
        (lambda f, d: BetaModel.from_formula("I(1 / (1 + t)) ~ z + x", d), 2),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_empty_model_keeps_intercepts_and_dispersions(make, slopes):
    pooled = twice(lambda: make("count ~ z + x", DATA).fit(disp=0, maxiter=500)).pool()
    named = [term for term in pooled.terms if term.split("_")[-1] in ("z", "x", "arm")]
    assert fcs.D1(pooled).df1 == slopes
    assert fcs.D1(pooled) == fcs.D1(pooled, terms=named)


def test_the_lags_of_a_time_series_are_tested():
    assert fcs.D1(twice(lambda: sm.tsa.AutoReg(DATA.y, 2, exog=DATA[["x"]]).fit())).df1 == 3


def test_the_thresholds_of_an_ordinal_gee_are_not_tested():
    assert fcs.D1(twice(lambda: smf.ordinal_gee("grade ~ 0 + x", "g", DATA).fit())).df1 == 1


@pytest.mark.parametrize("outcome", ["text", "I(y > 0)"])
@pytest.mark.parametrize(
    "fit",
    [
        lambda formula: smf.gee(formula, "g", DATA, family=BINOMIAL).fit(),
        lambda formula: smf.glm(formula, DATA, family=BINOMIAL).fit(),
    ],
)
def test_the_second_level_is_the_event(fit, outcome):
    with pytest.warns(fcs.FcsWarning, match="opposite of the fits' own"):
        pooled = twice(lambda: fit(f"{outcome} ~ x")).pool()
    expected = twice(lambda: fit("event ~ x")).pool()
    pd.testing.assert_frame_equal(pooled.summary(), expected.summary())


@pytest.mark.filterwarnings("ignore:statsmodels took")
def test_predictions_and_likelihoods_follow_the_event():
    def fits(formula):
        return twice(lambda: smf.glm(formula, DATA, family=BINOMIAL).fit())

    for kind in ("link", "response"):
        ours, expected = (fcs.predict_mi(fits(f), DATA, type=kind) for f in ("text~x", "event~x"))
        pd.testing.assert_frame_equal(ours, expected)
    ours, expected = (fcs.D3(fits(f"{y} ~ x"), fits(f"{y} ~ 1")) for y in ("text", "event"))
    assert ours.statistic == pytest.approx(expected.statistic)


@pytest.mark.parametrize(
    "options",
    [
        {"family": sm.families.Binomial(sm.families.links.CLogLog())},
        {"family": BINOMIAL, "offset": DATA.z},
    ],
)
def test_an_event_that_no_sign_can_turn_is_an_error(options):
    with pytest.raises(fcs.FcsValueError, match="Code the outcome as 0 and 1"):
        twice(lambda: smf.gee("text ~ x", "g", DATA, **options).fit()).pool()


@pytest.mark.parametrize(
    "fit",
    [
        lambda: smf.glm("count ~ x + z", DATA, family=POISSON).fit_constrained("z = 0.1"),
        lambda: smf.poisson("count ~ x + z", DATA).fit_constrained("z = 0", disp=0),
        lambda: smf.gee("y ~ x + z", "g", DATA, constraint=(np.eye(3)[2:], np.ones(1))).fit(),
        lambda: smf.ols("y ~ x + z", DATA).fit_regularized(alpha=[0, 0, 9], refit=True),
        lambda: smf.logit("event ~ x + z", DATA).fit_regularized(alpha=[0, 0, 99], disp=0),
    ],
)
@pytest.mark.filterwarnings("ignore:The fit is regularised")
def test_a_fixed_term_is_left_out(fit):
    with pytest.warns(fcs.FcsWarning, match="estimate 'z'.*constraint or a penalty"):
        summary = (fits := twice(fit)).pool().summary()
    assert list(summary.index) == ["Intercept", "x"]
    np.testing.assert_allclose(summary["std.error"], np.asarray(fits[0].bse)[:2])


def test_terms_that_a_penalty_selects_in_some_imputations_are_an_error():
    model = smf.ols("y ~ x + z", DATA)
    fits = [model.fit_regularized(alpha=[0, 0, alpha], refit=True) for alpha in (0, 9)]
    with (
        pytest.warns(fcs.FcsWarning, match="ignore the shrinking and selecting"),
        pytest.raises(fcs.FcsValueError, match="a penalty selects"),
    ):
        fcs.pool(fits)


def test_a_likelihood_ratio_is_refused_for_clustered_errors():
    models = [twice(lambda f=f: smf.ols(f, DATA).fit(**CLUSTERED)) for f in ("y ~ arm", "y ~ 1")]
    with pytest.raises(fcs.FcsValueError, match="clustered errors"):
        fcs.D3(*models)


@pytest.mark.parametrize(
    "make",
    [
        lambda terms: fcs.lm(f"y ~ {terms}")(DATA),
        lambda terms: fcs.multinom(f"I(count %% 3) ~ {terms}")(DATA),
        lambda terms: smf.ols(f"y ~ {terms}", DATA).fit(),
    ],
)
def test_terms_are_matched_by_meaning(make):
    def fits(terms):
        return twice(lambda: make(terms))

    large = fits("x * text + z + I(z + x * x)")
    assert fcs.D1(large, fits("text * x + I(z + x * x)")) == fcs.D1(large, terms="z")
    assert fcs.D1(large, terms="text : x") == fcs.D1(large, terms="x:text")
    assert fcs.D1(large, terms="I(z+x*x)") == fcs.D1(large, fits("text * x + z"))
    with pytest.raises(fcs.FcsValueError, match="not nested"):
        fcs.D1(large, fits("text * z"))


def test_a_contrast_takes_either_spelling():
    pooled = twice(lambda: fcs.lm("y ~ x * z")(DATA)).pool()
    assert pooled.contrast({"z:x": 1}).qbar.item() == pooled.qbar["x:z"]


def test_a_penalised_fit_without_standard_errors_says_so():
    with pytest.raises(fcs.FcsValueError, match="penalised fit has no standard errors"):
        twice(lambda: smf.ols("y ~ x + z", DATA).fit_regularized(alpha=1)).pool()
