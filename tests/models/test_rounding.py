"""Single-precision sums, on tables large enough to use them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fcs
from fcs import kit
from fcs.models.matrix_kernels import factorise, tolerates_rounding

N, P = 12_000, 16


def predictors(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, P))
    if kind == "few values":
        x = (x + x[:, :1]).round() / 3
    elif kind == "one wild value":
        x[5, 3] = 1e25
    elif isinstance(kind, float):
        x[:, 1] = x[:, 0] + kind * x[:, 1]
    return x, x[:, :3].sum(axis=1) + rng.normal(size=N)


def fits(y, x):
    training = kit.visit_arrays(y, x, x[:1], np.random.default_rng(0))[0]
    return (
        kit.least_squares(training, for_draw=True),
        kit.least_squares(training),
        training.memory[0],
    )


@pytest.mark.parametrize("kind", ["plain", "few values", 0.1])
def test_rounding_is_far_below_the_sampling_error(kind):
    x, y = predictors(kind)
    rough, exact, memory = fits(y, x)
    away = (rough.coefficients - exact.coefficients) @ exact.factors[0, :-1, :-1] / exact.sigma
    assert not memory
    assert 0 < abs(away).max() < 1e-3
    assert_allclose(rough.sigma, exact.sigma, rtol=1e-5)


@pytest.mark.parametrize("kind", [0.0, 1e-6, 1e-3, "one wild value", "determined target"])
def test_what_rounding_would_spoil_is_summed_exactly(kind):
    x, y = predictors(kind)
    found, exact, memory = fits(x[:, :3].sum(axis=1) if kind == "determined target" else y, x)
    assert memory == {"is_exact": True}
    assert_array_equal(found.coefficients, exact.coefficients)
    assert_array_equal(found.rss, exact.rss)


def test_a_value_past_single_precision_does_not_disturb_a_logit():
    x, y = predictors("one wild value")
    training = kit.visit_arrays((y > 0) * 1, x, x[:1], np.random.default_rng(0), n_levels=2)[0]
    slopes = fcs.methods.Logreg().fit(training)["parameters"][0, 1:4]
    assert training.memory[0]["is_exact"]
    assert_allclose(abs(slopes), 1.8, atol=0.2)


def test_a_dependence_that_no_pivot_shows_is_found():
    low = np.eye(6) * 0.1 + np.eye(6, k=-1)
    matrices = np.array([low @ low.T, np.eye(6)])
    factors, pivots = factorise(matrices)
    assert (pivots / matrices.diagonal(0, 1, 2)).min() > 0.009
    assert tolerates_rounding(matrices, factors, pivots, 1e-3).tolist() == [False, True]


def test_a_predictor_whose_spread_lies_among_the_recipients_keeps_its_slope():
    x, _ = predictors("plain")
    y = 2 * x[:, 0] + 0.01 * x[:, -1]
    data = pd.DataFrame(x[:, :-1]).assign(y=y)
    data.loc[: N // 3, 0] *= 30
    truth = 2 * data[0]
    data.loc[: N // 3, "y"] = np.nan
    filled = fcs.mice(data.assign(z=data[1].where(data[2] < 1) + data[3] ** 2), 1, "norm", seed=1)
    assert (filled.complete(1).y - truth).std() < 0.02


def test_the_promises_hold_where_some_steps_are_rough_and_some_exact():
    x, y = predictors("plain")
    rng = np.random.default_rng(1)
    data = pd.DataFrame(x).assign(near=x[:, 0] + 0.01 * rng.normal(size=N), level=y > 0)
    data["level"] = data.level.astype("category")
    for label in (2, 3, "level"):
        data[label] = data[label].mask(rng.random(N) < 0.3)

    def run(m, maxit, n_jobs):
        return fcs.mice(data, m, maxit=maxit, seed=1, n_jobs=n_jobs, print_flag=False)

    whole = run(6, 3, 1)
    kinds = {"is_exact" in step for chain in whole._record.memory for step in chain.values()}
    assert kinds == {False, True}
    for other in (run(1, 3, 2), run(2, 3, 2), run(5, 2, 2).iterate(1)):
        pd.testing.assert_frame_equal(
            other.complete(other.m), whole.complete(other.m), check_exact=True
        )
