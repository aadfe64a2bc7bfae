"""What each argument of mice does, and the error when it is wrong."""

import numpy as np
import pandas as pd
import pytest
from support.cases import accuracy, assert_faithful, assert_same_chains, base, mixed, punch, quiet

import fcs

DATA, TRUTH = base()
GAPS = DATA.y.isna()


class Spy:
    """A method that notes what it is given."""

    def __init__(self):
        self.calls = []

    def __call__(self, y, x, x_new, rng, fill=None):
        self.calls.append((y, x, x_new))
        return np.full(len(x_new), y[0] if fill is None else fill)


def test_a_function_gets_user_units_codes_and_a_standardised_design():
    data, numbers, codes = mixed(), Spy(), Spy()
    fcs.mice(data, m=2, maxit=3, method={"y": numbers, "kind": codes})
    assert len(numbers.calls) == len(codes.calls) == 6
    y, x, x_new = numbers.calls[-1]
    np.testing.assert_array_equal(y, data.y.dropna())
    assert (x.shape, x_new.shape) == ((255, 8), (45, 8))
    np.testing.assert_allclose([x.mean(axis=0), x.std(axis=0)], [[0] * 8, [1] * 8], atol=1e-12)
    np.testing.assert_array_equal(codes.calls[0][0], data.kind.dropna().cat.codes)


def test_a_function_through_the_hook_takes_options():
    class Plugin:
        @fcs.hookimpl
        def fcs_methods(self):
            return {"spy": Spy()}

    plugin = Plugin()
    fcs.register_plugin(plugin)
    try:
        assert (fcs.mice(DATA, method="spy", fill=3).imp["y"] == 3).all(axis=None)
        imp = fcs.mice(DATA, method="spy", fill=3, blots={"y": {"fill": 4}})
        assert (imp.iterate().imp["y"] == 4).all(axis=None)
    finally:
        fcs.unregister_plugin(plugin)


def test_a_dry_run_gives_the_setup_and_observed_starts():
    spy = Spy()
    imp = fcs.mice(DATA, maxit=0, method=spy, seed=1)
    assert not spy.calls
    assert imp.imp["y"].isin(DATA.y.dropna().tolist()).all(axis=None)
    assert abs(accuracy(imp, "y", TRUTH)) < 0.2
    assert imp.chain_mean.empty


def test_what_a_run_reports_can_be_passed_back():
    data = mixed().assign(same=1.0, name=[f"n{i}" for i in range(300)])
    imp = fcs.mice(data, seed=1)
    names = ("method", "predictor_matrix", "visit_sequence", "where", "blocks", "ignore", "post")
    assert_same_chains(fcs.mice(data, seed=1, **{name: getattr(imp, name) for name in names}), imp)
    made = {
        "formulas": fcs.make_formulas(data),
        "blots": fcs.make_blots(data),
        "post": fcs.make_post(data),
        "where": fcs.make_where(data),
        "blocks": fcs.make_blocks(data),
        "visit_sequence": fcs.make_visit_sequence(data),
    }
    assert_same_chains(fcs.mice(data, seed=1, **made), imp)


def test_arguments_are_matched_by_label():
    data = mixed()
    method, matrix, where = (
        f(data) for f in (fcs.make_method, fcs.make_predictor_matrix, fcs.make_where)
    )
    method["y"], matrix.loc["y", "x"], where.loc[:9, "count"] = "norm", 0, True
    straight = fcs.mice(data, 2, method, matrix, where=where, seed=1)
    flipped = fcs.mice(
        data, 2, method[::-1], matrix.iloc[::-1, ::-1], where=where.iloc[::-1, ::-1], seed=1
    )
    plain = fcs.mice(data, 2, list(method), matrix.to_numpy(), where=where.to_numpy(), seed=1)
    assert_same_chains(flipped, straight)
    assert_same_chains(plain, straight)
    method["y"] = "mean"
    assert straight.iterate().method["y"] == "norm"


def test_the_predictor_matrix_decides():
    matrix = fcs.make_predictor_matrix(DATA)
    matrix.loc["y", "x"] = 0
    assert accuracy(fcs.mice(DATA, seed=1), "y", TRUTH) > 0.7
    assert accuracy(fcs.mice(DATA, seed=1, predictor_matrix=matrix), "y", TRUTH) < 0.35


def test_default_method():
    imp = fcs.mice(mixed(), default_method=["norm", "logreg.boot", "pmm", "polyreg"], seed=1)
    assert imp.method.tolist() == ["", "norm", "norm", "logreg.boot", "pmm", "polyreg"]


@pytest.mark.parametrize("sequence", [["y", "z", "y"], [3, 2, 3], np.array([3, 2, 3])])
def test_an_explicit_sequence_repeats_and_omits(sequence):
    data, spy = DATA.assign(z=punch(DATA.z, 0.1, 3), x=punch(DATA.x, 0.1, 4)), Spy()
    with pytest.warns(fcs.FcsWarning, match="'x' keeps its missing values.*visit_sequence"):
        imp = fcs.mice(data, m=1, maxit=1, method=spy, visit_sequence=sequence)
    assert [len(call[2]) for call in spy.calls] == [60, 20, 60]
    assert imp.complete().isna().sum().tolist() == [20, 0, 0]


def test_a_column_without_a_method_keeps_its_gaps_and_still_predicts():
    data = DATA.assign(x=punch(DATA.x, 0.1, 3))
    imp = fcs.mice(data, method={"x": ""}, seed=1)
    assert imp.complete().isna().sum().tolist() == [20, 0, 0]
    assert accuracy(imp, "y", TRUTH) > 0.7
    assert "imputed internally" in imp.logged_events.set_index("dep").out["x"]


def test_chain_statistics_describe_the_imputed_cells():
    imp = fcs.mice(mixed(), m=3, maxit=2, seed=1)
    np.testing.assert_allclose(imp.chain_mean.loc[2, "y"], imp.imp["y"].mean())
    np.testing.assert_allclose(imp.chain_var.loc[2, "y"], imp.imp["y"].var())
    codes = imp.imp["grade"].apply(lambda column: column.cat.codes + 1)
    np.testing.assert_allclose(imp.chain_mean.loc[2, "grade"], codes.mean())


def test_where_overimputes_and_withholds():
    where = fcs.make_where(DATA)
    where.loc[:49, "x"], where.loc[150:, "y"] = True, False
    imp = fcs.mice(DATA, where=where, seed=1, method="norm")
    table = imp.complete()
    assert (table.x != DATA.x).tolist() == where.x.tolist()
    assert table.y.isna().tolist() == (GAPS & ~where.y).tolist()
    assert fcs.nimp(imp).tolist() == [50, 0, where.y.sum()]
    # The chain goes on using the observed x.
    alone = fcs.mice(DATA, seed=1, method="norm.predict").imp["y"][1]
    both = fcs.mice(DATA, where=where, seed=1, method="norm.predict").imp["y"][1]
    np.testing.assert_allclose(both, alone[both.index])
    assert (fcs.mice(DATA, where="all", method="norm").complete() != DATA).all(axis=None)
    pd.testing.assert_frame_equal(fcs.mice(DATA, where="none").complete(), DATA)


def test_ignored_rows_are_imputed_but_teach_nothing():
    data, ignore = mixed(), np.arange(300) >= 200
    spoilt = data.copy()
    spoilt.loc[ignore, ["x", "y"]] += 1000
    clean, other = (quiet(table, ignore=ignore) for table in (data, spoilt))
    assert_faithful(other, spoilt)
    pd.testing.assert_frame_equal(clean.complete(3)[:200], other.complete(3)[:200])
    with pytest.warns(fcs.FcsWarning, match="Only 9 rows are left"):
        fcs.mice(DATA.assign(y=TRUTH.mask(TRUTH.index > 195)), ignore=DATA.index >= 9)


def test_blocks_share_a_method_and_predictors():
    data, spy = mixed(), Spy()
    blocks = {"pair": ["y", "count"], "flag": "flag"}
    matrix = fcs.make_predictor_matrix(data, blocks)
    matrix.loc[:, ["kind", "grade"]] = 0
    with pytest.warns(fcs.FcsWarning, match="in no block"):
        imp = fcs.mice(data, 1, {"pair": spy}, matrix, blocks=blocks, maxit=1)
    assert [call[1].shape[1] for call in spy.calls] == [3, 3]
    assert imp.complete().isna().sum().tolist() == [0, 0, 0, 0, 45, 45]
    assert fcs.make_blocks([["a", "b"], "c"]) == {"B1": ["a", "b"], "c": ["c"]}


def test_data_init_starts_every_chain():
    imp = fcs.mice(DATA, maxit=0, data_init=DATA.assign(y=TRUTH)[::-1])
    assert all(table.y.equals(TRUTH) for table in imp)


def test_pmm_options():
    data = DATA.assign(y=DATA.y.mask(DATA.index % 5 == 0, -99.0))
    data["y"] = data.y.mask(GAPS)
    imp = fcs.mice(data, seed=1, exclude=[-99]).iterate()
    assert accuracy(imp, "y", TRUTH) > 0.7
    assert (imp.imp["y"] > -99).all(axis=None)
    nearest = fcs.mice(DATA, seed=1, donors=1, matchtype=0).imp["y"]
    design = np.column_stack([np.ones(200), DATA.x, DATA.z])
    scores = design @ np.linalg.lstsq(design[~GAPS], TRUTH[~GAPS])[0]
    expected = TRUTH[~GAPS].to_numpy()[abs(scores[GAPS, None] - scores[~GAPS]).argmin(axis=1)]
    assert all((nearest[k] == expected).all() for k in nearest)
    for matchtype in (1, 2):
        drawn = fcs.mice(DATA, seed=1, donors=1, matchtype=matchtype)
        assert (drawn.imp["y"][1] != drawn.imp["y"][2]).any()
        assert accuracy(drawn, "y", TRUTH) > 0.7


def test_pmm_scores_unordered_levels_and_excludes_them():
    truth = pd.Series(pd.Categorical.from_codes(np.digitize(DATA.x, [-0.5, 0.5]), list("bac")))
    data = DATA.assign(y=truth.cat.reorder_categories(list("acb")).mask(GAPS))

    def right(**options):
        return (quiet(data, method="pmm", **options).imp["y"][1] == truth[GAPS]).mean()

    assert right() > 0.9 > right(quantify=False)
    assert set(quiet(data, method="pmm", exclude=["a", "unknown"]).imp["y"][1]) == {"b", "c"}


def test_deterministic_methods_have_their_closed_forms():
    design = np.column_stack([np.ones(200), DATA.x, DATA.z])
    fitted = design[GAPS] @ np.linalg.lstsq(design[~GAPS], TRUTH[~GAPS])[0]
    np.testing.assert_allclose(fcs.mice(DATA, method="norm.predict").imp["y"][2], fitted)
    np.testing.assert_allclose(fcs.mice(DATA, method="mean").imp["y"], DATA.y.mean())


def test_needless_options_of_r_are_logged():
    imp = fcs.mice(DATA, ridge=1e-4, remove_collinear=False, blots={"y": {"eps": 0}})
    assert [text.split()[0] for text in imp.logged_events.out] == [
        "ridge",
        "remove_collinear",
        "eps",
    ]


def test_printing():
    data = DATA.rename(columns={"y": "<b>y</b>"})
    imp = fcs.mice(data, seed=1)
    assert repr(imp).splitlines()[-1].split() == ["<b>y</b>", "60", "60", "pmm", "2"]
    assert "&lt;b&gt;y" in imp._repr_html_()
    assert "<b>y" not in imp._repr_html_()


MATRIX = fcs.make_predictor_matrix(mixed())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": 0}, "m must be a whole number of at least 1"),
        ({"maxit": 1.5}, "maxit must be a whole number"),
        ({"seed": -1}, "seed must be"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"meth": "pmm"}, "Use 'method'"),
        ({"printFlag": False}, "Use 'print_flag'"),
        ({"predictorMatrix": MATRIX}, "Use 'predictor_matrix'"),
        ({"pred": MATRIX}, "Use 'predictor_matrix'"),
        ({"nnet.MaxNWts": 5}, "nnet_max_nwts"),
        ({"donor": 3}, "Use 'donors'"),
        ({"donors": 3, "method": "sample"}, "takes no argument 'donors'"),
        ({"donors": 0}, "'y'.*donors must be"),
        ({"matchtype": 3}, "matchtype must be 0, 1 or 2"),
        ({"blots": {"flag": {"donors": 3}}}, "'logreg' of column 'flag' takes no argument"),
        ({"blots": {"flug": {}}}, "Did you mean 'flag'"),
        ({"method": "pnm"}, "no method 'pnm'. Did you mean 'pmm'"),
        ({"method": {"Count": "pmm"}}, "Did you mean 'count'"),
        ({"method": {"kind": "logreg"}}, "'kind' has 4 levels.*use 'polyreg'"),
        ({"method": "norm"}, "'flag' has 2 levels.*use 'logreg'"),
        ({"method": {"y": "logreg"}}, "'y' is numeric.*use 'pmm'"),
        ({"method": ["pmm", "pmm"]}, "2 entries for 6"),
        ({"method": "~ x"}, "belongs to one column"),
        ({"method": {"y": 3}}, "must be a name, a function"),
        ({"method": {"y": lambda d: d}}, "fcs.passive"),
        ({"method": {"y": lambda y, x, new, rng: y}}, "'y'.*must return 45 values"),
        ({"method": {"y": lambda y, x, new, rng: new[:, 0] * np.nan}}, "'y'.*missing or infinite"),
        ({"method": {"y": lambda y, x, new, rng: 1 / 0}}, "'y' raised ZeroDivisionError"),
        ({"method": {"kind": lambda y, x, new, rng: new[:, 0]}}, "'kind' needs level codes 0 to 3"),
        ({"default_method": "pmm"}, "four methods"),
        ({"predictor_matrix": MATRIX.drop(index="y")}, "no row for 'y'"),
        ({"predictor_matrix": MATRIX.rename(columns={"kind": "kin"})}, "Did you mean 'kind'"),
        ({"predictor_matrix": MATRIX * 7}, "holds 7 for target 'x' and predictor 'y'"),
        ({"predictor_matrix": MATRIX.where(MATRIX > 0)}, "holds nan"),
        ({"predictor_matrix": np.ones((2, 2))}, r"shape \(6, 6\)"),
        ({"visit_sequence": "monotonic"}, "Did you mean 'monotone'"),
        ({"visit_sequence": ["y", "cont"]}, "Did you mean 'count'"),
        ({"visit_sequence": [0, 1]}, "from 1 to 6"),
        ({"where": "mising"}, "Did you mean 'missing'"),
        ({"where": np.ones((3, 6))}, "where has 3 rows"),
        ({"where": mixed()}, "only True and False"),
        ({"ignore": pd.Series(True, range(1, 301))}, "index of ignore"),
        ({"ignore": np.ones(300, bool)}, "only in rows that are ignored"),
        ({"blocks": [["y", "q"]]}, "names 'q'"),
        ({"post": {"y": "imp[[j]][, i] <- 1"}}, "R code is not run"),
        ({"post": {"y": lambda values: values[:2]}}, "post for column 'y'.*45 values"),
        ({"post": {"kind": lambda values: ["q"] * 45}}, "'kind' has no level 'q'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fcs.FcsError, match=message) as caught:
        fcs.mice(mixed(), **arguments)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.to_numpy()[0], "must be a pandas DataFrame"),
        (DATA[:0], "empty"),
        (DATA.set_axis(["a", "b", "a"], axis=1), "repeats of 'a'"),
        (DATA.assign(w=np.nan), "'w' has no observed value"),
        (DATA.assign(w=None), "'w' has no observed value"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(fcs.FcsError, match=message):
        fcs.mice(data)


def test_the_predictors_of_a_method_that_uses_none_can_be_passed_back():
    data, truth = base()
    first = fcs.mice(data, method="mean", maxit=1)
    second = fcs.mice(data, predictor_matrix=first.predictor_matrix, seed=1)
    assert accuracy(second, "y", truth) > 0.7


def test_starting_values_are_rounded_to_the_dtype():
    data = mixed()
    arguments = {"data_init": data.fillna({"count": 0.7}), "method": {"y": "norm"}}
    data = data.astype({"count": "Int64"})
    dry = quiet(data, maxit=0, **arguments)
    assert (dry.imp["count"] == 1).all(axis=None)
    assert_same_chains(dry.iterate(2), quiet(data, maxit=2, **arguments))
