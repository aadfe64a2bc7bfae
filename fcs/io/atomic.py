"""Writing a file so that its name only ever shows the old contents or all of the new."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fcs.errors import FcsTypeError, FcsValueError


def as_path(given: Any, argument: str = "path") -> Path:
    if not isinstance(given, str | os.PathLike):
        raise FcsTypeError(f"{argument} must be a file's name, not {type(given).__name__}.")
    return Path(given).expanduser()


def writable(given: Any, argument: str = "path") -> Path:
    """Return the file that a name stands for, if one can be put there."""
    path = as_path(given, argument).resolve()
    if not path.parent.is_dir():
        raise FcsValueError(f"There is no folder {str(path.parent)!r}. Make it first.")
    if path.exists() and not path.is_file():
        raise FcsValueError(f"{argument} must name an ordinary file, which {str(path)!r} is not.")
    return path


@contextmanager
def replacing(given: Any) -> Iterator[Path]:
    """Yield a new file beside `given`, which takes its place if no error occurs."""
    path = writable(given)
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.part")
    draft.touch(exist_ok=False)
    try:
        if path.exists():
            shutil.copymode(path, draft)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
