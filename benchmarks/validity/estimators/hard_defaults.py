"""Default `mice` on dependent columns, constant predictors, distant donors and sampling weights."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import fcs
from benchmarks.validity.estimators import Interval, Trial

ROWS, ESTIMATOR = 1000, "mice, defaults"
Copies = Callable[[np.ndarray, np.random.Generator], dict[str, object]]


def _pooled(
    rng: np.random.Generator, data: pd.DataFrame, model: object, **options: object
) -> dict[str, Interval]:
    imp = fcs.mice(data, seed=rng, n_jobs=1, print_flag=False, **options)
    return _intervals(imp, model)


def _intervals(imp: fcs.Mids, model: object) -> dict[str, Interval]:
    table = fcs.pool(fcs.with_(imp, model)).summary(conf_int=True)
    return {k: tuple(row) for k, row in table[["estimate", "conf.low", "conf.high"]].iterrows()}


def _body(kg: np.ndarray, rng: np.random.Generator) -> dict[str, object]:
    height = (1.7 + 0.005 * (kg - 70) + rng.normal(0, 0.07, len(kg))).round(2)
    return {"height": height, "bmi": (kg / height**2).round(1)}


def _total(kg: np.ndarray, rng: np.random.Generator) -> dict[str, object]:
    a, b = rng.gamma(3, 3, (2, len(kg)))
    return {"a": a, "b": b, "total": kg + a + b}


def _noisy(share: float, kg: np.ndarray, rng: np.random.Generator) -> dict[str, object]:
    """A second measure that explains this `share` of what x leaves of the first."""
    return {"again": kg + rng.normal(0, 6 * np.sqrt(1 / share - 1), len(kg))}


COPIES: dict[str, Copies] = {
    "no other column, as a control": lambda kg, rng: {},
    "two units": lambda kg, rng: {"lb": 2.2 * kg},
    "a log": lambda kg, rng: {"log_kg": np.log(kg)},
    "a rounding": lambda kg, rng: {"rounded": 5 * np.round(kg / 5)},
    "its own groups": lambda kg, rng: {"group": pd.cut(kg, [0, 62, 70, 80, 200])},
    "a total and its parts": _total,
    "height, weight and BMI": _body,
    **{f"a second measure, {s:.0%} shared": partial(_noisy, s) for s in (0.4, 0.6, 0.8, 0.95)},
}


def _together(copies: Copies, rng: np.random.Generator) -> dict[str, Interval]:
    """A weight and its `copies` are missing in the same 30% of rows, and x in 30% of its own."""
    x = rng.normal(size=ROWS)
    kg = 70 + 6 * x + rng.normal(0, 6, ROWS)
    data = pd.DataFrame({"kg": kg, **copies(kg, rng)})
    data[rng.random(ROWS) < 0.3] = np.nan
    data["x"] = np.where(rng.random(ROWS) < 0.3, np.nan, x)
    return _pooled(rng, data, fcs.lm("kg ~ x"))


def _flagged(is_indicator: bool, rng: np.random.Generator) -> dict[str, Interval]:
    x, lost = rng.normal(size=ROWS), rng.random(ROWS) < 0.2
    flag = lost if is_indicator else np.arange(ROWS) == lost.argmax()
    y = np.where(lost, np.nan, x + rng.normal(0, 0.5, ROWS))
    return _pooled(rng, pd.DataFrame({"x": x, "y": y, "flag": 1.0 * flag}), fcs.lm("y ~ x"))


def _stays(rng: np.random.Generator) -> dict[str, Interval]:
    """Stays of 6 days on average, with variance 6, begin on any of 2,000 days."""
    admitted = 1.0 * rng.integers(0, 2000, 600)
    left = np.where(rng.random(600) < 0.3, np.nan, admitted + rng.poisson(6, 600))
    imp = fcs.mice(pd.DataFrame({"admitted": admitted, "left": left}), seed=rng, maxit=1, n_jobs=1)
    outcomes = {"mean": "I(left - admitted)", "variance": "I((left - admitted - 6)^2)"}
    return {k: _intervals(imp, fcs.lm(f"{y} ~ 1"))["(Intercept)"] for k, y in outcomes.items()}


def _weighted(is_smooth: bool, rng: np.random.Generator) -> dict[str, Interval]:
    """The weights hold a cause of y that is no column. The weighted mean of y is 0."""
    n = 2 * ROWS
    x, cause = rng.normal(size=(2, n))
    if is_smooth:
        weights, effect = np.exp(0.6 * cause), 0.5 * (cause - 0.6)
    else:
        weights, effect = np.where(cause > 0, 1.0, 9.0), (cause > 0) - 0.1
    y = np.where(rng.random(n) < 0.4, np.nan, 0.5 * x + effect + rng.normal(size=n))
    model = fcs.lm("y ~ x", weights=weights, robust=True)
    return _pooled(rng, pd.DataFrame({"x": x, "y": y}), model, weights=weights, maxit=1)


_RUNS = [
    *(
        (f"Missing together: {name}", {"(Intercept)": 70.0, "x": 6.0}, partial(_together, copies))
        for name, copies in COPIES.items()
    ),
    *(
        (f"Constant where y is observed: {name}", {"(Intercept)": 0.0, "x": 1.0}, run)
        for name, run in [
            ("a rare flag", partial(_flagged, False)),
            ("an indicator of its gaps", partial(_flagged, True)),
        ]
    ),
    ("Distant donors: discharge given admission", {"mean": 6.0, "variance": 6.0}, _stays),
    ("Sampling weights of 1 and 9", {"(Intercept)": 0.0, "x": 0.5}, partial(_weighted, False)),
    ("Sampling weights, log-normal", {"(Intercept)": 0.0, "x": 0.5}, partial(_weighted, True)),
]
TRIALS = [Trial(ESTIMATOR, name, True, truth, run) for name, truth, run in _RUNS]
