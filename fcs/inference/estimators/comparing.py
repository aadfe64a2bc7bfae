"""One analysis under each way of dealing with missing values."""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fcs.data.arguments import Seed, check_choice, check_count, check_level
from fcs.data.column import Column, DecimalColumn, TimeColumn, WholeColumn
from fcs.data.columns import check_frame, read_columns
from fcs.engine.capacity import CHAIN_BYTES, check_memory
from fcs.errors import FcsError, FcsValueError, listed, names_keywords
from fcs.expressions import Formula
from fcs.inference.estimators.weighting import as_model, ipw, response_formula
from fcs.inference.likelihood.normal import em
from fcs.inference.likelihood.variables import constant_where_observed
from fcs.inference.pooling.combining import pool
from fcs.inference.pooling.display import WideTable
from fcs.inference.pooling.mipo import Mipo
from fcs.inference.pooling.mira import with_
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.regression import LinearModel
from fcs.results.imputing import check_mids, mice, resolve_seed
from fcs.results.mids import Mids, record_of

_FIGURES = ["estimate", "std.error", "statistic", "df", "p.value", "conf.low", "conf.high", "nobs"]
_SWEEPS = 10
_NEARLY_LINEAR = 0.9  # A term that correlates so well with its column is as good as linear in it.
_LEAST_EIGENVALUE = 1e-10


def _pairwise_regression(model: Analysis, data: pd.DataFrame) -> Fit:
    """Regress by the covariances of each pair's complete rows, and each column's own mean.

    No sample size is right for the errors; they take that of the pair with the fewest rows.
    """
    formula = model.parse(data.columns)
    assert formula.response is not None
    design, outcome = formula.fix([data]), formula.response.value(data)
    if formula.offsets or not formula.intercept or outcome.kind not in ("numeric", "logical"):
        raise FcsValueError("It needs a numeric outcome, an intercept and no offset.")
    columns = pd.DataFrame(np.column_stack([design.matrix(data)[:, 1:], outcome.data]))
    seen = columns.notna().to_numpy(float)
    rows, means = int((seen.T @ seen).min()), columns.mean().to_numpy()
    if (df := rows - len(design.names)) < 1:
        raise FcsValueError("Two of its columns are observed together in too few rows.")
    covariance = (columns - means).cov().to_numpy()
    spread = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(spread, spread).clip(1e-300)
    if not np.linalg.eigvalsh(correlation)[0] > _LEAST_EIGENVALUE:
        raise FcsValueError("The pairwise covariance matrix is not positive definite.")
    precision = np.linalg.inv(correlation[:-1, :-1]) / np.outer(spread[:-1], spread[:-1])
    slopes = precision @ covariance[:-1, -1]
    variance = (covariance[-1, -1] - slopes @ covariance[:-1, -1]) * (rows - 1) / df
    of_slopes = np.vstack([-means[:-1], np.eye(len(slopes))])
    errors = of_slopes @ precision @ of_slopes.T / (rows - 1)
    errors[0, 0] += 1 / rows
    estimates = np.append(means[-1] - means[:-1] @ slopes, slopes)
    return Fit.from_arrays(
        model, design.names, estimates, variance * errors, df_resid=df, nobs=rows, test_df=df
    )


def _is_measure(column: Column) -> bool:
    return column.usable and not column.is_constant and not isinstance(column, TimeColumn)


@dataclass
class _Study:
    """The data and the model, with a method for each treatment of the missing values."""

    data: pd.DataFrame
    model: Analysis
    response: str | None
    imp: Mids | None
    m: int
    seed: int

    def __post_init__(self) -> None:
        self.used, self.columns = self.model.columns(self.data.columns), read_columns(self.data)

    def listwise(self) -> Fit:
        return self.model(self.data)

    def pairwise(self) -> Fit:
        self._check_plain_linear()
        return _pairwise_regression(self.model, self.data)

    def filled(self, method: str) -> Fit:
        """Analyse one imputation as if it were the data."""
        imp = mice(self._numeric, 1, method, maxit=_SWEEPS, seed=self.seed, print_flag=False)
        return self.model(imp.complete(1))

    def weighted(self) -> Fit:
        return ipw(self.data, self.model, self.response)

    def likelihood(self) -> Fit:
        self._check_plain_linear()
        spare = [one.label for one in self.columns if not _is_measure(one)]
        table = self._numeric
        spare += constant_where_observed([one for one in self.columns if one.label in table])
        spare = [label for label in spare if label not in self.used]
        return em(table.loc[:, ~table.columns.isin(spare)]).regression(self.model.formula)

    def imputed(self) -> Mipo:
        imp = self.imp
        if imp is None:
            self._check_imputable()
            table = self.data.loc[:, [not self._is_empty(one) for one in self.columns]]
            imp = mice(table, self.m, maxit=_SWEEPS, seed=self.seed, print_flag=False)
        return pool(with_(imp, self.model))

    def _is_empty(self, column: Column) -> bool:
        return column.n_missing == len(self.data) and column.label not in self.used

    @functools.cached_property
    def _numeric(self) -> pd.DataFrame:
        """The data without incomplete categories, and with room for imputed fractions."""
        incomplete = [one for one in self.columns if one.n_missing]
        unfit = [
            one.label for one in incomplete if one.n_levels or not one.usable or self._is_empty(one)
        ]
        if needed := [label for label in unfit if label in self.used]:
            raise FcsValueError(f"It fills only numbers, and {listed(needed)} is not numeric.")
        whole = [one.label for one in incomplete if isinstance(one, WholeColumn | DecimalColumn)]
        times = [one.label for one in incomplete if isinstance(one, TimeColumn)]
        table = self.data.loc[:, ~self.data.columns.isin(unfit)]
        return table.astype({label: "Float64" for label in whole if label not in unfit + times})

    def _check_plain_linear(self) -> None:
        model = self.model
        if not isinstance(model, LinearModel):
            raise FcsValueError(f"It is for fcs.lm, not fcs.{model.name}.")
        given = [name for name, one in vars(model.arguments).items() if one is not None]
        given += ["robust"] * bool(model.robust)
        given += ["cluster"] * bool(model.parse(self.data.columns).clusters)
        if given:
            raise FcsValueError(f"It takes a model without {listed(given)}.")

    def _check_imputable(self) -> None:
        """Refuse the models that imputation from main effects is known to bias."""
        if not any(one.n_missing for one in self.columns if one.label in self.used):
            return
        formula = self.model.parse(self.data.columns)
        if formula.random or formula.clusters or self.model.arguments.cluster is not None:
            lack = "the model's clusters"
        elif curved := self._curved_terms(formula):
            lack = f"interactions and curves, such as {curved[0]!r}"
        else:
            return
        raise FcsValueError(
            f"Default imputations would lack {lack}. Pass imp=fcs.mice(...) that has them."
        )

    def _curved_terms(self, formula: Formula) -> list[str]:
        """The terms that are not, even roughly, linear in one column of their own."""
        design, curved = formula.fix([self.data]), []
        taken: set[Hashable] = set()
        by_label = {one.label: one for one in self.columns}
        for term in formula.terms:
            if len(term.columns) != 1 or term.columns[0] in taken:
                curved.append(term.label)
            elif not (column := by_label[term.columns[0]]).n_levels and term.column is None:
                values = np.column_stack([column.values, design.term_matrix(term, self.data)])
                if values.shape[1] != 2 or pd.DataFrame(values).corr().abs()[0][1] < _NEARLY_LINEAR:
                    curved.append(term.label)
            taken.update(term.columns)
        return curved


# Each treatment's fit, and what it assumes.
_APPROACHES: dict[str, tuple[Callable[[_Study], Fit | Mipo], str]] = {
    "listwise": (_Study.listwise, "Being complete must not depend on the outcome"),
    "pairwise": (_Study.pairwise, "Needs MCAR; errors are rough"),
    "mean": (lambda study: study.filled("mean"), "Biased even under MCAR"),
    "regression": (
        lambda study: study.filled("norm.predict"),
        "Overstates relations; errors too small",
    ),
    "stochastic": (lambda study: study.filled("norm.nob"), "Needs MAR; errors too small"),
    "ipw": (_Study.weighted, "Needs MAR given the complete columns"),
    "ml": (_Study.likelihood, "Needs MAR and normality"),
    "mi": (_Study.imputed, "Needs MAR"),
}


def _check_source(source: pd.DataFrame, data: pd.DataFrame, model: Analysis) -> None:
    """Refuse imputations of other data, whose row in the table would compare nothing."""
    if len(source) != len(data):
        raise FcsValueError(f"imp has {len(source)} rows, but the data have {len(data)}.")
    for label in (label for label in model.columns(data.columns) if label in source):
        both = data[label].notna().to_numpy() & source[label].notna().to_numpy()
        if data[label][both].tolist() != source[label][both].tolist():
            raise FcsValueError(
                f"imp was made from other values of column {label!r}. Impute these data, with "
                "their rows in this order."
            )


def _rows(fit: Fit | Mipo, conf_level: float) -> pd.DataFrame:
    table = pd.DataFrame(fit.summary(conf_int=True, conf_level=conf_level))
    if isinstance(fit, Fit):
        return table.assign(df=fit.test_df, nobs=fit.nobs)[_FIGURES]
    return table.assign(nobs=np.mean(fit.glanced["nobs"]))[_FIGURES]


@names_keywords
def compare(
    data: pd.DataFrame,
    model: Analysis | str,
    methods: Iterable[str] | None = None,
    *,
    response: str | None = None,
    imp: Mids | None = None,
    m: int = 20,
    seed: Seed = None,
    conf_level: float = 0.95,
) -> pd.DataFrame:
    """Fit `model` under each way of dealing with missing values, in one table.

    Parameters
    ----------
    data
        The incomplete data. Columns outside the model are auxiliary, where a method can use them.
    model
        ``fcs.lm(...)`` or one of its kin, or the formula of a linear regression.
    methods
        Some of "listwise" and "pairwise" deletion; "mean", "regression" and "stochastic"
        regression imputation; "ipw"; "ml", which is `em`; and "mi", which is `mice`.
    response
        The terms from which `ipw` predicts who is complete.
    imp, m
        Imputations of `data` for "mi", or else how many `mice` makes with its default methods.

    Returns
    -------
    A table by method and term: the columns of a pooled summary, ``nobs``, and a ``note`` on what
    the method assumes. A method that does not apply has NaN for figures, and its note says why.
    """
    data, model = check_frame(data), as_model(model, "compare")
    names = list(
        _APPROACHES if methods is None else [methods] if isinstance(methods, str) else methods
    )
    for name in names or [""]:
        check_choice("methods", name, list(_APPROACHES))
    check_count("m", m)
    check_memory(CHAIN_BYTES * int(m), f"A run with m={m}", "Use a smaller m.")
    check_level("conf_level", conf_level)
    if imp is not None:
        _check_source(record_of(check_mids(imp, "imp")).data, data, model)
    if response is not None:
        response_formula(response, data)
    study = _Study(data, model, response, imp, m, resolve_seed(seed))
    tables, reasons = {}, {}
    for name in dict.fromkeys(names):
        run, note = _APPROACHES[name]
        try:
            tables[name] = _rows(run(study), conf_level).assign(note=note)
        except FcsError as error:
            reasons[name] = error
    if not tables:
        raise next(iter(reasons.values()))
    terms = max((table.index for table in tables.values()), key=len)
    for name, reason in reasons.items():
        empty = pd.DataFrame(np.nan, terms, _FIGURES)
        tables[name] = empty.assign(note=f"Does not apply. {reason}")
    return WideTable(pd.concat({name: tables[name] for name in names}, names=["method"]))
