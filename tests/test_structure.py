"""What keeps the source readable. `make lint` checks the order of the packages' imports."""

import ast
import inspect
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import fcs

ROOT = Path(fcs.__file__).parent
NODES = [
    (path.relative_to(ROOT).with_suffix("").parts[0], node)
    for path in ROOT.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
]
NAMED_TUPLE = {"_replace", "_fields", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE


def test_no_class_name_has_two_meanings():
    names = Counter(node.name.lstrip("_") for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_private_name_is_used_across_packages():
    defined, used = set(), set()
    for package, node in NODES:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add((package, node.name))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add((package, node.id))
        elif isinstance(node, ast.Attribute):
            (defined if isinstance(node.ctx, ast.Store) else used).add((package, node.attr))
        elif isinstance(node, ast.ImportFrom):
            used.update((package, alias.name) for alias in node.names)
    own = {name for _, name in defined if is_private(name)}
    assert {pair for pair in used - defined if pair[1] in own} == set()


def test_public_parameters_have_types():
    functions = {}
    for name in fcs.__all__:
        value = getattr(fcs, name)
        members = vars(value) if inspect.isclass(value) else {"": value}
        for key, member in members.items():
            if inspect.isfunction(member) and (not key.startswith("_") or key == "__init__"):
                functions[f"{name}.{key}"] = member
    untyped = [
        (name, parameter.name)
        for name, function in functions.items()
        for parameter in inspect.signature(function).parameters.values()
        if parameter.annotation in (Any, "Any")
    ]
    assert len(functions) > 100
    assert untyped == []


def test_summaries_and_pooling_load_no_compiler():
    code = "import sys, fcs; fcs.md_pattern, fcs.pool; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
