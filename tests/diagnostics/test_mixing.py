import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import paths
from support.cases import base, quiet

import fcs
from fcs.diagnostics import effective_size, rhat

R = json.loads((paths.FIXTURES / "diagnostics/convergence.json").read_text())


@pytest.mark.parametrize("case", R["stan"].values(), ids=R["stan"])
def test_figures_are_those_of_stan(case):
    assert_allclose(rhat(case["draws"]), case["rhat"])
    assert_allclose(effective_size(case["draws"]), case["ess"])


@pytest.mark.parametrize("statistic", [rhat, effective_size])
def test_quantities_do_not_affect_each_other(statistic):
    # The ties of one quantity end at the value where those of the next begin.
    draws = np.random.default_rng(0).integers(0, 2, (4, 51, 90)) + np.arange(90)
    assert_allclose(statistic(draws), [statistic(draws[..., at]) for at in range(90)])


def test_degenerate_traces_spoil_only_themselves():
    draws = np.random.default_rng(0).normal(size=(3, 9, 2, 2))
    draws[..., 0, 1], draws[0, 0, 1, 0] = 0.1, np.nan
    draws[..., 1, 1] = [[0.1], [0.2], [0.3]]
    assert_allclose(rhat(draws), [[rhat(draws[..., 0, 0]), np.nan], [np.nan, np.inf]])
    assert np.isnan(effective_size(draws)).tolist() == [[False, True], [True, False]]
    assert np.isnan(rhat(draws[:, :3])).all()


@pytest.mark.parametrize("parameter", ["mean", "sd"])
def test_convergence_is_that_of_mice(parameter):
    run, expected = R["run"], R["run"][f"table_{parameter}"]
    record = quiet(fcs.datasets.load("nhanes"), m=4, maxit=0)._record
    moments = {name: np.array([run["mean"][name], run["var"][name]]) for name in run["mean"]}
    imp = fcs.Mids(dataclasses.replace(record, iteration=9, moments=moments))
    table = fcs.convergence(imp, parameter=parameter).sort_values(["vrb", ".it"])
    assert list(table.columns) == list(expected)
    assert table["vrb"].tolist() == expected["vrb"]
    assert_allclose(table["ac"], np.array(expected["ac"], float))
    late = (table[".it"] >= 4).to_numpy()
    # rstan 2.21 turns ranks into scores with the offset 1/2, where the paper has 3/8.
    assert_allclose(table["psrf"][late], np.array(expected["psrf"])[late], rtol=0.03)
    assert table["psrf"][~late].isna().all()


def test_chains_that_stand_apart_are_noticed():
    data, _ = base()
    data["copy"] = data["y"] + np.random.default_rng(0).normal(0, 0.01, len(data))
    stuck = fcs.convergence(quiet(data, method="mnar.norm", ums=1e-9, maxit=20)).iloc[-1]
    mixed = fcs.convergence(quiet(data.drop(columns="copy"), method="norm", maxit=20)).iloc[-1]
    assert stuck["psrf"] > 2 > 1.1 > mixed["psrf"]
    assert stuck["ac"] > 0.9 > 0.4 > abs(mixed["ac"])


def test_convergence_says_what_it_lacks(run, awkward):
    assert list(fcs.convergence(awkward, "gr", columns=("when", 1))["vrb"]) == [("when", 1)] * 4
    for imp, cure in [(quiet(base()[0], maxit=2), "4 iterations"), (run.filter("x > 0"), "traces")]:
        with pytest.raises(fcs.FcsValueError, match=cure):
            fcs.convergence(imp)
