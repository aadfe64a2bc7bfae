"""`bayes_lm`: Bayesian linear regression with missing outcomes and covariates.

The joint model is Ibrahim, Chen and Lipsitz's (2002) sequence of regressions: the outcome given
the covariates, and each covariate given those before it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcs.data.arguments import Seed, TableLike, check_count
from fcs.data.column import Column, LevelColumn
from fcs.data.columns import read_column
from fcs.engine.capacity import check_memory
from fcs.engine.plan.steps import Event
from fcs.engine.record import Record
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords, warn
from fcs.expressions import Expression, Formula, Term, parse_expression, parse_formula
from fcs.expressions.expression import column_expression
from fcs.expressions.values import from_column
from fcs.inference.likelihood.gibbs import INVERSES, Equation, GibbsModel, GibbsNormal, GibbsSampler
from fcs.inference.likelihood.posterior import (
    NormalPrior,
    Posterior,
    SampledColumn,
    SigmaPrior,
    chain_moments,
    coefficient_prior,
    own_frame,
    sampler_record,
)
from fcs.inference.likelihood.variables import (
    check_defined,
    check_pairs,
    check_terms,
    has_two_values,
    read_formula,
    redundant,
    term_variables,
)
from fcs.models.mixing import effective_size, rhat
from fcs.results.imputing import resolve_seed
from fcs.results.mids import Mids
from fcs.results.running import announce
from fcs.threads import single_threaded_blas

_HIGHEST_RHAT, _FEWEST_EFFECTIVE = 1.05, 100
_MOST_LEVELS = 50


class BayesFit(Posterior):
    """The posterior of the coefficients and ``sigma``. `covariates` lists the formulas used."""

    def __init__(
        self, values: np.ndarray, equations: list[Equation], record: Callable[[], Record]
    ) -> None:
        *covariates, outcome = equations
        super().__init__(f"bayes_lm({outcome.text!r})", values, [*outcome.design.names, "sigma"])
        self.covariates = [equation.text for equation in covariates]
        self._record = record

    @cached_property
    def imputations(self) -> Mids:
        """The model's incomplete columns as sampled at `m` evenly spaced draws."""
        record = self._record()
        announce(record.events)
        return Mids(record)


class _Draws(NamedTuple):
    values: np.ndarray  # (chains, draws, coefficients + 1)
    filled: list[SampledColumn]
    spacing: int


def _is_invertible(expression: Expression) -> bool:
    """Whether this is a column, or its logarithm."""
    node = expression.node
    is_log = node.is_call(*INVERSES) and len(node.args) == 1 and node.args[0].kind == "name"
    return len(expression.columns) == 1 and (is_log or node.kind == "name")


def _wrapped_in(functions: Sequence[str], label: Hashable, variables: list[Expression]) -> Any:
    """Return a call of one of `functions` on the bare column, if a variable holds one."""
    bare = column_expression(label).text
    calls = (node for one in variables for node in one.node.walk() if node.is_call(*functions))
    return next((node for node in calls if node.args and node.args[0].text == bare), None)


def _given_formulas(covariates: Any, data: pd.DataFrame, outcome: Expression) -> dict[Any, Formula]:
    texts = [covariates] if isinstance(covariates, str) else covariates or []
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise FcsTypeError("covariates must be a formula such as 'x ~ z', or a list of them.")
    given = {}
    for text in texts:
        formula = parse_formula(text, data.columns)
        if formula.response is None or not _is_invertible(formula.response) or formula.offsets:
            raise FcsValueError(f"{text!r} needs a column or its log on the left, and no offset.")
        if set(formula.columns) & set(outcome.columns):
            raise FcsValueError(
                f"{text!r} uses the outcome, which informs the covariates already. Take it out."
            )
        if formula.response.columns[0] in given:
            raise FcsValueError(f"covariates has two models for {formula.response.columns[0]!r}.")
        given[formula.response.columns[0]] = formula
    return given


def _default_formula(formulas: Sequence[Formula], waiting: set[Hashable]) -> Formula:
    """Regress on every term, variable and column of `formulas` that needs nothing `waiting`."""
    variables = term_variables(formulas)
    ready = [one for one in variables if waiting.isdisjoint(one.columns)]
    covered = waiting.union(*(one.columns for one in ready))
    labels = dict.fromkeys(label for one in variables for label in one.columns)
    ready += [column_expression(label) for label in labels if label not in covered]
    terms = [Term(one.text, (one,)) for one in ready]
    terms += [term for one in formulas for term in one.terms if waiting.isdisjoint(term.columns)]
    return Formula("", None, tuple(dict.fromkeys(terms)), True)


def _without_constant_terms(formula: Formula, column: Column, data: pd.DataFrame) -> Formula:
    """Leave out the numeric terms that vary only in the rows where `column` is missing."""
    design = formula.fix([data])

    def is_constant(term: Term) -> bool:
        if any(design.variables[one.text].kind != "numeric" for one in term.variables):
            return False
        known = design.term_matrix(term, data)[~column.missing]
        return bool((known == known[0]).all())

    kept = tuple(term for term in formula.terms if not (formula.intercept and is_constant(term)))
    return replace(formula, terms=kept)


def _sampled_column(label: Hashable, data: pd.DataFrame) -> Column:
    """Read a column whose missing values are to be sampled."""
    column = read_column(label, data[label])
    if column.origin or not column.usable:
        why = column.unusable or "holds times or huge integers"
        raise FcsTypeError(f"Column {label!r} has gaps and {why}. Make plain numbers of it.")
    if column.n_missing == len(data) or column.is_constant:
        raise FcsValueError(f"Fewer than two distinct values are seen in {label!r}. Leave it out.")
    return column


def _is_category(column: Column, variables: list[Expression]) -> bool:
    made = _wrapped_in(["factor", "as.factor", "ordered"], column.label, variables)
    return isinstance(column, LevelColumn) or has_two_values(column.values) or made is not None


def _equation(column: Column, formula: Formula, variables: list[Expression], data: Any) -> Equation:
    design, label = formula.fix([data]), column.label
    if _is_category(column, variables):
        seen, values = np.flatnonzero(~column.missing), np.full(len(data), np.nan)
        codes = from_column(column.series).data[seen]
        _, first, values[seen] = np.unique(codes, return_index=True, return_inverse=True)
        if len(first) > _MOST_LEVELS:
            raise FcsValueError(
                f"Column {label!r} has gaps and {len(first)} levels, past the limit of "
                f"{_MOST_LEVELS}. Merge levels, or use fcs.mice."
            )
        return Equation(column_expression(label), design, values, column, seen[first])
    logged = _wrapped_in(list(INVERSES), label, variables)
    response = formula.response or column_expression(label)
    if formula.response is None and logged is not None:
        response = parse_expression(f"{logged.value}({response.text})", [label])
    values = response.value(data).data
    check_defined(values, response, data)
    return Equation(response, design, values, column)


def _next(waiting: Mapping[Any, Any], given: Mapping[Any, Formula]) -> Hashable:
    """Choose the next covariate, so that default models can condition on the user's."""
    needs = {label: _reads(given[label]) for label in waiting if label in given}
    ready = [label for label in waiting if not needs.get(label, set()) & waiting.keys()]
    if not ready:
        raise FcsValueError(
            f"The models for {listed(waiting)} predict each other in a circle. Each covariate "
            "may depend only on those before it, as in ['x ~ z', 'w ~ x + z']."
        )
    needed = set().union(*needs.values())
    return min(ready, key=lambda one: (one not in given, one not in needed, waiting[one]))


def _reads(formula: Formula) -> set[Hashable]:
    return {label for term in formula.terms for label in term.columns}


def _covariate_equations(formula: Formula, covariates: Any, data: pd.DataFrame) -> list[Equation]:
    """Return a regression for each incomplete covariate, in the order of their dependence."""
    assert formula.response is not None
    given = _given_formulas(covariates, data, formula.response)
    formulas = [formula, *given.values()]
    variables = term_variables(formulas)
    labels = dict.fromkeys(label for one in variables for label in one.columns)
    if idle := [label for label in given if label not in labels]:
        raise FcsValueError(f"covariates has a model for {listed(idle)}, which is no covariate.")
    columns = {label: _sampled_column(label, data) for label in labels if data[label].isna().any()}
    for label in columns:
        if label in formula.response.columns or _wrapped_in(["is.na"], label, variables):
            raise FcsValueError(
                f"The gaps of {label!r} are sampled, so it cannot stand in is.na() or on both "
                "sides of the formula. Make a column of that."
            )
    for one in formulas:
        check_terms(one, data)
    # With the categories first, no number has a logistic model to satisfy.
    waiting = {k: (not _is_category(v, variables), v.n_missing) for k, v in columns.items()}
    equations = []
    while waiting:
        label = _next(waiting, given)
        own = given.get(label) or _default_formula(formulas, set(waiting))
        own = _without_constant_terms(own, columns[label], data)
        equations.append(_equation(columns[label], own, variables, data))
        del waiting[label]
    return equations


def _equations(text: str, covariates: Any, data: pd.DataFrame) -> list[Equation]:
    formula, response, y = read_formula(text, data)
    equations = _covariate_equations(formula, covariates, data)
    design = formula.fix([data])
    if not design.names:
        raise FcsValueError(f"{text!r} has no coefficient. Keep the intercept.")
    can_fill = np.isnan(y).any() and _is_invertible(response) and not has_two_values(y)
    column = _sampled_column(response.columns[0], data) if can_fill else None
    return [*equations, Equation(response, design, y, column)]


def _check_room(equations: list[Equation], chains: int, draws: int, m: int) -> None:
    missing = np.isnan([equation.values for equation in equations])
    widths = [len(equation.design.names) + 1 for equation in equations]
    each = draws * widths[-1] + int(missing.any(axis=0).sum()) * sum(widths)
    needed = 8 * (chains * each + m * int(missing.sum()))
    check_memory(needed, "bayes_lm", "Lower chains, draws or m.")


def _unknown(model: GibbsModel, rows: Any, among: np.ndarray) -> list[str]:
    """Name the coefficients, of those marked in `among`, that `rows` cannot tell apart."""
    x = model.start[rows][:, among]
    return list(compress(compress(model.equation.design.names, among), redundant(x.T @ x)))


def _check_identified(model: GibbsNormal, is_flat: np.ndarray, cure: str, is_outcome: bool) -> None:
    """A covariate's model may have aliased terms, so long as it has them in all rows."""
    seen, name = ~np.isnan(model.seen), model.equation.response.text
    harmless = [] if is_outcome else _unknown(model, slice(None), is_flat)
    if seen.sum() < is_flat.sum() - len(harmless) + 2:
        raise FcsValueError(
            f"{name!r} is observed in {seen.sum()} rows, too few for {model.equation.text!r}. "
            + cure
        )
    if lost := [term for term in _unknown(model, seen, is_flat) if term not in harmless]:
        raise FcsValueError(
            f"Where {name!r} is observed, {listed(lost)} is constant or follows from other terms, "
            f"so its effect is unknown. {cure}"
        )


def _prepare(sampler: GibbsSampler, prior: Any, sigma_prior: Any) -> None:
    outcome, equations = sampler.outcome, [model.equation for model in sampler.models]
    means, sds = coefficient_prior(prior, outcome.equation.design.names)
    outcome.set_prior(means, sds, SigmaPrior.read(sigma_prior, outcome.unit))
    _check_identified(outcome, np.isinf(sds), "Drop a term, or give a prior.", True)
    if len(equations) > 1:
        missing = np.isnan([equation.values for equation in equations]).T
        check_pairs(missing, [one.response.text for one in equations], "Leave one out.")
    for model in sampler.models[:-1]:
        if isinstance(model, GibbsNormal):
            everything = np.ones(len(model.scale), bool)
            _check_identified(model, everything, "Give it a smaller model in covariates=.", False)


def _sample(
    sampler: GibbsSampler, burn_in: int, draws: int, m: int, rng: np.random.Generator
) -> _Draws:
    """Imputation k comes from chain k mod chains; its trace is the stretch that led up to it."""
    outcome, chains = sampler.outcome, len(sampler.outcome.y)
    rounds = -(-m // chains)
    spacing = draws // rounds
    models = [model for model in sampler.models if model.equation.column is not None]
    cells = [np.empty((rounds, chains, len(model.to_impute))) for model in models]
    moments = np.empty((len(models), 2, spacing, rounds, chains))
    values = np.empty((chains, draws, len(outcome.scale) + 1))
    sampler.initialise(rng)
    for draw in range(-burn_in, draws):
        sampler.sweep(rng)
        if draw >= 0:
            values[:, draw, :-1] = outcome.coefficients[..., 0]
            values[:, draw, -1] = outcome.variance
        turn, step = divmod(draw, spacing)
        for at, model in enumerate(models if 0 <= turn < rounds else []):
            cells[at][turn] = sampler.cells(model)
            moments[at, :, step, turn] = chain_moments(cells[at][turn])
    transform, shift = outcome.to_units()
    values[..., :-1] = values[..., :-1] @ transform.T + shift
    values[..., -1] = outcome.unit * np.sqrt(values[..., -1])
    used: set[Hashable] = set(outcome.equation.response.columns)
    used = used.union(*(model.equation.reads for model in sampler.models))
    filled = []
    for model, own, trace in zip(models, cells, moments, strict=True):
        assert model.equation.column is not None
        own, trace = own.reshape(rounds * chains, -1)[:m], trace.reshape(2, spacing, -1)[..., :m]
        filled.append(SampledColumn(model.equation.column, own, trace, used))
    return _Draws(values, filled, spacing)


def _warn_of_limit(outcome: GibbsNormal, sigmas: np.ndarray) -> None:
    sigma, rows = float(np.median(sigmas)), int(np.isfinite(outcome.seen).sum())
    if outcome.sigma_prior.binds(sigma / outcome.unit, rows):
        warn(
            f"sigma is held at {sigma:.4g} by a limit of sigma_prior, against the data, so every "
            "standard error is off. Widen the limits; they are in the outcome's units."
        )


def _mixing_events(run: _Draws, outcome: Equation, m: int) -> list[Event]:
    """Warn of poor mixing now; return what to say when the imputations are asked for."""
    worst, fewest = np.max(rhat(run.values)), np.min(effective_size(run.values))
    if not (worst <= _HIGHEST_RHAT and fewest >= _FEWEST_EFFECTIVE):
        warn(
            f"The chains have not mixed well enough: R-hat reaches {worst:.3f} and the effective "
            f"size falls to {fewest:.0f}. Raise draws and burn_in."
        )
    events = []
    if m > fewest / 2:
        why = f"{m} imputations from {fewest:.0f} effective draws are not independent; raise draws"
        events.append(Event(0, 0, "", "bayes_lm", why, warn=True))
    if outcome.column is None and np.isnan(outcome.values).any():
        why = f"keeps its gaps: a normal draw of {outcome.response.text!r} gives no value for it"
        events.append(Event(0, 0, outcome.response.columns[0], "bayes_lm", why, warn=True))
    return events


@names_keywords
def bayes_lm(
    formula: str,
    data: TableLike,
    *,
    prior: NormalPrior | Mapping[str, NormalPrior | None] | None = None,
    sigma_prior: tuple[str, float] | tuple[str, float, float] | None = None,
    covariates: str | Sequence[str] | None = None,
    chains: int = 4,
    draws: int = 1000,
    burn_in: int = 250,
    m: int = 20,
    seed: Seed = None,
) -> BayesFit:
    """Fit a linear regression by Gibbs sampling, with the missing values drawn alongside (MAR).

    Terms may be any function of incomplete covariates, such as ``x*z`` or ``I(x^2)``. With the
    default priors and complete data, the credible limits are the confidence limits of `fcs.lm`.

    Parameters
    ----------
    prior
        A normal prior ``(mean, sd)`` for every coefficient, or a dict of them by name. The default
        is flat.
    sigma_prior
        For the residual SD, ``("uniform", low, high)`` or ``("half_cauchy", scale)``; or for its
        square ``("inverse_gamma", shape, scale)``. The default is proportional to 1/σ.
    covariates
        Formulas for incomplete covariates, such as ``["log(x) ~ z + aux"]``. By default each is
        regressed on the complete terms and the covariates before it: by a logistic model if it is
        categorical or has two values, and by a normal one otherwise, on the log scale if `formula`
        takes its logarithm.
    chains, draws, burn_in
        Each chain keeps `draws` iterations after dropping `burn_in`.
    m
        The number of imputations in the result's ``imputations``.
    """
    for name, count in {"chains": chains, "draws": draws, "m": m}.items():
        check_count(name, count)
    check_count("burn_in", burn_in, least=0)
    if m > chains * draws:
        raise FcsValueError(f"m={m} is more than the {chains * draws} draws. Raise draws.")
    seed, source = resolve_seed(seed), own_frame(data)
    equations = _equations(formula, covariates, source[0])
    _check_room(equations, int(chains), int(draws), int(m))
    with single_threaded_blas(), np.errstate(over="ignore", invalid="ignore"):
        sampler = GibbsSampler(equations, source[0], chains)
        _prepare(sampler, prior, sigma_prior)
        run = _sample(sampler, burn_in, draws, m, np.random.default_rng(seed))
    _warn_of_limit(sampler.outcome, run.values[..., -1])
    history = {"m": m, "seed": seed, "iteration": run.spacing}
    events = _mixing_events(run, equations[-1], m)
    record = partial(sampler_record, source, "bayes_lm", run.filled, events=events, **history)
    return BayesFit(run.values, equations, record)
