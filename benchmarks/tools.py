"""The tools that are compared, and the code that is sent to them: valid in both languages."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks import exchange
from benchmarks.imputers import IMPUTERS
from benchmarks.sessions import Session, rscript


class Tool(NamedTuple):
    name: str
    title: str

    def session(self) -> Session:
        if self.name in IMPUTERS:
            # A tool whose requirements clash with ours lives in an environment of its own.
            python = os.environ.get(f"{self.name.upper()}_PYTHON", sys.executable)
            return Session([python, "-m", "benchmarks.worker", self.name])
        return Session([rscript(), str(Path(__file__).with_name("worker.R"))])


TOOLS = {
    tool.name: tool
    for tool in [
        Tool("fcs", "fcs"),
        Tool("R", "R mice"),
        Tool("pystatistics", "pystatistics"),
        Tool("statsmodels", "statsmodels MICEData"),
        Tool("sklearn", "scikit-learn IterativeImputer"),
        Tool("miceforest", "miceforest"),
    ]
}


def load(session: Session, table: pd.DataFrame, folder: Path) -> None:
    """Make `table` the session's ``data``."""
    path = exchange.write_table(table, folder / "table")
    session.run(f"data = read_table({path!r}); prepared = prepare(data)")


def impute(m: int, maxit: int, code: str = "", **options: Any) -> str:
    """Return the code that imputes ``data``. Options are numbers or strings, or given as `code`."""
    rest = "".join(f", {name}={json.dumps(value)}" for name, value in options.items())
    rest += code and f", {code}"
    return f"result = impute(prepared, m={m}, maxit={maxit}, seed=1{rest})"


def completed(session: Session, table: pd.DataFrame, folder: Path) -> Iterator[np.ndarray]:
    """Fetch the session's last imputations of `table`."""
    path = folder / "cells"
    session.run(f"write_cells(result, data, {path.as_posix()!r})")
    return exchange.read_completed(table, path)


def r_table(name: str, folder: Path) -> pd.DataFrame:
    """Export one of R's data sets, with its factors' levels and order."""
    path = folder / name
    with TOOLS["R"].session() as session:
        session.run(f"write_table({name}, {path.as_posix()!r})")
    return exchange.read_table(path)
