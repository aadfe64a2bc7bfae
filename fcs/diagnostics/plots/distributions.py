"""Observed against imputed values: a panel for each column, or two columns against each other."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import FigureBase
from matplotlib.ticker import PercentFormatter
from pandas.api.types import is_list_like

from fcs.data.arguments import Columns, check_count
from fcs.data.columns import read_column
from fcs.data.frames import stacked
from fcs.diagnostics.plots import canvas
from fcs.diagnostics.scales import ColumnScale, column_scale, imputed_columns, scale_of
from fcs.engine.plan.arguments import Labels
from fcs.errors import FcsValueError, names_keywords
from fcs.expressions import Expression, parse_expression
from fcs.expressions.expression import column_expression, with_level_check
from fcs.expressions.syntax import parse
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of

_MOST_STRIPS = 20
_MOST_IN_STRIP = 300
_MOST_OUTLIERS = 30
_FEWEST_FOR_CURVE = 3
_MOST_BARS = 10
_FEW_VALUES = 6
_FIRST_CHECKED = 1000
_QUANTILE_SAMPLE = 20_000
_MOST_SCATTERED = 1500
_MOST_TICKS = 10


class _Cells(NamedTuple):
    """A column's (n,) `observed` and (m, cells) `imputed` values, as numbers on its `scale`."""

    scale: ColumnScale
    observed: np.ndarray
    imputed: np.ndarray


@names_keywords
def densityplot(
    imp: Mids, columns: Columns | None = None, *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw each column's observed density, and that of its imputed cells in each imputation.

    Unlike R's, all curves of a panel share a bandwidth, so that their widths can be compared.
    One or two cells get ticks, and categories get bars.
    """
    return _plot_by_column(check_mids(imp, "densityplot"), columns, figure, _draw_densities)


@names_keywords
def stripplot(
    imp: Mids, columns: Columns | None = None, *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw each column's observed values at 0, and its imputed cells in the first 20 imputations.

    A strip of more than 300 values shows evenly spaced quantiles, extremes included. Categories
    get bars.
    """
    return _plot_by_column(check_mids(imp, "stripplot"), columns, figure, _draw_strips)


@names_keywords
def bwplot(
    imp: Mids, columns: Columns | None = None, *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw a box of each column's observed values at 0, and of the first 20 imputations' cells.

    Whiskers reach the last value within 1.5 interquartile ranges. Categories get bars.
    """
    return _plot_by_column(check_mids(imp, "bwplot"), columns, figure, _draw_boxes)


def _plot_by_column(
    imp: Mids, columns: Any, figure: FigureBase | None, draw: Callable[[Axes, _Cells], None]
) -> FigureBase:
    labels = imputed_columns(imp, columns)
    figure, panels = canvas.make_panels(figure, len(labels))
    for label, axes in zip(labels, panels, strict=True):
        scale = scale_of(imp, label)
        imputed = np.array([scale.numbers(own) for own in record_of(imp).imputed[label].values])
        cells = _Cells(scale, scale.original[~scale.column.missing], imputed)
        canvas.set_title(axes, label)
        if not scale.column.usable or np.isnan(imputed).all():
            canvas.add_note(axes, "cannot be summarised")
        elif scale.kind == "category":
            _draw_shares(axes, cells)
        elif (values := _few_values(cells)) is not None:
            _draw_shares(axes, cells, values)
        else:
            draw(axes, cells)
    canvas.add_legend(figure, {"observed": canvas.OBSERVED, "imputed": canvas.IMPUTED})
    return figure


def _draw_densities(axes: Axes, cells: _Cells) -> None:
    observed, imputed = cells.observed, cells.imputed
    low, high = _axis_range(observed, imputed)
    if low == high:
        canvas.add_note(axes, "all values are the same")
        return
    width = _bandwidth(observed, imputed)
    grid = np.linspace(low - 3 * width, high + 3 * width, 512)
    offset, factor, unit = canvas.use_scale(axes.xaxis, cells.scale, canvas.largest_size(grid))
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


def _prepare_strips(axes: Axes, cells: _Cells) -> list[tuple[int, np.ndarray, str]]:
    """Set up the axes; return each imputation's number, sorted numbers and colour."""
    m, sets = len(cells.imputed), [cells.observed, *cells.imputed[:_MOST_STRIPS]]
    offset, factor, unit = canvas.use_scale(axes.yaxis, cells.scale, canvas.largest_size(*sets))
    axes.xaxis.set_major_locator(canvas.RoundTicks(7, 2, integer=True))
    part = f" (first {_MOST_STRIPS} of {m})" if m > _MOST_STRIPS else ""
    axes.set(xlim=(-0.7, len(sets) - 0.3), xlabel=f"imputation{part}", ylabel=unit)
    ordered = (offset + factor * np.sort(own[~np.isnan(own)]) for own in sets)
    colours = [canvas.OBSERVED, *[canvas.IMPUTED] * (len(sets) - 1)]
    return [(at, own, colours[at]) for at, own in enumerate(ordered) if len(own)]


def _draw_strips(axes: Axes, cells: _Cells) -> None:
    numbers, sets, colours = zip(*_prepare_strips(axes, cells), strict=True)
    shown = [ordered[canvas.evenly_spaced(len(ordered), _MOST_IN_STRIP)] for ordered in sets]
    sizes = list(map(len, shown))
    x = np.repeat(numbers, sizes) + canvas.jitter(sum(sizes), 0.6)
    shades = np.repeat(to_rgba_array(list(colours), alpha=0.6), sizes, axis=0)
    axes.scatter(x, np.concatenate(shown), 14 if len(x) < 500 else 5, shades, linewidths=0)


def _draw_boxes(axes: Axes, cells: _Cells) -> None:
    boxes, dots, colours = [], [], []
    lines: list[Any] = []
    for at, ordered, colour in _prepare_strips(axes, cells):
        first, median, third = np.quantile(ordered, [0.25, 0.5, 0.75])
        reach = 1.5 * (third - first)
        is_inside = (ordered >= first - reach) & (ordered <= third + reach)
        low, high = ordered[is_inside][[0, -1]]
        left, right = at - 0.35, at + 0.35
        boxes.append([(left, first), (right, first), (right, third), (left, third)])
        lines += [[(at, low), (at, first)], [(at, third), (at, high)]]
        lines.append([(left, median), (right, median)])
        outliers = ordered[~is_inside]
        shown = outliers[canvas.evenly_spaced(len(outliers), _MOST_OUTLIERS)]
        dots += [(at, y, colour) for y in shown]
        colours.append(colour)
    faces = to_rgba_array(colours, alpha=0.25)
    axes.add_collection(PolyCollection(boxes, facecolors=faces, edgecolors=colours, lw=0.8))
    axes.add_collection(LineCollection(lines, colors=np.repeat(colours, 3), lw=[0.8, 0.8, 2]))
    if dots:
        x, y, shades = zip(*dots, strict=True)
        axes.scatter(x, y, 5, shades, linewidths=0)
    axes.autoscale_view(scalex=False)


def _few_values(cells: _Cells) -> np.ndarray | None:
    """Return the values of a numeric column that only repeats a few whole numbers, such as 0/1."""
    first = cells.observed[:_FIRST_CHECKED]
    if cells.scale.kind != "number" or len(np.unique(first)) > _FEW_VALUES:
        return None
    values = np.union1d(pd.unique(cells.observed), pd.unique(cells.imputed.ravel()))
    is_few = len(values) <= min(_FEW_VALUES, len(cells.observed) / 3)
    return values if is_few and (values % 1 == 0).all() else None


def _draw_shares(axes: Axes, cells: _Cells, values: np.ndarray | None = None) -> None:
    """Draw a pair of bars for each level, or each of `values`; a line spans the imputations."""
    if values is None:
        assert cells.scale.levels is not None
        names, values = list(cells.scale.levels), np.arange(len(cells.scale.levels))
    else:
        names = [f"{value:.0f}" for value in values]
    shares = np.array([_shares(own, values) for own in (cells.observed, *cells.imputed)])
    if len(names) > _MOST_BARS:
        weight = np.maximum(shares[0], shares[1:].mean(axis=0))
        kept = np.sort(np.argsort(-weight, kind="stable")[: _MOST_BARS - 1])
        names = [*(names[at] for at in kept), f"{len(names) - len(kept)} others"]
        shares = np.column_stack([shares[:, kept], np.delete(shares, kept, axis=1).sum(axis=1)])
    places, imputed = np.arange(len(names)), shares[1:]
    axes.barh(places - 0.2, shares[0], 0.4, color=canvas.OBSERVED)
    axes.barh(places + 0.2, imputed.mean(axis=0), 0.4, color=canvas.IMPUTED)
    axes.hlines(places + 0.2, imputed.min(axis=0), imputed.max(axis=0), "black", linewidth=0.8)
    axes.set_yticks(places, [canvas.shorten(name, 16) for name in names], **canvas.TEXT)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _shares(numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
    codes = np.searchsorted(values, numbers[~np.isnan(numbers)])
    return np.bincount(codes, minlength=len(values)) / max(len(codes), 1)


def _sample(numbers: np.ndarray) -> np.ndarray:
    """Enough of the numbers to place a quantile."""
    some = numbers.ravel()
    if len(some) > _QUANTILE_SAMPLE:
        some = np.random.default_rng(0).choice(some, _QUANTILE_SAMPLE)
    return some[~np.isnan(some)]


def _bandwidth(observed: np.ndarray, imputed: np.ndarray) -> float:
    """Silverman's rule, for a size between the number observed and the number imputed."""
    values = _sample(np.concatenate([observed, imputed[0]]))
    values = values if len(values) else _sample(imputed)
    first, third = np.quantile(values, [0.25, 0.75])
    sd = np.std(values - values[0])
    spread = min(sd, (third - first) / 1.34) or sd or np.ptp(_axis_range(observed, imputed)) / 10
    size = np.sqrt(max(len(observed), 1) * imputed.shape[1])
    # Narrower kernels would turn counts into a comb.
    least = 0.6 if (values % 1 == 0).all() else 0
    return float(max(0.9 * spread * size**-0.2, least))


def _axis_range(*sets: np.ndarray) -> tuple[float, float]:
    """The range of all numbers, less any so remote that the rest would shrink to a spike."""
    filled = [(numbers, some) for numbers in sets if len(some := _sample(numbers))]
    tails = np.array([np.quantile(some, [0.025, 0.975], method="nearest") for _, some in filled])
    low, high = tails.min(), tails.max()
    lowest = min(np.fmin.reduce(numbers, axis=None) for numbers, _ in filled)
    highest = max(np.fmax.reduce(numbers, axis=None) for numbers, _ in filled)
    margin = 1.5 * (high - low) or np.inf
    return max(lowest, low - margin), min(highest, high + margin)


def density(numbers: np.ndarray, grid: np.ndarray, width: float) -> np.ndarray:
    """A Gaussian kernel density on an even `grid`, in linear time: round to it, and convolve.

    Numbers off the grid keep their mass.
    """
    step = (grid[-1] - grid[0]) / (len(grid) - 1)
    places = np.rint((numbers - grid[0]) / step)
    inside = places[(places >= 0) & (places < len(grid))].astype(np.intp)
    half = min(int(np.ceil(4 * width / step)), len(grid))
    kernel = np.exp(-0.5 * (np.arange(-half, half + 1) * step / width) ** 2)
    smooth = np.convolve(np.bincount(inside, minlength=len(grid)), kernel / kernel.sum())
    return smooth[half:-half] / (step * max(np.count_nonzero(~np.isnan(numbers)), 1))


@names_keywords
def xyplot(
    imp: Mids,
    x: Hashable,
    y: Hashable = None,
    *,
    imputations: int | Sequence[int] | None = None,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Draw column `y` against `x` in each of `imputations`, by default the first six.

    ``xyplot(imp, "y ~ x")`` is the same, and so is ``"y ~ x | .imp"``. Either side may be an
    expression, as in ``"log(y) ~ I(x / 100)"``. A row is red if y was imputed, and orange if only
    x was. Where a colour has more than 1,500 rows, all panels show the same random sample of them.
    """
    record = record_of(check_mids(imp, "xyplot"))
    pair = _axis_variables(Labels(record.data), x, y)
    numbers = _imputation_numbers(imputations, imp.m)
    state = np.zeros(len(record.data), dtype=np.int8)
    for code, variable in enumerate(pair, 1):
        for label in record.imputed.keys() & variable.columns:
            state[record.imputed[label].rows] = code
    rng = np.random.default_rng(0)
    groups = [np.flatnonzero(state == code) for code in range(3)]
    samples = [rng.choice(own, min(len(own), _MOST_SCATTERED), replace=False) for own in groups]
    rows = rng.permutation(np.concatenate(samples))
    colours = [canvas.OBSERVED, canvas.ACCENT, canvas.IMPUTED]
    size, alpha = (16, 0.8) if len(rows) < 200 else (6, 0.6)
    shown = [_axis_values(imp, variable, rows, numbers) for variable in pair]
    figure, panels = canvas.make_panels(figure, len(numbers))
    bottom = [axes.xaxis for axes in canvas.tick_edge_only(panels, "x")]
    left = [axes.yaxis for axes in canvas.tick_edge_only(panels, "y")]
    across, up = _place_on_axis(bottom, *shown[0]), _place_on_axis(left, *shown[1])
    shades = to_rgba_array(colours, alpha)[state[rows]]
    for axes, number, xs, ys in zip(panels, numbers, across, up, strict=True):
        axes.scatter(xs, ys, size, shades, linewidths=0)
        canvas.set_title(axes, f"imputation {number}")
    # Shared only now, because each scatter would rescale all the panels that share with it.
    for axes in panels:
        if axes.xaxis is not bottom[0]:
            axes.sharex(bottom[0].axes)
        if axes.yaxis is not left[0]:
            axes.sharey(left[0].axes)
    panels[0].autoscale_view()
    names = ["observed", *(f"{canvas.shorten(one.column.label, 20)} imputed" for one, _ in shown)]
    for code, (group, sample) in enumerate(zip(groups, samples, strict=True)):
        names[code] += f"\n({len(sample):,} of {len(group):,})" * (len(sample) < len(group))
    canvas.add_legend(figure, {names[code]: colours[code] for code in np.unique(state[rows])})
    return figure


def _axis_variables(labels: Labels, x: Any, y: Any) -> list[Expression]:
    """What goes across and what goes up: two columns, or the sides of the formula `x`."""
    if y is not None:
        positions = labels.position(x, "x"), labels.position(y, "y")
        return [column_expression(labels.names[at]) for at in positions]
    usage = FcsValueError("xyplot needs two columns: xyplot(imp, 'x', 'y') or 'y ~ x'.")
    tree = parse(x) if isinstance(x, str) and "~" in x else None
    if tree is None or not tree.is_infix("~") or len(tree.args) != 2:
        raise usage
    left, right = tree.args
    if right.is_infix("|"):
        right, *panels = right.args
        if {node.value for one in panels for node in one.walk() if node.kind == "name"} != {".imp"}:
            raise FcsValueError(
                "xyplot draws a panel for each imputation, so only .imp may follow the '|'. "
                "To see one group, use imp.filter."
            )
    sides = [parse_expression(side.text, labels.names) for side in (right, left)]
    # To lattice, a + b means two variables and not their sum.
    if not all(side.columns and not side.node.is_infix("+") for side in sides):
        raise usage
    return sides


def _imputation_numbers(given: Any, m: int) -> list[int]:
    if given is None:
        return list(range(1, min(m, 6) + 1))
    numbers = list(given) if is_list_like(given) else [given]
    for number in numbers or [given]:
        check_count("imputations", number)
        if number > m:
            raise FcsValueError(f"There is no imputation {number}: they run from 1 to {m}.")
    return numbers


def _axis_values(
    imp: Mids, variable: Expression, rows: np.ndarray, numbers: list[int]
) -> tuple[ColumnScale, np.ndarray]:
    """Return a variable's scale, and its `rows` in each of the imputations `numbers`."""
    tables = (imp.to_pandas().complete(k, columns=list(variable.columns)) for k in numbers)
    if variable.node.kind == "name":
        scale = scale_of(imp, variable.column)
        if scale.levels is None and (why := scale.column.unusable):
            raise FcsValueError(f"Column {variable.column!r} {why}, so xyplot cannot draw it.")
        return scale, np.array([scale.numbers(table.iloc[rows, 0].array) for table in tables])
    checked = with_level_check([variable], tables)
    values = stacked([pd.Series(variable.evaluate(table)[rows]) for table in checked])
    column = read_column(variable.text, values.mask(values.isin([-np.inf, np.inf])))
    return column_scale(column), column.values.reshape(len(numbers), -1)


def _place_on_axis(edge: Sequence[Axis], scale: ColumnScale, numbers: np.ndarray) -> np.ndarray:
    """Label an `edge` of panels for a column, and return where its numbers go."""
    offset, factor, unit = canvas.use_scale(edge[0], scale, canvas.largest_size(numbers))
    is_x, suffix = isinstance(edge[0], XAxis), f" ({unit})" * bool(unit)
    name = canvas.shorten(scale.column.label, 28 if is_x else 24 - len(suffix)) + suffix
    for axis in edge:
        axis.set_label_text(name, **canvas.TEXT)
    if scale.levels is None:
        return offset + factor * numbers
    ticks = canvas.evenly_spaced(len(scale.levels), _MOST_TICKS)
    names = [canvas.shorten(level, 14) for level in scale.levels[ticks]]
    is_crowded = is_x and len(names) * max(map(len, names), default=0) > 30
    for axis in edge:
        axis.set_ticks(ticks, names, rotation=90 * is_crowded, **canvas.TEXT)
    return numbers + canvas.jitter(numbers.shape[1], 0.6, int(is_x))
