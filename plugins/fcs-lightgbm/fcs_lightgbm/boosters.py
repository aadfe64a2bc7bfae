"""LightGBM's training API behind `fit` and `predict`, so that scikit-learn is not needed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# fcs runs the chains in parallel, and promises the same result for any number of threads.
_FIXED = {"num_threads": 1, "deterministic": True, "force_col_wise": True, "verbosity": -1}
RESERVED = frozenset({*_FIXED, "objective", "num_class", "seed", "random_state", "n_jobs"})


@dataclass
class _Booster:
    parameters: dict[str, Any]
    n_rounds: int
    random_state: int = 0

    def _train(self, x: np.ndarray, y: np.ndarray, objective: dict[str, Any]) -> None:
        import lightgbm

        parameters = {
            "max_bin": 63,
            "min_data_in_bin": 1,
            "min_data_in_leaf": int(np.clip(len(y) // 10, 1, 20)),
            "lambda_l2": 1.0,
            **self.parameters,
            **objective,
            **_FIXED,
            "seed": self.random_state,
        }
        data = lightgbm.Dataset(x, y, params=parameters)
        self._trees = lightgbm.train(parameters, data, self.n_rounds, keep_training_booster=True)
        self._trees.free_dataset()

    def _output(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._trees.predict(x, num_threads=1))


class Regressor(_Booster):
    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        self._train(x, y, {"objective": "regression"})

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._output(x)


class Classifier(_Booster):
    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        self.classes_, codes = np.unique(y, return_inverse=True)
        many = {"objective": "multiclass", "num_class": len(self.classes_)}
        self._train(x, codes, many if len(self.classes_) > 2 else {"objective": "binary"})

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        chances = self._output(x)
        return chances if chances.ndim == 2 else np.column_stack([1 - chances, chances])
