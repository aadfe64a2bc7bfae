"""Printing for results that are a heading above a table."""

import html

import pandas as pd

_FIGURES = "{:.5g}".format


class Displayed:
    """Gives a terminal and a notebook form to a class that writes `_display`."""

    def _display(self) -> tuple[str, pd.DataFrame | None]:
        raise NotImplementedError

    def __repr__(self) -> str:
        heading, table = self._display()
        if table is None:
            return heading
        return f"{heading}\n{table.to_string(float_format=_FIGURES, max_rows=60)}"

    def _repr_html_(self) -> str:
        heading, table = self._display()
        body = "" if table is None else table.to_html(float_format=_FIGURES, max_rows=60)
        return f"<p>{html.escape(heading)}</p>{body}"
