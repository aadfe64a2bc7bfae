"""Reading `substantive`: the columns of the analysis model, and the methods that suit it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from fcs.engine.plan.choices import convert_for
from fcs.engine.plan.specification import Specification, Target
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions import Term
from fcs.models.analysis.base import Analysis
from fcs.models.analysis.cox import CoxModel
from fcs.models.analysis.generalized import GeneralizedLinearModel
from fcs.models.analysis.regression import LinearModel

_BY_KIND = {"numeric": "norm", "binary": "logreg", "unordered": "polyreg", "ordered": "polr"}
_FAMILIES = {("gaussian", "identity"): "linear", ("binomial", "logit"): "logistic"}
_OF_OUTCOME = {"linear": "norm", "logistic": "logreg"}


def _refusal(what: str, cure: str) -> FcsValueError:
    return FcsValueError(f"substantive cannot honour {what}. {cure}.")


def _kind(model: Any) -> str:
    if isinstance(model, GeneralizedLinearModel):
        if (model.family, model.link) not in _FAMILIES:
            what = f"the {model.family} family with the {model.link} link"
            raise _refusal(what, "It takes linear, logistic and Cox models")
        return _FAMILIES[model.family, model.link]
    if not isinstance(model, LinearModel | CoxModel):
        given = model.name if isinstance(model, Analysis) else type(model).__name__
        raise FcsTypeError(
            "substantive must be fcs.lm(...), fcs.glm(..., family='binomial') or fcs.coxph(...), "
            f"not {given}."
        )
    return "linear" if isinstance(model, LinearModel) else "cox"


class Substantive:
    """The analysis model by column position.

    `outcomes` are the columns on its left, and `outcome` the one that is all of it, if one is.
    `covariates` are those on its right, and all that determine them.
    """

    def __init__(self, spec: Specification) -> None:
        self._spec, self.model = spec, spec.settings.substantive
        self.kind = _kind(self.model)
        formula = self.model.parse(spec.labels.names)
        # An offset with a free coefficient, like an added intercept, nests the user's model.
        offsets = [Term(one.text, (one,)) for one in formula.offsets]
        self.formula = dataclasses.replace(
            formula, terms=tuple(dict.fromkeys([*formula.terms, *offsets]))
        )
        self.response = formula.response
        self.outcomes = self.positions(formula.response_columns)
        self.outcome = self.outcomes[0] if self.response.column is not None else None
        right = [*(one for term in self.formula.terms for one in term.variables), *formula.strata]
        named = self.positions(label for one in right for label in one.columns)
        self._check_arguments()
        self._check_columns(named)
        self.covariates = spec.lineage.closure(named)
        self._as_levels = self.positions(
            label
            for one in right
            if one.node.is_call("factor", "as.factor", "ordered")
            for label in one.columns
            if one.node.args[0].kind == "name"
        )
        self._check_columns(self.covariates.union(self.outcomes))
        self._check_outcome()

    def positions(self, labels: Iterable[Any]) -> list[int]:
        return [self._spec.labels.position(label, "substantive") for label in labels]

    def _check_arguments(self) -> None:
        settings, arguments = self._spec.settings, self.model.arguments
        cures = {
            "weights": "Put the columns that the weights come from in its formula",
            "subset": "Pass only those rows to mice",
            "offset": "Write it in the formula, as offset(...)",
            "cluster": "It takes rows to be independent; for clusters use a '2l' method",
        }
        for name, cure in cures.items():
            if getattr(arguments, name) is not None or (
                name == "cluster" and self.formula.clusters
            ):
                raise _refusal(f"the model's {name}", cure)
        if settings.weights is not None:
            raise _refusal("weights", cures["weights"])
        if settings.by is not None:
            raise _refusal("by", "Impute each group by itself, or put interactions in the formula")
        if self.kind == "cox" and self._spec.trainable is not None:
            raise _refusal("ignore with a Cox model", "Leave those rows out")

    def _check_columns(self, positions: Iterable[int]) -> None:
        spec = self._spec
        for at in sorted(positions):
            column = spec.columns[at]
            if at in spec.gates:
                cure = "Impute the rows in which it applies by themselves"
                raise _refusal(f"only_if for column {column.label!r}", cure)
            if at in spec.posts:
                cure = "Use bounds for limits, and fcs.sensitivity for shifts"
                raise _refusal(f"post for column {column.label!r}", cure)
            if at in spec.passives and not spec.passives[at].rowwise:
                cure = "Write it as an expression of its own row, or as a term of the formula"
                raise _refusal(f"the passive method of column {column.label!r}", cure)
            if not column.usable and column.n_missing < len(spec.data):
                raise _refusal(f"column {column.label!r}, which {column.unusable}", "Leave it out")

    def _check_outcome(self) -> None:
        spec, names = self._spec, self._spec.labels.names
        if both := [names[at] for at in self.outcomes if at in self.covariates]:
            raise _refusal(f"{listed(both)} on both sides of its formula", "Make a new column")
        for at in self.outcomes:
            if at in spec.passives:
                cure = "Impute it, and derive the other columns from it"
                raise _refusal(f"the passive outcome {names[at]!r}", cure)
            if self.outcome is None and (spec.columns[at].n_missing or at in spec.filled):
                cure = f"Make {self.response.text} a column, and name that in the formula"
                cure = "Leave out the rows that lack it" if self.kind == "cox" else cure
                raise _refusal(f"cells to impute in {names[at]!r}, part of its outcome", cure)

    def holds(self, position: int) -> bool:
        """Whether a column is imputed under the model. A constant one has nothing to draw."""
        is_inside = position in self.covariates or position == self.outcome
        return is_inside and not self._spec.columns[position].is_constant

    def choose_methods(self, spec: Specification) -> Specification:
        """Replace the default of each of the model's columns by a method with a density."""
        spec, given, chosen = spec.copy(), spec.given_methods, {}
        for target in spec.models:
            if not any(map(self.holds, (target.position, *target.companions))):
                continue
            at, name = target.position, self._usual(target.position)
            label = spec.labels.names[at]
            if target.companions or given.get(target.block):
                self._check_method(target, name)
            else:
                choice = spec.chooser.choose(name, spec.blots_of(label, at), label)
                chosen[target] = dataclasses.replace(target, choice=choice)
                spec.columns[at] = convert_for(choice, spec.columns[at])
                spec.widths[at] = spec.columns[at].width
                if at in spec.filled:
                    alone = len(spec.blocks[target.block]) == 1
                    spec.method[target.block] = name if alone else None
        for block, targets in spec.targets.items():
            spec.targets[block] = [chosen.get(one, one) for one in targets]
        return dataclasses.replace(spec, hidden=tuple(chosen.get(one, one) for one in spec.hidden))

    def _check_method(self, target: Target, usual: str) -> None:
        """Refuse the method that the user chose for a column of the model, if it cannot serve."""
        method, label = target.choice.method, self._spec.labels.names[target.position]
        what = f"the method {target.choice.name!r} of column {label!r}"
        cure = f"Use {usual!r}, or leave the column out of method"
        if target.position == self.outcome and method != self._spec.chooser.find(usual).method:
            raise _refusal(what, f"{cure}: the outcome is imputed from the model itself")
        if target.companions or "multilevel" in method.abilities:
            raise _refusal(what, f"{cure}: a covariate's model is of one column and single rows")
        if "predictive distribution" not in method.abilities:
            raise _refusal(what, f"{cure}: a covariate needs the ability 'predictive distribution'")

    def _usual(self, position: int) -> str:
        column = self._spec.columns[position]
        if position == self.outcome:
            return _OF_OUTCOME[self.kind]
        if column.kind != "numeric" or position in self._spec.limits:
            return _BY_KIND[column.kind]
        if column.series.nunique() == 2:
            return "logreg"
        return "polyreg" if position in self._as_levels else "norm"
