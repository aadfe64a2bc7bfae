"""R's expressions and formulas, with R's operators and a fixed set of functions.

Text is parsed here and interpreted here: it never reaches Python's ``eval``.
"""

from fcs.expressions.design import DesignSpec, Term
from fcs.expressions.expression import Expression, parse_expression
from fcs.expressions.formula import Formula, RandomTerm, parse_formula

__all__ = [
    "DesignSpec",
    "Expression",
    "Formula",
    "RandomTerm",
    "Term",
    "parse_expression",
    "parse_formula",
]
