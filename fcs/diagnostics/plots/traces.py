"""The chains' paths."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import FigureBase

from fcs.diagnostics.chains import traced_columns, traces_of
from fcs.diagnostics.plots import canvas
from fcs.diagnostics.scales import scale_of
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids
from fcs.signatures import names_keywords

_COLOURS = matplotlib.color_sequences["tab10"]


@names_keywords
def traceplot(imp: Mids, columns: Any = None, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw the mean and SD of each column's imputed cells by iteration, a line for each chain.

    Chains that have converged intermingle and show no trend. Levels count from 1.
    """
    labels = traced_columns(check_mids(imp, "traceplot"), columns)
    figure, axes = canvas.panels(figure, len(labels), abreast=2)
    for label, left, right in zip(labels, axes[::2], axes[1::2], strict=True):
        scale, (mean, sd) = scale_of(imp, label), traces_of(imp, label)
        if scale.kind in ("date", "duration"):
            mean, sd = scale.zero + scale.unit * (mean - scale.column.origin), scale.unit * sd
            factor, unit = canvas.time_unit(canvas.reach_of(sd))
            sd = factor * sd
            right.set_ylabel(unit)
        offset, factor, unit = canvas.use_scale(left.yaxis, scale, canvas.reach_of(mean))
        left.set_ylabel("level number" if scale.kind == "category" else unit)
        for own, trace, name in ((left, offset + factor * mean, "mean"), (right, sd, "SD")):
            canvas.set_title(own, label, f": {name}")
            _draw_panel(own, trace)
    for own in canvas.keep_outer(axes, "x"):
        own.set_xlabel("iteration")
    return figure


def _draw_panel(axes: Axes, trace: np.ndarray) -> None:
    length = trace.shape[1]
    if np.isnan(trace).all():
        canvas.add_note(axes, "one imputed cell")
    else:
        _draw_chains(axes, trace)
    slack = 0.05 * max(length - 1, 1)
    axes.set_xlim(1 - slack, length + slack)
    axes.xaxis.set_major_locator(canvas.RoundTicks(5, 1, integer=True))


def _draw_chains(axes: Axes, trace: np.ndarray) -> None:
    m, length = trace.shape
    points = np.stack(np.broadcast_arrays(np.arange(1, length + 1), trace), axis=-1)
    colours = [_COLOURS[chain % len(_COLOURS)] for chain in range(m)]
    if length == 1:
        axes.scatter(np.ones(m), trace[:, 0], 12, colours)
    else:
        width, alpha = (1.1, 0.9) if m <= 10 else (0.6, 0.5)
        axes.add_collection(LineCollection(list(points), colors=colours, lw=width, alpha=alpha))
    if m > 10:
        axes.plot(points[0, :, 0], trace.mean(axis=0), color="black", linewidth=1.5)
    axes.autoscale_view()
