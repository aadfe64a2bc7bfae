"""What holds for lrd, lda, the lasso methods and the special ones alike."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from support import paths

import fcs

NUMERIC = ["lrd", "midastouch", "lasso.norm", "lasso.select.norm", "quadratic", "mnar.norm", "mpmm"]
BINARY = ["lda", "lasso.logreg", "lasso.select.logreg", "mnar.logreg"]
ALL = [*NUMERIC, *BINARY, "ri"]
OPTIONS = {"quadratic": {"quad_outcome": "x"}, "mnar.norm": {"ums": 0}, "mnar.logreg": {"ums": 0}}
REFERENCE = json.loads((paths.FIXTURES / "methods_more/reference.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*hardly determine:fcs.FcsWarning")
may_warn = pytest.mark.filterwarnings("ignore::fcs.FcsWarning")


def table(method, n=200, noise=0.5, gaps=60):
    """A frame whose first `gaps` values of y are missing, and those values."""
    x, z, e = np.random.default_rng(1).normal(size=(3, n))
    y = x + 0.5 * z + noise * e
    y = (y > 0).astype(float) if method in BINARY else y
    return pd.DataFrame({"y": np.where(np.arange(n) < gaps, np.nan, y), "x": x, "z": z}), y[:gaps]


def run(frame, method, **options):
    options = {"m": 2, "maxit": 1, "seed": 1, **OPTIONS.get(method, {}), **options}
    return fcs.mice(frame, method=method, print_flag=False, **options)


def drawn(frame, method, **options):
    return run(frame, method, **options).imp["y"].to_numpy(float)


def agreement(values, truth):
    return np.mean([np.corrcoef(one, truth)[0, 1] for one in values.T])


@pytest.mark.parametrize("method", REFERENCE["imputations"])
def test_imputations_are_distributed_as_in_mice(method):
    data, expected = pd.DataFrame(REFERENCE["data"]), REFERENCE["imputations"][method]
    gone = data["hidden" if method == "ri" else "gone"] == 1
    frame = data[{"quadratic": ["o"], "ri": ["w"]}.get(method, ["x", "z", "w"])].copy()
    frame["y"] = data["g" if method == "lda" else "b" if method in BINARY else "y"].mask(gone)
    options = {"ums": "-1+2*z"} if "mnar" in method else {}
    options |= {"quad_outcome": "o"} if method == "quadratic" else {}
    values = run(frame, method, m=30, **options).imp["y"].astype(float)
    found = np.array([values.mean(), values.std(), values.corrwith(data.x[gone])])
    error = np.array(expected["sd"]) * np.sqrt(1 / 30 + 1 / 200)
    assert (abs(found.mean(axis=1) - expected["mean"]) < 4 * error).all()
    assert 0.6 < found[0].std() / expected["sd"][0] < 1.7


@pytest.mark.parametrize("method", ALL)
def test_units_never_matter(method):
    frame, truth = table(method, n=600, gaps=180)
    plain = drawn(frame, method, m=4)
    factor = 1 if method in BINARY else 2.0**40
    rescaled = drawn(frame * [factor, 2.0**-27, 2.0**13], method, m=4)
    np.testing.assert_allclose(rescaled / factor, plain, atol=1e-9)
    moved = drawn(frame * [1, -1, 0.005] + [1e9, 1e9, 0], method, m=4) - 1e9
    chances = ndtr(2 * frame.x + frame.z)[:180]
    for values in (plain, moved):
        if method in BINARY:
            best = np.where(truth, chances, 1 - chances).mean()
            assert (truth == values.T).mean() == pytest.approx(best, abs=0.05)
        else:
            assert agreement(values, truth) > 0.7


@pytest.mark.parametrize("method", ALL)
def test_a_chain_depends_on_nothing_but_its_seed(method):
    frame, _ = table(method, n=90, gaps=20)
    frame.loc[15:30, "z"] = np.nan
    options = {"m": 2, "maxit": 3, "seed": 1, "print_flag": False, **OPTIONS.get(method, {})}
    options |= {"method": {"y": method}, **({"ri_maxit": 2} if method == "ri" else {})}

    def chains(more=0, **changes):
        imp = fcs.mice(frame, **options | changes)
        return (imp.iterate(more, print_flag=False) if more else imp).imp["y"].to_numpy(float)

    expected = chains(m=17, n_jobs=2)
    for m in (1, 2, 5):
        np.testing.assert_array_equal(chains(m=m, n_jobs=1), expected[:, :m])
    np.testing.assert_array_equal(chains(more=1, maxit=2), expected[:, :2])


@pytest.mark.parametrize("method", ALL)
def test_parameters_are_drawn(method):
    frame, _ = table(method, n=640, noise=2, gaps=600)
    values = drawn(frame, method, m=40, **({"ri_maxit": 1} if method == "ri" else {}))
    assert values.mean(axis=0).std() > 2 * values.std() / np.sqrt(600)


@may_warn
@pytest.mark.parametrize("method", ALL)
def test_redundant_and_perfect_predictors_do_no_harm(method):
    frame, truth = table(method, noise=0)
    frame = frame.assign(copy=frame.x, total=frame.x + 0.5 * frame.z, same=1.0)
    assert agreement(drawn(frame, method), truth) > (0.75 if method in BINARY else 0.95)


@pytest.mark.parametrize("method", [one for one in ALL if one != "mnar.logreg"])
def test_more_predictors_than_rows(method):
    frame, _ = table(method, n=30, gaps=8)
    frame = frame.join(pd.DataFrame(np.random.default_rng(2).normal(size=(30, 58))))
    with pytest.warns(fcs.FcsWarning) as caught:
        values = drawn(frame, method, m=4)
    assert any("only 22 observed values" in str(one.message) for one in caught)
    assert 0.25 < values.std() / frame.y.std() < 3


@may_warn
@pytest.mark.parametrize("method", ALL)
def test_scarce_values_gaps_and_predictors(method):
    for n_observed in (1, 2, 3, 4, 19):
        frame, _ = table(method, n=20, gaps=20 - n_observed)
        assert np.isfinite(drawn(frame, method)).all()
    if method != "quadratic":
        frame, _ = table(method)
        assert 0.7 < drawn(frame[["y"]], method).std(axis=0).mean() / frame.y.std() < 1.4


@may_warn
@pytest.mark.parametrize("method", ALL)
def test_ignored_rows_lend_nothing(method):
    frame, _ = table(method)
    ignore = np.arange(200) >= 150
    frame.loc[ignore, "y"] = 1.0 if method in BINARY else 1e6
    other = frame.assign(y=frame.y.mask(ignore, 0.0))
    np.testing.assert_array_equal(*(drawn(one, method, ignore=ignore) for one in (frame, other)))


@may_warn
@pytest.mark.parametrize("method", ["lrd", "lasso.norm", "lasso.select.norm", *BINARY])
def test_a_level_seen_only_in_recipients_has_an_uncertain_effect(method):
    frame, _ = table(method, noise=2)
    frame["g"] = pd.Categorical(np.where(frame.y.isna(), "c", np.tile(["a", "b"], 100)))
    with_level, without = (drawn(f, method, m=15) for f in (frame, frame.drop(columns="g")))
    assert with_level.mean(axis=0).std() > 1.5 * without.mean(axis=0).std()


@pytest.mark.parametrize(
    "method", ["lrd", "lasso.norm", "mnar.norm", "mpmm", "lda", "lasso.logreg"]
)
def test_sampling_weights_count(method):
    rng = np.random.default_rng(3)
    y = rng.integers(2, size=900).astype(float)
    frame = pd.DataFrame({"y": np.where(np.arange(900) < 300, np.nan, y), "x": rng.random(900)})
    assert drawn(frame, method, m=20, weights=1 + 8 * y).mean() == pytest.approx(0.9, abs=0.07)
