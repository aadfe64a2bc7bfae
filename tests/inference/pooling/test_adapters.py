import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

import fcs
from fcs import hooks

FULL = ["Intercept", "x", "z", "arm[T.b]", "arm[T.c]"]


def everything(tables, analysis):
    return fcs.pool(fcs.with_(tables, analysis)).summary("all", conf_int=True)


def test_ols(trial, equals_r):
    equals_r(everything(trial, lambda d: smf.ols("y ~ x + z + arm", d).fit()), "lm", order=FULL)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda d: smf.glm("dead ~ x + z + arm", d, family=sm.families.Binomial()).fit(tol=1e-13),
        lambda d: smf.logit("dead ~ x + z + arm", d).fit(disp=0, tol=1e-13),
    ],
)
def test_logistic(trial, equals_r, analysis):
    equals_r(everything(trial, analysis), "logit", 1e-6, FULL)


def test_phreg_has_events_minus_parameters_as_dfcom(trial, equals_r):
    table = everything(trial, lambda d: smf.phreg("time ~ x + z", d, status=d["dead"]).fit())
    equals_r(table, "breslow", 1e-6)
    assert (table["dfcom"] == trial[0]["dead"].sum() - 2).all()


def test_mixedlm_gives_fixed_effects_only(trial, r):
    table = everything(trial, lambda d: smf.mixedlm("y ~ x + z", d, groups="site").fit(reml=False))
    expected = r["pool"]["mixed"]
    assert list(table.index) == ["Intercept", "x", "z"]
    own = everything(trial, fcs.lmer("y ~ x + z + (1 | site)", reml=False))
    np.testing.assert_allclose(table["dfcom"], own["dfcom"], rtol=1e-4)
    np.testing.assert_allclose(table["estimate"], expected["estimate"], atol=1e-4)
    # statsmodels inverts the information of all parameters, and lme4 that of the fixed ones.
    np.testing.assert_allclose(table["std.error"], expected["std.error"], rtol=0.01)


def test_ordered_model_gives_thresholds(trial, equals_r):
    def analysis(d):
        model = OrderedModel(d["grade"], d[["x", "z"]], distr="logit")
        return model.fit(method="newton", disp=0)

    equals_r(everything(trial, analysis), "polr", 1e-5)
    assert fcs.D1(fcs.with_(trial, analysis)).df1 == 2


def test_mnlogit_has_the_level_in_the_label(trial, equals_r):
    fits = fcs.with_(
        trial, lambda d: sm.MNLogit(d["grade"], sm.add_constant(d[["x", "z"]])).fit(disp=0)
    )
    order = [(level, term) for level in ("mid", "high") for term in ("const", "x", "z")]
    table = fits.pool().summary("all", conf_int=True)
    assert table.index.names == ["y.level", "term"]
    equals_r(table, "multinom", 1e-5, order)
    assert (fcs.D1(fits).df1, fcs.D1(fits, terms="x").df1) == (4, 2)
    assert fcs.D1(fits, terms=("mid", "x")).df1 == 1


@pytest.mark.parametrize(
    ("analysis", "dfcom"),
    [
        (lambda d: smf.gee("y ~ x", "site", d).fit(), None),
        (lambda d: smf.ols("y ~ x", d).fit(cov_type="HC3"), 118),
        (lambda d: smf.ols("y ~ x", d).fit(cov_type="cluster", cov_kwds={"groups": d.site}), None),
        (lambda d: smf.rlm("y ~ x", d).fit(), 118),
        (lambda d: smf.quantreg("y ~ x", d).fit(), 118),
        (lambda d: sm.OLS(d["y"].to_numpy(), d[["x", "z"]].to_numpy()).fit(), 118),
    ],
)
def test_the_fits_own_errors_are_pooled(trial, analysis, dfcom):
    fits = fcs.with_(trial[:2], analysis)
    pooled = fits.pool().pooled
    np.testing.assert_allclose(pooled["ubar"], np.mean([fit.bse**2 for fit in fits], axis=0))
    if dfcom is None:
        dfcom = everything(trial[:2], fcs.lm("y ~ x", cluster="site"))["dfcom"]
    np.testing.assert_allclose(pooled["dfcom"], dfcom)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_a_level_absent_from_one_imputation_is_an_error(trial, ols):
    tables = [trial[0], trial[1][trial[1]["arm"] != "c"]]
    fits = ols(tables, "y ~ arm")
    with pytest.raises(fcs.FcsValueError, match=r"differ in their terms.*arm\[T.c\]"):
        fits.pool()


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_dependent_columns_are_warned_of_once(trial, ols):
    fits = ols(trial, "y ~ x + I(2 * x)")
    with pytest.warns(fcs.FcsWarning, match="linearly dependent") as caught:
        fits.pool()
    assert len(caught) == 1


def test_the_flipped_event_of_statsmodels_is_warned_of(nhanes2):
    binomial = sm.families.Binomial()
    fits = fcs.with_(nhanes2, lambda d: smf.glm("hyp ~ bmi", d, family=binomial).fit())
    with pytest.warns(fcs.FcsWarning, match=r"hyp\[no\]' as the event"):
        fits.pool()


class TestLifelines:
    @pytest.fixture
    def lifelines(self):
        return pytest.importorskip("lifelines")

    def test_cox(self, lifelines, trial, equals_r):
        tight = {"precision": 1e-12, "r_precision": 1e-15}
        table = everything(
            trial,
            lambda d: lifelines.CoxPHFitter().fit(
                d, "time", "dead", formula="x + z + arm", fit_options=tight
            ),
        )
        equals_r(table, "cox", 1e-5, FULL[1:])

    def test_clusters_give_the_robust_errors(self, lifelines, trial, equals_r):
        def analysis(d):
            d["time"] += np.arange(1, len(d) + 1) / 1e5
            tight = {"precision": 1e-12, "r_precision": 1e-15}
            return lifelines.CoxPHFitter().fit(
                d, "time", "dead", formula="x + z", cluster_col="site", fit_options=tight
            )

        fits = fcs.with_(trial, analysis)
        table = fits.pool(dfcom=trial[0]["dead"].sum() - 2).summary("all", conf_int=True)
        equals_r(table, "cluster", 1e-5)
        assert fcs.D1(fits, terms="x").statistic == pytest.approx(table["statistic"]["x"] ** 2)
        with pytest.raises(fcs.FcsValueError, match="standard errors only"):
            fcs.D1(fits)

    def test_accelerated_failure_time(self, lifelines, trial):
        fits = fcs.with_(
            trial[:2], lambda d: lifelines.WeibullAFTFitter().fit(d, "time", "dead", formula="x")
        )
        pooled = fits.pool().pooled
        expected = (fits[0].summary["se(coef)"] ** 2 + fits[1].summary["se(coef)"] ** 2) / 2
        np.testing.assert_allclose(pooled["ubar"], expected[pooled.index])
        assert (pooled["dfcom"] == 117).all()

    def test_one_fitter_is_one_fit(self, lifelines, trial):
        fitter = lifelines.CoxPHFitter()
        fits = fcs.with_(trial[:2], lambda d: fitter.fit(d, "time", "dead", formula="x"))
        with pytest.raises(fcs.FcsValueError, match="these are one fit"):
            fits.pool()


class Base:
    pass


class Derived(Base):
    pass


@pytest.fixture
def offer():
    plugins = []

    def register(adapters):
        plugins.append(type("Plugin", (), {"fcs_adapters": fcs.hookimpl(lambda self: adapters)})())
        hooks.register_plugin(plugins[-1], f"plugin {len(plugins)}")

    yield register
    for plugin in plugins:
        hooks.unregister_plugin(plugin)


def test_the_nearest_class_decides(offer):
    offer({Base: lambda fit: fcs.Estimates(1.0, 1.0)})
    assert fcs.pool([Derived(), Derived()]).qbar[0] == 1
    offer({f"{Derived.__module__}.Derived": lambda fit: fcs.Estimates(2.0, 1.0)})
    assert fcs.pool([Derived(), Derived()]).qbar[0] == 2
    assert fcs.pool([Base(), Base()]).qbar[0] == 1


def test_a_class_has_one_adapter(offer):
    offer({Base: lambda fit: 1})
    with pytest.raises(fcs.FcsTypeError, match=r"'plugin 1'.*must return fcs.Estimates"):
        fcs.pool([Base(), Base()])
    offer({Base: lambda fit: 2})
    with pytest.raises(fcs.FcsValueError, match="'plugin 1', 'plugin 2'"):
        fcs.pool([Base(), Base()])


def test_an_unknown_class_is_told_the_ways_out():
    with pytest.raises(fcs.FcsTypeError, match=r"Imputation 1.*SimpleNamespace.*fcs_adapters"):
        fcs.pool([SimpleNamespace(), SimpleNamespace()])


def test_estimates_match_their_covariance_by_label():
    covariance = pd.DataFrame([[4.0, 1.0], [1.0, 9.0]], ["b", "a"], ["b", "a"])
    assert list(fcs.Estimates({"a": 1, "b": 2}, covariance).variances) == [9, 4]
    with pytest.raises(fcs.FcsValueError, match="each of the labels"):
        fcs.Estimates({"a": 1, "c": 2}, covariance)
    with pytest.raises(fcs.FcsValueError, match="shape"):
        fcs.Estimates([1, 2, 3], covariance)


def test_pooling_imports_nothing_heavy():
    script = """
import sys, fcs
table = fcs.datasets.load("whiteside")
fcs.with_([table, table], fcs.lm("Gas ~ Temp")).pool().summary()
heavy = {"statsmodels", "lifelines", "scipy.stats", "scipy.optimize"}
print(sorted(heavy & set(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "[]"


@pytest.mark.parametrize(
    "fit",
    [
        lambda d, x: sm.WLS(d["y"], sm.add_constant(d[x]), weights=d["site"]).fit(),
        lambda d, x: sm.MNLogit(d["grade"], sm.add_constant(d[x])).fit(disp=0),
        lambda d, x: OrderedModel(d["grade"].cat.codes, d[x]).fit(method="newton", disp=0),
        lambda d, x: sm.PHReg(d["time"], d[x], d["dead"]).fit(),
        lambda d, x: sm.GLM(d["count"], d[x], sm.families.Poisson(), exposure=d["site"]).fit(),
    ],
)
def test_likelihoods_are_the_fits_own(trial, fit):
    larger, smaller = ([fit(trial[0], x) for _ in range(2)] for x in (["x", "z"], ["x"]))
    test = fcs.D3(larger, smaller)
    assert test.statistic * test.df1 == pytest.approx(2 * (larger[0].llf - smaller[0].llf))
