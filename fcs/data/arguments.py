"""The types and checks of arguments that several public functions take.

Each check takes a name, then the value.
"""

import os
from collections.abc import Collection, Hashable, Sequence
from numbers import Integral, Real
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fcs.errors import FcsTypeError, FcsValueError, suggestion


class ForeignTable(Protocol):
    """A Polars, Arrow or Dask table. None of these libraries need be installed."""

    @property
    def columns(self) -> Any: ...


TableLike: TypeAlias = pd.DataFrame | np.ndarray | ForeignTable
"""A pandas, Polars or Arrow table, or a 2-D array."""

Columns: TypeAlias = Hashable | Sequence[Hashable] | pd.Index
"""The label of one column, or several labels."""

RowValues: TypeAlias = pd.Series | ArrayLike
"""One value for each row."""

Seed: TypeAlias = int | np.random.Generator | None
"""A whole number makes the result repeatable; with None it differs at each call."""

FilePath: TypeAlias = str | os.PathLike[str]


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise unless the option or argument `name` is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise FcsValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_share(name: str, value: object, most: float = 1) -> None:
    """Raise unless `value` is a number from 0 to `most`, both included."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise FcsValueError(f"{name} must be a number from 0 to {most}, not {value!r}.")


def check_level(name: str, value: object) -> None:
    """Raise unless `value` is strictly between 0 and 1, as a confidence level must be."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise FcsValueError(f"{name} must lie between 0 and 1, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless `value` is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise FcsValueError(f"{name} cannot be {value!r}. {suggestion(value, choices)}")


def check_flag(name: str, value: object) -> None:
    """Raise unless `value` is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise FcsTypeError(f"{name} must be True or False, not {value!r}.")


def as_floats(name: str, values: Any) -> np.ndarray:
    """Return a float64 copy of `values`, with NaN for pandas' missing values."""
    try:
        if isinstance(
            values, pd.DataFrame | pd.Series | pd.Index | pd.api.extensions.ExtensionArray
        ):
            values = values.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
        return np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise FcsTypeError(
            f"{name} must hold numbers only, in rows of one length: {error}"
        ) from None


def as_generator(seed: Any) -> np.random.Generator:
    """Return the random generator for a `seed` argument."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise FcsValueError(f"seed must be None or a whole number from 0, not {seed!r}.") from None
