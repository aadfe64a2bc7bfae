"""One chain of data augmentation, on standardised columns."""

import threading
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fcs.errors import FcsValueError
from fcs.inference.likelihood.augmentation_kernels import draw_gaps
from fcs.inference.likelihood.information import Curvature
from fcs.inference.likelihood.priors import JointPrior
from fcs.models.normal_em import Scaled, patterns_by_size

# A residual variance this far below its estimate means that the chain is falling into a pole.
_COLLAPSE = 1e7


class Chain(NamedTuple):
    cells: list[np.ndarray]  # Each variable's last imputations, in the order of the rows.
    sums: np.ndarray  # (iterations, 2, variables): of the imputations, and of their squares
    means: np.ndarray  # (draws, variables)
    covariances: np.ndarray  # (draws, variables, variables)


class Augmenter:
    """What the chains share. The complete variables must come first."""

    def __init__(self, scaled: Scaled, prior: JointPrior, start: Curvature) -> None:
        self.start, self.stop = start, threading.Event()
        n, p = scaled.scores.shape
        gappy = scaled.missing.any(axis=1)
        patterns = patterns_by_size(scaled.missing[gappy])
        self.missing = patterns.missing
        self.bounds = np.append(0, np.cumsum(patterns.counts))
        self.table = np.ascontiguousarray(scaled.scores[gappy][patterns.rows])
        back = np.argsort(patterns.rows)
        self.places = [back[own] for own in scaled.missing[gappy].T]
        whole = scaled.scores[~gappy]
        self.totals = whole.sum(axis=0) + prior.weights @ prior.rows
        self.products = whole.T @ whole + prior.rows.T @ prior.rows
        self.mass = n + prior.weights @ prior.weights
        # Bartlett's degrees of freedom, for each variable's regression on those before it.
        self.dfs = n + prior.df - np.arange(p)[::-1]
        if not len(prior.rows):
            complete = ~scaled.missing.any(axis=0)
            self.dfs += np.where(complete, p - complete.sum(), -complete.sum())
        if self.dfs.min() < 1:
            raise FcsValueError(
                f"{n} rows are too few for {p} variables. Give prior={{'ridge': {p}}}, or use "
                "fcs.mice."
            )

    def _parameters(self, table: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draw the mean, the precision and a root of the covariance, given a completed table."""
        average = (self.totals + np.ones(len(table)) @ table) / self.mass
        products = self.products + table.T @ table - self.mass * np.outer(average, average)
        root, failed = lapack.dpotrf(products, lower=True)
        noise = rng.standard_normal((len(root) + 1, len(root)))
        bartlett = np.tril(noise[1:])
        np.fill_diagonal(bartlett, np.sqrt(rng.chisquare(self.dfs)))
        whitening = bartlett @ lapack.dtrtri(root, lower=True)[0]
        if failed or not np.square(whitening @ self.start.loadings).sum() < _COLLAPSE * len(root):
            raise FcsValueError(
                "A chain drifted to a singular covariance: too few rows are complete for the "
                f"posterior to be proper. Give a prior, such as prior={{'ridge': {len(root)}}}."
            )
        loadings = lapack.dtrtri(whitening, lower=True)[0]
        return average + loadings @ noise[0] / np.sqrt(self.mass), whitening.T @ whitening, loadings

    def run(self, burn_in: int, draws: int, rng: np.random.Generator) -> Chain:
        table, p = self.table.copy(), self.table.shape[1]
        noise = np.empty(sum(map(len, self.places)))
        sums = np.zeros((burn_in + draws, 2, p))
        means, covariances = np.empty((draws, p)), np.empty((draws, p, p))
        mean, precision = self.start.fit.mean, self.start.root @ self.start.root.T
        for kept, moments in enumerate(sums, -burn_in):
            if self.stop.is_set():
                break
            rng.standard_normal(out=noise)
            draw_gaps(mean, precision, self.missing, self.bounds, noise, table, moments)
            mean, precision, loadings = self._parameters(table, rng)
            if kept >= 0:
                means[kept], covariances[kept] = mean, loadings @ loadings.T
        return Chain(
            [table[rows, j] for j, rows in enumerate(self.places)], sums, means, covariances
        )
