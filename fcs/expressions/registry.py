"""The table of functions that an expression may call, and R's matching of their arguments."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fcs.errors import FcsValueError, listed, misspelt
from fcs.expressions.syntax import Node
from fcs.expressions.values import Value

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Value])


class NothingLeftToLearn(Exception):
    """Ends an evaluation whose value is not wanted."""


@dataclass(frozen=True, slots=True)
class Call:
    """What a function that takes ``call`` is told: where it stands, and what it learnt before.

    The table has `rows` rows, which are `copies` imputations stacked. With `only_learns` the call
    ends once it has learnt, since a basis of all those rows would be large.
    """

    node: Node
    learnt: dict[str, Any]
    rows: int
    copies: int
    only_learns: bool = False

    def argument(self, name: str) -> Node:
        """Return what was written for a parameter."""
        return FUNCTIONS[self.node.value].match(self.node)[1][name]

    def copies_in(self, value: Value) -> int:
        """Return what to divide a sum over `value` by, to make it that of one table."""
        return self.copies if len(value.data) >= self.rows else 1

    def learn(self, compute: Callable[[], T]) -> T:
        """Return what `compute` gave on the data that the expression was fixed on."""
        if self.node.text not in self.learnt:
            self.learnt[self.node.text] = compute()
        if self.only_learns:
            raise NothingLeftToLearn
        return self.learnt[self.node.text]


class Function:
    """A Python function of values, called by R's rules.

    `scope` says what it reads: "row", each row alone; "levels", the set of values too;
    "column", figures that it learns from all rows; "summary", all rows, for a result that is
    learnt whole.
    """

    def __init__(self, body: Callable[..., Value], scope: str) -> None:
        self.body, self.scope = body, scope
        parameters = dict(inspect.signature(body).parameters)
        self.takes_call = parameters.pop("call", None) is not None
        self.variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        named = [p for p in parameters.values() if p.kind is not p.VAR_POSITIONAL]
        self.names = [p.name for p in named]
        self.positional = [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.required = {p.name for p in named if p.default is p.empty}

    def _parameter(self, keyword: str, node: Node) -> str | None:
        spelt = keyword.lower().replace(".", "_")
        exact = [name for name in self.names if name.rstrip("_") == spelt]
        if exact or (self.variadic and node.is_call("c", "cbind", "data.frame")):
            return exact[0] if exact else None
        completed = [name for name in self.names if name.startswith(spelt)]
        if len(completed) != 1:
            known = listed(name.rstrip("_").replace("_", ".") for name in self.names)
            raise FcsValueError(f"{node.value}() takes no argument {keyword!r}. It has {known}.")
        return completed[0]

    def match(self, node: Node) -> tuple[list[Node], dict[str, Node]]:
        """Match by name, then by abbreviation, then by position; NULL asks for the default."""
        loose, named = [], {}
        for keyword, arg in zip(node.keywords, node.args, strict=True):
            parameter = None if keyword is None else self._parameter(keyword, node)
            if parameter in named:
                raise FcsValueError(f"{node.value}() is given {keyword!r} twice.")
            if parameter is None:
                loose.append(arg)
            else:
                named[parameter] = arg
        free = [name for name in self.positional if name not in named]
        named |= zip(free, loose, strict=False)
        loose = loose[len(free) :]
        named = {name: arg for name, arg in named.items() if arg.text != "NULL"}
        if loose and not self.variadic:
            raise FcsValueError(f"{node.value}() is given too many arguments.")
        if self.variadic and not loose:
            raise FcsValueError(f"{node.value}() needs an argument.")
        if absent := sorted(self.required - set(named)):
            raise FcsValueError(f"{node.value}() needs {listed(absent)}.")
        return loose, named


FUNCTIONS: dict[str, Function] = {}


def r_function(*names: str, scope: str = "row") -> Callable[[F], F]:
    """Offer a function to expressions under R's `names`."""

    def register(body: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, Function(body, scope)))
        return body

    return register


# What to write for the functions of other packages and languages.
_INSTEAD = {
    "rcs": "A restricted cubic spline with k knots is ns(x, k - 1); ns also takes knots=.",
    **dict.fromkeys(["s", "pspline", "cr"], "For a spline without a penalty use ns(x, df)."),
    "pol": "Write poly(x, 2, raw = TRUE).",
    "C": "Write factor(x), or relevel(factor(x), ref) to choose the reference.",
    "Q": "Put the column's name in backticks.",
    "ln": "Write log(x).",
    "logit": "Write qlogis(x).",
    "expit": "Write plogis(x).",
    "case_when": "Nest ifelse().",
    "is.nan": "Write is.na(x).",
}


def unknown_function(name: str) -> FcsValueError:
    """Build the error for a call of a function that is not offered."""
    meant = [f"Did you mean {one!r}?" for one in misspelt(name.removeprefix("np."), FUNCTIONS)[:1]]
    cure = _INSTEAD.get(name) or "".join(meant) or "The manual's page on formulas lists them all."
    return FcsValueError(
        f"There is no function {name}(). {cure} "
        "Anything else can be computed as a column, or by a Python function."
    )
