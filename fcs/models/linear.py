"""Least squares from cross-products, and draws from its posterior."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.special import chdtri, ndtri

from fcs.backends.visit import Training
from fcs.models.matrix_kernels import (
    CONSTANT_SHARE,
    factorise,
    factorise_into,
    solve_upper,
    tolerates_rounding,
)

_LEAST_DF = 3
_MOST_ROUNDING = 0.03  # In standard errors.
_EXPLAINED = np.linspace(0.01, 0.99, 50)
_LEAST_WORK = 2_000_000

_Factorised = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class LeastSquares:
    """Each chain's fit of the standardised target. Arrays have the chains on their first axis.

    `factors` are Cholesky factors of the cross-products, and `effects` solves them for Xᵀy.
    `kept` marks the coefficients that the data determine, and `prior_sd` is the spread of the
    others. `shrunk` marks the chains whose fit is a ridge regression.
    """

    factors: np.ndarray
    effects: np.ndarray
    kept: np.ndarray
    prior_sd: np.ndarray
    rss: np.ndarray
    df: np.ndarray
    shrunk: np.ndarray

    @property
    def coefficients(self) -> np.ndarray:
        return solve_upper(self.factors, self.effects)

    @property
    def sigma(self) -> np.ndarray:
        return np.sqrt(self.rss / self.df)

    def draw(
        self, training: Training, *, sampling: bool | np.ndarray = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw σ*² = RSS/χ²(n−q), then β* ~ N(β̂, σ*²(XᵀX)⁻¹) (Rubin 1987, p. 167).

        Without `sampling`, only the undetermined coefficients are drawn.
        It may be given by chain, as the share of the coefficients' variance to draw.
        """
        uniforms = training.uniforms(self.effects.shape[1] + 1)
        noise, chi_squares = ndtri(uniforms[:, 1:]), chdtri(self.df, uniforms[:, 0])
        if sampling is not True:
            chi_squares = np.where(sampling == 1, chi_squares, self.df)
        sigma = np.sqrt(self.rss / chi_squares)
        noise *= np.where(self.kept, (sigma * sampling**0.5)[:, None], self.prior_sd)
        return solve_upper(self.factors, self.effects + noise), sigma

    def draw_resampled(self, training: Training) -> tuple[np.ndarray, np.ndarray]:
        """Add to a bootstrap fit what resampling misses: about 2q/n of its coefficients' variance,
        or most of it if the fit is `shrunk`, and q/n of its residual variance."""
        left = np.where(self.shrunk, 1.0, self.df / training.n_rows)
        lacking = np.where(self.shrunk, 1.0, np.minimum(2 * (1 - left), 1.0))
        return replace(self, rss=self.rss / left).draw(training, sampling=lacking)


def least_squares(
    training: Training, products: np.ndarray | None = None, *, for_draw: bool = False
) -> LeastSquares:
    """Regress the target on the predictors, from `products` with the target last if given.

    Redundant directions are left out. Where the rows are too few for the predictors, the fit is a
    ridge regression whose penalty maximises the marginal likelihood. A fit `for_draw` may trade
    rounding of up to 0.03 standard errors for speed.
    """
    n, q = training.n_rows, training.n_coefficients
    may_round = for_draw and products is None
    if may_round and np.count_nonzero(single := single_precision_chains(training)):
        products, factors, pivots = _single_precision_where_safe(training, single)
    else:
        given = training.joint_crossproducts() if products is None else products
        products, factors, pivots = _factorised(training, given)
    kept = pivots[:, :q] > 0
    is_full = np.count_nonzero(kept) == kept.size
    ranks = [q] * len(kept) if is_full else kept.sum(axis=1).tolist()
    shrunk = [n - rank < max(_LEAST_DF, rank // 5) and rank > 1 for rank in ranks]
    df = [max(n - (1 if ridge else rank), 1) for rank, ridge in zip(ranks, shrunk, strict=True)]
    for k in itertools.compress(range(len(kept)), shrunk):
        factors[k : k + 1], pivots[k : k + 1] = factorise(_with_ridge(products[k], n)[None])
        kept[k], is_full = pivots[k, :q] > 0, False
        warn_of_shrinkage(training, k)
    prior_sd = np.zeros(kept.shape) if is_full else _prior_sd(training, products, kept)
    effects = np.ascontiguousarray(factors[:, q, :q])
    return LeastSquares(
        factors, effects, kept, prior_sd, pivots[:, q], np.array(df), np.array(shrunk)
    )


def _factorised(training: Training, products: np.ndarray) -> _Factorised:
    """Return the `products` with their Cholesky factors and pivots."""
    factors, pivots = np.empty(products.shape), np.empty(products.shape[:2])
    cost = products.shape[1] ** 3 / 3
    training.by_chains(lambda k: factorise_into(products[k], factors[k], pivots[k]), cost)
    return products, factors, pivots


def single_precision_chains(training: Training) -> np.ndarray:
    """Mark the chains that should sum cross-products in single precision, in half the time.

    Such sums serve only draws, and only where rounding is far below the sampling error. A chain
    whose predictors prove too nearly collinear sums again exactly, and does so at all later visits.
    """
    if training.n_rows * training.n_coefficients**2 < _LEAST_WORK:
        return np.zeros(training.n_chains, dtype=bool)
    return np.array(["is_exact" not in memory for memory in training.memory])


def keep_double_precision(training: Training, chains: np.ndarray) -> None:
    for chain in np.flatnonzero(chains):
        training.memory[chain]["is_exact"] = True


def _single_precision_where_safe(training: Training, single: np.ndarray) -> _Factorised:
    with np.errstate(invalid="ignore"):
        found = _factorised(training, training.joint_crossproducts(rough=True))
    exact = ~(single & tolerates_rounding(*found, _MOST_ROUNDING / math.sqrt(training.n_rows)))
    if np.count_nonzero(exact):
        keep_double_precision(training, exact)
        again = _factorised(training, training.joint_crossproducts())
        for own, better in zip(found, again, strict=True):
            own[exact] = better[exact]
    return found


def warn_of_shrinkage(training: Training, chain: int | np.integer | None) -> None:
    n_slopes = training.n_coefficients - 1
    training.log_scarcity(
        chain, f"its {n_slopes} slope{'s were' if n_slopes > 1 else ' was'} shrunk"
    )


def draw_regression(
    training: Training,
    fit: LeastSquares | None = None,
    products: Callable[[Training], np.ndarray | None] = lambda training: None,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw coefficients and σ: from the posterior, or with sampling weights by the bootstrap."""
    if training.weights is None:
        fit = fit or least_squares(training, products(training), for_draw=True)
        return fit.draw(training)
    resampled = training.bootstrapped()
    fit = least_squares(resampled, products(resampled), for_draw=True)
    return fit.draw_resampled(training)


def _centred(products: np.ndarray) -> np.ndarray:
    sums = products[..., 1:, :1]
    return products[..., 1:, 1:] - sums * sums.swapaxes(-1, -2) / products[..., :1, :1]


def _varies(products: np.ndarray, centred: np.ndarray) -> np.ndarray:
    return centred.diagonal(0, -2, -1) > CONSTANT_SHARE * products.diagonal(0, -2, -1)[..., 1:]


def _prior_sd(training: Training, products: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Give the target's own spread to effects that the recipients may show but no training row.

    Those are the dummies. A redundant or constant number adds nothing, since a recipient's value
    could lie any number of standard deviations away.
    """
    centred = _centred(products)
    unseen = ~kept[:, 1:] & training.is_dummy
    for k in np.flatnonzero(~kept.all(axis=1)):
        names = [training.predictor_names[j] for j in np.flatnonzero(~kept[k, 1:])]
        training.log(k, "redundant in the training rows: " + ", ".join(names))
    spread = np.sqrt(np.maximum(centred[:, -1, -1], 0) / products[:, 0, 0])
    return np.pad(unseen * spread[:, None], ((0, 0), (1, 0)))


def _with_ridge(products: np.ndarray, n: int) -> np.ndarray:
    """Add to one chain's cross-products the penalty under which its data are most likely."""
    centred = _centred(products)
    varies = _varies(products, centred)
    used = np.flatnonzero(varies[:-1])
    squares = centred.diagonal()[used]
    penalties = len(used) / n * (1 - _EXPLAINED) / _EXPLAINED
    best = penalties[0]
    if varies[-1]:
        roots = np.sqrt(squares)
        values, vectors = linalg.eigh(centred[np.ix_(used, used)] / np.outer(roots, roots))
        values = np.maximum(values, 0)
        shares = (vectors.T @ (centred[used, -1] / roots)) ** 2 / centred[-1, -1]
        left = np.maximum(1 - (shares / (values + penalties[:, None])).sum(axis=1), 1e-12)
        evidence = -np.log1p(values / penalties[:, None]).sum(axis=1) - (n - 1) * np.log(left)
        # A weak prior on the share explained decides where two or three rows cannot.
        best = penalties[np.argmax(evidence + 2 * np.log1p(-_EXPLAINED))]
    ridged = products.copy()
    ridged[used + 1, used + 1] += best * squares
    return ridged


def level_scores(products: np.ndarray, q: int) -> np.ndarray:
    """Score a categorical target's levels so that the q-column design predicts them best.

    The scores are the leading canonical variate, (chains, levels − 1), for the dummies that end
    `products`. They have variance one, and level 0 scores zero.
    """
    factors, _ = factorise(products)
    scores = np.zeros((len(products), products.shape[1] - q))
    for k, total in enumerate(_centred(products)[:, q - 1 :, q - 1 :]):
        spreads, axes = linalg.eigh(total)
        real = spreads > 1e-9 * products[k, 0, 0] / len(total)
        if real.any():
            whiten = axes[:, real] / np.sqrt(spreads[real])
            explained = whiten.T @ factors[k, q:, 1:q]
            leading = linalg.eigh(explained @ explained.T)[1][:, -1]
            scores[k] = whiten @ leading * np.sqrt(products[k, 0, 0])
            # A fixed sign keeps the scores of a bootstrap fit on the same scale.
            scores[k] *= np.sign(scores[k] @ total @ np.arange(1.0, len(total) + 1)) or 1
    return scores


def with_scored_target(products: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Collapse the dummies that end `products` into one target with the given `scores`."""
    q = products.shape[1] - scores.shape[1]
    mixed = (products[:, :, q:] * scores[:, None]).sum(axis=2)
    collapsed = products[:, : q + 1, : q + 1].copy()
    collapsed[:, q, :q] = collapsed[:, :q, q] = mixed[:, :q]
    collapsed[:, q, q] = (mixed[:, q:] * scores).sum(axis=1)
    return collapsed
