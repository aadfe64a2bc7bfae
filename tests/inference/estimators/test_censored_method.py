"""The `censored` imputation method."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.cases import assert_faithful, assert_same_chains, base, quiet, unwarned

import fcs


def detected(n=400, limit=0.0):
    table, truth = base(n)
    return table.assign(y=truth.where(truth > limit)), truth


def impute(table, m=3, **arguments):
    return fcs.mice(table, m, {"y": "censored"}, **{"maxit": 1, "seed": 1, **arguments})


def test_pooling_reproduces_the_censored_likelihood():
    table, _ = detected()
    imp = impute(table, 300, below=0)
    assert imp.imp["y"].max(axis=None) <= 0
    pooled = imp.with_(fcs.lm("y ~ x + z")).pool().summary()
    direct = fcs.censored_mle("y ~ x + z", table, below=0).summary()[:3]
    assert_allclose(pooled["estimate"], direct["estimate"], atol=0.008)
    assert_allclose(pooled["std.error"], direct["std.error"], rtol=0.1)
    assert fcs.lm("y ~ x + z")(table).coefficients["x"] < direct.loc["x", "estimate"] - 0.1


def test_left_right_interval_and_ordinary_gaps_mix():
    table, truth = base(2000)
    kind = pd.Series(np.arange(2000) % 4)
    low, high, binned, lost = (
        (kind == 0) & (truth < 0),
        (kind == 1) & (truth > 1),
        kind == 2,
        kind == 3,
    )
    below = pd.Series(np.select([low, binned], [0, np.ceil(truth)], np.nan))
    above = np.select([high, binned], [1, np.floor(truth)], -np.inf)
    table["y"] = truth.mask(low | high | binned | lost)
    imp = impute(table, below=below[::-1].astype("Float64"), above=above)
    for y in (one["y"] for one in imp):
        assert not ((y > below) | (y < above)).any()
        assert (y[lost].mean(), y[lost].std()) == pytest.approx(
            (truth[lost].mean(), truth[lost].std()), abs=0.1
        )
    assert_allclose(imp.with_(fcs.lm("y ~ x + z")).pool().qbar, [0, 1, 0.5], atol=0.05)


def test_bounds_serve_as_limits():
    table, _ = detected()
    assert_same_chains(impute(table, below=0), impute(table, bounds={"y": (None, 0)}))
    limits = np.where(np.arange(400) % 2, 0.0, 0.1)
    by_column = impute(table.assign(lod=limits), bounds={"y": (None, "lod")})
    assert (by_column.complete(1)["y"] <= limits)[table["y"].isna()].all()


@pytest.mark.parametrize("extra", ["flag", "reported"])
def test_a_column_that_describes_the_censoring_predicts_nothing(extra):
    table, truth = detected()
    columns = {"flag": truth <= 0, "reported": truth.clip(lower=0)}
    with unwarned():
        imp = impute(table.assign(**{extra: columns[extra]}), below=0)
    assert_allclose(imp.imp["y"], impute(table, below=0).imp["y"])
    assert imp.logged_events["out"].str.contains(f"describes its censoring: {extra}").any()


def test_a_level_that_is_never_detected_gets_a_prior_and_a_warning():
    table, truth = detected()
    table["site"] = np.where((truth < 0) & (table.index < 30), "clean", "a")
    with pytest.warns(fcs.FcsWarning, match="never"):
        imp = impute(table, 20, below=0)
    assert imp.imp["y"].min(axis=None) > -12


def test_chains_are_exact_with_censored_rows():
    table, _ = detected(80)
    table.loc[::7, "z"] = np.nan
    whole = impute(table, 5, below=0, maxit=3)
    assert_faithful(whole, table)
    assert_same_chains(impute(table, 2, below=0, maxit=2).iterate(1), whole)


@pytest.mark.parametrize(("factor", "shift"), [(1e-8, 0), (1e12, 0), (1, 1e9)])
def test_units_do_not_matter(factor, shift):
    table, _ = detected()
    changed = impute(table * factor + shift, below=shift).imp["y"]
    assert_allclose((changed - shift) / factor, impute(table, below=0).imp["y"], atol=1e-4)


def test_integers_and_times_keep_their_type_and_limit():
    table, _ = detected()
    hours = (100 * table["y"]).round().astype("Int64")
    start = pd.Timestamp("2020-01-01")
    times = start + pd.to_timedelta(hours.astype(float), "h")
    for y, limit in ((hours, 0), (times, start)):
        imp = impute(table.assign(y=y), below=limit)
        assert_faithful(imp, table.assign(y=y))
        assert (imp.imp["y"] <= limit).all(axis=None)


@pytest.mark.parametrize(("n_detected", "n_noise"), [(2, 0), (3, 0), (6, 0), (20, 60)])
def test_few_detected_values_give_draws_on_their_scale(n_detected, n_noise):
    limit = np.sort(base(60)[1])[-n_detected - 1]
    table, _ = detected(60, limit)
    table = table.join(pd.DataFrame(np.random.default_rng(1).normal(size=(60, n_noise))))
    drawn = quiet(table, m=10, method={"y": "censored"}, maxit=1, below=limit).imp["y"]
    assert -30 < drawn.min(axis=None) < drawn.max(axis=None) <= limit


def test_an_observed_cell_is_overimputed_without_a_limit():
    table, _ = detected()
    where = table.isna().assign(y=True)
    assert impute(table, below=0, where=where).complete(1)["y"][table["y"].notna()].mean() > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a limit"),
        ({"below": "lod"}, "below=data"),
        ({"below": [0, 1]}, "2 rows"),
        ({"below": pd.Series(0, range(1, 401))}, "index of the data"),
        ({"below": 0, "above": 1}, "leave no value"),
        ({"below": 0, "ignore": np.arange(400) < 100}, "ignore, by or only_if"),
        ({"below": 0, "weights": np.ones(400)}, "cannot honour weights"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(fcs.FcsError, match=message):
        impute(detected()[0], **arguments)


def test_a_copy_of_the_detected_values_is_refused():
    table, _ = detected()
    with pytest.raises(fcs.FcsValueError, match="value as reported"):
        impute(table.assign(half=table["y"].fillna(-0.5)), below=0)


@pytest.mark.parametrize(
    "limit", [{"below": 1}, {"above": np.full(400, 1.0)}, {"bounds": {"y": (None, 1)}}]
)
def test_one_detected_value_does_not_fill_the_censored_cells(limit):
    table, _ = detected()
    with pytest.raises(fcs.FcsValueError, match="'y' has one distinct observed value"):
        impute(table.assign(y=table["y"] * 0 + 1), **limit)


def test_a_sensitivity_shift_stops_at_the_limit():
    imp = impute(detected()[0], below=0)
    moved = fcs.sensitivity(imp, fcs.lm("y ~ x"), "y", [0, 1]).imputations(1)
    assert_allclose(moved.imp["y"], np.minimum(imp.imp["y"] + 1, 0))
