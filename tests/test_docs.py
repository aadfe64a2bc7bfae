"""The manual's examples run, its links lead somewhere, and it covers every public name."""

import re
from pathlib import Path

import pytest
from cases import unwarned

import fcs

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
