"""Two columns against each other, a panel for each imputation."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import to_rgba_array
from matplotlib.figure import FigureBase
from pandas.api.types import is_list_like

from fcs.diagnostics.scales import Scale, scale_of
from fcs.errors import FcsValueError, check_count
from fcs.expressions import parse_formula
from fcs.plan.labels import Labels
from fcs.plots import canvas
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids
from fcs.signatures import names_keywords

_MOST_POINTS = 1500
_MOST_TICKS = 10


@names_keywords
def xyplot(
    imp: Mids, x: Any, y: Any = None, *, imputations: Any = None, figure: FigureBase | None = None
) -> FigureBase:
    """Draw column `y` against `x` in each of `imputations`, by default the first six.

    ``xyplot(imp, "y ~ x")`` is the same. A row is red if y was imputed, and orange if only x was.
    Where a colour has more than 1,500 rows, all panels show the same random sample of them.
    """
    record = check_mids(imp, "xyplot")._record
    labels, numbers = _pair(Labels(record.data), x, y), _numbers(imputations, imp.m)
    scales = [scale_of(imp, label) for label in labels]
    state = np.zeros(len(record.data), dtype=np.int8)
    for code, label in enumerate(labels, 1):
        if label in record.imputed:
            state[record.imputed[label].rows] = code
    rng = np.random.default_rng(0)
    groups = [np.flatnonzero(state == code) for code in range(3)]
    samples = [rng.choice(own, min(len(own), _MOST_POINTS), replace=False) for own in groups]
    rows = rng.permutation(np.concatenate(samples))
    colours = [canvas.OBSERVED, canvas.ACCENT, canvas.IMPUTED]
    size, alpha = (16, 0.8) if len(rows) < 200 else (6, 0.6)
    figure, panels = canvas.panels(figure, len(numbers))
    bottom = [axes.xaxis for axes in canvas.keep_outer(panels, "x")]
    left = [axes.yaxis for axes in canvas.keep_outer(panels, "y")]
    across = _placed(bottom, scales[0], _completed(imp, scales[0], rows, numbers))
    up = _placed(left, scales[1], _completed(imp, scales[1], rows, numbers))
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
    names = ["observed", *(f"{canvas.short(label, 20)} imputed" for label in labels)]
    for code, (group, sample) in enumerate(zip(groups, samples, strict=True)):
        names[code] += f"\n({len(sample):,} of {len(group):,})" * (len(sample) < len(group))
    canvas.add_legend(figure, {names[code]: colours[code] for code in np.unique(state[rows])})
    return figure


def _pair(labels: Labels, x: Any, y: Any) -> list[Hashable]:
    if y is None:
        formula = parse_formula(x, labels.names) if isinstance(x, str) and "~" in x else None
        right = [term.column for term in formula.terms] if formula else []
        left = formula and formula.response
        if not (formula and left and left.node.kind == "name") or len(right) != 1 or None in right:
            raise FcsValueError("xyplot needs two columns: xyplot(imp, 'x', 'y') or 'y ~ x'.")
        x, y = right[0], formula.response_columns[0]
    return [labels.names[labels.position(label, name)] for label, name in ((x, "x"), (y, "y"))]


def _numbers(given: Any, m: int) -> list[int]:
    if given is None:
        return list(range(1, min(m, 6) + 1))
    numbers = list(given) if is_list_like(given) else [given]
    for number in numbers or [given]:
        check_count("imputations", number)
        if number > m:
            raise FcsValueError(f"There is no imputation {number}: they run from 1 to {m}.")
    return numbers


def _completed(imp: Mids, scale: Scale, rows: np.ndarray, numbers: list[int]) -> np.ndarray:
    """Return some `rows` of a column in the imputations `numbers`: (imputations, rows)."""
    completed = np.tile(scale.original[rows], (len(numbers), 1))
    if held := imp._record.imputed.get(scale.column.label):
        is_imputed = np.isin(rows, held.rows)
        places = np.searchsorted(held.rows, rows[is_imputed])
        completed[:, is_imputed] = [scale.numbers(held.values[k - 1][places]) for k in numbers]
    return completed


def _placed(edge: Sequence[Axis], scale: Scale, numbers: np.ndarray) -> np.ndarray:
    """Label an `edge` of panels for a column, and return where its numbers go."""
    offset, factor, unit = canvas.use_scale(edge[0], scale, canvas.reach_of(numbers))
    is_x, suffix = isinstance(edge[0], XAxis), f" ({unit})" * bool(unit)
    name = canvas.short(scale.column.label, 28 if is_x else 24 - len(suffix)) + suffix
    for axis in edge:
        axis.set_label_text(name, **canvas.TEXT)
    if scale.levels is None:
        return offset + factor * numbers
    ticks = canvas.spaced(len(scale.levels), _MOST_TICKS)
    names = [canvas.short(level, 14) for level in scale.levels[ticks]]
    is_crowded = is_x and len(names) * max(map(len, names), default=0) > 30
    for axis in edge:
        axis.set_ticks(ticks, names, rotation=90 * is_crowded, **canvas.TEXT)
    return numbers + canvas.jitter(numbers.shape[1], 0.6, int(is_x))
