"""The curvature of the observed-data likelihood: standard errors, and EM's rate of convergence.

Both are worked out in coordinates where complete data would have information n·I, so neither units
nor correlations cost digits. With LLᵀ the estimated covariance, a point is mean + La and
L(I + A)Lᵀ; its coordinates are a, then the upper triangle of A with the diagonal divided by √2.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import scipy.linalg

from fcs.errors import FcsValueError
from fcs.models.incomplete import whitener
from fcs.models.normal_em import NormalFit, Sample, em_step, expected_residuals
from fcs.threads import single_threaded_blas

MAX_VARIABLES = 100
_CELLS = 2**21  # Of a block of rows times p².
_LANCZOS_STEPS = 60


class Curvature:
    """The likelihood of `sample` around its maximum `fit`, both in standardised units."""

    def __init__(self, sample: Sample, fit: NormalFit, names: Sequence[Hashable]) -> None:
        self.sample, self.fit, self.names = sample, fit, names
        self.root = whitener(fit.covariance, names)
        self.loadings = np.linalg.inv(self.root).T
        self.upper = np.triu_indices(len(names))
        self.factors = np.where(self.upper[0] == self.upper[1], np.sqrt(0.5), 1.0)

    def of_means(self, left: np.ndarray) -> np.ndarray:
        """Return the gradient of ``left[k] @ mean`` for each k."""
        return np.hstack([left @ self.loadings, np.zeros((len(left), len(self.factors)))])

    def of_covariances(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the gradient of ``left[k] @ covariance @ right[k]`` for each k."""
        (i, j), u, v = self.upper, left @ self.loadings, right @ self.loadings
        return np.hstack([0 * u, (u[:, i] * v[:, j] + u[:, j] * v[:, i]) * self.factors])

    def error_roots(self, gradients: np.ndarray) -> np.ndarray:
        """Return R with RRᵀ the covariance, by the delta method, of functions with `gradients`."""
        return scipy.linalg.solve_triangular(self.information_root, gradients.T, lower=True).T

    def small_sample_df(self, gradients: np.ndarray, x: Sequence[int], y: int) -> float:
        """The degrees of freedom of a regression, whose coefficients have `gradients`.

        Its rows are as many complete ones as would give the worst-hit coefficient its precision,
        but at least those that are complete, and at most those in which `y` is observed.
        """
        variances = np.square(self.error_roots(gradients)).sum(axis=1)
        equivalent = (np.square(gradients).sum(axis=1) / variances).min()
        missing, counts = self.sample.missing, self.sample.counts
        least, most = (counts[~missing[:, own].any(axis=1)].sum() for own in ([*x, y], [y]))
        return float(max(np.clip(equivalent, least, most) - len(gradients), 1))

    @cached_property
    def information_root(self) -> np.ndarray:
        if len(self.names) > MAX_VARIABLES:
            raise FcsValueError(
                f"Standard errors are computed for at most {MAX_VARIABLES} variables, not "
                f"{len(self.names)}. Give fcs.em fewer columns, or use fcs.mice."
            )
        with single_threaded_blas():
            root, failed = scipy.linalg.lapack.dpotrf(self._information(), lower=True)
        if failed or root.diagonal().min() ** 2 < 1e-7:
            raise FcsValueError(
                "The likelihood has no single maximum at the estimates: some columns are seen "
                "together in too few rows. Leave out the sparsest."
            )
        return root

    def _projectors(self, missing: np.ndarray) -> np.ndarray:
        """Return each pattern's inverse covariance of what it observes, in our coordinates."""
        size = missing.sum(axis=1).max()
        gaps = np.argsort(~missing, axis=1, kind="stable")[:, :size]
        real = np.take_along_axis(missing, gaps, axis=1)[:, None]
        basis = np.linalg.qr(self.root[gaps].transpose(0, 2, 1))[0] * real
        return np.eye(len(self.root)) - basis @ basis.transpose(0, 2, 1)

    def _pattern_sums(self) -> np.ndarray:
        """Sum, over patterns, K ⊗ (n, Σu, Σuuᵀ − nK/2) for projector K and whitened rows u."""
        sample, (i, j), p = self.sample, self.upper, len(self.root)
        white = expected_residuals(sample, self.fit.mean, self.root @ self.root.T)[0] @ self.root
        cuts = np.searchsorted(sample.bounds, np.arange(0, len(white), max(_CELLS // p**2, 1)))
        cuts = np.unique([*cuts, len(sample.counts)])
        sums = np.zeros((len(i), 1 + p + len(i)))
        for first, last in pairwise(cuts):
            rows = slice(sample.bounds[first], sample.bounds[last])
            starts, counts = sample.bounds[first:last] - rows.start, sample.counts[first:last, None]
            u, inverse = white[rows], self._projectors(sample.missing[first:last])[:, i, j]
            linear = np.add.reduceat(u * sample.weights[rows, None], starts)
            square = np.add.reduceat(u[:, i] * u[:, j], starts) - counts * inverse / 2
            sums += inverse.T @ np.hstack([counts, linear, square])
        return sums

    def _information(self) -> np.ndarray:
        """Minus the Hessian. Expected information would be wrong unless the data are MCAR."""
        (i, j), p, f = self.upper, len(self.root), self.factors
        at = np.empty((p, p), int)
        at[i, j] = at[j, i] = np.arange(len(i))
        counts, linear, square = np.split(self._pattern_sums(), [1, 1 + p], axis=1)
        information = np.empty((p + len(i), p + len(i)))
        information[:p, :p] = counts[at, 0]
        information[:p, p:] = (linear[at[:, i], j] + linear[at[:, j], i]) * f
        information[p:, :p] = information[:p, p:].T
        for row, (a, b) in enumerate(zip(at[i], at[j], strict=True)):
            four = square[a[i], b[j]] + square[a[j], b[i]] + square[b[i], a[j]] + square[b[j], a[i]]
            information[p + row, p:] = four * f * f[row]
        return information

    def _em_map(self, point: np.ndarray) -> np.ndarray:
        p = len(self.root)
        change = np.zeros((p, p))
        change[self.upper] = point[p:] * self.factors
        precision = self.root @ np.linalg.solve(np.eye(p) + change + change.T, self.root.T)
        mean = self.fit.mean + self.loadings @ point[:p]
        shift, covariance, _ = em_step(self.sample, mean, precision)
        white = self.root.T @ covariance @ self.root
        return np.append(point[:p] + shift @ self.root, white[self.upper] * self.factors)

    @cached_property
    def rate(self) -> float:
        """The largest fraction of missing information, by Lanczos's method on EM's Jacobian.

        Watching EM's own steps would miss a slow direction in which it happened to start right.
        """
        if not self.sample.missing.any():
            return 0.0
        size, step = len(self.root) + len(self.factors), 1e-4
        vector = np.random.default_rng(0).standard_normal(size)
        basis, images = np.empty((0, size)), np.empty((0, size))
        with single_threaded_blas():
            centre = self._em_map(np.zeros(size))
            for taken in range(1, min(size, _LANCZOS_STEPS) + 1):
                basis = np.vstack([basis, vector / np.linalg.norm(vector)])
                images = np.vstack([images, (self._em_map(step * basis[-1]) - centre) / step])
                roots, vectors = np.linalg.eigh(basis @ images.T)
                vector = images[-1] - basis @ images[-1] @ basis
                vector -= basis @ vector @ basis
                length = np.linalg.norm(vector)
                is_found = taken >= 12 and length * abs(vectors[-1, -1]) < 0.02 * (1 - roots[-1])
                if is_found or length < 1e-9:
                    break
        return float(np.clip(roots[-1], 0, 1))
