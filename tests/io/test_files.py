"""Saving a run, loading it, and going on as if nothing had happened."""

import dataclasses
import functools
import json
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.kinds import every_dtype, indexes
from support.likeness import assert_same

import fcs
from fcs.io import runs

DATA = fcs.datasets.load("nhanes2")
AIR = fcs.datasets.load("airquality")
pytestmark = pytest.mark.filterwarnings("ignore::fcs.FcsWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fcs"


def reloaded(imp, path, **functions):
    imp.save(path)
    return fcs.load(path, **functions)


def check_continues(imp, path, **functions):
    back = reloaded(imp, path, **functions)
    assert_same(back, imp)
    assert_same(back.iterate(1), imp.iterate(1))
    return back


def test_every_dtype_and_label(path):
    data = every_dtype()
    back = check_continues(fcs.mice(data, 2, maxit=1, seed=1), path)
    assert back.data.attrs == data.attrs
    assert [type(label) for label in back.data.columns] == [type(label) for label in data.columns]


@pytest.mark.parametrize("kind", indexes(25))
def test_every_index(kind, path):
    back = reloaded(fcs.mice(DATA.set_axis(indexes(25)[kind]), 2, maxit=1, seed=1), path)
    pd.testing.assert_index_equal(back.complete(1).index, indexes(25)[kind], exact=True)
    assert getattr(back.data.index, "freq", None) == getattr(indexes(25)[kind], "freq", None)


@pytest.mark.parametrize(
    "arguments",
    [
        {"maxit": 0},
        {"method": fcs.make_method(AIR), "predictor_matrix": fcs.quickpred(AIR), "donors": 3},
        {"method": {"Solar.R": ""}, "ignore": AIR.Day > 28, "weights": np.arange(1, 154)},
        {"where": AIR.isna() | (AIR == 7), "visit_sequence": "monotone", "m": np.int64(2)},
        {"formulas": ["Ozone ~ ns(Temp, 3) + Wind * Solar.R"], "blots": {"Ozone": {"donors": 2}}},
        {"method": "norm", "bounds": {"Ozone": (np.float32(0), np.inf)}, "by": ["Month"]},
        {"post": {"Ozone": fcs.squeeze(5, 50)}, "only_if": {"Solar.R": ("Day > 5", 0)}},
        {"blocks": [["Ozone", "Solar.R"]], "ignore": pl.Series(AIR.Day > 28)},
        {"data_init": AIR.fillna(9), "method": "cart", "seed": 2**80},
        {"substantive": fcs.lm("Temp ~ Ozone + I(Ozone^2) + Solar.R")},
    ],
    ids=lambda arguments: " ".join(arguments),
)
def test_settings(arguments, path):
    check_continues(fcs.mice(AIR, **{"m": 2, "maxit": 2, "seed": 1, **arguments}), path)


@pytest.mark.parametrize(
    "model",
    [
        fcs.glm("hyp ~ bmi", "binomial(link = 'probit')", weights="chl", robust="HC0"),
        fcs.coxph("Surv(chl, hyp) ~ bmi", ties="breslow"),
    ],
)
def test_models_are_saved_as_their_arguments(model, path):
    record = fcs.mice(DATA, 1, maxit=0)._record
    settings = dataclasses.replace(record.settings, substantive=model)
    back = reloaded(fcs.Mids(dataclasses.replace(record, settings=settings)), path)
    assert repr(back._record.settings.substantive) == repr(model)


def test_reshaped_and_foreign_runs(path):
    imp, other = (fcs.mice(DATA, 2, maxit=2, seed=seed) for seed in (1, 2))
    long = fcs.as_mids(imp.complete("long", include=True))
    for one in (fcs.ibind(imp, other), fcs.rbind(imp, DATA), imp.filter("age != '40-59'"), long):
        check_continues(one, path)
    with pytest.raises(fcs.FcsValueError, match="'z' was assigned"):
        reloaded(imp.assign(z="bmi > 25"), path).iterate()
    table = pl.from_pandas(DATA).cast({"age": pl.Enum(DATA.age.cat.categories.tolist())})
    assert reloaded(fcs.mice(table, 2, seed=1), path).complete(2).schema == table.schema
    assert isinstance(reloaded(fcs.mice(AIR.to_numpy(), 1), path).complete(1), np.ndarray)


def hot_deck(y, x, x_new, rng):
    return rng.choice(y, len(x_new))


def test_functions_are_passed_again(path):
    data = AIR.assign(ratio=AIR.Ozone / AIR.Wind)
    method = fcs.make_method(data)
    method["Ozone"] = hot_deck
    method["ratio"] = fcs.passive(lambda d: d.Ozone / d.Wind, ["Ozone", "Wind"])
    post = {"Solar.R": lambda values: values + 1, "Ozone": fcs.squeeze(5, 90)}
    imp = fcs.mice(data, 2, method, post=post, maxit=2, seed=1)
    bare = reloaded(imp, path)
    assert repr(bare) == repr(imp)
    pd.testing.assert_frame_equal(bare.complete(2), imp.complete(2))
    for action in (bare.iterate, lambda: bare.impute(data)):
        with pytest.raises(fcs.FcsValueError, match=r"'hot_deck'.*method=\.\.\., post=\.\.\."):
            action()
    check_continues(imp, path, method=method, post=post)
    parts = {"method": dict(method[["ratio", "Ozone"]]), "post": {"Solar.R": post["Solar.R"]}}
    assert_same(reloaded(bare, path, **parts).iterate(), imp.iterate())
    with pytest.raises(fcs.FcsValueError, match="changes no setting"):
        fcs.load(path, method={"Solar.R": "norm"})
    with pytest.raises(fcs.FcsValueError, match="changes no setting"):
        fcs.load(path, method={"Ozone": "norm"})
    with pytest.raises(fcs.FcsTypeError, match="Use 'method'"):
        fcs.load(path, meth=method)
    with pytest.warns(fcs.FcsWarning, match="saved with hot_deck, but is loaded with <lambda>"):
        fcs.load(path, method={"Ozone": lambda y, x, x_new, rng: 0})
    joined = fcs.cbind(fcs.mice(AIR, 2, hot_deck, seed=1), one=1)
    check_continues(joined, path, method=hot_deck)


@dataclasses.dataclass(frozen=True)
class Shifted(fcs.Method):
    by: float = 0.0

    def fit(self, training):
        return {"mean": training.y.mean()}

    def impute(self, model, recipients):
        return np.full((len(recipients.rngs), len(recipients.dense(0))), model["mean"] + self.by)


def scaled(y, x, x_new, rng, by=1):
    return by * rng.choice(y, len(x_new))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Shifted, "saved with by=2, not the default by"),
        (lambda by: functools.partial(scaled, by=by), "saved with by=2, not by=0"),
        (lambda by: fcs.from_estimator(Ridge(by)), r"Ridge\(alpha=2\), not .*Ridge\(alpha=0\)"),
        (
            lambda by: fcs.from_estimator(make_pipeline(StandardScaler(), Ridge(by))),
            r"Ridge\(alpha=2\).*, not .*Ridge\(alpha=0\)",
        ),
    ],
)
def test_a_method_must_have_the_saved_options(make, message, path):
    imp = fcs.mice(AIR, 2, {"Ozone": make(2)}, maxit=1, seed=1)
    reloaded(imp, path).save(path)
    assert_same(fcs.load(path, method={"Ozone": make(np.float64(2))}).iterate(), imp.iterate())
    with pytest.raises(fcs.FcsValueError, match=message):
        fcs.load(path, method={"Ozone": make(0)})


def test_another_release_drops_the_state_of_methods(path, monkeypatch):
    imp = fcs.mice(DATA, 2, seed=1)
    assert reloaded(imp, path)._record.memory[0]
    monkeypatch.setattr(runs, "release", lambda: "99")
    back = fcs.load(path)
    assert back._record.memory == [{}, {}]
    assert back.iterate().complete(1).notna().all(axis=None)


def test_objects_that_need_code(path):
    imp = fcs.mice(DATA, 1, seed=1)
    imp.save(path)
    with pytest.raises(fcs.FcsTypeError, match="Column 'thing' holds objects of the type object"):
        fcs.cbind(imp, thing=np.array([object()] * 25)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(fcs.load(path), imp)
    data = DATA.copy()
    data.attrs["thing"] = slice(1)
    with pytest.warns(fcs.FcsWarning, match="leaves out the frame's attrs"):
        fcs.mice(data, 1).save(path)


def test_damage_is_never_silent(path):
    imp = fcs.mice(DATA, 2, maxit=1, seed=1)
    imp.save(path)
    whole = path.read_bytes()
    for end in range(0, len(whole), 97):
        path.write_bytes(whole[:end])
        with pytest.raises(fcs.FcsValueError, match=r"cut short|not written by"):
            fcs.load(path)
    for at in range(100, len(whole) - 200, 101):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            back = fcs.load(path)
        except fcs.FcsValueError:
            continue
        assert_same(back, imp)  # The bit was in a header that nothing reads.


def edited(path, compression=zipfile.ZIP_STORED, **changes):
    fcs.mice(DATA, 2, maxit=1, seed=1).save(path)
    with zipfile.ZipFile(path) as archive:
        manifest, arrays = json.loads(archive.read("manifest.json")), archive.read("arrays.bin")
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("manifest.json", json.dumps({**manifest, **changes}))
        archive.writestr("arrays.bin", arrays)
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "fcs": "7.0"}, "format 2, from fcs 7.0.*Upgrade"),
        ({"format": "other"}, "not written by Mids.save"),
        ({"arrays": [{"dtype": "<f8", "shape": [10**9]}]}, "size that it claims"),
        ({"arrays": [{"dtype": "|O", "shape": [1]}]}, "impossible array"),
        ({"m": 10**9}, "imputations that it claims"),
        ({"imputed": []}, "does not list all of its imputed cells"),
        ({"imputed": [], "traces": []}, "does not list all of its imputed cells"),
        ({"imputed": [], "fcs": "0.0"}, "does not list all of its imputed cells"),
        ({"events": {"os.getcwd": []}}, "unknown kind 'os.getcwd'"),
        ({"compression": zipfile.ZIP_DEFLATED}, "has been compressed"),
    ],
)
def test_files_that_cannot_be_trusted(changes, message, path):
    edited(path, **changes)
    tracemalloc.start()
    try:
        with pytest.raises(fcs.FcsValueError, match=message):
            fcs.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_foreign_files(path):
    whole = bytearray(edited(path).read_bytes())
    struct.pack_into("<2I", whole, whole.index(b"PK\x01\x02") + 20, 2**31, 2**31)
    path.write_bytes(whole)
    with pytest.raises(fcs.FcsValueError, match="size that it claims"):
        fcs.load(path)
    for write in (DATA.to_pickle, DATA.to_csv, lambda to: zipfile.ZipFile(to, "w").close()):
        write(path)
        with pytest.raises(fcs.FcsValueError, match=r"not written by Mids\.save"):
            fcs.load(path)
    with pytest.raises(fcs.FcsValueError, match="no folder"):
        fcs.mice(DATA, 1).save(path.parent / "absent" / "run.fcs")


def test_saving_holds_no_completed_table(path):
    data = pd.DataFrame(np.random.default_rng(1).normal(size=(20_000, 20)))
    data.iloc[:200, :3] = np.nan
    imp = fcs.mice(data, 10, maxit=0)
    runs.release()
    tracemalloc.start()
    imp.save(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.size * 8 / 4
    assert path.stat().st_size < data.size * 8 * 1.1


def test_results_pickle():
    imp = fcs.mice(pl.from_pandas(AIR), 3, post={"Ozone": fcs.squeeze(1, 99)}, seed=1)
    fit = imp.with_(fcs.lm("Ozone ~ Wind"))
    again, refit, pooled = pickle.loads(pickle.dumps((imp, fit, fit.pool())))
    assert again.iterate().complete(3).equals(imp.iterate().complete(3))
    pd.testing.assert_frame_equal(refit.pool().pooled, pooled.pooled)
    pd.testing.assert_frame_equal(pooled.summary(), fit.pool().summary())
