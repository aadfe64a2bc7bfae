"""The sampler of `bayes_lm`: parameters and missing values in turn, all chains in lockstep."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError
from fcs.expressions.values import Value, from_column
from fcs.inference.likelihood.factorisation import Equation
from fcs.inference.likelihood.submodels import Multinomial, Normal, Submodel

_CANDIDATES = 8
_REACHES = np.array([0.04, 0.25, 1.0, 1.0, 1.0, 1.7, 3.0])


def _natural(model: Submodel, column: Value, responses: np.ndarray) -> np.ndarray:
    """Turn a model's responses into the data of its `column`, as expressions read them."""
    if isinstance(model, Normal):
        return model.equation.undo(model.origin + model.unit * responses)
    return column.data[model.equation.examples][responses.astype(int)]


def _choose(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an index on the first axis. Candidates at which a term is undefined have no chance."""
    keys = np.fmax(log_weights, -np.inf) - np.log(rng.standard_exponential(log_weights.shape))
    return keys.argmax(axis=0)


def _chosen(candidates: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """Pick from (candidates, chains, rows, ...) by the (chains, rows) `choice`."""
    chains, rows = np.arange(len(choice))[:, None], np.arange(choice.shape[1])
    return candidates[choice, chains % candidates.shape[1], rows]


class OpenRows:
    """Each chain's current data in the rows with gaps."""

    def __init__(self, columns: dict[Hashable, Value], is_open: np.ndarray) -> None:
        self.columns = columns
        self.fixed = {label: value.data[is_open] for label, value in columns.items()}
        self.current: dict[Hashable, np.ndarray] = {}

    def store(self, model: Submodel, responses: np.ndarray) -> None:
        model.y[:, model.gaps] = responses
        label = model.equation.response.columns[0]
        if label in self.current:
            self.current[label][:, model.gaps] = _natural(model, self.columns[label], responses)

    def at(self, label: Hashable, rows: np.ndarray) -> np.ndarray:
        return self.current.get(label, self.fixed[label])[..., rows]


class Link:
    """The columns of `child`'s design that depend on the covariate that `parent` models."""

    def __init__(self, parent: Submodel, child: Submodel, table: OpenRows) -> None:
        self.parent, self.child, self.table, self.rows = parent, child, table, parent.gaps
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
        self.is_linear = isinstance(child, Normal) and forms == {response.text}
        self._kept: np.ndarray | None = None

    def blocks(self, responses: np.ndarray) -> np.ndarray:
        """Return the columns at candidate `responses`: (candidates, chains or 1, rows, columns)."""
        columns, child = self.table.columns, self.child
        data = {label: self.table.at(label, self.rows) for label in self.others}
        data[self.label] = _natural(self.parent, columns[self.label], responses)
        shape = np.broadcast_shapes(self.rows.shape, *(own.shape for own in data.values()))
        table = {
            k: columns[k].with_data(np.broadcast_to(v, shape).ravel()) for k, v in data.items()
        }
        block = np.hstack([child.equation.design.term_matrix(term, table) for term in self.terms])
        return ((block - child.centre[self.places]) / child.scale[self.places]).reshape(*shape, -1)

    def blocks_at_counts(self, count: int) -> np.ndarray:
        """Return `blocks` at 0, 1, ...; computed once, unless they involve other gaps."""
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


def _draw_levels(model: Submodel, links: list[Link], rng: np.random.Generator) -> np.ndarray:
    log_weights = model.scores(model.gaps).transpose(2, 0, 1)
    blocks = [link.blocks_at_counts(len(log_weights)) for link in links]
    for link, own in zip(links, blocks, strict=True):
        log_weights = log_weights + link.log_density(own)
    choice = _choose(log_weights, rng)
    for link, own in zip(links, blocks, strict=True):
        link.write(_chosen(own, choice))
    return choice


def _resample(
    current: np.ndarray,
    mean: np.ndarray,
    sd: np.ndarray,
    links: list[Link],
    rng: np.random.Generator,
) -> np.ndarray:
    """Move cells whose density is N(mean, sd²) times the likelihood of the curved `links`.

    The candidates are exchangeable with the current value under that normal, or a widened one, so
    choosing among them by weight keeps the target. Small steps explore a narrow mode, and wide
    ones free a cell from the wrong branch of a parabola.
    """
    reach = _REACHES[rng.integers(len(_REACHES), size=current.shape)]
    step, width = np.minimum(reach, 1.0), np.maximum(reach, 1.0)
    kept, start = np.sqrt(1 - step**2), (current - mean) / (sd * width)
    hub = kept * start + step * rng.standard_normal(current.shape)
    scores = kept * hub + step * rng.standard_normal((_CANDIDATES, *hub.shape))
    scores[0] = start
    candidates = mean + sd * width * scores
    candidates[0] = current
    blocks = [link.blocks(candidates) for link in links]
    densities = [link.log_density(own) for link, own in zip(links, blocks, strict=True)]
    choice = _choose(sum(densities, scores**2 * (1 - width**2) / 2), rng)
    for link, own in zip(links, blocks, strict=True):
        link.write(_chosen(own, choice))
    return _chosen(candidates, choice)


def _draw_numbers(model: Normal, links: list[Link], rng: np.random.Generator) -> np.ndarray:
    """The normal models that are linear in the gaps combine into an exact normal draw."""
    rows = model.gaps
    precision = 1 / model.variance[:, None]
    pull = precision * model.scores(rows)[..., 0]
    lines = {link: link.blocks_at_counts(2) for link in links if link.is_linear}
    for link, ends in lines.items():
        child = link.child
        assert isinstance(child, Normal)
        at_zero, at_one = link.scores(ends)[..., 0]
        weighted = (at_one - at_zero) * (child.trains[rows] / child.variance[:, None])
        precision = precision + weighted * (at_one - at_zero)
        pull = pull + weighted * (child.y[:, rows] - at_zero)
    mean, sd = pull / precision, precision**-0.5
    if curved := [link for link in links if not link.is_linear]:
        drawn = _resample(model.y[:, rows], mean, sd, curved, rng)
    else:
        drawn = mean + sd * rng.standard_normal(mean.shape)
    for link, (zero, one) in lines.items():
        link.write(zero + drawn[..., None] * (one - zero))
    return drawn


def _typical(equation: Equation, column: Value) -> Value:
    """Return the column with its median value, or its commonest level, in each gap."""
    seen = np.flatnonzero(~np.isnan(equation.values))
    row = seen[np.argsort(equation.values[seen])[len(seen) // 2]]
    if equation.examples is not None:
        row = equation.examples[np.bincount(equation.values[seen].astype(int)).argmax()]
    return column.with_data(np.where(column.missing(), column.data[row], column.data))


class Sampler:
    """`equations` are the covariates' in order, and then the outcome's."""

    def __init__(self, equations: Sequence[Equation], data: pd.DataFrame, chains: int) -> None:
        labels = set().union(*(equation.reads for equation in equations))
        columns = {label: from_column(data[label]) for label in labels}
        for equation in equations[:-1]:
            label = equation.response.columns[0]
            columns[label] = _typical(equation, columns[label])
        is_open = np.isnan(np.sum([equation.values for equation in equations], axis=0))
        self.models: list[Submodel] = []
        for equation in equations:
            x = equation.design.matrix(columns or data)
            if not np.isfinite(x).all():
                raise FcsValueError(
                    f"{equation.text!r} is undefined at typical values of the covariates with "
                    "gaps. Compute such a term as a column."
                )
            kind = Normal if equation.examples is None else Multinomial
            self.models.append(kind(equation, x, is_open, chains))
        assert isinstance(self.models[-1], Normal)
        self.outcome = self.models[-1]
        # A missing outcome says nothing about the parameters, and leaving it out speeds mixing.
        self.outcome.trains[self.outcome.gaps] = 0.0
        self.table = OpenRows(columns, is_open)
        self.links: list[list[Link]] = []
        for model in self.models[:-1]:
            label = model.equation.response.columns[0]
            self.table.current[label] = np.tile(self.table.fixed[label], (chains, 1))
            children = [child for child in self.models if label in child.equation.reads]
            self.links.append([Link(model, child, self.table) for child in children])
        self.links.append([])

    def scatter(self, rng: np.random.Generator) -> None:
        """Start each chain from observed values drawn at random, where the terms allow them."""
        for model, links in zip(self.models, self.links, strict=True):
            seen = model.seen[~np.isnan(model.seen)]
            candidates = rng.choice(seen, (_CANDIDATES, len(model.y), len(model.gaps)))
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
                link.write(_chosen(own, choice))
            self.table.store(model, _chosen(candidates, choice))

    def sweep(self, rng: np.random.Generator) -> None:
        for model in self.models:
            model.draw_parameters(rng)
        for model, links in zip(self.models, self.links, strict=True):
            if not isinstance(model, Normal):
                self.table.store(model, _draw_levels(model, links, rng))
            elif len(model.gaps):
                self.table.store(model, _draw_numbers(model, links, rng))

    def cells(self, model: Submodel) -> np.ndarray:
        """Return the (chains, gaps) current values of a model's column, as `Column` numbers."""
        column = model.equation.column
        assert column is not None
        return _natural(model, Value("numeric", column.values), model.y[:, model.gaps])
