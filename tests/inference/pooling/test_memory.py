"""Results hold one completed table at a time, and fits hold none."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs.engine.completing import Completer
from fcs.io import writing

ROWS, M = 8000, 12
COLUMN = 8 * ROWS
MODELS = [
    fcs.lm("x0 ~ x1 + factor(level)"),
    fcs.glm("event ~ x0 + level", family="binomial"),
    fcs.coxph("Surv(time, event) ~ x0 + level"),
    fcs.lmer("x0 ~ x1 + (1 | group)"),
    fcs.multinom("level ~ x0"),
    fcs.polr("level ~ x0"),
]


def imputed(rows, m):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(rows, 16))).add_prefix("x")
    data["x0"] += np.arange(rows) % 9 / 9  # A mixed model needs groups that differ.
    data["level"] = pd.Categorical(rng.choice(list("abc"), rows), ordered=True)
    data = data.mask(rng.random(data.shape) < 0.05).assign(
        time=rng.exponential(size=rows), event=rng.integers(0, 2, rows), group=np.arange(rows) % 9
    )
    return fcs.mice(data, m, "sample", maxit=0, seed=1)


@pytest.fixture(scope="module")
def imp():
    return imputed(ROWS, M)


@pytest.fixture(scope="module")
def pair():
    return imputed(ROWS, 2)


def peak(work):
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def alive(monkeypatch):
    """How many earlier tables were still held as each one was made."""
    counts, made, complete = [], [], Completer._arrays

    def watched(self, numbers):
        counts.append(sum(one() is not None for one in made))
        arrays = complete(self, numbers)
        made.append(weakref.ref(arrays[0]))
        return arrays

    monkeypatch.setattr(Completer, "_arrays", watched)
    return counts


@pytest.mark.parametrize(
    "work",
    [
        lambda imp, folder: list(map(len, imp)),
        lambda imp, folder: fcs.with_(imp, len),
        lambda imp, folder: fcs.with_(imp, fcs.lm("x0 ~ x1 + level")),
        lambda imp, folder: imp.export(folder / "long.csv"),
        lambda imp, folder: imp.export(folder / "long.parquet"),
    ],
    ids=["iteration", "function", "model", "csv", "parquet"],
)
def test_a_table_is_dropped_before_the_next_is_made(work, alive, tmp_path):
    work(imputed(60, 3), tmp_path)
    assert len(alive) >= 3
    assert not any(alive)


def test_each_thread_holds_one_table(imp, alive):
    fcs.with_(imp, len, n_jobs=2)
    assert len(alive) == M
    assert max(alive) <= 1


def test_a_model_copies_only_its_own_columns(imp):
    fcs.with_(imp, fcs.lm("x0 ~ 1"))
    assert peak(lambda: fcs.with_(imp, fcs.lm("x0 ~ 1"))) < imp.data.shape[1] * COLUMN / 2


def test_csv_holds_no_table_of_text(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK_CELLS", 1)
    assert peak(lambda: pair.export(tmp_path / "long.csv")) < 3 * pair.data.shape[1] * COLUMN


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_fits_neither_pile_up_tables_nor_keep_data(model, imp, pair):
    fit = fcs.with_(pair, model)[0]
    assert len(pickle.dumps(fit)) < ROWS * 2
    few, many = (peak(lambda run=run: fcs.with_(run, model)) for run in (pair, imp))
    assert many - few < (M - 2) * COLUMN / 2


def test_a_basis_is_not_evaluated_on_the_stacked_tables(imp):
    model = fcs.lm("x0 ~ ns(x1, 8)")
    fcs.with_(imp, model)
    assert peak(lambda: fcs.with_(imp, model)) < 8 * M * COLUMN
