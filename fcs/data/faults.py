"""Reporting the faults of all columns in one error."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from fcs.errors import FcsValueError, listed

T = TypeVar("T")
_MOST_EXPLAINED = 10


class ColumnFaults:
    """Collects each column's error, so that the user need not mend them one run at a time."""

    def __init__(self) -> None:
        self._errors: dict[Hashable, FcsValueError] = {}

    def passing(self, read: Callable[..., T], columns: Iterable[tuple[Hashable, Any]]) -> list[T]:
        """Return ``read(label, column)`` for those of the labelled `columns` that do not fail."""
        results = []
        for label, column in columns:
            try:
                results.append(read(label, column))
            except FcsValueError as error:
                self._errors[label] = error
        return results

    def check(self) -> None:
        labels, errors = list(self._errors), list(self._errors.values())
        if len(errors) == 1:
            raise errors[0]
        if errors:
            lines = [f"{len(errors)} columns cannot be used.", *map(str, errors[:_MOST_EXPLAINED])]
            if rest := labels[_MOST_EXPLAINED:]:
                lines.append(f"The others are {listed(rest, 200)}.")
            raise FcsValueError("\n".join(lines))


def read_each(read: Callable[..., T], columns: Iterable[tuple[Hashable, Any]]) -> list[T]:
    """Return ``read(label, column)`` for all `columns`, or raise one error for all that fail."""
    faults = ColumnFaults()
    results = faults.passing(read, columns)
    faults.check()
    return results
