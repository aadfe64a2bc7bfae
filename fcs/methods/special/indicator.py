"""The random indicator method, for values whose absence depends on themselves."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from fcs.kit import (
    Method,
    Model,
    Recipients,
    RepeatedLogit,
    Training,
    check_count,
    draw_regression,
    least_squares,
    visit_arrays,
)
from fcs.methods.dense import unseen_effects

# Chains share their rounds, which saves calls, while their designs have this many cells in all.
_GROUP_CELLS = 1 << 19
_CAUTION = (
    "is shifted by an offset that the data hardly determine, so 'ri' may not remove the bias of "
    "values missing not at random. Try a range of stated offsets with 'mnar.norm'"
)


@dataclass(frozen=True)
class RandomIndicator(Method):
    """Shift the missing values by an offset that is estimated along the way (Jolani 2012).

    Each of `ri_maxit` rounds draws a second response indicator R* from a logistic model of the
    real one on x and the current y. The observed rows give y = xβ + δR* + noise, and the missing
    ones are taken to lie δ lower. The rounds mostly keep the offset that they start from. mice
    starts from random observed values, which biases it even where values are missing at random;
    here they start from 'norm'. δ is drawn along with β.

    The response model needs the recipients, so the rounds are run by `impute`.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper"})
    ri_maxit: int = 10

    def __post_init__(self) -> None:
        check_count("ri_maxit", self.ri_maxit)

    def fit(self, training: Training) -> Model:
        chains = range(training.n_chains)
        for chain in chains:
            training.log(chain, _CAUTION, warn=True)
        coefficients, sigma = draw_regression(training)
        x = [training.dense(chain) for chain in chains]
        y = training.standard_y
        unseen = unseen_effects(training, y.std())[:, 0]
        return {"y": y, "x": x, "coefficients": coefficients, "sigma": sigma, "unseen": unseen}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        values = recipients.scores(model["coefficients"])
        values += model["sigma"][:, None] * recipients.normal_noise()
        y, everyone = model["y"], range(recipients.n_chains)
        size = max(_GROUP_CELLS // ((len(y) + recipients.n_rows) * recipients.n_coefficients), 1)
        for first in everyone[::size]:
            chains = everyone[first : first + size]
            values[chains] = self._rounds(y, model["x"], values[chains], recipients, chains)
        values += recipients.scores(model["unseen"])
        return recipients.centre + recipients.scale * values

    def _rounds(
        self,
        y: np.ndarray,
        x: list[np.ndarray],
        start: np.ndarray,
        recipients: Recipients,
        chains: range,
    ) -> np.ndarray:
        """Return the imputations of some `chains`, from their (chains, rows) `start`."""
        n, rngs = len(y), [recipients.rngs[k] for k in chains]
        is_missing = recipients.column.missing[recipients.positions]
        completed = np.hstack([np.tile(y, (len(chains), 1)), start])
        design = np.array([np.hstack([x[k].T, recipients.dense(k).T]) for k in chains])
        outcomes = [_OutcomeModel(y, own.T, rng) for own, rng in zip(design, rngs, strict=True)]
        # Recipients that are observed stay out of the response model.
        responded = np.arange(completed.shape[1]) < n
        response = RepeatedLogit(responded, design, np.append(responded[:n], is_missing))
        for _ in range(self.ri_maxit):
            log_odds, converged = response.draw(completed, rngs)
            for k, chances in enumerate(expit(log_odds)):
                if not converged[k]:  # The standing caution is warning enough.
                    recipients.log(chains[k], "has a response model that did not converge")
                indicator = rngs[k].random(len(chances)) < chances
                values, delta = outcomes[k].draw(indicator[:n])
                completed[k, n:] = values + delta * (indicator[n:] - 1.0 * is_missing)
        return completed[:, n:]


class _OutcomeModel:
    """The regression of `y` on the first rows of `x` and on an indicator that keeps changing."""

    def __init__(self, y: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> None:
        padded = np.vstack([x.T, np.zeros(len(x))]).T
        self._training, self._recipients = visit_arrays(y, padded[: len(y)], padded[len(y) :], rng)
        self._products = self._training.joint_crossproducts()

    def draw(self, indicator: np.ndarray) -> tuple[np.ndarray, float]:
        """Draw y for the other rows of `x` with the indicator at zero, and the indicator's δ."""
        training, recipients, products = self._training, self._recipients, self._products
        own = indicator * float(not indicator.all())
        sums = training.project(own[None, None])[0, 0, :-1]
        products[0, -2] = products[0, :, -2] = [*sums, own.sum(), own @ training.standard_y]
        fit = least_squares(training, products)
        coefficients, sigma = fit.draw(training)
        noise = sigma * training.rngs[0].standard_normal(recipients.n_rows)
        values = training.centre + training.scale * (recipients.scores(coefficients)[0] + noise)
        return values, training.scale * coefficients[0, -1] * fit.kept[0, -1]
