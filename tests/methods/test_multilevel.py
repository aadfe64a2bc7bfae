"""The multilevel methods, against known truth and lme4."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import paths

import fcs

FIXTURES = paths.FIXTURES / "multilevel"
LINEAR = ["2l.norm", "2l.pan", "2l.lmer", "2l.pmm"]
LEVEL_2 = ["2lonly.norm", "2lonly.pmm"]


def clustered(n_clusters=40, size=8, intercept_sd=0.7, slope_sd=0.0, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(n_clusters), size))
    x, z, e = rng.normal(size=(3, len(g)))
    intercepts, slopes = rng.normal(size=(2, n_clusters))[:, g]
    y = intercept_sd * intercepts + (1 + slope_sd * slopes) * x + 0.5 * z + noise * e
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": y})


def suited(method, **options):
    """A table whose y suits `method`, and the cells to blank."""
    full = clustered(**options)
    if method.startswith("2lonly"):
        full["y"] = full.groupby("g").x.transform("mean") + 0.05 * np.sin(full.g)
        return full, (full.g % 3 == 0).to_numpy()
    if method == "2l.bin":
        full["y"] = (full.y > 0).astype(float)
    return full, share_of(full)


def share_of(full, share=0.3):
    return np.random.default_rng(1).random(len(full)) < share


def run(full, gaps, method, codes=None, *, m=3, maxit=2, seed=1, **options):
    data = full.assign(y=full.y.mask(gaps))
    matrix = fcs.make_predictor_matrix(data)
    for label, code in {"g": -2, **(codes or {})}.items():
        matrix.loc["y", label] = code
    return fcs.mice(
        data, m=m, maxit=maxit, method={"y": method}, predictor_matrix=matrix, seed=seed, **options
    )


def draws(*arguments, **options):
    return run(*arguments, **options).imp["y"].to_numpy(float)


def agreement(values, truth):
    return np.corrcoef(values.T, truth)[-1, :-1].mean()


def components(data):
    """Moment estimates of the intercept, slope and residual variances in balanced clusters."""
    rows = data.sort_values("g")
    n_clusters = rows.g.nunique()
    x = np.stack([np.ones(len(rows)), rows.x], axis=1).reshape(n_clusters, -1, 2)
    y = (rows.y - 0.5 * rows.z).to_numpy().reshape(n_clusters, -1, 1)
    inverse = np.linalg.inv(x.mT @ x)
    fits = inverse @ x.mT @ y
    residual = np.square(y - x @ fits).sum() / (y.size - 2 * n_clusters)
    return np.append(fits[..., 0].var(axis=0) - residual * inverse.mean(0).diagonal(), residual)


@pytest.mark.parametrize("method", LINEAR)
@pytest.mark.parametrize("intercept_sd", [0.0, 0.5, 1.5])
def test_the_intraclass_correlation_is_recovered(method, intercept_sd):
    full = clustered(300, 10, intercept_sd, noise=1.0)
    imp = run(full, share_of(full, 0.5), method)
    between, _, within = np.mean([components(one) for one in imp.complete("all")], axis=0)
    truth = components(full)
    assert between / (between + within) == pytest.approx(truth[0] / truth[::2].sum(), abs=0.04)


@pytest.mark.parametrize("method", LINEAR)
def test_a_random_slopes_variance_is_recovered(method):
    full = clustered(300, 16, slope_sd=0.6, noise=1.0)
    gaps = share_of(full, 0.5) | (full.g < 30)

    def estimate(code):
        imp = run(full, gaps, method, {"x": code}, m=5)
        return np.mean([components(one) for one in imp.complete("all")], axis=0)

    np.testing.assert_allclose(estimate(2), components(full), rtol=0.13)
    assert estimate(1)[1] < 0.15


@pytest.mark.parametrize("method", ["2l.norm", "2l.lmer", "2l.bin"])
def test_new_clusters_get_the_whole_variance_when_clusters_are_tiny(method):
    full = clustered(1500, 4, intercept_sd=1.0, noise=1.6)[["g", "y"]]
    if method == "2l.bin":
        full["y"] = (full.y > 0).astype(float)
    gaps = (full.g >= 1000).to_numpy()

    def covariance(y, g):
        by = pd.Series(y).groupby(g.to_numpy())
        return by.mean().var() - by.var().mean() / 4

    drawn = np.mean([covariance(y, full.g[gaps]) for y in draws(full, gaps, method, m=6).T])
    assert drawn == pytest.approx(covariance(full.y[~gaps].to_numpy(), full.g[~gaps]), rel=0.25)


@pytest.mark.parametrize(
    ("method", "column", "name", "limit"),
    [("2l.lmer", "y", "lmer", 0.1), ("2l.bin", "b", "glmer", 0.06)],
)
def test_draws_centre_on_the_predictions_of_lme4(method, column, name, limit):
    data = pd.read_csv(FIXTURES / "clustered.csv")
    reference = json.loads((FIXTURES / "reference.json").read_text())[name]
    full = data[["g", "x"]].assign(y=data[column])
    values = draws(full, full.y.isna(), method, {"x": 2}, m=150, maxit=1)
    assert np.abs(values.mean(axis=1) - reference["predicted"]).mean() < limit
    if name == "lmer":
        assert 1.03 < values.std(axis=1).mean() / reference["sigma"] < 1.17


def test_only_2l_norm_keeps_each_clusters_own_spread():
    full = clustered(40, 60, noise=0.0)
    wide = (full.g % 2 == 0).to_numpy()
    signal = full.y.to_numpy().copy()
    full["y"] += np.where(wide, 2.0, 0.5) * np.random.default_rng(2).normal(size=len(full))
    gaps = share_of(full)
    for method, ratio in [("2l.norm", 4.0), ("2l.pan", 1.0)]:
        errors = draws(full, gaps, method) - signal[gaps, None]
        assert errors[wide[gaps]].std() / errors[~wide[gaps]].std() == pytest.approx(ratio, rel=0.2)


def test_code_3_adds_the_cluster_mean():
    full = clustered(100, 6, intercept_sd=0.0, noise=0.2)
    full["y"] += 4 * full.groupby("g").x.transform("mean")
    gaps = (full.g < 30).to_numpy()
    assert agreement(draws(full, gaps, "2l.pan", {"x": 3}), full.y[gaps]) > 0.98
    assert agreement(draws(full, gaps, "2l.pan"), full.y[gaps]) < 0.7


def test_groupcenter_slope_puts_random_slopes_on_deviations():
    full = clustered(100, 12)
    deviations = full.x - full.groupby("g").x.transform("mean")
    full["y"] = np.cos(full.g) * deviations + 0.1 * np.random.default_rng(2).normal(size=len(full))
    full["x"] = 100 * (deviations + 5 * np.sin(full.g))
    gaps = (full.g < 30).to_numpy()

    def spread_of_cluster_means(centred):
        values = draws(full, gaps, "2l.pan", {"x": 4, "z": 3}, groupcenter_slope=centred)
        return pd.DataFrame(values).groupby(full.g[gaps].to_numpy()).mean().std().mean()

    # Every cluster's true mean is zero, which only the centred model can express.
    assert spread_of_cluster_means(True) < 0.05
    assert spread_of_cluster_means(False) > 1


@pytest.mark.parametrize("method", [*LINEAR, "2l.bin", *LEVEL_2])
def test_units_and_redundancy_do_not_matter(method):
    full, gaps = suited(method)
    codes, factor = {"x": 2}, 1.0 if method == "2l.bin" else 1e-8
    plain = draws(full, gaps, method, codes)
    assert agreement(plain, full.y[gaps]) > (0.5 if method == "2l.bin" else 0.75)
    moved = full.assign(x=full.x * 1e12, z=full.z + 1e4, y=full.y * factor)
    np.testing.assert_allclose(draws(moved, gaps, method, codes) / factor, plain, atol=1e-4)
    redundant = full.assign(copy=-full.x, total=full.x + full.z)
    again = draws(redundant, gaps, method, codes | {"copy": 2})
    assert agreement(again, full.y[gaps]) > agreement(plain, full.y[gaps]) - 0.1


@pytest.mark.parametrize("method", ["2l.norm", "2l.pan"])
@pytest.mark.parametrize("intercept_sd", [0.0, 1.0])
def test_an_exact_fit_is_reproduced(method, intercept_sd):
    full = clustered(intercept_sd=intercept_sd, noise=0.0)
    gaps = share_of(full, 0.2)
    assert np.abs(draws(full, gaps, method).T - full.y[gaps].to_numpy()).max() < 0.005


@pytest.mark.parametrize("method", [*LINEAR, "2l.bin"])
@pytest.mark.parametrize("layout", ["singletons", "one cluster", "unbalanced", "one gap"])
def test_any_layout_of_clusters_works(method, layout):
    full, gaps = suited(method, intercept_sd=0.0)
    rows = np.arange(len(full))
    if layout == "one gap":
        gaps = rows == full.x.argmax()
        assert draws(full, gaps, method, {"x": 2}).min() > 0
        return
    g = {"singletons": rows, "one cluster": 0 * rows, "unbalanced": np.maximum(rows, 250)}[layout]
    values = draws(full.assign(g=[f"school {k}" for k in g]), gaps, method, {"x": 2})
    assert agreement(values, full.y[gaps]) > (0.45 if method == "2l.bin" else 0.7)


@pytest.mark.parametrize("method", [*LINEAR, "2l.bin"])
@pytest.mark.parametrize(("n_observed", "width"), [(2, 0), (3, 0), (21, 58)])
def test_few_rows_give_draws_on_the_targets_scale(method, n_observed, width):
    full, _ = suited(method, n_clusters=6, size=5)
    full = full.join(pd.DataFrame(np.random.default_rng(2).normal(size=(30, width))))
    order = np.argsort(full.y.to_numpy())
    gaps = ~np.isin(np.arange(30), order[np.linspace(0, 29, n_observed).astype(int)])
    with pytest.warns(fcs.FcsWarning):
        values = draws(full, gaps, method, {"x": 2}, m=30)
    assert 0.1 < np.median(values.std(axis=0)) / full.y.std() < 6


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
@pytest.mark.parametrize("method", ["2l.norm", "2l.pan"])
def test_a_level_unseen_in_training_gets_a_drawn_effect(method):
    full = clustered(noise=0.1)
    is_new = np.arange(len(full)) < 20
    values = draws(full.assign(arm=is_new), is_new | (full.index == 30), method, m=20)[:20]
    assert values.mean(axis=0).std() > 0.5


def test_2l_bin_copes_with_separation_and_rare_events():
    full = clustered(40, 20)
    gaps, step = share_of(full), full.assign(y=full.x > 0.3)
    values = draws(step.astype({"y": "boolean"}), gaps, "2l.bin")
    assert (step.y[gaps].to_numpy() == values.T).mean() > 0.96
    rare = full.assign(y=1.0 * (np.random.default_rng(2).random(800) < expit(full.y - 4.5)))
    assert draws(rare, gaps, "2l.bin", m=10).mean() == pytest.approx(rare.y[~gaps].mean(), rel=0.4)


def test_2l_pmm_copies_observed_values_within_bounds():
    full = clustered()
    gaps = share_of(full)
    values = draws(full, gaps, "2l.pmm", bounds={"y": (-1, None)})
    assert np.isin(values, full.y[~gaps]).all()
    assert values.min() >= -1
    grades = pd.qcut(full.y, 4, labels=["low", "fair", "good", "best"])
    filled = run(full.assign(y=grades), gaps, "2l.pmm").complete(1).y
    assert filled.dtype == grades.dtype
    assert np.corrcoef(filled.cat.codes[gaps], grades.cat.codes[gaps])[0, 1] > 0.65


@pytest.mark.parametrize("method", [*LINEAR, "2l.bin", *LEVEL_2])
def test_ignored_rows_do_not_train(method):
    full, gaps = suited(method)
    ignore = (full.g % 4 == 1).to_numpy()
    spoilt = full.assign(y=full.y.mask(ignore, 1 - full.y))
    expected = draws(full, gaps, method, ignore=ignore)
    np.testing.assert_array_equal(draws(spoilt, gaps, method, ignore=ignore), expected)


@pytest.mark.parametrize("method", ["2l.norm", "2l.pan", "2l.pmm", "2l.bin", *LEVEL_2])
def test_chains_are_reproducible(method):
    full, gaps = suited(method, n_clusters=24, size=5)
    full.loc[::7, "x"] = np.nan
    arguments = full, gaps, method, {"x": 4}
    many = draws(*arguments, m=17, maxit=3, n_jobs=2)
    for m in (1, 2, 5):
        np.testing.assert_array_equal(draws(*arguments, m=m, maxit=3, n_jobs=1), many[:, :m])
    continued = run(*arguments, m=2).iterate(1)
    np.testing.assert_array_equal(continued.imp["y"].to_numpy(float), many[:, :2])


@pytest.mark.parametrize("method", [*LEVEL_2, "2lonly.mean"])
@pytest.mark.filterwarnings("ignore:.*far from the rest")
def test_a_cluster_keeps_its_one_value(method):
    full, _ = suited(method, size=12)
    gaps = share_of(full)
    assert (full.y[gaps].to_numpy() == draws(full, gaps, method).T).all()
    row = np.flatnonzero(~gaps)[-1]
    full.loc[row, "y"] = 1.25
    with pytest.raises(fcs.FcsValueError, match=f"(?s)'y'.*{row} of one cluster hold .* 1.25"):
        run(full, gaps, method, **({"average": False} if method == "2lonly.mean" else {}))


@pytest.mark.parametrize("method", LEVEL_2)
def test_cluster_means_use_the_recipients_too(method):
    full, unseen = suited(method, n_clusters=150, size=12)
    gaps = unseen | full.g.duplicated().to_numpy()
    for filled in run(full, gaps, method).complete("all"):
        assert (filled.groupby("g").y.nunique() == 1).all()
        assert np.corrcoef(filled.y[unseen], full.y[unseen])[0, 1] > 0.95


@pytest.mark.parametrize("method", LEVEL_2)
def test_few_clusters_give_a_warning_however_many_rows_they_have(method):
    full, _ = suited(method, size=30)
    with pytest.warns(fcs.FcsWarning, match="'y' is imputed from only 3 clusters") as caught:
        run(full, (full.g > 2).to_numpy(), method)
    assert len(caught) == 1


def test_2lonly_pmm_imputes_categories():
    full, gaps = suited("2lonly.pmm", n_clusters=150)
    full["y"] = pd.cut(full.y, [-9, -0.2, 0.2, 9], labels=["town", "city", "farm"], ordered=False)
    assert (run(full, gaps, "2lonly.pmm").complete(1).y == full.y)[gaps].mean() > 0.75


def test_observed_clusters_that_where_asks_for_are_drawn_anew():
    full, _ = suited("2lonly.norm")
    where = pd.DataFrame(False, full.index, full.columns).assign(y=True)
    filled = run(full, np.zeros(len(full), bool), "2lonly.norm", where=where).complete(1)
    assert (filled.y != full.y).all()
    assert (filled.groupby("g").y.nunique() == 1).all()
    assert filled.y.corr(full.y) > 0.95


def test_2lonly_mean_averages_as_mice_does():
    full = pd.read_csv(FIXTURES / "clustered.csv")[["g", "x", "y"]]
    expected = json.loads((FIXTURES / "reference.json").read_text())["means"]
    found = draws(full, full.y.isna(), "2lonly.mean", average=True)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-7)


def test_2lonly_mean_takes_the_commonest_level_and_warns_of_empty_clusters():
    full = pd.DataFrame({"g": list("aaaabbccd"), "y": pd.Categorical(list("uvv-w-w--"))})
    with pytest.warns(fcs.FcsWarning, match="no observed value in 1 cluster"):
        imp = run(full, full.y == "-", "2lonly.mean", average=True)
    assert "".join(imp.complete(1).y) == "uvvvwwwww"


def test_options_are_checked_or_logged():
    full, gaps = suited("2l.pan")
    assert "paniter" in run(full, gaps, "2l.pan", paniter=500).logged_events.to_string()
    for method, option in [
        ("2l.lmer", {"intercept": False}),
        ("2l.pmm", {"donors": 0}),
        ("2lonly.pmm", {"matchtype": 3}),
    ]:
        with pytest.raises(fcs.FcsValueError, match=next(iter(option))):
            run(full, gaps, method, **option)


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
@pytest.mark.parametrize("method", ["2l.bin", *LINEAR, *LEVEL_2])
@pytest.mark.parametrize("case", ["rare", "own indicator", "by group"])
def test_a_number_that_is_constant_in_the_training_rows_is_left_out(method, case):
    full, gaps = suited(method, n_clusters=60)
    flag = gaps & (full.g == 3 if case == "rare" else full.g >= 0).to_numpy()
    options = {"m": 20, "maxit": 1}
    if case == "by group":  # The flag varies among the other group's training rows.
        full["half"], options["by"] = full.g % 2, "half"
        flag = np.where(full.half == 1, gaps, np.random.default_rng(0).random(len(full)) < 0.01)
    checked = (flag & ((full.g % 2 == 1) | (case != "by group")))[gaps]
    plain = draws(full, gaps, method, **options)[checked]
    codes = {"flag": 2} if case == "rare" and method not in LEVEL_2 else None
    flagged = draws(full.assign(flag=1.0 * flag), gaps, method, codes, **options)[checked]
    assert flagged.mean(axis=0).std() < 2 * plain.mean(axis=0).std()
    assert abs(flagged.mean() - plain.mean()) < 0.3 * full.y.std()


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
@pytest.mark.parametrize("method", LEVEL_2)
@pytest.mark.parametrize("unseen", ["a", "z"], ids=["reference", "last"])
def test_a_level_that_no_training_cluster_has_gets_an_effect_on_the_targets_scale(method, unseen):
    full, gaps = suited(method, n_clusters=60)
    # One cluster of the seen level has gaps too, or the column would only mark them.
    is_unseen = gaps & (full.g != full.g[gaps].iloc[0]).to_numpy()
    values = draws(full.assign(kind=np.where(is_unseen, unseen, "m")), gaps, method, m=30, maxit=1)
    assert 0.5 < values.mean(axis=0).std() / full.y.std() < 1.5
    assert method == "2lonly.norm" or np.isin(values, full.y[~gaps]).all()
