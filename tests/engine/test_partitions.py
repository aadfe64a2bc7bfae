"""Imputing and analysing a Dask frame."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs import kit
from fcs.methods import Logreg, Norm, Pmm

dd = pytest.importorskip("dask.dataframe")
dask = pytest.importorskip("dask")
N = 6000


def partitioned(frame, edges):
    parts = [
        dask.delayed(frame.iloc[a:b]) for a, b in zip([0, *edges], [*edges, None], strict=True)
    ]
    return dd.from_delayed(parts, meta=frame.iloc[:0])


@pytest.fixture(scope="module")
def full():
    rng = np.random.default_rng(2)
    x, z, noise = rng.normal(size=N), rng.normal(size=N), rng.logistic(size=(3, N))
    frame = pd.DataFrame({"x": x, "z": z, "y": x + 0.5 * z + 0.5 * rng.normal(size=N)})
    frame["b"] = pd.array(2 * x + noise[0] > 0, dtype="boolean")
    frame["o"] = pd.cut(2 * x + noise[1], [-99, -1, 1, 99], labels=["low", "mid", "high"])
    frame["g"] = pd.array(np.array([*"pqr"])[np.digitize(2 * z + noise[2], [-1, 1])], "string")
    frame["count"] = pd.array(rng.poisson(np.exp(0.3 * x)), dtype="Int64")
    return frame


@pytest.fixture(scope="module")
def data(full):
    gaps = np.random.default_rng(3).random(full.shape) < 0.2
    gaps[:, 0] = False
    frame = full.mask(gaps)
    # Sorted, so that partitions lack levels, and the last has no observed y.
    return frame.assign(yz=frame.y * frame.z, one=frame.z * 0 + 1).sort_values(["y"])


def run(data, client, **more):
    how = {"method": {"z": "norm", "yz": "~ I(y * z)"}, "m": 2, "maxit": 2, "seed": 1} | more
    how["post"] = {"z": lambda values, rows: values.where(rows.x < 2, 0.125)}
    return fcs.mice(data, executor=client, **how)


@pytest.fixture(scope="module")
def frame(data):
    return partitioned(data, [30, 30, 5200])


@pytest.fixture(scope="module")
def imp(frame, client):
    return run(frame, client)


@pytest.fixture(scope="module")
def tables(imp, client):
    return client.compute(imp.complete("all"), sync=True)


def test_completed_tables_keep_the_data_and_follow_the_models(imp, tables, data, full):
    table, local = tables[0], run(data, None)
    pd.testing.assert_frame_equal(table.mask(data.isna()), data, check_dtype=False)
    assert (table.dtypes.astype(str) == data.dtypes.astype(str)).all()
    assert table.notna().all(axis=None)
    assert imp.method.equals(local.method)
    assert imp.nmis.equals(local.nmis)
    assert list(imp.logged_events.out) == list(local.logged_events.out)
    assert np.allclose(table.yz, table.y * table.z)
    assert (table.z[data.z.isna() & (data.x >= 2)] == 0.125).all()
    assert table.y.isin(data.y).all()
    assert (table.one == 1).all()
    for label in ("y", "z", "b", "o", "g"):
        rows = data.index[data[label].isna()]
        drawn, usual, truth = (t[label][rows] for t in (table, local.complete(1), full))
        if label in "yz":
            assert drawn.corr(truth) == pytest.approx(usual.corr(truth), abs=0.08)
            assert imp.chain_mean[label][2, 1] == pytest.approx(drawn.mean())
            assert imp.chain_var[label][2, 1] == pytest.approx(drawn.var())
        else:
            assert (drawn == truth).mean() == pytest.approx((usual == truth).mean(), abs=0.06)
    assert "6,000 rows × 9 columns in 4 partitions" in repr(imp)


def test_long_tables_write_to_parquet(imp, tables, client, tmp_path):
    long = fcs.complete(imp, "long", include=True)
    client.compute(long.to_parquet(tmp_path, compute=False), sync=True)
    read = pd.read_parquet(tmp_path)
    assert read[".imp"].value_counts().to_dict() == {0: N, 1: N, 2: N}
    assert read[read[".imp"] == 2].set_index(".id").y.loc[tables[1].index].equals(tables[1].y)


@pytest.mark.parametrize(
    "model",
    [
        fcs.lm("y ~ x * g + o + factor(count) + I(2 * x)", weights="exp(z)", subset="y > -3"),
        fcs.lm("y ~ x + offset(z)", robust=True, subset="y > 0"),
        fcs.lm("y ~ x + I(o == 'high')", subset="g != 'p'"),
        fcs.glm("cbind(count, b) ~ x + g", family="binomial", robust="HC1"),
        fcs.glm("exp(y) ~ x", family="Gamma", link="log"),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:.*cannot be estimated")
def test_models_give_the_numbers_of_one_table(imp, tables, model):
    for given, expected in zip(imp.with_(model), fcs.with_(tables, model), strict=True):
        pd.testing.assert_frame_equal(given.summary(), expected.summary(), rtol=1e-7)
        assert (given.nobs, given.notes) == (expected.nobs, expected.notes)
        assert given.loglik == pytest.approx(expected.loglik, rel=1e-10)


def small(data):
    return partitioned(data[["x", "y", "z"]], [2000, 4000])


def test_chains_continue_and_ignore_m_and_a_lost_worker(data, client):
    whole = fcs.mice(small(data), m=2, maxit=2, seed=1, executor=client)
    expected = client.compute(whole.complete(1), sync=True)
    begun = fcs.mice(small(data), m=1, maxit=1, seed=1, executor=client)
    (holder, *_), *_ = client.who_has(begun._cluster.states).values()
    client.restart_workers([holder])
    given = client.compute(fcs.mice_mids(begun).complete(1), sync=True)
    pd.testing.assert_frame_equal(given, expected, check_exact=True)


def test_where_and_ignore(full, client):
    table = full[["x", "y"]].assign(y=full.y + 100 * (full.index >= 5000))
    table.loc[::7, "y"] = np.nan
    frame = partitioned(table, [2500, 5000])
    where = frame.assign(x=False, y=frame.x > 0)
    imp = fcs.mice(frame, m=1, maxit=1, where=where, ignore=frame.y > 50, executor=client)
    done, asked = client.compute(imp.complete(), sync=True).y, table.x > 0
    assert done[~asked].equals(table.y[~asked])
    assert done[asked].max() < 10
    assert np.polyfit(table.x[asked], done[asked], 1)[0] == pytest.approx(1, abs=0.12)
    assert (done[asked] != table.y[asked]).mean() > 0.7


def test_donors_come_from_the_whole_table_through_two_stages(client):
    """Ties, a rare group whose donors are far away, and partitions sorted by the target."""
    rng = np.random.default_rng(5)
    group = np.r_[np.zeros(9960), np.ones(40)]
    table = pd.DataFrame({"group": group, "y": rng.normal(size=10_000) + 50 * group})
    table = table.sort_values("y", ignore_index=True)
    gaps = rng.random(10_000) < 0.25
    extra = pd.DataFrame({"group": [1.0] * 5, "y": np.nan}, index=range(-5, 0))
    table = pd.concat([extra, table.assign(y=table.y.mask(gaps))])
    frame = partitioned(table, range(500, 10_000, 500))
    imp = fcs.mice(frame, m=1, maxit=1, seed=1, executor=client)
    drawn = client.compute(imp.complete(), sync=True)[table.y.isna()]
    assert (drawn.y[drawn.group == 1] > 40).all()
    common = drawn.y[drawn.group == 0]
    by_partition = common.groupby(common.index // 1000)
    assert by_partition.mean().abs().max() < 0.3
    assert by_partition.std().between(0.8, 1.2).all()
    assert common.nunique() > 0.68 * len(common)  # One table gives 75%.


def test_rare_levels_and_scarce_columns_are_planned_as_in_one_table(client):
    rng = np.random.default_rng(6)
    table = pd.DataFrame(
        {"x": rng.normal(size=30_000), "g": pd.array(["a", "b"] * 15_000, "string")}
    )
    table["id"] = pd.array([f"row {i}" for i in range(30_000)], "string")
    table["few"] = table.x.where(table.index % 1000 == 0)
    table.loc[[5, 29_000], "g"] = ["never with few", "once"]
    with pytest.warns(fcs.FcsWarning) as local:
        expected = fcs.mice(table, maxit=0)
    with pytest.warns(fcs.FcsWarning) as remote:
        given = fcs.mice(partitioned(table, [9000]), maxit=0, executor=client)
    assert [str(one.message) for one in remote] == [str(one.message) for one in local]
    assert given.logged_events.iloc[:, :4].equals(expected.logged_events.iloc[:, :4])
    assert given.logged_events.out[0].startswith("(in a sample of 2,0")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"method": "cart"}, "'cart'"),
        ({"method": "norm.boot"}, "'norm.boot'"),
        ({"bounds": {"y": (0, 1)}}, "'bounds'"),
        ({"formulas": ["y ~ x"]}, "'formulas'"),
        ({"checkpoint": "run.fcs"}, "'checkpoint'"),
        ({"maxit": "auto"}, "auto"),
        ({"visit_sequence": "monotone"}, "monotone"),
        ({"ignore": np.zeros(N, bool)}, "ignore must be a Dask Series"),
        ({"method": {"z": "~ I(y - mean(y))"}}, "'z' reads other rows"),
        ({"method": {"z": fcs.passive(lambda d: d.y.rank(), ["y"])}}, "'z' reads other rows"),
        ({"post": {"y": lambda v: v - v.mean()}}, "post for column 'y' reads other rows"),
    ],
)
def test_the_rest_is_refused_by_name(data, client, arguments, named):
    with pytest.raises(fcs.FcsError, match=named):
        fcs.mice(small(data), executor=client, **arguments)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda imp: imp.with_(fcs.lm("y ~ poly(x, 2)")), r"poly\(x, 2\) learns"),
        (lambda imp: imp.with_(fcs.lm("y ~ x", cluster="g")), "cluster is not"),
        (lambda imp: imp.with_(fcs.polr("o ~ x")), "polr is not"),
        (lambda imp: imp.with_(len), "function is not"),
        (lambda imp: imp.complete("broad"), "'broad' is not"),
        (lambda imp: imp.save("run.fcs"), "save is not"),
        (fcs.traceplot, "traceplot is not"),
    ],
)
def test_what_needs_the_rows_says_so(imp, call, named):
    with pytest.raises(fcs.FcsError, match=named):
        call(imp)


def test_a_level_must_exist_in_some_partition(client):
    data = pd.DataFrame({"g": ["a"] * 50 + ["b"] * 50, "x": np.arange(100.0) % 7})
    frame = partitioned(data.assign(y=data.x.mask(data.index % 9 == 0), z=np.nan), [50])
    imp = fcs.mice(frame, 2, {"z": "~ifelse(g == 'b', y, 0)"}, executor=client, seed=1)
    assert imp.with_(fcs.lm("y ~ 1", subset="g == 'b'"))[0].nobs == 50
    with pytest.raises(fcs.FcsValueError, match=r"no level 'B'\. Its levels are 'a', 'b'"):
        imp.with_(fcs.lm("y ~ 1", subset="g == 'B'"))
    with pytest.raises(fcs.FcsValueError, match="no level 'B'"):
        fcs.mice(frame, 2, {"z": "~ifelse(g == 'B', y, 0)"}, executor=client)


def test_columns_that_determine_each_other_are_drawn_in_sequence(client):
    rng = np.random.default_rng(4)
    x, height = rng.normal(size=N), rng.normal(1.7, 0.1, N)
    kg = 70 + 6 * x + rng.normal(0, 6, N)
    data = pd.DataFrame({"kg": kg, "height": height, "bmi": kg / height**2, "lb": 2.2 * kg})
    data = data.mask(np.tile(rng.random((N, 1)) < 0.35, 4)).assign(x=x)
    data = data.assign(x=data.x.mask(rng.random(N) < 0.3)).sort_values("kg")
    imp = fcs.mice(partitioned(data, [1000, 4500]), m=5, seed=1, executor=client)
    table = client.compute(imp.complete("stacked"), sync=True)
    assert np.polyfit(table.x, table.kg, 1)[0] == pytest.approx(np.polyfit(x, kg, 1)[0], abs=0.25)
    np.testing.assert_allclose(table.lb, 2.2 * table.kg, rtol=1e-5)
    np.testing.assert_allclose(table.bmi, table.kg / table.height**2, rtol=1e-5)


def test_excluded_values_are_never_donated(full, client):
    data = full[["x", "count"]].assign(count=full["count"].where(full.z < 1)).sort_values("count")
    imp = fcs.mice(partitioned(data, [900]), 2, exclude=[0], maxit=1, seed=1, executor=client)
    local = fcs.mice(data, 20, exclude=[0], maxit=1, seed=1)
    drawn = client.compute(imp.complete(1), sync=True)["count"][data["count"].isna()]
    assert drawn.mean() == pytest.approx(local.chain_mean["count"].mean(), abs=0.1)
    assert drawn.min() == 1


@pytest.mark.parametrize("Amount", [Norm, Pmm])
def test_a_plugin_with_submodels_runs_on_partitions(full, client, Amount):
    """Two chains, so that no array with two levels can pass for one by chain."""
    positive = kit.Submodel("positive", target=lambda y: y > 0, n_levels=2)
    amount = kit.Submodel("amount", rows=lambda y: y > 0, target=np.log)

    @dataclass(frozen=True)
    class TwoPart(kit.Method):
        abilities = frozenset({"new rows", "partitions"})

        def fit(self, training):
            parts = Logreg().fit(training.derive(positive)), Amount().fit(training.derive(amount))
            return {"parts": list(parts)}

        def impute(self, model, recipients):
            is_positive = Logreg().impute(model["parts"][0], recipients.derive(positive))
            return is_positive * np.exp(
                Amount().impute(model["parts"][1], recipients.derive(amount))
            )

    cost, is_gap = full.b.astype(float) * np.exp(5 + full.y / 2), np.arange(N) % 2 == 0
    # The first partition has no positive cost.
    data = full[["x", "z"]].assign(cost=cost.mask(is_gap)).sort_values("cost")
    imp = fcs.mice(partitioned(data, [900]), 2, TwoPart(), maxit=1, seed=1, executor=client)
    drawn, truth = (
        client.compute(imp.complete(1), sync=True).sort_index().cost[is_gap],
        cost[is_gap],
    )
    assert (drawn == 0).mean() == pytest.approx((truth == 0).mean(), abs=0.04)
    logs = [np.log(own[own > 0]).agg(["mean", "std"]) for own in (drawn, truth)]
    np.testing.assert_allclose(*logs, atol=0.04)


@pytest.mark.parametrize(
    ("fit", "named"),
    [
        (lambda training: {"mean": training.y.mean()}, "uses training.y, which needs all rows"),
        (lambda training: {"training": training}, "refers to training itself"),
    ],
)
def test_a_false_promise_of_partitions_is_named(data, client, fit, named):
    members = {"fit": staticmethod(fit), "impute": lambda *_: None, "abilities": {"partitions"}}
    with pytest.raises(fcs.FcsTypeError, match=named):
        fcs.mice(small(data), method=type("Untrue", (kit.Method,), members)(), executor=client)
