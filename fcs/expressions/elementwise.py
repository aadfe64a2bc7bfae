"""R's operators, and the functions whose result in a row depends on that row alone."""

import functools
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions.registry import Call, r_function
from fcs.expressions.values import (
    FALSE,
    TRUE,
    Value,
    aligned,
    categories,
    coded,
    collation,
    logical,
    numeric,
    on_common_levels,
    plain_kind,
    string,
    used_levels,
)

MAX_SEQUENCE = 10_000


def arithmetic(function: np.ufunc, left: Value, right: Value) -> Value:
    """Apply a binary ufunc to numbers."""
    result = function(*aligned(left.numbers(), right.numbers()))
    return Value("numeric", result, names=left.names or right.names)


def _ranks(left: Value, right: Value, ordering: bool) -> list[np.ndarray]:
    """Turn two values, one of them coded, into numbers that compare as they do."""
    kinds = {left.kind, right.kind}
    if ordering and "ordered" in kinds:
        labels = (left if left.kind == "ordered" else right).labels
        if left.kind == right.kind and left.labels != right.labels:
            raise FcsValueError("Ordered categories with different levels cannot be compared.")
        unknown = {*used_levels(left).labels, *used_levels(right).labels} - {*labels}
        if unknown:
            raise FcsValueError(
                f"{listed(sorted(unknown))} is not among the ordered levels {listed(labels)}."
            )
    elif ordering and kinds != {"text"}:
        raise FcsTypeError(
            "'<' and '>' need numbers or an ordered category. Use '==' or %in%, or order it."
        )
    else:
        left, right = categories(left), categories(right)
        labels = tuple(sorted({*left.labels, *right.labels}, key=collation if ordering else None))
    return [np.where(side.missing(), np.nan, side.codes_in(labels)) for side in (left, right)]


def _compare(function: np.ufunc, left: Value, right: Value) -> Value:
    if left.coded or right.coded:
        a, b = aligned(*_ranks(left, right, function not in (np.equal, np.not_equal)))
    else:
        a, b = aligned(left.data, right.data)
    return logical(function(a, b), np.isnan(a) | np.isnan(b))


def _and(left: Value, right: Value) -> Value:
    a, b = aligned(left.numbers(), right.numbers())
    false = (a == 0) | (b == 0)
    return logical(~false, ~false & (np.isnan(a) | np.isnan(b)))


def _not(value: Value) -> Value:
    return logical(value.numbers() == 0, value.missing())


def _or(left: Value, right: Value) -> Value:
    return _not(_and(_not(left), _not(right)))


def _member(left: Value, right: Value) -> Value:
    if left.coded or right.coded:
        found = left.codes_in(used_levels(right).labels) >= 0
    else:
        found = np.isin(left.data, right.data)
    return logical(found | (left.missing() & right.missing().any()))


def sequence(start: float, stop: float, step: float) -> Value:
    """Count from `start` by `step` as far as `stop`."""
    steps = (stop - start) / step if step else -1
    if not 0 <= steps < MAX_SEQUENCE:
        raise FcsValueError(f"A sequence must reach its end within {MAX_SEQUENCE:,} values.")
    values = start + np.arange(int(steps + 1e-10) + 1) * step
    return numeric(np.minimum(values, stop) if step > 0 else np.maximum(values, stop))


def _colon(left: Value, right: Value) -> Value:
    start, stop = (side.number("Each side of ':'") for side in (left, right))
    return sequence(start, stop, 1 if stop >= start else -1)


ARITHMETIC: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
INFIX: dict[str, Callable[[Value, Value], Value]] = {
    **{sign: functools.partial(arithmetic, ufunc) for sign, ufunc in ARITHMETIC.items()},
    **{sign: functools.partial(_compare, ufunc) for sign, ufunc in _COMPARISONS.items()},
    "&": _and,
    "|": _or,
    "%in%": _member,
    ":": _colon,
}
PREFIX: dict[str, Callable[[Value], Value]] = {
    "!": _not,
    "-": lambda value: numeric(-value.numbers(), value.names),
    "+": lambda value: numeric(value.numbers(), value.names),
}


UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ["log2", "log10", "log1p", "exp", "expm1", "sqrt"]},
    **{name: getattr(np, name) for name in ["abs", "sign", "floor", "trunc"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{"a" + name: getattr(np, "arc" + name) for name in ["sin", "cos", "tan", "sinh", "tanh"]},
    "ceiling": np.ceil,
    "plogis": special.expit,
    "qlogis": special.logit,
    "pnorm": special.ndtr,
    "qnorm": special.ndtri,
}
_TRUTHS = {
    **dict.fromkeys(["TRUE", "true", "True", "T"], 1.0),
    **dict.fromkeys(["FALSE", "false", "False", "F"], 0.0),
}
_ZERO, _RIGHT = numeric(0), string("right")


def _of_numbers(ufunc: np.ufunc) -> Callable[[Value], Value]:
    return lambda x: numeric(ufunc(x.numbers()), x.names)


for _name, _ufunc in UFUNCS.items():
    r_function(_name)(_of_numbers(_ufunc))


@r_function("I")
def _identity(x: Value) -> Value:
    return x


@r_function("log")
def _log(x: Value, base: Value | None = None) -> Value:
    if base is None:
        return numeric(np.log(x.numbers()), x.names)
    if base.numbers().tolist() in ([2], [10]):
        return numeric((np.log2 if base.data[0] == 2 else np.log10)(x.numbers()), x.names)
    return arithmetic(np.divide, _log(x), _log(base))


@r_function("round")
def _round(x: Value, digits: Value = _ZERO) -> Value:
    """The nearer of the two neighbours as doubles, the even one at a tie: round(0.15, 1) is 0.1."""
    data, scale = x.numbers(), 10.0 ** digits.whole("digits", -300, 300)
    steps = np.floor(data * scale)
    down, up = steps / scale, np.ceil(data * scale) / scale
    lower = (data - down < up - data) | ((data - down == up - data) & (steps % 2 == 0))
    return numeric(np.where(np.abs(steps) < 2**52, np.where(lower, down, up), data), x.names)


def _rowwise_extreme(strict: np.ufunc, lenient: np.ufunc) -> Callable[..., Value]:
    def extreme(*values: Value, na_rm: Value = FALSE) -> Value:
        ufunc = lenient if na_rm.number("na.rm") else strict
        return numeric(functools.reduce(ufunc, aligned(*(value.numbers() for value in values))))

    return extreme


r_function("pmin")(_rowwise_extreme(np.minimum, np.fmin))
r_function("pmax")(_rowwise_extreme(np.maximum, np.fmax))


@r_function("ifelse", "if_else")
def _ifelse(test: Value, yes: Value, no: Value) -> Value:
    """A category comes through as its label, where R would give its code."""
    like = Value(plain_kind([yes, no]), yes.data)
    if yes.coded or no.coded:
        if test.data.ndim > 1:
            raise FcsTypeError("ifelse() on a matrix must choose between numbers.")
        for one, other in ((yes, no), (no, yes)):
            declared = one.kind in ("factor", "ordered") and not other.coded
            if declared and not {*used_levels(other).labels} <= {*one.labels}:
                raise FcsTypeError(
                    "ifelse() mixes a category with numbers that are not its levels. Convert it "
                    "with as.numeric() or as.character()."
                )
        yes, no = on_common_levels([yes, no])
        like = yes
    truth, first, second = aligned(test.numbers(), yes.data, no.data)
    chosen = np.where(truth != 0, first, second)
    return like.with_data(np.where(np.isnan(truth), -1 if like.coded else np.nan, chosen))


@r_function("coalesce")
def _coalesce(*values: Value) -> Value:
    return functools.reduce(lambda first, other: _ifelse(_is_na(first), other, first), values)


@r_function("between")
def _between(x: Value, left: Value, right: Value) -> Value:
    return INFIX["&"](INFIX[">="](x, left), INFIX["<="](x, right))


@r_function("xor")
def _xor(x: Value, y: Value) -> Value:
    return INFIX["!="](PREFIX["!"](x), PREFIX["!"](y))


@r_function("is.na")
def _is_na(x: Value) -> Value:
    return logical(x.missing())


@r_function("is.finite")
def _is_finite(x: Value) -> Value:
    return logical(np.isfinite(x.numbers()))


@r_function("as.numeric", "as.double")
def _as_numeric(x: Value) -> Value:
    if x.kind == "text":
        parsed = pd.to_numeric(pd.Series(x.labels, dtype=object), errors="coerce")
        return numeric(x.lookup(parsed.to_numpy(float), np.nan))
    return numeric(x.lookup(np.arange(len(x.levels)) + 1, np.nan) if x.coded else x.data)


@r_function("as.integer")
def _as_integer(x: Value) -> Value:
    data = _as_numeric(x).data
    return numeric(np.where(np.isinf(data), np.nan, np.trunc(data)))


@r_function("as.logical")
def _as_logical(x: Value) -> Value:
    if x.coded:
        return logical(x.lookup([_TRUTHS.get(label, np.nan) for label in x.labels], np.nan))
    return logical(x.data != 0, x.missing())


@r_function("as.character")
def _as_character(x: Value) -> Value:
    x = categories(x)
    return coded("text", x.data, x.levels)


@r_function("as.vector")
def _as_vector(x: Value) -> Value:
    return _as_character(x) if x.coded else x


@r_function("findInterval")
def _find_interval(x: Value, vec: Value) -> Value:
    ends = vec.numbers().ravel()
    if np.isnan(ends).any() or (ends[1:] < ends[:-1]).any():
        raise FcsValueError("vec must be sorted, without NA.")
    return numeric(np.where(x.missing(), np.nan, np.searchsorted(ends, x.numbers(), "right")))


@r_function("seq")
def _seq(
    from_: Value, to: Value, by: Value | None = None, length_out: Value | None = None
) -> Value:
    start, stop = from_.number("from"), to.number("to")
    if length_out is None:
        return INFIX[":"](from_, to) if by is None else sequence(start, stop, by.number("by"))
    if by is not None:
        raise FcsValueError("seq() takes 'by' or 'length.out', not both.")
    return numeric(np.linspace(start, stop, length_out.whole("length.out", 1, 10_000)))


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    firsts = aligned(*(array if array.ndim == 1 else array[:, 0] for array in arrays))
    rows = np.broadcast_shapes(*{first.shape for first in firsts})
    return np.column_stack([np.broadcast_to(array, rows + array.shape[1:]) for array in arrays])


@r_function("cbind", "data.frame")
def _cbind(*values: Value, call: Call) -> Value:
    names: list[str] = []
    for value, keyword, arg in zip(values, call.node.keywords, call.node.args, strict=True):
        own = keyword or (arg.value if arg.kind == "name" else "")
        names += [own] if value.data.ndim == 1 else value.names or [""] * value.data.shape[1]
    if call.node.is_call("cbind"):
        values = tuple(v if v.kind == "text" else _as_numeric(v) for v in values)
    return numeric(_side_by_side([v.numbers() for v in values]), names if any(names) else ())


@r_function("rowSums")
def _row_sums(x: Value, na_rm: Value = FALSE) -> Value:
    data = x.numbers() if x.data.ndim == 2 else x.numbers()[:, None]
    return numeric((np.nansum if na_rm.number("na.rm") else np.sum)(data, axis=1))


@r_function("rowMeans")
def _row_means(x: Value, na_rm: Value = FALSE) -> Value:
    return arithmetic(np.divide, _row_sums(x, na_rm), _row_sums(logical(~x.missing())))


@r_function("Surv")
def _surv(
    time: Value, time2: Value | None = None, event: Value | None = None, type: Value = _RIGHT
) -> Value:
    """The matrix (time, status) or (start, stop, status)."""
    if type.labels not in (("right",), ("counting",)):
        raise FcsValueError("Surv() takes right-censored times, or (start, stop, status).")
    given = [value for value in (time2, event) if value is not None]
    *times, status = time, *(given or [TRUE])
    if status.coded:
        if len(status.levels) != 2:
            raise FcsValueError("A status needs two levels. Write it as status == 'dead'.")
        status = numeric(status.lookup([0, 1], np.nan))
    return numeric(_side_by_side([value.numbers() for value in (*times, status)]))
