"""lm and glm equal R's, and their robust errors those of the sandwich package."""

import pickle

import numpy as np
import pytest
from support.regression_data import recorded, table

import fcs

DATA = table()


def name(case):
    return " ".join([case["formula"], *map(str, case["arguments"].values())])


@pytest.mark.parametrize("case", recorded("regression"), ids=name)
def test_fit(case):
    arguments = case["arguments"]
    make, tolerance = (fcs.glm, 1e-6) if "family" in arguments else (fcs.lm, 1e-10)
    fit = make(case["formula"], **arguments).prepare([DATA]).fit(DATA)
    fit = pickle.loads(pickle.dumps(fit))

    def check(actual, expected):
        np.testing.assert_allclose(actual, np.array(expected, dtype=float), rtol=tolerance)

    assert list(fit.coefficients.index) == case["names"]
    check(fit.coefficients, case["coefficients"])
    kept = fit.coefficients.notna()
    assert len(fit.notes) == (not kept.all())
    errors = np.sqrt(np.diag(case["covariance"]))
    check(fit.std_errors[kept], errors)
    difference = fit.covariance.loc[kept, kept].to_numpy() - case["covariance"]
    assert np.abs(difference / np.outer(errors, errors)).max() < tolerance
    assert fit.nobs == case["nobs"]
    assert fit.df_resid == (11 if "cluster" in arguments else case["df"])
    check(fit.loglik, case["loglik"])
    for key, value in case["extras"].items():
        check(getattr(fit, key), value)
    if case["loglik"] is not None and "cluster" not in arguments:
        check(fit.model.loglik(DATA, fit.coefficients, fit.nuisance), case["loglik"])
    if "fit" in case:
        predicted = fit.predict(DATA.iloc[[0, 3, 5]], type="response")
        check(predicted["fit"], case["fit"])
        check(predicted["se.fit"], case["se"])
        np.testing.assert_allclose(fit.summary()["p.value"], case["p"], rtol=100 * tolerance)
