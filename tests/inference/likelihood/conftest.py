import json

import numpy as np
import pandas as pd
import pytest
from support import paths

FIXTURES = paths.FIXTURES / "likelihood"


@pytest.fixture(scope="session")
def reference():
    return json.loads((FIXTURES / "reference.json").read_text())


@pytest.fixture
def curved():
    return pd.read_csv(FIXTURES / "curved.csv")


@pytest.fixture
def base():
    """y = x + z/2 + noise, with gaps in y and x, and a complete category g."""
    rng = np.random.default_rng(3)
    x, z, noise = rng.normal(size=(3, 200))
    table = pd.DataFrame({"y": x + z / 2 + noise / 2, "x": x, "z": z})
    table.loc[rng.random(200) < 0.3, "y"] = np.nan
    table.loc[rng.random(200) < 0.2, "x"] = np.nan
    return table.assign(g=pd.Categorical(rng.choice(list("abc"), 200)))
