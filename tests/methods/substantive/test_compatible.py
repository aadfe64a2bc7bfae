"""`mice(..., substantive=...)` against known truth, R's smcfcs and its promises."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import paths

import fcs

FIXTURES = paths.FIXTURES / "substantive"
MAKERS = {"lm": fcs.lm, "logistic": lambda text: fcs.glm(text, "binomial"), "coxph": fcs.coxph}
PARAMETRIC = {"x": "norm", "y": "norm", "event": "logreg", "b": "logreg"}
PRODUCT = fcs.lm("y ~ x * z")


def impute(data, model, **options):
    options = {"m": 3, "seed": 1, "n_jobs": 1, "print_flag": False, **options}
    return fcs.mice(data, substantive=model, **options)


def population(n, seed=0):
    rng = np.random.default_rng(seed)
    z, w = rng.normal(size=(2, n))
    x = 0.5 * z + rng.normal(size=n)
    codes = np.digitize(z + rng.logistic(size=n), [-1, 1])
    death, end = rng.exponential(size=n) / np.exp((x + z + x * z) / 2), rng.exponential(2, n)
    y = x + z + x * z + w + 0.5 * rng.normal(size=n)
    return pd.DataFrame(
        {
            **{"x": x, "z": z, "y": y, "cause": w, "effect": y + rng.normal(size=n)},
            "g": pd.Categorical.from_codes(codes, ["low", "mid", "high"]),
            "o": pd.Categorical.from_codes(codes, ["low", "mid", "high"], ordered=True),
            "b": (b := (rng.random(n) < expit(z - 1)).astype(float)),
            "graded": z * codes + rng.normal(size=n),
            "curved": x + x * x + rng.normal(size=n),
            "event": (rng.random(n) < expit(x + z + x * z)).astype(float),
            "time": np.minimum(death, end),
            "status": death < end,
            "switched": b + 2 * b * z + rng.normal(size=n),
        }
    )


def with_gaps(full, **causes):
    """Each named column loses about 40% of its values, more where its cause is high."""
    rng, data = np.random.default_rng(5), full.copy()
    for column, cause in causes.items():
        score = (full[cause] - full[cause].mean()) / full[cause].std()
        data[column] = full[column].mask(rng.random(len(full)) < expit(score - 0.5))
    return data


def errors(imp, model, full):
    """The distance from the fit to the full data, in standard errors."""
    found = fcs.pool(fcs.with_(imp, model)).summary()
    return ((found["estimate"] - model(full).coefficients) / found["std.error"]).abs()


def small(**causes):
    return with_gaps(population(120)[["y", "x", "z"]], **(causes or {"x": "y"}))


@pytest.mark.parametrize(
    ("model", "others", "causes"),
    [
        (PRODUCT, [], {"x": "y"}),
        (PRODUCT, [], {"x": "z", "y": "z"}),
        (PRODUCT, ["cause"], {"x": "y", "cause": "z"}),
        (PRODUCT, ["effect"], {"x": "effect", "y": "effect"}),
        (fcs.lm("curved ~ x + I(x^2)"), [], {"x": "curved"}),
        (fcs.lm("graded ~ g * z"), [], {"g": "graded"}),
        (fcs.lm("switched ~ b * z"), [], {"b": "switched"}),
        (fcs.lm("graded ~ o * z"), [], {"o": "graded"}),
        (fcs.glm("event ~ x * z", "binomial"), [], {"x": "z", "event": "z"}),
        (fcs.coxph("Surv(time, status) ~ x * z + strata(b)"), [], {"x": "status"}),
    ],
    ids=str,
)
def test_it_removes_the_bias_of_ordinary_chained_equations(model, others, causes):
    full = population(3000)
    full = full[[*model.columns(full.columns), *others]]
    data = with_gaps(full, **causes)
    assert errors(impute(data, model, m=5), model, full).max() < 2.5
    method = {name: own for name, own in PARAMETRIC.items() if name in causes}
    ordinary = impute(data, None, m=5, method=method)
    assert errors(ordinary, model, full).max() > 3


@pytest.mark.parametrize("number", range(4))
def test_it_agrees_with_smcfcs(number):
    figures = pd.read_csv(FIXTURES / "smcfcs.csv", index_col="term")
    (kind, formula), theirs = list(figures.groupby(["kind", "formula"]))[number]
    data, model = pd.read_csv(FIXTURES / "data.csv"), MAKERS[kind](formula)
    imp = impute(data[list(model.columns(data.columns))], model, m=40)
    ours = fcs.pool(fcs.with_(imp, model)).pooled.loc[theirs.index]
    chance = np.sqrt(ours["b"] / ours["m"] + theirs["b"] / theirs["m"])
    assert (np.abs(ours["estimate"] - theirs["estimate"]) < 3 * chance).all()
    np.testing.assert_allclose(ours["ubar"], theirs["ubar"], rtol=0.1)
    spreads = (np.sqrt(one["ubar"] + one["b"]) for one in (ours, theirs))
    np.testing.assert_allclose(*spreads, rtol=0.15)


@pytest.mark.parametrize(
    "model",
    [
        fcs.lm("y ~ x * o + I(x^2) + b"),
        fcs.glm("event ~ x * b + o", "binomial"),
        fcs.coxph("Surv(time, status) ~ x * b + o"),
    ],
    ids=str,
)
def test_the_promises_on_randomness_hold(model):
    full = population(150)
    full = full[[*model.columns(full.columns), "z"]]
    data = with_gaps(full, x="z", o="z", b="z", z="x")
    data.iloc[:110] = full.iloc[:110]
    whole = impute(data, model, maxit=3)
    for other in (
        impute(data, model, maxit=3, n_jobs=2),
        impute(data, model, maxit=3, m=1),
        impute(data, model, maxit=2).iterate(1, n_jobs=1, print_flag=False),
    ):
        for ours, theirs in zip(whole, other, strict=False):
            pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.parametrize(("formula", "term"), [("y ~ x * z", "x * z"), ("y ~ x + I(x^3)", "x**3")])
def test_an_outcome_without_noise_gives_back_the_covariate(formula, term):
    full = population(100)[["x", "z"]].eval(f"y = x + {term}")
    data = full.assign(x=full.x.mask(np.arange(100) < 30))
    gaps = data.x.isna()
    off = (impute(data, fcs.lm(formula), m=1, maxit=1).complete(1).x - full.x)[gaps].abs()
    assert off.quantile(0.9) < 1e-3


@pytest.mark.parametrize(
    ("formula", "column", "method"),
    [
        ("y ~ x * z", "x", "norm.boot"),
        ("switched ~ b * z", "b", "logreg.boot"),
        ("graded ~ g * z", "g", "lda"),
    ],
)
def test_any_method_with_a_predictive_distribution_serves_a_covariate(formula, column, method):
    model, full = fcs.lm(formula), population(2000)
    full = full[list(model.columns(full.columns))]
    data = with_gaps(full, **{column: formula.split()[0]})
    assert errors(impute(data, model, m=5, method={column: method}), model, full).max() < 2.5


def test_a_passive_column_is_the_same_as_its_term():
    data = small().assign(xz=lambda d: d.x * d.z)
    passive = impute(data, fcs.lm("y ~ x + z + xz"), method={"xz": "~ x * z"}).complete(1)
    term = impute(small(), fcs.lm("y ~ x + z + I(x * z)")).complete(1)
    np.testing.assert_array_equal(passive.xz, passive.x * passive.z)
    np.testing.assert_allclose(passive.x, term.x, atol=1e-6)


def test_a_copy_with_the_same_gaps_does_not_hold_a_covariate_at_its_start():
    full = population(2000)[["y", "x", "z"]]
    data = with_gaps(full, x="y")
    imp = impute(data.assign(copy=2 * data.x), PRODUCT, method={"copy": "norm"})
    assert imp.logged_events.out.str.contains("not predicted from 'copy'").any()
    assert errors(imp, PRODUCT, full).max() < 2.5


def test_units_and_labels_do_not_matter():
    data = small()
    other = pd.DataFrame({"y 1": data.y * 1e-8, 2: data.x * 1e6 + 1e9, "z": data.z})
    found = impute(other.set_axis(["r"] * 120), fcs.lm("`y 1` ~ `2` * z")).complete(1)[2]
    np.testing.assert_allclose((found - 1e9) / 1e6, impute(data, PRODUCT).complete(1).x, atol=1e-4)


def test_default_methods_have_densities_and_keep_the_dtypes():
    full = population(200)[["y", "x", "b", "g", "z"]]
    full = full.assign(k=np.tile([1.0, 2, 5, 2], 50), x=(10 * full.x).round().astype("Int64"))
    data = with_gaps(full, x="y", b="y", g="y", k="y", z="y")
    data.iloc[:100] = full.iloc[:100]
    imp = impute(data, fcs.lm("y ~ x * b + g + factor(k) + 0"))
    assert imp.method.tolist() == ["", "norm", "logreg", "polyreg", "pmm", "polyreg"]
    done = imp.complete(1)
    assert done.dtypes.equals(data.dtypes)
    assert (set(done.b), set(done.k)) == ({0, 1}, {1, 2, 5})


@pytest.mark.parametrize("formula", ["y ~ x * z", "y ~ z + log(x)", "y ~ z + offset(2 * x)"])
def test_bounds_hold(formula):
    data = small().assign(x=lambda d: d.x.abs().clip(0.1, 2))
    cells = impute(data, fcs.lm(formula), bounds={"x": (0.05, 2.1)}).imp["x"].to_numpy()
    assert ((cells > 0.05) & (cells < 2.1)).all()


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
def test_a_bounded_chain_does_not_depend_on_its_place_in_a_batch():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(24, 12)), columns=[*"abcdefghijxy"])
    data.loc[:6, "x"] = np.nan
    model = fcs.lm("y ~ x + b + c + d + e + f + g + h + i + j")
    options = {"substantive": model, "bounds": {"x": (-9, 9)}, "maxit": 1, "seed": 1, "n_jobs": 1}
    few, many = (fcs.mice(data, m, **options).imp["x"].to_numpy() for m in (20, 34))
    assert (few == many[:, :20]).all()


def test_a_value_that_makes_a_term_undefined_is_never_drawn():
    data = small().assign(x=lambda d: d.x.abs())
    assert impute(data, fcs.lm("y ~ sqrt(x) * z")).imp["x"].min(axis=None) >= 0


def test_ignored_rows_train_nothing():
    data, ignore = small(), np.arange(120) >= 100
    wild = data.assign(y=data.y.mask(ignore, 9.0))
    first, second = (impute(one, PRODUCT, ignore=ignore).complete(1) for one in (data, wild))
    np.testing.assert_allclose(first.x[:100], second.x[:100])


def test_where_and_an_empty_method_are_honoured():
    data = small(x="y", z="y")
    where = data.isna().assign(y=np.arange(120) < 10)
    where.loc[:20, "x"] = True
    done = impute(data, PRODUCT, where=where, method={"z": ""}).complete(1)
    pd.testing.assert_series_equal(done.z, data.z)
    assert (done.ne(data) == where)[["x", "y"]].all(axis=None)


def test_complete_covariates_can_be_overimputed():
    full = population(300)[["x"]].eval("y = x + x**3")
    where = full.isna().assign(x=True)
    done = impute(
        full.assign(y=full.y + 0.1 * np.sin(range(300))), fcs.lm("y ~ x + I(x^3)"), where=where
    )
    assert 0.98 < done.complete(1).x.corr(full.x) < 1


def test_hardly_any_complete_row_is_a_warning():
    data = small(y="y").assign(y=population(120).y)
    data.loc[:60, "x"], data.loc[59:, "z"] = np.nan, np.nan
    with pytest.warns(fcs.FcsWarning) as caught:
        impute(data, fcs.lm("y ~ x + z"), maxit=0)
    assert any("Hardly a row is complete" in str(one.message) for one in caught)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y ~ x", {}, "must be fcs.lm"),
        (fcs.polr("y ~ x"), {}, "not polr"),
        (fcs.glm("y ~ x", "poisson"), {}, "poisson family"),
        (fcs.glm("y ~ x", "binomial"), {}, "two values"),
        (fcs.lm("y ~ xx"), {}, "Did you mean 'x'"),
        (fcs.lm("y ~ x", subset="z > 0"), {}, "subset"),
        (fcs.lm("y ~ x + cluster(z)"), {}, "cluster"),
        (fcs.lm("y ~ x + x:y"), {}, "both sides"),
        (fcs.lm("exp(x) ~ y"), {}, "part of its outcome"),
        (fcs.lm("I(y / 0) ~ x"), {}, "finite value"),
        (fcs.coxph("Surv(x, z > 0) ~ y"), {}, "Leave out the rows"),
        (fcs.coxph("Surv(y - 1, y, z > 0) ~ x"), {}, r"Surv\(time, status\)"),
        (fcs.coxph("Surv(y, y > 0) ~ z + strata(x > 0)"), {}, "strata"),
        (fcs.coxph("Surv(y, z > 0) ~ x"), {"ignore": np.arange(120) < 5}, "ignore"),
        (PRODUCT, {"method": "pmm"}, "'pmm' of column 'x'. Use 'norm'"),
        (PRODUCT, {"method": "mnar.norm", "ums": 1}, "ability 'predictive distribution'"),
        (fcs.lm("x ~ y"), {"method": "norm.boot"}, "imputed from the model itself"),
        (PRODUCT, {"blots": {"x": {"donors": 3}}}, "donors"),
        (PRODUCT, {"post": {"x": abs}}, "post for column 'x'"),
        (PRODUCT, {"only_if": {"x": ("z > 0", 0)}}, "only_if for column 'x'"),
        (PRODUCT, {"weights": np.ones(120)}, "weights"),
        (PRODUCT, {"by": "z"}, "by"),
        (PRODUCT, {"method": {"x": "~ z - mean(z)"}}, "passive method of column 'x'"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(model, options, message):
    with pytest.raises(fcs.FcsError, match=message):
        impute(small(), model, **options)
