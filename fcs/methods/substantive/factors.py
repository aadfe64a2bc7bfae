"""The likelihood of a cell's row as a function of the cell.

Cells are numbered chain after chain. Candidate values are (cells, candidates).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fcs.backends.rows import Rows

Density = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From scores and outcomes to the log likelihood, less a bound on it, so that it is at most 0."""


def normal_density(scores: np.ndarray, _: np.ndarray) -> np.ndarray:
    """The scores are standardised residuals."""
    return -0.5 * scores * scores


def logistic_density(scores: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return -np.log1p(np.exp(signs * scores))


def hazard_density(scores: np.ndarray, events: np.ndarray) -> np.ndarray:
    """The scores are the logs of cumulative hazards."""
    return events * (scores + 1) - np.exp(scores)


def derivatives(
    density: Density, scores: np.ndarray, outcomes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first derivative of a logistic or hazard density, and minus its second."""
    if density is hazard_density:
        hazards = np.exp(scores)
        return outcomes - hazards, hazards
    against = 1 / (1 + np.exp(-outcomes * scores))
    return -outcomes * against, against * (1 - against)


@dataclass(frozen=True)
class Factor:
    """A likelihood of linear scores: (sets, cells) `rest`, plus `slopes` times the design columns.

    `slopes` are (sets, columns, cells), for the columns of the fields `slots`, which follow the
    cell. A row that says nothing has slopes of zero.
    """

    density: Density
    outcomes: np.ndarray
    rest: np.ndarray
    slopes: np.ndarray
    slots: tuple[int, ...]

    def scores(self, cells: np.ndarray, columns: Mapping[int, np.ndarray]) -> np.ndarray:
        """(sets, cells, candidates), from each slot's (width, cells, candidates) columns."""
        scores, slopes = self.rest[:, cells, None], self.slopes[:, :, cells, None]
        for at, column in enumerate(one for slot in self.slots for one in columns[slot]):
            scores = scores + slopes[:, at] * column
        return scores

    def log_weights(self, cells: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return self.density(scores, self.outcomes[cells, None]).sum(axis=0)


def design_places(rows: Rows, slots: tuple[int, ...]) -> np.ndarray:
    """The places in the design of the columns of `slots`."""
    order, offsets = rows.design.slots.tolist(), rows.design.offsets
    spans = [range(offsets[at], offsets[at + 1]) for at in map(order.index, slots)]
    return np.array([place for span in spans for place in span], dtype=np.intp)


def linear_factor(
    density: Density,
    rows: Rows,
    coefficients: np.ndarray,
    slots: tuple[int, ...],
    *,
    offsets: np.ndarray | float = 0.0,
    outcomes: np.ndarray | float = 0.0,
    counted: np.ndarray | bool = True,
) -> Factor:
    """Split (chains, sets, columns) `coefficients` into those of `slots` and the rest.

    The keywords broadcast to (chains, rows); rows that are not `counted` get a score of zero.
    """
    places, fixed = design_places(rows, slots), coefficients.copy()
    fixed[:, :, places] = 0
    n_sets, shape = coefficients.shape[1], (rows.n_chains, rows.n_rows)
    rest = np.array([rows.scores(fixed[:, one]) for one in range(n_sets)]) + offsets
    is_counted = np.broadcast_to(counted, shape)
    slopes = coefficients[:, :, places].transpose(1, 2, 0)[..., None] * is_counted
    return Factor(
        density,
        np.broadcast_to(outcomes, shape).ravel(),
        np.where(is_counted, rest, 0.0).reshape(n_sets, -1),
        slopes.reshape(n_sets, len(places), -1),
        slots,
    )
