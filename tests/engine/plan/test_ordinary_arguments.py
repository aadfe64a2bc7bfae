"""Arguments as R's users write them: matrices over some columns, and cut() beside pd.cut."""

import numpy as np
import pandas as pd
import pytest

import fcs

NHANES = fcs.datasets.load("nhanes")
AIR = fcs.datasets.load("airquality")[["Ozone", "Wind", "Temp"]]


def test_a_predictor_matrix_over_some_columns_leaves_the_others_out():
    """As in mice 3.19, which imputes bmi and chl and leaves the 8 gaps of hyp."""
    some = ["chl", "age", "bmi"]
    matrix = fcs.make_predictor_matrix(NHANES[some])
    with pytest.warns(fcs.FcsWarning, match="'hyp' keeps its missing.*predictor_matrix leaves"):
        imp = fcs.mice(NHANES, predictor_matrix=matrix, seed=1)
    assert imp.complete(1).isna().sum().tolist() == [0, 0, 8, 0]
    whole = matrix.reindex(index=NHANES.columns, columns=NHANES.columns, fill_value=0)
    spelt_out = fcs.mice(NHANES, method={"hyp": ""}, predictor_matrix=whole, seed=1)
    pd.testing.assert_frame_equal(imp.predictor_matrix, whole)
    pd.testing.assert_frame_equal(imp.iterate().complete(2), spelt_out.iterate().complete(2))


def test_a_complete_column_outside_the_matrix_needs_no_warning():
    data = NHANES.assign(id=range(25))
    for matrix in fcs.quickpred(NHANES), fcs.make_predictor_matrix(data).drop(columns="id"):
        imp = fcs.mice(data, predictor_matrix=matrix, seed=1)
        assert not imp.predictor_matrix["id"].any()
        assert imp.impute(data.head(), seed=1).complete(1).notna().all(axis=None)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("breaks", "options", "rule"),
    [
        ([0, 20, 60.25, 1234], {}, "cut(Ozone, c(0, 20, 60.25, 1234))"),
        ([-np.inf, 30, np.inf], {"right": False}, "I(cut(Ozone, c(-Inf, 30, Inf), right = F))"),
        ([1, 50, 200], {"include_lowest": True}, "cut(Ozone, c(1, 50, 200), include.lowest = T)"),
        (3, {}, "cut(Ozone, 3)"),
    ],
)
def test_a_passive_cut_fills_a_column_from_pd_cut(breaks, options, rule, as_text):
    def bands(table):
        made = pd.cut(table["Ozone"], breaks, **options)
        return made.astype(str).where(made.notna()) if as_text else made

    data = AIR.assign(band=bands)
    imp = fcs.mice(data, m=2, method={"band": f"~{rule}"}, seed=1)
    for table in (*imp, imp.impute(data, seed=1).complete(1)):
        pd.testing.assert_series_equal(table["band"], bands(table), check_names=False)


@pytest.mark.parametrize("rule", ["c(0, 20.01, 200)", "c(0, 20, 200), right = FALSE"])
def test_a_passive_cut_at_other_breaks_is_refused(rule):
    data = AIR.assign(band=pd.cut(AIR["Ozone"], [0, 20, 200]))
    with pytest.raises(fcs.FcsValueError, match="'band' has no level"):
        fcs.mice(data, method={"band": f"~cut(Ozone, {rule})"})
