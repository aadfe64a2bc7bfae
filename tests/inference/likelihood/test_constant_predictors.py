"""A number that varies only where the target is missing says nothing about the target."""

import numpy as np
import pandas as pd
import pytest
from support.cases import base

import fcs

SHORT = {"chains": 2, "draws": 700, "burn_in": 50, "seed": 1}


def flagged(kind):
    data = base(400)[0]
    gaps = data["y"].isna()
    return data.assign(flag=1.0 * (gaps if kind == "indicator" else data.index == gaps.idxmax()))


@pytest.mark.parametrize("prior", ["jeffreys", {"ridge": 4}])
@pytest.mark.parametrize("kind", ["rare", "indicator"])
def test_data_augmentation_leaves_it_out(kind, prior):
    data = flagged(kind)
    tables = data, data.drop(columns="flag")
    imp, plain = (fcs.data_augmentation(table, prior=prior, seed=1) for table in tables)
    pd.testing.assert_frame_equal(imp.imp["y"], plain.imp["y"])
    assert "constant where 'y' is observed" in imp.logged_events["out"].item()


def test_data_augmentation_warns_where_another_column_loses_it():
    data = flagged("indicator")
    with pytest.warns(fcs.FcsWarning, match=r"'flag' is constant.*other columns"):
        fcs.data_augmentation(data.assign(z=data["z"].mask(data.index < 50)), seed=1)


@pytest.mark.parametrize("is_binary", [False, True])
def test_bayes_lm_leaves_it_out_of_a_covariates_model(is_binary):
    data = flagged("indicator")
    if is_binary:
        data["y"] = (data["y"] > 0).astype(float).where(data["y"].notna())
    fit = fcs.bayes_lm("z ~ y + x + flag", data, **SHORT)
    assert fit.covariates == ["y ~ x"]
    means = fit.imputations.imp["y"].mean()
    assert means.std() < 0.15
    assert means.mean() == pytest.approx(data["y"].mean(), abs=0.25)


def test_bayes_lm_gives_a_rare_unseen_level_a_moderate_effect():
    data = base(2000)[0]
    data["y"] = (data["y"] > 0).astype(float).where(data["y"].notna())
    rows = np.flatnonzero(data["y"].isna() & (data["x"].abs() < 0.2))[:10]
    data["site"] = np.where(data.index.isin(rows), "new", "main")
    data["w"] = np.random.default_rng(7).normal(size=2000)
    fit = fcs.bayes_lm("w ~ y + site", data, **SHORT)
    shares = fit.imputations.imp["y"].loc[rows].mean()
    assert shares.between(0.05, 0.95).mean() > 0.4


def test_compare_gives_the_same_table_beside_an_indicator():
    data = flagged("indicator")
    methods = ["ipw", "ml"]
    table, plain = (fcs.compare(one, "y ~ x", methods) for one in (data, data.drop(columns="flag")))
    assert table["estimate"].notna().all()
    pd.testing.assert_frame_equal(table, plain)
