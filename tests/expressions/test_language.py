"""Names, types, limits and errors of expressions and formulas."""

import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
from support.regression_data import table

import fcs
from fcs.expressions import parse_expression, parse_formula

DATA = table()


def evaluate(text, data):
    return parse_expression(text, data.keys()).evaluate(data)


def test_any_label_is_reached_by_its_text():
    labels = ["Solar.R", "âge", "a b", "x`y", "if", 7, ("u", 1), "T", "NA", "log"]
    data = pd.DataFrame([2.0 ** np.arange(10)], columns=pd.Index(labels, tupleize_cols=False))
    text = "~ Solar.R + a\u0302ge + `a b` + `x\\`y` + if + `7` + `('u', 1)` + T + `NA` + log"
    expression = parse_expression(text, data.columns)
    assert expression.columns == tuple(labels)
    assert expression.evaluate(data) == [1023]
    formula = parse_formula("`7` ~ .", data.columns)
    assert [term.column for term in formula.terms] == [one for one in labels if one != 7]
    assert formula.fix([data]).names[1:4] == ("Solar.R", "âge", "`a b`")


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "float32", "int64[pyarrow]", object])
def test_numbers_of_any_dtype(dtype):
    if dtype == "int64[pyarrow]":
        pytest.importorskip("pyarrow")
    data = {"k": pd.Series([3, None, 2**20], index=list("aab"), dtype=dtype)}
    np.testing.assert_array_equal(evaluate("k^2", data), [9, np.nan, 2.0**40])


@pytest.mark.parametrize("dtype", ["boolean", "category", object])
def test_truth_values_of_any_dtype(dtype):
    data = pd.DataFrame({"l": pd.Series([True, None, False], dtype=dtype)})
    np.testing.assert_array_equal(evaluate("l & TRUE", data), [1, np.nan, 0])
    assert parse_formula("~ l", data).fix([data]).names == ("(Intercept)", "lTRUE")


@pytest.mark.parametrize("dtype", ["string", object])
def test_text_is_sorted_as_in_a_dictionary(dtype):
    data = pd.DataFrame({"t": pd.Series(["Yes", None, "no", "été"], dtype=dtype)})
    assert parse_formula("~ 0 + t", data).fix([data]).names == ("tété", "tno", "tYes")


def test_times_are_days():
    start = pd.Series(pd.to_datetime(["2020-01-01", None], utc=True))
    data = {"start": start, "stop": start + pd.Timedelta(hours=36), "stay": start - start}
    np.testing.assert_array_equal(evaluate("stop - start + stay", data), [1.5, np.nan])


def test_the_result_is_the_callers_own():
    data = {"x": np.ones(3), "f": pd.Categorical(list("aba"))}
    evaluate("I(x)", data)[:] = 0
    evaluate("f", data)[:] = "b"
    assert (data["x"].sum(), list(data["f"])) == (3, list("aba"))
    assert evaluate("2", data).tolist() == [2, 2, 2]


def test_ifelse_keeps_labels():
    assert list(evaluate("ifelse(x > 0, a, 'none')", DATA)) == list(
        DATA.a.astype(str).where(DATA.x > 0, "none")
    )


def test_dplyr_helpers():
    np.testing.assert_array_equal(evaluate("coalesce(gap, x)", DATA), DATA.gap.fillna(DATA.x))
    np.testing.assert_array_equal(evaluate("between(k, 2, 4)", DATA), DATA.k.between(2, 4))


@pytest.mark.parametrize(
    ("text", "rowwise"),
    [
        ("~I(y/(z/100)^2)", True),
        ("factor(ifelse(x > 0, 'p', 'n'))", True),
        ("cut(x, c(-Inf, 0, Inf), labels = c('n', 'p'))", True),
        ("as.integer(factor(k, levels = 0:9))", True),
        ("k %in% c(1, 2)", True),
        ("rowMeans(cbind(x, z))", True),
        ("as.integer(factor(k))", False),
        ("factor(l, labels = c('n', 'y'))", False),
        ("cut(x, 3)", False),
        ("cut(x, c(-9, median(x), 9))", False),
        ("k %in% w", False),
        ("c(scale(x))", False),
    ],
)
def test_rowwise(text, rowwise):
    assert parse_expression(text, DATA.columns).rowwise is rowwise


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuont + 1", "Did you mean 'count'"),
        ("sqr(x)", "Did you mean 'sqrt'"),
        ("__import__('os')", "unexpected"),
        ("eval('1')", "no function eval"),
        ("d$x", "without its table"),
        ("x = 1", "Compare with '=='"),
        ("l == True", "R spells True as TRUE"),
        ("l && l", "Use '&'"),
        ("0 < x < 1", "cannot be chained"),
        ("log(x", "ends too soon"),
        ("a == 'x", "never closed"),
        ("a + 1", "as.numeric"),
        ("a > 'east'", "ordered category"),
        ("o > 'huge'", "not among the ordered levels"),
        ("k == c(1, 2)", "%in%"),
        ("ifelse(l, a, 0)", "mixes a category"),
        ("log(x, bsae = 2)", "no argument 'bsae'"),
        ("mean(x, z)", "too many arguments"),
        ("relevel(a, 'nort')", "Did you mean 'north'"),
        ("poly(x, 2)", "2 columns"),
        ("1:1e9", "10,000"),
        ("(" * 5000 + "x" + ")" * 5000, "nested more than 64"),
        ("-" * 5000 + "x", "nested more than 64"),
        ("x^" * 5000 + "x", "nested more than 64"),
        ("x+" * 30_000 + "x", "50,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_expression(text, message):
    with pytest.raises(fcs.FcsError, match=message):
        evaluate(text, DATA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y + x", "not a formula"),
        ("y ~ . - cuont", "Did you mean 'count'"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ x^0.5", "For a power"),
        ("y ~ x + (1 | g)", "fcs.lmer"),
        ("Surv(z, l) ~ x", "fcs.coxph"),
        ("y ~ x:offset(z)", "by itself"),
        ("y ~ .^1000", "5,000 terms"),
        ("y ~ factor(x):factor(z):a", "10,000 columns"),
        ("y ~ poly(w, 4)", "distinct values"),
    ],
)
def test_bad_formula(text, message):
    with pytest.raises(fcs.FcsError, match=message):
        parse_formula(text, DATA.columns).fix([DATA])


def test_a_long_sum_is_not_deep():
    labels = [f"x{i}" for i in range(3000)]
    assert len(parse_formula("~" + "+".join(labels), labels).terms) == 3000
    assert evaluate("+".join(labels), dict.fromkeys(labels, np.ones(1))) == [3000]


def test_parts_of_a_formula():
    formula = parse_formula("y + pos ~ x + log(z):a + offset(w) + b - b", DATA.columns)
    assert formula.response_columns == ("y", "pos")
    assert formula.columns == ("y", "pos", "x", "z", "a", "w")
    assert [(t.columns, t.column) for t in formula.terms] == [(("x",), "x"), (("z", "a"), None)]


def test_special_terms():
    formula = parse_formula(
        "Surv(z, l) ~ x + strata(a, b) + cluster(g) + (x || g) + (0 + z | a/b)",
        DATA.columns,
        specials={"Surv", "strata", "cluster", "|"},
    )
    assert [one.text for one in (*formula.strata, *formula.clusters)] == ["a", "b", "g"]
    assert [(r.intercept, [t.label for t in r.terms], r.group.label) for r in formula.random] == [
        (True, [], "g"),
        (False, ["x"], "g"),
        (False, ["z"], "b:a"),
        (False, ["z"], "a"),
    ]


def test_bases_and_levels_are_fixed_over_all_tables():
    tables = [DATA, DATA.assign(x=DATA.x * 2 + 1, k=DATA.k.replace(1, 50))]
    design = parse_formula("~ 0 + poly(x, 2) + scale(x) + factor(k)", DATA.columns).fix(tables)
    stacked = np.vstack([design.matrix(one) for one in tables])
    np.testing.assert_allclose(stacked[:, :2].T @ stacked[:, :2], 2 * np.eye(2), atol=1e-12)
    np.testing.assert_allclose(stacked[:, :3].sum(axis=0), 0, atol=1e-11)
    assert {"factor(k)1", "factor(k)50"} <= set(design.names)
    with pytest.raises(fcs.FcsValueError, match="'51' is new"):
        design.matrix(DATA.assign(k=51))


def test_fixing_lets_go_of_each_table():
    alive = []

    def tables():
        for shift in range(5):
            assert sum(reference() is not None for reference in alive) <= 1
            x = DATA.x.to_numpy() + shift
            alive.append(weakref.ref(x))
            yield {"x": x, "a": DATA.a}

    assert len(parse_formula("~ a * x + ns(x, 2)", DATA.columns).fix(tables()).names) == 8


def test_a_plain_model_needs_no_heavy_import():
    code = (
        "import sys, fcs; data = fcs.datasets.load('nhanes2');"
        "fcs.lm('chl ~ age + bmi')(data); fcs.glm('hyp ~ bmi', 'binomial')(data);"
        "heavy = {'numba', 'statsmodels', 'scipy.stats', 'scipy.interpolate'};"
        "assert not heavy & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
