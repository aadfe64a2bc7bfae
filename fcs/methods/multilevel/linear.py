"""Imputation from a linear mixed model."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import linalg

from fcs.kit import (
    FcsValueError,
    LeastSquares,
    Model,
    Recipients,
    Training,
    check_count,
    least_squares,
    with_scored_target,
)
from fcs.methods.extrapolation import donors_of
from fcs.methods.interpolation import if_sparse
from fcs.methods.multilevel.grouping import Grouping
from fcs.methods.multilevel.mixed import BURN_IN, Mixed, n_sweeps, resumes, whitened

_MOST_SUMS = 100_000_000
_START_DF = 4.0


@dataclass(frozen=True)
class MixedNorm(Mixed):
    """The linear mixed model with one residual variance, drawn from its posterior.

    The Gibbs sampler is parameter-expanded (Gelman, van Dyk, Huang and Boscardin 2008), and works
    on the residuals of the single-level fit in units of their spread, so that its priors have no
    units. Unlike mice's 2l.lmer, it does not draw Ψ around shrunken effects.
    """

    kinds = ("numeric",)
    variance_by_cluster: ClassVar[bool] = False

    def fit(self, training: Training) -> Model:
        return self._posterior(training, Grouping(training))[0]

    def _posterior(self, training: Training, grouping: Grouping) -> tuple[Model, LeastSquares]:
        products, n_levels = training.joint_crossproducts(), training.column.n_levels
        if n_levels > 2:
            codes = np.tile(np.arange(1.0, n_levels), (training.n_chains, 1))
            products = with_scored_target(products, codes)
        fit = least_squares(training, products)
        coefficients, units = fit.draw(training, sampling=False)
        residuals = training.standard_y - training.scores(coefficients)
        chains = []
        # After an exact fit the unit is zero, and whatever the sampler draws adds nothing.
        for chain, (unit, kept) in enumerate(zip(units, fit.kept, strict=True)):
            x = training.dense(chain).T.take(grouping.order, axis=1)
            w = np.ones((kept.sum() + 1, training.n_rows))
            w[1:-1], w[-1] = x[kept[1:]], residuals[chain][grouping.order] / (unit or 1.0)
            centre = -coefficients[chain, kept] / (unit or 1.0)
            prior = _ridge_prior(fit.factors[chain], products[chain], kept, centre)
            z, transform = whitened(self.slopes(training, x))
            memory = training.memory[chain]
            shift, effects = self._advance(memory, grouping, w, z, prior, training.rngs[chain])
            coefficients[chain, kept] += unit * shift
            chains.append(_in_target_units(memory, effects, transform, unit))
        return {"clusters": grouping.ids, "coefficients": coefficients, "chains": chains}, fit

    def _advance(
        self,
        memory: dict[str, Any],
        grouping: Grouping,
        w: np.ndarray,
        z: np.ndarray,
        prior: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Move one chain's sampler on, and return β and b."""
        from fcs.methods.multilevel.sampler_kernels import cluster_products, linear_sweeps

        if not self.variance_by_cluster:
            ww = (w @ w.T).reshape(len(w), len(w), 1)
        elif len(w) ** 2 * len(grouping.ids) <= _MOST_SUMS:
            ww = cluster_products(w, w, grouping.starts)
        else:
            raise FcsValueError(
                f"{len(grouping.ids)} clusters and {len(w) - 2} predictors are too many for a "
                "variance in each cluster. Choose fewer predictors, or '2l.pan'."
            )
        count = n_sweeps(grouping)
        if not resumes(memory, grouping, len(z)):
            memory.update(variances=np.full(ww.shape[2], 0.75), law=np.log([0.75, _START_DF]))
            count *= BURN_IN
        zz, zw = (cluster_products(z, other, grouping.starts) for other in (z, w))
        state = memory["root"], memory["variances"], memory["law"]
        contrast, effects, memory["root"] = linear_sweeps(ww, zz, zw, prior, *state, count, rng)
        return -contrast[:-1], effects

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        grouping = Grouping(recipients)
        scores, noise = self.scores(model, recipients, grouping), recipients.normal_noise()
        positions, is_known = grouping.among(model["clusters"])
        for own, drawn, rng in zip(noise, model["chains"], recipients.rngs, strict=True):
            if self.variance_by_cluster:
                sigma, df = drawn["sigma"][positions], drawn["df"]
                chi_squares = rng.chisquare(df, np.count_nonzero(~is_known))
                sigma[~is_known] = drawn["typical_sigma"] * np.sqrt(df / chi_squares)
                own *= sigma[grouping.place]
            else:
                own *= drawn["sigma"]
        return recipients.centre + recipients.scale * (scores + noise)


def _ridge_prior(
    factor: np.ndarray, products: np.ndarray, kept: np.ndarray, centre: np.ndarray
) -> np.ndarray:
    """Restate any penalty of the single-level fit as pseudo-rows that pull β towards `centre`."""
    used = np.flatnonzero(kept)
    squares = products[used, used]
    penalties = np.square(factor[used]).sum(axis=1) - squares
    penalties[penalties < 1e-9 * squares] = 0.0
    prior = np.diag(np.append(penalties, 0.0))
    prior[-1, :-1] = penalties * centre
    return prior


def _in_target_units(
    memory: dict[str, Any], effects: np.ndarray, transform: np.ndarray, unit: float
) -> Model:
    return {
        "effects": unit * transform @ effects,
        "root": unit * transform @ memory["root"],
        "sigma": unit * np.sqrt(memory["variances"]),
        "typical_sigma": unit * math.exp(memory["law"][0] / 2),
        "df": math.exp(memory["law"][1]),
    }


@dataclass(frozen=True)
class MixedHeteroscedastic(MixedNorm):
    """The linear mixed model with a residual variance for each cluster (Kasim and Raudenbush 1998).

    Unlike in mice, predictors of code 1 are used, as fixed effects.
    """

    variance_by_cluster = True


@dataclass(frozen=True)
class MixedPan(MixedNorm):
    """The model of Schafer and Yucel (2002) for one column, under priors that have no units.

    With `groupcenter_slope`, the random slopes of code 4 are on deviations from the cluster mean.
    The fixed part is the same either way, since it holds both the predictor and its mean.
    """

    paniter: int | None = None
    groupcenter_slope: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.paniter is not None:
            check_count("paniter", self.paniter)

    def fit(self, training: Training) -> Model:
        if self.paniter is not None:
            training.log(None, "paniter has no effect, because the sampler runs on between visits")
        return super().fit(training)

    def slopes(self, rows: Training | Recipients, x: np.ndarray) -> np.ndarray:
        averaged = np.flatnonzero(rows.roles >= 3)
        if self.groupcenter_slope and len(averaged):
            # The cluster means end the design, in the order of their predictors.
            x = rows.in_user_units(x.T).T
            x[averaged] -= x[-len(averaged) :]
        return super().slopes(rows, x)


@dataclass(frozen=True)
class MixedPmm(MixedNorm):
    """Predictive mean matching on the linear mixed model, with donors from all clusters.

    Given the drawn cluster effects, it is type 1 matching: recipients are scored by β*, and donors
    by the least-squares β̂. Estimated effects would have absorbed part of each donor's residual.
    Ordered levels are scored by their codes.
    """

    kinds = ("numeric", "binary", "ordered")  # type: ignore[assignment]
    abilities = frozenset({"proper", "multilevel", "bounds"})
    copies = True
    donors: int = 5
    interpolate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("donors", self.donors)

    def fit(self, training: Training) -> Model:
        if training.n_rows < self.donors:
            training.log_scarcity(None, f"there are fewer donors than the {self.donors} asked for")
        grouping = Grouping(training)
        model, fit = self._posterior(training, grouping)
        effects = [drawn["effects"] for drawn in model["chains"]]
        random = np.array(
            [self.random_part(training, k, own, grouping.place) for k, own in enumerate(effects)]
        )
        estimates, moments = fit.coefficients, training.project(random[:, None])[:, 0]
        for chain, kept in enumerate(fit.kept):
            used = np.flatnonzero(kept)
            factor = fit.factors[chain][np.ix_(used, used)]
            estimates[chain, used] -= linalg.cho_solve((factor, True), moments[chain, used])
        return model | {"pool": training.donors(training.scores(estimates) + random)}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        pool, scores = model["pool"], self.scores(model, recipients, Grouping(recipients))
        chosen = recipients.match(pool, scores.copy(), self.donors)
        drawn = pool["values"][chosen]
        for k in range(recipients.n_chains * self.interpolate):
            found = if_sparse(recipients, k, donors_of(pool, k), chosen[k], scores[k], self.donors)
            drawn[k] = drawn[k] if found is None else found
        return drawn
