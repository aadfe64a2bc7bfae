"""`em`: maximum likelihood for an incomplete multivariate normal sample."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import check_count
from fcs.data.column import LevelColumn, TimeColumn
from fcs.data.columns import read_columns
from fcs.engine.plan.arguments import label_index
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.inference.likelihood.formulas import check_terms, read_formula
from fcs.inference.likelihood.joint import fit_joint, warn_of_two_values
from fcs.inference.likelihood.records import own_frame
from fcs.inference.likelihood.regression import (
    Implied,
    auxiliaries,
    check_linear,
    implied_regression,
)
from fcs.inference.likelihood.variables import joint_variables
from fcs.inference.pooling.display import Displayed
from fcs.missingness.inputs import original_frame
from fcs.models.analysis.base import Fit
from fcs.signatures import names_keywords


class NormalEstimates(Displayed):
    """The result of `em`. Standard errors come from the observed information, on first use.

    Attributes
    ----------
    loglik
        The observed-data log-likelihood, constants included.
    nobs
        The rows in which anything is observed.
    iterations
        EM's steps; 0 where the pattern is monotone, which has a closed form.
    """

    def __init__(self, data: pd.DataFrame, maxit: int) -> None:
        self._data, self._maxit = data, maxit
        self._columns = read_columns(data)
        if times := [one.label for one in self._columns if isinstance(one, TimeColumn)]:
            raise FcsTypeError(f"{listed(times)} holds times. Make numbers of them, such as days.")
        values, self._names, self._sources = joint_variables(self._columns, len(data))
        if not self._names:
            raise FcsValueError("No column varies, so there is nothing to estimate.")
        self._index = label_index(self._names)
        if self._index.has_duplicates:
            twice = listed(self._index[self._index.duplicated()])
            raise FcsValueError(f"A level would be named {twice}, as a column is. Rename one.")
        self._joint = fit_joint(values, self._names, maxit)
        warn_of_two_values(values, self._names)
        self.loglik, self.nobs = self._joint.fit.log_likelihood, self._joint.nobs
        self.iterations = self._joint.fit.iterations

    @property
    def mean(self) -> pd.Series:
        origins = np.array([float(column.origin) for column in self._sources])
        return pd.Series(self._joint.fit.mean + origins, self._index, name="mean")

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance matrix, with divisor n."""
        return pd.DataFrame(self._joint.fit.covariance, self._index, self._index, copy=True)

    @property
    def corr(self) -> pd.DataFrame:
        spread = np.sqrt(self._joint.fit.covariance.diagonal())
        return self.cov / np.outer(spread, spread)

    @property
    def mean_se(self) -> pd.Series:
        curvature = self._joint.curvature
        roots = curvature.error_roots(curvature.of_means(np.diag(self._joint.scale)))
        return pd.Series(np.linalg.norm(roots, axis=1), self._index, name="std.error")

    @property
    def cov_se(self) -> pd.DataFrame:
        """The standard errors of `cov`. They rest on normality, so a dummy's are NaN."""
        curvature, units = self._joint.curvature, np.diag(self._joint.scale)
        errors = np.empty(units.shape)
        for j, unit in enumerate(units):
            roots = curvature.error_roots(curvature.of_covariances(units[j:], unit[None]))
            errors[j, j:] = errors[j:, j] = np.linalg.norm(roots, axis=1)
        dummies = [isinstance(column, LevelColumn) for column in self._sources]
        errors[dummies] = errors[:, dummies] = np.nan
        return pd.DataFrame(errors, self._index, self._index)

    @property
    def rate(self) -> float:
        """EM's rate of convergence, which is the largest fraction of missing information."""
        return self._joint.curvature.rate

    @names_keywords
    def summary(self, conf_int: bool = False, conf_level: float = 0.95) -> pd.DataFrame:
        """Return the means in the table of `Fit.summary`, with t tests against 0.

        The errors are `mean_se` with a small-sample correction, so a complete column's are those
        of the one-sample t test.
        """
        sample = self._joint.curvature.sample
        df = sample.counts @ ~sample.missing - 1.0
        variances = pd.DataFrame(np.diag(self.mean_se**2 * (1 + 1 / df)))
        means = Fit(None, self.mean, variances, np.inf, self.nobs, test_df=df)  # type: ignore[arg-type]
        return means.summary(conf_int, conf_level)

    @names_keywords
    def regression(self, formula: str) -> Fit:
        """Return the linear regression that the model implies, with t tests.

        Columns that `formula` does not name stay in the model as auxiliary variables. Where it
        transforms a column, the model is fitted anew with ``log(w)``, say, normal in place of w.
        Complete columns may enter in any way, and stay auxiliary too unless a term rises or falls
        with them. An incomplete one may enter as a single term of its own.
        """
        data = self._data
        parsed, outcome, y = read_formula(formula, data)
        check_terms(parsed, data)
        model = Implied(formula, parsed.fix([data]))
        check_linear(model.design, outcome, {one.label for one in self._columns if one.n_missing})
        places = {one.label: at for at, one in enumerate(self._sources) if not one.n_levels}
        plain = [*(term.column for term in parsed.terms), outcome.column]
        if all(label in places and not self._sources[places[label]].origin for label in plain):
            *x, last = (places[label] for label in plain)
            return implied_regression(model, self._joint, x, last)
        values = np.column_stack([y, model.design.matrix(data)[:, 1:]])
        used = set(outcome.columns).union(*(term.columns for term in parsed.terms))
        others, names = auxiliaries(self._columns, used, values)
        names = [outcome.text, *model.design.names[1:], *names]
        joint = fit_joint(np.hstack([values, others]), names, self._maxit)
        return implied_regression(model, joint, range(1, len(model.design.names)), 0)

    def _display(self) -> tuple[str, pd.DataFrame]:
        how = f"{self.iterations} EM iterations" if self.iterations else "closed form"
        heading = f"Multivariate normal: {self.nobs:,} rows, loglik {self.loglik:.8g}, {how}"
        return heading, pd.DataFrame({"mean": self.mean, "sd": np.sqrt(np.diag(self.cov))})


@names_keywords
def em(data: Any, *, maxit: int = 5000) -> NormalEstimates:
    """Fit a multivariate normal to incomplete data by maximum likelihood, assuming MAR.

    The algorithm is EM (Dempster, Laird and Rubin 1977) on rows grouped by pattern, or Anderson's
    (1957) closed form where the pattern is monotone. Complete categorical columns enter as
    dummies. Data that cannot identify the model, and failure to converge in `maxit` steps, are
    errors.
    """
    check_count("maxit", maxit)
    return NormalEstimates(own_frame(original_frame(data))[0], maxit)
