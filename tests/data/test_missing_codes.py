"""Numbers such as -99 that stand for a missing value."""

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs.data.columns import missing_codes


def ages(code, n=500, dtype=float):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=n), "age": rng.integers(20, 30, n).astype(float)})
    data.loc[1:40, "age"], data.loc[41:140, "age"] = code, np.nan
    return data.astype({"age": dtype})


@pytest.mark.parametrize(
    ("code", "dtype"), [(-99, float), (999, "Int64"), (-99.9, "float32"), (98, "category")]
)
def test_a_code_is_named_with_its_cure(code, dtype):
    message = rf"'age' holds {code} in 40 rows, beside 20 to 29.*isin\(\[{code}\]\)"
    with pytest.warns(fcs.FcsWarning, match=message) as caught:
        imp = fcs.mice(ages(code, dtype=dtype), m=1, maxit=0, seed=1)
    assert len(caught) == 1
    assert "missing code" in set(imp.logged_events.meth)


def test_a_code_in_a_complete_predictor_is_named():
    data = ages(-9).dropna()
    with pytest.warns(fcs.FcsWarning, match="'age' holds -9 in 40 rows"):
        fcs.mice(data.assign(x=data.x.mask(data.index % 7 == 0)), m=1, maxit=0, seed=1)


def test_one_code_in_a_long_column_is_found():
    values = np.random.default_rng(1).integers(1, 6, 100_000).astype(float)
    values[[1, 2, 3]] = 99, 98, np.nan
    assert [(code.text, code.n_cells) for code in missing_codes(values)] == [("98", 1), ("99", 1)]


@pytest.mark.parametrize(
    "values",
    [
        [*range(187, 470, 4), *[666] * 132, 711],
        [92, 95, 99] * 50,
        [-1, *range(2, 75)],
        [9, 9, 28, 42],
        [-1, 0, 1] * 9,
        [*range(100), 99, 99, 99],
        [0.5, 20.0, 99.9, 99.9, 99.9],
    ],
)
def test_real_values_that_look_like_codes(values):
    assert missing_codes(np.array(values, float)) == []


@pytest.mark.parametrize(("low", "high"), [(0, 10), (-9, 10), (0, 100_000)])
def test_a_long_ordinary_column_is_not_sorted(low, high, monkeypatch):
    sizes, unique = [0], np.unique
    monkeypatch.setattr(np, "unique", lambda x, **more: sizes.append(len(x)) or unique(x, **more))
    assert missing_codes(np.random.default_rng(1).integers(low, high, 200_000) * 1.0) == []
    assert max(sizes) < 2100
