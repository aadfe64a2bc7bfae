"""What goes into and comes out of the two Gibbs samplers: priors, draws and imputations."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from fcs.data.arguments import as_floats, check_level
from fcs.data.column import Column
from fcs.data.columns import check_frame
from fcs.data.frames import Flavour, private_copy, to_pandas, unwrapped, with_plain_gaps
from fcs.engine.plan.arguments import Settings, label_index
from fcs.engine.plan.steps import Event, Outline
from fcs.engine.record import Imputed, Record
from fcs.errors import FcsValueError, listed, names_keywords, suggestion
from fcs.inference.pooling.display import Displayed, WideTable
from fcs.missingness.inputs import label_order
from fcs.models.mixing import effective_size, rhat
from fcs.models.normal_em import PatternSample

NormalPrior: TypeAlias = Sequence[float]
"""The mean and the SD of a coefficient's prior."""

_JOINT_PRIORS = ({"ridge"}, {"mean", "count", "df", "scale"})
_SIGMA_PRIORS = {"uniform": 2, "half_cauchy": 1, "inverse_gamma": 2}


class Posterior(Displayed):
    """The (chains, draws, parameters) `values` that a sampler kept."""

    def __init__(self, title: str, values: np.ndarray, names: Sequence[str]) -> None:
        self._title, self._values, self._names = title, values, pd.Index(names, name="term")

    @property
    def draws(self) -> pd.DataFrame:
        """A row for each chain and draw, and a column for each parameter."""
        numbers = [range(1, size + 1) for size in self._values.shape[:2]]
        index = pd.MultiIndex.from_product(numbers, names=["chain", "draw"])
        return pd.DataFrame(self._values.reshape(len(index), -1), index, self._names, copy=True)

    @names_keywords
    def summary(self, conf_int: bool = True, conf_level: float = 0.95) -> pd.DataFrame:
        """Return the posterior mean as estimate, the SD as std.error, quantiles, rhat and ess.

        conf.low and conf.high are the equal-tailed credible limits.
        """
        check_level("conf_level", conf_level)
        draws = self.draws
        table = {"estimate": draws.mean(), "std.error": draws.std()}
        half = conf_level / 2
        shares = {"conf.low": 0.5 - half, "median": 0.5, "conf.high": 0.5 + half}
        for name in shares if conf_int else ["median"]:
            table[name] = np.quantile(draws.to_numpy(), shares[name], axis=0)
        table |= {"rhat": rhat(self._values), "ess": effective_size(self._values)}
        return WideTable(table, self._names)

    def _display(self) -> tuple[str, pd.DataFrame]:
        chains, draws = self._values.shape[:2]
        return f"{self._title}: {chains} chains of {draws:,} draws", self.summary()


class SampledColumn(NamedTuple):
    """A column's (m, missing) `numbers`, and its (2, iterations, m) chain means and variances."""

    column: Column
    numbers: np.ndarray
    moments: np.ndarray | None
    predictors: Iterable[Hashable]


def own_frame(data: Any) -> tuple[pd.DataFrame, Flavour]:
    """Return a checked pandas frame that the caller's edits cannot reach, and the table's kind."""
    frame, flavour = to_pandas(data)
    return private_copy(with_plain_gaps(check_frame(frame))), flavour


def chain_moments(cells: np.ndarray) -> np.ndarray:
    """Return the mean and the sample variance over the last axis, stacked."""
    count = cells.shape[-1]
    mean = cells.sum(axis=-1) / count
    return np.array([mean, np.square(cells - mean[..., None]).sum(axis=-1) / (count - 1 or np.nan)])


def sampler_record(
    source: tuple[pd.DataFrame, Flavour],
    method: str,
    filled: Sequence[SampledColumn],
    *,
    m: int,
    seed: int,
    iteration: int,
    events: Sequence[Event],
) -> Record:
    data, flavour = source
    labels = list(data.columns)
    methods: dict[Hashable, str] = dict.fromkeys(labels, "")
    predictors = np.zeros((len(labels), len(labels)), int)
    imputed, moments = {}, {}
    for column, numbers, trace, used in filled:
        arrays = [unwrapped(column.decode(column.conform(own))) for own in numbers]
        imputed[column.label] = Imputed(np.flatnonzero(column.missing), arrays)
        methods[column.label], others = method, set(used) - {column.label}
        predictors[labels.index(column.label)] = [label in others for label in labels]
        if trace is not None:
            shift = 1 if column.n_levels else float(column.origin)
            moments[column.label] = np.array([trace[0] + shift, trace[1]])
    return Record(
        data,
        Settings(),
        Outline({label: [label] for label in labels}, methods, predictors, labels),
        seed,
        [{} for _ in range(m)],
        imputed,
        iteration=iteration,
        is_started=True,
        moments=moments,
        events=tuple(events),
        closed=f"it was drawn by {method}, not by chained equations",
        flavour=flavour,
    )


def _positive(given: Any, name: str) -> float:
    if not isinstance(given, Real) or not 0 < float(given) < np.inf:
        raise FcsValueError(f"{name} must be a positive number, not {given!r}.")
    return float(given)


class JointPrior(NamedTuple):
    """A normal-inverse-Wishart prior as made-up `rows` of a `PatternSample`; Jeffreys' has none."""

    df: float
    rows: np.ndarray
    weights: np.ndarray

    def added_to(self, sample: PatternSample) -> PatternSample:
        if not len(self.rows):
            return sample
        return PatternSample(
            np.vstack([sample.missing, np.zeros_like(sample.missing[:1])]),
            np.append(sample.counts, self.df),
            np.append(sample.bounds, sample.bounds[-1] + len(self.rows)),
            np.vstack([sample.rows, self.rows]),
            np.append(sample.weights, self.weights),
        )


def _by_variable(given: Any, index: pd.Index, axes: int, argument: str) -> np.ndarray:
    given = pd.Series(given) if isinstance(given, Mapping) else given
    values = as_floats(argument, given)
    if values.shape != (len(index),) * axes or not np.isfinite(values).all():
        raise FcsValueError(f"{argument} needs finite numbers for each of {listed(index)}.")
    for axis, labels in enumerate(getattr(given, "axes", [])):
        values = values.take(label_order(labels, index, argument), axis)
    return values


def joint_prior(
    prior: Any, names: Sequence[Hashable], centre: np.ndarray, scale: np.ndarray
) -> JointPrior:
    p, index = len(names), label_index(names)
    if isinstance(prior, str) and prior == "jeffreys":
        return JointPrior(-1.0, np.empty((0, p)), np.empty(0))
    if not isinstance(prior, Mapping) or set(prior) not in _JOINT_PRIORS:
        raise FcsValueError(
            "prior must be 'jeffreys', {'ridge': rows}, or a dict of mean, count, df and scale."
        )
    if "ridge" in prior:
        df = _positive(prior["ridge"], "The prior's ridge")
        return JointPrior(df, np.sqrt(df) * np.eye(p), np.zeros(p))
    weight = np.sqrt(_positive(prior["count"], "The prior's count"))
    mean = (_by_variable(prior["mean"], index, 1, "The prior's mean") - centre) / scale
    products = _by_variable(prior["scale"], index, 2, "The prior's scale") / np.outer(scale, scale)
    if not np.allclose(products, products.T) or np.linalg.eigvalsh(products)[0] <= 0:
        raise FcsValueError("The prior's scale must be symmetric and positive definite.")
    rows = np.vstack([np.linalg.cholesky(products).T, weight * mean])
    return JointPrior(
        _positive(prior["df"], "The prior's df"), rows, np.append(np.zeros(p), weight)
    )


def coefficient_prior(prior: Any, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each coefficient's prior mean and SD, the latter infinite where the prior is flat."""
    pairs = np.tile([0.0, np.inf], (len(names), 1))
    given = prior if isinstance(prior, Mapping) else dict.fromkeys(names, prior)
    for name, pair in given.items():
        if name not in names:
            raise FcsValueError(f"prior names {name!r}, no coefficient. {suggestion(name, names)}")
        if pair is not None:
            numbers = as_floats("prior", pair)
            if numbers.shape != (2,) or not (np.isfinite(numbers[0]) and numbers[1] > 0):
                raise FcsValueError(f"A prior is a mean and a positive SD, not {pair!r}.")
            pairs[names.index(name)] = numbers
    return pairs[:, 0], pairs[:, 1]


@dataclass(frozen=True)
class SigmaPrior:
    """The prior of a residual SD. The default, an inverse gamma (0, 0) on σ², is ∝ 1/σ."""

    family: str = "inverse_gamma"
    first: float = 0.0
    second: float = 0.0

    @classmethod
    def read(cls, given: Any, unit: float) -> "SigmaPrior":
        """Check what the user gave, and count σ in `unit`."""
        if given is None:
            return cls()
        parts: Sequence[Any] = given if isinstance(given, tuple | list) and given else [None]
        family, *rest = parts
        if _SIGMA_PRIORS.get(str(family)) != len(rest):
            raise FcsValueError(
                "sigma_prior must be ('uniform', low, high), ('half_cauchy', scale) or "
                f"('inverse_gamma', shape, scale), not {given!r}."
            )
        last = _positive(rest[-1], f"The last number of sigma_prior {given!r}")
        if family == "inverse_gamma":
            return cls(family, _positive(rest[0], "The shape in sigma_prior"), last / unit**2)
        if family == "uniform" and not (isinstance(rest[0], Real) and 0 <= float(rest[0]) < last):
            raise FcsValueError(f"sigma_prior needs 0 <= low < high, unlike {given!r}.")
        return cls(family, rest[0] / unit, last / unit)

    def binds(self, sigma: float, rows: int) -> bool:
        """Whether a posterior median `sigma` lies so near a limit that the data pull past it."""
        gap = min(self.second - sigma, sigma - self.first)
        reach = min(sigma / np.sqrt(2 * rows), self.second - self.first)
        return self.family == "uniform" and bool(gap < reach / 4)

    def draw(
        self, rss: np.ndarray, rows: int, variance: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw each chain's σ² given its residual sum of squares and its last σ²."""
        size = len(rss)
        if self.family == "inverse_gamma":
            return (rss / 2 + self.second) / rng.standard_gamma(rows / 2 + self.first, size)
        if self.family == "half_cauchy":
            # A half-Cauchy is a mixture of inverse gammas (Wand and others 2011).
            mixing = rng.standard_exponential(size) / (1 / variance + 1 / self.second**2)
            return (rss / 2 + mixing) / rng.standard_gamma((rows + 1) / 2, size)
        return rss / 2 / self._truncated_gamma((rows - 1) / 2, rss / 2, 1 - rng.random(size))

    def _truncated_gamma(self, shape: float, rate: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            ends = rate / np.square([[self.second], [self.first]])
        # Probabilities are counted from the nearer tail, where they keep their digits.
        upper = ends[0] > shape
        tails = np.where(upper, special.gammaincc(shape, ends), special.gammainc(shape, ends))
        probability = np.maximum(tails[1] + uniform * (tails[0] - tails[1]), 1e-300)
        inverses = special.gammainccinv(shape, probability), special.gammaincinv(shape, probability)
        return np.where(upper, *inverses).clip(*ends)
