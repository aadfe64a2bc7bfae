"""The simulated table on which R's coxph, lmer, multinom and polr were recorded."""

import pandas as pd
from support.regression_data import FOLDER

import fcs


def table():
    order = pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True)
    return pd.read_csv(FOLDER / "models.csv", dtype={"o": order})


def completed():
    data = table()
    return [data.assign(x=data[f"x{k}"]) for k in (1, 2, 3)]


def specified(case):
    return getattr(fcs, case["model"])(case["formula"], **dict(case["options"]))
