"""Imputation that is compatible with the analysis model (SMC-FCS).

The plan puts `Compatible` around the method of each column of that model.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fcs.backends.interface import Recipients, Training
from fcs.backends.visit import ConditionalModel, TableRecipients, Visit
from fcs.data.column import Column
from fcs.kit import (
    Block,
    CategoricalDistribution,
    Distribution,
    Method,
    Model,
    QuantileDistribution,
)
from fcs.methods.substantive.outcomes import Dependent, Factor, normal_density
from fcs.methods.substantive.sampling import (
    LinearScores,
    LogWeights,
    NormalSampler,
    Quantiles,
    QuantileSampler,
    RejectionSampler,
)
from fcs.methods.substantive.visits import (
    CandidateDesign,
    DerivedFields,
    RowSet,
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
    rejection sampling. Unlike R's smcfcs, it never keeps a rejected value. `followers` turn the
    cell into design columns, in the rows `cells`.
    """

    abilities = frozenset({"bounds"})
    learns_from_imputations = True
    own: Method
    regression: ConditionalModel
    sample: RowSet
    cells: RowSet
    dependents: tuple[Dependent, ...]
    followers: tuple[DerivedFields, ...]
    columns: Sequence[Column]
    is_linear: bool
    starts: WarmStarts = dataclasses.field(default_factory=WarmStarts)

    @functools.cached_property
    def further_slots(self) -> set[int]:
        sources = (one.sources for one in self.followers)
        fields = (one.fields for one in self.dependents)
        return set(self.regression.predictors.tolist()).union(*sources, *fields)

    def value_limits(self, recipients: Recipients) -> np.ndarray:
        return self.own.value_limits(recipients)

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
        visit, n_rows, drawn = self._visit(recipients), recipients.n_rows, []
        selection = self.cells.selection(visit, self.regression.slots)
        for chains, fitted in model["own"]:
            some = TableRecipients(visit.of_chains(chains), selection)
            cells = slice(chains.start * n_rows, chains.stop * n_rows)
            factors = [one.within(cells) for one in model["factors"]]
            drawn.append(self._draw(self.own.predictive_distribution(fitted, some), factors, some))
        return np.concatenate(drawn)

    def _draw(self, own: Distribution, factors: list[Factor], recipients: Recipients) -> np.ndarray:
        design = CandidateDesign(
            visit_of(recipients), self.cells.rows, self.followers, self.columns
        )
        log_weights = _formula_weights(design, factors)
        if isinstance(own, CategoricalDistribution):
            return _draw_levels(own, log_weights, recipients)
        limits = recipients.continuous_limits.reshape(2, -1) if recipients.is_bounded else None
        keys = recipients.uniform_noise().ravel().view(np.uint64)
        is_normal = all(one.density is normal_density for one in factors)
        # Only a normal likelihood pulls a slice step far into the tail of the own model.
        least_steps = 1 if is_normal else 5
        if isinstance(own, QuantileDistribution):
            return _draw_quantiles(own, limits, keys, log_weights, least_steps, recipients)
        shape = recipients.n_chains, recipients.n_rows
        means, sds = (np.broadcast_to(one, shape).ravel() for one in (own.means, own.sds))
        if not self.is_linear:
            sampler = RejectionSampler(means, sds, limits, keys, log_weights, least_steps)
            return _draw_cells(sampler, recipients)
        lines = LinearScores(design, factors, recipients.column, len(means))
        means, sds = lines.absorb_normals(means, sds)
        if is_normal:
            normal = NormalSampler(means, sds, limits, keys)
            return normal.propose(np.arange(len(means)), np.arange(1)).reshape(shape)
        means, log_weights = lines.envelope(means, sds)
        return _draw_cells(RejectionSampler(means, sds, limits, keys, log_weights), recipients)


def _formula_weights(design: CandidateDesign, factors: list[Factor]) -> LogWeights:
    """Weigh candidates by the formula itself; NaN where one of its terms is undefined."""

    def log_weights(cells: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            columns = design(cells, candidates)
            parts = (one.log_weights(cells, one.scores(cells, columns)) for one in factors)
            return sum(parts, np.zeros(candidates.shape))

    return log_weights


def _draw_levels(
    own: CategoricalDistribution, log_weights: LogWeights, recipients: Recipients
) -> np.ndarray:
    """Weigh every level of every cell."""
    levels, n_chains = own.levels.astype(float), recipients.n_chains
    numbers = np.arange(n_chains * recipients.n_rows).reshape(n_chains, -1)

    def of_block(block: Block) -> np.ndarray:
        cells = numbers[:, block.span].ravel()
        logs = np.fmax(log_weights(cells, np.tile(levels, (len(cells), 1))), -1e300)
        return logs.reshape(n_chains, -1, len(levels)).swapaxes(1, 2)

    return own.tilted(of_block).draw(recipients)


def _draw_quantiles(
    own: QuantileDistribution,
    limits: np.ndarray | None,
    keys: np.ndarray,
    log_weights: LogWeights,
    least_steps: int,
    recipients: Recipients,
) -> np.ndarray:
    """Draw the normal scores of the values, so that one sampler serves every distribution."""
    quantiles, n_cells = Quantiles(own, (recipients.n_chains, recipients.n_rows)), len(keys)
    sampler = QuantileSampler(
        np.zeros(n_cells),
        np.ones(n_cells),
        None if limits is None else quantiles.scores_within(np.arange(n_cells), limits),
        keys,
        lambda cells, scores: log_weights(cells, quantiles(cells, scores)),
        least_steps,
        quantiles=quantiles,
    )
    drawn = _draw_cells(sampler, recipients)
    # Bounds far in a tail may hold none of the quantiles.
    return drawn if limits is None else drawn.clip(*recipients.limits)


def _draw_cells(sampler: RejectionSampler, recipients: Recipients) -> np.ndarray:
    visit = visit_of(recipients)
    own = visit.chains.table.cells_of(visit.regression.slot)
    values = visit.chains.cells[visit.members, own].flatten()

    def draw(first: int) -> np.ndarray:
        cells = np.arange(first, min(first + _CELLS_AT_ONCE, len(values)))
        values[cells], sliced = sampler.draw(cells, values[cells])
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
