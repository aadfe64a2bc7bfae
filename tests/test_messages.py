"""What errors advise, and what results print."""

import pandas as pd
import pytest

import fcs
from fcs.errors import suggestion
from fcs.expressions import parse_expression

FAMILIES = ["gaussian", "binomial", "quasibinomial", "poisson", "quasipoisson", "Gamma"]


@pytest.mark.parametrize(
    ("given", "known", "meant"),
    [
        ("gamma", FAMILIES, "'Gamma'"),
        ("binom", FAMILIES, "'binomial'"),
        ("guassian", FAMILIES, "'gaussian'"),
        ("quasi_poison", FAMILIES, "'quasipoisson'"),
        ("Solar_R", ["Solar.R", "Solar"], "'Solar.R'"),
        ("age", ["âge", "wage"], "'âge'"),
        ("pnm", ["pmm", "norm"], "'pmm'"),
        ("monotonic", ["monotone", "revmonotone"], "'monotone'"),
        ("2019", [2018, 2019], "2019"),
        ("armd", ["armb", "armc", "x"], "'armb' or 'armc'"),
    ],
)
def test_a_misspelt_name_is_put_right(given, known, meant):
    assert suggestion(given, known) == f"Did you mean {meant}?"


@pytest.mark.parametrize(
    ("given", "known"),
    [
        ("negative.binomial", FAMILIES),
        ("betabinomial", FAMILIES),
        ("lognormal", ["norm", "logreg"]),
        ("rcs", ["cos"]),
        ("lag", ["log"]),
        ("dnorm", ["pnorm"]),
        ("unordered", ["ordered"]),
        ("female", ["male"]),
        ("weight", ["height"]),
        ("wave3", ["wave1", "wave30"]),
        ("loglog", ["cloglog", "log"]),
        ("w", ["x"]),
        ("", ["?"]),
    ],
)
def test_a_name_that_means_something_else_is_not_advised(given, known):
    assert suggestion(given, known).startswith("The choices are")


def test_a_long_list_of_choices_begins_with_the_likeliest():
    known = [*(f"item{k}" for k in range(50)), "systolic_pressure"]
    assert suggestion("pressure", known).startswith("The choices are 'systolic_pressure'")


def test_a_function_of_another_package_gets_its_equivalent():
    with pytest.raises(fcs.FcsValueError, match=r"restricted cubic spline .* ns\(x, k - 1\)"):
        parse_expression("rcs(x, 4)", ["x"])
    with pytest.raises(fcs.FcsValueError, match=r"no function cor\(\). The manual"):
        parse_expression("cor(x, x)", ["x"])


def test_the_advice_on_relevel_of_an_ordered_category_works():
    table = pd.DataFrame({"f": pd.Categorical(["a", "b"], ordered=True)})
    with pytest.raises(fcs.FcsTypeError) as caught:
        parse_expression("relevel(f, 'b')", ["f"]).evaluate(table)
    advised = str(caught.value).split("Write ")[1].replace("...).", "'b')")
    assert list(parse_expression(advised, ["f"]).evaluate(table).categories) == ["b", "a"]
