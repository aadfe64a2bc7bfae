"""The regressions of `bayes_lm`, each drawing its parameters for all chains at once.

Rows with a gap anywhere in the model are `open`: each chain has its own design and response there.
The other rows are held once. Designs and numeric responses are standardised.
"""

import numpy as np
from scipy.special import log_softmax

from fcs.errors import FcsValueError
from fcs.inference.likelihood.factorisation import Equation
from fcs.inference.likelihood.priors import SigmaPrior
from fcs.models.incomplete import standardise

_COLLAPSED = 1e-12
# Prior SDs in the covariates' models, for standardised predictors.
_WIDE, _LOGISTIC = 10.0, 2.5


def _gaussian(precision: np.ndarray, pull: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw (chains, k, 1) from the normal with mean precision⁻¹·pull."""
    noise = np.linalg.cholesky(precision) @ rng.standard_normal(pull.shape)
    return np.linalg.solve(precision, pull + noise)


class Submodel:
    """`x` is (chains, open rows, k), `y` (chains, open rows), `coefficients` (chains, k, scores).

    `gaps` are the open rows that lack the response, and `trains` is 1 in those that train.
    """

    def __init__(self, equation: Equation, x: np.ndarray, is_open: np.ndarray, chains: int) -> None:
        """`x` is the design with some plausible value in each gap."""
        self.equation = equation
        _, self.centre, self.scale = standardise(x)
        if equation.design.intercept:
            self.centre[0] = 0.0
        else:
            self.centre, self.scale = 0 * self.centre, np.hypot(self.centre, self.scale)
        self.scale[self.scale == 0] = 1.0
        self.start = (x - self.centre) / self.scale
        self.closed_x, self.x = self.start[~is_open], np.tile(self.start[is_open], (chains, 1, 1))
        self.seen = self._responses()
        self.closed_y, self.y = self.seen[~is_open], np.tile(self.seen[is_open], (chains, 1))
        self.gaps = np.flatnonzero(np.isnan(self.y[0]))
        self.trains = np.ones(self.y.shape[1])
        count = 1 if equation.examples is None else len(equation.examples)
        self.coefficients = np.zeros((chains, x.shape[1], count))

    def _responses(self) -> np.ndarray:
        return self.equation.values

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return self.x.take(rows, axis=1) @ self.coefficients

    def log_density(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return (candidates, chains, rows) for `scores` with one more axis, less a constant."""
        raise NotImplementedError

    def draw_parameters(self, rng: np.random.Generator) -> None:
        raise NotImplementedError


class Normal(Submodel):
    """A linear regression. Its priors start as those of a covariate's model."""

    def __init__(self, equation: Equation, x: np.ndarray, is_open: np.ndarray, chains: int) -> None:
        super().__init__(equation, x, is_open, chains)
        closed = np.column_stack([self.closed_x, self.closed_y])
        self.products = closed.T @ closed
        self.variance, self.sigma_prior = np.ones(chains), SigmaPrior()
        self.axes = np.eye(x.shape[1])
        self.precision, self.pull = self.axes / _WIDE**2, np.zeros((x.shape[1], 1))

    def _responses(self) -> np.ndarray:
        values = self.equation.values
        self.origin = float(np.nanmean(values)) if self.equation.design.intercept else 0.0
        self.unit = float(np.sqrt(np.nanmean(np.square(values - self.origin)))) or 1.0
        return (values - self.origin) / self.unit

    def to_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return T and b, with T·coefficients + b in the data's units."""
        transform, shift = np.diag(self.unit / self.scale), np.zeros(len(self.scale))
        transform[0] -= self.centre * self.unit / self.scale
        shift[0] = self.origin
        return transform, shift

    def set_prior(self, means: np.ndarray, sds: np.ndarray, sigma_prior: SigmaPrior) -> None:
        """The prior is held along its own `axes`, where a tight one drowns no other direction."""
        transform, shift = self.to_units()
        left, roots, self.axes = np.linalg.svd(transform / sds[:, None])
        self.precision = np.diag(roots**2)
        self.pull = (roots * ((means - shift) / sds @ left))[:, None]
        self.sigma_prior = sigma_prior

    def log_density(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        squares = np.square(self.y[:, rows] - scores[..., 0])
        return squares * (self.trains[rows] / (-2 * self.variance[:, None]))

    def draw_parameters(self, rng: np.random.Generator) -> None:
        table = np.concatenate([self.x, self.y[..., None]], axis=2)
        table *= self.trains[:, None]
        products = self.products + table.transpose(0, 2, 1) @ table
        weighted = self.axes @ products[:, :-1] / self.variance[:, None, None]
        precision = weighted[..., :-1] @ self.axes.T + self.precision
        beta = self.axes.T @ _gaussian(precision, weighted[..., -1:] + self.pull, rng)
        slack = products[:, :-1, :-1] @ beta - 2 * products[:, :-1, -1:]
        rss = np.maximum(products[:, -1, -1] + (beta * slack).sum(axis=(1, 2)), 1e-20)
        rows = len(self.closed_y) + int(self.trains.sum())
        self.coefficients, self.variance = (
            beta,
            self.sigma_prior.draw(rss, rows, self.variance, rng),
        )
        if not self.variance.min() > _COLLAPSED:
            raise FcsValueError(
                f"The residual SD of {self.equation.text!r} falls to 0: a column follows from "
                "others, or too few rows are complete. Leave out such a column."
            )


class Multinomial(Submodel):
    """A logistic regression, a level at a time by Pólya–Gamma draws (Polson and others 2013)."""

    def __init__(self, equation: Equation, x: np.ndarray, is_open: np.ndarray, chains: int) -> None:
        super().__init__(equation, x, is_open, chains)
        # Per SD, the prior alone would give a rare unseen level an effect of dozens of logits.
        is_unseen = np.ptp(self.start[~np.isnan(self.seen)], axis=0) == 0
        reach = np.maximum(np.ptp(self.start, axis=0), 1.0)
        self.sds = _LOGISTIC / np.where(is_unseen, reach, 1.0)
        self.sds[: equation.design.intercept] = _WIDE

    def log_density(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        levels = self.y[None, :, rows, None].astype(int)
        return np.take_along_axis(log_softmax(scores, axis=-1), levels, axis=-1)[..., 0]

    def draw_parameters(self, rng: np.random.Generator) -> None:
        from fcs.methods.multilevel.sampler_kernels import polya_gamma

        chains, _, count = self.coefficients.shape
        x = np.concatenate(
            [np.broadcast_to(self.closed_x, (chains, *self.closed_x.shape)), self.x], 1
        )
        y = np.hstack([np.tile(self.closed_y, (chains, 1)), self.y])
        across = x.transpose(0, 2, 1)
        scores = (x @ self.coefficients).transpose(2, 0, 1).copy()
        for level in range(1, count):
            others = np.logaddexp.reduce(np.delete(scores, level, axis=0))
            weights = polya_gamma((scores[level] - others).ravel(), rng).reshape(y.shape)
            pull = across @ ((y == level) - 0.5 + weights * others)[..., None]
            beta = _gaussian(across * weights[:, None] @ x + np.diag(self.sds**-2), pull, rng)
            self.coefficients[..., level], scores[level] = beta[..., 0], (x @ beta)[..., 0]
