"""Bounds that mean censoring, and bounds between imputed columns."""

import numpy as np
import pandas as pd
import pytest
from support.cases import base

import fcs


@pytest.mark.parametrize("method", ["norm", "pmm", "cart"])
def test_bounds_that_the_observed_values_break_mean_censoring(method):
    data, truth = base()
    data["y"] = truth.round(1).mask(truth < 0)
    with pytest.raises(fcs.FcsValueError, match=r"'y' has 9\d% .* Use method 'censored'"):
        fcs.mice(data, method=method, bounds={"y": (None, 0)})


def test_bounds_that_most_observed_values_break_get_a_warning():
    with pytest.warns(fcs.FcsWarning, match=r"'y' has 5\d% of its observed values outside"):
        fcs.mice(base()[0], bounds={"y": (0.3, None)}, maxit=0)


@pytest.mark.parametrize("maxit", [1, 5])
@pytest.mark.parametrize("method", ["norm", "pmm"])
def test_parts_stay_within_their_total(method, maxit):
    a, b, c = np.random.default_rng(1).poisson([[3], [5], [2]], (3, 400))
    data = pd.DataFrame({"a": a, "b": b, "total": a + b + c}, dtype=float)
    data.loc[:79, ["a", "b"]] = np.nan
    imp = fcs.mice(
        data.assign(room_a=np.nan, room_b=np.nan),
        method={"a": method, "b": method, "room_a": "~ total - b", "room_b": "~ total - a"},
        bounds={"a": (0, "room_a"), "b": (0, "room_b")},
        maxit=maxit,
        seed=1,
    )
    for table in imp:
        assert table.eval("a >= 0 and b >= 0 and a + b <= total + 1e-9").all()
    assert imp.imp["a"].mean(axis=None) == pytest.approx(a[:80].mean(), abs=0.5)


@pytest.mark.parametrize("method", ["norm", "pmm"])
def test_an_observed_end_bounds_an_imputed_start(method):
    rng = np.random.default_rng(1)
    start = rng.normal(size=500).round(1)
    data = pd.DataFrame({"start": start, "end": start + rng.exponential(size=500).round(1)})
    data = data.mask(rng.random(data.shape) < 0.3)
    for table in fcs.mice(data, method=method, bounds={"end": ("start", None)}, seed=1):
        assert (table.start <= table.end).all()
