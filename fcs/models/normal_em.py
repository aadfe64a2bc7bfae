"""Maximum likelihood for an incomplete multivariate normal sample, by EM.

The algorithm is Dempster, Laird and Rubin's (1977), with its steps extrapolated where that raises
the likelihood. It works on standardised columns, so units do not matter, and through the precision
matrix, so a pattern costs the cube of its missing columns.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fcs.models.incomplete import (
    Patterns,
    Standardised,
    group_patterns,
    whitener,
)
from fcs.models.matrix_kernels import centre_observed, condition

_MEMORY = 10


class NormalFit(NamedTuple):
    """Estimates, in the units of their sample; the covariance has divisor n."""

    mean: np.ndarray
    covariance: np.ndarray
    log_likelihood: float
    iterations: int
    converged: bool


class PatternSample(NamedTuple):
    """Rows in order of pattern. A row's residual is ``rows[i] - weights[i] * mean``."""

    missing: np.ndarray  # (patterns, columns)
    counts: np.ndarray  # (patterns,) rows of data that each pattern stands for
    bounds: np.ndarray  # (patterns + 1,) into `rows`
    rows: np.ndarray  # (rows, columns), finite where missing
    weights: np.ndarray  # (rows,)


def patterns_by_size(missing: np.ndarray) -> Patterns:
    """Group rows, the patterns with fewest missing first: runs of equal loops are faster."""
    found = group_patterns(missing)
    sizes = found.missing.sum(axis=1, dtype=np.uint16)
    order = np.argsort(sizes, kind="stable")
    rows = found.rows[np.argsort(np.repeat(sizes, found.counts), kind="stable")]
    return Patterns(np.ascontiguousarray(found.missing[order]), found.counts[order], rows)


def condense(scores: np.ndarray, missing: np.ndarray) -> PatternSample:
    """Replace each large pattern by the few rows, from a QR, that have its sums and products."""
    patterns = patterns_by_size(missing)
    width = scores.shape[1] + 1
    table = np.column_stack([np.ones(len(scores)), scores])[patterns.rows]
    keep, sizes, starts = np.ones(len(table), bool), patterns.counts.copy(), patterns.starts
    for g in np.flatnonzero(sizes > 4 * width):
        start, stop = starts[g], starts[g] + sizes[g]
        table[start : start + width] = np.linalg.qr(table[start:stop], mode="r")
        keep[start + width : stop], sizes[g] = False, width
    table = table[keep]
    return PatternSample(
        patterns.missing,
        patterns.counts,
        np.append(0, np.cumsum(sizes)),
        np.ascontiguousarray(table[:, 1:]),
        table[:, 0].copy(),
    )


def sample_of(scaled: Standardised) -> PatternSample:
    """Condense the rows. Wholly missing ones hold no information and are skipped."""
    seen = ~scaled.missing.all(axis=1)
    rows = slice(None) if seen.all() else seen
    return condense(scaled.scores[rows], scaled.missing[rows])


def in_data_units(fit: NormalFit, scaled: Standardised) -> NormalFit:
    constant = (~scaled.missing).sum(axis=0) @ np.log(scaled.scale * np.sqrt(2 * np.pi))
    return fit._replace(
        mean=scaled.centre + scaled.scale * fit.mean,
        covariance=fit.covariance * np.outer(scaled.scale, scaled.scale),
        log_likelihood=float(fit.log_likelihood - constant),
    )


def expected_residuals(
    sample: PatternSample, mean: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The E step: the filled residuals, and `condition`'s two sums."""
    residuals = np.empty(sample.rows.shape)
    centre_observed(sample.missing, sample.bounds, sample.rows, sample.weights, mean, residuals)
    uncertainty = np.zeros_like(precision)
    gradients = residuals @ precision
    log_determinants = condition(
        precision, sample.missing, sample.counts, sample.bounds, residuals, gradients, uncertainty
    )
    return residuals, uncertainty + np.tril(uncertainty, -1).T, log_determinants


def em_step(
    sample: PatternSample, mean: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the change of mean, the next covariance, and the deviance less n·log|covariance|."""
    residuals, uncertainty, log_determinants = expected_residuals(sample, mean, precision)
    mass = sample.weights @ sample.weights
    products, shift = residuals.T @ residuals, sample.weights @ residuals / mass
    updated = (products + uncertainty - mass * np.outer(shift, shift)) / sample.counts.sum()
    return shift, (updated + updated.T) / 2, log_determinants + float(np.vdot(precision, products))


def _start(sample: PatternSample) -> tuple[np.ndarray, np.ndarray]:
    """Solve a monotone pattern by Anderson's (1957) chain of regressions; else guess."""
    p = sample.missing.shape[1]
    mean, covariance = np.zeros(p), np.eye(p)
    order = np.argsort(sample.missing.sum(axis=0), kind="stable")
    missing = sample.missing[:, order]
    if (missing[:, :-1] > missing[:, 1:]).any():
        return mean, covariance
    table = np.column_stack([sample.weights, sample.rows[:, order]])
    reach = np.repeat(p - missing.sum(axis=1), np.diff(sample.bounds))
    products, regressions = np.zeros((p + 1, p + 1)), []
    for j in range(p, 0, -1):
        products += table[reach == j].T @ table[reach == j]
        beta = np.linalg.lstsq(products[:j, :j], products[:j, j], rcond=None)[0]
        rss = max(products[j, j] - beta @ products[:j, j], 0.0)
        regressions.append((beta, rss / sample.counts[~missing[:, j - 1]].sum()))
    for j, (beta, variance) in enumerate(reversed(regressions)):
        mean[j] = beta[0] + beta[1:] @ mean[:j]
        covariance[j, :j] = covariance[:j, j] = covariance[:j, :j] @ beta[1:]
        covariance[j, j] = variance + covariance[j, :j] @ beta[1:]
    back = np.argsort(order)
    return mean[back], covariance[np.ix_(back, back)]


class _Iterate(NamedTuple):
    """A `point` and its `image` under EM, each a mean above a covariance: (1 + p, p)."""

    point: np.ndarray
    image: np.ndarray
    root: np.ndarray
    deviance: float

    def whitened(self, change: np.ndarray) -> np.ndarray:
        """Measure a change against the covariance itself, so that a collapse is not missed."""
        return np.append(change[0] @ self.root, self.root.T @ change[1:] @ self.root)


def _iterate(sample: PatternSample, point: np.ndarray, labels: Sequence[Hashable]) -> _Iterate:
    mean, covariance = point[0], point[1:]
    root = whitener(covariance, labels)
    shift, updated, deviance = em_step(sample, mean, root @ root.T)
    deviance += sample.counts.sum() * np.linalg.slogdet(covariance)[1]
    return _Iterate(point, np.vstack([mean + shift, updated]), root, deviance)


def _extrapolated(history: Sequence[_Iterate]) -> np.ndarray | None:
    """Mix the last images so that their steps cancel (Anderson 1965), if that leads not far."""
    last = history[-1]
    steps = np.array([last.whitened(one.image - one.point) for one in history])
    shares = np.linalg.lstsq((steps[-1] - steps[:-1]).T, steps[-1], rcond=1e-10)[0]
    point = last.image + sum(
        share * (one.image - last.image) for share, one in zip(shares, history, strict=False)
    )
    return point if np.linalg.norm(last.whitened(point - last.point)) < 0.5 else None


def maximise(
    sample: PatternSample, labels: Sequence[Hashable], max_iterations: int, tolerance: float = 1e-10
) -> NormalFit:
    """Run EM in the sample's own units. The log-likelihood lacks its constant."""
    history = deque([_iterate(sample, np.vstack(_start(sample)), labels)], _MEMORY)
    rounding = 1e-13 * sample.counts.sum() * len(labels)
    iterations = 0
    while True:
        last = history[-1]
        change = abs(last.whitened(last.image - last.point)).max()
        converged = change < tolerance + 1e-14 * np.square(last.root).sum()
        if converged or iterations == max_iterations:
            break
        jump = _extrapolated(history) if len(history) > 1 else None
        following = _iterate(sample, last.image if jump is None else jump, labels)
        if jump is not None and following.deviance > last.deviance + rounding:
            history.clear()  # EM's own step never lowers the likelihood.
            following = _iterate(sample, last.image, labels)
        history.append(following)
        iterations += 1
    return NormalFit(last.point[0], last.point[1:], -last.deviance / 2, iterations, bool(converged))
