"""What holds for any frame and any arguments. Set FCS_EXAMPLES to search for longer, at random."""

import datetime
import os
import warnings
from dataclasses import dataclass
from decimal import Decimal
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal
from support.cases import assert_same_chains, mixed, punch, quiet, unwarned

import fcs
from fcs.engine import sampler

EXAMPLES = int(os.environ.get("FCS_EXAMPLES", "0"))


def examples(number):
    return settings(
        max_examples=EXAMPLES or number,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def whole(z):
    return np.round(3 * z).astype(int)


def words(z):
    return np.array(["low", "a b", "mid", "é"])[np.digitize(z, [-1, 0, 1.5])]


def moments(z):
    return pd.Timestamp("2020-03-29") + pd.to_timedelta(z, unit="D")


# Each makes a column from normal scores.
NUMBERS = {
    "float64": lambda z: z,
    "tiny": lambda z: z * 1e-9,
    "far": lambda z: z + 1e9,
    "skewed": lambda z: np.exp(3 * z),
    "constant": lambda z: z * 0 + 2,
    "indicator": lambda z: (z > 0) * 1.0,
    "float32": lambda z: (z + 1e5).astype(np.float32),
    "Float64": lambda z: pd.array(z, dtype="Float64"),
    "Int8": lambda z: pd.array(whole(z), dtype="Int8"),
    "object": lambda z: z.astype(object),
    "sparse": lambda z: pd.arrays.SparseArray(z),
}
QUANTITIES = {
    "huge": lambda z: pd.array([2**62 + int(k) for k in whole(z)], dtype="UInt64"),
    "decimal": lambda z: [Decimal(f"{x:.1f}") for x in z],
    "datetime": moments,
    "zoned": lambda z: moments(z).tz_localize("UTC").tz_convert("Europe/Paris"),
    "timedelta": lambda z: pd.to_timedelta(z, unit="h"),
    "date": lambda z: [datetime.date(2020, 1, 1) + datetime.timedelta(int(k)) for k in whole(z)],
    "period": lambda z: moments(90 * z).to_period("M"),
}
LEVELS = {
    "boolean": lambda z: pd.array(z > 0, dtype="boolean"),
    "flags": lambda z: (z > 0).astype(object),
    "text": words,
    "string": lambda z: pd.array(words(z), dtype="string"),
    "category": lambda z: pd.Categorical(words(z), ["unused", "mid", "é", "low", "a b"]),
    "ordered": lambda z: pd.cut(z, [-99, -1, 0, 1, 99]),
    "identifier": lambda z: [f"id{k}" for k in range(len(z))],
}
if find_spec("pyarrow"):
    NUMBERS["arrow"] = lambda z: pd.array(whole(z), dtype="int32[pyarrow]")
    LEVELS["arrow flags"] = lambda z: pd.array(z > 0, dtype="bool[pyarrow]")
SORTS = NUMBERS | QUANTITIES | LEVELS
LABELS = ["a", "b.c", "d e", "if", "é", "x+y", 7, ("t", 1)]
INDEXES = {
    "range": pd.RangeIndex,
    "reversed": lambda n: pd.Index(np.arange(n)[::-1], name="row"),
    "repeated": lambda n: pd.Index([f"r{k // 2}" for k in range(n)]),
    "multi": lambda n: pd.MultiIndex.from_arrays([np.arange(n) % 3, np.arange(n)]),
}


@dataclass
class Case:
    data: pd.DataFrame
    sorts: dict
    arguments: dict

    def run(self, **changes):
        """The imputations, for a case that fcs accepts."""
        try:
            return quiet(self.data, **{"n_jobs": 1, **self.arguments, **changes})
        except fcs.FcsError:
            return reject()


def sometimes(draw, one_in=4):
    return draw(st.integers(1, one_in)) == one_in


def draw_frame(draw, rng):
    n = draw(st.sampled_from([40, 40, 90, 15, 4, 1]))
    labels = draw(st.permutations(LABELS))[: draw(st.sampled_from([3, 4, 5, 2, 1]))]
    sorts, columns, shared = {}, [], rng.normal(size=n)
    for label in labels:
        sorts[label] = draw(st.sampled_from([*SORTS, *["float64"] * 8]))
        z = shared + draw(st.sampled_from([1, 1, 0.1, 0])) * rng.normal(size=n)
        gaps = rng.random(n) < draw(st.sampled_from([0.2, 0.2, 0, 0.03, 0.7]))
        series = pd.Series(SORTS[sorts[label]](z))
        columns.append(series.mask(gaps) if gaps.any() else series)
    data = pd.concat(columns, axis=1).set_axis(pd.Index(labels, tupleize_cols=False), axis=1)
    return data.set_axis(INDEXES[draw(st.sampled_from(list(INDEXES)))](n)), sorts


def draw_models(draw, rng, case):
    data, arguments, labels = case.data, case.arguments, list(case.data.columns)
    if sometimes(draw, 6):
        arguments["blocks"] = [labels[:2], *([label] for label in labels[2:])]
        return
    for label, sort in case.sorts.items():
        own = ["polyreg", "polr"] if sort in LEVELS else ["norm", "norm.boot", "norm.predict"]
        if sometimes(draw, 2):
            arguments["method"][label] = draw(st.sampled_from([*own, "pmm", "sample", ""]))
    if sometimes(draw):
        matrix = fcs.make_predictor_matrix(data)
        arguments["predictor_matrix"] = (matrix * (rng.random(matrix.shape) < 0.6)).iloc[::-1]
    if sometimes(draw):
        orders = st.sampled_from(["arabic", "monotone"]) | st.lists(st.sampled_from(labels))
        arguments["visit_sequence"] = draw(orders | st.permutations(labels * 2))
    names = [f"`{label}`" for label in labels if isinstance(label, str)]
    if len(names) > 2 and sometimes(draw):
        arguments["formulas"] = "{} ~ {} * {}".format(*draw(st.permutations(names)))
        arguments.setdefault("predictor_matrix", fcs.make_predictor_matrix(data))


def draw_rows(draw, rng, case):
    data, arguments = case.data, case.arguments
    if sometimes(draw, 5):
        flipped = data.isna() ^ (rng.random(data.shape) < 0.2)
        arguments["where"] = draw(st.sampled_from([flipped, "all", "observed", "none"]))
    if sometimes(draw, 5):
        arguments["ignore"] = rng.random(len(data)) < 0.3
    if sometimes(draw, 6):
        arguments["weights"] = rng.integers(0, 9, len(data))
    if sometimes(draw, 6):
        arguments["data_init"] = data.iloc[rng.permutation(len(data))].set_axis(data.index)


def draw_constraints(draw, case):
    data, arguments = case.data, case.arguments
    numbers = [one for one, sort in case.sorts.items() if sort in NUMBERS and data[one].count()]
    names = [label for label in numbers if isinstance(label, str)]
    for label, sort in case.sorts.items():
        observed, others = data[label].dropna().tolist(), [one for one in names if one != label]
        if not observed:
            continue
        if others and sometimes(draw, 6):
            gate = draw(st.sampled_from(others))
            cut = float(min(data[gate].dropna()))
            arguments["only_if"][label] = (f"`{gate}` > {cut + abs(cut) / 4!r}", observed[0])
        if sort not in LEVELS and sometimes(draw, 5):
            limits = [min(observed), *(others if sort in NUMBERS else [])]
            arguments["bounds"][label] = (draw(st.sampled_from(limits)), None)
        elif sort != "huge" and sometimes(draw, 8):  # post gets floats, which blur those.
            arguments["post"][label] = lambda values, rows: values.where(rows.notna().any(axis=1))


def add_columns(draw, case):
    """Add a passive column and a grouping one, which the models then meet."""
    data, arguments = case.data, case.arguments
    plain = [one for one, sort in case.sorts.items() if sort in NUMBERS and isinstance(one, str)]
    if plain and sometimes(draw, 3):
        data["twice"] = np.nan
        arguments["method"]["twice"] = f"~ 2 * `{plain[0]}`"
        if sometimes(draw, 2):
            data.insert(0, "sign", None)
            arguments["method"]["sign"] = "~ ifelse(twice > 0, 'plus', 'minus')"
    if sometimes(draw, 6):
        data["arm"] = np.arange(len(data)) % 2
        arguments["by"] = "arm"


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    arguments = {name: {} for name in ("method", "only_if", "bounds", "post")}
    case = Case(*draw_frame(draw, rng), {"m": 2, "maxit": 2, **arguments})
    add_columns(draw, case)
    draw_models(draw, rng, case)
    draw_rows(draw, rng, case)
    draw_constraints(draw, case)
    return case


def assert_filled_legally(case, label, completed, asked):
    series, method = case.data[label], case.arguments["method"].get(label)
    values = completed[asked].tolist()
    assert not pd.isna(values).any()
    if case.sorts.get(label) in NUMBERS or label == "twice":
        assert np.isfinite(np.array(values, dtype=float)).all()
    observed = set(series.dropna().tolist())
    if case.sorts.get(label) in LEVELS or method == "sample":
        assert set(values) <= observed
    elif method in (None, "pmm") and not set(values) <= observed:
        assert set(case.run(interpolate=False).complete(2)[label][asked].tolist()) <= observed


def assert_constraints_hold(case, table, filled):
    """`filled` masks the imputed cells. A constraint is seen only where its source is shown."""

    def floats(label):
        return np.array([np.nan if pd.isna(x) else x for x in table[label].tolist()], dtype=float)

    gates, open_rows = case.arguments["only_if"], {}
    for label, (condition, otherwise) in gates.items():
        _, gate, cut = condition.replace("` > ", "`").split("`")
        assert set(table[label][filled[label] & (floats(gate) <= float(cut))].tolist()) <= {
            otherwise
        }
        open_rows[label] = floats(gate) > float(cut)
    for label, (lower, _) in case.arguments["bounds"].items():
        rows = filled[label] & open_rows.get(label, True)
        if isinstance(lower, str):
            assert not (floats(label) < floats(lower))[rows].any()
        else:
            assert all(value >= lower for value in table[label][rows].tolist())
    if rule := case.arguments["method"].get("twice"):
        source = floats(rule.split("`")[1])
        rows = filled["twice"] & ~np.isnan(source)
        np.testing.assert_array_equal(floats("twice")[rows], 2 * source[rows])
    if "sign" in filled:
        rows = filled["sign"] & filled["twice"]
        np.testing.assert_array_equal(table["sign"][rows] == "plus", floats("twice")[rows] > 0)


@examples(120)
@given(cases())
def test_requested_cells_are_filled_and_nothing_else_changes(case):
    data, before = case.data, case.data.copy()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fcs.FcsWarning)
        try:
            imp = fcs.mice(data, seed=1, n_jobs=1, **case.arguments)
        except fcs.FcsError as error:
            # A fault of fcs's own must not hide behind the name of a method.
            assert " raised " not in str(error)  # noqa: PT017
            return
    told = " ".join(str(warning.message) for warning in caught)
    events = imp.logged_events
    kept = [k for k, why in zip(events.dep, events.out, strict=True) if "keeps its missing" in why]
    assert_frame_equal(data, before)
    for table in imp:
        assert_index_equal(table.index, data.index, exact=True)
        assert_series_equal(table.dtypes, data.dtypes)
        filled = {}
        for label, series in data.items():
            asked = imp.where[label].to_numpy()
            is_declined = case.arguments["method"].get(label) == ""
            if is_declined or (label in kept and repr(label) in told):
                asked = np.zeros_like(asked)
            assert_series_equal(table[label][~asked], series[~asked], check_exact=True)
            assert_filled_legally(case, label, table[label], asked)
            filled[label] = asked
        if "follows the observed" not in told:
            assert_constraints_hold(case, table, filled)


@examples(40)
@given(cases(), st.integers(0, 2))
def test_the_promises_on_randomness_hold(case, pause):
    reference = case.run(m=3, maxit=3)
    arguments = {**case.arguments, "m": 3, "maxit": 3, "n_jobs": 1}
    with mock.patch.object(sampler, "_THREADED_WORK", 0):
        assert_same_chains(quiet(case.data, **arguments | {"n_jobs": 3}), reference)
    assert_same_chains(quiet(case.data, **arguments | {"m": 1}), reference)
    with unwarned():
        resumed = quiet(case.data, **arguments | {"maxit": pause}).iterate(3 - pause, n_jobs=1)
    assert_same_chains(resumed, reference)
    assert_frame_equal(resumed.chain_mean, reference.chain_mean, check_exact=True)


RESHAPINGS = {
    "long": lambda imp: fcs.as_mids(imp.complete("long", include=True), imp.where, seed=1),
    "cbind": lambda imp: fcs.cbind(imp, extra=np.arange(len(imp.data))),
    "halves": lambda imp: fcs.rbind(*(imp.filter(half) for half in halves(len(imp.data)))),
    "half": lambda imp: imp.filter(halves(len(imp.data))[0]),
}


def halves(n):
    first = np.arange(n) <= n // 2
    return [first, ~first] if n > 2 else [first]


@examples(50)
@given(cases(), st.sampled_from(list(RESHAPINGS)))
def test_reshaping_keeps_the_imputations_and_can_be_iterated(case, name):
    imp = case.run()
    reshaped = RESHAPINGS[name](imp)
    n_rows, n_columns = len(reshaped.data), case.data.shape[1]
    for new, old in zip(reshaped, imp, strict=True):
        kept = new.iloc[:, :n_columns].set_axis(old.index[:n_rows]).set_axis(old.columns, axis=1)
        assert_frame_equal(kept, old.iloc[:n_rows], check_exact=True)
    try:
        with unwarned():
            later = reshaped.iterate(n_jobs=1).complete()
    except fcs.FcsError as error:
        assert " raised " not in str(error)  # noqa: PT017
        return
    for label, series in reshaped.complete().items():
        fixed = ~reshaped.where[label].to_numpy()
        assert_series_equal(later[label][fixed], series[fixed], check_exact=True)
        assert later[label].count() >= series.count()


FEATURES = ["ignore", "where", "weights", "by", "gate", "passive", "formula", "post", "starts"]


def featured(data, features, rng):
    """Return the arguments for `features`, the training weights and the model of `y`."""
    n, terms = len(data), "x + count + flag + kind + grade"
    matrix = fcs.make_predictor_matrix(data).assign(arm=0, square=0)
    arguments = {"method": {"y": "norm.predict", "square": ""}, "predictor_matrix": matrix}
    weights = np.ones(n)
    if "weights" in features:
        weights = arguments["weights"] = rng.random(n) + 0.2
    if "ignore" in features:
        arguments["ignore"] = rng.random(n) < 0.2
        weights = weights * ~arguments["ignore"]
    if "where" in features:
        arguments["where"] = data.isna().assign(y=data.y.isna() ^ (rng.random(n) < 0.2))
    if "passive" in features:
        arguments["method"]["square"] = "~ (count - mean(count))^2"
        matrix.loc["y", "square"], terms = 1, terms + " + square"
    if "formula" in features:
        terms += " + count:x + flag:count"
        arguments["formulas"] = f"y ~ {terms}"
    further = {
        "by": {"by": "arm"},
        "gate": {"only_if": {"y": ("count > -5", 0)}},
        "post": {"post": {"count": lambda values, rows: values + rows.x}},
        "starts": {"data_init": data.bfill()},
    }
    for name in features & further.keys():
        arguments |= further[name]
    return arguments, weights, terms


@examples(25)
@given(st.sets(st.sampled_from(FEATURES)), st.integers(0, 99), st.booleans())
def test_the_last_visit_is_least_squares_on_the_completed_table(features, seed, pauses):
    data = mixed(900, seed).assign(arm=np.arange(900) % 2, square=np.nan)
    data = data.drop(columns="y").assign(y=punch(data.y, 0.1, seed + 9))
    arguments, weights, terms = featured(data, features, np.random.default_rng(seed))
    with unwarned():
        imp = quiet(data, m=2, maxit=2 - pauses, n_jobs=1, **arguments).iterate(int(pauses))
    table, asked = imp.complete(2), imp.where.y.to_numpy()
    design = fcs.expressions.parse_formula(f"y ~ {terms}", data.columns).fix([table]).matrix(table)
    is_open = (table["count"] > -5) | ("gate" not in features)
    expected = np.zeros(len(data))
    for rows in data.groupby(data.arm * ("by" in features)).indices.values():
        rows = rows[is_open[rows]]
        known = rows[data.y.notna()[rows]]
        root = np.sqrt(weights[known])
        fit = np.linalg.lstsq(design[known] * root[:, None], data.y[known] * root)[0]
        expected[rows] = design[rows] @ fit
    np.testing.assert_allclose(table.y[asked], expected[asked], atol=1e-7)
