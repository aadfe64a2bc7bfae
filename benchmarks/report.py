"""Markdown tables, and their marked sections in docs/benchmarks.md."""

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.sessions import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"
ABSENT = "–"


def figure(value: float) -> str:
    """Write three significant digits, never with an exponent."""
    rounded = float(f"{value:.3g}")
    decimals = max(0, 2 - int(f"{rounded:e}".partition("e")[2]))
    return f"{rounded:,.{decimals}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    return f"{figure(seconds)} s" if seconds >= 0.1 else f"{figure(seconds * 1000)} ms"


def speed_up(seconds: float | None, baseline: float | None) -> str:
    return f"{figure(baseline / seconds)}×" if seconds and baseline else ABSENT


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def against_r(first: str, ours: Mapping[str, float], theirs: Mapping[str, float]) -> str:
    """Tabulate the times of fcs and R for the same tasks."""
    times = {task: (ours.get(task), theirs.get(task)) for task in {**ours, **theirs}}
    rows = [[task, duration(a), duration(b), speed_up(a, b)] for task, (a, b) in times.items()]
    return table([first, "fcs", "R mice", "Speed against R"], rows)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    processor = found[1] if found else platform.processor() or platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}"


def section(body: str, versions: Mapping[str, str]) -> str:
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{body}\n\nMeasured on {hardware()}, with {software}."


def replace_section(page: str, suite: str, text: str) -> str:
    """Put `text` between the suite's marks, which are added at the end if the page lacks them."""
    begin, end = f"<!-- begin {suite} -->", f"<!-- end {suite} -->"
    if begin not in page:
        page += f"\n{begin}\n{end}\n"
    start = page.index(begin) + len(begin)
    return f"{page[:start]}\n{text}\n{page[page.index(end, start) :]}"
