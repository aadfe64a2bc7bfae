"""Tests that data are missing completely at random: Little's, and Jamshidian and Jalal's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

import fcs
from fcs.data.arguments import Seed, TableLike, as_generator, check_choice, check_count, check_share
from fcs.engine.capacity import check_memory
from fcs.errors import FcsTypeError, FcsValueError, names_keywords, warn
from fcs.missingness.inputs import (
    DataOrMids,
    is_mids,
    label_order,
    original_frame,
    read_measurements,
)
from fcs.missingness.patterns import md_pattern
from fcs.models.incomplete import Patterns, group_patterns, scale_columns, standardise, whitener
from fcs.models.normal_em import (
    PatternSample,
    expected_residuals,
    maximise,
    sample_of,
)
from fcs.threads import single_threaded_blas

if TYPE_CHECKING:
    from fcs.results.mids import Mids

Imputations: TypeAlias = "Mids | Sequence[TableLike] | Mapping[Any, TableLike]"
"""A `Mids`, or its completed tables."""

_MOST_ITERATIONS = 5000


class LittleTest(NamedTuple):
    """A χ² statistic, and the number of patterns with something observed."""

    statistic: float
    df: int
    p_value: float
    patterns: int

    def __repr__(self) -> str:
        return (
            f"Little's MCAR test: chi-squared({self.df}) = {self.statistic:.4g}, "
            f"p = {self.p_value:.3g}, {self.patterns} patterns"
        )


@names_keywords
def little_test(data: DataOrMids) -> LittleTest:
    """Test whether the observed means differ between patterns of missingness (Little 1988).

    The statistic sums, over patterns, the count times the squared Mahalanobis distance of the
    pattern's observed means from the overall ones. Mean and covariance are the normal model's
    maximum likelihood estimates, with divisor n. A small p-value speaks against MCAR; a large one
    does not establish it. Two-level and ordered columns count as their codes.
    """
    frame = original_frame(data)
    labels = list(frame.columns)
    values = read_measurements(frame, "little_test", codes=True)
    scaled = scale_columns(values[~np.isnan(values).all(axis=1)], labels)
    patterns = group_patterns(scaled.missing)
    with single_threaded_blas():
        fit = maximise(sample_of(scaled), labels, _MOST_ITERATIONS)
    if not fit.converged:
        warn(f"EM did not converge in {fit.iterations} iterations. Leave out the sparsest columns.")
    df = int(np.count_nonzero(~patterns.missing)) - len(labels)
    if df < 1:
        raise FcsValueError(
            "There is nothing to test: no column is observed in two patterns of missingness."
        )
    roots = np.sqrt(patterns.counts)
    means = PatternSample(
        np.ascontiguousarray(patterns.missing),
        patterns.counts,
        np.arange(len(roots) + 1),
        np.add.reduceat(scaled.scores[patterns.rows], patterns.starts) / roots[:, None],
        roots,
    )
    root = whitener(fit.covariance, labels)
    # A row filled with its conditional means lies as far out as its observed part does.
    filled, _, _ = expected_residuals(means, fit.mean, root @ root.T)
    statistic = float(np.square(filled @ root).sum())
    return LittleTest(statistic, df, float(chdtrc(df, statistic)), len(roots))


@dataclass(frozen=True, repr=False, eq=False)
class McarTest:
    """Statistics and p-values, one for each imputation; None for a test that was not run."""

    hawk_chisq: np.ndarray | None
    hawk_df: int | None
    hawk_p: np.ndarray | None
    ad_value: np.ndarray | None
    ad_p: np.ndarray | None
    alpha: float
    method: str
    md_pattern: pd.DataFrame  # of the rows that were used
    removed_rows: pd.Series

    def _verdict(self, p_values: np.ndarray) -> str:
        return (
            f"median p = {np.median(p_values):.3g}; below {self.alpha:g} in "
            f"{np.count_nonzero(p_values < self.alpha)} of {len(p_values)} imputations"
        )

    def __repr__(self) -> str:
        lines = [
            f"Jamshidian–Jalal MCAR test: {len(self.md_pattern) - 1} patterns, "
            f"{(~self.removed_rows).sum()} rows used, {self.removed_rows.sum()} removed"
        ]
        if self.hawk_chisq is not None and self.hawk_p is not None:
            lines.append(
                f"Hawkins (MCAR and normality): median chi-squared({self.hawk_df}) = "
                f"{np.median(self.hawk_chisq):.4g}, {self._verdict(self.hawk_p)}"
            )
        if self.ad_value is not None and self.ad_p is not None:
            lines.append(
                f"Anderson–Darling (MCAR alone): median T = {np.median(self.ad_value):.4g}, "
                f"{self._verdict(self.ad_p)}"
            )
        return "\n".join(lines)


def _large_patterns(missing: np.ndarray, min_n: int) -> Patterns:
    patterns = group_patterns(missing)
    large = patterns.counts > min_n
    rows = patterns.rows[np.repeat(large, patterns.counts)]
    if large.sum() < 2 or len(rows) <= large.sum() + missing.shape[1]:
        raise FcsValueError(
            f"mcar needs two patterns of missingness with more than min_n = {min_n} rows, and more "
            f"rows than patterns plus columns; it has {large.sum()} with {len(rows)} rows in all. "
            "Lower min_n, test fewer columns, or use little_test."
        )
    return Patterns(patterns.missing[large], patterns.counts[large], rows)


def _tables(imputed: Any) -> Iterable[Any]:
    if is_mids(imputed):
        return (imputed.complete(k) for k in range(1, imputed.m + 1))
    tables = list(imputed.values()) if isinstance(imputed, Mapping) else imputed
    if not isinstance(tables, list | tuple) or not tables:
        raise FcsTypeError("imputed must be a Mids or a list of completed DataFrames.")
    return tables


def _read_completed(imputed: Any, frame: pd.DataFrame, values: np.ndarray) -> Iterator[np.ndarray]:
    """Read each completed table, and check that it completes these data."""
    # Tables that went through a file may have lost their last digits.
    slack = 1e-6 * standardise(values).scale
    for k, given in enumerate(_tables(imputed), 1):
        table = original_frame(given)
        order = label_order(table.columns, frame.columns, f"Imputation {k}")
        if len(table) != len(frame):
            raise FcsValueError(f"Imputation {k} has {len(table)} rows, not {len(frame)}.")
        completed = read_measurements(table, "mcar")[:, order]
        wrong = (np.isnan(completed) | (np.abs(completed - values) > slack)).any(axis=0)
        if wrong.any():
            raise FcsValueError(
                f"In imputation {k}, column {frame.columns[wrong.argmax()]!r} has gaps or differs "
                "from the observed data. Give full imputations of the same rows in the same order."
            )
        yield completed


def _hawkins_distances(completed: np.ndarray, patterns: Patterns, labels: list[Any]) -> np.ndarray:
    """Hawkins' F statistic for each row's distance from its pattern's mean."""
    scores, counts = standardise(completed).scores[patterns.rows], patterns.counts
    df, p, sizes = len(scores) - len(counts), len(labels), np.repeat(counts, counts)
    means = np.add.reduceat(scores, patterns.starts) / counts[:, None]
    residuals = scores - np.repeat(means, counts, axis=0)
    white = residuals @ whitener(residuals.T @ residuals, labels)
    leverage = np.einsum("ij,ij->i", white, white) * sizes / (sizes - 1)
    return (df - p) / p * leverage / np.maximum(1 - leverage, 1e-15)


@names_keywords
def mcar(
    x: DataOrMids,
    imputed: "Imputations | None" = None,
    min_n: int = 6,
    method: str = "auto",
    replications: int = 10_000,
    use_chisq: int = 30,
    alpha: float = 0.05,
    seed: Seed = None,
) -> McarTest:
    """Test whether the covariance is the same in every pattern (Jamshidian and Jalal 2010).

    In each imputation, Hawkins' test asks whether every pattern's Mahalanobis distances follow
    their F distribution; it rejects if the data are not MCAR or not normal. The Anderson–Darling
    test asks only whether the patterns share one distribution. Its p-value comes from the
    statistic's limiting law, where R interpolates in a table of five points. Unlike R's, the test
    also runs when no pattern is removed.

    Parameters
    ----------
    x : DataFrame of numeric columns, or Mids
    imputed : Mids or list of completed frames
        By default `x` itself if it is a Mids, and otherwise ``mice(x, method="norm")``.
    min_n : patterns with this many rows or fewer are removed
    method : "hawkins", "nonparametric" or "auto"
        "auto" adds the Anderson–Darling test if any of Hawkins' p-values is below `alpha`.
    replications, use_chisq : patterns of fewer than `use_chisq` rows get a simulated p-value
    seed : for the default imputations and the simulation
    """
    check_choice("method", method, ["auto", "hawkins", "nonparametric"])
    check_count("min_n", min_n)
    check_count("replications", replications)
    check_memory(32 * int(replications), "mcar", "Lower replications.")
    check_count("use_chisq", use_chisq)
    check_share("alpha", alpha)
    frame, rng = original_frame(x), as_generator(seed)
    values = read_measurements(frame, "mcar")
    patterns = _large_patterns(np.isnan(values), min_n)
    if imputed is None and not is_mids(x):
        floats = pd.DataFrame(values, columns=frame.columns)  # So that no draw is rounded.
        imputed = fcs.mice(floats, method="norm", seed=int(rng.integers(2**31)), print_flag=False)
    labels, counts = list(frame.columns), patterns.counts
    tables = _read_completed(x if imputed is None else imputed, frame, values)
    distances = [_hawkins_distances(table, patterns, labels) for table in tables]

    hawk_chisq = hawk_df = hawk_p = ad_value = ad_p = None
    if method != "nonparametric":
        simulated = _simulate_neyman(set(counts[counts < use_chisq].tolist()), replications, rng)
        df = len(patterns.rows) - len(counts) - len(labels)
        log_p = [_neyman_log_p(fdtrc(len(labels), df, f), counts, simulated) for f in distances]
        hawk_chisq, hawk_df = -2 * np.sum(log_p, axis=1), 2 * len(counts)
        hawk_p = chdtrc(hawk_df, hawk_chisq)
    if hawk_p is None or (method == "auto" and (hawk_p < alpha).any()):
        ad_value, ad_p = np.transpose([anderson_darling(f, counts) for f in distances])
    removed = pd.Series(np.bincount(patterns.rows, minlength=len(frame)) == 0, frame.index)
    used = md_pattern(frame.take(patterns.rows))
    return McarTest(hawk_chisq, hawk_df, hawk_p, ad_value, ad_p, alpha, method, used, removed)


def _legendre(uniforms: np.ndarray) -> np.ndarray:
    """The orthonormal polynomials of degree 1 to 4 on [0, 1], along a new last axis."""
    return np.polynomial.legendre.legvander(2 * uniforms - 1, 4)[..., 1:] * np.sqrt([3, 5, 7, 9])


def _simulate_neyman(
    sizes: set[int], replications: int, rng: np.random.Generator
) -> dict[int, np.ndarray]:
    """Draw the null distribution of Neyman's statistic, sorted, for samples of each size."""
    sums, simulated = np.zeros((replications, 4)), {}
    for size in range(1, max(sizes, default=0) + 1):
        sums += _legendre(rng.random(replications))
        if size in sizes:
            simulated[size] = np.sort(np.square(sums).sum(axis=1) / size)
    return simulated


def _neyman_log_p(
    uniforms: np.ndarray, counts: np.ndarray, simulated: dict[int, np.ndarray]
) -> np.ndarray:
    """Log p-values of Neyman's fourth-order smooth test of uniformity, one for each group.

    The values come group after group, with the groups' sizes in `counts`. Groups of a size in
    `simulated` are referred to it, and the others to χ²(4).
    """
    sums = np.add.reduceat(_legendre(uniforms), np.cumsum(counts) - counts)
    statistics = np.square(sums).sum(axis=1) / counts
    log_p = np.log1p(statistics / 2) - statistics / 2
    for size, null in simulated.items():
        beyond = len(null) - np.searchsorted(null, statistics[counts == size])
        log_p[counts == size] = np.log((beyond + 1) / (len(null) + 1))
    return log_p


def _anderson_darling_variance(counts: np.ndarray) -> float:
    """Scholz and Stephens' equation 4, in their letters."""
    n, k, big_h = float(counts.sum()), len(counts), (1 / counts).sum()
    i = np.arange(1, n)
    harmonic = np.cumsum(1 / i)
    h = harmonic[-1]
    g = ((h - harmonic) / (n - i)).sum()
    cubic = [
        (4 * g - 6) * (k - 1) + (10 - 6 * g) * big_h,
        (2 * g - 4) * k**2 + 8 * h * k + (2 * g - 14 * h - 4) * big_h - 8 * h + 4 * g - 6,
        (6 * h + 2 * g - 2) * k**2 + (4 * h - 4 * g + 6) * k + (2 * h - 6) * big_h + 4 * h,
        (2 * h + 6) * k**2 - 4 * h * k,
    ]
    return float(np.polyval(cubic, n) / ((n - 1) * (n - 2) * (n - 3)))


def anderson_darling_tail(x: float, df: int) -> float:
    """P(Σⱼ χ²ⱼ(df) / (j(j+1)) > x), by inverting its characteristic function; at least 1e-12."""
    reach = df + 40 + 20 * np.sqrt(df)  # No probability that a float can hold lies beyond.
    step = np.pi / reach
    t = np.arange(step / 2, 500 / np.sqrt(df), step)
    product = -np.cos(np.pi / 2 * np.sqrt(1 + 8j * t)) / (2j * np.pi * t)
    phase = -df / 2 * np.unwrap(np.angle(product)) - t * np.clip(x, 0, reach)
    terms = np.abs(product) ** (-df / 2) * np.sin(phase) / t
    return float(np.clip(0.5 + step / np.pi * terms.sum(), 1e-12, 1))


def anderson_darling(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The k-sample Anderson–Darling statistic and its p-value (Scholz and Stephens 1987).

    The values come group after group, with the groups' sizes in `counts`.
    """
    n, df = len(values), len(counts) - 1
    order = np.argsort(values)
    groups = np.repeat(np.arange(len(counts)), counts)[order]
    # Σᵢ Mᵢ²/nᵢ, with Mᵢ the values of group i so far, rises by (2Mᵢ − 1)/nᵢ at each value.
    rank = np.empty(n)
    rank[np.argsort(groups, kind="stable")] = np.arange(1, n + 1)
    rank -= (np.cumsum(counts) - counts)[groups]
    squares = np.cumsum((2 * rank - 1) / counts[groups])
    below = np.flatnonzero(np.diff(values[order])) + 1
    ties = np.diff(below, prepend=0)
    terms = (squares[below - 1] * n / below - below) / (n - below)
    statistic = float(ties @ terms)
    stretch = np.sqrt(2 * df * (np.pi**2 / 3 - 3) / _anderson_darling_variance(counts))
    return statistic, anderson_darling_tail(df + (statistic - df) * stretch, df)
