"""Pooled estimates, and how they move under departures from missing at random."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from pandas.api.types import is_hashable, is_list_like

from fcs.diagnostics.plots import canvas
from fcs.errors import FcsTypeError, FcsValueError, names_keywords, suggestion
from fcs.inference.pooling.combining import as_mipo
from fcs.inference.pooling.mipo import Mipo
from fcs.inference.pooling.mira import Mira
from fcs.inference.sensitivity.grid import Sensitivity

Terms: TypeAlias = Hashable | Sequence[Hashable] | pd.Index
"""The name of one term of a model, or several."""

_INTERCEPTS = ("(Intercept)", "Intercept", "const")
_LIMITS = ["estimate", "conf.low", "conf.high"]


def _chosen_terms(known: list[Hashable], given: Any) -> list[Hashable]:
    """By default all but intercepts, whose scale would hide the others."""
    if given is None:
        return [term for term in known if not str(term).endswith(_INTERCEPTS)] or known
    several = is_list_like(given) and not (is_hashable(given) and given in known)
    terms = list(given) if several else [given]
    for term in terms or [given]:
        if term not in known:
            raise FcsValueError(f"There is no term {term!r}. {suggestion(term, known)}")
    return terms


def _comparison_rows(
    table: pd.DataFrame, terms: Any, conf_level: Any
) -> tuple[list[str], np.ndarray]:
    """Return the captions and figures of `compare`'s table, with the methods of a term together."""
    if table.index.names[0] != "method" or table.index.nlevels < 2 or set(_LIMITS) - set(table):
        raise FcsTypeError("forestplot needs the result of fcs.pool, fcs.with_ or fcs.compare.")
    if conf_level is not None:
        raise FcsValueError("This table has its intervals already. Give conf_level to fcs.compare.")
    table = table[table["estimate"].notna()]
    own = list(table.index.droplevel(0))
    chosen = _chosen_terms(list(dict.fromkeys(own)), terms)
    rows = [at for term in chosen for at, one in enumerate(own) if one == term]
    captions = [f"{canvas.shorten(own[at], 32)}: {table.index[at][0]}" for at in rows]
    return captions, table[_LIMITS].to_numpy(float)[rows]


@names_keywords
def forestplot(
    pooled: Mipo | Mira | pd.DataFrame,
    terms: Terms | None = None,
    *,
    conf_level: float | None = None,
    exponentiate: bool = False,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Draw pooled estimates with their confidence intervals; `terms` are by default all but the
    intercept. With `exponentiate` they are ratios on a logarithmic axis.

    The table of `compare` gets a line for each term and method, with the intervals that it has.
    """
    if isinstance(pooled, pd.DataFrame):
        chosen, figures = _comparison_rows(pooled, terms, conf_level)
        figures, level = np.exp(figures) if exponentiate else figures, ""
    else:
        conf_level = 0.95 if conf_level is None else conf_level
        summary = as_mipo(pooled).summary("tests", True, conf_level, exponentiate)
        known, level = list(summary.index), f"{100 * conf_level:g}% "
        picked = _chosen_terms(known, terms)
        figures = summary[_LIMITS].to_numpy()[[known.index(term) for term in picked]]
        chosen = [canvas.shorten(term, 32) for term in picked]
    canvas.check_size(len(chosen))
    figure = canvas.prepare_figure(figure, 7, 0.28 * len(chosen) + 0.9)
    axes, places = canvas.style_axes(figure.add_subplot()), np.arange(len(chosen))
    # An interval without end runs off the axis, whose range the others decide.
    is_finite = (figures > 1e-30) & (figures < 1e30) if exponentiate else np.isfinite(figures)
    null = int(exponentiate)
    if exponentiate:
        span = np.ptp(np.log10([null, *figures[is_finite]]))
        axes.set_xscale("log")
        if span > 1:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 3 else (1,)))
        else:
            canvas.style_axes(axes)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.axvline(null, color=canvas.GUIDE, linewidth=0.8)
    axes.update_datalim([(value, 0) for value in (null, *figures[is_finite])])
    axes.autoscale_view()
    left, right = axes.set_xlim(axes.get_xlim())
    axes.hlines(places, *figures[:, 1:].clip(left, right).T, color=canvas.OBSERVED, linewidth=1.6)
    axes.plot(figures[:, 0], places, "s", color=canvas.OBSERVED, markersize=5)
    axes.set_yticks(places, chosen, **canvas.TEXT)
    axes.set_ylim(len(chosen) - 0.4, -0.6)
    name = "ratio" if exponentiate else "estimate"
    axes.set_xlabel(f"{name} and {level}confidence interval", **canvas.TEXT)
    written = ["{:.3g} ({:.3g} to {:.3g})".format(*row) for row in figures]
    canvas.add_margin(axes, "right", places, written)
    return figure


@names_keywords
def tippingplot(
    result: Sensitivity, terms: Terms | None = None, *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw each term's estimate and interval against delta, from the result of `sensitivity`.

    A dashed line marks the tipping point. `terms` are by default all but the intercept.
    """
    table = getattr(result, "table", None)
    if not isinstance(table, pd.DataFrame) or not hasattr(result, "tipping_point"):
        given = type(result).__name__
        raise FcsTypeError(f"tippingplot needs the result of fcs.sensitivity, not {given}.")
    chosen = _chosen_terms(list(dict.fromkeys(table["term"])), terms)
    tipping_points = dict(result.tipping_point.items())
    figure, panels = canvas.make_panels(figure, len(chosen))
    for term, axes in zip(chosen, panels, strict=True):
        own = table[[one == term for one in table["term"]]].sort_values("delta")
        delta, estimate, low, high = own[["delta", *_LIMITS]].to_numpy(dtype=float).T
        axes.axhline(0, color=canvas.GUIDE, linewidth=0.8)
        axes.fill_between(delta, low, high, color=canvas.OBSERVED, alpha=0.2)
        axes.plot(delta, estimate, "o-", color=canvas.OBSERVED, markersize=3)
        verdict = "no tipping point in this range"
        if not pd.isna(tipping := tipping_points[term]):
            axes.axvline(tipping, color=canvas.IMPUTED, linestyle="--")
            verdict = f"tips at {tipping:.3g}"
        canvas.set_title(axes, term)
        axes.set_xlabel(f"delta ({verdict})")
        axes.set_ylabel(f"estimate, {100 * (1 - result.alpha):g}% interval", **canvas.TEXT)
    return figure
