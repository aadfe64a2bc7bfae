"""Observed against imputed values, a panel for each column."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import FigureBase

from fcs.diagnostics.plots import canvas
from fcs.diagnostics.plots.shares import draw_shares, few_values
from fcs.diagnostics.plots.smoothing import bandwidth, density, window
from fcs.diagnostics.scales import Cells, cells_of, imputed_columns
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids
from fcs.signatures import names_keywords

_MOST_STRIPS = 20
_MOST_POINTS = 300
_MOST_OUTLIERS = 30
_FEWEST_FOR_CURVE = 3


@names_keywords
def densityplot(imp: Mids, columns: Any = None, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw each column's observed density, and that of its imputed cells in each imputation.

    Unlike R's, all curves of a panel share a bandwidth, so that their widths can be compared.
    One or two cells get ticks, and categories get bars.
    """
    return _by_column(check_mids(imp, "densityplot"), columns, figure, _draw_densities)


@names_keywords
def stripplot(imp: Mids, columns: Any = None, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw each column's observed values at 0, and its imputed cells in the first 20 imputations.

    A strip of more than 300 values shows evenly spaced quantiles, extremes included. Categories
    get bars.
    """
    return _by_column(check_mids(imp, "stripplot"), columns, figure, _draw_strips)


@names_keywords
def bwplot(imp: Mids, columns: Any = None, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw a box of each column's observed values at 0, and of the first 20 imputations' cells.

    Whiskers reach the last value within 1.5 interquartile ranges. Categories get bars.
    """
    return _by_column(check_mids(imp, "bwplot"), columns, figure, _draw_boxes)


def _by_column(
    imp: Mids, columns: Any, figure: FigureBase | None, draw: Callable[[Axes, Cells], None]
) -> FigureBase:
    labels = imputed_columns(imp, columns)
    figure, panels = canvas.panels(figure, len(labels))
    for label, axes in zip(labels, panels, strict=True):
        cells = cells_of(imp, label)
        canvas.set_title(axes, label)
        if not cells.scale.column.usable or np.isnan(cells.imputed).all():
            canvas.add_note(axes, "cannot be summarised")
        elif cells.scale.kind == "category":
            draw_shares(axes, cells)
        elif (values := few_values(cells)) is not None:
            draw_shares(axes, cells, values)
        else:
            draw(axes, cells)
    canvas.add_legend(figure, {"observed": canvas.OBSERVED, "imputed": canvas.IMPUTED})
    return figure


def _draw_densities(axes: Axes, cells: Cells) -> None:
    observed, imputed = cells.observed, cells.imputed
    low, high = window(observed, imputed)
    if low == high:
        canvas.add_note(axes, "all values are the same")
        return
    width = bandwidth(observed, imputed)
    grid = np.linspace(low - 3 * width, high + 3 * width, 512)
    offset, factor, unit = canvas.use_scale(axes.xaxis, cells.scale, canvas.reach_of(grid))
    alpha = float(np.clip(2 / np.sqrt(len(imputed)), 0.15, 0.75))
    layer = 1 if len(imputed) <= 10 else 3  # Few curves would vanish under it, and it under many.
    thin: dict[str, Any] = {"colors": canvas.IMPUTED, "linewidths": 0.9, "alpha": alpha}
    thick: dict[str, Any] = {"colors": canvas.OBSERVED, "linewidths": 2.6, "zorder": layer}
    for sets, style in (imputed, thin), (observed[None], thick):
        if sets.shape[1] < _FEWEST_FOR_CURVE:
            place = axes.get_xaxis_transform()
            axes.vlines(offset + factor * sets.ravel(), 0, 0.15, transform=place, **style)
        else:
            curves = [(offset + factor * grid, density(own, grid, width) / factor) for own in sets]
            axes.add_collection(LineCollection(list(map(np.column_stack, curves)), **style))
    axes.autoscale_view()
    axes.set(xlim=offset + factor * grid[[0, -1]], ylim=(0, None), yticks=[])
    axes.spines["left"].set_visible(False)
    beyond = [
        f"{count:,} {name}"
        for name, numbers in (("observed", observed), ("imputed", imputed))
        if (count := np.count_nonzero((numbers < grid[0]) | (numbers > grid[-1])))
    ]
    notes = [unit, f"off the axis: {', '.join(beyond)}" * bool(beyond)]
    axes.set_xlabel("; ".join(filter(None, notes)))


def _strips(axes: Axes, cells: Cells) -> list[tuple[int, np.ndarray, str]]:
    """Set up the axes; return each imputation's number, sorted numbers and colour."""
    m, sets = len(cells.imputed), [cells.observed, *cells.imputed[:_MOST_STRIPS]]
    offset, factor, unit = canvas.use_scale(axes.yaxis, cells.scale, canvas.reach_of(*sets))
    axes.xaxis.set_major_locator(canvas.RoundTicks(7, 2, integer=True))
    part = f" (first {_MOST_STRIPS} of {m})" if m > _MOST_STRIPS else ""
    axes.set(xlim=(-0.7, len(sets) - 0.3), xlabel=f"imputation{part}", ylabel=unit)
    ordered = (offset + factor * np.sort(own[~np.isnan(own)]) for own in sets)
    colours = [canvas.OBSERVED, *[canvas.IMPUTED] * (len(sets) - 1)]
    return [(at, own, colours[at]) for at, own in enumerate(ordered) if len(own)]


def _draw_strips(axes: Axes, cells: Cells) -> None:
    numbers, sets, colours = zip(*_strips(axes, cells), strict=True)
    shown = [ordered[canvas.spaced(len(ordered), _MOST_POINTS)] for ordered in sets]
    sizes = list(map(len, shown))
    x = np.repeat(numbers, sizes) + canvas.jitter(sum(sizes), 0.6)
    shades = np.repeat(to_rgba_array(list(colours), alpha=0.6), sizes, axis=0)
    axes.scatter(x, np.concatenate(shown), 14 if len(x) < 500 else 5, shades, linewidths=0)


def _draw_boxes(axes: Axes, cells: Cells) -> None:
    boxes, dots, colours = [], [], []
    lines: list[Any] = []
    for at, ordered, colour in _strips(axes, cells):
        first, median, third = np.quantile(ordered, [0.25, 0.5, 0.75])
        reach = 1.5 * (third - first)
        is_inside = (ordered >= first - reach) & (ordered <= third + reach)
        low, high = ordered[is_inside][[0, -1]]
        left, right = at - 0.35, at + 0.35
        boxes.append([(left, first), (right, first), (right, third), (left, third)])
        lines += [[(at, low), (at, first)], [(at, third), (at, high)]]
        lines.append([(left, median), (right, median)])
        outliers = ordered[~is_inside]
        dots += [(at, y, colour) for y in outliers[canvas.spaced(len(outliers), _MOST_OUTLIERS)]]
        colours.append(colour)
    faces = to_rgba_array(colours, alpha=0.25)
    axes.add_collection(PolyCollection(boxes, facecolors=faces, edgecolors=colours, lw=0.8))
    axes.add_collection(LineCollection(lines, colors=np.repeat(colours, 3), lw=[0.8, 0.8, 2]))
    if dots:
        x, y, shades = zip(*dots, strict=True)
        axes.scatter(x, y, 5, shades, linewidths=0)
    axes.autoscale_view(scalex=False)
