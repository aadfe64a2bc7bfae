"""Finding numbers such as -99 or 999 that stand for a missing value."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fcs.data.column import Column, LevelColumn

_CODE = re.compile(r"-?(9+[6-9]|8{2,}|7{2,}|6{3,})|-[1789]|9|(-9|99)9+\.9+")
_NINES = re.compile(r"-?9{3,}")
_SAMPLE = 1024


class Code(NamedTuple):
    """A likely code, as a number and as text, in `n_cells` cells; `others` span the real values."""

    value: float
    text: str
    n_cells: int
    others: tuple[float, float]

    @property
    def setting(self) -> str:
        return f"beside {self.others[0]:g} to {self.others[1]:g}"


def codes_of_column(column: Column) -> list[Code]:
    """The likely codes in a column of numbers, or of categories that are numbers."""
    if not isinstance(column, LevelColumn):
        return [] if column.origin else missing_codes(column.values, column.extent)
    levels = np.asarray(column.levels)
    if levels.dtype.kind not in "iuf" or not any(map(_looks_coded, levels.tolist())):
        return []
    return missing_codes(levels[column.values[~column.missing].astype(np.intp)].astype(float))


def missing_codes(values: np.ndarray, extent: tuple[float, float] | None = None) -> list[Code]:
    """Return the customary codes that lie apart from the other `values`, or pile up among them.

    `extent` is the least and the greatest value, if known. A long column is sorted only where
    that and a sample give cause.
    """
    if not len(values):
        return []
    low, high = extent or (np.fmin.reduce(values), np.fmax.reduce(values))
    if not (_looks_coded(low) or _looks_coded(high) or low < -999 or high > 999):
        return []
    if len(values) > _SAMPLE:
        # Fewer rows only widen a gap. The extremes are repeated, since they may be frequent.
        sample = np.append(values[:: len(values) // _SAMPLE], [low, high] * 3)
        if not any(_codes_among(sample)):
            return []
    return list(_codes_among(values))


def _text(number: float) -> str:
    return f"{number:.0f}" if float(number).is_integer() else f"{number:.7g}"


def _looks_coded(number: float) -> bool:
    text = _text(number)
    return bool(_CODE.fullmatch(text)) and ("." in text) != float(number).is_integer()


def _codes_among(values: np.ndarray) -> Iterator[Code]:
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_code, places = np.zeros(len(distinct), bool), range(len(distinct))
    for at in {*places[:3], *places[-3:], *np.argsort(counts)[-1:]}:
        is_code[at] = _looks_coded(distinct[at])
    if len(rest := distinct[~is_code]) < 2:
        return
    low, high, commonest = float(rest[0]), float(rest[-1]), counts[~is_code].max()
    for code, count in zip(distinct[is_code].tolist(), counts[is_code].tolist(), strict=True):
        gap, span, text = max(low - code, code - high), high - low, _text(code)
        if abs(code) < 10:
            is_apart = count > 1 and gap > 2 and gap >= span and (code < 0 or code > high)
        else:
            is_heap = count > 2 and gap > span / 10
            is_apart = gap > max(2, abs(code) / 20) and (gap >= span or is_heap)
        is_only_negative = code < 0 <= low and gap > 1 and (code < -9 or gap > span / 10 / count)
        is_spike = _NINES.fullmatch(text) and count > 2 * commonest and len(rest) > 10
        if is_apart or is_only_negative or is_spike:
            yield Code(code, text, count, (low, high))
