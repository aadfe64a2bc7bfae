"""`MiceImputer` among scikit-learn's own tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import estimator_checks
from support.cases import base, mixed, unwarned

import fcs
from fcs.methods.matching import _PENALTIES, _ridge


@pytest.mark.parametrize("point", [False, True])
def test_estimator_checks(point):
    with unwarned():
        estimator_checks.check_estimator(fcs.MiceImputer(point=point, maxit=1), on_skip=None)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
    ],
)
def test_further_checks(check):
    getattr(estimator_checks, check)("MiceImputer", fcs.MiceImputer())


@pytest.mark.parametrize("point", [False, True])
def test_transform_is_impute_without_the_mids(point):
    imputer, new = fcs.MiceImputer(point=point, random_state=1).fit(base()[0]), base(seed=1)[0]
    for given in (new, new.iloc[:, ::-1], new.astype("Float64"), new.astype(object)):
        expected = imputer.mids_.impute(new, seed=1, point=point).complete()
        assert np.array_equal(imputer.transform(given), expected)
    assert new["y"].isna().sum() == 60


def test_rows_of_an_array_are_the_same_alone_and_after_pickling():
    new = base(20, seed=1)[0].to_numpy()
    imputer = fcs.MiceImputer("norm", random_state=1).fit(base()[0].to_numpy())
    whole = imputer.transform(new)
    assert np.isnan(new).sum() == 6
    assert np.array_equal(np.vstack([imputer.transform(row[None]) for row in new]), whole)
    assert np.array_equal(pickle.loads(pickle.dumps(imputer)).transform(new), whole)
    assert np.array_equal(clone(imputer).fit(base()[0].to_numpy()).transform(new), whole)


def test_without_a_random_state_every_call_draws_anew():
    imputer, new = fcs.MiceImputer("norm").fit(base()[0]), base(seed=1)[0]
    assert not np.array_equal(imputer.transform(new), imputer.transform(new))


def test_categories_in_a_pipeline():
    encoder = make_column_transformer(
        (OneHotEncoder(), ["flag", "kind", "grade"]), remainder="passthrough"
    )
    model = make_pipeline(fcs.MiceImputer(random_state=1), encoder, LinearRegression())
    data = mixed()
    assert cross_val_score(model, data.drop(columns="x"), data["x"], cv=3).min() > 0.6


def test_set_output_keeps_labels_index_and_categories():
    data = mixed().set_axis(range(600, 0, -2))
    imputer = fcs.MiceImputer(random_state=1).set_output(transform="pandas").fit(data)
    table = imputer.transform(data.iloc[:9, ::-1])
    assert table.notna().all(axis=None)
    assert table.index.equals(data.index[:9])
    assert table.dtypes.equals(data.dtypes)
    assert imputer.get_feature_names_out().tolist() == list(data)


def test_polars():
    polars = pytest.importorskip("polars")
    pytest.importorskip("pyarrow")
    data = polars.from_pandas(mixed())
    imputer = fcs.MiceImputer(random_state=1).set_output(transform="polars")
    table = imputer.fit(data).transform(data.select(data.columns[::-1]))
    assert table.schema == data.schema
    assert not table.null_count().to_numpy().any()


def test_bad_input():
    data = base()[0]
    imputer = fcs.MiceImputer().fit(data)
    with pytest.raises(ValueError, match="feature names should match"):
        imputer.transform(data.rename(columns={"x": "w"}))
    with pytest.raises(fcs.FcsValueError, match="'x' is infinite"):
        imputer.transform(data.assign(x=np.inf))
    with pytest.raises(fcs.FcsValueError, match="options holds 'seed'"):
        fcs.MiceImputer(options={"seed": 1}).fit(data)
    with unwarned(), pytest.raises(fcs.FcsValueError, match="cannot impute new rows"):
        fcs.MiceImputer("ri", maxit=1).fit(data)


@pytest.mark.filterwarnings("ignore:.*Early stopping")
@pytest.mark.parametrize("is_curved", [False, True])
def test_point_predictions_err_less_than_iterative_imputers(is_curved):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(900, 6)) + rng.normal(size=(900, 1))
    if is_curved:
        truth[:, 0] += truth[:, 1] * truth[:, 2]
    data = np.where(rng.random(truth.shape) < 0.3, np.nan, truth)
    ours, theirs = (
        np.square(imputer.fit(data[:600]).transform(data[600:]) - truth[600:]).sum()
        for imputer in (fcs.MiceImputer(point=True, random_state=1), IterativeImputer())
    )
    assert ours < theirs


def test_ridge_picks_the_penalty_that_refitting_without_each_row_would():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(15, 4))
    y = x[:, 0] + rng.normal(size=15)
    design = np.column_stack([np.ones(15), x])

    def fit(rows, penalty):
        matrix = design[rows].T @ design[rows] + 15 * penalty * np.diag([0, *x.var(axis=0)])
        return np.linalg.solve(matrix, design[rows].T @ y[rows])

    def error(penalty):
        return sum((y[i] - design[i] @ fit(np.arange(15) != i, penalty)) ** 2 for i in range(15))

    assert np.allclose(_ridge(x, y, np.ones(15))[0], fit(slice(None), min(_PENALTIES, key=error)))


def test_labels_that_are_not_text():
    data = base()[0].set_axis([7, 3, 5], axis=1)
    imputer = fcs.MiceImputer(random_state=1).fit(data)
    assert np.array_equal(imputer.transform(data[[5, 7, 3]]), imputer.transform(data))
    with pytest.raises(fcs.FcsValueError, match="but fit had 7, 3, 5"):
        imputer.transform(pd.DataFrame(data.to_numpy()))
