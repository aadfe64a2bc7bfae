"""Where values are missing: the grid of patterns, and influx against outflux."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import FigureBase

from fcs.data.arguments import Columns, check_count
from fcs.data.columns import check_frame
from fcs.diagnostics.plots import canvas
from fcs.errors import FcsValueError, names_keywords
from fcs.missingness.inputs import DataOrMids, original_frame, positions
from fcs.missingness.patterns import flux, sorted_patterns

_CELL_INCHES = 0.24
# The size of a small letter, as a share of the flux plot's side.
_LETTER = 0.02, 0.035
_FLUX_LIMITS = -0.06, 1.1
# Places for a label in letters across and lines up, nearest first; none lies under its point.
_OFFSETS = sorted(
    ((gap, rise) for gap in (1, 3, 5, 7) for rise in range(-5, 6) if gap >= abs(rise)),
    key=lambda offset: np.hypot(*np.multiply(offset, _LETTER)),
)


@names_keywords
def plot_pattern(
    data: DataOrMids,
    columns: Columns | None = None,
    *,
    patterns: int = 30,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Draw the grid of `md_pattern` for a table or a `Mids`, with the commonest `patterns` first.

    The margins count each pattern's rows and missing columns, and each column's missing cells.
    """
    check_count("patterns", patterns)
    frame = original_frame(data)
    if columns is not None:
        frame = frame.iloc[:, positions(columns, frame.columns, "columns")]
    canvas.check_size(check_frame(frame).shape[1])
    order, by_column, found = sorted_patterns(frame)
    # Among equally common patterns, the first in order would always observe the first columns.
    shown = np.argsort(canvas.jitter(len(found.counts), 0.5) - found.counts)[:patterns]
    shown = shown[np.lexsort((shown, -found.counts[shown]))]
    grid, counts = found.missing[shown], found.counts[shown]
    names = [canvas.shorten(label, 20) for label in frame.columns[order]]
    totals = [f"{count:,}" for count in by_column]
    cell = float(np.clip(4 / len(names), _CELL_INCHES, 0.6))
    margins = 1.1 + 0.075 * (max(map(len, names)) + max(map(len, totals)))
    width, height = max(cell * len(names) + 1.4, 4.5), 0.26 * len(grid) + margins
    figure = canvas.prepare_figure(figure, width, height)
    axes = figure.add_subplot()
    colours = ListedColormap([canvas.OBSERVED, canvas.IMPUTED])
    axes.pcolormesh(grid, cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=0.6)
    axes.invert_yaxis()
    across, down = np.arange(len(names)) + 0.5, np.arange(len(grid)) + 0.5
    turns = [90 * (0.08 * max(map(len, own)) > cell) for own in (names, totals)]
    axes.tick_params(length=0, labelsize="small")
    axes.spines[:].set_visible(False)
    axes.set_yticks([])
    axes.set_xticks(across, totals, rotation=turns[1])
    canvas.add_margin(axes, "top", across, names, rotation=turns[0])
    heads = canvas.add_margin(axes, "top", [0, len(names)], ["rows ", " gaps"])
    for head, side in zip(heads, ["right", "left"], strict=True):
        head.set(horizontalalignment=side)
    for side, numbers in ("left", counts), ("right", grid.sum(axis=1)):
        for text in canvas.add_margin(axes, side, down, [f"{one:,}" for one in numbers])[1:]:
            text.set_in_layout(False)  # The head or the first number is the widest.
    caption = "missing cells"
    if rarer := len(found.counts) - len(grid):
        caption += f"\nnot shown: {rarer:,} patterns, in {len(frame) - counts.sum():,} rows"
    axes.set_xlabel(caption, fontsize="small")
    canvas.add_legend(figure, {"observed": canvas.OBSERVED, "missing": canvas.IMPUTED})
    return figure


@names_keywords
def fluxplot(
    data: DataOrMids, local: Columns | None = None, *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw each column's outflux against its influx, for a table or a `Mids`; see `flux`.

    Columns high on the left are good predictors. Labels go where there is room, those of the
    lowest outflux first.
    """
    table = flux(data, local).dropna(subset=["influx", "outflux"]).sort_values("outflux")
    if table.empty:
        raise FcsValueError("Flux is not defined here: it needs both missing and observed values.")
    figure = canvas.prepare_figure(figure, 5.2, 5.2)
    axes = canvas.style_axes(figure.add_subplot())
    axes.plot([0, 1], [1, 0], color=canvas.GUIDE, linestyle="--", linewidth=0.8)
    axes.scatter(table["influx"], table["outflux"], 18, color=canvas.OBSERVED, zorder=3)
    axes.set(
        xlim=_FLUX_LIMITS, ylim=_FLUX_LIMITS, xlabel="influx", ylabel="outflux", aspect="equal"
    )
    names = [canvas.shorten(label, 18) for label in table.index]
    if unnamed := _label_points(axes, table[["influx", "outflux"]].to_numpy(), names):
        axes.set_title(f"{unnamed} crowded points have no label", fontsize="small", loc="right")
    return figure


def _label_points(axes: Axes, points: np.ndarray, names: Sequence[str]) -> int:
    """Put each name in the nearest free place by its point; return how many found none."""
    wide, high = _LETTER
    gaps, rises = np.repeat(_OFFSETS * np.array(_LETTER), 2, axis=0).T
    is_left = np.arange(len(gaps)) % 2 == 1
    taken, leaders = np.hstack([points - wide / 2, points + wide / 2]), []
    for (x, y), name in zip(points, names, strict=True):
        ends, middles = x + np.where(is_left, -gaps, gaps), y + rises
        lows = np.column_stack([ends - is_left * wide * len(name), middles - high / 2])
        highs = lows + np.array([wide * len(name), 0.99 * high])
        overlaps = ((taken[:, None, :2] < highs) & (taken[:, None, 2:] > lows)).all(axis=2)
        is_inside = ((lows > _FLUX_LIMITS[0]) & (highs < _FLUX_LIMITS[1])).all(axis=1)
        for at in np.flatnonzero(is_inside & ~overlaps.any(axis=0))[:1]:
            taken = np.vstack([taken, [*lows[at], *highs[at]]])
            leaders.append([(x, y), (ends[at], middles[at])])
            style = {"ha": "right" if is_left[at] else "left", "va": "center", **canvas.TEXT}
            axes.text(ends[at], middles[at], name, size="small", in_layout=False, **style)
    axes.add_collection(LineCollection(leaders, colors=canvas.GUIDE, linewidths=0.5))
    return len(points) - len(leaders)
