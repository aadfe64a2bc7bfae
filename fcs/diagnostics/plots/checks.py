"""Checks of a run: the chains' traces, and the calibration of predictions for held-out cells."""

from collections.abc import Hashable, Mapping

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import FigureBase

from fcs.data.arguments import Columns
from fcs.diagnostics.chains import traced_columns, traces_of
from fcs.diagnostics.plots import canvas
from fcs.diagnostics.scales import HeldOut, scale_of
from fcs.errors import names_keywords
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids

_COLOURS = matplotlib.color_sequences["tab10"]
_MOST_INTERVALS = 150
_BINS = 10


@names_keywords
def traceplot(
    imp: Mids, columns: Columns | None = None, *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw the mean and SD of each column's imputed cells by iteration, a line for each chain.

    Chains that have converged intermingle and show no trend. Levels count from 1.
    """
    labels = traced_columns(check_mids(imp, "traceplot"), columns)
    figure, axes = canvas.make_panels(figure, len(labels), abreast=2)
    for label, left, right in zip(labels, axes[::2], axes[1::2], strict=True):
        scale, (mean, sd) = scale_of(imp, label), traces_of(imp, label)
        if scale.kind in ("date", "duration"):
            mean, sd = scale.zero + scale.unit * (mean - scale.column.origin), scale.unit * sd
            factor, unit = canvas.time_unit(canvas.largest_size(sd))
            sd = factor * sd
            right.set_ylabel(unit)
        offset, factor, unit = canvas.use_scale(left.yaxis, scale, canvas.largest_size(mean))
        left.set_ylabel("level number" if scale.kind == "category" else unit)
        for own, trace, name in ((left, offset + factor * mean, "mean"), (right, sd, "SD")):
            canvas.set_title(own, label, f": {name}")
            _draw_panel(own, trace)
    for own in canvas.tick_edge_only(axes, "x"):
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


def plot_calibration(
    held_out: Mapping[Hashable, HeldOut], table: pd.DataFrame, depth: int, figure: FigureBase | None
) -> FigureBase:
    """Draw what was observed against what was predicted, from the parts of an `Overimputation`."""
    figure, panels = canvas.make_panels(figure, len(held_out))
    figures = table[["measure", "actual", "expected"]].itertuples(index=False)
    for (label, held), row, axes in zip(held_out.items(), figures, panels, strict=True):
        if held.scale.levels is None:
            _draw_intervals(axes, held, depth)
        else:
            _draw_reliability(axes, held)
        canvas.set_title(axes, label)
        summary = f"{row.measure} {row.actual:.0%}, expected {row.expected:.0%}"
        axes.set_xlabel(f"{axes.get_xlabel()}\n{summary}", **canvas.TEXT)
    canvas.add_legend(figure, {"observed": canvas.OBSERVED, "outside its interval": canvas.IMPUTED})
    return figure


def _draw_intervals(axes: Axes, held: HeldOut, depth: int) -> None:
    """The prediction goes across: against the truth, even a right model would look shrunken."""
    mean = held.draws.mean(axis=0)
    shown = np.argsort(mean)[canvas.evenly_spaced(len(mean), _MOST_INTERVALS)]
    numbers = np.array([mean, held.truth, held.draws[depth - 1], held.draws[-depth]])[:, shown]
    for axis in axes.xaxis, axes.yaxis:
        offset, factor, unit = canvas.use_scale(axis, held.scale, canvas.largest_size(numbers))
    mean, truth, low, high = offset + factor * numbers
    axes.vlines(mean, low, high, color=canvas.GUIDE, linewidth=0.7, alpha=0.5)
    axes.plot(mean[[0, -1]], mean[[0, -1]], color="black", linewidth=0.8)
    colours = np.where((truth < low) | (truth > high), canvas.IMPUTED, canvas.OBSERVED)
    axes.scatter(mean, truth, 8, colours, linewidths=0, zorder=3)
    axes.set(xlabel="mean imputation", ylabel="observed" + f" ({unit})" * bool(unit))


def _draw_reliability(axes: Axes, held: HeldOut) -> None:
    """Group all pairs of cell and level by the share of draws, and count how many are true."""
    pairs, truths, shares = np.zeros((3, _BINS))
    for level in np.union1d(held.truth, held.draws):
        share = (held.draws == level).mean(axis=0)
        bins = np.minimum(share * _BINS, _BINS - 1).astype(np.intp)
        pairs += np.bincount(bins, minlength=_BINS)
        truths += np.bincount(bins, held.truth == level, _BINS)
        shares += np.bincount(bins, share, _BINS)
    pairs, truths, shares = (sums[pairs > 0] for sums in (pairs, truths, shares))
    axes.plot([0, 1], [0, 1], color="black", linewidth=0.8)
    sizes = 8 + 60 * np.sqrt(pairs / pairs.max())
    axes.scatter(shares / pairs, truths / pairs, sizes, color=canvas.OBSERVED, linewidths=0)
    axes.set(xlabel="share of draws with a level", ylabel="share observed with it")
