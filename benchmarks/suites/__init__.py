"""A suite is a function from a `Run` to Markdown.

To compare another method, add ``tables.Comparison(designs, {"method": "rf"}, ["R"])`` here.
"""

from collections.abc import Callable

from benchmarks.run import Run
from benchmarks.suites import agreement, small, tables, workflow

SUITES: dict[str, Callable[[Run], str]] = {
    "tables": tables.Comparison(tables.DESIGNS, {}, ["R", *tables.PYTHON_PEERS]),
    "small": small.suite,
    "agreement": agreement.suite,
    "workflow": workflow.suite,
}
