"""Analysis, pooling and the data tools on a long table, against R's."""

from functools import partial
from typing import NamedTuple

from benchmarks import report, tools
from benchmarks.run import Result, Run
from benchmarks.sessions import Session
from benchmarks.simulated import Design, simulate

DESIGN = Design(100_000, 10, 0.1, binary=1, unordered=1)
LINEAR, LOGISTIC = "x1 ~ x0 + x2 + x3 + x4 + x8 + x9", "x8 ~ x0 + x1 + x2 + x3 + x4 + x9"


class Code(NamedTuple):
    fcs: str
    R: str | None


SETUP = Code(
    """
import fcs
imp, imp2 = (impute(data, m=5, maxit=1, seed=seed) for seed in (1, 2))
long = imp.complete("long", include=True)
numeric = data.iloc[:, :7]
full = imp.complete(1).iloc[:, :7]
imputed = [table.iloc[:, :7] for table in imp.complete("all")]
extra = full.iloc[:, :2].add_prefix("z")
survival = full[[]].assign(time=full["x1"].abs(), status=(full["x2"] > 0).astype(int))
""",
    """
imp <- impute(data, m = 5, maxit = 1, seed = 1)
imp2 <- impute(data, m = 5, maxit = 1, seed = 2)
long <- complete(imp, "long", include = TRUE)
numeric <- data[1:7]
full <- complete(imp, 1)[1:7]
imputed <- lapply(complete(imp, "all"), `[`, 1:7)
extra <- setNames(full[1:2], c("zx0", "zx1"))
survival <- data.frame(time = abs(full$x1), status = as.integer(full$x2 > 0))
""",
)
SUMMARIES = ["flux", "fico", "cc", "ic", "cci", "ici", "ncc", "nic", "quickpred"]
TASKS = {
    "with_ and pool, lm": Code(
        f"fcs.pool(fcs.with_(imp, fcs.lm({LINEAR!r})))", f"pool(with(imp, lm({LINEAR})))"
    ),
    "with_ and pool, glm": Code(
        f"fcs.pool(fcs.with_(imp, fcs.glm({LOGISTIC!r}, family='binomial')))",
        f"pool(with(imp, glm({LOGISTIC}, family = binomial)))",
    ),
    "complete, long": Code(
        "imp.complete('long', include=True)", "complete(imp, 'long', include = TRUE)"
    ),
    "as_mids": Code("fcs.as_mids(long)", "as.mids(long)"),
    "cbind": Code("fcs.cbind(imp, extra)", "cbind(imp, extra)"),
    "rbind": Code("fcs.rbind(imp, imp2)", "rbind(imp, imp2)"),
    "ibind": Code("fcs.ibind(imp, imp2)", "ibind(imp, imp2)"),
    "filter": Code("fcs.filter(imp, 'x0 > 0')", "filter(imp, x0 > 0)"),
    "nimp": Code("fcs.nimp(imp)", "nimp(imp$where, imp$blocks)"),
    "md_pattern": Code("fcs.md_pattern(data)", "md.pattern(data, plot = FALSE)"),
    "md_pairs": Code("fcs.md_pairs(data)", "md.pairs(data)"),
    **{name: Code(f"fcs.{name}(data)", f"{name}(data)") for name in SUMMARIES},
    "nelsonaalen": Code(
        "fcs.nelsonaalen(survival, 'time', 'status')", "nelsonaalen(survival, time, status)"
    ),
    "ampute": Code("fcs.ampute(full, seed=1)", "ampute(full)"),
    "mcar, given imputations": Code("fcs.mcar(numeric, imputed, seed=1)", "mcar(numeric, imputed)"),
    "little_test": Code("fcs.little_test(numeric)", None),
}


def _measure(run: Run, design: Design, tool: str, session: Session) -> Result:
    tools.load(session, simulate(design)[0], run.folder)
    session.run(getattr(SETUP, tool))
    times = {}
    for task, versions in TASKS.items():
        code = getattr(versions, tool)
        if code:
            session.run(code)
            times[task] = session.best(code, once=run.quick)
    return times


def suite(run: Run) -> str:
    design = DESIGN._replace(rows=2000) if run.quick else DESIGN
    measure = partial(_measure, run, design)
    ours, theirs = (run.result(t, str(design), partial(measure, t)) for t in ["fcs", "R"])
    notes = (
        f"Table: {design.title} missing; m = 5; the best of several calls after a warm-up, with "
        "BLAS on one thread. ampute, mcar and little_test use 7 numeric columns."
    )
    return f"{report.against_r('Task', ours, theirs)}\n\n{notes}"
