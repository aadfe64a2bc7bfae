"""The built-in methods meet the standards that plugins are held to."""

import ast
from pathlib import Path

import pytest
from support import paths

import fcs

METHODS = fcs.list_methods().query("plugin == 'fcs'")
NEEDS = {
    "quadratic": {"options": {"quad_outcome": "x"}},
    "mnar.norm": {"options": {"ums": "0"}},
    "mnar.logreg": {"options": {"ums": "0"}},
}
FOLDER = Path(fcs.__file__).parent / "methods"
# These find and wrap methods, but offer none.
MACHINERY = {"registry", "substantive"}
MODULES = sorted(
    path for path in FOLDER.rglob("*.py") if MACHINERY.isdisjoint([path.stem, path.parent.name])
)
PLUGINS = sorted(paths.ROOT.glob("plugins/*/fcs_*/*.py"))


@pytest.mark.parametrize("name", METHODS.index)
def test_a_built_in_conforms(name):
    passed = fcs.testing.check_method(name, **NEEDS.get(name, {}))
    assert set(METHODS.loc[name, "abilities"]) <= set(passed)


def names_from_fcs(path):
    """The dotted names that a file imports from fcs, or reads off it."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "fcs":
            names.append(f"fcs.{node.attr}")
    return {name for name in names if name.startswith("fcs.")}


def kit_names():
    return {"fcs.kit", *(f"fcs.kit.{name}" for name in fcs.kit.__all__)}


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(FOLDER)))
def test_a_built_in_imports_only_the_kit_and_its_siblings(path):
    def is_sibling(name):
        return name.startswith("fcs.methods.") and name.split(".")[2] not in MACHINERY

    assert [name for name in names_from_fcs(path) - kit_names() if not is_sibling(name)] == []


@pytest.mark.parametrize("path", PLUGINS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_bundled_plugin_uses_only_public_names(path):
    assert names_from_fcs(path) <= kit_names() | {f"fcs.{name}" for name in fcs.__all__}
