"""Imputing, analysing and pooling samples, and adding up how the intervals did."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

import fcs
from benchmarks.validity.analyses import Tables
from benchmarks.validity.candidate import ResampledPmm
from benchmarks.validity.scenarios import Scenario
from fcs.pooling.rules import RUBIN

M = 5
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
        return Tally(*np.add(astuple(self), astuple(other)).tolist())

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


def _frame(scenario: Scenario, table: Tables) -> pd.DataFrame:
    columns: dict[str, Any] = dict(table)
    for name, (levels, ordered) in scenario.population.categories.items():
        codes = np.nan_to_num(table[name], nan=-1).astype(int)
        columns[name] = pd.Categorical.from_codes(codes, range(levels), ordered)
    return pd.DataFrame(columns)


def impute(scenario: Scenario, replication: int, method: Any, **options: Any) -> fcs.Mids:
    """Impute one sample by a method's name or a `Method`, or with "default" by the dtypes."""
    data = _frame(scenario, scenario.sample(replication)[1])
    if method != "default":
        options["method"] = {"y": ResampledPmm() if method == "candidate" else method}
    if "cluster" in data:
        options["predictor_matrix"] = fcs.make_predictor_matrix(data)
        options["predictor_matrix"].loc["y", "cluster"] = -2
    options |= {"m": M, "maxit": iterations(scenario), "n_jobs": 1, "print_flag": False}
    with warnings.catch_warnings(action="ignore", category=fcs.FcsWarning):
        return fcs.mice(data, seed=replication, **options)


def _completed(scenario: Scenario, imp: fcs.Mids) -> Tables:
    tables = {name: np.tile(column.to_numpy(float), (M, 1)) for name, column in imp.data.items()}
    for name in scenario.population.incomplete:
        tables[name][:, np.isnan(tables[name][0])] = imp.imp[name].to_numpy(float).T
    return tables


def intervals(scenario: Scenario, samples: Iterable[Tables]) -> dict[str, Tally]:
    """Pool each sample's m completed tables by Rubin's rules, and tally each estimand."""
    analyses = scenario.population.analyses
    fits = [[analyse(tables) for analyse in analyses.values()] for tables in samples]
    tallies = {}
    for name, of_one in zip(analyses, zip(*fits, strict=True), strict=True):
        estimates, variances, dfcom = (np.array(part).T for part in zip(*of_one, strict=True))
        pooled = RUBIN.combine(estimates, variances, dfcom)
        error, (low, high) = pooled.qbar - scenario.population.truth[name], pooled.limits(0.95)
        covered = np.abs(error) <= (high - low) / 2
        tallies[name] = Tally(len(error), *np.sum([covered, error, error**2, high - low], axis=1))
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
    runs = (impute(scenario, k, method, **options) for k in replications)
    if scenario.kind == "null":
        return _tests(runs)
    return intervals(scenario, (_completed(scenario, imp) for imp in runs))


def run_complete(scenario: Scenario, replications: range) -> dict[str, Tally]:
    """Tally the analysis before deletion: Rubin's rules for two equal tables."""
    samples = (scenario.sample(k)[0] for k in replications)
    doubled = ({name: np.tile(column, (2, 1)) for name, column in one.items()} for one in samples)
    return intervals(scenario, doubled)
