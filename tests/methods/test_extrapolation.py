"""pmm for recipients whose prediction lies beyond every donor's."""

import numpy as np
import pandas as pd
import pytest
from support.cases import unwarned

import fcs


def imputed(x, y, gaps, **options):
    data = pd.DataFrame({"x": x, "y": np.where(gaps, np.nan, y)})
    with unwarned():
        return fcs.mice(data, m=40, maxit=1, seed=1, **options).imp["y"].to_numpy()


@pytest.mark.parametrize("sign", [1, -1])
def test_values_follow_the_prediction_outwards_and_stay_observed(sign):
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(-1, 0, 600), np.full(100, 0.5))
    y, gaps = sign * (x + rng.normal(size=700)), x > 0
    moved, plain = imputed(x, y, gaps), imputed(x, y, gaps, extrapolate=False)
    assert np.isin(moved, y[~gaps]).all()
    assert len(np.unique(plain)) == 5
    slope = np.polyfit(x[~gaps], y[~gaps], 1)[0]
    assert moved.mean() - plain.mean() == pytest.approx(0.5 * slope, abs=0.08)


def test_moved_values_keep_within_bounds():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(-1, 0, 600), np.full(100, 2.0))
    assert imputed(x, x + rng.normal(size=700), x > 0, bounds={"y": (None, 1.0)}).max() <= 1


@pytest.mark.parametrize("binary", [True, False])
def test_a_spike_at_zero_keeps_its_share(binary):
    rng = np.random.default_rng(1)
    x = rng.integers(2, size=4000) if binary else rng.normal(size=4000)
    y, gaps = np.maximum(0.3 * x + rng.normal(size=4000), 0), rng.random(4000) < 0.5
    assert (imputed(x, y, gaps) == 0).mean() == pytest.approx((y[~gaps] == 0).mean(), abs=0.015)
