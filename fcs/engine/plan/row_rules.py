"""Making a passive rule or a condition depend on each row alone."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.engine.plan.blocks import label_index
from fcs.engine.plan.labels import Labels
from fcs.engine.plan.rules import Passive, Rule, blaming, in_terms_of, read_rule
from fcs.errors import FcsError
from fcs.expressions import parse_expression

Completed = Callable[[int, int], np.ndarray]
"""The numbers of a slot in all rows of the first frame, as a chain has completed them."""

_PROBES = 12


class ChainTable(dict[Hashable, Any]):
    """Columns by label, that know which `chain` completed them."""

    chain = 0


def is_rowwise(
    values_in: Callable[[Any], np.ndarray], n_rows: int, sources: Sequence[np.ndarray]
) -> bool:
    """Whether some rows, the ends of `sources` among them, get the same values when alone."""
    probes = np.linspace(0, n_rows - 1, _PROBES).astype(int).tolist()
    probes += [int(end(numbers)) for numbers in sources for end in (np.argmin, np.argmax)]
    subsets: list[Any] = [slice(None, None, -2), *([row] for row in probes)]
    try:
        with blaming("The rule"):
            whole = values_in(slice(None))
            return all(
                np.allclose(values_in(rows), whole[rows], rtol=1e-9, atol=0, equal_nan=True)
                for rows in subsets
            )
    except FcsError:
        return False


class RowRule:
    """A rule that may read other rows than its own, such as ``x - mean(x)``, for other frames.

    An expression keeps the summaries of each chain's first frame. Nothing can be kept of a
    function, so `is_rowwise` says whether rows of that frame get the same value when alone.
    """

    def __init__(
        self,
        given: str | Passive,
        sources: Sequence[int],
        columns: Sequence[Column],
        target: Column | None,
        completed: Completed,
        m: int,
    ) -> None:
        self._given, self._sources, self._target = given, tuple(sources), target
        self._labels = Labels(pd.DataFrame(columns=label_index(c.label for c in columns)))

        def table(chain: int, rows: Any = slice(None)) -> ChainTable:
            own = {at: columns[at].natural(completed(at, chain)[rows]) for at in sources}
            return ChainTable({columns[at].label: values for at, values in own.items()})

        if isinstance(given, str):
            expression = parse_expression(given, self._labels.names)
            self._fixed = [expression.fixed(table(chain)) for chain in range(m)]
        index = columns[0].series.index

        def values_in(rows: Any) -> np.ndarray:
            computed = self.over(pd.DataFrame(index=index[rows])).evaluate(table(0, rows))
            return np.asarray(computed, dtype=float) if target is None else target.encode(computed)

        self.is_rowwise = is_rowwise(values_in, len(index), [completed(at, 0) for at in sources])

    def over(self, frame: pd.DataFrame) -> Rule:
        """The rule for the rows of `frame`."""
        if isinstance(self._given, Passive):
            return read_rule(self._given, frame, self._labels, "passive")
        return Rule(self._sources, True, self._evaluate)

    def _evaluate(self, table: Mapping[Hashable, Any]) -> Any:
        return in_terms_of(self._target, self._fixed[getattr(table, "chain", 0)], table)
