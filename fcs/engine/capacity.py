"""Refusing a run that cannot fit in memory, before it takes any."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fcs.errors import FcsValueError
from fcs.plan.steps import Plan

_NEGLIGIBLE = 128 << 20
_CHAIN_RECORD = 1024
# Pairs of a limit and its use, in version 2 and version 1 of Linux's control groups.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def least_bytes(plan: Plan, m: int) -> int:
    """What a run cannot do without: the table, every chain's cells, and one chain's scores."""
    n_rows, n_cells = len(plan.data), sum(len(field.rows) for field in plan.fields.values())
    return 8 * n_rows * (len(plan.fields) + 3) + 2 * n_cells + m * (8 * n_cells + _CHAIN_RECORD)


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


def check_capacity(plan: Plan, m: int) -> None:
    needed = least_bytes(plan, m)
    if needed > _NEGLIGIBLE and needed > (free := free_bytes()):
        table, each = least_bytes(plan, 0), least_bytes(plan, 1) - least_bytes(plan, 0)
        fitting = int((free - table) / each / 2)  # The other half is for the steps' work.
        cure = f"Use m={fitting} or less" if fitting > 0 else "Use fewer rows or columns"
        raise FcsValueError(
            f"This run needs at least {needed / 2**30:.1f} GiB, of which {each / 2**20:.1f} MiB "
            f"for each imputation, but {max(free, 0) / 2**30:.1f} GiB are free. {cure}."
        )
