"""Numba's cache on disk, as a plugin's kernels meet it."""

import os
import shutil
import subprocess
import sys

import pytest

from fcs import jit

HELPER = """
from fcs.jit import kernel

@kernel
def step(x):
    return x + 1
"""
CALLER = """
from fcs.jit import kernel
from plugin.inner.helper import step

@kernel
def twice(x):
    return step(step(x))
"""
CALL = """
from plugin.caller import twice
print(twice(0), len(twice.stats.cache_hits) if hasattr(twice, "stats") else 0)
"""


@pytest.fixture
def site(tmp_path):
    """A folder with a plugin, and an fcs of only the decorators, which the tests may edit."""
    for package in ("fcs", "plugin", "plugin/inner"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    shutil.copy(jit.__file__, tmp_path / "fcs")
    (tmp_path / "plugin/inner/helper.py").write_text(HELPER)
    (tmp_path / "plugin/caller.py").write_text(CALLER)
    return tmp_path


def call(site, **environment):
    """Return the kernel's result in a new process, and whether it came from the cache."""
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    options = {"cwd": site, "env": inherited | environment, "text": True, "timeout": 120}
    result, hits = subprocess.check_output([sys.executable, "-B", "-c", CALL], **options).split()
    return int(result), hits == "1"


def append(path, text):
    path.write_text(path.read_text() + text)


def test_only_an_edit_to_a_kernel_source_compiles_again(site):
    assert call(site) == (2, False)
    append(site / "plugin/__init__.py", "# No kernel here.")
    assert call(site) == (2, True)
    (site / "plugin/inner/helper.py").write_text(HELPER.replace("x + 1", "x + 5"))
    assert call(site) == (10, False)
    append(site / "fcs/jit.py", "# Other options.")
    assert call(site) == (10, False)
    assert call(site) == (10, True)


@pytest.mark.skipif(sys.platform != "linux", reason="blocks the user's cache folder by XDG")
def test_kernels_run_where_no_cache_can_be_written(site):
    # A file where each folder would go stops even root from making it.
    for folder in ("plugin/__pycache__", "plugin/inner/__pycache__", "blocked"):
        (site / folder).touch()
    assert call(site, XDG_CACHE_HOME=str(site / "blocked")) == (2, False)
    assert not list(site.rglob("*.nbi"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_an_unreadable_file_is_passed_over(site):
    (site / "plugin/.#caller.py").symlink_to("nowhere")
    assert call(site) == (2, False)


def test_kernels_run_with_the_compiler_off(site):
    assert call(site, NUMBA_DISABLE_JIT="1") == (2, False)
