"""A suite is a function from a `Run` to Markdown."""

from collections.abc import Callable

from benchmarks.run import Run
from benchmarks.suites import (
    agreement,
    kernels,
    likelihood,
    methods,
    new_rows,
    scale,
    shapes,
    small,
    substantive,
    tables,
    workflow,
)

SUITES: dict[str, Callable[[Run], str]] = {
    "tables": tables.Comparison(tables.DESIGNS, {}, ["R", *tables.PYTHON_PEERS]),
    "shapes": shapes.suite,
    "scale": scale.suite,
    "kernels": kernels.suite,
    "cores": scale.cores,
    "small": small.suite,
    "agreement": agreement.suite,
    "methods": methods.suite,
    "workflow": workflow.suite,
    "likelihood": likelihood.suite,
    "substantive": substantive.suite,
    "new_rows": new_rows.suite,
}
