"""Imputation of values known only to lie beyond a limit, such as a limit of detection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import log_ndtr

from fcs.kit import (
    FcsTypeError,
    FcsValueError,
    Method,
    Model,
    Recipients,
    Training,
    hookimpl,
    least_squares,
    likelihood_parameters,
    standardised,
    truncated_normal,
    visit_arrays,
    weighted,
)
from fcs.methods.normal import Norm

_POINT = 1e-9  # A narrower interval, in standard deviations, is an exact value.
_FAR = 1e6
_PRIOR_SCALE = 2.5  # In residual standard deviations.
_LOG_ROOT_2PI = np.log(2 * np.pi) / 2


def is_exact(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Which standardised intervals count as one value."""
    return upper - lower < _POINT


@dataclass(frozen=True)
class CensoredNormal:
    """The likelihood of intervals in β/σ, then 1/σ, in which it is concave (Olsen 1978).

    `ends` gives a block's standardised (2, rows) limits, which are equal for an exact value. Each
    exact value counts as `df_share` of a degree of freedom, and adds `ridge` to the squared errors.
    """

    ends: Callable[[Any], np.ndarray]
    df_share: float = 1.0
    ridge: float = 0.0

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> tuple[np.ndarray, ...]:
        h, scores = parameters[:, -1:, None], block.scores(parameters[:, None, :-1])
        lower, upper = self.ends(block).clip(-_FAR, _FAR)
        exact, a, b = is_exact(lower, upper), h * lower - scores, h * upper - scores
        # Mirrored into the lower tail, where probabilities do not cancel.
        top = log_ndtr(np.minimum(b, -a))
        log_mass = top + np.log(-np.expm1(log_ndtr(np.minimum(a, -b)) - top))
        at_a, at_b = (np.exp(-end * end / 2 - _LOG_ROOT_2PI - log_mass) for end in (a, b))

        def rowwise(of_value: Any, of_interval: np.ndarray) -> np.ndarray:
            return weighted(np.where(exact, of_value, of_interval), block.weights)

        log_density = self.df_share * np.log(h) - (b * b + self.ridge * h * h) / 2 - _LOG_ROOT_2PI
        value = rowwise(log_density, log_mass)[:, 0].sum(axis=1)
        by_score, by_h = at_a - at_b, upper * at_b - lower * at_a
        slope = rowwise(self.df_share / h - b * upper - self.ridge * h, by_h).sum(axis=2)
        gradient = np.column_stack([block.project(rowwise(b, by_score))[:, 0], slope])
        if not curved:
            return value, gradient
        bend_a, bend_b = a * at_a, b * at_b
        own = rowwise(1.0, by_score**2 + bend_b - bend_a)
        mixed = rowwise(-upper, by_score * by_h - upper * bend_b + lower * bend_a)
        last = rowwise(
            self.df_share / h**2 + upper**2 + self.ridge,
            by_h**2 + upper**2 * bend_b - lower**2 * bend_a,
        )
        information = np.empty((*gradient.shape, gradient.shape[1]))
        information[:, :-1, :-1] = block.crossproducts(own)[:, 0]
        information[:, :-1, -1] = information[:, -1, :-1] = block.project(mixed)[:, 0]
        information[:, -1, -1] = last[:, 0].sum(axis=1)
        return value, gradient, information


@dataclass(frozen=True)
class Censored(Method):
    """Normal regression by the censored (Tobit) likelihood, with draws between each gap's limits.

    A gap is known to lie `below` one limit and `above` another, as well as within any `bounds`.
    Each is a value, or a Series or array with one a row, in which NaN means no limit. A gap with
    no limit is missing at random. Detected values alone would give a biased fit, so the censored
    rows join it, and the parameters can be drawn only once the recipients are known.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper", "bounds"})
    learns_from_recipients = True
    trial: ClassVar[dict[str, Any]] = {"options": {"below": np.inf}}
    below: Any = None
    above: Any = None

    def __post_init__(self) -> None:
        for name, limit in (("below", self.below), ("above", self.above)):
            if isinstance(limit, str | tuple | bool) or np.ndim(limit) > 1:
                raise FcsTypeError(
                    f"{name} must be a value, or one for each row as in {name}=data['limit'], "
                    f"not this {type(limit).__name__}."
                )

    @property
    def not_at_random(self) -> bool:
        """Whether gaps may be censored, so that a lone observed value must not fill them."""
        given = [pd.Series(one) for one in (self.below, self.above) if one is not None]
        return not given or any(_is_set(one).any() for one in given)

    def fit(self, training: Training) -> Model:
        if self.below is None and self.above is None and not training.is_bounded:
            raise FcsValueError("It needs a limit, as in blots={column: {'below': 0.5}}.")
        if training.n_rows < np.count_nonzero(~training.column.missing):
            raise FcsValueError(
                "It learns from every gap, so it cannot be used with ignore, by or only_if. "
                "Impute each group of rows in a run of its own."
            )
        return {"training": training}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        training, is_gap = model["training"], recipients.column.missing[recipients.positions]
        limits = self.value_limits(recipients)
        is_censored = is_gap & np.isfinite(limits[:, 0]).any(axis=0)
        if is_censored.any():
            ends = recipients.column.before_rounding(limits[:, :, is_censored])
            drawn = [
                _CensoredFit(training, recipients, chain, is_censored).draw(
                    ends[:, chain], limits[:, chain, is_censored]
                )
                for chain in range(recipients.n_chains)
            ]
            means, sigma = (np.array(part) for part in zip(*drawn, strict=True))
        else:
            plain = Norm().fit(training)
            means = recipients.centre + recipients.scale * recipients.scores(plain["coefficients"])
            sigma = recipients.scale * plain["sigma"]
        limits = recipients.column.before_rounding(limits)
        return truncated_normal(means, sigma[:, None], limits, recipients.uniform_noise())

    def value_limits(self, recipients: Recipients) -> np.ndarray:
        """The (2, chains, rows) limits; an observed cell that is imputed has only its bounds."""
        is_gap = recipients.column.missing[recipients.positions]
        above, below = (
            np.where(is_gap, _by_row(name, getattr(self, name), recipients), np.nan)
            for name in ("above", "below")
        )
        lower, upper = recipients.limits
        limits = np.array([np.fmax(lower, above), np.fmin(upper, below)])
        if (crossed := np.greater(*recipients.column.before_rounding(limits))).any():
            rows = recipients.column.series.index[recipients.positions[crossed.any(axis=0)]]
            raise FcsValueError(
                f"Its limits leave no value in row {rows.tolist()[0]!r}. A censored value lies "
                "under `below` and over `above`."
            )
        return limits


def _is_set(limits: pd.Series) -> np.ndarray:
    return (limits.notna() & ~limits.isin([np.inf, -np.inf])).to_numpy(bool)


def _by_row(name: str, given: Any, recipients: Recipients) -> np.ndarray:
    """One limit for each recipient, NaN where it has none."""
    index = recipients.column.series.index
    if np.ndim(given) == 0:
        given = pd.Series(np.nan if given is None else given, index)
    elif len(given) != len(index):
        raise FcsValueError(f"{name} has {len(given)} rows, but the data have {len(index)}.")
    elif isinstance(given, pd.Series) and not given.index.equals(index):
        if not (given.index.is_unique and index.isin(given.index).all()):
            raise FcsValueError(f"{name} must have the index of the data, or be an array.")
        given = given.reindex(index)
    own = pd.Series(given).iloc[recipients.positions]
    is_set, limits = _is_set(own), np.full(len(own), np.nan)
    if is_set.any():
        limits[is_set] = recipients.column.encode(own[is_set])
    return limits


class _CensoredFit:
    """One chain's fit to the detected rows and the censored recipients together."""

    def __init__(
        self, training: Training, recipients: Recipients, chain: int, is_censored: np.ndarray
    ) -> None:
        self.training, self.chain, self.is_censored = training, chain, is_censored
        self.x, self.x_new = training.dense(chain), recipients.dense(chain)

    def draw(self, ends: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, float]:
        """Draw the recipients' means and σ, given the censored rows' (2, rows) `ends`."""
        used, y = ~self._describes_censoring(limits), self.training.y
        x, x_new = self.x[:, used], self.x_new[:, used]
        names = np.array(self.training.predictor_names, object)[used].tolist()
        scales, df_share, ridge = self._prior(x, x_new[self.is_censored], names)
        stand_ins = np.concatenate([y, np.clip(np.median(y), *ends)])
        rows, wanted = self._visit(stand_ins, np.vstack([x, x_new[self.is_censored]]), x_new, names)
        standard = (np.hstack([[y, y], ends]) - rows.centre) / rows.scale
        family = CensoredNormal(lambda block: standard[:, block.span], df_share, ridge)
        start = np.append(np.zeros(rows.n_coefficients), 1.0)
        drawn = likelihood_parameters(rows, family, start, scales)
        sigma = rows.scale / drawn[0, -1]
        return rows.centre + sigma * wanted.scores(drawn[:, :-1])[0], sigma

    def _visit(
        self, y: np.ndarray, x: np.ndarray, x_new: np.ndarray, names: list[str]
    ) -> tuple[Training, Recipients]:
        rng, memory = self.training.rngs[self.chain], self.training.memory[self.chain]
        return visit_arrays(y, x, x_new, rng, names=names, memory=memory, log=self._log)

    def _log(self, message: str, warn: bool) -> None:
        self.training.log(self.chain, message, warn=warn)

    def _describes_censoring(self, limits: np.ndarray) -> np.ndarray:
        """Mark the predictors that flag the censored rows, or that hold their limits.

        Given such a column, the censored rows would say nothing about the detected ones.
        """
        training, censored = self.training, self.x_new[self.is_censored]
        marked = (np.ptp(self.x, axis=0) == 0) & (censored != self.x[0]).all(axis=0)
        for side in limits:
            if (is_set := np.isfinite(side)).any():
                distance = np.abs(training.in_user_units(censored[is_set]) - side[is_set, None])
                for j in np.flatnonzero((distance < _POINT * training.scale).all(axis=0)):
                    # A yes or no can equal a limit of 0 or 1 by chance.
                    marked[j] |= len(np.unique(np.append(self.x[:, j], censored[:, j]))) > 2
        if marked.any():
            names = ", ".join(training.predictor_names[j] for j in np.flatnonzero(marked))
            self._log(f"is not predicted from what describes its censoring: {names}", False)
        return marked

    def _prior(
        self, x: np.ndarray, censored: np.ndarray, names: list[str]
    ) -> tuple[np.ndarray, float, float]:
        """Return Cauchy scales, flat where the detected rows suffice, and the family's options."""
        fit = least_squares(self._visit(self.training.y, x, x[:1], names)[0])
        is_scarce = fit.shrunk[0] or fit.df[0] < 3
        if not is_scarce and fit.sigma[0] < 1e-6:
            raise FcsValueError(
                "Its predictors reproduce every detected value. If one of them is the value as "
                "reported, take it out with predictor_matrix; otherwise derive the column."
            )
        unseen = (np.ptp(x, axis=0) == 0) & (censored != x[0]).any(axis=0)
        for j in np.flatnonzero(unseen & ~is_scarce):
            self._log(f"is never detected where {names[j]} differs, so a prior sets that", True)
        # The prior is on a predictor's whole range, so that a rare level gets no wider one.
        both = np.vstack([x, censored])
        ranges = np.ptp(both, axis=0) / standardised(both)[1]
        scales = np.where(fit.kept[0, 1:] & ~is_scarce, np.inf, _PRIOR_SCALE / ranges.clip(1))
        return np.pad(scales, 1, constant_values=np.inf), fit.df[0] / len(x), is_scarce / len(x)


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"censored": Censored()}
