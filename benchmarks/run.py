"""One run of a suite: its options, its scratch folder and its stored results."""

import json
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.report import hardware
from benchmarks.sessions import ROOT, Session
from benchmarks.tools import TOOLS

Result = dict[str, Any]


@dataclass
class Run:
    suite: str
    folder: Path
    quick: bool
    tools: Collection[str]
    budget: float
    sweep_limit: float
    store: Path = ROOT / "build" / "benchmarks"
    versions: dict[str, str] = field(default_factory=dict)

    def result(self, tool: str, case: str, measure: Callable[[Session], Result]) -> Result:
        """Measure `tool` in a process of its own if it was asked for, or else recall it.

        Results are stored under `case` and the hardware. One never measured is empty.
        """
        file, key = self.store / f"{self.suite}.json", f"{tool} | {case} | {hardware()}"
        stored = json.loads(file.read_text()) if file.exists() and not self.quick else {}
        if tool in self.tools:
            print(f"{self.suite}: {tool}: {case}", file=sys.stderr, flush=True)
            with TOOLS[tool].session() as session:
                versions = session.value("versions()")
                stored[key] = {"result": measure(session), "versions": versions}
            if not self.quick:
                self.store.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(stored, indent=1))
        entry = stored.get(key, {"result": {}, "versions": {}})
        self.versions |= entry["versions"]
        return entry["result"]
