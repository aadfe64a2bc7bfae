import json
from pathlib import Path

import pandas as pd
import pytest

import fcs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "missingness"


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
