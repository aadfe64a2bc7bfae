"""Linear mixed models, as R's ``lme4::lmer`` (Bates, Mächler, Bolker and Walker 2015).

`Marginal` gives the likelihood's parts for given variances, `minimise` searches over those, and
`_Profile` joins the two for one table.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from fcs.data.arguments import check_flag
from fcs.errors import FcsValueError, listed, names_keywords
from fcs.expressions import Formula
from fcs.models.analysis.base import Analysis, Fit, information_criteria
from fcs.models.analysis.degrees_of_freedom import SatterthwaiteDf
from fcs.models.analysis.families import normal_loglik
from fcs.models.analysis.frame import ModelFrame, RandomEffects, RowArgument
from fcs.models.analysis.least_squares import (
    Whitened,
    inverse_factor,
    relative_weights,
    scaled_rows,
    with_aliased,
)
from fcs.models.analysis.regression import linear_predictor, numeric_outcome

Criterion = Callable[[np.ndarray], float]

MAX_VARIANCE_PARAMETERS = 36
MAX_CROSSED = 5_000
_SINGULAR = 1e-4  # lme4's tolerance, in residual standard deviations.
_STEP = 1e-3  # Of a numerical derivative, in standard errors.
_SMALL = 120  # Up to this many effects, one dense matrix costs less than sparse bookkeeping.

# For `minimise`.
_MOST_STEPS = 200
_DIFFERENCE = 3e-4
_NEAR = 1e-2
_CLOSE = 1e-8  # In deviance; the step that is then taken squares the error.
_CLOSE_ENOUGH = 1e-4  # Where rounding hides any further gain.


class RandomDesign(NamedTuple):
    """The (n, r) design `z` of some random effects, and the (n,) `codes` of their groups."""

    z: np.ndarray
    codes: np.ndarray
    n_groups: int

    @property
    def size(self) -> int:
        return self.n_groups * self.z.shape[1]

    def matrix(self) -> Any:
        """Return the sparse (n, groups × r) design."""
        rows, width = self.z.shape
        columns = (self.codes[:, None] * width + np.arange(width)).ravel()
        starts = np.arange(rows + 1) * width
        return sparse.csr_array((self.z.ravel(), columns, starts), shape=(rows, self.size))

    def lies_within(self, other: "RandomDesign") -> bool:
        parent = np.empty(self.n_groups, other.codes.dtype)
        parent[self.codes] = other.codes
        return bool((parent[self.codes] == other.codes).all())


def _split(gram: Any, grouping: RandomDesign) -> tuple[np.ndarray, Any, Any]:
    """Return the leading grouping's (groups, r, r) blocks, its links to the rest, and the rest."""
    size, width = grouping.size, grouping.z.shape[1]
    blocks = gram[:size, :size] @ np.tile(np.eye(width), (grouping.n_groups, 1))
    return blocks.reshape(-1, width, width), gram[:size, size:], gram[size:, size:]


def _posteriors(blocks: np.ndarray, root: np.ndarray) -> tuple[float, np.ndarray]:
    """Return Σ log|H| and ΛH⁻¹Λᵀ by group, where H = I + Λᵀ·block·Λ."""
    if len(root) == 1:
        inner = 1 + root**2 * blocks
        return np.log(inner).sum(), root**2 / inner
    both = np.kron(root, root)
    inner = (blocks.reshape(len(blocks), -1) @ both).reshape(blocks.shape) + np.eye(len(root))
    inverses = np.linalg.inv(inner).reshape(len(blocks), -1)
    return np.linalg.slogdet(inner)[1].sum(), (inverses @ both.T).reshape(blocks.shape)


class Marginal:
    """What the likelihood needs of V = I + ZΛΛᵀZᵀ: log|V|, and AᵀV⁻¹A for the (n, c) `columns` A.

    Both come from cross-products that are taken once, so a trial Λ costs nothing for each row. The
    finest grouping, and each that it is nested in, is eliminated group by group; crossed groupings
    that remain are eliminated together, as one dense matrix.
    """

    def __init__(self, groupings: Sequence[RandomDesign], columns: np.ndarray) -> None:
        self._order = sorted(range(len(groupings)), key=lambda k: -groupings[k].n_groups)
        self._groupings = ordered = [groupings[k] for k in self._order]
        self._nested = int(len(ordered) == 1 or sum(one.size for one in ordered) > _SMALL)
        while 0 < self._nested < len(ordered):
            if not ordered[self._nested - 1].lies_within(ordered[self._nested]):
                break
            self._nested += 1
        if (crossed := sum(one.size for one in ordered[self._nested :])) > MAX_CROSSED:
            raise FcsValueError(
                f"{crossed:,} random effects are crossed with the largest grouping, and the limit "
                f"is {MAX_CROSSED:,}. If the groups are nested, write (1 | outer/inner)."
            )
        z = sparse.hstack([one.matrix() for one in ordered], format="csr")
        self._gram, self._links, self._own = (z.T @ z).tocsr(), z.T @ columns, columns.T @ columns
        self._finest = _split(self._gram, ordered[0])

    def at(self, roots: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
        """Return log|V| and the (c, c) AᵀV⁻¹A, given each grouping's (r, r) Λ."""
        roots = [roots[k] for k in self._order]
        logdet, gram, links, own = 0.0, self._gram, self._links, self._own
        for k, grouping in enumerate(self._groupings[: self._nested]):
            blocks, across, gram = _split(gram, grouping) if k else self._finest
            part, posteriors = _posteriors(blocks, roots[k])
            inner, links = links[: grouping.size], links[grouping.size :]
            effects = (posteriors @ inner.reshape(*blocks.shape[:2], -1)).reshape(inner.shape)
            logdet, own = logdet + part, own - inner.T @ effects
            if len(links):
                places = np.arange(grouping.n_groups + 1)
                shrink = sparse.bsr_array((posteriors, places[:-1], places)).tocsr()
                gram = gram - across.T.tocsr() @ (shrink @ across)
                links = links - across.T @ effects
        if not len(links):
            return logdet, own
        inner = self._scaled(self._scaled(gram.toarray(), roots).T, roots)
        inner[np.diag_indices(len(inner))] += 1
        factor = linalg.cholesky(inner.T, lower=True, overwrite_a=True, check_finite=False)
        half = linalg.solve_triangular(
            factor, self._scaled(links, roots), lower=True, check_finite=False
        )
        return logdet + 2 * np.log(np.diag(factor)).sum(), own - half.T @ half

    def _scaled(self, matrix: np.ndarray, roots: Sequence[np.ndarray]) -> np.ndarray:
        """Return Λᵀ·matrix, for the groupings that are eliminated together."""
        out, first = np.empty(matrix.shape), 0
        for one, root in list(zip(self._groupings, roots, strict=True))[self._nested :]:
            span = slice(first, first := first + one.size)
            part = matrix[span].reshape(one.n_groups, len(root), -1)
            out[span] = (root * part if len(root) == 1 else root.T @ part).reshape(one.size, -1)
        return out


class Minimum(NamedTuple):
    """Where the search ended; `flat` if the criterion is the same along some line through it.

    The rows of `errors` are steps of one standard error along the Hessian's axes, flat ones
    left out.
    """

    parameters: np.ndarray
    converged: bool
    flat: bool
    errors: np.ndarray


def _derivatives(
    criterion: Criterion, at: np.ndarray, value: float, scales: np.ndarray, precise: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and the Hessian, with each parameter in units of its scale."""
    moves = np.diag(scales * _DIFFERENCE)
    up, down = (np.array([criterion(at + sign * m) - value for m in moves]) for sign in (1, -1))
    hessian = np.diag(up + down)
    for i, j in itertools.combinations(range(len(at)), 2):
        both = sum(criterion(at + sign * (moves[i] + moves[j])) - value for sign in (1, -1))
        hessian[i, j] = hessian[j, i] = (both - hessian[i, i] - hessian[j, j]) / 2
    rises = up - down
    if precise:  # Richardson's extrapolation.
        wider = np.array([criterion(at + 2 * m) - criterion(at - 2 * m) for m in moves])
        rises = (8 * rises - wider) / 6
    return rises / (2 * _DIFFERENCE), hessian / _DIFFERENCE**2


def _descend(
    criterion: Criterion, at: np.ndarray, value: float, step: np.ndarray
) -> tuple[np.ndarray, float] | None:
    for halvings in range(20):
        trial = at + step / 2**halvings
        if (lower := criterion(trial)) < value:
            return trial, lower
    return None


def _best_multiple(criterion: Criterion, start: np.ndarray) -> tuple[np.ndarray, float]:
    value = criterion(start)
    for factor, most in ((0.5, 3), (2.0, 24)):
        for _ in range(most):
            if not (lower := criterion(start * factor)) < value - _NEAR:
                break
            start, value = start * factor, lower
    return start, value


def minimise(
    criterion: Criterion, start: np.ndarray, scale: Callable[[np.ndarray], np.ndarray], rows: int
) -> Minimum:
    """Minimise a deviance over `rows` rows, by Newton's method with finite differences.

    ``scale(at)`` gives each parameter's natural unit. The parameters are the entries of triangular
    roots, of either sign, so a variance of zero is an ordinary smooth minimum and needs no bounds.
    """
    at, value = _best_multiple(criterion, start)
    noise = 1e-4 + 1e-8 * rows  # What rounding leaves in a curvature.
    precise, errors = False, np.empty((0, len(at)))
    for _ in range(_MOST_STEPS):
        scales = scale(at)
        with np.errstate(invalid="ignore"):
            gradient, hessian = _derivatives(criterion, at, value, scales, precise)
        if not np.isfinite(hessian + gradient).all():
            break
        curvatures, axes = np.linalg.eigh(hessian)
        slopes, flat = gradient @ axes, bool(curvatures[0] < 10 * noise)
        curved = curvatures >= 10 * noise
        errors = (axes[:, curved] * np.sqrt(2 / curvatures[curved])).T * scales
        moves = -slopes / np.maximum(np.abs(curvatures), noise)
        gain, saddle = -slopes @ moves, curvatures[0] < -10 * noise
        if precise and gain < _CLOSE and not saddle:
            return Minimum(at + scales * (axes @ moves), True, flat, errors)
        if saddle:
            moves[0] = np.copysign(max(abs(moves[0]), 0.25), moves[0])
        step = axes @ moves
        moved = _descend(criterion, at, value, scales * step / max(1, np.abs(step).max()))
        if moved is None and precise:
            return Minimum(at, bool(gain < _CLOSE_ENOUGH), flat, errors)
        precise = precise or moved is None or gain < _NEAR
        at, value = moved or (at, value)
    return Minimum(at, False, False, errors)


def _labels(random: Sequence[RandomEffects]) -> list[str]:
    """Name each term by its grouping, as lme4 does: g, g.1, g.2."""
    seen, labels = Counter(["sigma2"]), []
    for one in random:
        labels.append(f"{one.group}.{seen[one.group]}" if seen[one.group] else one.group)
        seen[one.group] += 1
    return labels


def _random_design(
    one: RandomEffects, weights: np.ndarray | None
) -> tuple[RandomDesign, np.ndarray]:
    """Return a term's whitened design, and the matrix that takes its effects back."""
    (rows, width), groups = one.z.shape, int(one.codes.max()) + 1
    if groups < 2:
        raise FcsValueError(f"{one.group!r} has one group only. Take it out of the formula.")
    if groups * width >= rows:
        raise FcsValueError(
            f"{one.group!r} has {groups * width} random effects for {rows} rows, so they cannot be "
            "told from the residuals. Use fewer random slopes, or coarser groups."
        )
    design = Whitened(one.z.copy(), one.names, weights)
    if design.rank < width:
        raise FcsValueError(
            f"The random effect of {listed(itertools.compress(one.names, ~design.kept))} within "
            f"{one.group!r} is constant or a combination of the others. Drop it."
        )
    return RandomDesign(scaled_rows(design.x, weights), one.codes, groups), design.back


class _Profile:
    """The deviance as a function of the roots Λ alone, the rest being at their best given those.

    It works on the whitened design and on least-squares residuals of unit size.
    """

    def __init__(self, frame: ModelFrame, reml: bool) -> None:
        y, rows = numeric_outcome(frame), len(frame.y)
        weights, self.unit = relative_weights(frame.weights)
        self.design = Whitened(frame.x, frame.names, weights)
        self.groupings, self.backs = zip(
            *(_random_design(r, weights) for r in frame.random), strict=True
        )
        x = scaled_rows(self.design.x, weights)
        y = scaled_rows(y if frame.offset is None else y - frame.offset, weights)
        self.least_squares = y @ x / rows
        residuals = y - x @ self.least_squares
        self.spread = float(np.sqrt(np.mean(residuals**2)))
        if self.spread <= 1e-13 * np.abs(y).max():
            raise FcsValueError(f"The fixed effects leave none of {frame.outcome!r} to explain.")
        columns = np.column_stack([x, residuals / self.spread]) / np.sqrt(rows)
        self.marginal = Marginal(self.groupings, columns)
        self.rows, self.reml, self.df = rows, reml, rows - reml * self.design.rank
        self.triangles = [np.tril_indices(one.z.shape[1]) for one in self.groupings]
        self.constant = self.df * (1 + np.log(2 * np.pi * self.spread**2 * rows / self.df))
        if weights is not None:
            self.constant -= np.log(weights).sum()
        if reml:
            self.constant -= 2 * np.log(np.diag(self.design.back) / np.sqrt(rows)).sum()

    def roots(self, parameters: np.ndarray) -> list[np.ndarray]:
        roots, first = [], 0
        for rows, columns in self.triangles:
            roots.append(np.zeros((rows[-1] + 1,) * 2))
            roots[-1][rows, columns] = parameters[first : (first := first + len(rows))]
        return roots

    def factor(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the deviance less `constant`, and the upper Cholesky factor of [x y]ᵀV⁻¹[x y]."""
        logdet, products = self.marginal.at(self.roots(parameters))
        factor = np.linalg.cholesky(products).T
        logs = 2 * np.log(factor.diagonal())
        return logdet + self.df * logs[-1] + self.reml * logs[:-1].sum(), factor

    def _criterion(self, parameters: np.ndarray) -> float:
        try:
            return self.factor(parameters)[0]
        except np.linalg.LinAlgError:  # Rounding has left no residual variance.
            return np.inf

    def _scales(self, parameters: np.ndarray) -> np.ndarray:
        terms = zip(self.roots(parameters), self.triangles, self.groupings, strict=True)
        return np.concatenate(
            [
                np.sqrt((root**2).sum(axis=1) + one.n_groups / self.rows)[rows]
                for root, (rows, _), one in terms
            ]
        )

    def search(self) -> Minimum:
        start = np.concatenate([rows == columns for rows, columns in self.triangles]).astype(float)
        if len(start) > MAX_VARIANCE_PARAMETERS:
            raise FcsValueError(
                f"The random effects have {len(start)} variances and covariances, and the limit "
                f"is {MAX_VARIANCE_PARAMETERS}. Use fewer slopes, or (x || group)."
            )
        return minimise(self._criterion, start, self._scales, self.rows)

    def satterthwaite(self, found: Minimum, factor: np.ndarray) -> SatterthwaiteDf:
        """Find how the coefficients' covariance moves with the variances, around their `factor`."""

        def relative(parameters: np.ndarray) -> np.ndarray:
            moved = self.factor(parameters)[1]
            root = factor[:-1, :-1] @ inverse_factor(moved[:-1, :-1])
            return root @ root.T * (moved[-1, -1] / factor[-1, -1]) ** 2

        at, design = found.parameters, self.design
        steps = _STEP * found.errors
        shifts = [(relative(at + step) - relative(at - step)) / (2 * _STEP) for step in steps]
        # σ² follows Λ in those steps, and given Λ it is a χ² of its own.
        shifts.append(np.eye(design.rank) * np.sqrt(2 / self.df))
        root = np.zeros((len(design.kept), design.rank))
        root[design.kept] = design.back @ inverse_factor(factor[:-1, :-1])
        return SatterthwaiteDf(root, np.array(shifts))


def satterthwaite_df(frame: ModelFrame, reml: bool) -> SatterthwaiteDf:
    """Return the degrees of freedom of a mixed model that another library has fitted."""
    profile = _Profile(frame, reml)
    found = profile.search()
    return profile.satterthwaite(found, profile.factor(found.parameters)[1])


def _components(random: Sequence[RandomEffects], nuisance: Mapping[str, Any]) -> pd.DataFrame:
    """Lay out the variances as R's ``as.data.frame(VarCorr(fit))``."""
    rows: list[tuple[Any, ...]] = []
    for one, label in zip(random, _labels(random), strict=True):
        matrix, names = nuisance[label], one.names
        sd = np.sqrt(np.diag(matrix))
        rows += [(label, name, None, matrix[i, i], sd[i]) for i, name in enumerate(names)]
        rows += [
            (label, names[i], names[j], matrix[i, j], matrix[i, j] / (sd[i] * sd[j] or np.nan))
            for i, j in itertools.combinations(range(len(names)), 2)
        ]
    rows.append(("Residual", None, None, nuisance["sigma2"], np.sqrt(nuisance["sigma2"])))
    return pd.DataFrame(rows, columns=["grp", "var1", "var2", "vcov", "sdcor"])


def _search_notes(found: Minimum, singular: Sequence[str]) -> list[str]:
    if not found.converged:
        return [
            "The variances did not converge. Simplify the random effects, and check that the "
            "outcome varies within groups."
        ]
    if singular:
        return [
            f"The fit is singular: within {listed(singular)} a variance is 0 or a correlation is "
            "±1. The fixed effects stand, but simpler random effects would serve."
        ]
    if found.flat:
        return [
            "The data do not determine all the variances. Check for a grouping that is repeated "
            "or is also a fixed effect, and for a random slope that is constant within groups."
        ]
    return []


class LinearMixedModel(Analysis):
    """The model that `lmer` returns."""

    name = "lmer"
    specials = frozenset({"|"})

    def __init__(self, formula: str, reml: bool, **arguments: RowArgument) -> None:
        super().__init__(formula, **arguments)
        check_flag("reml", reml)
        self.reml = bool(reml)

    def options(self) -> dict[str, object]:
        return {"reml": None if self.reml else False}

    def parse(self, labels: Iterable[Hashable]) -> Formula:
        formula = super().parse(labels)
        if not formula.random:
            raise FcsValueError(f"{self!r} has no random effects. Add (1 | group), or use fcs.lm.")
        return formula

    def fit_frame(self, frame: ModelFrame) -> Fit:
        profile, labels = _Profile(frame, self.reml), _labels(frame.random)
        found, design = profile.search(), profile.design
        deviance, factor = profile.factor(found.parameters)
        inverse = inverse_factor(factor[:-1, :-1])
        beta = profile.least_squares + profile.spread * inverse @ factor[:-1, -1]
        sigma = profile.spread * factor[-1, -1] * np.sqrt(profile.rows / profile.df)
        root = design.back @ inverse * (sigma / np.sqrt(profile.rows))
        nuisance, singular = {"sigma2": sigma**2 * profile.unit}, []
        roots = profile.roots(found.parameters)
        for label, back, own in zip(labels, profile.backs, roots, strict=True):
            nuisance[label] = sigma**2 * (back @ own) @ (back @ own).T
            if np.linalg.norm(own, -2) < _SINGULAR:
                singular.append(label)
        loglik = -float(deviance + profile.constant) / 2
        size = design.rank + len(found.parameters) + 1
        groups = zip(frame.random, profile.groupings, strict=True)
        return Fit.from_arrays(
            self,
            frame.names,
            *with_aliased(design.kept, design.back @ beta, root),
            df_resid=max(profile.rows - size, 1),
            nobs=profile.rows,
            loglik=loglik,
            nuisance=nuisance,
            term_df=profile.satterthwaite(found, factor),
            notes=(*design.notes, *_search_notes(found, singular)),
            extras={
                "variance_components": _components(frame.random, nuisance),
                "sigma": float(np.sqrt(nuisance["sigma2"])),
                "n_groups": {one.group: grouping.n_groups for one, grouping in groups},
                "reml": self.reml,
                **information_criteria(loglik, size, profile.rows),
                "singular": bool(singular),
                "converged": found.converged,
            },
        )

    def frame_loglik(
        self, frame: ModelFrame, coefficients: np.ndarray, nuisance: Mapping[str, Any]
    ) -> float:
        labels = _labels(frame.random)
        if not {"sigma2", *labels} <= set(nuisance):
            raise FcsValueError(f"nuisance needs {listed(['sigma2', *labels])}, as in a fit's own.")
        weights, unit = relative_weights(frame.weights)
        variance, groupings, roots = nuisance["sigma2"] / unit, [], []
        for one, label in zip(frame.random, labels, strict=True):
            grouping, back = _random_design(one, weights)
            forth = inverse_factor(back)
            values, axes = np.linalg.eigh(forth @ nuisance[label] @ forth.T / variance)
            groupings.append(grouping)
            roots.append(axes * np.sqrt(np.maximum(values, 0)))
        residuals = numeric_outcome(frame) - linear_predictor(frame, coefficients)
        logdet, squares = Marginal(groupings, scaled_rows(residuals[:, None], weights)).at(roots)
        return normal_loglik(squares[0, 0], variance, len(residuals), weights) - logdet / 2


@names_keywords
def lmer(
    formula: str,
    *,
    reml: bool = True,
    weights: RowArgument = None,
    offset: RowArgument = None,
    subset: RowArgument = None,
) -> LinearMixedModel:
    """Specify a linear mixed model, for `fcs.with_` or to call on one DataFrame.

    Parameters
    ----------
    formula
        lme4's formula: ``(1 | g)``, ``(x | g)``, uncorrelated ``(x || g)``, nested
        ``(1 | a/b)``, or crossed ``(1 | a) + (1 | b)``.
    reml
        Restricted maximum likelihood. `fcs.D3` needs False.
    weights, offset, subset
        As in `fcs.lm`.

    Returns
    -------
    The model. Its coefficients are the fixed effects, each with Satterthwaite's degrees of
    freedom, as in lmerTest. Its fits also have ``variance_components``, ``sigma``,
    ``n_groups``, ``reml``, ``aic``, ``bic``, ``singular`` and ``converged``.
    """
    return LinearMixedModel(formula, reml, weights=weights, offset=offset, subset=subset)
