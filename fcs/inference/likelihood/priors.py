"""Priors, read from the user's terms into those of standardised columns."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fcs.data.checks import as_floats
from fcs.engine.plan.arguments import label_index
from fcs.errors import FcsValueError, listed, suggestion
from fcs.missingness.inputs import label_order
from fcs.models.normal_em import Sample

_JOINT_PRIORS = ({"ridge"}, {"mean", "count", "df", "scale"})
_SIGMA_PRIORS = {"uniform": 2, "half_cauchy": 1, "inverse_gamma": 2}


def _positive(given: Any, name: str) -> float:
    if not isinstance(given, Real) or not 0 < float(given) < np.inf:
        raise FcsValueError(f"{name} must be a positive number, not {given!r}.")
    return float(given)


class JointPrior(NamedTuple):
    """A normal-inverse-Wishart prior as made-up `rows` of a `Sample`; Jeffreys' has none."""

    df: float
    rows: np.ndarray
    weights: np.ndarray

    def added_to(self, sample: Sample) -> Sample:
        if not len(self.rows):
            return sample
        return Sample(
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
        # Chances are counted from the nearer tail, where they keep their digits.
        upper = ends[0] > shape
        tails = np.where(upper, special.gammaincc(shape, ends), special.gammainc(shape, ends))
        chance = np.maximum(tails[1] + uniform * (tails[0] - tails[1]), 1e-300)
        inverses = special.gammainccinv(shape, chance), special.gammaincinv(shape, chance)
        return np.where(upper, *inverses).clip(*ends)
