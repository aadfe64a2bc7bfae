"""The samplers and the parameter draws of SMC-FCS, against quadrature and closed forms."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from fcs.backends.visit import visit_arrays
from fcs.data.column import Column
from fcs.kit import QuantileDistribution
from fcs.methods.substantive import outcomes
from fcs.methods.substantive.outcomes import Hazards, _draw_residuals
from fcs.methods.substantive.sampling import (
    LinearScores,
    Quantiles,
    QuantileSampler,
    RejectionSampler,
)
from fcs.models.analysis.cox import RiskSets

N = 2000
GRID = np.linspace(-8, 8, 80_001)
TARGETS = {
    "wide": lambda x: -np.log1p(np.exp(-3 * x)),
    "two modes": lambda x: -0.5 * ((x * x + x - 2) / 0.3) ** 2,
    "narrow and far": lambda x: -0.5 * ((x - 3.5) / 0.01) ** 2,
    "partly undefined": lambda x: np.where(x > 0, -np.abs(x - 1), np.nan),
}


def law(log_weight, limits, seed):
    keys = np.random.default_rng(seed).integers(2**64, size=N, dtype=np.uint64)
    limits = None if limits is None else np.repeat(np.array(limits)[:, None], N, axis=1)
    return RejectionSampler(np.zeros(N), np.ones(N), limits, keys, lambda _, x: log_weight(x))


def distribution(log_weight, limits):
    low, high = limits or (-np.inf, np.inf)
    density = np.nan_to_num(np.exp(log_weight(GRID) - GRID**2 / 2)) * (low < GRID) * (high > GRID)
    return density.cumsum() / density.sum()


def distance(values, below):
    """Kolmogorov's statistic, which passes 1.95 once in a thousand."""
    return np.sqrt(N) * np.abs(np.interp(np.sort(values), GRID, below) - np.arange(N) / N).max()


@pytest.mark.parametrize("limits", [None, (-2.1, 3.505)])
@pytest.mark.parametrize("name", TARGETS)
def test_a_draw_leaves_the_target_invariant_and_moves_every_cell(name, limits):
    below = distribution(TARGETS[name], limits)
    start = np.interp(np.random.default_rng(0).random(N), below, GRID)
    values, _ = law(TARGETS[name], limits, 1).draw(np.arange(N), start)
    assert distance(values, below) < 1.95
    assert (values != start).all()


def test_where_rejection_fails_slice_steps_find_the_target():
    target, values = TARGETS["narrow and far"], np.zeros(N)
    for seed in range(15):
        values, sliced = law(target, None, seed).draw(np.arange(N), values)
    assert len(sliced) > 0.99 * N
    assert np.mean(np.abs(values - 3.5) < 0.04) > 0.99


@pytest.mark.parametrize("limits", [(0, 99), (1.5, 13.5)])
@pytest.mark.parametrize("centre", [2, 16])
def test_a_draw_of_counts_leaves_the_target_invariant(centre, limits):
    """Around 16 rejection fails, since the own model has a mean of 3."""
    counts, cells, plain = np.arange(40), np.arange(N), law(None, None, 3)
    target = stats.poisson.pmf(counts, 3) * np.exp(-((counts - centre) ** 2) / 2)
    target *= (counts >= limits[0]) & (counts <= limits[1])
    target /= target.sum()
    quantiles = Quantiles(QuantileDistribution(stats.poisson.ppf, [3.0]), (1, N))
    sampler = QuantileSampler(
        plain.means,
        plain.sds,
        quantiles.scores_within(cells, np.repeat(np.array(limits)[:, None], N, axis=1)),
        plain.keys,
        lambda own, scores: -((quantiles(own, scores) - centre) ** 2) / 2,
        quantiles=quantiles,
    )
    start = np.random.default_rng(0).choice(counts, N, p=target).astype(float)
    values, sliced = sampler.draw(cells, start)
    assert (len(sliced) > 0.9 * N) == (centre == 16)
    assert (values != start).mean() > 0.03
    np.testing.assert_allclose(np.bincount(values.astype(int), None, 40) / N, target, atol=0.03)


@pytest.mark.parametrize(
    ("density", "outcome", "level", "slope"),
    [
        (outcomes.hazard_density, 0.0, 6.0, 2.0),
        (outcomes.hazard_density, 1.0, -3.0, 1.5),
        (outcomes.logistic_density, 1.0, 8.0, 3.0),
        (outcomes.logistic_density, -1.0, 0.0, 0.0),
    ],
)
def test_a_tangent_gives_independent_draws_far_in_the_tail(density, outcome, level, slope):
    ones, column = np.ones(N), Column("x", None, np.array([0.0, 1.0]))
    factor = outcomes.Factor(
        density, outcome * ones, level * ones[None], slope * ones[None, None], (0,)
    )
    lines = LinearScores(lambda _, x: {0: x[None]}, [factor], column, N)
    means, log_weights = lines.envelope(0 * ones, ones)
    tilted = dataclasses.replace(law(None, None, 2), means=means, log_weights=log_weights)
    values, sliced = tilted.draw(np.arange(N), 5 * ones)
    assert not len(sliced)
    assert (
        distance(values, distribution(lambda x: density(level + slope * x, outcome), None)) < 1.95
    )


def test_the_baseline_hazard_is_breslows_within_strata():
    time, event = np.array([1, 2, 2, 3, 1, 2]), np.array([1, 1, 0, 1, 0, 1], bool)
    sets = RiskSets(0 * time, time, event, np.array([0, 0, 0, 0, 1, 1]))
    risks = np.array([1.0, 2, 3, 4, 5, 6])
    found = Hazards(sets, False, 6).baseline(risks[sets.rows], np.ones(4))
    steps = np.cumsum([1 / 10, 1 / 9, 1 / 4])
    np.testing.assert_allclose(found, [*steps[[0, 1, 1, 2]], 0, 1 / 6])


def test_the_auxiliary_regression_is_drawn_from_its_posterior():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(20, 3)) @ np.triu(np.ones((3, 3)))
    rows, _ = visit_arrays(table[:, 0], table, table[:0], rng)
    x, w = np.hsplit(np.column_stack([np.ones(20), rows.dense(0)]), [2])
    fitted = np.linalg.lstsq(x, w, rcond=None)[0]
    squares = (w - x @ fitted).T @ (w - x @ fitted)
    drawn = np.concatenate([_draw_residuals(rows, 2, [rng]) for _ in range(2000)])
    whiten = drawn[:, :, 2:]
    precision = (whiten.swapaxes(1, 2) @ whiten).mean(axis=0)
    np.testing.assert_allclose(precision, 18 * np.linalg.inv(squares), rtol=0.04)
    slopes = -np.linalg.solve(whiten, drawn[:, :, :2])[:, :, 1]
    np.testing.assert_allclose(slopes.mean(axis=0), fitted[1], atol=0.02)
    expected = np.linalg.inv(x.T @ x)[1, 1] * squares / (18 - 2 - 1)
    np.testing.assert_allclose(np.cov(slopes.T), expected, rtol=0.12)
