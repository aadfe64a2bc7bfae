"""Frames and their arrays, built and edited without changing a dtype.

The second half turns Polars, Arrow and NumPy tables into frames, and back into what they were.
"""

import importlib.util
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fcs.errors import FcsTypeError

_COPIES_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3


def private_copy(data: pd.DataFrame) -> pd.DataFrame:
    """Return a frame that edits of `data` cannot reach, nor its edits `data`."""
    return data.copy(deep=not _COPIES_ON_WRITE)


def with_plain_gaps(data: pd.DataFrame) -> pd.DataFrame:
    """Return `data` with NA for each NaN that a nullable or Arrow column holds as a value."""
    for at, dtype in enumerate(data.dtypes):
        if dtype.kind == "f" and hasattr(dtype, "numpy_dtype"):
            series = data.iloc[:, at]
            hidden = np.isnan(series.to_numpy(dtype=float, na_value=0.0))
            if hidden.any():
                data = data.copy(deep=False)
                data.isetitem(at, series.mask(hidden).array)
    return data


def has_signalling_nan(values: np.ndarray) -> bool:
    """R's NA is one. Arithmetic on it warns, and `np.fmin` does not pass over it."""
    try:
        with np.errstate(all="ignore", invalid="raise"):
            values.sum()
    except FloatingPointError:
        return True
    return False


def with_quiet_nans(values: np.ndarray) -> np.ndarray:
    """Return floats with NumPy's own NaN for a signalling one; they are copied only then."""
    return np.where(np.isnan(values), np.nan, values) if has_signalling_nan(values) else values


def array_of(series: pd.Series) -> Any:
    """The values of `series`: a NumPy array for plain dtypes, and a pandas array for the rest."""
    is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM"
    return series.to_numpy() if is_plain else series.array


def unwrapped(array: Any) -> Any:
    """Take a NumPy array out of the wrapper that `pd.array` puts it in."""
    return np.asarray(array) if type(array) is pd.arrays.NumpyExtensionArray else array


def put(array: Any, positions: np.ndarray, values: Any) -> Any:
    """Return `array`, which the caller owns, with `values` at `positions`."""
    if isinstance(array.dtype, pd.SparseDtype):
        return pd.array(put(np.array(array), positions, np.asarray(values)), dtype=array.dtype)
    array[positions] = values
    return array


def concatenated(arrays: Sequence[Any]) -> Any:
    """Join arrays of one dtype into a new one."""
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.concatenate(arrays)
    first = arrays[0]
    if isinstance(first, pd.Categorical) and all(
        array.categories.equals(first.categories) for array in arrays
    ):
        codes = np.concatenate([array.codes for array in arrays])
        return pd.Categorical.from_codes(codes, dtype=first.dtype, validate=False)
    parts = [pd.Series(array, dtype=array.dtype, copy=False) for array in arrays]
    return array_of(pd.concat(parts, ignore_index=True)).copy()


def frame_of(arrays: Sequence[Any], index: pd.Index, columns: pd.Index) -> pd.DataFrame:
    """Build a frame that takes over `arrays`."""
    # Only a Series keeps pandas from guessing a type for objects.
    parts = [pd.Series(a, index, object, copy=False) if a.dtype == object else a for a in arrays]
    frame = pd.DataFrame(dict(enumerate(parts)), index=index, copy=False)
    frame.columns = columns
    return frame


def stacked(parts: Sequence[pd.Series]) -> pd.Series:
    """Stack columns into one of a common dtype, in which categories stay categories."""
    dtypes = [part.dtype for part in parts]
    categorical = [dtype for dtype in dtypes if isinstance(dtype, pd.CategoricalDtype)]
    if categorical and any(dtype != dtypes[0] for dtype in dtypes):
        widest = max(categorical, key=lambda dtype: len(dtype.categories))
        seen = (value for part in parts for value in part.dropna().unique())
        levels = list(dict.fromkeys([*widest.categories, *seen]))
        ordered = widest.ordered and len(levels) == len(widest.categories)
        parts = [part.astype(pd.CategoricalDtype(levels, ordered)) for part in parts]
    with warnings.catch_warnings():
        # pandas 2 announces that a part with only missing values will count towards the dtype.
        warnings.simplefilter("ignore", FutureWarning)
        return pd.concat(parts, ignore_index=True)


def differs(first: Any, second: Any) -> np.ndarray:
    """Compare two arrays of one dtype; missing values equal each other."""
    missing = np.asarray(pd.isna(first))
    changed = missing != np.asarray(pd.isna(second))
    both = ~(missing | changed)
    if isinstance(first, np.ndarray) and first.dtype != object:
        return changed | (both & (first != second))
    if isinstance(first.dtype, pd.ArrowDtype) and first.dtype.pyarrow_dtype.num_fields:
        # Arrow compares no lists or structs.
        first, second = (np.fromiter(a.tolist(), object, len(a)) for a in (first, second))
    changed[both] = np.asarray(first[both] != second[both], dtype=bool)
    return changed


@dataclass(frozen=True)
class Flavour:
    """The kind of table that the user gave: "pandas", "numpy", "polars" or "arrow".

    For the last two, `schema` is the serialized Arrow schema, `dtypes` names the pandas dtype that
    each of its fields became, and `enums` are the columns that were Polars Enums.
    """

    kind: str = "pandas"
    schema: bytes = b""
    dtypes: tuple[str, ...] = ()
    enums: tuple[str, ...] = ()

    def restore(self, frame: pd.DataFrame, sources: Sequence[Hashable] | None = None) -> Any:
        """Return `frame` as this kind. `sources` are its columns' labels in the data, if others."""
        if self.kind == "pandas":
            return frame
        if self.kind == "numpy":
            return np.array(frame, order="C")
        _need("pyarrow", *["polars"] * (self.kind == "polars"))
        from fcs.data import arrow

        restore = arrow.polars_of if self.kind == "polars" else arrow.table_of
        return restore(frame, list(frame.columns if sources is None else sources), self)


PANDAS = Flavour()


def is_table(data: Any) -> bool:
    """Whether `data` is a pandas, Polars or Arrow table, whose columns have labels."""
    return isinstance(data, pd.DataFrame) or bool(_library(data))


def to_pandas(data: Any) -> tuple[pd.DataFrame, Flavour]:
    """Return a table or a 2-D array as a pandas frame, and the flavour that turns it back.

    A pandas frame is returned itself; any other result shares no writable memory with `data`.
    """
    if isinstance(data, pd.DataFrame):
        return data, PANDAS
    if isinstance(data, np.ndarray) and data.ndim == 2 and not data.dtype.names:
        dtype = object if data.dtype == object else None
        return pd.DataFrame(data, dtype=dtype, copy=True), Flavour("numpy")
    if library := _library(data):
        _need("pyarrow")
        from fcs.data import arrow

        return arrow.read(data, library)
    is_lazy = hasattr(type(data), "collect")
    raise FcsTypeError(
        "The data must be a pandas DataFrame, a Polars or Arrow table or a 2-D array, not "
        f"{type(data).__name__}; {'collect it' if is_lazy else 'wrap it in pd.DataFrame(...)'}."
    )


def _library(data: Any) -> str:
    if data is None or isinstance(data, str | np.ndarray | pd.Series | list | tuple | dict):
        return ""
    from narwhals import dependencies

    if dependencies.is_polars_dataframe(data):
        return "polars"
    return "arrow" if dependencies.is_pyarrow_table(data) else ""


def _need(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise FcsTypeError(
                f"This kind of table needs {package}: pip install {package}. Imputations that "
                "were made from one also complete without it, after .to_pandas()."
            )
