"""A check for each ability that a method may declare."""

import dataclasses

import numpy as np
import pandas as pd

from fcs.testing.trial import N_CLUSTERS, Trial, require

# Of the variance that theory gives. Proper methods show about 1, and others about 0.
_LEAST_UNCERTAINTY = 0.15
_LEAST_NOISE = 0.4


def _design(trial: Trial, table: pd.DataFrame) -> np.ndarray:
    used = ["x", "z"] if trial.method.uses_predictors else []
    return np.column_stack([np.ones(len(table)), table[used]])


def _regress(design: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and residuals of (..., rows) values."""
    coefficients = values @ np.linalg.pinv(design).T
    return coefficients, values - coefficients @ design.T


def proper(trial: Trial) -> None:
    """With few rows observed and many imputed, the chains must disagree as the posterior does.

    The imputations of each chain are regressed on the predictors, in two halves. Noise is
    independent between the halves, so what they share across chains is the draw of parameters.
    """
    n, m = 60, 40
    # Chances near 0 or 1 vary less than the linear theory below expects.
    table = trial.table(n + 1200, strength=1.0 if trial.kind == "numeric" else 0.45)
    design = _design(trial, table)
    variance = _regress(design, trial.truth(table))[1].var(axis=1)
    drawn = trial.draws(table, n, m)
    halves = [_regress(design[n:][half], drawn[:, :, half]) for half in np.s_[:600, 600:]]
    first, second = (own - own.mean(axis=1, keepdims=True) for own, _ in halves)
    shared = (first * second).sum(axis=1) / (m - 1) / (variance[:, None] / n)
    parts = {"mean": shared[:, :1], "slopes": shared[:, 1:]}
    for name, ratios in parts.items():
        if ratios.size:
            least = ratios.mean(axis=1).min()
            require(
                least > _LEAST_UNCERTAINTY,
                f"Its chains show {max(least, 0):.0%} of the uncertainty about the {name} that "
                f"{n} rows leave. Draw the parameters in fit, or fit to a bootstrap sample.",
            )
    noise = (halves[0][1].var(axis=(1, 2)) / variance).min()
    require(noise > _LEAST_NOISE, f"Its imputations have {noise:.0%} of the residual variance.")


def multivariate(trial: Trial) -> None:
    table = trial.table(500)
    design = _design(trial, table)[200:]
    true, drawn = (
        np.corrcoef(_regress(design, values)[1].reshape(2, -1))[0, 1]
        for values in (trial.truth(table)[:, 200:], trial.draws(table, 200, 2))
    )
    require(
        drawn > true / 2 - 0.1,
        f"The residuals of a block's columns correlate at {true:.2f}, but those of their "
        f"imputations at {drawn:.2f}.",
    )


def cluster_level(trial: Trial) -> None:
    require(trial.is_multilevel, "It must also declare 'multilevel', or it gets no clusters.")
    trial = dataclasses.replace(trial, per_cluster=True)
    drawn = trial.drawn(trial.run(trial.table(80), 50, 2))
    same = np.array_equal(drawn[:, :, ::2], drawn[:, :, 1::2])
    require(same, "Rows of one cluster got different values.")


def multilevel(trial: Trial) -> None:
    if trial.per_cluster:
        cluster_level(trial)
        return
    is_high = np.arange(500) % N_CLUSTERS % 2 == 1
    table = trial.table(500, shift=np.where(is_high, 1.0, -1.0))
    drawn, high = trial.draws(table, 300, 4), is_high[300:]
    gap = drawn[:, :, high].mean() - drawn[:, :, ~high].mean()
    _require_gap(trial, table, is_high, gap, "clusters")


def weights(trial: Trial) -> None:
    """Two unmarked populations are mixed, and the weights favour first one and then the other."""
    is_high = np.arange(500) // N_CLUSTERS % 2 == 1
    table = trial.table(500, shift=np.where(is_high, 1.0, -1.0))
    high, low = (
        trial.draws(table.assign(weight=np.where(heavy, 30, 1)), 300, 3, weights="weight").mean()
        for heavy in (is_high, ~is_high)
    )
    _require_gap(trial, table, is_high, high - low, "populations that the weights select")


def _require_gap(
    trial: Trial, table: pd.DataFrame, is_high: np.ndarray, gap: float, between: str
) -> None:
    truth = trial.truth(table)
    share = gap / (truth[:, is_high].mean() - truth[:, ~is_high].mean())
    require(share > 0.5, f"It reproduces {max(share, 0):.0%} of the gap between {between}.")


def bounds(trial: Trial) -> None:
    if trial.kind != "numeric":
        return
    table = trial.table(200)
    low, middle, high = np.quantile(table["y"], [0.1, 0.4, 0.8], method="lower")
    table["limit"] = np.where(np.arange(200) % 2, low, middle)
    drawn = trial.draws(table, 120, 2, bounds={"y": ("limit", float(high))})[0]
    outside = (drawn < table["limit"].to_numpy()[120:]) | (drawn > high)
    require(not outside.any(), f"{outside.mean():.0%} of its imputations lie outside their bounds.")


def new_rows(trial: Trial) -> None:
    """Rows must be imputed alike, whichever others are imputed beside them."""
    table = trial.table(600)
    is_kept = (np.arange(600) < 150) | (table["x"] > 0.5).to_numpy()
    together = trial.draws(table, 150, 6)[:, :, is_kept[150:]]
    alone = trial.draws(table[is_kept].reset_index(drop=True), 150, 6)
    moved = abs(together.mean() - alone.mean()) / trial.truth(table).std()
    require(
        moved < 0.25,
        f"Imputations moved by {moved:.2f} standard deviations when other recipients were left "
        "out. Take every statistic from the training rows, in fit.",
    )
