import datetime

import matplotlib
import numpy as np
import pandas as pd
import pytest
from support.cases import mixed, punch, quiet

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    from matplotlib import pyplot

    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def run():
    return quiet(mixed(), m=3, n_jobs=1)


@pytest.fixture(scope="session")
def awkward():
    """A run on labels that markup would misread, and on dtypes that are not plain numbers."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    days = pd.to_timedelta(np.round(100 * x + 30 * rng.normal(size=80)), "D")
    columns = {
        "$a^$ <b>": pd.array(np.round(10 * x + 5 * rng.normal(size=80)), "Int64"),
        "_level": rng.choice(["$x_$", "<i>", "_y"], 80),
        ("when", 1): pd.Timestamp("2020-06-01", tz="Europe/Oslo") + days,
        7: pd.to_timedelta(rng.integers(1, 600, 80), "min"),
        "flag": pd.array(x + rng.normal(size=80) > 0, "boolean"),
        "day": [
            datetime.date(2001, 1, 1) + datetime.timedelta(int(k)) for k in rng.permutation(80)
        ],
    }
    data = pd.concat([punch(pd.Series(c), 0.2, k) for k, c in enumerate(columns.values())], axis=1)
    data.columns = pd.Index(list(columns), tupleize_cols=False)
    return quiet(data.set_axis([f"id{k // 2}" for k in range(80)]), m=2, maxit=4, n_jobs=1)
