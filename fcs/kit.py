"""What a plugin builds on: the method interface, the fast primitives, fits and posterior draws.

The built-in methods use nothing else but each other, and `fcs.methods` offers those too.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar
from weakref import WeakSet

import numpy as np

from fcs.backends.chains import Block
from fcs.backends.interface import Recipients, Submodel, Training
from fcs.backends.protocol import DonorPool, beside, on_host
from fcs.backends.visit import visit_arrays
from fcs.data.arguments import check_count, check_share
from fcs.data.column import CATEGORICAL, KINDS, Kind
from fcs.errors import FcsTypeError, FcsValueError, listed, suggestion
from fcs.expressions import Expression, parse_expression
from fcs.hooks import hookimpl
from fcs.jit import kernel, summing_kernel
from fcs.models.families import Multinomial, Ordinal, TruncatedNormal, truncated_normal, weighted
from fcs.models.linear import (
    LeastSquares,
    draw_regression,
    least_squares,
    level_scores,
    with_scored_target,
)
from fcs.models.matrix_kernels import CONSTANT_SHARE
from fcs.models.newton import Family
from fcs.models.posterior import (
    LOGIT_PRIOR_SCALE,
    RepeatedLogit,
    Uncertainty,
    likelihood_parameters,
)

__all__ = [
    "CATEGORICAL",
    "CONSTANT_SHARE",
    "KINDS",
    "LOGIT_PRIOR_SCALE",
    "Ability",
    "Block",
    "CategoricalDistribution",
    "Distribution",
    "DonorPool",
    "Expression",
    "Family",
    "FcsTypeError",
    "FcsValueError",
    "LeastSquares",
    "Method",
    "Model",
    "Multinomial",
    "NormalDistribution",
    "Ordinal",
    "QuantileDistribution",
    "Recipients",
    "RepeatedLogit",
    "Submodel",
    "Training",
    "TruncatedNormal",
    "Uncertainty",
    "beside",
    "check_count",
    "check_share",
    "draw_regression",
    "hookimpl",
    "impute_within_limits",
    "kernel",
    "least_squares",
    "level_scores",
    "likelihood_parameters",
    "listed",
    "on_host",
    "parse_expression",
    "portable",
    "standardised",
    "suggestion",
    "summing_kernel",
    "truncated_normal",
    "visit_arrays",
    "weighted",
    "with_scored_target",
]


Model = dict[str, Any]
"""What `fit` hands to `impute`: arrays, numbers and strings, or lists and dicts of them."""

Ability = Literal[
    "proper",
    "multivariate",
    "multilevel",
    "cluster level",
    "weights",
    "bounds",
    "new rows",
    "point prediction",
    "predictive distribution",
    "batched fit",
    "partitions",
]

_MOST_DRAWS = 100
# Cutting off this share of a normal distribution moves its mean by a tenth of its spread.
_MOST_REDRAWN, _FEW_CELLS = 0.05, 4

# A subclass that overrides one of these methods loses the ability, unless it lists it again.
_RESTS_ON = {
    "point prediction": ("fit", "impute", "predictive_distribution"),
    "predictive distribution": ("impute",),
    "partitions": ("fit", "impute"),
}
# Any change to a class may break these, so no subclass inherits them.
_NOT_INHERITED = {"batched fit"}


@dataclass(frozen=True, eq=False)
class NormalDistribution:
    """Normal, within any bounds. `means` are (chains, rows), and `sds` broadcast to that shape."""

    means: np.ndarray
    sds: np.ndarray

    def draw(self, recipients: Recipients) -> np.ndarray:
        """Draw (chains, rows) values with the recipients' own noise."""
        means, sds = self.means, beside(self.sds, self.means)
        if recipients.is_bounded:
            limits = recipients.continuous_limits
            return truncated_normal(means, sds, limits, recipients.uniform_noise())
        return means + sds * recipients.normal_noise()


@dataclass(frozen=True, eq=False)
class QuantileDistribution:
    """Any distribution of numbers, discrete or not, by its quantile function.

    ``quantile(probabilities, *parameters)`` works element by element and broadcasts, as SciPy's
    `ppf` does. Each of the `parameters` broadcasts to (chains, rows).
    """

    quantile: Callable[..., np.ndarray]
    parameters: Sequence[np.ndarray | float]

    def draw(self, recipients: Recipients) -> np.ndarray:
        """Draw (chains, rows) values with the recipients' own noise."""
        return self.quantile(recipients.uniform_noise(), *self.parameters)


@dataclass(frozen=True, eq=False)
class CategoricalDistribution:
    """The level codes `levels`, whose (chains, levels, rows) `probabilities` come by block."""

    levels: np.ndarray
    probabilities: Callable[[Block], np.ndarray]

    def draw(self, recipients: Recipients) -> np.ndarray:
        """Draw (chains, rows) codes with the recipients' own noise."""
        if len(self.levels) == 1:
            return np.full((recipients.n_chains, recipients.n_rows), self.levels[0])
        drawn = recipients.draw_categories(self.probabilities)
        return beside(self.levels, drawn)[drawn]

    def probability_of(self, code: int, recipients: Recipients) -> np.ndarray:
        """The (chains, rows) probabilities of one level, which are 0 if it is not in `levels`."""
        is_level = self.levels == code
        if len(self.levels) == 1:
            return np.full((recipients.n_chains, recipients.n_rows), float(is_level[0]))
        parts = recipients.each(lambda block: self.probabilities(block)[:, is_level].sum(axis=1))
        return np.concatenate(list(parts), axis=1)

    def tilted(self, log_weights: Callable[[Block], np.ndarray]) -> "CategoricalDistribution":
        """Multiply the probabilities by weights, and make them sum to one again."""

        def probabilities(block: Block) -> np.ndarray:
            logs = np.log(np.maximum(self.probabilities(block), np.finfo(float).tiny))
            logs = logs + log_weights(block)
            products = np.exp(logs - logs.max(axis=1, keepdims=True))
            return products / products.sum(axis=1, keepdims=True)

        return CategoricalDistribution(self.levels, probabilities)


Distribution = NormalDistribution | QuantileDistribution | CategoricalDistribution


@dataclass(frozen=True)
class Method(ABC):
    """An imputation method, for a batch of chains at a time.

    Subclass it as a frozen dataclass, whose fields are the method's options. `kinds` are the
    columns that it can impute and `abilities` what it promises. One instance serves all threads,
    and what it does for one chain must not depend on the others in the batch.
    """

    kinds: ClassVar[tuple[Kind, ...]] = KINDS
    abilities: ClassVar[frozenset[Ability]] = frozenset()
    uses_predictors: ClassVar[bool] = True
    # Whether it may refer to predictors by name or by place, so that fcs must leave none out.
    names_predictors: ClassVar[bool] = False
    # Whether it returns observed values, wherever those lie closer together than the noise.
    copies: ClassVar[bool] = False
    # Whether it can draw starting values from a subset of its predictors; if not, pmm does.
    draws_starts: ClassVar[bool] = False
    # Whether the rows to impute inform its model, as censored ones do, so none can be ignored.
    learns_from_recipients: ClassVar[bool] = False
    # Whether it is fitted to its own imputations too, as in SMC-FCS, so a shift of them would grow.
    learns_from_imputations: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Withdraw the inherited abilities whose promise the subclass may have broken."""
        super().__init_subclass__(**keywords)
        owner: Any = next(base for base in cls.__mro__ if "abilities" in vars(base))
        if owner is cls or not isinstance(cls.abilities, Set):
            return

        def is_overridden(name: str) -> bool:
            own = getattr(cls, name)
            is_abstract = name in getattr(owner, "__abstractmethods__", ())
            return own is not getattr(owner, name, own) and not is_abstract

        lost = {ability for ability, names in _RESTS_ON.items() if any(map(is_overridden, names))}
        if not (lost := lost | _NOT_INHERITED).isdisjoint(cls.abilities):
            cls.abilities = frozenset(cls.abilities) - lost

    @abstractmethod
    def fit(self, training: Training) -> Model:
        """Draw each chain's parameters from the training rows."""

    @abstractmethod
    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        """Return (chains, rows) values in the user's units, or level codes.

        A multivariate method returns (chains, columns, rows).
        """

    def predictive_distribution(self, model: Model, recipients: Recipients) -> Distribution:
        """For the ability "predictive distribution": what `impute` draws from, given `model`."""
        raise _unimplemented("predictive distribution", "predictive_distribution")

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        """For the ability "point prediction": each cell's expected value, (chains, rows)."""
        raise _unimplemented("point prediction", "predict_mean")

    def fit_mean(self, training: Training) -> Model:
        """The model that `predict_mean` gets: by default that of `fit`."""
        return self.fit(training)

    def model_of_chain(self, model: Model, chain: int) -> Model | None:
        """What `fit` would have returned for that chain alone, but with the same pool of donors.

        It makes matching on partitions quicker, where each chain has donors of its own.
        """
        return None

    def value_limits(self, recipients: Recipients) -> np.ndarray:
        """The (2, chains, rows) least and greatest values possible, where `sensitivity` stops."""
        return recipients.limits

    def n_parameters(self, n_levels: int, n_coefficients: int) -> int:
        """The size of the model where it grows with the target's levels, and otherwise 0."""
        return 0

    @property
    def not_at_random(self) -> bool:
        """Whether gaps differ from observed cells, so a lone observed value must not fill them."""
        return False

    @property
    def excluded_values(self) -> list[Any]:
        """Observed values that it neither learns from nor imputes, such as a code for missing."""
        return []

    @property
    def further_slots(self) -> set[int]:
        """The fields of the table that it reads besides its predictors, as SMC-FCS does."""
        return set()

    @property
    def option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in self.option_names}

    @property
    def option_names(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self)]

    def with_options(self, options: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **options)


def _unimplemented(ability: Ability, name: str) -> FcsTypeError:
    return FcsTypeError(
        f"It declares the ability {ability!r} but has no {name}(model, recipients). Write that, or "
        "take the ability out."
    )


M = TypeVar("M", bound=type[Method])

_PORTABLE: WeakSet[type[Method]] = WeakSet()


def portable(method: M) -> M:
    """Mark a class whose row-length arrays may be CuPy's. A subclass must be marked again."""
    _PORTABLE.add(method)
    return method


def is_portable(method: Method) -> bool:
    return type(method) in _PORTABLE


def standardised(training: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each column, the latter 1 where it is constant."""
    spread = training.std(axis=0)
    return training.mean(axis=0), np.where(np.ptp(training, axis=0) > 0, spread, 1.0)


def impute_within_limits(method: Method, model: Model, recipients: Recipients) -> np.ndarray:
    """Call `impute`, and for a method without the ability "bounds" redraw what breaks them.

    A cell that lies outside its limits in a hundred draws is set to the nearer one, with a warning.
    """
    values = method.impute(model, recipients)
    if not recipients.is_bounded or "bounds" in method.abilities:
        return values
    values, (lower, upper) = np.array(values, dtype=float), recipients.continuous_limits
    if values.shape != lower.shape:  # The engine names that fault.
        return values
    is_outside = (values < lower) | (values > upper)
    is_misfit = is_outside.sum(axis=1) > max(_MOST_REDRAWN * recipients.n_rows, _FEW_CELLS)
    are_whole = (values == np.rint(values)).all(axis=1, keepdims=True)
    for attempt in range(1, _MOST_DRAWS):
        if not is_outside.any():
            break
        # All rows are drawn again, so that no cell's draw depends on which others were outside.
        again = method.impute(model, recipients.derive(Submodel(f"redraw {attempt}")))
        values[is_outside] = np.asarray(again)[is_outside]
        is_outside = (values < lower) | (values > upper)
    for chain in np.flatnonzero(is_misfit):
        why = f"has a model that puts over {_MOST_REDRAWN:.0%} of its draws outside the bounds"
        effect = "If the observed values keep to them, drawing those again biases the column"
        cure = "Use 'pmm' or 'norm', whose fits allow for bounds"
        recipients.log(chain, f"{why}. {effect}. {cure}", warn=True)
    for chain in np.flatnonzero(is_outside.any(axis=1)):
        why = f"has cells that lay outside their bounds in all of {_MOST_DRAWS} draws"
        recipients.log(chain, f"{why}, so they were set to the nearer limit", warn=True)
    inner = np.where(are_whole, [np.ceil(lower), np.floor(upper)], [lower, upper])
    return np.where(is_outside, values.clip(*inner).clip(lower, upper), values)
