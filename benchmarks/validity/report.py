"""The tables of docs/validity.md, rebuilt from the stored results."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.report import ABSENT, replace_section, table
from benchmarks.sessions import ROOT
from benchmarks.validity.replications import TESTS, Tally
from benchmarks.validity.scenarios import PLANS, matches
from benchmarks.validity.store import COMPLETE, Cell, Key
from benchmarks.validity.verdicts import misses, shortfalls

PAGE = ROOT / "docs" / "validity.md"


@dataclass(frozen=True)
class Row:
    """One estimand of one scenario: by fcs, by R, and before deletion."""

    scenario: str
    estimand: str
    holds: bool
    ours: Tally
    theirs: Tally | None
    complete: Tally | None

    @property
    def missed(self) -> list[str]:
        return misses(self.ours, self.complete)

    @property
    def worse(self) -> list[str]:
        return shortfalls(self.ours, self.theirs) if self.theirs else []


def _rows(cells: dict[Key, Cell], method: str) -> Iterator[Row]:
    for name in (scenario.name for scenario in PLANS[method].scenarios):
        keys = ("fcs", method, name), ("R", method, name), ("fcs", COMPLETE, name)
        ours, theirs, complete = (cells[key].tallies if key in cells else {} for key in keys)
        holds = matches(name, PLANS[method].holds)
        for estimand, tally in ours.items():
            yield Row(name, estimand, holds, tally, theirs.get(estimand), complete.get(estimand))


def _figures(tally: Tally | None) -> list[str]:
    if tally is None:
        return [ABSENT] * 4
    bias, width = f"{tally.bias:+.2f}".replace("-", "−"), f"{tally.width / tally.count:.3f}"
    return [f"{tally.count:,.0f}", f"{100 * tally.coverage:.1f}", bias, width]


def _span(values: list[float], form: str) -> str:
    ends = dict.fromkeys(format(end(values), form) for end in (min, max)) if values else [ABSENT]
    return " to ".join(ends)


def _summary(method: str, rows: list[Row]) -> list[str]:
    held, compared = [row for row in rows if row.holds], [row for row in rows if row.theirs]
    return [
        f"`{method}`",
        f"{len({row.scenario for row in rows})} of {len(PLANS[method].scenarios)}",
        _span([row.ours.count for row in rows], ",.0f"),
        _span([100 * row.ours.coverage for row in held if row.estimand not in TESTS], ".1f"),
        f"{sum(bool(row.missed) for row in held)} of {len(held)}",
        f"{sum(bool(row.worse) for row in compared)} of {len(compared)}" if compared else "not run",
    ]


def _verdict(row: Row) -> str:
    missed = [f"**{miss}**" if row.holds else miss for miss in row.missed]
    return ", ".join(missed + [f"**{worse}**" for worse in row.worse])


def _intervals(rows: list[Row]) -> str:
    header = ["Scenario", "Holds", "Estimand", "Runs", "Cover", "Bias", "Width"]
    header += ["R runs", "R cover", "R bias", "R width", "Full cover", "Misses"]
    lines = []
    for row in rows:
        label = [row.scenario, "yes" if row.holds else "no", row.estimand]
        full = _figures(row.complete)[1]
        lines.append([*label, *_figures(row.ours), *_figures(row.theirs), full, _verdict(row)])
    return table(header, lines)


def _sizes(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        verdict = _verdict(row).replace("covers too little", "rejects too often")
        size = f"{100 * (1 - row.ours.coverage):.1f}"
        verdict = verdict.replace("covers too much", "rejects too seldom")
        lines.append([row.scenario, row.estimand, _figures(row.ours)[0], size, verdict])
    return table(["Scenario", "Test", "Runs", "Rejects", "Misses"], lines)


def rebuilt(page: str, cells: dict[Key, Cell]) -> str:
    """Return the page with its marked sections written from `cells`."""
    every = {method: list(_rows(cells, method)) for method in PLANS}
    run = {method: rows for method, rows in every.items() if rows}
    header = ["Method", "Scenarios run", "Replications", "Coverage where it holds"]
    header += ["Cells that miss there", "Cells worse than R"]
    summary = table(header, [_summary(method, rows) for method, rows in run.items()])
    if left := [f"`{method}`" for method in every if method not in run]:
        summary += f"\n\n**Not run, so this page proves nothing about them:** {', '.join(left)}."
    details = [
        f"### `{method}`\n\n{_intervals([row for row in rows if row.estimand not in TESTS])}"
        for method, rows in run.items()
    ]
    sizes = _sizes([row for row in every["norm"] if row.estimand in TESTS])
    for name, text in {"summary": summary, "sizes": sizes, "cells": "\n\n".join(details)}.items():
        page = replace_section(page, name, text)
    return page
