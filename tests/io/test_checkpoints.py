"""Runs that save themselves, and resume."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.kinds import every_dtype
from support.likeness import assert_same

import fcs
from fcs.results import running

DATA = fcs.datasets.load("nhanes2")
CHILD = """
import os, signal, sys
import fcs
from fcs.results import running

running._LEAST_SECONDS = running._WORK_PER_SAVE = 0
synced = []

def die_within_third_save(descriptor):
    synced.append(descriptor)
    if len(synced) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = die_within_third_save
data = fcs.datasets.load("nhanes2")
fcs.mice(data, maxit=6, post={"bmi": lambda v: v + 1}, checkpoint=sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fcs"


@pytest.fixture
def every_sweep(monkeypatch):
    monkeypatch.setattr(running, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(running, "_WORK_PER_SAVE", 0)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_without_a_seed_resumes(path):
    child = subprocess.run([sys.executable, "-c", CHILD, path], cwd=Path(fcs.__file__).parents[1])
    assert child.returncode == -signal.SIGKILL
    killed, post = fcs.load(path), {"bmi": lambda v: v + 1}
    assert killed.iteration == 2
    resumed = fcs.mice(DATA, maxit=6, post=post, checkpoint=path)
    assert_same(resumed, fcs.mice(DATA, maxit=6, post=post, seed=killed.seed))
    assert_same(fcs.load(path), resumed)


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
def test_pauses_change_nothing(path, every_sweep):
    arguments = {"m": 2, "maxit": 3, "seed": 1, "method": {"float": "", "zoned": "norm"}}
    data = every_dtype()
    assert_same(fcs.mice(data, checkpoint=path, **arguments), fcs.mice(data, **arguments))


@pytest.mark.parametrize("maxit", [9, "auto"])
def test_an_interrupted_run_does_only_the_rest(maxit, path, every_sweep):
    seen = SimpleNamespace(calls=0)

    def post(values):
        seen.calls += 1
        if seen.calls == 28:
            raise KeyboardInterrupt
        return values

    arguments = {
        "maxit": maxit,
        "seed": 1,
        "post": {"bmi": post},
        "data_init": DATA.ffill().bfill(),
    }
    with pytest.raises(KeyboardInterrupt):
        fcs.mice(DATA, checkpoint=path, **arguments)
    for _ in range(2):
        resumed = fcs.mice(DATA, checkpoint=path, **arguments)
        assert seen.calls == 28 + 5 * (resumed.iteration - 5)
    assert_same(resumed, fcs.mice(DATA, **arguments))


def test_a_fast_run_saves_twice(path, monkeypatch):
    saved = []
    monkeypatch.setattr(running, "_LEAST_SECONDS", 1e6)
    monkeypatch.setattr("fcs.io.runs.save", lambda run, *_, **__: saved.append(run.iteration))
    fcs.mice(DATA, maxit=30, checkpoint=path)
    assert saved == [1, 30]


def shifted(by):
    return {"bmi": lambda values: values + by}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA.assign(bmi=DATA.bmi + 1e-9)}, "other data"),
        ({"data": DATA.astype({"bmi": "Float64"})}, "other data"),
        ({"seed": 2}, "other arguments"),
        ({"seed": None}, "other arguments"),
        ({"m": 3}, "other arguments"),
        ({"donors": 3}, "other arguments"),
        ({"data_init": DATA.ffill().bfill()}, "other arguments"),
        ({"post": shifted(2)}, "other arguments"),
        ({"post": {"bmi": lambda values: values * 2}}, "other arguments"),
        ({"maxit": "auto"}, "other arguments"),
        ({"maxit": 1}, "more than maxit"),
    ],
)
def test_another_run_is_refused(change, message, path):
    arguments = {"data": DATA, "m": 2, "maxit": 2, "seed": 1, "post": shifted(1)}
    fcs.mice(**arguments, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.mice(**arguments | change, checkpoint=path)
    assert path.read_bytes() == before


def test_other_files_are_left_alone(path):
    for write in (DATA.to_csv, fcs.mice(DATA, seed=1).save):
        write(path)
        before = path.read_bytes()
        with pytest.raises(fcs.FcsValueError, match=r"written by Mids\.save"):
            fcs.mice(DATA, seed=1, checkpoint=path)
        assert path.read_bytes() == before


def test_a_larger_maxit_goes_on(path):
    for maxit in (0, 2, 3):
        ours = fcs.mice(DATA, maxit=maxit, seed=1, checkpoint=path, n_jobs=1 + maxit)
        assert_same(ours, fcs.mice(DATA, maxit=maxit, seed=1))


@pytest.mark.parametrize(
    ("rule", "first", "second"),
    [
        ("v + delta['bmi']", {"bmi": 1}, {"bmi": 2}),
        ("v + delta[0]", [1], [2]),
        ("v + delta.bmi.std()", DATA, DATA.assign(bmi=2 * DATA.bmi)),
        ("v.map(lambda one: one + delta)", 1, 2),
        ("v + delta.year / 1000", pd.Timestamp(2020, 1, 1), pd.Timestamp(2021, 1, 1)),
        ("v + delta.bmi", SimpleNamespace(bmi=1), SimpleNamespace(bmi=2)),
        ("v + delta.a.b", *(SimpleNamespace(a=SimpleNamespace(b=k)) for k in (1, 2))),
        ("v + delta()", lambda: 1, lambda: 2),
    ],
)
def test_what_a_function_reads_is_compared(rule, first, second, path):
    def run(delta):
        post = {"bmi": eval(f"lambda v: {rule}", {"delta": delta})}
        return fcs.mice(DATA, m=1, maxit=1, seed=1, post=post, checkpoint=path)

    assert_same(run(first), run(first))
    with pytest.raises(fcs.FcsValueError, match="other arguments"):
        run(second)


def test_a_method_s_own_code_is_compared(path):
    source = """
class Constant(fcs.Method):
    def fit(self, training):
        return {}

    def impute(self, model, recipients):
        return np.full((1, len(recipients.dense(0))), %s)
"""

    def run(value):
        exec(source % value, known := {"fcs": fcs, "np": np})
        return fcs.mice(DATA, 1, {"bmi": known["Constant"]()}, maxit=1, seed=1, checkpoint=path)

    assert_same(run(25.0), run(25.0))
    with pytest.raises(fcs.FcsValueError, match="other arguments"):
        run(30.0)


HOLDER = """
import sys
import fcs

def wait(values):
    print("running", flush=True)
    sys.stdin.read()

fcs.mice(fcs.datasets.load("nhanes2"), post={"bmi": wait}, checkpoint=sys.argv[1])
"""


def test_a_live_run_keeps_its_checkpoint_until_it_is_killed(path):
    command, root = [sys.executable, "-c", HOLDER, path], Path(fcs.__file__).parents[1]
    with subprocess.Popen(
        command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline().strip() == b"running"
            with pytest.raises(fcs.FcsValueError, match="in use by a run that is still going"):
                fcs.mice(DATA, checkpoint=path)
        finally:
            child.kill()
    assert fcs.mice(DATA, checkpoint=path).iteration == 5


def test_two_runs_in_one_process_share_no_checkpoint(path):
    def post(values):
        with pytest.raises(fcs.FcsValueError, match="still going"):
            fcs.mice(DATA, checkpoint=path)
        return values

    assert fcs.mice(DATA, 1, maxit=1, post={"bmi": post}, checkpoint=path).iteration == 1
