"""The three exact promises, and what else a seed must and must not touch."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
from support.cases import assert_same_chains, mixed, punch, quiet, unwarned

import fcs
from fcs.backends.cpu.backend import CpuBackend
from fcs.engine import sampler
from fcs.engine.batch import Batch


def hot_deck(y, x, x_new, rng):
    return rng.choice(rng.choice(y, len(y)), len(x_new))


def with_extras(n):
    data = mixed(n)
    data["double"] = data.y * 2
    data["twin"] = data.y + np.random.default_rng(0).normal(0, 0.3, n)
    data["amount"] = punch(data.x.abs().where(data.flag == "yes", 0), 0.2).mask(data.flag.isna())
    data["arm"] = np.arange(n) % 2
    return data


SETUPS = {
    "defaults": {},
    "others": {
        "method": {"y": "norm", "count": "norm.boot", "flag": "logreg.boot", "kind": "pmm"},
        "post": {"y": fcs.squeeze(-2, 2)},
    },
    "functions and hidden": {"method": {"y": hot_deck, "count": "", "twin": "sample"}},
    "derived": {
        "method": {"double": "~ 2 * y"},
        "formulas": ["count ~ x * y + ns(twin, 2) + kind:x"],
        "predictor_matrix": fcs.make_predictor_matrix(with_extras(10)),
    },
    "constrained": {
        "method": {"amount": "norm"},
        "only_if": {"amount": ("flag == 'yes'", 0)},
        "bounds": {"amount": (0, None), "count": (None, 4)},
        "by": "arm",
    },
    "weighted": {"weights": np.arange(400) % 3 + 1, "ignore": np.arange(400) % 7 == 0},
}
setups = pytest.mark.parametrize("arguments", SETUPS.values(), ids=list(SETUPS))


@setups
def test_a_chain_does_not_depend_on_m(arguments):
    most = quiet(with_extras(400), m=17, maxit=2, **arguments)
    for m in (1, 2, 5):
        assert_same_chains(quiet(with_extras(400), m=m, maxit=2, **arguments), most, m)


@setups
def test_two_iterations_and_one_equal_three(arguments):
    whole = quiet(with_extras(400), m=3, maxit=3, **arguments)
    for first in (0, 2):
        part = pickle.loads(pickle.dumps(quiet(with_extras(400), m=3, maxit=first, **arguments)))
        with unwarned():
            resumed = fcs.mice_mids(part, maxit=3 - first)
        assert_same_chains(resumed, whole)
        pd.testing.assert_frame_equal(resumed.chain_var, whole.chain_var, check_exact=True)
        pd.testing.assert_frame_equal(resumed.logged_events, whole.logged_events)
        assert (part.iteration, resumed.iteration) == (first, 3)


@setups
def test_the_result_does_not_depend_on_n_jobs(arguments, monkeypatch):
    monkeypatch.setattr(sampler, "_THREADED_WORK", 0)
    one = quiet(with_extras(400), maxit=2, n_jobs=1, **arguments)
    for n_jobs in (2, 7):
        several = quiet(with_extras(400), maxit=2, n_jobs=n_jobs, **arguments)
        assert_same_chains(several, one)
        pd.testing.assert_frame_equal(several.logged_events, one.logged_events)


def test_the_promises_hold_over_many_blocks_of_rows():
    data = mixed(40_000, missing=0.3)
    by_chains = quiet(data, m=3, maxit=2, n_jobs=1)
    assert_same_chains(quiet(data, m=3, maxit=2, n_jobs=2), by_chains)
    assert_same_chains(quiet(data, m=1, maxit=1, n_jobs=3).iterate(1, n_jobs=4), by_chains, 1)


def test_seeds_differ_and_an_unseeded_run_can_be_repeated():
    data = mixed()
    unseeded = fcs.mice(data, m=2)
    assert_same_chains(fcs.mice(data, m=2, seed=unseeded.seed), unseeded)
    drawn = [fcs.mice(data, m=2, seed=seed).imp["y"].to_numpy() for seed in (0, 1, None)]
    assert len(np.unique(np.hstack(drawn), axis=1).T) == 6


def test_global_generators_are_untouched():
    before = pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002
    fcs.mice(mixed())
    assert pickle.dumps((np.random.get_state(), random.getstate())) == before  # noqa: NPY002


def test_one_seed_gives_independent_noise_to_tables_with_different_gaps():
    y = pd.Series(np.random.default_rng(0).normal(size=400))
    one, other = (
        fcs.mice(y.mask(y.index < gaps).to_frame("y"), m=200, method="norm", seed=1).imp["y"]
        for gaps in (200, 201)
    )
    assert abs(one.mean().corr(other.mean())) < 0.25


def test_events_that_concern_every_chain_do_not_depend_on_the_batches(monkeypatch):
    monkeypatch.setattr(sampler, "_THREADED_WORK", 0)
    data = mixed().astype({"count": "Int64"})
    for n_jobs in (1, 2):
        events = quiet(data, m=4, maxit=1, method={"count": "norm"}, n_jobs=n_jobs).logged_events
        assert events.im[events.dep == "count"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("m", [1, 3])
def test_rows_that_idle_threads_gather_early_change_nothing(m, monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40_000, 4)) + rng.normal(size=(40_000, 1)))
    data = data.mask(rng.random(data.shape) < 0.2)
    monkeypatch.setattr(CpuBackend, "cache_bytes", 0)
    expected = fcs.mice(data, m, maxit=2, seed=1, n_jobs=1).complete("long")
    early, prefetch = [], Batch.prefetch
    monkeypatch.setattr(Batch, "prefetch", lambda *given: early.append(prefetch(*given)))
    found = fcs.mice(data, m, maxit=2, seed=1, n_jobs=2).complete("long")
    assert len(early) == 8
    assert found.equals(expected)
