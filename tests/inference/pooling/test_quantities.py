import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats

import fcs

Q, U = np.array([1.2, 1.5, 0.9, 1.4]), np.array([0.2, 0.25, 0.18, 0.22])
NEW = pd.DataFrame({"x": [-1, 0.5], "z": [0, 2], "arm": ["c", "a"]}, ["p", "q"])


@pytest.fixture(scope="module", params=["fcs", "statsmodels"])
def full(request, trial, ols):
    formula = "y ~ x + z + arm"
    return fcs.with_(trial, fcs.lm(formula)) if request.param == "fcs" else ols(trial, formula)


@pytest.mark.parametrize(
    ("case", "options"),
    [("plain", {}), ("small", {"n": 20, "k": 2}), ("syn", {"rule": "reiter2003"})],
)
def test_pool_scalar_equals_r(r, case, options):
    pooled = fcs.pool_scalar(Q, U, **options)
    for name, value in r["scalar"][case].items():
        np.testing.assert_allclose(getattr(pooled, name), np.nan if value == "NA" else value, 1e-10)


@pytest.mark.parametrize(
    ("scale", "inverse"), [("log", np.exp), ("logit", special.expit), ("fisher_z", np.tanh)]
)
def test_a_scale_pools_the_transformed_quantity(scale, inverse):
    def slope(x):
        return (inverse(x + 1e-6) - inverse(x - 1e-6)) / 2e-6

    plain = fcs.pool_scalar(Q, U)
    pooled = fcs.pool_scalar(inverse(Q), U * slope(Q) ** 2, scale=scale)
    found = [pooled.estimate, pooled.conf_low, pooled.conf_high]
    assert found == pytest.approx(inverse([plain.estimate, plain.conf_low, plain.conf_high]))
    assert pooled.std_error == pytest.approx(plain.std_error * slope(plain.qbar))


def test_pool_scalar_refuses_bad_input():
    with pytest.raises(fcs.FcsValueError, match=r"imputation 1 gives 1\.2"):
        fcs.pool_scalar(Q, U, scale="logit")
    with pytest.raises(fcs.FcsValueError, match="shapes"):
        fcs.pool_scalar(Q, U[:2])
    with pytest.raises(fcs.FcsValueError, match="cannot be pooled"):
        fcs.pool_scalar(Q, -U)
    with pytest.raises(fcs.FcsValueError, match="needs the variances"):
        fcs.pool_scalar(Q)
    with pytest.raises(fcs.FcsTypeError, match="Use 'q'"):
        fcs.pool_scalar(Q=Q, U=U)


def test_r_squared_equals_r(full, r):
    np.testing.assert_allclose(fcs.pool_r_squared(full).iloc[0], r["r_squared"]["plain"], 1e-8)
    adjusted = fcs.pool_r_squared(full.pool(), adjusted=True)
    np.testing.assert_allclose(adjusted.iloc[0], r["r_squared"]["adjusted"], 1e-8)


def test_the_interval_of_a_small_r_squared_holds_the_estimate(trial, ols):
    fits = ols(trial, "time ~ site")
    est, low, high, _ = fcs.pool_r_squared(fits).iloc[0]
    assert 0 == low < est < high
    est, low, high, _ = fcs.pool_r_squared(fits, adjusted=True).iloc[0]
    assert low < est < high
    assert est == pytest.approx(fits[0].rsquared_adj)


def test_predictions_equal_r(full, r):
    expected = r["predict"]
    np.testing.assert_allclose(fcs.predict_mi(full, NEW), expected["none"], 1e-8)
    limits = fcs.predict_mi(full, [NEW] * 6, interval="confidence", dfcom=np.inf)
    np.testing.assert_allclose(limits, expected["confidence"], 1e-8)
    wider = fcs.predict_mi(full, NEW, interval="prediction", level=0.9, dfcom=np.inf)
    np.testing.assert_allclose(wider, expected["prediction"], 1e-8)
    assert list(wider.index) == ["p", "q"]


def test_the_interval_of_a_prediction_is_that_of_the_same_contrast(trial):
    fits = fcs.with_([table[:15] for table in trial], fcs.lm("y ~ x"))
    predicted = fcs.predict_mi(fits, pd.DataFrame({"x": [2.0]}), interval="confidence")
    expected = fits.pool().contrast([1, 2]).summary(conf_int=True)
    np.testing.assert_allclose(predicted, expected[["estimate", "conf.low", "conf.high"]])


def test_predictions_of_each_imputation(full, trial):
    each = fcs.predict_mi(full, trial, pool=False).xs(7, level=1)
    pooled = fcs.predict_mi(full, trial, se_fit=True).loc[7]
    expected = fcs.pool_scalar(each["fit"], each["se.fit"] ** 2)
    assert pooled.tolist() == pytest.approx([expected.estimate, expected.std_error])
    with pytest.raises(fcs.FcsValueError, match="6 fits but 2 tables"):
        fcs.predict_mi(full, trial[:2])


@pytest.mark.parametrize(
    "model",
    [
        lambda: fcs.glm("dead ~ x", family="binomial"),
        lambda: lambda d: smf.glm("dead ~ x", d, family=sm.families.Binomial()).fit(),
    ],
)
def test_probabilities_pooled_as_logits(trial, model):
    fits = fcs.with_(trial, model())
    link = fcs.predict_mi(fits, NEW, interval="confidence")
    response = fcs.predict_mi(fits, NEW, interval="confidence", type="response", scale="logit")
    np.testing.assert_allclose(response, special.expit(link))
    with pytest.raises(fcs.FcsValueError, match="need a linear model"):
        fcs.predict_mi(fits, NEW, interval="prediction")


def test_a_mean_equals_rs_empty_model(trial, r):
    row = fcs.pool_mean(trial, ["x", "y"]).loc["y"]
    for name in ("estimate", "std.error", "df", "conf.low", "conf.high", "fmi"):
        assert row[name] == pytest.approx(r["pool"]["mean"][name], rel=1e-8)


def test_means_within_imputed_groups(trial):
    table = fcs.pool_mean(trial, "y", by=["arm", "dead"])
    assert list(table.index[:3]) == [("a", 0, "y"), ("a", 1, "y"), ("b", 0, "y")]
    values = [d["y"][(d["arm"] == "b") & (d["dead"] == 1)] for d in trial]
    n = np.mean([len(v) for v in values])
    expected = fcs.pool_scalar([v.mean() for v in values], [v.sem() ** 2 for v in values], n)
    found = table.loc[("b", 1, "y"), ["n", "estimate", "conf.low"]].tolist()
    assert found == pytest.approx([n, expected.estimate, expected.conf_low])


def test_a_group_that_some_imputation_lacks_is_left_out(trial):
    tables = [trial[0], trial[1][trial[1]["arm"] != "c"]]
    with pytest.warns(fcs.FcsWarning, match=r"omits \('c', 'y'\)"):
        assert len(fcs.pool_mean(tables, "y", by="arm")) == 2


def test_any_labels_dtypes_and_index_serve(trial):
    def odd(d):
        columns = {("y", 1): d["y"].astype("Float64"), 0: d["arm"].astype("string")}
        table = pd.DataFrame({"flag": (d["dead"] == 1).astype("boolean")})
        for label, column in columns.items():
            table.insert(0, label, column)
        return table.set_axis([7] * len(d))

    tables = [odd(d) for d in trial]
    np.testing.assert_allclose(
        fcs.pool_mean(tables, ("y", 1), by=0), fcs.pool_mean(trial, "y", by="arm")
    )
    np.testing.assert_allclose(
        fcs.pool_proportion(tables, by=0), fcs.pool_proportion(trial, "dead", by="arm")
    )
    np.testing.assert_allclose(fcs.pool_proportion(tables, 0), fcs.pool_proportion(trial, "arm"))


def test_proportions_follow_rubins_rules(trial):
    table = fcs.pool_proportion(trial)
    shares = np.array([(d["arm"] == "b").mean() for d in trial])
    expected = fcs.pool_scalar(shares, shares * (1 - shares) / 120)
    found = table.xs("arm").loc["b"]
    assert found[["estimate", "std.error"]].tolist() == pytest.approx(
        [expected.estimate, expected.std_error]
    )
    assert found["conf.low"] == pytest.approx(expected.conf_low, abs=0.015)
    assert table["estimate"].groupby("variable").sum().tolist() == pytest.approx([1, 1])


def test_proportions_of_complete_data_have_wilsons_limits():
    table = pd.DataFrame({"g": pd.Categorical(["a"] * 9 + ["b"], ["a", "b", "c"])})
    limits = fcs.pool_proportion([table, table])[["conf.low", "conf.high"]]
    expected = [stats.binomtest(k, 10).proportion_ci(method="wilson") for k in (9, 1, 0)]
    np.testing.assert_allclose(limits, expected, atol=1e-12)


def test_correlations_are_pooled_as_fishers_z(trial):
    row = fcs.pool_correlation(trial, ["x", "z", "y"]).xs("x").loc["y"]
    expected = fcs.pool_scalar([d["x"].corr(d["y"]) for d in trial], n=120, scale="fisher_z")
    for name in ("estimate", "std.error", "df", "p.value", "conf.low", "conf.high"):
        assert row[name] == pytest.approx(getattr(expected, name.replace(".", "_")))
    first = trial[0][trial[0]["arm"] == "a"]
    found = fcs.pool_correlation([trial[0]] * 2, ["x", "y"], by="arm").iloc[0]
    limits = stats.pearsonr(first["x"], first["y"]).confidence_interval()
    assert found[["conf.low", "conf.high"]].tolist() == pytest.approx(limits)


def test_descriptives_refuse_bad_columns(trial):
    with pytest.raises(fcs.FcsTypeError, match="'arm' must be numeric"):
        fcs.pool_mean(trial, "arm")
    with pytest.raises(fcs.FcsValueError, match="Did you mean 'arm'"):
        fcs.pool_mean(trial, by="arms")
    with pytest.raises(fcs.FcsValueError, match="two columns"):
        fcs.pool_correlation(trial, "x")
    with pytest.raises(fcs.FcsValueError, match="'x' holds an infinite"):
        fcs.pool_mean([d.assign(x=np.inf) for d in trial])
    with pytest.raises(fcs.FcsValueError, match="distinct values"):
        fcs.pool_proportion([pd.DataFrame({"id": range(999)})] * 2, "id")


def test_mixed_draws_have_the_total_variance():
    rng = np.random.default_rng(1)
    centres = rng.normal(3, 1, 50)
    samples = [{"mu": rng.normal(centre, 2, 400), "one": np.ones(400)} for centre in centres]
    row = fcs.pool_draws(samples).summary().loc["mu"]
    spread = np.sqrt(4 + centres.var())
    assert row[["estimate", "std.error", "conf.high"]].tolist() == pytest.approx(
        [centres.mean(), spread, centres.mean() + 1.96 * spread], rel=0.02
    )


def test_draws_from_five_imputations_cover():
    """Half the information is missing. The mixture's own quantiles cover 90%."""
    rng, k = np.random.default_rng(1), 4000
    centres = np.sqrt(2) * rng.normal(size=k) + rng.normal(size=(5, 1, k))
    within = special.ndtri(np.linspace(0, 1, 202)[1:-1, None])
    table = fcs.pool_draws(list(centres + within)).summary()
    assert 0.935 < ((table["conf.low"] < 0) & (table["conf.high"] > 0)).mean() < 0.965


def test_every_imputation_weighs_the_same_among_draws():
    short = pd.DataFrame({"a": [0.0] * 10, "b": 5.0})
    long = pd.DataFrame({"b": [7.0] * 995, "a": 1.0})
    assert fcs.pool_draws([short, long]).summary()["estimate"].to_dict() == {"a": 0.5, "b": 6}
    with pytest.raises(fcs.FcsValueError, match="Imputation 2 of 2: Not every sample has 'b'"):
        fcs.pool_draws([short, long[["a"]]])


def test_gaps_and_constants_among_correlated_columns(trial):
    gappy = trial[0].assign(x=trial[0]["x"].mask(trial[0]["site"] == 1))
    row = fcs.pool_correlation([gappy] * 2, ["x", "y"]).iloc[0]
    assert row[["n", "estimate"]].tolist() == pytest.approx([112, gappy["x"].corr(gappy["y"])])
    with pytest.warns(fcs.FcsWarning, match="constant"):
        assert len(fcs.pool_correlation([d.assign(z=0.1) for d in trial], ["x", "y", "z"])) == 1


def test_predictors_without_a_formula_are_matched_by_label(trial, ols):
    fits = fcs.with_(trial, lambda d: sm.OLS(d["y"], d[["z", "x"]]).fit())
    expected = fcs.predict_mi(ols(trial, "y ~ 0 + x + z"), NEW)
    np.testing.assert_allclose(fcs.predict_mi(fits, NEW), expected)
    with pytest.raises(fcs.FcsValueError, match="lacks the model's columns 'z'"):
        fcs.predict_mi(fits, NEW[["x", "arm"]])
