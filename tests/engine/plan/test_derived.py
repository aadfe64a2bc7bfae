"""Passive columns, formulas and post-processing."""

import numpy as np
import pandas as pd
import pytest
from support.cases import accuracy, assert_faithful, base, mixed, punch, quiet

import fcs

DATA, TRUTH = base()


def bodies():
    rng = np.random.default_rng(0)
    hgt = rng.normal(170, 9, 300)
    data = pd.DataFrame({"hgt": hgt, "wgt": hgt - 100 + rng.normal(0, 7, 300)})
    data["waist"] = punch(data.wgt / hgt**2 * 3e4 + rng.normal(size=300), 0.2, 3)
    data = data.assign(hgt=punch(data.hgt, 0.2, 1), wgt=punch(data.wgt, 0.2, 2))
    return data.assign(bmi=data.wgt / (data.hgt / 100) ** 2)


@pytest.mark.parametrize(
    "rule",
    ["~I(wgt/(hgt/100)^2)", fcs.passive(lambda d: d.wgt / (d.hgt / 100) ** 2, uses=["wgt", "hgt"])],
)
@pytest.mark.parametrize("order", [None, ["bmi", "hgt", "waist", "wgt"], "monotone"])
def test_a_passive_column_is_exact_and_its_feedback_is_cut(rule, order):
    imp = fcs.mice(bodies(), method={"bmi": rule}, visit_sequence=order, seed=1)
    assert_faithful(imp, bodies())
    for table in imp:
        np.testing.assert_allclose(table.bmi, table.wgt / (table.hgt / 100) ** 2, rtol=1e-14)
        assert table.bmi.corr(table.waist) > 0.9
    assert imp.predictor_matrix.bmi.to_dict() == {"hgt": 0, "wgt": 0, "waist": 1, "bmi": 0}
    assert imp.logged_events.query("meth == 'feedback'").dep.tolist() == ["hgt", "wgt"]


@pytest.mark.parametrize(
    ("empty", "rule"),
    [
        (np.nan, "~ big * 1"),
        (None, "~ ifelse(big, 'heavy', 'light')"),
        (None, "~ bmi / 2"),
        (
            pd.Categorical([None] * 300, ["thin", "fat"]),
            "~ cut(bmi, c(0, 25, 99), c('thin', 'fat'))",
        ),
    ],
)
def test_passive_columns_follow_each_other_in_any_order(empty, rule):
    data = bodies()
    data.insert(0, "big", pd.array([None] * 300, dtype="boolean"))
    data.insert(0, "last", empty)
    imp = quiet(data, method={"last": rule, "big": "~ bmi > 25", "bmi": "~ wgt / hgt^2 * 1e4"})
    assert_faithful(imp, data)
    for table in imp.iterate():
        assert (table.big == (table.bmi > 25)).all()
        by_rule = table.bmi if "/" in rule else table.big
        assert table["last"].groupby(by_rule).nunique().max() == 1 < table["last"].nunique()


def test_a_passive_summary_sees_all_rows():
    imp = fcs.mice(DATA.assign(c=DATA.y * np.nan), method={"c": "~ y - mean(y)"}, seed=1)
    for table in imp:
        np.testing.assert_allclose(table.c, table.y - table.y.mean())


@pytest.mark.parametrize(
    ("column", "method", "message"),
    [
        (np.nan, {"w": "~ w + 1"}, "'w' is defined by itself"),
        (np.nan, {"w": "~ y", "y": "~ w"}, "defined by each other"),
        (np.nan, {"w": "~ log(y)"}, "column 'w'.*not finite in row"),
        (np.nan, {"w": "~ log(x)"}, "column 'w'.*not finite in row"),
        (np.nan, {"w": "~ ifelse(y > 0, 'a', 'b')"}, "gives text. Start the column as None"),
        (np.nan, {"w": "~ why"}, "'why'"),
        (np.nan, {"w": "~ __import__('os')"}, "__import__"),
        (np.nan, {"w": fcs.passive(lambda d: d.z, ["x"])}, "column 'w' raised AttributeError"),
        (pd.array([None] * 200, dtype="Int64"), {"w": "~ x / 3"}, "'w' got fractions"),
    ],
)
def test_bad_passive_methods(column, method, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.mice(DATA.assign(w=column), method=method)


def test_a_formula_recovers_an_interaction_of_imputed_columns():
    truth = DATA.x * DATA.z + DATA.x**2 + 0.2 * np.random.default_rng(5).normal(size=200)
    data = DATA.assign(y=truth.mask(DATA.y.isna()), z=DATA.z.mask(DATA.y.isna() & (DATA.x > 1)))
    data["clue"] = DATA.z + 0.05 * np.random.default_rng(6).normal(size=200)
    matrix = fcs.make_predictor_matrix(data)
    plain = quiet(data, method="norm")
    imp = quiet(data, method="norm", formulas={"y": "~ x*z + I(x^2)"}, predictor_matrix=matrix)
    assert accuracy(imp, "y", truth) > 0.95 > 0.5 > accuracy(plain, "y", truth)
    assert imp.predictor_matrix.loc["y"].tolist() == [1, 1, 0, 0]
    assert imp.formulas == {"y": "y ~ x + z + I(x^2) + x:z"}


def test_a_formula_equals_least_squares_on_its_design():
    data = mixed(missing=0).assign(y=lambda d: punch(d.y, 0.3))
    formula = "y ~ kind * x + ns(count, 3) + flag:count + grade"
    imp = quiet(data, formulas=formula, method="norm.predict")
    design = fcs.expressions.parse_formula(formula, data.columns).fix([data]).matrix(data)
    gaps = data.y.isna()
    fitted = design[gaps] @ np.linalg.lstsq(design[~gaps], data.y[~gaps])[0]
    np.testing.assert_allclose(imp.imp["y"][1], fitted)


def test_formulas_alone_define_the_blocks():
    with pytest.warns(fcs.FcsWarning, match="no block or formula"):
        imp = fcs.mice(mixed(), formulas=["y + count ~ x + I(y^2)", "flag ~ ."], seed=1)
    assert imp.blocks == {"F1": ["y", "count"], "flag": ["flag"]}
    assert imp.complete().isna().sum().tolist() == [0, 0, 0, 0, 45, 45]
    assert "'I(y^2)'" in imp.logged_events.query("meth == 'feedback'").set_index("dep").out["y"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("log(y) ~ x", "must name columns"),
        ("y ~ log(x)", r"log\(x\) is not finite in row"),
        ("y ~ x + offset(z)", "no offset"),
        ("~ x", "needs a column on its left"),
        (["y ~ x", "y ~ z"], "two models for 'y'"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.mice(DATA, formulas=formula)


def test_post_edits_what_later_steps_see():
    data = mixed().assign(twice=np.nan)
    post = {
        "y": fcs.squeeze(-0.5, 0.5),
        "flag": lambda values, rows: values.where(rows.y < 0.5, "yes"),
        "twice": np.abs,
    }
    imp = fcs.mice(data, method={"twice": "~ 2 * y"}, post=post, seed=1)
    assert imp.imp["y"].abs().max(axis=None) == 0.5
    for table in imp:
        assert (table.flag[data.flag.isna() & (table.y >= 0.5)] == "yes").all()
        np.testing.assert_array_equal(table.twice, 2 * table.y.abs())


@pytest.mark.parametrize(
    ("column", "rule", "message"),
    [
        (DATA.y > 0, "~ y > 0", "has no gaps, so it cannot follow 'y'"),
        (DATA[["x", "y"]].sum(axis=1).mask(DATA.z > 1), "~ x + y", "rows where a source is not"),
        (DATA.y * 100, "~ y", "does not give its observed value in"),
    ],
)
def test_observed_values_that_contradict_a_passive_rule_get_a_warning(column, rule, message):
    with pytest.warns(fcs.FcsWarning, match=f"'w' is passive.*{message}"):
        fcs.mice(DATA.assign(w=column), method={"w": rule}, maxit=0)


def test_rounded_observed_values_agree_with_a_passive_rule():
    imp = fcs.mice(bodies().round({"bmi": 0}), method={"bmi": "~ wgt / hgt^2 * 1e4"}, maxit=0)
    assert "passive" not in imp.logged_events.meth.tolist()


def test_a_rule_warns_that_it_does_not_see_overimputed_cells():
    with pytest.warns(fcs.FcsWarning, match="'w' follows the observed values of 'y'"):
        fcs.mice(DATA.assign(w=2 * DATA.y), method={"w": "~ 2 * y"}, where="all", maxit=0)


def stays(zone=None):
    start = pd.Timestamp("2020-03-01", tz=zone) + pd.to_timedelta(DATA.x.round(1), unit="D")
    days = (10 * DATA.y + 50).round()
    # Given NaN, to_timedelta rounds uninitialised memory, and may warn of an overflow.
    span = pd.to_timedelta(days.fillna(0), unit="D").mask(days.isna())
    return pd.DataFrame({"start": start, "days": days, "end": start + span, "span": span})


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_an_expression_gives_times_in_days(zone):
    method = {"days": "sample", "end": "~ start + days", "span": "~ end - start"}
    table = fcs.mice(stays(zone), method=method, seed=1).complete()
    span = pd.to_timedelta(table.days, unit="D")
    assert (table.end - table.start - span).abs().max() < pd.Timedelta(1, "ms")
    assert (table.span == span).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": {"days": fcs.passive(lambda d: d.span, ["span"])}}, "they are times"),
        ({"method": {"span": fcs.passive(lambda d: d.days, ["days"])}}, "without a unit"),
        ({"bounds": {"span": (0, 60)}}, "without a unit"),
        ({"bounds": {"end": (2020, None)}}, "without a unit"),
    ],
)
def test_numbers_and_times_are_never_exchanged_as_ticks(arguments, message):
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.mice(stays(), **arguments)


def test_post_cannot_shift_integers_by_a_fraction():
    with pytest.raises(fcs.FcsValueError, match="'count' got fractions"):
        quiet(mixed().astype({"count": "Int64"}), post={"count": lambda values: values + 0.4})


def test_a_rule_need_not_hold_for_starting_values():
    end = DATA.x + TRUTH.abs() + 0.01
    data = pd.DataFrame({"start": punch(DATA.x, 0.3, 1), "z": punch(DATA.z, 0.2, 5)})
    data = data.assign(end=punch(end, 0.3, 2), span=np.nan)
    method = {"start": "norm", "end": "norm", "span": "~ log(end - start)"}
    bounds = {"end": ("start", None), "start": (None, "end")}
    for maxit in (1, 2):
        table = quiet(data, method=method, bounds=bounds, maxit=maxit).complete()
        np.testing.assert_allclose(table.span, np.log(table.end - table.start))
    with pytest.raises(fcs.FcsValueError, match="not finite"):
        quiet(data, method=method, maxit=1)


def test_post_gets_times_with_their_zone():
    data = stays("Europe/Paris")[["start", "end"]]
    imp = quiet(data, post={"end": lambda values, rows: rows.start + pd.Timedelta(days=1)})
    assert (imp.imp["end"][1] == (data.start + pd.Timedelta(days=1))[data.end.isna()]).all()
