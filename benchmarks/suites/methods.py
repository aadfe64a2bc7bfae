"""Each further method beside R's of the same name, and lightgbm beside miceforest."""

from collections.abc import Callable, Iterator
from functools import cache, partial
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
HEADER = ["Method", "Table", "m × maxit", "fcs", "Peer", "Speed-up", "Score, fcs", "Score, peer"]
NOTES = """\
The same whole call in both tools, on one core, after a warm-up. The peer is R mice, or miceforest \
for lightgbm; mice has no lrd or 2l.pmm. > marks a peer that was stopped. The score is the fair \
CRPS, or the Brier score for categorical targets; lower is better, and from so few imputations it \
is uncertain by a few percent. In brandsma, a fifth of the \
target is removed from the complete rows."""


class Case(NamedTuple):
    """`python` and `r` are further arguments, as code."""

    method: str
    title: str
    table: Callable[[Run], Tables]
    m: int = 2
    maxit: int = 2
    python: str = ""
    r: str = ""
    peer: str = "R"


def _simulated(design: Design, n_incomplete: int, run: Run, together: bool = False) -> Tables:
    """Gaps in the last `n_incomplete` columns only; `together`, in the same rows."""
    data, truth = simulate(design._replace(rows=400) if run.quick else design)
    gaps = data.isna()
    gaps.iloc[:, :-n_incomplete] = False
    if together:
        gaps.iloc[:, -n_incomplete:] = gaps.iloc[:, [-1] * n_incomplete].to_numpy()
    return truth.mask(gaps), truth


def _bent(run: Run) -> Tables:
    """Products and curves, which are what trees are for."""
    data, truth = simulate(Design(400 if run.quick else 5_000, 10, 0.2))
    truth["x2"] = truth.x0 * truth.x1 + 0.4 * truth.x2
    truth["x4"] = np.sin(2 * truth.x3) + truth.x5.abs() + 0.4 * truth.x4
    return truth.mask(data.isna()), truth


def _brandsma(run: Run) -> pd.DataFrame:
    names = {"sch": "g", "lpo": "y", "iqv": "x", "ses": "z", "ssi": "w"}
    return tools.r_table("brandsma", run.folder)[list(names)].dropna().rename(columns=names)


def _clusters(run: Run) -> pd.DataFrame:
    rng, n_clusters = np.random.default_rng(2011), 40 if run.quick else 2_000
    g = np.repeat(np.arange(n_clusters), 50)
    (x, z, noise), (u, v, e) = rng.normal(size=(3, len(g))), rng.normal(size=(3, n_clusters))
    w = (u + e)[g]
    y = u[g] + (1 + 0.3 * v[g]) * x + 0.5 * z + noise
    return pd.DataFrame({"g": g + 1.0, "y": y, "x": x, "z": z, "w": w})


def _two_level(source: Callable[[Run], pd.DataFrame], method: str, run: Run) -> Tables:
    truth, rng = source(run).reset_index(drop=True), np.random.default_rng(1)
    if method == "2l.bin":
        truth["y"] = pd.Categorical(np.where(truth.y > truth.y.median(), "b", "a"))
    gaps = rng.random(len(truth)) < 0.2
    if method in ("2lonly.norm", "2lonly.pmm"):
        gaps = truth.g % 5 == 0
    target = "w" if method.startswith("2lonly") else "y"
    return truth.assign(**{target: truth[target].mask(gaps)}), truth


def _multilevel(method: str, title: str, source: Callable[[Run], pd.DataFrame]) -> Case:
    # mice's 2l.norm disregards every predictor that has no random slope.
    codes = [-2, 0, 2, 2, 0] if method == "2l.norm" else [-2, 0, 2, 1, 1]
    matrix = np.zeros((5, 5), dtype=int)
    matrix[1], matrix[4] = codes, [-2, 1, 1, 1, 0]
    flat = ", ".join(map(str, matrix.ravel()))
    is_slow = method.startswith("2l.") and (source is _clusters or method != "2l.pan")
    return Case(
        method,
        title,
        partial(_two_level, source, method),
        *((2, 2) if is_slow else (5, 5)),
        python=f"predictor_matrix={matrix.tolist()}",
        r=f"predictorMatrix=matrix(c({flat}), 5, byrow=TRUE, dimnames=rep(list(names(data)), 2))",
        peer="" if method == "2l.pmm" else "R",
    )


def _cases() -> Iterator[Case]:
    design = Design(10_000, 20, 0.2)
    every = "10,000 × 20, 19 incomplete", partial(_simulated, design, 19)
    numbers = "10,000 × 20, 4 incomplete", partial(_simulated, design, 4)
    binary = "10,000 × 20, 4 binary", partial(_simulated, design._replace(binary=4), 4)
    yield from (Case(method, *every) for method in ("rf", "cart"))
    yield Case("lightgbm", *numbers, m=8, peer="miceforest")
    yield Case("lightgbm", "5,000 × 10, curved", _bent, m=8, peer="miceforest")
    yield from (Case(method, *numbers) for method in ("lasso.norm", "lasso.select.norm", "ri"))
    yield from (Case(method, *binary) for method in ("lasso.logreg", "lasso.select.logreg", "lda"))
    yield Case("mnar.norm", *numbers, python="ums='0.1'", r="ums='0.1'")
    yield Case("mnar.logreg", *binary, python="ums='0.1'", r="ums='0.1'")
    yield Case("quadratic", *numbers, python="quad_outcome='x0'", r="quad.outcome='x0'")
    yield Case(
        "midastouch", "3,000 × 20, 4 incomplete", partial(_simulated, Design(3_000, 20, 0.2), 4)
    )
    block = "'x16', 'x17', 'x18', 'x19'"
    together = partial(_simulated, design, 4, together=True)
    yield Case(
        "mpmm", numbers[0], together, 5, 5, f"blocks=[[{block}]]", f"blocks=list(c({block}))"
    )
    yield Case("lrd", *numbers, peer="")
    for title, source in (("brandsma", _brandsma), ("100,000 rows, 2,000 clusters", _clusters)):
        for family in ("2l.pan", "2l.lmer", "2l.norm", "2l.bin", "2l.pmm"):
            yield _multilevel(family, title, source)
        for family in ("2lonly.mean", "2lonly.norm", "2lonly.pmm"):
            yield _multilevel(family, title, source)


def _measure(
    run: Run, case: Case, tool: str, tables: Callable[[], Tables], session: Session
) -> Result:
    data, truth = tables()
    extra = {"fcs": case.python, "R": case.r}.get(tool, "")

    def call(m: int, maxit: int) -> str:
        return tools.impute(m, maxit, extra, method=case.method)

    tools.load(session, data if tool == "fcs" else data[:500], run.folder)
    session.run(call(1, 1))
    tools.load(session, data, run.folder)
    seconds = session.run_within(call(case.m, case.maxit), run.sweep_limit)
    if seconds is None:
        return {"seconds": run.sweep_limit, "mark": ">"}
    if seconds < 2:
        seconds = min(seconds, session.best(call(case.m, case.maxit), once=run.quick))
    (score,) = cell_scores(list(tools.completed(session, data, run.folder)), data, truth).values()
    return {"seconds": seconds, "mark": "", "score": score}


def _row(run: Run, case: Case) -> list[str]:
    key, tables = f"{case.method}, {case.title}", cache(partial(case.table, run))
    ours, theirs = (
        run.result(tool, key, partial(_measure, run, case, tool, tables)) if tool else {}
        for tool in ("fcs", case.peer)
    )
    times = [
        f"{r.get('mark', '')} {report.duration(r.get('seconds'))}".strip() for r in (ours, theirs)
    ]
    scores = [f"{r['score']:.4f}" if "score" in r else report.ABSENT for r in (ours, theirs)]
    size = f"{case.m} × {case.maxit}"
    return [f"`{case.method}`", case.title, size, *times, relative_speed(ours, theirs), *scores]


def suite(run: Run) -> str:
    return f"{report.table(HEADER, [_row(run, case) for case in _cases()])}\n\n{NOTES}"
