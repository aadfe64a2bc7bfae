"""Refusing an edit that would be lost, such as R's ``imp$method["bmi"] <- "norm"``.

A result hands out copies, so that ``method = imp.method`` may be edited freely, as in R. But
``imp.method["bmi"] = "norm"`` would edit a copy that is dropped at once. A plain pandas object
cannot tell the two apart, so the statement that asks for the copy is examined instead.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from fcs.errors import FcsTypeError

T = TypeVar("T")

_ASSIGNMENTS = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR"}
_EDITING_METHODS = {
    *("append", "extend", "insert", "remove", "clear", "sort", "reverse"),
    *("update", "isetitem", "__setitem__", "__delitem__"),
}
# These are edits only where nobody wants their result.
_TAKING_METHODS = {"pop", "popitem", "setdefault", "fill"}
_RESULT_UNUSED = {"POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1"}


def lost_edit(name: str, cure: str) -> FcsTypeError:
    """Build the error for an edit of the attribute `name`."""
    return FcsTypeError(f"A Mids never changes, so an edit of its {name} would be lost. {cure}")


def refuse_edit(name: str, cure: str) -> None:
    """Raise if the caller's caller is about to edit, in place, the value that it asked for."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "__getattr__" and frame.f_back:  # It asks on behalf of another.
        frame = frame.f_back
    if _is_edited(frame.f_code, frame.f_lasti):
        raise lost_edit(name, cure)


def copy_only(cure: str) -> Callable[[Callable[[Any], T]], Callable[[Any], T]]:
    """Make a property's getter refuse an edit in place. `cure` may hold ``{name}``."""

    def guard(getter: Callable[[Any], T]) -> Callable[[Any], T]:
        @functools.wraps(getter)
        def guarded(self: Any) -> T:
            refuse_edit(getter.__name__, cure.format(name=getter.__name__))
            return getter(self)

        return guarded

    return guard


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    place = instruction.positions
    return (place.lineno, place.col_offset) if place else (None, None)


@functools.lru_cache(maxsize=256)
def _is_edited(code: CodeType, offset: int) -> bool:
    """Follow the chain ``value.a[b].c`` that goes on from `offset`, to see how it ends.

    All links of a chain begin at the same place in the source.
    """
    instructions = list(dis.get_instructions(code))
    at = max(number for number, one in enumerate(instructions) if one.offset <= offset)
    start, keywords = _start(instructions[at]), ()
    attributes: list[str] = []
    if None in start:
        return False
    for number, one in enumerate(instructions[at + 1 :], at + 1):
        if one.opname in ("KW_NAMES", "LOAD_CONST") and type(code.co_consts[one.arg or 0]) is tuple:
            keywords = code.co_consts[one.arg or 0]
        if _start(one) != start:
            continue
        if one.opname in _ASSIGNMENTS:
            return True
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(one.argval)
        elif one.opname.startswith("CALL") and attributes:
            if len(attributes) == 1 and attributes[0] in _EDITING_METHODS:
                return True
            is_unused = instructions[number + 1].opname in _RESULT_UNUSED
            return is_unused and (attributes[-1] in _TAKING_METHODS or "inplace" in keywords)
        elif one.opname in ("POP_TOP", "RETURN_VALUE") or "JUMP" in one.opname:
            break
    return False
