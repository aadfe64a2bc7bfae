"""What is particular to lrd, lda, the lasso methods and the special ones."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from support import paths

import fcs
from fcs.kit import RepeatedLogit, least_squares, visit_arrays
from fcs.methods import not_at_random
from fcs.methods.categorical import discriminants
from fcs.methods.dense import draw_logistic
from fcs.methods.lasso import LinearPath, LogisticPath
from fcs.methods.matching_variants import draw_donors, influences

R = json.loads((paths.FIXTURES / "methods_more/reference.json").read_text())
DATA = pd.DataFrame(R["data"])
X = DATA[["x", "z", "w"]].to_numpy()
DESIGN = np.column_stack([np.ones(len(X)), X])
GAPPY = DATA[["y", "x", "z"]].assign(y=DATA.y.mask(DATA.gone == 1))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def imputed(frame, method, m=3, **options):
    return fcs.mice(frame, method=method, m=m, maxit=1, seed=1, print_flag=False, **options).imp


@pytest.mark.parametrize(
    ("kind", "target", "name"), [(LinearPath, "y", "linear"), (LogisticPath, "b", "logistic")]
)
def test_the_lasso_path_is_that_of_glmnet(kind, target, name):
    path = kind(DATA[target].to_numpy(float), X, DATA.weight.to_numpy(), DATA.fold.to_numpy())
    for penalty, deviance, coefficients in zip(*R[name].values(), strict=True):
        # glmnet standardises anew for each fold.
        assert path.advance(penalty) / DATA.weight.sum() == pytest.approx(deviance, rel=3e-3)
        np.testing.assert_allclose(
            path.estimate, coefficients, atol=1e-4 if target == "y" else 0.01
        )


@pytest.mark.filterwarnings("ignore:.*observed values for:fcs.FcsWarning")
@pytest.mark.parametrize("method", ["lasso.norm", "lasso.select.norm"])
def test_the_lasso_finds_one_predictor_among_many(method, rng):
    frame = pd.DataFrame(rng.normal(size=(100, 120)))
    y = frame[7] + 0.3 * rng.normal(size=100)
    values = imputed(frame.assign(y=y.mask(frame.index < 40)), method)["y"]
    assert values.corrwith(y).min() > 0.75


def test_discriminants_are_those_of_mass(rng):
    sums = (DATA.g.to_numpy() == np.arange(3)[:, None]) @ DESIGN
    coefficients = discriminants(DESIGN.T @ DESIGN, sums, len(X) - 3, 0, rng)
    np.testing.assert_allclose(softmax(DESIGN[:10] @ coefficients.T, axis=1), R["lda"], atol=1e-6)


def test_lda_with_unused_and_rare_levels_and_a_separating_predictor(rng):
    side = rng.integers(2, size=200)
    y = pd.Categorical(np.where(side, "b", "a"), ["never", "b", "a", "once"])
    y[:80], y[100] = np.nan, "once"
    values = imputed(pd.DataFrame({"y": y, "side": side == 1}), "lda", m=10)["y"].to_numpy()
    assert set(values.ravel()) == {"a", "b", "once"}
    assert ((values == "b") == side[:80, None]).mean() > 0.95


def test_lrd_counts_the_error_of_the_few_donors_that_all_recipients_share(rng):
    x = np.append(np.linspace(-1, 1, 1000), np.zeros(500))
    y = np.append(x[:1000] + rng.normal(size=1000), np.full(500, np.nan))
    means = imputed(pd.DataFrame({"y": y, "x": x}), "lrd", m=60)["y"].mean()
    # The mean of ten residuals varies by 0.32, and β* and the draws alone would give 0.05.
    assert 0.15 < means.std() < 0.5


def test_lrd_extrapolates_with_the_local_spread(rng):
    x = np.linspace(0, 10, 2000)
    y = 2 * x + rng.normal(size=2000) * np.where(x < 3, 0.1, 1)
    gone = (x > 7) | (np.arange(2000) % 5 == 0)
    values = imputed(pd.DataFrame({"y": np.where(gone, np.nan, y), "x": x}), "lrd")["y"]
    errors = values.sub(2 * x[gone], axis=0)
    assert errors[x[gone] < 2.5].std().max() < 0.2
    assert errors[x[gone] > 7].std().between(0.8, 1.2).all()
    assert errors[x[gone] > 7].mean().abs().max() < 0.3


def test_influences_are_those_of_refitting(rng):
    training, _ = visit_arrays(DATA.y.to_numpy(), X, X[:1], rng)
    training = training.bootstrapped()
    fit, y, weights = least_squares(training), training.standard_y, training.weights[0]
    x = np.column_stack([np.ones(len(y)), training.dense(0)])
    found = fit.coefficients[0] - influences(fit, 0, x, weights, y - x @ fit.coefficients[0])
    for row in range(5):
        roots = np.sqrt(weights) * (np.arange(len(y)) != row)
        np.testing.assert_allclose(found[row], np.linalg.lstsq(x * roots[:, None], y * roots)[0])


def test_donors_are_drawn_by_weight_over_a_power_of_distance(rng):
    contrasts, weights = rng.normal(size=(4, 700)), rng.integers(1, 4, 700).astype(float)
    uniforms = rng.random(len(X))
    running = (weights * abs(DESIGN @ contrasts) ** -0.8).cumsum(axis=1)
    expected = (running < uniforms[:, None] * running[:, -1:]).sum(axis=1)
    pool = {"contrasts": contrasts, "weights": weights, "kappa": 0.8}
    np.testing.assert_array_equal(draw_donors(pool, DESIGN, uniforms), expected)


def test_midastouch_holds_no_matrix_of_all_distances(rng):
    frame = pd.DataFrame(rng.normal(size=(8000, 2)))
    frame.loc[:3999, 0] = np.nan
    imputed(GAPPY, "midastouch")
    tracemalloc.start()
    imputed(frame, "midastouch", m=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 / 2


def test_midastouch_uses_all_tied_donors_and_scores_levels(rng):
    group = rng.integers(2, size=2000)
    y = np.where(np.arange(2000) < 600, np.nan, group + rng.normal(size=2000))
    assert imputed(pd.DataFrame({"y": y, "g": group}), "midastouch")["y"].nunique().min() > 300
    level = pd.Series(pd.cut(DATA.x, [-9, -0.5, 0.5, 9], labels=list("bac")).astype(str))
    values = imputed(DATA[["x"]].assign(y=level.mask(level.index < 60)), "midastouch")["y"]
    assert values.eq(level[:60], axis=0).mean().min() > 0.85


@pytest.mark.parametrize("bend", [0.5, -0.5])
def test_quadratic_keeps_a_convex_or_concave_parabola(bend, rng):
    y = 1 + rng.normal(size=20_000)
    outcome = bend * (y + y**2) + rng.normal(size=20_000)
    frame = pd.DataFrame({"y": np.where(np.arange(20_000) < 10_000, np.nan, y), "o": outcome})
    for values in imputed(frame, "quadratic", quad_outcome="o")["y"].to_numpy().T:
        assert values.mean() == pytest.approx(1, abs=0.12)
        np.testing.assert_allclose(np.polyfit(values, outcome[:10_000], 2)[:2], bend, atol=0.12)


def test_ri_warns_and_is_unbiased_where_values_are_missing_at_random(rng):
    x = rng.normal(size=4000)
    y, gone = x + rng.normal(size=4000), rng.random(4000) < expit(x - 1)
    frame = pd.DataFrame({"y": np.where(gone, np.nan, y), "x": x})
    with pytest.warns(fcs.FcsWarning, match="hardly determine"):
        values = imputed(frame, "ri", m=8, ri_maxit=3)["y"]
    assert values.mean().mean() == pytest.approx(y[gone].mean(), abs=0.15)


@pytest.mark.parametrize("n_rows", [60, 2500])
def test_the_response_model_of_ri_is_that_of_logreg(n_rows, rng):
    n, m = 2 * n_rows // 3, 150
    responded, counted = np.arange(n_rows) < n, np.arange(n_rows) < n_rows - 10
    x = (rng.normal(size=(3, n_rows)) + responded) * [[1], [50], [0.1]] + 7
    model = RepeatedLogit(responded, np.tile(x[:2], (m, 1, 1)), counted)
    ours, converged = model.draw(np.tile(x[2], (m, 1)), rng.spawn(m))
    drawn = np.array([draw_logistic(responded[counted], x.T[counted], rng) for _ in range(m)])
    theirs = drawn[:, :1] + drawn[:, 1:] @ x
    assert converged.all()
    assert np.abs((ours - theirs).mean(axis=0) / theirs.std(axis=0)).max() < 0.5
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.3)


@pytest.mark.filterwarnings("ignore:.*hardly determine:fcs.FcsWarning")
def test_ri_draws_the_same_however_its_chains_are_grouped(monkeypatch):
    together = imputed(GAPPY, "ri", ri_maxit=2, n_jobs=1)["y"]
    monkeypatch.setattr(not_at_random, "_GROUP_CELLS", 2 * GAPPY.size)
    assert imputed(GAPPY, "ri", ri_maxit=2, n_jobs=1)["y"].equals(together)


def test_the_offset_is_exact_and_in_the_users_units():
    frame = GAPPY.assign(x=100 + 7 * DATA.x, g=pd.Categorical.from_codes(DATA.g, list("abc")))
    frame["s"] = pd.Categorical.from_codes(DATA.b, ["m", "f"])
    ums = "-3 + 2*x - 0.5*gc + 4*sf + 1e-1*w"
    expected = (-3 + 2 * frame.x - 0.5 * (frame.g == "c") + 4 * DATA.b + DATA.w / 10)[
        DATA.gone == 1
    ]
    plain = imputed(frame, "norm")["y"]
    for umx in (DATA[["w"]], DATA.w[::-1], {"w": DATA.w.to_numpy()}):
        shifted = imputed(frame, "mnar.norm", blots={"y": {"ums": ums, "umx": umx}})["y"]
        np.testing.assert_allclose((shifted - plain).sub(expected, axis=0), 0, atol=1e-9)


@pytest.mark.parametrize("levels", [["no", "yes"], ["yes", "no"]])
@pytest.mark.parametrize("cut", [-1, 1])
def test_the_logistic_offset_favours_the_second_level(levels, cut):
    y = pd.Categorical(np.where(DATA.y > cut, "yes", "no"), levels)
    y[:100] = np.nan
    frame = DATA[["x"]].assign(y=y)
    assert (imputed(frame, "mnar.logreg", ums="+20")["y"] == levels[1]).all(axis=None)
    unshifted = imputed(frame, "mnar.logreg", ums=0)["y"] == "yes"
    assert unshifted.mean().mean() == pytest.approx((DATA.y[:100] > cut).mean(), abs=0.12)


def test_mpmm_copies_whole_blocks(rng):
    block = DATA[["y"]].assign(square=DATA.y**2, g=pd.Categorical(DATA.g)).mask(DATA.gone == 1)
    frame = block.assign(x=DATA.x.mask(rng.random(len(X)) < 0.1), z=DATA.z)
    blocks = {"own": list(block), "x": ["x"]}
    imp = imputed(frame, {"own": "mpmm"}, blocks=blocks, blots={"own": {"donors": 3}})
    rows = pd.DataFrame({label: imp[label][1] for label in block})
    assert len(rows.merge(block.dropna().drop_duplicates())) == len(rows)
    assert imp["y"].corrwith(DATA.y).mean() > 0.25


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("lrd", {"donors": 0}, "donors"),
        ("lasso.norm", {"nfolds": 2}, "nfolds"),
        ("ri", {"ri_maxit": 0}, "ri_maxit"),
        ("midastouch", {"midas_kappa": -1}, "midas_kappa"),
        ("midastouch", {"outout": "no"}, "outout"),
        ("quadratic", {}, "needs quad_outcome"),
        ("quadratic", {"quad_outcome": "xx"}, "Did you mean 'x'"),
        ("mnar.norm", {}, "needs the offset ums"),
        ("mnar.norm", {"ums": [1]}, "ums must be"),
        ("mnar.norm", {"ums": "1 + 2*xx"}, "Did you mean 'x'"),
        ("mnar.norm", {"ums": "mean(x)"}, "only numbers"),
        ("mnar.norm", {"ums": "1/0"}, "not a finite number"),
        ("mnar.norm", {"ums": "w", "umx": X}, "has names"),
        ("mnar.norm", {"ums": "x", "umx": DATA[["x"]]}, "repeats"),
        ("mnar.norm", {"ums": "w", "umx": DATA.w[:9]}, "9 rows"),
        ("mnar.norm", {"ums": "w", "umx": DATA.w.rename(str).rename("w")}, "index of the data"),
        ("mnar.norm", {"ums": "w", "umx": DATA.w * np.nan}, "complete"),
    ],
)
def test_bad_options_are_refused(method, options, message):
    with pytest.raises(fcs.FcsError, match=message):
        imputed(GAPPY, method, **options)


@pytest.mark.filterwarnings("ignore:.*lies beyond")
@pytest.mark.parametrize("method", ["midastouch", "mpmm"])
def test_matching_follows_the_prediction_beyond_the_last_donor(method, rng):
    x = np.append(rng.uniform(-1, 0, 600), np.full(100, 0.7))
    y = np.where(x > 0, np.nan, 3 * x + 2 * rng.normal(size=700))
    frame, options = pd.DataFrame({"y": y, "x": x}), {"m": 20}
    if method == "mpmm":
        frame["twice"], options["blocks"] = 2 * y, [["y", "twice"]]
    moved, plain = (imputed(frame, method, extrapolate=one, **options) for one in (True, False))
    assert np.isin(moved["y"], y).all()
    assert (moved["y"] - plain["y"]).mean(axis=None) > 1.2


def test_an_offset_is_not_dropped_where_one_value_is_observed():
    data = pd.DataFrame({"x": np.arange(20.0), "y": [3.0, np.nan] * 10})
    with pytest.raises(fcs.FcsValueError, match="'y' has one distinct observed value"):
        fcs.mice(data, method={"y": "mnar.norm"}, ums=-2)
