"""Chained equations as a scikit-learn transformer."""

from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fcs.data.arguments import Seed, TableLike
from fcs.data.frames import is_table, to_pandas
from fcs.engine.new_rows import NewRows
from fcs.engine.plan.arguments import PredictorMatrix, items
from fcs.engine.trained import TrainedModels
from fcs.errors import FcsValueError, listed
from fcs.results.imputing import Methods, mice, resolve_seed
from fcs.results.new_rows import check_options, models_of
from fcs.results.running import announce

_POINT_CHAINS = 5
_ARRAY: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


class MiceImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill gaps by chained equations, from models of the training rows alone.

    `transform` gives an array of floats where all training columns are numbers, and otherwise a
    table of the kind given, with its dtypes. Columns come in the order of `fit`.

    Parameters
    ----------
    method, predictor_matrix, maxit, n_jobs
        As in `fcs.mice`. The columns of an array are labelled 0, 1, and so on.
    point
        Whether a gap gets its mean or commonest level, instead of one random draw.
    unseen
        What to do with a level that `fit` never saw: "keep", "error" or "missing".
    options
        A dict of further arguments for `fcs.mice`, such as ``{"bounds": ..., "donors": 10}``.
    random_state
        A whole number makes `fit` and `transform` repeatable; see `Mids.impute`. With None,
        every `transform` draws anew.

    Attributes
    ----------
    mids_
        The training run: one chain, or five for `point`, unless `options` has ``m``.
    """

    def __init__(
        self,
        method: Methods | None = None,
        predictor_matrix: PredictorMatrix | None = None,
        *,
        maxit: int = 5,
        point: bool = False,
        unseen: str = "keep",
        options: dict[str, Any] | None = None,
        random_state: Seed | np.random.RandomState = None,
        n_jobs: int | None = None,
    ) -> None:
        self.method = method
        self.predictor_matrix = predictor_matrix
        self.maxit = maxit
        self.point = point
        self.unseen = unseen
        self.options = options
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: TableLike | ArrayLike, y: object = None) -> Self:
        """Impute `X` and keep the run. `y` is never used, since new rows will not have it."""
        check_options(self.unseen, self.point)
        if is_table(X):
            data = to_pandas(X)[0]
            validate_data(self, data, skip_check_array=True)
        else:
            with np.errstate(invalid="ignore"):  # It sums the values, and R's NA signals.
                data = pd.DataFrame(validate_data(self, X, **_ARRAY))
        self._is_numeric = all(dtype.kind in "fiu" for dtype in data.dtypes)
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31)
        own = {name: getattr(self, name) for name in ("method", "predictor_matrix", "maxit")}
        own |= {"n_jobs": self.n_jobs, "seed": seed}
        options: dict[str, Any] = {"m": _POINT_CHAINS if self.point else 1, "print_flag": False}
        options.update({str(name): value for name, value in items(self.options, "options")})
        if twice := [name for name in options if name in own]:
            raise FcsValueError(f"options holds {listed(twice)}; use MiceImputer's own parameter.")
        self.mids_ = mice(data.astype(float) if self._is_numeric else data, **own, **options)
        models_of(self.mids_, bool(self.point))  # A run that cannot serve new rows fails now.
        return self

    def transform(self, X: TableLike | ArrayLike) -> Any:
        """Return `X` with its gaps filled."""
        if not hasattr(self, "mids_"):
            check_is_fitted(self, "mids_")
        check_options(self.unseen, self.point)
        models = models_of(self.mids_, bool(self.point))
        is_fresh = self.random_state is None and not self.point
        seed = resolve_seed(None) if is_fresh else self.mids_.seed
        frame = self._as_trained(to_pandas(X)[0], models.plan.data.columns) if is_table(X) else None
        labels = X.index if isinstance(X, pd.DataFrame) else None
        if self._is_numeric:
            return self._numbers(models, self._array(X if frame is None else frame), seed, labels)
        if frame is None:
            X = validate_data(self, X, reset=False, dtype=object, ensure_all_finite=False)
        elif labels is not None:
            X = frame
        else:
            X = cast(Any, X).select(list(frame.columns))
        return self.mids_.impute(X, seed=seed, unseen=self.unseen, point=self.point).complete()

    def _as_trained(self, frame: pd.DataFrame, labels: pd.Index) -> pd.DataFrame:
        """Match a frame's columns by label, or by position after a fit to an array."""
        if frame.columns.equals(labels):
            return frame
        if frame.shape[1] == len(labels) and set(frame.columns) == set(labels):
            return frame.reindex(columns=labels)
        validate_data(self, frame, reset=False, skip_check_array=True)
        if not labels.equals(pd.RangeIndex(len(labels))):
            raise FcsValueError(f"X has the columns {listed(frame)}, but fit had {listed(labels)}.")
        return frame.set_axis(labels, axis=1)

    def _array(self, X: Any) -> np.ndarray:
        """Return a copy as floats, sparing scikit-learn's checks where they cannot fail."""
        if isinstance(X, pd.DataFrame):
            if not len(X) or any(dtype.kind not in "fiub" for dtype in X.dtypes):
                return check_array(X.to_numpy(object, copy=True, na_value=np.nan), **_ARRAY)
            return X.to_numpy(float, copy=True, na_value=np.nan)
        is_plain = type(X) is np.ndarray and X.dtype == float and X.size > 0
        has_names = hasattr(self, "feature_names_in_")
        if is_plain and not has_names and X.shape[1:] == (self.n_features_in_,):
            return X.copy()
        with np.errstate(invalid="ignore"):
            return validate_data(self, X, reset=False, copy=True, **_ARRAY)

    def _numbers(
        self, models: TrainedModels, array: np.ndarray, seed: int, labels: pd.Index | None
    ) -> np.ndarray:
        """Fill an array in place, without the cost of a `Mids`."""
        firsts = models.plan.columns
        if np.isfinite(array).all() and not any(column.n_levels for column in firsts):
            return array
        frame = pd.DataFrame(array.T.copy().T, labels, models.plan.data.columns, copy=False)
        series, is_lenient = [one for _, one in frame.items()], self.unseen != "error"
        read = {
            slot: models.rebaser.read(slot, series[slot], unseen_as_missing=is_lenient)
            for slot in models.rebaser.needed
        }
        imputing = NewRows(models, frame, read, seed, labels, keeps_unseen=self.unseen == "keep")
        events = imputing.impute(models.maxit)
        for slot in models.plan.requested:
            rows, cells = imputing.cells(slot)
            if len(rows):
                array[rows, slot] = firsts[slot].decode(cells[0])
        announce(events)
        return array
