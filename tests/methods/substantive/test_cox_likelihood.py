"""SMC-FCS for a Cox model against the maximum of the observed-data likelihood."""

import numpy as np
import pandas as pd
from support import paths

import fcs

DATA = paths.FIXTURES / "substantive" / "data.csv"


def maximum_likelihood(data):
    """EM for x * z with a step baseline, where a missing x lies on a grid and is normal given z."""
    x, z, status = data.sort_values("time")[["x", "z", "status"]].to_numpy().T
    gaps, grid = np.isnan(x), np.linspace(-6, 6, 97)
    row = np.append(np.flatnonzero(~gaps), np.flatnonzero(gaps).repeat(len(grid)))
    x, z = np.append(x[~gaps], np.tile(grid, gaps.sum())), z[row]
    design, beta, logs = np.column_stack([x, z, x * z]), np.zeros(3), -x * x / 2

    def at_risk(values):
        return np.bincount(row, values)[::-1].cumsum()[::-1]

    for _ in range(60):
        weights = np.exp(logs) / np.bincount(row, np.exp(logs))[row]
        residuals = x - np.polyval(np.polyfit(z, x, 1, w=np.sqrt(weights)), z)
        risks = weights * np.exp(design @ beta)
        means = np.column_stack([at_risk(risks * one) / at_risk(risks) for one in design.T])
        hazards = np.cumsum(status / at_risk(risks))[row]
        information = design.T * (risks * hazards) @ design - means.T * status @ means
        beta += np.linalg.solve(information, (weights * status[row]) @ design - status @ means)
        scores, variance = design @ beta, weights @ residuals**2 / len(status)
        logs = status[row] * scores - hazards * np.exp(scores) - residuals**2 / (2 * variance)
    return beta


def test_the_pooled_estimates_are_those_of_maximum_likelihood():
    data = pd.read_csv(DATA)[["x", "z", "time", "status"]]
    model = fcs.coxph("Surv(time, status) ~ x * z")
    imp = fcs.mice(data, m=80, substantive=model, seed=1, n_jobs=1, print_flag=False)
    pooled = fcs.pool(fcs.with_(imp, model)).pooled
    gaps = np.abs(pooled["estimate"] - maximum_likelihood(data))
    assert (gaps < 3 * np.sqrt(pooled["b"] / pooled["m"])).all()
