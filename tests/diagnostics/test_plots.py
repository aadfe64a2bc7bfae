from types import SimpleNamespace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose
from support.cases import base, quiet

import fcs
from fcs.diagnostics.plots.distributions import density


def texts(figure):
    figure.draw_without_rendering()
    return {text.get_text() for text in figure.findobj(Text)}


def test_traces_are_the_chain_statistics(run):
    left, right = run.plot("y").axes
    for axes, table in ((left, run.chain_mean), (right, np.sqrt(run.chain_var))):
        drawn = np.array(axes.collections[0].get_segments())
        assert_allclose(drawn[..., 1], table["y"].unstack().T)


def test_the_density_is_a_gaussian_kernel_estimate():
    values, grid = np.random.default_rng(0).normal(size=200), np.linspace(-1, 6, 512)
    exact = np.exp(-0.5 * ((grid[:, None] - values) / 0.3) ** 2).mean(1) / (
        0.3 * np.sqrt(2 * np.pi)
    )
    assert_allclose(density(values, grid, 0.3)[100:], exact[100:], atol=0.003)


def test_curves_are_centred_on_their_own_values(run):
    imputed, observed = fcs.densityplot(run, "y").axes[0].collections
    curves = [*imputed.get_segments(), *observed.get_segments()]
    means = [np.trapezoid(x * y, x) for x, y in map(np.transpose, curves)]
    assert_allclose(means, [*run.imp["y"].mean(), run.data["y"].mean()], atol=0.01)


def test_a_wild_value_is_counted_rather_than_drawn():
    data, _ = base()
    data.loc[data["y"].first_valid_index(), "y"] = 9999
    axes = fcs.densityplot(quiet(data, method="mean")).axes[0]
    assert axes.get_xlim()[1] < 500
    assert axes.get_xlabel() == "off the axis: 1 observed"


@pytest.mark.parametrize("plot", [fcs.densityplot, fcs.stripplot, fcs.bwplot])
def test_categories_get_their_shares_in_declared_order(run, plot):
    axes = plot(run, "kind").axes[0]
    observed, imputed = ([bar.get_width() for bar in bars] for bars in axes.containers)
    assert [label.get_text() for label in axes.get_yticklabels()] == list("dacb")
    assert_allclose(observed, run.data["kind"].value_counts(normalize=True, sort=False))
    assert_allclose(imputed, run.imp["kind"].stack().value_counts(normalize=True)[list("dacb")])


def test_boxes_are_quartiles(run):
    boxes = fcs.bwplot(run, "y").axes[0].collections[0].get_paths()
    expected = [own.quantile([0.25, 0.75]) for own in (run.data["y"], *run.imp["y"].T.iloc)]
    assert_allclose([box.vertices[1:3, 1] for box in boxes], expected)


def test_the_scatter_is_the_completed_table(run):
    points = fcs.xyplot(run, "y ~ count", imputations=2).axes[0].collections[0].get_offsets()
    assert sorted(points.tolist()) == sorted(run.complete(2)[["count", "y"]].values.tolist())


def test_markers_do_not_grow_with_the_rows():
    imp = quiet(base(20_000)[0], m=2, maxit=0)
    strips = fcs.stripplot(imp).axes[0].collections[0].get_offsets()
    assert len(strips) == 900
    assert strips[:300, 1].max() == imp.data["y"].max()
    scatter = fcs.xyplot(imp, "x", "y")
    assert len(scatter.axes[0].collections[0].get_offsets()) == 3000
    assert "y imputed\n(1,500 of 6,000)" in texts(scatter)


def test_a_single_imputation_and_a_constant_column():
    imp = quiet(base()[0].assign(same=lambda d: d["y"] * 0 + 0.5), m=1, maxit=1)
    assert len(fcs.stripplot(imp).axes[0].collections[0].get_offsets()) == 200
    assert "all values are the same" in texts(fcs.densityplot(imp, "same"))


def test_times_are_placed_where_they_belong(awkward):
    when, span, day = fcs.stripplot(awkward, [("when", 1), 7, "day"]).axes
    data = awkward.data
    for axes, expected in [
        (when, dates.date2num(data[("when", 1)].dropna().dt.tz_localize(None))),
        (span, data[7].dropna() / pd.Timedelta(hours=1)),
        (day, dates.date2num(data["day"].dropna())),
    ]:
        drawn = axes.collections[0].get_offsets()[:64, 1]
        assert_allclose(drawn, np.sort(expected), atol=0.05 if axes is when else 1e-6, rtol=0)
    last = awkward.plot("day").axes[0].collections[0].get_segments()[0][-1, 1]
    assert_allclose(last, dates.date2num(awkward.imp["day"][1]).mean())


@pytest.mark.parametrize("plot", [fcs.densityplot, fcs.plot_pattern, fcs.fluxplot])
def test_labels_stay_text(awkward, plot):
    assert {"$a^$ <b>", "_level"} <= texts(plot(awkward, ["$a^$ <b>", "_level"]))


def test_labels_stay_text_in_a_legend(awkward):
    figure = fcs.xyplot(awkward, "_level", "$a^$ <b>")
    assert {"_level imputed", "$a^$ <b> imputed", "$x_$"} <= texts(figure)


def test_the_grid_is_that_of_md_pattern():
    data = fcs.datasets.load("nhanes")
    table = fcs.md_pattern(data, plot=True).iloc[:-1, :-1]
    axes = pyplot.gcf().axes[0]
    assert_allclose(1 - axes.collections[0].get_array(), table.iloc[[0, 4, 1, 2, 3]])
    assert (
        "not shown: 3 patterns, in 5 rows"
        in fcs.plot_pattern(data, patterns=2).axes[0].get_xlabel()
    )


def test_the_forest_holds_the_pooled_intervals(run):
    pooled = run.with_(fcs.glm("flag ~ x + y", family="binomial")).pool()
    axes = fcs.forestplot(pooled, conf_level=0.8, exponentiate=True).axes[0]
    summary = pooled.summary(conf_int=True, conf_level=0.8, exponentiate=True).loc[["x", "y"]]
    drawn = np.array(axes.collections[0].get_segments())[..., 0]
    assert_allclose(drawn, summary[["conf.low", "conf.high"]])
    assert axes.get_xscale() == "log"


def test_the_tipping_point_is_marked():
    table = pd.DataFrame({"delta": [1, 0, 1, 0], "term": list("aabb"), "estimate": [1, 2, 5, 5]})
    table["conf.low"], table["conf.high"] = table["estimate"] - 1.5, table["estimate"] + 1.5
    result = SimpleNamespace(table=table, tipping_point=pd.Series({"a": 0.5, "b": None}), alpha=0.1)
    tips, holds = fcs.tippingplot(result).axes
    assert tips.lines[1].get_xydata().tolist() == [[0, 2], [1, 1]]
    assert list(tips.lines[2].get_xdata()) == [0.5, 0.5]
    assert "no tipping point" in holds.get_xlabel()


def test_only_a_new_figure_goes_to_pyplot_and_no_style_changes(run):
    before, own = dict(matplotlib.rcParams), Figure()
    assert fcs.bwplot(run, "y", figure=own) is own
    assert pyplot.get_fignums() == []
    assert fcs.bwplot(run, "y") is pyplot.gcf()
    assert dict(matplotlib.rcParams) == before


def test_a_refusal_leaves_no_figure(run):
    for call, cure in [
        (lambda: fcs.densityplot(run, "cuont"), "Did you mean 'count'"),
        (lambda: fcs.stripplot(run, "x"), "Nothing was imputed in 'x'"),
        (lambda: fcs.bwplot(run.data), "result of fcs.mice"),
        (lambda: fcs.xyplot(run, "y ~ x + count"), "two columns"),
        (lambda: fcs.xyplot(run, "x", "y", imputations=[4]), "from 1 to 3"),
        (lambda: fcs.fluxplot(run.complete(1)), "not defined"),
        (lambda: fcs.plot_pattern(np.ones((2, 201))), "at most 200"),
        (lambda: fcs.tippingplot(run), "fcs.sensitivity"),
    ]:
        with pytest.raises(fcs.FcsError, match=cure):
            call()
    assert pyplot.get_fignums() == []


def test_the_forest_of_a_comparison():
    table = fcs.compare(
        fcs.datasets.load("airquality"), "Ozone ~ Wind + Temp", ["listwise", "mean"]
    )
    axes = fcs.forestplot(table, exponentiate=True).axes[0]
    rows = [(method, term) for term in ("Wind", "Temp") for method in ("listwise", "mean")]
    assert [one.get_text() for one in axes.get_yticklabels()] == [f"{t}: {m}" for m, t in rows]
    drawn = np.array(axes.collections[0].get_segments())[..., 0]
    assert_allclose(drawn, np.exp(table.loc[rows, ["conf.low", "conf.high"]]))
    with pytest.raises(fcs.FcsValueError, match="has its intervals"):
        fcs.forestplot(table, conf_level=0.8)
    with pytest.raises(fcs.FcsTypeError, match="needs the result"):
        fcs.forestplot(table.loc["mean"])


@pytest.mark.parametrize("dtype", [object, "M8[s]"])
@pytest.mark.parametrize("far", ["9999-12-31", "1583-01-01", "0001-01-01"])
def test_far_dates_are_drawn_in_their_place(far, dtype):
    days = np.datetime64("2020-01-01") + np.arange(30)
    days[:10], days[-5:] = np.datetime64(far), np.datetime64("NaT")
    data = pd.DataFrame(
        {"x": np.cos(np.arange(30)), "end": pd.Series(days.astype(dtype), dtype=dtype)}
    )
    imp = quiet(data, m=2, method="sample")
    for figure in fcs.densityplot(imp), fcs.bwplot(imp), imp.plot():
        assert any(text.startswith("end") for text in texts(figure))
    figure = fcs.xyplot(imp, "x ~ end")
    figure.draw_without_rendering()
    drawn = figure.axes[0].collections[0].get_offsets()[:, 0]
    assert_allclose(np.unique(drawn), dates.date2num(np.unique(days[:25])))


@pytest.mark.parametrize(
    "plot",
    [
        fcs.traceplot,
        fcs.densityplot,
        fcs.stripplot,
        fcs.bwplot,
        lambda imp: fcs.xyplot(imp, "r ~ bmi"),
    ],
)
def test_a_passive_column_that_starts_empty_is_drawn(plot):
    data = fcs.datasets.load("nhanes").assign(r=np.nan)
    imp = quiet(data, m=2, method={"r": "~ bmi / chl"}, n_jobs=1)
    assert all(axes.collections or axes.patches for axes in plot(imp).axes)
