"""Delimited text, a block of rows at a time."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.frames import array_of

_BLOCK_CELLS = 1 << 15


def quoted(cells: Sequence[str], separator: str = ",") -> Sequence[str]:
    """Quote as RFC 4180 does. The csv module is far slower, and leaves a lone CR bare."""

    def needs_quotes(text: str) -> bool:
        return separator in text or '"' in text or "\n" in text or "\r" in text

    if not needs_quotes("".join(cells)):
        return cells
    return ['"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells]


def lines(columns: Iterable[Sequence[str]], separator: str = ",") -> Iterator[str]:
    """Yield the rows of columns of text, each with its line end."""
    rows = zip(*(quoted(cells, separator) for cells in columns), strict=True)
    return (separator.join(row) + "\n" for row in rows)


def write(
    table: Callable[[int], pd.DataFrame], count: int, varying: Mapping[str, np.ndarray], path: Path
) -> None:
    """Write `count` tables, whose columns of floats differ only in the `varying` rows.

    Spelling floats is most of the work. So those that all tables share are spelled once, into
    lines with a slot for every other cell. These wait on disk, being larger than a table.
    """
    with (
        path.open("w", encoding="utf-8", newline="") as file,
        tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as forms,
    ):
        names, slots = _slots(table(0), varying)
        finest = _finest_times(table, count)
        file.writelines(lines([name] for name in names))
        for text, _ in _blocks(table(0), ~slots, finest):
            forms.writelines(lines(text.T.tolist()))
        for number in range(count):
            forms.seek(0)
            for text, mask in _blocks(table(number), slots, finest):
                file.write("".join(itertools.islice(forms, len(text))) % tuple(text[mask].tolist()))


def _slots(table: pd.DataFrame, varying: Mapping[str, np.ndarray]) -> tuple[pd.Index, np.ndarray]:
    slots = np.ones(table.shape, bool)
    for at, (name, dtype) in enumerate(table.dtypes.items()):
        if dtype.kind == "f":
            slots[:, at] = False
            slots[varying.get(name, []), at] = True
    return table.columns, slots


def _finest_times(table: Callable[[int], pd.DataFrame], count: int) -> dict[int, list[Any]]:
    """By position, some of a column's times that need the most digits.

    pandas spells times as briefly as their neighbours allow, and R reads a column whose spellings
    differ as bare dates. So these are every block's neighbours.
    """
    dtypes = enumerate(table(0).dtypes)
    finest: dict[int, list[Any]] = {
        at: [] for at, one in dtypes if isinstance(one, np.dtype) and one.kind in "mM"
    }
    for number in range(count if finest else 0):
        own = table(number)
        for at, found in finest.items():
            times = own.iloc[:, at].dropna().to_numpy()
            for unit in ("D", "s", "ms", "us"):
                found.extend(times[times != times.astype(f"{times.dtype.kind}8[{unit}]")][:1])
    return finest


def _blocks(
    table: pd.DataFrame, wanted: np.ndarray, finest: Mapping[int, list[Any]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of text, which hold the `wanted` cells and %s elsewhere, and their masks."""
    arrays = [array_of(series) for _, series in table.items()]
    step = max(_BLOCK_CELLS // len(arrays), 256)
    for start in range(0, len(table), step):
        mask = wanted[start : start + step]
        text = np.empty(mask.shape, object)
        text.fill("%s")
        for at, array in enumerate(arrays):
            rows = np.flatnonzero(mask[:, at])
            text[rows, at] = _spelled(array.take(start + rows), finest.get(at))
        yield text, mask


def _spelled(array: Any, finest: list[Any] | None) -> np.ndarray:
    """Return cells as quoted text, in which each number has the fewest digits that keep it."""
    observed = ~np.asarray(pd.isna(array))
    values = array[observed]
    if isinstance(values, pd.Categorical):
        values = values.categories.array.take(values.codes)
    if finest is not None:
        times = np.append(values, np.array(finest, values.dtype))
        values = pd.Series(times).astype(str)[: len(values)]
    elif values.dtype.kind == "f" and np.asarray(values).dtype != float:
        values = np.asarray(values).astype(str)
    cells = np.full(len(array), "", object)
    cells[observed] = quoted(list(map(str, np.asarray(values, object).tolist())))
    return cells
