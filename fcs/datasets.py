"""Small published tables for examples and tests."""

from importlib import resources
from typing import Any, NamedTuple

import pandas as pd

from fcs.errors import FcsValueError, suggestion


class _Dataset(NamedTuple):
    credit: str
    dtypes: dict[str, Any]


_SCHAFER = (
    "Schafer, J. L. (1997). Analysis of Incomplete Multivariate Data, table 6.14. Chapman & Hall. "
    "From the US National Health and Nutrition Examination Survey."
)
_DATASETS = {
    "nhanes": _Dataset(_SCHAFER, {}),
    "nhanes2": _Dataset(
        _SCHAFER,
        {
            "age": pd.CategoricalDtype(["20-39", "40-59", "60-99"]),
            "hyp": pd.CategoricalDtype(["no", "yes"]),
        },
    ),
    "airquality": _Dataset(
        "New York State Department of Conservation (ozone) and US National Weather Service, May "
        "to September 1973; in Chambers, Cleveland, Kleiner and Tukey (1983). Graphical Methods "
        "for Data Analysis. Wadsworth.",
        {},
    ),
    "whiteside": _Dataset(
        "Derek Whiteside, UK Building Research Station; in Hand, Daly, McConway, Lunn and "
        "Ostrowski (1993). A Handbook of Small Data Sets. Chapman & Hall.",
        {"Insul": pd.CategoricalDtype(["Before", "After"])},
    ),
}


def _dataset(name: str) -> _Dataset:
    if name not in _DATASETS:
        raise FcsValueError(f"There is no data set {name!r}. {suggestion(name, _DATASETS)}")
    return _DATASETS[name]


def load(name: str) -> pd.DataFrame:
    """Return nhanes, nhanes2, airquality or whiteside, with R's column names and levels."""
    dtypes = _dataset(name).dtypes
    with resources.files("fcs.data").joinpath(f"examples/{name}.csv").open("rb") as file:
        return pd.read_csv(file, dtype=dtypes)


def credit(name: str) -> str:
    """Return who collected and published a data set."""
    return _dataset(name).credit
