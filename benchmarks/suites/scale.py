"""How time and memory grow with the rows, and shrink with the cores. Memory needs Linux."""

import re
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import report, tools
from benchmarks.run import Result, Run
from benchmarks.sessions import Session
from benchmarks.simulated import Design

LONG = Design(10_000_000, 30, 0.1)
WIDE = Design(1_000_000, 50, 0.2)
_REPEATED_SECONDS = 30
_SIMULATE = """
from benchmarks.simulated import Design, simulate
from benchmarks.suites.scale import *
prepared = simulate({design!r})[0]
impute(prepared.iloc[:20_000], m=5, maxit=1, seed=1)
before = resident_bytes("VmRSS")
Path("/proc/self/clear_refs").write_text("5")
"""


def resident_bytes(figure: str) -> int:
    (kilobytes,) = re.findall(rf"{figure}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def ceilings() -> Result:
    """One core's multiplications and additions a second, and the bytes that it can read."""
    square, long = np.random.default_rng(0).random((1500, 1500)), np.ones(1 << 26)
    tasks = {"flops": (lambda: square @ square, 2 * 1500**3), "bytes": (long.max, long.nbytes)}
    rates = dict.fromkeys(tasks, 0.0)
    for name, (task, work) in [*tasks.items()] * 3:
        start = time.perf_counter()
        task()
        rates[name] = max(rates[name], work / (time.perf_counter() - start))
    return rates


def floor(design: Design, m: int, maxit: int, rates: Result) -> float:
    """The least seconds of one core for the products and the reading alone; see the notes."""
    n, p, share = design[:3]
    reading = 8 * n * p * (1 + m * share) / rates["bytes"]
    products = m * (share + 1 / p) * n * p * p / rates["flops"]
    return maxit * (p - 1) * (max(reading, 2 * m * n * p / rates["flops"]) + products)


def _measure(design: Design, m: int, maxit: int, n_jobs: int, session: Session) -> Result:
    session.run(_SIMULATE.format(design=design))
    seconds = session.run(tools.impute(m, maxit, n_jobs=n_jobs))
    memory = session.value("resident_bytes('VmHWM') - before")
    if seconds < _REPEATED_SECONDS:
        seconds = min(seconds, session.run(tools.impute(m, maxit, n_jobs=n_jobs)))
    return {"seconds": seconds, "memory": memory, "rates": session.value("ceilings()")}


def _tabulate(run: Run, cases: list[tuple[Design, int, int]], maxit: int) -> str:
    rows, alone, rates = [], {}, {}
    for design, m, n_jobs in cases:
        design = design._replace(rows=design.rows // 100) if run.quick else design
        result = run.result(
            "fcs", f"{design} {m} {n_jobs}", partial(_measure, design, m, maxit, n_jobs)
        )
        seconds, memory, rates = result["seconds"], result["memory"], result["rates"]
        if n_jobs == 1:
            alone[design, m] = seconds
        gain = report.speed_up(seconds, alone.get((design, m))) if n_jobs > 1 else report.ABSENT
        times = [report.duration(t) for t in (seconds, floor(design, m, maxit, rates) / n_jobs)]
        share = (
            f"{report.figure(memory / 1e9)} GB, {memory / (8 * design.rows * design.columns):.2f}×"
        )
        rows.append([design.title, str(m), str(n_jobs), *times, gain, share])
    header = ["Table, missing", "m", "Cores", "Time", "Floor", "Against one core", "Memory"]
    notes = (
        f"Whole calls with maxit = {maxit}; the better of two, or one past {_REPEATED_SECONDS} s. "
        "Memory is the peak beyond the caller's frame, "
        "also as a multiple of it. The floor counts, for each step, one reading of the table and "
        "its imputed cells, and the recipients' cross-products, but no sorting or matching. "
        f"A core does {rates['flops'] / 1e9:.0f} GFlop/s and reads {rates['bytes'] / 1e9:.0f} GB/s."
    )
    return f"{report.table(header, rows)}\n\n{notes}"


def suite(run: Run) -> str:
    short, middle = (LONG._replace(rows=LONG.rows // k) for k in (100, 10))
    cases = [(short, 5, 2), *((middle, m, n) for m in (1, 5) for n in (1, 2)), (LONG, 5, 2)]
    return _tabulate(run, cases, maxit=5)


def cores(run: Run) -> str:
    """For a machine with 16 cores."""
    return _tabulate(run, [(WIDE, 16, n_jobs) for n_jobs in (1, 16)], maxit=2)
