"""The simulated table on which R's formulas and regressions were recorded."""

import json

import pandas as pd
from support import paths

FOLDER = paths.FIXTURES / "analysis"


def table():
    dtypes = {
        "a": pd.CategoricalDtype(["west", "east", "north", "south"]),
        "f": pd.CategoricalDtype(["west", "east", "north"]),
        "o": pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True),
    }
    return pd.read_csv(FOLDER / "regression.csv", dtype=dtypes)


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
