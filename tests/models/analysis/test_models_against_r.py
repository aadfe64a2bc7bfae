"""coxph, lmer, multinom and polr against R's figures, alone and pooled."""

import numpy as np
import pytest
from support.model_data import completed, specified, table
from support.regression_data import recorded

import fcs
from fcs.models.analysis import mixed

FIGURES = recorded("models")
# R takes polr's Hessian by differences, and its general optimisers stop near 1e-6.
TOLERANCE = {"coxph": 1e-8, "lmer": 1e-5, "multinom": 1e-5, "polr": 1e-5}


def cases(kind, model=None):
    chosen = [case for case in FIGURES[kind] if model in (None, case["model"])]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["formula"])


def fitted(case):
    data = table()
    return specified(case).prepare([data]).fit(data)


@cases("single")
def test_a_fit_equals_r(case):
    fit, tolerance = fitted(case), TOLERANCE[case["model"]]
    errors = np.sqrt(np.diag(case["covariance"]))
    names = [name if isinstance(name, str) else ":".join(name) for name in fit.coefficients.index]
    assert names == case["terms"]
    assert np.abs((fit.coefficients - case["estimate"]) / errors).max() < tolerance
    gaps = (fit.covariance.to_numpy() - case["covariance"]) / np.outer(errors, errors)
    assert np.abs(gaps).max() < tolerance
    assert fit.loglik == pytest.approx(case["loglik"], rel=1e-9)
    assert fit.converged
    assert not [note for note in fit.notes if "singular" not in note]


@cases("single", "lmer")
@pytest.mark.parametrize("small", [0, 1000])
def test_variance_components_equal_r_by_either_elimination(case, small, monkeypatch):
    monkeypatch.setattr(mixed, "_SMALL", small)
    rows = fitted(case).variance_components.fillna("").itertuples()
    ours = {(row.grp, row.var1, row.var2): row.vcov for row in rows}
    theirs = {
        (row["grp"], row.get("var1", ""), row.get("var2", "")): row["vcov"]
        for row in case["components"]
    }
    assert ours == pytest.approx(theirs, abs=1e-5)


@cases("single")
def test_the_likelihood_at_the_estimates_is_the_fits(case):
    fit = fitted(case)
    if fit.extras.get("robust"):
        with pytest.raises(fcs.FcsValueError, match="Use D1"):
            fit.model.loglik(table(), fit.coefficients)
        return
    if fit.extras.get("reml"):
        fit = fitted(case | {"options": dict(case["options"]) | {"reml": False}})
    at_own = fit.model.loglik(table(), fit.coefficients, fit.nuisance)
    assert at_own == pytest.approx(fit.loglik, rel=1e-10)
    assert fit.model.loglik(table(), fit.coefficients * 1.1, fit.nuisance) < at_own


@cases("pooled")
def test_pooled_results_and_tests_equal_r(case):
    large = fcs.with_(completed(), specified(case))
    small = fcs.with_(completed(), specified(case | {"formula": case["smaller"]}))
    # mice counts rows or events where fcs counts clusters.
    mices = {"dfcom": case["pooled"][0]["dfcom"]} if large[0].term_df else {}
    pooled = fcs.pool(large, **mices).pooled
    for column in ("estimate", "t", "dfcom", "df", "fmi"):
        expected = [row[column] for row in case["pooled"]]
        np.testing.assert_allclose(pooled[column], expected, rtol=2e-5, atol=1e-6, err_msg=column)
    for name in ("D1", "D3"):
        if case[name]:
            test = getattr(fcs, name)(large, small, **mices)
            assert [test.statistic, test.df1] == pytest.approx(case[name][:2], rel=1e-5)
            assert test.df2 == pytest.approx(case[name][2], rel=1e-4)
