"""R's functions that make and rearrange categories."""

import math
import re
from collections.abc import Iterable
from numbers import Real

import numpy as np
import pandas as pd

from fcs.errors import FcsTypeError, FcsValueError, suggestion
from fcs.expressions.operators import MAX_SEQUENCE
from fcs.expressions.registry import Call, r_function
from fcs.expressions.values import (
    FALSE,
    TRUE,
    Value,
    aligned,
    categories,
    coded,
    numeric,
    string,
    used_levels,
)

_THREE, _DOT = numeric(3), string(".")
_END = r"(-?(?:inf|\d+\.?\d*(?:e[+-]\d+)?))"
_INTERVAL = re.compile(rf"([(\[]){_END}, {_END}[)\]]")


def _elements(value: Value) -> list[object]:
    """List the elements that are not NA, in their order."""
    value = categories(value)
    return [value.levels[code] for code in value.data if code >= 0]


def _relabelled(kind: str, codes: np.ndarray, count: int, labels: Value) -> Value:
    names = _elements(labels)
    if len(names) == 1 and count != 1:
        names = [f"{names[0]}{number + 1}" for number in range(count)]
    if len(names) != count:
        raise FcsValueError(f"There are {count} levels but {len(names)} labels.")
    return coded(kind, codes, names)


def _learnt_levels(x: Value, call: Call) -> Value:
    known = call.learn(lambda: used_levels(x).holding(np.empty(0, np.intp)))
    return known.holding(x.codes_among(known.labels))


@r_function("factor", "droplevels", scope="levels")
def _factor(
    x: Value,
    levels: Value | None = None,
    labels: Value | None = None,
    *,
    ordered: Value | None = None,
    call: Call,
) -> Value:
    if levels is None:
        made = _learnt_levels(x, call)
    else:
        given = call.learn(lambda: Value("factor", np.empty(0, np.intp), (*_elements(levels),)))
        if len(set(given.labels)) < len(given.labels):
            raise FcsValueError("A level is listed twice.")
        made = given.holding(x.codes_in(given.labels))
    is_ordered = x.kind == "ordered" if ordered is None else ordered.number("ordered")
    kind = "ordered" if is_ordered else "factor"
    if labels is None:
        return Value(kind, made.data, made.levels)
    return _relabelled(kind, made.data, len(made.levels), labels)


@r_function("ordered", "as.ordered", scope="levels")
def _ordered(
    x: Value, levels: Value | None = None, labels: Value | None = None, *, call: Call
) -> Value:
    return _factor(x, levels, labels, ordered=TRUE, call=call)


@r_function("as.factor", scope="levels")
def _as_factor(x: Value, *, call: Call) -> Value:
    return x if x.kind in ("factor", "ordered") else _factor(x, call=call)


@r_function("relevel", scope="column")
def _relevel(x: Value, ref: Value, *, call: Call) -> Value:
    """Text is taken too, since pandas often holds as text what R would hold as a factor."""
    if x.kind not in ("factor", "text"):
        own = call.argument("x").text
        cure = f"factor({own}, ordered = FALSE)" if x.kind == "ordered" else f"factor({own})"
        raise FcsTypeError(f"relevel() needs an unordered category. Write relevel({cure}, ...).")

    def reordered() -> Value:
        if not ref.coded:
            first = ref.whole("A numeric ref is a level's position, so it", 1, len(x.levels)) - 1
        elif len(names := used_levels(ref).labels) != 1:
            raise FcsValueError("ref must be one level.")
        elif names[0] not in x.labels:
            raise FcsValueError(f"{names[0]!r} is not a level. {suggestion(names[0], x.labels)}")
        else:
            first = x.labels.index(names[0])
        levels = (x.levels[first], *x.levels[:first], *x.levels[first + 1 :])
        return Value("factor", np.empty(0, np.intp), levels)

    known = call.learn(reordered)
    return known.holding(x.codes_among(known.labels))


@r_function("interaction", scope="levels")
def _interaction(*values: Value, sep: Value = _DOT, drop: Value = FALSE, call: Call) -> Value:
    """The first factor varies fastest."""
    parts = [value if value.coded else used_levels(value) for value in values]
    known = call.learn(lambda: [part.labels for part in parts])
    if math.prod(map(len, known)) > MAX_SEQUENCE or not sep.coded or len(sep.labels) != 1:
        raise FcsValueError(f"It takes one 'sep', and makes at most {MAX_SEQUENCE:,} levels.")
    columns = aligned(*(part.codes_among(own) for part, own in zip(parts, known, strict=True)))
    codes, labels = columns[0], list(known[0])
    for column, own in zip(columns[1:], known[1:], strict=True):
        codes = np.where((codes < 0) | (column < 0), -1, codes + len(labels) * column)
        labels = [f"{first}{sep.labels[0]}{second}" for second in own for first in labels]
    made = coded("factor", codes, labels)
    return used_levels(made) if drop.number("drop") else made


def _breaks(data: np.ndarray, breaks: Value) -> np.ndarray:
    if breaks.data.size != 1:
        given = np.sort(breaks.numbers(), axis=None)
        if not 1 < len(given) <= MAX_SEQUENCE or not (given[1:] > given[:-1]).all():
            raise FcsValueError(f"breaks must be 2 to {MAX_SEQUENCE:,} distinct numbers.")
        return given
    count = breaks.whole("The number of intervals", 2, MAX_SEQUENCE)
    seen = data[~np.isnan(data)]
    if not seen.size or np.isinf(seen).any():
        raise FcsValueError("Equal intervals need finite values. Give the breaks.")
    low, high = seen.min(), seen.max()
    margin = (high - low or abs(low) or 1) / 1000
    if low == high:
        return np.linspace(low - margin, high + margin, count + 1)
    return np.r_[low - margin, np.linspace(low, high, count + 1)[1:-1], high + margin]


def _interval_labels(breaks: np.ndarray, right: bool, closed: bool, digits: int) -> list[str]:
    for precision in range(digits, 18):
        ends = [f"{end + 0.0:.{precision}g}".replace("inf", "Inf") for end in breaks]
        if len(set(ends)) == len(ends):
            break
    if ends[0] == "-Inf" and ends[-1] == "Inf":
        ends[-1] = " Inf"  # R pads one infinity to the other's width.
    count = len(ends) - 1
    return [
        ("(" if right and not (closed and i == 0) else "[")
        + f"{ends[i]},{ends[i + 1]}"
        + ("]" if right or (closed and i == count - 1) else ")")
        for i in range(count)
    ]


@r_function("cut", scope="column")
def _cut(
    x: Value,
    breaks: Value,
    labels: Value | None = None,
    include_lowest: Value = FALSE,
    right: Value = TRUE,
    dig_lab: Value = _THREE,
    ordered_result: Value = FALSE,
    *,
    call: Call,
) -> Value:
    data = x.numbers().ravel()
    ends = call.learn(lambda: _breaks(data, breaks))
    to_right, closed = bool(right.number("right")), bool(include_lowest.number("include.lowest"))
    count = len(ends) - 1
    codes = np.searchsorted(ends, data, "left" if to_right else "right") - 1
    if closed:
        codes[data == ends[0 if to_right else -1]] = 0 if to_right else count - 1
    codes[codes >= count] = -1
    kind = "ordered" if ordered_result.number("ordered_result") else "factor"
    if labels is None:
        digits = dig_lab.whole("dig.lab", 1, 17)
        intervals = pd.IntervalIndex.from_breaks(ends, "right" if to_right else "left")
        names = _interval_labels(ends, to_right, closed, digits)
        return Value(kind, codes, tuple(names), intervals=tuple(intervals))
    if labels.kind == "logical" and labels.data.tolist() == [0]:
        return numeric(np.where(codes < 0, np.nan, codes + 1))
    return _relabelled(kind, codes, count, labels)


def with_pandas_intervals(value: Value, levels: Iterable[object]) -> Value:
    """Give the result of cut() those of `levels` that pd.cut would make from the same breaks.

    pandas rounds breaks to three decimals, and may move the outer ones by 0.1% of the range.
    """
    known = {level: one for level in levels if (one := _as_interval(level)) is not None}
    if not (value.intervals and known):
        return value
    ends = np.array([value.intervals[0].left, *(one.right for one in value.intervals)])
    slack = np.full(len(ends), min(5.1e-4, np.diff(ends).min() / 10))
    slack[[0, -1]] = 1.1e-3 * max(
        1, np.ptp(finite) if len(finite := ends[np.isfinite(ends)]) else 0
    )
    renamed = list(value.levels)
    for level, theirs in known.items():
        lefts = np.isclose(ends[:-1], theirs.left, rtol=0, atol=slack[:-1])
        rights = np.isclose(ends[1:], theirs.right, rtol=0, atol=slack[1:])
        if theirs.closed == value.intervals[0].closed and (same := lefts & rights).any():
            renamed[same.argmax()] = level
    return Value(value.kind, value.data, tuple(renamed))


def _as_interval(level: object) -> pd.Interval | None:
    """An interval of numbers; also from the text that pandas writes for one."""
    if isinstance(level, str) and (found := _INTERVAL.fullmatch(level)):
        left, right = float(found[2]), float(found[3])
        closed = found[1] == "("
        return pd.Interval(left, right, "right" if closed else "left") if left < right else None
    is_interval = isinstance(level, pd.Interval) and isinstance(level.left, Real)
    return level if is_interval else None


@r_function("findInterval")
def _find_interval(x: Value, vec: Value) -> Value:
    ends = vec.numbers().ravel()
    if np.isnan(ends).any() or (ends[1:] < ends[:-1]).any():
        raise FcsValueError("vec must be sorted, without NA.")
    return numeric(np.where(x.missing(), np.nan, np.searchsorted(ends, x.numbers(), "right")))
