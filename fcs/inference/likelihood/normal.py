"""`em`: maximum likelihood for an incomplete multivariate normal sample.

Standard errors come from the observed information, and regressions from the delta method.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg

from fcs.data.arguments import TableLike, check_choice, check_count
from fcs.data.column import Column, LevelColumn, TimeColumn
from fcs.data.columns import read_columns
from fcs.engine.plan.arguments import label_index
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords, warn
from fcs.expressions import DesignSpec, Expression
from fcs.inference.likelihood.posterior import own_frame
from fcs.inference.likelihood.variables import (
    categorical_gaps,
    check_identified,
    check_terms,
    has_two_values,
    joint_variables,
    read_formula,
    redundant_columns,
)
from fcs.inference.pooling.display import Displayed
from fcs.missingness.inputs import original_frame
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.frame import ModelFrame
from fcs.models.incomplete import scale_columns, whitener
from fcs.models.normal_em import (
    NormalFit,
    PatternSample,
    em_step,
    expected_residuals,
    in_data_units,
    maximise,
    sample_of,
)
from fcs.results.mids import Mids
from fcs.threads import single_threaded_blas

_CURE = "Leave out such a column, or use fcs.mice."
_MANY_ITERATIONS = 30
_MOST_VARIABLES = 100
_CELLS = 2**21  # Of a block of rows times p².
_LANCZOS_STEPS = 60


class ObservedInformation:
    """The likelihood of `sample` around its maximum `fit`, both in standardised units.

    Standard errors and EM's rate are worked out in coordinates where complete data would have
    information n·I, so neither units nor correlations cost digits. With LLᵀ the estimated
    covariance, a point is mean + La and L(I + A)Lᵀ; its coordinates are a, then the upper triangle
    of A with the diagonal divided by √2.
    """

    def __init__(self, sample: PatternSample, fit: NormalFit, names: Sequence[Hashable]) -> None:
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
        return scipy.linalg.solve_triangular(self.cholesky, gradients.T, lower=True).T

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
    def cholesky(self) -> np.ndarray:
        if len(self.names) > _MOST_VARIABLES:
            raise FcsValueError(
                f"Standard errors are computed for at most {_MOST_VARIABLES} variables, not "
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
        unseen = np.argsort(~missing, axis=1, kind="stable")[:, :size]
        real = np.take_along_axis(missing, unseen, axis=1)[:, None]
        basis = np.linalg.qr(self.root[unseen].transpose(0, 2, 1))[0] * real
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


class JointNormal(NamedTuple):
    """`fit` is in the data's units, and `information` in units of `scale`."""

    fit: NormalFit
    scale: np.ndarray
    information: ObservedInformation

    @property
    def nobs(self) -> int:
        return int(self.information.sample.counts.sum())


def run_em(
    sample: PatternSample,
    names: Sequence[Hashable],
    maxit: int,
    cure: str,
    tolerance: float = 1e-10,
) -> ObservedInformation:
    """Maximise the likelihood, or raise an error that says why not and ends with `cure`."""
    try:
        fit = maximise(sample, names, maxit, tolerance)
    except FcsValueError as singular:
        raise FcsValueError(f"{str(singular).removesuffix('Leave it out.')}{cure}") from None
    information = ObservedInformation(sample, fit, names)
    # Extrapolation can settle on a ridge or a saddle, where EM's rate is 1 or more.
    if not fit.converged or (fit.iterations > _MANY_ITERATIONS and information.rate > 1 - 1e-6):
        raise FcsValueError(
            f"EM did not converge in {fit.iterations} iterations: the data say almost nothing "
            f"about some sparse column, or the likelihood has no maximum. {cure}"
        )
    return information


def _fit_joint(values: np.ndarray, names: Sequence[Hashable], maxit: int) -> JointNormal:
    """Fit (rows, variables) `values`, NaN where missing."""
    scaled = scale_columns(values, names)
    with single_threaded_blas():
        check_identified(scaled, names, _CURE)
        information = run_em(sample_of(scaled), names, maxit, _CURE)
    return JointNormal(in_data_units(information.fit, scaled), scaled.scale, information)


def _warn_of_two_values(values: np.ndarray, names: Sequence[Hashable]) -> None:
    pairs = zip(names, values.T, strict=True)
    if binary := [name for name, own in pairs if has_two_values(own) and np.isnan(own).any()]:
        warn(
            f"{listed(binary)} has gaps and only two values, but is treated as normal, which can "
            "bias estimates. fcs.mice and fcs.bayes_lm keep it to its two values."
        )


class ImpliedRegression(Analysis):
    """The model of a `Fit` that comes from `fcs.em`. It predicts, but fits nothing itself."""

    name = "em"

    def __init__(self, formula: str, design: DesignSpec) -> None:
        super().__init__(formula)
        self.design = design

    def fit_frame(self, frame: ModelFrame) -> Fit:
        raise FcsTypeError(f"Use fcs.em(data).regression({self.formula!r}).")

    def predict(self, fit: Fit, newdata: pd.DataFrame, type: str) -> pd.DataFrame:
        check_choice("type", type, ("link", "response"))
        centre, beta, root = fit.extras["_centred"]
        x = self.design.matrix(self.check_table(newdata)) - centre
        errors = np.linalg.norm(x @ root, axis=1)
        return pd.DataFrame({"fit": x @ beta, "se.fit": errors}, newdata.index)


def _check_linear(design: DesignSpec, outcome: Expression, incomplete: set[Hashable]) -> None:
    """Refuse terms that cannot be jointly normal: each incomplete column gives one variable."""
    if not design.intercept:
        raise FcsValueError("The regression of a joint normal model has an intercept. Keep it.")
    taken = incomplete.intersection(outcome.columns)
    if len(taken) > 1:
        raise FcsValueError(
            f"The outcome {outcome.text!r} joins several columns with gaps, so it would lose the "
            "rows that have only some of them. Use fcs.data_augmentation or fcs.mice."
        )
    for term in design.terms:
        if not (own := incomplete.intersection(term.columns)):
            continue
        variable = design.variables[term.variables[0].text]
        if len(term.variables) == 1 and variable.kind != "numeric":
            raise categorical_gaps(term.label)
        if len(term.columns) > 1 or len(design.term_names[term.label]) > 1 or own & taken:
            raise FcsValueError(
                f"The term {term.label!r} makes the model nonlinear in {own.pop()!r}, which has "
                "gaps, so a joint normal model would be biased. Use fcs.bayes_lm, or fcs.mice "
                "with substantive=."
            )
        taken |= own


def _is_replaced(column: Column, values: np.ndarray) -> bool:
    """Whether one of the (rows, variables) `values` rises or falls strictly with the column."""
    order = np.argsort(column.values)
    signs, rises = np.sign(np.diff(values[order], axis=0)), np.diff(column.values[order]) > 0
    return any((signs == way * rises[:, None]).all(axis=0).any() for way in (1, -1))


def _auxiliaries(
    columns: Sequence[Column], used: set[Hashable], values: np.ndarray
) -> tuple[np.ndarray, list[Hashable]]:
    """Return the variables to model beside a regression's own `values`, and their names.

    A complete column may explain missingness although the regression has `used` it, as the
    baseline does in ``I(after - before)``. It stays, unless the regression's variables replace it.
    """
    whole = values[:, ~np.isnan(values).any(axis=0)]
    others = [one for one in columns if one.label not in used]
    lost = [one for one in columns if one.label in used and not one.n_missing]
    lost = [one for one in lost if one.n_levels or not _is_replaced(one, whole)]
    found, names, _ = joint_variables([*others, *lost], len(values))
    is_complete, keep = ~np.isnan(found).any(axis=0), np.ones(len(names), bool)
    complete = np.hstack([whole, found[:, is_complete]])
    keep[is_complete] = ~redundant_columns(complete)[whole.shape[1] :]
    return found[:, keep], list(compress(names, keep))


def _implied_regression(
    model: ImpliedRegression, joint: JointNormal, x: Sequence[int], y: int
) -> Fit:
    """Regress the variable at `y` on those at `x`; the others are auxiliary."""
    information, scale, x = joint.information, joint.scale, list(x)
    covariance = information.fit.covariance
    inverse = np.zeros((len(x), len(scale)))
    inverse[:, x] = np.linalg.inv(covariance[np.ix_(x, x)])
    slopes = inverse @ covariance[y]
    residual = np.zeros((1, len(scale)))
    residual[0, y], residual[0, x] = 1.0, -slopes
    _ = information.cholesky  # It refuses a model too wide, before gradients are built.
    gradients = [information.of_means(residual), information.of_covariances(inverse, residual)]
    units = scale[y] / np.append(1.0, scale[x])
    triangle = np.linalg.qr(information.error_roots(np.vstack(gradients)).T, mode="r")
    df = information.small_sample_df(np.vstack(gradients), x, y)
    # As least squares does, allow for the coefficients that the residual variance has lost.
    root = np.transpose(triangle) * units[:, None] * np.sqrt(1 + len(units) / df)
    centre = np.append(0.0, joint.fit.mean[x])
    beta = np.append(joint.fit.mean[y], slopes * units[1:])
    uncentre = np.eye(len(beta))
    uncentre[0] -= centre
    variance = float(residual[0] @ covariance[y])
    return Fit.from_arrays(
        model,
        model.design.names,
        uncentre @ beta,
        (uncentre @ root) @ (uncentre @ root).T,
        df_resid=joint.nobs - len(beta),
        nobs=joint.nobs,
        test_df=df,
        nuisance={"sigma2": variance * scale[y] ** 2},
        extras={
            "sigma": float(np.sqrt(variance) * scale[y]),
            "r_squared": float(1 - variance / covariance[y, y]),
            "_centred": (centre, beta, root),
        },
    )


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
        self._joint = _fit_joint(values, self._names, maxit)
        _warn_of_two_values(values, self._names)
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
        information = self._joint.information
        roots = information.error_roots(information.of_means(np.diag(self._joint.scale)))
        return pd.Series(np.linalg.norm(roots, axis=1), self._index, name="std.error")

    @property
    def cov_se(self) -> pd.DataFrame:
        """The standard errors of `cov`. They rest on normality, so a dummy's are NaN."""
        information, units = self._joint.information, np.diag(self._joint.scale)
        errors = np.empty(units.shape)
        for j, unit in enumerate(units):
            roots = information.error_roots(information.of_covariances(units[j:], unit[None]))
            errors[j, j:] = errors[j:, j] = np.linalg.norm(roots, axis=1)
        dummies = [isinstance(column, LevelColumn) for column in self._sources]
        errors[dummies] = errors[:, dummies] = np.nan
        return pd.DataFrame(errors, self._index, self._index)

    @property
    def rate(self) -> float:
        """EM's rate of convergence, which is the largest fraction of missing information."""
        return self._joint.information.rate

    @names_keywords
    def summary(self, conf_int: bool = False, conf_level: float = 0.95) -> pd.DataFrame:
        """Return the means in the table of `Fit.summary`, with t tests against 0.

        The errors are `mean_se` with a small-sample correction, so a complete column's are those
        of the one-sample t test.
        """
        sample = self._joint.information.sample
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
        model = ImpliedRegression(formula, parsed.fix([data]))
        _check_linear(model.design, outcome, {one.label for one in self._columns if one.n_missing})
        places = {one.label: at for at, one in enumerate(self._sources) if not one.n_levels}
        plain = [*(term.column for term in parsed.terms), outcome.column]
        if all(label in places and not self._sources[places[label]].origin for label in plain):
            *x, last = (places[label] for label in plain)
            return _implied_regression(model, self._joint, x, last)
        values = np.column_stack([y, model.design.matrix(data)[:, 1:]])
        used = set(outcome.columns).union(*(term.columns for term in parsed.terms))
        others, names = _auxiliaries(self._columns, used, values)
        names = [outcome.text, *model.design.names[1:], *names]
        joint = _fit_joint(np.hstack([values, others]), names, self._maxit)
        return _implied_regression(model, joint, range(1, len(model.design.names)), 0)

    def _display(self) -> tuple[str, pd.DataFrame]:
        how = f"{self.iterations} EM iterations" if self.iterations else "closed form"
        heading = f"Multivariate normal: {self.nobs:,} rows, loglik {self.loglik:.8g}, {how}"
        return heading, pd.DataFrame({"mean": self.mean, "sd": np.sqrt(np.diag(self.cov))})


@names_keywords
def em(data: TableLike | pd.Series | Mids, *, maxit: int = 5000) -> NormalEstimates:
    """Fit a multivariate normal to incomplete data by maximum likelihood, assuming MAR.

    The algorithm is EM (Dempster, Laird and Rubin 1977) on rows grouped by pattern, or Anderson's
    (1957) closed form where the pattern is monotone. Complete categorical columns enter as
    dummies. Data that cannot identify the model, and failure to converge in `maxit` steps, are
    errors.
    """
    check_count("maxit", maxit)
    return NormalEstimates(own_frame(original_frame(data))[0], maxit)
