"""A multivariate normal fitted to named variables, or a refusal that says why it cannot be."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fcs.errors import FcsValueError, listed, warn
from fcs.inference.likelihood.information import Curvature
from fcs.inference.likelihood.variables import check_identified, has_two_values
from fcs.models.normal_em import NormalFit, Sample, maximise, scale_columns
from fcs.threads import single_threaded_blas

_CURE = "Leave out such a column, or use fcs.mice."
_SLOW = 30


class Joint(NamedTuple):
    """`fit` is in the data's units, and `curvature` in units of `scale`."""

    fit: NormalFit
    scale: np.ndarray
    curvature: Curvature

    @property
    def nobs(self) -> int:
        return int(self.curvature.sample.counts.sum())


def converged(
    sample: Sample, names: Sequence[Hashable], maxit: int, cure: str, tolerance: float = 1e-10
) -> Curvature:
    try:
        fit = maximise(sample, names, maxit, tolerance)
    except FcsValueError as singular:
        raise FcsValueError(f"{str(singular).removesuffix('Leave it out.')}{cure}") from None
    curvature = Curvature(sample, fit, names)
    # Extrapolation can settle on a ridge or a saddle, where EM's rate is 1 or more.
    if not fit.converged or (fit.iterations > _SLOW and curvature.rate > 1 - 1e-6):
        raise FcsValueError(
            f"EM did not converge in {fit.iterations} iterations: the data say almost nothing "
            f"about some sparse column, or the likelihood has no maximum. {cure}"
        )
    return curvature


def fit_joint(values: np.ndarray, names: Sequence[Hashable], maxit: int) -> Joint:
    """Fit (rows, variables) `values`, NaN where missing."""
    scaled = scale_columns(values, names)
    with single_threaded_blas():
        check_identified(scaled, names, _CURE)
        curvature = converged(scaled.sample(), names, maxit, _CURE)
    return Joint(scaled.restore(curvature.fit), scaled.scale, curvature)


def warn_of_two_values(values: np.ndarray, names: Sequence[Hashable]) -> None:
    pairs = zip(names, values.T, strict=True)
    if binary := [name for name, own in pairs if has_two_values(own) and np.isnan(own).any()]:
        warn(
            f"{listed(binary)} has gaps and only two values, but is treated as normal, which can "
            "bias estimates. fcs.mice and fcs.bayes_lm keep it to its two values."
        )
