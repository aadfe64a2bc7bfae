"""A run as one self-contained HTML page: its sections, then the markup that they are made of."""

import base64
import html
import io
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np

import fcs
from fcs.data.arguments import Columns, FilePath, check_level
from fcs.diagnostics.chains import recorded_rhat, running_correlation, traces_of
from fcs.diagnostics.methods_paragraph import (
    ImputationModel,
    counted,
    fitted_models,
    in_words,
    is_third_party,
    methods_paragraph,
    why_incomplete,
)
from fcs.diagnostics.plots.canvas import MOST_PANELS, FittedFigure
from fcs.diagnostics.scales import imputed_columns
from fcs.engine.plan.steps import Event
from fcs.engine.record import Record
from fcs.errors import FcsValueError
from fcs.inference.pooling.combining import as_mipo
from fcs.inference.pooling.mipo import Mipo
from fcs.io.atomic import replacing, writable
from fcs.missingness.inputs import missing_cells
from fcs.models.mixing import FEWEST_DRAWS
from fcs.results.imputing import check_mids
from fcs.results.mids import Mids, record_of
from fcs.results.stopping import MIXING, mixing_event

_MOST_DRAWN = 60
_FEWEST_CELLS = 5
_MOST_IN_GRID = 60
_MOST_EVENTS = 200
_POOLED = ["estimate", "std.error", "df", "p.value", "conf.low", "conf.high", "fmi"]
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


def write_report(
    imp: Mids,
    path: FilePath,
    pooled: Any,
    title: str,
    columns: Columns | None,
    conf_level: float,
    exponentiate: bool,
    row_details: bool,
) -> Path:
    """See `Mids.report`."""
    record, path = record_of(check_mids(imp, "report")), writable(path)
    check_level("conf_level", conf_level)
    results = _pooled_by_heading(pooled, imp.m)
    missing, models = missing_cells(record.data), fitted_models(record)
    drawn, omissions = _columns_to_draw(imp, missing, columns, row_details)
    paragraph = methods_paragraph(record, models, missing, list(results.values()))
    parts: dict[str, Iterable[Html]] = {
        "Missingness": _missingness_section(record, missing),
        "Models": _models_section(record, models),
        "Warnings": _warnings_section(record, row_details),
    }
    if record.imputed:
        parts["Convergence"] = _convergence_section(imp, drawn)
        parts["Observed and imputed"] = [*_distributions_section(imp, drawn), *omissions]
    if results:
        parts["Pooled results"] = _estimates_section(results, conf_level, bool(exponentiate))
    parts["Methods paragraph"] = [tag("blockquote", paragraph)]
    sections = [tag("section", tag("h2", name), *parts[name], id=_anchor(name)) for name in parts]
    page = document(title, [*_opening(imp, title, parts), *sections])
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
    if why := why_incomplete(record_of(imp)):
        opening.append(caution(f"This page may not tell all that was done: {why}."))
    return opening


def _missingness_section(record: Record, missing: np.ndarray) -> Iterator[Html]:
    counts, labels = np.count_nonzero(missing, axis=0), record.data.columns
    sizes = {label: len(cells.rows) for label, cells in record.imputed.items()}
    rows = [
        (label, str(dtype), count, 100 * count / len(missing), sizes.get(label, 0))
        for label, dtype, count in zip(labels, record.data.dtypes, counts, strict=True)
        if count or label in sizes
    ]
    if rows:
        yield table(["column", "type", "missing", "%", "imputed"], rows, ".3g")
    if complete := labels[counts == 0].tolist():
        yield aside(f"Complete: {in_words(complete)}.")
    if counts.any():
        shown = np.sort(np.argsort(-counts, kind="stable")[:_MOST_IN_GRID])
        if len(shown) < len(labels):
            yield aside(f"The grid has the {len(shown)} columns with the most missing values.")
        yield picture("Patterns of missingness", fcs.plot_pattern, record.data.iloc[:, shown])


def _models_section(record: Record, models: Sequence[ImputationModel]) -> Iterator[Html]:
    if not any(model.method for model in models):
        yield tag("p", "fcs fitted no model for these data.")
        return
    rows = [
        (model.label, model.method or "not recorded", model.options, _predictors(model))
        for model in models
    ]
    # The one event about a column that no block imputes names the default method it was given.
    inner = {event.dep: event.meth for event in record.events if event.out.endswith("serve others")}
    rows += [(label, name, "", "imputed only to serve others") for label, name in inner.items()]
    yield table(["column", "method", "options", "predictors"], rows)
    if (analysis := record.settings.substantive) is not None:
        yield aside(
            f"The outcome and covariates of {analysis!r} were drawn to be compatible with it: the "
            "outcome informs a covariate through that model, not as a linear predictor."
        )
    if any(event.it for event in record.events):
        yield aside("Where a model had to be changed during the run, the next section says how.")


def _predictors(model: ImputationModel) -> str:
    if model.uses_all and len(model.predictors) > 12:
        return f"all {len(model.predictors)} other columns"
    return model.formula or ", ".join(model.predictors) or "none" * model.is_drawn


def _warnings_section(record: Record, row_details: bool) -> Iterator[Html]:
    alike: dict[tuple[Any, ...], list[Event]] = {}
    visitors = {event.meth for event in record.events if event.im}
    third_party = set() if row_details else set(filter(is_third_party, visitors))
    for event in sorted(record.events, key=lambda event: not event.warn):
        message = event.out
        if event.meth == "outlier" and not row_details:
            message = "has values so far from the rest that they can ruin a regression"
        elif event.im and event.meth in third_party:
            message = "has a message from this method, which row_details=True shows"
        kind = "warning" if event.warn else "note"
        alike.setdefault((event.dep, kind, event.meth, message), []).append(event)
    rows = [(*cause, _when(events, record.m)) for cause, events in alike.items()]
    if not rows:
        yield tag("p", "The run logged nothing.")
        return
    yield table(["column", "kind", "method", "message", "when"], rows[:_MOST_EVENTS])
    if len(rows) > _MOST_EVENTS:
        yield aside(f"imp.logged_events has {len(rows) - _MOST_EVENTS:,} more messages.")


def _when(events: Sequence[Event], m: int) -> str:
    iterations, chains = {e.it for e in events}, {e.im for e in events}
    if iterations == {0}:
        return "before sampling"
    return f"{counted(len(iterations), 'iteration')}, {len(chains)} of {counted(m, 'chain')}"


def _convergence_section(imp: Mids, drawn: Sequence[Hashable]) -> Iterator[Html]:
    traces = {label: traces_of(imp, label) for label in record_of(imp).imputed}
    traces = {label: own for label, own in traces.items() if not np.isnan(own).all()}
    if not traces:
        yield tag("p", "These imputations have no traces.")
        return
    if imp.m < 2 or imp.iteration < FEWEST_DRAWS:
        yield caution(f"R-hat needs at least 2 imputations and {FEWEST_DRAWS} iterations.")
    else:
        rhats = {label: [recorded_rhat(trace) for trace in own] for label, own in traces.items()}
        yield _mixing_verdict(record_of(imp))
        rows = [
            (label, *rhats[label], running_correlation(own[0])[-1]) for label, own in traces.items()
        ]
        yield table(["column", "R-hat of mean", "R-hat of SD", "autocorrelation"], rows, ".2f")
    traced = [label for label in drawn if label in traces]
    yield from _paged_pictures("Traces", fcs.traceplot, imp, traced, 8)


def _mixing_verdict(record: Record) -> Html:
    """What the run itself warned of; a run that was joined or saved earlier is judged now."""
    counts = {label: len(cells.rows) for label, cells in record.imputed.items()}
    logged = [event for event in record.events if event.meth == MIXING]
    if event := logged[-1] if logged else mixing_event(record, counts):
        return caution(f"{event.out}.")
    return tag(
        "p",
        "No column's chains stay apart or still drift. R-hat is imprecise in a short run, where "
        "values well above 1.1 are common; a longer run gives a sharper check.",
    )


def _distributions_section(imp: Mids, drawn: Sequence[Hashable]) -> Iterator[Html]:
    yield aside(
        "Each thin curve is one imputation, and the line on a bar spans the imputations. Where "
        "missingness depends on other columns the two should differ: ask whether they differ "
        "plausibly."
    )
    yield from _paged_pictures("Observed and imputed values", fcs.densityplot, imp, drawn, 9)


def _paged_pictures(
    name: str, draw: Callable[..., Any], imp: Mids, labels: Sequence[Hashable], size: int
) -> Iterator[Html]:
    for start in range(0, len(labels), size):
        own = list(labels[start : start + size])
        yield picture(f"{name} of {in_words(own)}", draw, imp, own)


def _estimates_section(
    pooled: Mapping[Hashable, Mipo], conf_level: float, exponentiate: bool
) -> Iterator[Html]:
    scale = " Estimates and limits are exponentiated; standard errors are not." * exponentiate
    yield aside(
        f"The limits are those of a {100 * conf_level:g}% confidence interval, and fmi is the "
        f"fraction of missing information.{scale}"
    )
    for name, own in pooled.items():
        if name is not None:
            yield tag("h3", name)
        summary = own.summary("all", True, conf_level, exponentiate)[_POOLED]
        yield table(["term", *_POOLED], list(summary.itertuples(name=None)))
        if len(summary) <= MOST_PANELS:
            options = {"conf_level": conf_level, "exponentiate": exponentiate}
            yield picture("Pooled estimates", fcs.forestplot, own, **options)


def tag(name: str, *content: object, **attributes: object) -> Html:
    """Build an element, escaping all content that is not `Html`. ``class_`` gives ``class``."""
    inner = "".join(one if isinstance(one, Html) else html.escape(str(one)) for one in content)
    written = "".join(f' {k.rstrip("_")}="{html.escape(str(v))}"' for k, v in attributes.items())
    closing = "" if name == "img" else f"</{name}>"
    return Html(f"<{name}{written}>{inner}{closing}")


def aside(text: str) -> Html:
    return tag("p", text, class_="aside")


def caution(text: str) -> Html:
    return tag("p", text, class_="caution")


def _format_number(number: Any, form: str) -> str:
    if isinstance(number, Integral):
        return f"{number:,}"
    return "–" if np.isnan(number) else format(number, form)


def table(heads: Sequence[str], rows: Sequence[Sequence[object]], form: str = ".4g") -> Html:
    """The first cell of a row is its label, and other numbers are aligned right."""
    is_number = [at > 0 and isinstance(cell, Real) for at, cell in enumerate(rows[0])]
    styles = [{"class_": "number"} if one else {} for one in is_number]

    def line(name: str, cells: Iterable[object]) -> Html:
        return tag("tr", *(tag(name, c, **style) for c, style in zip(cells, styles, strict=True)))

    def formatted(row: Sequence[object]) -> list[object]:
        return [_format_number(c, form) if is_number[at] else c for at, c in enumerate(row)]

    head, body = line("th", heads), [line("td", formatted(row)) for row in rows]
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
