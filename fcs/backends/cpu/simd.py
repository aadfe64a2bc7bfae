"""Vectors for kernels, which LLVM maps to the processor's own registers.

Numba vectorises only along a loop; a vector of eight doubles can put one chain in each lane. An
offset counts a contiguous array's elements, whatever its shape.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
REGISTER_BYTES = 32
_INT = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, size: int, bytes_each: int) -> None:
        super().__init__(f"Lanes({size}, {bytes_each})")
        self.size, self.bytes_each = size, bytes_each

    @property
    def lowered(self) -> Any:
        return ir.VectorType(ir.DoubleType() if self.bytes_each == 8 else ir.FloatType(), self.size)


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.lowered)


_VECTOR = _Vector(LANES, 8)
_DOUBLES = _VECTOR.lowered


def _register_of(array: Any) -> _Vector:
    return _Vector(8 * REGISTER_BYTES // array.dtype.bitwidth, array.dtype.bitwidth // 8)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Its callers pass every argument but the first, which Numba's own annotations do not say."""
    return intrinsic(definition)


def _address(context: Any, builder: Any, signature: Any, args: Any, reach: int) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    if reach and context.enable_boundscheck:
        last = builder.add(args[1], args[1].type(reach - 1))
        cgutils.do_boundscheck(context, builder, last, array.nitems)
    return builder.gep(array.data, [args[1]])


def _loader(kind: _Vector, array: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, 1)
        return builder.load(builder.bitcast(address, kind.lowered.as_pointer()), align=4)

    return kind(array, types.int64), build


@_intrinsic
def load(typer: Any, array: Any, offset: Any) -> Any:
    """Only the first lane must lie in `array`; its memory must go on for the others."""
    return _loader(_VECTOR, array)


@_intrinsic
def load_register(typer: Any, array: Any, offset: Any) -> Any:
    """Like `load`, for four doubles or eight singles."""
    return _loader(_register_of(array), array)


@_intrinsic
def zero_register(typer: Any, array: Any) -> Any:
    kind = _register_of(array)
    return kind(array), lambda *given: kind.lowered(None)


@_intrinsic
def store(typer: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Doubles are rounded where the array holds singles."""
    kind = _Vector(vector.size, array.dtype.bitwidth // 8).lowered

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args, vector.size)
        builder.store(
            builder.fptrunc(args[2], kind), builder.bitcast(address, kind.as_pointer()), align=4
        )

    return types.void(array, types.int64, vector), build


@_intrinsic
def add_totals(typer: Any, array: Any, offset: Any, four: Any) -> Any:
    """Add the sum of each of four registers' lanes to one of four adjacent doubles."""
    kind = _Vector(4, 8).lowered

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def halves_added(a: Any, b: Any, *halves: list[int]) -> Any:
            masks = (ir.VectorType(_INT, len(half))(half) for half in halves)
            return builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks))

        (a, b, c, d), size = cgutils.unpack_tuple(builder, args[2]), four.dtype.size
        # Neighbours are paired within 16 bytes, where shuffles are cheapest.
        step = size // 2
        evens = [at + i for h in (0, step) for at in (h, size + h) for i in range(0, step, 2)]
        odds = [at + 1 for at in evens]
        a, b = halves_added(a, b, evens, odds), halves_added(c, d, evens, odds)
        if size == 8:
            a = halves_added(a, b, evens, odds)
            totals = halves_added(a, a, [0, 1, 2, 3], [4, 5, 6, 7])
        else:
            totals = halves_added(a, b, [0, 1, 4, 5], [2, 3, 6, 7])
        address = builder.bitcast(_address(context, builder, signature, args, 4), kind.as_pointer())
        totals = builder.fadd(builder.load(address, align=8), builder.fpext(totals, kind))
        builder.store(totals, address, align=8)

    return types.void(array, types.int64, four), build


@_intrinsic
def prefetch(typer: Any, array: Any, offset: Any) -> Any:
    """Ask for a cache line that will be read soon; an offset past the end is harmless."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args, 0), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(array, types.int64), build


@_intrinsic
def splat(typer: Any, number: Any) -> Any:
    """The same number in every lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_DOUBLES(ir.Undefined), args[0], _INT(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))

    return _VECTOR(types.float64), build


@_intrinsic
def fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, rounded once where the processor can."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(a.lowered, [a.lowered] * 3)
        name = f"llvm.fmuladd.v{a.size}f{8 * a.bytes_each}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return a(a, a, a), build


@_intrinsic
def where_equal(typer: Any, a: Any, b: Any, then: Any) -> Any:
    """`then` in the lanes where a = b, and 0 in the others."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *args[:2]), args[2], _DOUBLES(None))

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), build


@_intrinsic
def zero_for_nan(typer: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("ord", *args, *args), *args, _DOUBLES(None))

    return _VECTOR(_VECTOR), build


@_intrinsic
def count_less(typer: Any, a: Any, b: Any) -> Any:
    """In how many lanes a < b."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES))
        return builder.ctpop(builder.zext(flags, ir.IntType(64)))

    return types.int64(_VECTOR, _VECTOR), build


@_intrinsic
def bits_of(typer: Any, number: Any) -> Any:
    """Like `view`, which is slow to compile."""
    return types.int64(types.float64), _reinterpret


@_intrinsic
def from_bits(typer: Any, bits: Any) -> Any:
    return types.float64(types.int64), _reinterpret


def _reinterpret(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


def _define(sign: Any, instruction: str) -> None:
    type_callable(sign)(
        lambda context: lambda a, b: a if isinstance(a, _Vector) and a == b else None
    )
    lower_builtin(sign, _Vector, _Vector)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args)
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
