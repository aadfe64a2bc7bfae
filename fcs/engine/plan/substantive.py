"""Planning a run with `substantive` (SMC-FCS).

`Substantive` reads the analysis model and chooses the methods of its columns. `Compatibility` then
turns their ordinary steps into compatible ones, and starts them well.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.visit import ConditionalModel
from fcs.data.column import Column
from fcs.data.columns import read_levels
from fcs.engine.plan.choices import MOST_PARAMETERS, convert_for
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.specification import Specification, Target
from fcs.engine.plan.steps import Step, constraints_last
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions import Term
from fcs.methods.substantive import Compatible, outcomes
from fcs.methods.substantive.visits import DerivedFields, RowSet
from fcs.models.analysis.base import Analysis
from fcs.models.analysis.cox import CoxModel, coxph, risk_sets
from fcs.models.analysis.generalized import GeneralizedLinearModel
from fcs.models.analysis.regression import LinearModel

_BY_KIND = {"numeric": "norm", "binary": "logreg", "unordered": "polyreg", "ordered": "polr"}
_FAMILIES = {("gaussian", "identity"): "linear", ("binomial", "logit"): "logistic"}
_OF_OUTCOME = {"linear": "norm", "logistic": "logreg"}
_LEFT_OF_START = 0.1
_FEW_COMPLETE = 0.03
_FEW_SHARED, _MOST_SHARED = 0.1, 0.9
_SLOW = 0.9  # The share of a start that a sweep keeps, where columns predict each other's gaps.
_MOST_SWEEPS = 100
_SPARE_ROWS = 5
_ROWS_PER_PARAMETER = 5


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


class Compatibility:
    """Adds the fields of the analysis model, and makes the steps that are compatible with it."""

    def __init__(
        self,
        spec: Specification,
        fields: Fields,
        model: Substantive,
        steps: list[Step],
        missing_together: Mapping[int, set[int]],
    ) -> None:
        self._spec, self._fields, self._model = spec, fields, model
        self._missing_together = missing_together
        n_rows = len(spec.data)
        self._trainable = np.ones(n_rows, bool) if spec.trainable is None else spec.trainable
        self._sample = RowSet(np.flatnonzero(self._trainable))
        terms = model.formula.terms
        plain = model.positions(term.column for term in terms if term.column is not None)
        self._terms = fields.formula_slots(model.formula, [t for t in terms if t.column is None])
        self._design = [*plain, *(slot for slots in self._terms.values() for slot in slots)]
        if self._width(self._design) > MOST_PARAMETERS:
            raise FcsValueError(f"substantive has over {MOST_PARAMETERS} coefficients. Use fewer.")
        self._inside = {step.slots[0] for step in steps if model.holds(step.slots[0])}
        self._parts = {step: self._split(step) for step in steps if step.slots[0] in self._inside}
        # Without auxiliary columns a missing outcome says nothing, and is best integrated out.
        self._has_auxiliary = any(auxiliary for _, auxiliary in self._parts.values())
        self._responses: list[int] = []
        self._outcome = self._survival() if model.kind == "cox" else self._regression()

    def _width(self, slots: Sequence[int]) -> int:
        return 1 + sum(self._fields.by_slot[slot].width for slot in slots)

    def _sources(self, slot: int) -> set[int]:
        """The columns that determine a field and are not themselves passive."""
        direct = next((one.reads for one in self._fields.terms if slot in one.slots), {slot})
        return self._spec.lineage.closure(direct) - set(self._spec.passives)

    def _split(self, step: Step) -> tuple[list[int], list[int]]:
        """Divide a step's predictors into covariates and auxiliary columns."""
        model, own, auxiliary = self._model, [], []
        for slot in step.regression.predictors.tolist():
            sources, why = self._sources(slot), ""
            if sources <= model.covariates:
                own.append(slot)
            elif not sources.isdisjoint({*model.covariates, *model.outcomes}):
                why = "follows the columns of the substantive model" * (slot not in model.outcomes)
            elif any(self._shared(step.slots[0], source) > _MOST_SHARED for source in sources):
                why = "is missing in the same rows and would hold it at its starting values"
            else:
                auxiliary.append(slot)
            if why:
                field = self._fields.by_slot[slot]
                message = f"is not predicted from {field.label or field.names[0]!r}, which {why}"
                self._spec.log(step.slots[0], "substantive", message)
        return own, auxiliary

    def _shared(self, slot: int, other: int) -> float:
        """The share of a column's gaps in which another is missing too."""
        ours, theirs = self._spec.columns[slot], self._spec.columns[other]
        return np.count_nonzero(ours.missing & theirs.missing) / max(ours.n_missing, 1)

    def _is_slowed(self, step: Step) -> bool:
        """Whether it is often imputed from a column that is in turn imputed from it."""
        slot, (own, auxiliary) = step.slots[0], self._parts[step]
        missing_together = self._missing_together.get(slot, set()).intersection([*own, *auxiliary])
        return any(self._shared(slot, other) > _FEW_SHARED for other in missing_together)

    def _of_outcome(self, column: Column, slot: int | None = None) -> ConditionalModel:
        slot = self._fields.add_complete(column) if slot is None else slot
        self._responses.append(slot)
        predictors = np.array(self._design, dtype=np.int64)
        return ConditionalModel(column, slot, predictors, np.ones_like(predictors))

    def _regression(self) -> outcomes.SubstantiveModel:
        model, spec = self._model, self._spec
        slot = model.outcome if model.outcome in self._inside else None
        if model.outcome is not None and spec.columns[model.outcome].is_constant:
            raise self._bad_outcome("more than one value")
        if slot is None:
            value = model.response.value(spec.data)
            if value.data.ndim > 1 or value.missing().any() or not np.isfinite(value.data).all():
                raise self._bad_outcome("one finite value in each row")
            values = value.data.astype(float)
            column = Column(model.response.text, pd.Series(values), values)
            if model.kind == "logistic" or value.coded:
                column = read_levels(column.label, column.series)
        else:
            column = spec.columns[slot]
        if model.kind == "linear" and column.n_levels:
            raise self._bad_outcome("numbers; for a category use fcs.glm(..., family='binomial')")
        seen = column.values[self._trainable]
        if model.kind == "logistic" and not (column.n_levels == 2 and 0 in seen and 1 in seen):
            raise self._bad_outcome("two values, both observed in rows that are not ignored")
        counted = ~column.missing | self._has_auxiliary
        sample = RowSet(np.flatnonzero(counted & self._trainable))
        kind = outcomes.LinearOutcome if model.kind == "linear" else outcomes.LogisticOutcome
        return kind(sample, self._of_outcome(column, slot), counted)

    def _bad_outcome(self, need: str) -> FcsValueError:
        text = self._model.response.text
        return FcsValueError(f"The outcome {text!r} of substantive must have {need}.")

    def _survival(self) -> outcomes.SubstantiveModel:
        model, data = self._model, self._spec.data
        strata = [f"strata({one.text})" for one in model.formula.strata]
        baseline = coxph(" + ".join([f"{model.response.text} ~ 1", *strata]))
        frame = baseline.prepare([data]).frame(data)
        if frame.y.shape[1] != 2 or not frame.rows.all():
            raise self._bad_outcome("the form Surv(time, status), and like any strata no gaps")
        dividers = model.positions(label for one in model.formula.strata for label in one.columns)
        if not self._inside.isdisjoint(dividers):
            raise self._bad_outcome("strata that are not imputed")
        hazards = outcomes.Hazards(risk_sets(frame)[0], model.model.ties == "efron", len(data))
        # The Nelson-Aalen estimate stands for time among predictors (White and Royston 2009).
        marginal = hazards.baseline(np.ones(len(hazards.rows)), np.ones(hazards.n_events))
        self._of_outcome(Column("hazard", pd.Series(marginal), marginal))
        status = self._of_outcome(Column("status", pd.Series(frame.y[:, 1]), frame.y[:, 1].copy()))
        return outcomes.CoxOutcome(self._sample, status, self._trainable, hazards)

    def _auxiliary(self, slot: int, own: list[int], columns: list[int]) -> outcomes.Auxiliary:
        given = tuple(dict.fromkeys([*self._design, *own, slot, *self._responses]))
        if self._width([*given, *columns]) + _SPARE_ROWS > len(self._sample.rows):
            names = listed(name for at in columns for name in self._fields.by_slot[at].names)
            raise FcsValueError(
                f"Column {self._spec.labels.names[slot]!r} has too few rows for substantive and "
                f"the auxiliary columns {names}. Choose fewer, in predictor_matrix."
            )
        return outcomes.Auxiliary(self._sample, given, tuple(columns))

    def _followers(self, slot: int) -> tuple[DerivedFields, ...]:
        """What turns a covariate into the model's design, in the order of their dependence."""
        passives = [
            one for one in self._fields.derivations if one.slots[0] in self._model.covariates
        ]
        terms = [one for one in self._fields.terms if one.slots[0] in self._design]
        return tuple(
            DerivedFields(one.slots, one.rule.sources, one.rule.evaluate)
            for one in (*passives, *terms)
            if slot in self._sources(one.slots[0])
        )

    def _is_linear(self, slot: int) -> bool:
        label = self._spec.labels.names[slot]
        variables = (one for term in self._terms for one in term.variables)
        return self._model.covariates.isdisjoint(self._spec.lineage.followers(slot)) and all(
            one.column is not None for one in variables if label in one.columns
        )

    def _wrapped(self, step: Step, outcome: outcomes.SubstantiveModel) -> Step:
        slot = step.slots[0]
        if step not in self._parts:
            return self._with_terms(step)
        own, auxiliary = self._parts[step]
        dependents: list[outcomes.Dependent] = [outcome]
        if auxiliary:
            dependents.append(self._auxiliary(slot, own, auxiliary))
        sample = self._sample
        if slot == self._model.outcome:
            own, dependents, sample = self._design, dependents[1:], self._outcome.sample
        predictors = np.array(own, dtype=np.int64)
        method = Compatible(
            step.choice.method,
            dataclasses.replace(
                step.regression, predictors=predictors, roles=np.ones_like(predictors)
            ),
            sample,
            RowSet(self._fields.by_slot[slot].rows),
            tuple(dependents),
            self._followers(slot),
            self._spec.columns,
            self._is_linear(slot),
        )
        # It keeps the predictors of its start, since the chains track only those of a sweep.
        return self._with_hazard(step).with_method(method)

    def _with_hazard(self, step: Step) -> Step:
        return _also_predicted_by(step, self._responses if self._model.kind == "cox" else [])

    def _with_terms(self, step: Step) -> Step:
        """Give a column outside the model each of its terms whose columns already predict it."""
        predictors = step.regression.predictors.tolist()
        further = [
            slot
            for term, slots in self._terms.items()
            if set(self._model.positions(term.columns)) <= set(predictors)
            for slot in slots
            if slot not in predictors
        ]
        return _also_predicted_by(step, further)

    def sweep(
        self, steps: list[Step], outcome: outcomes.SubstantiveModel | None = None
    ) -> list[Step]:
        """The compatible steps: covariates, then the outcome, then all other columns."""
        model, outcome = self._model, outcome or self._outcome
        steps = sorted(steps, key=lambda s: (s not in self._parts, s.slots[0] == model.outcome))
        wrapped, reuses = [], False
        for step in constraints_last(steps, self._spec.lineage):
            wrapped.append(self._wrapped(step, dataclasses.replace(outcome, reuses=reuses)))
            # Least squares costs little, so a linear model is drawn at each visit.
            reuses = (
                model.kind != "linear" and step in self._parts and step.slots[0] != model.outcome
            )
        return wrapped

    def burn_in(self, steps: list[Step], sweep: list[Step]) -> list[Step]:
        """One ordinary sweep, and then compatible ones until little of that start is left.

        The first of those fits a linear outcome to the complete rows alone, whose residual variance
        no poor imputation has inflated.
        """
        learning = self._inside if self._has_auxiliary else self._inside - {self._model.outcome}
        if not learning:
            return []
        columns, pmm = self._spec.columns, self._spec.chooser.find("pmm")
        complete = self._trainable & ~np.any([columns[at].missing for at in learning], axis=0)
        if complete.sum() < _FEW_COMPLETE * self._trainable.sum():
            why = "Hardly a row is complete, so substantive may need a large maxit. Plot the traces"
            self._spec.log(None, "substantive", why, warn=True)
        # No donor need lie within the bounds.
        start = [
            dataclasses.replace(self._with_hazard(step).with_regression(limits=None), choice=pmm)
            if step in self._parts
            else step
            for step in steps
        ]
        start += self.sweep(steps, self._on_complete_rows(complete))
        return start + sweep * (self._n_sweeps(complete) - 1)

    def _n_sweeps(self, complete: np.ndarray) -> int:
        """Enough to leave less of the start than about a standard error, before maxit begins.

        The models learn from their own imputations, so a sweep keeps about as much of the start as
        the incomplete rows hold of the information. Rows with outlying outcomes hold more of it,
        and far more of that on a square.
        """
        y = self._fields.by_slot[self._responses[-1]].values[self._trainable]
        away = np.nan_to_num(np.abs(y - np.nanmean(y)))
        away /= away.max() or 1
        power = 2 if all(map(self._is_linear, self._inside)) else 4
        is_open = ~complete[self._trainable]
        share = max(is_open.mean(), is_open @ away**power / ((away**power).sum() or 1))
        if self._model.kind == "cox":  # The few rows that stay longest at risk weigh most.
            share = math.sqrt(share)
        share = max(share, _SLOW * any(map(self._is_slowed, self._parts)))
        left = min(_LEFT_OF_START, 2 / math.sqrt(len(y)))
        return min(math.ceil(math.log(left) / math.log(np.clip(share, 1e-9, 0.999))), _MOST_SWEEPS)

    def _on_complete_rows(self, complete: np.ndarray) -> outcomes.SubstantiveModel:
        outcome = self._outcome
        rows = np.flatnonzero(complete & outcome.counted)
        suffice = len(rows) >= _ROWS_PER_PARAMETER * self._width(self._design)
        if suffice and self._model.kind == "linear":
            return dataclasses.replace(outcome, sample=RowSet(rows))
        return outcome


def _also_predicted_by(step: Step, further: list[int]) -> Step:
    old, slots = step.regression, np.array(further, dtype=np.int64)
    return step.with_regression(
        predictors=np.append(old.predictors, slots), roles=np.append(old.roles, np.ones_like(slots))
    )
