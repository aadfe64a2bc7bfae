"""From a table to the arrays of a model: formula, weights, offset, subset and incomplete rows."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

RowArgument = Any
"""None, a column label, an R expression, or one value a row."""


@dataclass(frozen=True)
class RandomEffects:
    """One ``(terms | group)`` of a formula, on the n rows used.

    ``(1 | a/b)`` gives two, for ``b:a`` and ``a``. ``(x || g)`` gives one for each term, the
    intercept first, as lme4 does; so the columns within one are always correlated.

    Attributes
    ----------
    z, names
        The (n, r) design of the random effects, and its columns' names.
    group
        The grouping's label, such as ``"school"`` or ``"b:a"``.
    codes
        (n,) group of each row, 0 to G − 1 with none unused.
    """

    z: np.ndarray
    names: tuple[str, ...]
    group: str
    codes: np.ndarray


@dataclass(frozen=True)
class ModelFrame:
    """The n rows that a model uses: in the subset, complete, finite and of positive weight.

    Attributes
    ----------
    x, names
        The (n, p) float64 design in column order, which a fit may overwrite, and R's names for
        its columns. Columns may be aliased, or all zero if this table lacks a level.
    y
        (n,) floats: the outcome, or codes 0 to K − 1 if `levels` is set. For ``cbind(a, b)``,
        ``Surv(time, status)`` and ``Surv(start, stop, status)``, one column an argument; a
        logical or categorical status is coded from 0, and a numeric one is left as it is.
    outcome
        The text of the formula's left side, for messages.
    response_kind
        "numeric", "logical", "factor", "ordered", "cbind" or "Surv".
    levels
        The K labels of a logical, categorical or text outcome, as R prints them, those that no
        imputation uses dropped; else None.
    weights, offset
        (n,) floats, or None. `offset` sums the argument and the ``offset()`` terms.
    strata, cluster
        (n,) codes 0 to G − 1 with none unused, or None. Several ``strata()`` are crossed.
    random
        The random effects, in the formula's order.
    rows
        Boolean mask of the table's rows that are used.
    """

    x: np.ndarray
    names: tuple[str, ...]
    y: np.ndarray
    outcome: str
    response_kind: str
    levels: tuple[str, ...] | None
    weights: np.ndarray | None
    offset: np.ndarray | None
    strata: np.ndarray | None
    cluster: np.ndarray | None
    random: tuple[RandomEffects, ...]
    rows: np.ndarray
