"""A figure that makes room for its labels.

A layout engine would have `savefig` draw twice and measure each label a dozen times, which is
most of a small plot's cost. One measurement, just before the one draw, is enough for a plain grid.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.transforms import Bbox, BboxTransform, offset_copy

# Arrays of four are by side, in the order of `Bbox.extents`.
_SIDES = ["left", "bottom", "right", "top"]
_OUTWARDS = np.array([-1, -1, 1, 1])
_PAD_INCHES = np.array([0.08, 0.06, 0.08, 0.06])
# Room for a title that is wider than its panel narrows the panel in turn.
_TITLE_PASSES = 3
_MOST_SPILL_INCHES = 0.4


class GridFigure(Figure):
    """Sets its margins at each draw, until it is given margins or a layout engine."""

    _has_own_margins = False

    def subplots_adjust(self, *args: Any, **kwargs: Any) -> None:
        self._has_own_margins = True
        super().subplots_adjust(*args, **kwargs)

    def draw(self, renderer: RendererBase) -> None:
        if self.get_layout_engine() is None and not self._has_own_margins:
            _fit(self, renderer)
        super().draw(renderer)


def _fit(figure: Figure, renderer: RendererBase) -> None:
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
        lefts, width = _spread(shares[..., 0], shares[..., 2], *border[::2])
        spill = np.minimum((titles - width * size[0]) / 2, _MOST_SPILL_INCHES * figure.dpi)
        room[..., ::2] = np.maximum(room[..., ::2], spill[..., None])
    tops, height = _spread(shares[..., 3].T, shares[..., 1].T, *border[::-2])
    if width <= 0 or height <= 0:
        return
    for axes, cell in cells.items():
        left, right = lefts[cell.colspan[0]], lefts[cell.colspan[-1]] + width
        top, bottom = 1 - tops[cell.rowspan[0]], 1 - tops[cell.rowspan[-1]] - height
        move = BboxTransform(cell.get_position(figure), Bbox([[left, bottom], [right, top]]))
        axes.set_position(specs[axes].get_position(figure).transformed(move))
        axes.set_in_layout(True)  # `set_position` takes it out.


def _spread(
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
    reaches = [_with_label(axis, renderer) for axis in (axes.xaxis, axes.yaxis) if axes.axison]
    if axes.yaxis.offsetText.get_visible() and axes.yaxis.offsetText.get_text():
        height = axes.yaxis.offsetText.get_window_extent(renderer).height
        axes.title.set_y(1 + height / axes.bbox.height)
    for artist in axes.get_children():
        if isinstance(artist, Text | Legend | Axes) and artist.get_in_layout():
            reach = _beyond(axes, artist.get_tightbbox(renderer))
            reaches.append(reach * [0, 0, 0, 1] if artist is axes.title else reach)
    return np.max(reaches, axis=0, initial=0)


def _with_label(axis: Axis, renderer: RendererBase) -> np.ndarray:
    """Pin an axis's label outside its ticks, so that matplotlib need not measure them again."""
    axes, label, side = axis.axes, axis.label, _SIDES.index(axis.get_label_position())
    across = side % 2
    place, shift = list(label.get_position()), [0.0, 0.0]
    place[across] = 0.5  # Inside the panel, while the ticks are measured.
    axis.set_label_coords(place[0], place[1])
    reach = _beyond(axes, axis.get_tightbbox(renderer, for_layout_only=True))
    place[across] = side // 2
    shift[across] = _OUTWARDS[side] * (reach[side] / renderer.points_to_pixels(1) + axis.labelpad)
    outside = offset_copy(axes.transAxes, axes.figure.figure, shift[0], shift[1], "points")
    axis.set_label_coords(place[0], place[1], outside)
    if label.get_visible() and label.get_text():
        reach[side] = _beyond(axes, label.get_window_extent(renderer))[side]
    return reach


def _beyond(axes: Axes, box: Bbox | None) -> np.ndarray:
    if box is None or not any(box.size):
        return np.zeros(4)
    return np.fmax(_OUTWARDS * np.subtract(box.extents, axes.bbox.extents), 0)
