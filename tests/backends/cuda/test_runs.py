"""Whole runs on the array back end."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.cases import assert_faithful, assert_same_chains, mixed, quiet

import fcs
from fcs.methods import Norm


def with_passive():
    data = mixed()
    return data.assign(ratio=np.exp(data.y / 4) / (1 + data["count"] ** 2))


def narrow_types():
    return mixed().astype({"y": "float32", "count": "Int64"})


def on_host(imp):
    events = imp.logged_events
    return set(events.dep[events.out.str.contains("ran on the host")])


def assert_like_the_cpu(backend, data, **arguments):
    ours, theirs = (quiet(data, m=3, maxit=2, device=one, **arguments) for one in (backend, "cpu"))
    for found, expected in zip(ours, theirs, strict=True):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
    pd.testing.assert_frame_equal(ours.chain_var, theirs.chain_var, rtol=1e-6)
    return ours


def with_copies():
    data = mixed()
    data = data.assign(twice=2 * data.y, half=pd.cut(data.y, [-9, 0, 9]), late=90 * data.x + data.y)
    return data.assign(twice=data.twice.mask(ROWS % 10 == 0))


ROWS = np.arange(300)
COVERED = {
    "defaults": (mixed, {}),
    "norm": (narrow_types, {"method": {"y": "norm", "count": "norm.boot", "flag": "logreg.boot"}}),
    "improper": (mixed, {"method": {"y": "norm.predict", "count": "norm.nob", "kind": "sample"}}),
    "pmm": (mixed, {"method": "pmm", "blots": {"count": {"exclude": 0}, "kind": {"trim": 2}}}),
    "ignore": (mixed, {"ignore": ROWS % 3 == 0, "method": {"y": "mean"}}),
    "where": (mixed, {"where": mixed().isna() | (ROWS % 7 == 0)[:, None]}),
    "predictors": (mixed, {"predictor_matrix": fcs.quickpred(mixed(), mincor=0.45)}),
    "passive": (with_passive, {"method": {"ratio": "~ I(exp(y / 4) / (1 + count^2))"}}),
    "together": (with_copies, {}),
    "starts": (mixed, {"data_init": mixed(missing=0)}),
}
ON_HOST = {
    "method": ({"method": {"y": "cart"}}, {"y"}),
    "function": ({"method": {"y": lambda y, x, x_new, rng: rng.choice(y, len(x_new))}}, {"y"}),
    "post": ({"post": {"count": lambda values, rows: values + rows["y"].round()}}, {"count"}),
    "bounds": ({"bounds": {"y": (0, None)}}, {"y"}),
    "gate": ({"only_if": {"count": ("flag == 'yes'", 0)}}, {"count", "flag"}),
    "formula": ({"formulas": ["y ~ x * count", "count ~ y + flag", "flag ~ y"]}, {""}),
    "weights": ({"weights": 1 + ROWS % 3}, {"y", "count", "flag", "kind", "grade"}),
}


@pytest.mark.parametrize("case", COVERED)
def test_covered_runs_stay_on_the_device_and_equal_the_cpu(backend, case):
    make, arguments = COVERED[case]
    assert not on_host(assert_like_the_cpu(backend, make(), **arguments))


@pytest.mark.parametrize("case", ON_HOST)
def test_other_steps_run_on_the_host_and_are_logged(backend, case):
    arguments, expected = ON_HOST[case]
    assert on_host(assert_like_the_cpu(backend, mixed(), **arguments)) == expected


def test_a_subclass_is_not_trusted_with_the_device(backend):
    class Clipped(Norm):
        def impute(self, model, recipients):
            return np.asarray(super().impute(model, recipients)).clip(0, 1)

    assert on_host(assert_like_the_cpu(backend, mixed(), method={"y": Clipped()})) == {"y"}


def test_results_depend_on_neither_m_nor_pauses_nor_batches(backend, monkeypatch):
    data, arguments = mixed(), {"method": {"y": "norm.boot"}, "device": backend}
    whole = quiet(data, m=5, maxit=2, **arguments)
    assert_faithful(whole, data)
    assert_same_chains(quiet(data, m=1, maxit=2, **arguments), whole)
    assert_same_chains(quiet(data, m=5, maxit=1, **arguments).iterate(device=backend), whole)
    sizes, fetch = [], backend.fetch
    monkeypatch.setattr(backend, "fetch", lambda *two: sizes.append(len(two[0])) or fetch(*two))
    monkeypatch.setattr(backend, "free_bytes", lambda: 500_000)
    assert_same_chains(quiet(data, m=5, maxit=2, **arguments), whole)
    assert len(sizes) > 1
    assert sum(sizes) == 5


def test_too_little_memory_is_refused_before_any_is_taken(backend, monkeypatch):
    monkeypatch.setattr(backend, "free_bytes", lambda: 10_000)
    monkeypatch.setattr(backend, "blank_panel", None)
    with pytest.raises(fcs.FcsValueError, match="on the device even for one chain"):
        quiet(mixed(), device=backend)


def no_driver():
    raise RuntimeError("cudaErrorNoDevice")


@pytest.mark.parametrize(
    ("device", "count", "message"),
    [
        ("gpu", None, "must be 'cpu', 'cuda'"),
        ("cuda", None, "needs CuPy"),
        ("cuda", no_driver, "finds 0 GPUs .cudaErrorNoDevice"),
        ("cuda:2", lambda: 2, "finds 2 GPUs"),
    ],
)
def test_a_device_that_is_not_there_is_a_clear_error(monkeypatch, device, count, message):
    runtime = SimpleNamespace(getDeviceCount=count)
    monkeypatch.setitem(
        sys.modules, "cupy", count and SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    )
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.mice(mixed(), device=device)
