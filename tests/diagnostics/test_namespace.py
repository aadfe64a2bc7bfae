"""The names that the manual shows under ``fcs.diagnostics``."""

import subprocess
import sys


def test_rhat_is_reached_after_a_bare_import_and_needs_no_plotting():
    code = (
        "import sys, fcs; draws = [[1, 3, 2, 4], [2, 1, 4, 3]];"
        "assert fcs.diagnostics.rhat(draws) > 0 and fcs.diagnostics.effective_size(draws) > 0;"
        "assert 'matplotlib' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
