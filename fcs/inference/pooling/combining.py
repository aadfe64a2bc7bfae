"""From fits, or a table of their estimates, to a `Mipo`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from fcs.data.arguments import as_floats, check_choice, check_level
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords, warn
from fcs.inference.pooling.estimates import Estimates, term_index
from fcs.inference.pooling.mipo import Mipo
from fcs.inference.pooling.mira import Fits, as_mira, glance_of
from fcs.inference.pooling.rules import (
    RUBIN,
    PoolingRule,
    TotalVariance,
    check_several,
    chosen_dfcom,
)
from fcs.models.analysis.degrees_of_freedom import ListedDf

FitsOrPooled: TypeAlias = Fits | Mipo
"""Fits as `pool` takes them, or its result."""

_LABELS = ("component", "y.level", "parameter", "contrast", "term")


@names_keywords
def pool(
    fits: Fits,
    dfcom: float | None = None,
    rule: str = "rubin1987",
    custom_t: TotalVariance | None = None,
) -> Mipo:
    """Pool fits by Rubin's rules, with the degrees of freedom of Barnard and Rubin (1999).

    Parameters
    ----------
    fits
        The result of `with_`, or a list with one fit for each imputation.
    dfcom
        The complete-data degrees of freedom. By default those of the first fit, or infinity.
        Mixed and clustered fits have their own for each term, which are averaged.
    rule
        "rubin1987", or "reiter2003" for partially synthetic data.
    custom_t
        A function of (ubar, b, m) that replaces the total variance.

    Unlike mice, it refuses a single imputation and terms that some fits lack, and leaves out a
    term that no fit could estimate, with a warning.
    """
    return combine(as_mira(fits).estimates(), dfcom, PoolingRule(rule, custom_t))


@names_keywords
def pool_syn(fits: Fits, dfcom: float | None = None, rule: str = "reiter2003") -> Mipo:
    """Pool fits to partially synthetic data, with T = Ū + B/m (Reiter 2003)."""
    return pool(fits, dfcom, rule)


def as_mipo(fits: Any, dfcom: float | None = None) -> Mipo:
    """Pool `fits` unless they are pooled already."""
    if isinstance(fits, Mipo):
        return fits if dfcom is None else replace(fits, dfcom=chosen_dfcom(dfcom, None), term_df=())
    return pool(fits, dfcom)


def combine(
    estimates: Sequence[Estimates], dfcom: float | None = None, rule: PoolingRule = RUBIN
) -> Mipo:
    """Align the fits' terms by label, in the order of the first."""
    check_several(len(estimates))
    first, terms = estimates[0], _shared_terms(estimates)
    aligned = [(one, _positions(one.terms, terms)) for one in estimates]
    full = all(one.covariance.ndim == 2 for one in estimates)
    by_term = dfcom is None and any(one.term_df for one in estimates)
    return Mipo(
        terms,
        np.array([one.coefficients.to_numpy()[at] for one, at in aligned]),
        np.array([one.variances[at] for one, at in aligned]),
        np.array([one.covariance[np.ix_(at, at)] for one, at in aligned]) if full else None,
        chosen_dfcom(dfcom, first.dfcom),
        rule,
        first.baseline,
        first.groups,
        glance_of(estimates),
        [one.df_by_term().take(at) for one, at in aligned] if by_term else (),
    )


def _positions(labels: pd.Index, wanted: pd.Index) -> np.ndarray:
    return np.arange(len(labels)) if labels.equals(wanted) else labels.get_indexer(wanted)


def _shared_terms(estimates: Sequence[Estimates]) -> pd.Index:
    estimated = [one.terms[~np.isnan(one.coefficients.to_numpy())] for one in estimates]
    terms = estimated[0]
    for k, others in enumerate(estimated[1:], 2):
        if not others.equals(terms) and (odd := set(terms) ^ set(others)):
            raise FcsValueError(
                f"Imputations 1 and {k} differ in their terms: only one of them estimates "
                f"{listed(sorted(odd, key=str))}. Fit the same model to each. If a level is too "
                "rare to occur in every imputation, merge it with another. If a penalty selects "
                "the terms, choose one set for all."
            )
    if len(terms) < len(estimates[0].terms):
        left_out = [term for term in estimates[0].terms if term not in terms]
        warn(
            f"No imputation could estimate {listed(left_out)}, so the pooled table omits that. "
            "Such a term repeats others, or is fixed by a constraint or a penalty."
        )
    return terms


@names_keywords
def pool_table(
    w: pd.DataFrame | Sequence[pd.DataFrame],
    type: str = "all",
    conf_int: bool = True,
    conf_level: float = 0.95,
    exponentiate: bool = False,
    dfcom: float | None = None,
    custom_t: TotalVariance | None = None,
    rule: str = "rubin1987",
) -> pd.DataFrame:
    """Pool a table of ``term``, ``estimate`` and ``std.error``, stacked over the imputations.

    `w` may also be a list of tables, and the terms may be its index. Columns ``component``,
    ``y.level``, ``parameter`` and ``contrast`` are part of the label, and ``robust.se`` is
    preferred to ``std.error``. `type` is "all" or "tests", as in `Mipo.summary`, or "minimal"
    for the columns of `Mipo.pooled`.

    The complete-data degrees of freedom are `dfcom`, or else each term's own in a column ``df``,
    or else the first imputation's in a column ``df.residual``. `Mira.tidy` gives those columns.
    """
    check_choice("type", type, ("all", "minimal", "tests"))
    table = _stack(w)
    terms, rows = _rows_by_term(table)
    errors = as_floats("std.error", table["robust.se" if "robust.se" in table else "std.error"])
    if (errors < 0).any():
        raise FcsValueError("The table has a negative std.error.")
    term_df = _term_df(table, rows) if dfcom is None else []
    estimates = as_floats("estimate", table["estimate"])[rows]
    dfcom, rules = chosen_dfcom(dfcom, None), PoolingRule(rule, custom_t)
    pooled = Mipo(terms, estimates, errors[rows] ** 2, None, dfcom, rules, term_df=term_df)
    if type == "minimal":
        return pooled.pooled
    return pooled.summary(type, conf_int, conf_level, exponentiate)


def _term_df(table: pd.DataFrame, rows: np.ndarray) -> list[ListedDf]:
    for name, used in (("df", rows), ("df.residual", rows[:1])):
        if name in table:
            return [ListedDf(df) for df in as_floats(name, table[name])[used]]
    return []


def _stack(w: Any) -> pd.DataFrame:
    tables = w if isinstance(w, Sequence) else [w]
    if not tables or not all(isinstance(table, pd.DataFrame) for table in tables):
        raise FcsTypeError("pool_table() takes a DataFrame or a list of them. Fits go to pool().")
    table = pd.concat(list(tables))
    table = table.reset_index([n for n in table.index.names if n in _LABELS and n not in table])
    needed = ["estimate", *["std.error"] * ("robust.se" not in table)]
    needed += ["term"] * table.columns.intersection(_LABELS).empty
    if lacking := [name for name in needed if name not in table]:
        raise FcsValueError(f"The table needs the columns {listed(lacking)}. Rename yours.")
    return table


def _rows_by_term(table: pd.DataFrame) -> tuple[pd.Index, np.ndarray]:
    """Return the k labels, and the (m, k) rows that hold their estimates."""
    labels = table[[name for name in _LABELS if name in table]]
    codes = labels.groupby(list(labels), sort=False, dropna=False, observed=True).ngroup()
    codes = pd.factorize(codes)[0]
    distinct, counts = labels.drop_duplicates(), np.bincount(codes, minlength=1)
    several = labels.shape[1] > 1
    terms = pd.MultiIndex.from_frame(distinct) if several else term_index(distinct.iloc[:, 0])
    if counts.min() != counts.max():
        raise FcsValueError(
            f"The table has {counts.max()} estimates of {terms[counts.argmax()]!r} but "
            f"{counts.min()} of {terms[counts.argmin()]!r}. Fit the same model to each imputation."
        )
    check_several(counts[0])
    return terms, np.argsort(codes, kind="stable").reshape(len(terms), -1).T


@names_keywords
def how_many_imputations(fits: FitsOrPooled, cv: float = 0.05, alpha: float = 0.05) -> int:
    """Return the m at which standard errors vary between runs by a fraction `cv` of themselves.

    `fits` is a pilot analysis, pooled or not. By the quadratic rule of von Hippel (2020),
    m = 1 + (γ/cv)²/2, where γ is the upper limit of a 1 − `alpha` interval for the largest
    fraction of missing information among the terms.
    """
    check_level("cv", cv)
    check_level("alpha", alpha)
    pilot = as_mipo(fits)
    if pilot.rule.synthetic:
        raise FcsValueError("The rule for the number of imputations is not for synthetic data.")
    margin = special.ndtri(1 - alpha / 2) * math.sqrt(2 / pilot.m)
    upper = special.expit(special.logit(min(pilot.combined.fmi.max(), 1.0)) + margin)
    return max(2, math.ceil(1 + (upper / cv) ** 2 / 2))
