"""`estimating_equation`: estimating equations whose data are partly missing.

Newton's method comes first, then Godambe's sandwich from draws of the missing data, then the three
solvers that use them.
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fcs.data.arguments import Seed, as_floats, as_generator, check_choice, check_count
from fcs.engine.capacity import check_memory
from fcs.errors import FcsTypeError, FcsValueError, names_keywords, warn
from fcs.inference.pooling.estimates import ByTerm, labelled_values
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.frame import ModelFrame

Completed = TypeVar("Completed")
"""The data with what is missing drawn, in whatever form the user's `psi` reads."""

Function = Callable[[np.ndarray], np.ndarray]
"""From (p,) parameters to each unit's terms, (n, p); NaN outside the parameters' range."""

DrawTerms = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""The (n, p) terms at some parameters, of data drawn at those same parameters."""

_CHANGE = 1e-6  # By how much of their size a difference should move the terms.
_MOST_TRIES = 60
_BATCH, _MOST_BATCHES = 100, 50
_SOLVERS = ("em", "stochastic_em", "robbins_monro")
_FIRST_STEPS, _MOST_STEPS = 200, 5000
_MC_SHARE = 0.04  # The Monte Carlo error to aim for, as a share of the standard error.
_TOLERANCE = 1e-9
_TURNS = 6
_UNDETERMINED = "The observed data do not determine every parameter. Fix some, or leave them out."


def _sizes(terms: np.ndarray) -> np.ndarray:
    """The root sum of squares of each equation's terms, which is the noise in its sum."""
    return np.maximum(np.sqrt(np.einsum("ij,ij->j", terms, terms)), 1e-150)


def _invert(slope: np.ndarray) -> np.ndarray:
    """Invert a matrix whose rows and columns have units of their own."""
    rows = np.abs(slope).max(axis=1, keepdims=True).clip(1e-300)
    try:
        return np.linalg.inv(slope / rows) / rows.T
    except np.linalg.LinAlgError:
        raise FcsValueError(
            "The equations do not determine every parameter. Give one equation for each."
        ) from None


class _DifferenceNewton:
    """Newton's method by differences, whose steps are kept from one function to the next."""

    def __init__(self, start: np.ndarray) -> None:
        self.steps = _CHANGE * np.where(start == 0, 1.0, np.abs(start))
        self.errors, self.inverse_slope = np.ones(len(start)), np.eye(len(start))

    def slope(self, function: Function, theta: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return the (equations, parameters) derivative of the sums; `terms` are at `theta`."""
        size = _sizes(terms)
        return np.column_stack([self._partial(function, theta, j, size) for j in range(len(theta))])

    def _partial(
        self, function: Function, theta: np.ndarray, j: int, size: np.ndarray
    ) -> np.ndarray:
        up, down, finest = theta.copy(), theta.copy(), 4 * np.spacing(abs(theta[j]))
        for _ in range(_MOST_TRIES):
            step = max(self.steps[j], finest)
            up[j], down[j] = theta[j] + step, theta[j] - step
            difference = function(up) - function(down)
            change = (_sizes(difference) / size).max() / _CHANGE
            if 0.1 < change < 100 or (step == finest and 100 <= change < np.inf):
                return difference.sum(axis=0) / (up[j] - down[j])
            self.steps[j] = step / (np.clip(change, 1e-3, 1e3) if np.isfinite(change) else 10)
        raise FcsValueError(
            f"The equations do not change smoothly with parameter {j} near {theta.tolist()}. "
            "They must depend on every parameter, without jumps."
        )

    def root(self, function: Function, theta: np.ndarray, tolerance: float) -> np.ndarray:
        """Solve from `theta` to `tolerance` standard errors; keep `errors` and `inverse_slope`."""
        terms = function(theta)
        if not np.isfinite(terms).all():
            raise FcsValueError(f"The equations are not finite at {theta.tolist()}. Change start.")
        slope = self.slope(function, theta, terms)
        for _ in range(_MOST_TRIES):
            self.inverse_slope = inverse_slope = _invert(slope)
            self.errors = _sizes(terms @ inverse_slope.T)
            step = -inverse_slope @ terms.sum(axis=0)
            if (length := self.length(step, theta)) < tolerance:
                return theta + step
            for share in 0.5 ** np.arange(_MOST_TRIES):
                terms = function(trial := theta + share * step)
                onward = -inverse_slope @ terms.sum(axis=0)
                if (left := self.length(onward, theta)) < tolerance and length < 10:
                    return trial + onward
                if left < length:
                    slope = self.slope(function, trial, terms)
                    # Past a fold lies another root, such as the negative of a standard deviation.
                    if np.linalg.slogdet(inverse_slope @ slope)[0] > 0:
                        break
            else:
                break
            theta = trial
        raise FcsValueError(
            f"The equations have no root near {theta.tolist()}. Start nearer, for example from "
            "the complete rows' estimates."
        )

    def is_flat(self, inverse_slope: np.ndarray) -> bool:
        """Whether this slope is next to nothing beside the slope at the last root."""
        ratios = np.linalg.eigvals(inverse_slope @ _invert(self.inverse_slope))
        return bool(np.abs(ratios).max() > 1e6)

    def length(self, step: np.ndarray, theta: np.ndarray) -> float:
        """The longest part of `step` in standard errors, less what rounding explains."""
        return float(((np.abs(step) - 4 * np.spacing(np.abs(theta))) / self.errors).max())


@dataclass(frozen=True)
class _Linearisation:
    """The expected equation near some parameters.

    `step` leads to its root. `sampling` is the covariance of that root, and `noise` the covariance
    that one draw of the missing data adds. `relative_error` is the Monte Carlo error of the
    standard errors as a share of them, after `n_draws` draws.
    """

    inverse_slope: np.ndarray
    step: np.ndarray
    sampling: np.ndarray
    noise: np.ndarray
    relative_error: float
    n_draws: int

    @property
    def noise_ratio(self) -> float:
        """The most that one draw adds to a parameter's variance, as a multiple of it."""
        return float((self.noise.diagonal() / self.sampling.diagonal()).max())


def _slope(drawn: DrawTerms, theta: np.ndarray, steps: np.ndarray, seed: int) -> np.ndarray:
    """Central differences under common random numbers. `steps` shrink to stay within range."""
    slope = np.empty((len(theta), len(theta)))
    for j, axis in enumerate(np.eye(len(theta))):
        for _ in range(20):
            up, down = (
                drawn(theta + sign * steps[j] * axis, np.random.default_rng(seed)).sum(axis=0)
                for sign in (1, -1)
            )
            slope[:, j] = (up - down) / (2 * steps[j])
            if np.isfinite(slope[:, j]).all():
                break
            steps[j] /= 2
    return slope


def _linearise(
    drawn: DrawTerms,
    theta: np.ndarray,
    errors: np.ndarray,
    rng: np.random.Generator,
    relative_error: float,
) -> _Linearisation:
    """Draw until the standard errors are known to within the share `relative_error`.

    The slope is the total derivative, through the draws as well, and that is what allows for the
    missing information. Differences span the complete-data `errors`, so that draws which jump, as
    those of a category do, still show their slope.
    """
    first = drawn(theta, rng)
    steps = errors * min(1.0, np.sqrt(len(first)) / 10)
    # Sums are kept about the first draw, so that what is observed cancels exactly.
    shifts, squares, slopes = np.zeros(first.shape), np.zeros((len(theta),) * 2), []
    for count in range(_BATCH, _BATCH * _MOST_BATCHES + 1, _BATCH):
        for seed in rng.integers(2**63, size=_BATCH).tolist():
            shift = drawn(theta, rng) - first
            shifts += shift
            squares += shift.T @ shift
            slopes.append(_slope(drawn, theta, steps, seed))
        if not (np.isfinite(shifts).all() and np.isfinite(slopes).all()):
            raise FcsValueError(f"psi is not finite for some draws near {theta.tolist()}.")
        inverse_slope = _invert(np.mean(slopes, axis=0))
        means = (first + shifts / count) @ inverse_slope.T
        centred = squares - shifts.T @ shifts / count
        noise = inverse_slope @ centred @ inverse_slope.T / (count - 1)
        sampling = means.T @ means - noise / count
        # To first order, a slope's error moves each variance by twice this.
        moves = np.einsum("ij,djk,ki->di", inverse_slope, slopes, sampling) / sampling.diagonal()
        left = float(moves.std(axis=0).max() / np.sqrt(count))
        if left < relative_error:
            break
    return _Linearisation(inverse_slope, -means.sum(axis=0), sampling, noise, left, count)


class _EquationRoot(NamedTuple):
    theta: np.ndarray
    covariance: np.ndarray
    mc_errors: np.ndarray
    nobs: int
    iterations: int
    notes: list[str]


class _EstimatingEquation(Analysis):
    """What a fit of the user's own equations has in place of a model."""

    name = "estimating_equation"

    def __repr__(self) -> str:
        return f"{self.name}(solver={self.formula!r})"

    def fit_frame(self, frame: ModelFrame) -> Fit:
        raise FcsTypeError("An estimating equation has no formula to fit to another table.")


def _guard(function: Any, name: str, solver: str) -> Callable[[np.ndarray, Any], np.ndarray]:
    """Make the user's function return (n, p) floats, quietly NaN where a trial step goes wrong."""
    if not callable(function):
        raise FcsTypeError(f"The solver {solver!r} needs {name} to be a function.")

    def terms(theta: np.ndarray, given: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = as_floats(f"What {name} returns", function(theta.copy(), given))
        values = values[:, None] if values.ndim == 1 else values
        if values.shape[1:] != theta.shape or len(values) <= len(theta):
            raise FcsValueError(
                f"{name} must return a row for each unit and a column for each of the "
                f"{len(theta)} parameters, not shape {values.shape}. Do not sum over the units."
            )
        return np.where(np.isinf(values), np.nan, values)

    return terms


def _by_em(expected: Callable[[np.ndarray, Any], np.ndarray], theta: np.ndarray) -> _EquationRoot:
    def given(current: np.ndarray) -> Function:
        return lambda theta: expected(theta, current.copy())

    newton, count, settled = _DifferenceNewton(theta), 0, False
    while not settled and count < _MOST_STEPS:
        last, theta, count = theta, newton.root(given(theta), theta, _TOLERANCE), count + 1
        settled = newton.length(theta - last, theta) < _TOLERANCE
    terms = given(theta)(theta)
    try:
        inverse_slope = _invert(newton.slope(lambda at: given(at)(at), theta, terms))
    except FcsValueError as error:
        raise FcsValueError(_UNDETERMINED) from error
    if newton.is_flat(inverse_slope):
        raise FcsValueError(_UNDETERMINED)
    influence = terms @ inverse_slope.T
    notes = [] if settled else [f"EM had not converged after {count} steps. Do not trust it."]
    return _EquationRoot(
        theta, influence.T @ influence, np.zeros(len(theta)), len(terms), count, notes
    )


class _StochasticSolver:
    """The solvers that draw the missing data, `m` times at each step."""

    def __init__(self, psi: Any, draw: Any, theta: np.ndarray, m: int, seed: Any) -> None:
        self.psi, self.draw, self.m, self.rng = psi, draw, m, as_generator(seed)
        self.theta, self.newton = theta, _DifferenceNewton(theta)

    def drawn(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(self.psi(theta, self.draw(theta.copy(), rng)))

    def em_step(self) -> np.ndarray:
        # Copied, in case `draw` fills one array again and again.
        tables = [copy.deepcopy(self.draw(self.theta.copy(), self.rng)) for _ in range(self.m)]

        def averaged(theta: np.ndarray) -> np.ndarray:
            return np.asarray(sum(self.psi(theta, table) for table in tables) / self.m)

        self.theta = self.newton.root(averaged, self.theta, 1e-2)
        return self.theta

    def burn_in(self) -> None:
        """Take steps until every parameter has stopped drifting one way."""
        turns, step = np.zeros(len(self.theta)), np.zeros(len(self.theta))
        for _ in range(_MOST_STEPS):
            before, last = step, self.theta
            step = (self.em_step() - last) / self.newton.errors
            turns += step * before < 1e-12
            if turns.min() > _TURNS:
                return

    def stochastic_em(self, iterations: int) -> np.ndarray:
        return np.mean([self.em_step() for _ in range(iterations)], axis=0)

    def robbins_monro(self, iterations: int) -> np.ndarray:
        """Gains of 1/t times the inverse slope are the efficient ones, so no average is needed."""
        theta = self.theta
        local = _linearise(self.drawn, theta, self.newton.errors, self.rng, 0.1)
        for count in range(1, iterations + 1):
            total = sum(self.drawn(theta, self.rng).sum(axis=0) for _ in range(self.m))
            last, theta = theta, theta - local.inverse_slope @ total / (self.m * (count + 2))
            if not np.isfinite(theta).all():
                raise FcsValueError(
                    f"psi is not finite at {last.tolist()}. Put bounded parameters on a log or "
                    "logit scale, or use solver='stochastic_em'."
                )
        return theta

    def run(self, solver: str, iterations: int) -> _Linearisation:
        self.theta = getattr(self, solver)(iterations)
        local = _linearise(self.drawn, self.theta, self.newton.errors, self.rng, 0.015)
        is_noise = local.relative_error > 0.25 or (local.sampling.diagonal() <= 0).any()
        if is_noise or self.newton.is_flat(local.inverse_slope):
            raise FcsValueError(_UNDETERMINED)
        return local

    def solve(self, solver: str, iterations: int | None) -> _EquationRoot:
        # A copy of the generator leaves the solver's own numbers alone.
        needed = int(self.m) * self.drawn(self.theta, copy.deepcopy(self.rng))[:, 0].nbytes
        check_memory(needed, f"A step of m={self.m} imputations", "Lower m.")
        kept = int(iterations or 0) * (solver == "stochastic_em") * sys.getsizeof(self.theta)
        check_memory(kept, f"Averaging {iterations} steps", "Lower iterations.")
        self.burn_in()
        count = iterations or _FIRST_STEPS
        local = self.run(solver, count)
        needed = int(local.noise_ratio / (self.m * _MC_SHARE**2))
        if iterations is None and needed > count:
            count = min(needed, _MOST_STEPS)
            local = self.run(solver, count)
        covariance, nobs = local.noise / (self.m * count), len(self.drawn(self.theta, self.rng))
        mc_errors = np.sqrt(np.maximum(covariance.diagonal(), 0))
        notes = _convergence_notes(local, self.m * count)
        return _EquationRoot(self.theta, local.sampling + covariance, mc_errors, nobs, count, notes)


def _convergence_notes(local: _Linearisation, n_draws: int) -> list[str]:
    """Say what is amiss with a solution that rests on `n_draws` imputations."""
    notes = []
    explained = local.noise.diagonal() * (1 / n_draws + 1 / local.n_draws)
    is_short = (local.step**2 > 25 * explained + 0.01 * local.sampling.diagonal()).any()
    if is_short or local.noise_ratio / n_draws > (4 * _MC_SHARE) ** 2:
        notes.append("The solver has not settled on the root. Raise m and iterations.")
    if local.relative_error > 0.05:
        notes.append(
            f"The standard errors are themselves uncertain by {local.relative_error:.0%}. Let draw "
            "transform a fixed count of random numbers, or give expected."
        )
    return notes


@names_keywords
def estimating_equation(
    psi: Callable[[np.ndarray, Completed], ArrayLike] | None,
    draw: Callable[[np.ndarray, np.random.Generator], Completed] | None,
    start: ByTerm,
    *,
    expected: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
    solver: str | None = None,
    m: int = 5,
    iterations: int | None = None,
    seed: Seed = None,
) -> Fit:
    """Solve Σ E[ψ(θ; Y) | observed; θ] = 0 over n independent units, with sandwich errors.

    Parameters
    ----------
    psi
        ``psi(theta, completed)`` returns the (n, p) terms of the complete-data equations, or (n,)
        for one parameter. It must be smooth in the (p,) array `theta`, whose bounded entries
        are best put on a log or logit scale.
    draw
        ``draw(theta, rng)`` returns the data, in any form that `psi` reads, with what is missing
        drawn given what is observed. Every parameter that it uses must be in `theta`.
    start
        Starting values: a number, a list, or a dict or Series that names them.
    expected
        ``expected(theta, current)`` returns the mean of ``psi(theta, draw(current, rng))``, where
        that has a closed form. "em" needs only this, so `psi` and `draw` may then be None.
    solver
        "em" (Elashoff and Ryan 2004), the default if `expected` is given; "stochastic_em", the
        default otherwise, which solves the equations averaged over `m` imputations and averages
        the solutions; or "robbins_monro", which takes ever shorter steps along the drawn ψ.
    m, iterations
        For the last two, the imputations in a step, and the steps that follow the burn-in. By
        default, from 200 to 5,000, for a Monte Carlo error of 4% of the standard error.

    Returns
    -------
    A fit whose covariance is Godambe's A⁻¹BA⁻ᵀ for the expected terms, plus the solver's Monte
    Carlo variance. It also has ``mc_errors``, ``iterations`` and ``converged``.
    """
    solver = ("stochastic_em" if expected is None else "em") if solver is None else solver
    check_choice("solver", solver, _SOLVERS)
    check_count("m", m)
    check_count("iterations", 1 if iterations is None else iterations)
    named = labelled_values(start, "start")
    theta = named.to_numpy(copy=True)
    if not (len(theta) and np.isfinite(theta).all()):
        raise FcsValueError("start must hold a finite number for each parameter.")
    if solver == "em":
        solved = _by_em(_guard(expected, "expected", solver), theta)
    else:
        _guard(draw, "draw", solver)
        chain = _StochasticSolver(_guard(psi, "psi", solver), draw, theta, m, seed)
        solved = chain.solve(solver, iterations)
    for note in solved.notes:
        warn(note)
    extras = {
        "mc_errors": pd.Series(solved.mc_errors, named.index, name="mc.error"),
        "iterations": solved.iterations,
        "converged": not solved.notes,
    }
    return Fit.from_arrays(
        _EstimatingEquation(solver),
        named.index,
        solved.theta,
        solved.covariance,
        df_resid=solved.nobs - len(theta),
        nobs=solved.nobs,
        extras=extras,
        notes=tuple(solved.notes),
    )
