"""Refusing a run that cannot fit in memory, before it takes any."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.steps import Plan, Step
from fcs.errors import FcsValueError
from fcs.kit import is_portable

_NEGLIGIBLE = 128 << 20
CHAIN_BYTES = 1024  # What a chain's records take, whatever the data.
# Measured bytes, rounded down: in planning for each pair of columns, and more if both have gaps;
# in a run for each predictor of each step, and for each cell of a step's cross-products.
_PAIR, _INCOMPLETE_PAIR = 10, 40
_DESIGN_COLUMN, _MATRIX_CELL = 100, 24
# Pairs of a limit and its use, in version 2 and version 1 of Linux's control groups.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def least_bytes(plan: Plan, m: int) -> int:
    """What a run cannot do without: the table, every chain's cells, and one chain's scores."""
    n_rows, n_cells = len(plan.data), sum(len(field.rows) for field in plan.fields.values())
    return 8 * n_rows * (len(plan.fields) + 3) + 2 * n_cells + int(m) * (8 * n_cells + CHAIN_BYTES)


def _figure(path: str, name: str) -> int:
    """Read the number after `name` in one of Linux's status files."""
    (number,) = re.findall(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.MULTILINE)
    return int(number)


def free_bytes() -> float:
    """The most that this process could still take, as far as the system says."""
    limits = [float("inf")]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits[1:] = [1024 * sum(_figure("/proc/meminfo", n) for n in ("MemAvailable", "SwapFree"))]
    with suppress(OSError, ValueError):
        cap = _figure("/proc/self/limits", "Max address space")
        limits.append(cap - 1024 * _figure("/proc/self/status", "VmSize"))
    for limit, status, name in _CGROUP_FILES:
        with suppress(OSError, ValueError):
            cap = int(Path("/sys/fs/cgroup", limit).read_text())
            limits.append(cap - _figure(f"/sys/fs/cgroup/{status}", name))
    return min(limits)


def check_memory(needed: int, what: str, cure: str) -> None:
    """Refuse `what`, which takes at least `needed` bytes, if they are not free."""
    if needed > _NEGLIGIBLE and needed > (free := free_bytes()):
        raise FcsValueError(
            f"{what} needs at least {_gib(needed)}, but {_gib(free)} are free. {cure}"
        )


def _gib(size: float) -> str:
    return f"{min(max(size, 0), 2**80) / 2**30:,.1f} GiB"


def check_width(data: pd.DataFrame, settings: Settings) -> None:
    """Refuse a table too wide to plan for: that takes matrices over all pairs of columns."""
    n_columns = data.shape[1]
    has_all_blocks = settings.blocks is None and settings.formulas is None
    if has_all_blocks and (_PAIR + _INCOMPLETE_PAIR) * n_columns**2 > _NEGLIGIBLE:
        # Methods by column, or a mask of cells, may leave most of the gaps alone.
        fills_all = isinstance(settings.method, str | None) and settings.where is None
        n_incomplete = sum(column.hasnans for _, column in data.items()) if fills_all else 0
        check_memory(
            _PAIR * n_columns**2 + _INCOMPLETE_PAIR * n_incomplete**2,
            f"Planning a run on {n_columns:,} columns",
            "Impute fewer columns at a time: those of the analysis, and their best predictors.",
        )


def model_bytes(plan: Plan) -> int:
    """What the steps' designs take, and one chain's matrices in the widest regression."""
    steps = [step for step in plan.sweep if isinstance(step, Step)]
    fits = [step.regression.predictors for step in steps if is_portable(step.choice.method)]
    widest = max(fits, key=len, default=np.arange(0))
    width = sum(plan.fields[slot].width for slot in widest.tolist())
    return _DESIGN_COLUMN * sum(map(len, fits)) + _MATRIX_CELL * width**2


def check_capacity(plan: Plan, m: int) -> None:
    """Refuse `m` chains whose cells, or whose models, cannot fit."""
    needed = least_bytes(plan, m)
    if needed > _NEGLIGIBLE and needed > (free := free_bytes()):
        table, each = least_bytes(plan, 0), least_bytes(plan, 1) - least_bytes(plan, 0)
        fitting = int((free - table) / each / 2)  # The other half is for the steps' work.
        cure = f"Use m={fitting} or less" if fitting > 0 else "Use fewer rows or columns"
        raise FcsValueError(
            f"This run needs at least {_gib(needed)}, of which {each / 2**10:,.0f} KiB "
            f"for each imputation, but {_gib(free)} are free. {cure}."
        )
    check_memory(
        needed + model_bytes(plan),
        "With so many predictors, this run",
        "Choose fewer, as with predictor_matrix=fcs.quickpred(data), or leave out columns.",
    )


@contextmanager
def naming_the_cure() -> Iterator[None]:
    """The checks count only what is certain, so a run that passes them may still run out."""
    try:
        yield
    except MemoryError as error:
        raise FcsValueError(
            "This run ran out of memory. Use fewer columns, fewer predictors (fcs.quickpred), or a "
            "smaller m or n_jobs."
        ) from error
