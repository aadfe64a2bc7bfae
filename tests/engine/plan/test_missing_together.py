"""Columns that determine each other and go missing together."""

import numpy as np
import pandas as pd
import pytest
from support.cases import assert_same_chains, base, mixed, quiet

import fcs

BREAKS = [0, 62, 70, 80, 200]
RELATIONS = {
    "units": lambda d: 2.2 * d.kg,
    "log": lambda d: np.log(d.kg),
    "rounding": lambda d: 5 * np.round(d.kg / 5),
    "groups": lambda d: pd.cut(d.kg, BREAKS),
    "threshold": lambda d: (d.kg > 82).astype("boolean"),
    "total": lambda d: d.kg + d.part,
    "bmi": lambda d: d.kg / d.part**2,
}


def weighed(relation, n=4000, seed=1):
    """kg and its `copy` lack the same 35% of rows, and x 30% of its own; also the full table."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    full = pd.DataFrame({"x": x, "kg": 70 + 6 * x + rng.normal(0, 6, n)})
    if relation in ("total", "bmi"):
        full["part"] = rng.gamma(3, 3, n) if relation == "total" else rng.normal(1.7, 0.1, n)
    noise = None if isinstance(relation, str) else rng.normal(0, 6 * (1 / relation - 1) ** 0.5, n)
    full["copy"] = RELATIONS[relation](full) if noise is None else full.kg + noise
    data = full.copy()
    data.loc[rng.random(n) < 0.35, full.columns[1:]] = None
    data.loc[rng.random(n) < 0.3, "x"] = np.nan
    return data, full


def slope(imp):
    return imp.with_(fcs.lm("kg ~ x")).pool().summary().loc["x", "estimate"]


def assert_relation(table, relation):
    expected = RELATIONS[relation](table)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(table["copy"], expected, rtol=1e-5)
    else:
        assert (table["copy"] == expected).all()


@pytest.mark.parametrize("relation", [*RELATIONS, 0.3, 0.5, 0.6, 0.8, 0.95, 0.999])
def test_the_slope_is_that_of_a_run_without_the_copies(relation):
    data, _ = weighed(relation)
    imp, alone = (fcs.mice(one, m=20, seed=1) for one in (data, data[["x", "kg"]]))
    # Its standard error is 0.13, and chains that kept their starts were 0.5 off.
    assert slope(imp) == pytest.approx(slope(alone), abs=0.1)
    if relation in RELATIONS:
        assert_relation(imp.complete(20), relation)
        assert "drawn in sequence" in " ".join(imp.logged_events.out)


@pytest.mark.parametrize("method", ["norm", "cart", "lrd", "midastouch", "lasso.norm"])
def test_other_methods_forget_their_start(method):
    data, _ = weighed("units", 600)
    imp = quiet(data, m=2, maxit=2, method=method)
    before, after = imp.imp["kg"][1], quiet(data, m=2, maxit=3, method=method).imp["kg"][1]
    assert np.corrcoef(before, after)[0, 1] < 0.8


def test_a_function_keeps_all_its_predictors_and_the_last_word():
    def last_predictor(y, x, x_new, rng):
        assert x.shape[1] == 2
        return np.polyval(np.polyfit(x[:, 1], y, 1), x_new[:, 1])

    data, _ = weighed("units")
    imp = fcs.mice(data, m=20, method={"copy": last_predictor}, seed=1)
    assert slope(imp) == pytest.approx(slope(fcs.mice(data[["x", "kg"]], m=20, seed=1)), abs=0.1)
    assert_relation(imp.complete(1), "units")


def test_a_copy_still_predicts_where_it_is_observed():
    data, full = weighed(0.99)
    alone = data.kg.notna() & (data.index % 5 == 0)
    imp = fcs.mice(data.assign(kg=data.kg.mask(alone)), seed=1)
    assert (imp.complete(1).kg - full.kg)[alone].std() < 1


def test_two_parts_are_drawn_together_where_their_total_is_observed():
    data, full = weighed("total")
    imp = fcs.mice(data.assign(copy=full["copy"]), m=20, seed=1)
    assert slope(imp) == pytest.approx(np.polyfit(full.x, full.kg, 1)[0], abs=0.2)
    errors = imp.complete(1).eval("kg + part - copy")
    assert (errors.abs() < 1e-3).mean() > 0.97  # A part is never made negative.


def test_a_total_that_any_missing_item_takes_away():
    rng = np.random.default_rng(2)
    items = np.round(rng.normal(size=(1500, 1)) + rng.normal(size=(1500, 8)))
    data = pd.DataFrame(items).mask(rng.random(items.shape) < 0.05)
    data["total"] = data.sum(axis=1, skipna=False)
    imp = fcs.mice(data, seed=1)
    table = imp.complete(1)
    assert (table.total == table.iloc[:, :8].sum(axis=1)).mean() > 0.99
    assert np.corrcoef(imp.imp[0][1], imp.iterate(1).imp[0][1])[0, 1] < 0.8


def test_a_copy_does_not_hide_what_its_source_depends_on():
    data, _ = weighed(0.98)
    twice = data.assign(lb=2.2 * data.kg, copy_lb=2.2 * data["copy"])
    imp, alone = (fcs.mice(one, m=20, seed=1) for one in (twice, data[["x", "kg"]]))
    assert slope(imp) == pytest.approx(slope(alone), abs=0.1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"by": "arm"},
        {"weights": 1 + np.arange(4000) % 3},
        {"ignore": np.arange(4000) % 9 == 0},
        {"bounds": {"copy": ("kg", None)}},
        {"only_if": {"copy": ("arm >= 0", 0), "kg": ("arm >= 0", 0)}},
        {"visit_sequence": ["copy", "x", "kg", "copy"]},
        {"method": {"kg": ""}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_other_arguments_keep_the_cure(arguments):
    data = weighed("units")[0].assign(arm=np.arange(4000) % 2)
    imp = fcs.mice(data, m=10, seed=1, **arguments)
    found = imp.with_(fcs.lm("I(copy / 2.2) ~ x")).pool().summary().loc["x", "estimate"]
    assert found == pytest.approx(slope(fcs.mice(data[["x", "kg"]], m=20, seed=1)), abs=0.2)


@pytest.mark.parametrize("relation", ["groups", "bmi"])
def test_the_three_exact_promises_hold(relation):
    data, _ = weighed(relation, 1500)
    data.loc[::11, "copy"] = None
    whole = fcs.mice(data, m=4, maxit=3, seed=1, n_jobs=2)
    assert_same_chains(fcs.mice(data, m=2, maxit=2, seed=1, n_jobs=1).iterate(1), whole, 2)


@pytest.mark.parametrize("relation", ["units", "groups", "bmi"])
def test_new_rows_that_lack_the_set_follow_the_other_columns(relation):
    _, full = weighed(relation, 1500)
    full["z"] = full.x + np.random.default_rng(3).normal(0, 0.8, 1500)
    new = full.mask(np.tile(full.columns != "z", (1500, 1)))
    table = fcs.mice(full, m=10, seed=1).impute(new).complete("stacked")
    assert table.x.corr(table.kg) == pytest.approx(full.x.corr(full.kg), abs=0.04)
    assert table.z.corr(table.kg) == pytest.approx(full.z.corr(full.kg), abs=0.04)
    assert_relation(table, relation)


def test_a_shift_reaches_every_imputed_cell_once():
    data, _ = weighed("units", 800)
    data.loc[::7, "kg"] = np.nan
    imp = fcs.mice(data, seed=1)
    moved = fcs.sensitivity(imp, fcs.lm("kg ~ x"), "kg", [2]).imputations(2)
    np.testing.assert_allclose(moved.imp["kg"] - imp.imp["kg"], 2)


def test_ordinary_correlations_are_left_alone():
    for data in (base(2000)[0], mixed(2000)):
        assert "together" not in fcs.mice(data, maxit=0).logged_events.meth.tolist()


@pytest.mark.parametrize("share", [0.8, 0.97])
def test_a_column_whose_gaps_depend_on_its_partner_is_drawn_after_it(share):
    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(2, 10_000))
    y = share**0.5 * x + (1 - share) ** 0.5 * noise
    lacks_y = rng.random(10_000) < 0.5
    lacks_x = rng.random(10_000) < np.where(lacks_y, 0.35, 1 / (1 + np.exp(0.7 - y)))
    data = pd.DataFrame({"x": np.where(lacks_x, np.nan, x), "y": np.where(lacks_y, np.nan, y)})
    table = fcs.mice(data, m=10, seed=1).complete("stacked")
    both = np.tile(lacks_x & lacks_y, 10)
    # Drawn first, from the rows that have it, x would be 0.14 too low in these rows.
    assert table.x[both].mean() == pytest.approx(0, abs=0.05)
    # So few rows have both that the fits settle slowly; from poor starts, 0.03 came out as 0.06.
    assert 1 - table.x.corr(table.y) ** 2 == pytest.approx(1 - share, abs=0.01)


def test_a_relation_that_few_rows_show_stays_sharp():
    _, full = weighed("units")
    place = np.random.default_rng(2).random(4000)
    data = full.assign(kg=full.kg.mask(place < 0.48), copy=full["copy"].mask(place > 0.52))
    np.testing.assert_allclose(fcs.mice(data, seed=1).complete(1).kg, full.kg, rtol=0.01)


@pytest.mark.parametrize("coarser", [np.exp, lambda y: pd.cut(y, [-99, 0, 2, 99])])
def test_the_order_of_a_column_and_its_function_does_not_matter(coarser):
    data, _ = base(300)
    data["other"] = coarser(data.y)
    first, second = (quiet(data[["x", "z", *two]]) for two in (["y", "other"], ["other", "y"]))
    for imp in (first, second):
        assert imp.logged_events.query("meth == 'together'").dep.tolist() == ["y"]


@pytest.mark.parametrize("last", ["kg", "part", "copy"])
def test_a_product_is_found_beside_a_better_single_predictor(last):
    data, full = weighed("bmi")
    data["waist"] = 3 * full["copy"] + np.random.default_rng(2).normal(0, 3, 4000)
    table = quiet(data[[*data.columns.drop(last), last]]).complete(1)
    assert np.isclose(table["copy"], table.kg / table.part**2, rtol=1e-4).mean() > 0.998
