"""Trials of ten randomised clusters. The arm has no effect, so a test's size is 1 − coverage."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import fcs
from benchmarks.validity.estimators import Interval, Trial

EQUAL, UNEQUAL = (20,) * 5, (8, 12, 16, 24, 40)
NULL = {"arm": 0.0}
_DIVERGED = 100  # An interval's width; the usual one is near 2.


class Design(NamedTuple):
    """The `sizes` of each arm's clusters, the SD of their effects, and the incomplete column."""

    sizes: tuple[int, ...] = EQUAL
    spread: float = 0.5
    incomplete: str | None = "x"


def _sample(design: Design, outcome: str, rng: np.random.Generator) -> pd.DataFrame:
    g = np.repeat(np.arange(10), np.repeat(design.sizes, 2))
    x = rng.normal(size=len(g))
    score = x / 2 + design.spread * rng.normal(size=10)[g]
    table = pd.DataFrame({"g": g, "arm": g % 2, "x": x})
    if outcome == "normal":
        return table.assign(y=score + rng.normal(size=len(g)))
    if outcome == "time":
        event, end = rng.exponential(np.exp(-score)), rng.exponential(3, len(g))
        return table.assign(time=np.minimum(event, end), y=1 * (event < end))
    cuts = {"binary": [0], "three levels": [-0.7, 0.7]}[outcome]
    return table.assign(y=np.digitize(score + rng.logistic(size=len(g)), cuts))


def _imputed(table: pd.DataFrame, column: str, rng: np.random.Generator) -> fcs.Mids:
    """Lose a quarter of `column`. The outcome is imputed with the clusters, the covariate not."""
    table[column] = table[column].mask(rng.random(len(table)) < 0.25)
    predictors = fcs.make_predictor_matrix(table)
    predictors.loc[column, "g"] = -2 if column == "y" else 0
    options: dict[str, Any] = {"maxit": 1, "seed": rng, "n_jobs": 1, "print_flag": False}
    method = {column: "2l.pan" if column == "y" else "norm"}
    return fcs.mice(table, 5, method, predictor_matrix=predictors, **options)


def _run(
    model: Callable[[pd.DataFrame], Any], outcome: str, design: Design, rng: np.random.Generator
) -> Mapping[str, Interval]:
    table = _sample(design, outcome, rng)
    with warnings.catch_warnings(action="ignore"):
        if design.incomplete is None:
            fit = model(table)
        else:
            fit = _imputed(table, design.incomplete, rng).with_(model).pool()
    summary = fit.summary(conf_int=True)[["estimate", "conf.low", "conf.high"]]
    estimate, low, high = summary[summary.index.get_level_values(-1) == "arm"].iloc[-1]
    if not high - low < _DIVERGED:
        raise fcs.FcsValueError("A fit diverged, as GEE and MixedLM now and then do.")
    return {"arm": (estimate, low, high)}


def _statsmodels(name: str, table: pd.DataFrame) -> Any:
    import statsmodels.api as sm

    y, x, g = table["y"], table[["arm", "x"]].assign(const=1.0), table["g"]
    if name == "GEE":
        structure = sm.cov_struct.Exchangeable()
        return sm.GEE(y, x, g, family=sm.families.Binomial(), cov_struct=structure).fit()
    if name == "MNLogit":
        return sm.MNLogit(y, x).fit(disp=0, cov_type="cluster", cov_kwds={"groups": g})
    if name == "PHReg":
        return sm.PHReg(table["time"], table[["arm", "x"]], y).fit(groups=g)
    return sm.MixedLM(y, x, g).fit()


def _lifelines(table: pd.DataFrame) -> Any:
    from lifelines import CoxPHFitter

    return CoxPHFitter().fit(table, "time", "y", cluster_col="g")


_DESIGNS = {
    "ten equal clusters": Design(),
    "ten clusters of 8 to 40": Design(UNEQUAL),
    "ten equal clusters that differ little": Design(spread=0.2),
    "ten equal clusters, outcome imputed": Design(incomplete="y"),
    "ten equal clusters, nothing missing": Design(incomplete=None),
}
_OTHERS: dict[str, tuple[Any, str, int]] = {
    "lm, clustered": (fcs.lm("y ~ arm + x", cluster="g"), "normal", 2000),
    "glm, clustered": (fcs.glm("y ~ arm + x", "binomial", cluster="g"), "binary", 2000),
    "coxph, clustered": (fcs.coxph("Surv(time, y) ~ arm + x", cluster="g"), "time", 2000),
    "GEE, clustered": (partial(_statsmodels, "GEE"), "binary", 2000),
    "MNLogit, clustered": (partial(_statsmodels, "MNLogit"), "three levels", 2000),
    "PHReg, clustered": (partial(_statsmodels, "PHReg"), "time", 500),
    "MixedLM, clustered": (partial(_statsmodels, "MixedLM"), "normal", 500),
    "CoxPHFitter, clustered": (_lifelines, "time", 500),
}
_LMER = fcs.lmer("y ~ arm + x + (1 | g)")
TRIALS = [
    *(Trial("lmer", k, True, NULL, partial(_run, _LMER, "normal", v)) for k, v in _DESIGNS.items()),
    # A plain sandwich is too small where a few large clusters dominate.
    *(
        Trial(name, scenario, holds, NULL, partial(_run, model, outcome, design), count)
        for name, (model, outcome, count) in _OTHERS.items()
        for scenario, design in list(_DESIGNS.items())[:2]
        for holds in [design.sizes == EQUAL or name.startswith("MixedLM")]
    ),
]
