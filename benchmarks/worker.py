"""The Python end of a `Session`, for the tool named on the command line."""

import json
import platform
import sys
import time
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import exchange
from benchmarks.imputers import IMPUTERS


def serve(tool: str) -> None:
    imputer = IMPUTERS[tool]()

    def versions() -> dict[str, str]:
        packages = [*imputer.packages, "numpy", "pandas"]
        return {"Python": platform.python_version(), **{name: version(name) for name in packages}}

    def write_cells(result: Any, data: pd.DataFrame, path: str) -> None:
        missing = data.isna().to_numpy().T
        np.array([table.T[missing] for table in imputer.completed(result)], float).tofile(path)

    names = {
        "versions": versions,
        "read_table": exchange.read_table,
        "prepare": imputer.prepare,
        "impute": imputer.impute,
        "write_cells": write_cells,
    }
    for line in sys.stdin:
        request = json.loads(line)
        code = compile(request["code"], "<sent>", "eval" if request["kind"] == "value" else "exec")
        start = time.perf_counter()
        value = eval(code, names)
        reply = value if request["kind"] == "value" else time.perf_counter() - start
        print("\n@reply", json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
