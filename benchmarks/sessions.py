"""Python and R processes that run and time the code they are sent, with BLAS on one thread."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[1]
_BLAS = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"]
_REPLY = "@reply "


def _environment(**extra: str) -> dict[str, str]:
    return {**os.environ, **dict.fromkeys(_BLAS, "1"), **extra}


def rscript() -> str:
    found = shutil.which(os.environ.get("RSCRIPT", "Rscript"))
    if found is None:
        sys.exit("Rscript was not found. Put it on PATH, set RSCRIPT, or leave R out of --tools.")
    return found


def time_process(command: list[str], **variables: str) -> float:
    """Return the seconds from a process's start to its exit."""
    start = time.perf_counter()
    environment = _environment(**variables)
    subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


class Session:
    """A running worker. What one piece of code assigns, the next can use."""

    def __init__(self, command: list[str]) -> None:
        pipe = subprocess.PIPE
        self.process: Any = subprocess.Popen(
            command, cwd=ROOT, env=_environment(), stdin=pipe, stdout=pipe, text=True
        )
        self.command = command

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A worker ends by itself, and tidies up, when its input closes.
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=2)
        self.process.kill()
        self.process.wait()

    def _ask(self, kind: str, code: str) -> Any:
        print(json.dumps({"kind": kind, "code": code}), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(_REPLY):
                return json.loads(line.removeprefix(_REPLY))
        raise ChildProcessError(f"{self.command} ended while it ran: {code}")

    def value(self, expression: str) -> Any:
        return self._ask("value", expression)

    def run(self, code: str) -> float:
        """Run `code` and return its seconds, by the worker's own clock."""
        return self._ask("time", code)

    def run_within(self, code: str, limit: float) -> float | None:
        """Like `run`, but past `limit` seconds stop the worker and return None."""
        timer = threading.Timer(limit, self.process.kill)
        start = time.perf_counter()
        timer.start()
        try:
            return self.run(code)
        except ChildProcessError:
            if time.perf_counter() - start < limit:
                raise
            return None
        finally:
            timer.cancel()

    def best(self, code: str, once: bool = False) -> float:
        """Return the least of 3 times; of more within a second, and of fewer past 15 seconds."""
        times = [self.run(code)]
        while not once and sum(times) < (15 if len(times) < 3 else 1) and len(times) < 50:
            times.append(self.run(code))
        return min(times)
