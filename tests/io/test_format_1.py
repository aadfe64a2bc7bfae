"""A file of the first format opens whole, and its run goes on."""

import pandas as pd
import pytest
from support import paths
from support.kinds import every_dtype, indexes

import fcs

PATH = paths.FIXTURES / "storage" / "format-1.fcs"


def test_it_holds_what_was_saved():
    imp, data = fcs.load(PATH), every_dtype().set_axis(indexes(40)["multi"])
    # The file is from pandas 2, whose default text and times are not those of pandas 3.
    pd.testing.assert_frame_equal(
        *(frame.drop(columns="str").astype(object).map(str) for frame in (imp.data, data)),
        check_index_type=False,
    )
    for label in ("float", 1, ("a", 2), "class", "ordered", "arrow", "sparse", "periods"):
        assert imp.complete(1)[label].dtype == data[label].dtype
    completed = imp.complete("stacked", columns=["float", "ordered", "dates"])
    assert completed.to_csv().splitlines() == PATH.with_suffix(".csv").read_text().splitlines()
    assert (imp.m, imp.iteration, imp.seed, len(imp.chain_mean)) == (2, 2, 1, 4)
    assert (imp.method["float"], imp.blots) == ("norm", {"class": {"donors": 3}})
    assert imp.post == {"float": fcs.squeeze(0, 6)}


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
def test_it_continues():
    imp = fcs.load(PATH, method={1: lambda y, x, x_new, rng: y[: len(x_new)]}).iterate()
    assert imp.iteration == 3
    assert imp.complete(2)["float"].between(0, 6).all()
    assert imp.complete(2)["arrow"].isna().sum() == 3
