"""`cart` and `rf` through `fcs.mice`."""

import warnings

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs.kit import visit_arrays
from fcs.methods.trees import Cart, Rf

both = pytest.mark.parametrize("method", ["cart", "rf"])


def normals(n, p, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x"), rng


def base(n=200, p=2, noise=0.5, seed=0):
    data, rng = normals(n, p, seed)
    return data.assign(y=data.x0 + 0.5 * data.x1 + noise * rng.normal(size=n))


def run(data, method, **options):
    options = {"m": 5, "maxit": 1, "seed": 1, "print_flag": False, **options}
    return fcs.mice(data, method=method, **options)


def hidden(data, method, **options):
    """Hide three in ten of y, and return its (rows, m) imputations and (rows, 1) true values."""
    gaps = np.arange(len(data)) % 10 < 3
    imp = run(data.assign(y=data.y.mask(gaps)), method, **options)
    return imp.imp["y"].to_numpy(), data.y[gaps].to_numpy()[:, None]


def correlation(drawn, truth):
    return np.corrcoef(drawn.T, truth.T)[-1, :-1].mean()


def test_trees_recover_an_interaction_that_pmm_loses():
    data, rng = normals(3000, 4)
    product = (data.x0 * data.x1).to_numpy()
    data["y"] = product + 0.5 * rng.normal(size=3000)
    product = product[np.arange(3000) % 10 < 3]
    slopes = {
        method: np.polyfit(product, hidden(data, method, m=m)[0].mean(axis=1), 1)[0]
        for method, m in {"pmm": 60, "cart": 5, "rf": 5}.items()
    }
    assert abs(slopes["pmm"]) < 0.25
    assert min(slopes["cart"], slopes["rf"]) > 0.75


@both
@pytest.mark.parametrize("p", [2, 8])
def test_small_tables_are_imputed_well(method, p):
    assert np.mean([correlation(*hidden(base(p=p, seed=k), method)) for k in range(20)]) > 0.7


@both
def test_observed_values_come_back_whatever_the_units(method):
    data = base(1000, 8)
    drawn, truth = hidden(data, method)
    assert correlation(drawn, truth) > 0.7
    assert np.isin(drawn, np.setdiff1d(data.y, truth)).all()
    for factor in (1e-8, 1e12):
        np.testing.assert_array_equal(hidden(data * factor, method)[0], drawn * factor)
    np.testing.assert_array_equal(hidden(data.assign(x0=data.x0 + 1e9), method)[0], drawn)
    assert correlation(*hidden(data.assign(x0=-data.x0, copy=data.x1), method)) > 0.7


@both
def test_a_strong_predictor_is_found_among_many(method):
    data, rng = normals(1500, 100)
    assert (
        correlation(*hidden(data.assign(y=data.x7 + 0.03 * rng.normal(size=1500)), method)) > 0.98
    )


def test_mtry_is_honoured():
    data = base(p=20)
    assert correlation(*hidden(data, Rf(mtry=1))) < 0.4 < correlation(*hidden(data, Rf(mtry=20)))


@pytest.mark.parametrize("method", [Cart(cp=1), Cart(minbucket=100), Rf(nodesize=500)])
def test_options_that_forbid_every_split(method):
    assert abs(correlation(*hidden(base(), method))) < 0.2


def test_a_lone_donor_gives_its_own_value():
    data = base(noise=0).assign(y=lambda d: d.y + 1000.5)
    assert np.isin(hidden(data, "cart", minbucket=1, cp=0)[0], data.y).all()


@both
@pytest.mark.parametrize("n_levels", [2, 3, 60])
def test_a_class_that_is_a_step_function(method, n_levels):
    data, _ = normals(3000, 3)
    drawn, truth = hidden(data.assign(y=pd.qcut(data.x1, n_levels).astype(str)), method, m=2)
    assert (drawn == truth).mean() > (0.99 if n_levels < 60 else 0.9)


@both
def test_a_rare_class_keeps_its_share(method):
    data, rng = normals(6000, 4)
    data["y"] = pd.array(data.x0 + rng.logistic(size=6000) > 3, dtype="boolean")
    assert hidden(data, method)[0].mean() == pytest.approx(data.y.mean(), rel=0.15)


@both
def test_a_predictor_with_many_levels(method):
    data, rng = normals(2000, 2)
    group = rng.integers(40, size=2000)
    data["group"] = pd.Categorical(group)
    numbers = rng.normal(size=40)[group] + 0.3 * rng.normal(size=2000)
    assert correlation(*hidden(data.assign(y=numbers), method)) > 0.85
    levels = pd.Categorical(rng.permutation(40)[group], categories=range(41))
    drawn, truth = hidden(data.assign(y=levels), method, m=2)
    assert (drawn == truth).mean() > 0.95
    assert (drawn != 40).all()


@both
def test_a_level_seen_only_where_the_target_is_missing_varies_between_chains(method):
    group = np.arange(330) // 30
    data = pd.DataFrame({"group": pd.Categorical(group), "y": (group * 7 % 10).astype(float)})
    with pytest.warns(fcs.FcsWarning, match="never observed"):
        imp = run(data.assign(y=data.y.mask(group == 10)), method, m=20)
    assert imp.imp["y"].mean().std() > 1


@both
@pytest.mark.parametrize(("n_observed", "p"), [(1, 2), (2, 2), (3, 0), (30, 0), (30, 60)])
def test_few_rows_or_predictors(method, n_observed, p):
    data, rng = normals(n_observed + 1, p)
    data["y"] = np.append(rng.normal(size=n_observed), np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fcs.FcsWarning)
        assert np.isin(run(data, method).imp["y"], data.y).all()


@pytest.mark.parametrize("method", [Cart(), Rf()])
def test_a_mean_varies_between_imputations_as_its_posterior_does(method):
    """Without a draw of parameters, this variance would be a tenth as large."""
    rng = np.random.default_rng(5)
    x, y = np.arange(1100.0)[:, None] % 2, rng.normal(size=100)
    means = []
    for _ in range(300):
        training, recipients = visit_arrays(y, x[:100], x[100:], rng)
        means.append(method.impute(method.fit(training), recipients).mean())
    assert np.var(means) == pytest.approx(y.var() * (1 / 100 + 1 / 1000), rel=0.25)


@both
def test_sampling_weights_govern_the_donors(method):
    data, rng = normals(3000, 1)
    data["y"] = rng.integers(2, size=3000).astype(float)
    drawn, _ = hidden(data, method, weights=1 + 3 * data.y.to_numpy())
    assert drawn.mean() == pytest.approx(0.8, abs=0.04)


@both
def test_bounds(method):
    data = base(600)
    drawn, truth = hidden(data, method, bounds={"y": (-1, 1)})
    assert ((drawn >= -1) & (drawn <= 1)).all()
    assert correlation(drawn, truth) > 0.5
    highest = data.y[np.arange(600) % 10 >= 3].max()
    data["least"] = np.where(np.arange(600) % 10 < 3, highest, -9)
    assert (hidden(data, method, bounds={"y": ("least", 99)})[0] == highest).all()
    with pytest.raises(fcs.FcsError, match="'y'"):
        hidden(data, method, bounds={"y": (98, 99)})


@both
def test_chains_depend_on_neither_batch_nor_threads_nor_pauses(method):
    data = base(p=7).assign(group=lambda d: pd.qcut(d.y + d.x2, 4))
    data = data.mask(np.random.default_rng(6).random(data.shape) < [0.2, 0.2, *[0] * 5, 0.2, 0.2])
    expected = run(data, method, m=17, maxit=3, n_jobs=1)
    others = [run(data, method, m=m, maxit=3, n_jobs=2) for m in (1, 2, 5)]
    for imp in (*others, run(data, method, m=2, maxit=2).iterate(1)):
        pd.testing.assert_frame_equal(
            imp.complete(imp.m), expected.complete(imp.m), check_exact=True
        )


def test_rf_package_is_logged_and_changes_nothing():
    data = fcs.datasets.load("nhanes2")
    imp = run(data, "rf", rf_package="randomForest")
    assert imp.logged_events["out"].str.contains("rf_package").any()
    pd.testing.assert_frame_equal(imp.complete(1), run(data, "rf").complete(1))


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("cart", "minbucket", 0),
        ("cart", "cp", -1),
        ("cart", "cp", np.nan),
        ("rf", "ntree", 2.5),
        ("rf", "mtry", 0),
        ("rf", "nodesize", "5"),
        ("rf", "sample_fraction", 0),
        ("rf", "rf_package", "rangr"),
    ],
)
def test_bad_options_are_named(method, name, value):
    with pytest.raises(fcs.FcsError, match=name):
        hidden(base(), method, **{name: value})


@both
@pytest.mark.parametrize("outlier", [1e4, -1e9, 1e200])
@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
def test_one_outlier_in_the_target_leaves_the_other_rows_well_imputed(method, outlier):
    data = base(600, p=20)
    data.loc[5, "y"] = outlier
    drawn, truth = hidden(data, method)
    assert np.mean(drawn == outlier) < 0.01
    assert correlation(drawn.clip(-5, 5), truth) > 0.72


def test_an_outlier_does_not_hide_the_order_of_a_predictors_levels():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(60, size=600), rng.normal(size=60)
    data = pd.DataFrame({"g": pd.Categorical(codes), "y": effects[codes] + rng.normal(0, 0.2, 600)})
    data.loc[5, "y"] = 1e6
    with pytest.warns(fcs.FcsWarning):
        drawn, truth = hidden(data, "cart")
    assert correlation(drawn.clip(-4, 4), truth) > 0.8


def test_a_long_tail_does_not_prune_the_small_values():
    data = base(2000, noise=0.1)
    drawn, truth = hidden(data.assign(y=np.exp(3 * data.y)), "cart")
    is_small = truth[:, 0] < 1
    assert correlation(np.log(drawn[is_small]), np.log(truth[is_small])) > 0.85
