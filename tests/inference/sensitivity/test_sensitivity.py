"""Sensitivity analysis: what moves, by how much, and where conclusions tip."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import fcs
from fcs.inference.sensitivity.grid import tipping_point

MODEL = fcs.lm("y ~ arm + x")


def trial(n=200, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=n), rng.integers(2, size=n)
    data = pd.DataFrame({"y": arm + x + noise * rng.normal(size=n), "x": x, "arm": arm})
    data.loc[rng.random(n) < 0.4, "y"] = np.nan
    data.loc[rng.random(n) < 0.3, "x"] = np.nan
    return data


def impute(data, **options):
    return fcs.mice(
        data, **{"m": 3, "maxit": 3, "seed": 1, "n_jobs": 1, **options}, print_flag=False
    )


def change(imp, column, delta, **options):
    moved = fcs.sensitivity(imp, MODEL, column, [delta], **options).imputations(delta)
    return moved.imp[column] - imp.imp[column]


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("options", [{}, {"method": "norm"}, {"maxit": 1}, {"by": "arm"}])
def test_no_departure_is_the_plain_run(options, feedback):
    imp = impute(trial(), **options)
    found = fcs.sensitivity(imp, MODEL, "y", [0], feedback=feedback, alpha=0.1)
    plain = fcs.pool(fcs.with_(imp, MODEL)).summary(conf_int=True, conf_level=0.9)
    assert list(found.table) == [
        *("delta", "term", "estimate", "std.error", "p.value", "conf.low", "conf.high")
    ]
    table = found.table.set_index("term").drop(columns="delta")
    np.testing.assert_array_equal(table, plain[table.columns])
    again = found.imputations(0)
    pd.testing.assert_frame_equal(again.complete("long"), imp.complete("long"), check_exact=True)
    pd.testing.assert_frame_equal(again.chain_mean, imp.chain_mean)


def test_chosen_cells_move_by_delta_exactly_and_passive_columns_follow():
    data = trial().assign(twice=lambda d: 2 * d.y)
    imp = impute(data, method={"twice": "~ 2 * y"})
    found = fcs.sensitivity(imp, MODEL, {"y": 2}, [0.25], rows="arm == 1")
    before, after = imp.complete(2), found.imputations(0.25).complete(2)
    np.testing.assert_allclose(after.y - before.y, 0.5 * (data.y.isna() & (data.arm == 1)))
    np.testing.assert_array_equal(after.twice, 2 * after.y)
    np.testing.assert_array_equal(after.x, before.x)
    assert found.moved.loc[0.25, "y"] == pytest.approx(0.5)


def test_feedback_reaches_other_columns_and_reports_what_it_amplifies():
    imp = impute(trial(noise=0.3), method="mnar.norm", ums=1e-9, maxit=10)
    found = fcs.sensitivity(imp, MODEL, "y", [1], feedback=True)
    moved = found.imputations(1)
    assert found.moved.loc[1, "y"] == pytest.approx((moved.imp["y"] - imp.imp["y"]).mean(axis=None))
    assert found.moved.loc[1, "y"] > 1.2
    assert not moved.imp["x"].equals(imp.imp["x"])


def test_scale_multiplies():
    imp = impute(trial())
    np.testing.assert_allclose(change(imp, "y", 1.5, how="scale"), 0.5 * imp.imp["y"])


def test_a_fractional_shift_of_integers_keeps_its_mean_and_the_dtype():
    imp = impute(trial(1500).assign(y=lambda d: (3 * d.y).round().astype("Int64")))
    moved = change(imp, "y", 0.3)
    assert (moved.dtypes == "Int64").all()
    assert set(np.unique(moved.to_numpy(int))) == {0, 1}
    assert moved.mean(axis=None) == pytest.approx(0.3, abs=0.04)


def test_bounds_and_gates_still_hold():
    data = trial().assign(y=lambda d: d.y.clip(upper=4).where(d.arm == 1, 0).mask(d.y.isna()))
    imp = impute(data, bounds={"y": (None, 4)}, only_if={"y": ("arm == 1", 0)})
    after = fcs.sensitivity(imp, MODEL, "y", [2]).imputations(2).complete(1)
    expected = (imp.complete(1).y + 2).clip(upper=4) * data.arm
    np.testing.assert_allclose(after.y[data.y.isna()], expected[data.y.isna()])


def graded(levels, ordered, method=None):
    """A category that nothing predicts, so that all cells have the same chances."""
    rng = np.random.default_rng(3)
    codes = rng.choice(
        len(levels), 6000, p=np.arange(1, len(levels) + 1) / sum(range(len(levels) + 1))
    )
    codes[2000:] = -1
    grade = pd.Categorical.from_codes(codes, levels, ordered=ordered)
    data = pd.DataFrame({"g": grade, "x": rng.normal(size=6000)})
    return impute(data, maxit=1, method=method)


def shares(imp):
    cells = np.array([column.cat.codes for _, column in imp.imp["g"].items()])
    return np.bincount(cells.ravel()) / cells.size


def moved_shares(imp, delta, **options):
    return shares(fcs.sensitivity(imp, fcs.lm("x ~ g"), "g", [1], **options).imputations(delta))


def test_log_odds_of_the_second_level_shift():
    imp = graded(["yes", "no"], False)
    expected = expit(logit(shares(imp)[1]) - 1)
    assert moved_shares(imp, -1)[1] == pytest.approx(expected, abs=0.015)
    np.testing.assert_array_equal(moved_shares(imp, np.exp(-1), how="scale"), moved_shares(imp, -1))


def test_one_level_gains_against_all_others():
    imp = graded(["a", "b", "c"], False)
    weights = shares(imp) * [np.e, 1, 1]
    np.testing.assert_allclose(moved_shares(imp, 1, level="a"), weights / weights.sum(), atol=0.015)
    with pytest.raises(fcs.FcsValueError, match="no order"):
        moved_shares(imp, 1)


@pytest.mark.parametrize("method", ["polr", "polyreg", "lda"])
def test_an_order_shifts_its_cumulative_log_odds(method):
    imp = graded(["low", "mid", "high"], True, method)
    expected = expit(logit(shares(imp).cumsum()[:-1]) - 1)
    np.testing.assert_allclose(moved_shares(imp, 1).cumsum()[:-1], expected, atol=0.015)


def test_the_tipping_point_has_p_equal_to_alpha():
    imp = impute(trial())
    # The estimate passes right through zero between two points where p is small.
    found = fcs.sensitivity(imp, MODEL, "y", [-8, 0, 1], rows=imp.data.arm == 1, alpha=0.01)
    assert (found.table.query("term == 'arm'")["p.value"] < 0.01).all()
    at = fcs.pool(fcs.with_(found.imputations(found.tipping_point["arm"]), MODEL)).summary()
    assert at.loc["arm", "p.value"] == pytest.approx(0.01, rel=0.05)
    assert at.loc["arm", "estimate"] > 0
    assert np.isnan(found.tipping_point["x"])
    assert "arm at -" in repr(found)


def test_the_nearest_crossing_on_either_side_is_chosen():
    def limits(delta):
        return np.array([(0.9 - delta) * (delta + 0.7), 5])

    assert tipping_point(limits, np.array([-1, 0, 1]), 0) == pytest.approx(-0.7, abs=1e-3)
    assert tipping_point(limits, np.array([-1, 0, 1]), 1) == pytest.approx(0.9, abs=1e-3)


def test_labels_of_any_type_and_threads():
    data = trial().rename(columns={"y": ("y", 1)}).set_axis(["r"] * 200)
    imp, model = impute(data), lambda d: MODEL(d.set_axis(["y", "x", "arm"], axis=1))
    one, two = (fcs.sensitivity(imp, model, ("y", 1), [1], n_jobs=k) for k in (1, 2))
    pd.testing.assert_frame_equal(one.table, two.table, check_exact=True)
    assert one.moved.to_numpy().item() == pytest.approx(1)


def test_a_compatible_run_is_moved_without_feedback_only():
    imp = impute(trial(), substantive=MODEL)
    np.testing.assert_allclose(change(imp, "y", 1), 1)
    with pytest.raises(fcs.FcsValueError, match="grow at each iteration"):
        change(imp, "y", 1, feedback=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": "yy"}, "Did you mean 'y'"),
        ({"columns": "arm"}, "No model of this run imputes"),
        ({"columns": {"y": "a"}}, "multiple of delta"),
        ({"columns": "b"}, "two values"),
        ({"columns": "c"}, "no log odds"),
        ({"columns": "x"}, "feedback=True"),
        ({"delta": []}, "list of numbers"),
        ({"delta": [np.nan]}, "finite"),
        ({"delta": [0], "how": "scale"}, "positive"),
        ({"how": "shfit"}, "Did you mean 'shift'"),
        ({"rows": "x > 0"}, "unknown in row"),
        ({"rows": "arm"}, "true or false"),
        ({"rows": "arm > 5"}, "pick some imputed cell"),
        ({"level": "a"}, "level is for the categories"),
        ({"alpha": 5}, "alpha"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    data = trial().assign(b=lambda d: 1.0 * (d.x > 0).mask(d.y.isna()), z=lambda d: d.x.abs() + 9)
    data = data.astype({"b": float}).assign(c=lambda d: d.b.astype("category"))
    data["c"] = data.c.sample(frac=1, random_state=0).array
    imp = impute(data, method={"c": "pmm"}, bounds={"z": ("x", None)}, maxit=1)
    with pytest.raises(fcs.FcsError, match=message):
        fcs.sensitivity(imp, MODEL, **{"columns": "y", "delta": [1], **arguments})


def test_a_run_that_cannot_be_repeated_is_refused():
    imp = impute(trial())
    with pytest.raises(fcs.FcsValueError, match="Repeating this run"):
        fcs.sensitivity(imp.filter("arm == 1"), fcs.lm("y ~ x"), "y", [1])
    with pytest.raises(fcs.FcsValueError, match="no iteration"):
        fcs.sensitivity(impute(trial(), maxit=0), MODEL, "y", [1])
    with pytest.raises(fcs.FcsValueError, match="moved by"):
        fcs.sensitivity(imp, MODEL, "y", [1]).imputations(1).iterate()
