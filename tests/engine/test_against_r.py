"""Set-up, layouts and the distribution of draws against R's mice."""

import json

import numpy as np
import pandas as pd
import pytest
from support import paths
from support.cases import quiet

import fcs

R = json.loads((paths.FIXTURES / "engine/mice.json").read_text())
BLOCKS = [["bmi", "chl"], "hyp"]


def frame(name):
    return pd.DataFrame(
        R["layouts"][name]["values"], columns=R["layouts"][name]["columns"], dtype=float
    )


@pytest.mark.parametrize("order", R["visits"])
def test_visit_sequences(order):
    imp = fcs.mice(fcs.datasets.load("nhanes"), maxit=0, visit_sequence=order)
    assert imp.visit_sequence == R["visits"][order]


def test_defaults():
    data = fcs.datasets.load("nhanes2")
    assert fcs.make_method(data).to_dict() == R["method"]
    assert fcs.make_method(data, blocks=BLOCKS).to_dict() == R["block_method"]
    assert fcs.make_predictor_matrix(data, BLOCKS).to_numpy().tolist() == R["block_matrix"]
    assert fcs.nimp(data, blocks=BLOCKS).tolist() == R["nimp"]


LAYOUTS = {
    "long": lambda imp: imp.complete("long", include=True),
    "stacked": lambda imp: fcs.complete(imp, "stacked"),
    "broad": lambda imp: imp.complete("broad"),
    "repeated": lambda imp: imp.complete("repeated", include=True),
    "first": lambda imp: imp.complete("long", order="first"),
    "numbers": lambda imp: imp.complete([2, 0]),
    "filter": lambda imp: imp.filter("age > 1").complete("stacked"),
    "rbind": lambda imp: fcs.rbind(imp, imp).complete("stacked"),
    "cbind": lambda imp: fcs.cbind(imp, extra=range(1, 26), age=range(25, 0, -1)).complete(2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_of_the_same_imputations(name):
    ours = LAYOUTS[name](fcs.as_mids(frame("long")))
    pd.testing.assert_frame_equal(ours.astype(float).reset_index(drop=True), frame(name))


@pytest.mark.parametrize("method", R["draws"])
def test_completed_means_and_spreads_on_airquality(method):
    imp = quiet(fcs.datasets.load("airquality"), m=400, method={"Ozone": method})
    figures = imp.complete("long").groupby(".imp").Ozone.agg(["mean", "std"])
    theirs = {key: np.array(values) for key, values in R["draws"][method].items()}
    error = np.hypot(figures.std(), theirs["sd"]) / 20
    assert (abs(figures.mean() - theirs["mean"]) <= 4 * error + 1e-9).all()
    np.testing.assert_allclose(figures.std(), theirs["sd"], rtol=0.25, atol=1e-9)
