"""The conformance suite fails a deliberately broken method for each of its checks."""

import itertools
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import linalg
from scipy.special import ndtri

import fcs
from fcs import kit
from fcs.methods.categorical import Polyreg
from fcs.methods.estimators import FunctionMethod
from fcs.methods.matching import Pmm
from fcs.methods.normal import Norm, NormNob, NormPredict
from fcs.testing import CHECKS, ConformanceError, check_method


def altered(change, base=Norm, **declared):
    """`base`, with `change(values, recipients)` applied to what it imputes."""

    def impute(self, model, recipients):
        return change(base.impute(self, model, recipients), recipients)

    return type("Broken", (base,), {"impute": impute, **declared})()


def declaring(ability, base=Norm):
    return type("Broken", (base,), {"abilities": frozenset({ability})})()


def as_function(function, *abilities):
    declared = {"kinds": ("numeric",), "abilities": set(abilities)}
    return type("Broken", (FunctionMethod,), declared)(function)


def regression(y, x, x_new, rng):
    training, recipients = kit.visit_arrays(y, x, x_new, rng)
    return Norm().impute(Norm().fit(training), recipients)[0]


def normal_equations(y, x, x_new, rng):
    return x_new @ linalg.cho_solve(linalg.cho_factor(x.T @ x), x.T @ y)


def restandardising(y, x, x_new, rng):
    return regression(y, x, x_new - x_new.mean(axis=0), rng)


class ByVisitCount(Norm):
    """Counts visits in an object, which a saved run could not hold."""

    def fit(self, training):
        for memory in training.memory:
            memory.setdefault("visits", itertools.count())
        return super().fit(training)


class Forgetful(Norm):
    """Keeps its state outside the memory, under the identity of a run's table."""

    visits = {}  # noqa: RUF012

    def impute(self, model, recipients):
        count = self.visits.setdefault(recipients.chains.table, itertools.count())
        return super().impute(model, recipients) + next(count)


class AbsoluteThreshold(Norm):
    def fit(self, training):
        model = super().fit(training)
        model["coefficients"][:, 1:] *= training.y.var() > 1e-4
        return model


class InterceptOnly(NormNob):
    abilities = frozenset({"proper"})

    def fit(self, training):
        model = super().fit(training)
        noise = np.array([rng.standard_normal() for rng in training.rngs])
        model["coefficients"][:, 0] += model["sigma"] * noise / np.sqrt(training.n_rows)
        return model


class Noiseless(NormPredict):
    abilities = frozenset({"proper"})

    def fit(self, training):
        return {"coefficients": kit.draw_regression(training)[0]}


class Undrawn(Polyreg):
    uncertainty = "none"


@dataclass(frozen=True)
class Joint(fcs.Method):
    """Bootstrap regression of a block, with residuals from one row, or wrongly from several."""

    kinds = ("numeric",)
    abilities = frozenset({"proper", "multivariate"})
    together: bool = True

    def fit(self, training):
        model = {"coefficients": [], "residuals": []}
        for chain, rng in enumerate(training.rngs):
            rows = rng.integers(training.n_rows, size=training.n_rows)
            x = np.column_stack([np.ones(training.n_rows), training.dense(chain)])[rows]
            y = training.ys.T[rows]
            model["coefficients"].append(np.linalg.lstsq(x, y)[0])
            model["residuals"].append(y - x @ model["coefficients"][-1])
        return model

    def impute(self, model, recipients):
        drawn = []
        for chain, rng in enumerate(recipients.rngs):
            fit, residuals = model["coefficients"][chain], model["residuals"][chain]
            residuals = residuals if self.together else rng.permuted(residuals, axis=0)
            noise = rng.choice(residuals, recipients.n_rows)
            drawn.append((fit[0] + recipients.dense(chain) @ fit[1:] + noise).T)
        return np.array(drawn)


def offering(ability, base=Norm, **methods):
    return type("Broken", (base,), {"abilities": {ability, "new rows"}, **methods})()


def as_quantiles(quantile):
    """A method that imputes as 'norm' does, but declares `quantile(u, means, sds)`."""

    def predictive_distribution(self, model, recipients):
        own = Norm.predictive_distribution(self, model, recipients)
        return kit.QuantileDistribution(quantile, (own.means, own.sds))

    methods = {"predictive_distribution": predictive_distribution, "impute": impute_as(Norm())}
    return offering("predictive distribution", **methods)


def impute_as(method, change=lambda values: values):
    return lambda self, model, recipients: change(method.impute(model, recipients))


def fit_on_complete_cases(self, training):
    """Reads the target by itself, and so misses each chain's imputations of it."""
    model = Norm.fit(self, training)
    return model | {"sigma": model["sigma"] * np.where(np.isnan(training.y).any(), 2, 1)}


def cast_to_the_column(values, recipients):
    return values.astype(recipients.column.series.dtype)


def in_a_pool(values, recipients):
    return values + (threading.current_thread() is not threading.main_thread())


def fit_by_rows(self, training):
    return Norm.fit(self, training) | {"most": training.y.max()}


def fit_by_block(self, training):
    model = Norm.fit(self, training)
    return model | {"sigma": model["sigma"] * next(training.each(lambda block: block.y.std()))}


def fit_and_mislead(self, training):
    model = Pmm.fit(self, training)
    pool = training.donors(training.scores(model["fitted"]), sought_by=-model["drawn"])
    return model | {"pool": pool}


BROKEN = [
    ("declaration", declaring("propper"), "'propper'"),
    ("shapes", altered(lambda v, r: v[0]), "shape"),
    ("shapes", altered(lambda v, r: v * np.nan), "missing or infinite"),
    ("shapes", altered(lambda v, r: v + 1, Polyreg), "level codes"),
    ("dtypes", altered(cast_to_the_column), "Int64"),
    ("seed", altered(lambda v, r: v + np.random.default_rng().random()), "same seed"),
    ("global generators", altered(lambda v, r: v + 0 * random.random()), "global"),
    ("global generators", altered(lambda v, r: v + 0 * np.random.rand()), "global"),  # noqa: NPY002
    ("chains", altered(lambda v, r: v + 1e-12 * v.mean()), "m=17"),
    ("threads", altered(in_a_pool), "n_jobs"),
    ("continuation", Forgetful(), "differ from three"),
    ("continuation", ByVisitCount(), "cannot be saved"),
    ("edge counts", altered(lambda v, r: np.atleast_1d(v.squeeze())), "one missing value"),
    ("edge counts", as_function(normal_equations), "60 predictors"),
    ("units", AbsoluteThreshold(), "times 1e-08"),
    ("predictors", altered(lambda v, r: v[:, ::-1]), "do not follow"),
    ("predictors", altered(lambda v, r: 0 * v), "do not follow"),
    ("copies", altered(lambda v, r: v, copies=True), "never observed"),
    ("proper", declaring("proper", NormNob), "about the mean"),
    ("proper", Undrawn(), "about the mean"),
    ("proper", InterceptOnly(), "about the slopes"),
    ("proper", Noiseless(), "residual variance"),
    ("multivariate", Joint(together=False), "correlate"),
    ("multilevel", declaring("multilevel"), "between clusters"),
    ("cluster level", declaring("cluster level"), "also declare 'multilevel'"),
    ("weights", as_function(regression, "weights"), "weights select"),
    ("bounds", declaring("bounds", NormPredict), "outside their bounds"),
    ("new rows", as_function(restandardising, "new rows"), "other recipients"),
    ("point prediction", declaring("point prediction"), "also declare 'new rows'"),
    (
        "point prediction",
        offering("point prediction", predict_mean=fcs.Method.predict_mean),
        "has no predict_mean",
    ),
    (
        "point prediction",
        offering("point prediction", impute=impute_as(Norm(), lambda v: v + 0.3)),
        "from the means",
    ),
    (
        "predictive distribution",
        offering("predictive distribution", NormPredict),
        "has no predictive_distribution",
    ),
    ("predictive distribution", as_quantiles(lambda u, m, s: m + 2 * s * ndtri(u)), "differ by"),
    ("predictive distribution", as_quantiles(lambda u, m, s: m - s * ndtri(u)), "rise with"),
    (
        "predictive distribution",
        offering("predictive distribution", Polyreg, impute=impute_as(Polyreg(), np.fliplr)),
        "can repeat its draws",
    ),
    (
        "batched fit",
        offering("batched fit", fit=fit_on_complete_cases, abilities=Norm.abilities),
        "fitted together",
    ),
    (
        "partitions",
        offering("partitions", fit=fit_by_rows, abilities=Norm.abilities),
        "uses training.y, which needs all rows in one place. Use",
    ),
    (
        "partitions",
        offering("partitions", Pmm, fit=fit_and_mislead, abilities=Pmm.abilities),
        "sought_by",
    ),
    ("partitions", offering("partitions", fit=fit_by_block, abilities=Norm.abilities), "are split"),
]


def test_every_check_has_a_broken_method():
    assert {check for check, _, _ in BROKEN} == set(CHECKS)


@pytest.mark.parametrize(("check", "method", "why"), BROKEN, ids=[row[0] for row in BROKEN])
def test_a_broken_method_fails(check, method, why):
    with pytest.raises(ConformanceError, match=why) as caught:
        check_method(method, checks=[check])
    assert list(caught.value.failures) == [check]


def test_a_sound_multivariate_method_passes():
    assert {"proper", "multivariate"} <= set(check_method(Joint()))


def test_a_multilevel_method_cannot_pass_off_cluster_effects_as_parameter_draws():
    def with_effects(values, recipients):
        effects = np.array([rng.normal(0, 0.3, 10) for rng in recipients.rngs])
        return values + effects[:, recipients.clusters]

    method = altered(with_effects, NormNob, abilities=frozenset({"proper", "multilevel"}))
    with pytest.raises(ConformanceError, match="about the slopes"):
        check_method(method, checks="proper")


def test_a_cluster_level_method_must_give_one_value_a_cluster():
    with pytest.raises(ConformanceError, match="one cluster"):
        check_method(declaring("multilevel"), per_cluster=True, checks="multilevel")


def test_all_failures_are_reported_and_only_declared_abilities_are_checked():
    method = altered(
        lambda v, r: v + 0.01 * r.scale * random.random(), NormNob, abilities={"proper"}
    )
    with pytest.raises(AssertionError, match=r"Method 'Broken' failed(.|\n)*- proper: ") as caught:
        check_method(method)
    assert {"seed", "global generators", "proper"} <= set(caught.value.failures)
    assert not {"shapes", "units", "bounds"} & set(caught.value.failures)


def test_sound_quantiles_pass():
    method = as_quantiles(lambda u, means, sds: means + sds * ndtri(u))
    assert check_method(method, checks="predictive distribution")


def test_one_cause_is_reported_once_with_its_traceback():
    def misspelt_key(values, recipients):
        return {}["coeficients"]

    with pytest.raises(ConformanceError) as caught:
        check_method(altered(misspelt_key))
    message = str(caught.value)
    assert message.count("KeyError") == message.count("Traceback") == 1
    assert "- shapes, dtypes, seed, " in message
    assert 'in misspelt_key\n    return {}["coeficients"]' in message
    assert "engine" not in message
    assert {"shapes", "edge counts", "proper"} <= set(caught.value.failures)


def test_checks_that_compare_runs_add_nothing_to_a_seed_that_fails():
    method = altered(lambda v, r: v + np.random.default_rng().random())
    with pytest.raises(ConformanceError, match=r"checks:\n- seed, chains, threads: [^\n]*$"):
        check_method(method, checks=["seed", "chains", "threads"])


def test_a_subclass_loses_the_abilities_that_it_may_have_broken():
    def lost(**members):
        return Norm.abilities - type("Child", (Norm,), members).abilities

    assert lost() == {"batched fit"}
    assert lost(fit=fit_on_complete_cases) == {"batched fit", "point prediction", "partitions"}
    assert lost(impute=print) == lost(fit=print) | {"predictive distribution"}
    assert not lost(impute=print, abilities=Norm.abilities)


def test_the_caller_or_the_method_supplies_options_and_target():
    @dataclass(frozen=True)
    class Fussy(Norm):
        key: str = ""

        def fit(self, training):
            if self.key != "given" or (training.y % 1).any():
                raise ValueError("needs its key, and counts")
            return super().fit(training)

    needs = {"options": {"key": "given"}, "target": "count"}
    with pytest.raises(ConformanceError, match="needs its key"):
        check_method(Fussy, checks="shapes")
    assert check_method(Fussy, checks="shapes", **needs) == ["shapes"]
    assert check_method(type("Declared", (Fussy,), {"trial": needs}), checks="shapes")
    own = lambda signal, rng: rng.binomial(20, 1 / (1 + np.exp(-signal)))  # noqa: E731
    assert check_method(Fussy(key="given"), target=own, checks=["shapes", "dtypes"])


@pytest.mark.parametrize(
    ("arguments", "why"),
    [({"checks": ["unit"]}, "'units'"), ({"target": "counts"}, "'count'"), ({"seed": -1}, "seed")],
)
def test_bad_arguments_are_not_blamed_on_the_method(arguments, why):
    with pytest.raises(fcs.FcsValueError, match=why):
        check_method("pmm", **arguments)


@dataclass(frozen=True)
class Exponential:
    """A likelihood with a log link, whose derivatives are multiplied by `factors`."""

    factors: tuple = (1, 1)

    def sums(self, block, parameters, curved):
        scores = block.scores(parameters[:, None])
        ratios = block.values * np.exp(-scores)
        value, gradient = -(scores + ratios)[:, 0].sum(axis=1), block.project(ratios - 1)[:, 0]
        information = block.crossproducts(np.ones(ratios.shape))[:, 0]
        return (value, self.factors[0] * gradient, self.factors[1] * information)[: 2 + curved]


@pytest.mark.parametrize(
    ("factors", "wrong"),
    [((1.01, 1), "gradient"), ((1, 4), "information"), ((1, -1), "information")],
)
def test_a_likelihood_with_wrong_derivatives_fails(factors, wrong):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(900, 1))
    sample = [1, 0.5], rng.exponential(np.exp(1 + x[:, 0] / 2)), x
    fcs.testing.check_likelihood(Exponential(), *sample)
    with pytest.raises(ConformanceError, match=f"- {wrong}: It is"):
        fcs.testing.check_likelihood(Exponential(factors), *sample)


def test_information_of_the_wrong_sign_is_refused_in_a_run():
    rng = np.random.default_rng(1)
    training, _ = fcs.kit.visit_arrays(rng.exponential(size=50), *rng.normal(size=(2, 50, 1)), rng)
    with pytest.raises(fcs.FcsValueError, match="minus the second derivatives"):
        fcs.kit.likelihood_parameters(training, Exponential((1, -1)), np.zeros(2), np.ones(2))
