"""A suite is a function from a `Run` to Markdown."""

from collections.abc import Callable

from benchmarks.run import Run
from benchmarks.suites import agreement, methods, small, tables, workflow

SUITES: dict[str, Callable[[Run], str]] = {
    "tables": tables.Comparison(tables.DESIGNS, {}, ["R", *tables.PYTHON_PEERS]),
    "small": small.suite,
    "agreement": agreement.suite,
    "methods": methods.suite,
    "workflow": workflow.suite,
}
