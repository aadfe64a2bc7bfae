"""The models that a run really fitted, and a methods paragraph of only what its record shows."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcs.engine.plan.arguments import Labels, ignored_rows, items
from fcs.engine.plan.choices import method_name
from fcs.engine.plan.rules import is_passive
from fcs.engine.record import Record
from fcs.errors import FcsError
from fcs.inference.pooling.mipo import Mipo
from fcs.io.runs import software_of
from fcs.kit import Method
from fcs.methods.registry import Registry, as_method, is_built_in

_ROLES = {-2: " (cluster)", 2: " (random)", 3: " (and cluster mean)", 4: " (random, cluster mean)"}
_MOST_NAMES = 8
_METHODS = {
    "pmm": "predictive mean matching",
    "norm": "Bayesian linear regression",
    "norm.boot": "bootstrapped linear regression",
    "norm.nob": "linear regression without parameter uncertainty",
    "norm.predict": "linear prediction without noise",
    "logreg": "logistic regression",
    "logreg.boot": "bootstrapped logistic regression",
    "polyreg": "multinomial logistic regression",
    "polr": "proportional-odds regression",
    "cart": "classification and regression trees",
    "rf": "random forests",
    "mean": "the observed mean",
    "sample": "random draws from the observed values",
    "constant": "the only observed value",
}


@dataclass(frozen=True)
class ImputationModel:
    """How the imputed cells of one column were made; `method` is empty where that is not known."""

    label: Hashable
    method: str
    predictors: tuple[str, ...] = ()
    formula: str = ""
    options: str = ""
    uses_all: bool = False

    @property
    def is_drawn(self) -> bool:
        return bool(self.method) and not is_passive(self.method)


def fitted_models(record: Record) -> list[ImputationModel]:
    """A model for each column with imputations. Before any iteration none has been fitted."""
    outline, registry, models = record.outline, Registry(), {}
    constants = {event.dep for event in record.events if event.meth == "constant"}
    blocks = zip(outline.blocks.items(), outline.predictor_matrix, strict=True)
    for (name, members), codes in blocks if record.iteration else ():
        given = outline.method[name]
        for label in (label for label in members if label in record.imputed and given != ""):
            if is_passive(given):
                models[label] = ImputationModel(label, str(given).strip())
            elif label in constants:
                models[label] = ImputationModel(label, "constant")
            else:
                method = _find_method(registry, given)
                models[label] = _fitted_model(record, name, label, codes, method)
    labels = (label for label in record.data.columns if label in record.imputed)
    return [models.get(label, ImputationModel(label, "")) for label in labels]


def is_third_party(name: str) -> bool:
    """Whether a method's code is not that of fcs, so that its messages might quote anything."""
    with suppress(FcsError):
        return not is_built_in(Registry().find(name)[1])
    return True


def _find_method(registry: Registry, given: Any) -> Method | None:
    with suppress(FcsError):  # A saved run may have used a plugin that is not installed here.
        return registry.find(given)[0] if isinstance(given, str) else as_method(given)
    return None


def _fitted_model(
    record: Record, block: Hashable, label: Hashable, codes: Any, method: Method | None
) -> ImputationModel:
    settings, name = record.settings, method_name(record.outline.method[block])
    blots = dict(items(settings.blots, "blots"))
    given = {**settings.options, **blots.get(block, {}), **blots.get(label, {})}
    taken = [key for key in given if method is None or key in method.option_names]
    options = ", ".join(_option(key, given[key]) for key in taken)
    if method is not None and not method.uses_predictors:
        return ImputationModel(label, name, options=options)
    roles = _ROLES if method is None or "multilevel" in method.abilities else {}
    predictors = tuple(
        f"{other}{roles.get(code, '')}"
        for other, code in zip(record.data.columns, codes.tolist(), strict=True)
        if code and other != label
    )
    uses_all = len(predictors) == len(codes) - 1 > 0 and not roles
    formula = record.outline.formulas.get(block, "")
    return ImputationModel(label, name, predictors, formula, options, uses_all and not formula)


def _option(key: str, value: Any) -> str:
    """Only single values are written out: an array might hold one for each row."""
    return f"{key}={value}" if isinstance(value, str | int | float) else key


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_words(labels: Iterable[Hashable]) -> str:
    names = [str(label) for label in labels]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def why_incomplete(record: Record) -> str:
    """Say why the record cannot tell all of how the imputations were made, if it cannot."""
    if not record.iteration:
        return "fcs ran no iteration: these are starting values, or were imputed elsewhere"
    if record.closed:
        return f"this is not a run as fcs.mice returned it, because {record.closed}"
    if record.other_seeds:
        return "several runs were joined, whose settings and numbers of iterations may differ"
    if any(label not in record.moments for label in record.imputed):
        return "rows were selected or added after the imputation"
    return ""


def methods_paragraph(
    record: Record, models: Sequence[ImputationModel], missing: np.ndarray, pooled: Sequence[Mipo]
) -> str:
    """`missing` is the (rows, columns) mask of the data."""
    sentences = [_missingness_sentence(missing)]
    if not record.imputed:
        return f"{sentences[0]} Nothing was imputed."
    if record.iteration:
        sentences += [
            _run_sentence(record),
            *_model_sentences(record, models),
            *_setting_sentences(record),
            *_cell_sentences(record, missing),
        ]
    sentences += dict.fromkeys(map(_pooling_sentence, pooled))
    if noted := dict.fromkeys(event.dep for event in record.events if event.it and event.dep != ""):
        sentences.append(f"[Check what the run logged about its models of {in_words(noted)}.]")
    if why := why_incomplete(record):
        sentences.append(f"[To be completed by hand: {why}.]")
    return " ".join(sentences)


def _missingness_sentence(missing: np.ndarray) -> str:
    n, p = missing.shape
    incomplete = int(np.count_nonzero(missing.any(axis=1)))
    return (
        f"Of {counted(n, 'record')}, {incomplete:,} ({100 * incomplete / n:.3g}%) had at least one "
        f"missing value, in {np.count_nonzero(missing.any(axis=0))} of {counted(p, 'variable')}."
    )


def _run_sentence(record: Record) -> str:
    seeds = f"seed{'s' * bool(record.other_seeds)} {', '.join(map(str, sorted(record.seeds)))}"
    return (
        f"We created {counted(record.m, 'imputed data set')} by chained equations (van Buuren "
        f"2007), with {'up to ' * bool(record.other_seeds)}{counted(record.iteration, 'iteration')}"
        f", using {', then '.join(software_of(record))} and {seeds}."
    )


def _model_sentences(record: Record, models: Sequence[ImputationModel]) -> Iterator[str]:
    drawn = [model for model in models if model.is_drawn]
    groups: dict[str, list[Hashable]] = {}
    for model in drawn:
        name = _METHODS.get(model.method, f"the method {model.method}")
        options = f" ({model.options})" if model.options else ""
        groups.setdefault(name + options, []).append(model.label)
    if groups:
        uses = (f"{name} for {in_words(labels)}" for name, labels in groups.items())
        yield f"Imputation used {'; '.join(uses)}."
    counts = sorted({len(model.predictors) for model in drawn})
    if (analysis := record.settings.substantive) is not None:
        yield (
            f"These were combined with the analysis model {analysis!r} by substantive-model-"
            "compatible imputation (Bartlett et al. 2015)."
        )
    elif drawn and all(model.uses_all for model in drawn):
        yield "Each model had all other variables as predictors."
    elif any(counts):
        span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        yield f"The models had {span} of the other variables as predictors."
    if derived := [model.label for model in models if model.method and not model.is_drawn]:
        yield f"We derived {in_words(derived)} from other variables, by passive imputation."


def _setting_sentences(record: Record) -> Iterator[str]:
    settings, labels = record.settings, Labels(record.data)
    if settings.by is not None:
        names = in_words(labels.names[at] for at in labels.positions(settings.by, "by"))
        yield f"Models were fitted separately within groups of {names}."
    if settings.weights is not None:
        yield "The imputation models were weighted."
    if ignored := int(ignored_rows(record.data, settings.ignore).sum()):
        yield f"The models were fitted without {counted(ignored, 'record')}."
    for argument, sentence in (
        ("only_if", "We imputed {} only where a condition held, and set a fixed value elsewhere."),
        ("bounds", "Imputations of {} were kept within bounds."),
        ("post", "Imputations of {} were edited after each draw."),
    ):
        entries = items(getattr(settings, argument), argument)
        if used := [label for label, given in entries if given and label in record.imputed]:
            yield sentence.format(in_words(used))
    if record.hidden:
        yield f"Other gaps in {in_words(record.hidden)} were filled only to serve as predictors."


def _cell_sentences(record: Record, missing: np.ndarray) -> Iterator[str]:
    replaced, left = 0, []
    for label, gaps in zip(record.data.columns, missing.T, strict=True):
        rows = record.imputed[label].rows if label in record.imputed else np.arange(0)
        filled = int(np.count_nonzero(gaps[rows]))
        replaced += len(rows) - filled
        left += [label] * (filled < int(np.count_nonzero(gaps)))
    if replaced:
        yield f"Imputations also replaced {counted(replaced, 'observed value')}."
    if left:
        yield f"Missing values remain in {in_words(left)}."


def _pooling_sentence(pooled: Mipo) -> str:
    if pooled.rule.custom_t is not None:
        return "Estimates were averaged over the data sets, with a custom total variance."
    if pooled.rule.synthetic:
        return "Estimates were pooled by the rule for partially synthetic data (Reiter 2003)."
    small = ", with the degrees of freedom of Barnard and Rubin (1999)"
    small = small if pooled.dfcom < np.inf else ""
    return f"Estimates were pooled by Rubin's rules (Rubin 1987){small}."
