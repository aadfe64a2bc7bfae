"""Whole calls on simulated tables: time and accuracy beside R and the Python peers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import report, tools
from benchmarks.run import Result, Run
from benchmarks.scores import accuracy
from benchmarks.sessions import Session
from benchmarks.simulated import Design, simulate

M = MAXIT = 5
PYTHON_PEERS = ["pystatistics", "statsmodels", "sklearn"]
DESIGNS = [
    Design(10_000, 20, 0.2),
    Design(100_000, 50, 0.2),
    Design(5_000, 200, 0.1),
    Design(20_000, 30, 0.15, binary=6, unordered=3, ordered=3),
]
HEADER = [
    *["Table, missing", "Tool", "Time", "Speed against R", "Against the fastest Python peer"],
    *["CRPS", "Brier", "Coefficient error"],
]
NOTES = f"""\
Whole calls with m = {M} and maxit = {MAXIT}, after a warm-up, on one core unless stated; the best \
of 3 or more runs, or of fewer past 15 s. ≈ marks a time scaled from one sweep of one chain \
(set-up + {M * MAXIT} × sweep), and > the like bound where that sweep was stopped. CRPS (numeric \
cells) and Brier score (categorical cells) are in their fair form; lower is better. The \
coefficient is that of x2 in x1 ~ x0 + x2 + x3; its error is against the complete-data fit, and in \
brackets in that fit's standard errors."""
CODES_NOTE = " statsmodels and scikit-learn take categories as codes, rounded to the nearest level."


def estimate(session: Session, options: Mapping[str, Any], limit: float) -> Result:
    """Scale one sweep of one chain to a whole call. The set-up counts once."""
    setup = session.run(tools.impute(1, 0, **options))
    first = session.run_within(tools.impute(1, 1, **options), setup + limit)
    sweep = limit if first is None else max(first - setup, 0)
    return {"seconds": setup + M * MAXIT * sweep, "mark": ">" if first is None else "≈"}


def measure(
    run: Run, design: Design, options: Mapping[str, Any], is_peer: bool, session: Session
) -> Result:
    data, truth = simulate(design)
    call = tools.impute(M, MAXIT, **options)
    # Peers warm up by loading their libraries; fcs compiles for the table in hand.
    tools.load(session, simulate(design.shrunk())[0] if is_peer else data, run.folder)
    session.run(tools.impute(1, 1, **options) if is_peer else call)
    if is_peer:
        tools.load(session, data, run.folder)
        scaled = estimate(session, options, run.sweep_limit)
        if scaled["mark"] == ">" or scaled["seconds"] > run.budget:
            return scaled
    seconds = session.best(call, once=run.quick)
    scores = accuracy(tools.completed(session, data, run.folder), data, truth)
    return {"seconds": seconds, "mark": "", **scores}


def relative_speed(result: Result, baseline: Result) -> str:
    """Write how many times as fast `result` is, marked as its two times require."""
    ours, theirs = result.get("mark"), baseline.get("mark")
    if not result or not baseline or result is baseline or ours == theirs == ">":
        return report.ABSENT
    mark = "<" if ours == ">" else ">" if theirs == ">" else ours or theirs
    return f"{mark} {report.speed_up(result['seconds'], baseline['seconds'])}".strip()


def _accuracy_cells(result: Result) -> list[str]:
    if "error" not in result:
        return ["not measured", report.ABSENT, report.ABSENT]
    scores = [f"{result[key]:.4f}" if key in result else report.ABSENT for key in ["crps", "brier"]]
    return [*scores, f"{result['error']:+.4f} ({result['error'] / result['standard_error']:+.1f})"]


@dataclass
class Comparison:
    """A suite. `options`, such as ``method``, go to fcs and to every one of `peers`."""

    designs: Sequence[Design]
    options: Mapping[str, Any]
    peers: Sequence[str]

    def _result(self, run: Run, design: Design, tool: str, **extra: Any) -> Result:
        options = {**self.options, **extra}
        case = f"{design} {options}"
        return run.result(tool, case, partial(measure, run, design, options, tool != "fcs"))

    def _rows(self, run: Run, design: Design) -> Iterator[list[str]]:
        ours = {
            "fcs": self._result(run, design, "fcs", n_jobs=1),
            "fcs, two cores": self._result(run, design, "fcs", n_jobs=2),
        }
        peers = {tool: self._result(run, design, tool) for tool in self.peers}
        python = [result for tool, result in peers.items() if tool != "R" and result]
        baselines = [peers.get("R", {}), min(python, key=lambda r: r["seconds"], default={})]
        titled = ours | {tools.TOOLS[tool].title: result for tool, result in peers.items()}
        for title, result in titled.items():
            time = f"{result['mark']} {report.duration(result['seconds'])}" if result else "not run"
            speeds = [relative_speed(result, baseline) for baseline in baselines]
            first = design.title if title == "fcs" else ""
            yield [first, title, time.strip(), *speeds, *_accuracy_cells(result)]

    def __call__(self, run: Run) -> str:
        designs = [design.shrunk() if run.quick else design for design in self.designs]
        table = report.table(HEADER, [row for d in designs for row in self._rows(run, d)])
        return f"{table}\n\n{NOTES}{CODES_NOTE if 'sklearn' in self.peers else ''}"
