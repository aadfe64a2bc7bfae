"""HTML in which everything that is not `Html` already is escaped."""

import base64
import html
import io
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np

from fcs.diagnostics.plots.canvas import FittedFigure

_DPI = 130
_PIXELS_AN_INCH = 96
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ccc; }
nav a { margin-right: 1rem; color: #1f6fb2; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-size: 14px; }
th, td { padding: .2rem .7rem; text-align: left; vertical-align: top;
  border-bottom: 1px solid #e6e6e6; }
th { border-color: #888; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.caution { border-left: 4px solid #e69f00; background: #fdf6e7; padding: .5rem .8rem; }
.aside { color: #555; font-size: 14px; }
blockquote { margin: 1rem 0; padding: .8rem 1rem; background: #f3f5f7; }
img { max-width: 100%; vertical-align: top; margin: .5rem 0; }
"""


class Html(str):
    """Text that is markup, and is not to be escaped again."""


def joined(parts: Iterable[object]) -> Html:
    return Html("".join(one if isinstance(one, Html) else html.escape(str(one)) for one in parts))


def tag(name: str, *content: object, **attributes: object) -> Html:
    """Build an element. An attribute's trailing underscore, as in ``class_``, is dropped."""
    written = "".join(f' {k.rstrip("_")}="{html.escape(str(v))}"' for k, v in attributes.items())
    closing = "" if name == "img" else f"</{name}>"
    return Html(f"<{name}{written}>{joined(content)}{closing}")


def aside(text: str) -> Html:
    return tag("p", text, class_="aside")


def caution(text: str) -> Html:
    return tag("p", text, class_="caution")


def _figure(number: Any, form: str) -> str:
    if isinstance(number, Integral):
        return f"{number:,}"
    return "–" if np.isnan(number) else format(number, form)


def table(heads: Sequence[str], rows: Sequence[Sequence[object]], form: str = ".4g") -> Html:
    """The first cell of a row is its label, and other numbers are set as figures."""
    is_figure = [at > 0 and isinstance(cell, Real) for at, cell in enumerate(rows[0])]
    styles = [{"class_": "number"} if one else {} for one in is_figure]
    head = tag("tr", *(tag("th", text, **style) for text, style in zip(heads, styles, strict=True)))
    body = []
    for row in rows:
        cells = zip(row, styles, strict=True)
        body.append(
            tag("tr", *(tag("td", _figure(c, form) if own else c, **own) for c, own in cells))
        )
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="table")


def picture(description: str, draw: Callable[..., Any], *arguments: Any, **options: Any) -> Html:
    """Embed a plot, drawn outside pyplot in the default style but for the user's fonts."""
    fonts: Any = matplotlib.rcParams.find_all(r"^font\.(family|sans-serif|serif)$")
    with matplotlib.style.context(["default", dict(fonts)]):
        figure, buffer = FittedFigure(), io.BytesIO()
        draw(*arguments, figure=figure, **options)
        figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
    source = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    width = round(_PIXELS_AN_INCH * figure.get_figwidth())
    return tag("img", alt=description, width=width, src=source)


def document(title: str, body: Iterable[Html]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', title)}\n<style>{_STYLE}</style>\n</head>\n<body>\n"
        + "\n".join(body)
        + "\n</body>\n</html>\n"
    )
