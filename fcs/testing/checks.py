"""The checks that every method must pass, and then one for each ability that it may declare."""

import copy
import dataclasses
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import cloudpickle
import numpy as np
import pandas as pd

from fcs.backends.cpu.backend import CpuBackend
from fcs.backends.partitioned import (
    PartitionedTraining,
    Question,
    donor_request,
    follow,
    impute_partition,
)
from fcs.backends.table import Selection
from fcs.backends.visit import TableTraining
from fcs.data.column import KINDS
from fcs.errors import FcsError, FcsTypeError, FcsValueError
from fcs.kit import (
    Ability,
    CategoricalDistribution,
    Distribution,
    Method,
    Model,
    QuantileDistribution,
    Recipients,
    Training,
)
from fcs.models.analysis.regression import lm
from fcs.results.mids import record_of
from fcs.testing.trial import BALLAST, N_CLUSTERS, Failure, Trial, cause_of, require

_PLAIN = (str, bytes, int, float, np.generic, type(None))
# The engine gives a smaller run only one thread.
_THREADED_SHAPE = (1500, 70)
# A factor for the predictors, one for the target, and an offset for both.
_UNITS = ((1e-8, 1e-8, 0.0), (-1e12, 1e12, 0.0), (1.0, 1.0, 1e9))

# Of the variance that theory gives. Proper methods show about 1, and others about 0.
_LEAST_UNCERTAINTY = 0.15
_LEAST_NOISE = 0.4
_MOST_DISTANCE = 0.07  # Between two samples of 2,600, chance passes this once in 100,000.


@contextmanager
def _case(name: str) -> Iterator[None]:
    try:
        yield
    except (FcsError, Failure) as error:
        raise Failure(f"With {name}: {error}") from error


def declaration(trial: Trial) -> None:
    method = trial.method
    for name, legal in (("kinds", KINDS), ("abilities", get_args(Ability))):
        declared = getattr(method, name)
        require(set(declared) <= set(legal), f"Its {name} are {declared!r}, not among {legal}.")
    require(method.kinds, "It declares no kinds.")
    fields = {field.name for field in dataclasses.fields(method)}
    require(
        not fields & {"kinds", "abilities", "copies", "uses_predictors"},
        "A declaration has a type annotation, which makes it an option. Remove the annotation.",
    )


def shapes(trial: Trial) -> None:
    """The engine refuses a wrong shape, NaN and unknown codes."""
    table = trial.table(80)
    for m in (1, 3):
        with _case(f"m={m}"):
            trial.run(table, 60, m)


def dtypes(trial: Trial) -> None:
    table = trial.table(80)
    table["z"] = pd.cut(table["z"], [-np.inf, -0.5, 0.5, np.inf], labels=["a", "b", "c"])
    for name, convert in _conversions(trial).items():
        typed = table.assign(**{label: convert(table[label]) for label in trial.targets})
        with _case(f"a target of type {name}"):
            completed = trial.run(typed, 60, 1).complete(1)
            require(completed.dtypes.equals(typed.dtypes), "A dtype changed.")
            require(not (completed["y"].astype(str) == "unseen").any(), "It gave an unseen level.")


def _conversions(trial: Trial) -> dict[str, Any]:
    if trial.kind == "numeric":
        whole = {"Int64": lambda y: (y if trial.target else 100 * y).round().astype("Int64")}
        can_round = trial.target is None or (trial.table(80)["y"] % 1 == 0).all()
        return {"float32": lambda y: y.astype("float32"), **(whole if can_round else {})}
    if trial.kind == "binary":
        return {"boolean": lambda y: (y == "high").astype("boolean")}
    unseen = {"category with an unseen level": lambda y: y.cat.add_categories("unseen")}
    return unseen | ({"string": lambda y: y.astype("string")} if trial.kind == "unordered" else {})


def _chained(trial: Trial, n: int = 70) -> pd.DataFrame:
    """A table with gaps in a predictor, so that each chain has a design of its own."""
    table = trial.table(n)
    table.loc[::7, "z"] = np.nan
    return table


def seed(trial: Trial) -> None:
    table = _chained(trial)
    first, again = (trial.draws(table, 50, 1) for _ in range(2))
    require(
        np.array_equal(first, again),
        "The same seed gave other imputations. Draw only from the visit's rngs and noise.",
    )


def global_generators(trial: Trial) -> None:
    def states() -> Any:
        _, keys, *position = np.random.get_state()  # noqa: NPY002
        return np.asarray(keys).tolist(), position, random.getstate()

    before = states()
    trial.run(trial.table(70), 50, 1)
    require(states() == before, "It used or seeded the global generator of NumPy or of Python.")


def chains(trial: Trial) -> None:
    table = _chained(trial)
    most = trial.draws(table, 50, 17)
    for m in (1, 2, 5):
        require(
            np.array_equal(trial.draws(table, 50, m), most[:, :m]),
            f"The first chains differ between m={m} and m=17. Give each chain its own generator, "
            "and take no sum or matrix product across chains.",
        )


def threads(trial: Trial) -> None:
    ballast = pd.DataFrame(np.random.default_rng(trial.seed).random(_THREADED_SHAPE))
    table = _chained(trial, len(ballast)).join(ballast.add_prefix(BALLAST))
    require(
        np.array_equal(trial.draws(table, 50, 4), trial.draws(table, 50, 4, n_jobs=2)),
        "The imputations depend on n_jobs. Share no state between chains or threads.",
    )


def continuation(trial: Trial) -> None:
    table = _chained(trial)
    stopped = trial.run(table, 50, 2, maxit=2)
    whole = trial.drawn(trial.run(table, 50, 2, maxit=3))
    require(
        np.array_equal(trial.drawn(stopped.iterate(1, n_jobs=1, print_flag=False)), whole),
        "Two iterations and one more differ from three. Keep all state in training.memory.",
    )
    require(
        _is_plain(record_of(stopped).memory),
        "Its memory holds more than arrays, numbers, strings, lists and dicts, so cannot be saved.",
    )


def _is_plain(held: Any) -> bool:
    if isinstance(held, dict):
        return all(isinstance(key, str) and _is_plain(value) for key, value in held.items())
    if isinstance(held, list | tuple):
        return all(map(_is_plain, held))
    return not held.dtype.hasobject if isinstance(held, np.ndarray) else isinstance(held, _PLAIN)


def edge_counts(trial: Trial) -> None:
    table = trial.table(40)
    named = [value for value in trial.options.values() if isinstance(value, str)]
    noise = np.random.default_rng(trial.seed).standard_normal((40, 58))
    cases = {
        "one missing value": (table, 39),
        "two missing values": (table, 38),
        **{f"{n} observed value{'s' * (n > 1)}": (_varied(trial, table), n) for n in (1, 2, 3)},
        "no predictors": (table.drop(columns=[c for c in "xz" if c not in named]), 30),
        "a copy of a predictor": (table.assign(copy=table["x"]), 30),
        "30 rows and 60 predictors": (table.join(pd.DataFrame(noise).add_prefix("v")), 30),
    }
    faults: dict[Hashable, tuple[list[str], FcsError]] = {}
    for name, (edge, n_observed) in cases.items():
        try:
            trial.run(edge, n_observed, 2)
        except FcsError as error:
            faults.setdefault(cause_of(error), ([], error))[0].append(name)
    if faults:
        errors = [error for _, error in faults.values()]
        text = " ".join(f"With {'; '.join(names)}: {error}" for names, error in faults.values())
        raise Failure(text) from errors[0]


def _varied(trial: Trial, table: pd.DataFrame) -> pd.DataFrame:
    """Put the extremes first, because the engine fills a constant column by itself."""
    order = np.argsort(trial.truth(table)[0], kind="stable")
    return table.iloc[np.roll(order, 1)].reset_index(drop=True)


def units(trial: Trial) -> None:
    table = trial.table(250)
    truth = trial.truth(table)[:, None, 100:]
    usual = np.mean((trial.draws(table, 100, 4) - truth) ** 2)
    for across, factor, offset in _UNITS:
        changed = table.copy()
        changed[["x", "z"]] = across * table[["x", "z"]] + offset
        name = f"predictors times {across:g} plus {offset:g}"
        if trial.kind == "numeric" and trial.target is None:
            changed[trial.targets] = factor * table[trial.targets] + offset
            name += f", and the target times {factor:g} plus {offset:g}"
        else:
            factor, offset = 1.0, 0.0
        with _case(name):
            ratio = np.mean(((trial.draws(changed, 100, 4) - offset) / factor - truth) ** 2) / usual
            require(2 / 3 < ratio < 1.5, f"Its squared error changed by a factor of {ratio:.3g}.")


def predictors(trial: Trial) -> None:
    if not trial.method.uses_predictors:
        return
    table = trial.table(300)
    truth = trial.truth(table)[:, 150:]
    centred = truth - truth.mean(axis=1, keepdims=True)
    slope = np.mean(trial.draws(table, 150, 4) * centred[:, None]) / np.mean(centred**2)
    # Draws from the true model give its R², which is a half or more.
    require(
        slope > 0.2,
        "Its imputations do not follow strong predictors. If that is meant, declare "
        "uses_predictors = False.",
    )


def copies(trial: Trial) -> None:
    if trial.method.copies:
        table = trial.table(80)
        pairs = zip(trial.draws(table, 50, 2), trial.truth(table)[:, :50], strict=True)
        require(
            all(np.isin(drawn, observed).all() for drawn, observed in pairs),
            "It declares copies = True, but returned a value that was never observed.",
        )


def _design(trial: Trial, table: pd.DataFrame) -> np.ndarray:
    used = ["x", "z"] if trial.method.uses_predictors else []
    return np.column_stack([np.ones(len(table)), table[used]])


def _regress(design: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and residuals of (..., rows) values."""
    coefficients = values @ np.linalg.pinv(design).T
    return coefficients, values - coefficients @ design.T


def proper(trial: Trial) -> None:
    """With few rows observed and many imputed, the chains must disagree as the posterior does.

    The imputations of each chain are regressed on the predictors, in two halves. Noise is
    independent between the halves, so what they share across chains is the draw of parameters.
    """
    n, m = 60, 40
    # Probabilities near 0 or 1 vary less than the linear theory below expects.
    table = trial.table(n + 1200, strength=1.0 if trial.kind == "numeric" else 0.45)
    design = _design(trial, table)
    variance = _regress(design, trial.truth(table))[1].var(axis=1)
    drawn = trial.draws(table, n, m)
    halves = [_regress(design[n:][half], drawn[:, :, half]) for half in np.s_[:600, 600:]]
    first, second = (own - own.mean(axis=1, keepdims=True) for own, _ in halves)
    shared = (first * second).sum(axis=1) / (m - 1) / (variance[:, None] / n)
    parts = {"mean": shared[:, :1], "slopes": shared[:, 1:]}
    for name, ratios in parts.items():
        if ratios.size:
            least = ratios.mean(axis=1).min()
            require(
                least > _LEAST_UNCERTAINTY,
                f"Its chains show {max(least, 0):.0%} of the uncertainty about the {name} that "
                f"{n} rows leave. Draw the parameters in fit, or fit to a bootstrap sample.",
            )
    noise = (halves[0][1].var(axis=(1, 2)) / variance).min()
    require(noise > _LEAST_NOISE, f"Its imputations have {noise:.0%} of the residual variance.")


def multivariate(trial: Trial) -> None:
    table = trial.table(500)
    design = _design(trial, table)[200:]
    true, drawn = (
        np.corrcoef(_regress(design, values)[1].reshape(2, -1))[0, 1]
        for values in (trial.truth(table)[:, 200:], trial.draws(table, 200, 2))
    )
    require(
        drawn > true / 2 - 0.1,
        f"The residuals of a block's columns correlate at {true:.2f}, but those of their "
        f"imputations at {drawn:.2f}.",
    )


def cluster_level(trial: Trial) -> None:
    require(trial.is_multilevel, "It must also declare 'multilevel', or it gets no clusters.")
    trial = dataclasses.replace(trial, per_cluster=True)
    drawn = trial.drawn(trial.run(trial.table(80), 50, 2))
    same = np.array_equal(drawn[:, :, ::2], drawn[:, :, 1::2])
    require(same, "Rows of one cluster got different values.")


def multilevel(trial: Trial) -> None:
    if trial.per_cluster:
        cluster_level(trial)
        return
    is_high = np.arange(500) % N_CLUSTERS % 2 == 1
    table = trial.table(500, shift=np.where(is_high, 1.0, -1.0))
    drawn, high = trial.draws(table, 300, 4), is_high[300:]
    gap = drawn[:, :, high].mean() - drawn[:, :, ~high].mean()
    _require_gap(trial, table, is_high, gap, "clusters")


def weights(trial: Trial) -> None:
    """Two unmarked populations are mixed, and the weights favour first one and then the other."""
    is_high = np.arange(500) // N_CLUSTERS % 2 == 1
    table = trial.table(500, shift=np.where(is_high, 1.0, -1.0))
    high, low = (
        trial.draws(table.assign(weight=np.where(heavy, 30, 1)), 300, 3, weights="weight").mean()
        for heavy in (is_high, ~is_high)
    )
    _require_gap(trial, table, is_high, high - low, "populations that the weights select")


def _require_gap(
    trial: Trial, table: pd.DataFrame, is_high: np.ndarray, gap: float, between: str
) -> None:
    truth = trial.truth(table)
    share = gap / (truth[:, is_high].mean() - truth[:, ~is_high].mean())
    require(share > 0.5, f"It reproduces {max(share, 0):.0%} of the gap between {between}.")


def bounds(trial: Trial) -> None:
    if trial.kind != "numeric":
        return
    table = trial.table(200)
    low, middle, high = np.quantile(table["y"], [0.1, 0.4, 0.8], method="lower")
    table["limit"] = np.where(np.arange(200) % 2, low, middle)
    drawn = trial.draws(table, 120, 2, bounds={"y": ("limit", float(high))})[0]
    outside = (drawn < table["limit"].to_numpy()[120:]) | (drawn > high)
    require(not outside.any(), f"{outside.mean():.0%} of its imputations lie outside their bounds.")


def new_rows(trial: Trial) -> None:
    """Rows must be imputed alike, whichever others are imputed beside them."""
    table = trial.table(600)
    is_kept = (np.arange(600) < 150) | (table["x"] > 0.5).to_numpy()
    together = trial.draws(table, 150, 6)[:, :, is_kept[150:]]
    alone = trial.draws(table[is_kept].reset_index(drop=True), 150, 6)
    moved = abs(together.mean() - alone.mean()) / trial.truth(table).std()
    require(
        moved < 0.25,
        f"Imputations moved by {moved:.2f} standard deviations when other recipients were left "
        "out. Take every statistic from the training rows, in fit.",
    )


@dataclasses.dataclass(frozen=True)
class _FromDistribution(Method):
    """Fits `method`, and draws from its predictive distribution."""

    method: Method

    def fit(self, training: Training) -> Model:
        return self.method.fit(training)

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        own = self.method.predictive_distribution(model, recipients)
        _require_form(own, recipients)
        return own.draw(recipients)


def _wrapped(trial: Trial, wrapper: type[Method]) -> Trial:
    """The trial of `wrapper` around its method, under that method's name."""
    members = {"uses_predictors": trial.method.uses_predictors}
    named = type(type(trial.method).__name__, (wrapper,), members)
    return dataclasses.replace(trial, method=named(_with_options(trial)), options={})


def _with_options(trial: Trial) -> Method:
    return trial.method.with_options(trial.options) if trial.options else trial.method


def _require_form(own: Distribution, recipients: Recipients) -> None:
    is_categorical = isinstance(own, CategoricalDistribution)
    if not isinstance(own, Distribution) or is_categorical != bool(recipients.column.n_levels):
        raise FcsTypeError(
            "predictive_distribution must return a kit.CategoricalDistribution for levels, and a "
            "kit.NormalDistribution or kit.QuantileDistribution for numbers."
        )
    if isinstance(own, QuantileDistribution):
        probabilities = np.array([1e-15, 0.01, 0.3, 0.7, 0.99, 1 - 1e-15])[:, None, None]
        values = own.quantile(probabilities, *own.parameters)
        if not np.isfinite(values).all() or (np.diff(values, axis=0) < 0).any():
            raise FcsValueError("Its quantiles must be finite, and rise with the probability.")


def predictive_distribution(trial: Trial) -> None:
    """It must be what `impute` draws from, and serve as a covariate's model."""
    table = trial.table(4200)
    declared = _wrapped(trial, _FromDistribution).draws(table, 200, 2)[0]
    imputed = trial.draws(table, 200, 2)[0]
    if trial.kind != "numeric":
        require(
            np.array_equal(declared, imputed),
            "impute must return predictive_distribution(model, recipients).draw(recipients), so "
            "that sensitivity can repeat its draws.",
        )
    # Thirds of the rows by signal, so that a wrong slope or spread cannot hide in the margin.
    thirds = np.array_split(np.argsort((table["x"] + table["z"] / 2)[200:].to_numpy()), 3)
    distance = max(_distance(declared[:, rows], imputed[:, rows]) for rows in thirds)
    require(
        distance < _MOST_DISTANCE,
        f"Its distribution function and that of its imputations differ by {distance:.2f}.",
    )
    table, drawn = _as_covariate(trial, noise=0.1)
    error = np.mean((drawn - trial.truth(table)[:, None, 200:]) ** 2) / trial.truth(table).var()
    require(error < 0.1, "Under substantive, its imputations do not follow a telling outcome.")


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """The Kolmogorov distance between two samples of one size."""
    both = np.append(one, other)
    below = [np.searchsorted(np.sort(own, axis=None), both, "right") for own in (one, other)]
    return float(np.abs(below[0] - below[1]).max() / one.size)


def _as_covariate(trial: Trial, noise: float) -> tuple[pd.DataFrame, np.ndarray]:
    """Impute the target under an analysis model whose outcome is the target plus `noise`."""
    table = trial.table(260)
    truth, errors = trial.truth(table)[0], np.random.default_rng(trial.seed).standard_normal(260)
    table["outcome"] = (truth - truth.mean()) / truth.std() + noise * errors
    return table, trial.draws(table, 200, 3, substantive=lm("outcome ~ y + x + z"))


def batched_fit(trial: Trial) -> None:
    """Fitting the chains together must give what fitting them one at a time does."""
    alone = copy.copy(_with_options(trial))
    object.__setattr__(alone, "abilities", frozenset(alone.abilities) - {"batched fit"})
    trials = trial, dataclasses.replace(trial, method=alone, options={})
    together, apart = (_as_covariate(one, noise=2.0)[1] for one in trials)
    require(
        np.isclose(together, apart, atol=1e-3).mean() > 0.97,
        "Under substantive, its chains differ when they are fitted together. Take the ability out.",
    )


def point_prediction(trial: Trial) -> None:
    """Point predictions must be the means of the imputations."""
    require("new rows" in trial.method.abilities, "It must also declare 'new rows'.")
    if trial.kind != "numeric":
        return
    table, m = trial.table(1400), 10
    imp = trial.run(table[:1010], 1000, m)
    new = table[1010:].assign(y=np.nan)
    drawn, (predicted,) = (
        trial.drawn(imp.impute(new, seed=trial.seed, point=point))[0] for point in (False, True)
    )
    errors, spread = predicted - drawn.mean(axis=0), trial.truth(table).std()
    # The mean of m draws has noise of its own.
    scatter = np.sqrt(max(errors.var() - drawn.var(axis=0, ddof=1).mean() / m, 0)) / spread
    bias = errors.mean() / spread
    require(
        abs(bias) < 0.1 and scatter < 0.3,
        f"Its point predictions lie {bias:.2f} ± {scatter:.2f} standard deviations from the means "
        "of its imputations.",
    )


@dataclasses.dataclass(frozen=True)
class _Partitioned(Method):
    """Runs `method` as a Dask frame does, on three parts of the training rows."""

    method: Method

    def fit(self, training: Any) -> Model:
        table, slots = training.chains.table, training.visit.regression.slots
        table.is_partition = True
        empty, *parts = (
            TableTraining(training.visit, Selection(table, rows, slots))
            for rows in np.split(training.positions, [0, 5, training.n_rows // 2])
        )

        def ask(question: Question, merge: Callable[[list[Any]], Any]) -> Any:
            answers = [one for one in map(_sent(question), parts) if one is not None]
            return merge(answers) if answers else None

        model, donors = _sent(self.method.fit(PartitionedTraining(empty, ask))), None
        if request := donor_request(model):
            rows = follow(request.subsets, training)
            donors = [np.array([scores, rows.y]) for scores in rows.scores(request.for_donors)]
        return {"model": model, "donors": donors}

    def impute(self, model: Model, recipients: Any) -> np.ndarray:
        request, backend = donor_request(model["model"]), _MatchRecorder()
        sought = recipients.scores(request.for_recipients) if request else ()
        recipients.chains.table.backend = backend
        drawn = impute_partition(self.method, model["model"], recipients, model["donors"])
        matched = [own for scores in backend.matched for own in scores]
        if not all(any(np.allclose(own, one) for one in matched) for own in sought):
            raise FcsValueError(
                "It matches recipients by other scores than those of sought_by in training.donors, "
                "so a partition would be sent the wrong donors."
            )
        return drawn


class _MatchRecorder(CpuBackend):
    """Notes the scores by which recipients are matched."""

    def __init__(self) -> None:
        self.matched: list[np.ndarray] = []

    def match(self, pool: Any, scores: np.ndarray, how: Any, by_chains: Any) -> np.ndarray:
        self.matched.append(scores.copy())
        return super().match(pool, scores, how, by_chains)


def _sent(given: Any) -> Any:
    return cloudpickle.loads(cloudpickle.dumps(given))


def partitions(trial: Trial) -> None:
    """Fitting from the sums of some parts must give what fitting to the whole does."""
    require("new rows" in trial.method.abilities, "It must also declare 'new rows'.")
    table = trial.table(400)
    whole, parted = (one.draws(table, 300, 7) for one in (trial, _wrapped(trial, _Partitioned)))
    require(
        np.isclose(whole, parted, rtol=1e-3, atol=1e-3).mean() > 0.97,
        "Its imputations change when the training rows are split. Let nothing depend on where "
        "blocks begin and end.",
    )
