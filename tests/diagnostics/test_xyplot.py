"""The formulas of xyplot."""

import numpy as np
import pytest

import fcs


@pytest.fixture(scope="module")
def imp():
    return fcs.mice(fcs.datasets.load("nhanes2"), m=2, seed=1)


def points(imp, formula):
    drawn = fcs.xyplot(imp, formula).axes[1].collections[0]
    return np.asarray(drawn.get_offsets()), drawn.get_facecolors()


@pytest.mark.parametrize("panels", ["", "| .imp", "| as.factor(.imp)"])
def test_expressions_move_the_points_and_keep_their_colours(imp, panels):
    plain, colours = points(imp, "chl ~ bmi")
    moved, shades = points(imp, f"log(chl) ~ I(bmi / 100) {panels}")
    np.testing.assert_allclose(moved, np.c_[plain[:, 0] / 100, np.log(plain[:, 1])])
    np.testing.assert_array_equal(shades, colours)


def test_a_condition_gets_its_levels_and_an_infinite_value_no_point(imp):
    axes = fcs.xyplot(imp, "I(1 / (chl - 187)) ~ I(hyp == 'yes')").axes[0]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["False", "True"]
    hidden = np.ma.getmaskarray(axes.collections[0].get_offsets()).any(axis=1)
    assert hidden.sum() == (imp.complete(1)["chl"] == 187).sum() > 0


@pytest.mark.parametrize(
    ("formula", "message"),
    [("chl ~ bmi | age", "only .imp"), ("chl ~ I(hyp == 'Yes')", "no level"), ("chl ~ 1", "two")],
)
def test_bad_formulas(imp, formula, message):
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.xyplot(imp, formula)


def test_a_column_of_lists_has_no_axis(imp):
    with pytest.raises(fcs.FcsValueError, match="'tags' holds values that cannot be compared"):
        fcs.xyplot(imp.assign(tags=[[k] for k in range(25)]), "tags", "bmi")
