"""R's model matrix: contrasts, the rule of marginality, and the columns' names."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fcs.errors import FcsValueError
from fcs.expressions.bases import polynomial_contrasts
from fcs.expressions.expression import Table, row_count
from fcs.expressions.fixing import Variable
from fcs.expressions.terms import Term

MAX_COLUMNS = 10_000
_MAX_ORDERED_LEVELS = 30


class _Part(NamedTuple):
    """A variable within a term; `full` if it has a column for each level, not contrasts."""

    variable: Variable
    full: bool

    def suffixes(self) -> Sequence[str]:
        labels = self.variable.labels
        if self.full or self.variable.kind == "numeric":
            return labels
        if self.variable.kind != "ordered":
            return labels[1:]
        if len(labels) > _MAX_ORDERED_LEVELS:
            raise FcsValueError(
                f"{self.variable.expression.text!r} has {len(labels)} ordered levels, too many "
                "for polynomial contrasts. Use as.numeric() or factor(x, ordered = FALSE)."
            )
        return [(".L", ".Q", ".C")[i - 1] if i < 4 else f"^{i}" for i in range(1, len(labels))]

    def columns(self, data: np.ndarray) -> np.ndarray:
        """Return the coding of `data`, transposed: (width, rows)."""
        if self.variable.kind == "numeric":
            return np.atleast_2d(data.T)
        count = len(self.variable.labels)
        if self.variable.kind == "ordered" and not self.full and count > 1:
            block = polynomial_contrasts(count).T.take(data, axis=1)
        else:
            block = (np.arange(0 if self.full else 1, count)[:, None] == data).astype(float)
        block[:, data < 0] = np.nan
        return block


def _code(
    terms: Sequence[Term], intercept: bool, variables: Mapping[str, Variable]
) -> dict[str, list[_Part]]:
    """A category takes contrasts in a term if an earlier term holds the rest of that term."""
    coding = {}
    holders: dict[str, set[int]] = {}
    lacks_constant = not intercept
    for place, term in enumerate(terms):
        texts = [expression.text for expression in term.variables]
        parts = []
        for text in texts:
            others = [holders.get(other, set()) for other in texts if other != text]
            full = bool(others) and not set.intersection(*others)
            if lacks_constant and variables[text].kind != "numeric":
                full, lacks_constant = True, False
            parts.append(_Part(variables[text], full))
        coding[term.label] = parts
        for text in texts:
            holders.setdefault(text, set()).add(place)
    return coding


def _names(parts: list[_Part]) -> tuple[str, ...]:
    names: list[tuple[str, ...]] = [()]
    for part in parts:
        text = part.variable.expression.text
        names = [(*earlier, text + suffix) for suffix in part.suffixes() for earlier in names]
    return tuple(map(":".join, names))


class Design:
    """A formula's terms with their levels and bases fixed. Row-wise, picklable, thread-safe.

    Unordered categories, text and truth values take treatment contrasts, and ordered categories
    polynomial ones. A category of one level has no contrast, so its term has no column.

    Attributes
    ----------
    names
        R's names for the columns of `matrix`.
    term_names
        The names of each term's columns, by the term's label.
    variables
        The fixed variables, by their text.
    """

    def __init__(
        self, terms: Sequence[Term], intercept: bool, variables: Mapping[str, Variable]
    ) -> None:
        self.terms, self.intercept, self.variables = tuple(terms), intercept, variables
        self._coding = _code(terms, intercept, variables)
        widths = {
            label: math.prod(len(part.suffixes()) for part in parts)
            for label, parts in self._coding.items()
        }
        if sum(widths.values()) > MAX_COLUMNS:
            widest = max(widths, key=widths.__getitem__)
            raise FcsValueError(
                f"The design would have more than {MAX_COLUMNS:,} columns, {widths[widest]:,} "
                f"of them from {widest!r}. Leave out identifiers, or merge levels."
            )
        self.term_names = {label: _names(parts) for label, parts in self._coding.items()}
        own = [name for names in self.term_names.values() for name in names]
        self.names = ("(Intercept)", *own) if intercept else tuple(own)

    def _encoded(self, terms: Sequence[Term], table: Table) -> dict[str, np.ndarray]:
        used = {one.text: self.variables[one.text] for term in terms for one in term.variables}
        return {text: one.encode(one.expression.value(table)) for text, one in used.items()}

    def _block(self, term: Term, encoded: Mapping[str, np.ndarray]) -> np.ndarray:
        parts = self._coding[term.label]
        block, *others = (part.columns(encoded[part.variable.expression.text]) for part in parts)
        with np.errstate(all="ignore"):
            for other in others:
                shape = len(other) * len(block), block.shape[1]
                block = (other[:, None] * block).reshape(shape)
        return block

    def assemble(self, encoded: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """Return the matrix, from each variable's `Variable.encode` by its text."""
        transposed = np.empty((len(self.names), rows))
        start = int(self.intercept)
        transposed[:start] = 1.0
        for term in self.terms:
            block = self._block(term, encoded)
            transposed[start : start + len(block)] = block
            start += len(block)
        return transposed.T

    def matrix(self, table: Table) -> np.ndarray:
        """Return the float64 (rows, names) matrix in column order, NaN where an input is NA.

        A level that was not seen when the design was fixed is an error.
        """
        return self.assemble(self._encoded(self.terms, table), row_count(table))

    def term_matrix(self, term: Term, table: Table) -> np.ndarray:
        """Return one term's columns of `matrix`; `table` needs only ``term.columns``."""
        return self._block(term, self._encoded([term], table)).T.copy("F")
