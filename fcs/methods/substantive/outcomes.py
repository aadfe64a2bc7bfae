"""The likelihood of a cell's row as a function of the cell, and the models that give it.

Those are the models of the outcome and of the auxiliary columns. Cells are numbered chain after
chain, and candidate values are (cells, candidates).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fcs.backends.chains import Chains, Rows, Sums
from fcs.backends.cpu.draw_kernels import subkeys
from fcs.backends.visit import ConditionalModel, Visit, generators
from fcs.kit import Model
from fcs.methods.categorical import Logreg
from fcs.methods.normal import Norm
from fcs.methods.substantive.visits import (
    RowSet,
    WarmStarts,
    current,
    fit_completed,
    rows_of,
    side_visit,
)
from fcs.models.analysis.cox import PartialLikelihood, RiskSets
from fcs.models.matrix_kernels import factorise
from fcs.models.newton import Cauchy, NewtonSolver
from fcs.models.posterior import LOGIT_PRIOR_SCALE, draw_posterior

Density = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From scores and outcomes to the log likelihood, less a bound on it, so that it is at most 0."""

_OUTCOME, _AUXILIARY = 101, 102
# In units of a column's spread. They keep a column that is determined exactly from dividing by 0.
_LEAST_SIGMA, _LEAST_VARIANCE = 1e-7, 1e-8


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

    def within(self, cells: slice) -> "Factor":
        """The same for some of the cells, numbered from 0."""
        arrays = self.outcomes[cells], self.rest[:, cells], self.slopes[:, :, cells]
        return Factor(self.density, *arrays, self.slots)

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


_Terms = tuple[Density, np.ndarray, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Dependent(ABC):
    """A model that is fitted to `sample`, and weighs the values that a cell might take."""

    sample: RowSet

    @property
    @abstractmethod
    def fields(self) -> list[int]:
        """The slots that it reads."""

    @abstractmethod
    def draw(self, visit: Visit, cells: RowSet, slots: tuple[int, ...]) -> Factor:
        """Draw parameters, and return the likelihood of the rows `cells` in the fields `slots`."""


@dataclass(frozen=True, eq=False)
class SubstantiveModel(Dependent):
    """The analysis model. The outcome tells of the covariates only in the mask `counted`.

    A copy that `reuses` takes the parameters that were drawn for the step before. That is as valid
    a Gibbs scan, and spares a fit by Newton's method for each further covariate.
    """

    regression: ConditionalModel
    counted: np.ndarray
    reuses: bool = field(default=False, kw_only=True)
    starts: WarmStarts = field(default_factory=WarmStarts, kw_only=True)
    drawn: WeakKeyDictionary[Chains, Model] = field(default_factory=WeakKeyDictionary, kw_only=True)

    @property
    def fields(self) -> list[int]:
        return self.regression.slots.tolist()

    def draw(self, visit: Visit, cells: RowSet, slots: tuple[int, ...]) -> Factor:
        own = side_visit(visit, self.regression, "the substantive model", _OUTCOME)
        if not self.reuses:
            self.starts.prime(own)
            self.drawn[visit.chains] = self._fit(own)
        density, coefficients, terms = self._terms(self.drawn[visit.chains], own, cells.rows)
        rows = rows_of(own, cells, self.regression.predictors)
        counted = self.counted[cells.rows]
        return linear_factor(density, rows, coefficients[:, None], slots, counted=counted, **terms)

    @abstractmethod
    def _fit(self, visit: Visit) -> Model:
        """Draw each chain's parameters."""

    @abstractmethod
    def _terms(self, model: Model, visit: Visit, rows: np.ndarray) -> _Terms:
        """Return the density, its (chains, columns) coefficients, and the rows' own terms."""


class LinearOutcome(SubstantiveModel):
    def _fit(self, visit: Visit) -> Model:
        return fit_completed(Norm(), visit, self.sample)[0][1]

    def _terms(self, model: Model, visit: Visit, rows: np.ndarray) -> _Terms:
        slot, table = self.regression.slot, visit.chains.table
        sigma = np.maximum(model["sigma"], _LEAST_SIGMA)[:, None]
        y = (current(visit, slot, rows) - table.centres[slot]) / table.scales[slot]
        return normal_density, model["coefficients"] / sigma, {"offsets": -y / sigma}


class LogisticOutcome(SubstantiveModel):
    def _fit(self, visit: Visit) -> Model:
        return fit_completed(Logreg(), visit, self.sample)[0][1]

    def _terms(self, model: Model, visit: Visit, rows: np.ndarray) -> _Terms:
        is_event = current(visit, self.regression.slot, rows) == model["levels"][1]
        return logistic_density, model["parameters"], {"outcomes": 1.0 - 2 * is_event}


class Hazards(PartialLikelihood):
    """The partial likelihood, and the baseline hazard that goes with it."""

    def __init__(self, sets: RiskSets, efron: bool, n_rows: int) -> None:
        super().__init__(sets, None, efron)
        self.rows, self.n_events, self._n_rows = sets.rows, sets.n_events, n_rows

    def baseline(self, risks: np.ndarray, events: np.ndarray) -> np.ndarray:
        """Each table row's cumulative baseline hazard, where the events weigh `events`."""
        ones, hazards = np.ones(len(risks)), np.zeros(self._n_rows)
        steps = events[:, None] / self.sum_at_risk(risks, ones[:, None])
        hazards[self.rows] = self.sum_over_events(ones, steps)[:, 0]
        return hazards


class _CoxByChain:
    """The rows and the family that Newton's method asks for, over each chain's dense design."""

    def __init__(self, hazards: Hazards, rows: Rows) -> None:
        self._hazards, self.n_rows = hazards, len(hazards.rows)
        self.designs = [rows.dense(k)[hazards.rows] for k in range(rows.n_chains)]

    def total(self, function: Callable[[Any], Sums], active: np.ndarray) -> Sums:
        return function(active)

    def sums(self, block: np.ndarray, parameters: np.ndarray, curved: bool) -> Sums:
        def of_chain(x: np.ndarray, own: np.ndarray) -> Sums:
            rows = SimpleNamespace(x=x, scores=lambda beta: beta @ x.T)
            return self._hazards.sums(rows, own[None], curved)

        parts = map(of_chain, (self.designs[chain] for chain in block), parameters)
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class CoxOutcome(SubstantiveModel):
    """Proportional hazards, whose `regression` has the status for its target.

    The steps of the baseline hazard are drawn too, from their gamma posterior given the
    coefficients; R's smcfcs holds them at Breslow's estimate.
    """

    hazards: Hazards

    def _fit(self, visit: Visit) -> Model:
        design = rows_of(visit, self.sample, self.regression.predictors)
        chains, rngs = _CoxByChain(self.hazards, design), generators(visit.keys)
        zeros = np.zeros((design.n_chains, design.n_coefficients - 1))
        prior = Cauchy(np.full(zeros.shape[1], LOGIT_PRIOR_SCALE))
        start = np.array([memory.get("mode", zeros[0]) for memory in visit.memory])
        mode = NewtonSolver(chains, chains, prior, start, fallback=zeros).solve()
        for chain, memory in enumerate(visit.memory):
            memory["mode"] = mode.parameters[chain]
            if not mode.converged[chain]:
                visit.record(int(visit.members[chain]), "it did not converge; simplify it", True)
        drawn, offsets = draw_posterior(mode, prior, rngs), []
        for x, beta, rng in zip(chains.designs, drawn, rngs, strict=True):
            scores = x @ beta
            events = rng.standard_exponential(self.hazards.n_events)
            baseline = self.hazards.baseline(np.exp(scores - scores.max()), events)
            offsets.append(np.log(np.maximum(baseline, np.finfo(float).tiny)) - scores.max())
        return {"coefficients": np.pad(drawn, ((0, 0), (1, 0))), "offsets": np.array(offsets)}

    def _terms(self, model: Model, visit: Visit, rows: np.ndarray) -> _Terms:
        terms = {
            "offsets": model["offsets"][:, rows],
            "outcomes": self.regression.column.values[rows],
        }
        return hazard_density, model["coefficients"], terms


@dataclass(frozen=True, eq=False)
class Auxiliary(Dependent):
    """A multivariate normal regression of the `columns`, or their dummies, on the fields `given`.

    Those hold the outcome and the analysis model's terms. An auxiliary column may so be a cause or
    an effect of the outcome, and the analysis model still holds as it was written.
    """

    given: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def fields(self) -> list[int]:
        return [*self.given, *self.columns]

    def draw(self, visit: Visit, cells: RowSet, slots: tuple[int, ...]) -> Factor:
        fields = np.array(self.fields)
        sample = rows_of(visit, self.sample, fields)
        rngs = generators(subkeys(visit.keys, _AUXILIARY))
        residuals = _draw_residuals(sample, int(sample.design.offsets[len(self.given)]), rngs)
        # Only the directions in which the cell moves the residuals matter.
        axes = np.linalg.qr(residuals[:, :, design_places(sample, slots)])[0]
        rows = rows_of(visit, cells, fields)
        return linear_factor(normal_density, rows, axes.swapaxes(1, 2) @ residuals, slots)


def _draw_residuals(sample: Rows, q: int, rngs: list[np.random.Generator]) -> np.ndarray:
    """Regress the later columns on the first `q`, and draw from the posterior by Bartlett's
    decomposition. Returns the coefficients of independent standard normal residuals."""
    products = sample.crossproducts()
    later = np.arange(q, sample.n_coefficients)
    products[:, later, later] += _LEAST_VARIANCE * sample.n_rows
    residuals = np.empty((sample.n_chains, len(later), sample.n_coefficients))
    for own, factor, pivots, rng in zip(residuals, *factorise(products), rngs, strict=True):
        own[:] = rng.standard_normal(own.shape) * (pivots > 0)
        own[:, q:] = np.triu(own[:, q:], 1)
        df = sample.n_rows - np.count_nonzero(pivots[:q]) - np.arange(len(later))
        own[later - q, later] = np.sqrt(rng.chisquare(df))
        own[:] = np.linalg.solve(factor.T, own.T).T
    return residuals
