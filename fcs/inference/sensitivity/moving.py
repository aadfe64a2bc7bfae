"""Methods that move the draws of another, and use the same random numbers."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from fcs.backends.visit import Recipients, Training
from fcs.data.column import WholeColumn
from fcs.kit import Method, Model
from fcs.methods.censoring import Censored
from fcs.methods.substantive.probabilities import Reweighted, tilted


@dataclass(frozen=True, eq=False)
class Move:
    """What happens to one column in the mask `rows`.

    A number is multiplied by `factor` and gets `shift` added. A category gets `shift` added to the
    log odds of the code `level`, or without one to the log odds of lying above each level.
    """

    rows: np.ndarray
    shift: float = 0.0
    factor: float = 1.0
    level: int | None = None

    def numbers(self, drawn: np.ndarray, recipients: Recipients, limits: np.ndarray) -> np.ndarray:
        """Move the (chains, rows) draws, but not past their (2, chains, rows) `limits`."""
        column = recipients.column
        drawn = column.conform(drawn)
        change = self.shift + (self.factor - 1) * (drawn + float(column.origin))
        change *= self.rows[recipients.positions]
        if isinstance(column, WholeColumn):
            # Rounding at random keeps the mean of a shift that plain rounding would undo.
            noise = [rng.random(recipients.n_rows) for rng in recipients.rngs]
            change = np.floor(change + noise)
        moved = drawn + change
        if np.isfinite(limits).any():
            moved = column.conform(moved.clip(*column.before_rounding(limits)))
        return moved

    def chances(self, chances: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Change the (chains, classes, rows) chances of the classes `codes` in the table's rows."""
        shifts = self.shift * self.rows[rows]
        if self.level is not None:
            return tilted(chances, (codes == self.level)[:, None] * shifts)
        order = np.argsort(codes)
        below = expit(logit(chances[:, order[:-1]].cumsum(axis=1).clip(0, 1)) - shifts)
        return np.diff(below, axis=1, prepend=0.0, append=1.0)[:, np.argsort(order)]


@dataclass(frozen=True, eq=False)
class Moved(Method):
    """`inner` with its draws moved: at once, or if `later` only when `Recalled` fetches them."""

    inner: Method
    move: Move
    later: bool

    def fit(self, training: Training) -> Model:
        return {"inner": self.inner.fit(training), "memory": training.memory}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        own = model["inner"]
        drawn = np.asarray(self.inner.impute(own, recipients), dtype=float)

        def change(chances: np.ndarray, span: slice) -> np.ndarray:
            return self.move.chances(chances, own["levels"], recipients.positions[span])

        if recipients.column.n_levels:
            moved = self.inner.impute(own, Reweighted(recipients, change))
        elif isinstance(self.inner, Censored):
            moved = self.move.numbers(drawn, recipients, self.inner.limits(recipients))
        else:
            moved = self.move.numbers(drawn, recipients, recipients.limits)
        if not self.later:
            return moved
        for memory, values in zip(model["memory"], moved, strict=True):
            memory["moved"] = values
        return drawn


@dataclass(frozen=True)
class Recalled(Method):
    """The draws that `Moved` has put by, for a step with the same name and stream."""

    def fit(self, training: Training) -> Model:
        return {"moved": np.array([memory.pop("moved") for memory in training.memory])}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        return model["moved"]
