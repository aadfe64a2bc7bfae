"""R's families and links for generalised linear models (McCullagh and Nelder 1989)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fcs.errors import FcsTypeError, FcsValueError, suggestion
from fcs.expressions.syntax import parse

Map = Callable[[np.ndarray], np.ndarray]
EPS = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Link:
    """η = `forward`(μ), μ = `inverse`(η), and dμ/dη = `slope`(η, μ).

    `unitless` says that η does not carry the outcome's units.
    """

    forward: Map
    inverse: Map
    slope: Callable[[np.ndarray, np.ndarray], np.ndarray]
    unitless: bool = True


def _probability_link(forward: Map, inverse: Map, density: Map) -> Link:
    return Link(
        forward,
        lambda eta: np.clip(inverse(eta), EPS, 1 - EPS),
        lambda eta, mu: np.maximum(density(eta), EPS),
    )


LINKS = {
    "logit": Link(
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
    "cauchit": Link(
        lambda mu: np.tan(np.pi * (mu - 0.5)),
        lambda eta: np.clip(np.arctan2(1, -eta) / np.pi, EPS, 1 - EPS),
        lambda eta, mu: 1 / (np.pi * (1 + eta**2)),
    ),
    "log": Link(np.log, lambda eta: np.exp(np.maximum(eta, -300)), lambda eta, mu: mu),
    "identity": Link(np.positive, np.positive, lambda eta, mu: np.ones_like(eta), False),
    "inverse": Link(np.reciprocal, np.reciprocal, lambda eta, mu: -(mu**2), False),
    "sqrt": Link(
        np.sqrt, lambda eta: np.where(eta > 0, eta**2, np.nan), lambda eta, mu: 2 * eta, False
    ),
    "1/mu^2": Link(lambda mu: mu**-2, lambda eta: eta**-0.5, lambda eta, mu: -(mu**3) / 2, False),
}


@dataclass(frozen=True)
class Outcome:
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


def _gaussian_loglik(data: Outcome, mu: np.ndarray, dispersion: float) -> float:
    return normal_loglik(data.weights @ (data.y - mu) ** 2, dispersion, len(mu), data.weights)


def _binomial_loglik(data: Outcome, mu: np.ndarray, dispersion: float) -> float:
    y, weights = data.y, data.weights
    kernel = weights @ (y * np.log(mu) + (1 - y) * np.log1p(-mu))
    mixed = (y > 0) & (y < 1)
    n, y = (weights if data.trials is None else data.trials)[mixed], y[mixed]
    ways = special.gammaln(n + 1) - special.gammaln(n * y + 1) - special.gammaln(n * (1 - y) + 1)
    return kernel + (weights[mixed] / n) @ ways


def _poisson_loglik(data: Outcome, mu: np.ndarray, dispersion: float) -> float:
    return data.weights @ (data.y * np.log(mu) - mu - special.gammaln(data.y + 1))


def _gamma_loglik(data: Outcome, mu: np.ndarray, dispersion: float) -> float:
    shape = np.divide(1, dispersion)
    ratio = shape * data.y / mu
    return data.weights @ (shape * np.log(ratio) - ratio - np.log(data.y) - special.gammaln(shape))


def _inverse_gaussian_deviance(y: np.ndarray, mu: np.ndarray) -> np.ndarray:
    return (y - mu) ** 2 / (y * mu**2)


def _inverse_gaussian_loglik(data: Outcome, mu: np.ndarray, dispersion: float) -> float:
    misfit = _inverse_gaussian_deviance(data.y, mu) / dispersion
    return -data.weights @ (np.log(2 * np.pi * dispersion * data.y**3) + misfit) / 2


def _y_log_ratio(y: np.ndarray, mu: np.ndarray) -> np.ndarray:
    """y·log(y/μ), 0 at y = 0. NumPy's vector log is several times as fast as SciPy's xlogy."""
    return y * np.log(np.maximum(y / mu, 1e-300))


@dataclass(frozen=True)
class Family:
    """A family: μ lies strictly within `bounds`, and if `discrete` y may lie on them.

    `start` gives first means; `loglik` takes the dispersion, and is None for quasi-families.
    """

    default_link: str
    bounds: tuple[float, float]
    variance: Map
    unit_deviance: Callable[[np.ndarray, np.ndarray], np.ndarray]
    loglik: Callable[[Outcome, np.ndarray, float], float] | None
    start: Callable[[Outcome], np.ndarray] = lambda data: data.y
    discrete: bool = False
    estimates_dispersion: bool = True


_BINOMIAL = Family(
    "logit",
    (0, 1),
    lambda mu: mu * (1 - mu),
    lambda y, mu: 2 * (_y_log_ratio(y, mu) + _y_log_ratio(1 - y, 1 - mu)),
    _binomial_loglik,
    lambda data: (data.weights * data.y + 0.5) / (data.weights + 1),
    discrete=True,
    estimates_dispersion=False,
)
_POISSON = Family(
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
    "gaussian": Family(
        "identity", (-np.inf, np.inf), np.ones_like, lambda y, mu: (y - mu) ** 2, _gaussian_loglik
    ),
    "binomial": _BINOMIAL,
    "poisson": _POISSON,
    "Gamma": Family(
        "inverse",
        (0, np.inf),
        np.square,
        lambda y, mu: 2 * ((y - mu) / mu - np.log(y / mu)),
        _gamma_loglik,
    ),
    "inverse.gaussian": Family(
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
