"""A level that training never had stays in the new rows, and the models do not know its effect."""

import numpy as np
import pandas as pd
import pytest
from support.cases import base, quiet, unwarned

import fcs

EFFECTS = {"a": -5.0, "b": 0.0, "c": 5.0}


def sites(n=300, seed=0):
    data = base(n, seed=seed)[0]
    site = pd.Series(list(EFFECTS) * n)[:n]
    return data.assign(site=site, y=data["y"] + site.map(EFFECTS))


def elsewhere():
    new = sites(90, seed=1).assign(site="new")
    new.loc[:9, "site"] = ["a", None] * 5
    return new


@pytest.mark.parametrize("point", [False, True])
def test_a_test_fold_with_a_rare_level(point):
    pytest.importorskip("sklearn")
    data = fcs.datasets.load("nhanes2")
    with unwarned():
        imputer = fcs.MiceImputer(point=point, random_state=1).fit(data[data["age"] != "60-99"])
    with pytest.warns(fcs.FcsWarning, match="'age' has '60-99'"):
        filled = imputer.transform(data)
    assert not filled.isna().any(axis=None)
    pd.testing.assert_frame_equal(filled.mask(data.isna()), data)


@pytest.mark.parametrize("options", [{"method": "norm"}, {"formulas": ["y ~ x * site + z"]}, {}])
def test_its_rows_share_an_effect_that_differs_between_imputations(options):
    imp, new = quiet(sites(), m=20, maxit=1, **options), elsewhere()
    with pytest.warns(fcs.FcsWarning, match=r"'site' has 'new'.*without knowing its effect"):
        result = imp.impute(new, seed=1)
    rows = new.index[new["y"].isna() & (new["site"] == "new")]
    effects = result.imp["y"].loc[rows].sub(new["x"][rows] + new["z"][rows] / 2, axis=0)
    assert effects.std().max() < 1
    assert set((effects.mean() / 5).round()) == {-1, 0, 1}
    assert result.imp["site"].index.equals(new.index[new["site"].isna()])
    assert result.imp["site"].isin(list(EFFECTS)).all(axis=None)
    with unwarned():
        alone = imp.impute(new.loc[rows[:1]], seed=1)
    pd.testing.assert_frame_equal(alone.complete(3), result.complete(3).loc[rows[:1]])


def test_complete_rows_get_no_warning():
    new = elsewhere().dropna()
    result = quiet(sites(), m=1).impute(new)
    pd.testing.assert_frame_equal(result.complete(), new)
    assert result.logged_events["meth"].tolist() == ["unseen"]


TYPES = ["object", "string", "category", pd.CategoricalDtype([*"cba", "new"], ordered=True)]


@pytest.mark.parametrize("trained", TYPES, ids=str)
@pytest.mark.parametrize("given", TYPES, ids=str)
def test_any_pair_of_types(trained, given):
    new = elsewhere().astype({"site": given})
    with unwarned():
        filled = quiet(sites().astype({"site": trained}), m=1, maxit=1).impute(new).complete()
    seen = new["site"].notna()
    assert filled["site"][seen].tolist() == new["site"][seen].tolist()
    assert not filled.isna().any(axis=None)


def test_a_third_number_in_a_column_of_two():
    pytest.importorskip("sklearn")
    data = base()[0].assign(flag=lambda d: (d["x"] > 0) * 1.0)
    data.loc[:9, "flag"] = np.nan
    imputer = fcs.MiceImputer({"flag": "logreg"}, random_state=1).fit(data)
    data.loc[10:19, "flag"] = 2.0
    with unwarned():
        flags = imputer.transform(data)[:, -1]
    assert (flags[10:20] == 2).all()
    assert np.isin(flags[:10], [0, 1]).all()


@pytest.mark.parametrize(
    "rule",
    [{"only_if": {"y": ("site != 'a'", 0)}}, {"method": {"y": "~ x * (site == 'a')"}}],
    ids=["only_if", "passive"],
)
def test_a_rule_is_never_applied_to_another_level(rule):
    imp = quiet(sites(), m=1, maxit=1, **rule)
    with pytest.raises(fcs.FcsValueError, match=r"'site' has 'new'.*rule for column 'y'"):
        imp.impute(elsewhere())


def test_a_group_of_by_must_have_been_seen():
    with pytest.raises(fcs.FcsValueError, match="never had the group"):
        quiet(sites(), m=1, maxit=1, by="site").impute(elsewhere().dropna(subset="site"))
