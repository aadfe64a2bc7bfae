"""Little's test that data are missing completely at random."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from fcs.errors import FcsValueError
from fcs.missingness.inputs import original_frame, read_measurements
from fcs.models.incomplete import group_patterns, standardise, whitener
from fcs.models.normal_em import Sample, expected_residuals, fit_normal
from fcs.signatures import names_keywords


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
def little_test(data: Any) -> LittleTest:
    """Test whether the observed means differ between patterns of missingness (Little 1988).

    The statistic sums, over patterns, the count times the squared Mahalanobis distance of the
    pattern's observed means from the overall ones. Mean and covariance are the normal model's
    maximum likelihood estimates, with divisor n. A small p-value speaks against MCAR; a large one
    does not establish it. Two-level and ordered columns count as their codes.
    """
    frame = original_frame(data)
    labels = list(frame.columns)
    values = read_measurements(frame, "little_test", codes=True)
    values = values[~np.isnan(values).all(axis=1)]
    missing, scores = np.isnan(values), standardise(values).scores
    patterns = group_patterns(missing)
    fit = fit_normal(np.where(missing, np.nan, scores), labels)
    df = int(np.count_nonzero(~patterns.missing)) - len(labels)
    if df < 1:
        raise FcsValueError(
            "There is nothing to test: no column is observed in two patterns of missingness."
        )
    roots = np.sqrt(patterns.counts)
    means = Sample(
        np.ascontiguousarray(patterns.missing),
        patterns.counts,
        np.arange(len(roots) + 1),
        np.add.reduceat(scores[patterns.rows], patterns.starts) / roots[:, None],
        roots,
    )
    root = whitener(fit.covariance, labels)
    # A row filled with its conditional means lies as far out as its observed part does.
    filled, _, _ = expected_residuals(means, fit.mean, root @ root.T)
    statistic = float(np.square(filled @ root).sum())
    return LittleTest(statistic, df, float(chdtrc(df, statistic)), len(roots))
