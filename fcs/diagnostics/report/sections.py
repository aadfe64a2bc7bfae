"""The parts of a report, each as a run of elements."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import fcs
from fcs.diagnostics.chains import recorded_rhat, running_correlation, traces_of
from fcs.diagnostics.plots.canvas import MOST_PANELS
from fcs.diagnostics.report.markup import Html, aside, caution, picture, table, tag
from fcs.diagnostics.report.models import Model, is_foreign
from fcs.diagnostics.report.paragraph import counted, in_words
from fcs.engine.plan.steps import Event
from fcs.engine.record import Record
from fcs.inference.pooling.mipo import Mipo
from fcs.models.mixing import FEWEST_DRAWS
from fcs.results.mids import Mids, record_of
from fcs.results.stopping import MIXING, mixing_event

_MOST_IN_GRID = 60
_MOST_EVENTS = 200
_POOLED = ["estimate", "std.error", "df", "p.value", "conf.low", "conf.high", "fmi"]


def missingness(record: Record, missing: np.ndarray) -> Iterator[Html]:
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


def fitted_models(record: Record, models: Sequence[Model]) -> Iterator[Html]:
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


def _predictors(model: Model) -> str:
    if model.uses_all and len(model.predictors) > 12:
        return f"all {len(model.predictors)} other columns"
    return model.formula or ", ".join(model.predictors) or "none" * model.is_drawn


def warnings_given(record: Record, row_details: bool) -> Iterator[Html]:
    alike: dict[tuple[Any, ...], list[Event]] = {}
    visitors = {event.meth for event in record.events if event.im}
    foreign = set() if row_details else set(filter(is_foreign, visitors))
    for event in sorted(record.events, key=lambda event: not event.warn):
        message = event.out
        if event.meth == "outlier" and not row_details:
            message = "has values so far from the rest that they can ruin a regression"
        elif event.im and event.meth in foreign:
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


def mixing(imp: Mids, drawn: Sequence[Hashable]) -> Iterator[Html]:
    traces = {label: traces_of(imp, label) for label in record_of(imp).imputed}
    traces = {label: own for label, own in traces.items() if not np.isnan(own).all()}
    if not traces:
        yield tag("p", "These imputations have no traces.")
        return
    if imp.m < 2 or imp.iteration < FEWEST_DRAWS:
        yield caution(f"R-hat needs at least 2 imputations and {FEWEST_DRAWS} iterations.")
    else:
        rhats = {label: [recorded_rhat(trace) for trace in own] for label, own in traces.items()}
        yield _verdict(record_of(imp))
        rows = [
            (label, *rhats[label], running_correlation(own[0])[-1]) for label, own in traces.items()
        ]
        yield table(["column", "R-hat of mean", "R-hat of SD", "autocorrelation"], rows, ".2f")
    yield from _pages("Traces", fcs.traceplot, imp, [one for one in drawn if one in traces], 8)


def _verdict(record: Record) -> Html:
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


def distributions(imp: Mids, drawn: Sequence[Hashable]) -> Iterator[Html]:
    yield aside(
        "Each thin curve is one imputation, and the line on a bar spans the imputations. Where "
        "missingness depends on other columns the two should differ: ask whether they differ "
        "plausibly."
    )
    yield from _pages("Observed and imputed values", fcs.densityplot, imp, drawn, 9)


def _pages(
    name: str, draw: Callable[..., Any], imp: Mids, labels: Sequence[Hashable], size: int
) -> Iterator[Html]:
    for start in range(0, len(labels), size):
        own = list(labels[start : start + size])
        yield picture(f"{name} of {in_words(own)}", draw, imp, own)


def estimates(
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
