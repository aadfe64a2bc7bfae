"""R's families and links for generalised linear models, and their fit by Fisher scoring.

See McCullagh and Nelder (1989).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from fcs.errors import FcsTypeError, FcsValueError, suggestion
from fcs.expressions.syntax import parse
from fcs.models.analysis.least_squares import (
    CentredDesign,
    Solution,
    scaled_rows,
    solve_normal,
    triangular_factor,
)

Map = Callable[[np.ndarray], np.ndarray]
EPS = float(np.finfo(float).eps)
_MAX_ITERATIONS = 200
_MAX_HALVINGS = 40
_SQUARED_STEP = 1e-15  # In standard errors: the last step is below 1e-7 of one.


@dataclass(frozen=True)
class GlmLink:
    """η = `forward`(μ), μ = `inverse`(η), and dμ/dη = `slope`(η, μ).

    `unitless` says that η does not carry the outcome's units.
    """

    forward: Map
    inverse: Map
    slope: Callable[[np.ndarray, np.ndarray], np.ndarray]
    unitless: bool = True


def _probability_link(forward: Map, inverse: Map, density: Map) -> GlmLink:
    return GlmLink(
        forward,
        lambda eta: np.clip(inverse(eta), EPS, 1 - EPS),
        lambda eta, mu: np.maximum(density(eta), EPS),
    )


LINKS = {
    "logit": GlmLink(
        special.logit,
        lambda eta: 1 / (1 + np.exp(-np.clip(eta, -36, 36))),
        lambda eta, mu: mu * (1 - mu),
    ),
    "probit": _probability_link(
        special.ndtri, special.ndtr, lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)
    ),
    "cloglog": _probability_link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: np.exp(eta - np.exp(eta)),
    ),
    "cauchit": GlmLink(
        lambda mu: np.tan(np.pi * (mu - 0.5)),
        lambda eta: np.clip(np.arctan2(1, -eta) / np.pi, EPS, 1 - EPS),
        lambda eta, mu: 1 / (np.pi * (1 + eta**2)),
    ),
    "log": GlmLink(np.log, lambda eta: np.exp(np.maximum(eta, -300)), lambda eta, mu: mu),
    "identity": GlmLink(np.positive, np.positive, lambda eta, mu: np.ones_like(eta), False),
    "inverse": GlmLink(np.reciprocal, np.reciprocal, lambda eta, mu: -(mu**2), False),
    "sqrt": GlmLink(
        np.sqrt, lambda eta: np.where(eta > 0, eta**2, np.nan), lambda eta, mu: 2 * eta, False
    ),
    "1/mu^2": GlmLink(
        lambda mu: mu**-2, lambda eta: eta**-0.5, lambda eta, mu: -(mu**3) / 2, False
    ),
}


@dataclass(frozen=True)
class GlmOutcome:
    """(n,) arrays: `y`, a proportion if binomial; prior `weights`, which include the `trials`."""

    y: np.ndarray
    weights: np.ndarray
    trials: np.ndarray | None = None


def normal_loglik(rss: float, variance: float, rows: int, weights: np.ndarray | None) -> float:
    """Return the log-likelihood of errors of variance `variance`/weight, from their weighted SS."""
    if variance == 0:
        return np.inf if rss == 0 else -np.inf
    jacobian = 0.0 if weights is None else np.log(weights).sum()
    return float(jacobian - rows * np.log(2 * np.pi * variance) - rss / variance) / 2


def _gaussian_loglik(data: GlmOutcome, mu: np.ndarray, dispersion: float) -> float:
    return normal_loglik(data.weights @ (data.y - mu) ** 2, dispersion, len(mu), data.weights)


def _binomial_loglik(data: GlmOutcome, mu: np.ndarray, dispersion: float) -> float:
    y, weights = data.y, data.weights
    kernel = weights @ (y * np.log(mu) + (1 - y) * np.log1p(-mu))
    mixed = (y > 0) & (y < 1)
    n, y = (weights if data.trials is None else data.trials)[mixed], y[mixed]
    ways = special.gammaln(n + 1) - special.gammaln(n * y + 1) - special.gammaln(n * (1 - y) + 1)
    return kernel + (weights[mixed] / n) @ ways


def _poisson_loglik(data: GlmOutcome, mu: np.ndarray, dispersion: float) -> float:
    return data.weights @ (data.y * np.log(mu) - mu - special.gammaln(data.y + 1))


def _gamma_loglik(data: GlmOutcome, mu: np.ndarray, dispersion: float) -> float:
    shape = np.divide(1, dispersion)
    ratio = shape * data.y / mu
    return data.weights @ (shape * np.log(ratio) - ratio - np.log(data.y) - special.gammaln(shape))


def _inverse_gaussian_deviance(y: np.ndarray, mu: np.ndarray) -> np.ndarray:
    return (y - mu) ** 2 / (y * mu**2)


def _inverse_gaussian_loglik(data: GlmOutcome, mu: np.ndarray, dispersion: float) -> float:
    misfit = _inverse_gaussian_deviance(data.y, mu) / dispersion
    return -data.weights @ (np.log(2 * np.pi * dispersion * data.y**3) + misfit) / 2


def _y_log_ratio(y: np.ndarray, mu: np.ndarray) -> np.ndarray:
    """y·log(y/μ), 0 at y = 0. NumPy's vector log is several times as fast as SciPy's xlogy."""
    return y * np.log(np.maximum(y / mu, 1e-300))


@dataclass(frozen=True)
class GlmFamily:
    """A family: μ lies strictly within `bounds`, and if `discrete` y may lie on them.

    `start` gives first means; `loglik` takes the dispersion, and is None for quasi-families.
    """

    default_link: str
    bounds: tuple[float, float]
    variance: Map
    unit_deviance: Callable[[np.ndarray, np.ndarray], np.ndarray]
    loglik: Callable[[GlmOutcome, np.ndarray, float], float] | None
    start: Callable[[GlmOutcome], np.ndarray] = lambda data: data.y
    discrete: bool = False
    estimates_dispersion: bool = True


_BINOMIAL = GlmFamily(
    "logit",
    (0, 1),
    lambda mu: mu * (1 - mu),
    lambda y, mu: 2 * (_y_log_ratio(y, mu) + _y_log_ratio(1 - y, 1 - mu)),
    _binomial_loglik,
    lambda data: (data.weights * data.y + 0.5) / (data.weights + 1),
    discrete=True,
    estimates_dispersion=False,
)
_POISSON = GlmFamily(
    "log",
    (0, np.inf),
    np.positive,
    lambda y, mu: 2 * (_y_log_ratio(y, mu) - (y - mu)),
    _poisson_loglik,
    lambda data: data.y + 0.1,
    discrete=True,
    estimates_dispersion=False,
)
FAMILIES = {
    "gaussian": GlmFamily(
        "identity", (-np.inf, np.inf), np.ones_like, lambda y, mu: (y - mu) ** 2, _gaussian_loglik
    ),
    "binomial": _BINOMIAL,
    "poisson": _POISSON,
    "Gamma": GlmFamily(
        "inverse",
        (0, np.inf),
        np.square,
        lambda y, mu: 2 * ((y - mu) / mu - np.log(y / mu)),
        _gamma_loglik,
    ),
    "inverse.gaussian": GlmFamily(
        "1/mu^2",
        (0, np.inf),
        lambda mu: mu * mu * mu,
        _inverse_gaussian_deviance,
        _inverse_gaussian_loglik,
    ),
    "quasibinomial": replace(_BINOMIAL, loglik=None, estimates_dispersion=True),
    "quasipoisson": replace(_POISSON, loglik=None, estimates_dispersion=True),
}


def _instead_of_family(name: str) -> str:
    if name.lower().startswith(("neg", "nb")):
        return (
            "For a negative binomial model, pass with_() a function that fits statsmodels' "
            "NegativeBinomial. family='quasipoisson' also allows for overdispersed counts."
        )
    if name.lower().startswith("multinom"):
        return "For several levels use fcs.multinom, or fcs.polr if they are ordered."
    return suggestion(name, FAMILIES)


def family_and_link(family: str, link: str | None) -> tuple[str, str]:
    """Return the keys in `FAMILIES` and `LINKS`; `family` may be ``"binomial(link = 'log')"``."""
    if not isinstance(family, str) or not isinstance(link, str | None):
        raise FcsTypeError("family and link are text, as in family='binomial', link='probit'.")
    node = parse(family)
    name = node.value if node.kind in ("name", "call") else family
    if name not in FAMILIES:
        raise FcsValueError(f"There is no family {name!r}. {_instead_of_family(name)}")
    if node.args:
        if link is not None or node.keywords not in ((None,), ("link",)):
            raise FcsValueError(f"Give the link once, as in \"{name}(link = 'log')\".")
        link = node.args[0].text.strip('"')
    link = FAMILIES[name].default_link if link is None else link
    if link not in LINKS:
        raise FcsValueError(f"There is no link {link!r}. {suggestion(link, LINKS)}")
    return name, link


class Point(NamedTuple):
    """Coefficients with what they imply; the deviance is infinite where μ is impossible."""

    beta: np.ndarray
    eta: np.ndarray
    mu: np.ndarray
    deviance: float


class ScoringResult(NamedTuple):
    """Where scoring stopped. `divergence` is the direction in which estimates run off, if any."""

    point: Point
    solution: Solution
    converged: bool
    divergence: np.ndarray | None


class FisherScoring:
    """Fisher scoring with step halving. Call `run` with floating-point warnings off."""

    def __init__(
        self,
        predictors: CentredDesign,
        data: GlmOutcome,
        offset: np.ndarray | None,
        family: GlmFamily,
        link: GlmLink,
    ) -> None:
        self.predictors, self.data, self.family, self.link = predictors, data, family, link
        self.offset = 0.0 if offset is None else offset

    def at(self, beta: np.ndarray) -> Point:
        """Evaluate the model at `beta`."""
        eta = self.predictors.x @ beta + self.offset
        mu = self.link.inverse(eta)
        low, high = self.family.bounds
        deviance = np.inf
        if low < mu.min() and mu.max() < high:
            deviance = float(self.data.weights @ self.family.unit_deviance(self.data.y, mu))
        return Point(beta, eta, mu, deviance if np.isfinite(deviance) else np.inf)

    def _working(self, eta: np.ndarray, mu: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the working weights and residuals, and the information's triangular factor."""
        slope = self.link.slope(eta, mu)
        weights = self.data.weights * slope * (slope / self.family.variance(mu))
        factor = triangular_factor(scaled_rows(self.predictors.x, weights))
        return weights, (self.data.y - mu) / slope, factor

    def _start(self) -> Point:
        """The better of R's first step and the model of a constant mean."""
        x, mu = self.predictors.x, self.family.start(self.data)
        starts = []
        if np.isfinite(eta := self.link.forward(mu)).all():
            weights, residuals, factor = self._working(eta, mu)
            starts.append(solve_normal(factor, (weights * (eta - self.offset + residuals)) @ x))
        constant = self.link.forward(np.average(mu, weights=self.data.weights, keepdims=True))
        target = self.data.weights * (constant - np.max(self.offset))
        starts.append(solve_normal(self.predictors.factor, target @ x))
        best = min(map(self.at, starts), key=lambda point: point.deviance)
        if np.isinf(best.deviance):
            raise FcsValueError(
                "No coefficients were found at which every mean is possible. Add an intercept, "
                "or use the family's default link."
            )
        return best

    def _descend(self, point: Point, step: np.ndarray, slack: float) -> Point | None:
        for halvings in range(_MAX_HALVINGS):
            trial = self.at(point.beta + step / 2**halvings)
            if trial.deviance <= point.deviance + slack:
                return trial
        return None

    def _is_diverging(self, step: np.ndarray, gain: float) -> bool:
        """Say whether `step` moves the linear predictor for next to no `gain` in deviance."""
        if not (self.family.discrete and self.link.unitless and gain < 1e-4):
            return False
        reach = np.abs(self.predictors.x @ step).max()
        return bool(reach > 0.01 and gain < 1e-8 * max(reach, 1) ** 2)

    def run(self) -> ScoringResult:
        """Iterate until the step is negligible beside the standard errors.

        Under separation the likelihood stops rising while the linear predictor keeps moving;
        three such steps in a row end the search.
        """
        x, point = self.predictors.x, self._start()
        mean_weight, diverging = self.data.weights.mean(), 0
        for _ in range(_MAX_ITERATIONS):
            weights, residuals, factor = self._working(point.eta, point.mu)
            score = (weights * residuals) @ x
            step = solve_normal(factor, score)
            gain, pearson = step @ score, weights @ residuals**2
            size = weights @ (point.eta**2 + self.link.unitless)
            converged = bool(gain <= _SQUARED_STEP * pearson / len(x) + 1e-28 * size)
            diverging = diverging + 1 if self._is_diverging(step, gain / mean_weight) else 0
            moved = self._descend(point, step, 1e-12 * point.deviance + 1e-14 * size)
            point = moved or point
            if (converged and not diverging) or diverging == 3 or moved is None:
                break
        residuals = (self.data.y - point.mu) / self.link.slope(point.eta, point.mu)
        solution = Solution(self.predictors, point.beta, factor, weights, residuals)
        return ScoringResult(
            point, solution, converged and not diverging, step if diverging else None
        )
