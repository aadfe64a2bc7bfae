"""Telling categories from identifiers, and from numbers that were read as text."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError

MOST_LEVELS = 1000
_FEW_LEVELS = 10
_MANY_LEVELS = 20
_STAND_IN = re.compile(r"\W*|[<>≤≥]=?\s*[\d.,]+|#?n[/.]?a\.?|nan|null|missing", re.IGNORECASE)


def why_unusable(n_levels: int, n_observed: int, ordered: bool) -> str:
    """Say why a column with this many levels is no category, or return an empty string."""
    mostly_distinct = n_levels > _FEW_LEVELS and n_levels > 0.6 * n_observed
    if not ordered and (mostly_distinct or n_levels == n_observed > 5):
        return f"looks like an identifier or free text ({n_levels} values in {n_observed} cells)"
    if n_levels > MOST_LEVELS:
        return f"has {n_levels} levels, past the limit of {MOST_LEVELS}"
    return ""


def refuse_numbers_as_text(label: Hashable, levels: np.ndarray, *, declared: bool) -> None:
    """Raise if the distinct values `levels` are numbers but for a few.

    A `declared` category may hold a few digits beside other labels, such as "1", "2" and ">2".
    """
    if not re.search(r"\d", "".join(map(str, levels))):
        return
    text = pd.Series(levels, dtype=object).map(str).str.strip()
    is_number = np.isfinite(pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy())
    n_numbers, others = int(is_number.sum()), levels[~is_number]
    if not len(others):
        return
    many = n_numbers > _FEW_LEVELS and n_numbers > len(others)
    stand_ins = n_numbers > 0 and all(map(_STAND_IN.fullmatch, text[~is_number]))
    if many or (stand_ins and not declared):
        raise FcsValueError(
            f"Column {label!r} holds numbers as text, but for cells such as {others[0]!r}. Mark "
            "those as missing and convert the column, for example with "
            "pd.to_numeric(column, errors='coerce')"
            + ("." if many else ", or declare it with astype('category').")
        )


def refuse_many_numerals(label: Hashable, levels: np.ndarray, *, unusable: bool) -> None:
    """Raise if text is all numbers, and too varied to be codes for a few categories.

    Distinct whole numbers pass: they are an identifier.
    """
    if len(levels) <= _MANY_LEVELS and not unusable:
        return
    text = pd.Series(levels, dtype=object).map(str).str.replace(",", ".")
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(dtype=float)
    if np.isfinite(numbers).all() and not (unusable and (numbers % 1 == 0).all()):
        raise FcsValueError(
            f"Column {label!r} holds numbers as text, such as {levels[0]!r}. Convert it with "
            "pd.to_numeric, or with astype('category') if they are codes."
        )
