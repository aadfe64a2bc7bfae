"""`Mids.impute`: the training models alone, on any rows."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from support.cases import (
    accuracy,
    assert_faithful,
    assert_same_chains,
    base,
    mixed,
    punch,
    quiet,
    unwarned,
)

import fcs
from fcs.methods.normal import Norm
from fcs.results.new_rows import models_of


@pytest.fixture(scope="module")
def run():
    return quiet(mixed(), m=3)


def trained(n=400, **arguments):
    return quiet(base(n)[0], **{"m": 2, **arguments})


def test_every_kind_is_filled_and_nothing_else_changes(run):
    new = mixed(80, seed=5).set_axis([f"r{i % 7}" for i in range(80)])
    before = new.copy()
    assert_faithful(run.impute(new, seed=1), before)
    pd.testing.assert_frame_equal(new, before)


def test_columns_are_matched_by_label_and_others_are_carried(run):
    new = mixed(40, seed=5)
    turned = new.iloc[:, ::-1].assign(note="a")
    result = run.impute(turned, seed=1)
    assert_faithful(result, turned)
    expected = run.impute(new, seed=1).complete(2)
    pd.testing.assert_frame_equal(result.complete(2)[new.columns], expected)
    assert result.predictor_matrix.loc["y"].tolist() == [1, 1, 1, 1, 0, 1, 0]
    assert "3 imputations of 40 rows" in repr(result)
    with pytest.raises(fcs.FcsValueError, match="lack the columns 'x'"):
        run.impute(new.drop(columns="x"))


def test_one_typed_in_row_with_a_subset_of_the_levels(run):
    row = {"x": 1, "y": None, "count": np.nan, "flag": "yes", "kind": None, "grade": np.nan}
    table = run.impute(pd.DataFrame([row]), seed=1).complete(1)
    assert table.notna().all(axis=None)
    assert table.dtypes[1:].tolist() == mixed().dtypes[1:].tolist()
    assert table.loc[0, "flag"] == "yes"


def test_categories_in_another_order_mean_the_same(run):
    new = mixed(40, seed=5)
    turned = new.assign(kind=new["kind"].cat.reorder_categories(list("abcd")))
    assert_same_chains(run.impute(new, seed=1), run.impute(turned, seed=1))


def test_a_row_gets_the_same_values_alone_as_beside_wild_rows(run):
    new = mixed(30, seed=5, missing=0.3)
    wild = new.assign(x=new["x"] * 1e6, y=1e9).set_axis(range(100, 130))
    with unwarned():
        together = run.impute(pd.concat([wild, new[::-1]]), seed=2).complete(3).loc[new.index]
    alone = pd.concat([run.impute(new[i : i + 1], seed=2).complete(3) for i in range(30)])
    pd.testing.assert_frame_equal(alone, together, check_exact=True)


@pytest.mark.parametrize("method", ["norm", "pmm", "cart", "function"])
def test_a_stream_of_equal_rows_under_one_seed_has_the_models_spread(method):
    def noisy(y, x, x_new, rng):
        return rng.normal(0, 0.5, len(x_new))

    data = base(400)[0].assign(x=lambda d: np.sign(d.x)).drop(columns="z")
    imp = quiet(data, m=1, method=noisy if method == "function" else method)
    rows = pd.DataFrame({"x": 1.0, "y": np.full(60, np.nan)})
    stream = [imp.impute(rows[i : i + 1], seed=1).imp["y"].iloc[0, 0] for i in range(60)]
    assert 0.35 < np.std(stream) < 1.3
    assert imp.impute(rows.set_axis([0] * 60), seed=1).imp["y"][1].nunique() > 30


def test_draws_follow_the_true_conditional_distribution():
    data = base(4000, missing=0)[0]
    imp = quiet(data, m=20, method="norm")
    table = imp.impute(data[:1000].assign(x=np.nan, y=np.nan), seed=1, maxit=20).complete("stacked")
    assert np.allclose(table.cov(), data.cov(), atol=0.05)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"method": fcs.make_method(base()[0])},
        {"predictor_matrix": fcs.quickpred(base()[0])},
        {"formulas": ["y ~ x + z"]},
        {"visit_sequence": "roman", "method": "norm"},
    ],
)
def test_a_column_that_was_complete_gets_a_model(arguments):
    new = base(300, seed=4, missing=0)[0]
    imp = trained(**arguments).impute(new.assign(x=punch(new["x"], 0.5)), seed=1)
    assert accuracy(imp, "x", new["x"]) > 0.7


def test_a_column_that_predicts_nothing_in_the_run_predicts_nothing_later():
    data = base(300)[0].assign(leak=lambda d: d.x, z=lambda d: punch(d.z, 0.1, 3))
    matrix = fcs.make_predictor_matrix(data).assign(leak=0)
    imp = quiet(data, m=1, method={"z": ""}, predictor_matrix=matrix)
    new = base(300, seed=4, missing=0)[0].assign(leak=lambda d: d.x)
    table = imp.impute(new.assign(x=np.nan, y=np.nan, z=np.nan), seed=1).complete()
    assert abs(table["x"].corr(new["x"])) < 0.2
    assert abs(table["y"].corr(new["x"])) < 0.2
    assert table["z"].isna().all()


def test_more_new_rows_than_the_training_table_can_index():
    new, truth = base(5000, seed=2, missing=0.9)
    with unwarned():
        assert accuracy(trained(100).impute(new, seed=1), "y", truth) > 0.7


def test_near_copies_that_were_never_missing_together_start_from_the_others():
    def table(seed):
        data = base(400, seed=seed, missing=0)[0]
        return data.assign(copy=data.y + np.random.default_rng(9).normal(0, 0.01, 400))

    imp = quiet(table(0), m=2, method="norm").impute(table(1).assign(y=np.nan, copy=np.nan), seed=1)
    assert accuracy(imp, "y", table(1)["y"]) > 0.7


def test_unseen_levels(run):
    new = mixed(20, seed=5).astype({"kind": object})
    new.loc[3, "kind"] = "novel"
    with pytest.raises(fcs.FcsValueError, match=r"'kind' has 'novel'.*unseen='missing'"):
        run.impute(new, unseen="error")
    result = run.impute(new, unseen="missing", seed=1)
    assert result.complete().loc[3, "kind"] in set("abcd")
    assert "unseen" in result.logged_events["meth"].tolist()


def test_a_constant_fills_its_gaps_and_predicts_nothing():
    imp = quiet(base()[0].assign(c=3.0), m=1, method="norm")
    new, truth = base(seed=1)
    result = imp.impute(new.assign(c=punch(pd.Series(1e6, new.index), 0.5)), seed=1)
    assert (result.imp["c"] == 3).all(axis=None)
    assert accuracy(result, "y", truth) > 0.7


def test_types_that_a_gap_changes():
    x = base(missing=0)[0]["x"]
    # Few enough days that donors are not distant, and pmm gives only observed ones.
    day = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta((x * 9).round(), "D")
    data = pd.DataFrame(
        {
            "x": x,
            ("k", 1): (x * 9).astype(int),
            "big": (x * 9).astype(int) + 2**60,
            "nullable": (x * 5).round().astype("Int64"),
            "small": x.astype("float32").round(1),
            "b": x > 0,
            "text": np.where(x > 0.5, "u", "v"),
            "day": day,
        }
    )
    imp = quiet(data, m=1)
    blank = pd.DataFrame({"x": x[:9], **dict.fromkeys(data.columns[1:])})
    for new in (blank, blank.astype(float), data[:9].iloc[:, ::-1].astype(object).shift()):
        with unwarned():
            table = imp.impute(new, seed=1).complete()
        for label in data.columns[1:]:
            assert set(table[label]) <= set(data[label]), label


def test_passive_columns_follow_even_if_training_was_complete():
    data = base(missing=0)[0].assign(total=lambda d: d.x + d.y)
    for rule in ("~ x + y", fcs.passive(lambda d: d.x + d.y, ["x", "y"])):
        new = data[:50].assign(y=np.nan, total=np.nan)
        table = quiet(data, m=2, method={"total": rule}).impute(new, seed=1).complete(2)
        assert np.allclose(table["total"], table["x"] + table["y"])
        assert table["y"].corr(data["y"]) > 0.6


def test_summaries_in_a_rule_are_those_of_each_chains_training_table():
    imp = quiet(base()[0].assign(c=np.nan), m=2, method={"c": "~ y - mean(y)"})
    result = imp.impute(base(20, seed=1)[0].assign(x=lambda d: d.x + 1, c=np.nan), seed=1)
    for table, training in zip(result, imp, strict=True):
        assert np.allclose(table["c"], table["y"] - training["y"].mean())


@pytest.mark.parametrize(
    "function", [lambda d: d.y - d.y.mean(), lambda d: d.y.clip(upper=d.y.quantile(0.99))]
)
def test_a_function_that_reads_other_rows_is_refused(function):
    data = base()[0].assign(c=np.nan)
    imp = quiet(data, m=1, method={"c": fcs.passive(function, "y")})
    with pytest.raises(fcs.FcsValueError, match="'c' reads other rows"):
        imp.impute(data)


def test_terms_keep_their_training_basis():
    def table(n, seed):
        data = base(n, seed=seed, missing=0)[0]
        return data.assign(y=data.y + 2 * data.x**2)

    data = table(500, 0)
    imp = quiet(data.assign(y=punch(data.y, 0.2)), method="norm", formulas=["y ~ bs(x, 5) + z"])
    new = table(300, 1).query("0.5 < x < 2")
    assert abs((imp.impute(new.assign(y=np.nan), seed=1).imp["y"].T - new.y).mean(axis=None)) < 0.2
    both = imp.impute(new.assign(x=np.nan, y=np.nan), seed=1).complete()
    assert both["y"].corr(both["x"] ** 2) > 0.7


def test_by_finds_each_groups_model():
    data = base(400)[0].assign(g=["a", "b"] * 200)
    data["y"] *= np.where(data.g == "a", 1, -1)
    imp, (new, truth) = quiet(data, m=2, by="g"), base(seed=1)
    assert accuracy(imp.impute(new.assign(g="b"), seed=1), "y", -truth) > 0.7
    with pytest.raises(fcs.FcsValueError, match="never had the group g=c"):
        imp.impute(new.assign(g="c"))
    with pytest.raises(fcs.FcsValueError, match="'g' divides the rows"):
        imp.impute(new.assign(g=None))


@pytest.mark.parametrize("point", [False, True])
@pytest.mark.parametrize("method", ["pmm", "norm"])
def test_only_if_bounds_and_post(method, point):
    imp = trained(
        method=method,
        only_if={"y": ("z > 0", 0)},
        bounds={"x": (-1, 1)},
        post={"z": lambda values: values.round()},
    )
    new = base(100, seed=1)[0].assign(x=np.nan, y=np.nan, z=lambda d: punch(d.z, 0.5))
    result = imp.impute(new, seed=1, point=point)
    for table in result:
        assert (table["y"][table["z"] <= 0] == 0).all()
        assert table["y"][table["z"] > 0].std() > 0
        assert table["x"].between(-1, 1).all()
    assert point or (result.imp["z"] % 1 == 0).all(axis=None)


def test_a_bound_that_no_donor_meets_names_the_row():
    imp = trained(bounds={"y": ("x", None)})
    with pytest.raises(fcs.FcsValueError, match="row 'far'"):
        imp.impute(pd.DataFrame({"x": [0, 50], "z": 0, "y": np.nan}, ["near", "far"]))


def test_ignored_rows_lend_nothing():
    data = base()[0]
    data.loc[:19, "y"] = 1000.0
    imp = quiet(data, m=1, ignore=data.index < 20)
    assert imp.impute(data * np.nan, seed=1).imp["y"].max(axis=None) < 10


@pytest.mark.parametrize("method", ["lrd", "midastouch", "rf", "lasso.norm", "norm.boot", "mpmm"])
def test_other_methods(method):
    new, truth = base(seed=1)
    assert accuracy(trained(method=method, maxit=1).impute(new, seed=1), "y", truth) > 0.65


def test_models_are_fitted_once_in_any_order_and_die_with_the_run():
    fits = []

    class Counting(Norm):
        def fit(self, training):
            fits.append(training.column.label)
            return super().fit(training)

    first, second = trained(method=Counting()), trained(method=Counting())
    new = base(seed=1)[0]
    second.impute(new.assign(x=np.nan, y=0.0))
    fits.clear()
    assert_same_chains(first.impute(new, seed=1), second.impute(new, seed=1))
    first.impute(new, seed=2)
    assert fits == ["y", "y"]
    kept = weakref.ref(models_of(first, False))
    del first
    gc.collect()
    assert kept() is None


def test_the_result_depends_on_the_seed_but_not_on_m_or_on_storage(run, tmp_path):
    new = mixed(40, seed=5)
    result = run.impute(new, seed=1)
    assert_same_chains(result, quiet(mixed(), m=1).impute(new, seed=1), m=1)
    assert_same_chains(result, pickle.loads(pickle.dumps(run)).impute(new, seed=1))
    run.save(tmp_path / "run.fcs")
    assert_same_chains(result, fcs.load(tmp_path / "run.fcs").impute(new, seed=1))
    assert not result.imp["y"].equals(run.impute(new, seed=2).imp["y"])


def test_point_predictions_beat_draws(run):
    new, truth = mixed(300, seed=5), mixed(300, seed=5, missing=0)
    point, drawn = (run.impute(new, seed=1, point=point) for point in (True, False))
    assert point.m == 1
    assert_faithful(point, new)
    assert (point.complete().y - truth.y).std() < 0.85 * (drawn.complete().y - truth.y).std()
    assert (point.complete().flag != truth.flag).sum() < (drawn.complete().flag != truth.flag).sum()


def test_refusals(run):
    data = base()[0]
    for imp, message in [
        (quiet(data, method="ri", m=1, maxit=1), "'ri' of column 'y' cannot impute new rows"),
        (trained(maxit=1, substantive=fcs.lm("x ~ y")), "substantive= cannot"),
        (quiet(data, maxit=0), "only starting values"),
        (trained().assign(y="y + 1"), "no models for new rows"),
        (trained().impute(data), "it holds new rows"),
    ]:
        with pytest.raises(fcs.FcsValueError, match=message):
            imp.impute(data)
    for new, options, message in [
        (data.assign(x=np.inf), {}, "'x' is infinite in row 0"),
        (data.assign(x="many"), {}, "Column 'x'"),
        (data, {"unseen": "drop"}, "unseen cannot be"),
        (data, {"maxit": 0}, "maxit must be"),
        (data, {"m": 3}, "takes no argument 'm'"),
    ]:
        with pytest.raises(fcs.FcsError, match=message):
            trained().impute(new, **options)


def test_an_identifier_is_carried():
    data = base()[0].assign(id=[f"p{i}" for i in range(200)])
    imp, new = quiet(data, m=1), data[:5].assign(id=["a", "b", "c", "d", None])
    with pytest.warns(fcs.FcsWarning, match="'id' keeps its missing values"):
        assert imp.impute(new).complete()["id"].equals(new["id"])
    assert imp.impute(new.drop(columns="id")).complete().notna().all(axis=None)


def test_arrays_and_polars_come_back_as_they_were():
    new = base(20, seed=1)[0]
    array = trained().impute(new.to_numpy(), seed=1).complete()
    polars = pytest.importorskip("polars")
    pytest.importorskip("pyarrow")
    table = trained().impute(polars.from_pandas(new), seed=1).complete()
    assert isinstance(table, polars.DataFrame)
    assert np.array_equal(table.to_numpy(), array)


def test_censored_is_not_advised_to_use_ignore():
    data = fcs.datasets.load("airquality")[["Ozone", "Temp"]]
    imp = quiet(data, m=1, maxit=1, method={"Ozone": "censored"}, bounds={"Ozone": (None, 1)})
    with pytest.raises(fcs.FcsValueError, match="instead, and run mice again"):
        imp.impute(data)
