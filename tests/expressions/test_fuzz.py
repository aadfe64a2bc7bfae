"""Any string gives a value or an FcsError."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st
from support.regression_data import table

import fcs
from fcs.expressions import parse_expression, parse_formula
from fcs.expressions.elementwise import INFIX
from fcs.expressions.registry import FUNCTIONS

DATA = table()[:9]
ATOMS = [
    *["x", "z", "k", "a", "b", "o", "l", "gap", "f", ".", "0", "1", "2", "3", "0.5", "1e308"],
    *["TRUE", "FALSE", "NA", "NULL", "Inf", "'u'", "'mid'", "''", "c(1, 3)", "c('u', 'v')"],
    "cbind(x, gap)",
]
SIGNS = [*INFIX, "~", "||"]


def calls(inner):
    def call(name):
        keywords = st.sampled_from(["", "", *(f"{one} = " for one in FUNCTIONS[name].names)])
        arguments = st.lists(st.tuples(keywords, inner).map("".join), max_size=2)
        return st.builds(lambda x, rest: f"{name}({', '.join([x, *rest])})", inner, arguments)

    return st.sampled_from(sorted(FUNCTIONS)).flatmap(call)


def grow(inner):
    return (
        calls(inner)
        | st.tuples(inner, st.sampled_from(SIGNS), inner).map(" ".join)
        | st.builds("{}({})".format, st.sampled_from(["", "-", "!", "offset", "strata"]), inner)
    )


TEXTS = (
    st.recursive(st.sampled_from(ATOMS), grow, max_leaves=6)
    | st.lists(st.sampled_from([*ATOMS, *SIGNS, *'(),=`"\\ ', "log("])).map("".join)
    | st.text()
)


def attempt(text):
    with suppress(fcs.FcsError):
        assert len(parse_expression(text, DATA.columns).evaluate(DATA)) == len(DATA)
    with suppress(fcs.FcsError):
        design = parse_formula("y ~ " + text, DATA.columns, specials={"|"}).fix([DATA, DATA[::-1]])
        assert design.matrix(DATA).shape == (len(DATA), len(design.names))


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(TEXTS)
def test_any_text_gives_a_value_or_an_error(text):
    attempt(text)
