"""Counts and tables that cannot fit in memory are refused before it is taken."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support.cases import base, quiet

import fcs
from fcs.engine import capacity

HUGE = 10**8


@pytest.fixture(autouse=True)
def one_gibibyte_is_free(monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda: 2**30)


def peak_of_refusal(call, cure):
    tracemalloc.start()
    try:
        with pytest.raises(fcs.FcsValueError, match=cure):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def mean_of(data, **counts):
    return fcs.estimating_equation(lambda t, x: x - t, lambda t, rng: data["x"], 0, **counts)


CALLS = {
    "m": (lambda d: fcs.mice(d, m=HUGE), r"Use m=\d+ or less"),
    "m as int32": (lambda d: fcs.mice(d, m=np.int32(HUGE)), r"Use m=\d+ or less"),
    "m past floats": (lambda d: fcs.mice(d, m=10**400), r"Use m=\d+ or less"),
    "maxit": (lambda d: fcs.mice(d, maxit=HUGE), "Lower maxit"),
    "ntree": (lambda d: fcs.mice(d, method="rf", ntree=HUGE), "10 to 100"),
    "overimpute": (lambda d: fcs.overimpute(quiet(d, maxit=1), m=HUGE), r"Use m=\d+"),
    "compare": (lambda d: fcs.compare(d, "y ~ x", m=HUGE), "smaller m"),
    "augmentation m": (lambda d: fcs.data_augmentation(d, m=HUGE), "Lower m"),
    "augmentation draws": (lambda d: fcs.data_augmentation(d, draws=HUGE), "draws"),
    "augmentation burn_in": (lambda d: fcs.data_augmentation(d, burn_in=HUGE), "burn_in"),
    "bayes chains": (lambda d: fcs.bayes_lm("y ~ x", d, chains=HUGE), "chains"),
    "bayes draws": (lambda d: fcs.bayes_lm("y ~ x", d, draws=HUGE), "draws"),
    "equation m": (lambda d: mean_of(d, m=HUGE), "Lower m"),
    "equation iterations": (lambda d: mean_of(d, iterations=HUGE), "Lower iterations"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_huge_count_is_refused(name):
    call, cure = CALLS[name]
    data = base()[0]
    with pytest.raises(fcs.FcsValueError, match=cure):  # This also loads the modules.
        call(data)
    assert peak_of_refusal(lambda: call(data), cure) < 5e6


def wide(n_columns):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20, n_columns))
    values[rng.integers(20, size=n_columns), np.arange(n_columns)] = np.nan
    return pd.DataFrame(values)


def test_a_table_too_wide_to_plan_for_is_refused():
    data = wide(6000)
    assert peak_of_refusal(lambda: fcs.mice(data), "6,000 columns.*fewer columns") < 50e6


def test_too_many_predictors_are_refused_but_not_a_dry_run(monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda: 2**20)
    monkeypatch.setattr(capacity, "_NEGLIGIBLE", 0)
    with pytest.raises(fcs.FcsValueError, match=r"so many predictors.*quickpred"):
        quiet(wide(120))
    assert quiet(wide(120), maxit=0).m == 5


def test_running_out_of_memory_names_the_cure():
    def greedy(y, x, x_new, rng):
        return np.empty(2**57)

    with pytest.raises(fcs.FcsValueError, match=r"ran out of memory.*quickpred"):
        fcs.mice(base()[0], method=greedy)
