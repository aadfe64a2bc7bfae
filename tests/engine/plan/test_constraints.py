"""only_if, bounds, by and weights."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.cases import accuracy, assert_faithful, base, mixed, punch, quiet

import fcs

DATA, TRUTH = base()


def survey(n=600):
    rng = np.random.default_rng(0)
    age = rng.normal(size=n)
    smokes = age + rng.logistic(size=n) > 0
    cigs = pd.Series(np.where(smokes, np.round(15 + 3 * age + rng.normal(size=n)), 0))
    brand = pd.Series(np.where(smokes, rng.choice(["red", "blue"], n), None), dtype=object)
    smoker = punch(pd.Series(np.where(smokes, "yes", "no")), 0.2, 1)
    unknown = smoker.isna() | punch(cigs, 0.3, 2).isna()
    data = {"cigs": cigs.mask(unknown), "brand": brand.mask(unknown), "age": age, "smoker": smoker}
    return pd.DataFrame(data), cigs


@pytest.mark.parametrize("method", ["pmm", "norm"])
def test_only_if_follows_an_imputed_gate(method):
    data, cigs = survey()
    only_if = {"cigs": ("smoker == 'yes'", 0), "brand": ("cigs > 0", "none")}
    imp = fcs.mice(
        data, method={"cigs": method}, only_if=only_if, post={"cigs": fcs.squeeze(1, 60)}, seed=1
    )
    assert_faithful(imp, data)
    assert imp.predictor_matrix.loc["smoker"].to_dict() == {
        "cigs": 0,
        "brand": 0,
        "age": 1,
        "smoker": 0,
    }
    for table in imp:
        smokes = table.smoker == "yes"
        assert ((table.cigs > 0) == smokes).all()
        assert ((table.brand != "none") == smokes).all()
        known = data.cigs.isna() & (data.smoker == "yes")
        assert (table.cigs - cigs)[known].abs().mean() < 1.6


def test_only_if_warns_of_answers_that_contradict_it():
    data, _ = survey()
    data.loc[data.index[data.cigs > 0][:3], "smoker"] = "no"
    with pytest.warns(fcs.FcsWarning, match="'cigs' has an answer in 3 rows"):
        fcs.mice(data.drop(columns="brand"), only_if={"cigs": ("smoker == 'yes'", 0)}, seed=1)


@pytest.mark.parametrize("dtype", ["category", object, "boolean", float])
def test_an_observed_answer_settles_a_missing_condition(dtype):
    rng = np.random.default_rng(1)
    smokes = rng.random(2000) < 0.3
    cigs = smokes * (1.0 + rng.poisson(12, 2000))
    is_text = dtype in ("category", object)
    smoker = pd.Series(np.where(smokes, "yes", "no") if is_text else smokes).astype(dtype)
    data = pd.DataFrame({"x": rng.normal(size=2000), "smoker": smoker, "cigs": cigs})
    data = data.mask((rng.random(data.shape) < 0.2) & [False, True, True])
    only_if = {"cigs": ("smoker == 'yes'" if is_text else "smoker == 1", 0)}
    imp = fcs.mice(data, only_if=only_if, seed=1)
    for table in (*imp, imp.impute(data, seed=1).complete(1)):
        is_smoker = (table.smoker == ("yes" if is_text else 1)).to_numpy(bool)
        np.testing.assert_array_equal(is_smoker, table.cigs > 0)
    among_smokers = imp.with_(fcs.lm("cigs ~ 1", subset=only_if["cigs"][0])).pool().summary()
    assert among_smokers["estimate"].item() == pytest.approx(cigs[smokes].mean(), abs=0.3)


def test_a_zero_that_smokers_give_too_settles_nothing():
    data, _ = survey()
    data.loc[data.index[data.cigs > 0][:60], "cigs"] = 0
    data.loc[data.index[data.cigs == 0][:40], "smoker"] = None
    with pytest.warns(fcs.FcsWarning, match="'cigs' has an answer in 40 rows"):
        imp = fcs.mice(data.drop(columns="brand"), only_if={"cigs": ("smoker == 'yes'", 0)}, seed=1)
    assert set(imp.complete(1).smoker[data.smoker.isna() & (data.cigs == 0)]) == {"no", "yes"}


def test_norm_fits_and_draws_from_the_truncated_model():
    rng = np.random.default_rng(1)
    x = rng.normal(size=60_000)
    truth = pd.Series(stats.truncnorm(-x, np.inf, x).rvs(random_state=rng))
    data = pd.DataFrame({"x": x, "y": truth.mask(rng.random(60_000) < stats.norm.cdf(-x))})
    for method in ("norm", "norm.boot", "norm.nob"):
        cells = fcs.mice(data, method=method, bounds={"y": (0, None)}, seed=1, maxit=1, m=3).imp[
            "y"
        ]
        assert cells.min(axis=None) > 0
        assert cells.mean(axis=None) == pytest.approx(truth[cells.index].mean(), abs=0.015)
        assert stats.ks_2samp(cells[1], truth[cells.index]).statistic < 0.02


def test_bounded_norm_survives_data_more_skewed_than_its_model():
    truth = np.exp(TRUTH)
    imp = fcs.mice(DATA.assign(y=np.exp(DATA.y)), method="norm", bounds={"y": (0, None)}, seed=1)
    assert imp.imp["y"].min(axis=None) > 0
    assert imp.imp["y"].mean(axis=None) == pytest.approx(truth[DATA.y.isna()].mean(), rel=0.35)


@pytest.mark.parametrize("method", ["pmm", "sample"])
def test_donors_are_restricted_not_clipped(method):
    cells = fcs.mice(DATA, method=method, bounds={"y": (-0.5, 1)}, seed=1).imp["y"].to_numpy()
    assert set(cells.ravel()) <= set(DATA.y[DATA.y.between(-0.5, 1)])
    assert len(set(cells.ravel())) > 40


@pytest.mark.parametrize("method", ["pmm", "norm"])
@pytest.mark.parametrize("as_dates", [False, True])
def test_columns_that_bound_each_other_stay_in_order(method, as_dates):
    start = DATA.x.clip(-2, 1)
    end = start + TRUTH.abs() + 0.01
    data = pd.DataFrame({"end": punch(end, 0.3, 1), "start": punch(start, 0.3, 2), "z": DATA.z})
    if as_dates:
        for label in ("start", "end"):
            data[label] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data[label], unit="D")
    both = quiet(data, method=method, bounds={"end": ("start", None), "start": (None, "end")})
    assert all((table.end >= table.start).all() for table in both)
    one = quiet(data, method=method, bounds={"end": ("start", None)})
    assert all((table.end >= table.start)[data.end.isna()].all() for table in one)


@pytest.mark.parametrize(
    "convert",
    [lambda y: y.astype("float32"), lambda y: y.dropna().map("{:.1f}".format).map(Decimal)],
)
def test_rounding_to_the_dtype_stays_within_bounds(convert):
    data = DATA.assign(y=convert(DATA.y + 1e6))
    cells = (
        quiet(data, method="norm", bounds={"y": (1e6 + 0.01, 1e6 + 0.99)}).imp["y"].astype(float)
    )
    assert 1e6 + 0.01 <= cells.min(axis=None) < cells.max(axis=None) <= 1e6 + 0.99


def test_bounds_keep_an_unsigned_column_in_range_from_the_start():
    data = DATA.assign(count=(2 * DATA.y).round().clip(0).astype("UInt8"))
    assert_faithful(quiet(data, method="norm", bounds={"count": (0, None)}), data)


def test_by_fits_each_group_on_its_own():
    arm = np.where(DATA.index % 2, "a", "b")
    truth = TRUTH * np.where(arm == "a", 1, -1)
    data = DATA.assign(y=truth.mask(DATA.y.isna()), arm=arm)
    imp = fcs.mice(data, by="arm", seed=1)
    assert accuracy(imp, "y", truth) > 0.7 > 0.3 > accuracy(fcs.mice(data, seed=1), "y", truth)
    for _, group in imp.complete().groupby("arm"):
        assert set(group.y) == set(data.y[group.index].dropna())
    data = mixed().assign(site=np.arange(300) % 2, wave=np.arange(300) // 150)
    assert_faithful(quiet(data, by=["site", "wave"]), data)


@pytest.mark.parametrize("method", ["norm", "norm.predict", "mean", "pmm", "sample", "logreg"])
def test_weights_shift_the_model_and_their_scale_does_not(method):
    rng = np.random.default_rng(2)
    heavy = np.arange(3000) % 2 == 0
    truth = pd.Series(rng.random(3000) < np.where(heavy, 0.8, 0.2), dtype=float)
    data = pd.DataFrame({"x": rng.normal(size=3000), "y": punch(truth, 0.3)})
    weights = np.where(heavy, 9.0, 1.0)
    one, other = (
        quiet(data, method=method, weights=w, m=10).imp["y"] for w in (weights, weights * 1e6 / 7)
    )
    # Among five donors, the heavy ones cannot quite get their nine tenths.
    assert one.mean(axis=None) == pytest.approx(0.74, abs=0.06 if method == "pmm" else 0.03)
    np.testing.assert_allclose(one, other, atol=1e-8)


def test_weighted_draws_have_the_sandwich_variance():
    rng = np.random.default_rng(3)
    y, weights = pd.Series(rng.normal(size=4200)), rng.lognormal(0, 0.8, 4200)
    data = pd.DataFrame({"y": y.mask(y.index >= 200)})
    means = fcs.mice(data, 400, "norm", weights=weights, maxit=1, seed=1).imp["y"].mean()
    share, residuals = (
        weights[:200] / weights[:200].sum(),
        y[:200] - np.average(y[:200], weights=weights[:200]),
    )
    assert means.var() == pytest.approx(((share * residuals) ** 2).sum() + 1 / 4000, rel=0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"only_if": {"y": "x > 0"}}, "must be a pair"),
        ({"only_if": {"y": ("x > 0", None)}}, "needs one value"),
        ({"only_if": {"y": ("x", 0)}}, "true or false"),
        ({"only_if": {"y": ("y > 0", 0)}}, "defined by itself"),
        ({"only_if": {"kind": ("x > 0", "none")}}, "no category 'none'"),
        ({"bounds": {"y": (1, 0)}}, "leave no value"),
        ({"bounds": {"y": (90, None)}}, "'y' has 100% of its observed values outside its"),
        ({"bounds": {"y": ("xx", None)}}, "Did you mean 'x'"),
        ({"bounds": {"y": ("kind", None)}}, "'kind' cannot bound 'y'"),
        ({"bounds": {"kind": (0, 1)}}, "'kind' is categorical"),
        ({"bounds": {"y": ("x", 0)}, "method": {"y": "norm"}}, "'y' leave no value in row"),
        (
            {"only_if": {"count": ("y > 0", 0)}, "bounds": {"y": (None, "count")}},
            "'count' cannot bound 'y', which helps to determine it",
        ),
        ({"weights": np.ones((300, 1))}, "one number for each row"),
        ({"by": "flag"}, "'flag' divides the rows"),
        ({"by": "x"}, "no observed value in group x="),
        ({"weights": "x"}, "not negative"),
        ({"weights": np.zeros(300)}, "all zero"),
        ({"weights": np.ones(300), "method": {"y": lambda y, x, new, rng: 0}}, "honour weights"),
    ],
)
def test_bad_constraints(arguments, message):
    with pytest.raises(fcs.FcsError, match=message):
        quiet(mixed(), **arguments)


def standard_normal(y, x, x_new, rng):
    return rng.standard_normal(len(x_new))


@pytest.mark.filterwarnings("ignore:.*of its draws outside the bounds")
def test_any_method_meets_bounds_by_redrawing():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"least": np.tile([-1.0, 0.5], 3000), "y": rng.uniform(0.5, 2, 6000)})
    data.loc[200:, "y"] = np.nan
    how = {"method": {"y": standard_normal}, "bounds": {"y": ("least", 2)}, "maxit": 1, "seed": 1}
    drawn = fcs.mice(data, 3, **how).imp["y"]
    for least, own in drawn.groupby(data["least"]):
        assert stats.kstest(own.to_numpy().ravel(), stats.truncnorm(least, 2).cdf).pvalue > 0.01
    assert fcs.mice(data, 1, **how).imp["y"][1].equals(drawn[1])


@pytest.mark.filterwarnings("ignore:.*of its draws outside the bounds")
def test_redrawn_bounds_hold_for_new_rows_and_under_sensitivity():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=300), "y": rng.uniform(0, 1, 300)})
    data.loc[::3, "y"] = np.nan
    with pytest.warns(
        fcs.FcsWarning, match="'y' has a model that puts over 5% of its draws outside"
    ):
        imp = fcs.mice(data, method={"y": "lasso.norm"}, bounds={"y": (0, 1)}, maxit=2, seed=1)
    for drawn in (imp.imp["y"], imp.impute(data, seed=1).imp["y"]):
        assert ((drawn > 0) & (drawn < 1)).all(axis=None)
    unmoved = fcs.sensitivity(imp, fcs.lm("y ~ 1"), "y", [0, 0.1]).table["estimate"].iloc[0]
    assert unmoved == pytest.approx(imp.complete("long")["y"].mean(), abs=1e-12)


@pytest.mark.parametrize(
    ("method", "limit"), [(standard_normal, 19.5), (lambda y, x, new, rng: np.ones(len(new)), 20)]
)
def test_a_cell_that_no_redraw_brings_within_bounds_is_told(method, limit):
    data = pd.DataFrame({"x": np.arange(40.0) % 7, "y": 20 + np.arange(40.0)})
    data.loc[::10, "y"] = np.nan
    with pytest.warns(fcs.FcsWarning, match="'y' has cells .* set to the nearer limit"):
        imp = fcs.mice(data, method={"y": method}, bounds={"y": (19.5, None)}, seed=1)
    assert (imp.imp["y"] == limit).all(axis=None)
    assert len(imp.logged_events) == imp.m * imp.iteration


def test_a_cluster_level_method_takes_no_bounds():
    data = pd.DataFrame({"g": np.arange(40) // 2, "y": (np.arange(40.0) // 2) % 7})
    data.loc[:5, "y"] = np.nan
    codes = pd.DataFrame([[0, 0], [-2, 0]], data.columns, data.columns)
    with pytest.raises(fcs.FcsValueError, match="cannot honour bounds"):
        fcs.mice(data, 2, {"y": "2lonly.norm"}, codes, bounds={"y": (0, 9)})
