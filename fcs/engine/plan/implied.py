"""What an observed answer behind `only_if` says about a missing value in its condition.

A column never predicts the columns of its own condition. Without this, a row with 10 cigarettes
could be imputed as a non-smoker, and a row with none as a smoker.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.engine.plan.rules import Gate, blaming
from fcs.engine.plan.steps import Post

# The value of skipped rows shows that a row was skipped, if at most this share of them were not.
_MOST_EXCEPTIONS = 0.02


@dataclass(frozen=True, eq=False)
class Implication:
    """A missing `source` is `value` where column `answer` holds an answer.

    With `is_skipped`, it is so where `answer` holds `skipped` instead. `skipped` and `value` are
    arrays of one element.
    """

    answer: Hashable
    skipped: Any
    is_skipped: bool
    source: Hashable
    value: Any

    def rows(self, observed: pd.DataFrame) -> np.ndarray:
        """The mask of rows whose missing `source` follows."""
        answers = observed[self.answer]
        applies = answers.notna() & (answers.isin(self.skipped) == self.is_skipped)
        return (applies & observed[self.source].isna()).to_numpy(bool)


def implications(gates: Mapping[int, Gate], columns: Sequence[Column]) -> list[Implication]:
    """Find the conditions on one column that only one of its values meets, or only one fails."""
    found = []
    for position, gate in gates.items():
        answer, source = columns[position], columns[gate.condition.sources[0]]
        is_simple = len(gate.condition.sources) == 1 and gate.condition.rowwise
        if not (is_simple and 0 < source.n_missing < len(source.values)):
            continue
        seen = ~source.missing
        with blaming(f"only_if for column {answer.label!r}"):
            is_open = gate.holds({source.label: source.natural(source.values[seen])})
        skipped = answer.decode(np.array([gate.otherwise]))
        looks_skipped = answer.values[seen] == gate.otherwise
        is_telling = looks_skipped.any() and is_open[looks_skipped].mean() <= _MOST_EXCEPTIONS
        for is_skipped in (True, False) if is_telling else (False,):
            if len(fitting := np.unique(source.values[seen][is_open != is_skipped])) == 1:
                value = source.natural(fitting)
                found.append(Implication(answer.label, skipped, is_skipped, source.label, value))
    # An answer outweighs the lack of another, so it is applied last.
    return sorted(found, key=lambda one: not one.is_skipped)


def with_implications(own: Sequence[Implication], post: Post | None) -> Post:
    """Return a `post` that first puts the implied values in place of the drawn ones."""

    def edit(values: pd.Series, rows: Callable[..., pd.DataFrame]) -> Any:
        observed = rows(observed=True)
        for one in own:
            values.iloc[np.flatnonzero(one.rows(observed))] = one.value[0]
        return values if post is None else post(values, rows)

    return edit
