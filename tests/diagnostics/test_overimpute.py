import numpy as np
import pandas as pd
import pytest
from support.cases import base, mixed, punch, quiet

import fcs
from fcs.methods.multilevel import ClusterNorm


def check(imp, *arguments, **options):
    options = {"m": 19, "folds": 3, "seed": 1, "n_jobs": 1, "print_flag": False, **options}
    return fcs.overimpute(imp, *arguments, **options)


def test_right_models_are_calibrated():
    table = check(quiet(mixed(900), maxit=2, method={"y": "norm"})).table
    assert list(table["measure"]) == ["coverage"] * 2 + ["agreement"] * 3
    assert (table["cells"] == 765).all()
    assert (abs(table["actual"] - table["expected"]) < 3 * table["std.error"]).all()


def test_overconfident_models_are_exposed():
    data = mixed(600)[["x", "y", "flag"]]
    imp = quiet(
        data, maxit=1, method={"y": "norm.predict"}, post={"flag": lambda v: ["no"] * len(v)}
    )
    table = check(imp).table
    assert table.loc["y", "actual"] < 0.1
    assert table.loc["flag", "expected"] - table.loc["flag", "actual"] > 0.4


def test_a_cell_is_never_its_own_donor():
    data, _ = base()
    result = check(quiet(data, maxit=1, donors=1))
    held, cells = result.held_out["y"], result.cells("y")
    assert not (held.draws == held.truth).any()
    pd.testing.assert_series_equal(cells["observed"], data["y"].dropna(), check_names=False)


def test_a_passive_column_does_not_give_the_cell_away():
    seen = []

    def spy(y, x, x_new, rng):
        seen.append(np.corrcoef(y, x[:, -1])[0, 1])
        return rng.choice(y, len(x_new))

    data = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 1)), columns=["y"])
    data = data.assign(w=punch(data["y"], 0.05, 1), y=punch(data["y"], 0.05))
    data["twice"] = 2 * data["y"]
    imp = quiet(data, m=1, maxit=1, method={"y": "sample", "w": spy, "twice": "~ 2 * y"})
    before = seen[-1]
    check(imp, "y", folds=2)
    assert before > 0.85 > 0.7 > seen[-1]


def test_skipped_questions_are_not_counted_as_successes():
    data, _ = base(300)
    data["y"] = data["y"].where(data["z"] > 0, 0)
    cells = check(quiet(data, maxit=1, only_if={"y": ("z > 0", 0)})).cells("y")
    assert cells.index.equals(data.index[(data["z"] > 0) & data["y"].notna()])


class Undeclared(ClusterNorm):
    abilities = frozenset({"multilevel"})


@pytest.mark.parametrize("method", ["2lonly.norm", ClusterNorm(), Undeclared()])
def test_a_cluster_level_value_is_held_out_in_its_whole_cluster(method):
    cluster = np.repeat(np.arange(40), 4)
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"g": cluster, "x": rng.normal(size=160), "y": rng.normal(size=40)[cluster]}
    )
    data["y"] = data["y"].mask(cluster < 5)
    codes = fcs.make_predictor_matrix(data)
    codes["g"] = -2
    imp = quiet(data, maxit=1, method={"y": method}, predictor_matrix=codes)
    row = check(imp).table.loc["y"]
    assert row["rmse"] > 0.7
    assert (row["cells"], row["std.error"]) == (35, pytest.approx(np.sqrt(0.9 * 0.1 / 35)))


def test_a_column_that_goes_missing_with_the_target_is_held_out_with_it():
    data, _ = base(300)
    imp = quiet(data.assign(lb=(2.2 * data["y"]).round(1)), maxit=1)
    assert check(imp, "y").table.loc["y", "rmse"] > 0.45  # The noise has SD 0.5.


def test_more_folds_than_cells_hold_out_one_cell_at_a_time():
    data, _ = base(20)
    assert len(check(quiet(data, maxit=1), folds=10**9).cells("y")) == data["y"].count()


def test_a_large_table_takes_one_run_and_a_seed_repeats_it():
    data, _ = base(2000)
    imp = quiet(data, m=1, maxit=1, where=data.isna() | (data > 2))
    first, second = (check(imp, "y", cells=100).cells("y") for _ in range(2))
    assert len(first) == 100
    pd.testing.assert_frame_equal(first, second)


def test_any_label_and_dtype(awkward):
    result = check(awkward, folds=2)
    assert list(result.table.index) == list(awkward.data.columns)
    assert result.cells("_level")["observed"].tolist() == awkward.data["_level"].dropna().tolist()
    assert result.plot().axes[0].get_title() == "$a^$ <b>"


def test_what_cannot_be_checked_is_refused(run):
    for imp, options, cure in [
        (run, {"columns": "x"}, "Nothing was imputed in 'x'"),
        (run, {"m": 5}, "at least 19"),
        (run.assign(v="y + 1"), {}, "was assigned"),
        (quiet(base(12)[0]), {}, "10 observed"),
    ]:
        with pytest.raises(fcs.FcsValueError, match=cure):
            check(imp, **options)
