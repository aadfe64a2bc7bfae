"""coxph, lmer, multinom and polr on hard inputs, and against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.model_data import completed, table

import fcs
from fcs.models import newton
from fcs.models.analysis import mixed, risk_kernels

DATA = table()
MODELS = {
    "coxph": lambda terms, **given: fcs.coxph(f"Surv(entry, time, status) ~ {terms}", **given),
    "lmer": lambda terms, **given: fcs.lmer(f"y ~ {terms} + (x | school)", reml=False, **given),
    "multinom": lambda terms, **given: fcs.multinom(f"k ~ {terms}", **given),
    "polr": lambda terms, **given: fcs.polr(f"o ~ {terms}", **given),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def of_term(values, term):
    return values[values.index.get_level_values("term") == term].to_numpy()


@every_model
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e12, 0), (-1, 0), (1, 1e9)])
def test_units_do_not_matter(model, scale, shift):
    plain = model("x + z")(DATA)
    moved = model("x + z")(DATA.assign(x=DATA.x * scale + shift))
    for figure, factor in (("coefficients", scale), ("std_errors", abs(scale))):
        ours = of_term(getattr(moved, figure), "x") * factor
        np.testing.assert_allclose(ours, of_term(getattr(plain, figure), "x"), rtol=1e-5)


@every_model
def test_a_near_copy_is_estimated(model):
    plain, near = model("x + z")(DATA), model("x + I(x + z / 1e6)")(DATA)
    ours = of_term(near.std_errors, "I(x + z/1e+06)") / 1e6
    np.testing.assert_allclose(ours, of_term(plain.std_errors, "z"), rtol=1e-5)


@every_model
def test_an_aliased_term_is_nan_and_changes_nothing(model):
    with pytest.warns(fcs.FcsWarning, match="'copy', 'same' cannot be estimated"):
        fit = model("x + copy + same + z")(DATA.assign(copy=3 - DATA.x, same=0.1))
    plain = model("x + z")(DATA)
    pd.testing.assert_frame_equal(fit.summary().dropna(), plain.summary(), rtol=1e-5)
    assert fit.df_resid == plain.df_resid


@every_model
def test_the_size_of_weights_does_not_move_estimates(model):
    fits = [model("x", weights=DATA.v * k).prepare([DATA]).fit(DATA) for k in (1e-9, 1.1e9)]
    np.testing.assert_allclose(fits[0].coefficients, fits[1].coefficients, rtol=1e-6)


@every_model
def test_fits_pickle_and_leave_the_table_alone(model):
    data = DATA.convert_dtypes().set_axis(["row"] * len(DATA))
    before = data.copy()
    fit = pickle.loads(pickle.dumps(model("x + a")(data)))
    pd.testing.assert_frame_equal(fit.summary(), model("x + a")(DATA).summary())
    pd.testing.assert_frame_equal(data, before)


@every_model
@pytest.mark.filterwarnings("ignore:D3 finds a negative increase", "ignore:Few groups")
def test_d3_by_terms_equals_d3_by_a_smaller_model(model):
    large, small = (fcs.with_(completed(), model(terms)) for terms in ("x + z", "z"))
    by_terms = fcs.D3(large, terms=["x"])
    assert by_terms.statistic == pytest.approx(fcs.D3(large, small).statistic, rel=1e-5)


@pytest.mark.parametrize("name", ["multinom", "polr"])
def test_weights_count_rows(name, monkeypatch):
    weighted = MODELS[name]("x + a", weights="w")(DATA)
    monkeypatch.setattr(newton, "_BLOCK_ROWS", 64)
    repeated = MODELS[name]("x + a")(DATA.loc[DATA.index.repeat(DATA.w)])
    pd.testing.assert_frame_equal(weighted.summary(), repeated.summary())
    assert weighted.df_resid == pytest.approx(repeated.df_resid)


@pytest.mark.parametrize(
    ("name", "rare"),
    [("coxph", DATA.status == 0), ("multinom", DATA.k == "car"), ("polr", DATA.o == "top")],
)
@pytest.mark.parametrize("rows", [1, 10])
def test_a_level_with_one_outcome_is_named_and_spoils_nothing_else(name, rare, rows):
    rare = rare & (rare.cumsum() <= rows)
    with pytest.warns(fcs.FcsWarning, match="separation.*rareTRUE") as caught:
        fit = MODELS[name]("x + rare")(DATA.assign(rare=rare))
    assert "'x'" not in str(caught[0].message)
    assert not fit.converged
    without = MODELS[name]("x")(DATA[~rare])
    np.testing.assert_allclose(
        of_term(fit.coefficients, "x"), of_term(without.coefficients, "x"), 1e-4
    )
    np.testing.assert_allclose(of_term(fit.std_errors, "x"), of_term(without.std_errors, "x"), 1e-3)


@pytest.mark.parametrize(
    "model",
    [
        fcs.coxph("Surv(z) ~ z2"),
        fcs.multinom("cut(x, c(-9, 0, 1, 9)) ~ x + z"),
        fcs.polr("ordered(cut(x, c(-9, 0, 1, 9))) ~ x + z"),
    ],
    ids=repr,
)
def test_complete_separation_warns(model):
    with pytest.warns(fcs.FcsWarning, match="separation"):
        model(DATA.assign(z2=-DATA.z))


def test_multinom_of_two_levels_is_logistic():
    fit, logistic = fcs.multinom("status ~ x")(DATA), fcs.glm("status ~ x", "binomial")(DATA)
    pd.testing.assert_frame_equal(fit.summary().loc["1"], logistic.summary())


def test_multinom_takes_any_label_and_an_ordered_outcome():
    fit = fcs.multinom("`my class` ~ .")(DATA[["o", "x"]].set_axis(["my class", 7], axis=1))
    assert fit.levels == ("low", "mid", "high", "top")
    np.testing.assert_allclose(fit.coefficients, fcs.multinom("o ~ x")(DATA).coefficients)


def test_an_outcome_that_one_imputation_lacks_is_an_error():
    with pytest.raises(fcs.FcsValueError, match="never 'walk' in this table"):
        fcs.with_([DATA, DATA.replace({"k": {"walk": "car"}})], fcs.multinom("k ~ x"))


def test_polr_says_which_order_it_assumes():
    with pytest.warns(fcs.FcsWarning, match="rise as 'bus', 'car', 'walk'"):
        fcs.polr("k ~ x")(DATA)


def test_risk_sums_survive_a_huge_risk_that_leaves():
    rng = np.random.default_rng(1)
    first, last = np.sort(rng.integers(0, 6, (2, 60)), axis=0) + np.repeat([0, 6], 30)
    opens, member = np.arange(12) % 6 == 0, np.arange(12)[:, None]
    member = (first <= member) & (member <= last)
    risks, values = np.where(first == 3, 1e18, 1) * rng.random(60), rng.random((60, 2))
    sums = risk_kernels.over_rows(risks, values, first, last, opens)
    np.testing.assert_allclose(sums, member @ (risks[:, None] * values), rtol=1e-11)
    np.testing.assert_allclose(
        risk_kernels.over_times(sums, first, last, opens), member.T @ sums, rtol=1e-11
    )


def test_splitting_follow_up_changes_nothing():
    data = DATA.assign(id=DATA.index, start=0.0)
    early = data.assign(time=data.time / 2, status=0)
    split = pd.concat([early, data.assign(start=early.time)])
    whole = fcs.coxph("Surv(time, status) ~ x + a", robust=True)(data)
    pieces = fcs.coxph("Surv(start, time, status) ~ x + a", cluster="id")(split)
    pd.testing.assert_frame_equal(pieces.covariance, whole.covariance)
    clustered = fcs.coxph("Surv(time, status) ~ x + a", cluster="id")(data)
    pd.testing.assert_frame_equal(pieces.summary(), clustered.summary())


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1, 1e9), (1, -50)])
def test_only_the_order_of_times_matters(scale, shift):
    model = fcs.coxph("Surv(time, status) ~ x")
    assert model(DATA.assign(time=DATA.time * scale + shift)).loglik == model(DATA).loglik


def test_a_term_that_is_constant_within_risk_sets_is_aliased():
    with pytest.warns(fcs.FcsWarning, match="'school' cannot be estimated"):
        fcs.coxph("Surv(time, status) ~ school + x + strata(school)")(DATA)
    with pytest.warns(fcs.FcsWarning, match="'time' cannot be estimated"):
        fcs.coxph("Surv(time - 1, time, status) ~ time + x")(DATA)


def test_empty_intervals_are_left_out():
    data, model = (
        DATA.assign(entry=DATA.entry.mask(DATA.index < 9, DATA.time + DATA.w - 1)),
        MODELS["coxph"]("x"),
    )
    with pytest.warns(fcs.FcsWarning, match="do not stop after they start"):
        fit = model(data)
    assert (fit.nobs, fit.loglik) == pytest.approx((291, model(DATA[9:]).loglik))


def test_a_cox_model_without_terms_has_the_likelihood_of_a_random_order():
    fit = fcs.coxph("Surv(time) ~ 1", robust=True)(DATA)
    assert fit.loglik == pytest.approx(-np.log(np.arange(1, 301)).sum())


@pytest.mark.parametrize("between", [1, 30, 1000])
def test_balanced_variances_are_those_of_anova(between):
    rng = np.random.default_rng(2)
    y = between * rng.normal(size=(30, 1)) + rng.normal(size=(30, 8))
    fit = fcs.lmer("y ~ (1 | g)")(pd.DataFrame({"y": y.ravel(), "g": np.arange(240) // 8}))
    within, of_means = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    expected = [of_means - within / 8, within]
    np.testing.assert_allclose(fit.variance_components["vcov"], expected, rtol=1e-4)
    assert fit.std_errors.iloc[0] == pytest.approx(np.sqrt(of_means / 30), rel=1e-4)


def test_a_singular_fit_warns_and_equals_least_squares():
    data = DATA.assign(y=DATA.y - DATA.groupby("rater").y.transform("mean"))
    with pytest.warns(fcs.FcsWarning, match="singular: within 'rater'"):
        fit = fcs.lmer("y ~ z + (1 | rater)")(data)
    np.testing.assert_allclose(fit.covariance, fcs.lm("y ~ z")(data).covariance, rtol=1e-7)


@pytest.mark.parametrize("terms", ["factor(school) + (1 | school)", "(1 | school) + (1 | copy)"])
def test_variances_that_the_data_cannot_fix_warn(terms):
    with pytest.warns(fcs.FcsWarning, match="do not determine all the variances"):
        fcs.lmer(f"y ~ {terms}")(DATA.assign(copy=DATA.school))


def test_a_search_that_is_cut_short_warns(monkeypatch):
    monkeypatch.setattr(mixed, "_MOST_STEPS", 1)
    with pytest.warns(fcs.FcsWarning, match="did not converge"):
        MODELS["lmer"]("x")(DATA)


def test_too_many_crossed_effects_are_refused(monkeypatch):
    monkeypatch.setattr(mixed, "_SMALL", 0)
    monkeypatch.setattr(mixed, "MAX_CROSSED", 8)
    assert fcs.lmer("y ~ (1 | school/class)")(DATA).n_groups["school"] == 20
    with pytest.raises(fcs.FcsValueError, match="9 random effects are crossed"):
        fcs.lmer("y ~ (1 | school) + (1 | rater)")(DATA)


def test_the_mixed_likelihood_is_the_normal_density():
    model = fcs.lmer("y ~ x + (x | school) + (1 | rater)", weights="v").prepare([DATA])
    nuisance = {"sigma2": 1.5, "school": np.array([[1, -0.3], [-0.3, 0.5]]), "rater": np.eye(1)}
    x = np.column_stack([np.ones(300), DATA.x])
    school, rater = (np.equal.outer(*[DATA[g].to_numpy()] * 2) for g in ("school", "rater"))
    covariance = school * (x @ nuisance["school"] @ x.T) + rater + np.diag(1.5 / DATA.v)
    expected = stats.multivariate_normal.logpdf(DATA.y, x @ [2, 1], covariance)
    assert model.loglik(DATA, [2, 1], nuisance) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "formula", "options", "message"),
    [
        ("coxph", "time ~ x", {}, r"is Surv\(time, status\)"),
        ("coxph", "Surv(time, w) ~ x", {}, "status == 2"),
        ("coxph", "Surv(time, status) ~ x", {"subset": "status == 0"}, "no event"),
        ("coxph", "Surv(time, status + 1) ~ x", {"subset": "status == 0"}, "no event"),
        ("coxph", "Surv(time) ~ x", {"ties": "exact"}, "'efron', 'breslow'"),
        ("coxph", "Surv(time) ~ x", {"robust": "HC3"}, "True, False or None"),
        ("coxph", "Surv(time) ~ x + cluster(a)", {"robust": False}, "Leave out robust"),
        ("coxph", "Surv(time) ~ x + cluster(a)", {"subset": "a == 'east'"}, "one cluster"),
        ("lmer", "y ~ x", {}, "no random effects"),
        ("lmer", "y ~ (1 | school)", {"REML": False}, "Use 'reml'"),
        ("lmer", "k ~ (1 | school)", {}, "not one column of numbers"),
        ("lmer", "y ~ (1 | school)", {"subset": "school == 1"}, "one group only"),
        ("lmer", "y ~ (x | y)", {}, "random effects for 300 rows"),
        ("lmer", "y ~ (x + I(2 * x) | school)", {}, "combination of the others"),
        ("lmer", "I(2 * x) ~ x + (1 | school)", {}, "leave none"),
        ("lmer", "y ~ (poly(x, 8) | a)", {}, "limit is 36"),
        ("multinom", "k ~ x", {"subset": "k == 'car'"}, "two outcomes or more"),
        ("multinom", "k ~ x + offset(z)", {}, "no offset"),
        ("multinom", "y ~ factor(school)", {}, "limit is 2,000"),
        ("multinom", "k ~ 0", {}, "nothing to estimate"),
        ("polr", "class ~ x", {}, r"ordered\(class\)"),
        ("polr", "ordered(status) ~ x", {}, "three levels"),
        ("polr", "o ~ x", {"method": "probit"}, "only method='logistic'"),
    ],
)
def test_bad_input_names_its_cure(name, formula, options, message):
    with pytest.raises(fcs.FcsError, match=message):
        getattr(fcs, name)(formula, **options)(DATA)
