import threading
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest

import fcs


class Source:
    """Imputations that record what is asked of them."""

    def __init__(self, tables):
        self.tables, self.m, self.data = tables, len(tables), tables[0]
        self.asked, self.given, self.most_alive = [], [], 0

    def complete(self, k, columns=None):
        table = self.tables[k - 1][columns or list(self.data)].copy()
        self.asked.append(columns)
        self.given.append(weakref.ref(table))
        self.most_alive = max(self.most_alive, sum(ref() is not None for ref in self.given))
        return table


@pytest.fixture
def numbered():
    return [pd.DataFrame({"k": [k]}) for k in range(1, 6)]


def test_mira_is_a_sequence_of_the_results(numbered):
    fits = fcs.with_(numbered, lambda d: d["k"][0])
    assert (len(fits), fits[0], fits.getfit(1), fits[-1]) == (5, 1, 1, 5)
    assert list(fits) == fits.analyses == fits.getfit() == [1, 2, 3, 4, 5]
    assert "5 analyses" in repr(fits)
    with pytest.raises(fcs.FcsValueError, match="count from 1"):
        fits.getfit(0)


def test_a_function_cannot_change_the_callers_tables(numbered):
    def overwrite(d):
        d.loc[0, "k"] = 0

    fcs.with_(numbered, overwrite)
    assert numbered[0]["k"][0] == 1


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_a_worker_holds_one_table(numbered, n_jobs):
    source = Source(numbered)
    fcs.with_(source, len, n_jobs)
    assert 1 <= source.most_alive <= (n_jobs or 1)


def test_built_in_models_complete_only_their_columns(trial):
    source = Source(trial)
    fcs.with_(source, fcs.lm("y ~ x"))
    assert {tuple(columns) for columns in source.asked} == {("x", "y")}


def test_functions_use_threads_only_if_asked(numbered):
    here = threading.get_ident()
    assert set(fcs.with_(numbered, lambda d: threading.get_ident())) == {here}
    assert here not in fcs.with_(numbered, lambda d: threading.get_ident(), n_jobs=2)


def test_threads_change_no_number(trial):
    one, two = (fcs.with_(trial, fcs.lm("y ~ x * arm"), n).pool().pooled for n in (1, 2))
    pd.testing.assert_frame_equal(one, two, check_exact=True)


def test_a_basis_is_the_same_in_every_imputation(trial):
    fits = fcs.with_(trial, fcs.lm("y ~ scale(x)"))
    slopes = [np.polyfit(d["x"], d["y"], 1)[0] for d in trial]
    spread = pd.concat(trial)["x"].std()
    np.testing.assert_allclose(fits.pool().qhat[:, 1] / slopes, spread, rtol=0.01)
    assert np.ptp(fits.pool().qhat[:, 1] / slopes) < 1e-12


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_an_error_keeps_its_type_and_names_the_imputation(numbered, n_jobs):
    before = warnings.showwarning, list(warnings.filters)
    with pytest.raises(ZeroDivisionError, match="Imputation 3 of 5"):
        fcs.with_(numbered, lambda d: 1 / (int(d["k"][0]) - 3), n_jobs)
    with pytest.raises(KeyError, match="imputation 1 of 5"):
        fcs.with_(numbered, lambda d: d["absent"], n_jobs)
    assert before == (warnings.showwarning, list(warnings.filters))


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_a_cause_is_warned_of_once(numbered, n_jobs):
    def analysis(d):
        k = d["k"][0]
        warnings.warn(f"Gradient {k / 7}", UserWarning, stacklevel=1)
        if k in (2, 4):
            warnings.warn("Odd x1", FutureWarning, stacklevel=1)
            warnings.warn("Odd x2", FutureWarning, stacklevel=1)

    with pytest.warns((UserWarning, FutureWarning)) as caught:
        fcs.with_(numbered, analysis, n_jobs)
    assert [(one.category, str(one.message)) for one in caught] == [
        (UserWarning, f"Gradient {1 / 7} (In every imputation.)"),
        (FutureWarning, "Odd x1 (In imputations 2, 4 of 5.)"),
        (FutureWarning, "Odd x2 (In imputations 2, 4 of 5.)"),
    ]
    assert caught[0].filename == __file__


def test_a_built_in_models_note_is_given_once(trial):
    with pytest.warns(fcs.FcsWarning, match="every imputation") as caught:
        fcs.with_(trial, fcs.lm("y ~ x + I(2 * x)"))
    assert [one.filename for one in caught] == [__file__]


def test_wrong_arguments(numbered):
    with pytest.raises(fcs.FcsTypeError, match=r"fcs\.lm\('y ~ x'\)"):
        fcs.with_(numbered, "y ~ x")
    with pytest.raises(fcs.FcsTypeError, match="list of completed"):
        fcs.with_(numbered[0], len)
    with pytest.raises(fcs.FcsValueError, match="same columns"):
        fcs.with_([numbered[0], numbered[1].assign(j=1)], len)
    with pytest.raises(fcs.FcsTypeError, match="Analyse them first"):
        fcs.pool(Source(numbered))


def test_a_formula_may_take_a_column_out_of_the_dot():
    imp = fcs.mice(fcs.datasets.load("nhanes"), seed=1)
    dotted, spelt = (
        fcs.pool(fcs.with_(imp, fcs.lm(text))).pooled
        for text in ("chl ~ . - hyp", "chl ~ age + bmi")
    )
    pd.testing.assert_frame_equal(dotted, spelt)
