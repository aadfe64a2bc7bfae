"""Tables with a known truth, and small assertions, for the sampler's tests."""

import warnings

import numpy as np
import pandas as pd

import fcs


def base(n=200, noise=0.5, seed=0, missing=0.3):
    """x and z normal, y = x + z/2 + noise; returns the table with gaps in y, and the true y."""
    rng = np.random.default_rng(seed)
    x, z, e = rng.normal(size=(3, n))
    truth = pd.Series(x + 0.5 * z + noise * e)
    return pd.DataFrame({"x": x, "z": z, "y": punch(truth, missing, seed)}), truth


def punch(series, share, seed=0):
    """Remove exactly `share` of the values, completely at random."""
    order = np.random.default_rng(seed + 1000).permutation(len(series))
    return series.mask(order < round(share * len(series)))


def mixed(n=300, seed=0, missing=0.15):
    """Correlated columns of every kind, all but `x` with gaps."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    latent = x + rng.normal(size=(5, n))
    frame = pd.DataFrame(
        {
            "x": x,
            "y": latent[0],
            "count": np.round(3 * latent[1]),
            "flag": pd.Categorical(np.where(latent[2] > 0, "yes", "no")),
            "kind": pd.Categorical.from_codes(np.digitize(latent[3], [-1, 0, 1]), list("dacb")),
            "grade": pd.Categorical.from_codes(
                np.digitize(latent[4], [-1, 0.5]), ["low", "mid", "high"], ordered=True
            ),
        }
    )
    for number, label in enumerate(frame.columns[1:]):
        frame[label] = punch(frame[label], missing, seed + number)
    return frame


def unwarned():
    return warnings.catch_warnings(action="ignore", category=fcs.FcsWarning)


def quiet(data, **arguments):
    """Impute, whatever the warnings."""
    with unwarned():
        return fcs.mice(data, **{"seed": 1, "print_flag": False, **arguments})


def accuracy(imp, label, truth):
    """The mean correlation of each imputation with the true values."""
    cells = imp.imp[label].astype(float)
    return np.mean([np.corrcoef(cells[k], truth[cells.index])[0, 1] for k in cells])


def assert_same_chains(first, second, m=None):
    """Assert that the first `m` imputations are identical, bit for bit."""
    for number in range(1, (m or first.m) + 1):
        pd.testing.assert_frame_equal(
            first.complete(number), second.complete(number), check_exact=True
        )


def assert_faithful(imp, data):
    """Assert that all gaps are filled and that nothing else changed."""
    for table in imp:
        assert not table.isna().any(axis=None)
        pd.testing.assert_index_equal(table.index, data.index, exact="equiv")
        pd.testing.assert_index_equal(table.columns, data.columns)
        for label, series in data.items():
            observed = series.notna().to_numpy()
            assert table[label].dtype == series.dtype
            assert table[label][observed].tolist() == series[observed].tolist()
