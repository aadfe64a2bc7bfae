import json

import pandas as pd
import pytest
from support import paths

import fcs

FIXTURES = paths.FIXTURES / "missingness"


@pytest.fixture(scope="session")
def reference():
    return json.loads((FIXTURES / "reference.json").read_text())


@pytest.fixture
def gaps():
    return pd.read_csv(FIXTURES / "gaps.csv")


@pytest.fixture
def imputed(gaps):
    stacked, n = pd.read_csv(FIXTURES / "imputed.csv"), len(gaps)
    return [stacked[:n], stacked[n:]]


@pytest.fixture(params=["nhanes", "nhanes2", "airquality", "gaps"])
def named_table(request, gaps):
    return request.param, gaps if request.param == "gaps" else fcs.datasets.load(request.param)
