"""Whether fcs and R give the same pooled figures on real data, within Monte Carlo error."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from benchmarks import report, tools
from benchmarks.exchange import levels
from benchmarks.run import Result, Run
from benchmarks.scores import least_squares
from benchmarks.sessions import Session

MODELS = {
    "boys": {"hc": ["age", "hgt", "wgt", "reg"], "tv": ["age", "bmi", "gen"]},
    "airquality": {"Ozone": ["Solar.R", "Wind", "Temp"]},
}
HEADER = [
    *["Data", "Figure", "fcs", "R mice", "Difference", "Ratio of SDs"],
    *["R, plain polr", "Difference"],
]
PLAIN_POLR = "defaultMethod=c('pmm', 'logreg', 'polyreg', 'plain.polr')"


def _terms(data: pd.DataFrame, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return a completed column itself, or an indicator for each of its levels."""
    column = values[:, data.columns.get_loc(name)]
    indicators = {f"{name} = {level}": column == k for k, level in enumerate(levels(data[name]))}
    return indicators or {name: column}


def figures(data: pd.DataFrame, models: dict[str, list[str]], values: np.ndarray) -> Result:
    """Return one completed table's means, shares and coefficients."""
    terms = {name: list(_terms(data, name, values).items()) for name in data}
    found: Result = {}
    for name in data.columns[data.isna().any()]:
        kind = "Share of" if levels(data[name]) else "Mean of"
        found |= {f"{kind} {term}": column.mean() for term, column in terms[name]}
    for outcome, predictors in models.items():
        x = dict(term for name in predictors for term in terms[name][1:] or terms[name])
        slopes, _ = least_squares(terms[outcome][0][1], np.column_stack(list(x.values())))
        labels = [f"Model of {outcome}: {term}" for term in ["intercept", *x]]
        found |= dict(zip(labels, slopes, strict=True))
    return found


def _measure(run: Run, name: str, m: int, code: str, session: Session) -> Result:
    data = tools.r_table(name, run.folder)
    tools.load(session, data, run.folder)
    session.run(tools.impute(m, 2 if run.quick else 5, code))
    tables = tools.completed(session, data, run.folder)
    return pd.DataFrame([figures(data, MODELS[name], table) for table in tables]).to_dict("list")


def difference(ours: list[float], theirs: list[float]) -> float:
    """Return the difference of two means of independent draws, in its standard errors."""
    variance = sum(np.var(draws, ddof=1) / len(draws) for draws in (ours, theirs))
    return float((np.mean(ours) - np.mean(theirs)) / np.sqrt(variance)) if variance else np.nan


def _against(ours: list[float], theirs: list[float]) -> list[str]:
    z = difference(ours, theirs)
    return [f"{np.mean(theirs):.5g}", f"**{z:+.1f}**" if abs(z) > 3 else f"{z:+.1f}"]


def _rows(run: Run, name: str, m: int) -> Iterator[list[str]]:
    def result(tool: str, code: str = "") -> Result:
        case = f"{name}, m = {m}, {MODELS[name]}{code}"
        return run.result(tool, case, partial(_measure, run, name, m, code))

    ours, theirs = result("fcs"), result("R")
    plain = result("R", PLAIN_POLR) if name == "boys" else {}
    for label in ours if theirs else []:
        a, b = ours[label], theirs[label]
        spread = f"{np.std(a) / np.std(b):.2f}" if np.ptp(b) else report.ABSENT
        variant = _against(a, plain[label]) if plain else [report.ABSENT] * 2
        yield [name, label, f"{np.mean(a):.5g}", *_against(a, b), spread, *variant]


def suite(run: Run) -> str:
    m = 4 if run.quick else 200
    rows = [row for name in MODELS for row in _rows(run, name, m)]
    notes = (
        f"Each figure is pooled over {m} imputations by default methods; the models are linear. "
        "Differences from fcs are in Monte Carlo standard errors, and bold past 3. The ratio "
        "divides the between-imputation standard deviation of fcs by that of R."
    )
    return f"{report.table(HEADER, rows)}\n\n{notes}"
