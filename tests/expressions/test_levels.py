"""A level that an expression names must exist."""

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs.expressions import parse_expression, parse_formula
from fcs.expressions.expression import check_levels, level_codes

TABLE = pd.DataFrame(
    {
        "text": ["no", "yes", None, "ex"],
        "kind": pd.Categorical(["no", "yes", "no", None], ["no", "yes", "never seen"]),
        "flag": [True, False, True, True],
        "k": [1.0, 2.0, np.nan, 2.0],
    }
)


def check(text, *tables):
    check_levels([parse_expression(text, TABLE.columns)], tables or [TABLE])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text != 'No'", "no level 'No'. Its levels are 'ex', 'no', 'yes'. Did you mean 'no'"),
        ("'maybe' == kind", "no level 'maybe'.*declare it"),
        ("k > 1 & !(kind %in% c('yes', 'maybe'))", "no level 'maybe'"),
        ("text %in% c('ex', 'Yes')", "Did you mean 'yes'"),
        ("text %in% c('a', 'b')", "no level 'a', 'b'"),
        ("ifelse(as.character(kind) == 'y', 1, 0)", "no level 'y'"),
        ("kind == 1", "no level '1'"),
        ("text == TRUE", "no level 'TRUE'"),
        ("flag == 'True'", "Its levels are 'FALSE', 'TRUE'"),
        ("k == 'yes'", "k holds numbers, so is never 'yes'"),
        ("factor(k) == 3", "no level '3'"),
        ("cut(k, c(0, 1, 2)) == '(0, 1]'", r"Did you mean '\(0,1\]'"),
        ("factor(text, levels = c('no', 'Yes', 'ex'))", "no level 'Yes'"),
        ("ordered(k, c('low', 'high'))", "holds numbers"),
    ],
)
def test_a_level_that_does_not_exist_is_refused(text, message):
    with pytest.raises(fcs.FcsValueError, match=message):
        check(text)


def test_levels_that_exist_and_numbers_pass():
    texts = [
        *("kind == 'never seen'", "text %in% c('no', NA)", "text == kind", "flag == 1", "k == 7"),
        *("k == '2'", "k %in% 1:9", "factor(text, c('no', 'yes', 'ex', 'new'))"),
        *("factor(text, c('no', 'yes'))", "ifelse(flag, text, 'other') == 'other'"),
    ]
    assert [check(text) for text in texts] == [None] * len(texts)


def test_a_list_of_codes_may_hold_some_that_no_row_has():
    with pytest.warns(fcs.FcsWarning, match="no level 'I21'"):
        check("text %in% c('ex', 'I21')")


def test_one_table_with_the_level_is_enough():
    formula = parse_formula("k ~ I(text == 'ex')", TABLE.columns)
    design = formula.fix(iter([TABLE[:2], TABLE[2:]]))
    assert design.matrix(TABLE[:2])[:, 1].tolist() == [0, 0]
    with pytest.raises(fcs.FcsValueError, match="no level 'ex'"):
        formula.fix([TABLE[:2]])


def test_a_few_rows_show_the_levels_that_are_named():
    table = pd.DataFrame({"text": [f"P{k:03}" for k in range(500)]})
    expression = parse_expression("text %in% c('P250', 'P499')", table.columns)
    (codes,) = level_codes([expression], table)
    few = table[~pd.Series(codes).duplicated()]
    assert len(few) < 20
    assert expression.evaluate(few).sum() == 2
