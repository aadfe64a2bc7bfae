"""Imputing, analysing and pooling samples, and adding up how the intervals did."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from operator import add
from typing import Any, Self

import numpy as np
import pandas as pd

import fcs
from benchmarks.validity.analyses import Tables
from benchmarks.validity.scenarios import Scenario
from fcs.inference.pooling.rules import RUBIN

M = 5
_STACKED_ROWS = 4000
TESTS: dict[str, Any] = {"D1": fcs.D1, "D2": fcs.D2, "D3": fcs.D3}


@dataclass(frozen=True)
class Tally:
    """Sums over replications, so that more can be added. A test covers when it does not reject."""

    count: float = 0
    covered: float = 0
    error: float = 0
    squared_error: float = 0
    width: float = 0

    def __add__(self, other: Self) -> "Tally":
        return Tally(*map(add, vars(self).values(), vars(other).values()))

    @property
    def coverage(self) -> float:
        return self.covered / self.count

    @property
    def bias(self) -> float:
        """The mean error, in standard deviations of the estimate."""
        mean = self.error / self.count
        variance = self.squared_error / self.count - mean**2
        return mean / np.sqrt(variance) if variance > 0 else 0.0


def iterations(scenario: Scenario) -> int:
    """With one incomplete column, the first iteration is already a draw from the target."""
    return 1 if len(scenario.population.incomplete) == 1 else 5


@cache
def _dtype(levels: int, ordered: bool) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(range(levels), ordered)


def _frame(scenario: Scenario, table: Tables) -> pd.DataFrame:
    columns: dict[str, Any] = dict(table)
    for name, (levels, ordered) in scenario.population.categories.items():
        codes = np.nan_to_num(table[name], nan=-1).astype(int)
        columns[name] = pd.Categorical.from_codes(codes, dtype=_dtype(levels, ordered))
    return pd.DataFrame(columns, copy=False)


def impute(scenario: Scenario, table: Tables, seed: int, method: Any, **options: Any) -> fcs.Mids:
    """Impute one sample by a method's name or a `Method`, or with "default" by the dtypes."""
    data = _frame(scenario, table)
    if method != "default":
        options["method"] = {"y": method}
    if "cluster" in data:
        options["predictor_matrix"] = fcs.make_predictor_matrix(data)
        options["predictor_matrix"].loc["y", "cluster"] = -2
    options |= {"m": M, "maxit": iterations(scenario), "n_jobs": 1, "print_flag": False}
    with warnings.catch_warnings(action="ignore", category=fcs.FcsWarning):
        return fcs.mice(data, seed=seed, **options)


def _completed(scenario: Scenario, replication: int, method: Any, **options: Any) -> Tables:
    """The m completed tables, read from the run's record: frames would cost as much as the run."""
    table = scenario.sample(replication)[1]
    imputed = impute(scenario, table, replication, method, **options)._record.imputed
    tables = {name: column[None].repeat(M, axis=0) for name, column in table.items()}
    for name in imputed.keys() & tables.keys():
        cells = imputed[name]
        tables[name][:, cells.rows] = [getattr(one, "codes", one) for one in cells.values]
    return tables


def tally_of(error: np.ndarray, low: np.ndarray, high: np.ndarray) -> Tally:
    """Tally estimates and limits from which the truth has been taken."""
    covered = (low <= 0) & (high >= 0)
    return Tally(len(error), *np.sum([covered, error, error**2, high - low], axis=1).tolist())


def intervals(scenario: Scenario, samples: Iterable[Tables]) -> dict[str, Tally]:
    """Pool each sample's m completed tables by Rubin's rules, and tally each estimand."""
    population, samples = scenario.population, iter(samples)
    tallies: dict[str, Tally] = {}
    while some := list(islice(samples, max(_STACKED_ROWS // scenario.rows, 1))):
        stacked = {name: np.concatenate([one[name] for one in some]) for name in some[0]}
        for name, analyse in population.analyses.items():
            *fits, dfcom = analyse(stacked)
            estimates, variances = (part.reshape(len(some), -1).T for part in fits)
            pooled = RUBIN.combine(estimates, variances, np.full(len(some), dfcom))
            errors = np.array([pooled.qbar, *pooled.limits(0.95)]) - population.truth[name]
            tallies[name] = tallies.get(name, Tally()) + tally_of(*errors)
    return tallies


def _tests(runs: Iterator[fcs.Mids]) -> dict[str, Tally]:
    tallies = dict.fromkeys(TESTS, Tally())
    models = fcs.lm("y ~ x + z1 + z2 + z3"), fcs.lm("y ~ x")
    for imp in runs:
        fits = [fcs.with_(imp, model) for model in models]
        with warnings.catch_warnings(action="ignore", category=fcs.FcsWarning):
            for name, test in TESTS.items():
                tallies[name] += Tally(1, test(*fits).p_value >= 0.05)
    return tallies


def run(scenario: Scenario, replications: range, method: Any, **options: Any) -> dict[str, Tally]:
    """Tally the given replications of one method of fcs in one scenario."""
    if scenario.kind == "null":
        return _tests(impute(scenario, scenario.sample(k)[1], k, method) for k in replications)
    return intervals(scenario, (_completed(scenario, k, method, **options) for k in replications))


def run_complete(scenario: Scenario, replications: range) -> dict[str, Tally]:
    """Tally the analysis before deletion: Rubin's rules for two equal tables."""
    samples = (scenario.sample(k)[0] for k in replications)
    doubled = ({name: np.tile(column, (2, 1)) for name, column in one.items()} for one in samples)
    return intervals(scenario, doubled)
