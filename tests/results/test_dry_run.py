"""Editing what a run hands out: the edit holds, or it is an error."""

import pickle

import pandas as pd
import pytest

import fcs

DATA = fcs.datasets.load("nhanes")


@pytest.fixture(scope="module")
def dry():
    return fcs.mice(DATA, maxit=0, blots={"bmi": {"donors": 3}}, seed=1)


@pytest.mark.parametrize(
    "edit",
    [
        "dry.method['bmi'] = 'norm'",
        "dry.method.bmi = 'norm'",
        "dry.method[:] = 'norm'",
        "dry.method[dry.method == 'pmm'] = 'norm'",
        "dry.method['bmi' if dry.m else 'chl'] = 'norm'",
        "dry.method['bmi'] += '.x'",
        "dry.method.update({'bmi': 'norm'})",
        "dry.method.replace('pmm', 'norm', inplace=True)",
        "dry.predictor_matrix.loc[\n    'bmi', 'chl'\n] = 0",
        "dry.predictor_matrix['chl'] = 0",
        "dry.predictor_matrix.values[:] = 0",
        "dry.where.iloc[0, 0] = True",
        "dry.ignore[0] = True",
        "dry.post['bmi'] = abs",
        "dry.blots['bmi']['donors'] = 9",
        "del dry.blots['bmi']",
        "dry.visit_sequence.remove('bmi')",
        "dry.visit_sequence.reverse()",
        "dry.blocks['bmi'].append('chl')",
        "dry.formulas['bmi'] = 'bmi ~ age'",
        "dry.imp['bmi'].iloc[0, 0] = 20",
        "dry.imp['bmi'][1] = 20",
        "dry.imp['bmi'] += 1",
        "frames = dry.imp; frames['bmi'].iloc[0, 0] = 20",
        "dry.data['new'] = 1",
        "dry.logged_events['out'] = ''",
        "getattr(dry, 'method')['bmi'] = 'norm'",
        "def edit():\n    dry.method['bmi'] = 'norm'\nedit()",
    ],
)
def test_an_edit_in_place_is_refused(dry, edit):
    with pytest.raises(fcs.FcsTypeError, match="would be lost"):
        exec(edit, {"dry": dry})


@pytest.mark.parametrize("name", ["method", "m", "predictorMatrix"])
def test_an_attribute_cannot_be_set(dry, name):
    with pytest.raises(AttributeError, match="would be lost"):
        setattr(dry, name, 1)


@pytest.mark.parametrize(
    "use",
    [
        "held = {}; held[dry.method['bmi']] = dry.method; held['pmm']['bmi'] = 'norm'",
        "dict(dry.method)['bmi'] = 'norm'",
        "dry.method.copy()['bmi'] = 'norm'",
        "last = dry.visit_sequence.pop()",
        "other = dry.method.replace('pmm', 'norm', inplace=False)",
        "dry.data.describe()",
        "dry.data.columns.insert(0, 'first')",
        "for name in dry.visit_sequence: dry.method[name]",
        "table = dry.data; table.loc[dry.where['bmi'], 'bmi'] = 0",
    ],
)
def test_reading_is_not_taken_for_an_edit(dry, use):
    exec(use, {"dry": dry})
    assert dry.method["bmi"] == "pmm"


def test_edits_of_named_copies_hold_when_passed_back_and_leave_the_run_alone(dry):
    method, predictors, order = dry.method, dry.predictor_matrix, dry.visit_sequence
    where, post, blots, formulas = dry.where, dry.post, dry.blots, dry.formulas
    method["chl"] = "norm"
    predictors.loc["chl", "hyp"] = 0
    order.reverse()
    where.loc[0, "hyp"] = False
    post["chl"] = fcs.squeeze(190, 200)
    blots["bmi"]["donors"] = 1
    formulas["bmi"] = "bmi ~ age"
    edited = {"visit_sequence": order, "post": post, "blots": blots, "formulas": formulas}
    imp = fcs.mice(DATA, 2, method, predictors, where=where, seed=1, **edited)
    assert {name: getattr(imp, name) for name in edited} == edited
    pd.testing.assert_series_equal(imp.method, method)
    assert imp.predictor_matrix.loc["chl"].tolist() == [1, 1, 0, 0]
    assert imp.complete(1)["hyp"].isna().sum() == 1
    assert imp.imp["chl"].stack().between(190, 200).all()
    again = pickle.loads(pickle.dumps(dry))
    assert (again.method["chl"], again.blots["bmi"], again.post) == ("pmm", {"donors": 3}, {})
