"""R's algebra of terms (Wilkinson and Rogers 1973): ``a*b`` is ``a + b + a:b``, and so on."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from fcs.errors import FcsValueError
from fcs.expressions.expression import Expression
from fcs.expressions.syntax import Node, abbreviated

MAX_TERMS = 5_000
_MAX_PRODUCTS = 500_000

Terms = list[frozenset[str]]
"""Terms in order, each the set of its variables' texts."""


@dataclass(frozen=True)
class Term:
    """A product of variables under R's `label`, such as ``age:log(bmi)``."""

    label: str
    variables: tuple[Expression, ...] = field(compare=False, repr=False)

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """The labels that the term reads."""
        return columns_of(self.variables)

    @property
    def column(self) -> Hashable | None:
        """The label, if the term is one bare variable; else None."""
        return self.variables[0].column if len(self.variables) == 1 else None


def columns_of(expressions: Iterable[Expression]) -> tuple[Hashable, ...]:
    """Return the labels that any of `expressions` reads, in order of appearance."""
    return tuple(dict.fromkeys(label for one in expressions for label in one.columns))


def _too_many() -> FcsValueError:
    return FcsValueError(f"It expands to more than {MAX_TERMS:,} terms. Use fewer interactions.")


def _distinct(terms: Iterable[frozenset[str]]) -> Terms:
    distinct = list(dict.fromkeys(terms))
    if len(distinct) > MAX_TERMS:
        raise _too_many()
    return distinct


class Expansion:
    """The `terms` of a formula's right side, by degree; its `intercept`; its `variables`.

    `dot` is what ``.`` stands for. `first` is the response, which R counts as the first variable.
    """

    def __init__(self, node: Node, dot: Sequence[Node] = (), first: Node | None = None) -> None:
        self.variables = {} if first is None else {first.text: first}
        self.intercept = True
        self._dot = dot
        self._products = 0
        self.terms = sorted(self._expand(node, True), key=len)
        self._position = {text: place for place, text in enumerate(self.variables)}

    def nodes(self, term: frozenset[str]) -> list[Node]:
        """Return a term's variables in the order in which the formula first names them."""
        return [self.variables[text] for text in sorted(term, key=self._position.__getitem__)]

    def _variable(self, node: Node) -> frozenset[str]:
        self.variables.setdefault(node.text, node)
        return frozenset([node.text])

    def _expand(self, node: Node, adding: bool) -> Terms:
        if node.kind == "group":
            return self._expand(node.args[0], adding)
        if node.kind == "number" and node.value in (0, 1):
            self.intercept = bool(node.value) == adding
            return []
        if node.kind in ("number", "string", "reserved"):
            raise FcsValueError(
                f"{abbreviated(node.text)} is not a term. Put arithmetic inside I(), and the "
                "label of a column in backticks."
            )
        if node.text == ".":
            return _distinct(map(self._variable, self._dot))
        if node.kind == "prefix" and node.value in "+-":
            terms = self._expand(node.args[0], adding == (node.value == "+"))
            return terms if node.value == "+" else []
        if node.is_infix("^"):
            return self._power(self._expand(node.args[0], adding), node.args[1])
        if node.is_infix("+", "-"):
            return self._sum(node, adding)
        if node.kind == "infix" and set(node.value) <= {"*", "/", ":", "%in%"}:
            terms = self._expand(node.args[0], adding)
            for operator, arg in zip(node.value, node.args[1:], strict=True):
                terms = self._combine(operator, terms, self._expand(arg, adding))
            return terms
        return [self._variable(node)]

    def _sum(self, node: Node, adding: bool) -> Terms:
        terms: dict[frozenset[str], None] = {}
        for operator, arg in zip(("+", *node.value), node.args, strict=True):
            operand = self._expand(arg, adding == (operator == "+"))
            self._spend(len(operand))
            for term in operand:
                if operator == "+":
                    terms.setdefault(term)
                else:
                    terms.pop(term, None)
        return _distinct(terms)

    def _spend(self, products: int) -> None:
        self._products += products
        if self._products > _MAX_PRODUCTS:
            raise _too_many()

    def _combine(self, operator: str, left: Terms, right: Terms) -> Terms:
        if not left or not right:
            raise FcsValueError(f"{operator!r} needs a term on each side. Put arithmetic in I().")
        kept = {"*": left + right, "/": left}.get(operator, [])
        if operator == "/":
            left = [frozenset().union(*left)]
        elif operator == "%in%":
            right = [frozenset().union(*right)]
        self._spend(len(left) * len(right))
        return _distinct(kept + [one | other for one in left for other in right])

    def _power(self, base: Terms, exponent: Node) -> Terms:
        if exponent.kind != "number" or exponent.value < 1 or not exponent.value.is_integer():
            raise FcsValueError(
                "In a formula '^' crosses terms, up to a whole degree. For a power write I(x^2)."
            )
        terms = base
        for _ in range(min(int(exponent.value), len(base)) - 1):
            terms = self._combine(":", base, terms)
        return terms
