"""Complete-data degrees of freedom that differ by term, as they do when rows are clustered."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from fcs.models.analysis.least_squares import Whitened

_MANY_CLUSTERS = 500
_MOST_BLOCK_CELLS = 1_000_000
_FULL_LEVERAGE = 1 - 1e-6


class JointDf(NamedTuple):
    """The denominator df of a Wald test, and the factor by which its covariance is inflated."""

    df: float
    inflation: float = 1.0


def harmonic_mean(df: Any) -> np.ndarray:
    """Average over the first axis. 2/df is a variance's relative variance, and those add up."""
    with np.errstate(divide="ignore"):
        return 1 / np.mean(1 / np.asarray(df, float), axis=0)


class TermDf(ABC):
    """The degrees of freedom of k estimates, and of what is derived from them."""

    @abstractmethod
    def values(self) -> np.ndarray:
        """Return the (k,) degrees of freedom."""

    @abstractmethod
    def take(self, positions: np.ndarray) -> Self:
        """Keep the estimates at `positions`."""

    @abstractmethod
    def combine(self, weights: np.ndarray) -> Self:
        """Pass to the c linear combinations with these (c, k) `weights`."""

    @abstractmethod
    def joint(self) -> JointDf:
        """Return what a test of all k together needs."""


@dataclass(frozen=True, eq=False)
class ListedDf(TermDf):
    """A number for each term. A combination gets the least among the terms in it."""

    df: np.ndarray

    def values(self) -> np.ndarray:
        return self.df

    def take(self, positions: np.ndarray) -> Self:
        return replace(self, df=self.df[positions])

    def combine(self, weights: np.ndarray) -> Self:
        return replace(self, df=np.where(weights != 0, self.df, np.inf).min(axis=1))

    def joint(self) -> JointDf:
        return JointDf(float(self.df.min()))


class SandwichDf(ListedDf):
    """For a clustered sandwich, which estimates the covariances as roughly as the variances."""

    def joint(self) -> JointDf:
        """Refer the statistic to Hotelling's T², as Tipton and Pustejovsky (2015) do."""
        lost = len(self.df) - 1
        df = max(float(harmonic_mean(self.df)) - lost, 1.0)
        return JointDf(df, 1 + lost / df)


@dataclass(frozen=True, eq=False)
class SatterthwaiteDf(TermDf):
    """Satterthwaite's (1946), as lmerTest applies them to mixed models.

    The estimates' covariance is root·rootᵀ, for the (k, r) `root`. Each of the (s, r, r) `shifts`
    is its change, as root·shift·rootᵀ, over one standard error in one of s independent
    directions of the variance parameters.
    """

    root: np.ndarray
    shifts: np.ndarray

    def values(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            unit = self.root / np.linalg.norm(self.root, axis=1, keepdims=True)
        relative = ((unit @ self.shifts) * unit).sum(axis=2)
        return np.maximum(2 / (relative**2).sum(axis=0), 1)

    def take(self, positions: np.ndarray) -> Self:
        return replace(self, root=self.root[positions])

    def combine(self, weights: np.ndarray) -> Self:
        return replace(self, root=weights @ self.root)

    def joint(self) -> JointDf:
        """Match the mean of a sum of independent squared t statistics (Fai and Cornelius 1996)."""
        df = replace(self, root=np.linalg.svd(self.root, full_matrices=False)[2]).values()
        return JointDf(float(df.min() if df.min() <= 2 else 2 + harmonic_mean(df - 2)))


def cluster_df(x: np.ndarray, cluster: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return Bell and McCaffrey's (2002) degrees of freedom for each column of the design `x`.

    They depend only on how the (n, p) design and its working `weights` are spread over the
    clusters: G − 2 for two equal arms, and fewer where a few clusters hold most of a term's
    information. A very large design gets G − 1, and so does an aliased column.
    """
    codes = pd.factorize(cluster)[0]
    sizes, p = np.bincount(codes), x.shape[1]
    df = np.full(p, max(len(sizes) - 1.0, 1.0))
    if len(sizes) > _MANY_CLUSTERS or len(sizes) * p**2 > _MOST_BLOCK_CELLS or not x.any():
        return df
    order = np.argsort(codes, kind="stable")
    names = ["(Intercept)" if (x[:, 0] == 1).all() else "", *[""] * (p - 1)]
    weights = np.ones(len(x)) if weights is None else weights[order] / weights.mean()
    design = Whitened(x[order].astype(float), names, weights)
    q = design.x * np.sqrt(weights / len(x))[:, None]
    blocks = np.array([part.T @ part for part in np.split(q, np.cumsum(sizes)[:-1])])
    contrasts = design.back / np.linalg.norm(design.back, axis=1, keepdims=True)
    df[design.kept] = np.clip(_bell_mccaffrey(blocks, contrasts), 1, df[0])
    return df


def _bell_mccaffrey(blocks: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Return tr(P)²/tr(P²), P being the covariance of the clusters' adjusted scores.

    The (G, r, r) information `blocks` add up to I. For each of the (k, r) `contrasts`,
    P = diag(own) − shared·sharedᵀ.
    """
    leverage, axes = np.linalg.eigh(blocks)
    spare = np.where(leverage < _FULL_LEVERAGE, 1 - leverage, np.inf)
    adjusted = contrasts @ axes / np.sqrt(spare)[:, None]
    own = (adjusted**2 * leverage[:, None]).sum(axis=2).T
    shared = ((adjusted * leverage[:, None]) @ axes.transpose(0, 2, 1)).transpose(1, 0, 2)
    lengths = (shared**2).sum(axis=2)
    narrow = shared if shared.shape[1] < shared.shape[2] else shared.transpose(0, 2, 1)
    squares = ((narrow @ narrow.transpose(0, 2, 1)) ** 2).sum(axis=(1, 2))
    squares += (own * (own - 2 * lengths)).sum(axis=1)
    return (own - lengths).sum(axis=1) ** 2 / np.maximum(squares, 1e-20)


def df_without_intercept(
    x: np.ndarray, cluster: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return `cluster_df` where a baseline hazard or thresholds stand for the intercept.

    For a Cox model, pass the rows of the events: its information lies in those.
    """
    return cluster_df(np.column_stack([np.ones(len(x)), x]), cluster, weights)[1:]
