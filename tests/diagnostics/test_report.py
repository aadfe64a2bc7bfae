import html
import re
import warnings

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from support.cases import base, mixed, quiet

import fcs
import fcs.kit


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Write a report with descriptions for pictures, and return its words."""
    monkeypatch.setattr(
        "fcs.diagnostics.report.picture", lambda description, *_, **__: f"[{description}]"
    )

    def write(imp, *arguments, **options):
        page = imp.report(tmp_path / "report.html", *arguments, **options).read_text("utf-8")
        return html.unescape(re.sub(r"(<[^>]*>)+", "|", page))

    return write


def test_the_page_stands_alone_and_leaves_nothing_behind(awkward, tmp_path):
    before = dict(matplotlib.rcParams)
    path = awkward.report(tmp_path / "r.html", title="<script>é", columns="_level")
    page = path.read_text("utf-8")
    assert not re.search("<script|<b>|<i>|<link|url\\(", page)
    assert "&lt;script&gt;é" in page
    assert "$a^$ &lt;b&gt;" in page
    assert re.findall(r'src="(.{27})', page) == ["data:image/png;base64,iVBOR"] * 3
    assert re.findall(r'href="(.*?)"', page) == ["#" + k for k in re.findall(r' id="(.*?)"', page)]
    assert (pyplot.get_fignums(), list(tmp_path.iterdir())) == ([], [path])
    assert dict(matplotlib.rcParams) == before


def test_a_plain_run(run, written):
    pooled = run.with_(fcs.lm("y ~ x")).pool()
    text = written(run, {"Main": pooled})
    for phrase in [
        f"Of 300 records, {fcs.nic(run.data)} (",
        "3 imputed data sets by chained equations (van Buuren 2007), with 5 iterations",
        "and seed 1.",
        "matching for y and count; logistic regression for flag",
        "all other variables as predictors",
        "Barnard and Rubin",
        f"|x|{pooled.qbar['x']:.4g}|",
        f"|y|{fcs.convergence(run, columns='y')['psrf'].iloc[-1]:.2f}|",
    ]:
        assert phrase in text
    assert not re.search("by hand|bounds|weighted|remain|passive", text)
    assert "Rubin" not in written(run)


def test_the_models_are_those_really_fitted(written):
    data = mixed().assign(same=lambda d: d["y"] * 0 + 1, twice=lambda d: 2 * d["y"])
    method = {"count": "mean", "kind": "", "twice": "~ 2 * y"}
    imp = quiet(data, m=2, maxit=1, method=method, donors=3, bounds={"y": (-9, 9)})
    text = written(imp)
    for phrase in [
        "|y|pmm|donors=3|x, count, flag, kind, grade|",
        "|count|mean|none|",
        "|same|constant|none|",
        "|kind|polyreg|imputed only to serve others|",
        "We derived twice",
        "Imputations of y were kept within bounds",
        "Missing values remain in kind.",
        "R-hat needs at least",
    ]:
        assert phrase in text
    assert "all other variables" not in text


def test_nothing_is_claimed_that_the_record_does_not_show(run, written):
    imported = written(fcs.as_mids(run.complete("long", include=True)))
    assert not re.search("pmm|matching|seed|chained", imported)
    joined = written(fcs.ibind(run, quiet(run.data, m=1, maxit=1, seed=2)))
    assert "seeds 1, 2" in joined
    changed = [written(run.filter("x > 0")), written(run.assign(v="y + 1"))]
    assert all("To be completed by hand" in text for text in [imported, joined, *changed])
    assert "Nothing was imputed." in written(quiet(run.complete(1)))


def test_a_substantive_model_and_a_reduced_one_are_mentioned(written):
    text = written(quiet(base()[0], m=2, maxit=1, substantive=fcs.lm("y ~ x * z")))
    assert "analysis model lm('y ~ x * z')" in text
    assert "all other variables" not in text
    assert "logged about its models of y" in written(quiet(base(5, missing=0.6)[0], m=2, maxit=1))


def test_single_rows_show_only_on_request(written):
    data = base()[0].rename(index="patient{}".format)
    data.loc["patient7", "x"], data.loc["patient9", "z"] = 987654, None
    imp = quiet(data)
    private, full = written(imp), written(imp, row_details=True)
    assert "ruin a regression" in private
    for detail in ["patient7", "987654", "[Traces of z", "values of z"]:
        assert (detail in private, detail in full) == (False, True)


def test_chains_that_did_not_mix_are_named(written):
    data, truth = base()
    data["copy"] = data["y"] + base(seed=1)[1] / 100
    stuck = written(quiet(data, method="mnar.norm", ums=1e-9))
    assert stuck.count("have not mixed after 5 iterations") == 2
    assert "chains stay apart" not in stuck
    assert "chains stay apart" in written(quiet(data.assign(copy=truth**2)))


def test_a_failure_keeps_the_old_file(run, written, tmp_path, monkeypatch):
    path = tmp_path / "report.html"
    path.write_text("old")
    other = quiet(run.data, m=2, maxit=1).with_(fcs.lm("y ~ x"))
    with pytest.raises(fcs.FcsValueError, match="comes from 2 imputations"):
        written(run, other)

    def full_disk(_):
        raise OSError("full")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="full"):
        written(run)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_another_method_may_quote_rows_only_on_request(written):
    class Telling(fcs.kit.Method):
        kinds = ("numeric",)

        def fit(self, training):
            training.log(None, "looks odd in patient7")
            return {}

        def impute(self, model, recipients):
            return np.zeros((recipients.n_chains, recipients.n_rows))

    imp = quiet(base()[0], m=1, maxit=1, method=Telling())
    assert "patient7" not in written(imp)
    assert "patient7" in written(imp, row_details=True)


def test_a_loaded_run_names_the_versions_that_made_it(run, written, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fcs.io.runs._installed", lambda: "fcs 0.0.1 (Python 3.0)")
        run.save(tmp_path / "old.fcs")
    fcs.load(tmp_path / "old.fcs").save(tmp_path / "again.fcs")
    loaded = fcs.load(tmp_path / "again.fcs")
    assert "using fcs 0.0.1 (Python 3.0) and seed 1." in written(loaded)
    with warnings.catch_warnings(action="ignore"):
        assert "using fcs 0.0.1 (Python 3.0), then fcs" in written(loaded.iterate(1))
