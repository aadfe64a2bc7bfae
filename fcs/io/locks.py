"""Keeping a second live run away from a checkpoint."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fcs.errors import FcsValueError


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock of `path`, which the system releases if the process is killed.

    SQLite's is the standard library's one lock that holds on every system, between threads as
    between processes, and that forked workers do not inherit. Its empty file stays, since
    deleting it would let two runs lock different files of one name.
    """
    with ExitStack() as stack:
        try:
            connection = sqlite3.connect(path.with_name(f".{path.name[:200]}.lock"), timeout=0.1)
            stack.enter_context(closing(connection))
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            # A folder that is read-only, or that has no locks, must not stop a lone run.
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise FcsValueError(
                    f"The checkpoint {str(path)!r} is in use by a run that is still going. Wait "
                    "for it, stop it, or give this run a checkpoint of its own."
                ) from None
        yield
