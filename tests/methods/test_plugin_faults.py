"""Faulty plugins, as real distributions that are found by entry point."""

import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs import hooks

DATA = pd.DataFrame({"age": np.arange(30.0), "bmi": np.sin(np.arange(30.0))})
DATA.loc[::5, "bmi"] = np.nan


def offering(name, body="return rng.choice(y, len(x_new))"):
    return f"""
import fcs, numpy as np

def method(y, x, x_new, rng, size=3):
    {body}

@fcs.hookimpl
def fcs_methods():
    return {{{name!r}: method}}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install distributions `acme-NAME`, beside a sound one, as a fresh process would see them."""
    modules = []

    def write(**sources):
        for name, source in {"sound": offering("sound"), **sources}.items():
            modules.append(f"acme_{name}")
            (tmp_path / f"acme_{name}.py").write_text(source)
            info = tmp_path / f"acme_{name}-1.0.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(
                f"Metadata-Version: 2.1\nName: acme-{name}\nVersion: 1\n"
            )
            (info / "entry_points.txt").write_text(f"[fcs]\n{name} = acme_{name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(hooks, "_plugins", hooks._Plugins())

    yield write
    for module in modules:
        sys.modules.pop(module, None)


def impute(method=None):
    return fcs.mice(DATA, m=2, maxit=1, method=method, seed=1).imp["bmi"]


def test_a_plugin_is_found_and_listed(install):
    install()
    assert impute("sound").isin(DATA["bmi"].dropna().tolist()).all(axis=None)
    methods = fcs.list_methods()
    assert methods.loc["sound"].to_dict() == {
        "plugin": "acme-sound (acme_sound)",
        "kinds": fcs.kit.KINDS,
        "abilities": ("new rows",),
        "options": {"size": 3},
        "problem": "",
    }
    assert methods.loc["pmm", "plugin"] == "fcs"
    assert methods.loc["pmm", "options"]["donors"] == 5
    assert methods.loc["logreg", "kinds"] == ("binary",)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import acme_absent", "No module named 'acme_absent'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        (offering("bad").replace("fcs_methods()", "fcs_methods(config)"), "config"),
        (offering("bad").replace("fcs_methods", "fcs_method"), "Did you mean 'fcs_methods'"),
        (offering("bad").replace("return {", "return 1 / 0, {"), "ZeroDivisionError"),
        (offering("bad").replace("{'bad': method}", "[method]"), "TypeError"),
    ],
)
def test_a_plugin_that_cannot_load_warns_once_and_disables_nothing(install, source, why):
    install(bad=source)
    with pytest.warns(fcs.FcsWarning, match=f"acme-bad.*{why}.*other plugins") as caught:
        impute()
    assert len(caught) == 1
    assert impute("sound").notna().all(axis=None)
    with pytest.raises(fcs.FcsValueError, match=f"no method 'bad'.*acme-bad.*{why}"):
        impute("bad")
    assert why in fcs.list_methods().set_index("plugin").loc["acme-bad (acme_bad)", "problem"]


def test_the_warning_is_given_once_even_as_an_error(install):
    install(bad="import acme_absent")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(fcs.FcsWarning):
            impute()
        assert impute("sound").shape == (6, 2)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("raise KeyError('oops')", "KeyError.*oops"),
        ("return np.full(len(x_new), np.nan)", "missing or infinite"),
        ("return y", "must return 6 values"),
        ("return None", "shape"),
    ],
)
def test_a_failing_method_is_blamed_with_its_plugin_and_column(install, body, why):
    install(bad=offering("bad", body))
    with pytest.raises(fcs.FcsValueError, match=f"'bad'.*acme-bad.*column 'bmi'.*{why}"):
        impute("bad")
    assert impute("sound").shape == (6, 2)


def test_an_offer_that_is_no_method_names_its_plugin(install):
    install(bad=offering("bad").replace(": method}", ": 3, 'good': method}"))
    with pytest.raises(fcs.FcsTypeError, match=r"acme-bad.*unusable 'bad'"):
        impute("bad")
    assert impute("good").shape == (6, 2)
    assert "unusable" in fcs.list_methods().loc["bad", "problem"]


def test_a_built_in_keeps_its_name(install):
    usual = impute()
    install(bad=offering("pmm", "return np.full(len(x_new), 7.0)"))
    with pytest.warns(fcs.FcsWarning, match="built-in.*'acme-bad:pmm'"):
        assert impute().equals(usual)
    assert impute("pmm").equals(usual)
    assert (impute("acme-bad:pmm") == 7).all(axis=None)
    assert fcs.list_methods().loc[["pmm", "acme-bad:pmm"], "problem"].str.len().gt(0).tolist() == [
        False,
        True,
    ]


def test_a_name_that_two_plugins_claim_must_be_qualified(install):
    install(one=offering("deck", "return x_new[:, 0] * 0 + 1"), two=offering("deck"))
    with pytest.raises(fcs.FcsValueError, match="claimed by") as caught:
        impute("deck")
    assert "'acme-one:deck'" in str(caught.value)
    assert "'acme-two:deck'" in str(caught.value)
    assert (impute("acme-one:deck") == 1).all(axis=None)
    assert impute().shape == impute("sound").shape


def test_a_plugin_may_use_fcs_as_it_is_imported(install):
    install(eager="import fcs\nfcs.list_methods()\n" + offering("eager"))
    assert impute("eager").shape == impute("sound").shape


@pytest.mark.parametrize(
    ("name", "nearest"), [("panImpute", "'2l.pan'"), ("jomoImpute", "'2l.pan'.*'2l.bin'")]
)
def test_joint_multilevel_methods_name_the_nearest(name, nearest):
    with pytest.raises(fcs.FcsValueError, match=f"no method '{name}'.*{nearest}"):
        impute(name)


def test_a_registered_plugin_is_asked_once_and_can_be_removed():
    class Plugin:
        calls = 0

        @fcs.hookimpl
        def fcs_methods(self):
            self.calls += 1
            return {"zero": lambda y, x, x_new, rng: np.zeros(len(x_new))}

    plugin = Plugin()
    fcs.register_plugin(plugin, "zeros")
    try:
        assert impute("zero").equals(impute("zero"))
        assert plugin.calls == 1
        with pytest.raises(fcs.FcsValueError, match="already"):
            fcs.register_plugin(plugin)
    finally:
        fcs.unregister_plugin(plugin)
    assert "zero" not in fcs.list_methods().index
    with pytest.raises(fcs.FcsValueError, match="not registered"):
        fcs.unregister_plugin(plugin)
