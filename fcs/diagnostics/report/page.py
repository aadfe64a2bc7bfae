"""Putting the report together."""

from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fcs.data.checks import check_level
from fcs.diagnostics.report import sections
from fcs.diagnostics.report.markup import Html, aside, caution, document, tag
from fcs.diagnostics.report.models import models_of
from fcs.diagnostics.report.paragraph import counted, in_words, methods_paragraph, unknowns
from fcs.diagnostics.scales import imputed_columns
from fcs.errors import FcsValueError
from fcs.inference.pooling.combining import as_mipo
from fcs.inference.pooling.mipo import Mipo
from fcs.io.atomic import replacing, writable
from fcs.missingness.inputs import missing_cells
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of
from fcs.signatures import names_keywords

_MOST_DRAWN = 60
_FEWEST_CELLS = 5


@names_keywords
def write_report(
    imp: Mids,
    path: Any,
    pooled: Any = None,
    *,
    title: str = "Multiple imputation report",
    columns: Any = None,
    conf_level: float = 0.95,
    exponentiate: bool = False,
    row_details: bool = False,
) -> Path:
    """Write a run as one HTML page that needs no other file and no network; return its path.

    Parameters
    ----------
    pooled
        The result of `pool` or `with_` for these imputations, or a dict of them by heading.
    columns
        The columns to plot; by default the 60 with the most imputed cells.
    conf_level, exponentiate
        As in `Mipo.summary`.
    row_details
        Whether to show what could reveal one row: the values and row labels in warnings, and the
        plots of columns with fewer than 5 observed or imputed cells.
    """
    record, path = record_of(check_mids(imp, "report")), writable(path)
    check_level("conf_level", conf_level)
    results = _pooled_by_heading(pooled, imp.m)
    missing, models = missing_cells(record.data), models_of(record)
    drawn, omissions = _columns_to_draw(imp, missing, columns, row_details)
    paragraph = methods_paragraph(record, models, missing, list(results.values()))
    parts: dict[str, Iterable[Html]] = {
        "Missingness": sections.missingness(record, missing),
        "Models": sections.fitted_models(record, models),
        "Warnings": sections.warnings_given(record, row_details),
    }
    if record.imputed:
        parts["Convergence"] = sections.mixing(imp, drawn)
        parts["Observed and imputed"] = [*sections.distributions(imp, drawn), *omissions]
    if results:
        parts["Pooled results"] = sections.estimates(results, conf_level, bool(exponentiate))
    parts["Methods paragraph"] = [tag("blockquote", paragraph)]
    page = document(title, [*_opening(imp, title, parts), *map(_section, parts.items())])
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="xmlcharrefreplace")
    return path


def _pooled_by_heading(given: Any, m: int) -> dict[Hashable, Mipo]:
    named = given if isinstance(given, Mapping) else {} if given is None else {None: given}
    results = {name: as_mipo(one) for name, one in named.items()}
    for one in results.values():
        if one.m != m:
            raise FcsValueError(
                f"pooled comes from {one.m} imputations, but this run has {m}. Pool its own fits."
            )
    return results


def _columns_to_draw(
    imp: Mids, missing: np.ndarray, columns: Any, row_details: bool
) -> tuple[list[Hashable], list[Html]]:
    """Return the labels to plot, and notes on those left out."""
    record, notes = record_of(imp), []
    chosen = imputed_columns(imp, columns) if record.imputed else []
    observed = dict(zip(record.data.columns, len(missing) - missing.sum(axis=0), strict=True))
    sizes = {label: len(record.imputed[label].rows) for label in chosen}
    few = [one for one in chosen if sizes[one] < _FEWEST_CELLS or 0 < observed[one] < _FEWEST_CELLS]
    if few and not row_details:
        chosen = [label for label in chosen if label not in few]
        notes.append(
            f"Not plotted, because so few cells would show single values: {in_words(few)}. "
            "row_details=True adds them."
        )
    if columns is None and len(chosen) > _MOST_DRAWN:
        largest = set(sorted(chosen, key=lambda label: -sizes[label])[:_MOST_DRAWN])
        notes.append(f"Plotted are the {_MOST_DRAWN} of {len(chosen)} columns with most to impute.")
        chosen = [label for label in chosen if label in largest]
    return chosen, list(map(aside, notes))


def _anchor(heading: str) -> str:
    return heading.lower().replace(" ", "-")


def _opening(imp: Mids, title: str, headings: Iterable[str]) -> list[Html]:
    rows, columns = record_of(imp).data.shape
    extent = (
        f"{counted(imp.m, 'imputation')} of {counted(rows, 'row')} × {counted(columns, 'column')}, "
        f"after {counted(imp.iteration, 'iteration')}"
    )
    links = (tag("a", heading, href=f"#{_anchor(heading)}") for heading in headings)
    opening = [tag("h1", title), aside(extent), tag("nav", *links)]
    if why := unknowns(record_of(imp)):
        opening.append(caution(f"This page may not tell all that was done: {why}."))
    return opening


def _section(part: tuple[str, Iterable[Html]]) -> Html:
    heading, elements = part
    return tag("section", tag("h2", heading), *elements, id=_anchor(heading))
