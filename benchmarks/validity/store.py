"""The tracked file of results: a line of sums for each tool, method, scenario and estimand."""

import csv
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from benchmarks.validity.replications import Tally

RESULTS = Path(__file__).with_name("results.csv")
COMPLETE = "complete"
"""The method's name for the analysis before deletion."""

Key = tuple[str, str, str]
"""The tool, the method and the scenario."""


@dataclass(frozen=True)
class Cell:
    """The tallies of replications 0 to `tried` − 1, by estimand."""

    tried: int
    tallies: dict[str, Tally]

    def extended(self, tried: int, more: dict[str, Tally]) -> "Cell":
        sums = {name: self.tallies.get(name, Tally()) + one for name, one in more.items()}
        return Cell(tried, self.tallies | sums)


def load(path: Path = RESULTS) -> dict[Key, Cell]:
    cells: dict[Key, Cell] = {}
    lines = path.read_text().splitlines()[1:] if path.exists() else []
    for tool, method, scenario, estimand, tried, *sums in csv.reader(lines):
        cell = cells.setdefault((tool, method, scenario), Cell(int(tried), {}))
        cell.tallies[estimand] = Tally(*map(float, sums))
    return cells


def save(key: Key, cell: Cell, path: Path = RESULTS) -> None:
    """Replace one cell. The file is swapped whole, so an interrupted run loses nothing stored."""
    header = ["tool", "method", "scenario", "estimand", "tried", *(f.name for f in fields(Tally))]
    lines = [header]
    for at, one in sorted((load(path) | {key: cell}).items()):
        for estimand, tally in one.tallies.items():
            lines.append([*at, estimand, str(one.tried), *(f"{x:.7g}" for x in astuple(tally))])
    draft = path.with_suffix(f".{'-'.join(key[:2])}.tmp")
    draft.write_text("".join(",".join(line) + "\n" for line in lines))
    draft.replace(path)
