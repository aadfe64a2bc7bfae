"""What every analysis model is (`Analysis`), and what fitting one gives (`Fit`)."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from fcs.data.arguments import check_level
from fcs.data.frames import is_table, to_pandas
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords, warn
from fcs.expressions import Expression, Formula, parse_formula
from fcs.expressions.expression import with_level_check
from fcs.expressions.syntax import parse
from fcs.models.analysis.degrees_of_freedom import TermDf
from fcs.models.analysis.frame import FrameBuilder, ModelFrame, RowArgument, RowArguments


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of one built-in model on one table. It is small, picklable and holds no data.

    Attributes
    ----------
    model
        The prepared `Analysis` that made it; ``fit.model.loglik(table, ...)`` serves D3.
    coefficients
        Series of length p under R's term names, the index named ``term``; for multinom a
        MultiIndex of ``y.level`` and ``term``. An aliased coefficient is NaN, as in R.
    covariance
        (p, p) DataFrame labelled alike, robust if that was asked for; NaN for aliased terms.
    df_resid
        The residual degrees of freedom, which pooling takes as ``dfcom`` if `term_df` is None.
    nobs
        Rows used, those of weight 0 not counted.
    loglik
        The log-likelihood at the estimates; NaN where there is none.
    nuisance
        Maximum-likelihood estimates of the parameters that are not coefficients, such as
        ``{"sigma2": RSS / n}``: numbers or arrays, to be averaged over imputations key by key
        and handed to `Analysis.loglik`.
    extras
        Figures of the model's own, also readable as attributes: ``fit.sigma``,
        ``fit.r_squared``, ``fit.adj_r_squared``, ``fit.deviance``.
    notes
        What the user must be warned of (aliasing, separation, no convergence), a sentence each.
    test_df
        Degrees of freedom of the t tests in `summary`, one number or (p,); infinite for z tests.
    term_df
        For mixed and clustered fits, the degrees of freedom of each term and of their contrasts.
    """

    model: "Analysis"
    coefficients: pd.Series
    covariance: pd.DataFrame
    df_resid: float
    nobs: int
    loglik: float = np.nan
    nuisance: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    test_df: float | np.ndarray = np.inf
    term_df: TermDf | None = None

    def __post_init__(self) -> None:
        if self.term_df is not None:
            df = np.where(self.coefficients.isna(), np.nan, self.term_df.values())
            object.__setattr__(self, "test_df", df)

    @classmethod
    def from_arrays(
        cls,
        model: "Analysis",
        names: Iterable[str] | pd.Index,
        coefficients: np.ndarray,
        covariance: np.ndarray,
        **fields: Any,
    ) -> Self:
        """Label (p,) `coefficients` and (p, p) `covariance`; `fields` are the other attributes."""
        index = names if isinstance(names, pd.Index) else pd.Index(list(names), name="term")
        estimates = pd.Series(coefficients, index, name="estimate")
        return cls(model, estimates, pd.DataFrame(covariance, index, index), **fields)

    def __getattr__(self, name: str) -> Any:
        extras = self.__dict__.get("extras", {})
        if name not in extras:
            raise AttributeError(f"This fit has no {name!r}. Its extras are {listed(extras)}.")
        return extras[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.extras]

    @property
    def std_errors(self) -> pd.Series:
        """The square roots of the diagonal of `covariance`."""
        errors = np.sqrt(np.diag(self.covariance))
        return pd.Series(errors, self.coefficients.index, name="std.error")

    @names_keywords
    def summary(
        self, conf_int: bool = False, conf_level: float = 0.95, exponentiate: bool = False
    ) -> pd.DataFrame:
        """Return estimate, std.error, statistic and p.value by term, with Wald limits if asked.

        Mixed and clustered fits add df. `exponentiate` changes the estimate and the limits only.
        """
        check_level("conf_level", conf_level)
        estimate, error = self.coefficients, self.std_errors
        statistic = estimate / error
        shown = np.exp if exponentiate else np.positive
        table: dict[str, Any] = {"estimate": shown(estimate), "std.error": error}
        table["statistic"] = statistic
        if self.term_df is not None:
            table["df"] = self.test_df
        table["p.value"] = 2 * special.stdtr(self.test_df, -statistic.abs())
        if conf_int:
            margin = special.stdtrit(self.test_df, (1 + conf_level) / 2) * error
            table |= {"conf.low": shown(estimate - margin), "conf.high": shown(estimate + margin)}
        return pd.DataFrame(table)

    @names_keywords
    def predict(self, newdata: pd.DataFrame, type: str = "link") -> pd.DataFrame:
        """Return columns ``fit`` and ``se.fit`` for the rows of `newdata` (lm and glm).

        `type` is ``"link"`` or ``"response"``. A row that lacks a predictor gives NaN.
        """
        return self.model.predict(self, newdata, type)

    def __repr__(self) -> str:
        figures = {"nobs": self.nobs, "df_resid": self.df_resid, "loglik": self.loglik}
        numbers = [
            f"{name} {value:.6g}"
            for name, value in {**figures, **self.extras}.items()
            if isinstance(value, float | int) and not isinstance(value, bool) and value == value
        ]
        table = self.summary().to_string(float_format="{:.5g}".format)
        return "\n".join([repr(self.model), table, ", ".join(numbers), *self.notes])


def warn_of_notes(fit: Fit, known: Collection[str] = ()) -> Fit:
    """Warn of the notes of a fit, except those already `known`, and return it."""
    for note in fit.notes:
        if note not in known:
            warn(note)
    return fit


def information_criteria(loglik: float, parameters: int, cases: float) -> dict[str, float]:
    """Return ``aic`` and ``bic``, for a fit's extras."""
    return {"aic": 2 * (parameters - loglik), "bic": float(parameters * np.log(cases) - 2 * loglik)}


def check_robust(robust: object, model: str) -> None:
    """Check the `robust` of a model that has only one kind of robust errors."""
    if not isinstance(robust, bool | None):
        raise FcsTypeError(f"robust must be True, False or None for {model}(), not {robust!r}.")


class Analysis(ABC):
    """A model to fit to each completed table: what ``fcs.lm(...)`` and its kin return.

    Over imputations::

        needed = model.columns(data.columns)        # complete these columns only
        prepared = model.prepare(tables)            # one pass over a generator of tables
        fits = [prepared.fit(table) for table in tables_again]   # from any threads
        # then warn once of each distinct sentence in the fits' notes

    On one table, ``model(table)`` does all of that. Instances never change once made.

    A subclass sets `name` and `specials`, and writes `fit_frame` and, if it has a likelihood,
    `frame_loglik`. Both get a `ModelFrame`, in which the formula, the arguments below and the
    dropping of incomplete rows are dealt with.

    Parameters
    ----------
    formula
        R's formula, as text.
    weights, offset, subset, cluster
        Each a column label, an R expression (``"log(time)"``, ``"age > 1"``), or one value a
        row. `offset` adds to the formula's ``offset()`` terms; `cluster` is the same as a
        ``cluster()`` term.
    """

    name: ClassVar[str]
    """R's name for the model, for messages."""

    specials: ClassVar[frozenset[str]] = frozenset()
    """Which of "Surv", "cbind" (responses), "strata", "cluster" and "|" the formula may hold."""

    implicit_intercept: ClassVar[bool] = False
    """True where a baseline or thresholds stand for the intercept (coxph, polr): factors are
    then coded as if there were one, and the design has no ``(Intercept)`` column."""

    def __init__(
        self,
        formula: str,
        *,
        weights: RowArgument = None,
        offset: RowArgument = None,
        subset: RowArgument = None,
        cluster: RowArgument = None,
    ) -> None:
        if not isinstance(formula, str):
            raise FcsTypeError(
                f"{self.name}() takes a formula as text, such as 'y ~ x', "
                f"not {type(formula).__name__}."
            )
        self.formula = formula
        self.arguments = RowArguments(weights, offset, subset, cluster)
        self._builder: FrameBuilder | None = None

    def parse(self, labels: Iterable[Hashable]) -> Formula:
        """Parse the formula against the available `labels`, and refuse what the model lacks."""
        formula = parse_formula(self.formula, labels, specials=self.specials | {"|"})
        if formula.random and "|" not in self.specials:
            raise FcsValueError(
                f"{self!r} takes no random effects. {self.instead_of_random()} For a logical "
                "'or' write I(a | b)."
            )
        if formula.response is None:
            raise FcsValueError(f"{self!r} has no outcome. Write it before the '~'.")
        return formula

    def instead_of_random(self) -> str:
        """Say what to use for grouped rows, in a model that has no ``(terms | group)``."""
        advice = "fcs has mixed models for a normal outcome only."
        if "cluster" in self.specials:
            advice += " For population-average effects with clustered errors, write cluster(group)."
        return advice

    def columns(self, labels: Iterable[Hashable]) -> tuple[Hashable, ...]:
        """Return those of the available `labels` that the model reads, in their own order."""
        labels = list(labels)
        used = {*self.parse(labels).columns, *self.arguments.columns(labels)}
        # A column that the formula only takes out, as in ``. - z``, is still needed to read it.
        named = {node.value for node in parse(self.formula).walk() if node.kind == "name"}
        return tuple(label for label in labels if label in used or str(label) in named)

    def prepare(self, tables: Iterable[pd.DataFrame]) -> Self:
        """Return a copy whose levels and data-dependent bases are fixed over all `tables`.

        The tables are read once, in turn. A level is kept if any table has it in a row that is
        used. Knots, breaks, centres and the like come from the tables stacked, so that a
        coefficient means the same in each.
        """
        rest = map(self.check_table, tables)
        first = next(rest, None)
        if first is None:
            raise FcsValueError(f"{self!r} was given no table to fit.")
        labels, tables = list(first.columns), itertools.chain(iter([first]), rest)
        del first  # Only the spent iterator held it too.
        prepared = copy.copy(self)
        prepared._builder = self.builder_over(
            labels, with_level_check(self.expressions(labels), tables)
        )
        return prepared

    def expressions(self, labels: list[Hashable]) -> list[Expression]:
        """Return every expression of the formula and of the arguments."""
        return [*self.parse(labels).expressions, *self.arguments.expressions(labels).values()]

    def builder_over(self, labels: list[Hashable], tables: Iterable[pd.DataFrame]) -> FrameBuilder:
        """Fix the model over `tables`, which need not hold every level that it names."""
        formula = self.parse(labels)
        return FrameBuilder(formula, self.arguments, labels, tables, self.implicit_intercept)

    @property
    def builder(self) -> FrameBuilder:
        """What `prepare` fixed; ``builder.design`` codes new rows."""
        if self._builder is None:
            raise FcsValueError(f"{self!r} is not prepared. Call it on a table, or use with_().")
        return self._builder

    def frame(self, table: pd.DataFrame) -> ModelFrame:
        """Return the arrays of the rows of `table` that a prepared model uses."""
        return self.builder.build(self.check_table(table))

    def fit(self, table: pd.DataFrame) -> Fit:
        """Fit a prepared model to one table. Thread-safe; it never warns, see `Fit.notes`."""
        return self.fit_frame(self.frame(table))

    def __call__(self, table: pd.DataFrame) -> Fit:
        """Fit one table, preparing on it if need be, and warn of the fit's notes."""
        return warn_of_notes((self if self._builder else self.prepare([table])).fit(table))

    def loglik(
        self,
        table: pd.DataFrame,
        coefficients: pd.Series | np.ndarray,
        nuisance: Mapping[str, Any] | None = None,
    ) -> float:
        """Return the log-likelihood of `table` at given parameters; nothing is re-estimated.

        `coefficients` are in the order of `Fit.coefficients`, NaN counting as 0, and `nuisance`
        has the keys of `Fit.nuisance`. At a fit's own parameters this is `Fit.loglik` (for a
        REML fit, the plain likelihood there). At parameters averaged over the imputations it
        is what the D3 test of Meng and Rubin (1992) needs.
        """
        values = np.asarray(coefficients, dtype=float)
        values = np.where(np.isnan(values), 0.0, values)
        return float(self.frame_loglik(self.frame(table), values, nuisance or {}))

    @abstractmethod
    def fit_frame(self, frame: ModelFrame) -> Fit:
        """Fit the model. Change nothing in `self`, and no array of `frame` but ``x``."""

    def frame_loglik(
        self, frame: ModelFrame, coefficients: np.ndarray, nuisance: Mapping[str, Any]
    ) -> float:
        """Do the work of `loglik`."""
        raise FcsValueError(f"{self!r} has no likelihood to compare. Use D1 or D2.")

    def predict(self, fit: Fit, newdata: pd.DataFrame, type: str) -> pd.DataFrame:
        """Do the work of `Fit.predict`."""
        raise FcsTypeError(f"Predictions are made from lm and glm fits, not from {self.name}.")

    def options(self) -> dict[str, object]:
        """Return the subclass's own arguments that its repr should show."""
        return {}

    def check_table(self, table: object) -> pd.DataFrame:
        if not is_table(table):
            raise FcsTypeError(
                f"{self!r} fits a DataFrame, not {type(table).__name__}. "
                "For imputations use fcs.with_(imp, model)."
            )
        return to_pandas(table)[0]

    def __repr__(self) -> str:
        given = {**self.options(), **vars(self.arguments)}
        shown = [
            f"{name}={value!r}" if isinstance(value, Hashable) else f"{name}=..."
            for name, value in given.items()
            if value is not None
        ]
        return f"{self.name}({', '.join([repr(self.formula), *shown])})"
