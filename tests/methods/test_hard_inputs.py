"""Ordinary inputs that break other tools, for every installed method."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr, stdtrit
from support import cases
from support.cases import accuracy, assert_same_chains, base, punch

import fcs
from fcs.methods.registry import Registry

CUTS = {"binary": [0.0], "unordered": [-0.5, 0.5], "ordered": [-0.5, 0.5]}
LEVELS = ["low", "middle", "high"]
# 'ri' cautions against itself at every use, and '2lonly.mean' wherever a cluster has no value.
STANDING = re.compile("hardly determine|the same typical value")
REGISTRY = Registry()


class Case(NamedTuple):
    """A method, and the kind of column that it gets."""

    name: str
    kind: str

    @property
    def method(self):
        return REGISTRY.find(self.name)[0]

    @property
    def trial(self):
        return getattr(self.method, "trial", {})


def installed():
    for name, row in fcs.list_methods().iterrows():
        if not row.problem:
            for kind in row.kinds:
                # Only a method that cannot take unordered levels, or polr, could use their order.
                if kind != "ordered" or name in ("pmm", "polr") or "unordered" not in row.kinds:
                    yield Case(name, Case(name, kind).trial.get("target", kind))


EVERY = [case for case in installed() if case not in [("polr", "unordered"), ("polyreg", "binary")]]
MODELS = [case for case in EVERY if case.method.uses_predictors]
NUMERIC = [case for case in MODELS if case.kind == "numeric"]
CATEGORIES = [case for case in MODELS if case.kind in CUTS]
BINARY = [case for case in CATEGORIES if case.kind == "binary"]
SEVERAL = [case for case in CATEGORIES if case.kind != "binary"]
DEFAULTS = [Case(*pair) for pair in [("pmm", "numeric"), ("norm", "numeric"), ("logreg", "binary")]]
DEFAULTS += [Case("polyreg", "unordered"), Case("polr", "ordered")]


def each(chosen):
    return pytest.mark.parametrize("case", chosen, ids="-".join)


def as_kind(values, kind):
    """Numbers as a column of the given kind; gaps stay."""
    if kind == "count":
        counts = np.random.default_rng(7).poisson(np.exp(2 + 0.7 * values.fillna(0)))
        return pd.Series(counts, dtype=float).mask(values.isna())
    if kind == "numeric":
        return values
    codes = np.where(values.isna(), -1, np.digitize(values, CUTS[kind]))
    levels = LEVELS[:: 2 // len(CUTS[kind])]
    return pd.Series(pd.Categorical.from_codes(codes, levels, ordered=kind == "ordered"))


def table(case, **arguments):
    """The base table with a target of the case's kind, and the true latent y."""
    data, truth = base(**arguments)
    return data.assign(y=as_kind(data.y, case.kind)), truth


def clustered(data, case):
    """Add ten clusters of no effect; or, if y must be constant in each, one for each row."""
    rows = np.arange(len(data))
    data = data.assign(cluster=rows if "cluster level" in case.method.abilities else rows % 10)
    matrix = fcs.make_predictor_matrix(data).assign(cluster=0)
    matrix.loc["y", "cluster"] = -2
    return data, matrix


def assert_faithful(imp, data):
    cases.assert_faithful(imp, data.assign(**imp.data.filter(["cluster"])))


def run(data, case, warns=(), **arguments):
    """Impute y by the case's method, and assert one warning for each of `warns` and no other.

    One sweep is as good as five where only y has gaps.
    """
    options = case.trial.get("options", {}) | ({"ri_maxit": 2} if case.name == "ri" else {})
    defaults = {"method": {"y": case.name}, "blots": {"y": options}, "maxit": 1, "seed": 1}
    defaults["m"] = chains_for(case) if case.name == "cart" else 2
    if "multilevel" in case.method.abilities:
        data, defaults["predictor_matrix"] = clustered(data, case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imp = fcs.mice(data, print_flag=False, n_jobs=1, **defaults | arguments)
    said = [str(one.message) for one in caught if not STANDING.search(str(one.message))]
    if warns is not None:
        assert len(said) == len(warns), said
        assert all(any(part in one for one in said) for part in warns), said
    return imp


def drawn(imp):
    """The imputations of y as numbers or codes, (cells, m)."""
    cells = imp.imp["y"]
    if isinstance(imp.data.y.dtype, pd.CategoricalDtype):
        return cells.apply(lambda own: own.cat.codes)
    return cells.astype(float)


def chains_for(case):
    """Enough imputations for the mean chance of the drawn classes to be known to about 0.01."""
    if case.name == "cart":  # One tree's accuracy varies by 0.05 between imputations.
        return 20
    return {"binary": 6, "unordered": 3, "ordered": 3}.get(case.kind, 2)


def steady_table(case):
    """With three classes, one table of 200 rows varies by 0.02 from the next, so take 600."""
    return table(case, n=600 if case in SEVERAL else 200)


def assert_healthy(imp, case, truth, sign=1, but=()):
    """Numbers correlate with the truth; categories are as likely as the true model's own draws."""
    cells, (data, _) = drawn(imp).drop(list(but)), base(len(truth))
    if case.kind not in CUTS:
        wanted = truth if case.kind == "numeric" else np.exp(0.7 * truth)
        least = 0.7 if case.kind == "numeric" else 0.55
        assert sign * cells.corrwith(wanted[cells.index]).mean() > least
    else:
        assert shortfall(cells, data, case.kind) < 0.05


def shortfall(cells, data, kind):
    """How much less often the drawn classes are right than the true model's draws would be."""
    edges = np.array([-np.inf, *CUTS[kind], np.inf])
    signal = (data.x + 0.5 * data.z).to_numpy()[cells.index, None]
    chances = np.diff(ndtr((edges - signal) / 0.5), axis=1)
    found = np.take_along_axis(chances, cells.to_numpy(int), axis=1).mean()
    return (chances**2).sum(axis=1).mean() - found


def logged(imp, text):
    events = imp.logged_events
    return events[events.out.str.contains(text, regex=False)]


def noise(n_rows, n_columns, seed=2):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n_rows, n_columns)))


# Units and redundancy


@each(SEVERAL)
def test_three_classes_are_healthy_over_base_tables(case):
    tables = [table(case, seed=seed)[0] for seed in range(5)]
    found = [
        shortfall(drawn(run(one, case, m=3, seed=k)), one, case.kind)
        for k, one in enumerate(tables)
    ]
    assert np.mean(found) < 0.05


@each(MODELS)
def test_units_never_matter(case):
    data, truth = steady_table(case)
    changes = [(1e-8, 0), (1e12, 0), (1, 1e9), (0.005, 0), (-1, 0)]
    # The defaults meet each change in each column; the others meet each change in some column.
    for turn in range(5) if case in DEFAULTS else (0, 2):
        (a, b), (c, d), (e, f) = np.roll(changes, -turn, axis=0)[:3]
        changed = data.assign(x=a * data.x + b, z=c * data.z + d)
        if case.kind == "numeric":
            changed["y"] = e * data.y + f
        imp = run(changed, case, m=chains_for(case))
        assert_healthy(imp, case, truth, np.sign(e) if case.kind == "numeric" else 1)
        assert not len(logged(imp, "redundant"))


@each(NUMERIC)
def test_no_predictor_is_dropped_for_being_good(case):
    data, _ = base()
    for spread in (0.1, 0.03, 0):
        y = data.x + spread * noise(200, 1)[0]
        imp = run(data.assign(y=y.mask(data.y.isna())), case)
        assert accuracy(imp, "y", y) > 0.95
        assert imp.predictor_matrix.loc["y", "x"]


@each(MODELS)
def test_only_redundant_directions_go(case):
    data, truth = steady_table(case)
    dummies = pd.get_dummies(data.index % 3, prefix="group", dtype=float)
    data = data.assign(copy=data.x, total=data.x + data.z).join(dummies)
    for columns in (data.columns, data.columns[::-1]):
        assert_healthy(run(data[columns], case, m=chains_for(case)), case, truth)


def test_the_log_names_the_redundant_columns():
    data, _ = base()
    imp = run(data.assign(**{"x + z": data.x + data.z}), DEFAULTS[0])
    assert set(imp.logged_events.out) == {"redundant in the training rows: x + z"}


@each(MODELS)
def test_near_copies_that_are_missing_in_the_same_rows(case):
    data, truth = steady_table(case)
    data["twin"] = data.y + 0.01 * noise(200, 1)[0] if case.kind == "numeric" else data.y
    assert_healthy(run(data, case, maxit=2, m=chains_for(case)), case, truth)


@each(NUMERIC)
def test_a_total_and_its_parts_that_are_missing_in_the_same_rows(case):
    data, truth = base()
    part = (0.5 * data.x + 0.3 * noise(200, 1)[0]).mask(data.y.isna())
    data = data.assign(part=part, rest=data.y - part)
    assert_healthy(run(data, case, maxit=2), case, truth)


@pytest.mark.parametrize("name", ["pmm", "norm"])
@pytest.mark.parametrize("relation", ["copy", "total", "total with gaps"])
def test_tied_columns_whose_gaps_only_partly_overlap(name, relation):
    data, y = base(4000, missing=0.05)
    other = y + 0.01 * noise(4000, 1)[0] if relation == "copy" else data.z + 0.5 * noise(4000, 1)[0]
    both = data.index < 130
    data = data.assign(y=data.y.mask(both), other=punch(other, 0.05, 1).mask(both))
    if relation != "copy":
        data["total"] = punch(y + other, 0.05 * (relation == "total with gaps"), 2)
    cells = drawn(run(data, Case(name, "numeric"), maxit=5, m=4, method=name)).loc[:129]
    # A draw and the truth are independent given what is observed.
    expected = 2 * (0.25 if relation == "copy" else 0.125)
    assert (cells.sub(y[:130], axis=0) ** 2).mean(axis=None) == pytest.approx(expected, rel=0.3)


@each(MODELS)
def test_columns_observed_together_in_two_rows(case):
    data, truth = base()
    other = (truth + noise(200, 1)[0]).mask(data.index < 98)
    data = data.assign(y=as_kind(truth.mask(data.index >= 100), case.kind), other=other)
    warns = ["'y' is observed together with 'other' in fewer than 3 rows"]
    # Predictions without noise are collinear, and would rightly draw pmm's own warning.
    method = {"y": case.name, "other": "pmm" if "proper" in case.method.abilities else "norm"}
    assert_faithful(run(data, case, warns, maxit=2, method=method), data)


@each(MODELS)
def test_thirty_rows_and_sixty_predictors(case):
    data, _ = table(case, n=30)
    data = data.join(noise(30, 58))
    imp = run(data, case, ["'y' has only 21 observed values"], m=6)
    assert np.isfinite(drawn(imp)).all(axis=None)
    if case.kind not in CUTS:
        least = 0.5 if "proper" in case.method.abilities else 0
        assert least < drawn(imp).to_numpy().std() / data.y.std() < 2
        assert abs(drawn(imp).to_numpy().mean() - data.y.mean()) < data.y.std()


@each(EVERY)
def test_a_constant_column_is_filled_with_its_value(case):
    data, _ = table(case)
    value = data.y.dropna().iloc[0]
    data["y"] = data.y.mask(data.y.notna(), value)
    imp = run(data, case)
    assert_faithful(imp, data)
    assert (imp.imp["y"] == value).all(axis=None)
    assert logged(imp, "one observed value").dep.tolist() == ["y"]


@each(EVERY)
def test_a_column_with_nothing_observed_is_an_error(case):
    with pytest.raises(fcs.FcsValueError, match="'y' has no observed value"):
        run(table(case, missing=1)[0], case)


def test_a_column_with_nothing_observed_may_be_left_or_derived():
    data = base()[0].assign(blank=np.nan)
    left, derived = (run(data, DEFAULTS[0], method={"blank": one}) for one in ("", "~ I(2 * y)"))
    assert left.complete(1).isna().sum().tolist() == [0, 0, 0, 200]
    assert derived.complete(1).eval("blank == 2 * y").all()


@each(EVERY)
def test_hardly_any_observed_values_give_one_warning(case):
    data, truth = base()
    data["group"] = pd.Categorical(np.arange(200) % 4)
    for count in (1, 2, 3, 4, 10):
        data["y"] = as_kind(truth.where(data.index < count), case.kind)
        imp = run(data, case, [f"'y' is imputed from only {count} observed value"], m=1)
        assert_faithful(imp, data)
        assert np.isfinite(drawn(imp)).all(axis=None)


@each([Case(name, "numeric") for name in ("pmm", "2l.pmm", "2lonly.pmm")])
def test_fewer_donors_than_asked_for(case):
    data, _ = base(40)
    imp = run(data, case, ["'y' has only 28 observed values"], donors=50)
    assert len(logged(imp, "fewer donors than the 50 asked for"))
    assert drawn(imp).isin(data.y.dropna().tolist()).all(axis=None)


@each(EVERY)
def test_no_number_of_gaps_or_columns_is_special(case):
    for count in (0, 1, 2):
        data, _ = table(case, missing=count / 200)
        assert_faithful(run(data, case, m=1), data)
    data, _ = table(case)
    if "quad_outcome" not in case.trial.get("options", {}):
        assert_faithful(run(data[["y"]], case, m=1), data[["y"]])
    data.loc[[0, 57, 199]] = np.nan
    assert_faithful(run(data, case, m=1, maxit=2), data)


@each(MODELS)
def test_a_wild_predictor_in_a_row_to_impute_spoils_no_other_row(case):
    data, truth = steady_table(case)
    row = data.y.isna().idxmax()
    data.loc[row, "x"] = 1e9
    warns = [f"'x' has the value 1000000000.0 in row {row},"]
    imp = run(data, case, None if case.kind == "count" else warns, m=chains_for(case))
    assert_healthy(imp, case, truth, but=[row])


@each(DEFAULTS)
@pytest.mark.parametrize("n", [200, 5000])
def test_wild_predictors_in_training_rows_are_named(case, n):
    data, _ = table(case, n=n)
    data.index = [f"r{number}" for number in data.index]
    rows = data.y.dropna().index[[1, 2, 3]]
    data.loc[rows, "z"] = [1e9, -999, 1e9]
    warns = [f"'z' has the value 1000000000.0 in row {rows[0]!r} and 2 more"]
    assert_faithful(run(data, case, warns), data)


@pytest.mark.parametrize("seed", range(8))
def test_ordinary_data_give_no_warning(seed):
    rng = np.random.default_rng(seed)
    n = (60, 200, 3000)[seed % 3]
    data, y = base(n, seed=seed, missing=0.2)
    data["income"] = punch(np.exp(9 + y), 0.1, 1)
    data["spending"] = punch(pd.Series(rng.lognormal(3, 1.5, n) * (rng.random(n) < 0.2)), 0.1, 2)
    data["rare"] = 1.0 * (np.arange(n) < 3)
    for number, kind in enumerate(CUTS):
        data[kind] = punch(as_kind(y + rng.normal(size=n), kind), 0.1, 3 + number)
    assert_faithful(run(data, DEFAULTS[0], maxit=3), data)


# Categories


@each(CATEGORIES)
def test_a_class_that_is_a_step_function(case):
    data, _ = base()
    truth = as_kind(data.x, case.kind)
    cells = drawn(run(data.assign(y=truth.mask(data.y.isna())), case, m=6))
    assert cells.eq(truth.cat.codes[cells.index], axis=0).mean(axis=None) > 0.92
    lone = data.x.idxmax()
    cells = drawn(run(data.assign(y=truth.mask(data.index == lone)), case, m=10))
    assert (cells == truth.cat.codes[lone]).all(axis=None)


@each([one for one in EVERY if one.kind in ("unordered", "ordered") and one.name != "2lonly.mean"])
def test_a_level_seen_once_stays_possible_and_one_never_seen_does_not(case):
    data, _ = table(Case(case.name, "binary"), n=600, missing=0.8)
    levels = ["never", "low", "once", "unused", "high"]
    data["y"] = data.y.cat.set_categories(levels, ordered=case.kind == "ordered")
    data.loc[data.dropna().x.abs().idxmin(), "y"] = "once"
    imp = run(data, case, m=10)
    assert_faithful(imp, data)
    shares = imp.imp["y"].stack().value_counts(normalize=True)
    assert shares["never"] == shares["unused"] == 0
    assert 0 < shares["once"] < 0.04


@each(BINARY)
def test_a_rare_class_keeps_its_share_among_noise(case):
    shares = []
    for seed in range(2):
        y = pd.Series(pd.Categorical(np.arange(1500) < 20)).mask(np.arange(1500) >= 1000)
        data = noise(1500, 10, seed).rename(columns={0: "x"}).assign(y=y)
        shares.append(drawn(run(data, case, m=4, seed=seed)).mean(axis=None))
    assert np.mean(shares) == pytest.approx(0.02, abs=0.009)


@each(BINARY)
def test_a_rare_predictor_level_with_one_outcome_leaves_the_other_possible(case):
    data, _ = base()
    y = pd.Series(pd.Categorical((data.index < 2) | (noise(200, 1)[0] > 0)))
    data["group"] = pd.Categorical((data.index < 2) | (data.index >= 160))
    cells = drawn(run(data.assign(y=y.mask(data.index >= 160)), case, m=20))
    assert 0.4 < cells.mean(axis=None) < 0.95


@each(MODELS)
@pytest.mark.parametrize("unseen", ["a", "z"], ids=["reference", "last"])
def test_a_predictor_level_seen_only_where_the_target_is_missing(case, unseen):
    data, truth = base(400, missing=0.5)
    side = np.where(noise(400, 1)[0] > 0, 1, -1)
    data["y"] = as_kind((0.5 * truth + side).mask(data.y.isna()), case.kind)
    data["group"] = pd.Categorical(np.where(data.y.isna(), unseen, np.where(side > 0, "m", "n")))
    warns = [
        f"'y' is never observed where 'group' is {unseen!r}, so that effect comes from a prior"
    ]
    imp = run(data, case, warns, m=10)
    assert np.isfinite(drawn(imp)).all(axis=None)
    if "proper" in case.method.abilities:
        # Were the effect known, an imputation's mean would vary by about 0.04 of this spread.
        spread = data.y.cat.codes[data.y.notna()].std() if case.kind in CUTS else data.y.std()
        assert drawn(imp).mean().std() > 0.15 * spread


@each([Case("lda", "unordered"), Case("logreg.boot", "binary"), *DEFAULTS[3:]])
@pytest.mark.parametrize("n_unseen", [0, 1])
def test_rescues_do_not_depend_on_the_other_chains(case, n_unseen):
    data, _ = table(case, noise=0.25)
    group = pd.Series(np.where(data.y.isna() & (data.index < 20 * n_unseen), 2, data.index % 2))
    data = data.assign(group=punch(group.astype("category"), 0.1, 1), z=punch(data.z, 0.1, 2))
    few, many = (run(data, case, None, m=m, maxit=3) for m in (2, 7))
    assert_same_chains(few, many)


def many_levels(n_levels, n=1000, ordered=False):
    data, truth = base(n)
    codes = pd.qcut(truth, n_levels, labels=False)
    return data.assign(y=pd.Categorical(codes.mask(data.y.isna()), ordered=ordered)), codes


@each(SEVERAL)
def test_a_target_with_sixty_levels(case):
    data, codes = many_levels(60, 500, case.kind == "ordered")
    imp = run(data, case, m=1)
    assert_faithful(imp, data)
    assert accuracy(imp, "y", codes) > 0.6


def test_past_a_stated_size_the_default_is_a_donor_method():
    data, codes = many_levels(40)
    assert run(data, DEFAULTS[0], method=None, m=1).method["y"] == "polyreg"
    data["group"] = pd.Categorical(np.arange(1000) % 40)
    imp = run(data, DEFAULTS[0], method=None)
    assert imp.method["y"] == "cart"
    assert logged(imp, "1638 parameters, past the 500").meth.tolist() == ["cart"]
    assert accuracy(imp, "y", codes) > 0.7


@each([case for case in CATEGORIES if case.kind == "ordered"])
def test_the_declared_order_is_used(case):
    data, truth = table(case)
    assert sorted(LEVELS) != LEVELS
    imp = run(data, case, m=8)
    assert_healthy(imp, case, truth)
    alphabetical = run(data.assign(y=data.y.cat.rename_categories(list("abc"))), case, m=8)
    pd.testing.assert_frame_equal(drawn(imp), drawn(alphabetical))


@each([case for case in BINARY if "numeric" not in case.method.kinds])
def test_a_number_with_two_values_gets_only_those(case):
    data, _ = base()
    data["y"] = data.y.mask(data.y > 0, 7.25).mask(data.y <= 0, -0.1)
    assert set(drawn(run(data, case)).stack()) == {7.25, -0.1}


def test_zeros_and_ones_stay_so_by_default():
    data, _ = base()
    data["y"] = np.heaviside(data.y, 0)
    assert set(drawn(run(data, DEFAULTS[0], method=None)).stack()) == {0, 1}


def test_pmm_with_one_binary_predictor_uses_all_donors_and_covers():
    covered = []
    for seed in range(120):
        x = np.arange(2000) % 2
        data = pd.DataFrame({"x": x, "y": punch(x + noise(2000, 1, seed)[0], 0.6, seed)})
        cells = drawn(run(data, DEFAULTS[0], m=10, seed=seed))
        assert cells[1].nunique() > 300
        # With x fixed, the mean of y has variance 1/n.
        pooled = fcs.pool_scalar((data.y.sum() + cells.sum()) / 2000, [1 / 2000] * 10)
        covered.append(abs(pooled.qbar - 0.5) < stdtrit(pooled.df, 0.975) * np.sqrt(pooled.t))
    assert np.mean(covered) > 0.9


def test_pmm_warns_where_it_would_have_to_extrapolate():
    data, truth = base()
    data["y"] = truth.mask(data.x + 0.5 * data.z > 0.6)
    run(data, DEFAULTS[0], ["'y' has many missing cells whose prediction lies beyond"])
    with pytest.warns(fcs.FcsWarning, match="'norm' extrapolates"):
        fcs.mice(data, seed=1, print_flag=False)
    cells = drawn(run(data, DEFAULTS[1], m=10))
    assert cells.mean(axis=None) == pytest.approx(truth[cells.index].mean(), abs=0.25)
