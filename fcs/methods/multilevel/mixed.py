"""Imputation from linear and logistic mixed models, whose Gibbs samplers run on between visits."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import linalg

from fcs.kit import (
    LOGIT_PRIOR_SCALE,
    FcsValueError,
    LeastSquares,
    Method,
    Model,
    Multinomial,
    Recipients,
    Training,
    check_count,
    least_squares,
    likelihood_parameters,
    standardised,
    with_scored_target,
)
from fcs.methods.dense import draw_events
from fcs.methods.distant_donors import interpolate_if_sparse
from fcs.methods.multilevel.cluster_level import Grouping

_BURN_IN = 4  # How many times longer a chain's first visit runs than its later ones.
_RANDOM_ROLES = (2, 4)
_MOST_SUMS = 100_000_000
_START_DF = 4.0
_INTERCEPT_SCALE = 10.0
_LEAST_ROUNDS, _MOST_ROUNDS = 8, 64


@dataclass(frozen=True)
class MixedMethod(Method):
    """A model with a random intercept, and random slopes on the predictors of code 2 or 4.

    Its `Model` has the sorted training `clusters`, the fixed `coefficients` and a dict for each of
    the `chains`, with the clusters' `effects` on the intercept and the random predictors,
    (r, clusters), and a `root` of their covariance.
    """

    abilities = frozenset({"proper", "multilevel"})
    intercept: bool = True

    def __post_init__(self) -> None:
        if not self.intercept:
            raise FcsValueError(
                "A multilevel model always has a fixed and a random intercept. Leave out "
                "intercept=False, and any column of ones."
            )

    def slopes(self, rows: Training | Recipients, x: np.ndarray) -> np.ndarray:
        """Pick the predictors with random slopes from the (columns, rows) design `x`."""
        return x[_has_random_slope(rows)]

    def random_part(
        self, rows: Training | Recipients, chain: int, effects: np.ndarray, place: np.ndarray
    ) -> np.ndarray:
        """Zb for each row, whose cluster is column `place` of `effects`."""
        total = effects[0][place]
        if len(effects) > 1:
            for slope, own in zip(self.slopes(rows, rows.dense(chain).T), effects[1:], strict=True):
                total += slope * own[place]
        return total

    def scores(self, model: Model, recipients: Recipients, grouping: Grouping) -> np.ndarray:
        """Xβ + Zb, (chains, rows). A cluster without training rows draws b from N(0, Ψ)."""
        scores = recipients.scores(model["coefficients"])
        positions, is_known = grouping.among(model["clusters"])
        for chain, (drawn, rng) in enumerate(zip(model["chains"], recipients.rngs, strict=True)):
            effects = drawn["effects"][:, positions]
            noise = rng.standard_normal((len(effects), np.count_nonzero(~is_known)))
            effects[:, ~is_known] = drawn["root"] @ noise
            scores[chain] += self.random_part(recipients, chain, effects, grouping.place)
        return scores


def _has_random_slope(rows: Training | Recipients) -> np.ndarray:
    return np.array([role in _RANDOM_ROLES for role in rows.roles.tolist()], dtype=bool)


def whitened(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a Z with ZZᵀ = nI that spans (1, `slopes`), and the T with Z = Tᵀ(1, `slopes`).

    A prior that treats Z's rows alike is then free of units. The square root is the symmetric
    one, so that Z changes little from visit to visit, and redundant directions become zero.
    """
    n_slopes, n = slopes.shape
    z, transform = np.ones((n_slopes + 1, n)), np.eye(n_slopes + 1)
    if n_slopes:
        mean, spread = standardised(slopes.T)
        scaled = (slopes - mean[:, None]) / spread[:, None]
        values, vectors = np.linalg.eigh(scaled @ scaled.T / n)
        real = values > 1e-10
        inverse_root = (vectors[:, real] / np.sqrt(values[real])) @ vectors[:, real].T
        z[1:], transform[1:, 1:] = inverse_root @ scaled, inverse_root / spread[:, None]
        transform[0, 1:] = -mean @ transform[1:, 1:]
    return z, transform


def _n_sweeps(grouping: Grouping) -> int:
    """The sweeps of a visit. A variance near zero needs about √clusters to cross its posterior."""
    return min(max(math.isqrt(len(grouping.ids)), 12), 60)


def _resumes(memory: dict[str, Any], grouping: Grouping, r: int) -> bool:
    """Whether `memory` holds a state for these clusters; if not, give it a starting Λ."""
    if len(memory.get("root", ())) == r and np.array_equal(memory["clusters"], grouping.ids):
        return True
    memory.update(clusters=grouping.ids, root=np.eye(r) * 0.5 / math.sqrt(r))
    return False


@dataclass(frozen=True)
class MixedNorm(MixedMethod):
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
        count = _n_sweeps(grouping)
        if not _resumes(memory, grouping, len(z)):
            memory.update(variances=np.full(ww.shape[2], 0.75), law=np.log([0.75, _START_DF]))
            count *= _BURN_IN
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
        drawn = pool.values[chosen]
        for k in range(recipients.n_chains * self.interpolate):
            donors = pool.values, pool.scores(k)
            found = interpolate_if_sparse(recipients, k, donors, chosen[k], scores[k], self.donors)
            drawn[k] = drawn[k] if found is None else found
        return drawn


@dataclass(frozen=True)
class MixedLogreg(MixedMethod):
    """The logistic mixed model, drawn from its posterior.

    Given Pólya–Gamma weights (Polson, Scott and Windle 2013) it is a weighted linear mixed model.
    Cauchy priors keep the coefficients finite under separation. Unlike in mice, a cluster's
    imputations use that cluster's own effects.
    """

    kinds = ("binary",)

    def fit(self, training: Training) -> Model:
        counts = training.level_counts()
        if not counts.all():
            return {"level": int(counts.argmax())}
        if training.n_rows < training.n_coefficients:
            training.log_scarcity(None, "its priors decide its coefficients")
        scales = np.full(training.n_coefficients, LOGIT_PRIOR_SCALE)
        scales[0] = _INTERCEPT_SCALE
        if not all("coefficients" in memory for memory in training.memory):
            _start_logistic(training, scales)
        grouping, chains = Grouping(training), []
        signs = training.standard_y[grouping.order] - 0.5
        for chain, (memory, rng) in enumerate(zip(training.memory, training.rngs, strict=True)):
            w = np.ones((training.n_coefficients + 1, training.n_rows))
            w[1:-1] = training.dense(chain).T.take(grouping.order, axis=1)
            z, transform = whitened(self.slopes(training, w[1:-1]))
            # The prior of a constant number's slope would be per SD of rows that never trained it.
            is_constant = np.append(False, (np.ptp(w[1:-1], axis=1) == 0) & ~training.is_dummy)
            w[:-1][is_constant] = 0.0
            rounds = memory["rounds"]
            if not _resumes(memory, grouping, len(z)):
                memory["effects"] = np.zeros((len(z), len(grouping.ids)))
                rounds *= _BURN_IN
            for _ in range(rounds):
                _logistic_round(memory, grouping, w, z, signs, scales, rng)
            memory["coefficients"][is_constant] = 0.0
            chains.append({name: transform @ memory[name] for name in ("effects", "root")})
        coefficients = np.array([memory["coefficients"] for memory in training.memory])
        return {"clusters": grouping.ids, "coefficients": coefficients, "chains": chains}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        if "level" in model:
            return np.full((recipients.n_chains, recipients.n_rows), model["level"])
        scores = self.scores(model, recipients, Grouping(recipients))
        return draw_events(recipients, scores).astype(float)


def _start_logistic(training: Training, scales: np.ndarray) -> None:
    """Begin at the single-level fit, and settle how many rounds a visit needs.

    The sampler slows by as much as the weights overstate the information, as for a rare event.
    """
    family = Multinomial(np.arange(2), 2, training.n_coefficients)
    start = family.start(training.level_counts())
    modes = likelihood_parameters(training, family, start, scales, "none")
    halves = np.maximum(np.abs(training.scores(modes)) / 2, 1e-6)
    for memory, mode, half in zip(training.memory, modes, halves, strict=True):
        tanh = np.tanh(half)
        slowness = (tanh / half).sum() / max((1 - tanh**2).sum(), 1e-6)
        memory.setdefault("coefficients", mode)
        memory.setdefault("rounds", min(round(_LEAST_ROUNDS * float(slowness)), _MOST_ROUNDS))


def _logistic_round(
    memory: dict[str, Any],
    grouping: Grouping,
    w: np.ndarray,
    z: np.ndarray,
    signs: np.ndarray,
    scales: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Draw the weights, write the working response into `w`, and sweep the linear model."""
    from fcs.methods.multilevel.sampler_kernels import cluster_products, polya_gamma, sweep

    beta = memory["coefficients"]
    scores = beta @ w[:-1] + (z * memory["effects"].repeat(grouping.sizes, axis=1)).sum(axis=0)
    weights = polya_gamma(scores, rng)
    w[-1] = signs / weights
    # A Cauchy prior is a normal one whose precision is drawn too.
    precisions = 2 * rng.standard_exponential(len(beta)) / (scales**2 + beta**2)
    prior = np.diag(np.append(precisions, 0.0))
    ww, weighted = ((w * weights) @ w.T).reshape(len(w), len(w), 1), z * weights
    zz, zw = (cluster_products(weighted, other, grouping.starts) for other in (z, w))
    for _ in range(_n_sweeps(grouping) // _LEAST_ROUNDS + 1):
        contrast, memory["effects"], memory["root"], _ = sweep(
            ww, zz, zw, prior, memory["root"], np.ones(1), rng
        )
    memory["coefficients"] = -contrast[:-1]
