"""Every method on a small and a large table, beside R's of the same name or miceforest."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import report, tools
from benchmarks.run import Result, Run
from benchmarks.scores import cell_scores
from benchmarks.sessions import Session
from benchmarks.simulated import Design, simulate
from benchmarks.suites.tables import relative_speed

Tables = tuple[pd.DataFrame, pd.DataFrame]
SMALL, LARGE = 300, 10_000
_LIMIT = -0.84  # A fifth of a standard normal column lies below it.
HEADER = [
    *["Method", "Small table", "Against the peer", "Large table", "Against the peer"],
    *["Score, fcs", "Score, peer"],
]
NOTES = f"""\
The same whole call in both tools, on one core, after a warm-up; the best of as many calls as \
start within a second, 10 at most. The least lead comes first. The peer is R mice, or miceforest \
for lightgbm; a dash means that there is none. The small table is {SMALL} × 10, with m = 5 and \
maxit = 5. The large one is {LARGE:,} × 20, with m = 2 and maxit = 2; midastouch has 3,000 rows, \
and lightgbm m = 8. In both, 4 columns of the method's kind are 20% missing; for the default \
methods they are one of each kind. The multilevel methods have one incomplete column of 5, in 30 \
clusters of 10 rows and in 400 of 50. The score, on the large table, is the fair CRPS, or the \
Brier score where all targets are categorical; lower is better, and from so few imputations it is \
uncertain by a few percent."""


class Case(NamedTuple):
    """`table` takes a number of rows, and `python` and `r` are the arguments, as code.

    `rows` and `m` are those of the large table.
    """

    title: str
    table: Callable[[int], Tables]
    python: str
    r: str
    peer: str = "R"
    rows: int = LARGE
    m: int = 2


def _simulated(rows: int, **kinds: int) -> Tables:
    """Gaps in the last four columns only."""
    data, truth = simulate(Design(rows, 10 if rows <= SMALL else 20, 0.2, **kinds))
    return truth.assign(**data.iloc[:, -4:]), truth


def _together(rows: int) -> Tables:
    data, truth = _simulated(rows)
    data.loc[:, data.columns[-4:]] = truth.iloc[:, -4:].mask(data.iloc[:, -1].isna())
    return data, truth


def _censored(rows: int) -> Tables:
    truth = _simulated(rows)[1]
    return truth.assign(**truth.iloc[:, -4:].where(lambda last: last > _LIMIT)), truth


def _counts(rows: int, dispersed: bool, inflated: bool) -> Tables:
    (data, truth), rng = _simulated(rows), np.random.default_rng(1)
    for name in truth.columns[-4:]:
        rates = np.exp(1 + 0.5 * truth[name]) * (rng.gamma(2, 0.5, rows) if dispersed else 1)
        truth[name] = rng.poisson(rates) * (rng.random(rows) > 0.3 * inflated) * 1.0
    return truth.mask(data.isna()), truth


def _mixed(rows: int) -> Tables:
    """One column of each kind has gaps. The numeric one, y, is 0 if x0 < -1; x1 is a group."""
    data, truth = _simulated(rows, binary=1, unordered=1, ordered=1)
    name = truth.columns[-4]
    truth[name] = np.exp(truth[name] / 2).mask(truth.x0 < -1, 0)
    truth["x1"] = (truth.x1 > 0) * 1.0
    truth = truth.rename(columns={name: "y"})
    return truth.mask(data.isna().to_numpy()), truth


def _two_level(method: str, rows: int) -> Tables:
    rng, size = np.random.default_rng(2011), 10 if rows <= SMALL else 50
    g = np.arange(rows) // size
    (x, z, noise), (u, v, e) = rng.normal(size=(3, rows)), rng.normal(size=(3, g[-1] + 1))
    y = u[g] + (1 + 0.3 * v[g]) * x + 0.5 * z + noise
    truth = pd.DataFrame({"g": g + 1.0, "y": y, "x": x, "z": z, "w": (u + e)[g]})
    if method == "2l.bin":
        truth["y"] = pd.Categorical(np.where(y > 0, "b", "a"))
    gaps = g % 5 == 0 if method in ("2lonly.norm", "2lonly.pmm") else rng.random(rows) < 0.2
    target = "w" if method.startswith("2lonly") else "y"
    return truth.assign(**{target: truth[target].mask(gaps)}), truth


def _method(name: str, table: Callable[[int], Tables], python: str = "", r: str = "") -> Case:
    python, r = (", ".join(filter(None, [f"method={name!r}", own])) for own in (python, r))
    return Case(f"`{name}`", table, python, r)


def _multilevel(name: str) -> Case:
    # mice's 2l.norm disregards every predictor that has no random slope.
    codes = [-2, 0, 2, 2, 0] if name == "2l.norm" else [-2, 0, 2, 1, 1]
    matrix = np.zeros((5, 5), dtype=int)
    matrix[1], matrix[4] = codes, [-2, 1, 1, 1, 0]
    flat = ", ".join(map(str, matrix.ravel()))
    return _method(
        name,
        partial(_two_level, name),
        f"predictor_matrix={matrix.tolist()}",
        f"predictorMatrix=matrix(c({flat}), 5, byrow=TRUE, dimnames=rep(list(names(data)), 2))",
    )._replace(rows=20_000, peer="" if name == "2l.pmm" else "R")


def _single_level() -> Iterator[Case]:
    numbers, binary = partial(_simulated), partial(_simulated, binary=4)
    for table, names in [
        (numbers, "pmm norm norm.boot norm.nob norm.predict mean sample cart rf"),
        (numbers, "lasso.norm lasso.select.norm ri"),
        (binary, "logreg logreg.boot lasso.logreg lasso.select.logreg"),
        (partial(_simulated, unordered=4), "polyreg lda"),
        (partial(_simulated, ordered=4), "polr"),
    ]:
        yield from (_method(name, table) for name in names.split())
    yield _method("mnar.norm", numbers, "ums='0.1'", "ums='0.1'")
    yield _method("mnar.logreg", binary, "ums='0.1'", "ums='0.1'")
    yield _method("quadratic", numbers, "quad_outcome='x0'", "quad.outcome='x0'")
    yield _method("midastouch", numbers)._replace(rows=3_000)
    blocks = "blocks=[list(data)[-4:]]", "blocks=list(tail(names(data), 4))"
    yield _method("mpmm", _together, *blocks)
    yield _method("lightgbm", numbers)._replace(peer="miceforest", m=8)
    yield _method("lrd", numbers)._replace(peer="")
    yield _method("censored", _censored, f"below={_LIMIT}")._replace(peer="")
    for name in ("poisson", "negbin", "zip", "zinb"):
        counts = partial(_counts, dispersed=name in ("negbin", "zinb"), inflated=name[0] == "z")
        yield _method(name, counts)._replace(peer="")


def cases() -> Iterator[Case]:
    yield from _single_level()
    yield from map(_multilevel, ["2l.pan", "2l.lmer", "2l.norm", "2l.bin", "2l.pmm"])
    yield from map(_multilevel, ["2lonly.mean", "2lonly.norm", "2lonly.pmm"])
    yield Case("Default methods", _mixed, "", "")
    yield Case("Defaults with `ignore`", _mixed, "ignore=data.x2 > 1", "ignore=data$x2 > 1")
    for name, value in {
        "weights": "1 + data.x2.abs()",
        "by": "'x1'",
        "bounds": "{'y': (0, 3)}",
        "only_if": "{'y': ('x0 >= -1', 0)}",
    }.items():
        yield Case(f"Defaults with `{name}`", _mixed, f"{name}={value}", "", peer="")


def _time(run: Run, case: Case, tool: str, session: Session, is_large: bool) -> Result:
    rows, m, maxit = (case.rows, case.m, 2) if is_large else (SMALL, 5, 5)
    if run.quick:
        rows, m, maxit = min(rows, 500), 2, 1
    data, truth = case.table(rows)
    arguments = case.r if tool == "R" else case.python
    call = tools.impute(m, maxit, arguments)
    tools.load(session, data, run.folder)
    # fcs compiles for the table in hand; a peer has loaded its libraries on the small one.
    if tool == "fcs" or not is_large:
        session.run(call if tool == "fcs" else tools.impute(1, 1, arguments))
    times = [session.run(call)]
    while not run.quick and sum(times) < 1 and len(times) < 10:
        times.append(session.run(call))
    scores = cell_scores(list(tools.completed(session, data, run.folder)), data, truth)
    return {"seconds": min(times), "mark": "", "score": next(iter(scores.values()))}


def _measure(run: Run, tool: str, session: Session) -> Result:
    results = {}
    for case in cases():
        if tool in ("fcs", case.peer):
            print(f"  {case.title}", file=sys.stderr, flush=True)
            results[case.title] = [_time(run, case, tool, session, one) for one in (False, True)]
    return results


def suite(run: Run) -> str:
    ours, r, miceforest = (
        run.result(tool, "every method", partial(_measure, run, tool))
        for tool in ("fcs", "R", "miceforest")
    )
    theirs = r | miceforest

    def pairs(title: str) -> list[tuple[Result, Result]]:
        return list(zip(ours[title], theirs.get(title, [{}, {}]), strict=True))

    def least_lead(title: str) -> float:
        return min(peer.get("seconds", math.inf) / own["seconds"] for own, peer in pairs(title))

    def cells(title: str) -> Iterator[str]:
        yield title
        for own, peer in pairs(title):
            yield from (report.duration(own["seconds"]), relative_speed(own, peer))
        yield from (f"{one['score']:.4f}" if one else report.ABSENT for one in pairs(title)[1])

    rows = [list(cells(title)) for title in sorted(ours, key=least_lead)]
    return f"{report.table(HEADER, rows)}\n\n{NOTES}"
