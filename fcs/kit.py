"""What a plugin builds on: the method interface, the fast primitives, fits and posterior draws.

The built-in methods use nothing else but each other, and `fcs.methods` offers those too.
"""

from fcs.data.column import CATEGORICAL, KINDS
from fcs.errors import FcsTypeError, FcsValueError, check_count, listed, suggestion
from fcs.expressions import Expression, parse_expression
from fcs.hooks import hookimpl
from fcs.jit import kernel, summing_kernel
from fcs.methods.base import Method, Model, portable, standardised
from fcs.models.families import Multinomial, Ordinal, weighted
from fcs.models.linear import (
    LeastSquares,
    draw_regression,
    least_squares,
    level_scores,
    with_scored_target,
)
from fcs.models.matrix_kernels import CONSTANT_SHARE
from fcs.models.newton import Family
from fcs.models.posterior import LOGIT_PRIOR_SCALE, Uncertainty, likelihood_parameters
from fcs.models.repeated import RepeatedLogit
from fcs.models.truncated import TruncatedNormal, truncated_normal
from fcs.tables.arrays import visit_arrays
from fcs.tables.placement import beside, on_host
from fcs.tables.rows import Block
from fcs.tables.visit import Recipients, Training

__all__ = [
    "CATEGORICAL",
    "CONSTANT_SHARE",
    "KINDS",
    "LOGIT_PRIOR_SCALE",
    "Block",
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
    "Training",
    "TruncatedNormal",
    "Uncertainty",
    "beside",
    "check_count",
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
