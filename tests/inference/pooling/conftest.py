import json

import numpy as np
import pandas as pd
import pytest
from support import paths

FIXTURES = paths.FIXTURES / "pooling"


def completed(name, **levels):
    dtypes = {column: pd.CategoricalDtype(known) for column, known in levels.items()}
    long = pd.read_csv(FIXTURES / name, dtype=dtypes)
    return [rows.drop(columns=".imp").reset_index(drop=True) for _, rows in long.groupby(".imp")]


@pytest.fixture(scope="session")
def trial():
    """Six imputations, by R, of a simulated trial."""
    tables = completed("trial.csv", arm=["a", "b", "c"], grade=["low", "mid", "high"])
    return [table.assign(grade=table["grade"].cat.as_ordered()) for table in tables]


@pytest.fixture(scope="session")
def nhanes2():
    return completed("nhanes2.csv", age=["20-39", "40-59", "60-99"], hyp=["no", "yes"])


@pytest.fixture(scope="session")
def r():
    return json.loads((FIXTURES / "reference.json").read_text())


@pytest.fixture(scope="session")
def equals_r(r):
    """Compare every column of a summary with R's, matching the terms by name if they are R's."""

    def check(table, case, rtol=1e-8, order=None):
        expected = pd.DataFrame({k: np.atleast_1d(v) for k, v in r["pool"][case].items()})
        terms = list(expected.pop("term"))
        if order is None:
            assert list(table.index.get_level_values(-1)) == terms
        else:
            table = table.loc[order]
        assert list(table.columns) == list(expected.columns)
        for name, column in expected.items():
            values = [np.nan if value == "NA" else float(value) for value in column]
            # A p value magnifies the error of its statistic, and B is a difference of estimates.
            loose = 30 if rtol > 1e-8 and name in ("p.value", "b", "riv", "lambda", "fmi") else 1
            np.testing.assert_allclose(
                table[name], values, rtol * loose, atol=rtol * (rtol > 1e-8) / 10, err_msg=name
            )

    return check


@pytest.fixture(scope="session")
def ols():
    """Fit a formula by statsmodels to each table."""
    import statsmodels.formula.api as smf

    import fcs

    return lambda tables, formula: fcs.with_(tables, lambda d: smf.ols(formula, d).fit())
