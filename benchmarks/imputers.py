"""How each Python tool is called. Only `impute` is timed, and each imports only itself."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.exchange import levels, numbers


class Imputer:
    packages: tuple[str, ...]

    def prepare(self, data: pd.DataFrame) -> Any:
        """Put the table in the form that the tool takes."""
        return numbers(data)

    def impute(self, data: Any, m: int, maxit: int, seed: int) -> Any:
        """Make the whole call; with ``maxit=0``, only set it up."""
        raise NotImplementedError

    def completed(self, result: Any) -> Iterable[np.ndarray]:
        return result


class Fcs(Imputer):
    packages = ("fcs-mice", "numba")

    def prepare(self, data: pd.DataFrame) -> Any:
        return data

    def impute(self, data: Any, m: int, maxit: int, seed: int, **options: Any) -> Any:
        import fcs

        options.setdefault("n_jobs", 1)
        with warnings.catch_warnings(action="ignore", category=fcs.FcsWarning):
            return fcs.mice(data, m=m, maxit=maxit, seed=seed, print_flag=False, **options)

    def completed(self, result: Any) -> Iterable[np.ndarray]:
        return (numbers(result.complete(k)) for k in range(1, result.m + 1))


class Pystatistics(Imputer):
    packages = ("pystatistics",)

    def prepare(self, data: pd.DataFrame) -> Any:
        def kind(column: pd.Series) -> str:
            if len(levels(column)) > 2:
                return "ordered" if column.cat.ordered else "categorical"
            return "binary" if levels(column) else "numeric"

        return numbers(data), [kind(column) for _, column in data.items()]

    def impute(self, data: Any, m: int, maxit: int, seed: int) -> Any:
        from pystatistics.mice import MICEDesign, mice

        design = MICEDesign.from_array(data[0], column_kinds=data[1])
        # It refuses a run of no iterations.
        return maxit and mice(design, n_imputations=m, max_iter=maxit, seed=seed, backend="cpu")

    def completed(self, result: Any) -> Iterable[np.ndarray]:
        return result.completed_datasets()


class Statsmodels(Imputer):
    packages = ("statsmodels",)

    def prepare(self, data: pd.DataFrame) -> Any:
        return pd.DataFrame(numbers(data), columns=data.columns.astype(object))

    def impute(self, data: Any, m: int, maxit: int, seed: int) -> Any:
        from statsmodels.imputation.mice import MICEData

        # Its way is one long chain, sampled at intervals.
        chain, tables = MICEData(data, rng=np.random.default_rng(seed)), []
        for _ in range(m):
            chain.update_all(maxit)
            tables.append(chain.data.to_numpy(copy=True))
        return tables


class ScikitLearn(Imputer):
    packages = ("scikit-learn",)

    def impute(self, data: Any, m: int, maxit: int, seed: int) -> Any:
        import sklearn.experimental.enable_iterative_imputer  # noqa: F401
        from sklearn.impute import IterativeImputer

        options = {"sample_posterior": True, "max_iter": maxit, "skip_complete": True}
        chains = [IterativeImputer(random_state=seed + k, **options) for k in range(m)]
        return [chain.fit_transform(data) for chain in chains]


class Miceforest(Imputer):
    packages = ("miceforest", "lightgbm")

    def prepare(self, data: pd.DataFrame) -> Any:
        return data

    def impute(self, data: Any, m: int, maxit: int, seed: int, **options: Any) -> Any:
        from miceforest import ImputationKernel

        kernel = ImputationKernel(data, num_datasets=m, random_state=seed)
        kernel.mice(maxit, num_threads=1)
        return kernel

    def completed(self, result: Any) -> Iterable[np.ndarray]:
        return (numbers(result.complete_data(k)) for k in range(result.num_datasets))


IMPUTERS: dict[str, type[Imputer]] = {
    "fcs": Fcs,
    "pystatistics": Pystatistics,
    "statsmodels": Statsmodels,
    "sklearn": ScikitLearn,
    "miceforest": Miceforest,
}
