"""Maximum likelihood for an incomplete multivariate normal sample, by EM.

The algorithm is Dempster, Laird and Rubin's (1977). It works on standardised columns, so units do
not matter, and through the precision matrix, so a pattern costs the cube of its missing columns.
"""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fcs.errors import FcsValueError, listed, warn
from fcs.missingness.normal_kernels import centre_observed, condition
from fcs.missingness.patterns import group_patterns
from fcs.missingness.scaling import standardise, whitener
from fcs.threads import single_threaded_blas


class NormalFit(NamedTuple):
    """Estimates in the data's units; the covariance has divisor n."""

    mean: np.ndarray
    covariance: np.ndarray
    log_likelihood: float
    iterations: int
    converged: bool


class Sample(NamedTuple):
    """Rows in order of pattern. A row's residual is ``rows[i] - weights[i] * mean``."""

    missing: np.ndarray  # (patterns, columns)
    counts: np.ndarray  # (patterns,) rows of data that each pattern stands for
    bounds: np.ndarray  # (patterns + 1,) into `rows`
    rows: np.ndarray  # (rows, columns), finite where missing
    weights: np.ndarray  # (rows,)


def _condense(scores: np.ndarray, missing: np.ndarray) -> Sample:
    """Replace each large pattern by the few rows, from a QR, that have its sums and products."""
    patterns = group_patterns(missing)
    width = scores.shape[1] + 1
    table = np.column_stack([np.ones(len(scores)), scores])[patterns.rows]
    keep, sizes, starts = np.ones(len(table), bool), patterns.counts.copy(), patterns.starts
    for g in np.flatnonzero(sizes > 4 * width):
        start, stop = starts[g], starts[g] + sizes[g]
        table[start : start + width] = np.linalg.qr(table[start:stop], mode="r")
        keep[start + width : stop], sizes[g] = False, width
    table = table[keep]
    return Sample(
        np.ascontiguousarray(patterns.missing),
        patterns.counts,
        np.append(0, np.cumsum(sizes)),
        np.ascontiguousarray(table[:, 1:]),
        table[:, 0].copy(),
    )


def expected_residuals(
    sample: Sample, mean: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The E step: the filled residuals, and `condition`'s two sums."""
    residuals = np.empty(sample.rows.shape)
    centre_observed(sample.missing, sample.bounds, sample.rows, sample.weights, mean, residuals)
    uncertainty = np.zeros_like(precision)
    pulls = residuals @ precision
    log_determinants = condition(
        precision, sample.missing, sample.counts, sample.bounds, residuals, pulls, uncertainty
    )
    return residuals, uncertainty, log_determinants


def _iterate(
    sample: Sample, labels: Sequence[Hashable], max_iterations: int, tolerance: float
) -> NormalFit:
    n, p = sample.counts.sum(), len(labels)
    mean, covariance = np.zeros(p), np.eye(p)
    iterations = 0
    while True:
        root = whitener(covariance, labels)
        precision = root @ root.T
        residuals, uncertainty, log_determinants = expected_residuals(sample, mean, precision)
        products, shift = residuals.T @ residuals, sample.weights @ residuals / n
        updated = (products + uncertainty) / n - np.outer(shift, shift)
        # Changes are measured against the covariance itself, so that a collapse is not missed.
        change = max(abs(shift @ root).max(), abs(root.T @ (updated - covariance) @ root).max())
        converged = change < tolerance + 1e-14 * np.trace(precision)
        if converged or iterations == max_iterations:
            break
        mean, covariance, iterations = mean + shift, (updated + updated.T) / 2, iterations + 1
    deviance = (
        n * np.linalg.slogdet(covariance)[1] + log_determinants + np.vdot(precision, products)
    )
    return NormalFit(mean, covariance, -deviance / 2, iterations, bool(converged))


def fit_normal(
    values: np.ndarray,
    labels: Sequence[Hashable],
    max_iterations: int = 5000,
    tolerance: float = 1e-10,
) -> NormalFit:
    """Estimate mean and covariance from `values`, (rows, columns) with NaN for missing.

    `labels` name the columns in errors. Wholly missing rows hold no information and are skipped.
    """
    values = values[~np.isnan(values).all(axis=1)]
    missing = np.isnan(values)
    scores, centre, scale = standardise(values)
    if not scale.all():
        flat = listed(compress(labels, scale == 0))
        raise FcsValueError(f"Fewer than two distinct values are seen in {flat}. Leave it out.")
    with single_threaded_blas():
        fit = _iterate(_condense(scores, missing), labels, max_iterations, tolerance)
    if not fit.converged:
        warn(f"EM did not converge in {max_iterations} iterations. Leave out the sparsest columns.")
    constant = (~missing).sum(axis=0) @ np.log(scale * np.sqrt(2 * np.pi))
    return fit._replace(
        mean=centre + scale * fit.mean,
        covariance=fit.covariance * np.outer(scale, scale),
        log_likelihood=float(fit.log_likelihood - constant),
    )
