"""Expressions and model matrices equal R's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support.regression_data import recorded, table

from fcs.expressions import parse_expression, parse_formula

R = recorded("formulas")
DATA = table()


@pytest.mark.parametrize("case", R["expressions"], ids=lambda case: case["text"])
def test_expression(case):
    result = parse_expression(case["text"], DATA.columns).evaluate(DATA)
    assert len(result) == len(DATA)
    if case["kind"] in ("factor", "ordered", "character"):
        assert [None if pd.isna(cell) else str(cell) for cell in result[:12]] == case["values"]
        assert result.ordered == (case["kind"] == "ordered")
        assert case["kind"] == "character" or list(map(str, result.categories)) == case["levels"]
    else:
        spelt = {"TRUE": 1, "FALSE": 0, None: np.nan}
        expected = [float(spelt.get(cell, cell)) for cell in case["values"]]
        np.testing.assert_allclose(result[:12].astype(float), expected, rtol=1e-12, atol=1e-14)
        complete_logical = case["kind"] == "logical" and case["complete"]
        assert result.dtype == (bool if complete_logical else float)


@pytest.mark.parametrize("case", R["expressions"], ids=lambda case: case["text"])
def test_rowwise_is_never_claimed_falsely(case):
    expression = parse_expression(case["text"], DATA.columns)
    whole = pd.Series(expression.evaluate(DATA)).astype(object)
    expression = expression if expression.rowwise else expression.fixed(DATA)
    part = pd.Series(expression.evaluate(DATA[:3])).astype(object)
    pd.testing.assert_series_equal(part, whole[:3])


@pytest.mark.parametrize("case", R["designs"], ids=lambda case: case["text"])
@pytest.mark.parametrize("copies", [1, 3])
def test_design(case, copies):
    formula = parse_formula(case["text"], DATA.columns)
    design = pickle.loads(pickle.dumps(formula.fix(DATA for _ in range(copies))))
    assert [term.label for term in formula.terms] == case["terms"]
    assert list(design.names) == case["names"]
    expected = np.array(case["rows"], dtype=float)
    np.testing.assert_allclose(design.matrix(DATA[:6]), expected, rtol=1e-10, atol=1e-12)
    blocks = [
        design.term_matrix(term, {label: DATA[label][:6] for label in term.columns})
        for term in formula.terms
    ]
    np.testing.assert_allclose(np.hstack(blocks), expected[:, formula.intercept :], atol=1e-7)
