"""Printing for results that are a heading above a table."""

import html

import pandas as pd

_FIGURES = "{:.5g}".format


class WideTable(pd.DataFrame):
    """A DataFrame that prints all its columns; pandas would hide the p-value in a terminal."""

    def __repr__(self) -> str:
        return self.to_string(float_format=_FIGURES, max_rows=60)


class Displayed:
    """Gives a terminal and a notebook form to a class that writes `_display`."""

    def _display(self) -> tuple[str, pd.DataFrame | None]:
        raise NotImplementedError

    def __repr__(self) -> str:
        heading, table = self._display()
        if table is None:
            return heading
        return f"{heading}\n{WideTable(table)!r}"

    def _repr_html_(self) -> str:
        heading, table = self._display()
        body = "" if table is None else table.to_html(float_format=_FIGURES, max_rows=60)
        return f"<p>{html.escape(heading)}</p>{body}"
