"""`Mira`: the repeated analyses of multiply imputed data."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd

from fcs.errors import FcsTypeError, FcsValueError
from fcs.inference.pooling.adapters import estimates_of
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import Estimates
from fcs.inference.pooling.imputations import Imputations
from fcs.inference.pooling.reporting import Report

if TYPE_CHECKING:
    from fcs.inference.pooling.mipo import Mipo


class Mira(Displayed, Sequence[Any]):
    """One result for each imputation: what `with_` returns. ``Mira(fits)`` is R's ``as.mira``.

    It is a sequence, indexed from 0 like the list `analyses`; `getfit` counts from 1.

    Attributes
    ----------
    analyses
        The m results.
    call
        The built-in model that was fitted, as text, or None.
    imp
        The imputations that were analysed, if known, which likelihood tests read again. They
        are left out of a pickle.
    """

    def __init__(
        self, analyses: Iterable[Any], call: str | None = None, imp: Imputations | None = None
    ) -> None:
        if isinstance(analyses, Imputations):
            raise FcsTypeError(
                "These are imputations, not fits. Analyse them first, as in "
                "fcs.pool(fcs.with_(imp, fcs.lm('y ~ x')))."
            )
        if not isinstance(analyses, Iterable) or isinstance(analyses, pd.DataFrame | str):
            raise FcsTypeError(
                "Expected the result of fcs.with_(), or a list with one fit for each imputation, "
                f"not one {type(analyses).__name__}. A table of estimates goes to fcs.pool_table()."
            )
        self.analyses = list(analyses.values() if isinstance(analyses, Mapping) else analyses)
        self.call, self.imp = call, imp

    @property
    def m(self) -> int:
        """The number of imputations."""
        return len(self.analyses)

    def __len__(self) -> int:
        return self.m

    def __getitem__(self, position: Any) -> Any:
        return self.analyses[position]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "imp": None}

    def getfit(self, i: int | None = None) -> Any:
        """Return the result of imputation `i`, from 1 to m, or else the list of all."""
        if i is None:
            return list(self.analyses)
        if not isinstance(i, Integral) or not 1 <= i <= self.m:
            raise FcsValueError(f"Imputations count from 1 to {self.m}; there is no {i!r}.")
        return self.analyses[i - 1]

    def estimates(self) -> list[Estimates]:
        """Return each fit as its adapter sees it."""
        report, estimates = Report(self.m), []
        for k, fit in enumerate(self.analyses, 1):
            with report.imputation(k):
                estimates.append(estimates_of(fit))
        if len({id(fit) for fit in self.analyses}) < self.m:
            raise FcsValueError(
                f"The same {type(self[0]).__name__} object stands for several imputations, so "
                "these are one fit. Make a new model inside the function, as in "
                "lambda d: CoxPHFitter().fit(d, ...)."
            )
        report.warn()
        return estimates

    def pool(self, *args: Any, **options: Any) -> "Mipo":
        """Pool the fits; see `fcs.pool`."""
        from fcs.inference.pooling.combining import pool

        return pool(self, *args, **options)

    def tidy(self) -> pd.DataFrame:
        """Return ``.imp``, ``term``, ``estimate`` and ``std.error`` of every fit, stacked.

        The complete-data degrees of freedom follow, for `pool_table`: ``df`` where each term has
        its own, and otherwise ``df.residual``.
        """
        estimates = self.estimates()
        name = "df" if any(one.term_df for one in estimates) else "df.residual"
        tables = {
            k: one.table().assign(**{name: one.df_by_term().values()})
            for k, one in enumerate(estimates, 1)
        }
        return pd.concat(tables, names=[".imp"]).reset_index()

    def glance(self) -> pd.DataFrame:
        """Return a row for each imputation: ``nobs``, ``df.residual`` and the fit's figures."""
        return glance_of(self.estimates())

    def _display(self) -> tuple[str, pd.DataFrame | None]:
        kind = self.call or ", ".join(dict.fromkeys(type(fit).__name__ for fit in self.analyses))
        heading = f"Mira: {self.m} analyses, {kind}"
        try:
            with Report(self.m).imputation(1):  # Printing neither warns nor fails.
                columns = {k: estimates_of(fit).coefficients for k, fit in enumerate(self[:8], 1)}
                table = pd.concat(columns, axis=1, names=[".imp"], sort=False)
        except Exception:
            return heading, None
        return heading + ". Estimates" + " of the first 8" * (self.m > 8) + ":", table


def as_mira(fits: Any) -> Mira:
    """Accept a `Mira`, or fits in a list or the like."""
    return fits if isinstance(fits, Mira) else Mira(fits)


def glance_of(estimates: Sequence[Estimates]) -> pd.DataFrame:
    """Tabulate the figures of each fit."""
    rows = [{"nobs": one.nobs, "df.residual": one.dfcom, **one.figures} for one in estimates]
    return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name=".imp"), dtype=float)
