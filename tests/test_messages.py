"""What errors advise, and what results print."""

import ast
from pathlib import Path

import numpy as np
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


def test_one_error_names_every_column_that_cannot_be_imputed():
    data = fcs.datasets.load("nhanes2").assign(a=np.nan, b=np.nan, spared=np.nan)
    method = {"hyp": "norm", "chl": "logreg", "spared": ""}
    with pytest.raises(fcs.FcsError) as caught:
        fcs.mice(data, method=method)
    starts = ["Column 'hyp' has 2 levels", "Column 'chl' is numeric", "Columns 'a', 'b' have no"]
    for line, start in zip(str(caught.value).splitlines(), starts, strict=True):
        assert line.startswith(start)
    with pytest.raises(fcs.FcsError, match=r"(?s)'far' is infinite.*Columns 'a', 'b' have no"):
        fcs.mice(data.assign(far=np.inf), method={"spared": ""})


def test_one_error_names_every_faulty_constraint():
    data = fcs.datasets.load("nhanes2")
    with pytest.raises(fcs.FcsError, match=r"(?s)'chl' must be a pair.*'hyp'.*'bmi' leave no"):
        fcs.mice(data, only_if={"chl": "bmi > 1"}, bounds={"hyp": (0, 1), "bmi": (2, 1)})


@pytest.mark.filterwarnings("ignore::fcs.FcsWarning")
def test_results_print_on_a_windows_console():
    air = fcs.datasets.load("airquality")[["Ozone", "Solar.R", "Wind", "Temp"]]
    imp = fcs.mice(air, m=2, maxit=4, seed=1)
    full, small = (imp.with_(fcs.lm(f"Ozone ~ {right}")) for right in ("Wind + Temp", "Wind"))
    pooled = full.pool()
    results = [
        *(imp, imp.imp, imp.logged_events, full, full[0], pooled, pooled.summary("all")),
        *(test(full, small) for test in (fcs.D1, fcs.D2, fcs.D3, fcs.anova)),
        *(fcs.pool_scalar([1, 2], [1, 1]), fcs.pool_r_squared(full), fcs.convergence(imp)),
        *(fcs.md_pattern(air), fcs.md_pairs(air), fcs.flux(air), fcs.little_test(air)),
        *(fcs.mcar(imp), fcs.ampute(air.dropna(), seed=1), fcs.list_methods()),
        fcs.overimpute(imp, "Ozone", seed=1),
    ]
    for result in results:
        assert f"{result}{result!r}".encode("cp1252")


def test_no_error_holds_a_character_that_a_windows_console_lacks():
    sources = [path.read_text("utf-8") for path in Path(fcs.__file__).parent.rglob("*.py")]
    trees = [ast.parse(source) for source in sources if not source.isascii()]
    raised = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Raise)]
    assert "".join(map(ast.unparse, raised)).encode("cp1252")
