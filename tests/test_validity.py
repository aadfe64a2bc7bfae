"""A short run of the validity study, and the study's own arithmetic."""

from dataclasses import dataclass

import numpy as np
import pytest

import fcs
from benchmarks.validity import analyses, report, store
from benchmarks.validity.replications import Tally, impute, run
from benchmarks.validity.scenarios import PLANS, Scenario
from benchmarks.validity.verdicts import misses, shortfalls
from fcs.methods.categorical import Logreg, Polr, Polyreg
from fcs.methods.matching import Pmm
from fcs.methods.normal import Norm


def undrawn(method):
    return dataclass(frozen=True)(type("Undrawn", (method,), {"uncertainty": "none"}))()


def covers(method, kind):
    """Whether the three estimands' intervals cover 80% of the time; undrawn ones cover near 67%."""
    tallies = run(Scenario(kind, "MCAR", 90, 1000), range(40), method)
    return sum(tallies.values(), Tally()).coverage > 0.8


@pytest.mark.parametrize(
    ("name", "without_draw", "kind"),
    [
        ("pmm", Pmm(matchtype=0), "numeric"),
        ("norm", undrawn(Norm), "numeric"),
        ("logreg", undrawn(Logreg), "binary"),
        ("polyreg", undrawn(Polyreg), "unordered"),
        ("polr", undrawn(Polr), "ordered"),
    ],
)
def test_intervals_cover_with_the_parameter_draw_and_not_without(name, without_draw, kind):
    assert covers(name, kind)
    assert not covers(without_draw, kind)


def test_the_study_pools_as_a_user_would():
    scenario = Scenario("numeric", "MAR", 30, 100)
    fits = fcs.with_(impute(scenario, 0, "norm"), fcs.lm("x ~ y + z"))
    wanted = fcs.pool(fits).summary(conf_int=True).loc["y"]
    tally = run(scenario, range(1), "norm")["covariate"]
    assert tally.error + scenario.population.truth["covariate"] == pytest.approx(wanted["estimate"])
    assert tally.width == pytest.approx(wanted["conf.high"] - wanted["conf.low"])


def test_firths_estimate_adds_a_half_to_each_count_of_a_two_by_two_table():
    x, event = np.repeat([[0.0, 0, 1, 1], [0, 1, 0, 1]], [7, 3, 0, 9], axis=1)[:, None]
    assert analyses.log_odds(event, x)[0] == pytest.approx(np.log(7.5 * 9.5 / 3.5 / 0.5), abs=2e-3)


def tally(coverage, bias=0.0, count=2000):
    return Tally(count, coverage * count, bias * count, (1 + bias**2) * count, count)


def test_verdicts_allow_three_monte_carlo_errors():
    assert misses(tally(0.925, 0.26)) == misses(tally(0.981)) == []
    assert misses(tally(0.923, -0.28)) == ["covers too little", "biased"]
    assert misses(tally(0.983)) == ["covers too much"]
    assert misses(tally(0.89), complete=tally(0.9)) == []
    assert shortfalls(tally(0.91), tally(0.99, count=200)) == []
    assert len(shortfalls(tally(0.89, 0.3), tally(0.95, count=200))) == 2


def test_a_resumed_cell_equals_one_run(tmp_path):
    scenario, path = Scenario("ties", "MAR", 50, 100), tmp_path / "results.csv"
    key = "fcs", "pmm", scenario.name
    store.save(key, store.Cell(2, run(scenario, range(2), "pmm")), path)
    resumed = store.load(path)[key].extended(5, run(scenario, range(2, 5), "pmm"))
    for name, whole in run(scenario, range(5), "pmm").items():
        assert vars(resumed.tallies[name]) == pytest.approx(vars(whole), abs=1e-5)


def test_every_proper_method_has_scenarios_in_which_it_should_hold():
    methods = fcs.list_methods().query("plugin == 'fcs'")
    proper = {name for name, abilities in methods["abilities"].items() if "proper" in abilities}
    assert proper <= {name for name, plan in PLANS.items() if plan.holds and plan.scenarios}


def test_the_page_shows_the_stored_results():
    page = report.PAGE.read_text("utf-8")
    assert report.rebuilt(page, store.load()) == page
