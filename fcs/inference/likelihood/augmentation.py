"""`data_augmentation`: multiple imputation from a multivariate normal model."""

import functools
import math
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from fcs.data.arguments import Seed, TableLike, check_count
from fcs.data.column import Column
from fcs.data.columns import read_columns
from fcs.engine.capacity import CHAIN_BYTES, check_memory
from fcs.engine.plan.steps import Event
from fcs.engine.record import Record
from fcs.errors import FcsValueError, listed, names_keywords, warn
from fcs.inference.likelihood.augmentation_kernels import draw_gaps
from fcs.inference.likelihood.normal import ObservedInformation, run_em
from fcs.inference.likelihood.posterior import (
    JointPrior,
    Posterior,
    SampledColumn,
    joint_prior,
    own_frame,
    sampler_record,
)
from fcs.inference.likelihood.variables import (
    Variables,
    categorical_gaps,
    check_identified,
    constant_where_observed,
    has_two_values,
    joint_variables,
    redundant_columns,
)
from fcs.inference.pooling.estimates import ByTerm
from fcs.models.incomplete import Standardised, scale_columns
from fcs.models.normal_em import patterns_by_size, sample_of
from fcs.results.imputing import resolve_seed
from fcs.results.mids import Mids
from fcs.results.running import announce
from fcs.threads import single_threaded_blas, thread_count

# A residual variance this far below its estimate means that the chain is falling into a pole.
_COLLAPSE = 1e7
_NAME = "data_augmentation"
_START_SHARE = 1e-4  # What may be left of a chain's start in its slowest direction.
_LEAST_BURN_IN, _MOST_BURN_IN = 10, 20_000
_THREADED_CELLS = 50_000


class _AugmentationChain(NamedTuple):
    cells: list[np.ndarray]  # Each variable's last imputations, in the order of the rows.
    sums: np.ndarray  # (iterations, 2, variables): of the imputations, and of their squares
    means: np.ndarray  # (draws, variables)
    covariances: np.ndarray  # (draws, variables, variables)


class _AugmentationSampler:
    """What the chains share. The complete variables must come first."""

    def __init__(self, scaled: Standardised, prior: JointPrior, start: ObservedInformation) -> None:
        self.start, self.stop = start, threading.Event()
        n, p = scaled.scores.shape
        incomplete = scaled.missing.any(axis=1)
        patterns = patterns_by_size(scaled.missing[incomplete])
        self.missing = patterns.missing
        self.bounds = np.append(0, np.cumsum(patterns.counts))
        self.table = np.ascontiguousarray(scaled.scores[incomplete][patterns.rows])
        back = np.argsort(patterns.rows)
        self.places = [back[own] for own in scaled.missing[incomplete].T]
        whole = scaled.scores[~incomplete]
        self.totals = whole.sum(axis=0) + prior.weights @ prior.rows
        self.products = whole.T @ whole + prior.rows.T @ prior.rows
        self.mass = n + prior.weights @ prior.weights
        # Bartlett's degrees of freedom, for each variable's regression on those before it.
        self.dfs = n + prior.df - np.arange(p)[::-1]
        if not len(prior.rows):
            complete = ~scaled.missing.any(axis=0)
            self.dfs += np.where(complete, p - complete.sum(), -complete.sum())
        if self.dfs.min() < 1:
            raise FcsValueError(
                f"{n} rows are too few for {p} variables. Give prior={{'ridge': {p}}}, or use "
                "fcs.mice."
            )

    def _parameters(self, table: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draw the mean, the precision and a root of the covariance, given a completed table."""
        average = (self.totals + np.ones(len(table)) @ table) / self.mass
        products = self.products + table.T @ table - self.mass * np.outer(average, average)
        root, failed = lapack.dpotrf(products, lower=True)
        noise = rng.standard_normal((len(root) + 1, len(root)))
        bartlett = np.tril(noise[1:])
        np.fill_diagonal(bartlett, np.sqrt(rng.chisquare(self.dfs)))
        whitening = bartlett @ lapack.dtrtri(root, lower=True)[0]
        if failed or not np.square(whitening @ self.start.loadings).sum() < _COLLAPSE * len(root):
            raise FcsValueError(
                "A chain drifted to a singular covariance: too few rows are complete for the "
                f"posterior to be proper. Give a prior, such as prior={{'ridge': {len(root)}}}."
            )
        loadings = lapack.dtrtri(whitening, lower=True)[0]
        return average + loadings @ noise[0] / np.sqrt(self.mass), whitening.T @ whitening, loadings

    def run(self, burn_in: int, draws: int, rng: np.random.Generator) -> _AugmentationChain:
        table, p = self.table.copy(), self.table.shape[1]
        noise = np.empty(sum(map(len, self.places)))
        sums = np.zeros((burn_in + draws, 2, p))
        means, covariances = np.empty((draws, p)), np.empty((draws, p, p))
        mean, precision = self.start.fit.mean, self.start.root @ self.start.root.T
        for kept, moments in enumerate(sums, -burn_in):
            if self.stop.is_set():
                break
            rng.standard_normal(out=noise)
            draw_gaps(mean, precision, self.missing, self.bounds, noise, table, moments)
            mean, precision, loadings = self._parameters(table, rng)
            if kept >= 0:
                means[kept], covariances[kept] = mean, loadings @ loadings.T
        return _AugmentationChain(
            [table[rows, j] for j, rows in enumerate(self.places)], sums, means, covariances
        )


class AugmentationMids(Mids):
    """The `Mids` of `data_augmentation`, with the `posterior`, EM's `rate` and the `burn_in`."""

    posterior: Posterior
    rate: float
    burn_in: int

    def __init__(self, record: Record, posterior: Posterior, rate: float, burn_in: int) -> None:
        super().__init__(record)
        vars(self).update(posterior=posterior, rate=rate, burn_in=burn_in)  # A Mids is frozen.


def _set_aside(
    columns: list[Column], m: int
) -> tuple[list[Column], list[SampledColumn], list[Event]]:
    """Return the columns to model, and what becomes of constants, identifiers and the like."""
    modelled, filled, events = [], [], []
    for column in columns:
        label, gaps = column.label, column.n_missing
        if gaps == len(column.values):
            raise FcsValueError(f"Nothing is observed in column {label!r}. Leave it out.")
        if not column.usable:
            why = f"{column.unusable}, so it is not used" + ", and keeps its gaps" * bool(gaps)
            events.append(Event(0, 0, label, _NAME, why, warn=bool(gaps)))
        elif column.is_constant:
            events.append(Event(0, 0, label, _NAME, "is constant; any gap takes its value"))
            if gaps:
                numbers = np.full((m, gaps), np.nanmin(column.values))
                filled.append(SampledColumn(column, numbers, None, []))
        elif gaps and has_two_values(column.values):
            raise categorical_gaps(label)
        else:
            modelled.append(column)
    if not modelled:
        raise FcsValueError("No column varies, so there is no model to draw from.")
    return sorted(modelled, key=lambda column: column.n_missing > 0), filled, events


def _without_constant_predictors(columns: list[Column], events: list[Event]) -> list[Column]:
    """Drop the numbers whose effect is unknown, with a warning if another column loses them."""
    constant, n_incomplete = constant_where_observed(columns), sum(c.n_missing > 0 for c in columns)
    for label, targets in constant.items():
        why = f"is constant where {listed(targets)} is observed, so it is not used"
        if is_loss := len(targets) < n_incomplete:
            why += ", for the other columns either. fcs.mice would use it for those"
        events.append(Event(0, 0, label, _NAME, why, warn=is_loss))
    return [column for column in columns if column.label not in constant]


def _without_redundant(variables: Variables, events: list[Event]) -> Variables:
    """Drop complete variables that follow from others, since they tell nothing more."""
    count = sum(not column.n_missing for column in variables.sources)
    keep = np.ones(len(variables.names), bool)
    keep[:count] = ~redundant_columns(variables.values[:, :count])
    if keep.all():
        return variables
    for name, column in compress(zip(variables.names, variables.sources, strict=True), ~keep):
        why = f"{name!r} follows from other columns, so it is not used"
        events.append(Event(0, 0, column.label, _NAME, why))
    names, sources = list(compress(variables.names, keep)), list(compress(variables.sources, keep))
    return Variables(variables.values[:, keep], names, sources)


def _check_room(columns: list[Column], m: int, draws: int, burn_in: int) -> None:
    n_cells, p = sum(one.n_missing for one in columns), sum(one.usable for one in columns)
    each = CHAIN_BYTES + 8 * (n_cells + draws * p**2 + 2 * (burn_in + draws) * p)
    check_memory(m * each, _NAME, "Lower m, draws or burn_in, or use fewer columns.")


def _burn_in(given: int | None, rate: float) -> int:
    needed = math.log(_START_SHARE) / math.log(min(max(rate, 1e-9), 1 - 1e-9))
    if given is None and needed > _MOST_BURN_IN:
        raise FcsValueError(
            f"{rate:.2%} of the information on some parameter is missing, so the chains would "
            "hardly move. Leave out the sparsest columns, or give a prior or a burn_in."
        )
    if given is not None and given < needed / 4:
        warn(
            f"EM converges at rate {rate:.3g}, so burn_in={given} is too short and standard errors "
            f"will be too small. The default is {math.ceil(needed)} or more."
        )
    return max(_LEAST_BURN_IN, math.ceil(needed)) if given is None else given


def _run(
    sampler: _AugmentationSampler, burn_in: int, draws: int, rngs: Any, threads: int
) -> list[_AugmentationChain]:
    run = functools.partial(sampler.run, burn_in, draws)
    if threads == 1 or sampler.table.size < _THREADED_CELLS:
        return list(map(run, rngs))
    with ThreadPoolExecutor(threads, "fcs") as pool:
        try:
            return list(pool.map(run, rngs))
        finally:
            sampler.stop.set()


def _imputations(
    chains: list[_AugmentationChain], variables: Variables, scaled: Standardised
) -> list[SampledColumn]:
    labels = {column.label for column in variables.sources}
    filled = []
    for j, column in enumerate(variables.sources):
        if count := column.n_missing:
            centre, scale = scaled.centre[j], scaled.scale[j]
            total, squares = np.array([chain.sums[..., j] for chain in chains]).T
            variance = (squares - total**2 / count) / (count - 1 or np.nan)
            moments = np.array([centre + scale * total / count, variance * scale**2])
            numbers = centre + scale * np.array([chain.cells[j] for chain in chains])
            filled.append(SampledColumn(column, numbers, moments, labels))
    return filled


def _posterior(
    chains: list[_AugmentationChain], names: list[Any], centre: Any, scale: Any
) -> Posterior:
    i, j = np.triu_indices(len(names))
    values = [
        np.hstack([centre + scale * one.means, one.covariances[:, i, j] * scale[i] * scale[j]])
        for one in chains
    ]
    terms = [f"mean({name})" for name in names]
    terms += [f"cov({names[a]}, {names[b]})" for a, b in zip(i, j, strict=True)]
    return Posterior("Multivariate normal", np.array(values), terms)


@names_keywords
def data_augmentation(
    data: TableLike,
    m: int = 5,
    *,
    prior: str | Mapping[str, ByTerm | pd.DataFrame] = "jeffreys",
    burn_in: int | None = None,
    draws: int = 10,
    seed: Seed = None,
    n_jobs: int | None = None,
) -> AugmentationMids:
    """Impute from a multivariate normal, by Tanner and Wong's (1987) Gibbs sampler.

    Each imputation ends a chain of its own, which starts at EM's estimate (Schafer 1997,
    chapter 5). Complete categorical columns enter as dummies; incomplete ones are refused.

    Parameters
    ----------
    prior
        ``"jeffreys"``; ``{"ridge": k}``, which adds k rows' worth of zero correlations; or the
        conjugate ``{"mean", "count", "df", "scale"}``, for Σ ~ inverse Wishart(df, scale) and
        μ ~ N(mean, Σ / count). Unlike in R's norm, Jeffreys' prior is that of the regression of
        the incomplete columns on the complete ones, so each of those costs a degree of freedom.
    burn_in
        Iterations before the draws. By default EM's rate to this power is under 1e-4.
    draws
        Further iterations of each chain, whose parameters are kept in ``posterior``.
    n_jobs
        The most threads to use. It never changes the result.
    """
    check_count("m", m)
    check_count("draws", draws)
    check_count("burn_in", 0 if burn_in is None else burn_in, least=0)
    threads, seed, source = thread_count(n_jobs), resolve_seed(seed), own_frame(data)
    columns = read_columns(source[0])
    _check_room(columns, int(m), int(draws), int(burn_in or 0))
    columns, filled, events = _set_aside(columns, m)
    if not (isinstance(prior, Mapping) and "scale" in prior):  # That one gives every effect.
        columns = _without_constant_predictors(columns, events)
    with single_threaded_blas():
        variables = joint_variables(columns, len(source[0]))
        if isinstance(prior, str):
            variables = _without_redundant(variables, events)
        names, scaled = variables.names, scale_columns(variables.values, variables.names)
        centre = scaled.centre + [float(column.origin) for column in variables.sources]
        wishart = joint_prior(prior, names, centre, scaled.scale)
        cure = f"Leave out such a column, or give a prior such as {{'ridge': {len(names)}}}."
        if wishart.df <= len(names) - 1:  # The prior is improper.
            check_identified(scaled, names, cure)
        start = run_em(wishart.added_to(sample_of(scaled)), names, _MOST_BURN_IN, cure, 1e-5)
        burn_in = _burn_in(burn_in, start.rate)
        rngs = np.random.default_rng(seed).spawn(m)
        chains = _run(_AugmentationSampler(scaled, wishart, start), burn_in, draws, rngs, threads)
    announce(events)
    filled += _imputations(chains, variables, scaled)
    record = sampler_record(
        source, _NAME, filled, m=m, seed=seed, iteration=burn_in + draws, events=events
    )
    return AugmentationMids(
        record, _posterior(chains, names, centre, scaled.scale), start.rate, burn_in
    )
