"""The warning of chains that have clearly not mixed, and how warnings are grouped."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.cases import base, quiet

import fcs
from fcs.results.stopping import clearly_unmixed

STUCK = {"method": "mnar.norm", "ums": 1e-9, "seed": 1}  # Its model must keep every predictor.


def copies():
    data, _ = base(500)
    return data.assign(copy=2 * data.y)


def alarms(rng, m, n_columns, iterations, memory, start=0.0):
    """The columns named among autoregressive traces that begin `start` deviations off."""
    traces = np.ones((n_columns, 2, iterations, m))
    state = start + rng.normal(size=(n_columns, m))
    for at in range(iterations):
        state = memory * state + (1 - memory**2) ** 0.5 * rng.normal(size=state.shape)
        traces[:, 0, at] = state / 10
    record = SimpleNamespace(
        m=m, iteration=iterations, moments=range(n_columns), moments_of=lambda k, _: traces[k]
    )
    return clearly_unmixed(record, dict.fromkeys(range(n_columns), 100))


@pytest.mark.parametrize("memory", [0, 0.6])
@pytest.mark.parametrize(("m", "n_columns", "iterations"), [(5, 3, 5), (2, 1, 5), (20, 40, 10)])
def test_under_one_run_in_a_hundred_is_a_false_alarm(m, n_columns, iterations, memory):
    rng = np.random.default_rng(1)
    assert sum(bool(alarms(rng, m, n_columns, iterations, memory)) for _ in range(1000)) < 10


@pytest.mark.parametrize(("memory", "start"), [(0.9995, 0), (0.8, 50)])
def test_chains_that_stay_apart_or_drift_are_found(memory, start):
    rng = np.random.default_rng(1)
    assert sum(bool(alarms(rng, 5, 3, 5, memory, start)) for _ in range(100)) > 95


def test_a_default_length_of_run_warns_and_logs():
    with pytest.warns(fcs.FcsWarning, match="not mixed after 5 iterations, in 'y', 'copy'"):
        imp = fcs.mice(copies(), **STUCK)
    assert imp.logged_events.meth.tolist().count("mixing") == 1


def test_a_later_verdict_replaces_an_earlier_one():
    with pytest.warns(fcs.FcsWarning, match="after 9 iterations"):
        resumed = quiet(copies(), **STUCK).iterate(4)
    whole = quiet(copies(), maxit=9, **STUCK)
    pd.testing.assert_frame_equal(resumed.logged_events, whole.logged_events)


def test_warnings_of_one_cause_are_one_warning():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(200, 4)), columns=list("abcx"))
    for count, label in enumerate("abc", 1):
        data.loc[count:, label] = np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imp = fcs.mice(data.iloc[:, 1:].assign(d=data.b), maxit=0)
    (text,) = [str(one.message) for one in caught]
    assert text.startswith("Column 'b' is imputed from only 2 observed values.")
    assert text.endswith("2 more of this kind, for 'c', 'd'.")
    assert imp.logged_events.out.str.contains("is imputed from only").sum() == 3
