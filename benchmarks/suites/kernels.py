"""The kernels of one `pmm` step, each beside the least time that the machine allows it."""

import timeit
from collections.abc import Callable

import numpy as np

from benchmarks import report
from benchmarks.run import Result, Run
from benchmarks.sessions import Session
from benchmarks.simulated import Design, simulate
from benchmarks.suites.scale import ceilings
from benchmarks.suites.tables import DESIGNS
from fcs.backends.chains import Chains, Rows
from fcs.backends.protocol import DonorPool, Matching
from fcs.backends.table import Field, Selection, Table

M = 5
NOTES = f"""\
One step of {M} chains on {{title}} missing; the best of 10 calls. The floor is the longer of the \
times for a kernel's bytes and for its operations, at the rates above; single precision counts \
half. Sorting and matching are bound by neither, but by scattered reads and chains of dependent \
instructions."""

Kernel = tuple[Callable[[], object], float, float]
"""A call, the bytes that it must move, and its multiplications and additions."""


def _kernels(design: Design) -> dict[str, Kernel]:
    n, p, rng = design.rows, design.columns, np.random.default_rng(0)
    columns = simulate(design)[0].to_numpy().T.copy()
    fields = {j: Field((), x, np.flatnonzero(np.isnan(x)), x) for j, x in enumerate(columns)}
    table, slots, gaps = Table(fields, n), np.arange(p), fields[1].rows
    chains = Chains(table, rng.normal(size=(M, table.cell_starts[-1])), slots)

    def rows_of(rows: np.ndarray) -> Rows:
        return Rows(chains, Selection(table, rows, slots), table.design(slots))

    donors, recipients = rows_of(np.setdiff1d(np.arange(n), gaps)), rows_of(gaps)
    beta, backend, mask = rng.normal(size=(M, p + 1)), table.backend, 2 ** n.bit_length() - 1
    far, near = donors.scores(beta), recipients.scores(beta)
    pool = DonorPool.from_ranked(backend.rank(far.copy(), mask, donors.by_chains), mask, far[0])
    how = Matching(5, True, gaps, np.arange(M, dtype=np.uint64), None, True, 1.0)
    whole, r = columns.nbytes + chains.cells.nbytes, len(gaps)
    part = whole * r / n
    return {
        # At this density nearly every cache line holds a recipient.
        "Gather the recipients": (lambda: list(rows_of(gaps).each(id)), whole + part, 0),
        "Their cross-products": (recipients.crossproducts, part, M * r * p * p),
        "The same in single precision": (
            lambda: recipients.crossproducts(rough=True),
            part,
            M * r * p * p / 2,
        ),
        "Score the donors": (lambda: donors.scores(beta), whole + far.nbytes, 2 * M * n * p),
        "Sort them": (lambda: backend.rank(far.copy(), mask, donors.by_chains), 2 * far.nbytes, 0),
        "Score the recipients": (lambda: recipients.scores(beta), part, 2 * M * r * p),
        "Sort and match them": (
            lambda: backend.match(pool, near.copy(), how, donors.by_chains),
            far.nbytes + 2 * near.nbytes,
            0,
        ),
        "Update the cross-products": (
            lambda: recipients.project(near[:, None]),
            part,
            2 * M * r * p,
        ),
    }


def measure(design: Design) -> Result:
    rates = ceilings()
    return {
        name: [
            min(timeit.repeat(call, number=1, repeat=10)),
            max(size / rates["bytes"], work / rates["flops"]),
        ]
        for name, (call, size, work) in _kernels(design).items()
    }


def suite(run: Run) -> str:
    design = DESIGNS[1].shrunk() if run.quick else DESIGNS[1]

    def in_session(session: Session) -> Result:
        session.run("from benchmarks.suites.kernels import *")
        return session.value(f"measure({design!r})")

    rows = [
        [name, report.duration(seconds), report.duration(floor), report.speed_up(floor, seconds)]
        for name, (seconds, floor) in run.result("fcs", str(design), in_session).items()
    ]
    header = ["Kernel", "Time", "Floor", "Time ÷ floor"]
    return f"{report.table(header, rows)}\n\n{NOTES.format(title=design.title)}"
