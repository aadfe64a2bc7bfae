"""Figures, panels, colours and labels that all plots share. No global style is changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure, FigureBase
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, BboxTransform, offset_copy

from fcs.diagnostics.scales import ColumnScale
from fcs.errors import FcsTypeError, FcsValueError

OBSERVED = "#1f6fb2"
IMPUTED = "#c8304f"
ACCENT = "#e69f00"
GUIDE = "#8c8c8c"
TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Keeps a user's label from being read as mathematics."""

MOST_PANELS = 200
_PANEL_INCHES = 3.0, 2.3
_UNITS = {"days": 1, "hours": 24, "minutes": 1440, "seconds": 86400}
# Arrays of four are by side, in the order of `Bbox.extents`.
_SIDES = ["left", "bottom", "right", "top"]
_OUTWARDS = np.array([-1, -1, 1, 1])
_PAD_INCHES = np.array([0.08, 0.06, 0.08, 0.06])
# Room for a title that is wider than its panel narrows the panel in turn.
_TITLE_PASSES = 3
_MOST_SPILL_INCHES = 0.4


class GridFigure(Figure):
    """Sets its margins at each draw, until it is given margins or a layout engine.

    An engine would have `savefig` draw twice and measure each label a dozen times, which is most of
    a small plot's cost. One measurement, just before the one draw, is enough for a plain grid.
    """

    _has_own_margins = False

    def subplots_adjust(self, *args: Any, **kwargs: Any) -> None:
        self._has_own_margins = True
        super().subplots_adjust(*args, **kwargs)

    def draw(self, renderer: RendererBase) -> None:
        if self.get_layout_engine() is None and not self._has_own_margins:
            _fit_margins(self, renderer)
        super().draw(renderer)


class _PyplotFigure(GridFigure):
    def _repr_html_(self) -> str | None:
        # A notebook shows a cell's value and then every open figure, which would be this twice.
        if "inline" in matplotlib.get_backend():
            from matplotlib import pyplot

            pyplot.close(self)
        return super()._repr_html_()


class FittedFigure(GridFigure):
    """A figure outside pyplot that takes the size of the plot that is drawn on it."""


class RoundTicks(MaxNLocator):
    """A few round numbers, and none out of view, for each of which a tick would be built."""

    def __init__(self, bins: int = 4, fewest: int = 3, integer: bool = False) -> None:
        super().__init__(bins, steps=[1, 2, 5, 10], min_n_ticks=fewest, integer=integer)

    def tick_values(self, vmin: float, vmax: float) -> Any:
        ticks = np.asarray(super().tick_values(vmin, vmax))
        return ticks[np.abs(2 * ticks - vmin - vmax) <= abs(vmax - vmin) * (1 + 1e-9)]


def prepare_figure(figure: FigureBase | None, width: float, height: float) -> FigureBase:
    """Return the caller's figure, or a new one of this size that `pyplot.show` will show."""
    if figure is None:
        from matplotlib import pyplot

        return pyplot.figure(figsize=(width, height), layout="none", FigureClass=_PyplotFigure)
    if not isinstance(figure, FigureBase):
        raise FcsTypeError(
            f"figure must be a matplotlib Figure or SubFigure, not {type(figure).__name__}."
        )
    if isinstance(figure, FittedFigure):
        figure.set_size_inches(width, height)
    return figure


def check_size(count: int) -> None:
    if count > MOST_PANELS:
        raise FcsValueError(
            f"A figure holds at most {MOST_PANELS} columns or terms, not {count}. Choose some."
        )


def make_panels(
    figure: FigureBase | None, count: int, abreast: int = 1
) -> tuple[FigureBase, list[Axes]]:
    """Lay out `count` groups of `abreast` panels; the figure grows, and the panels stay legible."""
    check_size(count)
    total = count * abreast
    widest = (
        min(max(3 if count <= 3 else 2 + abreast, math.ceil(math.sqrt(0.8 * total))), 8) // abreast
    )
    n_rows = math.ceil(count / widest)
    n_columns = math.ceil(count / n_rows) * abreast
    width, height = np.multiply(_PANEL_INCHES, 1.5 if total == 1 else 1)
    figure = prepare_figure(figure, width * n_columns, height * n_rows + 0.3)
    grid = figure.add_gridspec(n_rows, n_columns)
    return figure, [style_axes(figure.add_subplot(grid[at])) for at in range(total)]


def style_axes(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize="small")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(RoundTicks())
        axis.label.set_fontsize("small")
        axis.offsetText.set_fontsize("small")
    return axes


def tick_edge_only(axes: Sequence[Axes], name: Literal["x", "y"]) -> list[Axes]:
    """Tick the "x" or "y" axis, which the panels have in common, only at the edge of their grid.

    Returns the panels that are there.
    """
    grid = axes[0].get_gridspec()
    assert grid is not None
    side, outer = ("bottom", axes[-grid.ncols :]) if name == "x" else ("left", axes[:: grid.ncols])
    for inner in set(axes).difference(outer):
        inner.tick_params(name, **{side: False, f"label{side}": False})
    return list(outer)


def shorten(label: object, most: int = 28) -> str:
    """A label on one line; a long one loses its middle, since names often differ at the end."""
    text = " ".join(str(label).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - (most + 1) // 2 :]}"


def set_title(axes: Axes, label: object, suffix: str = "") -> None:
    # Without a height matplotlib measures the ticks to find one; a `GridFigure` knows better.
    y = 1 if isinstance(axes.figure, GridFigure) else None
    axes.set_title(shorten(label, 30 - len(suffix)) + suffix, y=y, fontsize="medium", **TEXT)


def add_margin(
    axes: Axes, side: str, places: Any, texts: Sequence[str], **style: Any
) -> list[Text]:
    """Write along the "left", "right" or "top" side, at half the cost of as many ticks."""
    is_top, is_left = side == "top", side == "left"
    along = axes.get_xaxis_transform() if is_top else axes.get_yaxis_transform()
    shift = (0, 4) if is_top else (-4 if is_left else 4, 0)
    outside = offset_copy(along, axes.figure.figure, *shift, "points")
    style.update(TEXT, size="small", transform=outside)
    style["ha"] = "center" if is_top else "right" if is_left else "left"
    style["va"] = "bottom" if is_top else "center_baseline"
    points = [(place, 1) if is_top else (0 if is_left else 1, place) for place in places]
    return [axes.text(x, y, text, **style) for (x, y), text in zip(points, texts, strict=True)]


def add_note(axes: Axes, text: str) -> None:
    """Write in the middle of a panel that has nothing else to show."""
    axes.text(0.5, 0.5, text, color=GUIDE, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def add_legend(figure: FigureBase, colours: Mapping[str, str]) -> None:
    style: dict[str, Any] = {"marker": "s", "linestyle": ""}
    handles = [Line2D([], [], color=colour, **style) for colour in colours.values()]
    place: Any = "outside upper center"
    count = len(handles)
    inches = sum(0.6 + 0.085 * max(map(len, name.split("\n"))) for name in colours)
    abreast = count if inches * figure.figure.dpi <= figure.get_window_extent().width else 1
    legend = figure.legend(
        handles, [" "] * count, loc=place, ncols=abreast, frameon=False, handletextpad=0
    )
    # Set afterwards, because a legend drops a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), colours, strict=True):
        text.set(text=name, **TEXT)


class _DateTicks(dates.AutoDateLocator):
    """Also for an axis whose margins pass the years 1 to 9999, where matplotlib has no dates."""

    def __call__(self) -> Any:
        assert self.axis is not None
        epoch = dates.date2num(np.datetime64("1970-01-01"))
        low, high = np.sort(1970 + (np.array(self.axis.get_view_interval()) - epoch) / 365.2425)
        if low > 1000 and high < 9000:
            return super().__call__()
        ticks = MaxNLocator(4, integer=True).tick_values(low, high)
        years = np.unique(np.clip(ticks, 1, 9999).astype(int))
        return dates.date2num((years - 1970).astype("M8[Y]"))


def use_scale(axis: Axis, scale: ColumnScale, reach: float) -> tuple[float, float, str]:
    """Tick an axis for a column whose numbers go up to `reach`.

    Returns the offset and factor that place those numbers on it, and the name of its unit.
    """
    if scale.kind == "date":
        locator = _DateTicks(minticks=2, maxticks=6)
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        return float(dates.date2num(np.datetime64("1970-01-01"))), 1, ""
    if scale.kind == "duration":
        return 0, *time_unit(reach)
    return 0, 1, ""


def time_unit(days: float) -> tuple[float, str]:
    """The factor and name of the largest unit in which `days` is at least 3."""
    name = next((name for name, factor in _UNITS.items() if days * factor >= 3), "seconds")
    return _UNITS[name], name


def largest_size(*arrays: np.ndarray) -> float:
    """The largest size of any number in the arrays."""
    return max(float(np.fmax.reduce(np.abs(array), axis=None, initial=0)) for array in arrays)


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most `most` of the positions below `count`, evenly spread, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def jitter(count: int, width: float, axis: int = 0) -> np.ndarray:
    """Offsets that spread points over `width`, the same at every call."""
    return np.random.default_rng(axis).uniform(-width / 2, width / 2, count)


def _fit_margins(figure: Figure, renderer: RendererBase) -> None:
    specs = {
        axes: spec
        for axes in figure.axes
        if (spec := axes.get_subplotspec()) and axes.get_in_layout()
    }
    # A twin or a colour bar belongs to its panel's cell.
    cells = {axes: spec.get_topmost_subplotspec() for axes, spec in specs.items()}
    if len(shapes := {cell.get_geometry()[:2] for cell in cells.values()}) != 1:
        return
    shape, size = shapes.pop(), figure.bbox.size
    room, titles = np.full((*shape, 4), np.nan), np.zeros(shape)
    for axes, cell in cells.items():
        at = cell.rowspan.start, cell.colspan.start
        room[at] = np.fmax(room[at], _overhang(axes, renderer))
        titles[at] = max(titles[at], axes.title.get_window_extent(renderer).width)
    border, pads = _border(figure, renderer), _PAD_INCHES * figure.dpi
    for _ in range(_TITLE_PASSES):
        shares = (room + pads) / np.tile(size, 2)
        lefts, width = _place_columns(shares[..., 0], shares[..., 2], *border[::2])
        spill = np.minimum((titles - width * size[0]) / 2, _MOST_SPILL_INCHES * figure.dpi)
        room[..., ::2] = np.maximum(room[..., ::2], spill[..., None])
    tops, height = _place_columns(shares[..., 3].T, shares[..., 1].T, *border[::-2])
    if width <= 0 or height <= 0:
        return
    for axes, cell in cells.items():
        left, right = lefts[cell.colspan[0]], lefts[cell.colspan[-1]] + width
        top, bottom = 1 - tops[cell.rowspan[0]], 1 - tops[cell.rowspan[-1]] - height
        move = BboxTransform(cell.get_position(figure), Bbox([[left, bottom], [right, top]]))
        axes.set_position(specs[axes].get_position(figure).transformed(move))
        axes.set_in_layout(True)  # `set_position` takes it out.


def _place_columns(
    before: np.ndarray, after: np.ndarray, start: float, end: float
) -> tuple[np.ndarray, float]:
    """Return where each column starts, and their one width, from the room that its cells need."""
    needs = np.column_stack([before[:, 0], after[:, :-1] + before[:, 1:], after[:, -1]])
    gaps = np.fmax.reduce(needs, initial=0)
    width = (1 - start - end - gaps.sum()) / before.shape[1]
    return start + np.cumsum(gaps[:-1] + width) - width, width


def _border(figure: Figure, renderer: RendererBase) -> np.ndarray:
    """The share of the figure that its legends and titles take, from each side."""
    border = np.zeros(4)
    for artist in (*figure.legends, *figure.texts):
        box = artist.get_window_extent(renderer).transformed(figure.transFigure.inverted())
        depths = np.array([box.x1, box.y1, 1 - box.x0, 1 - box.y0])
        if artist.get_visible() and depths[side := depths.argmin()] < 0.4:
            border[side] = max(border[side], depths[side])
    return border


def _overhang(axes: Axes, renderer: RendererBase) -> np.ndarray:
    """The pixels by which a panel's labels pass each of its sides; its title only the top."""
    reaches = [_place_label(axis, renderer) for axis in (axes.xaxis, axes.yaxis) if axes.axison]
    if axes.yaxis.offsetText.get_visible() and axes.yaxis.offsetText.get_text():
        height = axes.yaxis.offsetText.get_window_extent(renderer).height
        axes.title.set_y(1 + height / axes.bbox.height)
    for artist in axes.get_children():
        if isinstance(artist, Text | Legend | Axes) and artist.get_in_layout():
            reach = _pixels_beyond(axes, artist.get_tightbbox(renderer))
            reaches.append(reach * [0, 0, 0, 1] if artist is axes.title else reach)
    return np.max(reaches, axis=0, initial=0)


def _place_label(axis: Axis, renderer: RendererBase) -> np.ndarray:
    """Pin an axis's label outside its ticks, so that matplotlib need not measure them again."""
    axes, label, side = axis.axes, axis.label, _SIDES.index(axis.get_label_position())
    across = side % 2
    place, shift = list(label.get_position()), [0.0, 0.0]
    place[across] = 0.5  # Inside the panel, while the ticks are measured.
    axis.set_label_coords(place[0], place[1])
    reach = _pixels_beyond(axes, axis.get_tightbbox(renderer, for_layout_only=True))
    place[across] = side // 2
    shift[across] = _OUTWARDS[side] * (reach[side] / renderer.points_to_pixels(1) + axis.labelpad)
    outside = offset_copy(axes.transAxes, axes.figure.figure, shift[0], shift[1], "points")
    axis.set_label_coords(place[0], place[1], outside)
    if label.get_visible() and label.get_text():
        reach[side] = _pixels_beyond(axes, label.get_window_extent(renderer))[side]
    return reach


def _pixels_beyond(axes: Axes, box: Bbox | None) -> np.ndarray:
    if box is None or not any(box.size):
        return np.zeros(4)
    return np.fmax(_OUTWARDS * np.subtract(box.extents, axes.bbox.extents), 0)
