"""A model formula: its response, its terms, and the special terms that some models take."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fcs.errors import FcsValueError
from fcs.expressions.design import DesignSpec, Term, columns_of, fix_variables
from fcs.expressions.expression import (
    ColumnNames,
    DataTable,
    Expression,
    expression_context,
    with_level_check,
)
from fcs.expressions.syntax import Node, name_node, parse, quote_briefly

MAX_TERMS = 5_000
_MAX_PRODUCTS = 500_000
_SUPPORTED_BY = {
    "Surv": "Surv() is for fcs.coxph.",
    "strata": "strata() is for fcs.coxph.",
    "cluster": "cluster() is for fcs.lm, fcs.glm and fcs.coxph.",
    "cbind": "An outcome cbind(successes, failures) is for fcs.glm with the binomial family.",
    "|": "(terms | group) is for fcs.lmer. For a logical 'or' write I(a | b).",
}

Terms = list[frozenset[str]]
"""Terms in order, each the set of its variables' texts."""


@dataclass(frozen=True)
class RandomTerm:
    """lme4's ``(terms | group)``, with ``||`` and nested groups already split into several."""

    terms: tuple[Term, ...]
    intercept: bool
    group: Term


@dataclass(frozen=True)
class Formula:
    """A parsed formula; see `parse_formula`. Immutable and picklable.

    Attributes
    ----------
    text
        The formula as R prints it.
    response
        The left side, or None.
    terms, intercept
        The ordinary terms in R's order, and whether there is an intercept.
    offsets, strata, clusters
        The arguments of the ``offset()``, ``strata()`` and ``cluster()`` terms.
    random
        The random-effect terms.
    """

    text: str
    response: Expression | None
    terms: tuple[Term, ...]
    intercept: bool
    offsets: tuple[Expression, ...] = ()
    strata: tuple[Expression, ...] = ()
    clusters: tuple[Expression, ...] = ()
    random: tuple[RandomTerm, ...] = ()

    @property
    def response_columns(self) -> tuple[Hashable, ...]:
        """The labels on the left; ``a + b ~ x`` gives both."""
        return self.response.columns if self.response else ()

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """Every label that is used, those on the left first."""
        return columns_of(self.expressions)

    @property
    def expressions(self) -> list[Expression]:
        """Every expression that is evaluated, the response first."""
        groups = [variable for one in self.random for variable in one.group.variables]
        return [*self._model_variables(), *self.strata, *self.clusters, *groups]

    def _model_variables(self) -> list[Expression]:
        terms = [*self.terms, *(term for one in self.random for term in one.terms)]
        variables = [variable for term in terms for variable in term.variables]
        return [*([self.response] if self.response else []), *variables, *self.offsets]

    def fix(self, tables: Iterable[DataTable]) -> DesignSpec:
        """Fix the terms' levels and data-dependent bases over `tables`, which are read once.

        Only the terms' columns are needed, and they may be incomplete. Levels that no table uses
        are dropped. Bases are learnt from the tables stacked, scaled as for one table. Naming a
        level that no table has is an error.
        """
        variables = [variable for term in self.terms for variable in term.variables]
        tables = with_level_check(self.expressions, tables)
        return DesignSpec(self.terms, self.intercept, fix_variables(variables, tables))

    def fix_for_fitting(
        self, tables: Iterable[DataTable], rows: Callable[[DataTable], np.ndarray], intercept: bool
    ) -> DesignSpec:
        """Like `fix`, but the response, offsets and random terms are fixed too.

        As in R's model frames, bases are learnt from all rows, but a level must occur in a row
        that is complete and in the mask ``rows(table)``.
        """
        variables = fix_variables(self._model_variables(), tables, rows)
        return DesignSpec(self.terms, intercept, variables)


def _too_many() -> FcsValueError:
    return FcsValueError(f"It expands to more than {MAX_TERMS:,} terms. Use fewer interactions.")


def _distinct(terms: Iterable[frozenset[str]]) -> Terms:
    distinct = list(dict.fromkeys(terms))
    if len(distinct) > MAX_TERMS:
        raise _too_many()
    return distinct


class _Expansion:
    """The `terms` of a formula's right side, by degree; its `intercept`; its `variables`.

    This is the algebra of Wilkinson and Rogers (1973): ``a*b`` is ``a + b + a:b``, and so on.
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
                f"{quote_briefly(node.text)} is not a term. Put arithmetic inside I(), and the "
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
            self._count_products(len(operand))
            for term in operand:
                if operator == "+":
                    terms.setdefault(term)
                else:
                    terms.pop(term, None)
        return _distinct(terms)

    def _count_products(self, products: int) -> None:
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
        self._count_products(len(left) * len(right))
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


def _special(node: Node) -> str | None:
    if node.is_infix("|", "||"):
        return "|"
    return node.value if node.is_call("offset", "strata", "cluster") else None


class _FormulaReader:
    """Turns the pieces of a formula into expressions and terms."""

    def __init__(self, labels: ColumnNames, specials: Collection[str]) -> None:
        self.labels, self.specials = labels, {"offset", *specials}
        self.expressions: dict[str, Expression] = {}

    def expression(self, node: Node) -> Expression:
        if node.text not in self.expressions:
            self.expressions[node.text] = Expression(node, self.labels)
        return self.expressions[node.text]

    def permit(self, special: str) -> None:
        if special not in self.specials:
            raise FcsValueError(_SUPPORTED_BY[special])

    def term(self, nodes: list[Node]) -> Term:
        if special := [node for node in nodes if _special(node)]:
            raise FcsValueError(f"{quote_briefly(special[0].text)} must be a term by itself.")
        return Term(":".join(node.text for node in nodes), tuple(map(self.expression, nodes)))

    def arguments(self, node: Node) -> list[Expression]:
        if not node.args or any(node.keywords) or (node.value != "strata" and len(node.args) > 1):
            raise FcsValueError(f"{quote_briefly(node.text)} should be as {node.value}(x).")
        return list(map(self.expression, node.args))

    def random(self, node: Node) -> list[RandomTerm]:
        effects, groups = _Expansion(node.args[0]), _Expansion(node.args[1])
        terms = tuple(self.term(effects.nodes(term)) for term in effects.terms)
        if len(node.args) > 2 or not groups.terms or not (terms or effects.intercept):
            raise FcsValueError(f"{quote_briefly(node.text)} should be as (1 + x | group).")
        parts = [(terms, effects.intercept)]
        if node.value[0] == "||":
            parts = [((term,), False) for term in terms]
            parts[:0] = [((), True)] if effects.intercept else []
        # lme4 puts the innermost of nested groups first, also within its label.
        order = -1 if node.args[1].is_infix("/") else 1
        groupings = [self.term(groups.nodes(term)[::order]) for term in groups.terms[::order]]
        return [RandomTerm(*part, group) for part in parts for group in groupings]


def _sides(node: Node) -> tuple[Node | None, Node]:
    if node.kind == "prefix" and node.value == "~":
        return None, node.args[0]
    if node.is_infix("~") and len(node.args) == 2:
        return node.args[0], node.args[1]
    raise FcsValueError(f"{quote_briefly(node.text)} is not a formula, which is as 'y ~ x + z'.")


def parse_formula(
    text: str, columns: Iterable[Hashable], *, specials: Collection[str] = ()
) -> Formula:
    """Parse R's formula `text` against the available labels.

    Terms are joined by ``+ - * : / ^ %in%``; ``.`` is every column not on the left; ``- 1`` or
    ``+ 0`` drops the intercept. `specials` says which of "Surv", "cbind" (as responses),
    "strata", "cluster" and "|" the caller can honour; the others are errors.
    """
    tree = parse(text)
    left, right = _sides(tree)
    reader = _FormulaReader(ColumnNames(columns), specials)
    response = None if left is None else reader.expression(left)
    taken = response.columns if response else ()
    dot = [name_node(str(label)) for label in reader.labels.columns if label not in taken]
    ordinary, special = [], []
    with expression_context(text):
        if left is not None and left.is_call("Surv", "cbind"):
            reader.permit(left.value)
        expansion = _Expansion(right, dot, left)
        for nodes in map(expansion.nodes, expansion.terms):
            if len(nodes) == 1 and (name := _special(nodes[0])):
                reader.permit(name)
                special.append(nodes[0])
            elif nodes != [left]:
                ordinary.append(nodes)
    for node in expansion.variables.values():
        if not _special(node):
            reader.expression(node)  # A misspelt name must not pass because it is subtracted.
    offsets, strata, clusters = (
        tuple(one for node in special if node.is_call(name) for one in reader.arguments(node))
        for name in ("offset", "strata", "cluster")
    )
    random = tuple(one for node in special if node.kind == "infix" for one in reader.random(node))
    terms = tuple(map(reader.term, ordinary))
    return Formula(
        tree.text, response, terms, expansion.intercept, offsets, strata, clusters, random
    )
