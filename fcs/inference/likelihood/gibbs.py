"""The sampler of `bayes_lm`: parameters and missing values in turn, all chains in lockstep.

Rows with a missing value anywhere in the model are `open`: each chain has its own design and
response there. The other rows are held once. Designs and numeric responses are standardised.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from fcs.data.column import Column
from fcs.errors import FcsValueError
from fcs.expressions import DesignSpec, Expression
from fcs.expressions.values import Value, from_column
from fcs.inference.likelihood.posterior import SigmaPrior
from fcs.models.incomplete import standardise

_COLLAPSED = 1e-12
# Prior SDs in the covariates' models, for standardised predictors.
_WIDE, _LOGISTIC = 10.0, 2.5

INVERSES: dict[str, Any] = {"log": np.exp, "log2": np.exp2, "log10": lambda power: 10.0**power}

_CANDIDATES = 8
_STEP_SIZES = np.array([0.04, 0.25, 1.0, 1.0, 1.0, 1.7, 3.0])


@dataclass(frozen=True, eq=False)
class Equation:
    """One regression. `values` are those of `response`, or level numbers; NaN where missing.

    `column` is the incomplete column that it fills, if any. For a category, `examples` holds a
    row at each level.
    """

    response: Expression
    design: DesignSpec
    values: np.ndarray
    column: Column | None
    examples: np.ndarray | None = None

    @property
    def reads(self) -> set[Hashable]:
        return {label for term in self.design.terms for label in term.columns}

    @property
    def text(self) -> str:
        terms = " + ".join(term.label for term in self.design.terms) or "1"
        return f"{self.response.text} ~ {terms}{'' if self.design.intercept else ' - 1'}"

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Return the numeric column at which the response has `values`."""
        node = self.response.node
        return values if node.kind == "name" else INVERSES[node.value](values)


def _gaussian(precision: np.ndarray, potential: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw (chains, k, 1) from the normal with mean precision⁻¹·potential."""
    noise = np.linalg.cholesky(precision) @ rng.standard_normal(potential.shape)
    return np.linalg.solve(precision, potential + noise)


class GibbsModel:
    """`x` is (chains, open rows, k), `y` (chains, open rows), `coefficients` (chains, k, scores).

    `to_impute` are the open rows that lack the response; `trains` is 1 in those that train.
    """

    def __init__(self, equation: Equation, x: np.ndarray, is_open: np.ndarray, chains: int) -> None:
        """`x` is the design with some plausible value for each missing one."""
        self.equation = equation
        _, _, self.centre, self.scale = standardise(x)
        if equation.design.intercept:
            self.centre[0] = 0.0
        else:
            self.centre, self.scale = 0 * self.centre, np.hypot(self.centre, self.scale)
        self.scale[self.scale == 0] = 1.0
        self.start = (x - self.centre) / self.scale
        self.closed_x, self.x = self.start[~is_open], np.tile(self.start[is_open], (chains, 1, 1))
        self.seen = self._responses()
        self.closed_y, self.y = self.seen[~is_open], np.tile(self.seen[is_open], (chains, 1))
        self.to_impute = np.flatnonzero(np.isnan(self.y[0]))
        self.trains = np.ones(self.y.shape[1])
        count = 1 if equation.examples is None else len(equation.examples)
        self.coefficients = np.zeros((chains, x.shape[1], count))

    def _responses(self) -> np.ndarray:
        return self.equation.values

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return self.x.take(rows, axis=1) @ self.coefficients

    def log_density(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return (candidates, chains, rows) for `scores` with one more axis, less a constant."""
        raise NotImplementedError

    def draw_parameters(self, rng: np.random.Generator) -> None:
        raise NotImplementedError


class GibbsNormal(GibbsModel):
    """A linear regression. Its priors start as those of a covariate's model."""

    def __init__(self, equation: Equation, x: np.ndarray, is_open: np.ndarray, chains: int) -> None:
        super().__init__(equation, x, is_open, chains)
        closed = np.column_stack([self.closed_x, self.closed_y])
        self.products = closed.T @ closed
        self.variance, self.sigma_prior = np.ones(chains), SigmaPrior()
        self.axes = np.eye(x.shape[1])
        self.precision, self.potential = self.axes / _WIDE**2, np.zeros((x.shape[1], 1))

    def _responses(self) -> np.ndarray:
        values = self.equation.values
        self.origin = float(np.nanmean(values)) if self.equation.design.intercept else 0.0
        self.unit = float(np.sqrt(np.nanmean(np.square(values - self.origin)))) or 1.0
        return (values - self.origin) / self.unit

    def to_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return T and b, with T·coefficients + b in the data's units."""
        transform, shift = np.diag(self.unit / self.scale), np.zeros(len(self.scale))
        transform[0] -= self.centre * self.unit / self.scale
        shift[0] = self.origin
        return transform, shift

    def set_prior(self, means: np.ndarray, sds: np.ndarray, sigma_prior: SigmaPrior) -> None:
        """The prior is held along its own `axes`, where a tight one drowns no other direction."""
        transform, shift = self.to_units()
        left, roots, self.axes = np.linalg.svd(transform / sds[:, None])
        self.precision = np.diag(roots**2)
        self.potential = (roots * ((means - shift) / sds @ left))[:, None]
        self.sigma_prior = sigma_prior

    def log_density(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        squares = np.square(self.y[:, rows] - scores[..., 0])
        return squares * (self.trains[rows] / (-2 * self.variance[:, None]))

    def draw_parameters(self, rng: np.random.Generator) -> None:
        table = np.concatenate([self.x, self.y[..., None]], axis=2)
        table *= self.trains[:, None]
        products = self.products + table.transpose(0, 2, 1) @ table
        weighted = self.axes @ products[:, :-1] / self.variance[:, None, None]
        precision = weighted[..., :-1] @ self.axes.T + self.precision
        beta = self.axes.T @ _gaussian(precision, weighted[..., -1:] + self.potential, rng)
        slack = products[:, :-1, :-1] @ beta - 2 * products[:, :-1, -1:]
        rss = np.maximum(products[:, -1, -1] + (beta * slack).sum(axis=(1, 2)), 1e-20)
        rows = len(self.closed_y) + int(self.trains.sum())
        self.coefficients = beta
        self.variance = self.sigma_prior.draw(rss, rows, self.variance, rng)
        if not self.variance.min() > _COLLAPSED:
            raise FcsValueError(
                f"The residual SD of {self.equation.text!r} falls to 0: a column follows from "
                "others, or too few rows are complete. Leave out such a column."
            )


class GibbsLogit(GibbsModel):
    """A logistic regression, a level at a time by Pólya–Gamma draws (Polson and others 2013)."""

    def __init__(self, equation: Equation, x: np.ndarray, is_open: np.ndarray, chains: int) -> None:
        super().__init__(equation, x, is_open, chains)
        # Per SD, the prior alone would give a rare unseen level an effect of dozens of logits.
        is_unseen = np.ptp(self.start[~np.isnan(self.seen)], axis=0) == 0
        reach = np.maximum(np.ptp(self.start, axis=0), 1.0)
        self.sds = _LOGISTIC / np.where(is_unseen, reach, 1.0)
        self.sds[: equation.design.intercept] = _WIDE

    def log_density(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        levels = self.y[None, :, rows, None].astype(int)
        return np.take_along_axis(log_softmax(scores, axis=-1), levels, axis=-1)[..., 0]

    def draw_parameters(self, rng: np.random.Generator) -> None:
        from fcs.methods.multilevel.sampler_kernels import polya_gamma

        chains, _, count = self.coefficients.shape
        x = np.concatenate(
            [np.broadcast_to(self.closed_x, (chains, *self.closed_x.shape)), self.x], 1
        )
        y = np.hstack([np.tile(self.closed_y, (chains, 1)), self.y])
        across = x.transpose(0, 2, 1)
        scores = (x @ self.coefficients).transpose(2, 0, 1).copy()
        for level in range(1, count):
            others = np.logaddexp.reduce(np.delete(scores, level, axis=0))
            weights = polya_gamma((scores[level] - others).ravel(), rng).reshape(y.shape)
            potential = across @ ((y == level) - 0.5 + weights * others)[..., None]
            beta = _gaussian(across * weights[:, None] @ x + np.diag(self.sds**-2), potential, rng)
            self.coefficients[..., level], scores[level] = beta[..., 0], (x @ beta)[..., 0]


def _as_column_data(model: GibbsModel, column: Value, responses: np.ndarray) -> np.ndarray:
    """Turn a model's responses into the data of its `column`, as expressions read them."""
    if isinstance(model, GibbsNormal):
        return model.equation.invert(model.origin + model.unit * responses)
    return column.data[model.equation.examples][responses.astype(int)]


def _choose(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an index on the first axis. Candidates at which a term is undefined have no chance."""
    keys = np.fmax(log_weights, -np.inf) - np.log(rng.standard_exponential(log_weights.shape))
    return keys.argmax(axis=0)


def _pick(candidates: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """Pick from (candidates, chains, rows, ...) by the (chains, rows) `choice`."""
    chains, rows = np.arange(len(choice))[:, None], np.arange(choice.shape[1])
    return candidates[choice, chains % candidates.shape[1], rows]


class OpenRows:
    """Each chain's current data in the rows with missing values."""

    def __init__(self, columns: dict[Hashable, Value], is_open: np.ndarray) -> None:
        self.columns = columns
        self.fixed = {label: value.data[is_open] for label, value in columns.items()}
        self.current: dict[Hashable, np.ndarray] = {}

    def store(self, model: GibbsModel, responses: np.ndarray) -> None:
        model.y[:, model.to_impute] = responses
        label = model.equation.response.columns[0]
        if label in self.current:
            data = _as_column_data(model, self.columns[label], responses)
            self.current[label][:, model.to_impute] = data

    def at(self, label: Hashable, rows: np.ndarray) -> np.ndarray:
        return self.current.get(label, self.fixed[label])[..., rows]


class CovariateTerms:
    """The columns of `child`'s design that depend on the covariate that `parent` models."""

    def __init__(self, parent: GibbsModel, child: GibbsModel, table: OpenRows) -> None:
        self.parent, self.child, self.table, self.rows = parent, child, table, parent.to_impute
        response, design = parent.equation.response, child.equation.design
        self.label = response.columns[0]
        self.terms = [term for term in design.terms if self.label in term.columns]
        widths = [len(design.term_names[term.label]) for term in design.terms]
        starts = accumulate(widths, initial=int(design.intercept))
        spans = zip(design.terms, starts, widths, strict=False)
        self.places = np.array(
            [at + k for term, at, width in spans if term in self.terms for k in range(width)], int
        )
        self.others = {label for term in self.terms for label in term.columns} - {self.label}
        forms = {v.text for term in self.terms for v in term.variables if self.label in v.columns}
        self.is_linear = isinstance(child, GibbsNormal) and forms == {response.text}
        self._kept: np.ndarray | None = None

    def blocks(self, responses: np.ndarray) -> np.ndarray:
        """Return the columns at candidate `responses`: (candidates, chains or 1, rows, columns)."""
        columns, child = self.table.columns, self.child
        data = {label: self.table.at(label, self.rows) for label in self.others}
        data[self.label] = _as_column_data(self.parent, columns[self.label], responses)
        shape = np.broadcast_shapes(self.rows.shape, *(own.shape for own in data.values()))
        table = {
            k: columns[k].with_data(np.broadcast_to(v, shape).ravel()) for k, v in data.items()
        }
        block = np.hstack([child.equation.design.term_matrix(term, table) for term in self.terms])
        return ((block - child.centre[self.places]) / child.scale[self.places]).reshape(*shape, -1)

    def blocks_at_counts(self, count: int) -> np.ndarray:
        """Return `blocks` at 0, 1, ...; kept, unless they involve another sampled column."""
        if self._kept is None or not self.others.isdisjoint(self.table.current):
            self._kept = self.blocks(np.arange(float(count))[:, None, None])
        return self._kept

    def scores(self, blocks: np.ndarray) -> np.ndarray:
        """Return the child's scores with `blocks` in place of its current columns."""
        x, coefficients = self.child.x.take(self.rows, axis=1), self.child.coefficients
        x[..., self.places] = 0.0
        return x @ coefficients + blocks @ coefficients[:, self.places]

    def log_density(self, blocks: np.ndarray) -> np.ndarray:
        return self.child.log_density(self.scores(blocks), self.rows)

    def write(self, block: np.ndarray) -> None:
        self.child.x[:, self.rows[:, None], self.places] = block


def _draw_levels(
    model: GibbsModel, links: list[CovariateTerms], rng: np.random.Generator
) -> np.ndarray:
    log_weights = model.scores(model.to_impute).transpose(2, 0, 1)
    blocks = [link.blocks_at_counts(len(log_weights)) for link in links]
    for link, own in zip(links, blocks, strict=True):
        log_weights = log_weights + link.log_density(own)
    choice = _choose(log_weights, rng)
    for link, own in zip(links, blocks, strict=True):
        link.write(_pick(own, choice))
    return choice


def _resample(
    current: np.ndarray,
    mean: np.ndarray,
    sd: np.ndarray,
    links: list[CovariateTerms],
    rng: np.random.Generator,
) -> np.ndarray:
    """Move cells whose density is N(mean, sd²) times the likelihood of the curved `links`.

    The candidates are exchangeable with the current value under that normal, or a widened one, so
    choosing among them by weight keeps the target. Small steps explore a narrow mode, and wide
    ones free a cell from the wrong branch of a parabola.
    """
    reach = _STEP_SIZES[rng.integers(len(_STEP_SIZES), size=current.shape)]
    step, width = np.minimum(reach, 1.0), np.maximum(reach, 1.0)
    kept, start = np.sqrt(1 - step**2), (current - mean) / (sd * width)
    auxiliary = kept * start + step * rng.standard_normal(current.shape)
    scores = kept * auxiliary + step * rng.standard_normal((_CANDIDATES, *auxiliary.shape))
    scores[0] = start
    candidates = mean + sd * width * scores
    candidates[0] = current
    blocks = [link.blocks(candidates) for link in links]
    densities = [link.log_density(own) for link, own in zip(links, blocks, strict=True)]
    choice = _choose(sum(densities, scores**2 * (1 - width**2) / 2), rng)
    for link, own in zip(links, blocks, strict=True):
        link.write(_pick(own, choice))
    return _pick(candidates, choice)


def _draw_numbers(
    model: GibbsNormal, links: list[CovariateTerms], rng: np.random.Generator
) -> np.ndarray:
    """The normal models that are linear in the covariate combine into an exact normal draw."""
    rows = model.to_impute
    precision = 1 / model.variance[:, None]
    potential = precision * model.scores(rows)[..., 0]
    lines = {link: link.blocks_at_counts(2) for link in links if link.is_linear}
    for link, ends in lines.items():
        child = link.child
        assert isinstance(child, GibbsNormal)
        at_zero, at_one = link.scores(ends)[..., 0]
        weighted = (at_one - at_zero) * (child.trains[rows] / child.variance[:, None])
        precision = precision + weighted * (at_one - at_zero)
        potential = potential + weighted * (child.y[:, rows] - at_zero)
    mean, sd = potential / precision, precision**-0.5
    if curved := [link for link in links if not link.is_linear]:
        drawn = _resample(model.y[:, rows], mean, sd, curved, rng)
    else:
        drawn = mean + sd * rng.standard_normal(mean.shape)
    for link, (zero, one) in lines.items():
        link.write(zero + drawn[..., None] * (one - zero))
    return drawn


def _typical(equation: Equation, column: Value) -> Value:
    """Return the column with its median value, or its commonest level, where it is missing."""
    seen = np.flatnonzero(~np.isnan(equation.values))
    row = seen[np.argsort(equation.values[seen])[len(seen) // 2]]
    if equation.examples is not None:
        row = equation.examples[np.bincount(equation.values[seen].astype(int)).argmax()]
    return column.with_data(np.where(column.missing(), column.data[row], column.data))


class GibbsSampler:
    """`equations` are the covariates' in order, and then the outcome's."""

    def __init__(self, equations: Sequence[Equation], data: pd.DataFrame, chains: int) -> None:
        labels = set().union(*(equation.reads for equation in equations))
        columns = {label: from_column(data[label]) for label in labels}
        for equation in equations[:-1]:
            label = equation.response.columns[0]
            columns[label] = _typical(equation, columns[label])
        is_open = np.isnan(np.sum([equation.values for equation in equations], axis=0))
        self.models: list[GibbsModel] = []
        for equation in equations:
            x = equation.design.matrix(columns or data)
            if not np.isfinite(x).all():
                raise FcsValueError(
                    f"{equation.text!r} is undefined at typical values of the covariates with "
                    "gaps. Compute such a term as a column."
                )
            kind = GibbsNormal if equation.examples is None else GibbsLogit
            self.models.append(kind(equation, x, is_open, chains))
        assert isinstance(self.models[-1], GibbsNormal)
        self.outcome = self.models[-1]
        # A missing outcome says nothing about the parameters, and leaving it out speeds mixing.
        self.outcome.trains[self.outcome.to_impute] = 0.0
        self.table = OpenRows(columns, is_open)
        self.links: list[list[CovariateTerms]] = []
        for model in self.models[:-1]:
            label = model.equation.response.columns[0]
            self.table.current[label] = np.tile(self.table.fixed[label], (chains, 1))
            children = [child for child in self.models if label in child.equation.reads]
            self.links.append([CovariateTerms(model, child, self.table) for child in children])
        self.links.append([])

    def initialise(self, rng: np.random.Generator) -> None:
        """Start each chain from observed values drawn at random, where the terms allow them."""
        for model, links in zip(self.models, self.links, strict=True):
            seen = model.seen[~np.isnan(model.seen)]
            candidates = rng.choice(seen, (_CANDIDATES, len(model.y), len(model.to_impute)))
            blocks = [link.blocks(candidates) for link in links]
            is_defined = np.ones(candidates.shape, bool)
            for own in blocks:
                is_defined &= np.isfinite(own).all(axis=-1)
            if not is_defined.any(axis=0).all():
                raise FcsValueError(
                    f"A term is undefined at common values of {model.equation.response.text!r}. "
                    "Compute it as a column."
                )
            choice = is_defined.argmax(axis=0)
            for link, own in zip(links, blocks, strict=True):
                link.write(_pick(own, choice))
            self.table.store(model, _pick(candidates, choice))

    def sweep(self, rng: np.random.Generator) -> None:
        for model in self.models:
            model.draw_parameters(rng)
        for model, links in zip(self.models, self.links, strict=True):
            if not isinstance(model, GibbsNormal):
                self.table.store(model, _draw_levels(model, links, rng))
            elif len(model.to_impute):
                self.table.store(model, _draw_numbers(model, links, rng))

    def cells(self, model: GibbsModel) -> np.ndarray:
        """Return the (chains, missing) current values of a model's column, as `Column` numbers."""
        column = model.equation.column
        assert column is not None
        return _as_column_data(model, Value("numeric", column.values), model.y[:, model.to_impute])
