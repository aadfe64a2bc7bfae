"""What was observed in held-out cells, against what was predicted."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from fcs.diagnostics.overimputation import HeldOut, Overimputation
from fcs.diagnostics.plots import canvas

_MOST_INTERVALS = 150
_BINS = 10


def calibration_plot(result: Overimputation, figure: FigureBase | None) -> FigureBase:
    figure, panels = canvas.panels(figure, len(result.held_out))
    figures = result.table[["measure", "actual", "expected"]].itertuples(index=False)
    for (label, held), row, axes in zip(result.held_out.items(), figures, panels, strict=True):
        if held.scale.levels is None:
            _draw_intervals(axes, held, result.depth)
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
    shown = np.argsort(mean)[canvas.spaced(len(mean), _MOST_INTERVALS)]
    numbers = np.array([mean, held.truth, held.draws[depth - 1], held.draws[-depth]])[:, shown]
    for axis in axes.xaxis, axes.yaxis:
        offset, factor, unit = canvas.use_scale(axis, held.scale, canvas.reach_of(numbers))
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
