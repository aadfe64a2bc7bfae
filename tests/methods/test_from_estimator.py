import pickle

import numpy as np
import pandas as pd
import pytest

import fcs

pytest.importorskip("sklearn")

from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression, PoissonRegressor, RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.multiclass import OutputCodeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor


def table(n, make, n_observed=None, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.standard_normal((2, n))
    full = pd.DataFrame({"x": x, "z": z, "y": make(x, z, rng)})
    return full, full.assign(y=full["y"].where(full.index < (n_observed or n // 2)))


def draws(data, estimator, m=2, seed=1, **options):
    method = fcs.from_estimator(estimator)
    return fcs.mice(data, m, method, maxit=1, seed=seed, **options).imp["y"]


def linear(x, z, rng):
    return x + rng.standard_normal(len(x))


@pytest.mark.parametrize(
    "estimator",
    [DecisionTreeRegressor(max_features=1), KNeighborsRegressor(), GaussianNB()],
    ids=repr,
)
def test_an_estimator_conforms(estimator):
    assert "proper" in fcs.testing.check_method(fcs.from_estimator(estimator))


def test_a_pipeline_recovers_an_interaction():
    full, data = table(1000, lambda x, z, rng: x * z + 0.3 * rng.standard_normal(len(x)))
    drawn = draws(data, make_pipeline(PolynomialFeatures(), LinearRegression()))
    assert drawn.corrwith(full["y"]).min() > 0.8


def test_a_noisy_estimator_keeps_the_true_slope():
    full, data = table(4000, linear)
    drawn = draws(data, DecisionTreeRegressor(), m=4).mean(axis=1)
    assert np.polyfit(full["x"][drawn.index], drawn, 1)[0] == pytest.approx(1, abs=0.08)


def test_an_overfitted_estimator_does_not_make_the_chains_agree():
    # A full tree reproduces its training values, so in-sample matching would copy the neighbour.
    full, data = table(4000, lambda x, z, rng: rng.standard_normal(len(x)))
    drawn = draws(data, DecisionTreeRegressor(), m=4)
    assert np.abs(np.corrcoef(drawn.T)[np.triu_indices(4, 1)]).max() < 0.08
    assert drawn.std().mean() == pytest.approx(full["y"].std(), abs=0.06)


def test_the_chains_vary_as_the_posterior_does():
    _, data = table(3100, lambda x, z, rng: 0.3 * x + rng.standard_normal(len(x)), 100)
    means = draws(data, LinearRegression(), m=300).mean()
    norm = fcs.mice(data, 300, "norm", maxit=1, seed=1).imp["y"].mean()
    assert 0.75 < means.var() / norm.var() < 1.5


@pytest.mark.parametrize(
    "estimator",
    [GaussianNB(), DecisionTreeClassifier(), RidgeClassifier(), OutputCodeClassifier(GaussianNB())],
    ids=repr,
)
def test_levels_keep_their_shares(estimator):
    shares = [0.45, 0.1, 0.3, 0.15]
    _, data = table(4000, lambda x, z, rng: rng.choice(list("abcd"), len(x), p=shares))
    drawn = draws(data, estimator, m=24).stack().value_counts(normalize=True).sort_index()
    observed = data["y"].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(drawn, observed, atol=0.02)


def test_a_step_function_is_recovered_and_a_lone_level_stays_possible():
    full, data = table(600, lambda x, z, rng: np.array(list("abc"))[np.digitize(x, [-0.5, 0.5])])
    data.loc[0, "y"] = "lone"
    drawn = draws(data, DecisionTreeClassifier(), m=20)
    assert drawn.eq(full["y"][drawn.index], axis=0).mean(axis=None) > 0.93
    assert (drawn == "lone").any(axis=None)


def test_nested_estimators_and_splitters_are_seeded_and_the_original_is_untouched():
    _, data = table(200, linear)
    tree = make_pipeline(StandardScaler(), ExtraTreeRegressor())
    search = GridSearchCV(
        tree, {"extratreeregressor__max_depth": [2, 3]}, cv=KFold(2, shuffle=True)
    )
    before = np.random.get_state()  # noqa: NPY002
    assert draws(data, search).equals(draws(data, search))
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002
    assert not hasattr(search, "best_params_")
    assert search.cv.random_state is tree[-1].random_state is None


def test_an_estimator_may_see_the_users_units():
    full, data = table(400, lambda x, z, rng: rng.poisson(np.exp(1 + x)).astype(float))
    with pytest.raises(fcs.FcsValueError, match=r"'PoissonRegressor' of column 'y'"):
        draws(data, PoissonRegressor())
    drawn = draws(data, PoissonRegressor(alpha=0), m=30, standardise=False)
    true_means = np.exp(1 + full["x"][drawn.index])
    assert drawn.mean(axis=1).rank().corr(true_means.rank()) > 0.9


def test_too_few_rows_for_the_estimator_are_warned_of():
    with pytest.warns(fcs.FcsWarning, match="'y' has too few observed values"):
        assert draws(table(16, linear)[1], KNeighborsRegressor()).notna().all(axis=None)


def test_bounds_reach_a_lone_donor_in_either_half():
    _, data = table(100, linear)
    top = data["y"].max()
    data["least"] = np.where(data["y"].isna(), top, -9)
    drawn = draws(data, LinearRegression(), m=8, bounds={"y": ("least", None)})
    assert (drawn == top).all(axis=None)


def test_a_run_can_be_pickled_and_continued():
    imp = fcs.mice(table(100, linear)[1], 2, fcs.from_estimator(LinearRegression()), seed=1)
    assert pickle.loads(pickle.dumps(imp)).iterate().imp["y"].equals(imp.iterate().imp["y"])


@pytest.mark.parametrize("given", [LinearRegression, StandardScaler(), KMeans(), "ridge"], ids=repr)
def test_other_things_are_refused(given):
    with pytest.raises(fcs.FcsTypeError, match="from_estimator needs"):
        fcs.from_estimator(given)
