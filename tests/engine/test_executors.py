"""Chains and analyses on an executor give exactly what they give locally."""

import os
import threading
import warnings
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest

import fcs

WorkerPool = pytest.importorskip("fcs.engine.executors").WorkerPool


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(150, 4)) + rng.normal(size=(150, 1)), columns=[*"abcd"])
    frame["n"] = pd.array(np.rint(frame.a), dtype="Int64")
    frame["g"] = pd.cut(frame.b + rng.normal(size=150), 3, labels=[*"xyz"], ordered=False)
    frame = frame.mask(rng.random(frame.shape) < 0.15)
    return frame.assign(ab=frame.a * frame.b)


def heard(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [(one.category, str(one.message)) for one in caught]


def assert_same(one, other):
    for name in ("chain_mean", "chain_var", "logged_events"):
        pd.testing.assert_frame_equal(getattr(one, name), getattr(other, name), check_exact=True)
    pd.testing.assert_frame_equal(one.complete("long"), other.complete("long"), check_exact=True)


def varied(data, **more):
    method = {
        "a": "cart",
        "b": lambda y, x, x_new, rng: rng.choice(y, len(x_new)),
        "n": "norm",
        "ab": fcs.passive(lambda d: d.a * d.b, uses=["a", "b"]),
    }
    how = {"post": {"c": lambda v: v.clip(-1, 1)}, "formulas": None, "bounds": {"d": (-9, 9)}}
    return fcs.mice(data, m=3, maxit=2, method=method, seed=3, **how, **more)


def test_a_client_gives_the_local_run_with_its_events_and_warnings(data, client):
    local, expected = heard(lambda: varied(data))
    remote, given = heard(lambda: varied(data, executor=client))
    assert_same(local, remote)
    assert given == expected != []
    assert_same(*(heard(lambda e=e: local.iterate(1, executor=e))[0] for e in (None, client)))


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_so_does_any_executor(data, kind):
    pool = (
        ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(1, get_context("spawn"))
    )
    with pool:
        local, remote = (heard(lambda e=e: varied(data, executor=e))[0] for e in (None, pool))
        fits = [local.with_(fcs.lm("a ~ b + g"), executor=e).tidy() for e in (None, pool)]
    assert_same(local, remote)
    pd.testing.assert_frame_equal(*fits, check_exact=True)


class Pickling(Executor):
    """Runs jobs at once, on what another process would be sent."""

    _max_workers = 2

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            {"method": {"a": name}}
            for name in ("rf", "midastouch", "lasso.norm", "norm.boot", "ri")
        ),
        {"formulas": ["a ~ ns(b, 2) * g", "b ~ a"], "data_init": "zeros"},
        {"only_if": {"a": ("b > 0", 0)}, "weights": np.arange(150.0), "by": "half"},
        {"substantive": fcs.lm("c ~ a * b")},
    ],
    ids=lambda given: str(given.get("method") or next(iter(given))),
)
def test_every_kind_of_plan_survives_the_journey(data, arguments):
    frame = data[[*"abcg"]].assign(half=np.arange(150) % 2)
    if "data_init" in arguments:
        arguments = arguments | {"data_init": frame.fillna({"a": 0})}
    how = {"m": 3, "maxit": 1, "seed": 1} | arguments
    runs = [heard(lambda e=e: fcs.mice(frame, executor=e, **how)) for e in (None, Pickling())]
    assert_same(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


def test_a_plugin_that_only_the_client_knows(data, client):
    class Plugin:
        @fcs.hookimpl
        def fcs_methods(self):
            return {"shifted": lambda y, x, x_new, rng: rng.choice(y, len(x_new)) + 0.5}

    fcs.register_plugin(plugin := Plugin())
    try:
        runs = [fcs.mice(data[[*"abc"]], 2, "shifted", seed=1, executor=e) for e in (None, client)]
    finally:
        fcs.unregister_plugin(plugin)
    assert_same(*runs)


def test_the_data_is_sent_once_and_without_copies(client, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(20_000, 3))).mask(rng.random((20_000, 3)) < 0.02)
    sent, submit = [], client.submit

    def counted(function, first, *rest, **how):
        sent.extend([len(first)] if isinstance(first, bytes) else [])
        return submit(function, first, *rest, **how)

    monkeypatch.setattr(client, "submit", counted)
    fcs.mice(frame, m=4, method="norm", maxit="auto", seed=1, executor=client)
    assert len(sent) == 1
    assert sent[0] < 1.4 * frame.to_numpy().nbytes


def test_large_data_gives_no_warning_and_reaches_every_worker(client):
    crew = WorkerPool(client)
    jobs = [lambda _: os.getpid() for _ in crew.shares(4)]
    workers, given = heard(lambda: set(crew.run(bytes(20_000_000), jobs)))
    assert (len(workers), given) == (2, [])


def test_a_cluster_scaled_to_zero_and_a_lone_worker_that_restarts(data, tmp_path, local_options):
    distributed = pytest.importorskip("distributed")
    here, marker = os.getpid(), tmp_path / "has_crashed"

    def crash_once(values):
        if os.getpid() != here and not marker.exists():
            marker.touch()
            os._exit(1)
        return values

    how = {"m": 2, "maxit": 1, "seed": 1, "post": {"a": crash_once}, "print_flag": False}
    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=1, **local_options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=600)
        remote = fcs.mice(data[[*"abc"]], executor=client, **how)
    assert marker.exists()
    assert_same(fcs.mice(data[[*"abc"]], **how), remote)


def test_errors_and_warnings_come_back(data, client):
    def noisy(values):
        warnings.warn("careful", DeprecationWarning, stacklevel=1)
        return values

    frame = data[[*"abc"]]
    with pytest.warns(DeprecationWarning, match="careful"):
        imp = fcs.mice(frame, m=2, maxit=1, post={"a": noisy}, executor=client)
    with pytest.raises(fcs.FcsError, match="post for column 'a' raised ZeroDivisionError"):
        fcs.mice(frame, post={"a": lambda v: 1 / 0}, executor=client)
    with pytest.raises(fcs.FcsError, match="cannot be sent"):
        fcs.mice(frame, post={"a": lambda v, lock=threading.Lock(): v}, executor=client)  # noqa: B008
    with pytest.raises(fcs.FcsError, match="executor must be"):
        fcs.mice(frame, executor=2)
    with pytest.warns(DeprecationWarning, match=r"careful \(In every imputation"):
        means = imp.with_(lambda d: noisy(d.a.mean()), executor=client)
    assert list(means) == [table.a.mean() for table in imp]
    with pytest.raises(fcs.FcsError, match=r"Imputation 1 of 2.*'z'"):
        imp.with_(lambda d: fcs.lm("a ~ z")(d), executor=client)
