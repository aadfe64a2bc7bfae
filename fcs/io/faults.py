"""Reporting the faults of all columns in one error."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from fcs.errors import Problems

T = TypeVar("T")


def read_each(read: Callable[..., T], columns: Iterable[tuple[Hashable, Any]]) -> list[T]:
    """Return ``read(label, column)`` for all `columns`, or raise one error for all that fail."""
    problems, results = Problems(), []
    for label, column in columns:
        with problems:
            results.append(read(label, column))
    problems.raise_all()
    return results
