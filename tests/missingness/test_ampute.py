import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fcs

SKEWED = pd.DataFrame(np.random.default_rng(0).lognormal(size=(40_000, 3)), columns=list("abc"))
NORMAL = np.log(SKEWED)


def deleted(data=NORMAL, patterns=(0, 1, 1), **options):
    return fcs.ampute(data, patterns=patterns, seed=1, **options).amp["a"].isna()


@pytest.mark.parametrize("mech", ["MCAR", "MAR", "MNAR"])
@pytest.mark.parametrize("shape", ["RIGHT", "LEFT", "MID", "TAIL"])
def test_share_of_rows_is_met_on_skewed_data(mech, shape):
    mads = fcs.ampute(SKEWED, 30, freq=[0.5, 0.3, 0.2], mech=mech, type=shape, seed=1)
    assert_allclose(mads.amp.isna().mean(), [0.15, 0.09, 0.06], atol=0.006)
    assert_array_equal(mads.amp.fillna(SKEWED), SKEWED)
    assert set(mads.cand[mads.amp["b"].isna()]) == {2}


def test_share_of_cells_is_met_with_unequal_patterns():
    mads = fcs.ampute(NORMAL, 0.1, [[0, 1, 1], [0, 0, 1]], bycases=False, seed=1)
    assert mads.prop == pytest.approx(0.2)
    assert mads.amp.isna().mean(axis=None) == pytest.approx(0.1, abs=0.003)


def test_mar_follows_the_logistic_curve_of_the_kept_columns():
    gone, score = deleted(), (NORMAL["b"] + NORMAL["c"]) / np.sqrt(2)
    fifths = pd.qcut(score, 5, labels=False)
    assert_allclose(gone.groupby(fifths).mean(), expit(score).groupby(fifths).mean(), atol=0.02)
    assert abs(gone.corr(NORMAL["a"])) < 0.02


def test_shapes_and_mnar():
    a = NORMAL["a"]
    for shape, curve in {"RIGHT": a, "LEFT": -a, "MID": -a.abs(), "TAIL": a.abs()}.items():
        gone = deleted(mech="MNAR", type=shape)
        assert gone.corr(curve) > 0.2
        assert abs(gone.corr(NORMAL["b"])) < 0.02


def test_odds_by_quantile_also_with_ties():
    options = {"cont": False, "prop": 0.4, "weights": [0, 1, 0]}
    thirds = pd.qcut(NORMAL["b"], 3, labels=False)
    gone = deleted(odds=[3, 1, 2, np.nan], **options)
    assert_allclose(gone.groupby(thirds).mean(), [0.6, 0.2, 0.4], atol=0.015)
    assert deleted(NORMAL > 1, **options).mean() == pytest.approx(0.4, abs=0.01)


def test_units_matter_only_without_std():
    rescaled = NORMAL.assign(b=NORMAL["b"] * 1e6 + 1e9)
    assert deleted(rescaled).equals(deleted())
    assert abs(deleted(rescaled, std=False).corr(NORMAL["c"])) < 0.02


def test_settings_round_trip_and_match_by_label():
    settings = fcs.ampute(NORMAL, run=False)
    assert settings.amp is None
    assert_array_equal(settings.weights, 1 - np.eye(3))
    shuffled = {key: getattr(settings, key)[list("cab")] for key in ["patterns", "weights"]}
    assert fcs.ampute(NORMAL, seed=2, **shuffled).amp.equals(fcs.ampute(NORMAL, seed=2).amp)
    assert "MAR amputation of 50.0% of 40000 rows" in repr(settings)


def test_dtypes_index_and_input_survive():
    data = pd.DataFrame(
        {
            0: 2**60 + np.arange(200),
            "b": np.arange(200) % 2 == 0,
            "c": pd.Categorical(list("wxyz") * 50),
            "d": pd.date_range("2020", periods=200),
        }
    ).set_axis(["same"] * 200)
    before = data.copy()
    amp = fcs.ampute(data, seed=1).amp
    assert data.equals(before)
    assert list(amp.dtypes) == ["Int64", "boolean", *data.dtypes.iloc[2:]]
    assert amp.isna().any().all()
    assert fcs.cc(amp).astype(data.dtypes).equals(data[fcs.cci(amp).to_numpy()])


@pytest.mark.parametrize("prop", [0, 1])
def test_extreme_shares_and_a_pattern_without_candidates(prop):
    assert fcs.nic(fcs.ampute(NORMAL[:50], prop, freq=[1, 1, 0], seed=1).amp) == 50 * prop


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 1, 1]}, "not at random"),
        ({"patterns": [0, 0, 0]}, "so it is MCAR"),
        ({"odds": [1, 2]}, "odds has no effect"),
    ],
)
def test_warns_when_the_mechanism_is_not_the_one_asked_for(options, message):
    with pytest.warns(fcs.FcsWarning, match=message):
        deleted(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": NORMAL.shift()}, "complete data"),
        ({"prop": -1}, "prop"),
        ({"prop": 0.5, "bycases": False}, "at most 0.333"),
        ({"prop": 0.9, "cont": False}, "at most 0.625"),
        ({"patterns": [1, 1, 1]}, "a 0 in every row"),
        ({"patterns": [0, 1]}, "3 columns"),
        ({"freq": [0.5, 0.5]}, "one for each pattern"),
        ({"mech": "mar"}, "'MAR'"),
        ({"type": ["MID", "TAIL"]}, "2 entries for 3"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.ampute(**{"data": NORMAL, **options})
