"""Matching where donors lie further apart than the noise, and under sampling weights."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support.cases import assert_same_chains, base, quiet

import fcs


def stays(n=600, seed=1):
    """Stays have mean 6 and SD 2.45; admissions are spread over 2,000 days."""
    rng = np.random.default_rng(seed)
    admitted = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(0, 2000, n), unit="D")
    left = admitted + pd.to_timedelta(rng.poisson(6, n), unit="D")
    return pd.DataFrame({"admitted": admitted, "left": left.where(rng.random(n) > 0.3)})


def lengths(imp):
    cells = imp.imp["left"]
    days = cells.sub(imp.data.admitted[cells.index], axis=0) / pd.Timedelta(days=1)
    return days.to_numpy()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"bounds": {"left": ("admitted", None)}},
        {"weights": 1 + np.arange(600) % 4},
        {"method": "midastouch"},
        {"method": fcs.from_estimator(LinearRegression())},
    ],
    ids=["pmm", "bounds", "weights", "midastouch", "estimator"],
)
def test_stays_keep_their_mean_and_spread_and_whole_days(arguments):
    days = lengths(fcs.mice(stays(), m=10, maxit=1, seed=1, **arguments))
    assert days.mean() == pytest.approx(6, abs=0.35)
    assert days.std() == pytest.approx(2.45, abs=0.25)
    assert (days == days.round()).all()


def test_two_level_matching_keeps_them_too():
    data = stays().assign(ward=np.arange(600) % 20)
    matrix = fcs.make_predictor_matrix(data).assign(ward=-2)
    days = lengths(fcs.mice(data, 10, "2l.pmm", matrix, maxit=1, seed=1))
    assert days.std() == pytest.approx(2.45, abs=0.25)


@pytest.mark.parametrize("noise", [0.3, 0.1, 0.03, 0.01, 0.001])
def test_the_residuals_keep_their_spread_at_any_noise(noise):
    data, _ = base(300, noise)
    cells = quiet(data, m=20, maxit=1).imp["y"]
    residuals = cells.sub((data.x + data.z / 2)[cells.index], axis=0).to_numpy()
    assert np.median(np.abs(residuals)) == pytest.approx(0.6745 * noise, rel=0.2)


def test_the_latest_admissions_may_leave_after_every_donor():
    data = stays()
    data.loc[data.admitted > data.admitted.quantile(0.9), "left"] = pd.NaT
    imp = fcs.mice(data, maxit=1, seed=1, bounds={"left": ("admitted", None)})
    assert lengths(imp).mean() == pytest.approx(6, abs=0.5)


def test_bounds_redraw_and_do_not_clip():
    data = stays().assign(latest=lambda d: d.admitted + pd.Timedelta(days=8))
    matrix = fcs.make_predictor_matrix(data).assign(latest=0)
    days = lengths(fcs.mice(data, 10, None, matrix, bounds={"left": (None, "latest")}, seed=1))
    assert days.max() == 8
    assert (days == 8).mean() < 0.17  # Clipping would give 0.26.


def test_values_stay_observed_on_request_and_where_that_costs_little():
    data = stays()
    assert quiet(data, interpolate=False).imp["left"].isin(set(data.left)).all(axis=None)
    few = pd.DataFrame({"x": np.arange(60.0), "y": np.arange(60.0) // 10 * 7})
    few.loc[(few.x < 10) | (few.x % 7 == 0), "y"] = np.nan
    assert quiet(few).imp["y"].isin(set(few.y.dropna())).all(axis=None)
    for name in ("nhanes", "airquality"):
        data = fcs.datasets.load(name)
        for label, cells in quiet(data, m=50).imp.items():
            assert cells.isin(set(data[label])).all(axis=None)


def test_a_chain_does_not_depend_on_how_the_others_match():
    data, _ = base(60, 0.2)
    data.loc[::4, "x"] = np.nan
    assert_same_chains(quiet(data, m=3), quiet(data, m=12), 3)


@pytest.mark.parametrize("method", ["pmm", "mpmm", "lrd"])
@pytest.mark.parametrize("is_smooth", [False, True])
def test_donors_are_drawn_in_proportion_to_their_weights(method, is_smooth):
    rng = np.random.default_rng(1)
    x, cause, noise = rng.normal(size=(3, 40_000))
    weights = np.exp(0.7 * cause) if is_smooth else np.where(cause > 0, 9, 1)
    y, gaps = x / 2 + cause + noise / 2, rng.random(40_000) < 0.4
    data = pd.DataFrame({"x": x, "y": np.where(gaps, np.nan, y)})
    drawn = fcs.mice(data, m=10, maxit=1, method=method, weights=weights, seed=1).imp["y"]
    expected = np.average((y - x / 2)[~gaps], weights=weights[~gaps]) + x[gaps].mean() / 2
    # Choosing by weight among a few donors was 0.08 off.
    assert drawn.mean(axis=None) == pytest.approx(expected, abs=0.015)


def test_unequal_weights_do_not_widen_the_stays():
    data, weights = stays(9000), np.random.default_rng(2).lognormal(0, 1, 9000)
    days = lengths(quiet(data, maxit=1, weights=weights))
    assert days.std() == pytest.approx(2.45, abs=0.2)


def test_groups_of_ten_rows_keep_their_stays():
    days = lengths(quiet(stays(200).assign(ward=np.arange(200) % 16), maxit=1, by="ward"))
    assert np.median(np.abs(days - 6)) < 3


def test_whole_days_vary_between_chains_as_the_posterior_says():
    """Rounding undoes a small drawn shift, so the donors must carry the uncertainty."""
    rng = np.random.default_rng(8)
    admitted, stay = 1.0 * rng.integers(0, 2000, 2400), rng.poisson(6, 2400)
    data = pd.DataFrame({"admitted": admitted, "left": admitted + stay})
    data.loc[400:, "left"] = np.nan
    means = fcs.mice(data, 1500, maxit=1, seed=1).chain_mean["left"]
    assert means.var() / (stay[:400].var() * (1 / 400 + 1 / 2000)) == pytest.approx(1, abs=0.12)
