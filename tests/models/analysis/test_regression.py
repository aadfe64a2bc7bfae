"""lm and glm on hard inputs, and the contract of an analysis model."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from support.regression_data import table

import fcs

DATA = table()
MODELS = {
    "lm": lambda right, **more: fcs.lm(f"y ~ {right}", **more),
    "glm": lambda right, **more: fcs.glm(f"event ~ {right}", "binomial", **more),
}
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def assert_same(one, other, rtol=1e-9):
    np.testing.assert_allclose(one.coefficients, other.coefficients, rtol=rtol)
    np.testing.assert_allclose(one.std_errors, other.std_errors, rtol=rtol)


@each_model
@pytest.mark.parametrize(("times", "plus"), [(1e-8, 0), (1e12, 0), (-1, 0), (1, 1e9)])
def test_units_do_not_matter(make, times, plus):
    moved = DATA.assign(k=DATA.k * times + plus)
    plain, fit = make("k + x")(DATA), make("k + x")(moved)
    np.testing.assert_allclose(fit.coefficients["k"] * times, plain.coefficients["k"], rtol=1e-9)
    np.testing.assert_allclose(fit.std_errors["x"], plain.std_errors["x"], rtol=1e-7)
    np.testing.assert_allclose(fit.predict(moved), plain.predict(DATA), atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "Gamma", "Gamma(log)", "inverse.gaussian"])
@pytest.mark.parametrize("times", [1e-8, 1e12])
def test_the_outcomes_units_do_not_matter(family, times):
    model = fcs.glm("pos ~ x", family)
    plain, fit = model(DATA).summary(), model(DATA.assign(pos=DATA.pos * times)).summary()
    assert fit.statistic["x"] == pytest.approx(plain.statistic["x"], rel=1e-7)


@each_model
def test_an_ill_conditioned_design_keeps_its_digits(make):
    data = DATA.assign(year=DATA.z + 100)
    raw, orthogonal = make("poly(year, 3, raw = TRUE) + x")(data), make("poly(year, 3) + x")(data)
    np.testing.assert_allclose(raw.summary().loc["x"], orthogonal.summary().loc["x"], rtol=1e-8)
    np.testing.assert_allclose(raw.predict(data), orthogonal.predict(data), atol=1e-8)


@each_model
def test_the_later_of_dependent_terms_is_aliased(make):
    data = DATA.assign(total=DATA.x + DATA.z, constant=0.1, far=DATA.x + 1e9)
    with pytest.warns(fcs.FcsWarning, match="'total', 'constant', 'far' cannot be estimated"):
        fit = make("x + z + total + constant + far + k")(data)
    reduced = make("x + z + k")(data)
    pd.testing.assert_frame_equal(fit.summary().dropna(), reduced.summary())
    assert fit.df_resid == reduced.df_resid


def test_more_terms_than_rows():
    fit = fcs.lm("y ~ x + z + k + w").prepare([DATA[:3]]).fit(DATA[:3])
    assert (fit.rank, fit.df_resid, len(fit.notes)) == (3, 0, 2)
    assert fit.std_errors.isna().all()


@each_model
def test_a_model_of_an_offset_alone(make):
    fit = make("0 + offset(x)")(DATA)
    assert fit.coefficients.empty
    assert fit.loglik == pytest.approx(make("x").prepare([DATA]).loglik(DATA, [0, 1], fit.nuisance))


def test_a_perfect_fit_converges():
    data = DATA.assign(exact=np.exp(1 + DATA.x))
    for family in ("gaussian(log)", "Gamma(log)", "quasipoisson"):
        np.testing.assert_allclose(fcs.glm("exact ~ x", family)(data).coefficients, [1, 1])
    groups = pd.DataFrame({"s": [3, 7], "n": [10, 10], "arm": ["a", "b"]})
    fit = fcs.glm("cbind(s, n - s) ~ arm", "binomial")(groups)
    assert fit.coefficients["armb"] == pytest.approx(np.log(49 / 9))


@pytest.mark.parametrize(
    "outcome",
    [
        DATA.l.astype("boolean"),
        DATA.l.map({False: "no", True: "yes"}),
        pd.Categorical.from_codes(DATA.l + 1, ["never seen", "well", "ill"]),
    ],
)
def test_the_second_level_is_the_event(outcome):
    model = fcs.glm("l ~ x", "binomial")
    assert_same(model(DATA.assign(l=outcome)), model(DATA.assign(l=DATA.l * 1)))


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_separation_is_reported(link):
    with pytest.warns(fcs.FcsWarning, match="separation.*'x'"):
        assert not fcs.glm("x > 0 ~ x", "binomial", link=link)(DATA).converged
    with pytest.warns(fcs.FcsWarning, match="estimates of 'anorth' are"):
        fit = fcs.glm("event & a != 'north' ~ a + x", "binomial", link=link)(DATA)
    rest = fcs.glm("event ~ a + x", "binomial", link=link, subset="a != 'north'")(DATA)
    assert fit.coefficients["x"] == pytest.approx(rest.coefficients["x"], rel=1e-3)


def test_a_level_without_counts_is_reported():
    with pytest.warns(fcs.FcsWarning, match="estimates of 'bv' are"):
        fcs.glm("count * (b == 'u') ~ b + x", "poisson")(DATA)


def test_an_extreme_row_is_not_separation():
    data = DATA.copy()
    data.loc[0, ["x", "event"]] = 1e4, 1
    model = fcs.glm("event ~ x", "binomial")
    assert_same(model(data), model(data[1:]), rtol=1e-6)


def test_a_maximum_on_the_boundary_is_reported():
    with pytest.warns(fcs.FcsWarning, match="did not converge"):
        fcs.glm("event | x > 0.5 ~ x", "binomial", link="log")(DATA)


def test_doubtful_outcomes_are_reported():
    with pytest.warns(fcs.FcsWarning, match="all but 'west' count as the event"):
        fcs.glm("a ~ x", "binomial")(DATA)
    with pytest.warns(fcs.FcsWarning, match="not whole"):
        fcs.glm("event ~ x", "binomial", weights="z", robust=False)(DATA)


@each_model
def test_arguments_in_every_form(make):
    expected = make("x + cluster(g) + offset(z / 9)", weights="w", subset="k > 1")(DATA)
    data = DATA.rename(columns={"w": 0, "g": "my group"}).set_axis(DATA.index[::-1])
    before = data.copy()
    by_label = make("x", weights=0, subset="k > 1", cluster="my group", offset="z / 9")
    by_value = make(
        "x",
        weights=data[0].sort_index(),
        subset=list(data.k > 1),
        cluster=DATA.g.to_numpy() + 2**60,
        offset=data.z / 9,
    )
    assert by_label.columns(data.columns)[:5] == ("x", "z", "k", 0, "my group")
    assert_same(by_label(data), expected)
    assert_same(by_value(data), expected)
    pd.testing.assert_frame_equal(data, before)


def test_clustered_hc3_is_the_jackknife():
    model = fcs.lm("y ~ x + b", weights="z")
    shifts = np.array([model(DATA[DATA.g != g]).coefficients for g in range(1, 13)])
    shifts -= model(DATA).coefficients.to_numpy()
    fit = fcs.lm("y ~ x + b", weights="z", cluster="g", robust="HC3")(DATA)
    np.testing.assert_allclose(fit.covariance, shifts.T @ shifts)


def test_levels_unused_after_filtering_are_dropped():
    for fit in (
        fcs.lm("y ~ a", subset="a != 'west'")(DATA),
        fcs.lm("y ~ a")(DATA.assign(y=DATA.y.mask(DATA.a == "west"))),
    ):
        assert list(fit.coefficients.index) == ["(Intercept)", "anorth"]


def test_a_prepared_model_means_the_same_in_every_table_and_thread():
    tables = [DATA.assign(x=DATA.x + shift) for shift in range(8)]
    prepared = fcs.lm("y ~ scale(x)").prepare(iter(tables))
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(prepared.fit, tables))
    intercepts, slopes = np.transpose([fit.coefficients for fit in fits])
    np.testing.assert_allclose(slopes, slopes[0])
    np.testing.assert_allclose(np.diff(intercepts), -slopes[0] / spread(tables))


def spread(tables):
    stacked = pd.concat(tables).x
    return np.sqrt(((stacked - stacked.mean()) ** 2).sum() / (len(stacked) - len(tables)))


def test_loglik_holds_the_variance_where_it_is_put():
    prepared = fcs.lm("y ~ x").prepare([DATA])
    densities = -((DATA.y - 1 - 2 * DATA.x) ** 2) / 6 - np.log(6 * np.pi) / 2
    assert prepared.loglik(DATA, [1, 2], {"sigma2": 3}) == pytest.approx(densities.sum())
    for model in (fcs.glm("count ~ x", "quasipoisson"), fcs.lm("y ~ x", cluster="g")):
        with pytest.raises(fcs.FcsValueError, match="Use D1"):
            model.prepare([DATA]).loglik(DATA, [1, 2])


def test_a_fit_keeps_no_data():
    model = fcs.lm("y ~ a + ns(x, 3) + I(z - mean(z)) + factor(w)", weights="w", cluster="g")
    small, large = model(DATA), model(pd.concat([DATA] * 50))
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 100


def test_summary_and_repr():
    fit = fcs.glm("event ~ x", "binomial")(DATA)
    summary = fit.summary(conf_int=True, exponentiate=True)
    upper = np.exp(fit.coefficients + 1.959963984540054 * fit.std_errors)
    np.testing.assert_allclose(summary["conf.high"], upper)
    assert repr(fit).startswith("glm('event ~ x', family='binomial', link='logit')")


def test_prediction_on_new_rows():
    fit = fcs.lm("y ~ a + poly(x, 2)")(DATA)
    new = pd.DataFrame({"x": [DATA.x[0], np.nan], "a": [str(DATA.a[0]), "east"]}, ["p", "q"])
    predicted = fit.predict(new)
    np.testing.assert_allclose(predicted.loc["p"], fit.predict(DATA).loc[0])
    assert predicted.loc["q"].isna().all()
    with pytest.raises(fcs.FcsValueError, match="'south' is new"):
        fit.predict(new.assign(a="south"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: fcs.lm("~ x"), "no outcome"),
        (lambda: fcs.lm("a ~ x"), "fcs.multinom"),
        (lambda: fcs.lm("y ~ log(k)"), r"'log\(k\)' is infinite in row"),
        (lambda: fcs.lm("y ~ b", subset="b == 'u'"), "only the level 'u'"),
        (lambda: fcs.lm("y ~ x", subset="k > 99"), "No complete row"),
        (lambda: fcs.lm("y ~ x", subset="k"), "true or false"),
        (lambda: fcs.lm("y ~ x", weights="x"), "not negative"),
        (lambda: fcs.lm("y ~ x", weights=[1, 2]), "80 rows"),
        (lambda: fcs.lm("y ~ x", robust="HC9"), "HC3"),
        (lambda: fcs.lm("y ~ x", cluster="k > 99"), "two clusters"),
        (lambda: fcs.lm("y ~ I(z == max(z))", robust=True), "HC1"),
        (lambda: fcs.lm("y ~ x", weight="w"), "Use 'weights'"),
        (lambda: fcs.glm("event + 1 ~ x", "binomial"), "factor"),
        (lambda: fcs.glm("b ~ x", "binomial", subset="b == 'v'"), "always 'v'"),
        (lambda: fcs.glm("y ~ x", "poisson"), "0 or more"),
        (lambda: fcs.glm("count ~ x", "Gamma"), "positive"),
        (lambda: fcs.glm("y ~ x", "gamma"), "Did you mean 'Gamma'"),
        (lambda: fcs.glm("y ~ x", "binomial(probit)", link="log"), "once"),
    ],
)
def test_bad_input(model, message):
    with pytest.raises(fcs.FcsError, match=message):
        model()(DATA)
