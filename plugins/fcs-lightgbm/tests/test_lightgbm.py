import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fcs


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    x, z, noise = rng.standard_normal((3, 2000))
    level = np.array(list("abc"))[(x > 0).astype(int) + (z > 0)]
    full = pd.DataFrame({"x": x, "z": z, "y": x * z + 0.3 * noise, "level": level})
    full["same"] = pd.array((x > 0) == (z > 0), dtype="boolean")
    gaps = rng.random(full.shape) < [0, 0, 0.3, 0.3, 0.3]
    return full, full.mask(gaps)


def test_it_is_installed_and_conforms():
    assert fcs.list_methods().loc["lightgbm", "plugin"].startswith("fcs-lightgbm")
    assert "proper" in fcs.testing.check_method("lightgbm")


def test_it_recovers_interactions_of_every_kind_in_silence(tables, capfd):
    full, data = tables
    imp = fcs.mice(data, 2, "lightgbm", maxit=2, seed=1, print_flag=False)
    assert imp.imp["y"].corrwith(full["y"]).min() > 0.8
    for label in ("level", "same"):
        drawn = imp.imp[label][1]
        assert (drawn == full[label][drawn.index]).mean() > 0.93
    assert imp.complete(1).dtypes.equals(data.dtypes)
    assert capfd.readouterr() == ("", "")


def test_options_reach_lightgbm(tables):
    full, data = tables
    no_splits = {"min_gain_to_split": 1e9}
    usual, flat = (
        fcs.mice(data[["x", "z", "y"]], 1, "lightgbm", maxit=1, seed=1, lightgbm_params=given)
        for given in (None, no_splits)
    )
    assert flat.imp["y"][1].corr(full["y"]) < usual.imp["y"][1].corr(full["y"]) - 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0},
        {"num_leaves": 1},
        {"lightgbm_params": {"num_threads": 4}},
        {"donors": 0},
    ],
)
def test_bad_options_are_refused(tables, options):
    with pytest.raises(fcs.FcsValueError, match=next(iter(options))):
        fcs.mice(tables[1], method="lightgbm", **options)


def test_loading_does_not_import_lightgbm():
    script = "import sys, fcs; fcs.list_methods(); sys.exit('lightgbm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
