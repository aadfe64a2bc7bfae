"""`estimating_equation` against direct maximum likelihood and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import fcs

SOLVERS = ["em", "stochastic_em", "robbins_monro"]


def binned_exponential(unit=1.0, n=200):
    """Times known to lie under 1, from 1 to 3, or over 3; returns the table and the functions."""
    times = np.random.default_rng(1).exponential(2, n)
    edges = np.array([0, 1, 3, np.inf]) * unit
    lower, upper = (edges[np.searchsorted([1, 3], times) + k] for k in (0, 1))
    width = upper - lower

    def draw(mean, rng):
        return lower - mean * np.log1p(rng.random(n) * np.expm1(-width / mean))

    def expected(mean, current):
        return lower + current - np.nan_to_num(width / np.expm1(width / current)) - mean

    functions = {"psi": lambda mean, y: y - mean, "draw": draw, "expected": expected}
    return pd.DataFrame({"lower": lower, "upper": upper}), functions


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("unit", "start"), [(1, 50), (1e-8, 1), (1e12, 1e9)])
def test_every_solver_reaches_the_maximum_of_the_likelihood(solver, unit, start):
    table, functions = binned_exponential(unit)
    direct = fcs.censored_mle("cbind(lower, upper) ~ 1", table, "exponential")
    mean = np.exp(direct.coefficients.item())
    fit = fcs.estimating_equation(**functions, start={"mean": start}, solver=solver, seed=1)
    assert abs(fit.coefficients["mean"] - mean) < 4 * fit.mc_errors["mean"] + 1e-8 * mean
    assert fit.mc_errors["mean"] < 0.03 * fit.std_errors["mean"]
    low, high = table.to_numpy().clip(max=500 * mean).T / mean
    scores = (low * np.exp(-low) - high * np.exp(-high)) / (np.exp(-low) - np.exp(-high))
    sandwich = mean * direct.covariance.iloc[0, 0] * np.linalg.norm(scores)
    assert fit.std_errors["mean"] == pytest.approx(sandwich, rel=1e-6 if solver == "em" else 0.03)


def test_the_monte_carlo_error_is_honest():
    _, functions = binned_exponential(n=60)
    exact = fcs.estimating_equation(**functions, start=1).coefficients.item()
    for solver in SOLVERS[1:]:
        fits = [
            fcs.estimating_equation(**functions, start=1, solver=solver, iterations=30, seed=seed)
            for seed in range(15)
        ]
        errors = [(fit.coefficients.item() - exact) / fit.mc_errors.item() for fit in fits]
        assert 0.5 < np.sqrt(np.mean(np.square(errors))) < 1.6


@pytest.mark.parametrize("solver", SOLVERS)
def test_missing_outcomes_leave_the_complete_rows_sandwich(solver):
    """The draws jump, and half of the information is missing."""
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(300), rng.normal(size=300)])
    y = np.where(rng.random(300) < 0.5, np.nan, rng.random(300) < expit(x[:, 1]))
    filled = y.copy()

    def psi(beta, outcome):
        return x * (outcome - expit(x @ beta))[:, None]

    def draw(beta, rng):
        filled[:] = np.where(np.isnan(y), rng.random(300) < expit(x @ beta), y)
        return filled

    def expected(beta, current):
        return psi(beta, np.where(np.isnan(y), expit(x @ current), y))

    fit = fcs.estimating_equation(psi, draw, [0, 0], expected=expected, solver=solver, seed=1)
    direct = fcs.glm("y ~ x", "binomial", robust="HC0")(pd.DataFrame({"x": x[:, 1], "y": y}))
    is_exact = solver == "em"
    assert_allclose(fit.coefficients, direct.coefficients, atol=1e-7 if is_exact else 0.025)
    assert_allclose(fit.std_errors, direct.std_errors, rtol=1e-6 if is_exact else 0.05)


def test_a_standard_deviation_stays_on_its_side_of_zero():
    y = np.random.default_rng(1).normal(6.5, 0.85, 100)
    fit = fcs.estimating_equation(
        None,
        None,
        {"mean": 8, "sd": 1},
        expected=lambda at, current: np.column_stack([y - at[0], (y - at[0]) ** 2 - at[1] ** 2]),
    )
    assert_allclose(fit.coefficients, [y.mean(), y.std()])


def test_more_missing_information_gets_more_steps():
    seen = np.random.default_rng(1).normal(size=20)
    arguments = {
        "psi": lambda mean, y: y - mean,
        "draw": lambda mean, rng: np.append(seen, mean + rng.normal(size=180)),
        "start": 5,
        "solver": "robbins_monro",
        "seed": 1,
    }
    fit = fcs.estimating_equation(**arguments)
    assert fit.iterations > 1000
    assert abs(fit.coefficients.item() - seen.mean()) < 0.15 * fit.std_errors.item()
    with pytest.warns(fcs.FcsWarning, match="not settled"):
        fcs.estimating_equation(**arguments, iterations=5)


def test_a_seed_repeats_and_the_summary_is_that_of_a_fit():
    _, functions = binned_exponential(n=40)
    first, again = (
        fcs.estimating_equation(functions["psi"], functions["draw"], 1, iterations=10, seed=3)
        for _ in range(2)
    )
    pd.testing.assert_frame_equal(first.summary(conf_int=True), again.summary(conf_int=True))
    assert "stochastic_em" in repr(first)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_parameter_that_nothing_observed_informs_is_refused(solver):
    noise = np.linspace(-1, 1, 30)
    with pytest.raises(fcs.FcsValueError, match="do not determine"):
        fcs.estimating_equation(
            lambda mean, y: y - mean,
            lambda mean, rng: mean + rng.normal(size=30),
            1,
            expected=lambda mean, current: current + noise - mean,
            solver=solver,
            iterations=10,
            seed=1,
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"psi": lambda mean, y: (y - mean).sum()}, "Do not sum"),
        ({"psi": lambda mean, y: np.sign(y - mean)}, "without jumps"),
        ({"psi": lambda mean, y: y + mean**2}, "no root"),
        ({"psi": lambda mean, y: y * np.nan}, "not finite"),
        ({"draw": None}, "needs draw"),
        ({"solver": "em", "expected": None}, "needs expected"),
        ({"solver": "sem"}, "solver cannot be"),
        ({"start": np.nan}, "finite number"),
    ],
)
def test_bad_input_is_refused(changes, message):
    arguments = {**binned_exponential()[1], "start": 1, "solver": "stochastic_em", "seed": 1}
    with pytest.raises(fcs.FcsError, match=message):
        fcs.estimating_equation(**arguments | changes)
