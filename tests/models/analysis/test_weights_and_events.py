"""What weights mean, which label is the event, and what a refused model is sent to."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from support.model_data import completed, specified, table
from support.regression_data import recorded

import fcs
from fcs.models import newton

DATA = table()
FIGURES = recorded("inference")
WEIGHTED = {
    "polr": lambda **given: fcs.polr("o ~ x + a", **given),
    "multinom": lambda **given: fcs.multinom("k ~ x + a", **given),
    "binomial": lambda **given: fcs.glm("status ~ x + a", "binomial", **given),
    "poisson": lambda **given: fcs.glm("time ~ x + a", "poisson", **given),
    "coxph": lambda **given: fcs.coxph("Surv(time, status) ~ x + a", **given),
}


@pytest.mark.parametrize(
    ("model", "peer", "factor"),
    [
        (WEIGHTED["polr"], "polr", 1),
        (lambda **given: fcs.multinom("status ~ x + a", **given), "binomial", 1),
        (WEIGHTED["binomial"], "binomial", 299 / 296),  # HC1 has n − p for survey's n − 1.
        (WEIGHTED["poisson"], "poisson", 299 / 296),
        (
            lambda **given: fcs.glm("status ~ x + a", "quasibinomial", **given),
            "binomial",
            299 / 296,
        ),
    ],
)
def test_sampling_weights_give_the_errors_of_survey(model, peer, factor, monkeypatch):
    monkeypatch.setattr(newton, "_BLOCK_ROWS", 149)
    fit = model(weights="v * 333.3")(DATA)
    np.testing.assert_allclose(fit.std_errors / np.sqrt(factor), FIGURES["sampled"][peer], 1e-4)
    assert fit.df_resid == 300 - len(fit.coefficients)


def test_robust_multinomial_errors_are_those_of_each_rows_influence():
    data, step = DATA[:40], 1e-4

    def moved(row):
        weights = data.v * (1 + step * (data.index == row))
        return fcs.multinom("k ~ x", weights=weights)(data).coefficients

    influence = np.array([moved(row) - moved(-1) for row in data.index]) / step
    fit = fcs.multinom("k ~ x", weights="v")(data)
    np.testing.assert_allclose(fit.covariance, influence.T @ influence * 40 / 39, atol=1e-4)


@pytest.mark.parametrize("model", WEIGHTED.values(), ids=WEIGHTED)
def test_large_whole_weights_ask_what_they_are(model):
    with pytest.warns(fcs.FcsWarning, match="sampling weights.*robust=True"):
        asked = model(weights="w * 100")(DATA)
    counted, sampled = (model(weights="w * 100", robust=one)(DATA) for one in (False, True))
    np.testing.assert_allclose(asked.std_errors, counted.std_errors)
    assert (sampled.std_errors > 10 * counted.std_errors).all()


@pytest.mark.parametrize("model", WEIGHTED.values(), ids=WEIGHTED)
def test_a_likelihood_ratio_is_refused_under_sampling_weights(model):
    with pytest.raises(fcs.FcsValueError, match="Use D1"):
        fcs.D3(fcs.with_(completed(), model(weights="v")), terms="x")


def test_a_rate_weighted_by_its_exposure_is_the_model_with_an_offset():
    fit = fcs.glm("time / z ~ x", "poisson", weights="z")(DATA)
    expected = fcs.glm("time ~ x + offset(log(z))", "poisson")(DATA)
    np.testing.assert_allclose(fit.covariance, expected.covariance, rtol=1e-6)


def labelled(labels, kind):
    status = pd.Series(pd.Categorical.from_codes(DATA.status, labels, kind == "ordered"))
    return DATA.assign(status=status.astype(str) if kind == "text" else status)


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["no", "yes"], "text"),
        (["Alive", "Dead"], "category"),
        (["censored", "relapse"], "text"),
        ([1, 2], "category"),
        (["living", "deceased"], "category"),
        (["a", "b"], "ordered"),
    ],
)
def test_a_clear_status_is_read(labels, kind):
    model = fcs.coxph("Surv(time, event = status, type = 'right') ~ x")
    assert model(labelled(labels, kind)).loglik == model(DATA).loglik


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["living", "deceased"], "text"),
        (["deceased", "living"], "category"),
        (["dead", "alive"], "category"),
        (["vivant", "mort"], "text"),
    ],
)
def test_the_alphabet_does_not_choose_the_event(labels, kind):
    with pytest.raises(fcs.FcsValueError, match=r"is the event\? .* status == "):
        fcs.coxph("Surv(time, status) ~ x")(labelled(labels, kind))


@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        (["living", "deceased"], "in status == 'deceased'."),
        (["no relapse", "relapse"], "in status == 'no relapse' or status == 'relapse'."),
    ],
)
def test_the_advice_names_one_event_only_where_it_is_clear(labels, advice):
    with pytest.raises(fcs.FcsValueError) as caught:
        fcs.coxph("Surv(time, status) ~ x")(labelled(labels, "text"))
    assert str(caught.value).endswith(advice)


def test_an_unlikely_event_of_a_binomial_model_is_warned_of():
    model = fcs.glm("status ~ x", "binomial")
    assert model(labelled(["no", "yes"], "text")).loglik == model(DATA).loglik
    with pytest.warns(fcs.FcsWarning, match="its second level, 'control'"):
        model(labelled(["control", "case"], "text"))


@pytest.mark.parametrize("case", FIGURES["bic"], ids=lambda case: case["formula"])
def test_bic_equals_r(case):
    fits = fcs.with_([DATA, DATA], specified(case))
    assert fits[0].bic == fits.glance()["BIC"][1] == pytest.approx(case["bic"], rel=1e-7)


@pytest.mark.parametrize(
    ("make", "advice", "misleading"),
    [
        (lambda: fcs.glm("w ~ x", "negative.binomial(2)"), "NegativeBinomial", "quasibinomial"),
        (lambda: fcs.glm("w ~ x", "multinomial"), "fcs.multinom", "Did you mean"),
        (lambda: fcs.lm("w ~ np.log(z)"), "mean 'log'", "manual"),
        (lambda: partial(fcs.mice, method="mice.impute.pmm"), "mean 'pmm'", "choices"),
        (lambda: fcs.glm("w ~ x", "inverse_gaussian"), "mean 'inverse.gaussian'", "choices"),
        (lambda: fcs.glm("w ~ x", link="loglog"), "choices", "Did you mean"),
        (lambda: fcs.glm("status ~ (1 | a)", "binomial"), r"cluster\(group\)", "lmer"),
        (lambda: fcs.coxph("Surv(time) ~ (1 | a)"), r"cluster\(group\)", "lmer"),
        (lambda: fcs.polr("o ~ (1 | a)"), "normal outcome only", "lmer"),
        (lambda: fcs.glm("y ~ (1 | a)"), "fcs.lmer", "cluster"),
        (lambda: fcs.lm("y ~ (1 | a)"), "fcs.lmer", "cluster"),
    ],
)
def test_only_the_same_model_is_suggested(make, advice, misleading):
    with pytest.raises(fcs.FcsValueError, match=advice) as caught:
        make()(DATA)
    assert misleading not in str(caught.value)
