"""Two columns against each other, a panel for each imputation."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import to_rgba_array
from matplotlib.figure import FigureBase
from pandas.api.types import is_list_like

from fcs.data.checks import check_count
from fcs.data.column import LevelColumn
from fcs.data.columns import read_column
from fcs.data.frames import stacked
from fcs.diagnostics.plots import canvas
from fcs.diagnostics.scales import Scale, scale_of
from fcs.engine.plan.arguments import Labels
from fcs.errors import FcsValueError
from fcs.expressions import Expression, parse_expression
from fcs.expressions.expression import with_level_check
from fcs.expressions.syntax import parse
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of
from fcs.signatures import names_keywords

_MOST_POINTS = 1500
_MOST_TICKS = 10


class _Variable(NamedTuple):
    """What an axis shows: a column, or an `expression` of the columns `sources`."""

    label: Hashable
    sources: tuple[Hashable, ...]
    expression: Expression | None = None


@names_keywords
def xyplot(
    imp: Mids, x: Any, y: Any = None, *, imputations: Any = None, figure: FigureBase | None = None
) -> FigureBase:
    """Draw column `y` against `x` in each of `imputations`, by default the first six.

    ``xyplot(imp, "y ~ x")`` is the same, and so is ``"y ~ x | .imp"``. Either side may be an
    expression, as in ``"log(y) ~ I(x / 100)"``. A row is red if y was imputed, and orange if only
    x was. Where a colour has more than 1,500 rows, all panels show the same random sample of them.
    """
    record = record_of(check_mids(imp, "xyplot"))
    pair, numbers = _pair(Labels(record.data), x, y), _numbers(imputations, imp.m)
    state = np.zeros(len(record.data), dtype=np.int8)
    for code, variable in enumerate(pair, 1):
        for label in record.imputed.keys() & variable.sources:
            state[record.imputed[label].rows] = code
    rng = np.random.default_rng(0)
    groups = [np.flatnonzero(state == code) for code in range(3)]
    samples = [rng.choice(own, min(len(own), _MOST_POINTS), replace=False) for own in groups]
    rows = rng.permutation(np.concatenate(samples))
    colours = [canvas.OBSERVED, canvas.ACCENT, canvas.IMPUTED]
    size, alpha = (16, 0.8) if len(rows) < 200 else (6, 0.6)
    shown = [_shown(imp, variable, rows, numbers) for variable in pair]
    figure, panels = canvas.panels(figure, len(numbers))
    bottom = [axes.xaxis for axes in canvas.keep_outer(panels, "x")]
    left = [axes.yaxis for axes in canvas.keep_outer(panels, "y")]
    across, up = _placed(bottom, *shown[0]), _placed(left, *shown[1])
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
    names = ["observed", *(f"{canvas.short(one.label, 20)} imputed" for one in pair)]
    for code, (group, sample) in enumerate(zip(groups, samples, strict=True)):
        names[code] += f"\n({len(sample):,} of {len(group):,})" * (len(sample) < len(group))
    canvas.add_legend(figure, {names[code]: colours[code] for code in np.unique(state[rows])})
    return figure


def _pair(labels: Labels, x: Any, y: Any) -> list[_Variable]:
    if y is None:
        x, y = _sides(x, labels)
    pair = []
    for given, name in ((x, "x"), (y, "y")):
        if not isinstance(given, Expression):
            pair.append(_Variable(label := labels.names[labels.position(given, name)], (label,)))
        elif given.column is not None:
            pair.append(_Variable(given.column, given.columns))
        else:
            pair.append(_Variable(given.text, given.columns, given))
    return pair


def _sides(text: Any, labels: Labels) -> tuple[Expression, Expression]:
    """The right and the left of ``y ~ x`` or ``y ~ x | .imp``."""
    usage = FcsValueError("xyplot needs two columns: xyplot(imp, 'x', 'y') or 'y ~ x'.")
    tree = parse(text) if isinstance(text, str) and "~" in text else None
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
    return sides[0], sides[1]


def _numbers(given: Any, m: int) -> list[int]:
    if given is None:
        return list(range(1, min(m, 6) + 1))
    numbers = list(given) if is_list_like(given) else [given]
    for number in numbers or [given]:
        check_count("imputations", number)
        if number > m:
            raise FcsValueError(f"There is no imputation {number}: they run from 1 to {m}.")
    return numbers


def _shown(
    imp: Mids, variable: _Variable, rows: np.ndarray, numbers: list[int]
) -> tuple[Scale, np.ndarray]:
    """Return a variable's scale, and its `rows` in the imputations `numbers`."""
    if variable.expression is None:
        scale = scale_of(imp, variable.label)
        return scale, _completed(imp, scale, rows, numbers)
    completed = (imp.to_pandas().complete(k, columns=list(variable.sources)) for k in numbers)
    tables = with_level_check([variable.expression], completed)
    values = stacked([pd.Series(variable.expression.evaluate(table)[rows]) for table in tables])
    column = read_column(variable.label, values.mask(values.isin([-np.inf, np.inf])))
    scale = Scale(column, "number")
    if isinstance(column, LevelColumn):
        scale = Scale(column, "category", pd.Index(list(column.levels), tupleize_cols=False))
    return scale, column.values.reshape(len(numbers), -1)


def _completed(imp: Mids, scale: Scale, rows: np.ndarray, numbers: list[int]) -> np.ndarray:
    """Return some `rows` of a column in the imputations `numbers`: (imputations, rows)."""
    completed = np.tile(scale.original[rows], (len(numbers), 1))
    if held := record_of(imp).imputed.get(scale.column.label):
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
