import json

import pandas as pd
import pytest
from support import paths

FOLDER = paths.FIXTURES / "estimation"


@pytest.fixture
def data():
    return pd.read_csv(FOLDER / "data.csv")


@pytest.fixture(scope="session")
def reference():
    return json.loads((FOLDER / "reference.json").read_text(encoding="utf-8"))
