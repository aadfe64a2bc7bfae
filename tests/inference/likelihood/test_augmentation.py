import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fcs
from fcs.inference.likelihood.augmentation_kernels import draw_gaps


def test_kernel_draws_from_the_conditional_normal():
    rng = np.random.default_rng(0)
    mean, covariance = rng.normal(size=5), np.cov(rng.normal(size=(5, 9)))
    gaps, row = np.array([1, 0, 1, 1, 0], bool), rng.normal(size=5)
    table, noise, moments = np.tile(row, (4, 1)), np.eye(4, 3, -1).ravel(), np.zeros((2, 5))
    draw_gaps(mean, np.linalg.inv(covariance), gaps[None], np.array([0, 4]), noise, table, moments)
    slopes = covariance[gaps][:, ~gaps] @ np.linalg.inv(covariance[~gaps][:, ~gaps])
    assert_allclose(table[0, gaps], mean[gaps] + slopes @ (row - mean)[~gaps])
    root = (table[1:] - table[0])[:, gaps]
    assert_allclose(root.T @ root, (covariance[gaps] - slopes @ covariance[~gaps])[:, gaps])
    assert_allclose(moments, [table.sum(axis=0) * gaps, np.square(table).sum(axis=0) * gaps])


def test_one_incomplete_column_has_the_posterior_of_least_squares(base):
    data = base[["y", "z", "g"]].head(25)
    imp = fcs.data_augmentation(data, m=1, draws=4000, seed=1)
    (i, j), covariances = np.triu_indices(4), np.empty((4000, 4, 4))
    covariances[:, i, j] = covariances[:, j, i] = imp.posterior.draws.filter(like="cov(")
    fit = fcs.lm("y ~ z + g")(data)
    assert np.linalg.inv(covariances)[:, -1, -1].mean() == pytest.approx(fit.sigma**-2, rel=0.04)


def test_conjugate_prior_gives_the_conjugate_posterior(base):
    data = base[["x", "z"]].dropna().head(12) * [10, 1]
    mean, scale = pd.Series({"z": 2.0, "x": -5.0}), np.array([[300.0, 20], [20, 6]])
    prior = {"mean": mean, "count": 4, "df": 6, "scale": scale}
    got = fcs.data_augmentation(data, m=1, prior=prior, draws=4000, seed=1).posterior.summary()
    gap = (data.mean() - mean)[["x", "z"]].to_numpy()
    products = scale + 11 * data.cov().to_numpy() + 3 * np.outer(gap, gap)
    expected = [*(data.mean() - gap / 4), *products[np.triu_indices(2)] / (12 + 6 - 3)]
    assert (abs(got.estimate - expected) < 4 * got["std.error"] / np.sqrt(4000)).all()
    assert got["std.error"].iloc[0] == pytest.approx(np.sqrt(expected[2] / 16), rel=0.05)


def test_pooling_agrees_with_maximum_likelihood(base):
    pooled = fcs.data_augmentation(base, m=60, seed=1).with_(fcs.lm("y ~ x + z")).pool().summary()
    exact = fcs.em(base).regression("y ~ x + z").summary()
    assert_allclose(pooled.estimate, exact.estimate, atol=0.02)
    assert_allclose(pooled["std.error"], exact["std.error"], rtol=0.15)


def test_keeps_the_table_and_sets_aside_what_tells_nothing(base):
    data = base.assign(
        x=(base.x * 100).round().astype("Int64"),
        y=base.y.astype("float32"),
        when=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(base.x.shift(), "D"),
        copy=base.z * 2,
        same=np.where(base.z > 0, 7.0, np.nan),
        name=base.index.astype(str) + "k",
    ).set_axis(list("ab") * 100)
    before, imp = data.copy(), fcs.data_augmentation(data, m=3, seed=1)
    done = imp.complete(2)
    pd.testing.assert_frame_equal(data, before)
    pd.testing.assert_frame_equal(done.mask(data.isna()), data)
    assert done.notna().all(axis=None)
    assert (done.same == 7).all()
    assert set(imp.logged_events.dep) == {"copy", "same", "name"}
    assert_allclose(imp.chain_mean.y.loc[imp.iteration], imp.imp["y"].mean(), atol=1e-5)
    assert_allclose(imp.chain_var.y.loc[imp.iteration], imp.imp["y"].var(), rtol=1e-4)
    with pytest.raises(fcs.FcsValueError, match="drawn by data_augmentation"):
        imp.iterate()


def test_a_chain_depends_on_neither_m_nor_threads(base, monkeypatch):
    one = fcs.data_augmentation(base, m=2, seed=4, n_jobs=1)
    monkeypatch.setattr("fcs.inference.likelihood.augmentation._THREADED_CELLS", 0)
    assert fcs.data_augmentation(base, m=3, seed=4, n_jobs=2).complete(2).equals(one.complete(2))


def test_burn_in_follows_the_rate(base):
    sparse = base[["x", "z"]].assign(x=base.x.where(base.index < 14))
    imp = fcs.data_augmentation(sparse, m=1, seed=1)
    assert imp.rate > 0.93
    assert imp.rate**imp.burn_in <= 1e-4
    with pytest.warns(fcs.FcsWarning, match="burn_in=5 is too short"):
        fcs.data_augmentation(sparse, m=1, burn_in=5)


def test_a_ridge_rescues_a_singular_model(base):
    data = base.head(30).assign(w=lambda d: d.x.where(d.y.isna()))
    with pytest.raises(fcs.FcsValueError, match=r"together in 0 rows.*'ridge': 6"):
        fcs.data_augmentation(data)
    done = fcs.data_augmentation(data, m=1, prior={"ridge": 6}, seed=1).complete(1)
    assert done.w.abs().max() < 10


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d.assign(x=np.sign(d.x)), {}, "'x' is categorical"),
        (lambda d: d.assign(g=d.g.mask(d.z > 1)), {}, "'g' is categorical"),
        (lambda d: d.assign(w=np.nan), {}, "Nothing is observed in column 'w'"),
        (lambda d: d, {"prior": "flat"}, "prior must be"),
        (lambda d: d, {"prior": {"ridge": 0}}, "positive"),
        (lambda d: d, {"prior": {"mean": 0, "count": 1, "df": 9, "scale": 1}}, "for each of"),
        (lambda d: d, {"burnin": 3}, "burn_in"),
        (lambda d: d, {"m": 0}, "m must be"),
    ],
)
def test_refusals(base, change, options, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.data_augmentation(change(base), **options)
