import pickle

import numpy as np
import pandas as pd
import pytest

import fcs


@pytest.fixture(scope="module")
def full(trial):
    return fcs.with_(trial, fcs.lm("y ~ x + z + arm"))


def fits_of(estimates, variances, dfcom=None):
    return [fcs.Estimates({"q": q}, u, dfcom) for q, u in zip(estimates, variances, strict=True)]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("lm", {}),
        ("dfcom", {"dfcom": 10}),
        ("infinite", {"dfcom": np.inf}),
        ("custom", {"custom_t": lambda ubar, b, m: ubar + 2 * b}),
        ("syn", {"rule": "reiter2003"}),
    ],
)
def test_lm_equals_r(full, equals_r, case, options):
    equals_r(full.pool(**options).summary("all", conf_int=True), case)


def test_small_sample_equals_r(nhanes2, equals_r):
    pooled = fcs.pool(list(fcs.with_(nhanes2, fcs.lm("chl ~ age + bmi"))))
    equals_r(pooled.summary("all", conf_int=True), "tiny")


def test_glm_equals_r(trial, equals_r):
    pooled = fcs.with_(trial, fcs.glm("dead ~ x + z + arm", family="binomial")).pool()
    equals_r(pooled.summary("all", True), "logit", 1e-6)
    equals_r(pooled.summary("all", True, conf_level=0.9, exponentiate=True), "odds", 1e-6)
    counts = fcs.with_(trial, fcs.glm("count ~ z", family="poisson")).pool()
    equals_r(counts.summary("all", True), "poisson", 1e-6)


@pytest.mark.parametrize(
    ("case", "model"),
    [
        ("cox", lambda: fcs.coxph("Surv(time, dead) ~ x + z + arm")),
        ("mixed", lambda: fcs.lmer("y ~ x + z + (1 | site)", reml=False)),
        ("polr", lambda: fcs.polr("grade ~ x + z")),
        ("multinom", lambda: fcs.multinom("grade ~ x + z")),
    ],
)
def test_other_models_equal_r(trial, equals_r, case, model):
    fits = fcs.with_(trial, model())
    dfcom = fits[0].df_resid if case == "mixed" else None  # mice counts rows.
    equals_r(fits.pool(dfcom).summary("all", True), case, 1e-5)


def test_pool_syn_equals_r(full, equals_r):
    equals_r(fcs.pool_syn(full).summary("all", True), "syn")


def test_columns(full):
    pooled = full.pool()
    assert " ".join(pooled.pooled) == "m estimate ubar b t dfcom df riv lambda fmi"
    assert " ".join(pooled.summary()) == "estimate std.error statistic df p.value"
    assert list(pooled.tidy()["term"]) == list(pooled.qbar.index)
    assert pooled.glance().iloc[0].round(3).tolist() == [6, 120, 0.485, 0.467]
    with pytest.raises(fcs.FcsTypeError, match="Use 'conf_int'"):
        pooled.summary(**{"conf.int": True})
    with pytest.raises(fcs.FcsValueError, match="between 0 and 1"):
        pooled.summary(conf_level=95)


@pytest.mark.parametrize(
    ("estimates", "variances", "dfcom", "df", "fmi"),
    [
        ([0.1] * 3, [1] * 3, 10, 110 / 13, 2 / (110 / 13 + 3)),
        ([0.1] * 3, [1] * 3, None, np.inf, 0),
        ([0.1] * 3, [1] * 3, np.nan, np.inf, 0),
        ([1, 2, 3], [0] * 3, 10, 0, 1),
        ([1, 2, 3], [0] * 3, np.inf, 2, 1),
        ([1] * 3, [0] * 3, np.inf, np.inf, 0),
        ([0] * 3, [0] * 3, 10, 110 / 13, 2 / (110 / 13 + 3)),
    ],
)
def test_limits_are_never_nan(estimates, variances, dfcom, df, fmi):
    pooled = fcs.pool(fits_of(estimates, variances, dfcom))
    table = pooled.summary("all", conf_int=True)
    assert table.notna().all(axis=None)
    assert pooled.mc_errors().notna().all(axis=None)
    assert table.loc["q", ["df", "fmi"]].tolist() == pytest.approx([df, fmi])


def test_terms_are_matched_by_label():
    one = fcs.Estimates({"a": 1, ("b", 1): 10}, [[1, 0.5], [0.5, 4]])
    other = fcs.Estimates({("b", 1): 20, "a": 3}, [[6, 0.5], [0.5, 3]])
    pooled = fcs.pool([one, other])
    assert pooled.qbar.to_dict() == {"a": 2, ("b", 1): 15}
    assert pooled.within.to_numpy().tolist() == [[2, 0.5], [0.5, 5]]


def test_what_cannot_be_pooled_says_what_to_do(full, trial):
    with pytest.raises(fcs.FcsValueError, match="larger m"):
        fcs.pool(full[:1])
    with pytest.raises(fcs.FcsTypeError, match="one fit for each imputation"):
        fcs.pool(full[0])
    with pytest.raises(fcs.FcsValueError, match="these are one fit"):
        fcs.pool([full[0]] * 3)
    with pytest.raises(fcs.FcsValueError, match=r"Imputations 1 and 3.*'armb'"):
        fcs.pool([*full[:2], fcs.lm("y ~ x + z")(trial[2])])
    with pytest.raises(fcs.FcsValueError, match="In imputation 2, 'q'"):
        fcs.pool(fits_of([1, 2], [1, np.nan]))
    with pytest.raises(fcs.FcsValueError, match="dfcom"):
        fcs.pool(full, dfcom=0)


def test_a_term_that_no_fit_estimates_is_left_out():
    fits = [fcs.Estimates({"a": q, "b": np.nan}, [1, np.nan]) for q in (1, 2)]
    with pytest.warns(fcs.FcsWarning, match="could estimate 'b'"):
        assert fcs.pool(fits).qbar.to_dict() == {"a": 1.5}


def test_covariance_matrices(full):
    pooled = full.pool()
    within = np.mean([fit.covariance for fit in full], axis=0)
    between = np.cov([fit.coefficients for fit in full], rowvar=False)
    np.testing.assert_allclose(pooled.between, between)
    np.testing.assert_allclose(pooled.covariance, within + 7 / 6 * between)


def test_a_contrast_equals_the_reparametrised_model(full, trial):
    tables = [d.assign(arm=d["arm"].cat.reorder_categories(["b", "a", "c"])) for d in trial]
    expected = fcs.with_(tables, fcs.lm("y ~ x + z + arm")).pool().summary("all").loc[["armc"]]
    weights = {"armc": 1, "armb": -1}
    forms = [weights, {"c": weights}, pd.Series(weights), pd.DataFrame([weights]), [0, 0, 0, -1, 1]]
    for form in forms:
        np.testing.assert_allclose(full.pool().contrast(form).summary("all"), expected)
    with pytest.raises(fcs.FcsValueError, match="Did you mean 'armc'"):
        full.pool().contrast({"arm c": 1})
    with pytest.raises(fcs.FcsValueError, match="needs 5 weights"):
        full.pool().contrast([1, -1])


@pytest.mark.parametrize("unit", [1, 1e-8, 1e12])
def test_a_function_of_coefficients_follows_the_delta_method(trial, unit):
    fits = fcs.with_([d.assign(x=d["x"] * unit) for d in trial], fcs.lm("y ~ x + z"))
    ratios, variances = [], []
    for fit in fits:
        _, x, z = fit.coefficients
        gradient = np.array([0, -z / x**2, 1 / x])
        ratios.append(z / x)
        variances.append(gradient @ fit.covariance.to_numpy() @ gradient)
    expected = fcs.pool(fits_of(ratios, variances, 117)).pooled
    found = fits.pool().transform(lambda b: b["z"] / b["x"]).pooled
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_monte_carlo_errors_match_the_spread_between_runs():
    rng = np.random.default_rng(1)
    terms = pd.RangeIndex(2000)  # Each term is a run of its own.
    qhat, u = rng.normal(2, 0.7, (40, 2000)), rng.uniform(0.8, 1.2, (40, 2000))
    pooled = fcs.Mipo(terms, qhat, u, None, 100.0)
    errors = pooled.mc_errors()
    np.testing.assert_allclose(errors["estimate"], np.sqrt(pooled.pooled["b"] / 40))
    spread = pooled.summary("all", True)[errors.columns].std()
    np.testing.assert_allclose(np.sqrt((errors**2).mean()), spread, rtol=0.1)


def test_pool_table_equals_r(full, equals_r):
    stacked = full.tidy()
    equals_r(fcs.pool_table(stacked, dfcom=50), "table")
    equals_r(fcs.pool_table([fit.summary() for fit in full], dfcom=50), "table")
    equals_r(fcs.pool_table(stacked.assign(**{"df.residual": 115})), "lm")
    equals_r(fcs.pool_table(stacked.assign(**{"df.residual": 115}), dfcom=50), "table")
    assert fcs.pool_table(stacked, "minimal").columns.equals(full.pool().pooled.columns)


def test_pool_table_keeps_levels_apart_and_prefers_robust_errors():
    table = pd.DataFrame(
        {"y.level": list("baab"), "term": "x", "estimate": [1, 10, 20, 3], "std.error": 1}
    )
    pooled = fcs.pool_table(table.assign(**{"robust.se": 2}))
    assert pooled["estimate"].to_dict() == {("b", "x"): 2, ("a", "x"): 15}
    assert (pooled["ubar"] == 4).all()
    with pytest.raises(fcs.FcsValueError, match="2 estimates of"):
        fcs.pool_table(table[:3])
    with pytest.raises(fcs.FcsValueError, match=r"needs the columns 'std\.error'"):
        fcs.pool_table(table.drop(columns="std.error"))


def test_how_many_imputations_follows_the_quadratic_rule(full):
    fmi = full.pool().pooled["fmi"].max()
    upper = 1 / (1 + (1 - fmi) / fmi * np.exp(-1.959964 * np.sqrt(2 / 6)))
    assert fcs.how_many_imputations(full) == np.ceil(1 + (upper / 0.05) ** 2 / 2)
    assert fcs.how_many_imputations(full.pool(), cv=0.1) == np.ceil(1 + (upper / 0.1) ** 2 / 2)
    assert fcs.how_many_imputations(fits_of([1, 1], [1, 1])) == 2


def test_results_print_and_pickle(full):
    results = [full, full.pool(), fcs.D1(full), fcs.pool_scalar([1, 2], [1, 1])]
    results += [fcs.pool_draws([[1, 2], [3, 4]]), fcs.Estimates(1, 1)]
    for result in results:
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
        assert "<table" in result._repr_html_()
    assert "armb" in repr(full)
    assert "1.1685" in repr(full.pool())


def test_html_escapes_labels():
    fits = fcs.Mira([fcs.Estimates({"<i>": q}, 1) for q in (1, 2)], call="<i>")
    for page in (fits._repr_html_(), fits.pool()._repr_html_()):
        assert "&lt;i&gt;" in page
        assert "<i>" not in page


def test_a_summary_prints_every_column():
    imp = fcs.mice(fcs.datasets.load("nhanes"), seed=1)
    summary = imp.with_(fcs.lm("chl ~ age + bmi")).pool().summary("all", conf_int=True)
    with pd.option_context("display.max_columns", 4):
        assert repr(summary).splitlines()[0].split() == list(summary.columns)
