import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from numpy.testing import assert_allclose
from support.cases import quiet

import fcs
from fcs.diagnostics.plots.canvas import RoundTicks

HUGE, TINY, KIND = "A VERY LONG NAME IN WIDE CAPITAL LETTERS", "a small quantity " * 3, "kind " * 9


@pytest.fixture(scope="module")
def wordy():
    """Long names and levels, and numbers whose axes need an offset."""
    rng = np.random.default_rng(0)
    levels = rng.choice([f"a long level, number {k}" for k in range(3)], 60)
    data = pd.DataFrame({HUGE: 1e7 + rng.normal(size=60), TINY: rng.normal(0, 1e-7, 60)})
    data[KIND] = levels
    return quiet(data.mask(rng.random(data.shape) < 0.2), m=5, maxit=2, n_jobs=1)


def assert_legible(figure, monkeypatch):
    """No text that is drawn leaves the figure, or meets another text or a panel."""
    boxes, draw = [], Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            boxes.append((text.get_text(), text.get_window_extent(renderer).frozen()))
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", record)
    figure.canvas.draw()
    assert boxes
    boxes += {tuple(axes.bbox.extents): ("panel", axes.bbox) for axes in figure.axes}.values()
    assert [name for name, box in boxes if min(*box.min, *(figure.bbox.max - box.max)) < 0] == []
    assert [(a, b) for (a, one), (b, two) in combinations(boxes, 2) if one.overlaps(two)] == []


@pytest.mark.parametrize(
    "plot",
    [
        fcs.traceplot,
        fcs.densityplot,
        fcs.bwplot,
        fcs.plot_pattern,
        lambda imp: fcs.xyplot(imp, KIND, TINY),
        lambda imp: fcs.xyplot(imp, HUGE, KIND, imputations=1),
        lambda imp: fcs.forestplot(imp.with_(fcs.lm(f"`{TINY}` ~ `{KIND}`"))),
    ],
)
def test_long_labels_have_room(wordy, plot, monkeypatch):
    assert_legible(plot(wordy), monkeypatch)


def test_a_restyled_figure_is_fitted_again(run, monkeypatch):
    figure = fcs.bwplot(run, ["y", "count"])
    figure.savefig(io.BytesIO(), format="svg", bbox_inches="tight")
    figure.set_size_inches(8, 4)
    figure.supxlabel("below")
    left, right = figure.axes
    left.tick_params(labelsize=16)
    left.set_ylabel("kg", size=20)
    left.twinx().set_ylabel("pounds")
    figure.colorbar(right.collections[0], label="bar")
    assert_legible(figure, monkeypatch)


def test_margins_and_positions_of_the_user_are_kept(run):
    adjusted, placed = fcs.bwplot(run, "y"), fcs.bwplot(run, "y")
    adjusted.subplots_adjust(0.3, 0.3, 0.7, 0.7)
    placed.axes[0].set_position([0.3, 0.3, 0.4, 0.4])
    for figure in adjusted, placed:
        figure.canvas.draw()
        assert_allclose(figure.axes[0].get_position().extents, [0.3, 0.3, 0.7, 0.7])


def test_scatters_share_limits_that_hold_every_point(wordy):
    panels = fcs.xyplot(wordy, KIND, HUGE).axes
    points = np.concatenate([axes.collections[0].get_offsets() for axes in panels])
    for axes in panels:
        assert (axes.viewLim.min < points).all()
        assert (axes.viewLim.max > points).all()
    panels[3].set(xlim=(1, 2), ylim=(3, 4))
    assert {tuple(axes.viewLim.extents) for axes in panels} == {(1, 3, 2, 4)}
    assert [bool(axes.get_xlabel()) for axes in panels] == [False, False, True, True, True]


def test_ticks_reach_the_ends_of_the_view_and_no_further():
    assert_allclose(RoundTicks().tick_values(0, 0.3), [0, 0.1, 0.2, 0.3])
    assert_allclose(RoundTicks().tick_values(3.2, -0.2), [0, 1, 2, 3])
