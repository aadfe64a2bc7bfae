"""The manual's examples run, its links lead somewhere, and it covers every public name."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.cases import unwarned

import fcs
from fcs.cli import main
from fcs.cli.arguments import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("plugins/*/README.md")),
]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text(encoding="utf-8")


@pages
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with unwarned():
        for block in re.findall(r"^```python\n(.*?)^```", text_of(page), re.S | re.M):
            exec(compile(block, page.name, "exec"), namespace)
    targets = re.findall(r"\]\(([\w./-]+\.md)[)#]", text_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_and_method_is_in_the_manual():
    manual = "\n".join(map(text_of, PAGES))
    names = [*fcs.__all__, *fcs.list_methods().index]
    assert [name for name in names if not re.search(rf"[`.]{re.escape(name)}\b", manual)] == []
    assert all(getattr(fcs, name) for name in fcs.__all__)


def test_the_readme_lists_every_page():
    readme = text_of(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_shell_examples_run(tmp_path, monkeypatch, capsys):
    """The fcs lines run in this process, which spares each its start-up."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```sh\n(.*?)^```", text_of(ROOT / "docs/command-line.md"), re.S | re.M)
    parts = re.split(r"^fcs (.*)\n", "".join(blocks), flags=re.M)
    assert len(parts) > 10
    for at, part in enumerate(parts):
        if at % 2:
            assert main(shlex.split(part)) == 0, capsys.readouterr().err
        elif part.strip():
            script = re.sub(r"(?m)^python ", lambda _: f"{shlex.quote(sys.executable)} ", part)
            subprocess.run(["sh", "-ec", script], check=True)


def test_every_option_of_the_command_is_on_its_page():
    commands = build_parser()._subparsers._group_actions[0].choices
    flags = {
        action.option_strings[0]
        for own in commands.values()
        for action in own._actions
        if action.option_strings
    }
    page = text_of(ROOT / "docs/command-line.md")
    wanted = {*commands, *flags} - {"-h"}
    assert [word for word in wanted if not re.search(rf"[` ]{word}[` ]", page)] == []


def test_the_site_has_every_page_and_public_name_and_refuses_other_hosts():
    site = runpy.run_path(str(ROOT / "docs/site_pages.py"))
    assert sorted(site["manual"]()) == sorted(page.name for page in ROOT.glob("docs/*.md"))
    entries = re.findall(r"^::: fcs\.(\w+)$", "\n".join(site["reference_pages"]().values()), re.M)
    assert sorted(entries) == sorted(fcs.__all__)
    assert site["FOREIGN"].search('<img alt="" src="https://example.org/a.png">')
    assert site["FOREIGN"].search('<link rel="stylesheet" href="//example.org/a.css">')
    assert not site["FOREIGN"].search('<a href="https://example.org"><img src="a.png"></a>')
