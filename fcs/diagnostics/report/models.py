"""The models that a run really fitted, in words."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fcs.engine.plan.arguments import items
from fcs.engine.plan.choices import method_name
from fcs.engine.plan.rules import is_passive
from fcs.engine.record import Record
from fcs.errors import FcsError
from fcs.kit import Method
from fcs.methods.registry import Registry, as_method, is_built_in

_ROLES = {-2: " (cluster)", 2: " (random)", 3: " (and cluster mean)", 4: " (random, cluster mean)"}


@dataclass(frozen=True)
class Model:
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


def models_of(record: Record) -> list[Model]:
    """A model for each column with imputations. Before any iteration none has been fitted."""
    outline, registry, models = record.outline, Registry(), {}
    constants = {event.dep for event in record.events if event.meth == "constant"}
    blocks = zip(outline.blocks.items(), outline.predictor_matrix, strict=True)
    for (name, members), codes in blocks if record.iteration else ():
        given = outline.method[name]
        for label in (label for label in members if label in record.imputed and given != ""):
            if is_passive(given):
                models[label] = Model(label, str(given).strip())
            elif label in constants:
                models[label] = Model(label, "constant")
            else:
                models[label] = _fitted(record, name, label, codes, _found(registry, given))
    labels = (label for label in record.data.columns if label in record.imputed)
    return [models.get(label, Model(label, "")) for label in labels]


def is_foreign(name: str) -> bool:
    """Whether a method's code is not that of fcs, so that its messages might quote anything."""
    with suppress(FcsError):
        return not is_built_in(Registry().find(name)[1])
    return True


def _found(registry: Registry, given: Any) -> Method | None:
    with suppress(FcsError):  # A saved run may have used a plugin that is not installed here.
        return registry.find(given)[0] if isinstance(given, str) else as_method(given)
    return None


def _fitted(
    record: Record, block: Hashable, label: Hashable, codes: Any, method: Method | None
) -> Model:
    settings, name = record.settings, method_name(record.outline.method[block])
    blots = dict(items(settings.blots, "blots"))
    given = {**settings.options, **blots.get(block, {}), **blots.get(label, {})}
    taken = [key for key in given if method is None or key in method.option_names]
    options = ", ".join(_option(key, given[key]) for key in taken)
    if method is not None and not method.uses_predictors:
        return Model(label, name, options=options)
    roles = _ROLES if method is None or "multilevel" in method.abilities else {}
    predictors = tuple(
        f"{other}{roles.get(code, '')}"
        for other, code in zip(record.data.columns, codes.tolist(), strict=True)
        if code and other != label
    )
    uses_all = len(predictors) == len(codes) - 1 > 0 and not roles
    formula = record.outline.formulas.get(block, "")
    return Model(label, name, predictors, formula, options, uses_all and not formula)


def _option(key: str, value: Any) -> str:
    """Only single values are written out: an array might hold one for each row."""
    return f"{key}={value}" if isinstance(value, str | int | float) else key
