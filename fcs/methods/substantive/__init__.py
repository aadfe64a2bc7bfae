"""Imputation that is compatible with the analysis model (SMC-FCS).

The plan puts `Compatible` around the method of each column of that model.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fcs.backends.interface import Recipients, Training
from fcs.backends.visit import Regression, TableRecipients, Visit
from fcs.data.column import Column
from fcs.kit import Method, Model
from fcs.methods.substantive.outcomes import Dependent, Factor, normal_density
from fcs.methods.substantive.sampling import Lines, LogWeights, Normal, Reweighted, Weighted, tilted
from fcs.methods.substantive.visits import (
    Follower,
    Following,
    Sample,
    WarmStarts,
    fit_completed,
    visit_of,
)

_CELLS_AT_ONCE = 8192
_MANY_SLICED = 0.25


@dataclass(frozen=True, eq=False)
class Compatible(Method):
    """SMC-FCS (Bartlett, Seaman, White and Carpenter 2015).

    A cell is drawn in proportion to its `own` model's density under `regression`, times the
    likelihood of each of the `dependents`. All are fitted to completed rows. Levels are enumerated;
    a number is drawn in closed form where all is normal and `is_linear` in it, and otherwise by
    `Weighted`. Unlike R's smcfcs, it never keeps a rejected value. `followers` turn the cell into
    design columns, in the rows `cells`.
    """

    own: Method
    regression: Regression
    sample: Sample
    cells: Sample
    dependents: tuple[Dependent, ...]
    followers: tuple[Follower, ...]
    columns: Sequence[Column]
    is_linear: bool
    starts: WarmStarts = dataclasses.field(default_factory=WarmStarts)

    @functools.cached_property
    def outcome_fields(self) -> set[int]:
        """The slots that it reads besides the step's predictors."""
        sources = (one.sources for one in self.followers)
        fields = (one.fields for one in self.dependents)
        return set(self.regression.predictors.tolist()).union(*sources, *fields)

    def _visit(self, visited: Training | Recipients) -> Visit:
        return dataclasses.replace(visit_of(visited), regression=self.regression)

    def fit(self, training: Training) -> Model:
        visit, factors = self._visit(training), []
        changing = [visit.regression.slot, *(at for one in self.followers for at in one.slots)]
        for one in self.dependents:
            if slots := tuple(slot for slot in changing if slot in one.fields):
                factors.append(one.draw(visit, self.cells, slots))
        self.starts.prime(visit)
        return {"own": fit_completed(self.own, visit, self.sample), "factors": factors}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        visit = self._visit(recipients)
        recipients = TableRecipients(visit, self.cells.selection(visit, self.regression.slots))
        following = Following(visit, self.cells.rows, self.followers, self.columns)
        if recipients.column.n_levels:
            return self._levels(model, recipients, following)
        return self._numbers(model, recipients, following)

    def _levels(self, model: Model, recipients: Recipients, following: Following) -> np.ndarray:
        levels, n_rows = model["own"]["levels"], recipients.n_rows
        log_weights = _through(following, model["factors"])

        def change(chances: np.ndarray, span: slice) -> np.ndarray:
            cells = (n_rows * np.arange(len(chances))[:, None] + np.arange(n_rows)[span]).ravel()
            logs = log_weights(cells, np.tile(levels.astype(float), (len(cells), 1)))
            logs = np.fmax(logs, -1e300).reshape(len(chances), -1, len(levels))
            return tilted(chances, logs.swapaxes(1, 2))

        return self.own.impute(model["own"], Reweighted(recipients, change))

    def _numbers(self, model: Model, recipients: Recipients, following: Following) -> np.ndarray:
        own, factors = model["own"], model["factors"]
        means = (
            recipients.centre + recipients.scale * recipients.scores(own["coefficients"])
        ).ravel()
        sds = (recipients.scale * own["sigma"]).repeat(recipients.n_rows)
        limits = recipients.continuous_limits.reshape(2, -1) if recipients.is_bounded else None
        keys = recipients.uniform_noise().ravel().view(np.uint64)
        is_normal = all(one.density is normal_density for one in factors)
        if not self.is_linear:
            # Only a normal likelihood pulls a slice step far into the tail of the own model.
            law = Weighted(
                means, sds, limits, keys, _through(following, factors), 1 if is_normal else 5
            )
            return _sampled(law, recipients)
        lines = Lines(following, factors, recipients.column, len(means))
        means, sds = lines.absorb_normals(means, sds)
        if is_normal:
            drawn = Normal(means, sds, limits, keys).propose(np.arange(len(means)), np.arange(1))
            return drawn.reshape(recipients.n_chains, -1)
        means, log_weights = lines.envelope(means, sds)
        return _sampled(Weighted(means, sds, limits, keys, log_weights), recipients)


def _through(following: Following, factors: list[Factor]) -> LogWeights:
    """Weigh candidates by the formula itself; NaN where one of its terms is undefined."""

    def log_weights(cells: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            columns = following(cells, candidates)
            parts = (one.log_weights(cells, one.scores(cells, columns)) for one in factors)
            return sum(parts, np.zeros(candidates.shape))

    return log_weights


def _sampled(law: Weighted, recipients: Recipients) -> np.ndarray:
    visit = visit_of(recipients)
    own = visit.chains.table.cells_of(visit.regression.slot)
    values = visit.chains.cells[visit.members, own].flatten()

    def draw(first: int) -> np.ndarray:
        cells = np.arange(first, min(first + _CELLS_AT_ONCE, len(values)))
        values[cells], sliced = law.draw(cells, values[cells])
        return cells[sliced]

    sliced = np.concatenate(list(visit.chains.spread(draw, range(0, len(values), _CELLS_AT_ONCE))))
    counts = np.bincount(sliced // recipients.n_rows)
    for chain in np.flatnonzero(counts > _MANY_SLICED * recipients.n_rows):
        message = (
            "is so nearly determined that many of its cells took a slice step in place of an "
            "independent draw. That is exact but can be slow to settle, so check the traces"
        )
        recipients.log(chain, message)
    return values.reshape(recipients.n_chains, -1)
