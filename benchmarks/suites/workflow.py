"""Every tool around `mice`, on a short and a long table, against R's where it has one."""

import math
from functools import partial

from benchmarks import report, tools
from benchmarks.run import Result, Run
from benchmarks.sessions import Session
from benchmarks.simulated import Design, simulate
from benchmarks.suites.workflow_tasks import SETUP, TASKS

DESIGN = Design(50_000, 10, 0.1, binary=1, unordered=1)


def _measure(run: Run, design: Design, tool: str, session: Session) -> Result:
    tools.load(session, simulate(design)[0], run.folder)
    session.run(f"folder = {run.folder.as_posix()!r}")
    session.run(getattr(SETUP, tool))
    times = {}
    for task, versions in TASKS.items():
        if code := getattr(versions, tool):
            first = session.run(code)
            # A slow call is steady, and one of R's has nothing to warm up.
            repeats = 2 if first < 1 else int(tool == "fcs")
            times[task] = min((session.run(code) for _ in range(repeats)), default=first)
    return times


def suite(run: Run) -> str:
    designs = [
        DESIGN._replace(rows=rows) for rows in ([500, 1000] if run.quick else [1000, DESIGN.rows])
    ]
    short, long = (
        [run.result(t, str(design), partial(_measure, run, design, t)) for t in ["fcs", "R"]]
        for design in designs
    )

    def least_speed(task: str) -> float:
        return min(theirs.get(task, math.inf) / ours[task] for ours, theirs in (short, long))

    rows = [
        [
            task,
            *(
                cell
                for ours, theirs in (short, long)
                for cell in (
                    report.duration(ours[task]),
                    report.speed_up(ours[task], theirs.get(task)),
                )
            ),
        ]
        for task in sorted(long[0], key=least_speed)
    ]
    header = ["Task", *(cell for one in designs for cell in (f"{one.rows:,} rows", "Against R"))]
    notes = (
        f"Table: {DESIGN.title} missing, or fewer of its rows; m = 5; the better of two calls "
        "after a warm-up, with BLAS on one thread. Where the first call takes over a second, "
        "R's first counts, and the second of fcs. "
        "The least lead comes first. ampute, mcar, little_test and compare use 7 numeric columns, "
        "and plots are written as PNG."
    )
    return f"{report.table(header, rows)}\n\n{notes}"
