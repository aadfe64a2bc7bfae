"""A progress bar that appears only once a run has proved long."""

import threading
import time
from typing import Any, Self

_PATIENCE_SECONDS = 2.0


class Progress:
    def __init__(self, total: int, enabled: bool) -> None:
        self._total, self._done = total, 0
        self._due = time.monotonic() + _PATIENCE_SECONDS if enabled else float("inf")
        self._bar: Any = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            if self._bar is not None:
                self._bar.update(steps)
            elif time.monotonic() > self._due:
                from tqdm import tqdm

                self._bar = tqdm(total=self._total, initial=self._done, desc="mice", unit="step")
