"""complete, as_mids, cbind, rbind, ibind, filter and assign."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support.cases import assert_faithful, assert_same_chains, mixed, quiet, unwarned

import fcs

DATA = mixed(120)


@pytest.fixture(scope="module")
def imp():
    return quiet(DATA, m=3, maxit=2)


def test_lists_of_tables(imp):
    tables = imp.complete("all", include=True)
    assert len(tables) == len(imp) + 1 == 4
    assert_frame_equal(tables[0], DATA)
    for table, same, other in zip(tables[1:], imp, imp.complete("long", mild=True), strict=True):
        assert_frame_equal(table, same)
        assert_frame_equal(table, other)
    assert_frame_equal(imp.complete(2, columns=["kind", "x"]), tables[2][["kind", "x"]])


@pytest.mark.parametrize("action", [4, -1, 1.5, "lung", []])
def test_complete_refuses_what_it_does_not_have(imp, action):
    with pytest.raises(fcs.FcsValueError, match="There is no"):
        imp.complete(action)


@pytest.mark.parametrize("label", [".imp", ".id"])
def test_the_long_form_overwrites_nothing(label):
    with pytest.raises(fcs.FcsValueError, match=f"adds a column '{label}'"):
        quiet(DATA.assign(**{label: 1})).complete("long")


def test_as_mids_aligns_rows_in_any_order(imp):
    long = imp.complete("long", include=True)
    back = fcs.as_mids(long.sample(frac=1, random_state=0).astype({".imp": str}))
    for ours, theirs in zip(back, imp, strict=True):
        assert_frame_equal(ours.sort_index(), theirs, check_index_type=False)
    assert_same_chains(fcs.as_mids(long.drop(columns=".id")), imp)
    renamed = long.rename(columns={".imp": "k", ".id": "who"})
    assert_faithful(fcs.as_mids(renamed, imp="k", id="who", seed=1).iterate(), DATA)


def test_as_mids_keeps_derived_columns_and_gaps(imp):
    long = imp.complete("long", include=True)
    back = fcs.as_mids(long.assign(sum=long.y + long["count"], note=np.nan))
    assert_frame_equal(
        back.complete(2),
        imp.complete(2).eval("sum = y + count").assign(note=np.nan),
        check_index_type=False,
    )


def test_as_mids_refuses_inconsistent_tables(imp):
    long = imp.complete("long", include=True)
    moved = long.assign(x=long.x + (long.index == 125))
    for broken, message in [
        (imp.complete("long"), "include=True"),
        (long[:-1], "rows of the original"),
        (long.assign(**{".id": long.index}), "same rows"),
        (moved, "'x' differs.*row 5"),
    ]:
        with pytest.raises(fcs.FcsValueError, match=message):
            fcs.as_mids(broken)
    where = DATA.isna().assign(x=DATA.index == 5)
    assert fcs.as_mids(moved, where=where).complete(1).x[5] == DATA.x[5] + 1


def test_cbind_adds_columns_that_predict_nothing(imp):
    extra = pd.DataFrame({"copy": DATA.y, "x": 1})
    wider = fcs.cbind(imp, extra[::-1], tag="t")
    assert list(wider.data.columns[6:]) == ["copy", "x.1", "tag"]
    assert not wider.predictor_matrix.iloc[:, 6:].any(axis=None)
    assert_frame_equal(wider.iterate().complete(2).iloc[:, :6], imp.iterate().complete(2))
    assert wider.iterate().complete(2)["copy"].equals(DATA.y)


def test_cbind_of_two_runs_is_block_diagonal():
    left = quiet(DATA[["x", "y"]], formulas="y ~ .", post={"y": fcs.squeeze(0, 1)})
    right = quiet(DATA[["count", "flag"]], seed=2)
    both = fcs.cbind(left, right)
    assert_frame_equal(both.complete(4), left.complete(4).join(right.complete(4)))
    later = both.iterate()
    assert later.predictor_matrix.to_numpy().tolist() == [[1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]
    assert later.imp["y"].min(axis=None) == 0
    with unwarned(), pytest.raises(fcs.FcsValueError, match="cannot continue"):
        fcs.cbind(left, left).iterate()
    with pytest.raises(fcs.FcsValueError, match="equal m"):
        fcs.cbind(left, quiet(DATA, m=2))


def test_rbind_joins_runs_and_their_levels(imp):
    later = mixed(80, seed=4)
    later["kind"] = later.kind.cat.rename_categories({"a": "new"})
    other = quiet(later[later.columns[::-1]], m=3, maxit=2, seed=2)
    both = fcs.rbind(imp, other)
    expected = pd.concat([imp.complete(3), other.complete(3)], ignore_index=True)
    assert_frame_equal(both.complete(3).astype({"kind": str}), expected.astype({"kind": str}))
    assert list(both.data.kind.cat.categories) == [*"dacb", "new"]
    np.testing.assert_allclose(both.chain_mean.loc[2, "y"], both.imp["y"].mean())
    assert not both.iterate().complete().isna().any(axis=None)


def test_rbind_leaves_plain_rows_as_they_are(imp):
    longer = fcs.rbind(imp, DATA[:30])
    for run in (longer, longer.iterate()):
        assert_frame_equal(run.complete(2)[120:].reset_index(drop=True), DATA[:30])
    with pytest.raises(fcs.FcsValueError, match="only one side has 'x'"):
        fcs.rbind(imp, DATA.drop(columns="x"))


def test_ibind_joins_chains(imp):
    other = quiet(DATA, m=2, maxit=1, seed=2)
    both = fcs.ibind(imp, other)
    assert (both.m, both.iteration) == (5, 2)
    assert_frame_equal(both.complete(4), other.complete(1))
    assert both.chain_mean.loc[2, "y"].isna().tolist() == [False] * 3 + [True] * 2
    assert_same_chains(both.iterate(), imp.iterate(), 3)
    for unlike, message in [
        (imp, "own seed"),
        (quiet(DATA[1:], seed=2), "same data"),
        (quiet(DATA, seed=2, method="pmm"), "same methods"),
    ]:
        with pytest.raises(fcs.FcsValueError, match=message):
            fcs.ibind(imp, unlike)


def test_ibind_remembers_the_seeds_of_joined_runs(imp):
    other = quiet(DATA, m=1, maxit=1, seed=2)
    with pytest.raises(fcs.FcsValueError, match="the seed 2"):
        fcs.ibind(fcs.ibind(imp, other), other)


@pytest.mark.parametrize("setting", [{"post": {"y": np.abs}}, {"ignore": DATA.x > 1}])
def test_chains_of_other_settings_cannot_be_iterated_together(imp, setting):
    both = fcs.ibind(imp, quiet(DATA, m=1, maxit=2, seed=2, **setting))
    with pytest.raises(fcs.FcsValueError, match="ibind joined runs that differ"):
        both.iterate()


def test_runs_that_share_their_random_numbers_are_joined_with_a_warning(imp):
    with pytest.warns(fcs.FcsWarning, match="rbind got two runs with the seed 1"):
        fcs.rbind(imp, quiet(DATA.assign(x=-DATA.x), m=3, maxit=2))
    assert fcs.rbind(imp, quiet(mixed(80, seed=4), m=3, maxit=2)).m == 3
    with pytest.warns(fcs.FcsWarning, match="cbind got two runs with the seed 1"):
        fcs.cbind(imp, quiet(mixed(120, seed=4), m=3, maxit=2))
    assert len(fcs.rbind(imp.filter("x > 0"), imp.filter("x <= 0")).data) == 120


def test_a_filtered_run_continues_without_a_level_that_it_lost(imp):
    kept = imp.filter(DATA.kind != "a")
    assert (kept.imp["kind"] == "a").any(axis=None)
    with unwarned():
        assert not (kept.iterate().complete("long").kind == "a").any()


@pytest.mark.parametrize("condition", ["x > 0", lambda d: d.x > 0, (DATA.x > 0)[::-1]])
def test_filter(condition):
    imp = quiet(DATA, weights=np.arange(120) + 50, ignore=DATA.index < 5, where=DATA.isna())
    kept = fcs.filter(imp, condition)
    assert_frame_equal(kept.complete(2), imp.complete(2)[DATA.x > 0])
    with unwarned():
        assert_faithful(kept.iterate(), DATA[DATA.x > 0])


def test_filter_says_when_gaps_decide(imp):
    with pytest.warns(fcs.FcsWarning, match="drops 18 rows"):
        assert len(imp.filter("y > 0").data) == (DATA.y > 0).sum()


def test_assign_computes_in_every_table(imp):
    derived = imp.assign(
        total="y + count",
        high="total > 0",
        centred=lambda d: d.y - d.y.mean(),
        whole=lambda d: d["count"].astype(int),
        band=lambda d: pd.cut(d.y, [-9, 0, 9], labels=["-", "+"]),
        y="y * 2",
        wave=1,
    )
    for table, old in zip(derived, imp, strict=True):
        np.testing.assert_array_equal(table.total, old.y + old["count"])
        assert table.high.tolist() == (table.total > 0).tolist()
        np.testing.assert_allclose(table.centred, old.y - old.y.mean())
        np.testing.assert_array_equal(table[["whole", "y"]], old[["count", "y"]] * [1, 2])
        assert ((table.band == "+") == (old.y > 0)).all()
    assert derived.data.high.isna().equals(DATA.y.isna() | DATA["count"].isna())
    assert derived.with_(fcs.lm("x ~ high + band")).pool().summary().shape[0] == 3
    assert "total" in repr(derived)
    with pytest.raises(fcs.FcsValueError, match="Iterate before"):
        derived.iterate()


def test_a_function_s_result_is_matched_to_the_rows_or_refused(imp):
    table = imp.assign(same=lambda d: d.y.sort_values()).complete()
    assert table.same.equals(table.y)
    with pytest.raises(fcs.FcsValueError, match="which row is which"):
        imp.assign(lag=lambda d: d.groupby("kind", observed=True).y.rolling(2).mean())
    repeated = quiet(DATA.set_axis(DATA.index // 2), m=1, maxit=1)
    with pytest.raises(fcs.FcsValueError, match="which row is which"):
        repeated.assign(same=lambda d: d.y.sort_values())


def test_cbind_does_not_hand_one_block_the_options_of_another():
    left = quiet(DATA[["y", "count"]], blocks=[["y", "count"]])
    right = quiet(
        DATA[["flag", "kind"]], blocks=[["flag", "kind"]], blots={"B1": {"donors": 1}}, seed=2
    )
    with pytest.raises(fcs.FcsValueError, match="share a name"):
        fcs.cbind(left, right).iterate()
