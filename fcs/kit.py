"""What a plugin builds on: the method interface, the fast primitives, fits and posterior draws.

The built-in methods use nothing else but each other, and `fcs.methods` offers those too.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar
from weakref import WeakSet

import numpy as np

from fcs.backends.donors import DonorPool
from fcs.backends.interface import Recipients, Submodel, Training
from fcs.backends.placement import beside, on_host
from fcs.backends.rows import Block
from fcs.backends.visit import visit_arrays
from fcs.data.checks import check_count, check_share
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
    "Block",
    "DonorPool",
    "Expression",
    "Family",
    "FcsTypeError",
    "FcsValueError",
    "LeastSquares",
    "Method",
    "Model",
    "Multinomial",
    "Ordinal",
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
    "proper", "multivariate", "multilevel", "cluster level", "weights", "bounds", "new rows"
]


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

    @abstractmethod
    def fit(self, training: Training) -> Model:
        """Draw each chain's parameters from the training rows."""

    @abstractmethod
    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        """Return (chains, rows) values in the user's units, or level codes.

        A multivariate method returns (chains, columns, rows).
        """

    def n_parameters(self, n_levels: int, n_coefficients: int) -> int:
        """The size of the model where it grows with the target's levels, and otherwise 0."""
        return 0

    @property
    def not_at_random(self) -> bool:
        """Whether gaps differ from observed cells, so a lone observed value must not fill them."""
        return False

    @property
    def option_names(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self)]

    def with_options(self, options: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **options)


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
