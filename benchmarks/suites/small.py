"""Small real tables, where overheads and start-up are the whole cost."""

import sys
from functools import partial

from benchmarks import report, tools
from benchmarks.run import Result, Run
from benchmarks.sessions import Session, rscript, time_process

PYTHON = (
    'import fcs; d = fcs.datasets.load("nhanes"); '
    'print(fcs.pool(fcs.with_(fcs.mice(d), fcs.lm("chl ~ age + bmi"))).summary())'
)
R = "library(mice); print(summary(pool(with(mice(nhanes), lm(chl ~ age + bmi)))))"
FIRST = "A new process that imputes and pools nhanes, the first time ever"
CACHED = "The same, with the compiled code cached"


def _processes(run: Run, tool: str) -> Result:
    repeats = range(1 if run.quick else 5)
    if tool == "R":
        command = [rscript(), "-e", f"suppressMessages({{{R}}})"]
        return dict.fromkeys([FIRST, CACHED], min(time_process(command) for _ in repeats))
    cache = str(run.folder / "numba")
    start = partial(time_process, [sys.executable, "-c", PYTHON], NUMBA_CACHE_DIR=cache)
    return {FIRST: start(), CACHED: min(start() for _ in repeats)}


def _measure(run: Run, tool: str, session: Session) -> Result:
    times = {}
    call = tools.impute(1, 1) if run.quick else tools.impute(5, 5)
    for name in ["nhanes", "boys"]:
        tools.load(session, tools.r_table(name, run.folder), run.folder)
        session.run(call)
        times[f"{name}, compiled"] = session.best(call, once=run.quick)
    return times | _processes(run, tool)


def suite(run: Run) -> str:
    ours, theirs = (run.result(t, "small", partial(_measure, run, t)) for t in ["fcs", "R"])
    notes = (
        "Default methods, m = 5 and maxit = 5. Compiled calls use one core. The first time ever is "
        "one run with an empty Numba cache; every other time is the best of several."
    )
    return f"{report.against_r('Task', ours, theirs)}\n\n{notes}"
