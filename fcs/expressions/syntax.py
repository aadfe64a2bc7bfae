"""R's syntax: text to a tree of `Node`, each of which knows how R would print it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fcs.errors import FcsTypeError, FcsValueError

MAX_LENGTH = 50_000
MAX_DEPTH = 64

_NAME = r"(?:[^\W\d_]|\.(?!\d))[\w.\u0300-\u036f]*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)
    |(?P<name>{_NAME}(?:::{_NAME})?)
    |(?P<quoted>`(?:[^`\\]|\\.)*`)
    |(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<symbol>%in%|%/%|%%|\*\*|&&|\|\||[<>=!]=|[-+*/^:<>=!&|~(),])""",
    re.VERBOSE | re.DOTALL,
)
_SPACE = re.compile(r"\s*")

# Operators from the loosest to the tightest.
_TILDE, _OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SPECIAL, _COLON, _SIGN, _POWER = range(11)
_PREFIX = {"~": _TILDE, "!": _NOT, "-": _SIGN, "+": _SIGN}
_INFIX = {
    "~": _TILDE,
    **dict.fromkeys(["|", "||"], _OR),
    **dict.fromkeys(["&", "&&"], _AND),
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], _COMPARISON),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/"], _PRODUCT),
    **dict.fromkeys(["%in%", "%%", "%/%"], _SPECIAL),
    ":": _COLON,
    "^": _POWER,
}
_UNSPACED = {"/", "^", ":", "%%", "%/%"}
RESERVED = {"TRUE", "FALSE", "NA", "NA_real_", "NA_integer_", "NA_character_", "NaN", "Inf", "NULL"}
_CURES = {
    "$": "Name a column by itself, without its table.",
    "[": "Indexing is not supported; use ifelse().",
    "=": "Compare with '=='.",
    "%": "The operators of that form are %%, %/% and %in%.",
    **dict.fromkeys("\"'`", "The quote is never closed."),
}


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One piece of a parsed text.

    By `kind`, `value` is: a float ("number"); a string ("string", "name", "reserved"); the
    function's name ("call", with a keyword or None for each argument); the operator ("prefix");
    the operators between `args`, all of one precedence ("infix"); None ("group").
    `text` is what R's ``deparse`` gives, so equal texts are equal expressions.
    """

    kind: str
    value: Any
    text: str
    args: tuple["Node", ...] = ()
    keywords: tuple[str | None, ...] = ()
    depth: int = 0

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, in reading order."""
        yield self
        for arg in self.args:
            yield from arg.walk()

    def is_infix(self, *operators: str) -> bool:
        """Say whether this node joins its arguments by one of `operators`."""
        return self.kind == "infix" and self.value[0] in operators

    def is_call(self, *functions: str) -> bool:
        """Say whether this node calls one of `functions`."""
        return self.kind == "call" and self.value in functions


def _quote(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark


def _unquote(token: str) -> str:
    def unescape(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "t": "\t"}.get(code, code)

    return re.sub(
        r"\\(u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|.)", unescape, token[1:-1], flags=re.DOTALL
    )


def name_node(name: str) -> Node:
    """Return the node for a name, printed in backticks where R needs them."""
    plain = re.fullmatch(_NAME, name) and name not in RESERVED
    return Node("name", name, name if plain else _quote(name, "`"))


def number_text(number: float) -> str:
    """R prints 15 digits, in fixed notation unless scientific is shorter."""
    if math.isinf(number):
        return "Inf" if number > 0 else "-Inf"
    digits, exponent = f"{number:.14e}".split("e")
    digits = digits.rstrip("0").rstrip(".")
    decimals = max(0, len(digits.partition(".")[2]) - int(exponent))
    return min(f"{number:.{decimals}f}", f"{digits}e{exponent}", key=len)


def quote_briefly(text: str) -> str:
    """Quote an expression for a message, cut short if it is long."""
    return repr(text if len(text) <= 120 else text[:117] + "...")


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


class _ExpressionParser:
    """Precedence climbing. A run of like operators is one node, so long sums stay shallow."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [*self._scan(), _Token("end", "", len(text))][::-1]
        self.nesting = 0

    def _scan(self) -> Iterator[_Token]:
        at = 0
        while (at := _SPACE.match(self.text, at).end()) < len(self.text):  # type: ignore[union-attr]
            match = _TOKEN.match(self.text, at)
            if match is None:
                raise self.unexpected(_Token("symbol", self.text[at], at))
            yield _Token(str(match.lastgroup), "^" if match[0] == "**" else match[0], at)
            at = match.end()

    def error(self, problem: str) -> FcsValueError:
        return FcsValueError(f"Cannot read {quote_briefly(self.text)}: {problem}")

    def unexpected(self, token: _Token) -> FcsValueError:
        if token.kind == "end":
            return self.error("it ends too soon. Is a ')' or an operand missing?")
        cure = _CURES.get(token.text, "Put a column name that holds spaces or signs in backticks.")
        return self.error(
            f"{quote_briefly(token.text)} at character {token.at + 1} is unexpected. {cure}"
        )

    def take(self, symbol: str) -> bool:
        found = self.tokens[-1].text == symbol
        if found:
            self.tokens.pop()
        return found

    def expect(self, symbol: str) -> None:
        if not self.take(symbol):
            raise self.unexpected(self.tokens[-1])

    def check_depth(self, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise self.error(f"it is nested more than {MAX_DEPTH} deep. Split it into columns.")
        return depth

    def node(self, kind: str, value: Any, text: str, args: list[Node], keywords: Any = ()) -> Node:
        depth = self.check_depth(1 + max((arg.depth for arg in args), default=0))
        return Node(kind, value, text, tuple(args), tuple(keywords), depth)

    def expression(self, loosest: int = 0) -> Node:
        self.nesting = self.check_depth(self.nesting) + 1
        left = self.operand()
        while (level := _INFIX.get(self.tokens[-1].text, -1)) >= loosest:
            left = self.run(left, level)
        self.nesting -= 1
        return left

    def run(self, first: Node, level: int) -> Node:
        args, operators, pieces = [first], [], [first.text]
        while _INFIX.get(self.tokens[-1].text) == level:
            operator = self.tokens.pop().text
            operators.append(operator)
            args.append(self.expression(level if level == _POWER else level + 1))
            pieces += [operator if operator in _UNSPACED else f" {operator} ", args[-1].text]
        if level == _COMPARISON and len(operators) > 1:
            raise self.error("comparisons cannot be chained. Write 'a < x & x < b'.")
        return self.node("infix", tuple(operators), "".join(pieces), args)

    def operand(self) -> Node:
        token = self.tokens.pop()
        if token.kind == "number":
            number = float(token.text.rstrip("L"))
            return Node("number", number, number_text(number))
        if token.kind == "string":
            return Node("string", string := _unquote(token.text), _quote(string, '"'))
        if token.kind == "quoted":
            return name_node(_unquote(token.text))
        if token.kind == "name":
            if self.take("("):
                return self.call(token.text)
            reserved = token.text in RESERVED
            return Node("reserved", token.text, token.text) if reserved else name_node(token.text)
        if token.text in _PREFIX:
            arg = self.expression(_PREFIX[token.text] + 1)
            return self.node("prefix", token.text, token.text + arg.text, [arg])
        if token.text == "(":
            inner = self.expression()
            self.expect(")")
            return self.node("group", None, f"({inner.text})", [inner])
        raise self.unexpected(token)

    def call(self, function: str) -> Node:
        args: list[Node] = []
        keywords: list[str | None] = []
        while not self.take(")"):
            if args:
                self.expect(",")
            keywords.append(self.keyword())
            args.append(self.expression())
        shown = [
            arg.text if keyword is None else f"{name_node(keyword).text} = {arg.text}"
            for keyword, arg in zip(keywords, args, strict=True)
        ]
        text = f"{function}({', '.join(shown)})"
        return self.node("call", function.rpartition("::")[2], text, args, keywords)

    def keyword(self) -> str | None:
        token = self.tokens[-1]
        if token.kind not in ("name", "quoted", "string") or self.tokens[-2].text != "=":
            return None
        del self.tokens[-2:]
        return token.text if token.kind == "name" else _unquote(token.text)


def parse(text: str) -> Node:
    """Parse one R expression of at most `MAX_LENGTH` characters, nested at most `MAX_DEPTH`."""
    if not isinstance(text, str):
        raise FcsTypeError(f"An expression or formula must be text, not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise FcsValueError(
            f"An expression may have {MAX_LENGTH:,} characters, and this has {len(text):,}. "
            "In a formula, '.' stands for all other columns."
        )
    if re.search(r"[\x00\ud800-\udfff]", text):
        raise FcsValueError(f"{quote_briefly(text)} holds a character that is not text.")
    parser = _ExpressionParser(text)
    tree = parser.expression()
    parser.expect("")
    return tree
