from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fcs
from benchmarks import exchange, report
from benchmarks.run import Run
from benchmarks.scores import accuracy, brier, crps
from benchmarks.simulated import simulate
from benchmarks.suites import agreement, methods, tables

MIXED = tables.DESIGNS[3]


@pytest.mark.parametrize("m", [2, 5])
@pytest.mark.parametrize("y", [0.0, 1.5])
def test_crps_is_unbiased_for_the_normal_closed_form(m, y):
    draws = np.random.default_rng(1).normal(size=(m, 200_000))
    exact = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - 1 / np.sqrt(np.pi)
    assert crps(draws, np.full(200_000, y)) == pytest.approx(exact, abs=0.005)


def test_brier_is_unbiased_for_its_closed_form():
    draws = np.random.default_rng(1).choice(3, (5, 200_000), p=[0.5, 0.3, 0.2])
    assert brier(draws, np.ones(200_000)) == pytest.approx(0.25 + 0.49 + 0.04, abs=0.005)


def test_leaving_out_the_noise_scores_worse():
    truth, *draws = np.random.default_rng(1).normal(size=(6, 50_000))
    assert crps(np.array(draws), truth) == pytest.approx(1 / np.sqrt(np.pi), abs=0.01)
    assert crps(np.zeros((5, 50_000)), truth) == pytest.approx(np.sqrt(2 / np.pi), abs=0.01)


@pytest.mark.parametrize("design", tables.DESIGNS, ids=lambda design: design.title)
def test_tables_are_missing_at_random_in_their_share(design):
    data, truth = simulate(design)
    missing = data.isna()
    assert data.shape == (design.rows, design.columns)
    assert not missing["x0"].any()
    assert missing.iloc[:, 1:].mean(axis=None) == pytest.approx(design.share, abs=0.003)
    assert_allclose(missing.mean().iloc[1:], design.share, atol=0.015)
    assert data.equals(truth.mask(missing))
    assert truth["x0"].corr(truth["x1"]) == pytest.approx(0.65, abs=0.03)
    assert missing["x1"].corr(truth["x0"]) > 0.2
    assert abs(missing["x1"].corr(truth["x1"] - 0.65 * truth["x0"])) < 0.04


def test_mixed_table_survives_the_exchange(tmp_path):
    data, truth = simulate(MIXED)
    kinds = [(len(c.cat.categories), c.cat.ordered) for _, c in data.iloc[:, 18:].items()]
    assert kinds == [(2, False)] * 6 + [(4, False)] * 3 + [(5, True)] * 3
    assert exchange.read_table(exchange.write_table(data, tmp_path / "table")).equals(data)
    cells = exchange.numbers(truth).T[data.isna().to_numpy().T]
    np.array([cells, cells]).tofile(tmp_path / "cells")
    completed = list(exchange.read_completed(data, tmp_path / "cells"))
    assert_array_equal(completed[1], exchange.numbers(truth))
    scores = accuracy(completed, data, truth)
    assert_allclose([scores["crps"], scores["brier"], scores["error"]], 0, atol=1e-12)


@pytest.mark.parametrize(("first", "seconds", "mark"), [(12, 10 + 25 * 2, "≈"), (None, 760, ">")])
def test_scaling_counts_the_set_up_once(first, seconds, mark):
    session = SimpleNamespace(run=lambda code: 10, run_within=lambda code, limit: first)
    assert tables.estimate(session, {}, limit=30) == {"seconds": seconds, "mark": mark}


def test_ratios_carry_the_marks_of_their_times():
    exact, bound = {"seconds": 2, "mark": ""}, {"seconds": 500, "mark": ">"}
    assert tables.relative_speed(exact, {"seconds": 100, "mark": "≈"}) == "≈ 50.0×"
    assert tables.relative_speed(exact, bound) == "> 250×"
    assert tables.relative_speed(bound, exact) == "< 0.00400×"
    assert tables.relative_speed(bound, dict(bound)) == tables.relative_speed(exact, {}) == "–"


def test_every_method_is_timed():
    titles = {case.title for case in methods.cases()}
    assert {f"`{name}`" for name in fcs.list_methods().index} <= titles


def test_difference_is_welchs_statistic():
    a, b = [1.0, 2, 4], [3.0, 7, 8, 9]
    assert agreement.difference(a, b) == pytest.approx(stats.ttest_ind(a, b, equal_var=False)[0])


def test_a_section_is_replaced_and_the_prose_kept():
    page = report.replace_section("Before\n", "small", "old") + "After\n"
    expected = "Before\n\n<!-- begin small -->\nnew\n<!-- end small -->\nAfter\n"
    assert report.replace_section(page, "small", "new") == expected


def test_a_tool_that_is_not_asked_for_is_recalled(tmp_path):
    def result(tools, case):
        run = Run("suite", tmp_path, False, tools, 1, 1, store=tmp_path)
        return run.result("statsmodels", case, lambda session: {"sum": session.value("1 + 2")})

    assert result(["statsmodels"], "case") == result([], "case") == {"sum": 3}
    assert result([], "another case") == {}
