"""Ctrl-C, the progress bar, threads, forks and memory."""

import _thread
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl
from support.cases import assert_same_chains, mixed, quiet

import fcs
from fcs.engine import sampler
from fcs.results import running


@pytest.fixture(autouse=True)
def threads_on_small_tables(monkeypatch):
    monkeypatch.setattr(sampler, "_THREADED_WORK", 0)


@pytest.fixture
def interruptible():
    """A process that a shell started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_ends_the_run_and_its_threads(n_jobs):
    calls = []

    def interrupting(y, x, x_new, rng):
        calls.append(1)
        if len(calls) == 10:
            _thread.interrupt_main()
        return rng.choice(y, len(x_new))

    before = threadpoolctl.threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        quiet(mixed(), m=4, maxit=2000, method={"y": interrupting}, n_jobs=n_jobs)
    assert len(calls) < 2000
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fcs")]
    assert threadpoolctl.threadpool_info() == before


def test_a_failure_in_one_thread_ends_the_others():
    def failing(y, x, x_new, rng):
        return rng.choice(y, len(x_new)) * (1 if rng.random() > 0.05 else None)

    with pytest.raises(fcs.FcsValueError, match="'y' raised TypeError"):
        quiet(mixed(), m=4, maxit=2000, method={"y": failing}, n_jobs=2)


@pytest.mark.parametrize(
    ("patience", "print_flag", "shown"), [(-1, True, True), (-1, False, False), (1e9, True, False)]
)
def test_only_a_long_run_shows_progress(patience, print_flag, shown, monkeypatch, capsys):
    monkeypatch.setattr(running, "_PATIENCE_SECONDS", patience)
    fcs.mice(mixed(), print_flag=print_flag, seed=1)
    printed = capsys.readouterr()
    assert ("125/125" in printed.err, printed.out) == (shown, "")


def run(seed):
    return fcs.mice(mixed(), seed=seed, m=4, maxit=2, n_jobs=2, print_flag=False)


def test_concurrent_calls():
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(run, range(6)))
    for seed, imp in enumerate(together):
        assert_same_chains(imp, run(seed))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_calls_after_a_fork():
    expected = run(1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_chains(pool.apply_async(run, [1]).get(timeout=120), expected)


COMPILING = """
import sys, numpy as np
from fcs.jit import kernel

@kernel
def squares(values):
    total = 0.0
    for value in values:
        total += value * value
    return total

print(flush=True)
sys.stdin.read()
print(squares(np.arange(4.0)), len(squares.stats.cache_hits))
"""


def test_processes_that_compile_into_an_empty_cache_at_once_leave_a_sound_one(tmp_path):
    script = tmp_path / "compiling.py"
    script.write_text(COMPILING)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def together(count):
        processes = [subprocess.Popen([sys.executable, script], **options) for _ in range(count)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
            process.stdin = None
        return [process.communicate(timeout=120)[0].split() for process in processes]

    assert [total for total, _ in together(3)] == ["14.0"] * 3
    assert together(1) == [["14.0", "1"]]


CAPPED = """
import re, resource, fcs.results.running, numpy as np, pandas as pd
data = pd.DataFrame(np.random.default_rng(0).normal(size=(100_000, 2)))
data.loc[::2, 0] = None
fcs.mice(data, m=1, maxit=1, n_jobs=1)
fcs.results.running._PATIENCE_SECONDS = 0  # The progress bar must fit too.
used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
try:
    fcs.mice(data, m=10_000)
except fcs.FcsValueError as error:
    print(error)
    print(fcs.mice(data, m=int(re.search(r"m=(\\d+)", str(error))[1]), maxit=1, n_jobs=1).m)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_a_run_too_large_for_a_memory_cap_is_refused_with_a_cure_that_works():
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    message, m = done.stdout.splitlines()
    assert message.startswith("This run needs at least 3.7 GiB")
    assert int(m) > 200
