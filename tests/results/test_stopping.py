"""maxit="auto"."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support.likeness import assert_same

import fcs
from fcs.results import stopping

DATA = fcs.datasets.load("nhanes2")


def stop_of(traces, record):
    """The iteration at which (columns, 2, 200, m) traces count as mixed, if any."""
    for count in stopping.looks(record.m):
        moments = dict(enumerate(traces[:, :, :count] + 100))
        so_far = dataclasses.replace(record, moments=moments, iteration=count)
        if not stopping.unmixed(so_far, count):
            return count
    return None


def test_a_wide_table_of_sound_chains_stops():
    noise = np.random.default_rng(1).normal(size=(60, 2, 200, 5))
    record = fcs.mice(DATA, maxit=0)._record
    assert stop_of(noise, record) <= 30
    assert stop_of(lfilter([1], [1, -0.5], noise, axis=2), record) <= 100


@pytest.mark.parametrize("m", [2, 5, 20])
def test_drifting_chains_do_not_stop(m):
    rng, record = np.random.default_rng(m), fcs.mice(DATA, m, maxit=0)._record
    for _ in range(5):
        traces = rng.normal(size=(3, 2, 200, m))
        traces[1, 0] += 0.3 * np.arange(200)[:, None]
        assert stop_of(traces, record) is None


def test_it_equals_the_fixed_run():
    imp = fcs.mice(DATA, maxit="auto", seed=1)
    assert_same(imp, fcs.mice(DATA, maxit=imp.iteration, seed=1))
    assert imp.filter("age != '40-59'").iterate("auto").iteration >= imp.iteration + 20


def test_methods_without_noise_settle():
    air = fcs.datasets.load("airquality")
    assert fcs.mice(air, method="norm.predict", maxit="auto", seed=1).iteration <= 30


def test_chains_that_never_mix_are_reported():
    rng = np.random.default_rng(1)
    x = rng.normal(size=100)
    data = pd.DataFrame({"a": x, "b": x + rng.normal(0, 0.01, 100), "c": rng.normal(size=100)})
    data.iloc[:30, :2] = data.iloc[-5:, 2] = np.nan
    with pytest.warns(fcs.FcsWarning, match="not mixed after 200 iterations, in '[ab]', '[ab]',"):
        imp = fcs.mice(data, method="mnar.norm", ums=1e-9, maxit="auto", seed=1)
    assert "not mixed" in imp.logged_events["out"].iloc[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"maxit": "many"}, "or 'auto'"), ({"maxit": "auto", "m": 1}, "m of at least 2")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.mice(DATA, **arguments)
