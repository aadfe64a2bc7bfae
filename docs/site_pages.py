"""MkDocs hooks that make the front page, the API reference and the menu from the repository.

A new page or public name therefore needs no entry anywhere else.
"""

import ast
import re
from importlib import resources
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOREIGN = re.compile(
    r"""<(?:link[^>]* href|\w+[^>]* (?:src|srcset|data))=["']?(?:https?:)?//[^>]*>"""
)
# By page of the reference, where its public names are defined. The longest match counts.
SECTIONS = {
    "Imputing": ("results", "engine"),
    "Missing data": ("missingness",),
    "Analysis models": ("models",),
    "Pooling": ("inference.pooling",),
    "Diagnostics and plots": ("diagnostics",),
    "Storage and new rows": ("io", "results.files", "results.transformer"),
    "Other estimators": ("inference",),
    "Writing methods": ("methods", "hooks", "backends", "kit", "testing"),
    "Example data and errors": ("datasets", "errors"),
}


def public_names():
    """Return the names of fcs/__init__.pyi by the title of their page."""
    titles = {package: title for title, packages in SECTIONS.items() for package in packages}
    names = {title: [] for title in SECTIONS}
    stub = resources.files("fcs").joinpath("__init__.pyi").read_text(encoding="utf-8")
    for line in ast.parse(stub).body:
        for alias in line.names:
            module = line.module or alias.name
            names[titles[max(filter(module.startswith, titles), key=len)]].append(alias.name)
    return {title: sorted(own, key=str.lower) for title, own in names.items() if own}


def reference_pages():
    pages, contents = {}, ["# API reference"]
    for title, names in public_names().items():
        page = f"{title.lower().replace(' ', '-')}.md"
        entries = [f"::: fcs.{name}" for name in names]
        pages[f"reference/{page}"] = "\n\n".join([f"# {title}", *entries])
        links = ", ".join(f"[`{name}`][fcs.{name}]" for name in names)
        contents.append(f"**[{title}]({page})**: {links}")
    return {"reference/index.md": "\n\n".join(contents), **pages}


def outside_pages():
    """Return the pages that live outside docs/, with their links adjusted."""
    readme = _read("README.md").replace("](docs/", "](").replace("](LICENSE)", "](licence.md)")
    pages = {"index.md": readme, "licence.md": f"# Licence\n\n{_read('LICENSE')}"}
    for path in sorted(ROOT.glob("plugins/*/README.md")):
        name = path.relative_to(ROOT).as_posix()
        pages[name] = _read(name).replace("](../../docs/", "](../../")
    return pages


def manual():
    """Return the pages of docs/, in the order of the README's table of them."""
    listed = re.findall(r"\(docs/([\w-]+\.md)", _read("README.md").rpartition("## Manual")[2])
    present = sorted(path.name for path in ROOT.glob("docs/*.md"))
    return [page for page in dict.fromkeys([*listed, *present]) if page in present]


def on_config(config):
    front, licence, *plugins = outside_pages()
    config.nav = [
        {"Overview": front},
        {"Manual": manual()},
        {"API reference": list(reference_pages())},
        {"Plugins": plugins},
        licence,
    ]


def on_files(files, config):
    from mkdocs.structure.files import File

    for name, text in {**outside_pages(), **reference_pages()}.items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown, **context):
    return markdown.replace("](../plugins/", "](plugins/")


def on_post_page(output, page, **context):
    if found := FOREIGN.search(output):
        raise ValueError(f"{page.file.src_uri} would load from another host: {found[0]}")


def _read(name):
    return (ROOT / name).read_text(encoding="utf-8")
